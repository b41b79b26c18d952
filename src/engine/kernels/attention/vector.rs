//! The inner loops. Every sum runs in one fixed order, whatever is computed beside it.

use std::arch::x86_64::*;
use std::f32::consts::{LN_2, LOG2_E};
use std::ops::Range;

use crate::engine::kernels::simd::{Simd, prefetch, read, write};

/// Keys are taken this many at a time, counted from the start of the cache.
pub const BLOCK: usize = 128;
/// The rows of one product that the registers hold.
pub const BAND: usize = 6;

/// Keys are asked for this many rows before they are needed.
const AHEAD: usize = 16;
/// Minus infinity in half precision, which is how a mask hides a key.
const HIDDEN: i16 = 0xfc00_u16 as i16;
/// Weights below two to this power are zero, which keeps slow subnormal numbers out.
const LEAST_EXPONENT: f32 = -80.0;
/// Two to a power within a half of zero, highest coefficient first; good to 3 parts in 10 million.
const EXP2: [f32; 6] = [0.001_326_472_7, 0.009_671_513, 0.055_507_336, 0.240_222_42, LN_2, 1.0];

/// Half-precision numbers, in rows of whole strips of 16 columns.
#[derive(Clone, Copy)]
pub struct Plane<'a> {
    pub data: &'a [u16],
    pub height: usize,
    pub width: usize,
    /// How far it is to the next row, and to the next strip.
    pub steps: [usize; 2],
}

impl Plane<'_> {
    pub fn rows(self, rows: Range<usize>) -> Self {
        Self { data: &self.data[rows.start * self.steps[0]..], height: rows.len(), ..self }
    }

    /// Where a number lies.
    #[inline(always)]
    fn at(self, row: usize, column: usize) -> *const u16 {
        let index = row * self.steps[0] + column / 16 * self.steps[1] + column % 16;
        self.data.as_ptr().wrapping_add(index)
    }

    fn assert_complete(self) {
        assert!(self.width.is_multiple_of(16));
        assert!(self.at(self.height - 1, self.width - 1) < self.data.as_ptr_range().end);
    }
}

/// Room for a plane that lies strip after strip, which is the order that a product reads it in.
#[derive(Default)]
pub struct Packed(Vec<Strip>);

#[derive(Clone, Copy, Default)]
#[repr(C, align(32))]
struct Strip([u16; 16]);

impl Packed {
    /// Makes room. Returns its start, and how far it is to the next strip.
    fn prepare(&mut self, height: usize, width: usize) -> (*mut u16, usize) {
        // Strips a power of two apart would compete for the same places in the CPU's cache.
        let length = height + 2;
        self.0.resize(self.0.len().max(length * width / 16), Strip::default());
        (self.0.as_mut_ptr().cast(), length * 16)
    }

    fn plane(&self, height: usize, width: usize, strip: usize) -> Plane<'_> {
        // SAFETY: strips consist of such numbers, without padding.
        let data = unsafe { std::slice::from_raw_parts(self.0.as_ptr().cast(), self.0.len() * 16) };
        Plane { data, height, width, steps: [16, strip] }
    }

    pub fn copy<S: Simd>(&mut self, simd: S, from: Plane<'_>) -> Plane<'_> {
        from.assert_complete();
        let (to, strip) = self.prepare(from.height, from.width);
        simd.enter(
            #[inline(always)]
            move || {
                for row in 0..from.height {
                    for index in 0..from.width / 16 {
                        // SAFETY: both have that strip of that row.
                        unsafe {
                            let numbers: __m256i = read(from.at(row, index * 16));
                            write(to.add(index * strip + row * 16), numbers);
                        }
                    }
                }
            },
        );
        self.plane(from.height, from.width, strip)
    }

    /// Takes a block of a `q8_0` cache, in whose rows each 32 signed bytes follow their scale.
    pub fn dequantise<S: Simd>(&mut self, simd: S, from: Plane<'_>) -> Plane<'_> {
        let Plane { data: from, width, steps: [stride, _], .. } = from;
        let (to, strip) = self.prepare(BLOCK, width);
        simd.enter(
            #[inline(always)]
            move || {
                for row in 0..BLOCK {
                    let blocks = &from[row * stride..].as_chunks::<17>().0[..width / 32];
                    for (block, [scale, quants @ ..]) in blocks.iter().enumerate() {
                        let scale = simd.widen_f16(simd.narrow(simd.splat_int(i32::from(*scale))));
                        for at in (0..32).step_by(S::LANES) {
                            let place = (2 * block + at / 16) * strip + row * 16 + at % 16;
                            // SAFETY: the block has 32 bytes, and there is room for its two strips.
                            unsafe {
                                let quants = simd.widen_i8(read(quants.as_ptr().byte_add(at)));
                                write(
                                    to.add(place),
                                    simd.to_f16(simd.mul(simd.float(quants), scale)),
                                );
                            }
                        }
                    }
                }
            },
        );
        self.plane(BLOCK, width, strip)
    }

    /// Turns a block's keys on their side. Meanwhile it asks for the memory of later keys, and for
    /// that of `values`.
    pub fn transpose<S: Simd>(&mut self, simd: S, keys: Plane<'_>, values: Plane<'_>) -> Plane<'_> {
        keys.rows(0..BLOCK).assert_complete();
        let (to, strip) = self.prepare(keys.width, BLOCK);
        simd.enter(
            #[inline(always)]
            // SAFETY: every `Simd` has AVX2, the keys are all there, and so is the room for them.
            move || unsafe {
                for first in (0..BLOCK).step_by(8) {
                    for column in (0..keys.width / 16).map(|index| index * 16) {
                        // Two steps use a cache line of each of eight rows.
                        for row in 0..4 {
                            let (row, column) = (first + column % 32 / 4 + row, column / 32 * 32);
                            prefetch(keys.at(row + AHEAD, column).cast(), 64);
                            prefetch(values.at(row, column).cast(), 64);
                        }
                        let mut rows = [_mm256_setzero_si256(); 8];
                        for (index, row) in rows.iter_mut().enumerate() {
                            *row = read(keys.at(first + index, column));
                        }
                        // Three perfect shuffles transpose eight rows, in each half of the vectors.
                        for _ in 0..3 {
                            let old = rows;
                            for index in 0..4 {
                                let (upper, lower) = (old[index], old[index + 4]);
                                rows[2 * index] = _mm256_unpacklo_epi16(upper, lower);
                                rows[2 * index + 1] = _mm256_unpackhi_epi16(upper, lower);
                            }
                        }
                        let to = to.add(first / 16 * strip + column * 16 + first % 16);
                        for (index, row) in rows.into_iter().enumerate() {
                            write(to.add(index * 16), _mm256_castsi256_si128(row));
                            write(to.add((index + 8) * 16), _mm256_extracti128_si256::<1>(row));
                        }
                    }
                }
            },
        );
        self.plane(keys.width, BLOCK, strip)
    }
}

