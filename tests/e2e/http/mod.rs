//! The HTTP contract: routes, keys, bodies, limits and the shapes of replies.

mod auth;
mod bodies;
mod contract;
mod generation;
mod habits;
mod histories;
mod inner_json;
mod limits;
mod responses;
mod snapshots;
mod tools;

use reqwest::Method;

use crate::support::{Client, Reply, Value, json, user};

const CHAT: &str = "/v1/chat/completions";

/// `base` with these fields added or replaced.
fn with(base: &Value, fields: Value) -> Value {
    let mut body = base.clone();
    body.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    body
}

/// A short greedy chat with these fields.
fn hello(fields: Value) -> Value {
    with(&json!({"messages": [user("Hello")], "max_tokens": 4, "temperature": 0}), fields)
}

fn list(value: &Value) -> &[Value] {
    value.as_array().unwrap_or_else(|| panic!("not a list: {value}"))
}

/// The texts at `pointer` in a stream's chunks, joined.
fn joined(chunks: &[Value], pointer: &str) -> String {
    chunks.iter().filter_map(|chunk| chunk.pointer(pointer)?.as_str()).collect()
}

/// One method of one path, as the server's own spec describes it.
struct Operation {
    method: Method,
    path: String,
    spec: Value,
}

impl Operation {
    fn all(client: &Client) -> Vec<Self> {
        let spec = client.get("/openapi.json").ok();
        let mut all = Vec::new();
        for (path, item) in spec["paths"].as_object().unwrap() {
            for (method, spec) in item.as_object().unwrap() {
                let method = method.to_uppercase().parse().unwrap();
                all.push(Self { method, path: path.clone(), spec: spec.clone() });
            }
        }
        all
    }

    fn send_example(&self, client: &Client) -> Reply {
        let (mut path, mut query) = (self.path.clone(), Vec::new());
        for parameter in self.spec["parameters"].as_array().into_iter().flatten() {
            let name = parameter["name"].as_str().unwrap();
            let example = match &parameter["example"] {
                Value::Null => continue,
                Value::Array(items) => &items[0],
                example => example,
            };
            let text = example.as_str().map_or(example.to_string(), str::to_owned);
            if parameter["in"] == "path" {
                path = path.replace(&format!("{{{name}}}"), &text);
            } else {
                query.push((name, text));
            }
        }
        let request = client.request(self.method.clone(), &path).query(&query);
        Reply::of(match self.spec.pointer("/requestBody/content/application~1json/example") {
            Some(example) => request.json(example),
            None => request,
        })
    }
}
