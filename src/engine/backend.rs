//! Stands between a context and the CPU: sees each graph, and has our kernels run it where they can.

use std::cell::RefCell;
use std::ffi::{CStr, c_void};
use std::ptr;

use anyhow::ensure;
use llama_cpp_sys_2 as ffi;

use super::kernels::Kernels;

/// LongRoPE has two sets of factors, and the engine chooses one by the context's length.
const ROPE_FACTORS: [&str; 2] = ["rope_factors_short", "rope_factors_long"];

type Hold = unsafe extern "C" fn(*mut c_void, *const ffi::ggml_tensor, *const ffi::ggml_tensor);

/// As backend.cpp has them.
#[repr(C)]
struct Hooks {
    owner: *const c_void,
    preview: unsafe extern "C" fn(*const c_void, *mut ffi::ggml_cgraph, Hold, *mut c_void),
    run: unsafe extern "C" fn(
        *const c_void,
        ffi::ggml_backend_t,
        *mut ffi::ggml_cgraph,
        u64,
    ) -> ffi::ggml_status,
}

unsafe extern "C" {
    fn snapserve_backend_hooks(hooks: *const Hooks);
    fn snapserve_recurrent_row(memory: ffi::llama_memory_t, slot: u32) -> i32;
    fn snapserve_recurrent_length(memory: ffi::llama_memory_t, row: u32, length: u32);
}

/// Must outlive the context that it is installed in.
pub struct Backend(Box<RefCell<State>>);

struct State {
    /// Or what keeps them from running.
    kernels: Result<Kernels, &'static str>,
    /// The engine's own back end, and its id for the graph that it last gave.
    last_run: Option<(ffi::ggml_backend_t, u64)>,
    /// During a pass that may be taken back: the context's memory, and its number of slots.
    trial: Option<(ffi::llama_memory_t, u32)>,
    rope_factors: Option<&'static str>,
}

impl Backend {
    pub fn new(uses_gpu: bool, on_progress: fn()) -> Self {
        // A graph is then split between devices, and a plan would not see all that reads a result.
        let kernels = if uses_gpu { Err("a GPU") } else { Kernels::new(on_progress) };
        Self(Box::new(RefCell::new(State {
            kernels,
            last_run: None,
            trial: None,
            rope_factors: None,
        })))
    }

    /// Installs this in the context that `make` makes with these parameters.
    pub fn install<T>(
        &self,
        mut params: ffi::llama_context_params,
        make: impl FnOnce(ffi::llama_context_params) -> T,
    ) -> T {
        if self.0.borrow().kernels.is_err() {
            // This sees the nodes of every device.
            params.cb_eval = Some(inspect);
            params.cb_eval_user_data = ptr::from_ref(&*self.0).cast_mut().cast();
        }
        self.wrap(|| make(params))
    }

    /// Has our kernels, if they can run, serve the CPU back ends that `make` makes.
    pub fn wrap<T>(&self, make: impl FnOnce() -> T) -> T {
        if self.0.borrow().kernels.is_err() {
            return make();
        }
        let owner = ptr::from_ref(&*self.0).cast::<c_void>();
        // SAFETY: only this thread makes contexts.
        unsafe { snapserve_backend_hooks(&Hooks { owner, preview, run }) };
        let made = make();
        // SAFETY: as above.
        unsafe { snapserve_backend_hooks(ptr::null()) };
        made
    }

    /// The first thing that the passes so far have left to kernels whose bits depend on the batch.
    pub fn declined(&self) -> Option<String> {
        match &self.0.borrow().kernels {
            Ok(kernels) => kernels.declined().map(String::from),
            Err(obstacle) => Some((*obstacle).into()),
        }
    }

