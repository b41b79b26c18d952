//! A client of a running server. Each route gets its own key, and no other.

use std::env;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use clap::Args;
use reqwest::blocking::{RequestBuilder, Response};
use reqwest::{Method, StatusCode, Url, redirect};
use secrecy::{ExposeSecret, SecretString};
use serde_json::Value;

use crate::config::settings::{DEFAULT_URL, Setting, TABLE, URL_VARIABLE};
use crate::config::{KeySource, is_loopback, parse_secret};
use crate::sys::printable;

#[derive(Args)]
#[command(next_help_heading = "Connection")]
pub struct Connection {
    /// The server [default: $SNAPSERVE_URL, or http://127.0.0.1:30000]
    #[arg(long, global = true)]
    url: Option<String>,
    /// The server's API key, or a tenant's [default: $SNAPSERVE_API_KEY]
    #[arg(long, global = true, value_name = "KEY", conflicts_with = "api_key_file")]
    api_key: Option<String>,
    /// Read that key from a file [default: $SNAPSERVE_API_KEY_FILE]
    #[arg(long, global = true, value_name = "FILE")]
    api_key_file: Option<PathBuf>,
    /// The key for snapshot routes, if they have their own [default: $SNAPSERVE_ADMIN_API_KEY]
    #[arg(long, global = true, value_name = "KEY", conflicts_with = "admin_api_key_file")]
    admin_api_key: Option<String>,
    /// Read that key from a file [default: $SNAPSERVE_ADMIN_API_KEY_FILE]
    #[arg(long, global = true, value_name = "FILE")]
    admin_api_key_file: Option<PathBuf>,
    /// How long to wait for each answer
    #[arg(long, global = true, value_name = "SECONDS", default_value_t = 300)]
    timeout: u32,
}

pub struct Client {
    http: reqwest::blocking::Client,
    base: String,
    api_key: Option<SecretString>,
    admin_key: Option<SecretString>,
}

#[derive(Clone, Copy)]
pub enum Route {
    Ordinary(&'static str),
    Admin(&'static str),
}

/// The server answered, and said no.
#[derive(Debug, thiserror::Error)]
#[error("{message} (HTTP {})", status.as_u16())]
pub struct Refusal {
    pub status: StatusCode,
    message: String,
}

impl Connection {
    pub fn open(self) -> anyhow::Result<Client> {
        let given = self.url.or_else(|| variable(URL_VARIABLE)).unwrap_or(DEFAULT_URL.into());
        let full = if given.contains("://") { given } else { format!("http://{given}") };
        let url = Url::parse(&full).ok().filter(|url| ["http", "https"].contains(&url.scheme()));
        let url = url.with_context(|| format!("--url must look like {DEFAULT_URL}"))?;
        let mut http = reqwest::blocking::Client::builder()
            .timeout(Duration::from_secs(self.timeout.into()))
            .redirect(redirect::Policy::none());
        if is_loopback(url.host_str().unwrap_or_default().trim_matches(['[', ']'])) {
            http = http.no_proxy();
        }
        if url.scheme() == "http" {
            // A small image has no root certificates, and plain HTTP needs none.
            http = http.tls_certs_only([]);
        }
        let admin: (&Setting, &Setting) = (&TABLE.admin_api_key, &TABLE.admin_api_key_file);
        Ok(Client {
            http: http.build()?,
            // OpenAI clients are given a base that ends in /v1, and people paste that.
            base: url.as_str().trim_end_matches('/').trim_end_matches("/v1").to_owned(),
            api_key: key(self.api_key, self.api_key_file, (&TABLE.api_key, &TABLE.api_key_file))?,
            admin_key: key(self.admin_api_key, self.admin_api_key_file, admin)?,
        })
    }
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|text| !text.is_empty())
}

/// The server's own variables apply, so that a probe inside its container needs no flags.
fn key(
    inline: Option<String>,
    file: Option<PathBuf>,
    settings: (&Setting, &Setting),
) -> anyhow::Result<Option<SecretString>> {
    let set = |setting: &Setting| setting.variables().iter().find_map(|name| variable(name));
    let read = |inline: Option<String>, file: Option<PathBuf>| {
        let unusable = |problem| anyhow!("cannot use --{}: {problem}", settings.0.long());
        let inline = inline.map(|key| parse_secret(&key).map_err(unusable));
        inline.or_else(|| Some(KeySource::File(file?).read()))
    };
    read(inline, file)
        .or_else(|| read(set(settings.0), set(settings.1).map(Into::into)))
        .transpose()
}

impl Client {
    /// The server's address, without `/v1`.
    pub fn url(&self) -> &str {
        &self.base
    }

