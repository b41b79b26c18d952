use super::echo::echo;
use super::templates::*;
use super::*;
use crate::domain::{Constraint, Onset, TokenKind, Vocabulary};
use crate::engine::Grammars;
use crate::prompt::replying::forced_call_id;
use crate::prompt::{OutputFormat, Turn};

const CLOCK: &str = "<tool_call>\n{\"name\": \"clock\", \"arguments\": {}}\n</tool_call>";

fn constraint(
    source: &str,
    format: OutputFormat,
    choice: ToolChoice,
) -> Result<Option<Constraint>> {
    let template = template(source);
    let chat = chat_with_tools([user("Rain?")]);
    let rendered = template.render(&chat, true)?;
    Ok(template.expect(Turn { format: &format, ..turn(&chat, &rendered, &choice) }, SEED)?.1)
}

/// Whether a model with a token for each byte could write this, and then end.
fn permits(constraint: &Constraint, text: &str) -> bool {
    let mut vocabulary = Vocabulary::default();
    (0..=u8::MAX).for_each(|byte| vocabulary.push(&[byte], TokenKind::Text));
    let mut grammar =
        Grammars::new(&vocabulary).unwrap().compile(constraint.grammar.clone()).unwrap();
    if !grammar.allows(text.as_bytes()).unwrap() {
        return false;
    }
    grammar.advance(text.as_bytes()).unwrap();
    grammar.is_complete().unwrap()
}

/// A call as the template prints it in reply to the question.
fn spelled(template: &Template, name: &str, arguments: &str) -> String {
    let mut chat = chat_with_tools([user("Rain?")]);
    let prompt = template.render(&chat, true).unwrap();
    chat.messages.push(calling(&forced_call_id(&prompt), name, arguments));
    template.render(&chat, false).unwrap()[prompt.len()..].trim_end_matches("<end>").to_owned()
}

#[test]
fn text_is_free_unless_a_call_is_demanded() {
    for choice in [ToolChoice::Auto, ToolChoice::None] {
        assert_eq!(constraint(HERMES, OutputFormat::Text, choice), Ok(None));
    }
}

#[test]
fn a_forced_call_is_spelled_as_the_template_prints_it() {
    for source in WITH_TOOLS.into_iter().filter(|source| *source != OPENS_REASONING) {
        let template = template(source);
        let forced = constraint(source, OutputFormat::Text, ToolChoice::Required).unwrap().unwrap();
        for (name, arguments) in [("weather", r#"{"days": 2, "city": "Oslo"}"#), ("clock", "{}")] {
            let call = spelled(&template, name, arguments);
            assert!(permits(&forced, &call), "{call}\n{}", forced.grammar);
            assert_eq!(calls(&echo(&template, &ToolChoice::Required, &call)), [(name, arguments)]);
        }
        assert!(!permits(&forced, &spelled(&template, "weather", r#"{"days": "two"}"#)));
    }
}

#[test]
fn a_strict_tool_holds_its_calls_to_its_schema_in_every_dialect() {
    for source in WITH_TOOLS.into_iter().filter(|source| *source != OPENS_REASONING) {
        let template = template(source);
        let mut chat = chat_with_tools([user("Rain?")]);
        chat.tools[0]["function"]["strict"] = true.into();
        let prompt = template.render(&chat_with_tools([user("Rain?")]), true).unwrap();
        let strict =
            template.expect(turn(&chat, &prompt, &ToolChoice::Auto), SEED).unwrap().1.unwrap();
        let allows =
            |arguments| permits(&strict, spelled(&template, "weather", arguments).trim_start());
        assert_ne!(strict.onset, Onset::Start);
        assert!(allows(r#"{"days": 2}"#) && !allows(r#"{"days": 2.5}"#), "{}", strict.grammar);
    }
}

#[test]
fn a_named_tool_is_the_only_reply_whatever_the_format() {
    let named = constraint(HERMES, OutputFormat::JsonObject, ToolChoice::Named("clock".into()));
    let named = named.unwrap().unwrap();
    assert!(permits(&named, CLOCK));
    assert!(!permits(&named, "{}") && !permits(&named, &CLOCK.replace("clock", "weather")));
}

#[test]
fn json_output_leaves_room_for_calls_unless_they_are_ruled_out() {
    let format = OutputFormat::JsonSchema(json!({"type": "array"}));
    let with_calls = constraint(HERMES, format.clone(), ToolChoice::Auto).unwrap().unwrap();
    assert!(permits(&with_calls, "[1]") && permits(&with_calls, CLOCK));
    let without = constraint(HERMES, format, ToolChoice::None).unwrap().unwrap();
    assert!(permits(&without, "[1]") && !permits(&without, CLOCK));
}

#[test]
fn a_demand_that_cannot_be_met_names_its_field() {
    let unknown = constraint(HERMES, OutputFormat::Text, ToolChoice::Named("radar".into()));
    assert_refused(
        unknown,
        r#"names "radar", which is not in `tools`; choose one of ["weather", "clock"]"#,
    );
    let no_tools = chat([user("Hi")]);
    let required = template(HERMES).expect(turn(&no_tools, "", &ToolChoice::Required), SEED);
    assert_refused(required, "`tools` is empty");
    let no_schema = constraint(HERMES, OutputFormat::JsonSchema(json!("array")), ToolChoice::Auto);
    assert_refused(no_schema, "`response_format`");
}
