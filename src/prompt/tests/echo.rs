//! The properties that reuse rests on.

use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;

use super::templates::*;
use super::*;

/// Markers and pieces of calls, to be strung together at random.
#[rustfmt::skip]
const DEBRIS: &[&str] = &[
    "<tool_call>", "</tool_call>", "<|tool_call|>", "[TOOL_CALLS]", "[ARGS]", "<think>", "</think>",
    "<tool_call>\n<function=weather>\n", "<parameter=city>", "<parameter=days>", "</parameter>",
    "</function>", r#"{"name": "weather", "arguments": {"#, r#"[{"name": "clock"}"#, "clock[ARGS]{",
    "{", "}", "[", "]", ",", "\"", "\\", "<", "\n", " ", "a", "天",
];

fn prose() -> impl Strategy<Value = String> {
    let words = &[
        "Yes",
        " ",
        "\n",
        "\n\n",
        "天🙂",
        "<b>",
        "{",
        "\"",
        "<tool_call> is",
        "[TOOL",
        "<thin",
    ][..];
    prop::collection::vec(select(words), 0..5).prop_map(|words| words.concat())
}

/// An object spaced and spelled as no serialiser would.
fn arguments() -> impl Strategy<Value = String> {
    (prose(), "[ \n]{0,2}", select(&["1.50", "1e3", "[1 ,2]", r#""\u00e9""#][..])).prop_map(
        |(text, space, value)| format!(r#"{{{space}"z":{value},"city"{space}: {}}}"#, json!(text)),
    )
}

/// A template, and a reply with calls in the layout that it teaches its model.
fn reply_with_calls() -> impl Strategy<Value = (&'static str, String)> {
    let sources = select(&[PLAIN, STRICT, HERMES, XML, GRANITE, LLAMA, MISTRAL_NAMED][..]);
    (sources, prose(), prose(), prop::collection::vec(arguments(), 1..3)).prop_map(
        |(source, content, city, calls)| {
            let each = |spell: &dyn Fn(usize, &str) -> String, separator| {
                let spelled = calls.iter().enumerate().map(|(index, call)| spell(index, call));
                spelled.collect::<Vec<_>>().join(separator)
            };
            let object = |_, call: &str| format!(r#"{{"name": "weather", "arguments": {call}}}"#);
            let lead = |gap| if content.is_empty() { String::new() } else { format!("{content}{gap}") };
            let reply = match source {
                LLAMA => format!(r#"{{"name": "weather", "parameters": {}}}"#, calls[0]),
                GRANITE => format!("{content}<|tool_call|>[{}]", each(&object, ", ")),
                MISTRAL_NAMED => {
                    let named = |n, call: &str| format!("[TOOL_CALLS]weather[CALL_ID]abcdefgh{n}[ARGS]{call}");
                    lead("") + &each(&named, "")
                }
                XML => {
                    let block = |_, call: &str| {
                        format!(
                            "<tool_call>\n<function=weather>\n<parameter=city>\n{city}\n</parameter>\n\
                             <parameter=metric>\nTrue\n</parameter>\n\
                             <parameter=hours>\n[{call},2]\n</parameter>\n</function>\n</tool_call>"
                        )
                    };
                    lead("\n\n") + &each(&block, "\n")
                }
                _ => {
                    let block = |n, call: &str| format!("<tool_call>\n{}\n</tool_call>", object(n, call));
                    lead("\n") + &each(&block, "\n")
                }
            };
            (source, reply)
        },
    )
}

/// Sends the parsed reply back as history, and demands the very bytes that the model saw and wrote.
pub fn echo(template: &Template, choice: &ToolChoice, reply: &str) -> Message {
    let mut chat = chat_with_tools([user("Rain?")]);
    let produced = template.render(&chat, true).unwrap() + reply;
    let message = read(reading(template, choice), [reply]);
    let next = message.tool_calls.first().map_or(user("Thanks"), |call| result(&call.id, "dry"));
    chat.messages.extend([message.clone(), next]);
    let rendered = template.render(&chat, true).unwrap();
    assert!(rendered.starts_with(&(produced.clone() + "<end>")), "{rendered:?}\n{produced:?}");
    message
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 400,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn echoed_text_renders_as_it_was_written(
        source in select(&[PLAIN, GRANITE, HERMES, XML, LLAMA, MISTRAL_LIST][..]),
        reply in prose(),
    ) {
        prop_assert_eq!(echo(&template(source), &ToolChoice::Auto, &reply), assistant(&reply));
    }

    #[test]
    fn echoed_calls_render_as_they_were_written((source, reply) in reply_with_calls()) {
        prop_assert!(!echo(&template(source), &ToolChoice::Auto, &reply).tool_calls.is_empty());
    }

    #[test]
    fn echoed_reasoning_renders_as_it_was_written(
        source in select(&[HERMES, INLINE_REASONING][..]),
        thought in prose().prop_filter("an empty block is dropped", |text| !text.is_empty()),
        content in prose(),
    ) {
        let reply = format!("<think>\n{thought}\n</think>\n\n{content}");
        let message = echo(&template(source), &ToolChoice::Auto, &reply);
        prop_assert_eq!(message, Message { reasoning: Some(thought), ..assistant(&content) });
    }

    #[test]
    fn any_split_of_any_reply_parses_the_same_and_renders_again(
        (source, reply) in prop_oneof![
            reply_with_calls(),
            (select(&WITH_TOOLS[..]), prop::collection::vec(select(DEBRIS), 0..16).prop_map(|all| all.concat())),
        ],
        cuts in prop::collection::vec(any::<Index>(), 0..12),
    ) {
        let mut cuts: Vec<usize> =
            cuts.iter().map(|cut| reply.floor_char_boundary(cut.index(reply.len() + 1))).collect();
        cuts.extend([0, reply.len()]);
        cuts.sort();
        let template = template(source);
        let reading = reading(&template, &ToolChoice::Auto);
        let whole = read(reading.clone(), [&*reply]);
        prop_assert_eq!(&read(reading, cuts.windows(2).map(|cut| &reply[cut[0]..cut[1]])), &whole);
        prop_assert!(template.render(&chat_with_tools([user("Rain?"), whole, user("So?")]), true).is_ok());
    }
}
