//! Every route, with the keys that open it and the shape in which it fails. The router and the spec
//! are both made from this list, and a row cannot be written without its level.

use axum::routing::MethodRouter;
use utoipa::openapi::{PathItem, RefOr, Schema};
use utoipa_axum::router::UtoipaMethodRouter;
use utoipa_axum::routes;

use super::auth::Level::{self, Any, Generation, Open, Operator, Ordinary, Settings, Snapshot};
use super::error::Dialect::{self, Anthropic, Engram, OpenAi};
use super::proxy::{
    self,
    Sglang::{self, IfEngram, Lacks, LooksUp, Runs},
};
use super::routes::responses::{open, stored};
use super::routes::{
    App, anthropic, chat, completions, console, conversations, docs, embeddings, encode, generate,
    health, info, lifecycle, messages, recent, responses, restore, sessions, snapshots, storage,
    tokenize, transfer, turns,
};
use crate::service::sglang::Relay;
use crate::service::{Control, Service};

pub struct Route {
    pub level: Level,
    pub dialect: Dialect,
    /// Its methods other than `GET` take an `Idempotency-Key`.
    pub is_keyed: bool,
    /// The console asks for it every few seconds, so its successes are logged as probes are.
    pub is_polled: bool,
    /// The path, then its other names.
    pub paths: Vec<&'static str>,
    pub operations: PathItem,
    pub schemas: Vec<(String, RefOr<Schema>)>,
    handler: Handler,
}

enum Handler {
    Server(MethodRouter<App>),
    Model(MethodRouter<Service>, Sglang),
}

/// A route that the server answers itself, whichever worker it has.
fn server(level: Level, dialect: Dialect, routes: UtoipaMethodRouter<App>) -> Route {
    route(level, dialect, routes, Handler::Server)
}

/// A route of the built-in worker, and what SGLang makes of it.
fn model(
    level: Level,
    dialect: Dialect,
    sglang: Sglang,
    routes: UtoipaMethodRouter<Service>,
) -> Route {
    route(level, dialect, routes, |builtin| Handler::Model(builtin, sglang))
}

fn route<S>(
    level: Level,
    dialect: Dialect,
    (schemas, paths, methods): UtoipaMethodRouter<S>,
    handler: impl FnOnce(MethodRouter<S>) -> Handler,
) -> Route {
    let (path, operations) = paths.paths.into_iter().next().expect("a handler declares its path");
    // Its paths label logs and metrics for the life of the process.
    Route {
        level,
        dialect,
        is_keyed: false,
        is_polled: false,
        paths: vec![path.leak()],
        operations,
        schemas,
        handler: handler(methods),
    }
}

/// How a worker answers the routes that need the model.
pub trait ModelRoutes: Send + Sync {
    fn control(&self) -> &Control;
    fn handler(&self, route: &Route, ours: MethodRouter<Service>, how: Sglang)
    -> MethodRouter<App>;
}

impl ModelRoutes for Service {
    fn control(&self) -> &Control {
        &self.control
    }

    fn handler(&self, _: &Route, ours: MethodRouter<Service>, _: Sglang) -> MethodRouter<App> {
        ours.with_state(self.clone())
    }
}

impl ModelRoutes for Relay {
    fn control(&self) -> &Control {
        &self.control
    }

    fn handler(
        &self,
        route: &Route,
        ours: MethodRouter<Service>,
        how: Sglang,
    ) -> MethodRouter<App> {
        proxy::handler(self, (route.paths[0], &route.operations, route.dialect), ours, how)
    }
}

impl Route {
    pub fn handler(&self, worker: &dyn ModelRoutes) -> MethodRouter<App> {
        match &self.handler {
            Handler::Server(handler) => handler.clone(),
            Handler::Model(ours, how) => worker.handler(self, ours.clone(), *how),
        }
    }

    fn keyed(self) -> Self {
        Self { is_keyed: true, ..self }
    }

    fn polled(self) -> Self {
        Self { is_polled: true, ..self }
    }

    fn also(mut self, path: &'static str) -> Self {
        self.paths.push(path);
        self
    }
}

