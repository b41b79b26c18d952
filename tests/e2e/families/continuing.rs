//! A chat that ends with part of a reply.

use super::*;

fn begun(fields: Value) -> Value {
    let messages = [user("Count"), assistant("One, two,")];
    with(
        json!({"messages": messages, "max_tokens": 6, "temperature": 0, "ignore_eos": true}),
        fields,
    )
}

#[test]
fn a_reply_goes_on_from_its_text_and_is_stored_as_one_message() {
    let mut server = Server::start(Model::Hybrid);
    let raw = "<|im_start|>user\nCount<|im_end|>\n<|im_start|>assistant\nOne, two,";
    let expected = server.post("/v1/completions", begun(json!({"prompt": raw}))).ok();
    let rest = expected["choices"][0]["text"].as_str().unwrap();

    let explicit = json!({"continue_final_message": true, "add_generation_prompt": false});
    for fields in [explicit, json!({"conversation_id": "c"})] {
        let reply = server.chat(begun(fields));
        assert_eq!(reply["choices"][0]["message"]["content"], rest);
        assert_eq!(reply["usage"]["prompt_tokens"], expected["usage"]["prompt_tokens"]);
    }
    let whole = assistant(&format!("One, two,{rest}"));
    let stored = server.post("/get_messages", json!({"conversation_id": "c", "head": true})).ok();
    assert_eq!(stored["messages"], json!([user("Count"), whole]));

    server.restart();
    let next = server.chat(begun(json!({"messages": [user("Count"), whole, user("More")]})));
    let earlier = expected["usage"]["total_tokens"].as_u64().unwrap();
    assert!(next["reuse"]["reused_tokens"].as_u64().unwrap() >= earlier - 1, "{next}");
}

#[test]
fn a_new_reply_can_still_follow_one() {
    let server = Server::start(Model::Llama);
    let count = |fields| server.chat(begun(fields))["usage"]["prompt_tokens"].as_u64().unwrap();
    let json = json!({"response_format": {"type": "json_object"}});

    let closed = count(json!({"continue_final_message": false}));

    assert!(closed > count(json!({})));
    for fields in [json!({"max_tokens": 0}), json!({"add_generation_prompt": true}), json.clone()] {
        assert_eq!(count(fields), closed);
    }
    for (fields, cause) in
        [(json, "has begun"), (json!({"messages": [user("Hi")]}), "last message")]
    {
        let request = begun(with(fields, json!({"continue_final_message": true})));
        let message = server.post(CHAT, request).error(400, "invalid_request");
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn a_chat_of_one_reply_alone_gets_a_new_one() {
    let reply =
        Server::start(Model::Llama).chat(json!({"messages": [assistant("Hi")], "max_tokens": 1}));
    assert_eq!(reply["usage"]["completion_tokens"], 1);
}
