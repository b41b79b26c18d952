//! Our own kernels for x86-64. Each sums a result in one order, whatever else is in the batch and on
//! any number of threads, so that the same tokens always give the same bits.
//!
//! The engine shows each node of its graph to a callback before it runs. A node that suits a kernel
//! is rewritten there into a custom operation, which the engine's own threads then run. Whether a
//! node suits depends on the model alone, never on what is in the batch.

mod attention;
mod matmul;
mod recurrent;
mod simd;
mod tasks;
#[cfg(test)]
mod tests;

use std::cell::UnsafeCell;
use std::ffi::{CStr, c_int, c_void};
use std::sync::OnceLock;

use llama_cpp_sys_2 as ffi;

use simd::{Avx2, InstructionSet, Simd};
use tasks::{Placement, Tasks, Thread};

/// The engine's own operations that treat each token alike in any batch, by its names for them.
const BATCH_INVARIANT: &str = "NONE VIEW RESHAPE PERMUTE TRANSPOSE GET_ROWS SET_ROWS CPY CONT DUP SET \
    CONCAT REPEAT PAD FILL ADD ADD_ID SUB MUL DIV SCALE SQR SQRT LOG CLAMP UNARY GLU NORM RMS_NORM \
    L2_NORM ROPE SOFT_MAX SUM_ROWS MEAN ARGSORT TOP_K SSM_CONV SSM_SCAN GATED_DELTA_NET";

/// `GGML_N_TASKS_MAX`.
const EVERY_THREAD: c_int = -1;

type Node<'a> = &'a ffi::ggml_tensor;
/// Each thread calls it once for a node that it was chosen for.
type Kernel<S> = unsafe fn(S, Node<'_>, &Shared, Thread);

/// Must outlive the context that it is installed in.
pub struct Kernels {
    /// Absent where they cannot run.
    set: Option<InstructionSet>,
    shared: Box<Shared>,
}

/// What the threads share. They run one operation at a time.
#[derive(Default)]
struct Shared {
    tasks: Tasks,
    /// Resized only between passes.
    inputs: UnsafeCell<matmul::Inputs>,
    partial_sums: attention::Shares,
    placement: Placement,
    /// The first thing that was left to the engine although the batch can change its bits.
    declined: OnceLock<String>,
}

/// The engine's private `ggml_custom_op_params`, and after it what a kernel needs.
#[repr(C)]
struct Parameters<S> {
    run: ffi::ggml_custom_op_t,
    tasks: c_int,
    shared: *const Shared,
    kernel: Kernel<S>,
    simd: S,
    /// The first of the node's own parameters.
    own: [i32; 4],
}

impl Kernels {
    pub fn new() -> Self {
        let shared = Box::<Shared>::default();
        let set = instruction_set().map_err(|obstacle| shared.declined.set(obstacle.into())).ok();
        Self { set, shared }
    }

    /// Rewrites the node if a kernel suits it.
    ///
    /// # Safety
    /// No thread is running a graph with these kernels.
    pub unsafe fn substitute(&self, node: &mut ffi::ggml_tensor) {
        // SAFETY: the caller's promise.
        unsafe {
            match self.set {
                Some(InstructionSet::Avx2(simd)) => substitute(simd, node, &self.shared),
                Some(InstructionSet::Avx512(simd)) => substitute(simd, node, &self.shared),
                None => {}
            }
        }
    }

    /// Whether the products of such weights run here, straight from the model's file.
    pub fn multiply(weights: ffi::ggml_type) -> bool {
        instruction_set().is_ok() && matmul::kernel_for::<Avx2>(weights).is_some()
    }

    /// What lets the batch change a token's bits, as far as the passes so far have shown.
    pub fn declined(&self) -> Option<&str> {
        self.shared.declined.get().map(String::as_str)
    }
}

fn instruction_set() -> Result<InstructionSet, &'static str> {
    if cfg!(unoptimised) {
        return Err("an unoptimised build");
    }
    // With a GPU present the callback could not tell which device a node is meant for.
    // SAFETY: takes no argument.
    if unsafe { ffi::llama_supports_gpu_offload() } {
        return Err("a GPU");
    }
    InstructionSet::available().next().ok_or("a CPU without AVX2, FMA and F16C")
}

