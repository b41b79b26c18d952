//! OpenAI's embeddings.

use axum::Json;
use axum::extract::State;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::complete;
use super::info::check_model_name;
use crate::http::body::{Call, TextOrList, request};
use crate::http::error::ApiResult;
use crate::http::wire::envelope::Heading;
use crate::http::wire::prompts::{Batch, PromptItem};
use crate::http::wire::refused;
use crate::http::wire::report::{Report, Usage};
use crate::http::wire::turn::TurnFields;
use crate::service::{Output, Service};

#[derive(Deserialize, ToSchema)]
struct EmbeddingFields {
    /// Text or token ids, or a list of either.
    input: TextOrList<PromptItem>,
    encoding_format: Option<Encoding>,
    /// The served name, or `default`. Another model's vectors would not be comparable, so it gets 404.
    model: Option<String>,
}

#[derive(Clone, Copy, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
enum Encoding {
    Float,
    Base64,
}

request!(EmbeddingRequest { own: EmbeddingFields, turn: TurnFields } refusing refused::GENERATION, refused::NO_SUFFIX, refused::NEW_REPLY, refused::ONE_CHOICE, refused::NO_TRUNCATION, refused::EMBEDDINGS);

/// Embed texts
///
/// An embedding is pooled as the model's files say, or else is the last token's. It is L2-normalised.
#[utoipa::path(
    post, path = "/v1/embeddings", tag = "Generation",
    request_body(content = EmbeddingRequest, example = json!({"input": "Once upon a time"})),
    responses((status = 200, description = "One embedding for each input.", body = Embeddings))
)]
pub async fn create(
    State(service): State<Service>,
    Call(caller, body): Call<EmbeddingRequest>,
) -> ApiResult<Json<Embeddings>> {
    if let Some(name) = body.own.model.as_deref().filter(|name| !name.is_empty()) {
        check_model_name(name, &service.model().served_name)?;
    }
    let output = Output { embedding: true, ..Output::default() };
    let requests =
        Batch::of_prompt("input", body.own.input)?.requests(caller, body.turn, output)?;
    let mut completions = requests.run(|request| complete(&service, request)).await?.into_list();
    let vectors =
        completions.iter_mut().map(|completion| completion.embedding.take().unwrap_or_default());
    let entry = |(index, vector): (usize, Vec<f32>)| {
        let embedding = match body.own.encoding_format {
            None | Some(Encoding::Float) => Vector::Float(vector),
            Some(Encoding::Base64) => Vector::Base64(
                BASE64_STANDARD
                    .encode(vector.into_iter().flat_map(f32::to_le_bytes).collect::<Vec<_>>()),
            ),
        };
        Embedding { object: "embedding", index, embedding }
    };
    Ok(Json(Embeddings {
        data: vectors.enumerate().map(entry).collect(),
        heading: Heading::new(&service, "list", &completions[0].rid, completions[0].created),
        usage: Usage::of(&completions),
        report: Report::of_batch(&completions),
    }))
}

#[derive(Serialize, ToSchema)]
pub struct Embeddings {
    #[serde(flatten)]
    heading: Heading,
    data: Vec<Embedding>,
    usage: Usage,
    #[serde(flatten)]
    report: Option<Report>,
}

#[derive(Serialize, ToSchema)]
struct Embedding {
    object: &'static str,
    index: usize,
    embedding: Vector,
}

#[derive(Serialize, ToSchema)]
#[serde(untagged)]
enum Vector {
    Float(Vec<f32>),
    /// Little-endian 32-bit floats.
    Base64(String),
}
