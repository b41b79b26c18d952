//! What the worker holds in memory: made at launch, and dropped and made again by the memory saver.

use std::sync::Arc;

use super::grammars::FORMATS;
use super::slots::Slots;
use super::{ENGINE, SharedModel, context_length};
use crate::config::EngineConfig;
use crate::domain::{ChatTraits, Token, Vocabulary};
use crate::engine::{self, Chunk, Context, Formats, Model, Part};
use crate::layout::{Layout, Sample};
use crate::prompt::Markers;
use crate::protocol::{CHECKPOINTS, Launch, Memory, Ready};
use crate::sys::{SharedMemory, Window, trim_heap};

/// The checkpoints of one prompt take about this much, or are as few as may be.
const CHECKPOINT_BYTES: usize = 1 << 30;

/// A pass of a large model can outlast the watchdog's patience, but no single operation of it.
static BEAT: fn() = || ENGINE.beat();

pub struct Runtime {
    pub launch: Launch,
    pub vocabulary: Vocabulary,
    context_length: u32,
    model: SharedModel,
    context: Option<Context>,
    layout: Layout,
    lanes: Vec<Window>,
    room: Room,
}

/// A lane is a whole blob followed by a job's checkpoints. These are upper bounds, in bytes.
#[derive(Clone, Copy)]
pub struct Room {
    pub whole: usize,
    pub checkpoint: usize,
    /// What each token adds to `whole`.
    token: usize,
    /// How many checkpoints a job may take.
    checkpoints: usize,
}

pub fn start(
    launch: Launch,
    memory: SharedMemory,
    shared: SharedModel,
) -> anyhow::Result<(Runtime, Ready)> {
    let model = Arc::new(Model::load(&launch.model, &launch.engine)?);
    let trained = model.trained_context();
    let context_length = match launch.engine.context_length {
        Some(length) => length,
        None => default_context(&model, &launch.engine)?,
    };
    if context_length > trained {
        tracing::warn!(
            "--context-length {context_length} is beyond the {trained} tokens that the model was trained for"
        );
    }
    let cpu_features = engine::cpu_features();
    let unused = engine::unused_cpu_features(
        &std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default(),
        &cpu_features,
    );
    if !unused.is_empty() {
        tracing::warn!(
            "this build does not use the CPU's {}; for full speed build with RUSTFLAGS=\"-C target-cpu=native\"",
            unused.join(", ")
        );
    }

    let mut context = Context::new(model.clone(), &launch.engine, context_length, &BEAT)?;
    let (layout, room) = measure(&mut context, &model, launch.engine.slots, context_length)?;
    let lane_bytes = room.whole + room.checkpoints * room.checkpoint;
    let lanes = memory.windows(launch.engine.slots as usize, lane_bytes)?;
    let chat_template = launch.chat_template.clone().or_else(|| model.chat_template());
    let (chat_traits, vocabulary) = study_template(&model, chat_template.as_deref().unwrap_or(""));
    let ready = Ready {
        engine: launch.engine.clone(),
        context_length,
        lane_bytes,
        most_checkpoints: room.checkpoints,
        layout: layout.clone(),
        vocabulary: vocabulary.clone(),
        chat_template,
        chat_traits,
        cpu_features,
        batch_variance: context.batch_variance(),
    };
    state_exactness(ready.batch_variance.as_deref());
    *shared.lock() = Some(model);
    let context = Some(context);
    Ok((
        Runtime { launch, vocabulary, context_length, model: shared, context, layout, lanes, room },
        ready,
    ))
}

fn state_exactness(batch_variance: Option<&str>) {
    match batch_variance {
        None => tracing::info!(
            "batch-invariant: the same tokens give the same bits, whatever is stored or running"
        ),
        Some(cause) => tracing::info!(
            "not batch-invariant, because of {cause}: only the same state and new tokens, run alone, give the same bits"
        ),
    }
}

/// Learns what a token takes from one small slot.
fn default_context(model: &Arc<Model>, config: &EngineConfig) -> anyhow::Result<u32> {
    const SMALL: u32 = 256;
    let mut small =
        Context::new(model.clone(), &EngineConfig { slots: 1, ..config.clone() }, SMALL, &BEAT)?;
    let token_bytes =
        measure(&mut small, model, 1, SMALL)?.1.token as u64 * u64::from(config.slots);
    let memory = config.memory_bytes.filter(|_| config.gpu_layers == 0);
    let spare = memory.map(|bytes| bytes.saturating_sub(model.weight_bytes()));
    let (length, reason) = context_length::choose(model.trained_context(), spare, token_bytes);
    tracing::info!("each slot has a context of {length} tokens: {reason}");
    Ok(length)
}

