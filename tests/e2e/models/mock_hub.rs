//! A hub on loopback with one repository. Like the real one, it serves small files itself and
//! redirects large ones to another origin.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::path::Path;
use std::sync::Arc;
use std::thread::JoinHandle;

use aws_lc_rs::digest::{SHA1_FOR_LEGACY_USE_ONLY, SHA256, digest};
use parking_lot::{Mutex, MutexGuard};

use super::files_in;
use crate::support::{Launch, json};

pub const REPOSITORY: &str = "acme/tiny";
pub const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";

#[derive(Default)]
pub struct State {
    pub files: BTreeMap<String, Vec<u8>>,
    /// Makes the repository gated.
    pub token: Option<&'static str>,
    /// Connections drop after this many bytes of a large file.
    pub cut_every: Option<usize>,
    /// No byte of a large file beyond this one is ever sent.
    pub cut_at: Option<usize>,
    pub ignore_ranges: bool,
    /// Closes every connection without an answer.
    pub hang_up: bool,
    /// A file that is served with a flipped bit.
    pub damaged: Option<&'static str>,
    /// Each answers, once, the first request whose path has its text: with this status and header.
    pub failures: Vec<(&'static str, u16, &'static str)>,
    pub requests: Vec<Request>,
    closed: bool,
}

pub struct Request {
    pub head: bool,
    pub path: String,
    pub offset: Option<usize>,
    pub token: Option<String>,
}

pub struct MockHub {
    state: Arc<Mutex<State>>,
    /// The hub, then its content network.
    origins: Vec<(SocketAddr, JoinHandle<()>)>,
}

impl MockHub {
    pub fn serving(folder: impl AsRef<Path>) -> Self {
        let files = files_in(folder.as_ref()).into_iter().map(|file| {
            (file.file_name().unwrap().to_str().unwrap().into(), std::fs::read(&file).unwrap())
        });
        let state = Arc::new(Mutex::new(State { files: files.collect(), ..State::default() }));
        let listeners = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let content = listeners[1].local_addr().unwrap();
        let origins = listeners.map(|listener| {
            let (address, state) = (listener.local_addr().unwrap(), state.clone());
            let serve = move || {
                for mut stream in listener.incoming().flatten().take_while(|_| !state.lock().closed)
                {
                    let Some(request) = read_request(&stream) else { continue };
                    let mut state = state.lock();
                    let reply = state.answer(&request, content);
                    state.requests.push(request);
                    drop(state);
                    let _ = stream.write_all(&reply);
                }
            };
            (address, std::thread::spawn(serve))
        });
        Self { state, origins: origins.into() }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }

    /// A launch that knows only this hub, with empty caches and no token.
    pub fn launch(&self, id: &str) -> Launch {
        let launch = Launch::model_path(id);
        let (home, cache) = (launch.path("hf"), launch.path("model-cache"));
        launch
            .set("--model-cache-dir", cache)
            .env("HF_ENDPOINT", format!("http://{}", self.origins[0].0))
            .env("HF_HOME", &home)
            .env("HF_HUB_CACHE", home.join("hub"))
            .env("HF_TOKEN_PATH", home.join("token"))
            .env("HF_TOKEN", "")
            .env("HUGGING_FACE_HUB_TOKEN", "")
            .env("HF_HUB_OFFLINE", "0")
            .env("NO_PROXY", "127.0.0.1")
    }

    /// The offset of each download of a large file since the last call.
    pub fn take_downloads(&self) -> Vec<usize> {
        let requests = std::mem::take(&mut self.state().requests);
        requests.iter().filter(|r| r.path.starts_with("/content/")).flat_map(|r| r.offset).collect()
    }
}

impl Drop for MockHub {
    fn drop(&mut self) {
        self.state().closed = true;
        for (address, thread) in self.origins.drain(..) {
            let _ = TcpStream::connect(address);
            let _ = thread.join();
        }
    }
}

impl State {
    fn answer(&mut self, request: &Request, content: SocketAddr) -> Vec<u8> {
        let refuse = |status, code| head(status, 0, &format!("X-Error-Code: {code}\r\n"));
        let path = request.path.as_str();
        if self.hang_up {
            return Vec::new();
        }
        if let Some(at) = self.failures.iter().position(|failure| path.contains(failure.0)) {
            let (_, status, header) = self.failures.remove(at);
            return head(status, 0, &format!("{header}\r\n"));
        }
        if let Some(name) = path.strip_prefix("/content/") {
            // As the hub does for its largest files.
            let Some(offset) = request.offset else { return head(400, 0, "") };
            let offset = if self.ignore_ranges { 0 } else { offset };
            let body = self.body(name);
            let end = self.cut_every.map(|count| offset + count).or(self.cut_at);
            let sent = &body[offset..end.unwrap_or(body.len()).clamp(offset, body.len())];
            return [
                &head(if self.ignore_ranges { 200 } else { 206 }, body.len() - offset, ""),
                sent,
            ]
            .concat();
        }
        if let Some(revision) = path.strip_prefix(&format!("/api/models/{REPOSITORY}/revision/")) {
            if !["main", COMMIT].contains(&revision) {
                return refuse(404, "RevisionNotFound");
            }
            let files: Vec<_> = self.files.keys().map(|name| json!({"rfilename": name})).collect();
            let body = json!({"sha": COMMIT, "siblings": files}).to_string().into_bytes();
            return [head(200, body.len(), ""), body].concat();
        }
        let Some(name) = path.strip_prefix(&format!("/{REPOSITORY}/resolve/{COMMIT}/")) else {
            return refuse(401, "RepoNotFound");
        };
        if self.token.is_some() && self.token != request.token.as_deref() {
            return refuse(401, "GatedRepo");
        }
        let Some(file) = self.files.get(name) else { return refuse(404, "EntryNotFound") };
        if name.ends_with(".safetensors") || name.ends_with(".gguf") {
            let (etag, size) = (hex::encode(digest(&SHA256, file)), file.len());
            let linked = format!("X-Linked-ETag: \"{etag}\"\r\nX-Linked-Size: {size}\r\n");
            return head(302, 0, &format!("Location: http://{content}/content/{name}\r\n{linked}"));
        }
        let blob = [format!("blob {}\0", file.len()).as_bytes(), file].concat();
        let etag = hex::encode(digest(&SHA1_FOR_LEGACY_USE_ONLY, &blob));
        let body = if request.head { Vec::new() } else { self.body(name) };
        [head(200, file.len(), &format!("ETag: \"{etag}\"\r\n")), body].concat()
    }

    fn body(&self, name: &str) -> Vec<u8> {
        let mut body = self.files[name].clone();
        if self.damaged == Some(name) {
            *body.last_mut().unwrap() ^= 1;
        }
        body
    }
}

fn head(status: u16, length: usize, headers: &str) -> Vec<u8> {
    format!("HTTP/1.1 {status} -\r\nConnection: close\r\nContent-Length: {length}\r\n{headers}\r\n")
        .into_bytes()
}

fn read_request(stream: &TcpStream) -> Option<Request> {
    let lines = BufReader::new(stream).lines().map_while(Result::ok);
    let lines: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
    let after = |prefix: &str| lines.iter().find_map(|line| line.strip_prefix(prefix));
    Some(Request {
        head: lines.first()?.starts_with("HEAD"),
        path: lines.first()?.split(' ').nth(1)?.into(),
        offset: after("range: bytes=").map(|range| range.trim_end_matches('-').parse().unwrap()),
        token: after("authorization: Bearer ").map(Into::into),
    })
}
