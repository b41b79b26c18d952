//! `/recent_requests`, and the timings of replies.

use super::dated;
use crate::support::*;

fn recent(client: &Client, request: Value) -> Value {
    client.post("/recent_requests", request).ok()
}

fn latest(client: &Client) -> Value {
    recent(client, json!({}))["requests"][0].take()
}

#[test]
fn a_miss_is_told_in_words_and_ranked_by_its_cost() {
    for model in [Model::Llama, Model::Hybrid] {
        let server = Server::start(model);
        for day in ["Sunday", "Monday"] {
            server.chat(dated(day, json!({})));
        }
        let reply = server.chat(dated("Friday", json!({"prompt_cache_key": "run"})));

        let request = latest(&server);
        assert_eq!((&request["rid"], &request["session_id"]), (&reply["id"], &json!("run")));
        assert_eq!(request["computed_tokens"], reply["reuse"]["computed_tokens"]);
        assert_eq!(request["timings"], reply["timings"]);
        assert_eq!(request["cause"], "system prompt: `Monday` became `Friday`", "{request}");
        let change = &request["change"];
        assert_eq!((&change["role"], &change["index"]), (&json!("system"), &json!(0)));
        for (side, day) in [("stored", "Today is Monday. 0 "), ("sent", "Today is Friday. 0 ")] {
            let text = change[side].as_str().unwrap();
            assert!(text.contains(day) && text.len() < 200, "{text}");
        }

        let mut edited = dated("Friday", json!({}));
        edited["messages"][1] = user(format!("Bye {}", filler(1, 100)));
        server.chat(edited.clone());
        edited["messages"][1] = user(format!("Ciao {}", filler(1, 100)));
        server.chat(edited);
        let all = recent(&server, json!({"limit": 1}));
        let [first, second] = &all["causes"].as_array().unwrap()[..] else { panic!("{all}") };
        assert_eq!(all["requests"][0]["change"]["index"], 1);
        assert_eq!((&first["rid"], &first["requests"]), (&reply["id"], &json!(2)));
        assert!(first["tokens"].as_u64() > Some(1000), "{first}");
        assert_eq!(second["cause"], "user message: `Bye` became `Ciao`");
        assert_eq!(recent(&server, json!({"session_id": "run"}))["requests"], json!([request]));
    }
}

fn instructed(system: &str, question: &str) -> Value {
    json!({"messages": [{"role": "system", "content": system}, user(question)], "max_tokens": 2})
}

fn causes(client: &Client) -> Vec<String> {
    let all = recent(client, json!({}));
    let words = |cause: &Value| cause["cause"].as_str().unwrap().to_owned();
    all["causes"].as_array().unwrap().iter().map(words).collect()
}

#[test]
fn unrelated_prompts_are_no_cause_and_quote_nothing_of_each_other() {
    for model in [Model::Llama, Model::Hybrid] {
        let server = Server::start(model);
        server.chat(instructed("You are a pirate.", "Where is the treasure?"));
        server.chat(instructed("You translate to French.", "Good morning"));
        server.chat(instructed("You translate to French.", "Where is the station?"));
        for topic in ["Cats", "Dogs"] {
            let input = format!("{topic} are kept as pets in most countries of the world.");
            server.post("/v1/embeddings", json!({"input": input, "conversation_id": topic})).ok();
        }
        assert_eq!(causes(&server), [""; 0]);
        assert!(!server.get("/recent_requests").text().contains("pirate"));
    }
}

#[test]
fn a_changed_date_is_quoted_whole_wherever_it_is_and_whatever_is_asked() {
    let server = Server::start(Model::Llama);
    for (opening, other_question) in [("", false), ("", true), ("Today is ", true)] {
        let salt = json!({"cache_salt": format!("{opening}{other_question}")});
        for (topic, day) in [(1, "January 2"), (2, "January 3")] {
            let system = format!("{opening}{day}. You are a helpful assistant.");
            let question = if other_question { filler(topic, 200 * topic) } else { "Hi".into() };
            server.chat(with(instructed(&system, &question), salt.clone()));
        }
        let request = latest(&server);
        assert_eq!(request["cause"], "system prompt: `January 2` became `January 3`", "{request}");
        assert!(!request.to_string().contains("<|"), "{request}");
    }
    assert_eq!(causes(&server).len(), 2);
}

#[test]
fn truncation_is_a_cause_of_its_own() {
    let server = Launch::new(Model::Llama).set("--context-length", "1024").start();
    for turn in 0..16 {
        let history = if turn == 0 { "full" } else { "append" };
        let fields = json!({"conversation_id": "c", "history": history, "truncation": "auto", "max_tokens": 2});
        server.chat(with(json!({"messages": [user(filler(turn, 100))]}), fields));
    }
    let all = causes(&server);
    assert!(all.len() == 1 && all[0].starts_with("truncation: "), "{all:?}");
}

