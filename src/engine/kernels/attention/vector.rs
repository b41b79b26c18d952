//! The inner loops. Every sum runs in one fixed order, whatever is computed beside it.

use std::arch::x86_64::*;
use std::f32::consts::{LN_2, LOG2_E};

use super::block::Rows;
use crate::engine::kernels::simd::{Simd, prefetch, read, write};

/// Keys are taken this many at a time, counted from the start of the cache.
pub const BLOCK: usize = 128;
/// The rows of one product that the registers hold.
pub const BAND: usize = 6;

/// Minus infinity in half precision, which is how a mask hides a key.
const HIDDEN: i16 = 0xfc00_u16 as i16;
/// Weights below two to this power are zero, which keeps slow subnormal numbers out.
const LEAST_EXPONENT: f32 = -80.0;
/// Two to a power within a half of zero, highest coefficient first; good to 3 parts in 10 million.
const EXP2: [f32; 6] = [0.001_326_472_7, 0.009_671_513, 0.055_507_336, 0.240_222_42, LN_2, 1.0];

/// 16 half-precision numbers.
#[derive(Clone, Copy, Default)]
#[repr(C, align(32))]
pub struct Halves([u16; 16]);

pub fn flat(halves: &[Halves]) -> &[u16] {
    // SAFETY: they consist of such numbers, without padding.
    unsafe { std::slice::from_raw_parts(halves.as_ptr().cast(), halves.len() * 16) }
}

/// Memory that is wanted next. Each step of a product asks for some, so that waiting for memory and
/// computing overlap.
#[derive(Clone, Copy, Default)]
pub struct Ahead<'a> {
    pub rest: &'a [u16],
    /// Of every `stride` numbers, the first `width` are wanted.
    pub width: usize,
    pub stride: usize,
    pub rows_a_step: usize,
}

impl Ahead<'_> {
    #[inline(always)]
    fn step(&mut self) {
        for _ in 0..self.rows_a_step {
            let Some(row) = self.rest.get(..self.width) else { return };
            for line in row.chunks(32) {
                prefetch(line.as_ptr().cast());
            }
            self.rest = self.rest.get(self.stride..).unwrap_or_default();
        }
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

/// Puts the block of a cache that begins at `from` in `to`, row after row and in half precision.
pub fn gather<S: Simd>(simd: S, from: &[u16], of: &Rows<'_, u16>, to: &mut [Halves]) {
    let rows = to.chunks_exact_mut(of.width / 16).zip(from.chunks(of.strides[0])).take(BLOCK);
    simd.enter(
        #[inline(always)]
        move || {
            for (to, from) in rows {
                if of.span == of.width {
                    for (to, from) in to.iter_mut().zip(from.as_chunks().0) {
                        // Otherwise this becomes a call of `memcpy`, which costs more than the copy.
                        *std::hint::black_box(to) = Halves(*from);
                    }
                    continue;
                }
                // A `q8_0` block is a scale and 32 signed bytes.
                for (to, [scale, quants @ ..]) in
                    to.as_chunks_mut::<2>().0.iter_mut().zip(from.as_chunks::<17>().0)
                {
                    let scale = simd.widen_f16(simd.narrow(simd.splat_int(i32::from(*scale))));
                    for at in (0..32).step_by(S::LANES) {
                        // SAFETY: both hold 32 numbers.
                        unsafe {
                            let quants = simd.widen_i8(read(quants.as_ptr().byte_add(at)));
                            let halves = simd.to_f16(simd.mul(simd.float(quants), scale));
                            write(to.as_mut_ptr().cast::<u16>().add(at), halves);
                        }
                    }
                }
            }
        },
    )
}

/// Turns a block's keys on their side: `to` gets a row of `BLOCK` numbers for each dimension.
pub fn transpose<S: Simd>(simd: S, keys: &[u16], stride: usize, to: &mut [Halves]) {
    let to = to.as_chunks_mut::<{ BLOCK / 16 }>().0.as_chunks_mut::<8>().0;
    assert!(keys.len() >= (BLOCK - 1) * stride + to.len() * 8);
    simd.enter(
        #[inline(always)]
        // SAFETY: every `Simd` has AVX2, and `keys` has `BLOCK` rows of `to.len() * 8` numbers.
        move || unsafe {
            for column in 0..BLOCK / 16 {
                for (at, to) in to.iter_mut().enumerate() {
                    let first = keys.as_ptr().add(column * 16 * stride + at * 8);
                    let mut rows = [_mm256_setzero_si256(); 8];
                    for (index, row) in rows.iter_mut().enumerate() {
                        let low = first.add(index * stride);
                        *row = _mm256_set_m128i(read(low.add(8 * stride)), read(low));
                    }
                    // Three perfect shuffles transpose eight rows.
                    for _ in 0..3 {
                        let old = rows;
                        for index in 0..4 {
                            rows[2 * index] = _mm256_unpacklo_epi16(old[index], old[index + 4]);
                            rows[2 * index + 1] = _mm256_unpackhi_epi16(old[index], old[index + 4]);
                        }
                    }
                    for (to, row) in to.iter_mut().zip(rows) {
                        write(&mut to[column], row);
                    }
                }
            }
        },
    )
}

/// The matrix product of at most `BAND` rows with `right`. It and `to` have `width` columns, a
/// multiple of 16.
pub fn multiply<'a, S: Simd>(
    simd: S,
    left: impl ExactSizeIterator<Item = &'a [f32]>,
    right: &[Halves],
    width: usize,
    to: &mut [f32],
    ahead: &mut [Ahead<'_>; 2],
) {
    let (count, mut rows) = (left.len(), [&[][..]; BAND]);
    rows.iter_mut().zip(left).for_each(|(to, row)| *to = row);
    // As many columns at a time as the registers hold, to keep enough sums in flight.
    let fits = |vectors: usize| width.is_multiple_of(vectors * S::LANES);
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
    product(simd, &rows, flat(right), width, to, ahead);
}

fn product<S: Simd, const ROWS: usize, const VECTORS: usize>(
    simd: S,
    left: &[&[f32]; BAND],
    right: &[u16],
    width: usize,
    to: &mut [f32],
    ahead: &mut [Ahead<'_>; 2],
) {
    let depth = right.len() / width;
    let left: [_; ROWS] = std::array::from_fn(|row| left[row][..depth].as_ptr());
    let to = to[..ROWS * width].as_mut_ptr();
    simd.enter(
        #[inline(always)]
        move || {
            for step in 0..width / (VECTORS * S::LANES) {
                let column = step * VECTORS * S::LANES;
                for ahead in &mut *ahead {
                    ahead.step();
                }
                let mut sums = [[simd.splat(0.0); VECTORS]; ROWS];
                for at in 0..depth {
                    let mut terms = [simd.splat(0.0); VECTORS];
                    for (vector, term) in terms.iter_mut().enumerate() {
                        let index = at * width + column + vector * S::LANES;
                        // SAFETY: `at < depth`, and the vector lies within the width.
                        *term = simd.widen_f16(unsafe { read(right.as_ptr().add(index)) });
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
