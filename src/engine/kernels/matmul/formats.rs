//! The engine's quantised formats, unpacked from the file's own layout with a row in each lane.

use crate::engine::kernels::simd::{Simd, transposed, unrolled};

/// The weights of a row that are unpacked together, and the inputs that share a scale.
pub const GROUP: usize = 32;

/// 32 columns of `LANES` rows.
#[derive(Clone, Copy)]
pub struct Group<S: Simd> {
    /// Four columns each, a byte for each weight.
    pub quants: [S::Ints; 8],
    pub factors: [S::Floats; 2],
}

/// How a quant `q` and its group's two factors `a` and `b` make a weight.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Scaling {
    /// `a * (q - zero)`
    Whole { zero: i32 },
    /// `a * (q - zero)` in the first 16 columns, and `b * (q - zero)` in the others.
    Halves { zero: i32 },
    /// `a * q - b`
    Minimum,
}

pub trait Format {
    /// The weights and the bytes of a block.
    const WIDTH: usize;
    const BYTES: usize;
    const BITS: u32;
    const SCALING: Scaling;

    /// Gives `take` the groups of one block of each row, from left to right.
    fn unpack<S: Simd>(blocks: Blocks<S>, take: impl FnMut(Group<S>));
}

/// One block of each of `LANES` rows.
#[derive(Clone, Copy)]
pub struct Blocks<S> {
    simd: S,
    first: *const u8,
    stride: usize,
    bytes: usize,
}

impl<S: Simd> Blocks<S> {
    /// # Safety
    /// Blocks of format `F` lie at `first` and, `stride` bytes apart, after it.
    #[inline(always)]
    pub unsafe fn new<F: Format>(simd: S, first: *const u8, stride: usize) -> Self {
        Self { simd, first, stride, bytes: F::BYTES }
    }

    /// 16 bytes of each block, as four 32-bit words.
    #[inline(always)]
    fn words(self, at: usize) -> [S::Ints; 4] {
        assert!(at + 16 <= self.bytes);
        // SAFETY: the bytes lie within the blocks.
        unsafe { transposed(self.simd, self.first.add(at), self.stride) }
    }

    #[inline(always)]
    fn eight_words(self, at: usize) -> [S::Ints; 8] {
        let ([a, b, c, d], [e, f, g, h]) = (self.words(at), self.words(at + 16));
        [a, b, c, d, e, f, g, h]
    }

    /// The half-precision number in the low or the high half of a word.
    #[inline(always)]
    fn f16(self, word: S::Ints, half: usize) -> S::Floats {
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
}

/// A scale, and 32 signed bytes.
pub struct Q8_0;

impl Format for Q8_0 {
    const WIDTH: usize = 32;
    const BYTES: usize = 34;
    const BITS: u32 = 8;
    const SCALING: Scaling = Scaling::Whole { zero: 0 };

    #[inline(always)]
    fn unpack<S: Simd>(blocks: Blocks<S>, mut take: impl FnMut(Group<S>)) {
        let scale = blocks.f16(blocks.words(0)[0], 0);
        take(Group { quants: blocks.eight_words(2), factors: [scale; 2] });
    }
}

/// A scale, and 16 bytes whose low halves are the first 16 weights.
pub struct Q4_0;

impl Format for Q4_0 {
    const WIDTH: usize = 32;
    const BYTES: usize = 18;
    const BITS: u32 = 4;
    const SCALING: Scaling = Scaling::Whole { zero: 8 };

    #[inline(always)]
    fn unpack<S: Simd>(blocks: Blocks<S>, mut take: impl FnMut(Group<S>)) {
        let (scale, packed) = (blocks.f16(blocks.words(0)[0], 0), blocks.words(2));
        let mut quants = [packed[0]; 8];
        for (index, to) in quants.iter_mut().enumerate() {
            *to = blocks.field(packed[index % 4], index / 4 * 4, 4, 0);
        }
        take(Group { quants, factors: [scale; 2] });
    }
}

/// Like `Q4_0`, with perhaps an offset and then each weight's fifth bit before the 16 bytes. Files of
/// K-quants have these where a row is no multiple of 256.
pub struct FiveBits<const HAS_OFFSET: bool>;
pub type Q5_0 = FiveBits<false>;
pub type Q5_1 = FiveBits<true>;

impl<const HAS_OFFSET: bool> Format for FiveBits<HAS_OFFSET> {
    const WIDTH: usize = 32;
    const BYTES: usize = if HAS_OFFSET { 24 } else { 22 };
    const BITS: u32 = 5;
    const SCALING: Scaling =
        if HAS_OFFSET { Scaling::Minimum } else { Scaling::Whole { zero: 16 } };

