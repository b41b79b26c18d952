//! Recognises how `tokenizer.json` cuts text before merging. The engine has a fixed list of ways,
//! known by name, and the wrong one gives other token ids without any error.

use anyhow::{Result, bail};
use serde_json::Value;

use super::USE_GGUF;

const LLAMA3: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const QWEN2: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const TEKKEN: &str = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Splitting {
    /// Byte-level BPE, with the engine's name for its pre-tokenizer.
    Bytes(&'static str),
    /// SentencePiece-style BPE, with or without a space before each stretch of text.
    Pieces { space_prefix: bool },
}

#[derive(PartialEq)]
enum Step<'a> {
    Digits,
    Pattern(&'a str),
    /// Bytes as characters, after GPT-2's own pattern or without it.
    Bytes {
        pattern: bool,
    },
    PrependSpace,
    MarkSpaces,
    Metaspace {
        always: bool,
    },
    /// The engine does not normalise, which matters only for text that is not already composed.
    Compose,
    Unknown,
}

impl Splitting {
    pub fn recognise(
        normalizer: &Value,
        pre_tokenizer: &Value,
        byte_fallback: bool,
        ignore_merges: bool,
    ) -> Result<Self> {
        use Step::*;
        const PLAIN_BYTES: Step = Bytes { pattern: false };

        let mut steps = Vec::new();
        flatten(normalizer, &mut steps);
        flatten(pre_tokenizer, &mut steps);
        steps.retain(|step| *step != Compose);
        Ok(match (&steps[..], byte_fallback, ignore_merges) {
            ([Bytes { pattern: true }], false, false) => Self::Bytes("gpt-2"),
            ([Digits, Bytes { pattern: true }], false, false) => Self::Bytes("smollm"),
            ([Pattern(LLAMA3), PLAIN_BYTES], false, true) => Self::Bytes("llama-bpe"),
            ([Pattern(LLAMA3), PLAIN_BYTES], false, false) => Self::Bytes("dbrx"),
            ([Pattern(QWEN2), PLAIN_BYTES], false, false) => Self::Bytes("qwen2"),
            ([Pattern(TEKKEN), PLAIN_BYTES], false, true) => Self::Bytes("tekken"),
            ([PrependSpace, MarkSpaces] | [Metaspace { always: true }], true, false) => {
                Self::Pieces { space_prefix: true }
            }
            // The engine prefixes every stretch or none. A chat starts with a special token, and
            // so gets no prefix from a tokenizer that prefixes only the start of the text.
            ([MarkSpaces] | [Metaspace { always: false }], true, false) => {
                Self::Pieces { space_prefix: false }
            }
            _ => bail!(
                "its tokenizer.json splits text in a way that cannot be reproduced (normalizer \
                 {normalizer}, pre-tokenizer {pre_tokenizer}); {USE_GGUF}"
            ),
        })
    }
}

fn flatten<'a>(node: &'a Value, steps: &mut Vec<Step<'a>>) {
    let Some(kind) = node["type"].as_str() else { return };
    let step = match kind {
        "Sequence" => {
            let children = node["normalizers"].as_array().or(node["pretokenizers"].as_array());
            return children.into_iter().flatten().for_each(|child| flatten(child, steps));
        }
        "NFC" => Step::Compose,
        "Digits" if node["individual_digits"] == true => Step::Digits,
        "ByteLevel" if node["add_prefix_space"] == false => {
            Step::Bytes { pattern: node["use_regex"] != false }
        }
        // Keeping only the matches is the same as isolating them: these patterns match everything.
        "Split"
            if node["behavior"] == "Isolated"
                || (node["behavior"] == "Removed" && node["invert"] == true) =>
        {
            node["pattern"]["Regex"].as_str().map_or(Step::Unknown, Step::Pattern)
        }
        "Prepend" if node["prepend"] == "▁" => Step::PrependSpace,
        "Replace" if node["pattern"]["String"] == " " && node["content"] == "▁" => {
            Step::MarkSpaces
        }
        "Metaspace" if node["replacement"] == "▁" && node["split"] == false => {
            Step::Metaspace { always: node["prepend_scheme"] == "always" }
        }
        _ => Step::Unknown,
    };
    steps.push(step);
}
