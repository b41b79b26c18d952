//! What SGLang is started with, and what stops a launch.

use std::fs;

use super::stand_in::{self, noted, set_quirk, started};
use super::{fronting, living};
use crate::support::{Client, Launch, Value, json, run_python};

const FILE: &str = "FILE";
const OPTIONS: &str = "max-total-tokens: 512\ndisable-radix-cache: yes\n";

/// `line` is `NAME=value` words, then arguments. `FILE` in it names a file with `yaml` in it.
fn launch(line: &str, yaml: &str) -> Launch {
    let mut launch = stand_in::launch();
    let (file, control) = (launch.path("sglang.yaml"), launch.path("control"));
    fs::write(&file, format!("{OPTIONS}{yaml}")).unwrap();
    for word in line.split_whitespace() {
        let word = word.replace(FILE, file.to_str().unwrap());
        launch = match word.split_once('=').filter(|_| !word.starts_with('-')) {
            Some((name, "DIR")) => launch.env(name, &control),
            Some((name, value)) => launch.env(name, value),
            None => launch.args([word]),
        };
    }
    launch
}

#[test]
fn sglangs_own_parser_reads_every_launch_as_the_snapshot_mode_table_says() {
    const METRICS: &str = "enable-forward-pass-metrics: true";
    // A launch, the last line of its file, the memory saver, and the metrics.
    let rows = [
        ("", "", false, false),
        ("--enable-memory-saver", "", true, false),
        ("--enable-forward-pass-metrics", "", false, true),
        ("DYN_FORWARDPASS_METRIC_PORT=20380", "", false, true),
        ("DYN_FPM_TRACE=yes", "", false, true),
        ("--fpm-trace", "", false, true),
        ("-- --enable-mem --enable-fo", "", true, true),
        ("-- --config FILE", METRICS, false, true),
        ("-- --config=FILE", "enable-memory-saver: on", true, false),
        ("-- --config FILE", "enable-forward-pass-metrics: false", false, false),
        ("DYN_GMS_USE_V1=true", "", true, false),
        ("DYN_GMS_USE_V1=TRUE", "", false, false),
        ("DYN_GMS_USE_V1=true --no-enable-memory-saver --fpm-trace", "", true, true),
        ("SNAPSHOT_CONTROL_DIR=DIR", "", true, false),
        ("DYN_SNAPSHOT_CONTROL_DIR=DIR --no-enable-memory-saver", "", true, false),
        ("SNAPSHOT_CONTROL_DIR=DIR --enable-forward-pass-metrics --fpm-trace", "", true, false),
        ("SNAPSHOT_CONTROL_DIR=DIR DYN_FORWARDPASS_METRIC_PORT=1 DYN_FPM_TRACE=1", "", true, false),
        ("SNAPSHOT_CONTROL_DIR=DIR -- --enable-forward-pass-metrics --enable-fo", "", true, false),
        ("SNAPSHOT_CONTROL_DIR=DIR SNAPSERVE_WORKER_ARGS=--enable-forward", "", true, false),
        ("SNAPSHOT_CONTROL_DIR=DIR -- --config FILE", METRICS, true, false),
        ("SNAPSHOT_CONTROL_DIR=DIR -- --config=FILE", "enable_forward: yes", true, false),
        ("SNAPSHOT_CONTROL_DIR=DIR -- --conf FILE", "enable-memory-saver: false", true, false),
    ];
    let starts = rows.map(|(line, yaml, ..)| {
        let launch = launch(line, yaml);
        let _server = launch.spawn();
        crate::support::wait_for("the stand-in to start", || noted(&launch, "arguments").pop())
    });

    let parsed = run_python("sglang_parse.py", &json!(starts[..]));

    for (index, (line, _, saver, metrics)) in rows.into_iter().enumerate() {
        let config: Value =
            serde_json::from_str(starts[index]["config"].as_str().unwrap()).unwrap();
        let expected = json!({
            "enable_memory_saver": saver,
            "enable_forward_pass_metrics": metrics,
            "enable_weights_cpu_backup": saver && !line.contains("GMS"),
            "host": "127.0.0.1",
            "api_key": config["api-key"].as_str().unwrap(),
            "admin_api_key": config["api-key"],
            "max_total_tokens": line.contains(FILE).then_some(512),
            "disable_radix_cache": line.contains(FILE),
        });
        assert_eq!(parsed[index], expected, "{line}");
        let mut names = starts[index]["environment"].as_object().unwrap().keys();
        assert!(!names.any(|name| name.contains("FORWARDPASS") || name.contains("FPM")), "{line}");
    }
}

