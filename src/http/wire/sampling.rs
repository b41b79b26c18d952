//! How a reply is sampled and where it ends, under OpenAI's names and SGLang's.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use utoipa::ToSchema;

use super::check::{at_most, ensure, json_at_most, required, within};
use crate::domain::{Sampling, Token, parse_json};
use crate::http::body::{TextOrList, TextOrObject};
use crate::http::error::{ApiError, ApiResult};
use crate::http::limits;
use crate::prompt::OutputFormat;
use crate::service::{Output, SamplingOverrides};

#[derive(Default, Deserialize, ToSchema)]
pub struct SamplingParams {
    /// Zero ingests the prompt and generates nothing, and -1 sets no limit.
    max_tokens: Option<i64>,
    /// OpenAI's newer name for `max_tokens`.
    max_completion_tokens: Option<i64>,
    /// SGLang's name for `max_tokens`.
    max_new_tokens: Option<i64>,
    /// Zero is greedy.
    #[schema(minimum = 0, maximum = 100)]
    temperature: Option<f32>,
    #[schema(minimum = 0, maximum = 1)]
    top_p: Option<f32>,
    /// -1 or 0 keeps every token.
    top_k: Option<i64>,
    #[schema(minimum = 0, maximum = 1)]
    min_p: Option<f32>,
    /// -2 to 2.
    frequency_penalty: Option<f32>,
    /// -2 to 2.
    presence_penalty: Option<f32>,
    #[schema(minimum = 0.01, maximum = 2)]
    repetition_penalty: Option<f32>,
    /// The same seed, state and prompt give the same reply. -1 is a random one.
    #[schema(value_type = Option<i64>)]
    seed: Option<i128>,
    /// SGLang's name for `seed`.
    #[schema(value_type = Option<i64>)]
    sampling_seed: Option<i128>,
    /// Token id to a bias from -100 to 100.
    logit_bias: Option<BTreeMap<String, f32>>,
    /// Text that ends the reply, and is no part of it.
    stop: Option<TextOrList<String>>,
    stop_token_ids: Option<Vec<u32>>,
    /// Go on past the end-of-turn token.
    ignore_eos: Option<bool>,
    response_format: Option<ResponseFormat>,
    /// SGLang's way to give a schema: an object, or that object as text.
    #[schema(value_type = Value, required = false)]
    json_schema: Option<TextOrObject<Map<String, Value>>>,
}

#[derive(Deserialize, ToSchema)]
struct ResponseFormat {
    r#type: FormatKind,
    json_schema: Option<NamedSchema>,
    /// Where llama-server's clients put the schema.
    schema: Option<Value>,
}

#[derive(Deserialize, ToSchema)]
struct NamedSchema {
    schema: Option<Value>,
}

#[derive(Clone, Copy, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum FormatKind {
    Text,
    JsonObject,
    JsonSchema,
}

impl FormatKind {
    /// `field` is where the schema belongs.
    pub fn with(self, field: &str, schema: Option<Value>) -> ApiResult<OutputFormat> {
        let schema = match (self, schema) {
            (Self::Text, _) => return Ok(OutputFormat::Text),
            (Self::JsonObject, None) => return Ok(OutputFormat::JsonObject),
            (_, schema) => required(field, schema)?,
        };
        ensure(schema.is_object(), field, "a JSON Schema must be an object")?;
        json_at_most(field, &schema, limits::SCHEMA_BYTES)?;
        Ok(OutputFormat::JsonSchema(schema))
    }
}

impl SamplingParams {
    pub fn output(self) -> ApiResult<Output> {
        self.output_limited(None)
    }

