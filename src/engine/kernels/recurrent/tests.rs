use std::ops::Range;

use llama_cpp_sys_2 as ffi;
use proptest::prelude::*;

use crate::engine::kernels::tests::{
    Bench, Set, Tensor, assert_close, bits, instruction_sets, noise, on_threads, seeded,
};

const SLOTS: i64 = 4;

#[derive(Clone, Copy, Debug)]
enum Kind {
    Convolution { taps: i64, activated: bool },
    Mamba2,
    DeltaNet,
}

#[derive(Clone, Debug)]
struct Case {
    kind: Kind,
    width: i64,
    height: i64,
    groups: i64,
    heads: i64,
    sequences: i64,
    tokens: Range<i64>,
    /// Each state comes from the row this far on, as when the engine has moved them.
    moved: i64,
    threads: i32,
}

fn cases() -> impl Strategy<Value = Case> {
    let convolution = (2..5_i64, any::<bool>());
    let kind = prop_oneof![
        convolution.prop_map(|(taps, activated)| Kind::Convolution { taps, activated }),
        Just(Kind::Mamba2),
        Just(Kind::DeltaNet),
    ];
    let heads = [1..4_i64, 1..4_i64, 1..SLOTS];
    (kind, [1..6_i64, 1..12_i64], heads, 2..20_i64, 0..2_i64, 1..4).prop_map(
        |(kind, [width, height], [groups, group, sequences], tokens, moved, threads)| Case {
            kind,
            width: 16 * width,
            height: if matches!(kind, Kind::DeltaNet) { 16 * width } else { 4 * height },
            groups,
            heads: groups * group,
            sequences,
            tokens: 0..tokens,
            moved,
            threads,
        },
    )
}

/// One layer of one pass.
struct Layer {
    nodes: Vec<Tensor>,
    output: Tensor,
}

impl Case {
    fn count(&self) -> i64 {
        self.tokens.end - self.tokens.start
    }

    fn channels(&self) -> i64 {
        self.width * self.heads
    }

    fn cache(&self, bench: &Bench) -> Tensor {
        let state = match self.kind {
            Kind::Convolution { taps, .. } => (taps - 1) * self.channels(),
            Kind::Mamba2 | Kind::DeltaNet => self.width * self.height * self.heads,
        };
        let value = |[at, row, ..]: [i64; 4]| noise([9, at, row, 0, 0]);
        let cache = bench.tensor(ffi::GGML_TYPE_F32, [state, SLOTS, 1, 1], value);
        // SAFETY: the tensor is live.
        unsafe { ffi::ggml_set_name(cache, c"cache_s_l0".as_ptr()) }
    }

    /// Noise of this size that stays with its token, which lies along this axis.
    fn numbers(
        &self,
        bench: &Bench,
        part: i64,
        size: f32,
        mut shape: [i64; 4],
        axis: usize,
    ) -> Tensor {
        shape[axis] = self.count();
        bench.tensor(ffi::GGML_TYPE_F32, shape, |mut place| {
            place[axis] += self.tokens.start;
            size * noise([part, place[0], place[1], place[2], place[3]])
        })
    }

