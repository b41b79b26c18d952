//! The formats of one to three bits, in which each eight weights are a point of a grid. Points are
//! looked up one row at a time, and then read like the bytes of any other format.

use std::mem::MaybeUninit;

use super::formats::{Blocks, Format, GROUP, Group, Halves, Scheme, Whole};
use crate::engine::kernels::simd::{Simd, unrolled};

/// The engine's own tables, which grids.cpp shares. A point has a byte for each weight.
#[repr(C)]
pub struct Grids {
    iq1: &'static [u64; 2048],
    iq2_xxs: &'static [u64; 256],
    iq2_xs: &'static [u64; 512],
    iq2_s: &'static [u64; 1024],
    iq3_xxs: &'static [u32; 256],
    iq3_s: &'static [u32; 512],
}

unsafe extern "C" {
    safe static snapserve_grids: Grids;
}

const WIDTH: usize = 256;
const ONES: u64 = u64::from_le_bytes([1; 8]);

/// For each byte of signs, seven ones in the byte of each negative weight.
const NEGATIVE: [u64; 256] = {
    let mut table = [0; 256];
    let mut entry = 0;
    while entry < 256 * 8 {
        let (signs, bit) = (entry / 8, entry % 8);
        table[signs] |= ((signs as u64 >> bit & 1) * 0x7f) << (8 * bit);
        entry += 1;
    }
    table
};

/// The same for seven signs, after which the eighth makes the number of negative weights even.
const EVEN: [u64; 128] = {
    let mut table = [0; 128];
    let mut signs = 0_usize;
    while signs < 128 {
        table[signs] = NEGATIVE[signs | (signs.count_ones() as usize % 2) << 7];
        signs += 1;
    }
    table
};

/// Eight quants around a zero of 64, from magnitudes between 1 and 63.
#[inline(always)]
fn signed(magnitudes: u64, negative: u64) -> u64 {
    // Flipping the seven bits of `63 + m` gives `64 - m`.
    (magnitudes + 64 * ONES - (negative & ONES)) ^ negative
}

#[inline(always)]
fn number<const BYTES: usize>(block: &[u8], at: usize) -> usize {
    let mut bytes = [0; 8];
    bytes[..BYTES].copy_from_slice(&block[at..at + BYTES]);
    usize::from_le_bytes(bytes)
}

#[inline(always)]
fn join(low: u32, high: u32) -> u64 {
    u64::from(low) | u64::from(high) << 32
}

/// A format with a block of 256 weights, each of which is `unit * (2 * count + 1) * (quant - zero)`.
pub trait Grid {
    const BYTES: usize;
    const ZERO: i32 = 64;
    /// What the block's half-precision number is multiplied by, to give the unit.
    const FRACTION: f32;
    type Scheme: Scheme;

    /// The quants of one quarter of a group.
    fn point(grids: &Grids, block: &[u8], group: usize, quarter: usize) -> u64;

    /// The count for one half of a group.
    fn count<S: Simd>(blocks: Blocks<S>, group: usize, half: usize) -> S::Ints;

    #[inline(always)]
    fn unit<S: Simd>(blocks: Blocks<S>) -> S::Floats {
        blocks.f16(blocks.words(0)[0], 0)
    }
}

impl<G: Grid> Format for G {
    const WIDTH: usize = WIDTH;
    const BYTES: usize = G::BYTES;
    const ZERO: i32 = G::ZERO;
    type Scheme = G::Scheme;

    #[inline(always)]
    fn unpack<S: Simd>(blocks: Blocks<S>, mut take: impl FnMut(Group<S>)) {
        let simd = blocks.simd;
        let mut rows = [[MaybeUninit::<u64>::uninit(); WIDTH / 8]; 16];
        for (row, points) in rows[..S::LANES].iter_mut().enumerate() {
            let block = blocks.of_row(row);
            for (group, points) in points.as_chunks_mut::<4>().0.iter_mut().enumerate() {
                for (quarter, to) in points.iter_mut().enumerate() {
                    to.write(G::point(&snapserve_grids, block, group, quarter));
                }
            }
        }
        // SAFETY: a row for each lane has been written.
        let quants = unsafe { Blocks::new(simd, rows.as_ptr().cast(), WIDTH, WIDTH) };
        let unit = simd.mul(G::unit(blocks), simd.splat(G::FRACTION));
        let twice = simd.add(unit, unit);
        // All before the first is taken, after which the compiler would read the blocks again.
        let mut scales = [[unit; 2]; 8];
        unrolled!(group in [0, 1, 2, 3, 4, 5, 6, 7] {
            for (half, to) in scales[group][..G::Scheme::PARTS].iter_mut().enumerate() {
                *to = simd.fma(simd.float(G::count(blocks, group, half)), twice, unit);
            }
        });
        for (group, scales) in scales.into_iter().enumerate() {
            take(Group::scaled(quants.eight_words(GROUP * group), scales));
        }
    }
}

