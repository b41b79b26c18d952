//! A scripted reply in each family's own format, under its real template. The table in
//! `docs/models.md` must say what this finds.

use super::apis::{Said, every_api, next_turns};
use super::arguments::Style;
use super::*;

struct Family {
    name: &'static str,
    template: &'static str,
    /// How its prompts end.
    lead: &'static str,
    style: Style,
    /// Reasoning, some text and a call, as far as the format has them. `^` is where the call's markup
    /// begins, and `@` stands for its arguments.
    call: &'static str,
    /// Reasoning and an answer, for which `$` stands.
    answer: &'static str,
}

const ANSWER: &str = r#"{"sky": "dry"}"#;

const THOUGHT: &str = "Hm, so.";

macro_rules! families {
    ($($family:ident: $name:literal, $template:literal, $lead:literal, $style:expr, $call:expr, $answer:expr;)+) => {$(
        mod $family {
            use super::*;

            const FAMILY: Family =
                Family { name: $name, template: $template, lead: $lead, style: $style, call: $call, answer: $answer };

            #[test]
            fn calls_and_answers_come_through_every_api_and_are_sent_back() {
                check(FAMILY);
            }

            #[test]
            fn arguments_of_every_type_arrive_in_any_order_and_stream() {
                check_arguments(FAMILY);
            }

            #[test]
            fn a_call_is_found_wherever_it_begins_and_only_if_allowed() {
                check_beginnings(FAMILY);
            }
        }
    )+};
}

