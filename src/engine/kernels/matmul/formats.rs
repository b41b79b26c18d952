//! The engine's quantised formats, unpacked from the file's own layout with a row in each lane.

use std::marker::PhantomData;

use crate::engine::kernels::simd::{Simd, unrolled};

/// The weights of a row that are unpacked together, and the inputs that share a step.
pub const GROUP: usize = 32;

/// 32 columns of `LANES` rows. A weight is `scale * (quant - zero)`, or `scale * quant + minimum`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Group<S: Simd> {
    /// Four columns each, a byte for each weight.
    pub quants: [S::Ints; 8],
    /// For each half of the columns, or the first for all.
    pub scales: [S::Floats; 2],
    pub minima: [S::Floats; 2],
}

impl<S: Simd> Group<S> {
    #[inline(always)]
    pub fn scaled(quants: [S::Ints; 8], scales: [S::Floats; 2]) -> Self {
        Self { quants, scales, minima: scales }
    }
}

/// What a product needs to know of unpacked weights. Formats that agree in it share their tiles.
pub trait Scheme {
    /// Of a quant. One of 8 is signed.
    const BITS: u32;
    /// Whether each half of a group has factors of its own.
    const HALVES: bool;
    const HAS_MINIMUM: bool;
    /// Whether inputs get the best step, and not a power of two.
    const IS_FINE: bool = false;
    const PARTS: usize = if Self::HALVES { 2 } else { 1 };
}

pub struct Whole<const BITS: u32>;
pub struct Halves<const BITS: u32>;
pub struct WithMinimum<C>(PhantomData<C>);
/// For blocks of one group, whose inputs the engine too rounds with a step for each group. For wider
/// blocks it has one step for 256, which is coarser than our powers of two.
pub struct Fine<C>(PhantomData<C>);

impl<C: Scheme> Scheme for Fine<C> {
    const BITS: u32 = C::BITS;
    const HALVES: bool = C::HALVES;
    const HAS_MINIMUM: bool = C::HAS_MINIMUM;
    const IS_FINE: bool = true;
}

impl<const BITS: u32> Scheme for Whole<BITS> {
    const BITS: u32 = BITS;
    const HALVES: bool = false;
    const HAS_MINIMUM: bool = false;
}

impl<const BITS: u32> Scheme for Halves<BITS> {
    const BITS: u32 = BITS;
    const HALVES: bool = true;
    const HAS_MINIMUM: bool = false;
}

impl<C: Scheme> Scheme for WithMinimum<C> {
    const BITS: u32 = C::BITS;
    const HALVES: bool = C::HALVES;
    const HAS_MINIMUM: bool = true;
}

pub trait Format {
    /// The weights and the bytes of a block.
    const WIDTH: usize;
    const BYTES: usize;
    const ZERO: i32 = 0;
    type Scheme: Scheme;

    /// Gives `take` the groups of one block of each row, from left to right.
    fn unpack<S: Simd>(blocks: Blocks<S>, take: impl FnMut(Group<S>));
}

/// One block of each of `LANES` rows.
#[derive(Clone, Copy)]
pub struct Blocks<S> {
    pub simd: S,
    first: *const u8,
    stride: usize,
    bytes: usize,
}

impl<S: Simd> Blocks<S> {
    /// # Safety
    /// Blocks of so many bytes lie at `first` and, `stride` bytes apart, after it.
    #[inline(always)]
    pub unsafe fn new(simd: S, first: *const u8, stride: usize, bytes: usize) -> Self {
        Self { simd, first, stride, bytes }
    }

    #[inline(always)]
    pub fn of_row(&self, row: usize) -> &[u8] {
        assert!(row < S::LANES);
        // SAFETY: that block is one of them.
        unsafe { std::slice::from_raw_parts(self.first.add(row * self.stride), self.bytes) }
    }

    /// 16 bytes of each block, as four 32-bit words.
    #[inline(always)]
    pub fn words(self, at: usize) -> [S::Ints; 4] {
        assert!(at + 16 <= self.bytes);
        // SAFETY: the bytes lie within the blocks.
        unsafe { self.simd.transposed(self.first.add(at), self.stride) }
    }

    #[inline(always)]
    pub fn eight_words(self, at: usize) -> [S::Ints; 8] {
        assert!(at + 32 <= self.bytes);
        // SAFETY: the bytes lie within the blocks.
        unsafe { self.simd.transposed_twice(self.first.add(at), self.stride) }
    }

