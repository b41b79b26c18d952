//! One SGLang server: a process tree, on a private port, behind a key.
//!
//! A `Process` exists only once its server has shown that it runs with what was resolved.

use std::collections::HashSet;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use reqwest::header::{CONNECTION, CONTENT_TYPE};
use reqwest::{Client, RequestBuilder, Response, StatusCode, redirect};
use secrecy::{ExposeSecret, SecretString};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::net::TcpSocket;

use super::launch::Launch;
use super::plugin::{self, Findings};
use super::tree::Tree;
use crate::sys::random_bytes;

const POLL: Duration = Duration::from_millis(100);
/// Generous: moving a large model's weights off a GPU takes a minute.
const CALL_DEADLINE: Duration = Duration::from_secs(300);
/// SGLang closes a connection after five idle seconds, and a request must not race with that.
const KEEP_ALIVE: Duration = Duration::from_secs(2);

pub struct Process {
    pub tree: Tree,
    pub link: Link,
    pub report: Report,
    pub model: Model,
    pub findings: Findings,
    /// Where the plug-in listens, if it moves state.
    pub socket: PathBuf,
    /// How many sockets listened on its port at the start.
    listeners: usize,
}

/// HTTP to one server.
pub struct Link {
    client: Client,
    address: SocketAddr,
    key: SecretString,
}

/// The settings that the server says it runs with. One that it does not know is off.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Report {
    host: String,
    pub enable_memory_saver: bool,
    pub enable_forward_pass_metrics: bool,
    pub enable_metrics: bool,
    pub incremental_streaming_output: bool,
    /// The longest prompt that its cache has room for.
    pub max_req_input_len: Option<u32>,
    weight_cache_mode: Option<String>,
}

#[derive(Clone, Deserialize)]
pub struct Model {
    pub id: String,
    pub max_model_len: u32,
}

impl Report {
    /// With a weight cache the weights belong to a daemon, and SGLang dies if told to release them.
    pub fn owns_weights(&self) -> bool {
        self.weight_cache_mode.as_deref().is_none_or(|mode| mode == "off")
    }
}

impl Process {
    /// Has no deadline, because SGLang may be downloading its model. Dropping it ends the tree.
    pub async fn spawn(launch: &Launch) -> anyhow::Result<Self> {
        // Bound but not listening, this keeps the port from others until SGLang binds it too.
        let reservation = TcpSocket::new_v4()?;
        reservation.set_reuseaddr(true)?;
        reservation.bind((Ipv4Addr::LOCALHOST, 0).into())?;
        let link = Link::to(reservation.local_addr()?)?;
        let line = launch
            .command_line(link.address, &link.key)
            .context("cannot prepare SGLang's files")?;
        let key_file = line.config_file();
        let folder = line.folder.path().to_owned();
        let tree = Tree::spawn(line, link.key.clone()).await?;

        tokio::select! {
            () = link.until_warm() => {}
            ending = tree.ended() => bail!(launch.explain(&ending)),
        }
        std::fs::remove_file(key_file).context("cannot remove the file with SGLang's key")?;
        match link.check(launch).await {
            Ok((report, model)) => {
                let mut findings = Findings::read(&folder);
                if findings.model.is_some() && link.is_engram().await {
                    findings = Findings::nothing("Engram keeps its own snapshots");
                }
                let socket = plugin::socket(&folder);
                let listeners = link.listeners();
                Ok(Self { tree, link, report, model, findings, socket, listeners })
            }
            Err(mismatch) => {
                tree.kill().await;
                Err(mismatch)
            }
        }
    }

    /// CRIU lets a second clone listen on the same port, where either would get the other's calls.
    pub fn shares_its_port(&self) -> bool {
        self.link.listeners() > self.listeners
    }
}

impl Link {
    fn to(address: SocketAddr) -> anyhow::Result<Self> {
        let client = Client::builder()
            .no_proxy()
            .tls_certs_only([])
            .redirect(redirect::Policy::none())
            .pool_idle_timeout(KEEP_ALIVE)
            .build()?;
        Ok(Self { client, address, key: hex::encode(random_bytes::<32>()).into() })
    }