families! {
    qwen_3: "Qwen 3", "Qwen-Qwen3-0.6B", "assistant\n", Style::Json,
        "<think>\nHm, so.\n</think>\n\nWait.\n^<tool_call>\n{\"name\": \"weather\", \"arguments\": @}\n</tool_call><|im_end|>",
        "<think>\nHm, so.\n</think>\n\n$<|im_end|>";
    qwen_3_5: "Qwen 3.5", "Qwen3.5-4B", "assistant\n<think>\n", Style::Xml,
        "Hm, so.\n</think>\n\nWait.\n\n^<tool_call>\n<function=weather>\n@</function>\n</tool_call><|im_end|>",
        "Hm, so.\n</think>\n\n$<|im_end|>";
    qwen_3_coder: "Qwen3-Coder", "Qwen3-Coder", "assistant\n", Style::Xml,
        "Wait.\n\n^<tool_call>\n<function=weather>\n@</function>\n</tool_call><|im_end|>",
        "$<|im_end|>";
    qwen_3_coder_without_its_tag: "Qwen3-Coder, without `<tool_call>`", "Qwen3-Coder", "assistant\n", Style::Xml,
        "Wait.\n\n^<function=weather>\n@</function>\n</tool_call><|im_end|>",
        "$<|im_end|>";
    llama_3: "Llama 3", "meta-llama-Llama-3.3-70B-Instruct", "assistant<|end_header_id|>\n\n", Style::Json,
        "^{\"name\": \"weather\", \"parameters\": @}<|eot_id|>",
        "$<|eot_id|>";
    gemma_4: "Gemma 4", "google-gemma-4-31B-it", "model\n", Style::Gemma,
        "<|channel>thought\nHm, so.\n<channel|>^<|tool_call>call:weather@<tool_call|><|tool_response>",
        "<|channel>thought\nHm, so.\n<channel|>$<turn|>";
    gpt_oss: "gpt-oss", "openai-gpt-oss-120b", "assistant", Style::Json,
        "<|channel|>analysis<|message|>Hm, so.<|end|><|start|>assistant^<|channel|>commentary to=functions.weather <|constrain|>json<|message|>@<|call|>",
        "<|channel|>analysis<|message|>Hm, so.<|end|><|start|>assistant<|channel|>final<|message|>$<|return|>";
    ministral_3: "Ministral 3", "mistralai-Ministral-3-14B-Reasoning-2512", "Rain?[/INST]", Style::Json,
        "[THINK]Hm, so.[/THINK]Wait.^[TOOL_CALLS]weather[ARGS]@</s>",
        "[THINK]Hm, so.[/THINK]$</s>";
    mistral_small: "Mistral Small 3.2", "Mistral-Small-3.2-24B-Instruct-2506", "Rain?[/INST]", Style::Json,
        "^[TOOL_CALLS]weather[CALL_ID]abcdefghi[ARGS]@</s>",
        "$</s>";
    glm_4_6: "GLM 4.6", "GLM-4.6", "Rain?<|assistant|>", Style::Glm("\n"),
        "\n<think>Hm, so.</think>\nWait.\n^<tool_call>weather\n@</tool_call><|observation|>",
        "\n<think>Hm, so.</think>\n$<|user|>";
    glm_4_7: "GLM 4.7", "GLM-4.7-Flash", "Rain?<|assistant|><think>", Style::Glm(""),
        "Hm, so.</think>Wait.^<tool_call>weather@</tool_call><|observation|>",
        "Hm, so.</think>$<|user|>";
    deepseek_v3_2: "DeepSeek V3.2", "deepseek-ai-DeepSeek-V3.2", "Rain?<｜Assistant｜><think>", Style::DeepSeek,
        "Hm, so.</think>Wait.\n\n^<｜DSML｜function_calls>\n<｜DSML｜invoke name=\"weather\">\n@</｜DSML｜invoke>\n</｜DSML｜function_calls><｜end▁of▁sentence｜>",
        "Hm, so.</think>$<｜end▁of▁sentence｜>";
    deepseek_v4: "DeepSeek V4", "deepseek-ai-DeepSeek-V4", "Rain?<｜Assistant｜><think>", Style::DeepSeek,
        "Hm, so.</think>Wait.\n\n^<｜DSML｜tool_calls>\n<｜DSML｜invoke name=\"weather\">\n@</｜DSML｜invoke>\n</｜DSML｜tool_calls><｜end▁of▁sentence｜>",
        "Hm, so.</think>$<｜end▁of▁sentence｜>";
    kimi_k2: "Kimi K2", "Kimi-K2-Thinking", "assistant<|im_middle|>", Style::Json,
        "<think>Hm, so.</think>Wait.^<|tool_calls_section_begin|><|tool_call_begin|>functions.weather:0<|tool_call_argument_begin|>@<|tool_call_end|><|tool_calls_section_end|><|im_end|>",
        "<think>Hm, so.</think>$<|im_end|>";
    kimi_k3: "Kimi K3", "Kimi-K3", "<|sep|><|open|>think<|sep|>", Style::KimiK3,
        "Hm, so.<|close|>think<|sep|><|open|>response<|sep|>Wait.<|close|>response<|sep|>^<|open|>tools<|sep|><|open|>call tool=\"weather\" index=\"1\"<|sep|>@<|close|>call<|sep|><|close|>tools<|sep|><|close|>message<|sep|><|end_of_msg|>",
        "Hm, so.<|close|>think<|sep|><|open|>response<|sep|>$<|close|>response<|sep|><|close|>message<|sep|><|end_of_msg|>";
    minimax_m2: "MiniMax M2", "MiniMax-M2", "ai\n<think>\n", Style::MiniMax,
        "Hm, so.\n</think>\n\nWait.\n^<minimax:tool_call>\n<invoke name=\"weather\">\n@</invoke>\n</minimax:tool_call>[e~[",
        "Hm, so.\n</think>\n\n$[e~[";
    lfm_2: "LFM2", "LFM2-8B-A1B", "assistant\n", Style::Python('"'),
        "^<|tool_call_start|>[weather(@)]<|tool_call_end|><|im_end|>",
        "$<|im_end|>";
    lfm_2_5: "LFM2.5", "LFM2.5-8B-A1B", "assistant\n", Style::Python('\''),
        "<think>Hm, so.</think>Wait.^<|tool_call_start|>[weather(@)]<|tool_call_end|><|im_end|>",
        "<think>Hm, so.</think>$<|im_end|>";
    granite_4: "Granite 4", "ibm-granite-granite-4.0", "assistant<|end_of_role|>", Style::Json,
        "Wait.\n^<tool_call>\n{\"name\": \"weather\", \"arguments\": @}\n</tool_call><|end_of_text|>",
        "$<|end_of_text|>";
    nemotron_3: "Nemotron 3", "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16", "assistant\n<think>\n", Style::Xml,
        "Hm, so.\n</think>\nWait.\n^<tool_call>\n<function=weather>\n@</function>\n</tool_call>\n<|im_end|>",
        "Hm, so.\n</think>\n$<|im_end|>";
}

