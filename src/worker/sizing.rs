//! Shares out a launch's memory: its context, its checkpoints, and the slots' budget. Pure.

use anyhow::ensure;

use crate::config::EngineConfig;
use crate::layout::{Footprint, Size};
use crate::protocol::{CHECKPOINTS, Sizes, UNPLANNED_CHECKPOINTS};

/// What is given where memory cannot be weighed, and is not undercut while it fits at all.
pub const USUAL_CONTEXT: u32 = 8192;
const STEP: u32 = 256;
/// The checkpoints of one prompt take about this much, or are as few as may be.
const CHECKPOINT_BYTES: u64 = 1 << 30;
/// Taking a checkpoint costs a fiftieth of the time between two, if this many times its share of the
/// weights' bytes lie between them. Up to the `FREE_BYTES` it costs less than splitting a pass does.
const TOKENS_PER_SHARE: u64 = 16_384;
const FREE_BYTES: u64 = 1 << 20;
const WIDEST_STEP: u32 = 4096;
/// The two processes themselves.
const RESERVE: u64 = 128 << 20;
/// Replies get a sixteenth of the memory, within these bounds. The least is part of the reserve.
const LEAST_FOR_REPLIES: u64 = 32 << 20;
const MOST_FOR_REPLIES: u64 = 512 << 20;

pub struct Needs<'a> {
    pub config: &'a EngineConfig,
    pub trained: u32,
    pub weights: u64,
    pub footprint: Footprint,
    /// Otherwise no slot gives its memory back alone, and every checkpoint is a whole state.
    pub is_understood: bool,
}

