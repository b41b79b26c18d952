//! Rules for a reply's answer, and replies that break their format.

use super::apis::Said;
use super::*;

fn said(server: &Server, fields: Value) -> Said {
    let usual = json!({"messages": [user("Rain?")], "max_tokens": 60, "temperature": 0});
    Said::of_chat(&server.chat(with(usual, fields)))
}

#[test]
fn stops_leave_reasoning_alone() {
    let reply = "<think>\nA<s>.<s>B\n</think>\n\nYes<s>.<s>\nNo<|im_end|>";
    let template = real_template("Qwen-Qwen3-0.6B");
    let server = parrot(json!({"template": template, "reply": reply})).start();
    let id = |text| server.post("/tokenize", json!({"prompt": text})).ok()["tokens"][0].clone();

    for (fields, content) in [
        (json!({}), "Yes.\nNo"),
        (json!({"stop": ["\n"]}), "Yes."),
        (json!({"stop": ["."]}), "Yes"),
        (json!({"stop_token_ids": [id(".")]}), "Yes"),
    ] {
        let said = said(&server, fields);
        assert_eq!((&*said.reasoning, &*said.content), ("A.B", content));
    }
}

#[test]
fn a_stop_string_may_spell_a_control_token() {
    let server = parrot(json!({"reply": "One<s>two<|im_start|>user<|im_end|>"})).start();

    for (stop, content) in [("<|im_start|>", "Onetwo"), ("e<s>t", "On"), ("<s", "Onetwouser")] {
        assert_eq!(said(&server, json!({"stop": [stop]})).content, content);
    }
}

#[test]
fn a_call_that_is_drafted_in_reasoning_stays_there() {
    let draft = "<tool_call>\n{\"name\": \"weather\", \"arguments\": {}}\n</tool_call>? No.";
    let reply = format!("<think>\n{draft}\n</think>\n\nDry.<|im_end|>");
    let server =
        parrot(json!({"template": real_template("Qwen-Qwen3-0.6B"), "reply": reply})).start();

    let said = said(&server, json!({"tools": tools()}));

    assert_eq!(said, Said { reasoning: draft.into(), content: "Dry.".into(), calls: Vec::new() });
}

#[test]
fn a_bias_leaves_reasoning_alone_but_can_end_it() {
    let template = real_templates().join("llama.cpp/Qwen3.5-4B.jinja");
    let server = Launch::new(Model::Qwen3).set("--chat-template", template).start();
    let id = |text| server.post("/tokenize", json!({"prompt": text})).ok()["tokens"][0].to_string();
    let short = |fields| said(&server, with(json!({"max_tokens": 3}), fields));

    assert_eq!(short(json!({"logit_bias": {id("y"): 100}})), short(json!({})));
    let ended = short(json!({"logit_bias": {id("y"): 100, id("</think>"): 50}}));
    assert_eq!((&*ended.reasoning, &*ended.content), ("", "yy"));
}