    /// The low halves of 16 bytes, and then their high halves.
    #[inline(always)]
    fn nibbles(self, at: usize) -> [S::Ints; 8] {
        let packed = self.words(at);
        let mut quants = [packed[0]; 8];
        for (index, to) in quants.iter_mut().enumerate() {
            *to = self.field(packed[index % 4], index / 4 * 4, 4, 0);
        }
        quants
    }

    /// Nibbles that stand for entries of a table.
    #[inline(always)]
    fn entries(self, at: usize, table: [i8; 16]) -> [S::Ints; 8] {
        let mut bytes = [0; 16];
        for (to, entry) in bytes.iter_mut().zip(table) {
            *to = entry as u8;
        }
        let mut quants = self.nibbles(at);
        for quants in &mut quants {
            *quants = self.simd.look_up(*quants, bytes);
        }
        quants
    }

    /// The half-precision number in the low or the high half of a word.
    #[inline(always)]
    pub fn f16(self, word: S::Ints, half: usize) -> S::Floats {
        self.simd.widen_f16(self.simd.narrow(self.simd.shift_right(word, 16 * half)))
    }

    /// Of each byte, `count` bits from bit `from` on, moved to bit `to`.
    #[inline(always)]
    fn field(self, word: S::Ints, from: usize, count: usize, to: usize) -> S::Ints {
        let moved = match from > to {
            true => self.simd.shift_right(word, from - to),
            false => self.simd.shift_left(word, to - from),
        };
        self.simd.and(moved, 0x0101_0101 * (((1 << count) - 1) << to))
    }

    /// Of each word, `count` bits from bit `from` on.
    #[inline(always)]
    pub fn bits(self, word: S::Ints, from: usize, count: usize) -> S::Ints {
        self.simd.and(self.simd.shift_right(word, from), (1 << count) - 1)
    }

    /// `unit * (count - zero)`
    #[inline(always)]
    fn times(self, unit: S::Floats, count: S::Ints, zero: i32) -> S::Floats {
        let simd = self.simd;
        simd.mul(unit, simd.float(simd.add_int(count, simd.splat_int(-zero))))
    }

    #[inline(always)]
    fn negated(self, number: S::Floats) -> S::Floats {
        self.simd.mul(number, self.simd.splat(-1.0))
    }
}

/// A scale, and 32 signed bytes.
pub struct Q8_0;

impl Format for Q8_0 {
    const WIDTH: usize = 32;
    const BYTES: usize = 34;
    type Scheme = Fine<Whole<8>>;

    #[inline(always)]
    fn unpack<S: Simd>(blocks: Blocks<S>, mut take: impl FnMut(Group<S>)) {
        let scale = blocks.f16(blocks.words(0)[0], 0);
        take(Group::scaled(blocks.eight_words(2), [scale; 2]));
    }
}

/// A scale, perhaps a minimum, perhaps each weight's fifth bit, and 16 bytes of nibbles. Files of
/// K-quants have these where a row is no multiple of 256.
pub struct Plain<C>(PhantomData<C>);
pub type Q4_0 = Plain<Whole<4>>;
pub type Q4_1 = Plain<WithMinimum<Whole<4>>>;
pub type Q5_0 = Plain<Whole<5>>;
pub type Q5_1 = Plain<WithMinimum<Whole<5>>>;

impl<C: Scheme> Format for Plain<C> {
    const WIDTH: usize = 32;
    const BYTES: usize = 4 * C::BITS as usize + if C::HAS_MINIMUM { 4 } else { 2 };
    const ZERO: i32 = 1 << (C::BITS - 1);
    type Scheme = Fine<C>;

    #[inline(always)]
    fn unpack<S: Simd>(blocks: Blocks<S>, mut take: impl FnMut(Group<S>)) {
        let simd = blocks.simd;
        let head = blocks.words(0)[0];
        let mut quants = blocks.nibbles(Self::BYTES - 16);
        if C::BITS == 5 {
            let fifth = blocks.words(Self::BYTES.saturating_sub(20))[0];
            unrolled!(index in [0, 1, 2, 3, 4, 5, 6, 7] {
                // Spreads four bits over four bytes.
                let mut bits = blocks.bits(fifth, 4 * index, 4);
                bits = simd.or(bits, simd.shift_left(bits, 7));
                bits = simd.or(bits, simd.shift_left(bits, 14));
                quants[index] = simd.or(quants[index], blocks.field(bits, 0, 1, 4));
            });
        }
        take(Group { quants, scales: [blocks.f16(head, 0); 2], minima: [blocks.f16(head, 1); 2] });
    }
}

/// An exponent, and 16 bytes of four-bit floats.
pub struct MxFp4;

