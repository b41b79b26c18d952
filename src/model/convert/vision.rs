//! SmolVLM, whose folder becomes two files: a Llama, and a projector.

use std::path::Path;

use anyhow::{Context, Result};

use super::PREPROCESSOR_CONFIG;
use super::checkpoint::Checkpoint;
use super::plan::{Plan, Rows};
use super::settings::Settings;
use crate::model::gguf::Value;

pub const MODEL_TYPE: &str = "idefics3";

const TEXT: &str = "model.text_model.";
const VISION: &str = "model.vision_model.";
const CONNECTOR: &str = "model.connector.";
/// Pillow's number for Lanczos' filter, with which the engine scales.
const LANCZOS: u32 = 1;

/// The settings of its language model, if this is such a model.
pub fn text_config(config: &Settings) -> Result<Option<Settings>> {
    if config.get::<String>("model_type")?.as_deref() != Some(MODEL_TYPE) {
        return Ok(None);
    }
    let mut text = config.section("text_config")?.context("config.json lacks text_config")?;
    text.only("model_type", "llama".to_owned())?;
    text.values.insert("model_type".into(), "llama".into());
    text.values.extend(
        config
            .values
            .get_key_value("quantization_config")
            .map(|(key, value)| (key.clone(), value.clone())),
    );
    Ok(Some(text))
}

/// Takes the projector's tensors out, and gives the others a Llama's names.
pub fn split(checkpoint: &mut Checkpoint) -> Checkpoint {
    let mut projector = Checkpoint { tensors: Default::default() };
    for (name, tensor) in std::mem::take(&mut checkpoint.tensors) {
        if name.starts_with(VISION) || name.starts_with(CONNECTOR) {
            projector.tensors.insert(name, tensor);
        } else {
            checkpoint.tensors.insert(name.replacen(TEXT, "model.", 1), tensor);
        }
    }
    projector
}

pub fn plan<'a>(folder: &Path, config: &Settings, checkpoint: &'a Checkpoint) -> Result<Plan<'a>> {
    let text = text_config(config)?.context("it has no language model")?;
    let vision = config.section("vision_config")?.context("config.json lacks vision_config")?;
    vision.only("hidden_act", "gelu_pytorch_tanh".to_owned())?;
    // The defaults are transformers'.
    let width = vision.size_or("hidden_size", 1152)?;
    let inner = vision.size_or("intermediate_size", 3072)?;
    let layers = vision.size_or("num_hidden_layers", 12)?;
    let tile = vision.size_or("image_size", 224)?;
    let patch = vision.size_or("patch_size", 32)?;
    let merged = config.size_or("scale_factor", 2)?;
    let text_width = text.size("hidden_size")?;

    let mut plan = Plan::new(checkpoint);
    plan.architecture("clip");
    plan.set("projector_type", MODEL_TYPE);
    plan.set("has_vision_encoder", true);
    plan.set("use_gelu", true);
    plan.set(
        "vision.attention.layer_norm_epsilon",
        vision.get("layer_norm_eps")?.unwrap_or(1e-6f32),
    );
    plan.set_size("vision.attention.head_count", vision.size_or("num_attention_heads", 16)?);
    plan.set_size("vision.embedding_length", width);
    plan.set_size("vision.feed_forward_length", inner);
    plan.set_size("vision.block_count", layers);
    plan.set_size("vision.image_size", tile);
    plan.set_size("vision.patch_size", patch);
    plan.set_size("vision.projection_dim", text_width);
    plan.set_size("vision.projector.scale_factor", merged);
    describe_scaling(&Settings::required(folder, PREPROCESSOR_CONFIG)?, tile, &mut plan)?;

    let patches = format!("{VISION}embeddings.patch_embedding");
    let positions = format!("{VISION}embeddings.position_embedding.weight");
    for (name, source, shape) in [
        ("v.patch_embd.weight", format!("{patches}.weight"), &[width, 3, patch, patch][..]),
        ("v.patch_embd.bias", format!("{patches}.bias"), &[width]),
        ("v.position_embd.weight", positions, &[(tile / patch).pow(2), width]),
    ] {
        let values = plan.read(&source, shape)?;
        plan.values(name, shape, values);
    }
    for layer in 0..layers {
        for (name, source, shape) in [
            ("ln1", "layer_norm1", &[width][..]),
            ("attn_q", "self_attn.q_proj", &[width, width]),
            ("attn_k", "self_attn.k_proj", &[width, width]),
            ("attn_v", "self_attn.v_proj", &[width, width]),
            ("attn_out", "self_attn.out_proj", &[width, width]),
            ("ln2", "layer_norm2", &[width]),
            ("ffn_up", "mlp.fc1", &[inner, width]),
            ("ffn_down", "mlp.fc2", &[width, inner]),
        ] {
            let source = format!("{VISION}encoder.layers.{layer}.{source}");
            add_with_bias(&mut plan, &format!("v.blk.{layer}.{name}"), &source, shape)?;
        }
    }
    add_with_bias(&mut plan, "v.post_ln", &format!("{VISION}post_layernorm"), &[width])?;
    let projection = format!("{CONNECTOR}modality_projection.proj.weight");
    let shape = [text_width, width.saturating_mul(merged * merged)];
    plan.matrix("mm.model.fc.weight", &projection, &shape, Rows::Same)?;
    plan.check_complete().map(|()| plan)
}

/// The engine always scales a picture, cuts it into tiles, and adds the whole as one more.
fn describe_scaling(settings: &Settings, tile: usize, plan: &mut Plan) -> Result<()> {
    for step in ["do_resize", "do_image_splitting", "do_rescale", "do_normalize"] {
        settings.only(step, true)?;
    }
    settings.only("resample", LANCZOS)?;
    let longest_edge =
        |key| settings.section(key)?.ok_or_else(|| settings.unsupported(key))?.size("longest_edge");
    if longest_edge("max_image_size")? != tile {
        return Err(settings.unsupported("max_image_size"));
    }
    if longest_edge("size")? <= tile {
        return Err(settings.unsupported("size"));
    }
    plan.set_size("vision.preproc_image_size", longest_edge("size")?);
    for key in ["image_mean", "image_std"] {
        let channels: [f32; 3] = settings.need(key)?;
        plan.set(&format!("vision.{key}"), Value::from_iter(channels));
    }
    Ok(())
}

/// A norm or a matrix.
fn add_with_bias(plan: &mut Plan, name: &str, source: &str, shape: &[usize]) -> Result<()> {
    let (weights, source_weights) = (format!("{name}.weight"), format!("{source}.weight"));
    match *shape {
        [length] => plan.vector(&weights, &source_weights, length, Rows::Same)?,
        _ => plan.matrix(&weights, &source_weights, shape, Rows::Same)?,
    }
    plan.vector(&format!("{name}.bias"), &format!("{source}.bias"), shape[0], Rows::Same)
}
