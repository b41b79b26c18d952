//! The inner loops, in AVX2. Every sum runs in one fixed order, whatever is computed beside it.

use std::arch::x86_64::*;
use std::array::from_fn;
use std::f32::consts::{LN_2, LOG2_E};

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

pub type Halves = [u16; 8];

pub fn is_supported() -> bool {
    is_x86_feature_detected!("avx2")
        && is_x86_feature_detected!("fma")
        && is_x86_feature_detected!("f16c")
}

fn load(from: &[f32; 8]) -> __m256 {
    // SAFETY: the sizes agree and every bit pattern is valid.
    unsafe { std::mem::transmute(*from) }
}

fn floats(vector: __m256) -> [f32; 8] {
    // SAFETY: the sizes agree and every bit pattern is valid.
    unsafe { std::mem::transmute(vector) }
}

fn bits(from: &Halves) -> __m128i {
    // SAFETY: the sizes agree and every bit pattern is valid.
    unsafe { std::mem::transmute(*from) }
}

fn halves(vector: __m256i) -> [Halves; 2] {
    // SAFETY: the sizes agree and every bit pattern is valid.
    unsafe { std::mem::transmute(vector) }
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
    #[target_feature(enable = "avx2,fma,f16c")]
    fn step(&mut self) {
        for _ in 0..self.rows_a_step {
            let Some(row) = self.rest.get(..self.width) else { return };
            for line in row.chunks(32) {
                _mm_prefetch::<_MM_HINT_T1>(line.as_ptr().cast());
            }
            self.rest = self.rest.get(self.stride..).unwrap_or_default();
        }
    }
}

/// A bit for each key of a block that the mask leaves visible.
#[target_feature(enable = "avx2,fma,f16c")]
pub fn visible(mask: &[u16]) -> u128 {
    let hidden = |eight| _mm_cmpeq_epi16(bits(eight), _mm_set1_epi16(HIDDEN));
    let pairs = mask[..BLOCK].as_chunks().0.as_chunks().0.iter();
    !pairs.rev().fold(0, |all, [low, high]| {
        all << 16 | _mm_movemask_epi8(_mm_packs_epi16(hidden(low), hidden(high))) as u128
    })
}

/// Turns a block's keys on their side: `to` gets a row of `BLOCK` numbers for each dimension.
#[target_feature(enable = "avx2,fma,f16c")]
pub fn transpose(keys: &[u16], stride: usize, to: &mut [Halves]) {
    let to = to.as_chunks_mut::<2>().0.as_chunks_mut::<{ BLOCK / 16 }>().0.as_chunks_mut::<8>().0;
    for column in 0..BLOCK / 16 {
        let keys = &keys[column * 16 * stride..][..15 * stride + to.len() * 8];
        for (at, to) in to.iter_mut().enumerate() {
            // SAFETY: `keys` was cut to 16 rows of `to.len() * 8` numbers.
            let key = |i| unsafe { _mm_loadu_si128(keys.as_ptr().add(i * stride + at * 8).cast()) };
            let mut rows: [_; 8] = from_fn(|i| _mm256_set_m128i(key(i + 8), key(i)));
            // Three perfect shuffles transpose eight rows.
            for _ in 0..3 {
                rows = from_fn(|i| match i % 2 {
                    0 => _mm256_unpacklo_epi16(rows[i / 2], rows[i / 2 + 4]),
                    _ => _mm256_unpackhi_epi16(rows[i / 2], rows[i / 2 + 4]),
                });
            }
            for (to, row) in to.iter_mut().zip(rows) {
                to[column] = halves(row);
            }
        }
    }
}