impl Needs<'_> {
    /// The sizes, and the reason for the context's length.
    pub fn sizes(&self) -> anyhow::Result<(Sizes, String)> {
        let (context_length, reason) = self.context_length();
        let (least, most) = CHECKPOINTS.into_inner();
        let (memory, job) = (self.memory(), self.job(context_length, least));
        ensure!(
            self.fits(context_length),
            "a conversation of {context_length} tokens needs {} MiB, and the RAM tier leaves {} MiB; \
             lower --context-length or --max-warm-memory-gb",
            (self.overhead(context_length) + job) >> 20,
            memory >> 20
        );
        // Weights that do not fit are read from their file again, which is slow but kills nothing.
        let budget = (memory - self.overhead(context_length)).saturating_sub(self.weights).max(job);
        let is_affordable = |&count: &usize| {
            self.is_understood
                && self.footprint.checkpoint_with_window(context_length) * count as u64
                    <= CHECKPOINT_BYTES
                && self.job(context_length, count) * 3 / 2 <= budget
        };
        let most_checkpoints = (least..=most).rfind(is_affordable).unwrap_or(least);
        let reply_budget = (memory / 16).clamp(LEAST_FOR_REPLIES, MOST_FOR_REPLIES);
        let spare = budget - self.job(context_length, most_checkpoints);
        let beyond_reserve = (reply_budget - LEAST_FOR_REPLIES).min(spare);
        let sizes = Sizes {
            context_length,
            most_checkpoints,
            checkpoint_step: self.checkpoint_step(),
            budget: budget - beyond_reserve,
            reply_budget: LEAST_FOR_REPLIES + beyond_reserve,
        };
        Ok((sizes, reason))
    }

    /// It goes by sizes and not by a clock, so that the same prompt always has the same passes.
    fn checkpoint_step(&self) -> u32 {
        let bytes = self.footprint.checkpoint_with_window(WIDEST_STEP).saturating_sub(FREE_BYTES);
        let tokens = (TOKENS_PER_SHARE * bytes / self.weights.max(1)).min(WIDEST_STEP.into());
        (tokens as u32 / STEP * STEP).max(STEP)
    }

    fn memory(&self) -> u64 {
        self.config.memory_bytes.unwrap_or(1 << 60)
    }

    fn context_length(&self) -> (u32, String) {
        let trained = self.trained;
        let longest = |holds: &dyn Fn(u32) -> bool| {
            let steps = (1..=trained.div_ceil(STEP)).map(|step| trained.min(step * STEP));
            steps.take_while(|&length| holds(length)).last().unwrap_or(STEP)
        };
        let usual = longest(&|it| self.fits(it)).min(USUAL_CONTEXT);
        let (mut length, mut limit) = match (self.config.context_length, self.config.memory_bytes) {
            (Some(length), _) => return (length, "--context-length says so".to_owned()),
            (None, Some(memory)) => (
                longest(&|it| self.leaves_room(it)).max(usual),
                format!("the RAM tier leaves {} MiB of memory", memory >> 20),
            ),
            _ => (usual, "the memory that holds the slots is not known".to_owned()),
        };
        if let Some(offload) = self.config.offload.as_ref().filter(|it| it.longest_context < length)
        {
            length = offload.longest_context;
            limit = "the GPU's memory holds no more".to_owned();
        }
        if trained <= length {
            return (trained, "the length that the model was trained for".to_owned());
        }
        let more = "for more, set --context-length";
        (length, format!("the model was trained for {trained}, but {limit}; {more}"))
    }

    fn fits(&self, length: u32) -> bool {
        self.overhead(length) + self.job(length, *CHECKPOINTS.start()) <= self.memory()
    }

    /// Whether the weights and other requests fit beside the longest.
    fn leaves_room(&self, length: u32) -> bool {
        let jobs = self.job(length, *CHECKPOINTS.start()) * 3 / 2;
        self.weights + self.overhead(length) + jobs <= self.memory()
    }

    /// The most that one job takes: its slot, and a batch of pieces on its way to the store.
    fn job(&self, tokens: u32, checkpoints: usize) -> u64 {
        let size = Size { tokens, checkpoints: checkpoints + UNPLANNED_CHECKPOINTS };
        self.footprint.slot(size) + self.footprint.pieces(0, size)
    }

    /// An estimate of all that no slot gives back. The engine's compute buffers go with the model's
    /// size, and its attention masks and its list of cells with the context.
    fn overhead(&self, length: u32) -> u64 {
        let state = self.footprint.checkpoint(if self.is_understood { 0 } else { length });
        // What takes back the widest draft is about as large as the recurrent state that it changes.
        let tape = if self.config.speculation { self.footprint.recurrent } else { 0 };
        let slot = state + tape + 128 * u64::from(length);
        let buffers = self.weights / 16 + 2048 * u64::from(length);
        let blanks = self.footprint.blanks() * self.footprint.recurrent;
        RESERVE + buffers + blanks + u64::from(self.config.slots) * slot
    }
}

#[test]
fn the_trained_length_is_cut_to_what_memory_holds() {
    let sizes_with = |offload, context_length, gib: u64| {
        let config = EngineConfig {
            offload,
            context_length,
            memory_bytes: Some(gib << 30),
            ..crate::protocol::fuzz::engine()
        };
        let footprint = Footprint { span_token: 128 << 10, ..Footprint::default() };
        let needs = Needs {
            config: &config,
            trained: 131_072,
            weights: 4 << 30,
            footprint,
            is_understood: true,
        };
        needs.sizes().map(|(sizes, _)| sizes)
    };
    let sizes = |context_length, gib| sizes_with(None, context_length, gib);
    let lengths = [64, 16, 6, 1].map(|gib| sizes(None, gib).unwrap().context_length);
    assert_eq!(lengths, [131_072, 61_952, 8192, 4352]);
    assert!(sizes(Some(16_384), 6).unwrap().budget >= 2 << 30);
    assert!(sizes(Some(65_536), 6).unwrap_err().to_string().contains("lower --context-length"));

    let gpu = crate::config::Offload { longest_context: 20_480, ..Default::default() };
    let lengths =
        [64, 6].map(|gib| sizes_with(Some(gpu.clone()), None, gib).unwrap().context_length);
    assert_eq!(lengths, [20_480, 8192]);
}
