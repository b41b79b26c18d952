//! The real server and worker under real CRIU, through the scripts that users run. These need root.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use rustix::process::{Pid, Signal, geteuid, kill_process};

use super::{children, is_alive, next_turn, say, tamper_with, tcp_ports};
use crate::support::{Client, Launch, Model, Value, dev_cache, json, wait_for};

const KEY: &str = "sk-4f1c9b7e-never-in-an-image";

fn script(name: &str) -> Command {
    assert!(geteuid().is_root(), "CRIU needs root; without it, scripts/test leaves this test out");
    let mut command =
        Command::new(Path::new(env!("CARGO_MANIFEST_DIR")).join("scripts").join(name));
    command
        .env("SNAPSERVE", env!("CARGO_BIN_EXE_snapserve"))
        .env("CRIU", dev_cache().join("criu/criu"));
    // Snapshot mode would refuse a developer's own secrets.
    for name in ["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"]
    {
        command.env_remove(name);
    }
    command
}

#[track_caller]
pub fn succeeds(command: &mut Command) -> String {
    let Output { status, stdout, stderr } = command.output().unwrap();
    assert!(status.success(), "{command:?}: {}", String::from_utf8_lossy(&stderr));
    String::from_utf8(stdout).unwrap()
}

pub fn capture(launch: &Launch) -> Command {
    let mut command = script("pod-snapshot");
    command.arg("capture").arg(launch.path("pod")).args(launch.command().get_args().skip(1));
    command
}

pub fn restore(launch: &Launch, name: &str) -> Command {
    let mut command = script("pod-snapshot");
    command.arg("restore").arg(launch.path("pod")).arg(launch.path(name));
    command
}

/// A restored server. It dies with its handle.
pub struct Replica {
    pub client: Client,
    pub pid: i32,
    pub folder: PathBuf,
}

impl Replica {
    pub fn start(restore: &mut Command) -> Self {
        let report = succeeds(restore);
        let folder = PathBuf::from(restore.get_args().last().unwrap());
        let pid = fs::read_to_string(folder.join("pid")).unwrap().trim().parse().unwrap();
        let url = report.split_whitespace().last().unwrap();
        Self { client: Client::new(url).with_key(KEY), pid, folder }
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_raw(self.pid).unwrap(), signal).unwrap();
    }
}

impl Drop for Replica {
    fn drop(&mut self) {
        if is_alive(self.pid) {
            self.signal(Signal::KILL);
        }
        if std::thread::panicking() {
            eprintln!("--- a clone's log ---\n{:#?}", fs::read_to_string(self.folder.join("log")));
        }
    }
}

fn image_holds(launch: &Launch, text: &str) -> bool {
    let mut grep = Command::new("grep");
    let status = grep.args(["-rqaF", "-e", text]).arg(launch.path("pod")).status().unwrap();
    assert!(matches!(status.code(), Some(0 | 1)));
    status.success()
}

