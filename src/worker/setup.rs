//! What the worker holds in memory: made at launch, and dropped and made again by the memory saver.

use std::sync::Arc;

use super::guides::Workshop;
use super::mirror::Mirror;
use super::sizing::Needs;
use super::slots::{Slot, Slots, find_planes};
use super::{ENGINE, SharedModel, batching, pictures};
use crate::config::EngineConfig;
use crate::domain::{ChatTraits, ErrorKind, Result, Token};
use crate::engine::{self, Chunk, Context, Model, Part};
use crate::layout::{Extent, Footprint, Layout, Planes, Sample, Window};
use crate::protocol::{Batching, Launch, Memory, Ready, Sizes, SlotPlaces, UNPLANNED_CHECKPOINTS};
use crate::sys::{SharedMemory, trim_heap};

/// The longest context in which the model's state is measured, before it is known what fits. The
/// context is kept if it has the right length.
const FIRST_GUESS: u32 = 8192;

/// A pass of a large model can outlast the watchdog's patience, but no single operation of it.
static BEAT: fn() = || ENGINE.beat();

pub struct Runtime {
    pub launch: Launch,
    pub workshop: Arc<Workshop>,
    pub batching: Batching,
    pub speculates: bool,
    context_length: u32,
    model: SharedModel,
    context: Option<Context>,
    layout: Layout,
    memory: SharedMemory,
    slots: Vec<Slot>,
    window: Window,
    stride: usize,
}

pub fn start(
    mut launch: Launch,
    memory: SharedMemory,
    shared: SharedModel,
) -> anyhow::Result<(Runtime, Ready)> {
    let mut model = Model::load(&launch.model, &launch.engine)?;
    let projector_outcome =
        launch.projector.as_ref().map(|path| model.load_projector(path, &launch.engine));
    launch.projector.take_if(|_| model.projector().is_none());
    let model = Arc::new(model);
    let trained = model.trained_context();
    let config = &launch.engine;
    let mut batching = match &launch.batching {
        Some(known) => known.clone(),
        None => measure_batching(&model, config, &memory)?,
    };
    let make = |length| Context::new(model.clone(), config, length, &memory, &BEAT);
    let on_gpu = config.offload.as_ref().map_or(u32::MAX, |offload| offload.longest_context);
    let guess = config.context_length.unwrap_or(trained).min(FIRST_GUESS).min(on_gpu);
    let mut context = make(guess)?;
    let (mut layout, footprint) = measure(&mut context, &model, config.slots)?;
    batching.variance = context.declined().or(batching.variance);
    let mut rope_factors = context.rope_factors();
    let weights = model.weight_bytes() + launch.projector_bytes()?;
    let is_understood = layout.is_understood();
    let (sizes, reason) = Needs { config, trained, weights, footprint, is_understood }.sizes()?;
    let context_length = sizes.context_length;
    tracing::info!("each slot has a context of {context_length} tokens: {reason}");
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
    // Where our kernels do the heavy work, they have chosen their own instructions.
    if !unused.is_empty() && context.declined().is_some() && !config.uses_gpu() {
        tracing::warn!(
            "this build does not use the CPU's {}; for full speed build with RUSTFLAGS=\"-C target-cpu=native\"",
            unused.join(", ")
        );
    }

    if context_length != guess {
        drop(context);
        context = make(context_length)?;
        if rope_factors.is_some() {
            context.evaluate(&[Chunk { slot: 0, position: 0, tokens: &[1] }], false)?;
            context.truncate(0, 0)?;
            rope_factors = context.rope_factors();
        }
    }
    if config.offload.is_some() {
        layout.ring = context.ring();
    }
    // A state that is not understood may not grow evenly, and room that is never written costs nothing.
    let stride = footprint.checkpoint(context_length) as usize * if is_understood { 1 } else { 4 };
    let (slots, places) = lay_out(&mut context, &layout, &memory, config.slots, sizes, stride)?;
    memory.discard()?;
    let chat_template = launch.chat_template.clone().or_else(|| model.chat_template());
    let (chat_traits, workshop) = study_template(&model, chat_template.as_deref().unwrap_or(""));
    // What a wrong draft has written must be within reach, to be checked.
    let reaches_rows = is_understood && context.cache().is_some();
    let is_exact = batching.takes_drafts && batching.variance.is_none();
    let speculates = config.speculation && is_exact && reaches_rows;
    let ready = Ready {
        engine: launch.engine.clone(),
        sizes,
        slots: places,
        checkpoint_stride: stride,
        footprint,
        layout: layout.clone(),
        vocabulary: (*workshop.vocabulary).clone(),
        chat_template,
        chat_traits,
        infill: model.infill(),
        device: describe_device(config, model.layers()),
        cpu_features,
        batching: batching.clone(),
        speculates,
        rope_factors: rope_factors.map(String::from),
        encoded_row_bytes: projector_outcome
            .map(|loaded| encoded_row_bytes(loaded, &model, &layout)),
    };
    state_exactness(&batching);
    *shared.lock() = Some(model);
    let (context, model, window) = (Some(context), shared, footprint.window);
    let runtime = Runtime {
        launch,
        workshop,
        batching,
        speculates,
        context_length,
        model,
        context,
        layout,
        memory,
        slots,
        window,
        stride,
    };
    Ok((runtime, ready))
}

