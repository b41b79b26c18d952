use super::templates::*;
use super::*;
use crate::prompt::ReplyParser;

const CALL: &str =
    "<tool_call>\n{\"name\": \"weather\", \"arguments\": {\"city\":\"Oslo\"}}\n</tool_call>";

#[test]
fn every_dialect_yields_its_calls_with_the_models_own_bytes() {
    let arguments = r#"{ "city":"}\"</tool_call>", "days" : 1.50}"#;
    let weather = format!(r#"{{"name": "weather", "arguments": {arguments}}}"#);
    let clock = r#"{"name":"clock"}"#;
    let replies = [
        (
            HERMES,
            format!(
                "Wait.\n<tool_call>\n{weather}\n</tool_call>\n<tool_call>{clock}</tool_call>\n"
            ),
        ),
        (GRANITE, format!("Wait.<|tool_call|>[{weather}, {clock}]")),
        (MISTRAL_LIST, format!("Wait.[TOOL_CALLS] [{weather},{clock}]")),
        (
            MISTRAL_NAMED,
            format!("Wait.[TOOL_CALLS]weather[ARGS]{arguments}[TOOL_CALLS]clock[ARGS]{{}}"),
        ),
    ];
    for (source, reply) in replies {
        let message = parse(source, &reply);
        assert_eq!(message.content, "Wait.", "{reply}");
        assert_eq!(calls(&message), [("weather", arguments), ("clock", "{}")]);
    }
    let bare = parse(
        LLAMA,
        &format!(r#"{{"type": "function", "name": "weather", "parameters": {arguments}}}"#),
    );
    assert_eq!((&*bare.content, calls(&bare)), ("", vec![("weather", arguments)]));
}

#[test]
fn xml_parameters_take_their_types_from_the_schema() {
    let values = [
        ("city", "12\n\"a\""),
        ("days", "3"),
        ("metric", "True"),
        ("hours", "[1,2]"),
        ("zip", "150"),
    ];
    let blocks =
        values.map(|(key, value)| format!("<parameter={key}>\n{value}\n</parameter>\n")).concat();
    let message =
        parse(XML, &format!("<tool_call>\n<function=weather>\n{blocks}</function>\n</tool_call>"));
    let arguments =
        r#"{"city": "12\n\"a\"", "days": 3, "metric": true, "hours": [1,2], "zip": "150"}"#;
    assert_eq!(calls(&message), [("weather", arguments)]);
}

#[test]
fn a_call_is_announced_before_its_arguments_stream() {
    let mut parser = ReplyParser::new(reading(&template(HERMES), &ToolChoice::Auto), &[], None);
    assert_eq!(parser.push(b"Wait.\n<tool"), [Fragment::Content("Wait.".into())]);
    assert_eq!(parser.push(b"_call>\n{\"name\": \"weather\", \"arguments\": "), []);
    let arguments = |text: &str| Fragment::ToolArguments { index: 0, text: text.into() };
    let fragments = parser.push(b"{\"ci");
    assert!(
        matches!(&fragments[0], Fragment::ToolCall { index: 0, name, .. } if name == "weather")
    );
    assert_eq!(fragments[1..], [arguments("{\"ci")]);
    assert_eq!(parser.push(b"ty\": 1}}\n</tool_call>"), [arguments("ty\": 1}")]);
}

#[test]
fn a_small_models_slips_are_still_calls() {
    let slips = [
        r#"<tool_call>{"arguments": {"days": 1}, "name": "weather"}</tool_call>"#,
        r#"<tool_call>{"name": "weather", "arguments": "{\"days\": 1}"}</tool_call>"#,
        r#"<tool_call>{"name": "weather", "arguments": {"days": 1}</tool_call>"#,
        r#"<tool_call>{"name": "weather", "arguments": {"days": 1}}"#,
    ];
    for reply in slips {
        let message = parse(HERMES, reply);
        assert_eq!((&*message.content, calls(&message)), ("", vec![("weather", r#"{"days": 1}"#)]));
    }
}

#[test]
fn text_that_only_looks_like_a_call_stays_content() {
    let replies = [
        (HERMES, "Write\n<tool_call> and then JSON.\n"),
        (HERMES, r#"<tool_call>{"name": "unknown", "arguments": {}}</tool_call>"#),
        (HERMES, r#"<tool_call>{"arguments": {oops}, "name": "clock"}</tool_call>"#),
        (XML, "<tool_call>\n<function=unknown>\n</function>\n</tool_call>"),
        (MISTRAL_LIST, "[TOOL_CALLS][1, 2]"),
        (MISTRAL_NAMED, "[TOOL_CALLS]unknown[ARGS]{}"),
        (LLAMA, r#" {"name": "Ada", "parameters": {}}"#),
        (LLAMA, r#"{"name": "weather"}"#),
        (LLAMA, r#"Like so: {"name": "clock", "parameters": {}}"#),
    ];
    for (source, reply) in replies {
        assert_eq!(parse(source, reply), assistant(reply));
    }
}

#[test]
fn text_around_a_call_is_kept_even_after_a_false_start() {
    let message = parse(HERMES, &format!("<tool_call>\n{CALL}\n\nDone."));
    assert_eq!((&*message.content, calls(&message).len()), ("<tool_call>\n\nDone.", 1));
    let message = parse(XML, "<tool_call>\n<function=clock><part of it");
    assert_eq!((&*message.content, calls(&message)), ("<part of it", vec![("clock", "{}")]));
}

#[test]
fn a_call_that_is_ruled_out_ends_the_reply_and_one_without_tools_is_content() {
    let template = template(HERMES);
    assert_eq!(read(reading(&template, &ToolChoice::None), ["Wait.", CALL]), assistant("Wait."));
    let (no_tools, _) =
        template.expect(turn(&chat([user("Hi")]), "", &ToolChoice::Auto), SEED).unwrap();
    assert_eq!(read(no_tools, [CALL]), assistant(CALL));
}

#[test]
fn a_reply_cut_anywhere_shows_its_text_and_no_markup_of_a_call() {
    let template = template(HERMES);
    let reply = format!("Wait.\n{CALL}");
    let (start, end) = (reply.find("{\"city").unwrap(), reply.rfind('}').unwrap());
    for cut in 0..=reply.len() {
        let message = read(reading(&template, &ToolChoice::Auto), [&reply[..cut]]);
        if !reply[..cut].contains("<tool_call>") {
            assert_eq!(message, assistant(&reply[..cut]));
        } else if cut <= start {
            assert_eq!(message, assistant("Wait."));
        } else {
            assert_eq!(message.content, "Wait.");
            assert_eq!(calls(&message), [("weather", &reply[start..cut.min(end)])]);
        }
    }
    let xml = parse(XML, "<tool_call>\n<function=weather>\n<parameter=hours>\n[1, 2");
    assert_eq!(calls(&xml), [("weather", r#"{"hours": [1, 2"#)]);
    assert_eq!(parse(HERMES, "<think>\nHm\n</thi").reasoning.unwrap(), "Hm\n</thi");
    assert_eq!(parse(HERMES, "<thi"), assistant("<thi"));
}

#[test]
fn call_ids_follow_the_seed_and_suit_the_template() {
    let ids = |source, reply: &str, seed| -> Vec<String> {
        let chat = chat_with_tools([user("Hi"), calling("aaaaaaaaa", "clock", "{}")]);
        let (reading, _) =
            template(source).expect(turn(&chat, "", &ToolChoice::Auto), seed).unwrap();
        read(reading, [reply]).tool_calls.into_iter().map(|call| call.id).collect()
    };
    let twice = CALL.repeat(2);
    let long = ids(HERMES, &twice, SEED);
    assert!(long[0].starts_with("call_") && long[0] != long[1]);
    assert_eq!(long, ids(HERMES, &twice, SEED));
    assert_ne!(long, ids(HERMES, &twice, [8; 16]));

    let written = ["bbbbbbbbb", "bbbbbbbbb", "aaaaaaaaa", "short"];
    let reply = written.map(|id| format!("[TOOL_CALLS]clock[CALL_ID]{id}[ARGS]{{}}")).concat();
    let short = ids(MISTRAL_NAMED, &reply, SEED);
    assert_eq!(short[0], "bbbbbbbbb", "an id that the model wrote is kept");
    assert!(short[1..].iter().all(|id| !written.contains(&&**id)), "unless it is taken or unfit");
    assert!(short.iter().all(|id| id.len() == 9 && id.chars().all(|c| c.is_ascii_alphanumeric())));
}

#[test]
fn reasoning_is_kept_apart_whoever_opens_it() {
    let thought = format!("Perhaps {CALL}?\n");
    let rest = format!("{thought}\n</think>\n\n Yes <think>");
    let expected = Message { reasoning: Some(thought), ..assistant(" Yes <think>") };
    assert_eq!(parse(HERMES, &format!("<think>\n{rest}")), expected);
    assert_eq!(parse(OPENS_REASONING, &rest), expected);
    assert_eq!(parse(HERMES, "<think>\n\n</think>\n\nYes"), assistant("Yes"));
}

#[test]
fn think_tags_are_content_for_a_template_without_reasoning() {
    let reply = "<think>\nHm\n</think>\n\nYes";
    assert_eq!(parse(PLAIN, reply), assistant(reply));
}
