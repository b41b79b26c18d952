//! The work in one of the engine's graphs, and who reads each result.

use std::collections::HashMap;
use std::ptr;

use llama_cpp_sys_2 as ffi;

use super::node::{Node, elements, is_same, optional_source, root};

/// These only give memory another shape.
const VIEWS: [ffi::ggml_op; 5] = [
    ffi::GGML_OP_NONE,
    ffi::GGML_OP_VIEW,
    ffi::GGML_OP_RESHAPE,
    ffi::GGML_OP_PERMUTE,
    ffi::GGML_OP_TRANSPOSE,
];

pub struct Graph {
    /// Without views, in the order in which they run. Elsewhere a node is its index here.
    pub nodes: Vec<Node>,
    readers: HashMap<*const ffi::ggml_tensor, Vec<usize>>,
}

impl Graph {
    /// # Safety
    /// The graph outlives all that is made from this.
    pub unsafe fn read(graph: *mut ffi::ggml_cgraph) -> Self {
        // SAFETY: the caller's promise.
        let all = unsafe {
            let count = ffi::ggml_graph_n_nodes(graph) as usize;
            std::slice::from_raw_parts(ffi::ggml_graph_nodes(graph).cast::<Node>(), count)
        };
        let is_wanted = |node: Node| node.flags & ffi::GGML_TENSOR_FLAG_COMPUTE as i32 != 0;
        let computes = |node: &Node| !VIEWS.contains(&node.op) && is_wanted(node);
        let nodes = Vec::from_iter(all.iter().copied().filter(computes));
        let mut readers = HashMap::<_, Vec<usize>>::with_capacity(2 * nodes.len());
        for (index, node) in nodes.iter().enumerate() {
            for source in (0..node.src.len()).filter_map(|at| optional_source(node, at)) {
                let readers = readers.entry(ptr::from_ref(root(source))).or_default();
                if readers.last() != Some(&index) {
                    readers.push(index);
                }
            }
        }
        Self { nodes, readers }
    }

    /// The nodes that have this tensor, or a view of it, among their sources.
    pub fn readers(&self, tensor: Node) -> &[usize] {
        self.readers.get(&ptr::from_ref(tensor)).map_or(&[], Vec::as_slice)
    }

    /// The one node that reads this result, and reads it whole. The two can be fused.
    pub fn follower(&self, result: Node) -> Option<(usize, Node)> {
        let &[index] = self.readers(result) else { return None };
        let follower = self.nodes[index];
        let reads_it = follower.src.contains(&ptr::from_ref(result).cast_mut());
        let is_output = result.flags & ffi::GGML_TENSOR_FLAG_OUTPUT as i32 != 0;
        let keeps_size = elements(follower) == elements(result);
        (reads_it && !is_output && keeps_size && is_same(root(follower), follower))
            .then_some((index, follower))
    }
}