fn describe_device(config: &EngineConfig, layers: u32) -> String {
    let Some(offload) = config.offload.as_ref().filter(|_| config.uses_gpu()) else {
        return "the CPU".to_owned();
    };
    let gpus = offload.gpus.iter().map(|gpu| format!("{} ({})", gpu.name, gpu.description));
    let gpus = Vec::from_iter(gpus).join(" and ");
    let offloaded = u32::try_from(offload.layers).map_or(layers, |count| count.min(layers));
    let is_split = offload.moved.iter().any(|(_, gpu)| gpu.is_none());
    let exception = if is_split { ", but for some of their weights" } else { "" };
    format!("{gpus}, with {offloaded} of {layers} layers{exception}")
}

/// Or why the projector cannot be used.
fn encoded_row_bytes(loaded: anyhow::Result<()>, model: &Model, layout: &Layout) -> Result<usize> {
    loaded.map_err(|error| ErrorKind::Unsupported.because(format!("{error:#}")))?;
    if !layout.is_understood() {
        return Err(ErrorKind::Unsupported.because("the model's state cannot be cut into spans"));
    }
    Ok(pictures::projector(model)?.row_width * size_of::<f32>())
}

fn measure_batching(
    model: &Arc<Model>,
    config: &EngineConfig,
    memory: &SharedMemory,
) -> anyhow::Result<Batching> {
    tracing::info!("measuring whether results depend on the batch");
    let config = EngineConfig { slots: batching::SLOTS, ..config.clone() };
    let mut context = Context::new(model.clone(), &config, batching::TOKENS, memory, &BEAT)?;
    let batching = batching::measure(&mut context, model.vocabulary_size() as u32)?;
    memory.discard()?;
    Ok(batching)
}

fn state_exactness(batching: &Batching) {
    if batching.runs_alone {
        tracing::warn!(
            "the engine gives this model wrong results when requests share a pass, so they take turns"
        );
    }
    match &batching.variance {
        None => tracing::info!(
            "batch-invariant: the same tokens give the same bits, whatever is stored or running"
        ),
        Some(cause) => tracing::info!(
            "not batch-invariant, because of {cause}: only the same state and new tokens, run alone, give the same bits"
        ),
    }
}