impl Format for MxFp4 {
    const WIDTH: usize = 32;
    const BYTES: usize = 17;
    const ZERO: i32 = 12;
    type Scheme = Fine<Whole<5>>;

    #[inline(always)]
    fn unpack<S: Simd>(blocks: Blocks<S>, mut take: impl FnMut(Group<S>)) {
        /// Twice each float, above the zero.
        const VALUES: [i8; 16] = [12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0];
        let simd = blocks.simd;
        // The least exponents give zero, where the engine has a subnormal number.
        let exponent = simd.max_int(blocks.bits(blocks.words(0)[0], 0, 8), simd.splat_int(1));
        let scale = simd.shift_left(simd.add_int(exponent, simd.splat_int(-1)), 23);
        take(Group::scaled(blocks.entries(1, VALUES), [simd.with_bits(scale); 2]));
    }
}

const IQ4_VALUES: [i8; 16] =
    [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];

/// A scale, and 16 bytes of nibbles that stand for uneven values.
pub struct Iq4Nl;

impl Format for Iq4Nl {
    const WIDTH: usize = 32;
    const BYTES: usize = 18;
    type Scheme = Fine<Whole<8>>;

    #[inline(always)]
    fn unpack<S: Simd>(blocks: Blocks<S>, mut take: impl FnMut(Group<S>)) {
        let scale = blocks.f16(blocks.words(0)[0], 0);
        take(Group::scaled(blocks.entries(2, IQ4_VALUES), [scale; 2]));
    }
}

/// A unit, the high two and the low four bits of eight groups' scales, and their nibbles.
pub struct Iq4Xs;

impl Format for Iq4Xs {
    const WIDTH: usize = 256;
    const BYTES: usize = 136;
    type Scheme = Whole<8>;

    #[inline(always)]
    fn unpack<S: Simd>(blocks: Blocks<S>, mut take: impl FnMut(Group<S>)) {
        let simd = blocks.simd;
        let [head, low, ..] = blocks.words(0);
        let unit = blocks.f16(head, 0);
        unrolled!(group in [0, 1, 2, 3, 4, 5, 6, 7] {
            let high = simd.and(simd.shift_right(head, 12 + 2 * group), 0x30);
            let scale = blocks.times(unit, simd.or(blocks.bits(low, 4 * group, 4), high), 32);
            take(Group::scaled(blocks.entries(8 + 16 * group, IQ4_VALUES), [scale; 2]));
        });
    }
}

/// A byte with a scale and a minimum for each 16 weights, two runs of 32 bytes that hold four groups
/// each, and the two units.
pub struct Q2K;

impl Format for Q2K {
    const WIDTH: usize = 256;
    const BYTES: usize = 84;
    type Scheme = WithMinimum<Halves<2>>;

    #[inline(always)]
    fn unpack<S: Simd>(blocks: Blocks<S>, mut take: impl FnMut(Group<S>)) {
        let counts = blocks.words(0);
        let both = blocks.words(68)[3];
        let units = [blocks.f16(both, 0), blocks.negated(blocks.f16(both, 1))];
        for run in 0..2 {
            let packed = blocks.eight_words(16 + 32 * run);
            unrolled!(group in [0, 1, 2, 3] {
                let mut unpacked = Group::scaled(packed, units);
                for quants in &mut unpacked.quants {
                    *quants = blocks.field(*quants, 2 * group, 2, 0);
                }
                for half in 0..2 {
                    let (word, from) = (counts[2 * run + group / 2], group % 2 * 16 + 8 * half);
                    unpacked.scales[half] = blocks.times(units[0], blocks.bits(word, from, 4), 0);
                    unpacked.minima[half] = blocks.times(units[1], blocks.bits(word, from + 4, 4), 0);
                }
                take(unpacked);
            });
        }
    }
}

/// 32 bytes whose bit `i` is the third bit of group `i`, two runs of 32 bytes with the low bits of four
/// groups each, a 6-bit scale for each 16 weights, and a unit.
pub struct Q3K;

impl Format for Q3K {
    const WIDTH: usize = 256;
    const BYTES: usize = 110;
    const ZERO: i32 = 4;
    type Scheme = Halves<3>;

