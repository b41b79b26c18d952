//! Each family's layers, under transformers' names and under the engine's.

use anyhow::{Result, bail, ensure};

use super::USE_GGUF;
use super::attention::Attention;
use super::mamba::Mixer;
use super::plan::{Plan, Rows};
use super::settings::Settings;
use crate::model::gguf::{NOT_A_DECODER, is_encoder};

/// A recurrent model has no limit of its own, but the engine wants one.
const RECURRENT_CONTEXT: usize = 1 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Family {
    Llama,
    Qwen2,
    Qwen3,
    Mamba2,
    GraniteHybrid,
}

const MODEL_TYPES: [(&str, Family); 6] = [
    ("llama", Family::Llama),
    ("mistral", Family::Llama),
    ("qwen2", Family::Qwen2),
    ("qwen3", Family::Qwen3),
    ("mamba2", Family::Mamba2),
    ("granitemoehybrid", Family::GraniteHybrid),
];

impl Family {
    pub fn of(config: &Settings) -> Result<Self> {
        let model_type = config.get("model_type")?.unwrap_or("unknown".to_owned());
        let is_bidirectional = config.get("use_bidirectional_attention")? == Some(true)
            || config.get("is_causal")? == Some(false);
        ensure!(!is_encoder(&model_type) && !is_bidirectional, "it ({model_type}) {NOT_A_DECODER}");
        let Some(&(_, family)) = MODEL_TYPES.iter().find(|(name, _)| *name == model_type) else {
            bail!(
                "its model type is {model_type}, and only these are converted from safetensors: \
                 {}, {}; {USE_GGUF}",
                MODEL_TYPES.map(|(name, _)| name).join(", "),
                super::vision::MODEL_TYPE
            );
        };
        ensure!(
            config.section("quantization_config")?.is_none(),
            "its safetensors are quantised; use the unquantised model, or {USE_GGUF}"
        );
        config.only("hidden_act", "silu".to_owned())?;
        Ok(family)
    }

    pub fn describe(self, config: &Settings, plan: &mut Plan) -> Result<()> {
        let shape = Shape {
            width: config.size("hidden_size")?,
            layers: config.size("num_hidden_layers")?,
            vocabulary: config.size("vocab_size")?,
        };
        match self {
            Self::Llama => transformer("llama", self, shape, config, plan)?,
            Self::Qwen2 => transformer("qwen2", self, shape, config, plan)?,
            Self::Qwen3 => transformer("qwen3", self, shape, config, plan)?,
            Self::Mamba2 => mamba2(shape, config, plan)?,
            Self::GraniteHybrid => granite(shape, config, plan)?,
        }
        plan.set_size("embedding_length", shape.width);
        plan.set_size("block_count", shape.layers);
        plan.set_size("vocab_size", shape.vocabulary);

        let (embedding, norm, epsilon, default_epsilon) = match self {
            Self::Mamba2 => ("backbone.embeddings", "backbone.norm_f", "layer_norm_epsilon", 1e-5),
            _ => ("model.embed_tokens", "model.norm", "rms_norm_eps", 1e-6f32),
        };
        let epsilon = config.get(epsilon)?.unwrap_or(default_epsilon);
        plan.set("attention.layer_norm_rms_epsilon", epsilon);
        let table = [shape.vocabulary, shape.width];
        plan.matrix("token_embd.weight", &format!("{embedding}.weight"), &table, Rows::Same)?;
        plan.vector("output_norm.weight", &format!("{norm}.weight"), shape.width, Rows::Same)?;
        if plan.has("lm_head.weight") || config.get("tie_word_embeddings")? == Some(false) {
            plan.matrix("output.weight", "lm_head.weight", &table, Rows::Same)?;
        }
        plan.check_complete()
    }
}

#[derive(Clone, Copy)]
struct Shape {
    width: usize,
    layers: usize,
    vocabulary: usize,
}

