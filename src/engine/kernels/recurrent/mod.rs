//! The convolution and the scan of a Mamba2 layer. The engine's own are batch-invariant too, so they
//! take the shapes that these do not.

#[cfg(test)]
mod tests;

use super::simd::{Simd, read, transposed, write};
use super::tasks::Thread;
use super::{Kernel, Node, Shared, counts, row, source};

/// The tokens that a convolution spans.
const TAPS: i64 = 4;
/// The channels in a task of a convolution: one cache line of each token's result.
const TASK_CHANNELS: usize = 16;
/// The rows of a state that a scan updates together.
const ROWS: usize = 4;

pub fn convolution<S: Simd>(node: Node<'_>) -> Option<Kernel<S>> {
    let [taps, channels, ..] = source(node, 1).ne;
    (taps == TAPS && channels % TASK_CHANNELS as i64 == 0).then_some(convolve::<S>)
}

/// Mamba1 has a decay for each number of a state, and a node with rollback gives several states.
pub fn scan<S: Simd>(node: Node<'_>) -> Option<Kernel<S>> {
    let ([width, height, ..], [states, ..]) = (source(node, 0).ne, node.op_params);
    let is_mamba2 = source(node, 3).ne[0] == 1 && states == 1;
    (is_mamba2 && width % 16 == 0 && height % ROWS as i64 == 0).then_some(run_scan::<S>)
}

unsafe fn convolve<S: Simd>(simd: S, node: Node<'_>, shared: &Shared, thread: Thread) {
    let (inputs, weights) = (source(node, 0), source(node, 1));
    let ([tokens, slots, _], cuts) = (counts(node), node.ne[0] as usize / TASK_CHANNELS);
    for task in shared.tasks.take_neighbours(thread, slots * cuts) {
        let (slot, first) = (task / cuts, task % cuts * TASK_CHANNELS);
        simd.enter(
            #[inline(always)]
            // SAFETY: a channel has a row of `TAPS` weights, and one of `TAPS - 1` inputs more than
            // there are tokens. Each task has channels of its own.
            move || unsafe {
                for channel in (first..first + TASK_CHANNELS).step_by(S::LANES) {
                    let taps = transposed(simd, row(weights, [channel, 0, 0]), weights.nb[1]);
                    let from = row(inputs, [channel, slot, 0]);
                    for token in 0..tokens {
                        let window = transposed(simd, from.add(4 * token), inputs.nb[1]);
                        let mut sum = simd.splat(0.0);
                        for (tap, input) in taps.into_iter().zip(window) {
                            sum = simd.fma(simd.with_bits(tap), simd.with_bits(input), sum);
                        }
                        write(floats(node, [token, slot, 0]).add(channel), sum);
                    }
                }
            },
        );
    }
    shared.tasks.leave(thread);
}

/// A task takes one head through all tokens, so that its state stays in the core's first cache.
unsafe fn run_scan<S: Simd>(simd: S, node: Node<'_>, shared: &Shared, thread: Thread) {
    let [states, inputs, steps, decays, b, c, places] = std::array::from_fn(|at| source(node, at));
    let (width, [height, heads, _]) = (states.ne[0] as usize, counts(states));
    let ([_, tokens, slots], [groups, ..]) = (counts(inputs), counts(b));
    // The result is the outputs of all tokens, and then the new states.
    let outputs = node.data.cast::<f32>();
    for task in shared.tasks.take_neighbours(thread, slots * heads) {
        let (slot, head) = (task / heads, task % heads);
        let group = head / (heads / groups);
        simd.enter(
            #[inline(always)]
            // SAFETY: the engine checked the sources' shapes, and each task has a head of its own.
            move || unsafe {
                let place = *places.data.cast::<u32>().add(slot) as usize;
                let mut from = floats(states, [0, head, place]);
                let to = outputs.add((slots * tokens * heads + task * width) * height);
                for token in 0..tokens {
                    let step = softplus(*floats(steps, [token, slot, 0]).add(head));
                    let update = Update {
                        decay: (step * *floats(decays, [head, 0, 0])).exp(),
                        step,
                        input: floats(inputs, [head, token, slot]),
                        b: floats(b, [group, token, slot]),
                        c: floats(c, [group, token, slot]),
                        output: outputs.add(((slot * tokens + token) * heads + head) * height),
                    };
                    update.apply(simd, [from, to], width, height);
                    from = to;
                }
            },
        );
    }
    shared.tasks.leave(thread);
}

/// One token at one head: `state = decay * state + step * input * b`, and `output = state * c`.
struct Update {
    decay: f32,
    step: f32,
    input: *const f32,
    b: *const f32,
    c: *const f32,
    output: *mut f32,
}

impl Update {
    /// # Safety
    /// Both states have `height` rows of `width`. The input and the output have a number for each
    /// row, and `b` and `c` for each column.
    #[inline(always)]
    unsafe fn apply<S: Simd>(
        &self,
        simd: S,
        [from, to]: [*mut f32; 2],
        width: usize,
        height: usize,
    ) {
        let decay = simd.splat(self.decay);
        for first in (0..height).step_by(ROWS) {
            let [mut inputs, mut sums] = [[simd.splat(0.0); ROWS]; 2];
            // SAFETY: the caller's promise.
            unsafe {
                for (row, input) in inputs.iter_mut().enumerate() {
                    *input = simd.splat(self.step * *self.input.add(first + row));
                }
                for column in (0..width).step_by(S::LANES) {
                    let (b, c) = (read(self.b.add(column)), read(self.c.add(column)));
                    for row in 0..ROWS {
                        let at = (first + row) * width + column;
                        let state = simd.fma(inputs[row], b, simd.mul(read(from.add(at)), decay));
                        write(to.add(at), state);
                        sums[row] = simd.fma(state, c, sums[row]);
                    }
                }
                write(self.output.add(first), simd.totals(sums));
            }
        }
    }
}

fn floats(tensor: Node<'_>, place: [usize; 3]) -> *mut f32 {
    row(tensor, place).cast()
}

fn softplus(x: f32) -> f32 {
    if x > 20.0 { x } else { x.exp().ln_1p() }
}
