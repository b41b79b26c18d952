//! Runs attention nodes on the engine's CPU backend, as they are and as the kernel rewrites them.

use half::f16;
use proptest::prelude::*;
use proptest::strategy::ValueTree;
use proptest::test_runner::{RngSeed, TestRunner};

use super::*;

#[derive(Clone, Debug)]
struct Case {
    key_width: i64,
    value_width: i64,
    key_heads: i64,
    group: i64,
    slots: i64,
    /// The first slot's tokens before the batch. Each further slot has half as many.
    past: i64,
    /// Of the batch, counted from `past`.
    tokens: std::ops::Range<i64>,
    window: i64,
    spare_cells: i64,
    /// What cells hold that no token has filled.
    stale: f32,
    /// The scale, the ALiBi slope and the soft cap.
    parameters: [f32; 3],
    cache: ffi::ggml_type,
    sinks: bool,
    threads: c_int,
}

fn cases() -> impl Strategy<Value = Case> {
    let widths = (1..10_i64, 1..6_i64);
    let heads = (1..4_i64, 1..5_i64, 1..3_i64);
    let lengths =
        (0..400_i64, prop_oneof![1..5_i64, 5..80_i64], prop_oneof![Just(999), 1..200_i64]);
    (widths, heads, lengths, 0.02..1_f32, 1..4).prop_map(
        |((key, value), (key_heads, group, slots), (past, tokens, window), scale, threads)| Case {
            key_width: key * 8,
            value_width: value * 16,
            key_heads,
            group,
            slots,
            past,
            tokens: 0..tokens,
            window,
            spare_cells: 0,
            stale: 0.0,
            parameters: [scale, 0.0, 0.0],
            cache: ffi::GGML_TYPE_F16,
            sinks: false,
            threads,
        },
    )
}

/// Between minus one and one, and the same for the same place.
fn noise(place: [i64; 5]) -> f32 {
    let hash = twox_hash::XxHash3_64::oneshot(place.map(i64::to_le_bytes).as_flattened());
    (hash % 2048) as f32 / 1024.0 - 1.0
}

/// # Safety
/// The context is live and has room.
unsafe fn tensor(
    context: *mut ffi::ggml_context,
    kind: ffi::ggml_type,
    [a, b, c, d]: [i64; 4],
    value: impl Fn([i64; 4]) -> f32,
) -> *mut ffi::ggml_tensor {
    let values =
        (0..a * b * c * d).map(|i| value([i % a, i / a % b, i / a / b % c, i / a / b / c]));
    let bytes: Vec<u8> = match kind {
        ffi::GGML_TYPE_F16 => values.flat_map(|x| f16::from_f32(x).to_ne_bytes()).collect(),
        _ => values.flat_map(f32::to_ne_bytes).collect(),
    };
    // SAFETY: the new tensor has as many bytes.
    unsafe {
        let tensor = ffi::ggml_new_tensor_4d(context, kind, a, b, c, d);
        (*tensor).data.cast::<u8>().copy_from(bytes.as_ptr(), bytes.len());
        tensor
    }
}

impl Case {
    /// The node as the engine's models build it: heads lie side by side within a token.
    unsafe fn node(&self, context: *mut ffi::ggml_context) -> *mut ffi::ggml_tensor {
        let (heads, count) = (self.key_heads * self.group, self.tokens.end - self.tokens.start);
        let cells = ((self.past + self.tokens.end) / 256 + 1) * 256 + self.spare_cells;
        let position = |token, slot| (self.past >> slot) + self.tokens.start + token;
        let cached = |salt| {
            move |[i, head, cell, slot]: [i64; 4]| match cell < position(count, slot) {
                true => noise([salt, i, head, cell, slot]),
                false => self.stale,
            }
        };
        let query =
            |[i, head, token, slot]: [i64; 4]| noise([0, i, head, position(token, slot), slot]);
        let mask = |[cell, token, _, slot]: [i64; 4]| {
            let seen = (0..self.window).contains(&(position(token, slot) - cell));
            if seen { 0.0 } else { f32::NEG_INFINITY }
        };
        let shape = |width| [width, self.key_heads, cells, self.slots];
        let [scale, alibi, softcap] = self.parameters;
        // SAFETY: the context is live and has room, and the shapes agree.
        unsafe {
            let [queries, keys, values] = [
                tensor(
                    context,
                    ffi::GGML_TYPE_F32,
                    [self.key_width, heads, count, self.slots],
                    query,
                ),
                tensor(context, self.cache, shape(self.key_width), cached(1)),
                tensor(context, self.cache, shape(self.value_width), cached(2)),
            ]
            .map(|tensor| ffi::ggml_permute(context, tensor, 0, 2, 1, 3));
            let mask = tensor(context, ffi::GGML_TYPE_F16, [cells, count, 1, self.slots], mask);
            let node = ffi::ggml_flash_attn_ext(
                context, queries, keys, values, mask, scale, alibi, softcap,
            );
            if self.sinks {
                let sinks = tensor(context, ffi::GGML_TYPE_F32, [heads, 1, 1, 1], |_| 1.0);
                ffi::ggml_flash_attn_ext_add_sinks(node, sinks);
            }
            node
        }
    }

