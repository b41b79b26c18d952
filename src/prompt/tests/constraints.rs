use super::echo::echo;
use super::templates::*;
use super::*;
use crate::domain::{Constraint, Form};
use crate::prompt::OutputFormat;

fn constraint(
    source: &str,
    format: OutputFormat,
    choice: ToolChoice,
) -> Result<Option<Constraint>> {
    let (template, chat) = (template(source), chat_with_tools([user("Rain?")]));
    template.constraint(&chat, &template.render(&chat, true)?, &format, &choice)
}

fn forms(source: &str, format: OutputFormat, choice: ToolChoice) -> Vec<Form> {
    constraint(source, format, choice).unwrap().unwrap().forms
}

#[test]
fn text_is_free_unless_a_call_is_demanded() {
    for choice in [ToolChoice::Auto, ToolChoice::None] {
        assert_eq!(constraint(HERMES, OutputFormat::Text, choice), Ok(None));
    }
}

#[test]
fn a_forced_call_parses_and_renders_back_as_it_was_forced() {
    let arguments = r#"{"days":2}"#;
    for source in WITH_TOOLS {
        let forced = constraint(source, OutputFormat::Text, ToolChoice::Required).unwrap().unwrap();
        assert_eq!(forced.forms.len(), 2);
        for (form, name) in forced.forms.iter().zip(["weather", "clock"]) {
            let thought = forced.after.as_deref().unwrap_or("");
            let reply = format!("{thought}{}{arguments}{}", form.prefix, form.suffix);
            let message = match source {
                // One prints parameters where a constraint has JSON; the other drops reasoning.
                XML | OPENS_REASONING => parse(source, &reply),
                _ => echo(&template(source), &ToolChoice::Required, &reply),
            };
            assert_eq!((&*message.content, calls(&message)), ("", vec![(name, arguments)]));
        }
    }
}

#[test]
fn a_named_tool_is_the_only_form_whatever_the_format() {
    let expected = Form {
        prefix: "<tool_call>\n{\"name\": \"clock\", \"arguments\": ".into(),
        schema: r#"{"properties":{},"additionalProperties":false,"type":"object"}"#.into(),
        suffix: "}\n</tool_call>".into(),
    };
    assert_eq!(
        forms(HERMES, OutputFormat::JsonObject, ToolChoice::Named("clock".into())),
        [expected]
    );
}

#[test]
fn json_output_leaves_room_for_calls_unless_they_are_ruled_out() {
    let format = OutputFormat::JsonSchema(json!({"type": "array"}));
    let answer =
        Form { prefix: "".into(), schema: r#"{"type":"array"}"#.into(), suffix: "".into() };
    let with_calls = forms(HERMES, format.clone(), ToolChoice::Auto);
    assert_eq!((with_calls.len(), &with_calls[0]), (3, &answer));
    assert_eq!(forms(HERMES, format, ToolChoice::None), [answer]);
}

#[test]
fn reasoning_that_the_prompt_opened_runs_free_first() {
    let open =
        constraint(OPENS_REASONING, OutputFormat::JsonObject, ToolChoice::None).unwrap().unwrap();
    assert_eq!((open.after.as_deref(), &*open.forms[0].prefix), (Some("</think>"), "\n\n"));
    let closed = constraint(HERMES, OutputFormat::JsonObject, ToolChoice::None).unwrap().unwrap();
    assert_eq!(closed.after, None);
}

#[test]
fn a_demand_that_cannot_be_met_names_its_field() {
    let unknown = constraint(HERMES, OutputFormat::Text, ToolChoice::Named("radar".into()));
    assert_refused(
        unknown,
        r#"names "radar", which is not in `tools`; choose one of ["weather", "clock"]"#,
    );
    let no_tools = chat([user("Hi")]);
    let required =
        template(HERMES).constraint(&no_tools, "", &OutputFormat::Text, &ToolChoice::Required);
    assert_refused(required, "`tools` is empty");
    let no_schema = constraint(HERMES, OutputFormat::JsonSchema(json!("array")), ToolChoice::Auto);
    assert_refused(no_schema, "`response_format`");
}