#[test]
fn no_key_is_in_sglangs_arguments_or_the_log_and_ours_do_not_open_it() {
    let launch = launch("SNAPSERVE_ADMIN_API_KEY=our-admin-key --api-key our-api-key", "");
    let server = launch.start();
    server.with_key("our-api-key").post("/generate", stand_in::generation(1)).ok();

    let start = started(&launch);
    let config: Value = serde_json::from_str(start["config"].as_str().unwrap()).unwrap();
    let its_key = config["api-key"].as_str().unwrap();
    let arguments: Vec<String> = serde_json::from_value(start["arguments"].clone()).unwrap();
    let after = |flag| &arguments[1 + arguments.iter().position(|word| word == flag).unwrap()];
    let journal = fs::read_to_string(launch.path("journal")).unwrap();
    assert!(!journal.contains("our-api-key") && !journal.contains("our-admin-key"));
    assert!(!format!("{arguments:?}{}", start["environment"]).contains(its_key));
    assert!(server.log().contains("server_args=") && !server.log().contains(its_key));
    assert!(!fs::exists(after("--config")).unwrap());

    let direct = Client::new(format!("http://127.0.0.1:{}", after("--port")));
    assert_eq!(direct.get("/v1/models").status, 401);
    assert_eq!(direct.with_key("our-api-key").get("/v1/models").status, 401);
    direct.with_key(its_key).get("/v1/models").ok();
}

#[test]
fn flags_that_sglang_shares_are_passed_on_and_the_others_are_named() {
    let launch = launch(
        "--watchdog-timeout 9 --context-length 2K --trust-remote-code --max-disk-gb 1 \
         --sampling-defaults openai -- --tp 2",
        "",
    );
    let server = launch.start();

    let arguments = started(&launch)["arguments"].to_string();
    assert!(arguments.contains("--sampling-defaults=openai"));
    assert!(arguments.ends_with(
        r#""--watchdog-timeout=9","--context-length=2048","--trust-remote-code","--tp","2"]"#
    ));
    let log = server.log();
    let warning = log.lines().find(|line| line.contains("not passed to SGLang")).unwrap();
    assert!(warning.contains("--max-disk-gb") && !warning.contains("--context-length"));
}

#[test]
fn a_launch_that_would_expose_sglang_or_break_a_promise_is_refused() {
    for (line, yaml, refusal) in [
        ("-- --ho 0.0.0.0", "", "--ho cannot be passed to SGLang"),
        ("-- --api-key=sesame", "", "--api-key cannot be passed to SGLang"),
        ("-- --config FILE", "admin-api-key: sesame", "sglang.yaml cannot be passed to SGLang"),
        ("-- --config FILE --config FILE", "", "SGLang takes one --config"),
        ("-- --config FILE", "key: [sesame", "is not valid YAML"),
        ("DYN_GMS_USE_V1=true -- --load-format gms", "", "cannot be used with --load-format gms"),
        ("--worker builtin -- --tp 2", "", "need --worker sglang"),
    ] {
        let launch = launch(line, yaml);
        let said = launch.fails();
        assert!(said.contains(refusal) && !said.contains("sesame"), "{line}: {said}");
        assert!(noted(&launch, "arguments").is_empty(), "{line}");
    }
}

#[test]
fn a_worker_without_the_plug_in_gets_no_tenants_and_no_store() {
    let shared = stand_in::launch().with_tenants();
    assert!(shared.fails().contains("--tenant-keys cannot be used with SGLang"));
    assert_eq!(living(&stand_in::pids(&shared)), []);

    let server = stand_in::launch().start();
    assert!(
        server.log().contains("this worker did not load it") && !server.launch.store().exists()
    );
}

#[test]
fn a_worker_that_does_not_run_as_it_was_told_is_fatal() {
    let switched_on = stand_in::launch_with(&["--enable-fo"]);
    assert!(
        switched_on.fails().contains("enable_forward_pass_metrics = true, but it must be false")
    );
    assert_eq!(living(&stand_in::pids(&switched_on)), []);

    let open = stand_in::launch();
    set_quirk(&open, "ignores-its-key");
    assert!(open.fails().contains("SGLang answers without its key"));
}

#[test]
fn an_sglang_that_knows_no_admins_key_must_be_upgraded() {
    let launch = stand_in::launch();
    set_quirk(&launch, "before-0.5.8");
    assert!(launch.fails().contains("upgrade it to 0.5.8 or later"));
}

#[test]
fn a_worker_that_cannot_start_says_why() {
    let missing = stand_in::launch().set("--worker-command", "/no/such/python").fails();
    assert!(missing.contains(r#"cannot run "/no/such/python""#), "{missing}");

    // Without its site packages, this Python has no SGLang.
    let bare = fronting("org/model", &["-S", "-m", "sglang.launch_server"]).fails();
    assert!(bare.contains("install SGLang, or name a Python that has it"), "{bare}");
}
