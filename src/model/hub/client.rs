//! The hub's HTTP API. The token goes to the configured endpoint and nowhere else.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use reqwest::blocking::Response;
use reqwest::header::{CONTENT_LENGTH, ETAG, LOCATION, RANGE};
use reqwest::{Method, StatusCode, Url};
use secrecy::{ExposeSecret, SecretString};
use serde::Deserialize;

use super::ModelId;
use super::retry::{self, LONGEST_WAIT, RETRIES};
use crate::config::HubConfig;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);
/// For each read, not for a whole file.
const READ_TIMEOUT: Duration = Duration::from_secs(120);
const MAX_REDIRECTS: usize = 10;

/// A repository at one commit.
pub struct Listing {
    pub commit: String,
    pub files: Vec<String>,
}

pub struct RemoteFile {
    pub name: String,
    pub size: u64,
    /// SHA-256 for a large file, and git's blob id for a small one.
    pub checksum: String,
    url: Url,
}

pub struct Client<'a> {
    http: reqwest::blocking::Client,
    token: Option<SecretString>,
    endpoint: Url,
    id: &'a ModelId,
}

impl<'a> Client<'a> {
    pub fn new(hub: &HubConfig, id: &'a ModelId) -> Result<Self> {
        let endpoint = Url::parse(&format!("{}/", hub.endpoint.trim_end_matches('/')))
            .context("HF_ENDPOINT is not a URL")?;
        let http = reqwest::blocking::Client::builder()
            .user_agent(concat!("snapserve/", env!("CARGO_PKG_VERSION")))
            .redirect(reqwest::redirect::Policy::none())
            .connect_timeout(CONNECT_TIMEOUT)
            .timeout(READ_TIMEOUT)
            .build()?;
        Ok(Self { http, token: hub.read_token(), endpoint, id })
    }

    pub fn list(&self, retries: u32) -> Result<Listing> {
        #[derive(Deserialize)]
        struct Info {
            sha: String,
            siblings: Vec<Sibling>,
        }
        #[derive(Deserialize)]
        struct Sibling {
            rfilename: String,
        }

        let revision = self.id.revision.replace('/', "%2F");
        let path = format!("api/models/{}/revision/{revision}", self.id.repository);
        let reply = self.send(Method::GET, self.endpoint.join(&path)?, None, retries)?;
        let info: Info = reply.json().context("the hub's list of files makes no sense")?;
        ensure!(is_hex(&info.sha, 40), "the hub named no commit for {}", self.id.repository);
        let files = info.siblings.into_iter().map(|file| file.rfilename).collect();
        Ok(Listing { commit: info.sha, files })
    }

    pub fn describe(&self, commit: &str, name: &str) -> Result<RemoteFile> {
        let url = self.endpoint.join(&format!("{}/resolve/{commit}/{name}", self.id.repository))?;
        let reply = self.send(Method::HEAD, url.clone(), None, RETRIES)?;
        let etag = header(&reply, "x-linked-etag").or(header(&reply, ETAG.as_str()));
        let checksum = etag
            .map(|etag| etag.trim_start_matches("W/").trim_matches('"').to_owned())
            .filter(|etag| is_hex(etag, 64) || is_hex(etag, 40))
            .context("the hub gave no checksum for it")?;
        let size = header(&reply, "x-linked-size").or(header(&reply, CONTENT_LENGTH.as_str()));
        let size =
            size.and_then(|size| size.parse().ok()).context("the hub gave no size for it")?;
        Ok(RemoteFile { name: name.into(), size, checksum, url })
    }

    /// The file from `offset` on, or, with status 200, all of it. The hub refuses its largest files
    /// to a request without a range.
    pub fn open(&self, file: &RemoteFile, offset: u64) -> Result<Response> {
        self.send(Method::GET, file.url.clone(), Some(offset), RETRIES)
    }

