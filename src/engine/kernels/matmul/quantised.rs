//! Products with quantised weights. Inputs are rounded to 8 bits, with a scale for each 32.
//!
//! A group's products are summed in integers, which is exact, and a result adds its groups from left
//! to right. Tiles of every size do just that, so a result does not depend on its tile.

use std::arch::x86_64::*;

use super::formats::{Blocks, Format, GROUP, Group, Scaling};
use super::{Matrix, Route};
use crate::engine::kernels::simd::{Simd, prefetch, read, unrolled};

/// The vectors of rows in a tile.
const STRIPS: usize = 2;
/// One token's weights are asked for at least this many bytes before they are needed.
const AHEAD: usize = 4096;

/// 32 numbers of an input.
#[derive(Clone, Copy, Default)]
pub struct Rounded {
    quants: [i32; 8],
    scale: f32,
    /// What the weights' zero adds to the integer sum of each half, or of the whole. For weights
    /// with a minimum, the bits of the float that it is multiplied by.
    offsets: [i32; 2],
}

#[inline(always)]
pub fn round<S: Simd, F: Format>(_: S, input: &[f32; GROUP]) -> Rounded {
    // SAFETY: every `Simd` has AVX2, and the sizes of what is read agree.
    let (quants, scale, [low, high]) = unsafe {
        let [a, b, c, d]: [__m256; 4] = read(input);
        // Compared as integers, NaN is the greatest magnitude. So it reaches the scale and every
        // result, where a float's maximum would drop it.
        let magnitudes: [__m256i; 4] = read(input);
        let mut most = _mm256_setzero_si256();
        for bits in magnitudes {
            most = _mm256_max_epi32(most, _mm256_and_si256(bits, _mm256_set1_epi32(i32::MAX)));
        }
        let most = _mm256_max_epi32(most, _mm256_permute2x128_si256::<1>(most, most));
        let most = _mm256_max_epi32(most, _mm256_shuffle_epi32::<0b01_00_11_10>(most));
        let most = _mm256_max_epi32(most, _mm256_shuffle_epi32::<0b10_11_00_01>(most));
        // The floor keeps the reciprocal finite.
        let most = f32::from_bits((_mm256_cvtsi256_si32(most) as u32).max(1e-20_f32.to_bits()));
        let (factor, mut whole) = (_mm256_set1_ps(127.0 / most), [_mm256_setzero_si256(); 4]);
        for (to, from) in whole.iter_mut().zip([a, b, c, d]) {
            *to = _mm256_cvtps_epi32(_mm256_mul_ps(from, factor));
        }
        let [a, b, c, d] = whole;
        let bytes = _mm256_packs_epi16(_mm256_packs_epi32(a, b), _mm256_packs_epi32(c, d));
        let bytes = _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
        // Summed as unsigned bytes, each of which is 128 too great.
        let unsigned = _mm256_xor_si256(bytes, _mm256_set1_epi8(-128));
        let sums: [i64; 4] = read(&_mm256_sad_epu8(unsigned, _mm256_setzero_si256()));
        let halves = [(sums[0] + sums[1]) as i32 - 2048, (sums[2] + sums[3]) as i32 - 2048];
        (read(&bytes), most * (1.0 / 127.0), halves)
    };
    let bias = if F::BITS == 8 && S::WIDE { 128 } else { 0 };
    let offsets = match F::SCALING {
        Scaling::Whole { zero } => [-(zero + bias) * (low + high), 0],
        Scaling::Halves { zero } => [-(zero + bias) * low, -(zero + bias) * high],
        Scaling::Minimum => [(-scale * (low + high) as f32).to_bits() as i32, 0],
    };
    Rounded { quants, scale, offsets }
}

