use std::sync::OnceLock;

use proptest::prelude::*;

use super::*;
use crate::engine::kernels::tests::{Bench, Tensor, bits, instruction_sets, noise, seeded};

const KINDS: [ffi::ggml_type; 23] = [
    ffi::GGML_TYPE_F32,
    ffi::GGML_TYPE_F16,
    ffi::GGML_TYPE_BF16,
    ffi::GGML_TYPE_Q8_0,
    ffi::GGML_TYPE_Q4_0,
    ffi::GGML_TYPE_Q5_0,
    ffi::GGML_TYPE_Q5_1,
    ffi::GGML_TYPE_Q4_K,
    ffi::GGML_TYPE_Q5_K,
    ffi::GGML_TYPE_Q6_K,
    ffi::GGML_TYPE_Q4_1,
    ffi::GGML_TYPE_Q2_K,
    ffi::GGML_TYPE_Q3_K,
    ffi::GGML_TYPE_MXFP4,
    ffi::GGML_TYPE_IQ4_NL,
    ffi::GGML_TYPE_IQ4_XS,
    ffi::GGML_TYPE_IQ3_S,
    ffi::GGML_TYPE_IQ3_XXS,
    ffi::GGML_TYPE_IQ2_S,
    ffi::GGML_TYPE_IQ2_XS,
    ffi::GGML_TYPE_IQ2_XXS,
    ffi::GGML_TYPE_IQ1_S,
    ffi::GGML_TYPE_IQ1_M,
];

#[derive(Clone, Debug)]
struct Case {
    kind: ffi::ggml_type,
    /// Rounded up to whole blocks.
    width: i64,
    height: i64,
    tokens: Range<i64>,
    stack: Stack,
    threads: i32,
}

/// How a token comes to have several results.
#[derive(Clone, Copy, Debug)]
enum Stack {
    /// Each of so many matrices has so many inputs.
    Heads(i64, i64),
    /// Two of five, with one input for both or one for each.
    Experts { inputs: i64 },
}

fn cases() -> impl Strategy<Value = Case> {
    let stack = prop_oneof![
        (1..3_i64, 1..3_i64).prop_map(|(matrices, inputs)| Stack::Heads(matrices, inputs)),
        (1..3_i64).prop_map(|inputs| Stack::Experts { inputs }),
    ];
    (1..1200_i64, 1..100_i64, 1..20_i64, stack, 1..4).prop_map(
        |(width, height, tokens, stack, threads)| Case {
            kind: KINDS[0],
            width,
            height,
            tokens: 0..tokens,
            stack,
            threads,
        },
    )
}

impl Case {
    fn block(&self) -> i64 {
        // SAFETY: only reads a table.
        unsafe { ffi::ggml_blck_size(self.kind) }
    }

    fn width(&self) -> i64 {
        (self.width + self.block() - 1) / self.block() * self.block()
    }

    /// Each 32 numbers have a size of their own, and some are all zeros.
    fn input(&self, column: i64, token: i64, which: i64) -> f32 {
        let size = (noise([1, column / 32, token, which, 0]) + 0.8).max(0.0);
        size * noise([2, column, token, which, 0])
    }

    /// For each of a token's results, its matrix and which of the token's inputs it takes.
    fn results(&self, token: i64) -> Vec<(i64, i64)> {
        match self.stack {
            Stack::Heads(matrices, each) => (0..matrices * each).map(|i| (i / each, i)).collect(),
            Stack::Experts { inputs } => {
                vec![(token * token % 5, 0), ((token * token + 1 + token % 3) % 5, inputs - 1)]
            }
        }
    }

