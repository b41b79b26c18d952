//! `snapserve config` against golden transcripts. Each shows a launch line, then only the settings
//! that differ from the default launch, then whatever was printed on stderr.

use std::fs;
use std::io::ErrorKind;
use std::net::TcpListener;
use std::process::{Command, Output};

use insta::assert_snapshot;
use serde_json::{Map, Value};
use tempfile::TempDir;

/// A folder to launch in, with no environment but a made-up home and a model that does not exist.
struct Shell(TempDir);

impl Shell {
    fn with(files: &[(&str, &[u8])]) -> Self {
        let folder = tempfile::tempdir().unwrap();
        for (name, bytes) in files {
            fs::write(folder.path().join(name), bytes).unwrap();
        }
        Self(folder)
    }

    /// `line` is `NAME=value` words, then arguments.
    fn run(&self, subcommand: &str, line: &str) -> Output {
        let words: Vec<_> = line.split_whitespace().collect();
        let first_flag = words.iter().position(|word| word.starts_with('-')).unwrap_or(words.len());
        let (variables, arguments) = words.split_at(first_flag);
        Command::new(env!("CARGO_BIN_EXE_snapserve"))
            .current_dir(self.0.path())
            .env_clear()
            .envs([("HOME", "/home/ada"), ("SNAPSERVE_MODEL_PATH", "org/model")])
            .envs(variables.iter().map(|word| word.split_once('=').unwrap()))
            .arg(subcommand)
            .args(arguments)
            .output()
            .unwrap()
    }

    fn settings(&self, line: &str) -> Map<String, Value> {
        let output = self.run("config", line);
        assert!(output.status.success(), "{line}: {}", String::from_utf8_lossy(&output.stderr));
        serde_json::from_slice(&output.stdout).unwrap()
    }

    fn accepted(&self, lines: &[&str]) -> String {
        let default = self.settings("");
        self.transcript(lines, |line, _| {
            show(self.settings(line).iter().filter(|&(key, entry)| default[key] != *entry))
        })
    }

    fn refused(&self, lines: &[&str]) -> String {
        self.transcript(lines, |line, output| {
            assert!(!output.status.success() && output.stdout.is_empty(), "{line} was accepted");
            String::new()
        })
    }

    fn transcript(&self, lines: &[&str], body: impl Fn(&str, &Output) -> String) -> String {
        let entries = lines.iter().map(|line| {
            let output = self.run("config", line);
            format!("$ {line}\n{}{}", body(line, &output), String::from_utf8_lossy(&output.stderr))
        });
        entries.collect::<Vec<_>>().join("\n")
    }
}

fn show<'a>(settings: impl Iterator<Item = (&'a String, &'a Value)>) -> String {
    let lines = settings.map(|(key, entry)| match entry["source"].as_str().unwrap() {
        "host" => format!("{key} depends on the host\n"),
        source => format!("{key} = {} ({source})\n", entry["value"]),
    });
    lines.collect()
}

#[test]
fn the_default_launch_is_as_documented() {
    assert_snapshot!("default", show(Shell::with(&[]).settings("").iter()));
}

#[test]
fn a_flag_beats_a_variable_which_beats_the_file() {
    let file = b"port = 1\nhost = 'localhost'\nsingle-user = true\nmax_disk_gb = '0.5'\n\
                 cors_origin = ['https://a.example', 'http://localhost:3000']\n";
    let transcript = Shell::with(&[("a.toml", file)]).accepted(&[
        "--config a.toml",
        "SNAPSERVE_CONFIG=a.toml SNAPSERVE_PORT=2 SNAPSERVE_SINGLE_USER=off",
        "SNAPSERVE_PORT=2 SNAPSERVE_HOST= --config a.toml --port 3 --no-single-user",
        "SNAPSERVE_PORT=tcp://10.0.0.1:30000 SNAPSERVE_SERVICE_HOST=10.0.0.1",
        "--port 1 --port=2 --no-single-user --single-user --rebuild-stale-state --no-rebuild-stale-state",
        "SNAPSERVE_PORT_30000_TCP_ADDR=10.0.0.1 SNAPSERVE_ROUTER_PORT=tcp://10.0.0.2:80 SNAPSERVE_URL=u",
        "SNAPSERVE_PROT=1",
        "SNAPSERVE_API_KEY_PATH=k SNAPSERVE_CONFG=a.toml SNAPSERVE_MODEL=m SNAPSERVE_ZEBRA=1 snapserve_host=h",
    ]);
    assert_snapshot!("precedence", transcript);
}

