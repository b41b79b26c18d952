//! Reads the tensors of the engine's graph.

use std::ffi::CStr;

use llama_cpp_sys_2 as ffi;

/// It lives as long as its graph, and a plan is never run after that.
pub type Node = &'static ffi::ggml_tensor;

pub fn optional_source(node: Node, index: usize) -> Option<Node> {
    // SAFETY: a node's sources live as long as it does.
    unsafe { node.src[index].as_ref() }
}

pub fn source(node: Node, index: usize) -> Node {
    optional_source(node, index).expect("the operation has such a source")
}

/// The tensor whose memory this one is a view of, or else itself.
pub fn root(tensor: Node) -> Node {
    // SAFETY: it lives as long as its views.
    unsafe { tensor.view_src.as_ref() }.unwrap_or(tensor)
}

/// Whether the graph finds it in memory, as it does weights and caches, and does not compute it.
pub fn is_given(tensor: Node) -> bool {
    root(tensor).op == ffi::GGML_OP_NONE
}

pub fn is_same(one: Node, other: Node) -> bool {
    std::ptr::eq(one, other)
}

/// The start of a row of a tensor.
pub fn row(tensor: Node, [a, b, c]: [usize; 3]) -> *mut u8 {
    let [_, strides @ ..] = tensor.nb;
    tensor.data.cast::<u8>().wrapping_add(a * strides[0] + b * strides[1] + c * strides[2])
}

pub fn floats(tensor: Node, place: [usize; 3]) -> *mut f32 {
    row(tensor, place).cast()
}

pub fn width(tensor: Node) -> usize {
    tensor.ne[0] as usize
}

/// A tensor's rows along each of its other axes.
pub fn counts(tensor: Node) -> [usize; 3] {
    [1, 2, 3].map(|axis| tensor.ne[axis] as usize)
}

pub fn row_count(tensor: Node) -> usize {
    counts(tensor).iter().product()
}

/// The place of a row, when they are counted along one axis after another.
pub fn place(tensor: Node, index: usize) -> [usize; 3] {
    let [across, down, _] = counts(tensor);
    [index % across, index / across % down, index / across / down]
}

pub fn elements(tensor: Node) -> usize {
    width(tensor) * row_count(tensor)
}

/// Whether a tensor has this type, and no gaps within a row.
pub fn has_rows_of(tensor: Node, kind: ffi::ggml_type) -> bool {
    // SAFETY: only reads a table.
    tensor.type_ == kind && tensor.nb[0] == unsafe { ffi::ggml_type_size(kind) }
}

pub fn float_parameter(node: Node, index: usize) -> f32 {
    f32::from_bits(node.op_params[index] as u32)
}

pub fn is_unary(node: Node, function: ffi::ggml_unary_op) -> bool {
    node.op == ffi::GGML_OP_UNARY && node.op_params[0] == function as i32
}

pub fn type_name(tensor: Node) -> &'static str {
    // SAFETY: the engine has a static, terminated name for each type.
    unsafe { CStr::from_ptr(ffi::ggml_type_name(tensor.type_)) }.to_str().unwrap_or_default()
}

pub fn op_name(op: ffi::ggml_op) -> &'static str {
    // SAFETY: the engine has a static, terminated name for each operation.
    unsafe { CStr::from_ptr(ffi::ggml_op_name(op)) }.to_str().unwrap_or_default()
}
