//! What a pass that may be taken back leaves behind, for each slot and each layer's state.

use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Mutex;

use super::states::States;
use crate::engine::kernels::node::{Node, floats};
use crate::engine::kernels::operation::{Operation, Worker};

/// How the entries of a tape change a state.
pub trait Replay {
    /// The numbers that one token leaves.
    fn entry(&self) -> usize;

    /// The parts of a state that threads can take separately.
    fn parts(&self) -> usize;

    /// # Safety
    /// The tape has so many entries, and no other thread uses this part of the state.
    unsafe fn apply(&self, part: usize, state: *mut f32, tape: *const f32, tokens: usize);
}

struct Tape {
    cache: Node,
    replay: Rc<dyn Replay>,
    /// Kept from pass to pass, since new pages would cost more than filling them.
    entries: Vec<f32>,
}

/// By slot and by the address of a cache.
#[derive(Default)]
pub struct Tapes(Mutex<HashMap<(u32, usize), Tape>>);

/// A pass that may be taken back.
pub struct Trial<'a> {
    pub tapes: &'a Tapes,
    /// The slot whose state lies in each row of a cache.
    pub owners: &'a [Option<u32>],
}

impl Trial<'_> {
    /// Room for the entries of one sequence. Every thread of an operation gets the same.
    pub fn tape(
        &self,
        states: States,
        sequence: usize,
        replay: impl Replay + 'static,
        tokens: usize,
    ) -> *mut f32 {
        let slot = self.owners[states.row(sequence)].expect("each sequence of a pass has a slot");
        let numbers = tokens * replay.entry();
        let mut tapes = self.tapes.0.lock().unwrap();
        let tape = tapes.entry((slot, states.cache.data.addr())).or_insert_with(|| Tape {
            cache: states.cache,
            replay: Rc::new(replay),
            entries: Vec::new(),
        });
        if tape.entries.len() < numbers {
            tape.entries.resize(numbers, 0.0);
        }
        tape.entries.as_mut_ptr()
    }
}

impl Tapes {
    pub fn forget(&mut self, slot: u32) {
        self.0.get_mut().unwrap().retain(|&(owner, _), _| owner != slot);
    }

    /// Applies the first `tokens` entries of each of a slot's tapes to its state in `row`.
    pub fn replay(&mut self, slot: u32, row: usize, tokens: usize) -> impl Operation + use<> {
        let tapes = self.0.get_mut().unwrap().iter().filter(|((owner, _), _)| *owner == slot);
        let layer = |(_, tape): (_, &Tape)| {
            assert!(tokens * tape.replay.entry() <= tape.entries.len());
            let state = floats(tape.cache, [row, 0, 0]);
            Layer { replay: tape.replay.clone(), state, tape: tape.entries.as_ptr() }
        };
        let layers = Vec::from_iter(tapes.map(layer));
        let parts = |(index, layer): (usize, &Layer)| {
            (0..layer.replay.parts()).map(move |part| (index, part))
        };
        let tasks = layers.iter().enumerate().flat_map(parts).collect();
        Keep { layers, tasks, tokens }
    }
}

struct Layer {
    replay: Rc<dyn Replay>,
    state: *mut f32,
    tape: *const f32,
}

struct Keep {
    layers: Vec<Layer>,
    /// A layer, and a part of its state.
    tasks: Vec<(usize, usize)>,
    tokens: usize,
}

impl Operation for Keep {
    unsafe fn run(&self, worker: &Worker<'_>) {
        for task in worker.thread.take(self.tasks.len()) {
            let (layer, part) = self.tasks[task];
            let Layer { ref replay, state, tape } = self.layers[layer];
            // SAFETY: `replay` checked the tape's length, and each task has a part of its own.
            unsafe { replay.apply(part, state, tape, self.tokens) };
        }
    }
}
