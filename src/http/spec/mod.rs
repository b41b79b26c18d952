//! The OpenAPI document. Handlers describe their own request and reply; what follows from the
//! table (keys, failures, other names, queries) is added here, once.

mod failures;
mod shapes;

use serde::Serialize;
use serde_json::{Map, Value, json};
use utoipa::ToSchema;
use utoipa::openapi::{RefOr, Schema};

use super::auth::Level;
use super::error::{AnthropicFailure, Failure, OpenAiFailure};
use super::limits;
use super::routes::anthropic::InputBlock;
use super::table::Route;
use super::wire::messages::{ContentPart, StoredPart};
use super::wire::tools::ChosenTool;

const DESCRIPTION: &str = "A language-model server that saves, restores and branches conversation state. \
    A body is JSON whatever its content type; unknown fields are ignored, `null` means absent, \"2\" is as good as 2, \
    and any field may also be given in the query. Which key opens a route depends on the keys that the server was \
    launched with, and with none every route is open. Each reply has an `X-Request-Id` header, yours if you sent one. \
    A wrong method gets 405 (`invalid_request`), and headers past their limit a 431 without a body.";

/// A reply to each route's example, with long lists cut short and made-up timings. A test compares their
/// fields with today's. A key is a path, or "method path" where the methods differ.
const REPLIES: &str = include_str!("replies.json");

pub fn document(routes: &[Route]) -> String {
    let mut named: Vec<_> = routes.iter().flat_map(|route| route.schemas.clone()).collect();
    add_schema::<Failure>(&mut named);
    add_schema::<OpenAiFailure>(&mut named);
    add_schema::<AnthropicFailure>(&mut named);
    // utoipa does not list a type that only a generic field has.
    add_schema::<ChosenTool>(&mut named);
    add_schema::<ContentPart>(&mut named);
    add_schema::<InputBlock>(&mut named);
    add_schema::<StoredPart>(&mut named);
    let schemas: Map<_, _> = named.into_iter().map(|(name, it)| (name, plain(&it))).collect();

    let replies: Value = serde_json::from_str(REPLIES).expect("the examples are JSON");
    let mut paths = Map::new();
    let mut responses = Map::new();
    for route in routes {
        let reply = replies.get(route.paths[0].replace("{*", "{"));
        for path in &route.paths {
            let path = path.replace("{*", "{");
            let mut item = plain(&route.operations);
            for (method, operation) in item.as_object_mut().into_iter().flatten() {
                let words =
                    path.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty());
                operation["operationId"] =
                    words.fold(method.clone(), |id, word| format!("{id}_{word}")).into();
                if method == "get" {
                    move_body_to_query(operation, &schemas);
                }
                if route.is_keyed && method != "get" {
                    let description =
                        "A repeat with this key takes effect once, and gets the first reply.";
                    let schema =
                        json!({"type": "string", "minLength": 1, "maxLength": limits::KEY_BYTES});
                    add_parameter(
                        operation,
                        json!({"name": "Idempotency-Key", "in": "header", "description": description, "schema": schema}),
                    );
                }
                let own = format!("{method} {}", route.paths[0]);
                if let Some(reply) = replies.get(own).or(reply) {
                    operation["responses"]["200"]["content"]["application/json"]["example"] =
                        reply.clone();
                }
                add_level(operation, route.level);
                failures::add(operation, route, &mut responses);
            }
            paths.insert(path, item);
        }
    }
    responses.sort_keys();
    let (mut paths, mut responses) = (Value::from(paths), Value::from(responses));
    let schemas = shapes::simplify(schemas, [&mut paths, &mut responses]);

    let document = json!({
        "openapi": "3.1.0",
        "info": {
            "title": "snapserve",
            "version": env!("CARGO_PKG_VERSION"),
            "description": DESCRIPTION,
            "license": {"name": env!("CARGO_PKG_LICENSE")},
        },
        "paths": paths,
        "components": {
            "schemas": schemas,
            "responses": responses,
            "securitySchemes": {
                "api_key": {"type": "http", "scheme": "bearer", "description": "`--api-key`"},
                "admin_key": {"type": "http", "scheme": "bearer", "description": "`--admin-api-key`, else `--api-key`"},
                "tenant_key": {"type": "http", "scheme": "bearer", "description": "A key from `--tenant-keys`"},
            },
        },
    });
    format!("{document:#}\n")
}

fn plain(part: &impl Serialize) -> Value {
    serde_json::to_value(part).expect("a spec is plain data")
}

fn add_schema<T: ToSchema>(named: &mut Vec<(String, RefOr<Schema>)>) {
    named.push((T::name().into_owned(), T::schema()));
    T::schemas(named);
}

fn add_parameter(operation: &mut Value, parameter: Value) {
    match &mut operation["parameters"] {
        Value::Array(parameters) => parameters.push(parameter),
        absent => *absent = json!([parameter]),
    }
}

