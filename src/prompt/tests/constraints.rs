use super::echo::echo;
use super::templates::*;
use super::*;
use crate::domain::{Constraint, Form, Part};
use crate::prompt::OutputFormat;

fn constraint(
    source: &str,
    format: OutputFormat,
    choice: ToolChoice,
) -> Result<Option<Constraint>> {
    let (template, chat) = (template(source), chat_with_tools([user("Rain?")]));
    template.constraint(turn(&chat, &template.render(&chat, true)?, &choice), &format)
}

fn forms(source: &str, format: OutputFormat, choice: ToolChoice) -> Vec<Form> {
    let [Part::OneOf(forms)] = &constraint(source, format, choice).unwrap().unwrap().form[..]
    else {
        panic!()
    };
    forms.clone()
}

/// One text of this form. It takes each first choice, and repeats twice.
fn example(form: &[Part]) -> String {
    let part = |part: &Part| match part {
        Part::Text(text) => text.clone(),
        Part::Json(schema) if schema.contains("object") => "{}".to_owned(),
        Part::Json(_) => "2".to_owned(),
        Part::Until(end) => format!("a\n{end}"),
        Part::OneOf(forms) => example(&forms[0]),
        Part::Several { each, separator } => [&each[..], separator, each].map(example).concat(),
        Part::Space | Part::Calls { .. } => String::new(),
    };
    form.iter().map(part).collect()
}

#[test]
fn text_is_free_unless_a_call_is_demanded() {
    for choice in [ToolChoice::Auto, ToolChoice::None] {
        assert_eq!(constraint(HERMES, OutputFormat::Text, choice), Ok(None));
    }
}

#[test]
fn a_forced_call_parses_and_renders_back_as_it_was_forced() {
    for source in WITH_TOOLS {
        let forms = forms(source, OutputFormat::Text, ToolChoice::Required);
        assert_eq!(forms.len(), 2);
        for (form, name) in forms.iter().zip(["weather", "clock"]) {
            let message = match source {
                // It drops reasoning from history.
                OPENS_REASONING => parse(source, &format!("</think>{}", example(form))),
                _ => echo(&template(source), &ToolChoice::Required, &example(form)),
            };
            assert_eq!(
                (&*message.content, calls(&message).len(), calls(&message)[0].0),
                ("", 1, name)
            );
        }
    }
}

#[test]
fn calls_beside_a_strict_tool_parse_in_every_dialect() {
    for source in WITH_TOOLS.into_iter().filter(|source| *source != OPENS_REASONING) {
        let mut chat = chat_with_tools([user("Rain?")]);
        chat.tools[0]["function"]["strict"] = true.into();
        let lazy =
            template(source).constraint(turn(&chat, "", &ToolChoice::Auto), &OutputFormat::Text);
        let Constraint { form, triggers, .. } = lazy.unwrap().unwrap();
        let message = parse(source, &example(&form));
        let count = if source == LLAMA { 1 } else { 2 };
        assert_eq!(
            (&*message.content, calls(&message).len(), triggers.is_some()),
            ("", count, true)
        );
    }
}

#[test]
fn a_named_tool_is_the_only_form_whatever_the_format() {
    let expected = vec![
        Part::Text("<tool_call>\n{\"name\": \"clock\", \"arguments\": ".into()),
        Part::Json(r#"{"properties":{},"additionalProperties":false,"type":"object"}"#.into()),
        Part::Text("}\n</tool_call>".into()),
    ];
    assert_eq!(
        forms(HERMES, OutputFormat::JsonObject, ToolChoice::Named("clock".into())),
        [expected]
    );
}

#[test]
fn json_output_leaves_room_for_calls_unless_they_are_ruled_out() {
    let format = OutputFormat::JsonSchema(json!({"type": "array"}));
    let answer = vec![Part::Text(String::new()), Part::Json(r#"{"type":"array"}"#.into())];
    let with_calls = forms(HERMES, format.clone(), ToolChoice::Auto);
    assert_eq!((with_calls.len(), &with_calls[0]), (3, &answer));
    assert_eq!(forms(HERMES, format, ToolChoice::None), [answer]);
}

#[test]
fn a_demand_that_cannot_be_met_names_its_field() {
    let unknown = constraint(HERMES, OutputFormat::Text, ToolChoice::Named("radar".into()));
    assert_refused(
        unknown,
        r#"names "radar", which is not in `tools`; choose one of ["weather", "clock"]"#,
    );
    let no_tools = chat([user("Hi")]);
    let required = template(HERMES)
        .constraint(turn(&no_tools, "", &ToolChoice::Required), &OutputFormat::Text);
    assert_refused(required, "`tools` is empty");
    let no_schema = constraint(HERMES, OutputFormat::JsonSchema(json!("array")), ToolChoice::Auto);
    assert_refused(no_schema, "`response_format`");
}
