//! Changing the items of a conversation that OpenAI's route made.
use std::thread::scope;

use reqwest::Method;

use super::*;

fn open(server: &Server, items: Value) -> (Value, String) {
    let id = server.post("/v1/conversations", json!({"items": items})).ok()["id"].clone();
    let path = format!("/v1/conversations/{}/items", id.as_str().unwrap());
    (id, path)
}

fn items(server: &Server, path: &str) -> Vec<Value> {
    server.get(&format!("{path}?order=asc")).ok()["data"].as_array().unwrap().clone()
}

fn delete(server: &Server, path: &str, item: &Value) -> Reply {
    Reply::of(server.request(Method::DELETE, &format!("{path}/{}", item["id"].as_str().unwrap())))
}

#[test]
fn items_that_are_added_at_once_are_all_kept() {
    let server = Server::start(Model::Llama);
    let (_, path) = open(&server, json!([]));
    scope(|threads| {
        for text in ["a", "b", "c", "d"] {
            let (server, path) = (&server, &path);
            threads.spawn(move || server.post(path, json!({"items": [user(text)]})).ok());
        }
    });
    assert_eq!(items(&server, &path).len(), 4);
}

#[test]
fn deleting_the_last_item_leaves_the_conversation_and_its_saves() {
    let mut server = Server::start(Model::Llama);
    let (id, path) = open(&server, json!([user("Hi")]));
    server.post("/save_snapshot", json!({"conversation_id": id, "branch_name": "kept"})).ok();
    delete(&server, &path, &items(&server, &path)[0]).ok();
    server.kill9();
    server.restart();
    assert_eq!(
        (items(&server, &path), listed(&server, id.as_str().unwrap())),
        (vec![], "1 kept".into())
    );
    server
        .post("/v1/responses", json!({"conversation": id, "input": "New", "max_output_tokens": 1}))
        .ok();
    assert_eq!(items(&server, &path)[0]["content"][0]["text"], "New");
}

#[test]
fn an_item_is_told_from_its_twin_and_an_edit_keeps_the_salt() {
    let server = Server::start(Model::Qwen3);
    let (id, path) = open(&server, json!([]));
    let format = json!({"format": {"type": "json_schema", "name": "one", "schema": {"const": 1}}});
    let [first, _] = [filler(0, 200), "two".into()].map(|input| {
        let request = json!({"conversation": id, "input": input, "text": format, "cache_salt": "s", "temperature": 0, "reasoning": {"effort": "none"}});
        server.post("/v1/responses", request).ok()["output"][0].clone()
    });
    assert_eq!(items(&server, &path)[1]["content"], items(&server, &path)[3]["content"]);
    delete(&server, &path, &first).ok();
    delete(&server, &path, &first).error(404, "not_found");
    let roles: Vec<_> = items(&server, &path).iter().map(|it| it["role"].clone()).collect();
    assert_eq!(roles, ["user", "user", "assistant"]);
    let unsalted = server.chat(json!({"messages": [user(filler(0, 200))], "max_tokens": 1}));
    assert_eq!(unsalted["reuse"]["reused_tokens"], 0);
}

#[test]
fn a_client_that_deletes_while_it_pages_sees_each_item_once() {
    let server = Server::start(Model::Llama);
    for (order, expected) in [("asc", "abcdefg"), ("desc", "gfedcba")] {
        let texts = "abcdefg".chars().map(|letter| user(letter.to_string()));
        let (_, path) = open(&server, texts.collect());
        let mut seen = String::new();
        let mut query = format!("{path}?order={order}&limit=2");
        loop {
            let page = server.get(&query).ok();
            for item in page["data"].as_array().unwrap().iter().rev() {
                if item["content"][0]["text"] != "c" {
                    delete(&server, &path, item).ok();
                }
            }
            let data = page["data"].as_array().unwrap();
            seen.extend(data.iter().map(|item| item["content"][0]["text"].as_str().unwrap()));
            if page["has_more"] == false {
                break;
            }
            let last = page["last_id"].as_str().unwrap();
            query = format!("{path}?order={order}&limit=2&after={last}");
        }
        assert_eq!((seen.as_str(), items(&server, &path).len()), (expected, 1));
    }
}

#[test]
fn an_items_delete_spares_an_equal_message_on_another_branch() {
    let server = Server::start(Model::Llama);
    let (id, path) = open(&server, json!([user("question"), user("yes")]));
    let branch = json!({"conversation_id": id, "branch_name": "b"});
    let messages = ["question", "another", "yes"].map(user);
    server.chat(with(branch.clone(), json!({"messages": messages, "max_tokens": 1})));
    delete(&server, &path, &items(&server, &path)[1]).ok();
    assert_eq!(items(&server, &path).len(), 1);
    assert_eq!(asked(&server, branch), "question another yes");
}
