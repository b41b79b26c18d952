use super::*;

#[test]
fn several_choices_compute_the_prompt_once_and_the_first_is_the_head() {
    for model in [Model::Llama, Model::Hybrid] {
        let server = Server::start(model);
        begin(&server, ["one"]);
        let computed = || {
            let metrics = server.get("/metrics").text();
            let count =
                metrics.lines().find_map(|it| it.strip_prefix("snapserve_computed_tokens_total "));
            count.unwrap().parse::<u64>().unwrap()
        };
        let (before, sampled) =
            (computed(), json!({"n": 3, "temperature": 5, "seed": 1, "max_tokens": 8}));
        let reply = server.chat(turn(&filler(0, 300), sampled.clone()));
        let once = reply["reuse"]["computed_tokens"].as_u64().unwrap();
        assert!(once > 300 && computed() - before < once + 40, "{once}, {}", computed() - before);
        assert_eq!(
            (&reply["usage"]["completion_tokens"], listed(&server, "c").as_str()),
            (&json!(24), "1 2")
        );

        let messages = [0, 1, 2].map(|at| &reply["choices"][at]["message"]);
        assert!(messages[0] != messages[1] && messages[1] != messages[2]);
        assert_eq!(
            &server.post("/get_messages", about(json!({"last": 1}))).ok()["messages"][0],
            messages[0]
        );

        let (before, unstored) = (
            computed(),
            json!({"messages": [user(filler(1, 300))], "n": 3, "store": false, "max_tokens": 2}),
        );
        assert_eq!(
            [0, 1].map(
                |_| server.chat(unstored.clone())["reuse"]["reused_tokens"].as_u64() < Some(20)
            ),
            [true; 2]
        );
        assert!(computed() - before < 2 * (once + 60));

        let again = turn(&filler(0, 300), with(sampled, json!({"snapshot_id": "c-t1"})));
        let chunks: Vec<_> =
            server.stream(CHAT, again).map(|it| it["choices"][0].clone()).collect();
        for index in 0..3 {
            let own = chunks.iter().filter(|it| it["index"] == index);
            assert_eq!(own.clone().next_back().unwrap()["finish_reason"], "length");
            assert!(own.filter_map(|it| it["delta"]["content"].as_str()).any(|it| !it.is_empty()));
        }
    }
}

#[test]
fn a_stop_string_ends_a_reply_even_within_its_schema() {
    let server = Server::start(Model::Qwen3);
    let schema = json!({"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"]});
    let format = json!({"type": "json_schema", "json_schema": {"schema": schema}});
    let reply = server.chat(json!({"messages": [user("Hi")], "response_format": format, "stop": [":"], "max_tokens": 200}));
    assert_eq!(reply["choices"][0]["finish_reason"], "stop");
    assert!(
        reply["choices"][0]["message"]["content"].as_str().unwrap().trim_end().ends_with("\"a\"")
    );
}

#[test]
fn launch_flags_that_cannot_do_what_they_say_are_named_and_the_server_serves() {
    let server =
        Launch::new(Model::Llama).set("--gpu-layers", "99").set("--kv-cache-dtype", "f32").start();
    begin(&server, ["one"]);
    for warning in ["WARN the model runs on the CPU: this build", "twice the memory of f16"] {
        assert!(server.log().contains(warning), "{}", server.log());
    }
    let info = server.get("/server_info").ok();
    assert_eq!(info["worker_device"], "the CPU");
    assert_eq!(info["worker_speculation"], true);
}

#[test]
fn a_delete_during_several_choices_leaves_none_of_them() {
    let server = Server::start(Model::Llama);
    let request = json!({"history": "full", "n": 6, "max_tokens": 300, "temperature": 5});
    let mut chunks = server.stream(CHAT, turn("a private question", request));
    chunks.find(|it| it["choices"][0]["index"] == 1).unwrap();
    server.post("/delete_conversation", about(json!({}))).ok();
    assert!(chunks.any(|it| it["choices"][0]["index"] == 5));
    chunks.count();
    let asked = server.chat(json!({"messages": [user("a private question")], "max_tokens": 0}));
    assert_eq!(asked["reuse"]["reused_tokens"], 0);
}
