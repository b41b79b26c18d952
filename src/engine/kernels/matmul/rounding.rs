//! Rounds the inputs of a product with quantised weights to 8 bits, with a step for each group of 32.
//!
//! A step is a power of two, which saves a multiplication for every group of every result. A group's
//! integer sum starts from the bits of its *origin*, a float whose last bit is worth one step. So the
//! sum's own bits are the origin plus the scaled sum, as a float. That loses half a bit. For `Fine`
//! formats the origin's last bit is worth one, and the step is any float.

use super::formats::GROUP;
use crate::engine::kernels::node::{Node, elements, floats, is_same, place, row_count, width};
use crate::engine::kernels::operation::{Operation, SMALL, Worker};
use crate::engine::kernels::simd::{ROUNDER, Simd, magnitude, unrolled, write};

/// The groups of a piece.
pub const GROUPS: usize = 16;
/// The columns that are rounded, unpacked and multiplied together.
pub const PIECE: usize = GROUPS * GROUP;
/// The inputs of one task.
const TASK_INPUTS: usize = 8;

/// One piece of one input. All inputs' first pieces come first, in the order that tiles read them.
#[repr(C, align(64))]
pub struct Rounded {
    /// Four numbers each.
    pub quants: [[i32; GROUPS]; 8],
    /// For `Fine` formats, the steps instead.
    pub origins: [f32; GROUPS],
    /// For each half of a group, or the first for the whole: see `Needs`.
    pub offsets: [[i32; GROUPS]; 2],
}

/// How a format needs its inputs, and their sums.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Needs {
    pub is_fine: bool,
    /// Whether each half of a group has its own.
    pub halves: bool,
    /// With the quant that stands for zero, an offset is what the integer sum starts from. Otherwise
    /// it is the float that the weights' minimum is multiplied by.
    pub zero: Option<i32>,
}

#[derive(Clone, Copy)]
pub struct Rounding {
    pub inputs: Node,
    pub needs: Needs,
}

impl PartialEq for Rounding {
    fn eq(&self, other: &Self) -> bool {
        is_same(self.inputs, other.inputs) && self.needs == other.needs
    }
}

impl Rounding {
    pub fn pieces(self) -> usize {
        width(self.inputs).div_ceil(PIECE) * row_count(self.inputs)
    }

    pub fn by<S: Simd>(self, simd: S) -> impl Operation {
        Round(simd, self)
    }
}

struct Round<S>(S, Rounding);

impl<S: Simd> Operation for Round<S> {
    unsafe fn run(&self, worker: &Worker<'_>) {
        let Self(simd, Rounding { inputs, needs }) = *self;
        let (count, width) = (row_count(inputs), width(inputs));
        let each = TASK_INPUTS.min(count.div_ceil(worker.thread.count));
        for task in worker.thread.take(count.div_ceil(each)) {
            for input in task * each..count.min((task + 1) * each) {
                let from = floats(inputs, place(inputs, input));
                // SAFETY: the row has that many numbers, and nothing writes to it now.
                let (whole, rest) = unsafe { std::slice::from_raw_parts(from, width) }.as_chunks();
                let padded = (!rest.is_empty()).then(|| {
                    let mut padded = [0.0; PIECE];
                    padded[..rest.len()].copy_from_slice(rest);
                    padded
                });
                for (piece, numbers) in whole.iter().chain(&padded).enumerate() {
                    let to = worker.pass.rounded.wrapping_add(piece * count + input);
                    simd.enter(
                        #[inline(always)]
                        // SAFETY: the plan asked for this room, and only this task writes there.
                        || unsafe { round(simd, numbers, needs, to) },
                    );
                }
            }
        }
    }

    fn is_small(&self) -> bool {
        elements(self.1.inputs) <= SMALL
    }
}

/// Each lane takes a group.
///
/// # Safety
/// `to` is writable.
#[inline(always)]
unsafe fn round<S: Simd>(simd: S, numbers: &[f32; PIECE], needs: Needs, to: *mut Rounded) {
    for first in (0..GROUPS).step_by(S::LANES) {
        // The floor keeps every float normal.
        let mut most = simd.bits(simd.splat(1e-20));
        let mut columns = [[most; 4]; 8];
        for (word, columns) in columns.iter_mut().enumerate() {
            let from = numbers[first * GROUP + 4 * word..].as_ptr();
            // SAFETY: a group for each lane lies within the piece.
            *columns = unsafe { simd.transposed(from.cast(), size_of::<[f32; GROUP]>()) };
            for column in columns {
                most = simd.max_int(most, magnitude(simd, simd.with_bits(*column)));
            }
        }
        // The least step with which every number rounds to at most 127.
        let stretched = simd.mul(simd.with_bits(most), simd.splat(128.0 / 127.49));
        let power = simd.with_bits(simd.and(simd.bits(stretched), f32::INFINITY.to_bits()));
        let step = match needs.is_fine {
            true => simd.mul(simd.with_bits(most), simd.splat(1.0 / 127.0)),
            false => simd.mul(power, simd.splat(1.0 / 64.0)),
        };
        let factor = simd.div(simd.splat(1.0), step);
        // An input that is not finite makes this NaN, which then reaches every result.
        let step = simd.add(step, simd.sub(step, step));
        let unit = if needs.is_fine { simd.splat(1.0) } else { step };
        let origin = simd.mul(unit, simd.splat(ROUNDER));

        let mut sums = [simd.splat_int(0); 2];
        for (word, columns) in columns.into_iter().enumerate() {
            let mut quants = simd.splat_int(0);
            unrolled!(byte in [0, 1, 2, 3] {
                let rounded = simd.fma(simd.with_bits(columns[byte]), factor, simd.splat(ROUNDER));
                let quant = simd.and(simd.bits(rounded), 0xff);
                quants = simd.or(quants, simd.shift_left(quant, 8 * byte));
            });
            let sum = &mut sums[word / 4];
            let run = simd.dot(simd.begin_dot(*sum, 1), simd.splat_int(0x0101_0101), quants, 1);
            *sum = simd.end_dot(*sum, run, 1);
            // SAFETY: the caller's promise.
            unsafe { write(&raw mut (*to).quants[word][first], quants) };
        }
        if !needs.halves {
            sums[0] = simd.add_int(sums[0], sums[1]);
        }
        for (half, sum) in sums.into_iter().enumerate() {
            let offset = match needs.zero {
                Some(zero) => {
                    simd.add_int(simd.bits(origin), simd.mul_int(sum, simd.splat_int(-zero)))
                }
                None => simd.bits(simd.mul(simd.float(sum), step)),
            };
            // SAFETY: the caller's promise.
            unsafe { write(&raw mut (*to).offsets[half][first], offset) };
        }
        // SAFETY: the caller's promise.
        unsafe { write(&raw mut (*to).origins[first], if needs.is_fine { step } else { origin }) };
    }
}
