//! Builds the router from the table. Nothing is routed that has not passed a gate.

use std::sync::Arc;

use axum::http::{Method, StatusCode, Uri};
use axum::routing::any;
use axum::{Router, middleware};

use super::auth::{Keyring, Level};
use super::body::Budget;
use super::error::{ApiError, Dialect};
use super::gate::{Gate, guard};
use super::hosts::Hosts;
use super::origin::Origins;
use super::routes::App;
use super::{Api, table};
use crate::config::closest;
use crate::domain::{ErrorKind, Timestamp};

const OPENAI_PREFIX: &str = "/v1/";

pub fn build(api: Api) -> Router {
    let keyring = Keyring::new(&api.keys);
    let hosts = Arc::new(Hosts::new(api.address, api.config.allowed_hosts));
    let origins = Arc::new(Origins(api.config.cors_origins));
    let bodies = Budget::default();
    let gate = |route, level, dialect, is_polled| {
        let gate = Gate {
            keyring: keyring.clone(),
            hosts: hosts.clone(),
            origins: origins.clone(),
            bodies: bodies.clone(),
            metrics: api.worker.control().metrics.clone(),
            route,
            level,
            dialect,
            is_polled,
        };
        middleware::from_fn_with_state(gate, guard)
    };

    let routes = table::routes();
    let paths: Arc<[_]> = routes.iter().flat_map(|route| route.paths.clone()).collect();
    let unknown = any(move |uri: Uri| async move { unknown_route(uri.path(), &paths) });
    let unknown = |dialect| unknown.clone().layer(gate("unknown", Level::Open, dialect, false));
    let mut router = Router::new()
        .route("/v1/messages/{*unknown}", unknown(Dialect::Anthropic))
        .route(&format!("{OPENAI_PREFIX}{{*unknown}}"), unknown(Dialect::OpenAi))
        .fallback(unknown(Dialect::Engram));
    for route in &routes {
        for &path in &route.paths {
            let handler = route.handler(&*api.worker).fallback(wrong_method);
            let gate = gate(path, route.level, route.dialect, route.is_polled);
            router = router.route(path, handler.layer(gate));
        }
    }
    if let Some(cors) = origins.cors() {
        router = router.layer(cors);
    }
    router.with_state(App {
        control: api.worker.control().clone(),
        settings: Arc::new(api.settings),
        started: Timestamp::now(),
    })
}

/// Suggests the route with the most alike name, with or without the `/v1` that base URLs get wrong.
fn unknown_route(path: &str, routes: &[&'static str]) -> ApiError {
    let name = |path: &str| format!("{:.64}", path.replace(OPENAI_PREFIX, "/").trim_matches('/'));
    let alike = closest(&name(path), routes.iter().map(|route| name(route)));
    let way_out = match routes.iter().find(|route| Some(name(route)) == alike) {
        Some(route) => format!("did you mean {route}? /docs lists the routes"),
        None => "/docs lists the routes".to_owned(),
    };
    ErrorKind::NotFound.because(format!("there is no route {path:?}; {way_out}")).into()
}

async fn wrong_method(method: Method, uri: Uri) -> ApiError {
    let message =
        format!("{} does not take {method}; the Allow header lists what it takes", uri.path());
    ApiError::protocol(StatusCode::METHOD_NOT_ALLOWED, message)
}