#[test]
fn a_changed_tool_is_blamed_on_the_tools() {
    let server = Server::start(Model::Qwen3);
    for name in ["search", "lookup"] {
        let function = json!({"name": name, "description": filler(1, 300)});
        server
            .chat(dated("Monday", json!({"tools": [{"type": "function", "function": function}]})));
    }
    let request = latest(&server);
    assert_eq!(request["cause"], "tools: `search` became `lookup`");
    assert_eq!(
        (&request["change"]["role"], &request["change"]["index"]),
        (&json!("tools"), &json!(null))
    );
}

#[test]
fn text_stays_out_of_logs_and_metrics_and_leaves_with_either_side() {
    for deleted in ["stored", "sent"] {
        let server = Launch::new(Model::Llama).env("RUST_LOG", "snapserve=trace").start();
        server.chat(dated("Monday", json!({"conversation_id": "stored"})));
        server.chat(dated("Friday", json!({"conversation_id": "sent"})));
        let shown = || server.get("/recent_requests").text();
        assert!(shown().contains("Monday") && shown().contains("Friday"));
        let own = recent(&server, json!({"conversation_id": deleted}))["requests"].take();
        assert_eq!((&own[0]["conversation_id"], &own[1]), (&json!(deleted), &json!(null)));

        server.post("/delete_conversation", json!({"conversation_id": deleted})).ok();

        let seen = [shown(), server.log(), server.get("/metrics").text()].concat();
        assert!(!seen.contains("Monday") && !seen.contains("Friday"), "{seen}");
        assert!(!shown().contains(&format!(r#""conversation_id":"{deleted}""#)));
    }
}

#[test]
fn no_text_is_kept_of_an_unstored_request_or_shown_across_salts() {
    let server = Server::start(Model::Llama);
    server.chat(dated("Monday", json!({})));
    server.chat(dated("Friday", json!({"store": false})));
    server.chat(dated("Sunday", json!({"cache_salt": "other"})));

    let all = server.get("/recent_requests");
    assert!(!all.text().contains("day"), "{}", all.text());
    assert_eq!(all.ok()["requests"][1]["miss_reason"], "not_stored");

    server.chat(dated("Friday", json!({"store": false, "prompt_cache_key": "run"})));
    assert_eq!(latest(&server)["change"]["now"], "Friday");
}

#[test]
fn the_list_is_bounded_and_its_totals_are_not() {
    let server = Server::start(Model::Llama);
    let prompts = vec![[5, 6]; 1001];
    server.post("/v1/completions", json!({"prompt": prompts, "max_tokens": 0})).ok();

    let all = recent(&server, json!({"limit": 1000}));
    assert_eq!(all["requests"].as_array().unwrap().len(), 1000);
    assert_eq!(all["totals"]["requests"], 1001);
    // Only the first was a miss, and it has left the list.
    assert_eq!(recent(&server, json!({"misses": true}))["requests"], json!([]));
    assert!(
        server.get("/recent_requests?limit=1001").error(400, "invalid_request").contains("limit")
    );
}

#[test]
fn time_saved_is_the_reused_tokens_at_the_measured_speed() {
    let server = Server::start(Model::Llama);
    let short = server.post("/v1/completions", json!({"prompt": "Hi", "max_tokens": 1})).ok();
    assert_eq!(short["timings"]["estimated_saved_ms"], json!(null));
    assert!(!server.get("/metrics").text().contains("estimated_saved_seconds"));

    let cold = server.chat(dated("Monday", json!({})));
    let warm = server.stream("/v1/chat/completions", dated("Monday", json!({}))).last().unwrap();

    let number = |value: &Value| value.as_f64().unwrap();
    let expected =
        number(&warm["timings"]["cache_n"]) / number(&cold["timings"]["prompt_per_second"]);
    let metrics = server.get("/metrics").text();
    let metric =
        metrics.lines().find_map(|it| it.strip_prefix("snapserve_estimated_saved_seconds "));
    for seconds in [
        number(&warm["timings"]["estimated_saved_ms"]) / 1e3,
        number(&recent(&server, json!({}))["totals"]["estimated_saved_seconds"]),
        metric.unwrap().parse().unwrap(),
    ] {
        assert!((seconds / expected - 1.0).abs() < 0.01, "{seconds} is not {expected}");
    }
}

#[test]
fn a_session_gives_only_its_own_states() {
    let server = Server::start(Model::Llama);
    let mut chat = Dialogue::default();
    for text in ["One", "Two"] {
        chat.say_with(&server, text, json!({"prompt_cache_key": "run"}));
    }
    let named = server.chat(dated("Monday", json!({"conversation_id": "c"})));

    let states = server.get("/list_session_states?session_id=run").ok()["states"].take();
    let first = &states.as_array().unwrap().iter().find(|it| it["token_count"] == chat.tokens);
    let own = json!({"session_id": "run", "state_id": first.unwrap()["parent_state_id"]});
    let read = server.post("/get_session_messages", own.clone()).ok();
    assert_eq!(read["messages"], json!(chat.messages[..2]));

    let foreign = with(own, json!({"state_id": named["state_id"]}));
    for path in ["/get_session_messages", "/save_snapshot"] {
        server.post(path, foreign.clone()).error(404, "not_found");
    }
}
