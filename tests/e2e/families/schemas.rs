//! Whatever a random model writes under a schema, an independent validator accepts.

use super::*;

/// Gives the refusals, and how many values were judged.
fn sample(launch: Launch, role: &str, seeds: u32) -> Value {
    let server = launch.set("--context-length", "20000").start();
    let found = run_python("schemas.py", &json!({"url": server.url, "seeds": seeds, "as": role}));
    println!(
        "{} values were judged; {} schemas gave none",
        found["judged"],
        found["unfinished"].as_array().unwrap().len()
    );
    found
}

#[test]
fn every_keyword_is_enforced_or_refused_by_name_and_pydantics_and_zods_schemas_are_taken() {
    let found = sample(Launch::new(Model::Llama), "answer", 6);

    assert_eq!((&found["refused"], &found["unfinished"]), (&json!([]), &json!([])));
}

/// Gives the refusals. A random model never ends free text with a tag of several tokens, so some
/// schemas give no value.
fn forced_calls(template: &str) -> Vec<Value> {
    let template = real_templates().join(format!("llama.cpp/{template}.jinja"));
    let found = sample(Launch::new(Model::Qwen3).set("--chat-template", template), "call", 2);
    assert!(found["judged"].as_u64().unwrap() > 60, "{found}");
    found["refused"].as_array().unwrap().clone()
}

macro_rules! notations {
    ($($test:ident: $template:literal,)+) => {$(
        #[test]
        fn $test() {
            assert_eq!(forced_calls($template), [Value::Null; 0]);
        }
    )+};
}

notations! {
    forced_calls_in_json_fit_their_schemas: "meta-llama-Llama-3.3-70B-Instruct",
    forced_calls_in_our_own_tags_fit_their_schemas: "Qwen3-Coder",
    forced_calls_in_bare_tags_fit_their_schemas: "GLM-4.7-Flash",
    forced_calls_in_typed_tags_fit_their_schemas: "deepseek-ai-DeepSeek-V3.2",
    forced_calls_in_python_fit_their_schemas: "LFM2-8B-A1B",
}

#[test]
fn forced_calls_in_gemmas_notation_fit_their_schemas_or_are_refused_by_name() {
    for refusal in forced_calls("google-gemma-4-31B-it") {
        assert!(
            refusal.as_str().unwrap().contains("` is not supported for arrays and objects"),
            "{refusal}"
        );
    }
}
