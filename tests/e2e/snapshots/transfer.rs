//! A conversation moves between servers as a file, and the file is not trusted.

use reqwest::Method;

use crate::support::*;

fn import(client: &Client, conversation: &str, file: &[u8]) -> Reply {
    let path = format!("/import_snapshot?conversation_id={conversation}");
    Reply::of(client.request(Method::POST, &path).body(file.to_vec()))
}

fn exported(server: &Server) -> (Dialogue, Vec<u8>) {
    let mut chat = Dialogue::named("c");
    chat.say(server, filler(1, 400));
    chat.say(server, "More");
    server.post("/save_snapshot", json!({"conversation_id": "c", "branch_name": "b"})).ok();
    let file = server.post("/export_snapshot", json!({"conversation_id": "c"}));
    assert_eq!(file.status, 200);
    (chat, file.bytes)
}

#[test]
fn an_import_continues_exactly_on_a_server_with_other_slots() {
    for model in [Model::Llama, Model::Mamba2, Model::Hybrid, Model::SlidingWindow] {
        let origin = Server::start(model);
        let (chat, file) = exported(&origin);
        let mut other = Launch::new(model)
            .set("--max-running-requests", "1")
            .set("--context-length", "1000")
            .start();
        for _ in 0..2 {
            import(&other, "c", &file).ok();
            assert_eq!(listed(&other, "c"), "1 2 b");
        }
        other.kill9();
        other.restart();
        let time = |server: &Server| {
            server.post("/get_snapshot_info", json!({"conversation_id": "c"})).ok()["timestamp"]
                .clone()
        };
        assert_eq!(time(&other), time(&origin));
        assert_eq!(
            chat.clone().say(&other, "Next").reused().output(),
            chat.clone().say(&origin, "Next").output()
        );

        // Neither the import nor what grew from it serves any other conversation.
        Dialogue { id: None, ..chat }.say(&other, "Next").from("none");
    }
}

#[test]
fn a_bad_import_changes_nothing() {
    let (_, file) = exported(&Server::start(Model::Llama));
    assert!(
        import(&Server::start(Model::LlamaTwin), "c", &file)
            .error(409, "incompatible")
            .contains("weights")
    );

    let server = Server::start(Model::Llama);
    for at in (0..12)
        .map(|step| step * 37)
        .chain((1..12).map(|step| file.len() * step / 12))
        .chain([file.len() - 1])
    {
        let flipped = [&file[..at], &[file[at] ^ 16], &file[at + 1..]].concat();
        for bad in [&file[..at], &flipped] {
            let refusal = import(&server, "c", bad);
            assert!(matches!(refusal.status, 400 | 409 | 413 | 501), "at {at}: {}", refusal.text());
            assert_eq!(listed(&server, "c"), "");
        }
    }
}
