use std::ops::Range;

use llama_cpp_sys_2 as ffi;
use proptest::prelude::*;

use crate::engine::kernels::tests::{Graph, Tensor, bits, instruction_sets, noise, seeded};

#[derive(Clone, Debug)]
struct Case {
    width: i64,
    height: i64,
    groups: i64,
    heads: i64,
    slots: i64,
    tokens: Range<i64>,
    threads: i32,
}

fn cases() -> impl Strategy<Value = Case> {
    ([1..6_i64, 1..6_i64], [1..4_i64, 1..4_i64, 1..4_i64], 2..40_i64, 1..4).prop_map(
        |([width, height], [groups, group, slots], tokens, threads)| Case {
            width: 16 * width,
            height: 4 * height,
            groups,
            heads: groups * group,
            slots,
            tokens: 0..tokens,
            threads,
        },
    )
}

impl Case {
    /// Noise that stays with its token, which lies along this axis.
    fn numbers(&self, graph: &Graph, part: i64, mut shape: [i64; 4], axis: usize) -> Tensor {
        shape[axis] += self.tokens.end - self.tokens.start;
        graph.tensor(ffi::GGML_TYPE_F32, shape, |mut place| {
            place[axis] += self.tokens.start;
            noise([part, place[0], place[1], place[2], place[3]])
        })
    }

    fn convolution(&self, graph: &Graph) -> Tensor {
        let inputs = self.numbers(graph, 0, [3, self.width, self.slots, 1], 0);
        let shape = [4, self.width, 1, 1];
        let weights = graph.tensor(ffi::GGML_TYPE_F32, shape, |[a, b, ..]| noise([1, a, b, 0, 0]));
        // SAFETY: the tensors are live, and their shapes agree.
        unsafe { ffi::ggml_ssm_conv(graph.0, inputs, weights) }
    }

    /// The slots' states lie in the opposite order. `before` gives each slot's.
    fn scan(&self, graph: &Graph, before: impl Fn(i64) -> f32) -> Tensor {
        let Self { width, height, groups, heads, slots, .. } = *self;
        let states =
            graph.tensor(ffi::GGML_TYPE_F32, [width, height, heads, slots], |[a, b, c, d]| {
                before((((slots - 1 - d) * heads + c) * height + b) * width + a)
            });
        let places = graph
            .tensor(ffi::GGML_TYPE_I32, [slots, 1, 1, 1], |[slot, ..]| (slots - 1 - slot) as f32);
        let decays = graph
            .tensor(ffi::GGML_TYPE_F32, [1, heads, 1, 1], |[_, head, ..]| -0.1 * (head + 1) as f32);
        let inputs = self.numbers(graph, 2, [height, heads, 0, slots], 2);
        let steps = self.numbers(graph, 3, [heads, 0, slots, 1], 1);
        let [b, c] = [4, 5].map(|part| self.numbers(graph, part, [width, groups, 0, slots], 2));
        // SAFETY: the tensors are live, and their shapes agree.
        unsafe { ffi::ggml_ssm_scan(graph.0, states, inputs, steps, decays, b, c, places, 1) }
    }
}

fn any_state(at: i64) -> f32 {
    noise([6, at, 0, 0, 0])
}

proptest! {
    #![proptest_config(seeded(40))]

    #[test]
    fn the_kernels_agree_with_the_engine(case in cases()) {
        let graph = Graph::new();
        let nodes = || [case.convolution(&graph), case.scan(&graph, any_state)];
        for set in instruction_sets() {
            for (ours, theirs) in nodes().into_iter().zip(nodes()) {
                let (ours, theirs) = (graph.by_kernel(ours, set, case.threads), graph.run(theirs, 1));
                for (ours, theirs) in ours.iter().zip(&theirs) {
                    prop_assert!((ours - theirs).abs() < 1e-4, "{set:?}: {ours} against {theirs}");
                }
            }
        }
    }

    #[test]
    fn tokens_have_the_same_bits_wherever_they_are_cut(case in cases(), pick in 0..40_i64) {
        let (cut, end) = (1 + pick % (case.tokens.end - 1), case.tokens.end);
        let [before, after] = [0..cut, cut..end]
            .map(|tokens| Case { tokens, slots: 1, threads: case.threads % 3 + 1, ..case.clone() });
        for set in instruction_sets() {
            let graph = Graph::new();
            let run = |node, case: &Case| graph.by_kernel(node, set, case.threads);
            let [whole, parts @ ..] = [&case, &before, &after].map(|it| run(it.convolution(&graph), it));
            prop_assert!(bits(&whole).starts_with(&bits(&parts.concat())));

            let row = (case.heads * case.height) as usize;
            let whole = run(case.scan(&graph, any_state), &case);
            let first = run(before.scan(&graph, any_state), &before);
            let (first, state) = first.split_at(row * cut as usize);
            let second = run(after.scan(&graph, |at| state[at as usize]), &after);
            let (second, state) = second.split_at(row * (end - cut) as usize);
            prop_assert!(bits(&whole).starts_with(&bits(&[first, second].concat())));
            prop_assert!(bits(&whole[row * (end * case.slots) as usize..]).starts_with(&bits(state)));
        }
    }
}

#[test]
fn other_shapes_are_left_to_the_engine_and_stay_batch_invariant() {
    let plain =
        Case { width: 16, height: 4, groups: 1, heads: 2, slots: 1, tokens: 0..3, threads: 1 };
    let (narrow, low) = (Case { width: 8, ..plain.clone() }, Case { height: 2, ..plain });
    let graph = Graph::new();
    for node in
        [narrow.convolution(&graph), narrow.scan(&graph, any_state), low.scan(&graph, any_state)]
    {
        assert_eq!(graph.declined(node), "");
    }
}