    #[inline(always)]
    fn unpack<S: Simd>(blocks: Blocks<S>, mut take: impl FnMut(Group<S>)) {
        let simd = blocks.simd;
        let [_, first, second, high] = blocks.words(92);
        let unit = blocks.f16(blocks.words(94)[3], 1);
        let third = blocks.eight_words(0);
        unrolled!(run in [0, 1] {
            let packed = blocks.eight_words(32 + 32 * run);
            unrolled!(group in [0, 1, 2, 3] {
                let mut unpacked = Group::scaled(packed, [unit; 2]);
                for (to, third) in unpacked.quants.iter_mut().zip(third) {
                    let low = blocks.field(*to, 2 * group, 2, 0);
                    *to = simd.or(low, blocks.field(third, 4 * run + group, 1, 2));
                }
                let low = blocks.field([first, second][group / 2], 4 * run, 4, 0);
                let counts = simd.or(low, blocks.field(high, 4 * run + group / 2 * 2, 2, 4));
                for (half, to) in unpacked.scales.iter_mut().enumerate() {
                    *to = blocks.times(unit, blocks.bits(counts, group % 2 * 16 + 8 * half, 8), 32);
                }
                take(unpacked);
            });
        });
    }
}

/// Two units, then a 6-bit scale and minimum for each of eight groups. With five bits, 32 bytes
/// follow whose bit `i` belongs to group `i`. Then each 32 bytes hold the low four bits of two groups.
pub struct Paired<const BITS: u32>;
pub type Q4K = Paired<4>;
pub type Q5K = Paired<5>;

impl<const BITS: u32> Format for Paired<BITS> {
    const WIDTH: usize = 256;
    const BYTES: usize = 16 + 32 * BITS as usize;
    type Scheme = WithMinimum<Whole<BITS>>;

    #[inline(always)]
    fn unpack<S: Simd>(blocks: Blocks<S>, mut take: impl FnMut(Group<S>)) {
        let simd = blocks.simd;
        let [both, scales, minima, rest] = blocks.words(0);
        let units = [blocks.f16(both, 0), blocks.negated(blocks.f16(both, 1))];
        // The last four groups keep their top two bits above those of the first four.
        let counts = [
            [blocks.field(scales, 0, 6, 0), blocks.field(minima, 0, 6, 0)],
            [
                simd.or(blocks.field(rest, 0, 4, 0), blocks.field(scales, 6, 2, 4)),
                simd.or(blocks.field(rest, 4, 4, 0), blocks.field(minima, 6, 2, 4)),
            ],
        ];
        let fifth = blocks.eight_words(16);
        unrolled!(pair in [0, 1, 2, 3] {
            let packed = blocks.eight_words(Self::BYTES - 128 + 32 * pair);
            unrolled!(half in [0, 1] {
                let group = 2 * pair + half;
                let mut quants = packed;
                for (to, fifth) in quants.iter_mut().zip(fifth) {
                    *to = blocks.field(*to, 4 * half, 4, 0);
                    if BITS == 5 {
                        *to = simd.or(*to, blocks.field(fifth, group, 1, 4));
                    }
                }
                let mut factors = units;
                for (to, counts) in factors.iter_mut().zip(counts[group / 4]) {
                    *to = blocks.times(*to, blocks.bits(counts, group % 4 * 8, 8), 0);
                }
                take(Group { quants, scales: [factors[0]; 2], minima: [factors[1]; 2] });
            });
        });
    }
}

/// 128 bytes of low four bits, 64 of high two bits, a signed byte to scale each 16 weights, and a
/// unit. Each half of those bits holds four groups.
pub struct Q6K;

impl Format for Q6K {
    const WIDTH: usize = 256;
    const BYTES: usize = 210;
    const ZERO: i32 = 32;
    type Scheme = Halves<6>;

    #[inline(always)]
    fn unpack<S: Simd>(blocks: Blocks<S>, mut take: impl FnMut(Group<S>)) {
        let simd = blocks.simd;
        let counts = blocks.words(192);
        let unit = blocks.f16(blocks.words(194)[3], 1);
        for run in 0..2 {
            let low = [blocks.eight_words(64 * run), blocks.eight_words(64 * run + 32)];
            let high = blocks.eight_words(128 + 32 * run);
            unrolled!(group in [0, 1, 2, 3] {
                let mut unpacked = Group::scaled(low[group % 2], [unit; 2]);
                for (to, high) in unpacked.quants.iter_mut().zip(high) {
                    let low = blocks.field(*to, group / 2 * 4, 4, 0);
                    *to = simd.or(low, blocks.field(high, 2 * group, 2, 4));
                }
                for (half, to) in unpacked.scales.iter_mut().enumerate() {
                    let (word, byte) = (counts[2 * run + group / 2], group % 2 * 2 + half);
                    *to = blocks.times(unit, simd.top_byte(simd.shift_left(word, 24 - 8 * byte)), 0);
                }
                take(unpacked);
            });
        }
    }
}