/// Finds each slot's rows in the engine's cache, and puts its lane and its mirror after that.
fn lay_out(
    context: &mut Context,
    layout: &Layout,
    memory: &SharedMemory,
    count: u32,
    sizes: Sizes,
    stride: usize,
) -> anyhow::Result<(Vec<Slot>, Vec<SlotPlaces>)> {
    let (cells, mut end) =
        (engine::slot_cells(sizes.context_length), context.cache().map_or(0, |it| it.end()));
    let mut allot = |bytes: usize| {
        let start = end.next_multiple_of(rustix::param::page_size());
        end = start + bytes;
        start..end
    };
    let (mut slots, mut places) = (Vec::new(), Vec::new());
    for slot in 0..count {
        let lane = allot((sizes.most_checkpoints + UNPLANNED_CHECKPOINTS) * stride);
        let (mut planes, mut mirrored) = (Planes::default(), Planes::default());
        if context.cache().is_some() {
            planes = find_planes(context, layout, slot, cells)?;
        } else if let Some(blob) = layout.blob_to_load(Extent::Whole, slot, &[0]) {
            mirrored = blob.planes.extended(cells);
            for plane in mirrored.attention.iter_mut().chain(&mut mirrored.window) {
                plane.start = allot(plane.all().len()).start;
            }
        }
        let mirror = Mirror::map(memory, &mirrored)?;
        let lane_view = memory.views(std::slice::from_ref(&lane))?.remove(0);
        let attention = [&planes.attention[..], &mirrored.attention].concat();
        let window = [&planes.window[..], &mirrored.window].concat();
        places.push(SlotPlaces { attention, window, lane });
        slots.push(Slot { lane: lane_view, mirror, planes, is_poisoned: false });
    }
    Ok((slots, places))
}

fn study_template(model: &Model, source: &str) -> (ChatTraits, Arc<Workshop>) {
    let [bos, eos] = model.bos_and_eos();
    let mut traits = ChatTraits { bos, eos, adds_bos: model.adds_bos(), format: None };
    let workshop = Workshop::new(source, &mut traits, |markers| {
        model.vocabulary(|spelling, is_control| markers.has(spelling, is_control))
    });
    (traits, workshop)
}

/// Evaluates two tokens to see what a state looks like and how it grows.
fn measure(
    context: &mut Context,
    model: &Model,
    slots: u32,
) -> anyhow::Result<(Layout, Footprint)> {
    const TOKENS: [Token; 2] = [1, 2];
    let step = |context: &mut Context, position: usize| {
        let chunk =
            Chunk { slot: 0, position: position as u32, tokens: &TOKENS[position..=position] };
        context.evaluate(&[chunk], false)?;
        anyhow::Ok([context.save_to_vec(0, Part::Whole)?, context.save_to_vec(0, Part::Partial)?])
    };
    let [of_one, _] = step(context, 0)?.map(|bytes| bytes.len() as u64);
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
    let footprint = layout.footprint(model.sliding_window().unwrap_or(0)).unwrap_or_else(|| {
        tracing::warn!(
            "this model's state cannot be cut into spans, so every turn stores all of it"
        );
        let checkpoint_token = (whole.len() as u64).saturating_sub(of_one);
        Footprint { span_token: 0, checkpoint_token, window: Window::default(), recurrent: of_one }
    });
    Ok((layout, footprint))
}

impl Runtime {
    pub fn model(&self) -> Option<Arc<Model>> {
        self.model.lock().clone()
    }

    /// Absent while memory is released.
    pub fn slots(&mut self) -> Option<Slots<'_>> {
        let context = self.context.as_mut()?;
        let (layout, window, stride) = (&self.layout, self.window, self.stride);
        Some(Slots { context, layout, all: &mut self.slots, window, stride })
    }

    pub fn set_memory(&mut self, memory: Memory) -> anyhow::Result<()> {
        if memory < Memory::Everything {
            self.context = None;
            self.memory.discard()?;
        }
        let model = match (memory, self.model()) {
            (Memory::Nothing, _) => None,
            (_, Some(model)) => Some(model),
            (_, None) => {
                let mut model = Model::load(&self.launch.model, &self.launch.engine)?;
                if let Some(path) = &self.launch.projector {
                    model.load_projector(path, &self.launch.engine)?;
                }
                Some(Arc::new(model))
            }
        };
        self.model.lock().clone_from(&model);
        if let (Memory::Everything, None, Some(model)) = (memory, &self.context, model) {
            self.context = Some(Context::new(
                model,
                &self.launch.engine,
                self.context_length,
                &self.memory,
                &BEAT,
            )?);
        }
        trim_heap();
        Ok(())
    }
}
