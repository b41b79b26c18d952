//! What a request may ask of a reply's tool calls.

use super::apis::{Said, every_api, next_turns};
use super::*;

const TWO_CALLS: &str = "<tool_call>\n{\"name\": \"weather\", \"arguments\": {\"city\": \"Oslo\"}}\n</tool_call>\n\
    <tool_call>{\"name\":\"weather\",\"arguments\":{\"city\":\"Rome\"}}</tool_call><|im_end|>";

#[test]
fn a_reply_has_one_call_where_parallel_calls_are_off() {
    let server = parrot(json!({"reply": TWO_CALLS})).start();
    for (parallel, count) in [(true, 2), (false, 1)] {
        let request = json!({"tools": tools(), "parallel_tool_calls": parallel, "max_tokens": 99});

        let chat = server.chat(with(request.clone(), json!({"messages": [user("Rain?")]})));
        let response = server.post("/v1/responses", with(request, json!({"input": "Rain?"}))).ok();

        let (choice, output) = (&chat["choices"][0], response["output"].as_array().unwrap());
        let calls = choice["message"]["tool_calls"].as_array().unwrap();
        assert_eq!((calls.len(), output.len()), (count, count), "{chat}\n{response}");
        assert_eq!(calls[0]["function"]["arguments"], r#"{"city": "Oslo"}"#);
        assert_eq!(choice["finish_reason"], "tool_calls");
        assert_eq!(response["status"], "completed");
        assert_eq!(response["parallel_tool_calls"], parallel);
    }
}

#[test]
fn the_state_of_a_reply_that_may_have_one_call_ends_with_it() {
    let server = parrot(json!({"reply": TWO_CALLS})).start();
    let request = json!({"parallel_tool_calls": false, "conversation_id": "c"});

    let first = server.chat(with(offering(tools()), request.clone()));
    let head =
        server.post("/get_snapshot_info", json!({"conversation_id": "c", "head": true})).ok();
    let [(_, next), ..] = next_turns(&server, &with(offering(tools()), request));

    let stored = prompt_text(&server, &json!({"token_ids": head["metadata"]["fill_ids"]}));
    assert!(stored.ends_with("\"Oslo\"}}\n</tool_call><|im_end|>"), "{stored}");
    let reused = server.chat(next)["reuse"]["reused_tokens"].as_u64().unwrap();
    assert!(reused + 1 >= first["usage"]["total_tokens"].as_u64().unwrap());
}

#[test]
fn a_strict_tool_whose_schema_cannot_be_enforced_is_refused_by_name() {
    let server = parrot(json!({"reply": TWO_CALLS})).start();
    let mut tools = tools();
    tools[0]["function"]["parameters"]["not"] = json!({"required": ["days"]});
    tools[0]["function"]["strict"] = true.into();

    let refusal = server.post(CHAT, offering(tools)).error(400, "invalid_request");

    assert!(refusal.contains("weather") && refusal.contains("`not`"), "{refusal}");
}

#[test]
fn a_strict_tool_is_held_to_its_schema_wherever_the_model_begins_a_call() {
    let function =
        "<function=weather>\n<parameter=city>\nOslo\n</parameter>\n</function>\n</tool_call>";
    let object = r#"{"type": "function", "name": "weather", "parameters": {"city": "Oslo"}}"#;
    for (template, lead, reply) in [
        (CHATML.to_owned(), "assistant\n", TWO_CALLS.to_owned()),
        (real_template("Qwen3-Coder"), "assistant\n", format!("<tool_call>\n{function}<|im_end|>")),
        (
            real_template("meta-llama-Llama-3.1-8B-Instruct"),
            "<|end_header_id|>\n\n",
            format!("{object}<|eot_id|>"),
        ),
    ] {
        let server = parrot(json!({"template": template, "lead": lead, "reply": reply})).start();
        let city = |strict: bool, schema: Value| {
            let mut tools = tools();
            tools[0]["function"]["strict"] = strict.into();
            tools[0]["function"]["parameters"]["properties"] = json!({"city": schema});
            let request = json!({"messages": [user("Rain?")], "tools": tools, "max_tokens": 80, "temperature": 0});
            Said::of_chat(&server.chat(request)).calls[0].1["city"].clone()
        };

        assert_eq!(city(false, json!({"type": "string", "enum": ["Bern"]})), "Oslo");
        assert_eq!(city(true, json!({"type": "string", "enum": ["Bern"]})), "Bern");
        assert_eq!(city(true, json!({"type": "string", "pattern": "^B{2}$"})), "BB");
        assert_eq!(city(false, json!({"type": "string", "pattern": "^(?!O).*$"})), "Oslo");
    }
}

#[test]
fn tools_with_too_many_parameters_for_the_engines_parser_are_refused() {
    let server = parrot(json!({"template": real_template("GLM-4.7-Flash"), "reply": "Hi<|user|>"}))
        .set("--context-length", "150000")
        .set("--max-running-requests", "1")
        .start();
    let properties = Value::from_iter((0..10_001).map(|at| (at.to_string(), json!({}))));
    let tool = json!({"function": {"name": "f", "parameters": {"properties": properties}}});

    let refusal = server.post(CHAT, json!({"messages": [user("Hi")], "tools": [tool]}));

    assert!(refusal.error(400, "invalid_request").ends_with("limit of 10000"));
}

#[test]
fn a_token_that_begins_a_call_wrongly_is_passed_over_beside_a_strict_tool() {
    // The model's second token is `ion=f>x`, which ends the call's opening and then breaks its form.
    let settings =
        json!({"template": real_template("Qwen3-Coder"), "reply": "A<function=f>x<|im_end|>"});
    let server = parrot(settings).start();
    let content = |strict: bool| {
        let tools = json!([{"function": {"name": "f", "strict": strict}}]);
        let reply = server.chat(
            json!({"messages": [user("Hi")], "tools": tools, "max_tokens": 2, "temperature": 0}),
        );
        Said::of_chat(&reply)
    };

    assert_eq!((content(false).calls.len(), content(true).calls.len()), (1, 0));
}

/// Starts a model that calls `name` with these arguments, in a format where each is bare text.
fn calling(name: &str, arguments: &[(&str, &str)]) -> Server {
    let spelt = |(key, value): &(&str, &str)| {
        format!("<arg_key>{key}</arg_key><arg_value>{value}</arg_value>")
    };
    let arguments = String::from_iter(arguments.iter().map(spelt));
    let reply = format!("Hm</think><tool_call>{name}{arguments}</tool_call><|observation|>");
    let template = real_template("GLM-4.7-Flash");
    parrot(json!({"template": template, "lead": "?<|assistant|><think>", "reply": reply})).start()
}

fn offering(tools: Value) -> Value {
    json!({"messages": [user("Rain?")], "tools": tools, "max_tokens": 99, "temperature": 0})
}

#[test]
fn tools_and_parameters_may_have_any_names() {
    for (name, other) in [("call", "root"), ("天气", "雷达"), ("get_sky", "get-sky")] {
        let server = calling(name, &[("城市", "Oslo"), ("天数", "2")]);
        let properties = json!({"城市": {"type": "string"}, "天数": {"type": "integer"}});
        let parameters =
            json!({"type": "object", "properties": properties, "required": ["城市", "天数"]});
        for (strict, choice) in [(false, "auto"), (true, "auto"), (false, "required")] {
            let tools = json!([
                {"function": {"name": name, "parameters": parameters, "strict": strict}},
                {"function": {"name": other}},
            ]);

            let said =
                Said::of_chat(&server.chat(with(offering(tools), json!({"tool_choice": choice}))));

            assert_eq!(said.calls, [(name.into(), json!({"城市": "Oslo", "天数": 2}))], "{choice}");
        }
    }
}

#[test]
fn a_parameter_of_no_one_type_is_read_as_what_it_spells() {
    let server = calling("f", &[("a", "2 Oslo"), ("b", "7"), ("c", "Bern"), ("d", "3")]);
    let properties = json!({"a": {}, "b": {}, "c": {"type": ["null", "string"]}, "d": {"type": ["integer", "null"]}});
    let function = json!({"name": "f", "parameters": {"type": "object", "properties": properties}});
    let calls = vec![("f".into(), json!({"a": "2 Oslo", "b": 7, "c": "Bern", "d": 3}))];

    let expected = Said { reasoning: "Hm".into(), calls, ..Said::default() };
    every_api(&server, &offering(json!([{"type": "function", "function": function}])), &expected);
}