    /// As the engine's models build it. The sequences' rows begin at the second, and idle ones follow.
    fn layer(&self, bench: &Bench, cache: Tensor) -> Layer {
        let Self { width, height, groups, heads, sequences, .. } = *self;
        let (context, tokens, rows) = (bench.0, self.count(), SLOTS - 1);
        let origin = |[row, ..]: [i64; 4]| (1 + (row + self.moved) % rows) as f32;
        let origins = bench.tensor(ffi::GGML_TYPE_I32, [rows, 1, 1, 1], origin);
        let weights = |part, shape| {
            bench.tensor(ffi::GGML_TYPE_F32, shape, |[a, b, ..]| noise([part, a, b, 0, 0]))
        };
        let [keys, queries] =
            [1, 2].map(|part| self.numbers(bench, part, 0.1, [width, groups, 0, sequences], 2));
        let values = self.numbers(bench, 3, 1.0, [height, heads, 0, sequences], 2);
        // SAFETY: the tensors are live, and their shapes agree.
        unsafe {
            let state = (*cache).ne[0];
            let states = |of: Tensor, first: i64, count: i64| {
                let stride = 4 * state as usize;
                ffi::ggml_view_2d(context, of, state, count, stride, first as usize * stride)
            };
            let gathered = ffi::ggml_get_rows(context, cache, origins);
            let before = states(gathered, 0, sequences);
            let idle = states(gathered, sequences, rows - sequences);
            let idle = ffi::ggml_cpy(context, idle, states(cache, 1 + sequences, rows - sequences));
            let split = |scan| {
                let outputs = height * heads * tokens * sequences;
                let after =
                    ffi::ggml_view_1d(context, scan, state * sequences, 4 * outputs as usize);
                (after, ffi::ggml_view_1d(context, scan, outputs, 0))
            };
            let (after, output) = match self.kind {
                Kind::Convolution { taps, activated } => {
                    let channels = self.channels();
                    let inputs = self.numbers(bench, 4, 1.0, [channels, 0, sequences, 1], 1);
                    let before =
                        ffi::ggml_reshape_3d(context, before, taps - 1, channels, sequences);
                    let joined =
                        ffi::ggml_concat(context, before, ffi::ggml_transpose(context, inputs), 0);
                    let [_, across, down, _] = (*joined).nb;
                    let last = 4 * tokens as usize;
                    let after = ffi::ggml_view_3d(
                        context,
                        joined,
                        taps - 1,
                        channels,
                        sequences,
                        across,
                        down,
                        last,
                    );
                    let mut output =
                        ffi::ggml_ssm_conv(context, joined, weights(5, [taps, channels, 1, 1]));
                    if activated {
                        output = ffi::ggml_add(context, output, weights(6, [channels, 1, 1, 1]));
                        output = ffi::ggml_silu(context, output);
                    }
                    (after, output)
                }
                Kind::Mamba2 => {
                    let all = ffi::ggml_reshape_4d(context, cache, width, height, heads, SLOTS);
                    let steps = self.numbers(bench, 7, 1.0, [heads, 0, sequences, 1], 1);
                    let rate = |[_, head, ..]: [i64; 4]| -0.1 * (head + 1) as f32;
                    let rates = bench.tensor(ffi::GGML_TYPE_F32, [1, heads, 1, 1], rate);
                    let places = ffi::ggml_view_1d(context, origins, sequences, 0);
                    split(ffi::ggml_ssm_scan(
                        context, all, values, steps, rates, keys, queries, places, 1,
                    ))
                }
                Kind::DeltaNet => {
                    let before =
                        ffi::ggml_reshape_4d(context, before, width, height, heads, sequences);
                    let [decays, strengths] = [(7, 0.1), (8, 1.0)].map(|(part, size)| {
                        self.numbers(bench, part, size, [1, heads, 0, sequences], 2)
                    });
                    split(ffi::ggml_gated_delta_net(
                        context, queries, keys, values, decays, strengths, before, 1,
                    ))
                }
            };
            let back = ffi::ggml_cpy(context, after, states(cache, 1, sequences));
            Layer { nodes: vec![gathered, output, idle, back], output }
        }
    }

