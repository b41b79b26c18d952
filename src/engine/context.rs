//! The slots: their caches, forward passes over them, and their state as bytes.

use std::ffi::c_void;
use std::ops::Range;
use std::ptr::{self, NonNull};
use std::sync::Arc;

use anyhow::{Context as _, ensure};
use llama_cpp_sys_2 as ffi;

use super::backend::Backend;
use super::cache::Cache;
use super::{Model, log};
use crate::config::{CacheType, EngineConfig};
use crate::domain::{Position, Tiles, Token};
use crate::sys::SharedMemory;

/// `LLAMA_STATE_SEQ_VERSION` of the pinned engine, which backend.cpp checks.
pub const STATE_VERSION: u32 = 4;

/// The most tokens of one slot in a pass.
pub const MAX_CHUNK: u32 = 512;

/// The most tokens in a pass that embeds. The engine computes logits for each of them too.
pub const MAX_EMBEDDED: u32 = 32;

/// The most tokens, of all slots together, in a pass that is tried out.
pub const MAX_TRIED: u32 = 32;

unsafe extern "C" {
    fn snapserve_window_cells(memory: ffi::llama_memory_t) -> u32;
}

/// The engine sizes a slot in steps of 256 tokens.
pub fn slot_cells(context_length: u32) -> u32 {
    context_length.next_multiple_of(256)
}

pub struct Context {
    raw: NonNull<ffi::llama_context>,
    model: Arc<Model>,
    cache: Option<Cache>,
    backend: Backend,
    /// For each slot, the rows that were tried out and are not yet kept.
    tried: Vec<Option<Range<u32>>>,
    /// For each slot, what turns its rows into the engine's positions.
    tiles: Vec<Tiles>,
}

/// One slot's share of a pass.
pub struct Chunk<'a> {
    pub slot: u32,
    /// The first token's row.
    pub position: u32,
    pub tokens: &'a [Token],
}

/// What a pass gives for each chunk.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Output {
    LastLogits,
    AllLogits,
    HiddenStates,
}

/// What the model reads in a pass.
#[derive(Clone, Copy)]
enum Input<'a> {
    Tokens,
    /// The numbers that stand for the one chunk's picture tokens.
    Encoded(&'a [f32]),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part {
    Whole = 0,
    /// What cannot rewind: recurrent state and sliding windows.
    Partial = 1,
}

pub(super) fn params(
    config: &EngineConfig,
    context_length: u32,
    is_offloaded: bool,
) -> anyhow::Result<ffi::llama_context_params> {
    let cache_type = match config.cache_type {
        CacheType::F16 => ffi::GGML_TYPE_F16,
        CacheType::F32 => ffi::GGML_TYPE_F32,
        CacheType::Q8_0 => ffi::GGML_TYPE_Q8_0,
    };
    // SAFETY: takes no argument.
    let mut params = unsafe { ffi::llama_context_default_params() };
    params.n_ctx = slot_cells(context_length)
        .checked_mul(config.slots)
        .with_context(|| failure(config, context_length))?;
    params.n_seq_max = config.slots;
    params.n_batch = MAX_CHUNK + config.slots;
    params.n_ubatch = MAX_CHUNK;
    params.n_outputs_max = config.slots.max(MAX_EMBEDDED).max(MAX_TRIED);
    params.n_threads = config.threads as i32;
    params.n_threads_batch = config.threads as i32;
    params.pooling_type = ffi::LLAMA_POOLING_TYPE_NONE;
    (params.type_k, params.type_v) = (cache_type, cache_type);
    // A slot with its own cache gives the same numbers whatever its neighbours hold.
    params.kv_unified = false;
    // Otherwise values are stored transposed, and could not be cut into spans.
    params.flash_attn_type = ffi::LLAMA_FLASH_ATTN_TYPE_ENABLED;
    // Shared memory takes pages only for the window's rows. A GPU needs the engine's ring.
    params.swa_full = !is_offloaded;
    Ok(params)
}

fn failure(config: &EngineConfig, context_length: u32) -> String {
    format!("cannot make {} slots of {context_length} tokens", config.slots)
}