/// Some bits of each row's block, counted from the start of the byte `at`.
#[inline(always)]
fn bits_at<S: Simd, G: Grid>(blocks: Blocks<S>, at: usize, from: usize, count: usize) -> S::Ints {
    // Neighbours are found in the same 16 bytes, which are then read once.
    let start = (at / 16 * 16).min(G::BYTES - 16);
    let bit = 8 * (at - start) + from;
    blocks.bits(blocks.words(start)[bit / 32], bit % 32, count)
}

/// After the unit, each group has four points, their signs, and a count.
pub struct Iq2Xxs;

impl Grid for Iq2Xxs {
    const BYTES: usize = 66;
    const FRACTION: f32 = 0.125;
    type Scheme = Whole<7>;

    #[inline(always)]
    fn point(grids: &Grids, block: &[u8], group: usize, quarter: usize) -> u64 {
        let signs = number::<4>(block, 6 + 8 * group) >> (7 * quarter) & 127;
        signed(grids.iq2_xxs[number::<1>(block, 2 + 8 * group + quarter)], EVEN[signs])
    }

    #[inline(always)]
    fn count<S: Simd>(blocks: Blocks<S>, group: usize, _: usize) -> S::Ints {
        bits_at::<S, Self>(blocks, 9 + 8 * group, 4, 4)
    }
}

/// After the unit come 32 points with their signs, and 16 counts.
pub struct Iq2Xs;

impl Grid for Iq2Xs {
    const BYTES: usize = 74;
    const FRACTION: f32 = 0.125;
    type Scheme = Halves<7>;

    #[inline(always)]
    fn point(grids: &Grids, block: &[u8], group: usize, quarter: usize) -> u64 {
        let both = number::<2>(block, 2 + 8 * group + 2 * quarter);
        signed(grids.iq2_xs[both % 512], EVEN[both / 512])
    }

    #[inline(always)]
    fn count<S: Simd>(blocks: Blocks<S>, group: usize, half: usize) -> S::Ints {
        bits_at::<S, Self>(blocks, 66 + group, 4 * half, 4)
    }
}

/// After the unit come 32 points' low bytes, their signs, their two high bits, and 16 counts.
pub struct Iq2S;

impl Grid for Iq2S {
    const BYTES: usize = 82;
    const FRACTION: f32 = 0.125;
    type Scheme = Halves<7>;

    #[inline(always)]
    fn point(grids: &Grids, block: &[u8], group: usize, quarter: usize) -> u64 {
        let at = 4 * group + quarter;
        let high = number::<1>(block, 66 + group) >> (2 * quarter) & 3;
        let magnitudes = grids.iq2_s[high << 8 | number::<1>(block, 2 + at)];
        signed(magnitudes, NEGATIVE[number::<1>(block, 34 + at)])
    }

    #[inline(always)]
    fn count<S: Simd>(blocks: Blocks<S>, group: usize, half: usize) -> S::Ints {
        bits_at::<S, Self>(blocks, 74 + group, 4 * half, 4)
    }
}

/// After the unit come 64 points of four weights, and then each group's signs and count.
pub struct Iq3Xxs;

impl Grid for Iq3Xxs {
    const BYTES: usize = 98;
    const FRACTION: f32 = 0.25;
    type Scheme = Whole<7>;

    #[inline(always)]
    fn point(grids: &Grids, block: &[u8], group: usize, quarter: usize) -> u64 {
        let at = 2 + 8 * group + 2 * quarter;
        let low = grids.iq3_xxs[number::<1>(block, at)];
        let high = grids.iq3_xxs[number::<1>(block, at + 1)];
        signed(join(low, high), EVEN[number::<4>(block, 66 + 4 * group) >> (7 * quarter) & 127])
    }