    /// Their blocks are drawn from a few, because the engine is slow to quantise some types.
    fn weights(&self, bench: &Bench, matrices: i64) -> Tensor {
        static DRAWN: [OnceLock<Vec<u8>>; ffi::GGML_TYPE_COUNT as usize] =
            [const { OnceLock::new() }; _];
        // Each 16 weights have a size and a middle of their own, so that no scale stands in for another.
        let weight = |[column, ..]: [i64; 4]| {
            let [size, middle] = [3, 4].map(|salt| noise([salt, column / 16, 0, 0, 0]));
            size * (noise([5, column, 0, 0, 0]) + middle)
        };
        // SAFETY: each tensor has that many bytes.
        unsafe {
            let bytes = |tensor: Tensor| {
                std::slice::from_raw_parts_mut(
                    (*tensor).data.cast::<u8>(),
                    ffi::ggml_nbytes(tensor),
                )
            };
            let drawn = DRAWN[self.kind as usize].get_or_init(|| {
                bytes(bench.tensor(self.kind, [1 << 14, 1, 1, 1], weight)).to_vec()
            });
            let size = ffi::ggml_type_size(self.kind);
            let weights =
                ffi::ggml_new_tensor_3d(bench.0, self.kind, self.width(), self.height, matrices);
            for (index, block) in bytes(weights).chunks_mut(size).enumerate() {
                let pick = twox_hash::XxHash3_64::oneshot(&index.to_le_bytes()) as usize;
                block.copy_from_slice(&drawn[pick % (drawn.len() / size) * size..][..size]);
            }
            weights
        }
    }

    /// The weights, and the product.
    fn nodes(&self, bench: &Bench) -> (Tensor, Tensor) {
        let (first, count, width) =
            (self.tokens.start, self.tokens.clone().count() as i64, self.width());
        let weights = |matrices| self.weights(bench, matrices);
        let inputs = |each| {
            let input =
                |[column, which, token, _]: [i64; 4]| self.input(column, first + token, which);
            bench.tensor(ffi::GGML_TYPE_F32, [width, each, count, 1], input)
        };
        // SAFETY: the tensors are live, and their shapes agree.
        unsafe {
            match self.stack {
                Stack::Heads(matrices, each) => {
                    let inputs = ffi::ggml_permute(bench.0, inputs(matrices * each), 0, 2, 1, 3);
                    let weights = weights(matrices);
                    (weights, ffi::ggml_mul_mat(bench.0, weights, inputs))
                }
                Stack::Experts { inputs: each } => {
                    let choices =
                        bench.tensor(ffi::GGML_TYPE_I32, [2, count, 1, 1], |[i, token, ..]| {
                            self.results(first + token)[i as usize].0 as f32
                        });
                    let weights = weights(5);
                    (weights, ffi::ggml_mul_mat_id(bench.0, weights, inputs(each), choices))
                }
            }
        }
    }

    /// One token's results, one after another.
    fn of_token(&self, product: &[f32], token: i64) -> Vec<f32> {
        let (count, each) = (self.tokens.clone().count(), self.results(token).len());
        let token = (token - self.tokens.start) as usize;
        let row = |which| match self.stack {
            Stack::Heads(..) => which * count + token,
            Stack::Experts { .. } => token * each + which,
        };
        let rows: Vec<_> = product.chunks(self.height as usize).collect();
        (0..each).flat_map(|which| rows[row(which)]).copied().collect()
    }

    /// The same in double precision, each with the size of its terms.
    fn reference(&self, weights: &[f32], token: i64) -> Vec<(f64, f64)> {
        let rows: Vec<_> = weights.chunks(self.width() as usize).collect();
        let mut results = Vec::new();
        for (matrix, which) in self.results(token) {
            let mut input: Vec<_> =
                (0..self.width()).map(|i| self.input(i, token, which)).collect();
            for group in input.chunks_mut(32).filter(|_| self.block() > 1) {
                let most = group.iter().fold(1e-20_f32, |most, x| x.abs().max(most));
                let step = match self.block() {
                    32 => most * (1.0 / 127.0),
                    _ => (most / 127.49).log2().ceil().exp2(),
                };
                let rounded = |x: f32| (f64::from(x) * f64::from(step.recip())).round_ties_even();
                group.iter_mut().for_each(|x| *x = rounded(*x) as f32 * step);
            }
            for row in &rows[(matrix * self.height) as usize..][..self.height as usize] {
                let terms = row.iter().zip(&input).map(|(&a, &b)| f64::from(a) * f64::from(b));
                results.push(terms.fold((0.0, 0.0), |(sum, size), x| (sum + x, size + x.abs())));
            }
        }
        results
    }
}

