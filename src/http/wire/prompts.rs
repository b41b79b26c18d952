//! Prompts as text or token ids, one or several.

use serde::de::{Error, Unexpected};
use serde::{Deserialize, Deserializer, Serialize};
use serde_untagged::UntaggedEnumVisitor;
use utoipa::ToSchema;

use super::check::at_most;
use super::turn::TurnFields;
use crate::http::auth::Caller;
use crate::http::body::TextOrList;
use crate::http::error::{ApiError, ApiResult};
use crate::http::limits;
use crate::service::{GenerateRequest, Input, Output};

/// A token of the one prompt, or one of several prompts.
#[derive(Serialize, ToSchema)]
#[serde(untagged)]
pub enum PromptItem {
    Token(u32),
    Text(String),
    Tokens(Vec<u32>),
}

impl<'de> Deserialize<'de> for PromptItem {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        const EXPECTED: &str = "a token id, text or a list of token ids";
        let token = |id: i128| {
            let out_of_range = |_| Error::custom(format_args!("token id {id} is out of range"));
            id.try_into().map(Self::Token).map_err(out_of_range)
        };
        UntaggedEnumVisitor::new()
            .expecting(EXPECTED)
            .i128(token)
            .f64(|id| match id.fract() {
                0.0 => token((id as i64).into()),
                _ => Err(Error::invalid_type(Unexpected::Float(id), &EXPECTED)),
            })
            .string(|text| Ok(Self::Text(text.to_owned())))
            .seq(|ids| ids.deserialize().map(Self::Tokens))
            .deserialize(deserializer)
    }
}

/// Replies mirror their request: one for one, and a list for a list, even a list of one.
#[derive(Clone, Serialize, ToSchema)]
#[serde(untagged)]
pub enum Batch<T> {
    One(T),
    Many(Vec<T>),
}

impl<T> Batch<T> {
    pub fn as_slice(&self) -> &[T] {
        match self {
            Self::One(item) => std::slice::from_ref(item),
            Self::Many(items) => items,
        }
    }

    pub fn into_list(self) -> Vec<T> {
        match self {
            Self::One(item) => vec![item],
            Self::Many(items) => items,
        }
    }

    pub fn map<U>(self, change: impl Fn(T) -> U) -> Batch<U> {
        match self {
            Self::One(item) => Batch::One(change(item)),
            Self::Many(items) => Batch::Many(items.into_iter().map(change).collect()),
        }
    }

    /// One at a time, so that a batch never fills the queue and gives what single requests would.
    pub async fn run<U, E, F: Future<Output = Result<U, E>>>(
        self,
        run: impl Fn(T) -> F,
    ) -> Result<Batch<U>, E> {
        match self {
            Self::One(item) => run(item).await.map(Batch::One),
            Self::Many(items) => {
                let mut results = Vec::with_capacity(items.len());
                for item in items {
                    results.push(run(item).await?);
                }
                Ok(Batch::Many(results))
            }
        }
    }
}

impl Batch<Vec<u32>> {
    /// Token ids, or lists of them.
    pub fn of_ids(field: &str, items: Vec<PromptItem>) -> ApiResult<Self> {
        let mixed =
            || ApiError::invalid(field, "expected a list of token ids, or a list of such lists");
        if !matches!(items.first(), Some(PromptItem::Tokens(_))) {
            let id = |item| match item {
                PromptItem::Token(id) => Some(id),
                PromptItem::Text(id) => id.trim().parse().ok(),
                PromptItem::Tokens(_) => None,
            };
            return items
                .into_iter()
                .map(id)
                .collect::<Option<_>>()
                .map(Self::One)
                .ok_or_else(mixed);
        }
        at_most(field, items.len(), limits::BATCH, "lists")?;
        let list = |item| if let PromptItem::Tokens(ids) = item { Some(ids) } else { None };
        items.into_iter().map(list).collect::<Option<_>>().map(Self::Many).ok_or_else(mixed)
    }
}

impl Batch<String> {
    pub fn of_texts(field: &str, texts: TextOrList<String>) -> ApiResult<Self> {
        match texts {
            TextOrList::Text(text) => Ok(Self::One(text)),
            TextOrList::List(texts) => {
                at_most(field, texts.len(), limits::BATCH, "texts").map(|()| Self::Many(texts))
            }
        }
    }
}

impl Batch<Input> {
    /// OpenAI's `prompt` and `input`.
    pub fn of_prompt(field: &str, prompt: TextOrList<PromptItem>) -> ApiResult<Self> {
        let texts = match prompt {
            TextOrList::Text(text) => TextOrList::Text(text),
            TextOrList::List(items)
                if items.iter().all(|item| matches!(item, PromptItem::Text(_))) =>
            {
                let text = |item| if let PromptItem::Text(text) = item { Some(text) } else { None };
                TextOrList::List(items.into_iter().filter_map(text).collect())
            }
            TextOrList::List(items) => return Ok(Batch::of_ids(field, items)?.map(Input::Tokens)),
        };
        Self::of_text_prompt(field, texts)
    }

    fn of_text_prompt(field: &str, texts: TextOrList<String>) -> ApiResult<Self> {
        match Batch::of_texts(field, texts)? {
            Batch::Many(texts) if texts.is_empty() => {
                Err(ApiError::invalid(field, "the list is empty"))
            }
            texts => Ok(texts.map(Input::Text)),
        }
    }

    pub fn requests(self, caller: Caller, turn: TurnFields, output: Output) -> ApiResult<Requests> {
        let shared = turn.request(caller, Input::Tokens(Vec::new()), output)?;
        if matches!(&self, Self::Many(inputs) if inputs.len() > 1) {
            let named = [
                ("rid", shared.rid.is_some()),
                ("conversation_id", shared.turn.conversation.is_some()),
            ];
            if let Some((field, _)) = named.into_iter().find(|(_, given)| *given) {
                return Err(ApiError::invalid(
                    field,
                    "it names one request, so send one prompt with it",
                ));
            }
        }
        Ok(Requests { inputs: self, shared })
    }
}

/// Prompts and what they share, which may be large and so is copied for one at a time.
pub struct Requests {
    inputs: Batch<Input>,
    shared: GenerateRequest,
}

impl Requests {
    pub async fn run<U, F: Future<Output = ApiResult<U>>>(
        self,
        run: impl Fn(GenerateRequest) -> F,
    ) -> ApiResult<Batch<U>> {
        self.inputs.run(move |input| run(GenerateRequest { input, ..self.shared.clone() })).await
    }

    /// The one request that a stream can carry.
    pub fn only(self) -> ApiResult<GenerateRequest> {
        match <[_; 1]>::try_from(self.inputs.into_list()) {
            Ok([input]) => Ok(GenerateRequest { input, ..self.shared }),
            Err(_) => Err(ApiError::refused("stream", "stream one prompt at a time")),
        }
    }
}

/// SGLang's way to give a prompt.
#[derive(Deserialize, ToSchema)]
pub struct PromptFields {
    /// A prompt, or a list of them.
    text: Option<TextOrList<String>>,
    /// Token ids, or a list of such lists.
    input_ids: Option<Vec<PromptItem>>,
}

impl PromptFields {
    pub fn inputs(self) -> ApiResult<Batch<Input>> {
        match (self.text, self.input_ids) {
            (Some(texts), None) => Batch::of_text_prompt("text", texts),
            (None, Some(ids)) => Ok(Batch::of_ids("input_ids", ids)?.map(Input::Tokens)),
            _ => Err(ApiError::invalid("text", "give either this or `input_ids`")),
        }
    }
}
