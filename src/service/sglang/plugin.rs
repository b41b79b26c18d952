//! Hands our plug-in to SGLang, and reads what that reports. `plugin/` has its Python.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::{env, fs, io};

use serde::Deserialize;
use serde_json::{Map, Value};

use crate::domain::{Digest, Token};

const NAME: &str = "snapserve";
/// Python finds a plug-in by the metadata beside it, so nothing has to be installed.
const FILES: [(&str, &str); 6] = [
    ("snapserve_plugin/__init__.py", include_str!("plugin/__init__.py")),
    ("snapserve_plugin/cache.py", include_str!("plugin/cache.py")),
    ("snapserve_plugin/channel.py", include_str!("plugin/channel.py")),
    ("snapserve_plugin/model.py", include_str!("plugin/model.py")),
    ("snapserve_plugin-0.dist-info/METADATA", "Name: snapserve-plugin\nVersion: 0\n"),
    (
        "snapserve_plugin-0.dist-info/entry_points.txt",
        "[sglang.srt.plugins]\nsnapserve = snapserve_plugin:register\n",
    ),
];

/// What the plug-in has found in one SGLang.
#[derive(Default, Deserialize, PartialEq)]
pub struct Findings {
    /// Without it there are no conversations.
    pub model: Option<ModelReport>,
    /// Without it conversations keep only their messages.
    pub state: Option<StateReport>,
    /// Why either is absent.
    #[serde(default)]
    pub obstacle: String,
}

#[derive(Deserialize, PartialEq)]
pub struct ModelReport {
    /// In hex, for each token.
    pub spellings: Vec<String>,
    /// Tokens that the tokenizer finds by their text.
    pub added: Vec<Token>,
    pub controls: Vec<Token>,
    pub ends: Vec<Token>,
    pub bos: String,
    pub eos: String,
    pub adds_bos: bool,
    pub chat_template: Option<String>,
    /// With the names of `generation_config.json`.
    pub sampling: Map<String, Value>,
}

#[derive(Deserialize, PartialEq)]
pub struct StateReport {
    #[serde(deserialize_with = "digest")]
    pub weights: Digest,
    pub cache_type: String,
    pub layout: String,
    /// SGLang holds prefixes only in multiples of this.
    pub page_tokens: u32,
    /// Torch's name for each plane's kind of number, and its bytes.
    pub row_planes: Vec<(String, usize)>,
    pub checkpoint_planes: Vec<(String, usize)>,
}

pub fn total_bytes(planes: &[(String, usize)]) -> usize {
    planes.iter().map(|(_, bytes)| bytes).sum()
}

fn digest<'de, D: serde::Deserializer<'de>>(hex: D) -> Result<Digest, D::Error> {
    String::deserialize(hex)?.parse().map_err(serde::de::Error::custom)
}

/// Writes the plug-in into SGLang's private folder, and gives the variables by which it is loaded.
pub fn install(folder: &Path) -> io::Result<Vec<(OsString, OsString)>> {
    for (name, text) in FILES {
        let path = folder.join(name);
        fs::create_dir_all(path.parent().expect("it is inside the folder"))?;
        fs::write(path, text)?;
    }
    let set = |name| env::var_os(name).filter(|value| !value.is_empty());
    let mut search_path = OsString::from(folder);
    if let Some(inherited) = set("PYTHONPATH") {
        search_path.extend([":".into(), inherited]);
    }
    let mut variables = vec![("PYTHONPATH".into(), search_path)];
    if let Some(mut allowed) = set("SGLANG_PLUGINS") {
        allowed.push(format!(",{NAME}"));
        variables.push(("SGLANG_PLUGINS".into(), allowed));
    }
    Ok(variables)
}

pub fn socket(folder: &Path) -> PathBuf {
    folder.join("socket")
}

impl Findings {
    pub fn nothing(obstacle: impl Into<String>) -> Self {
        Self { obstacle: obstacle.into(), ..Self::default() }
    }

    /// To be called once SGLang is ready.
    pub fn read(folder: &Path) -> Self {
        let Ok(report) = fs::read(folder.join("report.json")) else {
            return Self::nothing("this worker did not load it");
        };
        let unreadable = |error| Self::nothing(format!("its report cannot be read: {error}"));
        serde_json::from_slice(&report).unwrap_or_else(unreadable)
    }
}