#[test]
fn settings_follow_from_each_other() {
    let tenants = b"[tenants.acme]\nkey = 'k1'\nmax_disk_gb = 0.5\n";
    let transcript = Shell::with(&[("key", &[b'0'; 64]), ("tenants.toml", tenants)]).accepted(&[
        "--model=~/m.gguf --served-model-name small --chat-template t.jinja",
        "--context-length 8K --max-running-requests 1 --threads 3 --kv-cache-dtype Q8_0",
        "-m org/other:Q8_0 -c 4096 --sampling-defaults openai",
        "XDG_DATA_HOME=/data XDG_CACHE_HOME=/cache",
        "HF_HOME=~/hub HF_ENDPOINT=http://127.0.0.1:9 HF_HUB_OFFLINE=1 HF_TOKEN=hf_secret",
        "--snapshot-trigger-policy every-n-turns --snapshot-every-n-turns 3 --snapshot-ttl-seconds 1.5",
        "--snapshot-remote s3://bucket/prefix --encryption-key-file key",
        "--no-enable-snapshot-persistence",
        "--no-enable-memory-tiers --max-warm-memory-gb 4",
        "--host 0.0.0.0",
        "--host :: --admin-api-key secret",
        "--host 0.0.0.0 --api-key-file key --tenant-keys tenants.toml --cors-origin * --cors-origin app://x",
    ]);
    assert_snapshot!("derived", transcript);
}

#[test]
fn an_engram_launch_line_starts_with_one_warning() {
    let transcript = Shell::with(&[]).accepted(&[
        "--enable-snapshot-persistence --snapshot-dir /tmp/s --mamba-scheduler-strategy no_buffer \
         --disable-radix-cache --trust-remote-code --mem-fraction-static 0.8 --disable-cuda-graph \
         --disable-piecewise-cuda-graph --conversation-active-timeout 300.0 \
         --conversation-warm-timeout 900.0 --snapshot-keep-named-branches --enable-cross-session-refs \
         --enable-tier-background-cleanup --enable-agent-tools --agent-tool-timeout 30 \
         --agent-max-iterations 10 --agent-max-tool-calls-per-iteration 5",
    ]);
    assert_snapshot!("engram", transcript);
}

#[test]
fn outside_snapshot_mode_each_switch_works() {
    let transcript = Shell::with(&[]).accepted(&[
        "--enable-memory-saver",
        "DYN_GMS_USE_V1=true",
        "DYN_GMS_USE_V1=true --no-enable-memory-saver --enable-forward-pass-metrics",
        "DYN_GMS_USE_V1=True",
        "DYN_FORWARDPASS_METRIC_PORT=20999",
        "DYN_FORWARDPASS_METRIC_PORT= SNAPSHOT_CONTROL_DIR=",
        "--fpm-trace",
        "DYN_FPM_TRACE=YES DYN_FPM_OUTPUT_PATH=/traces",
        "DYN_FPM_TRACE=maybe",
        "DYN_FPM_TRACE=1 --no-fpm-trace",
    ]);
    assert_snapshot!("switches", transcript);
}

#[test]
fn snapshot_mode_saves_memory_and_publishes_nothing_whatever_was_asked() {
    let file = b"enable_memory_saver = false\nenable_forward_pass_metrics = true\n";
    let transcript = Shell::with(&[("a.toml", file)]).accepted(&[
        "SNAPSHOT_CONTROL_DIR=/new DYN_SNAPSHOT_CONTROL_DIR=/old",
        "SNAPSHOT_CONTROL_DIR= DYN_SNAPSHOT_CONTROL_DIR=/old --enable-memory-saver",
        "SNAPSHOT_CONTROL_DIR=/c --no-enable-memory-saver --enable-forward-pass-metrics --fpm-trace",
        "SNAPSHOT_CONTROL_DIR=/c DYN_FORWARDPASS_METRIC_PORT=20380 DYN_FPM_TRACE=1",
        "SNAPSHOT_CONTROL_DIR=/c --config a.toml --api-key-file /mounted/after/restore",
    ]);
    assert_snapshot!("snapshot_mode", transcript);
}