impl Context {
    /// Without a GPU the caches are at the start of `memory`. `on_progress` is called after each
    /// operation that runs on the CPU.
    pub fn new(
        model: Arc<Model>,
        config: &EngineConfig,
        context_length: u32,
        memory: &SharedMemory,
        on_progress: &'static fn(),
    ) -> anyhow::Result<Self> {
        let mut params = params(config, context_length, config.offload.is_some())?;
        params.abort_callback = Some(report_progress);
        params.abort_callback_data = ptr::from_ref(on_progress).cast_mut().cast();
        let backend = Backend::new(config.uses_gpu(), *on_progress);
        // SAFETY: the model is live, and this context keeps it so.
        let make = |params| unsafe { ffi::llama_init_from_model(model.raw.as_ptr(), params) };
        let make = || backend.install(params, make);
        let (raw, cache) = if config.offload.is_none() {
            let (raw, cache) = Cache::collect(memory, make);
            (raw, Some(cache))
        } else {
            (make(), None)
        };
        let raw = NonNull::new(raw).with_context(log::complaints);
        let raw = raw.with_context(|| failure(config, context_length))?;
        let tried = vec![None; config.slots as usize];
        let tiles = vec![Tiles::default(); config.slots as usize];
        let context = Self { raw, model, cache, backend, tried, tiles };
        ensure!(
            !context.memory().is_null(),
            "this model keeps no state; use a decoder-only language model"
        );
        Ok(context)
    }

    /// The first thing that the passes so far have left to kernels whose bits depend on the batch.
    pub fn declined(&self) -> Option<String> {
        self.backend.declined()
    }

