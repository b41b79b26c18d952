//! An S3 bucket on loopback with the faults that a real one cannot be given, and a container's
//! credentials endpoint. Its listings are always empty.

use std::collections::HashMap;
use std::future::pending;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, Bytes};
use axum::extract::{Request, State};
use axum::http::{Method, StatusCode, request::Parts};
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use parking_lot::{Mutex, MutexGuard};
use tokio::runtime::Runtime;
use tokio::time::sleep;

use crate::support::{Launch, Model, json};

/// The least size of an object that `next_large` applies to.
const LARGE: usize = 64 << 10;
/// A slow transfer has this many steps, a second apart.
const STEPS: usize = 7;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Pace {
    Slow,
    /// Stops after its first step.
    Stalled,
    /// So does every write after it. Reads go on.
    StallsAllWrites,
}

#[derive(Default)]
pub struct Contents {
    objects: HashMap<String, (Bytes, String)>,
    writes: usize,
    writes_stall: bool,
    /// Answers 412 to a write with this header, whatever it says.
    pub denies: Option<&'static str>,
    /// Denies this many more writes whose `If-Match` is met.
    pub conflicts: usize,
    /// Another replica rewrites an object just before each `If-Match` on it is judged.
    pub outrun: bool,
    pub next_large: Option<Pace>,
    /// The next conditional write waits, as one does behind other replicas' writes to its object.
    pub queues_a_write: bool,
    pub slow_listings: bool,
    /// The last `Authorization` header, which names the key and the region.
    pub signature: String,
}

type Shared = Arc<Mutex<Contents>>;

pub struct MockBucket {
    pub url: String,
    contents: Shared,
    _runtime: Runtime,
}

impl MockBucket {
    pub fn start() -> Self {
        let (runtime, contents) = (Runtime::new().unwrap(), Shared::default());
        let listener = runtime.block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let app = axum::Router::new().fallback(answer).with_state(contents.clone());
        runtime.spawn(axum::serve(listener, app).into_future());
        Self { url, contents, _runtime: runtime }
    }

    pub fn contents(&self) -> MutexGuard<'_, Contents> {
        self.contents.lock()
    }

    /// A replica with no keys, which cannot fall back on the user's or on a real metadata service.
    pub fn keyless(&self, model: Model) -> Launch {
        let launch = Launch::new(model).set("--snapshot-remote", "s3://bucket/prefix");
        let file = launch.path("credentials");
        launch
            .env("AWS_SHARED_CREDENTIALS_FILE", file)
            .env("AWS_METADATA_ENDPOINT", &self.url)
            .env("AWS_ENDPOINT_URL", &self.url)
    }

    pub fn replica(&self, model: Model) -> Launch {
        self.keyless(model).env("AWS_ACCESS_KEY_ID", "id").env("AWS_SECRET_ACCESS_KEY", "secret")
    }
}

fn header<'a>(request: &'a Parts, name: &str) -> Option<&'a str> {
    request.headers.get(name).map(|value| value.to_str().unwrap())
}

async fn pause(pace: Option<Pace>, step: usize) {
    match pace {
        Some(Pace::Slow) => sleep(Duration::from_secs(1)).await,
        Some(_) if step > 0 => pending().await,
        _ => {}
    }
}

fn paced(bytes: Bytes, pace: Option<Pace>) -> Body {
    let at = move |step| bytes.slice(bytes.len() * step / STEPS..bytes.len() * (step + 1) / STEPS);
    let steps =
        stream::iter((0..STEPS).map(at).enumerate()).then(move |(step, bytes)| async move {
            pause(pace, step).await;
            io::Result::Ok(bytes)
        });
    Body::from_stream(steps)
}

async fn answer(State(contents): State<Shared>, request: Request) -> Response {
    let (request, body) = request.into_parts();
    let authorization = header(&request, "authorization").unwrap_or_default();
    if request.uri.path() == "/credentials" && authorization == "pod-token" {
        let keys = json!({
            "AccessKeyId": "container-id", "SecretAccessKey": "secret", "Token": "token",
            "Expiration": "2999-01-01T00:00:00Z",
        });
        return keys.to_string().into_response();
    }
    contents.lock().signature = authorization.into();
    if request.method != Method::PUT {
        return contents.lock().read(&request);
    }
    let size: usize = header(&request, "content-length").unwrap().parse().unwrap();
    let is_conditional =
        ["if-match", "if-none-match"].iter().any(|it| header(&request, it).is_some());
    let is_queued = is_conditional && std::mem::take(&mut contents.lock().queues_a_write);
    let pace = contents.lock().pace_of_write(size).or(is_queued.then_some(Pace::Slow));
    for step in 0..STEPS {
        pause(pace, step).await;
    }
    match axum::body::to_bytes(body, size).await {
        Ok(bytes) => contents.lock().write(&request, bytes),
        Err(_) => StatusCode::BAD_REQUEST.into_response(),
    }
}

impl Contents {
    fn read(&mut self, request: &Parts) -> Response {
        if request.uri.query().is_some() {
            let pace = self.slow_listings.then_some(Pace::Slow);
            return paced("<ListBucketResult></ListBucketResult>".into(), pace).into_response();
        }
        let Some((bytes, tag)) = self.objects.get(request.uri.path()).cloned() else {
            return StatusCode::NOT_FOUND.into_response();
        };
        let pace =
            self.next_large.take_if(|_| bytes.len() >= LARGE && request.method == Method::GET);
        let headers = [("etag", tag), ("content-length", bytes.len().to_string())];
        (headers, paced(bytes, pace)).into_response()
    }

    fn pace_of_write(&mut self, size: usize) -> Option<Pace> {
        let pace = self.next_large.take_if(|_| size >= LARGE);
        self.writes_stall |= pace == Some(Pace::StallsAllWrites);
        if self.writes_stall { Some(Pace::Stalled) } else { pace }
    }

    /// As under server-side encryption, equal bytes get a new tag each time.
    fn write(&mut self, request: &Parts, bytes: Bytes) -> Response {
        self.writes += 1;
        let (path, tag) = (request.uri.path(), format!("\"tag-{}\"", self.writes));
        let mut old = self.objects.get_mut(path).map(|(_, tag)| tag);
        let is_met = match (header(request, "if-match"), &mut old) {
            (Some(wanted), Some(old)) if wanted == **old && self.outrun => {
                **old = tag.clone();
                false
            }
            (Some(wanted), Some(old)) if wanted == **old => {
                let conflicts = self.conflicts;
                self.conflicts = conflicts.saturating_sub(1);
                conflicts == 0
            }
            (Some(_), _) => false,
            (None, old) => old.is_none() || header(request, "if-none-match").is_none(),
        };
        if !is_met || self.denies.is_some_and(|name| header(request, name).is_some()) {
            return StatusCode::PRECONDITION_FAILED.into_response();
        }
        self.objects.insert(path.into(), (bytes, tag.clone()));
        [("etag", tag)].into_response()
    }
}
