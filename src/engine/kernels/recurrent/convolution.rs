//! A short convolution along each channel's tokens, with the bias and the SiLU that may follow it. A
//! state has each channel's latest inputs, the oldest first.

use std::mem::MaybeUninit;

use llama_cpp_sys_2 as ffi;

use super::states::{Copies, States};
use super::tape::Replay;
use crate::engine::kernels::node::{
    Node, counts, floats, has_rows_of, is_same, is_unary, source, width,
};
use crate::engine::kernels::operation::{Operation, Worker};
use crate::engine::kernels::plan::Planner;
use crate::engine::kernels::rows::is_weights_for;
use crate::engine::kernels::simd::{Simd, read, sigmoid, write};

/// The most tokens that it spans. A shorter one has zeros for its first weights.
const TAPS: usize = 4;
/// The most channels in a task.
const CHANNELS: usize = 256;

/// A task's channels for one token.
type Line = [f32; CHANNELS];

struct Convolution<S> {
    simd: S,
    shape: Shape,
    states: States,
    /// A row of tokens for each channel, whose channels lie side by side.
    inputs: Node,
    weights: Node,
    bias: Option<Node>,
    has_silu: bool,
    result: Node,
}

#[derive(Clone, Copy)]
struct Shape {
    channels: usize,
    /// The inputs of a channel that a state keeps.
    kept: usize,
}

pub fn plan<S: Simd>(simd: S, planner: &mut Planner<'_>, index: usize) -> Option<()> {
    let graph = planner.graph;
    let node = graph.nodes[index];
    let (joined, weights) = (source(node, 0), source(node, 1));
    if joined.op != ffi::GGML_OP_CONCAT || joined.op_params[0] != 0 {
        return None;
    }
    let joining = graph.nodes[..index].iter().rposition(|&other| is_same(other, joined))?;
    let (before, inputs) = (source(joined, 0), source(joined, 1));
    let copies = Copies::find(graph, joining, before)?;
    let shape = Shape { channels: width(node), kept: width(before) };
    let suits = shape.kept < TAPS
        && shape.channels.is_multiple_of(16)
        && shape.channels * shape.kept == copies.numbers()
        && inputs.nb[1] == size_of::<f32>()
        && has_rows_of(weights, ffi::GGML_TYPE_F32)
        // The other reader copies the state back.
        && graph.readers(joined).len() == 2;
    if !suits {
        return None;
    }

    let states = copies.take_over(planner);
    let mut convolution = Convolution {
        simd,
        shape,
        states,
        inputs,
        weights,
        bias: None,
        has_silu: false,
        result: node,
    };
    let mut last = index;
    planner.skip(joining);
    planner.skip(last);
    if let Some((next, sum)) = graph.follower(node)
        && sum.op == ffi::GGML_OP_ADD
        && is_weights_for(source(sum, 1), node)
    {
        convolution.bias = Some(source(sum, 1));
        (last, convolution.result) = (next, sum);
        planner.skip(last);
    }
    if let Some((next, activated)) = graph.follower(convolution.result)
        && is_unary(activated, ffi::GGML_UNARY_OP_SILU)
    {
        convolution.has_silu = true;
        (last, convolution.result) = (next, activated);
    }
    planner.read_late(inputs, last);
    planner.put(last, convolution);
    Some(())
}

impl<S: Simd> Operation for Convolution<S> {
    unsafe fn run(&self, worker: &Worker<'_>) {
        let shape = self.shape;
        let [tokens, sequences, _] = counts(self.result);
        let parts = shape.parts();
        for task in worker.thread.take(sequences * parts) {
            let (sequence, part) = (task / parts, task % parts);
            let inputs = floats(self.inputs, [0, sequence, 0]);
            let stride = self.inputs.nb[0] / size_of::<f32>();
            // SAFETY: `plan` checked the shapes, and each task has channels of its own.
            unsafe {
                self.simd.enter(
                    #[inline(always)]
                    || self.convolve(sequence, part, inputs, stride),
                );
                let Some(trial) = &worker.pass.trial else {
                    shape.push(part, self.states.of(sequence), inputs, stride, tokens);
                    continue;
                };
                let tape = trial.tape(self.states, sequence, shape, tokens);
                let (first, count) = shape.channels_of(part);
                for token in 0..tokens {
                    let entry = tape.add(token * shape.channels);
                    entry.add(first).copy_from(inputs.add(token * stride + first), count);
                }
            }
        }
    }
}

