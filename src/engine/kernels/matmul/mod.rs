//! Products of weights with a batch of inputs, experts' included. A result has the same bits
//! whatever else is in the batch, and on any number of threads. Weights are read where they lie.

mod float;
mod formats;
mod grids;
mod quantised;
mod rounding;
mod routes;
#[cfg(test)]
mod tests;

use std::ops::Range;

use llama_cpp_sys_2 as ffi;

use super::ahead::Ahead;
use super::node::{
    Node, counts, elements, has_rows_of, is_given, optional_source, row, row_count, source,
    type_name, width,
};
use super::operation::{Operation, SMALL, Worker};
use super::plan::Planner;
use super::simd::Simd;
use super::team::Thread;
use float::{Bf16, F16, F32, Float};
use formats::{Format, Iq4Nl, Iq4Xs, MxFp4, Q2K, Q3K, Q4_0, Q4_1, Q4K, Q5_0, Q5_1, Q5K, Q6K, Q8_0};
use grids::{Iq1M, Iq1S, Iq2S, Iq2Xs, Iq2Xxs, Iq3S, Iq3Xxs};
pub use rounding::Rounded;
use rounding::Rounding;
use routes::{Route, routes};

/// The rows of weights in a task. They fill whole tiles, and stay in a core's own cache.
const TASK_ROWS: usize = 32;
/// About what is on its way from memory at any moment.
const LEAD: usize = 4 << 10;
/// With no more inputs than this to a matrix, memory decides much of a product's time.
const FEW_INPUTS: usize = 40;

/// The engine multiplies each row of these by each input alone, so its bits do not depend on the
/// batch either.
const LEFT_TO_THE_ENGINE: [ffi::ggml_type; 5] = [
    ffi::GGML_TYPE_TQ1_0,
    ffi::GGML_TYPE_TQ2_0,
    ffi::GGML_TYPE_NVFP4,
    ffi::GGML_TYPE_Q1_0,
    ffi::GGML_TYPE_Q2_0,
];

/// Plans the products of one graph.
#[derive(Default)]
pub struct Products {
    /// What the room for rounded inputs holds.
    rounded: Option<Rounding>,
    pub most_rounded: usize,
}

/// How one type of weights is multiplied.
enum Kernel<S: Simd> {
    Float(float::Multiply<S>),
    Quantised(quantised::Kernel<S>),
}

struct Product<S: Simd> {
    simd: S,
    node: Node,
    /// The next node, if it has the same inputs and weights of the same kind. Threads need not meet
    /// between the two.
    twin: Option<Node>,
    kernel: Kernel<S>,
}

/// The matrices of a product without experts.
#[derive(Clone, Copy)]
pub struct Weights {
    first: Node,
    twin: Option<Node>,
}

fn kernel_for<S: Simd>(weights: ffi::ggml_type) -> Option<Kernel<S>> {
    fn float<S: Simd, W: Float>() -> Kernel<S> {
        Kernel::Float(float::multiply::<S, W>)
    }
    fn quantised<S: Simd, F: Format>() -> Kernel<S> {
        Kernel::Quantised(quantised::Kernel::new::<F>())
    }
    Some(match weights {
        ffi::GGML_TYPE_F32 => float::<S, F32>(),
        ffi::GGML_TYPE_F16 => float::<S, F16>(),
        ffi::GGML_TYPE_BF16 => float::<S, Bf16>(),
        ffi::GGML_TYPE_Q8_0 => quantised::<S, Q8_0>(),
        ffi::GGML_TYPE_Q4_0 => quantised::<S, Q4_0>(),
        ffi::GGML_TYPE_Q4_1 => quantised::<S, Q4_1>(),
        ffi::GGML_TYPE_Q5_0 => quantised::<S, Q5_0>(),
        ffi::GGML_TYPE_Q5_1 => quantised::<S, Q5_1>(),
        ffi::GGML_TYPE_Q2_K => quantised::<S, Q2K>(),
        ffi::GGML_TYPE_Q3_K => quantised::<S, Q3K>(),
        ffi::GGML_TYPE_Q4_K => quantised::<S, Q4K>(),
        ffi::GGML_TYPE_Q5_K => quantised::<S, Q5K>(),
        ffi::GGML_TYPE_Q6_K => quantised::<S, Q6K>(),
        ffi::GGML_TYPE_MXFP4 => quantised::<S, MxFp4>(),
        ffi::GGML_TYPE_IQ4_NL => quantised::<S, Iq4Nl>(),
        ffi::GGML_TYPE_IQ4_XS => quantised::<S, Iq4Xs>(),
        ffi::GGML_TYPE_IQ3_S => quantised::<S, Iq3S>(),
        ffi::GGML_TYPE_IQ3_XXS => quantised::<S, Iq3Xxs>(),
        ffi::GGML_TYPE_IQ2_S => quantised::<S, Iq2S>(),
        ffi::GGML_TYPE_IQ2_XS => quantised::<S, Iq2Xs>(),
        ffi::GGML_TYPE_IQ2_XXS => quantised::<S, Iq2Xxs>(),
        ffi::GGML_TYPE_IQ1_S => quantised::<S, Iq1S>(),
        ffi::GGML_TYPE_IQ1_M => quantised::<S, Iq1M>(),
        _ => return None,
    })
}