/// Adds one group's share to a tile of results.
#[inline(always)]
fn add<S: Simd, F: Format, const HEIGHT: usize, const TOKENS: usize>(
    simd: S,
    groups: [&Group<S>; HEIGHT],
    inputs: [&Rounded; TOKENS],
    sums: &mut [[S::Floats; HEIGHT]; TOKENS],
) {
    let words = if matches!(F::SCALING, Scaling::Halves { .. }) { 4 } else { 8 };
    let run = words.min(simd.dots_at_most(F::BITS));
    let zeros = [[simd.splat_int(0); HEIGHT]; TOKENS];
    let (mut partial, mut dots) = (zeros, zeros);
    unrolled!(word in [0, 1, 2, 3, 4, 5, 6, 7] {
        for (partial, input) in partial.iter_mut().zip(&inputs) {
            let input = simd.splat_int(input.quants[word]);
            for (dot, group) in partial.iter_mut().zip(groups) {
                *dot = simd.dot(*dot, group.quants[word], input, F::BITS);
            }
        }
        if (word + 1).is_multiple_of(run) {
            for (dot, partial) in dots.as_flattened_mut().iter_mut().zip(partial.as_flattened_mut()) {
                *dot = simd.add_int(*dot, simd.end_dot(*partial, F::BITS));
                *partial = simd.splat_int(0);
            }
        }
        if (word + 1).is_multiple_of(words) {
            let dots = std::mem::replace(&mut dots, zeros);
            scale::<S, F, HEIGHT, TOKENS>(simd, groups, inputs, word / words, &dots, sums);
        }
    });
}

/// Adds the integer sums of a group, or of one half of it, to the results.
#[inline(always)]
fn scale<S: Simd, F: Format, const HEIGHT: usize, const TOKENS: usize>(
    simd: S,
    groups: [&Group<S>; HEIGHT],
    inputs: [&Rounded; TOKENS],
    half: usize,
    dots: &[[S::Ints; HEIGHT]; TOKENS],
    sums: &mut [[S::Floats; HEIGHT]; TOKENS],
) {
    for (token, input) in inputs.iter().enumerate() {
        let (scale, offset) = (simd.splat(input.scale), simd.splat_int(input.offsets[half]));
        for (strip, Group { factors, .. }) in groups.into_iter().enumerate() {
            let (sum, mut dot) = (&mut sums[token][strip], dots[token][strip]);
            match F::SCALING {
                Scaling::Minimum => *sum = simd.fma(factors[1], simd.with_bits(offset), *sum),
                _ => dot = simd.add_int(dot, offset),
            }
            *sum = simd.fma(simd.mul(simd.float(dot), factors[half]), scale, *sum);
        }
    }
}

/// # Safety
/// The matrix holds weights of format `F`. Each route has an input of its width, rounded for `F`, and
/// room for an output of its height that no other thread uses.
pub unsafe fn multiply<S: Simd, F: Format>(simd: S, mut matrix: Matrix, routes: &[Route]) {
    if let [route] = routes {
        let whole = matrix.height / S::LANES * S::LANES;
        // SAFETY: the caller's promise.
        unsafe { one_token::<S, F>(simd, matrix.rows(0..whole), route) };
        matrix = matrix.rows(whole..matrix.height);
    }
    let height = STRIPS * S::LANES;
    let (mut panel, mut padded) = (Vec::new(), Vec::new());
    for first in (0..matrix.height).step_by(height) {
        let mut matrix = matrix.rows(first..matrix.height.min(first + height));
        if matrix.height < height {
            let bytes = matrix.width / F::WIDTH * F::BYTES;
            padded.resize(height * bytes, 0_u8);
            for (row, to) in padded.chunks_mut(bytes).take(matrix.height).enumerate() {
                // SAFETY: a row has that many bytes.
                unsafe { matrix.row(row).copy_to(to.as_mut_ptr(), bytes) };
            }
            (matrix.data, matrix.stride) = (padded.as_ptr(), bytes);
        }
        // SAFETY: the caller's promise, and a whole tile's rows are readable.
        unsafe {
            unpack::<S, F>(simd, matrix, &mut panel);
            // The next rows arrive while these are multiplied.
            let mut ahead = matrix.row(height);
            let tiles = routes.chunks(6);
            let step = (height * matrix.stride).div_ceil(tiles.len() * matrix.width / GROUP);
            for routes in tiles {
                let tile = match routes.len() {
                    ..=2 => tile::<S, F, 2>,
                    3 | 4 => tile::<S, F, 4>,
                    _ => tile::<S, F, 6>,
                };
                ahead = tile(simd, matrix, &panel, routes, ahead, step);
            }
        }
    }
}

