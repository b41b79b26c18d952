//! The routers in `docker/` under a real HAProxy, on loopback.

use std::fs;
use std::iter::repeat_with;
use std::net::{SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::process::{Child, Command};
use std::time::Duration;

use reqwest::Method;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use yaml_rust2::YamlLoader;

use crate::support::{
    Client, Launch, Model, Reply, Server, Value, filler, json, user, wait_for, with,
};

const CONFIG: &str = include_str!("../../../docker/kubernetes/base/haproxy.cfg");
const MANIFEST: &str = include_str!("../../../docker/kubernetes/base/router.yaml");

struct Router {
    _process: Haproxy,
    clients: SocketAddr,
    probe: SocketAddr,
    _dns: UdpSocket,
}

impl Router {
    fn start(replicas: &[Server]) -> Self {
        let (port, path) = liveness_probe();
        let free = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let [clients, probe] = free.map(|listener| listener.local_addr().unwrap());
        let dns = UdpSocket::bind("127.0.0.1:0").unwrap();
        let nameserver = format!("nameserver silent {}", dns.local_addr().unwrap());
        let mut config = CONFIG
            .replace("bind :30000", &format!("bind {clients}"))
            .replace(&format!("bind :{port}"), &format!("bind {probe}"))
            .replace("parse-resolv-conf", &nameserver);
        assert!(!config.contains("bind :"));
        for (number, replica) in replicas.iter().enumerate() {
            let address = replica.url.trim_start_matches("http://");
            config += &format!("    server test{number} {address} no-check\n");
        }
        Self { _process: Haproxy::start(&config, clients, &path), clients, probe, _dns: dns }
    }
}

struct Haproxy(Child);

impl Haproxy {
    /// Waits until it answers at this address and path.
    fn start(config: &str, address: SocketAddr, path: &str) -> Self {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, config).unwrap();
        let process = Command::new("haproxy")
            .args(["-q", "-db", "-f"])
            .arg(file.path())
            .env("PATH", format!("{}:/usr/sbin", std::env::var("PATH").unwrap()))
            .env("REPLICAS", "replicas.invalid")
            .stdout(std::process::Stdio::null())
            .spawn();
        let mut haproxy = Self(process.expect("HAProxy is missing; run scripts/setup-tests"));
        wait_for("the router", || {
            assert!(haproxy.0.try_wait().unwrap().is_none(), "HAProxy stopped");
            status(address, path)
        });
        haproxy
    }
}

impl Drop for Haproxy {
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
    let path = liveness_probe().1;
    let router = Router::start(&[]);
    let Router { clients, probe, .. } = router;
    let idle = |count| -> Vec<_> {
        repeat_with(|| TcpStream::connect(clients).unwrap()).take(count).collect()
    };

    let _some = idle(400);
    assert_eq!([status(clients, &path), status(probe, &path)], [Some(200); 2]);
    let _too_many = idle(700);
    assert_eq!([status(clients, &path), status(probe, &path)], [None, Some(200)]);
}

/// The replicas share no bucket, so a request that changes replicas reuses nothing.
#[test]
fn an_agents_turns_stay_on_one_replica() {
    let replicas = [(); 2].map(|()| Server::start(Model::Llama));
    let router = Router::start(&replicas);
    let client = Client::new(format!("http://{}", router.clients));
    let respond = |header: &str, fields: Value| {
        let request = client.request(Method::POST, "/v1/responses").header(header, header);
        Reply::of(request.json(&with(json!({"max_output_tokens": 16}), fields))).ok()
    };
    let cached = |response: &Value| {
        response["usage"]["input_tokens_details"]["cached_tokens"].as_u64().unwrap()
    };

    let labels = [
        ("x-claude-code-session-id", json!({})),
        ("x-session-id", json!({})),
        ("session-id", json!({})),
        ("other", json!({"prompt_cache_key": "key"})),
    ];
    for (topic, (header, fields)) in labels.into_iter().enumerate() {
        let fields = with(fields, json!({"input": [user(filler(topic, 200))]}));
        respond(header, fields.clone());
        assert!(cached(&respond(header, fields)) > 150, "{header}");
    }
    for _ in &replicas {
        let listed = client.post("/list_session_states", json!({"session_id": "session-id"})).ok();
        assert_ne!(listed["states"], json!([]));
    }

    let mut response = respond("other", json!({"input": filler(4, 200)}));
    for _ in 0..2 {
        let next = json!({"input": "More", "previous_response_id": response["id"]});
        response = respond("other", next);
        assert!(cached(&response) > 150);
    }

    respond("other", json!({"input": filler(5, 200), "conversation_id": "c"}));
    for conversation in [json!("c"), json!("c"), json!({"id": "c"}), json!({"id": "c"})] {
        let next = json!({"input": "More", "conversation": conversation});
        assert!(cached(&respond("other", next)) > 150);
    }
}

#[test]
fn several_models_share_a_port_and_each_keeps_its_own_conversations() {
    let servers = [("chat", Model::Llama), ("code", Model::Hybrid)]
        .map(|(name, model)| Launch::new(model).set("--served-model-name", name).start());
    let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let config = include_str!("../../../docker/models.cfg")
        .replace("127.0.0.1:30001", servers[0].url.trim_start_matches("http://"))
        .replace("127.0.0.1:30002", servers[1].url.trim_start_matches("http://"))
        .replace("bind 127.0.0.1:30000", &format!("bind {address}"));
    let _router = Haproxy::start(&config, address, "/");
    let client = Client::new(format!("http://{address}"));

    for model in ["chat", "code"] {
        let named = json!({"model": model, "conversation_id": "c"});
        let turn = json!({"messages": [user(format!("For {model}"))], "max_tokens": 2});
        assert_eq!(client.chat(with(turn, named.clone()))["model"], model);
        client.post("/save_snapshot", named).ok();
    }
    let stored = client.get("/get_messages?model=chat&conversation_id=c").ok();
    assert_eq!(stored["messages"][0]["content"], "For chat");
    let models = Reply::of(client.request(Method::GET, "/v1/models").header("x-model", "code"));
    assert_eq!(models.ok()["data"][0]["id"], "code");
    assert_eq!(client.post("/v1/completions", json!({"model": "other"})).status, 404);
}
