//! The manifests' router under a real HAProxy, on loopback and with no replica behind it.

use std::fs;
use std::iter::repeat_with;
use std::net::{SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::process::{Child, Command};
use std::time::Duration;

use reqwest::Method;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use yaml_rust2::YamlLoader;

use crate::support::{Client, wait_for};

const CONFIG: &str = include_str!("../../../docker/kubernetes/base/haproxy.cfg");
const MANIFEST: &str = include_str!("../../../docker/kubernetes/base/router.yaml");

struct Router(Child);

impl Drop for Router {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// The port and the path that Kubernetes asks.
fn liveness_probe() -> (i64, String) {
    let documents = YamlLoader::load_from_str(MANIFEST).unwrap();
    let container = &documents[1]["spec"]["template"]["spec"]["containers"][0];
    let probe = &container["livenessProbe"]["httpGet"];
    let port = container["ports"].as_vec().unwrap().iter().find(|it| it["name"] == probe["port"]);
    (port.unwrap()["containerPort"].as_i64().unwrap(), probe["path"].as_str().unwrap().into())
}

fn status(address: SocketAddr, path: &str) -> Option<u16> {
    let request = Client::new(format!("http://{address}")).request(Method::GET, path);
    request.timeout(Duration::from_secs(3)).send().ok().map(|reply| reply.status().as_u16())
}

#[test]
fn idle_connections_do_not_fail_the_liveness_probe() {
    let files = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files }).unwrap();
    let (port, path) = liveness_probe();
    let free = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
    let [clients, probe] = free.map(|listener| listener.local_addr().unwrap());
    let dns = UdpSocket::bind("127.0.0.1:0").unwrap();
    let config = CONFIG
        .replace("bind :30000", &format!("bind {clients}"))
        .replace(&format!("bind :{port}"), &format!("bind {probe}"))
        .replace("parse-resolv-conf", &format!("nameserver silent {}", dns.local_addr().unwrap()));
    assert!(!config.contains("bind :"));
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, config).unwrap();
    let haproxy = Command::new("haproxy")
        .args(["-q", "-db", "-f"])
        .arg(file.path())
        .env("PATH", format!("{}:/usr/sbin", std::env::var("PATH").unwrap()))
        .env("REPLICAS", "replicas.invalid")
        .stdout(std::process::Stdio::null())
        .spawn();
    let mut router = Router(haproxy.expect("HAProxy is missing; run scripts/setup-tests"));
    wait_for("the router", || {
        assert!(router.0.try_wait().unwrap().is_none(), "HAProxy stopped");
        status(clients, &path)
    });
    let idle = |count| -> Vec<_> {
        repeat_with(|| TcpStream::connect(clients).unwrap()).take(count).collect()
    };

    let _some = idle(400);
    assert_eq!([status(clients, &path), status(probe, &path)], [Some(200); 2]);
    let _too_many = idle(700);
    assert_eq!([status(clients, &path), status(probe, &path)], [None, Some(200)]);
}
