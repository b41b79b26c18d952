//! A plan in a form that the engine can run: a graph of its large nodes, between which each run of
//! other steps is one custom node. Within such a stage the threads meet only where they must.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::ptr;

use llama_cpp_sys_2 as ffi;

use super::ahead::{Ahead, Fetched};
use super::matmul::Weights;
use super::node::Node;
use super::operation::{Operation, Pass, Worker};
use super::plan::Step;
use super::team::{Team, Thread};

/// `GGML_N_TASKS_MAX`, which backend.cpp checks.
const EVERY_THREAD: c_int = -1;
/// A waiting thread asks for at most this much of its next weights, which stay in its own cache.
const WAITING_BYTES: usize = 256 << 10;
/// It asks for this many bytes before it looks again whether the others have come.
const WAITING_STEP: usize = 1024;

pub struct Program {
    graph: *mut ffi::ggml_cgraph,
    /// The custom nodes point into this.
    stages: Vec<Stage>,
    _arena: Arena,
}

/// What a program runs on.
pub struct Crew {
    team: Team,
    /// The engine on one thread.
    alone: ffi::ggml_backend_t,
    /// Called after each operation.
    on_progress: fn(),
}

#[derive(Default)]
struct Stage {
    entries: Vec<Entry>,
    /// Set for the length of a run.
    running: Cell<*const Running<'static>>,
}

struct Entry {
    operation: Box<dyn Operation>,
    is_small: bool,
    next_weights: Option<Weights>,
}

struct Running<'a> {
    crew: &'a Crew,
    pass: &'a Pass<'a>,
}

/// Holds graphs and custom nodes.
struct Arena(*mut ffi::ggml_context);

/// Some of the engine's small nodes.
struct Delegated {
    engine: ffi::ggml_backend_t,
    graph: *mut ffi::ggml_cgraph,
}

impl Crew {
    pub fn new(on_progress: fn()) -> Self {
        Self { team: Team::default(), alone: cpu_backend(1), on_progress }
    }
}

impl Drop for Crew {
    fn drop(&mut self) {
        // SAFETY: programs use it only while they run.
        unsafe { ffi::ggml_backend_free(self.alone) }
    }
}

pub fn cpu_backend(threads: c_int) -> ffi::ggml_backend_t {
    // SAFETY: the engine has a CPU device by now, and the setter's type is the engine's own.
    unsafe {
        let cpu = ffi::ggml_backend_init_by_type(ffi::GGML_BACKEND_DEVICE_TYPE_CPU, ptr::null());
        let registry = ffi::ggml_backend_dev_backend_reg(ffi::ggml_backend_get_device(cpu));
        let name = c"ggml_backend_set_n_threads".as_ptr();
        let set_threads: ffi::ggml_backend_set_n_threads_t =
            std::mem::transmute(ffi::ggml_backend_reg_get_proc_address(registry, name));
        set_threads.expect("the CPU's back end has threads")(cpu, threads);
        cpu
    }
}

impl Program {
    pub fn new(steps: Vec<Step>, crew: &Crew) -> Self {
        let arena = Arena::new(steps.len());
        // The engine's large nodes, each with the stage that comes before it.
        let mut stages = vec![Stage::default()];
        let mut large = Vec::new();
        let mut steps = steps.into_iter().peekable();
        while let Some(step) = steps.next() {
            let operation: Box<dyn Operation> = match step {
                Step::Ours(operation) => operation,
                Step::Small(first) => {
                    let mut nodes = vec![first];
                    while let Some(&Step::Small(node)) = steps.peek() {
                        nodes.push(node);
                        steps.next();
                    }
                    Box::new(Delegated { engine: crew.alone, graph: arena.graph(&nodes) })
                }
                Step::Engine(node) => {
                    large.push(node);
                    stages.push(Stage::default());
                    continue;
                }
            };
            let entry = Entry { is_small: operation.is_small(), operation, next_weights: None };
            stages.last_mut().expect("there is one from the start").entries.push(entry);
        }

        let mut next_weights = None;
        for entry in stages.iter_mut().flat_map(|stage| &mut stage.entries).rev() {
            entry.next_weights = next_weights;
            next_weights = entry.operation.weights().or(next_weights);
        }

        let mut nodes = Vec::new();
        for (index, stage) in stages.iter().enumerate() {
            if !stage.entries.is_empty() {
                nodes.push(arena.custom_node(stage));
            }
            nodes.extend(large.get(index));
        }
        Self { graph: arena.graph(&nodes), stages, _arena: arena }
    }

