//! The HTTP layer: the only module that knows axum or a status code.
//!
//! One table (`table`) drives the router, the keys that each route takes and the OpenAPI spec. A
//! request passes `gate`, is parsed by `body` into `wire` types, and a file in `routes` turns it
//! into one service call, or `proxy` passes it to SGLang.

mod auth;
mod body;
mod connection;
mod error;
mod gate;
mod hosts;
mod large_replies;
mod limits;
mod origin;
mod proxy;
mod router;
mod routes;
mod spec;
mod sse;
mod table;
mod wire;

use std::net::IpAddr;
use std::sync::Arc;

use serde_json::{Map, Value};
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;

#[cfg(any(test, fuzzing))]
pub mod fuzz {
    pub use super::body::fuzz as bodies;
    pub use super::routes::anthropic::fuzz as messages;
    pub use super::routes::responses::fuzz as items;
}
pub use self::table::ModelRoutes;
use crate::config::{HttpConfig, Keys};

pub struct Api {
    pub worker: Arc<dyn ModelRoutes>,
    pub keys: Keys,
    /// Where the server listens.
    pub address: IpAddr,
    pub config: HttpConfig,
    /// The resolved configuration, flat and without secrets.
    pub settings: Map<String, Value>,
}

/// Serves until `shutdown`, and returns once the requests that were open then have ended.
pub async fn serve(listener: TcpListener, api: Api, shutdown: CancellationToken) {
    connection::accept(listener, router::build(api), shutdown).await;
}