    fn send(
        &self,
        method: Method,
        url: Url,
        offset: Option<u64>,
        retries: u32,
    ) -> Result<Response> {
        let mut retried = 0;
        loop {
            let (error, requested) = match self.follow(&method, url.clone(), offset) {
                Ok(reply) if reply.status().is_success() || is_description(&method, &reply) => {
                    return Ok(reply);
                }
                Ok(reply) if retry::is_transient(reply.status().as_u16()) => {
                    (self.refusal(&reply), retry::requested_wait(reply.headers()))
                }
                Ok(reply) => return Err(self.refusal(&reply)),
                Err(unreachable) => (unreachable, None),
            };
            let wait = requested.unwrap_or(retry::backoff(retried));
            if wait > LONGEST_WAIT {
                return Err(error.context(format!("the hub asks for a wait of {wait:?}")));
            }
            if retried == retries {
                return Err(error);
            }
            retried += 1;
            tracing::warn!("retry {retried} of {retries} in {wait:?}: {error:#}");
            std::thread::sleep(wait);
        }
    }

    /// Follows redirects by hand, because a large file's checksum is on the redirect itself.
    fn follow(&self, method: &Method, mut url: Url, offset: Option<u64>) -> Result<Response> {
        for _ in 0..MAX_REDIRECTS {
            let mut request = self.http.request(method.clone(), url.clone());
            if let Some(token) = &self.token
                && url.origin() == self.endpoint.origin()
            {
                request = request.bearer_auth(token.expose_secret());
            }
            if let Some(offset) = offset {
                request = request.header(RANGE, format!("bytes={offset}-"));
            }
            // Without the URL, which may be a signed one.
            let reply = request.send().map_err(reqwest::Error::without_url).with_context(|| {
                format!(
                    "cannot reach {} for {}; check the network and HF_ENDPOINT, or give \
                     --model-path a local model",
                    url.origin().ascii_serialization(),
                    self.id.repository
                )
            })?;
            let is_redirect = reply.status().is_redirection() && !is_description(method, &reply);
            match header(&reply, LOCATION.as_str()) {
                Some(location) if is_redirect => url = url.join(location)?,
                _ => return Ok(reply),
            }
        }
        Err(anyhow!("the hub redirects without end"))
    }

    fn refusal(&self, reply: &Response) -> anyhow::Error {
        let ModelId { repository, revision, .. } = self.id;
        let token = match self.token {
            Some(_) => "check that HF_TOKEN belongs to an account with access",
            None => "set HF_TOKEN to the token of an account with access",
        };
        match (reply.status(), header(reply, "x-error-code")) {
            (_, Some("GatedRepo")) => anyhow!(
                "{repository} is gated; accept its terms on its page of the hub, and {token}"
            ),
            (_, Some("RevisionNotFound")) => anyhow!("{repository} has no revision {revision}"),
            (_, Some("EntryNotFound")) => anyhow!("{repository} lacks that file"),
            // The hub does not tell strangers whether a private repository exists.
            (
                status @ (StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN | StatusCode::NOT_FOUND),
                _,
            ) => {
                anyhow!(
                    "{repository} is no local path, and the hub has no such public model \
                     ({status}); check the spelling, or, if it is private, {token}"
                )
            }
            (status @ StatusCode::TOO_MANY_REQUESTS, _) if self.token.is_none() => anyhow!(
                "the hub answered {status} for {repository}; try again later, or set HF_TOKEN for \
                 a higher limit"
            ),
            (status, _) => anyhow!("the hub answered {status} for {repository}; try again later"),
        }
    }
}

/// Whether this is a redirect that says all that a HEAD request asks.
fn is_description(method: &Method, reply: &Response) -> bool {
    method == Method::HEAD
        && reply.status().is_redirection()
        && header(reply, "x-linked-size").is_some()
}

fn header<'a>(reply: &'a Response, name: &str) -> Option<&'a str> {
    reply.headers().get(name)?.to_str().ok()
}

pub fn is_hex(text: &str, digits: usize) -> bool {
    text.len() == digits && text.bytes().all(|digit| matches!(digit, b'0'..=b'9' | b'a'..=b'f'))
}
