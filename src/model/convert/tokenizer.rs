//! The vocabulary, the special tokens and the chat template.

use std::collections::{HashMap, HashSet};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde_json::Value as Json;

use super::settings::{Settings, read_optional};
use super::splitting::Splitting;
use super::{
    CHAT_TEMPLATE, GENERATION_CONFIG, PREPROCESSOR_CONFIG, PROCESSOR_TEMPLATE, SPECIAL_TOKENS,
    TOKENIZER, TOKENIZER_CONFIG, USE_GGUF,
};
use crate::model::AddedTokens;
use crate::model::gguf::{Metadata, Value};

/// GGUF has no list of end tokens, but the engine ends a turn on each of these.
const END_KEYS: [&str; 6] = ["eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep"];

#[derive(Deserialize)]
struct Tokenizer {
    #[serde(default)]
    added_tokens: Vec<Added>,
    #[serde(default)]
    normalizer: Json,
    #[serde(default)]
    pre_tokenizer: Json,
    #[serde(default)]
    post_processor: Json,
    model: Bpe,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Added {
    id: u32,
    content: String,
    special: bool,
    lstrip: bool,
    rstrip: bool,
    single_word: bool,
}

#[derive(Deserialize)]
struct Bpe {
    vocab: HashMap<String, u32>,
    merges: Vec<Merge>,
    #[serde(default)]
    byte_fallback: bool,
    #[serde(default)]
    ignore_merges: bool,
    unk_token: Option<String>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Merge {
    Joined(String),
    Pair(String, String),
}

/// The discriminants are the engine's.
#[derive(Clone, Copy)]
enum Kind {
    Normal = 1,
    Control = 3,
    UserDefined = 4,
    Unused = 5,
    Byte = 6,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Spelling {
    Plain(String),
    Detailed { content: String },
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Ids {
    One(u32),
    Many(Vec<u32>),
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Templates {
    One(String),
    Named(Vec<NamedTemplate>),
}

#[derive(Deserialize)]
struct NamedTemplate {
    name: String,
    template: String,
}

pub fn check_present(folder: &Path) -> Result<()> {
    ensure!(
        folder.join(TOKENIZER).exists(),
        "it has no {TOKENIZER}; write one with transformers' \
         AutoTokenizer.from_pretrained(...).save_pretrained(...), or {USE_GGUF}"
    );
    Ok(())
}

pub fn describe(folder: &Path, config: &Settings, metadata: &mut Metadata) -> Result<()> {
    let text = read_optional(folder, TOKENIZER)?.unwrap_or_default();
    let tokenizer: Tokenizer = serde_json::from_str(&text).with_context(|| {
        format!("{TOKENIZER} is damaged or is no BPE tokenizer; download it again, or {USE_GGUF}")
    })?;
    let options = Settings::optional(folder, TOKENIZER_CONFIG)?;
    let mut set = |key: &str, value: Value| {
        metadata.insert(format!("tokenizer.ggml.{key}"), value);
    };

    let tokens = tokenizer.tokens(config.size("vocab_size")?)?;
    set("tokens", tokens.iter().map(|(text, _)| text.as_str()).collect());
    set("token_type", tokens.iter().map(|&(_, kind)| kind as i32).collect());
    let Tokenizer { normalizer, pre_tokenizer, model, .. } = &tokenizer;
    let merges = model.merges.iter().map(|merge| match merge {
        Merge::Joined(pair) => pair.clone(),
        Merge::Pair(left, right) => format!("{left} {right}"),
    });
    let merges: Vec<_> = merges.collect();
    match Splitting::recognise(normalizer, pre_tokenizer, model.byte_fallback, model.ignore_merges)?
    {
        Splitting::Bytes(name) => {
            set("model", "gpt2".into());
            set("pre", name.into());
            set("merges", merges.iter().map(String::as_str).collect());
        }
        Splitting::Pieces { space_prefix } => {
            set("model", "llama".into());
            set("add_space_prefix", space_prefix.into());
            set("scores", scores(&tokens, &merges).collect());
        }
    }

    let id_of = |text: &str| tokens.iter().position(|(token, _)| token == text).map(|id| id as u32);
    let special = Settings::optional(folder, SPECIAL_TOKENS)?;
    let named = |key: &str| -> Result<Option<u32>> {
        Ok(options.get(key)?.or(special.get(key)?).and_then(|spelling| {
            let (Spelling::Plain(content) | Spelling::Detailed { content }) = spelling;
            id_of(&content)
        }))
    };
    let generation = Settings::optional(folder, GENERATION_CONFIG)?;
    let ends = end_tokens(named("eos_token")?, generation.get("eos_token_id")?, config)?;
    for (key, &id) in END_KEYS.iter().zip(&ends) {
        set(&format!("{key}_token_id"), id.into());
    }
    // Always set, because the engine's default is an ordinary token.
    let (first, last) = added_around(&tokenizer.post_processor);
    let bos = first.and_then(id_of).or(named("bos_token")?).or(config.get("bos_token_id")?);
    set("bos_token_id", bos.unwrap_or(ends[0]).into());
    set("add_bos_token", options.get("add_bos_token")?.unwrap_or(first.is_some()).into());
    set("add_eos_token", options.get("add_eos_token")?.unwrap_or(last.is_some()).into());
    if let Some(id) = model.unk_token.as_deref().and_then(id_of) {
        set("unknown_token_id", id.into());
    }

    if let Some(template) = chat_template(folder, &options)? {
        metadata.insert("tokenizer.chat_template".into(), template.as_str().into());
    }
    Ok(())
}

impl Tokenizer {
    /// One entry for each row of the embedding table, which is often padded.
    fn tokens(&self, size: usize) -> Result<Vec<(String, Kind)>> {
        let mut tokens: Vec<_> = (0..size).map(|id| (format!("[PAD{id}]"), Kind::Unused)).collect();
        let mut place = |id: u32, text: &str, kind| {
            let slot = tokens.get_mut(id as usize).with_context(|| {
                format!(
                    "{TOKENIZER} has the token id {id} but the model has {size} tokens; the two \
                     are not from the same model"
                )
            })?;
            *slot = (text.to_owned(), kind);
            anyhow::Ok(())
        };
        for (text, &id) in &self.model.vocab {
            let is_byte = self.model.byte_fallback && text.len() == 6 && text.starts_with("<0x");
            place(id, text, if is_byte { Kind::Byte } else { Kind::Normal })?;
        }
        for added in &self.added_tokens {
            ensure!(
                !(added.lstrip || added.rstrip || added.single_word),
                "its token {:?} depends on the text around it, which cannot be reproduced; \
                 {USE_GGUF}",
                added.content
            );
            let kind = if added.special { Kind::Control } else { Kind::UserDefined };
            place(added.id, &added.content, kind)?;
        }
        // The engine aborts on a duplicate.
        let mut seen = HashSet::new();
        if let Some((text, _)) = tokens.iter().find(|(text, _)| !seen.insert(text)) {
            bail!("{TOKENIZER} gives the token {text:?} two ids; {USE_GGUF}");
        }
        Ok(tokens)
    }
}

/// The engine merges the pair whose result scores highest, so an earlier merge scores higher.
fn scores(tokens: &[(String, Kind)], merges: &[String]) -> impl Iterator<Item = f32> {
    let mut ranks = HashMap::new();
    for (rank, merge) in merges.iter().enumerate() {
        ranks.entry(merge.replacen(' ', "", 1)).or_insert(rank);
    }
    tokens.iter().map(move |(text, _)| -(*ranks.get(text).unwrap_or(&merges.len()) as f32))
}

/// The tokenizer's own end token first, because templates spell that one.
fn end_tokens(own: Option<u32>, listed: Option<Ids>, config: &Settings) -> Result<Vec<u32>> {
    let listed = match listed.or(config.get("eos_token_id")?) {
        Some(Ids::One(id)) => vec![id],
        Some(Ids::Many(ids)) => ids,
        None => Vec::new(),
    };
    let mut seen = HashSet::new();
    let ends: Vec<_> = own.into_iter().chain(listed).filter(|&id| seen.insert(id)).collect();
    ensure!(
        (1..=END_KEYS.len()).contains(&ends.len()),
        "it names {} end-of-turn tokens; list 1 to {} as eos_token_id in {GENERATION_CONFIG}",
        ends.len(),
        END_KEYS.len()
    );
    Ok(ends)
}

/// What the post-processor puts around a text, if it has a template. GGUF can say only "the start
/// token" and "the end token", which an embedding model's often are not.
pub fn added_tokens(folder: &Path) -> Result<Option<AddedTokens>> {
    #[derive(Deserialize)]
    struct Processing {
        #[serde(default)]
        post_processor: Json,
    }
    let text = read_optional(folder, TOKENIZER)?.unwrap_or_default();
    let Processing { post_processor } = serde_json::from_str(&text)?;
    let mut steps =
        post_processor["processors"].as_array().into_iter().flatten().chain([&post_processor]);
    let Some((step, template)) = steps.find_map(|step| Some((step, step["single"].as_array()?)))
    else {
        return Ok(None);
    };
    let ids = |parts: &[Json]| -> Result<Vec<u32>> {
        let names = parts.iter().filter_map(|part| part["SpecialToken"]["id"].as_str());
        let lists = names.map(|name| Vec::<u32>::deserialize(&step["special_tokens"][name]["ids"]));
        let lists = lists.collect::<Result<Vec<_>, _>>();
        Ok(lists
            .with_context(|| format!("{TOKENIZER} adds a token that it does not define"))?
            .concat())
    };
    let text_at = template.iter().position(|part| part["Sequence"].is_object()).unwrap_or(0);
    let (before, after) = template.split_at(text_at);
    Ok(Some(AddedTokens { before: ids(before)?, after: ids(after)? }))
}

/// The special tokens that the post-processor puts before and after a text.
fn added_around(processor: &Json) -> (Option<&str>, Option<&str>) {
    let mut steps = processor["processors"].as_array().into_iter().flatten().chain([processor]);
    match steps.find_map(|step| step["single"].as_array()).map(Vec::as_slice) {
        Some([first, .., last]) => {
            (first["SpecialToken"]["id"].as_str(), last["SpecialToken"]["id"].as_str())
        }
        _ => (None, None),
    }
}

fn chat_template(folder: &Path, options: &Settings) -> Result<Option<String>> {
    if let Some(template) = read_optional(folder, CHAT_TEMPLATE)? {
        return Ok(Some(template));
    }
    // A processor's own, which a model without pictures does not use.
    if folder.join(PREPROCESSOR_CONFIG).exists()
        && let Some(template) =
            Settings::optional(folder, PROCESSOR_TEMPLATE)?.get("chat_template")?
    {
        return Ok(Some(template));
    }
    Ok(match options.get("chat_template")? {
        Some(Templates::One(template)) => Some(template),
        Some(Templates::Named(all)) => {
            all.into_iter().find(|named| named.name == "default").map(|named| named.template)
        }
        None => None,
    })
}
