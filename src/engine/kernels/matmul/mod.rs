//! Products of weights with a batch of inputs, experts' included. A result has the same bits
//! whatever else is in the batch, and on any number of threads. Weights are read where they lie.

mod float;
mod formats;
mod quantised;
#[cfg(test)]
mod tests;

use std::cell::UnsafeCell;
use std::ops::Range;

use llama_cpp_sys_2 as ffi;

use super::simd::Simd;
use super::tasks::{Tasks, Thread};
use super::{Kernel, Node, Shared, counts, has_rows_of, row, source, type_name};
use float::{Bf16, F16, F32, Float};
use formats::{Format, GROUP, Q4_0, Q4K, Q5_0, Q5_1, Q5K, Q6K, Q8_0};
use quantised::Rounded;

/// The rows of weights in a task. They fill whole tiles, and stay in a core's own cache.
const TASK_ROWS: usize = 32;
/// The most bytes in a task that reads each weight once. Longer runs arrive faster, but leave one
/// thread waiting for another.
const STREAMED_BYTES: usize = 128 << 10;
/// The inputs that one task rounds.
const TASK_INPUTS: usize = 8;

/// The rounded inputs of the product in hand.
#[derive(Default)]
pub struct Inputs(Vec<UnsafeCell<Rounded>>);

pub fn kernel_for<S: Simd>(weights: ffi::ggml_type) -> Option<Kernel<S>> {
    Some(match weights {
        ffi::GGML_TYPE_F32 => run_float::<S, F32>,
        ffi::GGML_TYPE_F16 => run_float::<S, F16>,
        ffi::GGML_TYPE_BF16 => run_float::<S, Bf16>,
        ffi::GGML_TYPE_Q8_0 => run_quantised::<S, Q8_0>,
        ffi::GGML_TYPE_Q4_0 => run_quantised::<S, Q4_0>,
        ffi::GGML_TYPE_Q5_0 => run_quantised::<S, Q5_0>,
        ffi::GGML_TYPE_Q5_1 => run_quantised::<S, Q5_1>,
        ffi::GGML_TYPE_Q4_K => run_quantised::<S, Q4K>,
        ffi::GGML_TYPE_Q5_K => run_quantised::<S, Q5K>,
        ffi::GGML_TYPE_Q6_K => run_quantised::<S, Q6K>,
        _ => return None,
    })
}

/// The kernel for a product, for which it makes room in `rounded`; or what stands in the way.
pub fn choose<S: Simd>(node: Node<'_>, rounded: &mut Inputs) -> Result<Kernel<S>, String> {
    let (weights, inputs) = (source(node, 0), source(node, 1));
    let kernel = kernel_for(weights.type_);
    let kernel = kernel.ok_or_else(|| format!("{} weights", type_name(weights)))?;
    if !weights.extra.is_null() {
        return Err("weights of another type, beside which the engine repacks them all".into());
    }
    if !has_rows_of(inputs, ffi::GGML_TYPE_F32) || !has_rows_of(weights, weights.type_) {
        return Err("a product of transposed or half-precision inputs".into());
    }
    let groups = inputs.ne.iter().product::<i64>() as usize / GROUP;
    // SAFETY: only reads a table.
    if unsafe { ffi::ggml_is_quantized(weights.type_) } && rounded.0.len() < groups {
        rounded.0.resize_with(groups, Default::default);
    }
    Ok(kernel)
}

/// Some rows of a matrix of weights.
#[derive(Clone, Copy)]
struct Matrix {
    data: *const u8,
    stride: usize,
    width: usize,
    height: usize,
    /// The place of its first row's result in an output.
    first: usize,
}

impl Matrix {
    #[inline(always)]
    fn row(self, row: usize) -> *const u8 {
        self.data.wrapping_add(row * self.stride)
    }

    fn rows(self, rows: Range<usize>) -> Self {
        let first = self.first + rows.start;
        Self { data: self.row(rows.start), height: rows.len(), first, ..self }
    }

    /// Writes the results from `row` on, without those beyond the last row.
    ///
    /// # Safety
    /// `results` consists of floats, and the route's output has room for this matrix's rows.
    #[inline(always)]
    unsafe fn store<T>(self, route: &Route, row: usize, results: T) {
        // SAFETY: the caller's promise.
        unsafe {
            let to = route.output.add(self.first + row);
            if row + size_of::<T>() / 4 <= self.height {
                to.cast::<T>().write_unaligned(results);
            } else {
                to.copy_from([results].as_ptr().cast(), self.height - row);
            }
        }
    }
}

/// One input's way through one matrix.
#[derive(Clone, Copy)]
struct Route {
    weights: *const u8,
    input: *const u8,
    output: *mut f32,
}

