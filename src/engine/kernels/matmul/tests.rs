use std::ptr;

use proptest::prelude::*;

use super::*;
use crate::engine::kernels::tests::{Graph, Tensor, bits, instruction_sets, noise, seeded};

const KINDS: [ffi::ggml_type; 10] = [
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
    (1..600_i64, 1..100_i64, 1..20_i64, stack, 1..4).prop_map(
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

    /// The weights, and the product.
    fn nodes(&self, graph: &Graph) -> (Tensor, Tensor) {
        let (first, count, width) =
            (self.tokens.start, self.tokens.clone().count() as i64, self.width());
        // Each 16 weights have a size and a middle of their own, so that no scale stands in for another.
        let weight = |[column, row, matrix, _]: [i64; 4]| {
            let [size, middle] = [3, 4].map(|salt| noise([salt, column / 16, row, matrix, 0]));
            size * (noise([5, column, row, matrix, 0]) + middle)
        };
        let weights = |matrices| graph.tensor(self.kind, [width, self.height, matrices, 1], weight);
        let inputs = |each| {
            let input =
                |[column, which, token, _]: [i64; 4]| self.input(column, first + token, which);
            graph.tensor(ffi::GGML_TYPE_F32, [width, each, count, 1], input)
        };
        // SAFETY: the tensors are live, and their shapes agree.
        unsafe {
            match self.stack {
                Stack::Heads(matrices, each) => {
                    let inputs = ffi::ggml_permute(graph.0, inputs(matrices * each), 0, 2, 1, 3);
                    let weights = weights(matrices);
                    (weights, ffi::ggml_mul_mat(graph.0, weights, inputs))
                }
                Stack::Experts { inputs: each } => {
                    let choices =
                        graph.tensor(ffi::GGML_TYPE_I32, [2, count, 1, 1], |[i, token, ..]| {
                            self.results(first + token)[i as usize].0 as f32
                        });
                    let weights = weights(5);
                    (weights, ffi::ggml_mul_mat_id(graph.0, weights, inputs(each), choices))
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
                let most = group.iter().fold(1e-20, |most, x| x.abs().max(most));
                group
                    .iter_mut()
                    .for_each(|x| *x = (*x * (127.0 / most)).round_ties_even() * most / 127.0);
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
    #![proptest_config(seeded(16))]

    #[test]
    fn a_product_agrees_with_a_plain_sum(case in cases()) {
        for (kind, set) in KINDS.into_iter().flat_map(|kind| instruction_sets().into_iter().map(move |set| (kind, set))) {
            let (case, graph) = (Case { kind, ..case.clone() }, Graph::new());
            let (weights, node) = case.nodes(&graph);
            let (weights, product) = (graph.numbers(weights), graph.by_kernel(node, set, case.threads));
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
        for (kind, set) in KINDS.into_iter().flat_map(|kind| instruction_sets().into_iter().map(move |set| (kind, set))) {
            let threads = case.threads % 3 + 1;
            let [whole, alone, some] = [(case.tokens.clone(), case.threads), (from..from + 1, threads), (from..from + count, threads)]
                .map(|(tokens, threads)| {
                    let (case, graph) = (Case { kind, tokens, ..case.clone() }, Graph::new());
                    bits(&case.of_token(&graph.by_kernel(case.nodes(&graph).1, set, threads), from))
                });
            prop_assert!(whole == alone && whole == some, "type {kind}, {set:?}");
        }
    }
}

#[test]
fn other_weights_are_left_to_the_engine() {
    let (graph, stack) = (Graph::new(), Stack::Heads(1, 1));
    let case =
        Case { kind: ffi::GGML_TYPE_Q3_K, width: 256, height: 4, tokens: 0..1, stack, threads: 1 };
    assert_eq!(graph.declined(case.nodes(&graph).1), "q3_K weights");

    let (weights, node) = Case { kind: ffi::GGML_TYPE_Q4_0, ..case }.nodes(&graph);
    // SAFETY: the tensor is live, and the node never runs.
    unsafe { (*weights).extra = ptr::dangling_mut() };
    assert!(graph.declined(node).contains("repacks"));
}
