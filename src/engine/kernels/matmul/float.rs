//! Products with F32, F16 and BF16 weights, in single precision.
//!
//! Each lane of a vector sums every `LANES`th term of a result in turn, and the lanes are then added
//! in one order. Tiles of every size do just that, so a result does not depend on its tile.

use super::Matrix;
use super::routes::{Route, tiles};
use crate::engine::kernels::ahead::Ahead;
use crate::engine::kernels::node::{Node, floats, place};
use crate::engine::kernels::simd::{Simd, read};

/// The rows of weights in a tile.
pub const ROWS: usize = 4;
/// The next weights are asked for after this many vectors of each row.
const RUN: usize = 4;

pub type Multiply<S> = unsafe fn(S, Matrix, Node, &[Route], Ahead);

pub trait Float {
    const BYTES: usize;

    /// # Safety
    /// A vector's worth of weights is readable there.
    unsafe fn load<S: Simd>(simd: S, from: *const u8) -> S::Floats;
}

macro_rules! float {
    ($name:ident, $bytes:literal, |$simd:pat_param, $bits:ident| $widen:expr) => {
        pub struct $name;

        impl Float for $name {
            const BYTES: usize = $bytes;

            #[inline(always)]
            unsafe fn load<S: Simd>($simd: S, from: *const u8) -> S::Floats {
                // SAFETY: the caller's promise.
                let $bits = unsafe { read(from) };
                $widen
            }
        }
    };
}

float!(F32, 4, |_, bits| bits);
float!(F16, 2, |simd, bits| simd.widen_f16(bits));
float!(Bf16, 2, |simd, bits| simd.widen_bf16(bits));

/// The tokens in a tile: as many as leave its sums in registers.
pub const fn tokens<S: Simd>() -> usize {
    if S::WIDE { 6 } else { 3 }
}

/// # Safety
/// The matrix holds weights of type `W`. Each route has an input of its width, and room for an
/// output of its height that no other thread uses.
pub unsafe fn multiply<S: Simd, W: Float>(
    simd: S,
    matrix: Matrix,
    inputs: Node,
    routes: &[Route],
    ahead: Ahead,
) {
    let passes = tiles(routes, tokens::<S>());
    let runs = matrix.height.div_ceil(ROWS) * (matrix.width / S::LANES).div_ceil(RUN);
    let mut ahead = ahead.spread_over(passes.len() * runs);
    for routes in passes {
        let pass = match routes.len() {
            1 => pass::<S, W, 1>,
            2 => pass::<S, W, 2>,
            4 if S::WIDE => pass::<S, W, 4>,
            5 if S::WIDE => pass::<S, W, 5>,
            6 if S::WIDE => pass::<S, W, 6>,
            _ => pass::<S, W, 3>,
        };
        // SAFETY: the caller's promise.
        ahead = unsafe { pass(simd, matrix, inputs, routes, ahead) };
    }
}

/// Takes a few tokens through all the rows.
///
/// # Safety
/// As for `multiply`.
unsafe fn pass<S: Simd, W: Float, const TOKENS: usize>(
    simd: S,
    matrix: Matrix,
    inputs: Node,
    routes: &[Route],
    mut ahead: Ahead,
) -> Ahead {
    let routes: &[Route; TOKENS] = routes.try_into().expect("chosen by their number");
    let inputs = routes.map(|route| floats(inputs, place(inputs, route.input)).cast_const());
    let outputs = routes.map(|route| route.output.wrapping_add(matrix.first));
    simd.enter(
        #[inline(always)]
        move || {
            let (vectors, rest) = (matrix.width / S::LANES, matrix.width % S::LANES);
            let whole = vectors * S::LANES;
            for first in (0..matrix.height.div_ceil(ROWS)).map(|tile| tile * ROWS) {
                // The last row stands in for those beyond it.
                let place = |index: usize| (first + index).min(matrix.height - 1);
                let mut rows = [matrix.data; ROWS];
                for (index, row) in rows.iter_mut().enumerate() {
                    *row = matrix.row(place(index));
                }
                let mut sums = [[simd.splat(0.0); ROWS]; TOKENS];
                for vector in 0..vectors {
                    if vector.is_multiple_of(RUN) {
                        ahead.advance(1);
                    }
                    // SAFETY: a whole vector lies within the width.
                    unsafe {
                        add::<S, W, TOKENS>(simd, rows, inputs, vector * S::LANES, &mut sums)
                    };
                }
                if rest > 0 {
                    let (mut weights, mut numbers) = ([[0_u8; 64]; ROWS], [[0_f32; 16]; TOKENS]);
                    let mut inputs = inputs;
                    // SAFETY: the rest of each row is copied into a vector's worth of zeros.
                    unsafe {
                        for (row, to) in rows.iter_mut().zip(&mut weights) {
                            row.add(whole * W::BYTES).copy_to(to.as_mut_ptr(), rest * W::BYTES);
                            *row = to.as_ptr();
                        }
                        for (input, to) in inputs.iter_mut().zip(&mut numbers) {
                            input.add(whole).copy_to(to.as_mut_ptr(), rest);
                            *input = to.as_ptr();
                        }
                        add::<S, W, TOKENS>(simd, rows, inputs, 0, &mut sums);
                    }
                }
                for (output, sums) in outputs.into_iter().zip(sums) {
                    for (index, total) in simd.totals(sums).into_iter().enumerate() {
                        // SAFETY: the caller's promise.
                        unsafe { *output.add(place(index)) = total };
                    }
                }
            }
            ahead
        },
    )
}

/// # Safety
/// Each row and input has a vector's worth of numbers from `at` on.
#[inline(always)]
unsafe fn add<S: Simd, W: Float, const TOKENS: usize>(
    simd: S,
    rows: [*const u8; ROWS],
    inputs: [*const f32; TOKENS],
    at: usize,
    sums: &mut [[S::Floats; ROWS]; TOKENS],
) {
    for (index, row) in rows.into_iter().enumerate() {
        // SAFETY: the caller's promise.
        let weights = unsafe { W::load(simd, row.add(at * W::BYTES)) };
        for (sums, input) in sums.iter_mut().zip(inputs) {
            // SAFETY: the caller's promise.
            let sum = simd.fma(weights, unsafe { read(input.add(at)) }, sums[index]);
            sums[index] = simd.before_loads(sum);
        }
    }
}
