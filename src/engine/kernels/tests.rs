//! Runs single nodes on the engine's CPU backend, as they are and as the kernels rewrite them.

use proptest::prelude::ProptestConfig;
use proptest::test_runner::RngSeed;

use std::ptr;

use super::*;

pub type Tensor = *mut ffi::ggml_tensor;

pub fn seeded(cases: u32) -> ProptestConfig {
    let (rng_seed, failure_persistence) = (RngSeed::Fixed(6), None);
    ProptestConfig { cases, max_shrink_iters: 40, rng_seed, failure_persistence, ..<_>::default() }
}

/// Every instruction set that this CPU has.
pub fn instruction_sets() -> Vec<InstructionSet> {
    let sets: Vec<_> = InstructionSet::available().collect();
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

/// Owns the tensors that are made with it.
pub struct Graph(pub *mut ffi::ggml_context);

impl Graph {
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
                ffi::ggml_quantize_chunk(kind, from, to, 0, b * c * d, a, ptr::null());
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

    /// Shows the node to the kernels, which may rewrite it.
    pub fn offer(&self, node: Tensor, set: InstructionSet) -> Kernels {
        let kernels = Kernels { set: Some(set), shared: Box::default() };
        // SAFETY: the node is live, and nothing else has these kernels.
        unsafe { kernels.substitute(&mut *node) };
        kernels
    }

    /// Runs the node twice, because a kernel must leave what it shares ready for the next.
    pub fn by_kernel(&self, node: Tensor, set: InstructionSet, threads: c_int) -> Vec<f32> {
        let kernels = self.offer(node, set);
        // SAFETY: the node is live, and its result has that many bytes.
        unsafe {
            assert_eq!((*node).op, ffi::GGML_OP_CUSTOM, "{:?}", kernels.declined());
            self.run(node, threads);
            (*node).data.write_bytes(0xff, ffi::ggml_nbytes(node));
        }
        self.run(node, threads)
    }

    pub fn run(&self, node: Tensor, threads: c_int) -> Vec<f32> {
        // SAFETY: the backend is made here and freed last; the setter's type is the engine's own.
        unsafe {
            let graph = ffi::ggml_new_graph(self.0);
            ffi::ggml_build_forward_expand(graph, node);
            let cpu =
                ffi::ggml_backend_init_by_type(ffi::GGML_BACKEND_DEVICE_TYPE_CPU, ptr::null());
            let registry = ffi::ggml_backend_dev_backend_reg(ffi::ggml_backend_get_device(cpu));
            let name = c"ggml_backend_set_n_threads".as_ptr();
            let set_threads: ffi::ggml_backend_set_n_threads_t =
                std::mem::transmute(ffi::ggml_backend_reg_get_proc_address(registry, name));
            set_threads.unwrap()(cpu, threads);
            assert_eq!(ffi::ggml_backend_graph_compute(cpu, graph), ffi::GGML_STATUS_SUCCESS);
            ffi::ggml_backend_free(cpu);
        }
        self.numbers(node)
    }

    /// Why the kernels leave the node to the engine.
    pub fn declined(&self, node: Tensor) -> String {
        let kernels = self.offer(node, instruction_sets()[0]);
        // SAFETY: the node is live.
        assert_ne!(unsafe { (*node).op }, ffi::GGML_OP_CUSTOM);
        kernels.declined().unwrap_or_default().into()
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: its tensors are not used after this.
        unsafe { ffi::ggml_free(self.0) }
    }
}

#[test]
fn an_operation_that_is_not_known_to_treat_tokens_alike_is_reported() {
    let graph = Graph::new();
    let input = graph.tensor(ffi::GGML_TYPE_F32, [4, 4, 1, 1], |_| 1.0);
    // SAFETY: the input is live.
    let (known, unknown) =
        unsafe { (ffi::ggml_sqr(graph.0, input), ffi::ggml_cumsum(graph.0, input)) };
    assert_eq!([known, unknown].map(|node| graph.declined(node)), ["", "the operation CUMSUM"]);
    let listed = (0..ffi::GGML_OP_COUNT).filter(|&op| is_batch_invariant(op)).count();
    assert_eq!(listed, BATCH_INVARIANT.split_whitespace().count(), "the engine renamed one");
}