    /// Which of LongRoPE's two sets of factors the passes so far have used.
    pub fn rope_factors(&self) -> Option<&'static str> {
        self.0.borrow().rope_factors
    }

    /// Whether `try_out` leaves every recurrent state of the model as it is.
    pub fn can_take_back(&self) -> bool {
        self.0.borrow().kernels.as_ref().is_ok_and(Kernels::can_take_back)
    }

    /// Runs passes that leave their slots' recurrent states as they are, until `keep`.
    pub fn try_out<T>(
        &self,
        memory: ffi::llama_memory_t,
        slots: u32,
        pass: impl FnOnce() -> T,
    ) -> T {
        self.0.borrow_mut().trial = Some((memory, slots));
        let outcome = pass();
        self.0.borrow_mut().trial = None;
        outcome
    }

    pub fn forget(&self, slot: u32) {
        if let Ok(kernels) = &mut self.0.borrow_mut().kernels {
            kernels.forget(slot);
        }
    }

    /// Takes a slot's recurrent state, if it has one, through the first `tokens` of those that were
    /// tried out. The next token then has the position `time`.
    ///
    /// # Safety
    /// The memory is that of the context, and the slot's last pass was tried out with as many tokens.
    pub unsafe fn keep(
        &self,
        memory: ffi::llama_memory_t,
        slot: u32,
        tokens: u32,
        time: u32,
    ) -> anyhow::Result<()> {
        let state = &mut *self.0.borrow_mut();
        // SAFETY: the caller's promise. The engine's back end lives as long as the context.
        unsafe {
            let (Ok(kernels), Some((engine, _)), Some(row)) =
                (&mut state.kernels, state.last_run, row_of(memory, slot))
            else {
                return Ok(());
            };
            snapserve_recurrent_length(memory, row as u32, time);
            if tokens > 0 {
                let status = kernels.keep(engine, slot, row, tokens as usize);
                ensure!(status == ffi::GGML_STATUS_SUCCESS, "a replay failed with status {status}");
            }
        }
        Ok(())
    }
}

/// # Safety
/// The memory is live, and has such a slot.
unsafe fn row_of(memory: ffi::llama_memory_t, slot: u32) -> Option<usize> {
    // SAFETY: the caller's promise.
    usize::try_from(unsafe { snapserve_recurrent_row(memory, slot) }).ok()
}

impl State {
    /// # Safety
    /// The node's sources are live.
    unsafe fn inspect(&mut self, node: &mut ffi::ggml_tensor) {
        match node.op {
            // The engine clears a recurrent state by scaling it by zero. That keeps the last owner's
            // signs, and its NaNs. A fill has its value where a scale has its factor.
            ffi::GGML_OP_SCALE if node.op_params.starts_with(&[0, 0]) => {
                node.op = ffi::GGML_OP_FILL
            }
            // SAFETY: the caller's promise.
            ffi::GGML_OP_ROPE if let Some(factors) = unsafe { node.src[2].as_ref() } => {
                // SAFETY: a tensor's name is terminated.
                let name = unsafe { CStr::from_ptr(factors.name.as_ptr()) }.to_string_lossy();
                let set = ROPE_FACTORS.into_iter().find(|set| name.contains(set));
                self.rope_factors = set.or(self.rope_factors);
            }
            _ => {}
        }
    }
}

/// Always answers that the node's result is not wanted, so the graph still runs in one piece.
unsafe extern "C" fn inspect(node: *mut ffi::ggml_tensor, _: bool, owner: *mut c_void) -> bool {
    // SAFETY: the engine passes a live node, and the pointer that `install` made.
    unsafe { (*owner.cast::<RefCell<State>>()).borrow_mut().inspect(&mut *node) };
    false
}

unsafe extern "C" fn preview(
    owner: *const c_void,
    graph: *mut ffi::ggml_cgraph,
    hold: Hold,
    scheduler: *mut c_void,
) {
    // SAFETY: the engine passes a live graph, and the pointer that `install` made.
    unsafe {
        let state = &mut *(*owner.cast::<RefCell<State>>()).borrow_mut();
        for (tensor, until) in state.kernels.iter_mut().flat_map(|kernels| kernels.preview(graph)) {
            hold(scheduler, tensor, until);
        }
    }
}

unsafe extern "C" fn run(
    owner: *const c_void,
    engine: ffi::ggml_backend_t,
    graph: *mut ffi::ggml_cgraph,
    id: u64,
) -> ffi::ggml_status {
    // SAFETY: the engine passes a live graph that was previewed, and the pointer that `install` made.
    unsafe {
        let state = &mut *(*owner.cast::<RefCell<State>>()).borrow_mut();
        let is_new = state.last_run.replace((engine, id)) != Some((engine, id)) || id == 0;
        if is_new {
            for index in 0..ffi::ggml_graph_n_nodes(graph) {
                state.inspect(&mut *ffi::ggml_graph_node(graph, index));
            }
        }
        let kernels = state.kernels.as_mut().expect("the hooks are installed only with kernels");
        if is_new {
            kernels.load(graph);
        }
        let owners = state.trial.map(|(memory, slots)| {
            let mut owners = vec![None; slots as usize];
            for (slot, row) in (0..slots).filter_map(|slot| Some((slot, row_of(memory, slot)?))) {
                owners[row] = Some(slot);
            }
            owners
        });
        kernels.run(engine, owners.as_deref())
    }
}