    #[inline(always)]
    fn count<S: Simd>(blocks: Blocks<S>, group: usize, _: usize) -> S::Ints {
        bits_at::<S, Self>(blocks, 69 + 4 * group, 4, 4)
    }
}

/// After the unit come the low bytes of 64 points of four weights, their high bits, the signs, and
/// eight counts.
pub struct Iq3S;

impl Grid for Iq3S {
    const BYTES: usize = 110;
    const FRACTION: f32 = 1.0;
    type Scheme = Whole<7>;

    #[inline(always)]
    fn point(grids: &Grids, block: &[u8], group: usize, quarter: usize) -> u64 {
        let at = 2 + 8 * group + 2 * quarter;
        let ninth = number::<1>(block, 66 + group) >> (2 * quarter);
        let low = grids.iq3_s[(ninth & 1) << 8 | number::<1>(block, at)];
        let high = grids.iq3_s[(ninth & 2) << 7 | number::<1>(block, at + 1)];
        signed(join(low, high), NEGATIVE[number::<1>(block, 74 + 4 * group + quarter)])
    }

    #[inline(always)]
    fn count<S: Simd>(blocks: Blocks<S>, group: usize, _: usize) -> S::Ints {
        bits_at::<S, Self>(blocks, 106 + group / 2, group % 2 * 4, 4)
    }
}

/// A point of -1, 0 and 1 that is moved up or down by an eighth, in eighths above a zero of 17.
#[inline(always)]
fn shifted(grids: &Grids, point: usize, down: usize) -> u64 {
    const MOVES: [u64; 2] = [0x12 * ONES, 0x10 * ONES];
    (grids.iq1[point] << 3 & (0x18 * ONES)) ^ MOVES[down]
}

/// After the unit come 32 points' low bytes, and then each group's high bits, count and direction.
pub struct Iq1S;

impl Grid for Iq1S {
    const BYTES: usize = 50;
    const ZERO: i32 = 17;
    const FRACTION: f32 = 0.125;
    type Scheme = Whole<5>;

    #[inline(always)]
    fn point(grids: &Grids, block: &[u8], group: usize, quarter: usize) -> u64 {
        let rest = number::<2>(block, 34 + 2 * group);
        let low = number::<1>(block, 2 + 4 * group + quarter);
        shifted(grids, (rest >> (3 * quarter) & 7) << 8 | low, rest >> 15)
    }

    #[inline(always)]
    fn count<S: Simd>(blocks: Blocks<S>, group: usize, _: usize) -> S::Ints {
        bits_at::<S, Self>(blocks, 35 + 2 * group, 4, 3)
    }
}

/// 32 points' low bytes, a nibble with the high bits and the direction of each, and four times 16
/// bits with four counts and a quarter of the unit.
pub struct Iq1M;

impl Grid for Iq1M {
    const BYTES: usize = 56;
    const ZERO: i32 = 17;
    const FRACTION: f32 = 0.125;
    type Scheme = Halves<6>;

    #[inline(always)]
    fn point(grids: &Grids, block: &[u8], group: usize, quarter: usize) -> u64 {
        let rest = number::<2>(block, 32 + 2 * group) >> (4 * quarter);
        shifted(grids, (rest & 7) << 8 | number::<1>(block, 4 * group + quarter), rest >> 3 & 1)
    }

    #[inline(always)]
    fn count<S: Simd>(blocks: Blocks<S>, group: usize, half: usize) -> S::Ints {
        bits_at::<S, Self>(blocks, 48 + group / 2 * 2, group % 2 * 6 + 3 * half, 3)
    }

    #[inline(always)]
    fn unit<S: Simd>(blocks: Blocks<S>) -> S::Floats {
        let simd = blocks.simd;
        let mut bits = simd.splat_int(0);
        unrolled!(quarter in [0, 1, 2, 3] {
            let nibble = bits_at::<S, Self>(blocks, 49 + 2 * quarter, 4, 4);
            bits = simd.or(bits, simd.shift_left(nibble, 4 * quarter));
        });
        blocks.f16(bits, 0)
    }
}