#[test]
fn two_clones_of_one_image_serve_at_once_each_as_itself() {
    let launch = Launch::new(Model::Hybrid);
    let names = ["east", "west"];
    // An earlier server saved a conversation to each store, and went on with it undisturbed.
    let expected = names.map(|name| {
        let earlier = launch.clone().set("--snapshot-dir", launch.path("live")).start();
        say(&earlier, name, "full", &format!("The wind is from the {name}.")).ok();
        earlier.post("/save_snapshot", json!({"conversation_id": name})).ok();
        let store = launch.path(&format!("{name}-store"));
        succeeds(Command::new("cp").arg("-a").arg(launch.path("live")).arg(store));
        next_turn(&earlier, name)
    });
    assert_ne!(expected[0], expected[1]);

    let key_file = launch.path("api-key");
    fs::write(&key_file, KEY).unwrap();
    let launch = launch.set("--api-key-file", &key_file).set("--port", "1");
    let traces = launch.path("traces");
    let metrics_on = [
        ("DYN_FORWARDPASS_METRIC_PORT", "0"),
        ("DYN_FPM_TRACE", "1"),
        ("DYN_FPM_OUTPUT_PATH", traces.to_str().unwrap()),
    ];
    let profile = launch.path("profile");
    fs::write(&profile, format!("exec 7>{:?}", launch.path("left-open"))).unwrap();
    let original = [("POD_NAME", "the-original"), ("BASH_ENV", profile.to_str().unwrap())];
    succeeds(capture(&launch).envs(metrics_on).envs(original));
    assert!(launch.path("left-open").exists() && !image_holds(&launch, "left-open"));
    assert!(image_holds(&launch, "the-original"), "the search cannot see the process's memory");
    assert!(!image_holds(&launch, KEY));

    let clones = names.map(|name| {
        let mut command = restore(&launch, name);
        command.env("SNAPSERVE_SNAPSHOT_DIR", launch.path(&format!("{name}-store")));
        command.env("SNAPSERVE_PORT", "0").env("POD_NAME", name).envs(metrics_on);
        Replica::start(&mut command)
    });

    // First, because these are what a generator captured with the image would repeat.
    let [east, west] = clones.each_ref().map(|clone| {
        let sampling = json!({"max_new_tokens": 32, "temperature": 5, "ignore_eos": true});
        let reply =
            clone.client.post("/generate", json!({"text": "Hi", "sampling_params": sampling})).ok();
        let instance = clone.client.get("/server_info").ok()["instance_id"].take();
        [instance, reply["meta_info"]["id"].clone(), reply["output_ids"].clone()]
    });
    east.iter().zip(&west).for_each(|(east, west)| assert_ne!(east, west));

    for ((clone, name), expected) in clones.iter().zip(names).zip(expected) {
        assert_eq!(next_turn(&clone.client, name), expected);
        let mut probe = Command::new(env!("CARGO_BIN_EXE_snapserve"));
        let report = succeeds(probe.args(["probe", "--url", &clone.client.url, "--api-key", KEY]));
        assert!(report.ends_with("\npassed\n"), "{report}");
        Client::new(&clone.client.url).get("/server_info").error(401, "unauthorized");

        let info = clone.client.get("/server_info").ok();
        let keys = ["pod_name", "restored", "worker_memory_saver", "worker_forward_pass_metrics"];
        assert_eq!(json!(keys.map(|key| &info[key])), json!([name, true, true, false]));
        let [port] = tcp_ports(clone.pid, true)[..] else { panic!("not one listener") };
        assert!(port != 1 && clone.client.url.ends_with(&format!(":{port}")));
    }
    assert!(!traces.exists());

    // A clone is a whole server: it replaces a dead worker, and stops in order.
    let clone = &clones[0];
    kill_process(Pid::from_raw(children(clone.pid)[0]).unwrap(), Signal::KILL).unwrap();
    wait_for("a new worker", || {
        clone.client.get("/metrics").text().contains("worker_restarts_total 1").then_some(())
    });
    next_turn(&clone.client, names[0]);
    assert_eq!(clone.client.get("/server_info").ok()["worker_forward_pass_metrics"], false);
    clone.signal(Signal::TERM);
    wait_for("the clone to stop", || (!is_alive(clone.pid)).then_some(()));
    assert!(!clone.folder.join("snapserve-restore-ready").exists());
}

#[test]
fn a_clone_accepts_a_fresh_copy_of_its_model_but_not_other_weights() {
    let launch = Launch::model_path("");
    let model = launch.path("model.gguf");
    fs::copy(Model::SlidingWindow.path(), &model).unwrap();
    let launch = launch.set("--model-path", &model);
    succeeds(&mut capture(&launch));

    fs::remove_file(&model).unwrap();
    fs::copy(Model::SlidingWindow.path(), &model).unwrap();
    let on_another_node = Replica::start(&mut restore(&launch, "copy"));
    on_another_node.client.get("/health_generate").ok();
    drop(on_another_node);

    tamper_with(&model);
    let refused = restore(&launch, "tampered").output().unwrap();
    let message = String::from_utf8_lossy(&refused.stderr);
    assert!(!refused.status.success() && message.contains("model.gguf"), "{message}");
    assert!(!launch.path("tampered/snapserve-restore-ready").exists());
}

#[test]
fn a_real_models_image_is_small() {
    let mut measure = script("measure_pod_snapshot.py");
    measure.args(["--runs", "1", "--", "--threads", "1", "--model-cache-dir"]);
    let figures = succeeds(measure.arg(dev_cache().join("model-cache")));

    let figures: Value = serde_json::from_str(&figures).unwrap();
    assert!(figures["image_mib"].as_f64().unwrap() <= 64.0, "{figures}");
}
