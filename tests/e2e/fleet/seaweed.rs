//! A SeaweedFS server on loopback, with one bucket. It dies with its handle.

use std::fs::{self, File};
use std::iter::repeat_with;
use std::net::TcpListener;
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicU16, Ordering::Relaxed};

use futures_util::TryStreamExt;
use object_store::aws::{AmazonS3, AmazonS3Builder};
use object_store::{ObjectStore, ObjectStoreExt, RetryConfig};
use reqwest::Method;
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;
use tokio::runtime::Runtime;

use crate::support::{Client, Launch, Model, dev_cache, wait_for};

const KEY_ID: &str = "test-key-id";
const SECRET: &str = "test-secret-key";

pub struct Seaweed {
    child: Child,
    endpoint: String,
    s3: AmazonS3,
    runtime: Runtime,
    dir: TempDir,
}

/// Four ports that are free along with the port 10,000 above each, which SeaweedFS takes too.
/// They lie below the range that the system hands out, so other tests do not take them meanwhile.
fn free_ports() -> [u16; 4] {
    static TRIED: AtomicU16 = AtomicU16::new(0);
    let is_free = |port| TcpListener::bind(("127.0.0.1", port)).is_ok();
    let start = 12_000 + (std::process::id() % 90) as u16 * 100;
    let untried = repeat_with(|| start + TRIED.fetch_add(1, Relaxed));
    let mut ports = untried.filter(|&port| is_free(port) && is_free(port + 10_000));
    std::array::from_fn(|_| ports.next().unwrap())
}

impl Seaweed {
    pub fn start() -> Self {
        let dir = tempfile::tempdir().unwrap();
        let [master, volume, filer, s3] = free_ports();
        let (folder, log) = (dir.path().display(), File::create(dir.path().join("log")).unwrap());
        let child = Command::new(dev_cache().join("seaweedfs/bin/weed"))
            .args(["server", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-filer", "-s3"])
            .args(["-s3.port.iceberg=0", "-master.telemetry=false"])
            .args(["-master.volumeSizeLimitMB=64", "-volume.max=50", "-volume.minFreeSpace=0"])
            .arg(format!("-dir={folder}"))
            .args([format!("-master.port={master}"), format!("-volume.port={volume}")])
            .args([format!("-filer.port={filer}"), format!("-s3.port={s3}")])
            .arg(format!("-filer.localSocket={folder}/filer.sock"))
            .arg(format!("-s3.localSocket={folder}/s3.sock"))
            .current_dir(&dir)
            .env_clear()
            .envs([("AWS_ACCESS_KEY_ID", KEY_ID), ("AWS_SECRET_ACCESS_KEY", SECRET)])
            // Growing further volumes in its first seconds would stall every write.
            .env("WEED_MASTER_VOLUME_GROWTH_COPY_1", "1")
            .stdin(Stdio::null())
            .stdout(log.try_clone().unwrap())
            .stderr(log)
            .spawn()
            .expect("SeaweedFS is missing; run scripts/setup-tests");
        let endpoint = format!("http://127.0.0.1:{s3}");
        let s3 = AmazonS3Builder::new()
            .with_endpoint(&endpoint)
            .with_allow_http(true)
            .with_bucket_name("fleet")
            .with_access_key_id(KEY_ID)
            .with_secret_access_key(SECRET)
            .with_retry(RetryConfig { max_retries: 0, ..RetryConfig::default() });
        let (s3, runtime) = (s3.build().unwrap(), Runtime::new().unwrap());
        let mut it = Self { child, endpoint, s3, runtime, dir };

        let filer = Client::new(format!("http://127.0.0.1:{filer}"));
        wait_for("SeaweedFS to take a write", || {
            assert!(it.child.try_wait().unwrap().is_none(), "SeaweedFS stopped");
            std::thread::sleep(std::time::Duration::from_millis(200));
            filer.request(Method::POST, "/buckets/fleet/").send().ok()?;
            let write =
                |_| it.runtime.block_on(it.s3.put(&"ready".into(), "bytes".into())).ok().map(drop);
            (0..3).try_for_each(write)
        });
        it
    }

    /// A replica with a folder of its own, whose keys come from a credentials file.
    pub fn replica(&self, model: Model, prefix: &str) -> Launch {
        self.join(Launch::new(model), prefix)
    }

    pub fn join(&self, launch: Launch, prefix: &str) -> Launch {
        let launch = launch.set("--snapshot-remote", format!("s3://fleet/{prefix}"));
        let file = launch.path("credentials");
        let keys =
            format!("[default]\naws_access_key_id = {KEY_ID}\naws_secret_access_key = {SECRET}\n");
        fs::write(&file, keys).unwrap();
        launch.env("AWS_SHARED_CREDENTIALS_FILE", file).env("AWS_ENDPOINT_URL", &self.endpoint)
    }

    /// The name and the bytes of every object under a prefix.
    pub fn contents(&self, prefix: &str) -> Vec<Vec<u8>> {
        self.runtime.block_on(async {
            let objects: Vec<_> = self.s3.list(Some(&prefix.into())).try_collect().await.unwrap();
            let mut contents = Vec::new();
            for object in objects {
                let bytes = self.s3.get(&object.location).await.unwrap().bytes().await.unwrap();
                contents.push([object.location.as_ref().as_bytes(), &bytes].concat());
            }
            contents
        })
    }

    pub fn put(&self, path: &str, bytes: Vec<u8>) {
        self.runtime.block_on(self.s3.put(&path.into(), bytes.into())).unwrap();
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }
}

impl Drop for Seaweed {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        if std::thread::panicking() {
            let log = fs::read_to_string(self.dir.path().join("log")).unwrap_or_default();
            let last: Vec<_> = log.lines().rev().take(15).collect();
            eprintln!("--- SeaweedFS's last words, newest first ---\n{}", last.join("\n"));
        }
    }
}
