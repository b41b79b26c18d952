use super::*;

#[test]
fn a_turn_on_a_branch_moves_that_branch_alone() {
    for model in [Model::Llama, Model::Hybrid] {
        let mut server = Server::start(model);
        let [one, _, three] = begin(&server, ["one", "two", "three"]);
        let alt = json!({"branch_name": "alt"});
        server
            .post("/fork_snapshot", about(json!({"turn_number": 1, "to_branch_name": "alt"})))
            .ok();

        server
            .post(CHAT, turn("no", with(alt.clone(), json!({"if_state": three}))))
            .error(409, "conflict");
        let aside = server.chat(turn("aside", with(alt.clone(), json!({"if_state": one}))));
        assert_eq!(aside["reuse"]["miss_reason"], Value::Null);
        server.kill9();
        server.restart();
        server.chat(turn("further", alt.clone()));
        server.chat(turn("four", json!({})));
        assert_eq!(
            [head(&server), asked(&server, alt.clone())],
            ["one two three four", "one aside further"]
        );

        server.post("/restore_snapshot", about(alt.clone())).ok();
        server.chat(turn("on", alt.clone()));
        server.chat(turn("anew", json!({"branch_name": "new", "history": "full"})));
        assert_eq!(
            [head(&server), asked(&server, alt), asked(&server, json!({"branch_name": "new"}))],
            ["one aside further", "one aside further on", "anew"]
        );
        let listing = server.post("/list_snapshots", about(json!({}))).ok()["snapshots"].take();
        assert_eq!(listing.as_array().unwrap().iter().filter(|it| it["head"] == true).count(), 1);

        assert_eq!(
            asked(&server, json!({"branch_name": format!("alt@{:.8}", one.as_str().unwrap())})),
            "one"
        );
    }
}

#[test]
fn a_response_that_appends_keeps_what_its_conversation_had() {
    let server = Server::start(Model::Llama);
    begin(&server, ["one"]);
    let request = about(json!({"input": "two", "history": "append", "max_output_tokens": 2}));
    assert_eq!(server.post("/v1/responses", request).ok()["reuse"]["miss_reason"], Value::Null);
    assert_eq!(head(&server), "one two");
}

#[test]
fn the_api_key_reaches_a_conversation_only_by_a_name_that_the_server_made() {
    let server = Launch::new(Model::Llama)
        .set("--api-key", "api-key")
        .set("--admin-api-key", "admin-key")
        .start();
    let api = server.with_key("api-key");
    begin(&api, ["secret"]);
    let respond = |path, id: &Value| {
        api.post(path, json!({"conversation": id, "input": "Hi", "max_output_tokens": 1}))
    };
    for path in ["/v1/responses", "/v1/responses/input_tokens"] {
        respond(path, &json!("c")).error(404, "not_found");
    }
    api.get("/v1/conversations/c/items").error(404, "not_found");
    respond("/v1/responses", &api.post("/v1/conversations", json!({})).ok()["id"]).ok();
}