    fn listeners(&self) -> usize {
        let table = std::fs::read_to_string("/proc/net/tcp").unwrap_or_default();
        let host = u32::from_ne_bytes(Ipv4Addr::LOCALHOST.octets());
        let ours = format!("{host:08X}:{:04X} 00000000:0000 0A ", self.address.port());
        // By inode, because a table that changes while it is read can repeat a row.
        let rows = table.lines().filter(|row| row.contains(&ours));
        rows.map(|row| row.split_whitespace().nth(9)).collect::<HashSet<_>>().len()
    }

    fn url(&self, path: &str) -> String {
        format!("http://{}{path}", self.address)
    }

    /// Dropping the future or the reply closes the connection.
    pub async fn send(
        &self,
        path: &'static str,
        body: Option<Vec<u8>>,
    ) -> reqwest::Result<Response> {
        let request = self.request(path, body);
        let first = request.try_clone().expect("its body is in memory").send().await;
        match first {
            // After a 500 it closes the connection unannounced, and the next request may meet that.
            Err(error) if error.is_request() && !error.is_connect() => request.send().await,
            first => first,
        }
    }

    /// A GET, or a POST of JSON.
    fn request(&self, path: &'static str, body: Option<Vec<u8>>) -> RequestBuilder {
        let url = self.url(path);
        let request = match body {
            None => self.client.get(url),
            Some(body) => self.client.post(url).header(CONTENT_TYPE, "application/json").body(body),
        };
        request.bearer_auth(self.key.expose_secret())
    }

    /// A call of our own, which must succeed.
    pub async fn call(&self, path: &'static str, body: Option<Value>) -> reqwest::Result<Response> {
        let request = self.request(path, body.map(|body| body.to_string().into()));
        once(request).await?.error_for_status()
    }

    pub async fn ask<T: DeserializeOwned>(
        &self,
        path: &'static str,
        body: Option<Value>,
    ) -> anyhow::Result<T> {
        let answer = async { self.call(path, body).await?.json().await };
        answer.await.with_context(|| format!("SGLang's {path} failed"))
    }

    async fn is_engram(&self) -> bool {
        let listing = once(self.request("/list_snapshots", Some(b"{}".into()))).await;
        listing.is_ok_and(|reply| reply.status() != StatusCode::NOT_FOUND)
    }

    async fn until_warm(&self) {
        while self.call("/health", None).await.is_err() {
            tokio::time::sleep(POLL).await;
        }
    }

    /// Fails unless the server runs as it was launched, and is closed to callers without its key.
    pub async fn check(&self, launch: &Launch) -> anyhow::Result<(Report, Model)> {
        #[derive(Deserialize)]
        struct Models {
            data: Vec<Model>,
        }

        let report: Report = self.ask("/server_info", None).await?;
        let settings: [(_, Value, Value); 3] = [
            ("host", report.host.as_str().into(), self.address.ip().to_string().into()),
            ("enable_memory_saver", report.enable_memory_saver.into(), launch.memory_saver.into()),
            (
                "enable_forward_pass_metrics",
                report.enable_forward_pass_metrics.into(),
                launch.forward_pass_metrics.into(),
            ),
        ];
        for (name, actual, resolved) in settings {
            ensure!(
                actual == resolved,
                "SGLang runs with {name} = {actual}, but it must be {resolved}; \
                 remove whatever sets it from --worker-command"
            );
        }
        let keyless = once(self.client.get(self.url("/v1/models"))).await?;
        ensure!(
            keyless.status() == StatusCode::UNAUTHORIZED,
            "SGLang answers without its key; --worker-command must pass on all its arguments"
        );
        let models: Models = self.ask("/v1/models", None).await?;
        Ok((report, models.data.into_iter().next().context("SGLang lists no model")?))
    }
}

/// Leaves no connection open, for a pod's image to hold.
async fn once(request: RequestBuilder) -> reqwest::Result<Response> {
    request.header(CONNECTION, "close").timeout(CALL_DEADLINE).send().await
}
