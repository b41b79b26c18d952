//! What probes and scrapers ask.

use axum::Json;
use axum::extract::State;
use axum::http::header;
use axum::response::IntoResponse;
use serde::Serialize;
use utoipa::ToSchema;

use crate::domain::{ErrorKind, Result};
use crate::http::error::ApiResult;
use crate::service::Control;
use crate::telemetry::Metrics;

#[derive(Serialize, ToSchema)]
pub struct Healthy {
    /// Always `ok`.
    status: &'static str,
}

/// A probe hears 200 or 503, whatever the cause.
fn verdict(check: Result<()>) -> ApiResult<Json<Healthy>> {
    check.map_err(|error| ErrorKind::Unavailable.because(error.message))?;
    Ok(Json(Healthy { status: "ok" }))
}

/// The server runs
#[utoipa::path(get, path = "/live", tag = "Health", responses((status = 200, description = "It does.", body = Healthy)))]
pub async fn live() -> ApiResult<Json<Healthy>> {
    verdict(Ok(()))
}

/// The server can serve now
#[utoipa::path(get, path = "/health", tag = "Health", responses((status = 200, description = "It can.", body = Healthy)))]
pub async fn ready(State(control): State<Control>) -> ApiResult<Json<Healthy>> {
    verdict(control.ready())
}

/// A real token was generated just now
///
/// By this call or by traffic. The call is never queued, and stores nothing.
#[utoipa::path(
    get, path = "/health_generate", tag = "Health",
    responses((status = 200, description = "One was.", body = Healthy))
)]
pub async fn generating(State(control): State<Control>) -> ApiResult<Json<Healthy>> {
    verdict(control.health_generate().await)
}

// Generators of clients know no such content type and would warn, so only the words give it.
/// Metrics for Prometheus
#[utoipa::path(
    get, path = "/metrics", tag = "Health",
    responses((status = 200, description = "Text, as `application/openmetrics-text`."))
)]
pub async fn metrics(State(control): State<Control>) -> impl IntoResponse {
    ([(header::CONTENT_TYPE, Metrics::CONTENT_TYPE)], control.metrics_text().await)
}