/// One layer's part of a plan. Names are given without the layer's prefixes.
pub struct Layer<'p, 'a> {
    pub plan: &'p mut Plan<'a>,
    /// The model's hidden size.
    pub width: usize,
    root: &'static str,
    index: usize,
}

impl<'p, 'a> Layer<'p, 'a> {
    fn new(plan: &'p mut Plan<'a>, root: &'static str, shape: Shape, index: usize) -> Self {
        Self { plan, width: shape.width, root, index }
    }

    pub fn target(&self, name: &str) -> String {
        format!("blk.{}.{name}", self.index)
    }

    pub fn source(&self, name: &str) -> String {
        format!("{}.layers.{}.{name}", self.root, self.index)
    }

    pub fn matrix(&mut self, name: &str, source: &str, shape: &[usize], rows: Rows) -> Result<()> {
        let (name, source) = (self.target(name) + ".weight", self.source(source) + ".weight");
        self.plan.matrix(&name, &source, shape, rows)
    }

    /// A matrix with its bias, if it has one.
    pub fn linear(
        &mut self,
        name: &str,
        source: &str,
        shape: [usize; 2],
        rows: Rows,
    ) -> Result<()> {
        self.matrix(name, source, &shape, rows)?;
        let (name, source) = (self.target(name) + ".bias", self.source(source) + ".bias");
        if self.plan.has(&source) {
            self.plan.vector(&name, &source, shape[0], rows)?;
        }
        Ok(())
    }

    pub fn norm(&mut self, name: &str, source: &str, length: usize) -> Result<()> {
        let (name, source) = (self.target(name) + ".weight", self.source(source) + ".weight");
        self.plan.vector(&name, &source, length, Rows::Same)
    }

    /// Granite's feed-forward network, which stacks its gate on its up-projection.
    fn fused(&mut self, suffix: &str, source: &str, stack: &[usize], height: usize) -> Result<()> {
        let input = [stack, &[2 * height, self.width]].concat();
        for (name, second) in [("ffn_gate", false), ("ffn_up", true)] {
            let (name, source) = (format!("{name}{suffix}"), format!("{source}.input_linear"));
            self.matrix(&name, &source, &input, Rows::Half { height, second })?;
        }
        let (name, source) = (format!("ffn_down{suffix}"), format!("{source}.output_linear"));
        self.matrix(&name, &source, &[stack, &[self.width, height]].concat(), Rows::Same)
    }
}

fn transformer(
    name: &'static str,
    family: Family,
    shape: Shape,
    config: &Settings,
    plan: &mut Plan,
) -> Result<()> {
    plan.architecture(name);
    let attention = Attention::describe(family, config, plan)?;
    let (width, inner) = (shape.width, config.size("intermediate_size")?);
    plan.set_size("feed_forward_length", inner);
    for index in 0..shape.layers {
        let mut layer = Layer::new(plan, "model", shape, index);
        layer.norm("attn_norm", "input_layernorm", width)?;
        attention.add(&mut layer)?;
        layer.norm("ffn_norm", "post_attention_layernorm", width)?;
        layer.linear("ffn_gate", "mlp.gate_proj", [inner, width], Rows::Same)?;
        layer.linear("ffn_up", "mlp.up_proj", [inner, width], Rows::Same)?;
        layer.linear("ffn_down", "mlp.down_proj", [width, inner], Rows::Same)?;
    }
    Ok(())
}

fn mamba2(shape: Shape, config: &Settings, plan: &mut Plan) -> Result<()> {
    plan.architecture("mamba2");
    plan.set_size("context_length", RECURRENT_CONTEXT);
    plan.set_size("feed_forward_length", 0);
    plan.set_size("attention.head_count", 0);
    let mixer = Mixer {
        module: "mixer",
        inner: shape.width * config.size_or("expand", 2)?,
        heads: config.size_or("num_heads", 128)?,
        groups: config.size_or("n_groups", 8)?,
        state: config.size_or("state_size", 128)?,
        kernel: config.size_or("conv_kernel", 4)?,
    };
    mixer.describe(config, plan)?;
    for index in 0..shape.layers {
        let mut layer = Layer::new(plan, "backbone", shape, index);
        layer.norm("attn_norm", "norm", shape.width)?;
        mixer.add(&mut layer)?;
    }
    Ok(())
}

