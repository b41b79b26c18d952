//! Multiplies each row by a factor of its own: one that is given, as for experts' results, or the one
//! that normalises it. Weights for each column may follow in the same step.

use llama_cpp_sys_2 as ffi;

use super::node::{
    Node, counts, elements, float_parameter, floats, has_rows_of, is_given, is_same,
    optional_source, place, row_count, source, width,
};
use super::operation::{Operation, SMALL, Worker};
use super::plan::Planner;
use super::simd::{Simd, read, write};

/// A task takes about this many numbers.
const TASK: usize = 4096;

struct Scaling<S> {
    simd: S,
    input: Node,
    factor: Factor,
    /// One for each column.
    weights: Option<Node>,
    result: Node,
}

#[derive(Clone, Copy)]
enum Factor {
    /// It has one number for each row.
    Given(Node),
    /// One over the root of this and the row's mean square.
    Norm { epsilon: f32 },
}

/// Takes the node if it is such a scaling.
pub fn plan<S: Simd>(simd: S, planner: &mut Planner<'_>, index: usize) {
    let node = planner.graph.nodes[index];
    let factor = match (node.op, optional_source(node, 1)) {
        (ffi::GGML_OP_RMS_NORM, _) => Factor::Norm { epsilon: float_parameter(node, 0) },
        (ffi::GGML_OP_MUL, Some(factors))
            if factors.type_ == ffi::GGML_TYPE_F32
                && width(factors) == 1
                && counts(factors) == counts(node) =>
        {
            Factor::Given(factors)
        }
        _ => return,
    };
    let input = source(node, 0);
    if !has_rows_of(input, ffi::GGML_TYPE_F32) || !width(input).is_multiple_of(16) {
        return;
    }
    let scaling = Scaling { simd, input, factor, weights: None, result: node };
    let scales = |&(_, product): &(usize, Node)| {
        matches!(factor, Factor::Norm { .. })
            && product.op == ffi::GGML_OP_MUL
            && is_same(source(product, 0), node)
            && is_weights_for(source(product, 1), node)
    };
    match planner.graph.follower(node).filter(scales) {
        None => planner.put(index, scaling),
        Some((last, result)) => {
            planner.skip(index);
            planner.read_late(input, last);
            planner.put(last, Scaling { weights: Some(source(result, 1)), result, ..scaling });
        }
    }
}

/// Whether the tensor is one of the model's own, with a number for each column.
pub fn is_weights_for(tensor: Node, rows: Node) -> bool {
    is_given(tensor)
        && has_rows_of(tensor, ffi::GGML_TYPE_F32)
        && tensor.ne == [rows.ne[0], 1, 1, 1]
}

impl<S: Simd> Operation for Scaling<S> {
    unsafe fn run(&self, worker: &Worker<'_>) {
        let count = row_count(self.input);
        let each = TASK.div_ceil(width(self.input));
        for task in worker.thread.take(count.div_ceil(each)) {
            self.simd.enter(
                #[inline(always)]
                || {
                    for row in task * each..count.min((task + 1) * each) {
                        // SAFETY: each task has rows of its own.
                        unsafe { self.scale(place(self.input, row)) }
                    }
                },
            );
        }
    }

    fn is_small(&self) -> bool {
        elements(self.input) <= SMALL
    }
}

impl<S: Simd> Scaling<S> {
    /// # Safety
    /// The tensors have a row at that place, and no other thread uses the result's.
    #[inline(always)]
    unsafe fn scale(&self, place: [usize; 3]) {
        let simd = self.simd;
        let width = width(self.input);
        let (from, to) = (floats(self.input, place), floats(self.result, place));
        // SAFETY: the caller's promise, and a row consists of whole vectors.
        unsafe {
            let factor = simd.splat(match self.factor {
                Factor::Given(factors) => *floats(factors, place),
                Factor::Norm { epsilon } => {
                    (mean_square(simd, from, width) + epsilon).sqrt().recip()
                }
            });
            for at in (0..width / S::LANES).map(|vector| vector * S::LANES) {
                let mut numbers = simd.mul(read(from.add(at)), factor);
                if let Some(weights) = self.weights {
                    numbers = simd.mul(numbers, read(floats(weights, [0; 3]).add(at)));
                }
                write(to.add(at), numbers);
            }
        }
    }
}

/// # Safety
/// The row has so many numbers, which are whole vectors.
#[inline(always)]
unsafe fn mean_square<S: Simd>(simd: S, row: *const f32, width: usize) -> f32 {
    let mut squares = [simd.splat(0.0); 4];
    for vector in 0..width / S::LANES {
        // SAFETY: the caller's promise.
        let numbers = unsafe { read(row.add(vector * S::LANES)) };
        // Sums take turns, so that none waits for the last.
        let [oldest, a, b, c] = squares;
        squares = [a, b, c, simd.fma(numbers, numbers, oldest)];
    }
    simd.totals(squares).iter().sum::<f32>() / width as f32
}