/// The matrix product of at most `BAND` rows with `right`. It and `to` have `width` columns, a
/// multiple of 16.
#[target_feature(enable = "avx2,fma,f16c")]
pub fn multiply(
    left: &[&[f32]],
    right: &[Halves],
    width: usize,
    to: &mut [f32],
    ahead: &mut [Ahead<'_>; 2],
) {
    // Few rows take more columns at a time, to keep enough sums in flight.
    let product = match (left.len(), width.is_multiple_of(32)) {
        (1, true) => product::<1, 4>,
        (2, true) => product::<2, 4>,
        (1, _) => product::<1, 2>,
        (2, _) => product::<2, 2>,
        (3, _) => product::<3, 2>,
        (4, _) => product::<4, 2>,
        (5, _) => product::<5, 2>,
        _ => product::<BAND, 2>,
    };
    product(left, right, width / 8, to.as_chunks_mut().0, ahead);
}

// Inlined, or with bounds checks, the loop runs out of registers and takes twice as long.
#[inline(never)]
#[target_feature(enable = "avx2,fma,f16c")]
fn product<const ROWS: usize, const VECTORS: usize>(
    left: &[&[f32]],
    right: &[Halves],
    width: usize,
    to: &mut [[f32; 8]],
    ahead: &mut [Ahead<'_>; 2],
) {
    let depth = right.len() / width;
    let left: [_; ROWS] = from_fn(|row| left[row][..depth].as_ptr());
    for column in (0..width / VECTORS).map(|step| step * VECTORS) {
        ahead.iter_mut().for_each(|ahead| ahead.step());
        let mut sums = [[_mm256_setzero_ps(); VECTORS]; ROWS];
        for at in 0..depth {
            let right: [_; VECTORS] = from_fn(|vector| {
                // SAFETY: `at < right.len() / width`, and `column + vector < width`.
                _mm256_cvtph_ps(bits(unsafe { right.get_unchecked(at * width + column + vector) }))
            });
            for (sums, left) in sums.iter_mut().zip(left) {
                // SAFETY: the row was cut to `depth` numbers.
                let left = _mm256_set1_ps(unsafe { *left.add(at) });
                for (sum, right) in sums.iter_mut().zip(right) {
                    *sum = _mm256_fmadd_ps(left, right, *sum);
                }
            }
        }
        for (row, sums) in sums.into_iter().enumerate() {
            to[row * width + column..][..VECTORS].copy_from_slice(&sums.map(floats));
        }
    }
}

/// Turns a block's scores into weights, the largest of which is one. Returns the binary logarithm
/// of what they were divided by, and their sum. Some key must be visible.
#[target_feature(enable = "avx2,fma,f16c")]
pub fn weigh(scores: &mut [f32; BLOCK], scale: f32, mask: &[u16]) -> (f32, f32) {
    let (scores, hidden) = (scores.as_chunks_mut().0, _mm256_set1_ps(f32::NEG_INFINITY));
    let mut peaks = hidden;
    for (scores, mask) in scores.iter_mut().zip(mask[..BLOCK].as_chunks().0) {
        let mask = _mm256_cvtph_ps(bits(mask));
        // A hidden cell may hold anything that an earlier conversation left there.
        let score = _mm256_and_ps(load(scores), _mm256_cmp_ps::<_CMP_NEQ_UQ>(mask, hidden));
        let score = _mm256_fmadd_ps(score, _mm256_set1_ps(scale), mask);
        let score = _mm256_mul_ps(score, _mm256_set1_ps(LOG2_E));
        peaks = _mm256_max_ps(peaks, score);
        *scores = floats(score);
    }
    let peak = across(peaks, |a, b| _mm256_max_ps(a, b));
    let mut totals = _mm256_setzero_ps();
    for scores in scores {
        let weights = exp2(_mm256_sub_ps(load(scores), peak));
        totals = _mm256_add_ps(totals, weights);
        *scores = floats(weights);
    }
    (floats(peak)[0], floats(across(totals, |a, b| _mm256_add_ps(a, b)))[0])
}

/// Combines all lanes, and leaves the result in each.
#[target_feature(enable = "avx2,fma,f16c")]
fn across(lanes: __m256, combine: impl Fn(__m256, __m256) -> __m256) -> __m256 {
    let lanes = combine(lanes, _mm256_permute2f128_ps::<1>(lanes, lanes));
    let lanes = combine(lanes, _mm256_permute_ps::<0b01_00_11_10>(lanes));
    combine(lanes, _mm256_permute_ps::<0b10_11_00_01>(lanes))
}

/// Two to a power that is not positive.
#[target_feature(enable = "avx2,fma,f16c")]
pub fn fade(power: f32) -> f32 {
    floats(exp2(_mm256_set1_ps(power)))[0]
}

#[target_feature(enable = "avx2,fma,f16c")]
fn exp2(power: __m256) -> __m256 {
    let whole = _mm256_cvtps_epi32(power);
    let rest = _mm256_sub_ps(power, _mm256_cvtepi32_ps(whole));
    let mut value = _mm256_set1_ps(EXP2[0]);
    for &coefficient in &EXP2[1..] {
        value = _mm256_fmadd_ps(value, rest, _mm256_set1_ps(coefficient));
    }
    let scaled = _mm256_add_epi32(_mm256_castps_si256(value), _mm256_slli_epi32::<23>(whole));
    let tiny = _mm256_cmp_ps::<_CMP_LT_OQ>(power, _mm256_set1_ps(LEAST_EXPONENT));
    _mm256_andnot_ps(tiny, _mm256_castsi256_ps(scaled))
}
