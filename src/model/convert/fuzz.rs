//! A safetensors folder, through a whole conversion. One part is a whole file of weights. Four are
//! that file's header, which gets its length and data, and three files of settings.

use std::fs::{self, File};
use std::path::Path;

use anyhow::Result;
use serde_json::{Map, Value, json};
use tempfile::TempDir;

use super::{CONFIG, Checkpoint, Settings, TOKENIZER, TOKENIZER_CONFIG, WEIGHTS, plan};
use crate::model::gguf::Gguf;

/// Enough for every seed.
const DATA_BYTES: usize = 1024;

thread_local! {
    static FOLDER: TempDir = TempDir::new_in("/dev/shm").or_else(|_| TempDir::new()).unwrap();
}

type Tensors<'a> = &'a [(&'a str, &'a [usize])];

#[rustfmt::skip]
const ATTENTION: Tensors = &[
    ("input_layernorm.weight", &[2]), ("post_attention_layernorm.weight", &[2]),
    ("self_attn.q_proj.weight", &[2, 2]), ("self_attn.k_proj.weight", &[2, 2]),
    ("self_attn.v_proj.weight", &[2, 2]), ("self_attn.o_proj.weight", &[2, 2]),
    ("self_attn.q_proj.bias", &[2]),
];
#[rustfmt::skip]
const DENSE: Tensors = &[
    ("mlp.gate_proj.weight", &[1, 2]), ("mlp.up_proj.weight", &[1, 2]),
    ("mlp.down_proj.weight", &[2, 1]),
];
#[rustfmt::skip]
const EXPERTS: Tensors = &[
    ("shared_mlp.input_linear.weight", &[2, 2]), ("shared_mlp.output_linear.weight", &[2, 1]),
    ("block_sparse_moe.input_linear.weight", &[2, 2, 2]),
    ("block_sparse_moe.output_linear.weight", &[2, 2, 1]),
    ("block_sparse_moe.router.layer.weight", &[2, 2]),
];
#[rustfmt::skip]
const MAMBA: Tensors = &[
    ("norm.weight", &[2]), ("mixer.in_proj.weight", &[11, 2]), ("mixer.out_proj.weight", &[2, 4]),
    ("mixer.conv1d.weight", &[6, 1, 4]), ("mixer.A_log", &[1]), ("mixer.dt_bias", &[1]),
    ("mixer.D", &[1]), ("mixer.norm.weight", &[4]),
];

fn header(root: &str, [embedding, norm]: [&str; 2], layer: &[Tensors]) -> Vec<u8> {
    let outer = [(embedding, &[4, 2][..]), (norm, &[2])];
    let outer = outer.map(|(name, shape)| (format!("{root}.{name}.weight"), shape));
    let inner = layer.concat().into_iter();
    let inner = inner.map(|(name, shape)| (format!("{root}.layers.0.{name}"), shape));
    let types = [("F32", 4), ("F16", 2), ("BF16", 2)].into_iter().cycle();
    let (mut header, mut end) = (Map::new(), 0);
    for ((name, shape), (dtype, width)) in outer.into_iter().chain(inner).zip(types) {
        let start = end;
        end += shape.iter().product::<usize>() * width;
        header.insert(name, json!({"dtype": dtype, "shape": shape, "data_offsets": [start, end]}));
    }
    Value::from(header).to_string().into()
}

pub fn seeds() -> Vec<Vec<Vec<u8>>> {
    let transformer = |rest| header("model", ["embed_tokens", "norm"], &[ATTENTION, rest]);
    let mamba = header("backbone", ["embeddings", "norm_f"], &[MAMBA]);
    let llama3 = json!({"rope_type": "llama3", "factor": 8, "low_freq_factor": 1,
        "high_freq_factor": 4, "original_max_position_embeddings": 8});
    let yarn = json!({"type": "yarn", "factor": 2});
    #[rustfmt::skip]
    let models = [
        (transformer(DENSE), json!({"model_type": "llama", "rope_scaling": llama3, "head_dim": 2})),
        (transformer(DENSE), json!({"model_type": "qwen2", "rope_parameters": yarn})),
        (transformer(EXPERTS), json!({"model_type": "granitemoehybrid", "num_local_experts": 2,
            "layer_types": ["attention"], "shared_intermediate_size": 1})),
        (mamba.clone(), json!({"model_type": "mamba2", "num_heads": 1, "n_groups": 1,
            "state_size": 1, "time_step_limit": [0, null]})),
    ];
    let common = json!({"hidden_size": 2, "num_hidden_layers": 1, "vocab_size": 4, "bos_token_id": 0,
        "num_attention_heads": 1, "intermediate_size": 1, "max_position_embeddings": 16,
        "eos_token_id": [3]});
    let splittings = [
        (false, json!({"type": "ByteLevel", "add_prefix_space": false})),
        (true, json!({"type": "Metaspace", "replacement": "▁", "split": false})),
    ];
    let options = json!({"eos_token": {"content": "</s>"}, "chat_template": "{{ messages }}"});

    let mut seeds = vec![vec![weights(&mamba)]];
    for ((header, mut config), (pieces, step)) in models.into_iter().zip(splittings.iter().cycle())
    {
        config.as_object_mut().unwrap().extend(common.as_object().unwrap().clone());
        let tokenizer = json!({
            "added_tokens": [{"id": 3, "content": "</s>", "special": true}],
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": [step]},
            "post_processor": {"single": [{"SpecialToken": {"id": "a"}}, {}]},
            "model": {"vocab": {"a": 0, "aa": 1}, "merges": ["a a"], "byte_fallback": pieces},
        });
        let settings = [&config, &tokenizer, &options].map(|file| file.to_string().into_bytes());
        seeds.push([header].into_iter().chain(settings).collect());
    }
    seeds
}

fn weights(header: &[u8]) -> Vec<u8> {
    [&(header.len() as u64).to_le_bytes(), header, &[0x3c; DATA_BYTES]].concat()
}

pub fn run(parts: &[&[u8]]) -> bool {
    let (file, settings) = match parts {
        [file] => (file.to_vec(), &[][..]),
        [header, settings @ ..] if settings.len() == 3 => (weights(header), settings),
        _ => return false,
    };
    FOLDER.with(|folder| convert(folder.path(), &file, settings).is_ok())
}

fn convert(folder: &Path, file: &[u8], settings: &[&[u8]]) -> Result<()> {
    fs::write(folder.join(WEIGHTS), file).unwrap();
    let checkpoint = Checkpoint::open(folder, &[WEIGHTS.into()])?;
    for tensor in checkpoint.tensors.values().filter(|tensor| !tensor.shape.contains(&0)) {
        let mut values = vec![0.0; tensor.shape.iter().product()];
        if let Err(error) = tensor.read(0, &mut values) {
            assert!(!error.is::<std::io::Error>(), "a tensor lies past the end of its file");
        }
    }
    if settings.is_empty() {
        return Ok(());
    }
    for (name, contents) in [CONFIG, TOKENIZER, TOKENIZER_CONFIG].into_iter().zip(settings) {
        fs::write(folder.join(name), contents).unwrap();
    }
    let plan = plan(folder, &Settings::required(folder, CONFIG)?, &checkpoint)?;
    let path = folder.join("converted.gguf");
    plan.write(&File::create(&path).unwrap())?;
    assert!(Gguf::open(&path).unwrap().first().metadata == plan.metadata);
    Ok(())
}
