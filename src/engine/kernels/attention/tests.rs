use std::ops::Range;

use proptest::prelude::*;
use proptest::strategy::ValueTree;
use proptest::test_runner::TestRunner;

use super::*;
use crate::engine::kernels::tests::{
    Bench, Tensor, assert_close, bits, instruction_sets, noise, seeded,
};

#[derive(Clone, Debug)]
struct Case {
    /// Of a key and of a value.
    widths: [i64; 2],
    key_heads: i64,
    group: i64,
    slots: i64,
    /// The first slot's tokens before the batch. Each further slot has half as many.
    past: i64,
    /// Of the batch, counted from `past`.
    tokens: Range<i64>,
    window: i64,
    spare_cells: i64,
    /// What cells hold that no token of the batch sees.
    stale: f32,
    /// The scale, the ALiBi slope and the soft cap.
    parameters: [f32; 3],
    cache: ffi::ggml_type,
    sinks: bool,
    threads: i32,
}

fn cases() -> impl Strategy<Value = Case> {
    let cache = prop_oneof![
        [1..6_i64, 1..9_i64].prop_map(|strips| (ffi::GGML_TYPE_F16, strips.map(|n| n * 16))),
        [1..4_i64, 1..4_i64].prop_map(|blocks| (ffi::GGML_TYPE_Q8_0, blocks.map(|n| n * 32))),
    ];
    let heads = (1..4_i64, 1..5_i64, 1..3_i64);
    let lengths =
        (0..400_i64, prop_oneof![1..5_i64, 5..80_i64], prop_oneof![Just(999), 1..200_i64]);
    let scores = (0.02..1_f32, prop_oneof![Just(0.0), 0.5..50_f32], any::<bool>());
    (cache, heads, lengths, scores, 1..4).prop_map(
        |((cache, widths), (key_heads, group, slots), lengths, (scale, cap, sinks), threads)| {
            Case {
                widths,
                key_heads,
                group,
                slots,
                past: lengths.0,
                tokens: 0..lengths.1,
                window: lengths.2,
                spare_cells: 0,
                stale: 0.0,
                parameters: [scale, 0.0, cap],
                cache,
                sinks,
                threads,
            }
        },
    )
}

impl Case {
    /// The node as the engine's models build it: heads lie side by side within a token. Without
    /// `packed`, the same numbers are in single precision, and the engine then computes in that.
    fn node(&self, bench: &Bench, packed: bool) -> Tensor {
        let (heads, count) = (self.key_heads * self.group, self.tokens.end - self.tokens.start);
        let cells = ((self.past + self.tokens.end) / 256 + 1) * 256 + self.spare_cells;
        let position = |token, slot| (self.past >> slot) + self.tokens.start + token;
        let cache = |part: usize| {
            let (width, key_heads) = (self.widths[part], self.key_heads);
            let shape = [width, key_heads, cells, self.slots];
            let cache = bench.tensor(self.cache, shape, |[i, head, cell, slot]| {
                let seen = position(1, slot) - self.window..position(count, slot);
                if seen.contains(&cell) {
                    noise([part as i64, i, head, cell, slot])
                } else {
                    self.stale
                }
            });
            if packed {
                return cache;
            }
            let numbers = bench.numbers(cache);
            bench.tensor(ffi::GGML_TYPE_F32, shape, |[i, head, cell, slot]| {
                let index = ((slot * cells + cell) * key_heads + head) * width + i;
                numbers[index as usize]
            })
        };
        let shape = [self.widths[0], heads, count, self.slots];
        let queries = bench.tensor(ffi::GGML_TYPE_F32, shape, |[i, head, token, slot]| {
            noise([2, i, head, position(token, slot), slot])
        });
        let shape = [cells, count, 1, self.slots];
        let mask = bench.tensor(ffi::GGML_TYPE_F16, shape, |[cell, token, _, slot]| {
            let seen = (0..self.window).contains(&(position(token, slot) - cell));
            if seen { 0.0 } else { f32::NEG_INFINITY }
        });
        let sinks =
            bench.tensor(ffi::GGML_TYPE_F32, [heads, 1, 1, 1], |[head, ..]| head as f32 - 2.0);
        let [scale, alibi, cap] = self.parameters;
        // SAFETY: the tensors are live, and their shapes agree.
        unsafe {
            let [queries, keys, values] = [queries, cache(0), cache(1)]
                .map(|tensor| ffi::ggml_permute(bench.0, tensor, 0, 2, 1, 3));
            let node =
                ffi::ggml_flash_attn_ext(bench.0, queries, keys, values, mask, scale, alibi, cap);
            if self.sinks {
                ffi::ggml_flash_attn_ext_add_sinks(node, sinks);
            }
            node
        }
    }
}

proptest! {
    #![proptest_config(seeded(40))]

    #[test]
    fn the_kernel_agrees_with_the_engine_and_with_plain_arithmetic(case in cases()) {
        let bench = Bench::new();
        let theirs = bench.by_engine(case.node(&bench, false));
        for set in instruction_sets() {
            let ours = bench.by_kernels(case.node(&bench, true), set, case.threads);
            // Half precision rounds each of these values by up to half as much.
            assert_close(&ours, &theirs, 5e-4);
            let plain = bench.by_kernels(case.node(&bench, true), set.oracle(), 1);
            prop_assert_eq!(bits(&ours), bits(&plain));
        }
    }

    #[test]
    fn a_token_has_the_same_bits_alone_as_in_any_batch(case in cases(), pick in 0..80_i64) {
        let token = pick % case.tokens.end;
        // Too large for half precision, which makes infinities and then NaN.
        let together = Case { spare_cells: 256, stale: 1e30, ..case.clone() };
        let alone = Case { tokens: token..token + 1, slots: 1, threads: case.threads % 3 + 1, ..case };
        for set in instruction_sets() {
            let [together, alone] = [&together, &alone].map(|case| {
                let bench = Bench::new();
                bits(&bench.by_kernels(case.node(&bench, true), set, case.threads))
            });
            prop_assert_eq!(together.chunks(alone.len()).nth(token as usize), Some(&alone[..]));
        }
    }
}

#[test]
fn what_the_kernel_does_not_know_is_left_to_the_engine() {
    let any = cases().new_tree(&mut TestRunner::deterministic()).unwrap().current();
    let plain = Case { cache: ffi::GGML_TYPE_F16, ..any };
    for (case, obstacle) in [
        (Case { parameters: [1.0, 8.0, 0.0], ..plain.clone() }, "ALiBi"),
        (Case { cache: ffi::GGML_TYPE_F32, ..plain.clone() }, "an f32 cache"),
        (Case { widths: [16, 24], ..plain.clone() }, "unusual shape"),
        (Case { widths: [24, 16], ..plain.clone() }, "unusual shape"),
    ] {
        let bench = Bench::new();
        assert!(bench.declined(case.node(&bench, true)).contains(obstacle), "{case:?}");
    }
}