proptest! {
    #![proptest_config(seeded(10))]

    #[test]
    fn a_product_agrees_with_a_plain_sum(case in cases()) {
        for (kind, set) in KINDS.into_iter().flat_map(|kind| instruction_sets().into_iter().map(move |set| (kind, set))) {
            let (case, bench) = (Case { kind, ..case.clone() }, Bench::new());
            let (weights, node) = case.nodes(&bench);
            let (weights, product) = (bench.numbers(weights), bench.by_kernels(node, set, case.threads));
            let plain = bench.by_kernels(node, set.oracle(), 1);
            prop_assert!(bits(&product) == bits(&plain), "type {kind}, {set:?}");
            for token in case.tokens.clone() {
                let ours = case.of_token(&product, token);
                for (ours, (plain, size)) in ours.into_iter().zip(case.reference(&weights, token)) {
                    let gap = (f64::from(ours) - plain).abs();
                    prop_assert!(gap <= 2e-6 * size, "type {kind}, {set:?}: {ours} against {plain}");
                }
            }
        }
    }

    #[test]
    fn a_token_has_the_same_bits_in_any_batch(case in cases(), from in 0..20_i64, count in 1..8_i64) {
        let from = from % case.tokens.end;
        for (kind, set) in KINDS.into_iter().chain(LEFT_TO_THE_ENGINE).flat_map(|kind| instruction_sets().into_iter().map(move |set| (kind, set))) {
            let threads = case.threads % 3 + 1;
            let [whole, alone, some] = [(case.tokens.clone(), case.threads), (from..from + 1, threads), (from..from + count, threads)]
                .map(|(tokens, threads)| {
                    let (case, bench) = (Case { kind, tokens, ..case.clone() }, Bench::new());
                    bits(&case.of_token(&bench.by_kernels(case.nodes(&bench).1, set, threads), from))
                });
            prop_assert!(whole == alone && whole == some, "type {kind}, {set:?}");
        }
    }
}

#[test]
fn every_type_that_the_engine_can_quantise_to_is_known() {
    // These are for inputs alone.
    let others = [ffi::GGML_TYPE_Q8_1, ffi::GGML_TYPE_Q8_K];
    for kind in 0..ffi::GGML_TYPE_COUNT {
        // SAFETY: only reads a table.
        let is_quantised = unsafe { ffi::ggml_is_quantized(kind) };
        let is_known = [&KINDS[..], &LEFT_TO_THE_ENGINE, &others].concat().contains(&kind);
        assert!(is_known || !is_quantised, "type {kind}");
    }
}

#[test]
fn an_input_that_is_not_finite_spoils_every_result_of_its_token_and_no_other() {
    let inputs = [
        (ffi::GGML_TYPE_Q4_0, f32::NAN),
        (ffi::GGML_TYPE_Q4_1, f32::INFINITY),
        (ffi::GGML_TYPE_Q8_0, f32::INFINITY),
    ];
    for (set, (kind, poison)) in
        instruction_sets().into_iter().flat_map(|set| inputs.map(|input| (set, input)))
    {
        let (bench, stack) = (Bench::new(), Stack::Heads(1, 1));
        let case = Case { kind, width: 64, height: 32, tokens: 0..2, stack, threads: 1 };
        let node = case.nodes(&bench).1;
        // SAFETY: the inputs are live, and have that many numbers.
        unsafe { *(*(*node).src[1]).data.cast::<f32>().add(40) = poison };
        let product = bench.by_kernels(node, set, 1);
        assert!(case.of_token(&product, 0).iter().all(|result| result.is_nan()));
        assert!(case.of_token(&product, 1).iter().all(|result| result.is_finite()));
    }
}
