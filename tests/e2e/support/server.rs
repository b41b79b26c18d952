//! A `snapserve serve` process. It dies with its handle, and a failing test prints its log.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::ops::Deref;
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::Arc;

use rustix::process::{Pid, Signal, kill_process};
use tempfile::{NamedTempFile, TempDir};

use super::{Client, Model, dev_cache, wait_for};

/// How to start a server. Clones share its folder, and so its store.
#[derive(Clone)]
pub struct Launch {
    dir: Arc<TempDir>,
    /// Flags with one value each, where a later one replaces an earlier.
    settings: Vec<(&'static str, OsString)>,
    args: Vec<OsString>,
    env: Vec<(String, OsString)>,
    open_files: Option<u32>,
}

impl Launch {
    pub fn new(model: Model) -> Self {
        Self::model_path(model.path())
    }

    pub fn model_path(path: impl AsRef<OsStr>) -> Self {
        let dir = Arc::new(tempfile::tempdir().unwrap());
        let store = dir.path().join("store");
        Self { dir, settings: Vec::new(), args: Vec::new(), env: Vec::new(), open_files: None }
            .set("--model-path", path)
            .set("--snapshot-dir", store)
            .set("--model-cache-dir", dev_cache().join("model-cache"))
            .set("--port", "0")
            .set("--threads", "1")
    }

    /// Gives a flag its value, in place of any that it had.
    pub fn set(mut self, flag: &'static str, value: impl AsRef<OsStr>) -> Self {
        self.settings.retain(|(known, _)| *known != flag);
        self.settings.push((flag, value.as_ref().into()));
        self
    }

    /// Adds arguments as they are. They win over the harness's own.
    pub fn args(mut self, args: impl IntoIterator<Item: AsRef<OsStr>>) -> Self {
        self.args.extend(args.into_iter().map(|arg| arg.as_ref().into()));
        self
    }

    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.env.push((name.into(), value.as_ref().into()));
        self
    }

    /// Has the tenants `a` and `b`, and an admin key. `Server::tenants` gives their clients.
    /// The CPU computes, but its cache is laid out, saved and loaded as a GPU's is.
    pub fn simulating_gpu(self, simulates: bool) -> Self {
        if simulates { self.env("SNAPSERVE_SIMULATED_GPU", "1") } else { self }
    }

    pub fn with_tenants(self) -> Self {
        let file = self.path("tenants.toml");
        fs::write(&file, "[tenants.a]\nkey = 'key-of-a'\n[tenants.b]\nkey = 'key-of-b'").unwrap();
        self.set("--tenant-keys", file).set("--admin-api-key", "admin-key")
    }

    pub fn open_files(self, limit: u32) -> Self {
        Self { open_files: Some(limit), ..self }
    }

    /// A place in a temporary folder that lasts as long as this launch.
    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    pub fn store(&self) -> PathBuf {
        self.path("store")
    }

    pub fn command(&self) -> Command {
        let binary = env!("CARGO_BIN_EXE_snapserve");
        let mut command = Command::new(binary);
        if let Some(limit) = self.open_files {
            command = Command::new("sh");
            command.args(["-c", &format!(r#"ulimit -n {limit} && exec "$0" "$@""#), binary]);
        }
        command.arg("serve");
        for (flag, value) in &self.settings {
            if !self.args.iter().any(|arg| arg == flag) {
                command.arg(flag).arg(value);
            }
        }
        // The developer's own settings and cloud keys are no part of a test.
        for (name, _) in std::env::vars_os() {
            let text = name.to_string_lossy();
            if ["SNAPSERVE_", "AWS_", "RUST_LOG"].iter().any(|prefix| text.starts_with(prefix)) {
                command.env_remove(&name);
            }
        }
        command.args(&self.args).envs(self.env.iter().cloned());
        command
    }

    /// Starts the process without waiting for it to listen.
    pub fn spawn(&self) -> Server {
        let log = NamedTempFile::new_in(self.dir.path()).unwrap();
        let output = || File::options().append(true).open(log.path()).unwrap();
        let child =
            self.command().stdin(Stdio::null()).stdout(output()).stderr(output()).spawn().unwrap();
        Server { launch: self.clone(), client: Client::new(""), child, log }
    }

    #[track_caller]
    pub fn start(&self) -> Server {
        let mut server = self.spawn();
        server.wait_until_ready();
        server
    }

    /// What a launch that must fail has to say.
    #[track_caller]
    pub fn fails(&self) -> String {
        let mut server = self.spawn();
        let status = wait_for("the launch to fail", || {
            assert!(server.address().is_none(), "the server started");
            server.child.try_wait().unwrap()
        });
        assert!(matches!(status.code(), Some(1 | 2)), "not a clean refusal: {status}");
        server.log()
    }
}

/// Derefs to a `Client` without a key.
pub struct Server {
    /// What `restart` starts.
    pub launch: Launch,
    client: Client,
    child: Child,
    log: NamedTempFile,
}

impl Server {
    #[track_caller]
    pub fn start(model: Model) -> Self {
        Launch::new(model).start()
    }

    #[track_caller]
    pub fn wait_until_ready(&mut self) {
        self.client = Client::new(wait_for("the server to listen", || {
            let exit = self.child.try_wait().unwrap();
            assert!(exit.is_none(), "the server did not start: {exit:?}");
            self.address()
        }));
    }

    fn address(&self) -> Option<String> {
        let log = self.log();
        let (_, rest) = log.split_once("listening on ")?;
        Some(rest[..rest.find(|c: char| c.is_whitespace() || c == '"')?].into())
    }

    /// All that this process and its worker have written so far.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.log.path()).unwrap()).into_owned()
    }

    pub fn tenants(&self) -> [Client; 2] {
        ["key-of-a", "key-of-b"].map(|key| self.with_key(key))
    }

    pub fn admin(&self) -> Client {
        self.with_key("admin-key")
    }

    pub fn pid(&self) -> Pid {
        Pid::from_child(&self.child)
    }

    #[track_caller]
    pub fn worker_pid(&self) -> Pid {
        let info = self.get("/get_server_info").ok();
        Pid::from_raw(info["worker_pid"].as_i64().unwrap() as i32).unwrap()
    }

    pub fn signal(&mut self, signal: Signal) {
        // Once it has been waited for, its id may be another process's.
        if self.child.try_wait().unwrap().is_none() {
            kill_process(self.pid(), signal).unwrap();
        }
    }

    #[track_caller]
    pub fn wait(&mut self) -> ExitStatus {
        wait_for("the server to exit", || self.child.try_wait().unwrap())
    }

    #[track_caller]
    pub fn kill9(&mut self) {
        self.signal(Signal::KILL);
        self.wait();
    }

    #[track_caller]
    pub fn terminate(&mut self) -> ExitStatus {
        self.signal(Signal::TERM);
        self.wait()
    }

    /// Starts again on the same store and a new port, after an orderly stop if it still runs.
    #[track_caller]
    pub fn restart(&mut self) {
        if self.child.try_wait().unwrap().is_none() {
            let status = self.terminate();
            assert!(status.success(), "the server did not stop cleanly: {status}");
        }
        *self = self.launch.start();
    }
}

impl Deref for Server {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.client
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        if std::thread::panicking() {
            eprintln!("--- the server's log ---\n{}", self.log());
        }
    }
}