impl<S: Simd> Convolution<S> {
    /// # Safety
    /// The sequence's inputs are `stride` numbers apart, and no other thread has this part.
    #[inline(always)]
    unsafe fn convolve(&self, sequence: usize, part: usize, inputs: *const f32, stride: usize) {
        let simd = self.simd;
        let kept = self.shape.kept;
        let (first, count) = self.shape.channels_of(part);
        // SAFETY: the caller's promise.
        unsafe {
            let [mut weights, mut before] = [MaybeUninit::<[Line; TAPS]>::uninit(); 2];
            turn(simd, floats(self.weights, [first, 0, 0]), kept + 1, count, weights.as_mut_ptr());
            turn(
                simd,
                self.states.of(sequence).add(first * kept),
                kept,
                count,
                before.as_mut_ptr(),
            );
            let weights = weights.as_ptr().cast::<Line>();
            let mut window = [inputs; TAPS];
            for (tap, to) in window.iter_mut().enumerate() {
                *to = before.as_ptr().cast::<Line>().add(tap).cast();
            }
            for token in 0..counts(self.result)[0] {
                window = [window[1], window[2], window[3], inputs.add(token * stride + first)];
                let to = floats(self.result, [token, sequence, 0]).add(first);
                for at in (0..count / S::LANES).map(|vector| vector * S::LANES) {
                    let mut sum = match self.bias {
                        Some(bias) => read(floats(bias, [0; 3]).add(first + at)),
                        None => simd.splat(0.0),
                    };
                    for (tap, inputs) in window.into_iter().enumerate() {
                        let weights = read(weights.add(tap).cast::<f32>().add(at));
                        sum = simd.fma(weights, read(inputs.add(at)), sum);
                    }
                    if self.has_silu {
                        sum = simd.mul(sum, sigmoid(simd, sum));
                    }
                    write(to.add(at), sum);
                }
            }
        }
    }
}

/// Turns `count` channels of `each` numbers on their side, into the last lines. Zeros fill the others.
///
/// # Safety
/// They are readable.
#[inline(always)]
unsafe fn turn<S: Simd>(
    simd: S,
    from: *const f32,
    each: usize,
    count: usize,
    lines: *mut [Line; TAPS],
) {
    // Four numbers are read for each channel, which for the last would go past the end.
    let mut last = [0.0; TAPS * 16];
    // SAFETY: the caller's promise, and the copy has room for four numbers of each channel.
    unsafe {
        from.add((count - S::LANES) * each).copy_to(last.as_mut_ptr(), S::LANES * each);
        for at in (0..count / S::LANES).map(|vector| vector * S::LANES) {
            let from = if at + S::LANES < count { from.add(at * each) } else { last.as_ptr() };
            let words = simd.transposed(from.cast(), each * size_of::<f32>());
            for (index, word) in words.into_iter().enumerate() {
                let word = if index < each { word } else { simd.splat_int(0) };
                write(&raw mut (*lines)[(index + TAPS - each) % TAPS][at], word);
            }
        }
    }
}

impl Shape {
    /// The first, and how many.
    fn channels_of(self, part: usize) -> (usize, usize) {
        (part * CHANNELS, CHANNELS.min(self.channels - part * CHANNELS))
    }

    /// Moves a part of a state on by some tokens, whose inputs are `stride` numbers apart.
    ///
    /// # Safety
    /// Those inputs are readable, and no other thread uses this part.
    unsafe fn push(
        self,
        part: usize,
        state: *mut f32,
        inputs: *const f32,
        stride: usize,
        tokens: usize,
    ) {
        let (first, count) = self.channels_of(part);
        let kept = self.kept;
        let staying = kept.saturating_sub(tokens);
        // SAFETY: the caller's promise.
        unsafe {
            let state = state.add(first * kept);
            // One move shifts every channel. What it takes from the next channel is overwritten.
            if staying > 0 {
                state.copy_from(state.add(tokens), count * kept - tokens);
            }
            for age in staying..kept {
                let inputs = inputs.add((tokens + age - kept) * stride + first);
                for channel in 0..count {
                    *state.add(channel * kept + age) = *inputs.add(channel);
                }
            }
        }
    }
}

/// An entry is a token's inputs.
impl Replay for Shape {
    fn entry(&self) -> usize {
        self.channels
    }

    fn parts(&self) -> usize {
        self.channels.div_ceil(CHANNELS)
    }

    unsafe fn apply(&self, part: usize, state: *mut f32, tape: *const f32, tokens: usize) {
        // SAFETY: the caller's promise.
        unsafe { self.push(part, state, tape, self.channels, tokens) }
    }
}
