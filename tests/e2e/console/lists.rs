//! Listing conversations latest first, and searching their names.

use crate::support::*;

fn names(page: &Value) -> Vec<&str> {
    let all = page["conversations"].as_array().unwrap();
    all.iter().map(|it| it["conversation_id"].as_str().unwrap()).collect()
}

#[test]
fn the_latest_come_first_in_pages_and_any_part_of_a_name_finds_one() {
    let server = Server::start(Model::Llama);
    for name in ["b", "Trip-Lisbon", "ΟΔΟΣΤΡΩΜΑ", "a", "b"] {
        let messages = [user(format!("About {name}"))];
        server.chat(json!({"conversation_id": name, "messages": messages, "max_tokens": 1}));
    }
    let list = |request| server.post("/list_conversations", request);

    let first = list(json!({"latest_first": true, "limit": 2})).ok();
    assert_eq!(names(&first), ["b", "a"]);
    assert_eq!(first["conversations"][0]["excerpt"], "About b");
    let second = list(json!({"latest_first": true, "cursor": first["next_cursor"]})).ok();
    assert_eq!(names(&second), ["ΟΔΟΣΤΡΩΜΑ", "Trip-Lisbon"]);
    assert_eq!(names(&list(json!({})).ok()), ["Trip-Lisbon", "a", "b", "ΟΔΟΣΤΡΩΜΑ"]);

    for (part, name) in [("trip", "Trip-Lisbon"), ("LISB", "Trip-Lisbon"), ("οδος", "ΟΔΟΣΤΡΩΜΑ")]
    {
        let found = list(json!({"latest_first": true, "contains": part, "limit": 1})).ok();
        assert_eq!((names(&found), &found["next_cursor"]), (vec![name], &json!(null)));
    }
    let foreign = list(json!({"latest_first": true, "cursor": "61"}));
    assert!(foreign.error(400, "invalid_request").contains("cursor"));
}
