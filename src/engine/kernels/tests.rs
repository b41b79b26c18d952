//! Runs small graphs on the engine's CPU back end, as they are and with the kernels.

use std::ffi::c_int;
use std::ptr;

use proptest::prelude::ProptestConfig;
use proptest::test_runner::RngSeed;

use super::program::cpu_backend;
use super::simd::Scalar;
use super::*;

pub type Tensor = *mut ffi::ggml_tensor;

/// One way to run the kernels.
#[derive(Clone, Copy, Debug)]
pub enum Set {
    Real(InstructionSet),
    /// Plain arithmetic with as many lanes.
    ScalarFor(InstructionSet),
}

impl Set {
    pub fn kernels(self) -> Kernels {
        match self {
            Self::Real(InstructionSet::Avx2(simd)) => Kernels::with(simd, || {}),
            Self::Real(InstructionSet::Avx512(simd)) => Kernels::with(simd, || {}),
            Self::ScalarFor(InstructionSet::Avx2(_)) => Kernels::with(Scalar::<8>, || {}),
            Self::ScalarFor(InstructionSet::Avx512(_)) => Kernels::with(Scalar::<16>, || {}),
        }
    }

    pub fn oracle(self) -> Self {
        let (Self::Real(set) | Self::ScalarFor(set)) = self;
        Self::ScalarFor(set)
    }
}

pub fn seeded(cases: u32) -> ProptestConfig {
    let (rng_seed, failure_persistence) = (RngSeed::Fixed(6), None);
    ProptestConfig { cases, max_shrink_iters: 40, rng_seed, failure_persistence, ..<_>::default() }
}

/// Every instruction set that this CPU has.
pub fn instruction_sets() -> Vec<Set> {
    let sets: Vec<_> = InstructionSet::available().map(Set::Real).collect();
    assert!(!sets.is_empty(), "these tests need AVX2, FMA and F16C");
    sets
}

/// Between minus one and one, exact in half precision, and the same for the same place.
pub fn noise(place: [i64; 5]) -> f32 {
    let hash = twox_hash::XxHash3_64::oneshot(place.map(i64::to_le_bytes).as_flattened());
    (hash % 2048) as f32 / 1024.0 - 1.0
}

pub fn bits(numbers: &[f32]) -> Vec<u32> {
    numbers.iter().map(|number| number.to_bits()).collect()
}

#[track_caller]
pub fn assert_close(ours: &[f32], theirs: &[f32], most: f32) {
    assert_eq!(ours.len(), theirs.len());
    for (ours, theirs) in ours.iter().zip(theirs) {
        assert!((ours - theirs).abs() < most, "{ours} against {theirs}");
    }
}

/// Owns the tensors that are made with it.
pub struct Bench(pub *mut ffi::ggml_context);

impl Bench {
    pub fn new() -> Self {
        let (mem_size, mem_buffer) = (32 << 20, ptr::null_mut());
        // SAFETY: the engine allocates the room itself.
        Self(unsafe {
            ffi::ggml_init(ffi::ggml_init_params { mem_size, mem_buffer, no_alloc: false })
        })
    }

    pub fn tensor(
        &self,
        kind: ffi::ggml_type,
        [a, b, c, d]: [i64; 4],
        value: impl Fn([i64; 4]) -> f32,
    ) -> Tensor {
        let place = |i| [i % a, i / a % b, i / a / b % c, i / a / b / c];
        let values: Vec<_> = (0..a * b * c * d).map(|i| value(place(i))).collect();
        // SAFETY: the new tensor holds as many numbers.
        unsafe {
            let tensor = ffi::ggml_new_tensor_4d(self.0, kind, a, b, c, d);
            let (from, to) = (values.as_ptr(), (*tensor).data);
            if kind == ffi::GGML_TYPE_I32 {
                (0..values.len()).for_each(|i| *to.cast::<i32>().add(i) = values[i] as i32);
            } else {
                let importance = vec![1.0; a as usize];
                ffi::ggml_quantize_chunk(kind, from, to, 0, b * c * d, a, importance.as_ptr());
            }
            tensor
        }
    }

    /// The numbers that a tensor without gaps stands for, as the engine reads them.
    pub fn numbers(&self, tensor: Tensor) -> Vec<f32> {
        // SAFETY: the tensor is live, and there is room for all its numbers.
        unsafe {
            let count = ffi::ggml_nelements(tensor);
            let (from, mut to) = ((*tensor).data, vec![0.0; count as usize]);
            match (*ffi::ggml_get_type_traits((*tensor).type_)).to_float {
                Some(widen) => widen(from, to.as_mut_ptr(), count),
                None => from.cast::<f32>().copy_to(to.as_mut_ptr(), to.len()),
            }
            to
        }
    }