fn move_body_to_query(operation: &mut Value, schemas: &Map<String, Value>) {
    let Some(body) =
        operation.as_object_mut().and_then(|fields| fields.shift_remove("requestBody"))
    else {
        return;
    };
    let content = &body["content"]["application/json"];
    let name = shapes::referred(&content["schema"]);
    let request = &schemas[name.expect("a request body is a named schema")];
    for (name, schema) in request["properties"].as_object().into_iter().flatten() {
        let mut parameter = json!({"name": name, "in": "query", "schema": schema});
        if let Some(example) = content["example"].get(name) {
            parameter["example"] = example.clone();
        }
        add_parameter(operation, parameter);
    }
}

fn add_level(operation: &mut Value, level: Level) {
    let (keys, who): (&[&str], _) = match level {
        Level::Open => (&[], "Needs no key."),
        Level::Ordinary => (&["api_key", "tenant_key"], "Takes the API key or a tenant's."),
        Level::Generation => (
            &["api_key", "tenant_key", "admin_key"],
            "Takes the API key or a tenant's. `history: \"append\"` takes the admin key or a \
             tenant's instead, unless a restore is staged.",
        ),
        Level::Any => (&["api_key", "tenant_key", "admin_key"], "Takes any key."),
        Level::Settings => (&["api_key"], "Takes the API key, and no tenant's."),
        Level::Snapshot => (&["admin_key", "tenant_key"], "Takes the admin key or a tenant's."),
        Level::Operator => (&["admin_key"], "Takes the admin key, and no tenant's."),
    };
    let own = operation["description"].as_str().unwrap_or_default();
    operation["description"] = format!("{own}\n\n{who}").trim_start().into();
    operation["security"] = keys.iter().map(|&key| json!({key: []})).collect();
    operation["x-auth-level"] = <&str>::from(level).into();
    if matches!(level, Level::Generation | Level::Any | Level::Snapshot) {
        let description = "With the admin key: the tenant to act for. Also a field of the body.";
        let parameter = json!({"name": "tenant", "in": "query", "description": description, "schema": {"type": "string"}});
        add_parameter(operation, parameter);
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;
    use crate::http::table::routes;

    #[test]
    fn the_committed_spec_is_current() {
        let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("openapi/openapi.json");
        let current = document(&routes());
        if std::env::var_os("UPDATE_OPENAPI").is_some() {
            std::fs::write(&path, &current).unwrap();
        }
        let committed = std::fs::read_to_string(&path).unwrap();
        assert!(
            committed == current,
            "openapi/openapi.json is stale; run this test with UPDATE_OPENAPI=1"
        );
    }

    #[test]
    fn every_operation_has_a_summary_its_keys_and_an_example_of_its_body() {
        let spec: Value = serde_json::from_str(&document(&routes())).unwrap();
        for (path, item) in spec["paths"].as_object().unwrap() {
            for operation in item.as_object().unwrap().values() {
                assert!(operation["summary"].is_string(), "{path}");
                let keyed = operation["security"][0].is_object();
                assert_eq!(keyed, operation["x-auth-level"] != "open", "{path}");
                assert_eq!(keyed, operation["responses"]["401"].is_object(), "{path}");
                let body = &operation["requestBody"]["content"]["application/json"];
                assert!(body.is_null() || body["example"].is_object(), "{path}");
            }
        }
    }

    #[test]
    fn every_reference_resolves() {
        let text = document(&routes());
        let spec: Value = serde_json::from_str(&text).unwrap();
        let references: Vec<_> =
            text.split("\"$ref\": \"#").skip(1).filter_map(|rest| rest.split('"').next()).collect();
        assert!(references.len() > 100);
        for reference in references {
            assert!(spec.pointer(reference).is_some(), "{reference} is missing");
        }
    }

    #[test]
    fn every_object_has_a_plain_name_and_its_own_fields() {
        let mut spec: Value = serde_json::from_str(&document(&routes())).unwrap();
        for (name, schema) in spec["components"]["schemas"].as_object_mut().unwrap() {
            assert!(name.chars().all(char::is_alphanumeric), "{name}");
            schema.as_object_mut().unwrap().remove("type");
        }
        shapes::each_schema(&mut spec, &mut |schema| {
            let is_inline = schema["type"] == "object" && schema.get("properties").is_some();
            assert!(!is_inline && schema.get("allOf").is_none(), "{schema}");
        });
    }

    #[test]
    fn no_two_types_share_a_schema_name() {
        let mut seen = Map::new();
        for (name, schema) in routes().into_iter().flat_map(|route| route.schemas) {
            let earlier = seen.insert(name.clone(), plain(&schema));
            assert!(
                earlier.is_none_or(|earlier| earlier == seen[&name]),
                "two schemas are named {name}"
            );
        }
    }
}