impl<S: Simd> Kernel<S> {
    /// The rows that it reads side by side, with so many inputs to a matrix.
    fn rows_at_once(&self, inputs: usize) -> usize {
        match self {
            Self::Float(_) if inputs <= float::tokens::<S>() => float::ROWS,
            Self::Quantised(_) if inputs <= quantised::TOKENS => S::LANES,
            Self::Float(_) | Self::Quantised(_) => TASK_ROWS,
        }
    }
}

impl Products {
    /// Takes a product, or says what lets the batch change its bits.
    pub fn plan<S: Simd>(
        &mut self,
        simd: S,
        planner: &mut Planner<'_>,
        index: usize,
    ) -> Result<(), String> {
        let node = planner.graph.nodes[index];
        let (weights, inputs) = (source(node, 0), source(node, 1));
        if !has_rows_of(inputs, ffi::GGML_TYPE_F32) || !has_rows_of(weights, weights.type_) {
            return Err("a product of transposed or half-precision inputs".into());
        }
        if LEFT_TO_THE_ENGINE.contains(&weights.type_) {
            return Ok(());
        }
        let kernel = kernel_for(weights.type_);
        let kernel = kernel.ok_or_else(|| format!("{} weights", type_name(weights)))?;
        if let Kernel::Quantised(kernel) = &kernel {
            let rounding = Rounding { inputs, needs: kernel.needs };
            // Several products in a row often have one input.
            if self.rounded.replace(rounding) != Some(rounding) {
                self.most_rounded = self.most_rounded.max(rounding.pieces());
                planner.put(index, rounding.by(simd));
            }
        }
        let twin = planner.graph.nodes.get(index + 1).copied().filter(|next| are_twins(node, next));
        if twin.is_some() {
            planner.skip(index + 1);
        }
        planner.put(index, Product { simd, node, twin, kernel });
        Ok(())
    }
}

fn are_twins(node: Node, next: Node) -> bool {
    let kind = |weights: Node| is_given(weights).then_some((weights.type_, weights.ne, weights.nb));
    next.op == node.op
        && next.src[1..] == node.src[1..]
        && kind(source(node, 0)).is_some_and(|first| kind(source(next, 0)) == Some(first))
}

impl<S: Simd> Operation for Product<S> {
    unsafe fn run(&self, worker: &Worker<'_>) {
        let Self { simd, node, twin, ref kernel } = *self;
        // SAFETY: the operations that make the sources have finished.
        let routes = unsafe { routes([node].into_iter().chain(twin)) };
        let inputs = source(node, 1);
        // SAFETY: `plan` checked the types, and had the inputs rounded. Each task has rows of its own.
        unsafe {
            match kernel {
                Kernel::Float(multiply) => self.share(&routes, worker, |rows, routes, ahead| {
                    multiply(simd, rows, inputs, routes, ahead)
                }),
                Kernel::Quantised(kernel) => {
                    let mut job = quantised::Job::new(kernel, inputs, worker.pass.rounded);
                    self.share(&routes, worker, |rows, routes, ahead| {
                        job.multiply(simd, rows, routes, ahead)
                    })
                }
            }
        }
    }

    /// It has one task, or little more.
    fn is_small(&self) -> bool {
        elements(source(self.node, 0)) * row_count(self.node) <= 2 * SMALL
    }

    fn weights(&self) -> Option<Weights> {
        let has_experts = optional_source(self.node, 2).is_some();
        let twin = self.twin.map(|twin| source(twin, 0));
        (!has_experts && !self.is_small()).then(|| Weights { first: source(self.node, 0), twin })
    }
}