    /// The graph that computes these nodes, in this order.
    pub fn graph(&self, nodes: &[Tensor]) -> *mut ffi::ggml_cgraph {
        // SAFETY: the nodes are live.
        unsafe {
            let graph = ffi::ggml_new_graph_custom(self.0, 64, false);
            nodes.iter().for_each(|&node| ffi::ggml_build_forward_expand(graph, node));
            graph
        }
    }

    pub fn by_engine(&self, node: Tensor) -> Vec<f32> {
        // SAFETY: the graph is live.
        on_threads(1, |cpu| unsafe { ffi::ggml_backend_graph_compute(cpu, self.graph(&[node])) });
        self.numbers(node)
    }

    /// Runs the node twice, because a kernel must leave what it shares ready for the next.
    pub fn by_kernels(&self, node: Tensor, set: Set, threads: c_int) -> Vec<f32> {
        let mut kernels = set.kernels();
        // SAFETY: the graph is live, and the node's result has that many bytes.
        unsafe {
            kernels.load(self.graph(&[node]));
            assert_eq!(kernels.declined(), None);
            on_threads(threads, |cpu| kernels.run(cpu, None));
            (*node).data.write_bytes(0xff, ffi::ggml_nbytes(node));
            on_threads(threads, |cpu| kernels.run(cpu, None));
        }
        self.numbers(node)
    }

    pub fn plan(&self, nodes: &[Tensor]) -> Plan {
        // SAFETY: the graph is live.
        (instruction_sets()[0].kernels().plan)(&unsafe { Graph::read(self.graph(nodes)) })
    }

    /// Why the kernels leave the node to the engine.
    pub fn declined(&self, node: Tensor) -> String {
        let plan = self.plan(&[node]);
        assert!(!matches!(plan.steps.last(), Some(Step::Ours(_))));
        plan.declined.unwrap_or_default()
    }
}

pub fn on_threads(threads: c_int, run: impl FnOnce(ffi::ggml_backend_t) -> ffi::ggml_status) {
    let cpu = cpu_backend(threads);
    assert_eq!(run(cpu), ffi::GGML_STATUS_SUCCESS);
    // SAFETY: nothing keeps it.
    unsafe { ffi::ggml_backend_free(cpu) };
}

impl Drop for Bench {
    fn drop(&mut self) {
        // SAFETY: its tensors are not used after this.
        unsafe { ffi::ggml_free(self.0) }
    }
}

#[test]
fn an_operation_that_is_not_known_to_treat_tokens_alike_is_reported() {
    let bench = Bench::new();
    let input = bench.tensor(ffi::GGML_TYPE_F32, [4, 4, 1, 1], |_| 1.0);
    // SAFETY: the input is live.
    let (known, unknown) =
        unsafe { (ffi::ggml_sqr(bench.0, input), ffi::ggml_cumsum(bench.0, input)) };
    assert_eq!([known, unknown].map(|node| bench.declined(node)), ["", "the operation CUMSUM"]);
}

#[test]
fn rows_that_have_a_factor_each_get_the_engines_bits() {
    let bench = Bench::new();
    let node = || {
        let value = |[a, b, c, _]: [i64; 4]| noise([0, a, b, c, 0]);
        let [rows, factors] =
            [48, 1].map(|width| bench.tensor(ffi::GGML_TYPE_F32, [width, 4, 99, 1], value));
        // SAFETY: the tensors are live, and their shapes agree.
        unsafe { ffi::ggml_mul(bench.0, rows, factors) }
    };
    assert!(matches!(bench.plan(&[node()]).steps[..], [Step::Ours(_)]));
    for set in instruction_sets() {
        assert_eq!(bits(&bench.by_kernels(node(), set, 2)), bits(&bench.by_engine(node())));
    }
}

#[test]
fn a_norm_agrees_with_the_engine_with_and_without_its_weights() {
    for (width, rows, scaled) in [(16, 1, false), (80, 7, true), (1040, 40, true)] {
        let bench = Bench::new();
        let node = || {
            let value = |[a, b, ..]: [i64; 4]| noise([0, a, b, 0, 0]);
            let input = bench.tensor(ffi::GGML_TYPE_F32, [width, rows, 2, 1], value);
            let weights = bench.tensor(ffi::GGML_TYPE_F32, [width, 1, 1, 1], value);
            // SAFETY: the tensors are live, and their shapes agree.
            unsafe {
                let norm = ffi::ggml_rms_norm(bench.0, input, 0.01);
                if scaled { ffi::ggml_mul(bench.0, norm, weights) } else { norm }
            }
        };
        assert!(matches!(bench.plan(&[node()]).steps[..], [Step::Ours(_)]));
        for set in instruction_sets() {
            let ours = bench.by_kernels(node(), set, 2);
            assert_close(&ours, &bench.by_engine(node()), 1e-6);
            assert_eq!(bits(&ours), bits(&bench.by_kernels(node(), set.oracle(), 1)));
        }
    }
}