impl Family {
    /// A model that gives this reply in tokens of `size` bytes.
    fn saying(&self, reply: &str, arguments: &Value, size: usize) -> Server {
        let template = real_template(self.template);
        let reply =
            reply.replace('^', "").replace('$', ANSWER).replace('@', &self.style.spell(arguments));
        parrot(json!({"template": template, "lead": self.lead, "reply": reply, "size": size}))
            .start()
    }

    fn start(&self, reply: &str) -> Server {
        self.saying(reply, &usual_arguments(), 7)
    }

    fn expects(&self, reply: &str) -> Said {
        let part = |sign: &str, text: &str| {
            if reply.contains(sign) { text.to_owned() } else { String::new() }
        };
        let calls =
            Vec::from_iter(reply.contains('@').then(|| ("weather".into(), usual_arguments())));
        Said {
            reasoning: part(THOUGHT, THOUGHT),
            content: part("Wait.", "Wait.") + &part("$", ANSWER),
            calls,
        }
    }
}

fn usual_arguments() -> Value {
    json!({"city": "Oslo", "days": 2})
}

const EARLIER: &str = "Hello there";

fn history() -> [Value; 3] {
    [user("Hi"), assistant(EARLIER), user("Rain?")]
}

fn request(fields: Value) -> Value {
    let thinking = json!({"enable_thinking": true, "thinking": true});
    let usual =
        json!({"messages": history(), "tools": tools(), "max_tokens": 300, "temperature": 0});
    with(with(usual, json!({"chat_template_kwargs": thinking})), fields)
}

/// Sends the reply back after a restart. Gives whether the reply's own tokens were reused too.
fn send_back(server: &mut Server) -> bool {
    let first = server.chat(request(json!({})))["usage"]["total_tokens"].as_u64().unwrap();
    let turns = next_turns(server, &request(json!({})));
    server.restart();

    let prompt = server.post("/tokenize_chat", turns[0].1.clone()).ok();
    let is_whole = turns.map(|(path, body)| {
        let reused = server.post(path, body).ok()["reuse"]["reused_tokens"].as_u64().unwrap();
        let start =
            json!({"token_ids": prompt["token_ids"].as_array().unwrap()[..reused as usize]});
        assert!(
            prompt_text(server, &start).contains(EARLIER),
            "{path} computes more than the last turn"
        );
        reused + 1 >= first
    });
    assert_eq!(is_whole, [is_whole[0]; 3]);
    is_whole[0]
}

fn check(family: Family) {
    let mut server = family.start(family.call);
    let expected = family.expects(family.call);
    let said = |server: &Server, fields| Said::of_chat(&server.chat(request(fields)));
    every_api(&server, &request(json!({})), &expected);
    let strict = |days: Value| {
        let mut tools = tools();
        tools[0]["function"]["strict"] = true.into();
        tools[0]["function"]["parameters"]["properties"]["days"] = days;
        tools[0]["function"]["parameters"]["required"] = json!(["city", "days"]);
        json!({"tools": tools, "parallel_tool_calls": false})
    };
    assert_eq!(said(&server, strict(json!({"type": "integer"}))), expected);
    let held = said(&server, strict(json!({"type": "integer", "enum": [7]})));
    assert_eq!(held.calls[0].1["days"], 7, "{held:?}");
    let forced = said(&server, json!({"tool_choice": "required", "max_tokens": 80}));
    assert_eq!(
        (&forced.reasoning, &*forced.content, forced.calls.len()),
        (&expected.reasoning, "", 1)
    );
    let call_is_reused = send_back(&mut server);

    let mut server = family.start(family.answer);
    let expected = family.expects(family.answer);
    every_api(&server, &request(json!({})), &expected);
    let json = json!({"response_format": {"type": "json_object"}});
    for fields in [
        json!({"tools": null}),
        json!({"stop": ["so"]}),
        with(json.clone(), json!({"tools": null})),
        json,
    ] {
        assert_eq!(said(&server, fields.clone()), expected, "{fields}");
    }
    let answer_is_reused = send_back(&mut server);

    let yes = |holds: bool| if holds { "yes" } else { "no" };
    let reasons = if expected.reasoning.is_empty() { "none" } else { "yes" };
    let cells = [family.name, reasons, yes(call_is_reused), yes(answer_is_reused)];
    let row = format!("| {} |", cells.join(" | "));
    assert!(include_str!("../../../docs/models.md").contains(&row), "docs/models.md lacks {row}");
}

