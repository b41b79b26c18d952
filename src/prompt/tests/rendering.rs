use super::templates::*;
use super::*;

fn print(source: &str, value: Value) -> String {
    let mut chat = chat([user("Hi")]);
    chat.template_arguments.insert("x".into(), value);
    template(source).render(&chat, true).unwrap()
}

#[test]
fn tojson_is_pythons() {
    let x = json!({"b": ["<é&'>", null, true, 1e-7, 2.0, 1e16], "a": {}});
    let expected = [
        ("", r#"{"b": ["<é&'>", null, true, 1e-07, 2.0, 1e+16], "a": {}}"#),
        (
            "(ensure_ascii=true, sort_keys=true, separators=(',', ':'))",
            r#"{"a":{},"b":["<\u00e9&'>",null,true,1e-07,2.0,1e+16]}"#,
        ),
    ];
    for (options, text) in expected {
        assert_eq!(print(&format!("{{{{ x | tojson{options} }}}}"), x.clone()), text);
    }
    let indented = print("{{ x | tojson(indent=2) }}", json!({"a": [1, 2], "b": []}));
    assert_eq!(indented, "{\n  \"a\": [\n    1,\n    2\n  ],\n  \"b\": []\n}");
}

#[test]
fn values_print_and_test_as_in_python() {
    let x = json!({"a": [null, true, "<b>"]});
    assert_eq!(print("{{ x }} {{ tools }} {{ 1e-7 }}", x), "{'a': [None, True, '<b>']} None 1e-07");
    assert_eq!(print("{{ none is iterable }} {{ x is sequence }}", json!("a")), "False True");
    assert_eq!(print("{{ x.strip().split(',')[-1] }}{{ eos_token }}", json!(" a,b ")), "b</s>");
}

#[test]
fn blocks_leave_no_whitespace_and_generation_tags_print_their_body() {
    let source = "{% for n in x %}\r\n  {% if n > 2 %}{% break %}{% endif %}\n  {% generation %}\n\
                  {{ n }} generation\n  {%- endgeneration %}\n{% endfor %}\n";
    assert_eq!(print(source, json!([1, 2, 3])), "1 generation2 generation");
}

#[test]
fn a_chat_that_was_stored_without_a_date_renders_as_it_did() {
    let guarded = "{{ strftime_now('%Y') if strftime_now is defined else 'some day' }}";
    assert_eq!(print(guarded, Value::Null), "some day");
    assert_eq!(print("{{ strftime_now('%d %B %Y') }}", Value::Null), "01 January 2025");
}

#[test]
fn a_templates_refusal_is_quoted() {
    let template = template("{{ raise_exception('Never.') }}");
    assert_refused(template.render(&chat([user("a")]), true), "\"Never.\"");
}

#[test]
fn messages_that_a_template_refuses_join_their_neighbours() {
    let messages =
        [system("a"), system("b"), user("c"), user("d"), assistant("e"), system("f"), user("g")];
    assert_eq!(
        template(STRICT).render(&chat(messages), true).unwrap(),
        "<user>a\n\nb\n\nc\n\nd<end><assistant>e<end><user>f\n\ng<end><assistant>"
    );
}

#[test]
fn a_template_for_one_message_refuses_more() {
    let template = template("{{ messages[-1].content }}");
    assert_eq!(template.render_prompt(&chat([user("a")]), false).unwrap(), "a");
    let longer = chat([user("a"), assistant("b"), user("c")]);
    assert_refused(template.render_prompt(&longer, false), "prints only one message");
}

#[test]
fn a_missing_or_broken_template_points_to_completions() {
    for source in ["", "{% if %}"] {
        assert!(
            Template::new(source, &Default::default())
                .err()
                .unwrap()
                .message
                .contains("/v1/completions")
        );
    }
}

#[test]
fn a_template_is_named_for_its_markers() {
    assert_eq!(template("<|im_start|>").name(), "chatml");
    assert_eq!(template(PLAIN).name(), "custom");
}

#[test]
fn a_chat_needs_messages_and_cannot_smuggle_them_in_as_arguments() {
    let mut chat = chat([]);
    assert_refused(template(PLAIN).render(&chat, true), "`messages` is empty");
    chat.messages.push(user("Hi"));
    chat.template_arguments.insert("messages".into(), json!([]));
    assert_refused(template(PLAIN).render(&chat, true), "cannot set `messages`");
}

#[test]
fn malformed_tools_are_refused_by_position() {
    let cases = [
        (json!("weather"), "`tools[2]` has no `function.name`"),
        (json!({"type": "web_search"}), "`tools[2]` has a `type`"),
        (json!({"function": {"name": "a\"b"}}), "`tools[2]` needs a `function.name`"),
        (json!({"function": {"name": "f", "parameters": []}}), "`tools[2]` needs a JSON Schema"),
        (
            json!({"function": {"name": "f", "parameters": {"type": "string"}}}),
            "of type \"object\"",
        ),
        (json!({"function": {"name": "clock"}}), "`tools[2]` repeats the name \"clock\""),
    ];
    for (tool, words) in cases {
        let mut chat = chat_with_tools([user("Hi")]);
        chat.tools.push(tool);
        assert_refused(template(HERMES).render(&chat, true), words);
    }
}

#[test]
fn tools_in_a_format_that_no_parser_reads_are_explained_in_the_messages() {
    let template = template(FOREIGN);
    let text = template.render(&chat_with_tools([user("Hi")]), true).unwrap();
    assert!(text.starts_with("<system>These tools"), "{text}");
    assert_eq!(template.render(&chat([user("Hi")]), true).unwrap(), "<user>Hi<end><assistant>");
}

#[test]
fn a_template_without_tools_gets_them_in_its_messages() {
    let messages = [
        user("Time?"),
        calling("1", "clock", ""),
        result("1", "noon"),
        result("2", "dry"),
        user("So?"),
    ];
    let chat = chat_with_tools(messages);
    for (source, start) in [(PLAIN, "<system>These tools"), (STRICT, "<user>These tools")] {
        let text = template(source).render(&chat, true).unwrap();
        assert!(text.starts_with(start), "{text}");
        assert!(text.contains("\n{\"type\": \"function\", \"function\": {\"name\": \"clock\"}}\n"));
        let end = "Time?<end><assistant><tool_call>\n{\"name\": \"clock\", \"arguments\": {}}\n</tool_call>\
                   <end><user><tool_response>\nnoon\n</tool_response>\n\
                   <tool_response>\ndry\n</tool_response>\nSo?<end><assistant>";
        assert!(text.ends_with(end), "{text}");
    }
    let text = template(PLAIN).render(&chat_with_tools([system("Be brief."), user("Hi")]), true);
    assert!(text.unwrap().starts_with("<system>Be brief.\n\nThese tools"));
}

#[test]
fn another_servers_call_ids_suit_a_template_that_wants_nine_characters() {
    let id = "call_from_elsewhere";
    let chat = chat_with_tools([user("Time?"), calling(id, "clock", "{}"), result(id, "noon")]);
    assert!(
        template(MISTRAL_LIST).render(&chat, true).unwrap().contains("\"clock\", \"arguments\"")
    );
}

#[test]
fn a_continuation_closes_the_reply_and_repeats_no_system_prompt() {
    for messages in [vec![user("More")], vec![system("Be brief."), user("More")]] {
        let text = template(PLAIN).render_continuation(&chat(messages), false).unwrap();
        assert_eq!(text, "<end><user>More<end><assistant>");
    }
    let forgetful = template("{{ messages[-1].content }}");
    assert_refused(
        forgetful.render_continuation(&chat([user("More")]), false),
        "prints only one message",
    );
}