/// A route for each row of the result, ordered by matrix. `input` finds a row of the inputs.
///
/// # Safety
/// The node is a product that is being run.
unsafe fn routes(node: Node<'_>, input: impl Fn([usize; 3]) -> *const u8) -> Vec<Route> {
    let (weights, inputs) = (source(node, 0), source(node, 1));
    let ([across, down, deep], [_, matrices, stacks]) = (counts(node), counts(weights));
    let mut routes = Vec::with_capacity(across * down * deep);
    let mut add = |weights: *mut u8, from, to| {
        routes.push(Route { weights, input: input(from), output: row(node, to).cast() })
    };
    for (b, c) in (0..deep).flat_map(|c| (0..down).map(move |b| (b, c))) {
        if node.src[2].is_null() {
            let matrix = row(weights, [0, b / (down / matrices), c / (deep / stacks)]);
            (0..across).for_each(|a| add(matrix, [a, b, c], [a, b, c]));
            continue;
        }
        // Token `b` goes through `across` experts, with one input for all or one for each.
        let choices = source(node, 2);
        for a in 0..across {
            // SAFETY: the choices are 32-bit integers, one for each row of the result.
            let expert = unsafe { *row(choices, [b, 0, 0]).add(a * choices.nb[0]).cast::<u32>() };
            assert!((expert as usize) < matrices, "the model chose an expert that it lacks");
            add(row(weights, [0, expert as usize, 0]), [a % counts(inputs)[0], b, 0], [a, b, 0]);
        }
    }
    routes.sort_by_key(|route| route.weights);
    routes
}

/// Calls `multiply` for this thread's share of the rows of each matrix, and leaves the operation.
/// With up to `streamed` routes, it reads each weight once.
fn share(
    node: Node<'_>,
    routes: &[Route],
    tasks: &Tasks,
    thread: Thread,
    streamed: usize,
    multiply: impl Fn(Matrix, &[Route]),
) {
    let weights = source(node, 0);
    let (width, height, stride) = (weights.ne[0] as usize, weights.ne[1] as usize, weights.nb[1]);
    let batches: Vec<_> = routes.chunk_by(|a, b| a.weights == b.weights).collect();
    let mut rows = TASK_ROWS;
    if batches.iter().all(|routes| routes.len() <= streamed) {
        let cuts = (height * stride).div_ceil(STREAMED_BYTES).max(1).next_multiple_of(thread.count);
        rows = height.div_ceil(cuts).next_multiple_of(TASK_ROWS);
    }
    let cuts = height.div_ceil(rows);
    for task in tasks.take_neighbours(thread, batches.len() * cuts) {
        let (routes, first) = (batches[task / cuts], task % cuts * rows);
        let matrix = Matrix { data: routes[0].weights, stride, width, height, first: 0 };
        multiply(matrix.rows(first..height.min(first + rows)), routes);
    }
    tasks.leave(thread);
}

unsafe fn run_float<S: Simd, W: Float>(simd: S, node: Node<'_>, shared: &Shared, thread: Thread) {
    // SAFETY: `choose` checked the types, and each task has rows of its own.
    unsafe {
        let routes = routes(node, |place| row(source(node, 1), place));
        share(node, &routes, &shared.tasks, thread, float::tokens::<S>(), |rows, routes| {
            float::multiply::<S, W>(simd, rows, routes)
        });
    }
}

unsafe fn run_quantised<S: Simd, F: Format>(
    simd: S,
    node: Node<'_>,
    Shared { tasks, inputs: rounded, .. }: &Shared,
    thread: Thread,
) {
    // SAFETY: it is not resized during a pass.
    let (inputs, rounded) = (source(node, 1), unsafe { &*rounded.get() });
    let (groups, [across, down, deep]) = (inputs.ne[0] as usize / GROUP, counts(inputs));
    let (count, rounded) = (across * down * deep, |index| &rounded.0[index * groups..][..groups]);
    let roundings = count.div_ceil(TASK_INPUTS);
    for task in tasks.take_in_order(roundings) {
        for index in task * TASK_INPUTS..count.min((task + 1) * TASK_INPUTS) {
            let from = row(inputs, [index % across, index / across % down, index / across / down]);
            let (from, to) = (from.cast::<[f32; GROUP]>(), rounded(index));
            simd.enter(
                #[inline(always)]
                move || {
                    for (group, to) in to.iter().enumerate() {
                        // SAFETY: the row has as many groups, and only this task writes these.
                        unsafe { *to.get() = quantised::round::<S, F>(simd, &*from.add(group)) };
                    }
                },
            );
        }
        tasks.finish();
    }
    // SAFETY: `choose` checked the types, all inputs are rounded before any is read, and each task
    // has rows of its own.
    unsafe {
        let routes = routes(node, |[a, b, c]| rounded((c * down + b) * across + a).as_ptr().cast());
        tasks.wait_for(roundings);
        share(node, &routes, tasks, thread, 1, |rows, routes| {
            quantised::multiply::<S, F>(simd, rows, routes)
        });
    }
}