    #[inline(always)]
    fn unpack<S: Simd>(blocks: Blocks<S>, mut take: impl FnMut(Group<S>)) {
        let (simd, head, packed) =
            (blocks.simd, blocks.words(0)[0], blocks.words(Self::BYTES - 16));
        let (fifth, mut quants) = (blocks.words(Self::BYTES - 20)[0], [head; 8]);
        unrolled!(index in [0, 1, 2, 3, 4, 5, 6, 7] {
            // Spreads four bits over four bytes.
            let mut bits = simd.and(simd.shift_right(fifth, 4 * index), 0xf);
            bits = simd.or(bits, simd.shift_left(bits, 7));
            bits = simd.or(bits, simd.shift_left(bits, 14));
            let low = blocks.field(packed[index % 4], index / 4 * 4, 4, 0);
            quants[index] = simd.or(low, blocks.field(bits, 0, 1, 4));
        });
        let minimum = simd.sub(simd.splat(0.0), blocks.f16(head, 1));
        take(Group { quants, factors: [blocks.f16(head, 0), minimum] });
    }
}

/// Two scales, then a 6-bit scale and minimum for each of eight groups. With five bits, 32 bytes
/// follow whose bit `i` belongs to group `i`. Then each 32 bytes hold the low four bits of two groups.
pub struct WithMinimum<const BITS: u32>;
pub type Q4K = WithMinimum<4>;
pub type Q5K = WithMinimum<5>;

impl<const BITS: u32> Format for WithMinimum<BITS> {
    const WIDTH: usize = 256;
    const BYTES: usize = 16 + 32 * BITS as usize;
    const BITS: u32 = BITS;
    const SCALING: Scaling = Scaling::Minimum;

    #[inline(always)]
    fn unpack<S: Simd>(blocks: Blocks<S>, mut take: impl FnMut(Group<S>)) {
        let (simd, [both, scales, minima, rest]) = (blocks.simd, blocks.words(0));
        let units = [blocks.f16(both, 0), blocks.f16(both, 1)];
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
                let (group, mut quants, mut factors) = (2 * pair + half, packed, units);
                for (to, fifth) in quants.iter_mut().zip(fifth) {
                    *to = blocks.field(*to, 4 * half, 4, 0);
                    if BITS == 5 {
                        *to = simd.or(*to, blocks.field(fifth, group, 1, 4));
                    }
                }
                for (to, counts) in factors.iter_mut().zip(counts[group / 4]) {
                    let count = simd.and(simd.shift_right(counts, group % 4 * 8), 0xff);
                    *to = simd.mul(*to, simd.float(count));
                }
                take(Group { quants, factors });
            });
        });
    }
}

/// 128 bytes of low four bits, 64 of high two bits, a signed byte to scale each 16 weights, and a
/// scale. Each half of those bits holds four groups.
pub struct Q6K;

impl Format for Q6K {
    const WIDTH: usize = 256;
    const BYTES: usize = 210;
    const BITS: u32 = 6;
    const SCALING: Scaling = Scaling::Halves { zero: 32 };

    #[inline(always)]
    fn unpack<S: Simd>(blocks: Blocks<S>, mut take: impl FnMut(Group<S>)) {
        let (simd, scales) = (blocks.simd, blocks.words(192));
        let unit = blocks.f16(blocks.words(194)[3], 1);
        for half in 0..2 {
            let low = [blocks.eight_words(64 * half), blocks.eight_words(64 * half + 32)];
            let high = blocks.eight_words(128 + 32 * half);
            unrolled!(group in [0, 1, 2, 3] {
                let (mut quants, mut factors) = (low[group % 2], [unit; 2]);
                for (to, high) in quants.iter_mut().zip(high) {
                    let low = blocks.field(*to, group / 2 * 4, 4, 0);
                    *to = simd.or(low, blocks.field(high, 2 * group, 2, 4));
                }
                for (index, to) in factors.iter_mut().enumerate() {
                    let (word, byte) = (scales[2 * half + group / 2], group % 2 * 2 + index);
                    let count = simd.top_byte(simd.shift_left(word, 24 - 8 * byte));
                    *to = simd.mul(*to, simd.float(count));
                }
                take(Group { quants, factors });
            });
        }
    }
}
