//! How a model's authors make one vector of a text. It is no part of the model's identity, and a
//! model whose way is not supported still generates.

use std::path::Path;

use serde_json::Value as Json;

use super::convert::read_optional;
use super::gguf::Gguf;
use crate::domain::{Error, ErrorKind, Pooling, Result};

const MODULES: &str = "modules.json";
const CONFIG: &str = "1_Pooling/config.json";

/// Where Sentence Transformers says it.
pub const FILES: [&str; 2] = [MODULES, CONFIG];

pub fn of_gguf(model: &Gguf) -> Result<Pooling> {
    let stated = model.first().metadata.get(&format!("{}.pooling_type", model.architecture));
    match stated.and_then(|kind| kind.as_unsigned()) {
        None | Some(0 | 3) => Ok(Pooling::Last),
        Some(1) => Ok(Pooling::Mean),
        Some(2) => Ok(Pooling::First),
        Some(_) => Err(unsupported("is a reranker")),
    }
}

pub fn of_folder(folder: &Path) -> Result<Pooling> {
    let read = |name| {
        let unreadable = || unsupported(&format!("has a {name} that cannot be read"));
        let text = read_optional(folder, name).map_err(|_| unreadable())?;
        text.map(|text| serde_json::from_str::<Json>(&text).map_err(|_| unreadable())).transpose()
    };
    let modules = read(MODULES)?.unwrap_or_default();
    let kinds =
        modules.as_array().into_iter().flatten().filter_map(|module| module["type"].as_str());
    let mut classes = kinds.filter_map(|kind| kind.rsplit('.').next());
    if let Some(other) =
        classes.find(|class| !["Transformer", "Pooling", "Normalize"].contains(class))
    {
        return Err(unsupported(&format!("has a module {other:.40?} in {MODULES}")));
    }
    let Some(Json::Object(config)) = read(CONFIG)? else { return Ok(Pooling::Last) };
    // Older versions write a switch for each mode, and newer ones its name.
    let switches = config.iter().filter(|(_, value)| **value == true);
    let switched = switches.filter_map(|(key, _)| key.strip_prefix("pooling_mode_"));
    let named = config.get("pooling_mode").and_then(Json::as_str);
    match Vec::from_iter(switched.chain(named))[..] {
        ["lasttoken"] => Ok(Pooling::Last),
        // Normalising takes out what the sum is divided by.
        ["mean" | "mean_tokens" | "mean_sqrt_len_tokens"] => Ok(Pooling::Mean),
        ["cls" | "cls_token"] => Ok(Pooling::First),
        _ => Err(unsupported(&format!("names a pooling mode in {CONFIG}"))),
    }
}

fn unsupported(what: &str) -> Error {
    ErrorKind::Unsupported.because(format!(
        "this model {what}, which is not supported; embed with one that pools by its last token, its \
         first, or their mean"
    ))
}
