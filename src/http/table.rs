//! Every route, with the keys that open it and the shape in which it fails. The router and the spec
//! are both made from this list, and a row cannot be written without its level.

use axum::routing::MethodRouter;
use utoipa::openapi::{PathItem, RefOr, Schema};
use utoipa_axum::router::UtoipaMethodRouter;
use utoipa_axum::routes;

use super::auth::Level::{self, Generation, Open, Operator, Ordinary, Settings, Snapshot};
use super::error::Dialect::{self, Engram, OpenAi};
use super::routes::{
    App, chat, completions, conversations, docs, embeddings, encode, generate, health, info,
    lifecycle, responses, restore, snapshots, storage, tokenize, transfer,
};

pub struct Route {
    pub level: Level,
    pub dialect: Dialect,
    /// The path, then its other names.
    pub paths: Vec<&'static str>,
    pub operations: PathItem,
    pub schemas: Vec<(String, RefOr<Schema>)>,
    pub handler: MethodRouter<App>,
}

fn route(
    level: Level,
    dialect: Dialect,
    (schemas, paths, handler): UtoipaMethodRouter<App>,
) -> Route {
    let (path, operations) = paths.paths.into_iter().next().expect("a handler declares its path");
    // The table is built once, and its paths label logs and metrics for the life of the process.
    Route { level, dialect, paths: vec![path.leak()], operations, schemas, handler }
}

impl Route {
    fn also(mut self, path: &'static str) -> Self {
        self.paths.push(path);
        self
    }
}

pub fn routes() -> Vec<Route> {
    vec![
        route(Generation, OpenAi, routes!(chat::create)),
        route(Generation, OpenAi, routes!(completions::create)),
        route(Generation, OpenAi, routes!(responses::create)),
        route(Ordinary, OpenAi, routes!(responses::delete)),
        route(Generation, OpenAi, routes!(embeddings::create)),
        route(Generation, OpenAi, routes!(generate::generate)),
        route(Generation, OpenAi, routes!(encode::encode)),
        route(Snapshot, Engram, routes!(snapshots::save)),
        route(Snapshot, Engram, routes!(snapshots::list)),
        route(Snapshot, Engram, routes!(snapshots::info)),
        route(Snapshot, Engram, routes!(restore::restore)),
        route(Snapshot, Engram, routes!(snapshots::delete)),
        route(Snapshot, Engram, routes!(snapshots::fork)),
        route(Snapshot, Engram, routes!(conversations::list)),
        route(Snapshot, Engram, routes!(conversations::delete)),
        route(Snapshot, Engram, routes!(transfer::export)),
        route(Snapshot, Engram, routes!(transfer::import)),
        route(Snapshot, Engram, routes!(storage::verify)),
        route(Snapshot, Engram, routes!(storage::stats)),
        route(Ordinary, OpenAi, routes!(tokenize::tokenize)).also("/v1/tokenize"),
        route(Ordinary, OpenAi, routes!(tokenize::detokenize)).also("/v1/detokenize"),
        route(Snapshot, Engram, routes!(tokenize::tokenize_chat)),
        route(Ordinary, OpenAi, routes!(info::models)),
        route(Ordinary, OpenAi, routes!(info::model)),
        route(Ordinary, Engram, routes!(info::model_info)).also("/model_info"),
        route(Settings, Engram, routes!(info::server_info)).also("/server_info"),
        route(Operator, Engram, routes!(storage::flush)),
        route(Operator, Engram, routes!(lifecycle::pause)),
        route(Operator, Engram, routes!(lifecycle::unpause)),
        route(Operator, Engram, routes!(lifecycle::release)),
        route(Operator, Engram, routes!(lifecycle::resume)),
        route(Open, Engram, routes!(health::live)),
        route(Open, Engram, routes!(health::ready)),
        route(Open, Engram, routes!(health::generating)),
        route(Open, Engram, routes!(health::metrics)),
        route(Open, Engram, routes!(docs::spec)),
        route(Open, Engram, routes!(docs::page)),
        route(Open, Engram, routes!(docs::asset)),
    ]
}
