//! What stands before and after every handler: room, name, origin, key, log span and the shape of a failure.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Instant;

use axum::extract::{Request, State};
use axum::http::{HeaderMap, HeaderValue, header};
use axum::middleware::Next;
use axum::response::Response;
use futures_util::FutureExt;
use tracing::{Instrument, debug, info, info_span, warn};

use super::auth::{Keyring, Level};
use super::body::Budget;
use super::connection::Crowded;
use super::error::{ApiError, ApiResult, Dialect};
use super::hosts::Hosts;
use super::large_replies;
use super::origin::Origins;
use crate::domain::ErrorKind;
use crate::sys::random_bytes;
use crate::telemetry::Metrics;

const REQUEST_ID: &str = "x-request-id";
/// Where Anthropic's clients look for it.
const ANTHROPIC_REQUEST_ID: &str = "request-id";
const REQUEST_ID_BYTES: usize = 128;
/// These tell nothing, and a probe may come under any name.
const HEALTH_ROUTES: [&str; 3] = ["/live", "/health", "/health_generate"];

#[derive(Clone)]
pub struct Gate {
    pub keyring: Arc<Keyring>,
    pub hosts: Arc<Hosts>,
    pub origins: Arc<Origins>,
    pub bodies: Budget,
    pub metrics: Arc<Metrics>,
    /// The pattern, since a raw path or query holds callers' names.
    pub route: &'static str,
    pub level: Level,
    pub dialect: Dialect,
    pub is_polled: bool,
}

pub async fn guard(State(gate): State<Gate>, request: Request, next: Next) -> Response {
    let id = request_id(request.headers());
    // As a string, it is escaped once in either log format.
    let shown = &*String::from_utf8_lossy(id.as_bytes());
    let span = info_span!("request", id = shown, method = %request.method(), route = gate.route);

    let started = Instant::now();
    let outcome = gate.pass(request, next).instrument(span.clone()).await;
    span.in_scope(|| log(&outcome, &gate, started));

    let mut response = outcome.unwrap_or_else(|error| error.render(gate.dialect));
    response.headers_mut().insert(REQUEST_ID, id.clone());
    if matches!(gate.dialect, Dialect::Anthropic) {
        response.headers_mut().insert(ANTHROPIC_REQUEST_ID, id.clone());
    }
    gate.metrics.responded(gate.route, response.status().as_u16());
    response
}

impl Gate {
    async fn pass(&self, mut request: Request, next: Next) -> ApiResult<Response> {
        let open = self.level == Level::Open;
        // A probe is still answered: a busy server must not be restarted as a dead one.
        if let Some(Crowded(capacity)) = request.extensions().get().filter(|_| !open) {
            let message = format!(
                "the server has its limit of {capacity} connections open; close some, or retry shortly"
            );
            return Err(ErrorKind::Overloaded.because(message).into());
        }
        self.origins.check(request.headers(), open)?;
        let admit = |key| self.keyring.admit(self.level, key);
        if admit(None).is_ok() && !HEALTH_ROUTES.contains(&self.route) {
            self.hosts.check(request.headers())?;
        }
        let pass = match (admit(bearer(request.headers())), request.headers().get("x-api-key")) {
            (Err(_), Some(key)) => admit(Some(key.as_bytes()))?,
            (pass, _) => pass?,
        };
        let reply_memory = pass.reply_memory.clone();
        request.extensions_mut().insert(pass);
        // Held until the reply begins, because a request that waits still holds its fields.
        let share = self.bodies.share();
        request.extensions_mut().insert(share.clone());
        let mut response = AssertUnwindSafe(large_replies::attend(reply_memory, next.run(request)))
            .catch_unwind()
            .await
            .map_err(|_| ApiError::internal())?;
        response.extensions_mut().remove::<ApiError>().map_or(Ok(response), Err)
    }
}

fn bearer(headers: &HeaderMap) -> Option<&[u8]> {
    let (scheme, key) =
        headers.get(header::AUTHORIZATION)?.as_bytes().split_at_checked("Bearer ".len())?;
    scheme.eq_ignore_ascii_case(b"Bearer ").then(|| key.trim_ascii())
}

fn request_id(headers: &HeaderMap) -> HeaderValue {
    let given = headers.get(REQUEST_ID).filter(|id| (1..=REQUEST_ID_BYTES).contains(&id.len()));
    given.cloned().unwrap_or_else(|| {
        hex::encode(random_bytes::<8>()).try_into().expect("hex digits are a header value")
    })
}

fn log(outcome: &ApiResult<Response>, gate: &Gate, started: Instant) {
    let ms = started.elapsed().as_millis() as u64;
    let (status, code) = match outcome {
        Ok(response) => (response.status().as_u16(), None),
        Err(error) => (error.status.as_u16(), Some(error.code)),
    };
    match outcome {
        // Probes, scrapes and polls would drown the rest.
        _ if gate.level == Level::Open || gate.is_polled && outcome.is_ok() => {
            debug!(status, code, ms, "answered")
        }
        Err(error) if error.status.is_server_error() => {
            warn!(status, code, ms, cause = ?error.message, "failed")
        }
        // A refusal's message can quote the request, so it stays out of the log.
        _ => info!(status, code, ms, "answered"),
    }
}

#[cfg(test)]
mod tests {
    use axum::body::{Body, to_bytes};
    use axum::{Router, middleware, routing};
    use serde_json::Value;
    use tower::ServiceExt;

    use super::*;
    use crate::config::Keys;

    #[tokio::test]
    async fn a_panic_becomes_a_500_in_the_routes_shape_that_tells_nothing_of_it() {
        async fn broken() {
            panic!("private detail");
        }
        for (dialect, code) in [(Dialect::OpenAi, "/error/code"), (Dialect::Engram, "/code")] {
            let keyring = Keyring::new(&Keys { api: None, admin: None, tenants: Vec::new() });
            let gate = Gate {
                keyring,
                hosts: Hosts::Any.into(),
                origins: Origins(Vec::new()).into(),
                bodies: Budget::default(),
                metrics: Metrics::new().into(),
                route: "/",
                level: Level::Ordinary,
                dialect,
                is_polled: false,
            };
            let router = Router::new()
                .route("/", routing::get(broken))
                .layer(middleware::from_fn_with_state(gate, guard));

            let response = router.oneshot(Request::new(Body::empty())).await.unwrap();

            assert_eq!(response.status(), 500);
            let body: Value =
                serde_json::from_slice(&to_bytes(response.into_body(), 4096).await.unwrap())
                    .unwrap();
            assert_eq!(body.pointer(code).unwrap(), "internal");
            assert!(!body.to_string().contains("private detail"));
        }
    }
}
