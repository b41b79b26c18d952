//! Attention layers and their rotary positions.

use std::f64::consts::TAU;

use anyhow::Result;

use super::architecture::{Family, Layer};
use super::plan::{Plan, Rows};
use super::settings::Settings;

/// Far above any real head. Its frequencies are computed before the weights can vouch for its size.
const MAX_HEAD: usize = 1 << 14;

pub struct Attention {
    family: Family,
    heads: usize,
    pub key_heads: usize,
    head: usize,
}

impl Attention {
    pub fn describe(family: Family, config: &Settings, plan: &mut Plan) -> Result<Self> {
        let heads = config.size("num_attention_heads")?;
        let key_heads = config.size_or("num_key_value_heads", heads)?;
        let head = config.size_or("head_dim", config.size("hidden_size")? / heads)?;
        if head % 2 == 1 || head > MAX_HEAD {
            return Err(config.unsupported("head_dim"));
        }
        plan.set_size("attention.head_count", heads);
        plan.set_size("attention.head_count_kv", key_heads);
        for key in ["attention.key_length", "attention.value_length", "rope.dimension_count"] {
            plan.set_size(key, head);
        }

        let mut context = rotary(family, head, config, plan)?;
        // The engine runs these architectures without a window, which is the same model for as
        // long as the conversation fits inside it.
        let windowed = match family {
            Family::Llama => config.need::<String>("model_type")? == "mistral",
            _ => config.get("use_sliding_window")? == Some(true),
        };
        if windowed {
            context = context.min(config.size_or("sliding_window", context)?);
        }
        plan.set_size("context_length", context);
        Ok(Self { family, heads, key_heads, head })
    }

    pub fn add(&self, layer: &mut Layer) -> Result<()> {
        let (width, head) = (layer.width, self.head);
        let (queries, keys) = (self.heads * head, self.key_heads * head);
        // For Qwen the engine rotates halves, as transformers does for all.
        let qwen = matches!(self.family, Family::Qwen2 | Family::Qwen3);
        let rotated = if qwen { Rows::Same } else { Rows::Paired { head } };
        layer.linear("attn_q", "self_attn.q_proj", [queries, width], rotated)?;
        layer.linear("attn_k", "self_attn.k_proj", [keys, width], rotated)?;
        layer.linear("attn_v", "self_attn.v_proj", [keys, width], Rows::Same)?;
        if qwen {
            layer.matrix("attn_output", "self_attn.o_proj", &[width, queries], Rows::Same)?;
        } else {
            layer.linear("attn_output", "self_attn.o_proj", [width, queries], Rows::Same)?;
        }
        if self.family == Family::Qwen3 {
            layer.norm("attn_q_norm", "self_attn.q_norm", head)?;
            layer.norm("attn_k_norm", "self_attn.k_norm", head)?;
        }
        Ok(())
    }
}

/// Describes the rotary positions, and returns how many the model has.
fn rotary(family: Family, head: usize, config: &Settings, plan: &mut Plan) -> Result<usize> {
    let context = config.size("max_position_embeddings")?;
    // transformers 4 wrote `rope_scaling` beside `rope_theta`; 5 writes one section for both.
    let section = config.section("rope_scaling")?.or(config.section("rope_parameters")?);
    let rope = section.as_ref().unwrap_or(config);
    let base: f64 = rope.get("rope_theta")?.or(config.get("rope_theta")?).unwrap_or(10_000.0);
    plan.set("rope.freq_base", base as f32);
    config.only("partial_rotary_factor", 1.0)?;
    rope.only("partial_rotary_factor", 1.0)?;

    let key = if rope.get::<String>("rope_type")?.is_some() { "rope_type" } else { "type" };
    match rope.get::<String>(key)?.as_deref() {
        None | Some("default") => {}
        Some("linear") => {
            plan.set("rope.scaling.type", "linear");
            plan.set("rope.scaling.factor", rope.need::<f32>("factor")?);
        }
        Some("llama3") if family == Family::Llama => {
            plan.values("rope_freqs.weight", &[head / 2], llama3_divisors(head, base, rope)?);
        }
        Some("yarn") => {
            rope.only("beta_fast", 32.0)?;
            rope.only("beta_slow", 1.0)?;
            rope.only("truncate", true)?;
            for key in ["attention_factor", "mscale", "mscale_all_dim"] {
                if rope.get::<f32>(key)?.is_some() {
                    return Err(rope.unsupported(key));
                }
            }
            let factor: f32 = rope.need("factor")?;
            let original = rope.size_or("original_max_position_embeddings", context)?;
            plan.set("rope.scaling.type", "yarn");
            plan.set("rope.scaling.factor", factor);
            plan.set_size("rope.scaling.original_context_length", original);
            return Ok(context.max((original as f32 * factor) as usize));
        }
        Some(_) => return Err(rope.unsupported(key)),
    }
    Ok(context)
}

/// Llama 3 slows its long waves by `factor`, keeps its short ones, and blends those in between.
fn llama3_divisors(head: usize, base: f64, rope: &Settings) -> Result<Vec<f32>> {
    let factor: f64 = rope.need("factor")?;
    let (low, high): (f64, f64) = (rope.need("low_freq_factor")?, rope.need("high_freq_factor")?);
    let original = rope.size("original_max_position_embeddings")? as f64;
    let divisor = |pair: usize| {
        let turns = original / (TAU * base.powf(2.0 * pair as f64 / head as f64));
        let kept = ((turns - low) / (high - low)).clamp(0.0, 1.0);
        (1.0 / (kept + (1.0 - kept) / factor)) as f32
    };
    Ok((0..head / 2).map(divisor).collect())
}