/// Multiplies each group as it is unpacked, since nothing else will use it.
///
/// # Safety
/// As for `multiply`, and the rows fill whole vectors.
unsafe fn one_token<S: Simd, F: Format>(simd: S, matrix: Matrix, route: &Route) {
    simd.enter(
        #[inline(always)]
        move || {
            for first in (0..matrix.height).step_by(S::LANES) {
                let (mut sum, mut input) = ([[simd.splat(0.0)]], route.input.cast::<Rounded>());
                // Each eight rows are a stream, because several streams arrive faster than one.
                let step = 8 * F::BYTES * GROUP / F::WIDTH;
                let mut ahead = matrix.row(first).wrapping_add(AHEAD.max(S::LANES * matrix.stride));
                for block in 0..matrix.width / F::WIDTH {
                    let start = matrix.row(first).wrapping_add(block * F::BYTES);
                    F::unpack(
                        // SAFETY: the caller's promise.
                        unsafe { Blocks::new::<F>(simd, start, matrix.stride) },
                        #[inline(always)]
                        |group| {
                            for stream in 0..S::LANES / 8 {
                                prefetch(ahead.wrapping_add(8 * stream * matrix.stride), step);
                            }
                            ahead = ahead.wrapping_add(step);
                            // SAFETY: the input has a part for each group.
                            unsafe {
                                add::<S, F, 1, 1>(simd, [&group], [&*input], &mut sum);
                                input = input.add(1);
                            }
                        },
                    );
                }
                // SAFETY: the caller's promise.
                unsafe { matrix.store(route, first, sum) };
            }
        },
    )
}

/// Fills `panel` with the groups of one strip of rows after another.
///
/// # Safety
/// The matrix holds weights of format `F`, and a whole tile's rows are readable.
unsafe fn unpack<S: Simd, F: Format>(simd: S, matrix: Matrix, panel: &mut Vec<Group<S>>) {
    panel.clear();
    panel.reserve(STRIPS * matrix.width / GROUP);
    let mut to = panel.as_mut_ptr();
    simd.enter(
        #[inline(always)]
        move || {
            for strip in 0..STRIPS {
                for block in 0..matrix.width / F::WIDTH {
                    let start = matrix.row(strip * S::LANES).wrapping_add(block * F::BYTES);
                    F::unpack(
                        // SAFETY: the caller's promise.
                        unsafe { Blocks::new::<F>(simd, start, matrix.stride) },
                        #[inline(always)]
                        |group| {
                            // SAFETY: there is room for every group.
                            unsafe { to.write(group) };
                            to = to.wrapping_add(1);
                        },
                    );
                }
            }
        },
    );
    // SAFETY: they have all been written.
    unsafe { panel.set_len(STRIPS * matrix.width / GROUP) }
}

/// Asks for `step` bytes from `ahead` on with each group, and returns where it stopped.
///
/// # Safety
/// As for `multiply`, with at most `TOKENS` routes.
unsafe fn tile<S: Simd, F: Format, const TOKENS: usize>(
    simd: S,
    matrix: Matrix,
    panel: &[Group<S>],
    routes: &[Route],
    mut ahead: *const u8,
    step: usize,
) -> *const u8 {
    // The last token stands in for those beyond it.
    let inputs: [*const Rounded; TOKENS] =
        std::array::from_fn(|token| routes[token.min(routes.len() - 1)].input.cast());
    let (upper, lower) = panel.split_at(panel.len() / STRIPS);
    simd.enter(
        #[inline(always)]
        move || {
            let mut sums = [[simd.splat(0.0); STRIPS]; TOKENS];
            for (index, (upper, lower)) in upper.iter().zip(lower).enumerate() {
                // The longest step, since a loop of fixed length costs less.
                prefetch(ahead, STRIPS * S::LANES * F::BYTES * GROUP / F::WIDTH);
                ahead = ahead.wrapping_add(step);
                // SAFETY: each input has a part for each group.
                let mut parts = [unsafe { &*inputs[0] }; TOKENS];
                for (to, input) in parts.iter_mut().zip(inputs) {
                    // SAFETY: as above.
                    *to = unsafe { &*input.add(index) };
                }
                add::<S, F, STRIPS, TOKENS>(simd, [upper, lower], parts, &mut sums);
            }
            for (token, sums) in sums.into_iter().enumerate() {
                if let Some(route) = routes.get(token) {
                    // SAFETY: the caller's promise.
                    unsafe { matrix.store(route, 0, sums) };
                }
            }
            ahead
        },
    )
}
