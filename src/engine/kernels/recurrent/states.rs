//! Finds how a graph moves one layer's states through their cache, and takes that over.

use llama_cpp_sys_2 as ffi;

use crate::engine::kernels::graph::Graph;
use crate::engine::kernels::node::{Node, counts, elements, floats, is_same, root, source, width};
use crate::engine::kernels::operation::{Operation, Worker};
use crate::engine::kernels::plan::Planner;

/// Where the states of a pass's sequences lie, one after another.
#[derive(Clone, Copy)]
pub struct States {
    /// A row for each slot.
    pub cache: Node,
    pub first_row: usize,
}

impl States {
    pub fn row(self, sequence: usize) -> usize {
        self.first_row + sequence
    }

    pub fn of(self, sequence: usize) -> *mut f32 {
        floats(self.cache, [self.row(sequence), 0, 0])
    }
}

/// The engine's nodes that copy a layer's states.
pub struct Copies {
    states: States,
    /// The row that each state from `first_row` on comes from. Those of idle slots may be among them.
    origins: Node,
    /// The first node that reads the cache.
    first: usize,
    nodes: Vec<usize>,
}

impl Copies {
    /// `user` is the node that reads the old states through `before`, and whose result has the new.
    pub fn find(graph: &Graph, user: usize, before: Node) -> Option<Self> {
        let before = root(before);
        let is_gathered = before.op == ffi::GGML_OP_GET_ROWS;
        let cache = if is_gathered { root(source(before, 0)) } else { before };
        let (mut gather, mut idle, mut back) = (None, None, None);
        for &index in graph.readers(cache).iter().filter(|&&index| index != user) {
            let node = graph.nodes[index];
            let from = root(source(node, 0));
            let role = match node.op {
                // That clears the state of a new sequence.
                ffi::GGML_OP_FILL | ffi::GGML_OP_SCALE => continue,
                ffi::GGML_OP_GET_ROWS => &mut gather,
                ffi::GGML_OP_CPY if is_same(from, graph.nodes[user]) => &mut back,
                ffi::GGML_OP_CPY if from.op == ffi::GGML_OP_GET_ROWS => &mut idle,
                _ => return None,
            };
            if role.replace(index).is_some() {
                return None;
            }
        }
        let (gather, idle, back) = (gather?, idle?, back?);
        let gathered = graph.nodes[gather];
        let is_private =
            graph.readers(gathered).iter().all(|&index| index == user || index == idle);
        let first_row = graph.nodes[back].view_offs / cache.nb[1];
        let origins = root(source(gathered, 1));
        if !is_private || cache.type_ != ffi::GGML_TYPE_F32 {
            return None;
        }
        Some(Self {
            states: States { cache, first_row },
            origins,
            first: gather.min(user),
            nodes: vec![gather, idle, back],
        })
    }

    /// The size of one state.
    pub fn numbers(&self) -> usize {
        width(self.states.cache)
    }

    /// Puts the old states where the new ones belong, instead of all the copying.
    pub fn take_over(self, planner: &mut Planner<'_>) -> States {
        self.nodes.iter().for_each(|&index| planner.skip(index));
        planner.put(self.first, Arrange { states: self.states, origins: self.origins });
        self.states
    }
}

/// Does nothing, unless the engine has given a slot another row.
struct Arrange {
    states: States,
    origins: Node,
}

impl Operation for Arrange {
    unsafe fn run(&self, _: &Worker<'_>) {
        let Self { states, origins } = *self;
        let numbers = width(states.cache);
        assert!(
            states.row(elements(origins)) <= counts(states.cache)[0],
            "states lie past their cache"
        );
        // SAFETY: the origins are rows of the cache, and so are their destinations.
        unsafe {
            let origins = std::slice::from_raw_parts(origins.data.cast::<u32>(), elements(origins));
            let origins = origins.iter().map(|&row| row as usize).enumerate();
            let moves = origins.filter(|&(sequence, row)| row != states.row(sequence));
            // All are read before any is written, since rows may trade places.
            let copy = |row| std::slice::from_raw_parts(floats(states.cache, [row, 0, 0]), numbers);
            let moved = Vec::from_iter(moves.map(|(sequence, row)| (sequence, copy(row).to_vec())));
            for (sequence, state) in moved {
                states.of(sequence).copy_from(state.as_ptr(), numbers);
            }
        }
    }

    fn is_small(&self) -> bool {
        true
    }
}
