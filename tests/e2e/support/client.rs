//! HTTP as a user's client sees it.

use std::io::{BufRead, BufReader, Lines};
use std::sync::LazyLock;

use reqwest::Method;
use reqwest::blocking::{RequestBuilder, Response};
use reqwest::header::HeaderMap;

use super::{DEADLINE, Value};

/// Keeps no connection, so that a restart never meets a stale one.
static HTTP: LazyLock<reqwest::blocking::Client> = LazyLock::new(|| {
    let builder = reqwest::blocking::Client::builder().no_proxy().pool_max_idle_per_host(0);
    builder.timeout(DEADLINE).build().unwrap()
});

#[derive(Clone)]
pub struct Client {
    /// `http://HOST:PORT`.
    pub url: String,
    key: Option<String>,
}

impl Client {
    pub fn new(url: impl Into<String>) -> Self {
        Self { url: url.into(), key: None }
    }

    pub fn with_key(&self, key: &str) -> Self {
        Self { url: self.url.clone(), key: Some(key.into()) }
    }

    /// For raw bodies and extra headers. `Reply::of` sends it.
    pub fn request(&self, method: Method, path: &str) -> RequestBuilder {
        let request = HTTP.request(method, format!("{}{path}", self.url));
        match &self.key {
            Some(key) => request.bearer_auth(key),
            None => request,
        }
    }

    #[track_caller]
    pub fn get(&self, path: &str) -> Reply {
        Reply::of(self.request(Method::GET, path))
    }

    #[track_caller]
    pub fn post(&self, path: &str, body: Value) -> Reply {
        Reply::of(self.request(Method::POST, path).json(&body))
    }

    /// A chat completion that must succeed.
    #[track_caller]
    pub fn chat(&self, body: Value) -> Value {
        self.post("/v1/chat/completions", body).ok()
    }

    /// Posts with `"stream": true`. Dropping the events disconnects.
    #[track_caller]
    pub fn stream(&self, path: &str, mut body: Value) -> Events {
        body["stream"] = true.into();
        let response = self.request(Method::POST, path).json(&body).send().unwrap();
        assert_eq!(response.status(), 200, "{:?}", response.text());
        Events { lines: BufReader::new(response).lines(), done: false }
    }
}

pub struct Reply {
    pub status: u16,
    pub headers: HeaderMap,
    pub bytes: Vec<u8>,
    /// Null where the body is not JSON.
    pub json: Value,
}

impl Reply {
    #[track_caller]
    pub fn of(request: RequestBuilder) -> Self {
        let response = request.send().unwrap();
        let (status, headers) = (response.status().as_u16(), response.headers().clone());
        let bytes = response.bytes().unwrap().to_vec();
        Self { status, headers, json: serde_json::from_slice(&bytes).unwrap_or_default(), bytes }
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.bytes).into_owned()
    }

    /// The body of a reply that must have status 200.
    #[track_caller]
    pub fn ok(self) -> Value {
        assert_eq!(self.status, 200, "{}", self.text());
        self.json
    }

    /// The message of a reply that must be this error, in either error shape.
    #[track_caller]
    pub fn error(self, status: u16, code: &str) -> String {
        let error = self.json.get("error").unwrap_or(&self.json);
        assert_eq!((self.status, error["code"].as_str()), (status, Some(code)), "{}", self.text());
        error["message"].as_str().unwrap().into()
    }
}

/// The JSON of each server-sent event.
pub struct Events {
    lines: Lines<BufReader<Response>>,
    /// Whether `[DONE]` has arrived.
    pub done: bool,
}

impl Iterator for Events {
    type Item = Value;

    fn next(&mut self) -> Option<Value> {
        for line in &mut self.lines {
            match line.unwrap().strip_prefix("data:").map(str::trim) {
                Some("[DONE]") => self.done = true,
                Some(data) => return Some(serde_json::from_str(data).unwrap()),
                None => {}
            }
        }
        None
    }
}
