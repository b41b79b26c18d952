//! SGLang's embeddings.

use axum::Json;
use axum::extract::State;
use serde::Serialize;
use utoipa::ToSchema;

use super::complete;
use super::generate::MetaInfo;
use crate::http::body::{Call, request};
use crate::http::error::ApiResult;
use crate::http::wire::prompts::{Batch, PromptFields};
use crate::http::wire::refused;
use crate::http::wire::report::Report;
use crate::http::wire::turn::TurnFields;
use crate::service::{Output, Service};

request!(EncodeRequest { prompt: PromptFields, turn: TurnFields } refusing refused::GENERATION, refused::NO_SUFFIX, refused::NEW_REPLY, refused::ONE_CHOICE, refused::NO_TRUNCATION, refused::EMBEDDINGS);

/// Embed texts, as SGLang does
#[utoipa::path(
    post, path = "/encode", tag = "Generation",
    request_body(content = EncodeRequest, example = json!({"text": "Once upon a time"})),
    responses((status = 200, description = "The embedding, or a list for a list.", body = Batch<Encoded>))
)]
pub async fn encode(
    State(service): State<Service>,
    Call(caller, body): Call<EncodeRequest>,
) -> ApiResult<Json<Batch<Encoded>>> {
    let output = Output { embedding: true, ..Output::default() };
    let requests = body.prompt.inputs()?.requests(caller, body.turn, output)?;
    let completions = requests.run(|request| complete(&service, request)).await?;
    Ok(Json(completions.map(|completion| Encoded {
        meta_info: MetaInfo::of(&completion),
        report: Report::of(&completion),
        embedding: completion.embedding.unwrap_or_default(),
    })))
}

#[derive(Serialize, ToSchema)]
pub struct Encoded {
    embedding: Vec<f32>,
    meta_info: MetaInfo,
    #[serde(flatten)]
    report: Report,
}