    /// The result, and whether the kernel made it.
    fn run(&self, attention: Option<&Attention>) -> (Vec<f32>, bool) {
        let room = ffi::ggml_init_params {
            mem_size: 16 << 20,
            mem_buffer: ptr::null_mut(),
            no_alloc: false,
        };
        // SAFETY: everything is made here and freed last; the setter's type is the engine's own.
        unsafe {
            let context = ffi::ggml_init(room);
            let (node, graph) = (self.node(context), ffi::ggml_new_graph(context));
            ffi::ggml_build_forward_expand(graph, node);
            attention.map(|attention| inspect(node, true, attention.split()));

            let cpu =
                ffi::ggml_backend_init_by_type(ffi::GGML_BACKEND_DEVICE_TYPE_CPU, ptr::null());
            let registry = ffi::ggml_backend_dev_backend_reg(ffi::ggml_backend_get_device(cpu));
            let name = c"ggml_backend_set_n_threads".as_ptr();
            let set_threads: ffi::ggml_backend_set_n_threads_t =
                std::mem::transmute(ffi::ggml_backend_reg_get_proc_address(registry, name));
            set_threads.unwrap()(cpu, self.threads);
            assert_eq!(ffi::ggml_backend_graph_compute(cpu, graph), ffi::GGML_STATUS_SUCCESS);

            let result = (rows(&*node).data.to_vec(), (*node).op == ffi::GGML_OP_CUSTOM);
            ffi::ggml_backend_free(cpu);
            ffi::ggml_free(context);
            result
        }
    }

    fn by_kernel(&self, attention: &Attention) -> Vec<f32> {
        let (result, rewritten) = self.run(Some(attention));
        assert!(rewritten, "the kernel declined; does this CPU have AVX2, FMA and F16C?");
        result
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 40,
        max_shrink_iters: 40,
        rng_seed: RngSeed::Fixed(6),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn the_kernel_agrees_with_the_engine(case in cases()) {
        let ours = case.by_kernel(&Attention::default());
        // Every input fits half precision. The engine would also round its sums to it, unless the
        // cache is wider.
        let theirs = Case { cache: ffi::GGML_TYPE_F32, ..case }.run(None).0;
        for (ours, theirs) in ours.iter().zip(theirs) {
            prop_assert!((ours - theirs).abs() < 1e-5, "{ours} against {theirs}");
        }
    }

    #[test]
    fn a_token_has_the_same_bits_alone_as_in_any_batch(case in cases(), pick in 0..80_i64) {
        let (attention, token) = (Attention::default(), pick % case.tokens.end);
        let together = Case { spare_cells: 256, stale: f32::NAN, ..case.clone() }.by_kernel(&attention);
        let alone = Case { tokens: token..token + 1, slots: 1, threads: case.threads % 3 + 1, ..case };
        let alone = alone.by_kernel(&attention);
        prop_assert_eq!(together.chunks(alone.len()).nth(token as usize), Some(&alone[..]));
    }
}

#[test]
fn what_the_kernel_does_not_know_is_left_to_the_engine() {
    let plain = cases().new_tree(&mut TestRunner::deterministic());
    let plain = plain.unwrap().current();
    for case in [
        Case { parameters: [1.0, 8.0, 0.0], ..plain.clone() },
        Case { parameters: [1.0, 0.0, 30.0], ..plain.clone() },
        Case { sinks: true, ..plain.clone() },
        Case { cache: ffi::GGML_TYPE_F32, ..plain.clone() },
        Case { value_width: 24, ..plain.clone() },
        Case { key_width: 12, ..plain.clone() },
    ] {
        assert!(!case.run(Some(&Attention::default())).1, "{case:?}");
    }
}
