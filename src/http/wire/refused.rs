//! Parameters of OpenAI, SGLang, vLLM and llama-server that would change a reply and that this
//! server cannot honour. Each is refused by name, unless its value asks for nothing.

use serde_json::Value;

use crate::http::error::{ApiError, ApiResult};

pub struct Refusal {
    fields: &'static [&'static str],
    /// The value, as JSON, that asks for what happens anyway.
    neutral: &'static str,
    way_out: &'static str,
}

const fn refuse(
    fields: &'static [&'static str],
    neutral: &'static str,
    way_out: &'static str,
) -> Refusal {
    Refusal { fields, neutral, way_out }
}

const LEAVE_OUT: &str = "leave it out";

pub const GENERATION: &[Refusal] = &[
    refuse(&["best_of"], "1", "use `n`, and choose among the replies"),
    refuse(
        &["echo", "prompt_logprobs", "token_ids_logprob"],
        "false",
        "only generated tokens are reported",
    ),
    refuse(
        &["image_data", "video_data", "audio_data", "audio", "input_embeds", "prompt_embeds"],
        "null",
        "send text",
    ),
    refuse(&["modalities"], "[\"text\"]", "only text is generated"),
    refuse(&["lora_path", "lora"], "null", "merge the adapter into the model and serve that"),
    refuse(&["functions", "function_call"], "null", "use `tools` and `tool_choice`"),
    refuse(&["web_search_options"], "null", "only function tools can be called"),
    refuse(
        &["regex", "ebnf", "grammar", "structural_tag", "structured_outputs"],
        "null",
        "use a JSON schema",
    ),
    refuse(
        &["guided_json", "guided_regex", "guided_choice", "guided_grammar"],
        "null",
        "use `response_format`",
    ),
    refuse(&["stop_regex"], "null", "use `stop`"),
    refuse(
        &["min_tokens", "min_new_tokens"],
        "0",
        "use `ignore_eos` for a reply of a fixed length",
    ),
    refuse(
        &["no_stop_trim", "include_stop_str_in_output"],
        "false",
        "a stop string is never part of a reply",
    ),
    refuse(&["skip_special_tokens"], "true", "detokenize `output_ids` to see control tokens"),
    refuse(&["separate_reasoning"], "true", "use /tokenize_chat and /generate"),
    refuse(&["chat_template"], "null", "launch with --chat-template"),
    refuse(&["session_params"], "null", "use `conversation_id` with `history: \"append\"`"),
    refuse(
        &["custom_logit_processor", "allowed_token_ids", "bad_words"],
        "null",
        "use `logit_bias`",
    ),
    refuse(
        &["return_hidden_states", "return_routed_experts", "use_beam_search"],
        "false",
        LEAVE_OUT,
    ),
    refuse(&["truncate_prompt_tokens"], "null", "shorten the prompt"),
];

/// For the routes of generation other than chat.
pub const NEW_REPLY: &[Refusal] = &[
    refuse(&["add_generation_prompt"], "true", "use /tokenize_chat and /generate"),
    refuse(&["continue_final_message"], "false", "send the chat to /v1/chat/completions"),
];

pub const NO_SUFFIX: &[Refusal] =
    &[refuse(&["suffix"], "null", "send the text to /v1/completions")];

pub const ONE_CHOICE: &[Refusal] =
    &[refuse(&["n"], "1", "send one request for each choice; they share the prompt's state")];

pub const NO_TRUNCATION: &[Refusal] =
    &[refuse(&["truncation"], "\"disabled\"", "shorten the prompt, or send it as a chat")];

pub const RESPONSES: &[Refusal] = &[
    refuse(&["background"], "false", "stream the response instead"),
    refuse(&["prompt"], "null", "send `instructions` and `input`"),
];

pub const MESSAGES: &[Refusal] = &[
    refuse(&["mcp_servers", "container"], "null", "run the tools in the client"),
    refuse(&["compaction"], "null", "ask the model for a summary in a message"),
];

pub const RETRIEVE: &[Refusal] =
    &[refuse(&["stream"], "false", "repeat the request with its `Idempotency-Key`")];

pub const EMBEDDINGS: &[Refusal] =
    &[refuse(&["dimensions"], "null", "an embedding has the model's own width")];

pub const RESTORE: &[Refusal] =
    &[refuse(&["stream"], "false", "restore alone, then stream the next turn")];

/// Looks at the top level, and in `sampling_params`.
pub fn check(fields: &Value, refusals: &[Refusal]) -> ApiResult<()> {
    for (prefix, object) in [("", fields), ("sampling_params.", &fields["sampling_params"])] {
        for refusal in refusals {
            let asks = |field: &&&str| {
                object.get(**field).is_some_and(|value| !is_neutral(value, refusal.neutral))
            };
            if let Some(field) = refusal.fields.iter().find(asks) {
                return Err(ApiError::refused(&format!("{prefix}{field}"), refusal.way_out));
            }
        }
    }
    Ok(())
}

fn is_neutral(value: &Value, neutral: &str) -> bool {
    match value {
        Value::Null => true,
        Value::String(text) if text.is_empty() || text.eq_ignore_ascii_case(neutral) => true,
        Value::Array(items) if items.is_empty() => true,
        Value::Number(number) => number.as_f64() == neutral.parse().ok(),
        other => serde_json::from_str::<Value>(neutral).is_ok_and(|neutral| neutral == *other),
    }
}
