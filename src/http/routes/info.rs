//! What the server says of its model and of itself.

use axum::Json;
use axum::extract::rejection::PathRejection;
use axum::extract::{Path, State};
use serde::Serialize;
use serde_json::{Map, Value};
use utoipa::ToSchema;

use super::App;
use crate::domain::ErrorKind;
use crate::http::error::ApiResult;
use crate::http::wire::envelope::unix_seconds;
use crate::service::Service;

#[derive(Serialize, ToSchema)]
pub struct ModelList {
    object: &'static str,
    data: Vec<ModelCard>,
}

#[derive(Serialize, ToSchema)]
pub struct ModelCard {
    id: String,
    object: &'static str,
    created: i64,
    owned_by: &'static str,
    max_model_len: u32,
    /// `text`, and `image` if the model sees.
    input_modalities: &'static [&'static str],
}

fn card(app: &App) -> ModelCard {
    let worker = app.control.status().worker;
    ModelCard {
        id: worker.served_name,
        object: "model",
        created: unix_seconds(app.started),
        owned_by: "snapserve",
        max_model_len: worker.context_length,
        input_modalities: if worker.sees { &["text", "image"] } else { &["text"] },
    }
}

/// List the served model
#[utoipa::path(
    get, path = "/v1/models", tag = "Information",
    responses((status = 200, description = "A list of one.", body = ModelList))
)]
pub async fn models(State(app): State<App>) -> Json<ModelList> {
    Json(ModelList { object: "list", data: vec![card(&app)] })
}

/// Get the served model
#[utoipa::path(
    get, path = "/v1/models/{*model}", tag = "Information",
    params(("model" = String, Path, description = "The served name, or `default`.", example = "default")),
    responses((status = 200, description = "The model.", body = ModelCard))
)]
pub async fn model(
    State(app): State<App>,
    name: Result<Path<String>, PathRejection>,
) -> ApiResult<Json<ModelCard>> {
    let card = card(&app);
    check_model_name(&name.map(|Path(name)| name).unwrap_or_default(), &card.id)?;
    Ok(Json(card))
}

/// A client may also leave out the owner or the folder of the served name, or say `default`.
pub fn check_model_name(asked: &str, served: &str) -> ApiResult<()> {
    let short = served.rsplit('/').next().unwrap_or(served);
    if [served, served.trim_start_matches('/'), short, "default"].contains(&asked) {
        return Ok(());
    }
    let message = format!(
        "the model {asked:.80?} is not served here; send {served:?}, or set --served-model-name"
    );
    Err(ErrorKind::NotFound.because(message).into())
}

#[derive(Serialize, ToSchema)]
pub struct ModelInfo {
    model_path: String,
    tokenizer_path: String,
    is_generation: bool,
    model_type: String,
    architectures: Vec<String>,
    served_model_name: String,
    context_length: u32,
    vocab_size: usize,
}

/// Describe the model
#[utoipa::path(
    get, path = "/get_model_info", tag = "Information",
    responses((status = 200, description = "The model.", body = ModelInfo))
)]
pub async fn model_info(State(service): State<Service>) -> Json<ModelInfo> {
    let model = service.model();
    Json(ModelInfo {
        model_path: model.path.clone(),
        tokenizer_path: model.path.clone(),
        is_generation: true,
        model_type: model.model_type.clone(),
        architectures: model.architectures.clone(),
        served_model_name: model.served_name.clone(),
        context_length: model.context_length,
        vocab_size: model.vocabulary.size(),
    })
}

/// Beside these, every setting under its flag's name with underscores.
#[derive(Serialize, ToSchema)]
pub struct ServerInfo {
    version: &'static str,
    phase: &'static str,
    paused: bool,
    /// New with every start, and in every clone of a pod.
    instance_id: String,
    /// This process was restored from a pod snapshot.
    restored: bool,
    worker_pid: Option<u32>,
    /// The vector instructions in use.
    cpu_features: Vec<String>,
    /// The same tokens give the same bits, whatever is stored and whatever else is running.
    batch_invariant: bool,
    /// Why they may not. Null if `batch_invariant` is true.
    batch_variance_cause: Option<String>,
    /// Where the built-in worker runs the model: `the CPU`, or the GPUs and their layers.
    worker_device: Option<String>,
    /// Replies are guessed ahead: `speculation` is on, and changes no bit with this model.
    worker_speculation: bool,
    /// As the worker reports it.
    worker_memory_saver: bool,
    /// As the worker reports it.
    worker_forward_pass_metrics: bool,
    /// Tokens a conversation, as the model allows.
    max_model_len: u32,
    #[serde(flatten)]
    #[schema(value_type = std::collections::BTreeMap<String, Value>)]
    settings: Map<String, Value>,
}

/// Describe the server
///
/// The resolved configuration, flat and without secrets, and the lifecycle.
#[utoipa::path(
    get, path = "/get_server_info", tag = "Information",
    responses((status = 200, description = "The server.", body = ServerInfo))
)]
pub async fn server_info(State(app): State<App>) -> Json<ServerInfo> {
    let status = app.control.status();
    Json(ServerInfo {
        version: env!("CARGO_PKG_VERSION"),
        phase: status.phase.into(),
        paused: status.paused,
        instance_id: status.instance_id,
        restored: status.restored,
        worker_pid: status.worker.pid,
        cpu_features: status.worker.cpu_features,
        batch_invariant: status.worker.batch_variance.is_none(),
        batch_variance_cause: status.worker.batch_variance,
        worker_device: status.worker.device,
        worker_speculation: status.worker.speculates,
        worker_memory_saver: status.worker.memory_saver,
        worker_forward_pass_metrics: status.worker.forward_pass_metrics,
        max_model_len: status.worker.context_length,
        settings: Map::clone(&app.settings),
    })
}
