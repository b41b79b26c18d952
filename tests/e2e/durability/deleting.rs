use super::*;
use crate::snapshots::holds;

#[test]
fn a_deleted_conversations_responses_cannot_be_continued() {
    let server = Server::start(Model::Llama);
    let respond = |extra| {
        server.post(
            "/v1/responses",
            with(json!({"input": "the secret", "max_output_tokens": 2}), extra),
        )
    };
    let response = respond(json!({"conversation_id": "c"})).ok();
    server.post("/delete_conversation", json!({"conversation_id": "c"})).ok();
    respond(json!({"previous_response_id": response["id"]})).error(404, "not_found");
    assert!(!holds(&server.launch.store(), "the secret"));
}

#[test]
fn an_anonymous_chat_is_deleted_by_its_rid_with_the_turns_before_it() {
    let (server, mut chat) = (Server::start(Model::Hybrid), Dialogue::default());
    chat.say(&server, "the secret");
    let rid = chat.say(&server, "More").reply["id"].clone();
    wait_for("the write behind", || holds(&server.launch.store(), "More").then_some(()));

    let delete =
        || server.post("/delete_conversation", json!({"rid": rid})).ok()["deleted"].clone();
    assert_eq!([delete(), delete()], [true, false]);
    assert!(!holds(&server.launch.store(), "the secret"));
    assert_eq!(server.post("/snapshot_stats", json!({})).ok()["resident"]["used_slots"], 0);
    server.post("/save_snapshot", json!({"rid": rid})).error(404, "not_found");
    chat.say(&server, "Again").from("none");
}