    /// Which of LongRoPE's two sets of factors the passes so far have used.
    pub fn rope_factors(&self) -> Option<&'static str> {
        self.backend.rope_factors()
    }

    /// The cells of a slot's sliding window, if it has one. Its rows go round in them.
    pub fn ring(&self) -> Option<u32> {
        // SAFETY: the memory is live.
        Some(unsafe { snapserve_window_cells(self.memory()) }).filter(|&cells| cells > 0)
    }

    /// The caches, if they are in shared memory. The engine does not use them while this is held.
    pub fn cache(&mut self) -> Option<&mut Cache> {
        self.cache.as_mut()
    }

    fn memory(&self) -> ffi::llama_memory_t {
        // SAFETY: the context is live.
        unsafe { ffi::llama_get_memory(self.raw.as_ptr()) }
    }

    /// Runs one pass, and returns the logits of each chunk's last token. With `embed` there is one
    /// chunk, whose output is the hidden state of each of its tokens.
    pub fn evaluate(&mut self, chunks: &[Chunk<'_>], embed: bool) -> anyhow::Result<Vec<&[f32]>> {
        let output = if embed { Output::HiddenStates } else { Output::LastLogits };
        self.pass(chunks, Input::Tokens, output)
    }

    /// Runs a pass of rows of one tile, given their encoding, and returns the last one's logits.
    pub fn evaluate_tile(&mut self, chunk: &Chunk<'_>, encoded: &[f32]) -> anyhow::Result<&[f32]> {
        let width = self.model.projector().context("the model has no projector")?.row_width;
        ensure!(encoded.len() == chunk.tokens.len() * width, "a picture's encoding misfits");
        Ok(self.pass(std::slice::from_ref(chunk), Input::Encoded(encoded), Output::LastLogits)?[0])
    }

    /// Says where the pictures lie in the prompt that the slot holds, or is about to.
    pub fn place(&mut self, slot: u32, tiles: Tiles) {
        self.tiles[slot as usize] = tiles;
    }

    /// Whether passes can be tried out.
    pub fn can_take_back(&self) -> bool {
        let model = self.model.raw.as_ptr();
        // SAFETY: the model is live.
        let recurs =
            unsafe { ffi::llama_model_is_recurrent(model) || ffi::llama_model_is_hybrid(model) };
        !recurs || self.backend.can_take_back()
    }

    /// Runs a pass that can be taken back, and returns the logits of every token of each chunk. The
    /// chunks have one length, so the engine splits none of them. The next call that concerns one
    /// of their slots must be `keep`.
    pub fn try_out(&mut self, chunks: &[Chunk<'_>]) -> anyhow::Result<Vec<&[f32]>> {
        for Chunk { slot, position, tokens } in chunks {
            self.tried[*slot as usize] = Some(*position..position + tokens.len() as u32);
        }
        self.pass(chunks, Input::Tokens, Output::AllLogits)
    }

    /// Leaves the slot with `length` tokens: none, some or all of the chunk that was tried out.
    pub fn keep(&mut self, slot: u32, length: u32) -> anyhow::Result<()> {
        let tried = self.tried[slot as usize].take();
        let tried = tried.filter(|tried| (tried.start..=tried.end).contains(&length));
        let tried = tried.with_context(|| format!("slot {slot} tried out no token {length}"))?;
        let time = self.tiles[slot as usize].time_after(length);
        // SAFETY: the memory is this context's, and those tokens were the slot's last.
        unsafe { self.backend.keep(self.memory(), slot, length - tried.start, time) }?;
        self.truncate(slot, length)
    }

    fn pass(
        &mut self,
        chunks: &[Chunk<'_>],
        input: Input<'_>,
        output: Output,
    ) -> anyhow::Result<Vec<&[f32]>> {
        let mut tokens = Vec::new();
        let mut positions = Vec::new();
        let mut slots = Vec::new();
        let mut wanted = Vec::new();
        let mut outputs = Vec::new();
        for chunk in chunks {
            for (row, &token) in (chunk.position..).zip(chunk.tokens) {
                tokens.push(token as i32);
                positions.push(self.tiles[chunk.slot as usize].position(row));
                slots.push(chunk.slot as i32);
                wanted.push(0);
            }
            let count = if output == Output::LastLogits { 1 } else { chunk.tokens.len() };
            let rows = tokens.len() - count..tokens.len();
            wanted[rows.clone()].fill(1);
            outputs.push(rows);
        }
        let mut ones = vec![1; tokens.len()];
        let mut slot_lists: Vec<*mut i32> = slots.iter_mut().map(ptr::from_mut).collect();
        // One axis after the other. The engine reads as many as the model and the input have.
        let axes: [fn(&Position) -> u32; 4] = [|it| it.time, |it| it.line, |it| it.column, |_| 0];
        let places = axes.into_iter().flat_map(|axis| positions.iter().map(axis));
        let mut places = Vec::from_iter(places.map(|place| place as i32));
        let (token, embd) = match input {
            Input::Tokens => (tokens.as_mut_ptr(), ptr::null_mut()),
            Input::Encoded(numbers) => (ptr::null_mut(), numbers.as_ptr().cast_mut()),
        };
        let attends_both_ways = matches!(input, Input::Encoded(_))
            && self.model.projector().is_some_and(|projector| projector.attends_both_ways);
        let batch = ffi::llama_batch {
            n_tokens: tokens.len() as i32,
            token,
            embd,
            pos: places.as_mut_ptr(),
            n_seq_id: ones.as_mut_ptr(),
            seq_id: slot_lists.as_mut_ptr(),
            logits: wanted.as_mut_ptr(),
        };
        let raw = self.raw.as_ptr();
        let embed = output == Output::HiddenStates;
        // SAFETY: the batch's arrays all have `n_tokens` entries, outlive the call and are only read.
        let decode = || unsafe {
            ffi::llama_set_embeddings(raw, embed);
            ffi::llama_set_causal_attn(raw, !attends_both_ways);
            ffi::llama_decode(raw, batch)
        };
        let status = match output {
            Output::AllLogits => {
                self.backend.try_out(self.memory(), self.tried.len() as u32, decode)
            }
            Output::LastLogits | Output::HiddenStates => decode(),
        };
        ensure!(status == 0, "a forward pass failed with status {status}: {}", log::complaints());

        let read = |rows: Range<usize>| {
            // SAFETY: a row has the model's width, and rows lie in the batch's order. They stay
            // until the next call, which needs `&mut self`.
            unsafe {
                let (first, width) = if embed {
                    let width = ffi::llama_model_n_embd_out(self.model.raw.as_ptr());
                    (ffi::llama_get_embeddings(raw), width as usize)
                } else {
                    let first = ffi::llama_get_logits_ith(raw, rows.start as i32);
                    (first, self.model.vocabulary_size())
                };
                ensure!(!first.is_null(), "a forward pass gave no output: {}", log::complaints());
                Ok(std::slice::from_raw_parts(first, width * rows.len()))
            }
        };
        outputs.into_iter().map(read).collect()
    }

    /// Drops every token from `length` on, and checks that exactly `length` are left. A tile stays
    /// or goes whole.
    pub fn truncate(&mut self, slot: u32, length: u32) -> anyhow::Result<()> {
        let time = self.tiles[slot as usize].time_after(length);
        // SAFETY: the memory is live and the slot is one of its sequences.
        unsafe { ffi::llama_memory_seq_rm(self.memory(), slot as i32, time as i32, -1) };
        if length == 0 {
            self.tried[slot as usize] = None;
            self.backend.forget(slot);
        }
        let held = self.time(slot);
        ensure!(held == time, "slot {slot} holds {held} positions instead of {time}");
        Ok(())
    }

    /// Empties every slot, and sets all their memory to zero.
    pub fn clear(&mut self) {
        // SAFETY: the memory is live.
        unsafe { ffi::llama_memory_clear(self.memory(), true) }
    }

    /// The rows that the slot holds. A tile on a grid counts whole once it is begun.
    pub fn length(&self, slot: u32) -> u32 {
        self.tiles[slot as usize].rows_before(self.time(slot))
    }

    /// One more than the slot's latest position.
    fn time(&self, slot: u32) -> u32 {
        // SAFETY: the memory is live and the slot is one of its sequences.
        (unsafe { ffi::llama_memory_seq_pos_max(self.memory(), slot as i32) } + 1) as u32
    }

    pub fn state_size(&self, slot: u32, part: Part) -> usize {
        // SAFETY: the context is live.
        unsafe { ffi::llama_state_seq_get_size_ext(self.raw.as_ptr(), slot as i32, part as u32) }
    }

    /// Writes the slot's state at the start of `to`, and returns its length.
    pub fn save(&self, slot: u32, part: Part, to: &mut [u8]) -> anyhow::Result<usize> {
        // SAFETY: the engine writes at most `to.len()` bytes.
        let written = unsafe {
            ffi::llama_state_seq_get_data_ext(
                self.raw.as_ptr(),
                to.as_mut_ptr(),
                to.len(),
                slot as i32,
                part as u32,
            )
        };
        ensure!(written > 0, "the engine could not save slot {slot}: {}", log::complaints());
        Ok(written)
    }

    pub fn save_to_vec(&self, slot: u32, part: Part) -> anyhow::Result<Vec<u8>> {
        let mut bytes = vec![0; self.state_size(slot, part)];
        self.save(slot, part, &mut bytes)?;
        Ok(bytes)
    }

    /// Like `save`, but it leaves the payload of a shared cache where it is, and gives its places.
    pub fn save_headers(
        &self,
        slot: u32,
        part: Part,
        to: &mut [u8],
    ) -> anyhow::Result<Vec<Range<usize>>> {
        self.noting(|| self.save(slot, part, to))
    }

    /// Like `load`, but it leaves the payload of a shared cache as it is, and gives its places.
    pub fn load_headers(
        &mut self,
        slot: u32,
        part: Part,
        from: &[u8],
    ) -> anyhow::Result<Vec<Range<usize>>> {
        self.noting(|| self.read(slot, part, from))
    }

    fn noting<T>(
        &self,
        transfer: impl FnOnce() -> anyhow::Result<T>,
    ) -> anyhow::Result<Vec<Range<usize>>> {
        let (outcome, places) = match &self.cache {
            Some(cache) => cache.note(transfer),
            None => (transfer(), Vec::new()),
        };
        outcome.map(|_| places)
    }

    pub fn load(&mut self, slot: u32, part: Part, from: &[u8]) -> anyhow::Result<()> {
        self.read(slot, part, from)
    }

    fn read(&self, slot: u32, part: Part, from: &[u8]) -> anyhow::Result<()> {
        // SAFETY: the engine reads at most `from.len()` bytes.
        let read = unsafe {
            ffi::llama_state_seq_set_data_ext(
                self.raw.as_ptr(),
                from.as_ptr(),
                from.len(),
                slot as i32,
                part as u32,
            )
        };
        ensure!(read == from.len(), "the engine refused the state: {}", log::complaints());
        Ok(())
    }
}

/// The engine asks whether to abort, which it never should.
unsafe extern "C" fn report_progress(on_progress: *mut c_void) -> bool {
    // SAFETY: `Context::new` made the pointer from a `&'static fn()`.
    unsafe { (*on_progress.cast::<fn()>())() };
    false
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: nothing borrows the context any more.
        unsafe { ffi::llama_free(self.raw.as_ptr()) }
    }
}