#[test]
fn an_invalid_launch_names_every_problem() {
    let transcript = Shell::with(&[
        ("keys.toml", b"prot = 1\nzebra = 2\nthreads = [1]\nsingle_user = 1\nsingle-user = 0\n[server]\n"),
        ("broken.toml", b"port = 1\napi_key = hunter2\n"),
        ("pasted.toml", "model_path =\u{a0}'m'".as_bytes()),
        ("latin1.toml", b"host = 'caf\xe9'"),
        ("inline.toml", b"admin_api_key = 'hunter2'"),
        ("empty", b"\n"),
        ("echoed", b"\"hunter2\" \r\n"),
        ("number.toml", b"api_key = 0x1f"),
    ])
    .refused(&[
        "SNAPSERVE_MODEL_PATH=",
        "--modle-path m",
        "SNAPSERVE_SINGLE_USER=perhaps --port 65536 --threads 0 --max-disk-gb NaN --drain-seconds -1",
        "--snapshot-trigger-policy always --worker vllm --host http://localhost",
        "--max-disk-gb 0 --snapshot-ttl-seconds 0 --tier-cleanup-interval 0",
        "--single-user --tenant-keys t.toml --snapshot-remote s3://b",
        "--no-enable-snapshot-persistence --snapshot-remote s3://id:hunter2@b",
        "--api-key hunter2 --api-key-file key",
        "SNAPSERVE_API_KEY= --admin-api-key hünter2",
        "--api-key-file missing",
        "--admin-api-key-file empty",
        "--api-key-file echoed",
        "--encryption-key-file echoed",
        "SNAPSERVE_SNAPSHOT_DIR=\"/data\" --config number.toml",
        "--cors-origin https://a.example/ --cors-origin a.example",
        "DYN_FORWARDPASS_METRIC_PORT=30000 HF_ENDPOINT=hub.example",
        "SNAPSHOT_CONTROL_DIR=/c HF_TOKEN=hunter2 AWS_SECRET_ACCESS_KEY=hunter2 --api-key hunter2 --config inline.toml",
        "--config keys.toml",
        "--config broken.toml",
        "SNAPSERVE_MODEL_PATH= --config pasted.toml",
        "--config latin1.toml",
        "--config missing.toml",
    ]);
    assert_eq!(transcript.lines().find(|l| !l.starts_with('$') && l.contains("nter2")), None);
    assert_snapshot!("invalid", transcript);
}

#[test]
fn a_faulty_tenant_file_is_refused_without_showing_a_key() {
    let transcript = Shell::with(&[
        ("none", b""),
        ("singular", b"[tenant.a]\nkey = 'k'"),
        ("keyless", b"[tenants.a]\nmax_disk_gb = 1"),
        ("number", b"[tenants.a]\nkey = 1e5"),
        ("quota", b"[tenants.a]\nkey = 'k'\nmax_disk_gb = -1"),
        ("shared", b"[tenants.a]\nkey = 'k'\n[tenants.b]\nkey = 'k'"),
    ])
    .refused(&[
        "--tenant-keys none",
        "--tenant-keys singular",
        "--tenant-keys keyless",
        "--tenant-keys number",
        "--tenant-keys quota",
        "--tenant-keys shared",
        "--tenant-keys shared --admin-api-key k",
    ]);
    assert_snapshot!("tenants", transcript);
}

#[test]
fn a_file_means_the_same_however_it_was_saved() {
    let text = "served_model_name = 'café'\nport = 7\n";
    let windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    let powershell: Vec<u8> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in [text.as_bytes(), windows.as_bytes(), &powershell] {
        let settings = Shell::with(&[("a.toml", bytes)]).settings("--config a.toml");
        assert_eq!(settings["served_model_name"]["value"], "café");
        assert_eq!(settings["port"]["value"], 7);
    }
}

#[test]
fn config_touches_neither_model_nor_network_nor_disk() {
    let hub = TcpListener::bind("127.0.0.1:0").unwrap();
    hub.set_nonblocking(true).unwrap();
    let shell = Shell::with(&[]);
    let (address, home) = (hub.local_addr().unwrap(), shell.0.path().display());
    let line = format!("HF_ENDPOINT=http://{address} HOME={home}");

    for model in ["org/missing", "./missing.gguf"] {
        let settings = shell.settings(&format!("{line} --model-path {model}"));
        assert_eq!(settings["model_path"]["value"], model);
    }

    assert_eq!(hub.accept().unwrap_err().kind(), ErrorKind::WouldBlock);
    assert_eq!(shell.0.path().read_dir().unwrap().count(), 0);
}

#[test]
fn the_manual_names_every_flag_and_variable() {
    let manual = include_str!("../../docs/configuration.md");
    let help = String::from_utf8(Shell::with(&[]).run("config", "--help").stdout).unwrap();
    let (flags, variables) = help.split_once("Environment only:").unwrap();
    let flags = flags.lines().filter_map(|line| line.split_whitespace().next());
    let variables = variables.lines().filter_map(|line| line.strip_prefix("  "));
    let names: Vec<_> = flags
        .filter(|word| word.starts_with("--"))
        .chain(variables.filter(|line| !line.starts_with(' ')).flat_map(|line| line.split(", ")))
        .collect();
    assert!(names.len() > Shell::with(&[]).settings("").len(), "{names:?}");
    let missing: Vec<_> =
        names.iter().filter(|name| !manual.contains(&format!("`{name}`"))).collect();
    assert!(missing.is_empty(), "not in docs/configuration.md: {missing:?}");
}