pub fn routes() -> Vec<Route> {
    vec![
        model(Generation, OpenAi, Runs, routes!(chat::create)).keyed(),
        model(Generation, OpenAi, Runs, routes!(completions::create)).keyed(),
        model(Generation, OpenAi, Runs, routes!(responses::create)).keyed(),
        model(Ordinary, OpenAi, Lacks, routes!(stored::get, stored::delete)).keyed(),
        model(Ordinary, OpenAi, Lacks, routes!(stored::input_items)),
        model(Generation, OpenAi, Lacks, routes!(responses::input_tokens)),
        model(Ordinary, OpenAi, Lacks, routes!(open::create)).keyed(),
        model(Ordinary, OpenAi, Lacks, routes!(open::get, open::update, open::delete)).keyed(),
        model(Ordinary, OpenAi, Lacks, routes!(open::list_items, open::add_items)).keyed(),
        model(Ordinary, OpenAi, Lacks, routes!(open::get_item, open::delete_item)).keyed(),
        model(Generation, Anthropic, Runs, routes!(anthropic::create)).keyed(),
        model(Generation, Anthropic, LooksUp, routes!(anthropic::count_tokens)),
        model(Any, Engram, LooksUp, routes!(lifecycle::abort)),
        model(Generation, OpenAi, Runs, routes!(embeddings::create)).keyed(),
        model(Generation, OpenAi, Runs, routes!(generate::generate)).keyed(),
        model(Generation, OpenAi, Runs, routes!(encode::encode)).keyed(),
        model(Snapshot, Engram, IfEngram, routes!(snapshots::save)).keyed(),
        model(Snapshot, Engram, IfEngram, routes!(snapshots::list)).polled(),
        model(Snapshot, Engram, Lacks, routes!(turns::list)).polled(),
        model(Snapshot, Engram, IfEngram, routes!(snapshots::info)),
        model(Snapshot, Engram, Lacks, routes!(messages::get)),
        model(Snapshot, Engram, IfEngram, routes!(restore::restore)).keyed(),
        model(Snapshot, Engram, IfEngram, routes!(snapshots::delete)).keyed(),
        model(Snapshot, Engram, Lacks, routes!(snapshots::fork)).keyed(),
        model(Snapshot, Engram, Lacks, routes!(conversations::list)).polled(),
        model(Snapshot, Engram, Lacks, routes!(conversations::delete)).keyed(),
        model(Snapshot, Engram, Lacks, routes!(sessions::list)).polled(),
        model(Snapshot, Engram, Lacks, routes!(sessions::states)).polled(),
        model(Snapshot, Engram, Lacks, routes!(messages::of_session)),
        model(Snapshot, Engram, Lacks, routes!(sessions::delete)).keyed(),
        model(Snapshot, Engram, Lacks, routes!(storage::delete_cached)).keyed(),
        model(Snapshot, Engram, Lacks, routes!(transfer::export)),
        model(Snapshot, Engram, Lacks, routes!(transfer::import)).keyed(),
        model(Snapshot, Engram, Lacks, routes!(storage::verify)),
        model(Snapshot, Engram, Lacks, routes!(storage::stats)).polled(),
        model(Snapshot, Engram, Lacks, routes!(recent::list)).polled(),
        model(Ordinary, OpenAi, LooksUp, routes!(tokenize::tokenize)).also("/v1/tokenize"),
        model(Ordinary, OpenAi, LooksUp, routes!(tokenize::detokenize)).also("/v1/detokenize"),
        model(Snapshot, Engram, IfEngram, routes!(tokenize::tokenize_chat)),
        server(Ordinary, OpenAi, routes!(info::models)),
        server(Ordinary, OpenAi, routes!(info::model)),
        model(Ordinary, Engram, LooksUp, routes!(info::model_info)).also("/model_info"),
        server(Settings, Engram, routes!(info::server_info)).also("/server_info"),
        server(Operator, Engram, routes!(storage::flush)),
        server(Operator, Engram, routes!(lifecycle::pause)),
        server(Operator, Engram, routes!(lifecycle::unpause)),
        server(Operator, Engram, routes!(lifecycle::release)),
        server(Operator, Engram, routes!(lifecycle::resume)),
        server(Open, Engram, routes!(health::live)),
        server(Open, Engram, routes!(health::ready)),
        server(Open, Engram, routes!(health::generating)),
        server(Open, Engram, routes!(health::metrics)),
        server(Open, Engram, routes!(docs::spec)),
        server(Open, Engram, routes!(docs::page)),
        server(Open, Engram, routes!(docs::asset)),
        server(Open, Engram, routes!(console::page)),
        server(Open, Engram, routes!(console::asset)),
    ]
}
