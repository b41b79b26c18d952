//! Decides who computes each node of a graph. That depends on the model alone, never on what is in
//! the batch.

use std::ffi::CStr;
use std::sync::OnceLock;

use llama_cpp_sys_2 as ffi;

use super::graph::Graph;
use super::node::{Node, elements, is_given, op_name, root, source};
use super::operation::{Operation, SMALL};
use super::simd::Simd;
use super::{attention, matmul, recurrent, rows};

/// The engine's own operations that treat each token alike in any batch, and take time in proportion
/// to their rows, by its names for them.
const PLAIN: &str = "GET_ROWS SET_ROWS CPY CONT DUP SET CONCAT REPEAT PAD FILL ADD ADD_ID SUB MUL \
    DIV SCALE SQR SQRT LOG CLAMP UNARY GLU NORM RMS_NORM L2_NORM ROPE SOFT_MAX SUM_ROWS MEAN \
    ARGSORT TOP_K";

pub enum Step {
    Ours(Box<dyn Operation>),
    Engine(Node),
    /// The engine's, on one thread.
    Small(Node),
}

pub struct Plan {
    pub steps: Vec<Step>,
    /// A fused operation reads the first tensor when the engine would compute the second.
    pub late_reads: Vec<(Node, Node)>,
    /// How many pieces of rounded input the largest product has.
    pub rounded: usize,
    /// The first thing that is left to the engine although the batch can change its bits.
    pub declined: Option<String>,
    /// Whether the engine overwrites state itself, so that a pass cannot be taken back.
    pub overwrites_state: bool,
}

/// The nodes that operations have taken over so far.
pub struct Planner<'a> {
    pub graph: &'a Graph,
    /// For each node that is taken, what runs in its place.
    taken: Vec<Option<Vec<Box<dyn Operation>>>>,
    late_reads: Vec<(Node, Node)>,
}

impl Planner<'_> {
    /// The node is not computed.
    pub fn skip(&mut self, index: usize) {
        self.taken[index].get_or_insert_default();
    }

    /// The operation runs in the node's place, after any that were put there before.
    pub fn put(&mut self, index: usize, operation: impl Operation + 'static) {
        self.taken[index].get_or_insert_default().push(Box::new(operation));
    }

    /// Keeps the tensor's memory from other uses until that node's place has been passed.
    pub fn read_late(&mut self, tensor: Node, index: usize) {
        self.late_reads.push((root(tensor), self.graph.nodes[index]));
    }
}

impl Plan {
    pub fn new<S: Simd>(simd: S, graph: &Graph) -> Self {
        let taken = graph.nodes.iter().map(|_| None).collect();
        let mut planner = Planner { graph, taken, late_reads: Vec::new() };
        let mut products = matmul::Products::default();
        let mut declined = None;
        for (index, node) in graph.nodes.iter().enumerate() {
            if planner.taken[index].is_some() || elements(node) == 0 {
                continue;
            }
            let outcome = match node.op {
                ffi::GGML_OP_MUL_MAT | ffi::GGML_OP_MUL_MAT_ID => {
                    products.plan(simd, &mut planner, index)
                }
                ffi::GGML_OP_FLASH_ATTN_EXT => attention::plan(simd, &mut planner, index),
                // The engine's are batch-invariant too, and take the shapes that ours do not.
                ffi::GGML_OP_SSM_CONV | ffi::GGML_OP_SSM_SCAN | ffi::GGML_OP_GATED_DELTA_NET => {
                    recurrent::plan(simd, &mut planner, index);
                    Ok(())
                }
                op if is_plain(op) => {
                    rows::plan(simd, &mut planner, index);
                    Ok(())
                }
                op => Err(format!("the operation {}", op_name(op))),
            };
            declined = declined.or(outcome.err());
        }

        let mut steps = Vec::new();
        let mut overwrites_state = false;
        for (&node, taken) in graph.nodes.iter().zip(planner.taken) {
            match taken {
                Some(operations) => steps.extend(operations.into_iter().map(Step::Ours)),
                None if elements(node) == 0 => {}
                None => {
                    overwrites_state |= node.op == ffi::GGML_OP_CPY && is_cache(root(node));
                    steps.push(if is_small(node) { Step::Small(node) } else { Step::Engine(node) });
                }
            }
        }
        let late_reads = planner.late_reads;
        Self { steps, late_reads, rounded: products.most_rounded, declined, overwrites_state }
    }
}

fn is_small(node: Node) -> bool {
    // The result of setting rows is the whole cache.
    let work = if node.op == ffi::GGML_OP_SET_ROWS { source(node, 0) } else { node };
    is_plain(node.op) && elements(work) <= SMALL
}

fn is_cache(tensor: Node) -> bool {
    // SAFETY: a tensor's name is terminated.
    let name = unsafe { CStr::from_ptr(tensor.name.as_ptr()) };
    // A cast of a cache has its name too.
    is_given(tensor) && name.to_bytes().starts_with(b"cache_")
}

fn is_plain(op: ffi::ggml_op) -> bool {
    static TABLE: OnceLock<Vec<bool>> = OnceLock::new();
    let is_listed = |op| PLAIN.split_whitespace().any(|name| name == op_name(op));
    TABLE.get_or_init(|| (0..ffi::GGML_OP_COUNT).map(is_listed).collect())[op as usize]
}

#[test]
fn the_engine_has_every_operation_that_is_listed() {
    let found = (0..ffi::GGML_OP_COUNT).filter(|&op| is_plain(op)).count();
    assert_eq!(found, PLAIN.split_whitespace().count(), "the engine renamed one");
}