fn granite(shape: Shape, config: &Settings, plan: &mut Plan) -> Result<()> {
    let recurrent = granite_recurrent_layers(shape, config)?;
    let hybrid = recurrent.contains(&true);
    let experts = config.get("num_local_experts")?.unwrap_or(8);
    // Some models of this type have attention layers only.
    plan.architecture(match (hybrid, experts) {
        (true, _) => "granitehybrid",
        (false, 0) => "granite",
        (false, _) => "granitemoe",
    });
    for (key, setting) in [
        ("logit_scale", "logits_scaling"),
        ("residual_scale", "residual_multiplier"),
        ("embedding_scale", "embedding_multiplier"),
        ("attention.scale", "attention_multiplier"),
    ] {
        plan.set(key, config.get(setting)?.unwrap_or(1f32));
    }
    let attention = Attention::describe(Family::GraniteHybrid, config, plan)?;
    // The engine reads this key as "has rotary positions".
    let positions: Option<String> = config.get("position_embedding_type")?;
    plan.set("rope.scaling.finetuned", positions.as_deref() == Some("rope"));

    let mixer = Mixer {
        module: "mamba",
        inner: 2 * shape.width,
        heads: config.size_or("mamba_n_heads", 128)?,
        groups: config.size_or("mamba_n_groups", 1)?,
        state: config.size_or("mamba_d_state", 256)?,
        kernel: config.size_or("mamba_d_conv", 4)?,
    };
    if hybrid {
        config.only("mamba_expand", 2)?;
        mixer.describe(config, plan)?;
        // The engine knows a recurrent layer by its having no key heads.
        let heads = recurrent.iter().map(|&is| if is { 0 } else { attention.key_heads as u32 });
        plan.set("attention.head_count_kv", heads.collect::<crate::model::gguf::Value>());
    }

    let shared = config.size_or("shared_intermediate_size", 1024)?;
    let inner = if experts == 0 { shared } else { config.size("intermediate_size")? };
    plan.set_size("feed_forward_length", inner);
    if experts > 0 {
        plan.set_size("expert_count", experts);
        plan.set_size("expert_used_count", config.size_or("num_experts_per_tok", 2)?);
        plan.set_size("expert_shared_feed_forward_length", shared);
    }

    for (index, &is_recurrent) in recurrent.iter().enumerate() {
        let mut layer = Layer::new(plan, "model", shape, index);
        layer.norm("attn_norm", "input_layernorm", shape.width)?;
        if is_recurrent { mixer.add(&mut layer) } else { attention.add(&mut layer) }?;
        layer.norm("ffn_norm", "post_attention_layernorm", shape.width)?;
        if experts == 0 {
            layer.fused("", "shared_mlp", &[], shared)?;
            continue;
        }
        layer.fused("_shexp", "shared_mlp", &[], shared)?;
        layer.fused("_exps", "block_sparse_moe", &[experts], inner)?;
        // In F32, because a rounded score can pick another expert.
        let (source, size) = ("block_sparse_moe.router.layer.weight", [experts, shape.width]);
        let router = layer.plan.read(&layer.source(source), &size)?;
        layer.plan.values(&layer.target("ffn_gate_inp.weight"), &size, router);
    }
    Ok(())
}

fn granite_recurrent_layers(shape: Shape, config: &Settings) -> Result<Vec<bool>> {
    let kinds: Vec<String> = config.need("layer_types")?;
    let recurrent = kinds.iter().map(|kind| match kind.as_str() {
        "mamba" | "linear_attention" => Some(true),
        "attention" | "full_attention" => Some(false),
        _ => None,
    });
    recurrent
        .collect::<Option<Vec<_>>>()
        .filter(|layers| layers.len() == shape.layers && layers.contains(&false))
        .ok_or_else(|| config.unsupported("layer_types"))
}
