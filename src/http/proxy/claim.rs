//! Who answers a request that either we or SGLang could. Pure.

use serde_json::{Map, Value};

/// With one of these a request reads or changes a conversation. Each has its value that does not.
const OURS: [(&str, &str); 15] = [
    ("conversation_id", ""),
    ("conversationId", ""),
    ("turn_number", ""),
    ("turnNumber", ""),
    ("branch_name", ""),
    ("branchName", ""),
    ("state_id", ""),
    ("snapshot_id", ""),
    ("head", ""),
    ("if_state", ""),
    ("history", "full"),
    ("reuse", "auto"),
    ("rebuild", ""),
    ("conversation", ""),
    ("previous_response_id", ""),
];

#[derive(Debug, PartialEq, Eq)]
pub enum Claim {
    Ours,
    /// It may be saved or continued later. If it asks for what only SGLang can do, SGLang answers.
    OursIfPossible,
    Theirs,
}

pub fn asks(fields: &Map<String, Value>, (name, neutral): (&str, &str)) -> bool {
    fields.get(name).is_some_and(|value| !value.is_null() && *value != false && value != neutral)
}

/// With `saves_all`, a generation that names nothing may be saved too.
pub fn claim(path: &str, fields: &Map<String, Value>, saves_all: bool) -> Claim {
    let store = fields.get("store").and_then(Value::as_bool);
    let is_response = path == "/v1/responses";
    let is_said = |name| fields.get(name).is_some_and(|value| !value.is_null());
    if OURS.into_iter().any(|field| asks(fields, field)) || is_response && store == Some(true) {
        Claim::Ours
    } else if ["rid", "history", "reuse"].into_iter().any(is_said)
        || (is_response || saves_all) && store != Some(false)
    {
        Claim::OursIfPossible
    } else {
        Claim::Theirs
    }
}

#[test]
fn only_our_fields_take_a_request_from_sglang() {
    use serde_json::json;

    let of = |path, fields: Value| claim(path, fields.as_object().unwrap(), false);
    let chat = "/v1/chat/completions";
    assert_eq!(of(chat, json!({"store": true, "cache_salt": "s", "head": false})), Claim::Theirs);
    assert_eq!(of(chat, json!({"rid": "r"})), Claim::OursIfPossible);
    assert_eq!(of(chat, json!({"rid": "r", "conversationId": 7})), Claim::Ours);
    assert_eq!(of("/v1/responses", json!({"store": false})), Claim::Theirs);
    assert_eq!(of("/v1/responses", json!({})), Claim::OursIfPossible);
    assert_eq!(of("/v1/responses", json!({"store": true})), Claim::Ours);
}
