//! A scripted reply in each family's own format, under its real template. The table in
//! `docs/models.md` must say what this finds.

use super::apis::{Said, every_api, next_turns};
use super::*;

struct Family {
    name: &'static str,
    template: &'static str,
    /// How its prompts end.
    lead: &'static str,
    /// Reasoning, some text and a call, as far as the format has them.
    call: &'static str,
    /// Reasoning and an answer.
    answer: &'static str,
}

const ANSWER: &str = r#"{"sky": "dry"}"#;

macro_rules! families {
    ($($test:ident: $name:literal, $template:literal, $lead:literal, $call:expr, $answer:expr;)+) => {$(
        #[test]
        fn $test() {
            check(Family { name: $name, template: $template, lead: $lead, call: $call, answer: $answer });
        }
    )+};
}

/// Each `@` in a reply stands for the arguments as JSON, `%` for them in tags, and `$` for the answer.
fn spelt(reply: &str) -> String {
    let tagged = "<function=weather>\n<parameter=city>\nOslo\n</parameter>\n<parameter=days>\n2\n</parameter>\n</function>";
    reply.replace('@', r#"{"city": "Oslo", "days": 2}"#).replace('%', tagged).replace('$', ANSWER)
}

families! {
    qwen_3: "Qwen 3", "Qwen-Qwen3-0.6B", "assistant\n",
        "<think>\nHm, so.\n</think>\n\nWait.\n<tool_call>\n{\"name\": \"weather\", \"arguments\": @}\n</tool_call><|im_end|>",
        "<think>\nHm, so.\n</think>\n\n$<|im_end|>";
    qwen_3_5: "Qwen 3.5", "Qwen3.5-4B", "assistant\n<think>\n",
        "Hm, so.\n</think>\n\nWait.\n\n<tool_call>\n%\n</tool_call><|im_end|>",
        "Hm, so.\n</think>\n\n$<|im_end|>";
    qwen_3_coder: "Qwen3-Coder", "Qwen3-Coder", "assistant\n",
        "Wait.\n\n<tool_call>\n%\n</tool_call><|im_end|>",
        "$<|im_end|>";
    qwen_3_coder_without_its_tag: "Qwen3-Coder, without `<tool_call>`", "Qwen3-Coder", "assistant\n",
        "Wait.\n\n%\n</tool_call><|im_end|>",
        "$<|im_end|>";
    llama_3: "Llama 3", "meta-llama-Llama-3.3-70B-Instruct", "assistant<|end_header_id|>\n\n",
        "{\"name\": \"weather\", \"parameters\": @}<|eot_id|>",
        "$<|eot_id|>";
    gemma_4: "Gemma 4", "google-gemma-4-31B-it", "model\n",
        "<|channel>thought\nHm, so.\n<channel|><|tool_call>call:weather{city:<|\"|>Oslo<|\"|>,days:2}<tool_call|><|tool_response>",
        "<|channel>thought\nHm, so.\n<channel|>$<turn|>";
    gpt_oss: "gpt-oss", "openai-gpt-oss-120b", "assistant",
        "<|channel|>analysis<|message|>Hm, so.<|end|><|start|>assistant<|channel|>commentary to=functions.weather <|constrain|>json<|message|>@<|call|>",
        "<|channel|>analysis<|message|>Hm, so.<|end|><|start|>assistant<|channel|>final<|message|>$<|return|>";
    ministral_3: "Ministral 3", "mistralai-Ministral-3-14B-Reasoning-2512", "Rain?[/INST]",
        "[THINK]Hm, so.[/THINK]Wait.[TOOL_CALLS]weather[ARGS]@</s>",
        "[THINK]Hm, so.[/THINK]$</s>";
    mistral_small: "Mistral Small 3.2", "Mistral-Small-3.2-24B-Instruct-2506", "Rain?[/INST]",
        "[TOOL_CALLS]weather[CALL_ID]abcdefghi[ARGS]@</s>",
        "$</s>";
    glm_4_6: "GLM 4.6", "GLM-4.6", "Rain?<|assistant|>",
        "\n<think>Hm, so.</think>\nWait.\n<tool_call>weather\n<arg_key>city</arg_key>\n<arg_value>Oslo</arg_value>\n<arg_key>days</arg_key>\n<arg_value>2</arg_value>\n</tool_call><|observation|>",
        "\n<think>Hm, so.</think>\n$<|user|>";
    glm_4_7: "GLM 4.7", "GLM-4.7-Flash", "Rain?<|assistant|><think>",
        "Hm, so.</think>Wait.<tool_call>weather<arg_key>city</arg_key><arg_value>Oslo</arg_value><arg_key>days</arg_key><arg_value>2</arg_value></tool_call><|observation|>",
        "Hm, so.</think>$<|user|>";
    deepseek_v3_2: "DeepSeek V3.2", "deepseek-ai-DeepSeek-V3.2", "Rain?<｜Assistant｜><think>",
        "Hm, so.</think>Wait.\n\n<｜DSML｜function_calls>\n<｜DSML｜invoke name=\"weather\">\n<｜DSML｜parameter name=\"city\" string=\"true\">Oslo</｜DSML｜parameter>\n<｜DSML｜parameter name=\"days\" string=\"false\">2</｜DSML｜parameter>\n</｜DSML｜invoke>\n</｜DSML｜function_calls><｜end▁of▁sentence｜>",
        "Hm, so.</think>$<｜end▁of▁sentence｜>";
    deepseek_v4: "DeepSeek V4", "deepseek-ai-DeepSeek-V4", "Rain?<｜Assistant｜><think>",
        "Hm, so.</think>Wait.\n\n<｜DSML｜tool_calls>\n<｜DSML｜invoke name=\"weather\">\n<｜DSML｜parameter name=\"city\" string=\"true\">Oslo</｜DSML｜parameter>\n<｜DSML｜parameter name=\"days\" string=\"false\">2</｜DSML｜parameter>\n</｜DSML｜invoke>\n</｜DSML｜tool_calls><｜end▁of▁sentence｜>",
        "Hm, so.</think>$<｜end▁of▁sentence｜>";
    kimi_k2: "Kimi K2", "Kimi-K2-Thinking", "assistant<|im_middle|>",
        "<think>Hm, so.</think>Wait.<|tool_calls_section_begin|><|tool_call_begin|>functions.weather:0<|tool_call_argument_begin|>@<|tool_call_end|><|tool_calls_section_end|><|im_end|>",
        "<think>Hm, so.</think>$<|im_end|>";
    kimi_k3: "Kimi K3", "Kimi-K3", "<|sep|><|open|>think<|sep|>",
        "Hm, so.<|close|>think<|sep|><|open|>response<|sep|>Wait.<|close|>response<|sep|><|open|>tools<|sep|><|open|>call tool=\"weather\" index=\"1\"<|sep|><|open|>argument key=\"city\" type=\"string\"<|sep|>Oslo<|close|>argument<|sep|><|open|>argument key=\"days\" type=\"number\"<|sep|>2<|close|>argument<|sep|><|close|>call<|sep|><|close|>tools<|sep|><|close|>message<|sep|><|end_of_msg|>",
        "Hm, so.<|close|>think<|sep|><|open|>response<|sep|>$<|close|>response<|sep|><|close|>message<|sep|><|end_of_msg|>";
    minimax_m2: "MiniMax M2", "MiniMax-M2", "ai\n<think>\n",
        "Hm, so.\n</think>\n\nWait.\n<minimax:tool_call>\n<invoke name=\"weather\">\n<parameter name=\"city\">Oslo</parameter>\n<parameter name=\"days\">2</parameter>\n</invoke>\n</minimax:tool_call>[e~[",
        "Hm, so.\n</think>\n\n$[e~[";
    lfm_2: "LFM2", "LFM2-8B-A1B", "assistant\n",
        "<|tool_call_start|>[weather(city=\"Oslo\", days=2)]<|tool_call_end|><|im_end|>",
        "$<|im_end|>";
    lfm_2_5: "LFM2.5", "LFM2.5-8B-A1B", "assistant\n",
        "<think>Hm, so.</think>Wait.<|tool_call_start|>[weather(city='Oslo', days=2)]<|tool_call_end|><|im_end|>",
        "<think>Hm, so.</think>$<|im_end|>";
    granite_4: "Granite 4", "ibm-granite-granite-4.0", "assistant<|end_of_role|>",
        "Wait.\n<tool_call>\n{\"name\": \"weather\", \"arguments\": @}\n</tool_call><|end_of_text|>",
        "$<|end_of_text|>";
    nemotron_3: "Nemotron 3", "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16", "assistant\n<think>\n",
        "Hm, so.\n</think>\nWait.\n<tool_call>\n%\n</tool_call>\n<|im_end|>",
        "Hm, so.\n</think>\n$<|im_end|>";
}

impl Family {
    fn start(&self, reply: &str) -> Server {
        let template = real_template(self.template);
        parrot(json!({"template": template, "lead": self.lead, "reply": spelt(reply)})).start()
    }

    fn expects(&self, reply: &str) -> Said {
        let part =
            |text: &str| if spelt(reply).contains(text) { text.to_owned() } else { String::new() };
        let call = ("weather".into(), json!({"city": "Oslo", "days": 2}));
        let calls = Vec::from_iter(spelt(reply).contains("weather").then_some(call));
        Said { reasoning: part("Hm, so."), content: part("Wait.") + &part(ANSWER), calls }
    }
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
    let is_strict = held.calls[0].1["days"] == 7;
    assert!(is_strict || held == expected, "{held:?}");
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
    let cells =
        [family.name, reasons, "yes", yes(is_strict), yes(call_is_reused), yes(answer_is_reused)];
    let row = format!("| {} |", cells.join(" | "));
    assert!(include_str!("../../../docs/models.md").contains(&row), "docs/models.md lacks {row}");
}