/// A bit for each key of a block that the mask leaves visible.
pub fn visible(mask: &[u16; BLOCK]) -> u128 {
    // SAFETY: every x86-64 CPU has these instructions, and the sizes of what is read agree.
    !mask.as_chunks::<16>().0.iter().rev().fold(0, |all, sixteen| unsafe {
        let ([low, high], hidden): ([__m128i; 2], _) = (read(sixteen), _mm_set1_epi16(HIDDEN));
        let bytes = _mm_packs_epi16(_mm_cmpeq_epi16(low, hidden), _mm_cmpeq_epi16(high, hidden));
        all << 16 | _mm_movemask_epi8(bytes) as u128
    })
}

/// The matrix product of at most `BAND` rows with `right`. From `ahead` on, it asks for as much memory
/// as it reads.
pub fn multiply<'a, S: Simd>(
    simd: S,
    left: impl ExactSizeIterator<Item = &'a [f32]>,
    right: Plane<'_>,
    to: &mut [f32],
    ahead: Option<*const u8>,
) {
    let (count, mut rows) = (left.len(), [&[][..]; BAND]);
    rows.iter_mut().zip(left).for_each(|(to, row)| *to = row);
    // As many columns at a time as the registers hold, to keep enough sums in flight.
    let fits = |vectors: usize| right.width.is_multiple_of(vectors * S::LANES);
    macro_rules! widest {
        ($rows:literal) => {
            match () {
                _ if (S::WIDE || $rows <= 3) && fits(4) => product::<S, $rows, 4>,
                _ if S::WIDE && !fits(2) => product::<S, $rows, 1>,
                _ => product::<S, $rows, 2>,
            }
        };
    }
    let product = match count {
        1 => widest!(1),
        2 => widest!(2),
        3 => widest!(3),
        4 => widest!(4),
        5 => widest!(5),
        _ => widest!(6),
    };
    product(simd, &rows, right, to, ahead);
}