    /// # Safety
    /// The planned graph is live and has its memory, the crew is the one that this was made for, and
    /// the pass has the room that the plan asks for.
    pub unsafe fn run(
        &self,
        engine: ffi::ggml_backend_t,
        crew: &Crew,
        pass: &Pass<'_>,
    ) -> ffi::ggml_status {
        let running = Running { crew, pass };
        for stage in &self.stages {
            stage.running.set(ptr::from_ref(&running).cast());
        }
        crew.team.begin_pass();
        // SAFETY: the caller's promise.
        unsafe { ffi::ggml_backend_graph_compute(engine, self.graph) }
    }
}

/// The engine calls this once on each of its threads.
unsafe extern "C" fn run_stage(
    _: *mut ffi::ggml_tensor,
    index: c_int,
    count: c_int,
    stage: *mut c_void,
) {
    // SAFETY: `Program::run` is waiting for this, and no thread changes the stage.
    let (stage, Running { crew, pass }) = unsafe {
        let stage = &*stage.cast::<Stage>();
        (stage, &*stage.running.get())
    };
    let thread = Thread { index: index as usize, count: count as usize, team: &crew.team };
    let fetched = &Fetched::default();
    let mut ahead = Ahead::NOTHING;
    for (position, entry) in stage.entries.iter().enumerate() {
        let Entry { operation, is_small, next_weights } = entry;
        let worker = |thread, next_weights| Worker { thread, pass, next_weights, fetched };
        // SAFETY: the threads met after the last operation, unless only this one ran it.
        unsafe {
            if !is_small {
                thread.keep_apart();
                operation.run(&worker(thread, *next_weights));
            } else if thread.index == 0 {
                operation.run(&worker(thread.alone(), None));
            }
        }
        if position == 0 || operation.weights().is_some() {
            ahead = next_weights.map_or(Ahead::NOTHING, |weights| {
                Ahead::bytes(weights.first_rows(thread).bytes(WAITING_BYTES)).streamed()
            });
        }
        let next_is_small = stage.entries.get(position + 1).is_some_and(|next| next.is_small);
        if !(*is_small && next_is_small) {
            thread.meet(|| ahead.fetch(WAITING_STEP));
        }
        if thread.index == 0 && !is_small {
            (crew.on_progress)();
        }
    }
}

impl Operation for Delegated {
    unsafe fn run(&self, _: &Worker<'_>) {
        // SAFETY: the caller's promise, and only the first thread uses this back end.
        let status = unsafe { ffi::ggml_backend_graph_compute(self.engine, self.graph) };
        assert_eq!(status, ffi::GGML_STATUS_SUCCESS, "the engine found no memory for a node");
    }

    fn is_small(&self) -> bool {
        true
    }
}

impl Arena {
    /// With room for a custom node and a graph for each step, and a graph of them all.
    fn new(steps: usize) -> Self {
        // SAFETY: the engine allocates the room itself, and it holds no tensor's numbers.
        Self(unsafe {
            let each = ffi::ggml_tensor_overhead() + ffi::ggml_graph_overhead_custom(1, false);
            let mem_size = steps * each + ffi::ggml_graph_overhead_custom(steps + 1, false);
            let mem_buffer = ptr::null_mut();
            ffi::ggml_init(ffi::ggml_init_params { mem_size, mem_buffer, no_alloc: true })
        })
    }

    fn graph(&self, nodes: &[Node]) -> *mut ffi::ggml_cgraph {
        // SAFETY: the arena has room, and the graph only keeps the nodes' addresses.
        unsafe {
            let graph = ffi::ggml_new_graph_custom(self.0, nodes.len(), false);
            for &node in nodes {
                ffi::ggml_graph_add_node(graph, ptr::from_ref(node).cast_mut());
            }
            graph
        }
    }

    fn custom_node(&self, stage: &Stage) -> Node {
        let stage = ptr::from_ref(stage).cast_mut().cast();
        let (kind, no_sources) = (ffi::GGML_TYPE_F32, ptr::null_mut());
        let run = Some(run_stage as _);
        // SAFETY: the arena has room, and the node lives as long as the program.
        unsafe {
            let node = ffi::ggml_custom_4d(
                self.0,
                kind,
                1,
                1,
                1,
                1,
                no_sources,
                0,
                run,
                EVERY_THREAD,
                stage,
            );
            (*node).flags |= ffi::GGML_TENSOR_FLAG_COMPUTE as i32;
            &*node
        }
    }
}

impl Drop for Arena {
    fn drop(&mut self) {
        // SAFETY: what it holds is not used after this.
        unsafe { ffi::ggml_free(self.0) }
    }
}