    /// `default` is the route's limit for a request that names none.
    pub fn output_limited(self, default: Option<u32>) -> ApiResult<Output> {
        let limits = [
            ("max_completion_tokens", self.max_completion_tokens),
            ("max_new_tokens", self.max_new_tokens),
            ("max_tokens", self.max_tokens),
        ];
        let max_tokens = match limits.into_iter().find(|(_, limit)| limit.is_some()) {
            Some((field, limit)) => {
                within(field, limit, -1..=u32::MAX.into())?.and_then(|it| it.try_into().ok())
            }
            None => default,
        };
        let top_k = within("top_k", self.top_k, -1..=u32::MAX.into())?;
        let sampling = SamplingOverrides {
            temperature: within("temperature", self.temperature, Sampling::TEMPERATURES)?,
            top_p: within("top_p", self.top_p, 0.0..=1.0)?,
            top_k: top_k.map(|count| count.try_into().unwrap_or(0)),
            min_p: within("min_p", self.min_p, 0.0..=1.0)?,
            frequency_penalty: within("frequency_penalty", self.frequency_penalty, -2.0..=2.0)?,
            presence_penalty: within("presence_penalty", self.presence_penalty, -2.0..=2.0)?,
            repetition_penalty: within(
                "repetition_penalty",
                self.repetition_penalty,
                Sampling::REPETITION_PENALTIES,
            )?,
        };
        let seed =
            within("seed", self.seed.or(self.sampling_seed), i64::MIN.into()..=u64::MAX.into())?;
        let stop_tokens = self.stop_token_ids.unwrap_or_default();
        at_most("stop_token_ids", stop_tokens.len(), limits::TOKEN_RULES, "tokens")?;
        Ok(Output {
            max_tokens,
            sampling,
            // Any other negative seed is a bit pattern like the rest.
            seed: seed.filter(|&seed| seed != -1).map(|seed| seed as u64),
            logit_bias: logit_bias(self.logit_bias.unwrap_or_default())?,
            stop: stop_strings("stop", self.stop.map(TextOrList::into_list).unwrap_or_default())?,
            stop_tokens,
            ignore_eos: self.ignore_eos.unwrap_or(false),
            format: format(self.response_format, self.json_schema)?,
            ..Output::default()
        })
    }
}

fn logit_bias(biases: BTreeMap<String, f32>) -> ApiResult<Vec<(Token, f32)>> {
    at_most("logit_bias", biases.len(), limits::TOKEN_RULES, "tokens")?;
    let entry = |(token, bias): (String, f32)| {
        within("logit_bias", Some(bias), -100.0..=100.0)?;
        let unparsed = |_| ApiError::invalid("logit_bias", "each key must be a token id");
        Ok((token.trim().parse().map_err(unparsed)?, bias))
    };
    biases.into_iter().map(entry).collect()
}

pub fn stop_strings(field: &str, mut stop: Vec<String>) -> ApiResult<Vec<String>> {
    // Forms send an empty one for none.
    stop.retain(|text| !text.is_empty());
    at_most(field, stop.len(), limits::STOP_STRINGS, "strings")?;
    let longest = stop.iter().map(String::len).max().unwrap_or(0);
    at_most(field, longest, limits::STOP_STRING_BYTES, "bytes")?;
    Ok(stop)
}

fn format(
    openai: Option<ResponseFormat>,
    sglang: Option<TextOrObject<Map<String, Value>>>,
) -> ApiResult<OutputFormat> {
    let both = openai.is_some() && sglang.is_some();
    ensure(!both, "json_schema", "give this or `response_format`, not both")?;
    let schema = match (openai, sglang) {
        (None, None) => return Ok(OutputFormat::Text),
        (Some(format), _) => {
            let schema = format.json_schema.and_then(|named| named.schema).or(format.schema);
            return format.r#type.with("response_format.json_schema.schema", schema);
        }
        (None, Some(TextOrObject::Object(schema))) => schema.into(),
        (None, Some(TextOrObject::Text(text))) => {
            at_most("json_schema", text.len(), limits::SCHEMA_BYTES, "bytes")?;
            parse_json(&text).map_err(|error| {
                ApiError::invalid("json_schema", format_args!("not valid JSON: {error}"))
            })?
        }
    };
    FormatKind::JsonSchema.with("json_schema", Some(schema))
}

#[derive(Deserialize, ToSchema)]
pub struct ChoicesField {
    /// How many replies. The prompt is computed once, and the first is the conversation's turn.
    #[schema(minimum = 1, maximum = 128, default = 1)]
    n: Option<u32>,
}

impl ChoicesField {
    pub fn others(&self) -> ApiResult<u32> {
        Ok(within("n", self.n, 1..=limits::CHOICES)?.map_or(0, |n| n - 1))
    }
}

#[derive(Deserialize, ToSchema)]
pub struct TruncationField {
    /// `auto` leaves the oldest turns out of a prompt that would not fit. What is stored stays whole.
    truncation: Option<Truncation>,
}

#[derive(Clone, Copy, Default, PartialEq, Deserialize, Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Truncation {
    Auto,
    #[default]
    Disabled,
}

impl TruncationField {
    pub fn is_auto(&self) -> bool {
        self.truncation == Some(Truncation::Auto)
    }
}

#[derive(Deserialize, ToSchema)]
pub struct StreamFields {
    /// Answer with server-sent events.
    pub stream: Option<bool>,
    stream_options: Option<StreamOptions>,
}

#[derive(Deserialize, ToSchema)]
struct StreamOptions {
    /// End with a chunk that has `usage` and no choices.
    include_usage: Option<bool>,
}

impl StreamFields {
    pub fn include_usage(&self) -> bool {
        self.stream_options.as_ref().is_some_and(|options| options.include_usage == Some(true))
    }
}