/// The template decides which control tokens a reply shows, so the vocabulary depends on it.
fn study_template(model: &Model, source: &str) -> (ChatTraits, Vocabulary) {
    let [bos, eos] = model.bos_and_eos();
    let formats = Formats::new(source, &bos, &eos);
    let format = formats.as_ref().and_then(Formats::reply_format);
    if let (Some(formats), Some(format)) = (formats, &format) {
        FORMATS.get_or_init(|| (formats, format.clone()));
    }
    let traits = ChatTraits { bos, eos, adds_bos: model.adds_bos(), format };
    let markers = Markers::of(source, &traits);
    (traits, model.vocabulary(|spelling, is_control| markers.has(spelling, is_control)))
}

/// Evaluates two tokens to see what a state looks like and how it grows.
fn measure(
    context: &mut Context,
    model: &Model,
    slots: u32,
    context_length: u32,
) -> anyhow::Result<(Layout, Room)> {
    const TOKENS: [Token; 2] = [1, 2];
    let step = |context: &mut Context, position: usize| {
        let chunk = Chunk {
            slot: 0,
            position: position as u32,
            tokens: &TOKENS[position..=position],
            output: true,
        };
        context.evaluate(&[chunk], false)?;
        anyhow::Ok([context.save_to_vec(0, Part::Whole)?, context.save_to_vec(0, Part::Partial)?])
    };
    let [whole_of_one, partial_of_one] = step(context, 0)?.map(|bytes| bytes.len());
    let [whole, partial] = step(context, 1)?;
    context.truncate(0, 0)?;

    let layout = Layout::discover(&Sample {
        version: engine::STATE_VERSION,
        slots,
        windowed: model.sliding_window().is_some(),
        tokens: &TOKENS,
        whole: &whole,
        partial: &partial,
    });
    let cells = engine::slot_cells(context_length) as usize;
    let full = |of_one: usize, of_two: usize| of_one + of_two.saturating_sub(of_one) * cells;
    let (token, whole) =
        (whole.len().saturating_sub(whole_of_one), full(whole_of_one, whole.len()));
    let room = if layout.rewinds() {
        Room { whole, token, checkpoint: 0, checkpoints: 0 }
    } else if layout.is_understood() {
        let window = model.sliding_window().unwrap_or(0) as usize;
        let usual = partial_of_one + partial.len().saturating_sub(partial_of_one) * window;
        let checkpoints =
            (CHECKPOINT_BYTES / usual).clamp(*CHECKPOINTS.start(), *CHECKPOINTS.end());
        Room { whole, token, checkpoint: full(partial_of_one, partial.len()), checkpoints }
    } else {
        tracing::warn!(
            "this model's state cannot be cut into spans, so every turn stores all of it"
        );
        // It may not grow evenly, and room that is never written costs nothing.
        Room { whole: 4 * whole, token, checkpoint: 4 * whole, checkpoints: *CHECKPOINTS.start() }
    };
    Ok((layout, room))
}

impl Runtime {
    pub fn model(&self) -> Option<Arc<Model>> {
        self.model.lock().clone()
    }

    /// Absent while memory is released.
    pub fn slots(&mut self) -> Option<(Slots<'_>, &Vocabulary)> {
        let context = self.context.as_mut()?;
        Some((
            Slots { context, layout: &self.layout, lanes: &mut self.lanes, room: self.room },
            &self.vocabulary,
        ))
    }

    pub fn set_memory(&mut self, memory: Memory) -> anyhow::Result<()> {
        if memory < Memory::Everything {
            self.context = None;
            self.lanes.iter_mut().try_for_each(|lane| lane.discard(0))?;
        }
        let model = match (memory, self.model()) {
            (Memory::Nothing, _) => None,
            (_, Some(model)) => Some(model),
            (_, None) => Some(Arc::new(Model::load(&self.launch.model, &self.launch.engine)?)),
        };
        self.model.lock().clone_from(&model);
        if let (Memory::Everything, None, Some(model)) = (memory, &self.context, model) {
            self.context =
                Some(Context::new(model, &self.launch.engine, self.context_length, &BEAT)?);
        }
        trim_heap();
        Ok(())
    }
}