/// As Pydantic and Zod write them: optional values as unions, and enums and models as references.
fn typed_tools(strict: bool) -> Value {
    let optional =
        |kind: &str| json!({"anyOf": [{"type": kind}, {"type": "null"}], "default": null});
    let properties = json!({
        "city": {"type": "string"}, "zip": optional("string"), "code": {"$ref": "#/$defs/Code"},
        "level": {"enum": [1, 2]}, "note": {"type": ["string", "null"]}, "days": optional("integer"),
        "ratio": {"type": "number"}, "metric": {"type": "boolean"}, "limit": optional("number"),
        "hours": {"type": "array", "items": {"type": "integer"}}, "place": {"allOf": [{"$ref": "#/$defs/Place"}]},
    });
    let place = json!({"type": "object", "properties": {"street": {"type": "string"}}});
    let definitions = json!({"Code": {"type": "string", "enum": ["7", "false"]}, "Place": place});
    let mut tools = tools();
    tools[0]["function"]["strict"] = strict.into();
    tools[0]["function"]["parameters"] = json!({"type": "object", "properties": properties, "required": ["city", "days"], "$defs": definitions});
    tools
}

fn check_arguments(family: Family) {
    let note = String::from_iter((0..60).map(|line| format!("{} <\"é\">\n", line * 37))) + "End";
    let arguments = json!({
        "place": {"street": "5"}, "hours": [8, 9], "limit": null, "metric": true, "ratio": 0.5, "days": 3,
        "note": note, "level": 2, "code": "false", "zip": "150", "city": "42",
    });
    let server = family.saying(family.call, &arguments, 48);
    let expected =
        Said { calls: vec![("weather".into(), arguments)], ..family.expects(family.call) };
    let asking =
        |strict: bool, fields| request(with(json!({"tools": typed_tools(strict)}), fields));

    for strict in [false, true] {
        assert_eq!(
            Said::of_chat(&server.chat(asking(strict, json!({})))),
            expected,
            "strict: {strict}"
        );
    }
    let pointer = "/choices/0/delta/tool_calls/0/function/arguments";
    let chunks = Vec::from_iter(server.stream(CHAT, asking(false, json!({}))));
    let pieces = Vec::from_iter(chunks.iter().filter_map(|chunk| chunk.pointer(pointer)?.as_str()));
    assert!(pieces.iter().filter(|piece| piece.contains('é')).count() >= 12, "{pieces:?}");

    let whole = server.chat(asking(false, json!({})));
    let total = whole["usage"]["completion_tokens"].as_u64().unwrap();
    let arguments_of = |reply: &Value| {
        reply["choices"][0]["message"]["tool_calls"][0]["function"]["arguments"].clone()
    };
    let mut has_partial_call = false;
    for max_tokens in (1..total).filter(|count| *count < 14 || count % 5 == 0) {
        let cut = server.chat(asking(false, json!({"max_tokens": max_tokens})));
        let content = Said::of_chat(&cut).content;
        assert_eq!(cut["choices"][0]["finish_reason"], "length");
        assert!(
            !content.contains("weather") && !content.contains('>'),
            "{max_tokens}: {content:?}"
        );
        has_partial_call |= arguments_of(&cut)
            .as_str()
            .is_some_and(|text| text.contains('é') && !text.contains("End"));
    }
    assert!(has_partial_call);
}

fn check_beginnings(family: Family) {
    // Reasoning, if the family has any, and then at once the call.
    let (before, call) = family.call.split_once('^').unwrap();
    let reply = match before.split_once(THOUGHT) {
        Some((opening, after)) => {
            format!("{opening}{THOUGHT}{}{call}", if after.starts_with('\n') { "\n" } else { "" })
        }
        None => call.to_owned(),
    };
    let server = family.start(&reply);
    let mut strict = tools();
    strict[0]["function"]["strict"] = true.into();

    for fields in [json!({}), json!({"tools": strict}), json!({"parallel_tool_calls": false})] {
        assert_eq!(
            Said::of_chat(&server.chat(request(fields.clone()))),
            family.expects(&reply),
            "{fields}"
        );
    }

    let server = family.start(family.call);
    let said =
        Said::of_chat(&server.chat(request(json!({"tool_choice": "none", "max_tokens": 40}))));
    let opener = &call[..call.find(['>', ']', ',']).unwrap()];
    assert!(said.calls.is_empty() && !said.content.contains(opener), "{said:?}");
}
