//! Our own kernels for x86-64. Each sums a result in one order, whatever else is in the batch and on
//! any number of threads, so that the same tokens always give the same bits.
//!
//! The engine hands over each graph that it would run on the CPU. `plan` gives its nodes to kernels,
//! or leaves them to the engine, and `program` runs the outcome on the engine's own threads.

mod ahead;
mod attention;
mod graph;
mod matmul;
mod node;
mod operation;
mod plan;
mod program;
mod recurrent;
mod rows;
mod simd;
mod team;
#[cfg(test)]
mod tests;

use llama_cpp_sys_2 as ffi;

use graph::Graph;
use matmul::Rounded;
use node::Node;
use operation::Pass;
use plan::{Plan, Step};
use program::{Crew, Program};
use recurrent::{Tapes, Trial};
use simd::{InstructionSet, Simd};

/// The kernels of one context.
pub struct Kernels {
    plan: Box<dyn Fn(&Graph) -> Plan>,
    /// That of the last graph, which the engine uses again when the next batch has the same shape.
    program: Option<Program>,
    crew: Crew,
    /// Only its capacity is used.
    rounded: Vec<Rounded>,
    tapes: Tapes,
    declined: Option<String>,
    overwrites_state: bool,
}

impl Kernels {
    /// `on_progress` is called after each operation. Fails with what keeps them from running.
    pub fn new(on_progress: fn()) -> Result<Self, &'static str> {
        Ok(match instruction_set()? {
            InstructionSet::Avx2(simd) => Self::with(simd, on_progress),
            InstructionSet::Avx512(simd) => Self::with(simd, on_progress),
        })
    }

    fn with<S: Simd>(simd: S, on_progress: fn()) -> Self {
        Self {
            plan: Box::new(move |graph| Plan::new(simd, graph)),
            program: None,
            crew: Crew::new(on_progress),
            rounded: Vec::new(),
            tapes: Tapes::default(),
            declined: None,
            overwrites_state: false,
        }
    }

    pub fn can_run() -> bool {
        instruction_set().is_ok()
    }

    /// Looks at a graph that has no memory yet. The first tensor of each pair must keep its memory
    /// until the second has been computed.
    ///
    /// # Safety
    /// The graph is live, and outlives the result.
    pub unsafe fn preview(&mut self, graph: *mut ffi::ggml_cgraph) -> Vec<(Node, Node)> {
        // SAFETY: the caller's promise.
        let plan = (self.plan)(&unsafe { Graph::read(graph) });
        self.overwrites_state |= plan.overwrites_state;
        plan.late_reads
    }

    /// Makes this the graph that `run` runs.
    ///
    /// # Safety
    /// The graph is live, and has its memory as `preview` asked.
    pub unsafe fn load(&mut self, graph: *mut ffi::ggml_cgraph) {
        // SAFETY: the caller's promise.
        let plan = (self.plan)(&unsafe { Graph::read(graph) });
        self.declined = self.declined.take().or(plan.declined);
        self.rounded.reserve_exact(plan.rounded);
        self.program = Some(Program::new(plan.steps, &self.crew));
    }

    /// With `owners`, the slot of each row of recurrent state, the pass leaves that state as it is
    /// until `keep`.
    ///
    /// # Safety
    /// The graph that was loaded last is live, and `engine` is the CPU's own back end.
    pub unsafe fn run(
        &mut self,
        engine: ffi::ggml_backend_t,
        owners: Option<&[Option<u32>]>,
    ) -> ffi::ggml_status {
        let trial = owners.map(|owners| Trial { tapes: &self.tapes, owners });
        let pass = Pass { rounded: self.rounded.as_mut_ptr(), trial };
        let program = self.program.as_ref().expect("a graph is loaded before it runs");
        // SAFETY: the caller's promise, and `load` made the room.
        unsafe { program.run(engine, &self.crew, &pass) }
    }

    /// Takes a slot's recurrent state, which lies in `row`, through the first `tokens` of the pass
    /// that left it as it was.
    ///
    /// # Safety
    /// That pass was the slot's last, and had as many tokens. `engine` is as for `run`.
    pub unsafe fn keep(
        &mut self,
        engine: ffi::ggml_backend_t,
        slot: u32,
        row: usize,
        tokens: usize,
    ) -> ffi::ggml_status {
        let replay = self.tapes.replay(slot, row, tokens);
        let program = Program::new(vec![Step::Ours(Box::new(replay))], &self.crew);
        // SAFETY: the caller's promise. A replay has no graph, and needs no room.
        unsafe { program.run(engine, &self.crew, &Pass::default()) }
    }

    /// Frees what a slot's passes have left for `keep`.
    pub fn forget(&mut self, slot: u32) {
        self.tapes.forget(slot);
    }

    /// Whether every recurrent state in the graphs so far is one that `keep` can bring up to date.
    pub fn can_take_back(&self) -> bool {
        !self.overwrites_state
    }

    /// What lets the batch change a token's bits, as far as the passes so far have shown.
    pub fn declined(&self) -> Option<&str> {
        self.declined.as_deref()
    }
}

fn instruction_set() -> Result<InstructionSet, &'static str> {
    if cfg!(unoptimised) {
        return Err("an unoptimised build");
    }
    InstructionSet::available().next().ok_or("a CPU without AVX2, FMA and F16C")
}