    pub fn api_key(&self) -> Option<&SecretString> {
        self.api_key.as_ref()
    }

    pub fn get(&self, path: &'static str) -> anyhow::Result<Value> {
        json(self.request(Method::GET, Route::Ordinary(path), |request| request)?)
    }

    pub fn call(&self, route: Route, body: &Value) -> anyhow::Result<Value> {
        json(self.send(route, |request| request.json(body))?)
    }

    /// Every page of a listing.
    pub fn list(&self, route: Route, field: &str, mut body: Value) -> anyhow::Result<Vec<Value>> {
        let mut items = Vec::new();
        loop {
            let mut page = self.call(route, &body)?;
            let found = page[field].as_array_mut();
            items.append(found.with_context(|| format!("the reply has no {field:?} list"))?);
            match page["next_cursor"].take() {
                Value::Null => return Ok(items),
                cursor if cursor == body["cursor"] => bail!("the server repeats a page"),
                cursor => body["cursor"] = cursor,
            }
        }
    }

    /// Posts whatever `fill` adds, and gives back a successful response with its body unread.
    pub fn send(
        &self,
        route: Route,
        fill: impl FnOnce(RequestBuilder) -> RequestBuilder,
    ) -> anyhow::Result<Response> {
        self.request(Method::POST, route, fill)
    }

    fn request(
        &self,
        method: Method,
        route: Route,
        fill: impl FnOnce(RequestBuilder) -> RequestBuilder,
    ) -> anyhow::Result<Response> {
        let (path, key, flags) = match route {
            Route::Ordinary(path) => (path, self.api_key.as_ref(), "--api-key-file"),
            Route::Admin(path) => {
                let key = self.admin_key.as_ref().or(self.api_key.as_ref());
                (path, key, "--admin-api-key-file or --api-key-file")
            }
        };
        let mut request = self.http.request(method, format!("{}{path}", self.base));
        if let Some(key) = key {
            request = request.bearer_auth(key.expose_secret());
        }
        let response = fill(request).send().map_err(|error| self.unanswered(error))?;
        let status = response.status();
        if status.is_success() {
            return Ok(response);
        }
        let mut message = complaint(&response.json().unwrap_or_default())
            .unwrap_or_else(|| format!("{path} gave no reason; is this a snapserve server?"));
        if status == StatusCode::UNAUTHORIZED {
            message += &format!("; give the key with {flags}");
        }
        Err(Refusal { status, message }.into())
    }

    fn unanswered(&self, error: reqwest::Error) -> anyhow::Error {
        let hint = if error.is_timeout() { "--timeout waits longer" } else { "check --url" };
        let cause = anyhow::Error::from(error).root_cause().to_string();
        anyhow!("no answer from {}: {cause}; {hint}", self.base)
    }
}

/// Engram reports some failures in the body of a 200.
pub fn json(response: Response) -> anyhow::Result<Value> {
    let status = response.status();
    let reply = response.json::<Value>().ok().filter(Value::is_object);
    let reply = reply.context("the reply is not a JSON object; is this a snapserve server?")?;
    if reply["success"] == false {
        let message = complaint(&reply).unwrap_or_else(|| "the server gave no reason".into());
        return Err(Refusal { status, message }.into());
    }
    Ok(reply)
}

fn complaint(reply: &Value) -> Option<String> {
    reply["message"].as_str().or(reply["error"]["message"].as_str()).map(printable)
}