#[test]
fn ordinary_patterns_are_enforced() {
    let server = Server::start(Model::Llama);
    let digits = |text: &str| text.bytes().all(|byte| byte.is_ascii_digit());
    let sample = |pattern: &str, seed: u32| {
        let format = json!({"type": "json_schema", "json_schema": {"schema": {"type": "string", "pattern": pattern}}});
        server.post(CHAT, json!({"messages": [user("Hi")], "response_format": format, "seed": seed, "max_tokens": 80}))
    };
    for seed in 0..4 {
        let text = |pattern| {
            serde_json::from_str::<String>(&Said::of_chat(&sample(pattern, seed).ok()).content)
                .unwrap()
        };

        let month = text(r"^\d{4}-\d{2}$");
        assert!(
            month
                .split_once('-')
                .is_some_and(|(y, m)| (y.len(), m.len()) == (4, 2) && digits(y) && digits(m)),
            "{month}"
        );
        assert!(["a/é", "b\\\"\n"].contains(&&*text(r#"^a\/é$|^(?:b\\"\n)$"#)));
        let mixed = Vec::from_iter(text(r"^[\w-.]\s[^\D]{1,2}?.$").chars());
        assert!(
            mixed[1].is_whitespace() && mixed[2].is_ascii_digit() && mixed.len() <= 5,
            "{mixed:?}"
        );
        assert!(Said::of_chat(&sample(r"^id_\d", seed).ok()).content.starts_with("\"id_"));
    }
    assert!(sample("^(?!a).$", 0).error(400, "invalid_request").contains("look-around"));
}

#[test]
fn a_reply_that_leaves_its_format_loses_no_text() {
    let call = "<tool_call>weather<arg_key>days</arg_key><arg_value>2</arg_value></tool_call>";
    let unknown = "Wait.<tool_call>radar</tool_call> Done.";
    let unclosed = "<tool_call>weather<arg_key>city</arg_key><arg_value>Os";
    let after_call = format!("{call}Done.");
    let spaced = call.replace("</tool_call>", "\n</tool_call>");
    for (answer, content, calls) in [
        (unknown, unknown, 0),
        (&after_call, "Done.", 1),
        (&spaced, "", 1),
        (unclosed, "", 1),
        ("1 <", "1 <", 0),
    ] {
        let reply = format!("Hm</think>{answer}<|user|>");
        let settings = json!({"template": real_template("GLM-4.7-Flash"), "lead": "?<|assistant|><think>", "reply": reply});

        let said = said(&parrot(settings).start(), json!({"tools": tools()}));

        assert_eq!((&*said.reasoning, &*said.content, said.calls.len()), ("Hm", content, calls));
    }
}

#[test]
fn a_call_to_no_known_tool_is_content_even_where_the_parser_ignores_it() {
    let call = "<|tool_call>call:radar{}<tool_call|>";
    let template = real_template("google-gemma-4-31B-it");
    let server = parrot(json!({"template": template, "lead": "thought\n<channel|>", "reply": format!("{call}<turn|>")})).start();

    assert_eq!(
        said(&server, json!({"tools": tools()})),
        Said { content: call.into(), ..Said::default() }
    );
}

#[test]
fn a_reply_is_no_reasoning_where_its_prompt_has_opened_the_answer() {
    let reply = "Dry.<|close|>response<|sep|><|close|>message<|sep|><|end_of_msg|>";
    let settings =
        json!({"template": real_template("Kimi-K3"), "lead": "response<|sep|>", "reply": reply});

    let said =
        said(&parrot(settings).start(), json!({"chat_template_kwargs": {"thinking": false}}));

    assert_eq!(said, Said { content: "Dry.".into(), ..Said::default() });
}

#[test]
fn a_reply_in_channels_can_be_continued() {
    let template = real_template("openai-gpt-oss-120b");
    let server = parrot(
        json!({"template": template, "lead": "final<|message|>One", "reply": ", two<|return|>"}),
    )
    .start();
    for reasoning in [Value::Null, json!("Hm")] {
        let begun = with(assistant("One"), json!({"reasoning_content": reasoning}));

        let said = said(&server, json!({"messages": [user("Count"), begun]}));

        assert_eq!(said, Said { content: ", two".into(), ..Said::default() });
    }
}

#[test]
fn a_turn_that_owes_an_answer_does_not_end_inside_its_reasoning() {
    let template = real_template("Qwen3.5-4B");
    let settings =
        json!({"template": template, "lead": "assistant\n<think>\n", "reply": "Hm<|im_end|>"});
    let format = json!({"type": "json_schema", "json_schema": {"schema": {"const": 7}}});

    let said = said(&parrot(settings).start(), json!({"response_format": format}));

    assert_eq!((&*said.reasoning, said.content.trim()), ("Hm", "7"));
}

#[test]
fn a_schema_may_refer_to_itself_but_not_in_a_circle() {
    let server = Server::start(Model::Llama);
    let ask = |node: Value| {
        let schema = json!({"$ref": "#/$defs/node", "$defs": {"node": node}});
        let format = json!({"type": "json_schema", "json_schema": {"schema": schema}});
        server.post(
            CHAT,
            json!({"messages": [user("Hi")], "response_format": format, "max_tokens": 4}),
        )
    };
    let node = json!({"$ref": "#/$defs/node"});

    ask(json!({"type": "array", "items": node})).ok();
    for circle in [node.clone(), json!({"allOf": [node]}), json!({"anyOf": [{"const": 1}, node]})] {
        assert!(ask(circle).error(400, "invalid_request").contains("circle"));
    }
}
