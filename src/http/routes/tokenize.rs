//! Text to token ids and back.

use axum::Json;
use axum::extract::State;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::http::body::{Call, TextOrList, request};
use crate::http::error::ApiResult;
use crate::http::limits;
use crate::http::wire::check::{at_most, json_at_most};
use crate::http::wire::messages::ChatFields;
use crate::http::wire::parts::Intake;
use crate::http::wire::prompts::{Batch, PromptItem};
use crate::service::Service;

#[derive(Deserialize, ToSchema)]
pub struct TokenizeRequest {
    prompt: TextOrList<String>,
    /// Add the tokens that the model wants around a prompt, such as BOS.
    #[schema(default = true)]
    add_special_tokens: Option<bool>,
}

#[derive(Serialize, ToSchema)]
pub struct Tokenized {
    /// Token ids, or a list of them for each text.
    #[schema(value_type = Vec<Value>)]
    tokens: Batch<Vec<u32>>,
    #[schema(inline)]
    count: Batch<usize>,
    max_model_len: u32,
}

/// Turn text into token ids
#[utoipa::path(
    post, path = "/tokenize", tag = "Tokens",
    request_body(content = TokenizeRequest, example = json!({"prompt": "Once upon a time"})),
    responses((status = 200, description = "The ids, or lists for a list.", body = Tokenized))
)]
pub async fn tokenize(
    State(service): State<Service>,
    Call(_caller, body): Call<TokenizeRequest>,
) -> ApiResult<Json<Tokenized>> {
    let special = body.add_special_tokens.unwrap_or(true);
    let texts = Batch::of_texts("prompt", body.prompt)?;
    let bytes = texts.as_slice().iter().map(String::len).sum();
    at_most("prompt", bytes, limits::TOKENIZE_BYTES, "bytes")?;
    let tokens = texts.run(|text| service.tokenize(text, special)).await?;
    let count = tokens.clone().map(|ids| ids.len());
    Ok(Json(Tokenized { tokens, count, max_model_len: service.model().context_length }))
}

#[derive(Deserialize, ToSchema)]
pub struct DetokenizeRequest {
    /// Token ids, or a list of such lists.
    tokens: Vec<PromptItem>,
    #[schema(default = true)]
    skip_special_tokens: Option<bool>,
}

#[derive(Serialize, ToSchema)]
pub struct Detokenized {
    #[schema(inline)]
    text: Batch<String>,
}

/// Turn token ids into text
#[utoipa::path(
    post, path = "/detokenize", tag = "Tokens",
    request_body(content = DetokenizeRequest, example = json!({"tokens": [100, 101, 102]})),
    responses((status = 200, description = "The text, or a list for a list.", body = Detokenized))
)]
pub async fn detokenize(
    State(service): State<Service>,
    Call(_caller, body): Call<DetokenizeRequest>,
) -> ApiResult<Json<Detokenized>> {
    let skip = body.skip_special_tokens.unwrap_or(true);
    let text =
        Batch::of_ids("tokens", body.tokens)?.run(|ids| service.detokenize(ids, skip)).await?;
    Ok(Json(Detokenized { text }))
}

#[derive(Deserialize, ToSchema)]
struct GenerationPromptField {
    /// End with the tokens that open the assistant's turn.
    #[schema(default = true)]
    add_generation_prompt: Option<bool>,
}

request!(TokenizeChatRequest { chat: ChatFields, own: GenerationPromptField });

#[derive(Serialize, ToSchema)]
pub struct TokenizedChat {
    success: bool,
    token_ids: Vec<u32>,
    token_count: usize,
    chat_template_name: String,
}

/// Turn a chat into token ids
///
/// The ids are those of a chat that starts cold. A picture's are above any vocabulary, and cannot be sent back.
#[utoipa::path(
    post, path = "/tokenize_chat", tag = "Tokens",
    request_body(content = TokenizeChatRequest, example = json!({"messages": [{"role": "user", "content": "Hello"}]})),
    responses((status = 200, description = "The ids.", body = TokenizedChat))
)]
pub async fn tokenize_chat(
    State(service): State<Service>,
    Call(_caller, body): Call<TokenizeChatRequest>,
) -> ApiResult<Json<TokenizedChat>> {
    let chat = body.chat.read(&mut Intake::new(service.model().sees()))?;
    json_at_most("messages", &chat, limits::TOKENIZE_BYTES)?;
    let (token_ids, chat_template_name) =
        service.tokenize_chat(chat, body.own.add_generation_prompt.unwrap_or(true)).await?;
    Ok(Json(TokenizedChat {
        success: true,
        token_count: token_ids.len(),
        token_ids,
        chat_template_name,
    }))
}