impl Weights {
    /// The rows that a thread multiplies first, unless another gets to them.
    pub fn first_rows(self, thread: Thread<'_>) -> Matrix {
        let cuts = counts(self.first)[0].div_ceil(TASK_ROWS);
        let tasks = thread.queue(cuts * (1 + usize::from(self.twin.is_some())));
        let weights = self.twin.filter(|_| tasks.start >= cuts).unwrap_or(self.first);
        let first = tasks.start % cuts;
        Matrix::new(weights, row(weights, [0; 3]))
            .rows(first * TASK_ROWS..(first + tasks.len()) * TASK_ROWS)
    }
}

impl<S: Simd> Product<S> {
    /// Calls `multiply` for this thread's share of the rows of each matrix, with the weights that it
    /// should ask for meanwhile.
    fn share(
        &self,
        routes: &[Route],
        worker: &Worker<'_>,
        mut multiply: impl FnMut(Matrix, &[Route], Ahead),
    ) {
        let Worker { thread, next_weights, fetched, .. } = *worker;
        let weights = source(self.node, 0);
        let batches = Vec::from_iter(routes.chunk_by(|a, b| a.weights == b.weights));
        let cuts = counts(weights)[0].div_ceil(TASK_ROWS);
        let count = batches.len() * cuts;
        // The rows of a task, and of those before `end` that follow it in its matrix.
        let rows_from = |task: usize, end: usize| {
            let (batch, cut) = (task / cuts, task % cuts);
            let matrix = Matrix::new(weights, batches[batch][0].weights);
            (batches[batch], matrix.rows(cut * TASK_ROWS..(cut + end - task) * TASK_ROWS))
        };
        let queue = thread.queue(count);
        let is_streamed = routes.len() <= batches.len() * FEW_INPUTS;
        let rows_at_once = self.kernel.rows_at_once(routes.len().div_ceil(batches.len()));
        let distance = rows_at_once * weights.nb[1] + LEAD;
        let hinted = |ahead: Ahead| if is_streamed { ahead.streamed() } else { ahead };
        // With few inputs, a task whose weights have not arrived takes twice as long.
        let spared = if is_streamed { 2 } else { 0 };
        for task in thread.take_sparing(count, spared) {
            let is_own = queue.contains(&task);
            let (routes, rows) = rows_from(task, if is_own { queue.end } else { task + 1 });
            hinted(Ahead::bytes(fetched.extend(rows.bytes(distance)))).fetch(usize::MAX);
            let mut ahead =
                Ahead::bytes(fetched.extend(rows.bytes(TASK_ROWS * rows.stride + distance)));
            let next = match () {
                _ if rows.height > TASK_ROWS || !is_own => None,
                _ if task + 1 < queue.end => Some(rows_from(task + 1, queue.end).1),
                _ => next_weights.map(|weights| weights.first_rows(thread)),
            };
            if let Some(next) = next {
                ahead = ahead.then(fetched.extend(next.bytes(distance)));
            }
            let ahead = hinted(ahead);
            let end = rows.bytes(usize::MAX).end;
            multiply(Matrix { end, ..rows.rows(0..TASK_ROWS) }, routes, ahead);
        }
    }
}

/// Some rows of a matrix of weights.
#[derive(Clone, Copy)]
pub struct Matrix {
    data: *const u8,
    stride: usize,
    width: usize,
    height: usize,
    /// The place of its first row's result in an output.
    first: usize,
    /// The address up to which the thread will go on reading, perhaps beyond these rows.
    end: usize,
}

impl Matrix {
    fn new(weights: Node, data: *const u8) -> Self {
        let height = counts(weights)[0];
        Self { data, stride: weights.nb[1], width: width(weights), height, first: 0, end: 0 }
    }

    #[inline(always)]
    fn row(self, row: usize) -> *const u8 {
        self.data.wrapping_add(row * self.stride)
    }

    fn rows(self, rows: Range<usize>) -> Self {
        let rows = rows.start.min(self.height)..rows.end.min(self.height);
        let first = self.first + rows.start;
        Self { data: self.row(rows.start), height: rows.len(), first, ..self }
    }

    /// The addresses of its first so many bytes.
    pub fn bytes(self, most: usize) -> Range<usize> {
        self.data.addr()..self.data.addr() + most.min(self.height * self.stride)
    }
}
