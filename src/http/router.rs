//! Builds the router from the table. Nothing is routed that has not passed a gate.

use std::sync::Arc;

use axum::http::{HeaderValue, Method, StatusCode, Uri, header};
use axum::routing::any;
use axum::{Router, middleware};

use super::auth::{Keyring, Level};
use super::error::{ApiError, Dialect};
use super::gate::{Gate, guard};
use super::origin::Origins;
use super::routes::App;
use super::{Api, spec, table};
use crate::domain::{ErrorKind, Timestamp};

const OPENAI_PREFIX: &str = "/v1/";

pub fn build(api: Api) -> Router {
    let keyring = Keyring::new(&api.keys);
    let origins = Arc::new(Origins(api.config.cors_origins));
    let gate = |route, level, dialect| {
        let gate = Gate {
            keyring: keyring.clone(),
            origins: origins.clone(),
            metrics: api.worker.metrics(),
            route,
            level,
            dialect,
        };
        middleware::from_fn_with_state(gate, guard)
    };

    let routes = table::routes();
    let mut router = Router::new()
        .route(
            &format!("{OPENAI_PREFIX}{{*unknown}}"),
            any(unknown_route).layer(gate("unknown", Level::Open, Dialect::OpenAi)),
        )
        .fallback_service(any(unknown_route).layer(gate("unknown", Level::Open, Dialect::Engram)));
    for route in &routes {
        for &path in &route.paths {
            let handler = route.handler(&api.worker).fallback(wrong_method);
            router = router.route(path, handler.layer(gate(path, route.level, route.dialect)));
        }
    }
    if let Some(cors) = origins.cors() {
        router = router.layer(cors);
    }
    router.with_state(App {
        worker: api.worker,
        settings: Arc::new(api.settings),
        spec: spec::document(&routes).into(),
        started: Timestamp::now(),
    })
}

/// Answers a connection past the limit.
pub fn crowded(capacity: usize) -> Router {
    Router::new().fallback(move |uri: Uri| async move {
        let message = format!(
            "the server has its limit of {capacity} connections open; close some, or retry shortly"
        );
        let dialect =
            if uri.path().starts_with(OPENAI_PREFIX) { Dialect::OpenAi } else { Dialect::Engram };
        let mut response = ApiError::from(ErrorKind::Overloaded.because(message)).render(dialect);
        response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
        response
    })
}

async fn unknown_route(uri: Uri) -> ApiError {
    ErrorKind::NotFound
        .because(format!("there is no route {:?}; /docs lists the routes", uri.path()))
        .into()
}

async fn wrong_method(method: Method, uri: Uri) -> ApiError {
    let message =
        format!("{} does not take {method}; the Allow header lists what it takes", uri.path());
    ApiError::protocol(StatusCode::METHOD_NOT_ALLOWED, message)
}
