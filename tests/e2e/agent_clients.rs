//! The official `anthropic` and `openai` packages, with requests in the shapes of coding agents.
//! `scripts/check-agents` holds the same with the agents themselves.

use std::fs;

use reqwest::Method;

use crate::support::*;

const CONTEXT: u32 = 2048;

/// A model that always gives this reply, under a template with tools and reasoning.
fn scripted(reply: &str) -> Launch {
    let launch = Launch::model_path("");
    let path = launch.path("parrot.gguf");
    let template = fs::read_to_string(Model::Qwen3.path() + "/chat_template.jinja").unwrap();
    let settings =
        json!({"path": path, "template": template, "lead": "assistant\n", "reply": reply});
    run_python("parrot.py", &settings);
    launch.set("--model-path", path).set("--context-length", CONTEXT.to_string())
}

#[test]
fn the_anthropic_package_works_under_strict_validation() {
    let reply = "<think>\nLook it up.\n</think>\n\nOne moment.\n<tool_call>\n\
        {\"name\": \"weather\", \"arguments\": {\"city\": \"Oslo\"}}\n</tool_call><|im_end|>";
    let key = "a-key-for-this-test";
    let server = scripted(reply).set("--api-key", key).start();
    let settings = json!({"url": server.url, "key": key, "context": CONTEXT});
    let checked = run_client("anthropic_shapes.py", &settings);
    assert_eq!(checked.as_array().unwrap().len(), 9, "{checked}");
}

#[test]
fn namespaces_and_custom_tools_work_both_ways() {
    let reply = "<tool_call>\n{\"name\": \"find\", \"arguments\": {\"word\": \"teh\"}}\n</tool_call>\n\
        <tool_call>\n{\"name\": \"patch\", \"arguments\": {\"input\": \"-teh\\n+the\"}}\n</tool_call><|im_end|>";
    let server = scripted(reply).start();
    let checked = run_client("codex_tools.py", &json!({"url": server.url, "context": CONTEXT}));
    assert_eq!(checked.as_array().unwrap().len(), 6, "{checked}");
}

#[test]
fn a_call_is_reused_although_opencode_writes_its_arguments_anew() {
    let reply = "<tool_call>\n{\"name\": \"find\", \"arguments\": {\"word\": \"a, b\", \"most\": 2}}\n</tool_call><|im_end|>";
    let server = scripted(reply).start();
    let tools = json!([{"type": "function", "function": {"name": "find"}}]);
    let chat = |messages: Value| {
        let request = server.request(Method::POST, "/v1/chat/completions");
        let request = request.header("user-agent", "opencode/1 ai-sdk/provider-utils/4");
        Reply::of(request.json(&json!({"messages": messages, "tools": tools}))).ok()
    };
    let first = chat(json!([user("Look.")]));
    let mut echo = first["choices"][0]["message"].clone();
    echo["tool_calls"][0]["function"]["arguments"] = r#"{"word":"a, b","most":2}"#.into();
    let result =
        json!({"role": "tool", "tool_call_id": echo["tool_calls"][0]["id"], "content": "None."});

    let second = chat(json!([user("Look."), echo, result]));
    let all_but_the_last = first["usage"]["total_tokens"].as_u64().unwrap() - 1;
    assert_eq!(second["reuse"]["reused_tokens"], all_but_the_last, "{second}");
}

fn sessions_compute_little_beyond_what_changed(model: Model) {
    let mut server = Launch::new(model).set("--unstored-state", "disk").start();
    let before = run_client("agent_shapes.py", &json!({"url": server.url}));
    server.restart();
    let settings = json!({"url": server.url, "histories": before["histories"]});
    let after = run_client("agent_shapes.py", &settings);

    let steps = Vec::from_iter(
        [&before, &after].into_iter().flat_map(|run| run["steps"].as_array().unwrap()),
    );
    assert_eq!(steps.len(), 3 * 5);
    let misses = Vec::from_iter(steps.into_iter().filter(|step| {
        let [reused, computed, changed] =
            ["reused", "computed", "changed"].map(|name| step[name].as_u64().unwrap());
        match step["step"].as_str().unwrap() {
            "another folder" => 100 * reused < 80 * (reused + computed - changed),
            _ => computed >= changed + 100,
        }
    }));
    assert!(misses.is_empty(), "{}", json!(misses));
}

#[test]
fn agents_resume_on_an_attention_model() {
    sessions_compute_little_beyond_what_changed(Model::Qwen3);
}

#[test]
fn agents_resume_on_a_hybrid_model() {
    sessions_compute_little_beyond_what_changed(Model::HybridAgent);
}
