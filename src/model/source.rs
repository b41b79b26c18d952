//! What `--model-path` names. Anything on disk wins over a hub id of the same spelling.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};

use super::hub::ModelId;
use super::{convert, gguf};

pub enum Source {
    /// A GGUF file or a folder of safetensors.
    Local(PathBuf),
    Hub(ModelId),
}

impl Source {
    pub fn locate(text: &str) -> Result<Self> {
        let path = Path::new(text);
        match path.metadata() {
            Ok(found) if found.is_dir() => in_folder(path).map(Self::Local),
            Ok(found) if found.is_file() => Ok(Self::Local(path.into())),
            Ok(_) => bail!("the model path {text} is neither a file nor a folder"),
            Err(error) if error.kind() == ErrorKind::NotFound => {
                ModelId::parse(text).map(Self::Hub).with_context(|| {
                    format!(
                        "the model path {text} does not exist; give --model-path a .gguf file, a \
                         folder of safetensors or a hub id such as \
                         HuggingFaceTB/SmolLM2-135M-Instruct"
                    )
                })
            }
            Err(error) => Err(error).with_context(|| format!("cannot read the model path {text}")),
        }
    }
}

pub fn names_in(folder: &Path) -> Result<Vec<String>> {
    let entries =
        folder.read_dir().with_context(|| format!("cannot list {}", folder.display()))?.flatten();
    let mut names: Vec<_> = entries.flat_map(|entry| entry.file_name().into_string()).collect();
    names.sort();
    Ok(names)
}

/// The folder itself, unless all that it has to offer is GGUF.
fn in_folder(folder: &Path) -> Result<PathBuf> {
    let names = names_in(folder)?;
    if names.iter().any(|name| name == convert::WEIGHTS || name == convert::INDEX) {
        return Ok(folder.into());
    }
    match gguf::models_among(&names)[..] {
        [] => Ok(folder.into()),
        [only] => Ok(folder.join(only)),
        ref several => bail!(
            "{} holds several GGUF models; give --model-path one of them: {}",
            folder.display(),
            several.join(", ")
        ),
    }
}