fn product<S: Simd, const ROWS: usize, const VECTORS: usize>(
    simd: S,
    left: &[&[f32]; BAND],
    right: Plane<'_>,
    to: &mut [f32],
    ahead: Option<*const u8>,
) {
    right.assert_complete();
    let Plane { height: depth, width, .. } = right;
    let left: [_; ROWS] = std::array::from_fn(|row| left[row][..depth].as_ptr());
    let to = to[..ROWS * width].as_mut_ptr();
    simd.enter(
        #[inline(always)]
        move || {
            for step in 0..width / (VECTORS * S::LANES) {
                let column = step * VECTORS * S::LANES;
                let mut sums = [[simd.splat(0.0); VECTORS]; ROWS];
                for at in 0..depth {
                    if let Some(ahead) = ahead {
                        let bytes = 2 * VECTORS * S::LANES;
                        prefetch(ahead.wrapping_add((step * depth + at) * bytes), bytes);
                    }
                    let mut terms = [simd.splat(0.0); VECTORS];
                    for (vector, term) in terms.iter_mut().enumerate() {
                        let from = right.at(at, column + vector * S::LANES);
                        // SAFETY: the vector lies within the plane.
                        *term = simd.widen_f16(unsafe { read(from) });
                    }
                    for (sums, left) in sums.iter_mut().zip(left) {
                        // SAFETY: the row was cut to `depth` numbers.
                        let left = simd.splat(unsafe { *left.add(at) });
                        for (sum, term) in sums.iter_mut().zip(terms) {
                            *sum = simd.fma(left, term, *sum);
                        }
                    }
                }
                for (row, sums) in sums.into_iter().enumerate() {
                    // SAFETY: `to` was cut to `ROWS` rows.
                    unsafe { write(to.add(row * width + column), sums) };
                }
            }
        },
    )
}

/// Replaces each vector of `numbers`, whose length is a multiple of 16. `change` also gets its place.
#[inline(always)]
fn update<S: Simd>(numbers: &mut [f32], mut change: impl FnMut(usize, S::Floats) -> S::Floats) {
    for (index, vector) in numbers.chunks_exact_mut(S::LANES).enumerate() {
        // SAFETY: the chunk is a vector long.
        unsafe { write(vector.as_mut_ptr(), change(index * S::LANES, read(vector.as_ptr()))) };
    }
}

/// Scales, caps and masks a block's scores, as binary logarithms of weights. Returns the largest.
#[inline(always)]
pub fn exponents<S: Simd>(
    simd: S,
    scores: &mut [f32; BLOCK],
    scale: f32,
    cap: f32,
    mask: &[u16; BLOCK],
) -> f32 {
    let mut factor = scale * LOG2_E;
    if cap != 0.0 {
        let (one, inner) = (simd.splat(1.0), simd.splat(-2.0 * factor / cap));
        update::<S>(
            scores,
            #[inline(always)]
            |_, score| {
                // The hyperbolic tangent. The bound keeps the power finite, and lets a NaN through.
                let power = simd.min(simd.splat(-LEAST_EXPONENT), simd.mul(score, inner));
                let power = exp2(simd, power);
                simd.div(simd.sub(one, power), simd.add(one, power))
            },
        );
        factor = cap * LOG2_E;
    }
    let mut peaks = [simd.splat(f32::NEG_INFINITY); 2];
    update::<S>(
        scores,
        #[inline(always)]
        |at, score| {
            // SAFETY: the mask is as long as the scores.
            let mask = simd.widen_f16(unsafe { read(mask.as_ptr().add(at)) });
            // A hidden cell may hold anything that an earlier conversation left there.
            let score = simd.zero_below(mask, simd.splat(f32::MIN), score);
            let score = simd.fma(score, simd.splat(factor), simd.mul(mask, simd.splat(LOG2_E)));
            peaks = [peaks[1], simd.max(peaks[0], score)];
            score
        },
    );
    simd.greatest(simd.max(peaks[0], peaks[1]))
}

/// Raises two to each exponent less `peak`, and returns the sum.
#[inline(always)]
pub fn powers<S: Simd>(simd: S, exponents: &mut [f32; BLOCK], peak: f32) -> f32 {
    let mut totals = simd.splat(0.0);
    update::<S>(
        exponents,
        #[inline(always)]
        |_, exponent| {
            let power = exp2(simd, simd.sub(exponent, simd.splat(peak)));
            totals = simd.add(totals, power);
            power
        },
    );
    simd.total(totals)
}

/// Makes `sums` into `sums * old + more * new`.
#[inline(always)]
pub fn blend<S: Simd>(simd: S, sums: &mut [f32], old: f32, more: &[f32], new: f32) {
    let more = more[..sums.len()].as_ptr();
    update::<S>(
        sums,
        #[inline(always)]
        |at, sum| {
            // SAFETY: `more` is as long as `sums`.
            let more = simd.mul(unsafe { read(more.add(at)) }, simd.splat(new));
            simd.fma(sum, simd.splat(old), more)
        },
    );
}

/// Two to a power that is not positive.
#[inline(always)]
pub fn fade<S: Simd>(simd: S, power: f32) -> f32 {
    simd.first(exp2(simd, simd.splat(power)))
}

#[inline(always)]
fn exp2<S: Simd>(simd: S, power: S::Floats) -> S::Floats {
    let whole = simd.round(power);
    let rest = simd.sub(power, simd.float(whole));
    let mut value = simd.splat(EXP2[0]);
    for &coefficient in &EXP2[1..] {
        value = simd.fma(value, rest, simd.splat(coefficient));
    }
    let scaled = simd.with_bits(simd.add_int(simd.bits(value), simd.shift_left(whole, 23)));
    simd.zero_below(power, simd.splat(LEAST_EXPONENT), scaled)
}
