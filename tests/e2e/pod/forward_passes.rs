//! Forward-pass metrics, as a pyzmq subscriber and a reader of the trace see them.

use std::fs;
use std::io::{BufRead, BufReader};
use std::net::TcpListener;
use std::process::Stdio;

use super::{say, tcp_ports};
use crate::support::{Launch, Model, Server, Value, json, python, wait_for};

/// Makes three requests, checks the records against their replies, and gives the records.
fn published(server: &Server) -> Vec<Value> {
    let log = server.log();
    let endpoint = log.split_once("metrics on ").unwrap().1.split_whitespace().next().unwrap();
    let mut subscriber =
        python("forward_passes.py").arg(endpoint).stdout(Stdio::piped()).spawn().unwrap();
    let lines = BufReader::new(subscriber.stdout.take().unwrap()).lines();
    let mut records = lines.map(|line| serde_json::from_str::<Value>(&line.unwrap()).unwrap());
    let is_heartbeat = |record: &Value| record["wall_time"] == 0.0;
    let heartbeat = records.find(is_heartbeat).expect("no heartbeat");

    let replies = [
        say(server, "a", "full", &"A prompt of several passes. ".repeat(120)).ok(),
        say(server, "a", "append", "More.").ok(),
        say(server, "b", "full", "Hello").ok(),
    ];
    let total = |of: &[Value], path: &str| -> u64 {
        of.iter().map(|item| item.pointer(path).and_then(Value::as_u64).unwrap()).sum()
    };
    // Each reply's first token comes from its prefill, and a token that was guessed has no pass.
    let guessed = total(&replies, "/timings/draft_n_accepted");
    let decodes = total(&replies, "/usage/completion_tokens") - 3 - guessed;
    let mut seen = vec![heartbeat];
    while total(&seen, "/scheduled_requests/num_decode_requests") < decodes
        || !is_heartbeat(seen.last().unwrap())
    {
        seen.push(records.next().expect("too few records"));
    }
    subscriber.kill().unwrap();
    subscriber.wait().unwrap();

    let scheduled = |key: &str| total(&seen, &format!("/scheduled_requests/{key}"));
    assert_eq!(scheduled("num_decode_requests"), decodes);
    assert_eq!(scheduled("sum_prefill_tokens"), total(&replies, "/reuse/computed_tokens"));
    let prompts = replies.iter().map(|reply| reply["usage"]["prompt_tokens"].as_u64().unwrap());
    let mut lengths = Vec::from_iter(prompts.flat_map(|prompt| prompt..prompt + 11));
    lengths.sort_unstable();
    let least: u64 = lengths[..decodes as usize].iter().sum();
    let most: u64 = lengths[guessed as usize..].iter().sum();
    assert!((least..=most).contains(&scheduled("sum_decode_kv_tokens")));
    let reused = &replies[1]["reuse"]["reused_tokens"];
    assert!(
        seen.iter().any(|record| record["scheduled_requests"]["sum_prefill_kv_tokens"] == *reused)
    );

    let instance = server.get("/server_info").ok()["instance_id"].take();
    for (record, counter) in seen.iter().zip(seen[0]["counter_id"].as_u64().unwrap()..) {
        assert_eq!([&record["worker_id"], &record["counter_id"]], [&instance, &json!(counter)]);
    }
    seen
}

#[test]
fn the_port_variable_alone_publishes_every_token() {
    published(&Launch::new(Model::Llama).env("DYN_FORWARDPASS_METRIC_PORT", "0").start());
}

/// One test, because all three publish on the default port.
#[test]
fn the_flag_publishes_and_either_trace_switch_also_writes_the_records() {
    // A loopback address of its own keeps that port free, even beside another run of the suite.
    let [_, a, b, c] = std::process::id().to_be_bytes();
    let launch = Launch::new(Model::Hybrid).set("--host", format!("127.{}.{b}.{c}", a + 1));
    let traces = launch.path("traces");
    let launch = launch.env("DYN_FPM_OUTPUT_PATH", &traces);

    let server = launch.clone().args(["--enable-forward-pass-metrics"]).start();
    assert!(tcp_ports(server.pid().as_raw_pid(), true).contains(&20380));
    published(&server);
    assert!(!traces.exists());
    drop(server);

    for launch in [launch.clone().args(["--fpm-trace"]), launch.clone().env("DYN_FPM_TRACE", "On")]
    {
        let mut server = launch.start();
        let records = published(&server);
        assert!(server.terminate().success());

        let file = traces.join(format!("{}.jsonl", records[0]["worker_id"].as_str().unwrap()));
        let lines = fs::read_to_string(file).unwrap();
        let traced: Vec<Value> =
            lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
        assert_eq!(traced[0]["counter_id"], 0);
        assert!(traced.windows(records.len()).any(|run| run == records));
        fs::remove_dir_all(&traces).unwrap();
    }
}

#[test]
fn a_request_that_waits_for_a_slot_is_reported_as_queued() {
    let launch = Launch::new(Model::Llama).args(["--fpm-trace", "--max-running-requests", "1"]);
    let traces = launch.path("traces");
    let server =
        launch.env("DYN_FORWARDPASS_METRIC_PORT", "0").env("DYN_FPM_OUTPUT_PATH", &traces).start();
    let trace = traces.read_dir().unwrap().next().unwrap().unwrap().path();
    let generate = |tokens: &[u32], most: u32| json!({"input_ids": tokens, "sampling_params": {"max_new_tokens": most, "ignore_eos": true}});

    let mut running = server.stream("/generate", generate(&[20, 21], 8000));
    running.next();
    std::thread::scope(|scope| {
        scope.spawn(|| server.post("/generate", generate(&[30, 31, 32, 33, 34], 1)).ok());
        let queued = r#""queued_requests":{"num_prefill_requests":1,"sum_prefill_tokens":5,"#;
        wait_for("a queued request", || {
            fs::read_to_string(&trace).unwrap().contains(queued).then_some(())
        });
        drop(running);
    });
}

#[test]
fn an_ordinary_launch_opens_no_metrics_socket() {
    let server = Server::start(Model::Llama);
    assert_eq!(tcp_ports(server.pid().as_raw_pid(), true).len(), 1);
    assert_eq!(server.get("/server_info").ok()["worker_forward_pass_metrics"], false);
}

#[test]
fn a_busy_metrics_port_is_named() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = taken.local_addr().unwrap().port().to_string();
    let log = Launch::new(Model::Llama).env("DYN_FORWARDPASS_METRIC_PORT", &port).fails();
    assert!(log.contains(&format!("forward-pass metrics on 127.0.0.1:{port}")), "{log}");
}
