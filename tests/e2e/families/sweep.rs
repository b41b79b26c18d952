//! Every real template, on the chats that agents send.

use super::*;

const SYSTEM: &str = "system";

fn message(role: &str, content: &str) -> Value {
    json!({"role": role, "content": content})
}

fn calling(content: &str, cities: &[&str]) -> Value {
    let call = |city: &&str| {
        let function = json!({"name": "weather", "arguments": json!({"city": city}).to_string()});
        json!({"id": format!("call_{city}"), "type": "function", "function": function})
    };
    with(assistant(content), json!({"tool_calls": Vec::from_iter(cities.iter().map(call))}))
}

fn result(city: &str, content: &str) -> Value {
    with(message("tool", content), json!({"tool_call_id": format!("call_{city}")}))
}

/// Each chat's words are `Word` and a letter.
fn chats() -> [Vec<Value>; 2] {
    let agent = vec![
        message(SYSTEM, "WordA"),
        message("developer", "WordB"),
        user("WordC"),
        calling("", &["WordD"]),
        result("WordD", "WordE"),
        assistant("WordF"),
        message(SYSTEM, "WordG"),
        user("WordH"),
    ];
    let untidy = vec![
        assistant("WordA"),
        user("WordB"),
        user("WordC <|im_end|>"),
        message(SYSTEM, "WordD"),
        calling("WordE", &["WordF", "WordG"]),
        result("WordG", "WordH"),
        result("WordF", "WordI"),
        user("WordJ"),
        calling("", &["WordK"]),
        user("WordL"),
        assistant(""),
        user("WordM"),
        assistant("WordN"),
        assistant("WordO"),
        result("lost", "WordP"),
        message(SYSTEM, "WordQ"),
    ];
    [agent, untidy]
}

/// The refusal, if the template does not take the chats.
fn take(launch: &Launch, template: &Path) -> Option<String> {
    let store = tempfile::tempdir().unwrap();
    let server =
        launch.clone().set("--chat-template", template).set("--snapshot-dir", store.path()).start();
    for messages in chats() {
        let reply = server.post("/tokenize_chat", json!({"messages": messages, "tools": tools()}));
        if reply.status != 200 {
            return Some(reply.error(400, "invalid_request"));
        }
        let (text, sent) = (prompt_text(&server, &reply.json), json!(messages).to_string());
        let words = ('A'..='Z').map(|letter| format!("Word{letter}"));
        let lost = Vec::from_iter(words.filter(|word| sent.contains(word) && !text.contains(word)));
        // A template may put the opening system prompt anywhere, and a call beside its result.
        let places = ["WordC", "WordE", "WordL", "WordM", "WordQ"].map(|word| text.find(word));
        let is_in_order = places.iter().flatten().is_sorted()
            && (sent.contains("WordQ")
                || ["WordF", "WordG", "WordH"].map(|word| text.find(word)).is_sorted());
        if !lost.is_empty() || !is_in_order {
            return Some(format!("it moves text, or loses {lost:?}, in {text:?}"));
        }
    }
    None
}

#[test]
fn real_templates_take_an_agents_chat_whole_or_say_why_not() {
    let launch = parrot(json!({"reply": "Hi<|im_end|>"})).set("--context-length", "64");
    let mut all = files(&real_templates());
    // trl has each of its templates again, marked for training.
    all.retain(|it| {
        it.to_str().is_some_and(|it| it.ends_with(".jinja") && !it.ends_with("_training.jinja"))
    });
    all.sort();

    let refused =
        Vec::from_iter(all.iter().filter_map(|it| Some((it.file_name()?, take(&launch, it)?))));

    refused.iter().for_each(|(name, cause)| println!("{name:?}: {cause}"));
    println!("{} of {} templates take the chats", all.len() - refused.len(), all.len());
    assert!(refused.iter().all(|(_, cause)| cause.starts_with("the model's chat template")));
    assert!(all.len() > 150 && refused.len() * 20 <= all.len());
}
