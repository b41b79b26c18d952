//! The models that tests serve. All but `SmolLm2` and `SmolVlm` are tiny, have random weights and a context of
//! 8,192 tokens, and are generated once for each version of the scripts that make them.

use std::fs::{self, File};
use std::path::PathBuf;
use std::sync::LazyLock;

use super::python::script_path;
use super::{dev_cache, python};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Model {
    Llama,
    /// `Llama`'s shape and tokenizer, with other weights.
    LlamaTwin,
    /// A Llama that also samples control characters and broken UTF-8. The others do not.
    Babbler,
    Qwen2,
    /// Its template has tools, and drops reasoning from history. The others' is plain ChatML.
    Qwen3,
    Mamba2,
    /// Granite 4: Mamba2 and attention layers.
    Hybrid,
    /// A `Hybrid` with `Qwen3`'s template.
    HybridAgent,
    /// A Gemma 3 GGUF file with a window of 64 tokens.
    SlidingWindow,
    /// Any other entry of `make_models.py`.
    Generated(&'static str),
    /// An entry of `architectures.py`. It has no end of turn to speak of, and a longer context.
    Architecture(&'static str),
    /// An entry of `seeing.py`: a folder with an `Architecture`'s file and a projector.
    Seeing(&'static str),
    /// A real model, from the hub.
    SmolLm2,
    /// A real model that sees.
    SmolVlm,
}

impl Model {
    /// One model for each kind of state.
    pub const KINDS: [Self; 3] = [Self::Llama, Self::Mamba2, Self::Hybrid];

    /// What `--model-path` takes.
    pub fn path(self) -> String {
        let name = match self {
            Self::Llama => "llama",
            Self::LlamaTwin => "llama-twin",
            Self::Babbler => "babbler",
            Self::Qwen2 => "qwen2",
            Self::Qwen3 => "qwen3",
            Self::Mamba2 => "mamba2",
            Self::Hybrid => "hybrid",
            Self::HybridAgent => "hybrid-agent",
            Self::SlidingWindow => "sliding-window.gguf",
            Self::Generated(name) => name,
            Self::Architecture(name) => return architecture(name).to_str().unwrap().into(),
            Self::Seeing(name) => return seeing(name).to_str().unwrap().into(),
            Self::SmolVlm => return "HuggingFaceTB/SmolVLM-256M-Instruct".into(),
            Self::SmolLm2 => return "HuggingFaceTB/SmolLM2-135M-Instruct".into(),
        };
        GENERATED.join(name).to_str().unwrap().into()
    }
}

static GENERATED: LazyLock<PathBuf> = LazyLock::new(|| {
    made_once(&["make_models.py", "tiny_tokenizers.py"], "", |folder| vec![folder])
});

fn architecture(name: &str) -> PathBuf {
    let arguments = |folder: PathBuf| vec![name.into(), folder.join("model.gguf")];
    made_once(&["architectures.py"], name, arguments).join("model.gguf")
}

fn seeing(name: &str) -> PathBuf {
    made_once(&["seeing.py", "architectures.py"], name, |folder| vec![name.into(), folder])
}

/// The folder that the first of these scripts fills, given the `arguments` for an empty one.
fn made_once(scripts: &[&str], name: &str, arguments: impl Fn(PathBuf) -> Vec<PathBuf>) -> PathBuf {
    let sources = scripts.iter().flat_map(|script| fs::read(script_path(script)).unwrap());
    let version = blake3::hash(&Vec::from_iter(sources.chain(name.bytes())));
    let all = dev_cache().join("models");
    let folder = all.join(&version.to_hex()[..16]);
    fs::create_dir_all(&all).unwrap();
    let lock = File::create(folder.with_extension("lock")).unwrap();
    lock.lock().unwrap();
    if !folder.exists() {
        let partial = tempfile::tempdir_in(&all).unwrap();
        let output = python(scripts[0]).args(arguments(partial.path().into())).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        fs::rename(partial.keep(), &folder).unwrap();
    }
    folder
}