    /// Each sequence's outputs. With `kept`, the pass is tried out, and that many tokens are kept.
    fn run(&self, bench: &Bench, cache: Tensor, set: Set, kept: Option<usize>) -> Vec<Vec<f32>> {
        let Layer { nodes, output } = self.layer(bench, cache);
        let graph = bench.graph(&nodes);
        let mut kernels = set.kernels();
        // Slots are numbered otherwise than their rows.
        let owners = Vec::from_iter((0..SLOTS as u32).rev().map(Some));
        // SAFETY: the graph is live, and each sequence's tokens are kept once.
        unsafe {
            kernels.preview(graph);
            assert!(kernels.can_take_back());
            kernels.load(graph);
            on_threads(self.threads, |cpu| kernels.run(cpu, kept.map(|_| &owners[..])));
            for (row, tokens) in (1..=self.sequences as usize).flat_map(|row| Some((row, kept?))) {
                on_threads(self.threads, |cpu| {
                    kernels.keep(cpu, owners[row].unwrap(), row, tokens)
                });
            }
        }
        let outputs = bench.numbers(output);
        outputs.chunks(outputs.len() / self.sequences as usize).map(Vec::from).collect()
    }
}

proptest! {
    #![proptest_config(seeded(60))]

    #[test]
    fn the_kernels_agree_with_the_engine_and_with_plain_arithmetic(case in cases()) {
        for set in instruction_sets() {
            let bench = Bench::new();
            let [ours, plain, theirs] = [(); 3].map(|()| case.cache(&bench));
            let outputs = case.run(&bench, ours, set, None).concat();
            prop_assert_eq!(bits(&outputs), bits(&case.run(&bench, plain, set.oracle(), None).concat()));
            prop_assert_eq!(bits(&bench.numbers(ours)), bits(&bench.numbers(plain)));

            let Layer { nodes, output } = case.layer(&bench, theirs);
            // SAFETY: the graph is live.
            on_threads(1, |cpu| unsafe { ffi::ggml_backend_graph_compute(cpu, bench.graph(&nodes)) });
            assert_close(&outputs, &bench.numbers(output), 1e-5);
            assert_close(&bench.numbers(ours), &bench.numbers(theirs), 1e-5);
        }
    }

    #[test]
    fn tokens_have_the_same_bits_wherever_they_are_cut_or_taken_back(case in cases(), pick in 0..40_i64) {
        let cut = 1 + pick % (case.tokens.end - 1);
        let threads = case.threads % 3 + 1;
        let before = Case { tokens: 0..cut, threads, ..case.clone() };
        let after = Case { tokens: cut..case.tokens.end, moved: 0, ..before.clone() };
        for set in instruction_sets() {
            let bench = Bench::new();
            let [at_once, in_parts, tried] = [(); 3].map(|()| case.cache(&bench));
            let whole = case.run(&bench, at_once, set, None);
            let first = before.run(&bench, in_parts, set, None);

            let guessed = case.run(&bench, tried, set, Some(cut as usize));
            prop_assert_eq!(bits(&guessed.concat()), bits(&whole.concat()));
            prop_assert_eq!(bits(&bench.numbers(tried)), bits(&bench.numbers(in_parts)));

            let second = after.run(&bench, in_parts, set, None);
            for ((whole, first), second) in whole.iter().zip(first).zip(second) {
                prop_assert_eq!(bits(whole), bits(&[first, second].concat()));
            }
            prop_assert_eq!(bits(&bench.numbers(at_once)), bits(&bench.numbers(in_parts)));
        }
    }
}

#[test]
fn other_shapes_are_left_to_the_engine_which_stays_batch_invariant_but_cannot_go_back() {
    let plain = Case {
        kind: Kind::Mamba2,
        width: 16,
        height: 4,
        groups: 1,
        heads: 1,
        sequences: 1,
        tokens: 0..3,
        moved: 0,
        threads: 1,
    };
    for case in [
        Case { width: 8, ..plain.clone() },
        Case { height: 2, ..plain.clone() },
        Case { kind: Kind::Convolution { taps: 5, activated: false }, ..plain.clone() },
    ] {
        let bench = Bench::new();
        let plan = bench.plan(&case.layer(&bench, case.cache(&bench)).nodes);
        assert!(plan.overwrites_state && plan.declined.is_none(), "{case:?}");
    }
}