unsafe fn substitute<S: Simd>(simd: S, node: &mut ffi::ggml_tensor, shared: &Shared) {
    // SAFETY: no thread is running a kernel.
    let inputs = unsafe { &mut *shared.inputs.get() };
    shared.placement.begin_pass();
    let kernel = match node.op {
        // The engine uses a graph again when the next batch has the same shape.
        ffi::GGML_OP_CUSTOM => return,
        ffi::GGML_OP_MUL_MAT | ffi::GGML_OP_MUL_MAT_ID => matmul::choose::<S>(node, inputs),
        ffi::GGML_OP_FLASH_ATTN_EXT => attention::choose::<S>(node),
        ffi::GGML_OP_SSM_CONV if let Some(kernel) = recurrent::convolution(node) => Ok(kernel),
        ffi::GGML_OP_SSM_SCAN if let Some(kernel) = recurrent::scan(node) => Ok(kernel),
        other if is_batch_invariant(other) => return,
        other => Err(format!("the operation {}", op_name(other))),
    };
    match kernel {
        Ok(kernel) => {
            let own = *node.op_params.first_chunk().expect("there are 16");
            let parameters =
                Parameters { run: Some(run::<S>), tasks: EVERY_THREAD, shared, kernel, simd, own };
            assert!(size_of_val(&parameters) <= size_of_val(&node.op_params));
            // SAFETY: the node has room for them.
            unsafe { simd::write(&mut node.op_params, parameters) };
            node.op = ffi::GGML_OP_CUSTOM;
        }
        Err(obstacle) => drop(shared.declined.set(obstacle)),
    }
}

fn is_batch_invariant(op: ffi::ggml_op) -> bool {
    static TABLE: OnceLock<Vec<bool>> = OnceLock::new();
    let listed = |op| BATCH_INVARIANT.split_whitespace().any(|name| name == op_name(op));
    TABLE.get_or_init(|| (0..ffi::GGML_OP_COUNT).map(listed).collect())[op as usize]
}

/// The engine calls this once on each of its threads, and waits for all before the next node.
unsafe extern "C" fn run<S: Simd>(
    node: *mut ffi::ggml_tensor,
    index: c_int,
    count: c_int,
    _: *mut c_void,
) {
    // SAFETY: `substitute` chose the kernel for this node, and what is shared outlives the context.
    unsafe {
        let Parameters { kernel, simd, shared, .. } = parameters::<S>(&*node);
        let thread = Thread { index: index as usize, count: count as usize };
        (*shared).placement.keep_apart(thread);
        kernel(simd, &*node, &*shared, thread);
    }
}

/// # Safety
/// `substitute` has rewritten the node.
unsafe fn parameters<S>(node: Node<'_>) -> Parameters<S> {
    // SAFETY: the caller's promise.
    unsafe { simd::read(&node.op_params) }
}

fn source(node: Node<'_>, index: usize) -> Node<'_> {
    // SAFETY: a node's sources live as long as it does.
    unsafe { node.src[index].as_ref() }.expect("the operation has such a source")
}

/// The start of a row of a tensor.
fn row(tensor: Node<'_>, [a, b, c]: [usize; 3]) -> *mut u8 {
    let [_, strides @ ..] = tensor.nb;
    tensor.data.cast::<u8>().wrapping_add(a * strides[0] + b * strides[1] + c * strides[2])
}

/// A tensor's rows along each of its other axes.
fn counts(tensor: Node<'_>) -> [usize; 3] {
    [1, 2, 3].map(|axis| tensor.ne[axis] as usize)
}

/// Whether a tensor has this type, and no gaps within a row.
fn has_rows_of(tensor: Node<'_>, kind: ffi::ggml_type) -> bool {
    // SAFETY: only reads a table.
    tensor.type_ == kind && tensor.nb[0] == unsafe { ffi::ggml_type_size(kind) }
}

fn type_name(tensor: Node<'_>) -> &'static str {
    // SAFETY: the engine has a static, terminated name for each type.
    unsafe { CStr::from_ptr(ffi::ggml_type_name(tensor.type_)) }.to_str().unwrap_or_default()
}

fn op_name(op: ffi::ggml_op) -> &'static str {
    // SAFETY: the engine has a static, terminated name for each operation.
    unsafe { CStr::from_ptr(ffi::ggml_op_name(op)) }.to_str().unwrap_or_default()
}
