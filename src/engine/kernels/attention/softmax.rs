//! Turns one row's scores over a block into weights. Cells that the mask hides may hold anything that
//! an earlier conversation left there, so they are dropped, never multiplied by zero.

use std::f32::consts::LOG2_E;
use std::ops::Range;

use super::fixed::BLOCK;
use crate::engine::kernels::simd::{Simd, exp2, read, write};

/// Weights below two to this power are zero, which keeps slow subnormal numbers out.
pub const LEAST_EXPONENT: f32 = -32.0;

pub type Scores = [f32; BLOCK];
pub type Mask = [u16; BLOCK];

/// A bit for each key of a block that the mask leaves visible.
#[inline(always)]
pub fn visible<S: Simd>(simd: S, mask: &Mask) -> u128 {
    let mut hidden = 0;
    for at in (0..BLOCK / S::LANES).map(|vector| vector * S::LANES) {
        // SAFETY: the vector lies within the mask.
        let mask = simd.widen_f16(unsafe { read(mask.as_ptr().add(at)) });
        hidden |= u128::from(simd.below(mask, f32::MIN)) << at;
    }
    !hidden
}

/// Replaces each vector of these keys' scores. `change` also gets its place.
#[inline(always)]
fn update<S: Simd>(
    scores: &mut Scores,
    keys: &Range<usize>,
    mut change: impl FnMut(usize, S::Floats) -> S::Floats,
) {
    for (index, vector) in scores[keys.clone()].chunks_exact_mut(S::LANES).enumerate() {
        let at = keys.start + index * S::LANES;
        // SAFETY: the chunk is a vector long.
        unsafe { write(vector.as_mut_ptr(), change(at, read(vector.as_ptr()))) };
    }
}

/// Makes the sums of a product into scores: scaled by the keys' `lengths` and by `factor`, squeezed
/// within `cap` unless that is zero, and masked. Returns the greatest.
#[inline(always)]
pub fn score<S: Simd>(
    simd: S,
    sums: &mut Scores,
    keys: &Range<usize>,
    lengths: &Scores,
    [factor, cap]: [f32; 2],
    mask: &Mask,
) -> f32 {
    let mut peak = simd.splat(f32::NEG_INFINITY);
    update::<S>(
        sums,
        keys,
        #[inline(always)]
        |at, sum| {
            // SAFETY: both are as long as the scores.
            let (length, mask) =
                unsafe { (read(lengths.as_ptr().add(at)), read(mask.as_ptr().add(at))) };
            let mask = simd.widen_f16(mask);
            let score = simd.zero_below(mask, f32::MIN, simd.mul(sum, length));
            let score = match cap == 0.0 {
                true => simd.fma(score, simd.splat(factor), mask),
                false => simd.fma(tanh(simd, score, factor / cap), simd.splat(cap), mask),
            };
            peak = simd.max(peak, score);
            score
        },
    );
    simd.greatest(peak)
}

#[inline(always)]
fn tanh<S: Simd>(simd: S, numbers: S::Floats, factor: f32) -> S::Floats {
    let power = simd.mul(numbers, simd.splat(-2.0 * LOG2_E * factor));
    // The bounds keep the power finite, and let a NaN through.
    let power = exp2(simd, simd.max(simd.splat(-100.0), simd.min(simd.splat(100.0), power)));
    let one = simd.splat(1.0);
    simd.div(simd.sub(one, power), simd.add(one, power))
}

/// Makes scores into weights over two to the power `peak`, each times the magnitude of its value.
/// Returns the sum of the plain weights, and that of the squares of what it wrote.
#[inline(always)]
pub fn weigh<S: Simd>(
    simd: S,
    scores: &mut Scores,
    keys: &Range<usize>,
    magnitudes: &Scores,
    peak: f32,
) -> [f32; 2] {
    let [mut total, mut squares] = [simd.splat(0.0); 2];
    update::<S>(
        scores,
        keys,
        #[inline(always)]
        |at, score| {
            let exponent = simd.fma(score, simd.splat(LOG2_E), simd.splat(-peak));
            let weight = exp2(simd, exponent);
            total = simd.add(total, simd.zero_below(exponent, LEAST_EXPONENT, weight));
            // SAFETY: the magnitudes are as long as the scores.
            let weight = simd.mul(weight, unsafe { read(magnitudes.as_ptr().add(at)) });
            let weight = simd.zero_below(exponent, LEAST_EXPONENT, weight);
            squares = simd.fma(weight, weight, squares);
            weight
        },
    );
    let [total, squares, ..] = simd.totals([total, squares, total, squares]);
    [total, squares]
}
