//! A transfer may take long, but may not stand still.

use std::time::{Duration, Instant};

use super::mock_bucket::{MockBucket, Pace};
use super::{CHAT, turn};
use crate::support::{Model, Reply, Server, json};

const MODEL: Model = Model::Qwen3;

/// Makes a state without a conversation, so that only the save uploads it.
fn save(server: &Server, words: usize) -> Reply {
    let mut request = turn("", &"word ".repeat(words), "full");
    request.as_object_mut().unwrap().remove("conversation_id");
    let reply = server.chat(request);
    server.post("/save_snapshot", json!({"rid": reply["id"], "conversation_id": "c"}))
}

#[test]
fn slow_uploads_downloads_and_listings_are_waited_for() {
    let bucket = MockBucket::start();
    let [one, other] = [(); 2].map(|()| bucket.replica(MODEL).start());

    bucket.contents().next_large = Some(Pace::Slow);
    save(&one, 40).ok();
    assert_eq!(bucket.contents().next_large.replace(Pace::Slow), None);
    assert_eq!(other.chat(turn("c", "More", "append"))["reuse"]["source"], "remote");
    assert_eq!(bucket.contents().next_large, None);

    bucket.contents().slow_listings = true;
    one.get("/list_conversations").ok();
}

#[test]
fn a_large_upload_fails_soon_once_the_bucket_takes_no_writes() {
    let bucket = MockBucket::start();
    let server = bucket.replica(MODEL).start();
    bucket.contents().next_large = Some(Pace::StallsAllWrites);
    let began = Instant::now();
    assert!(save(&server, 400).error(503, "unavailable").contains("no answer in 5s"));
    assert!(began.elapsed() < Duration::from_secs(60));
}

#[test]
fn one_stalled_upload_or_download_fails() {
    let bucket = MockBucket::start();
    let [one, other] = [(); 2].map(|()| bucket.replica(MODEL).start());

    bucket.contents().next_large = Some(Pace::Stalled);
    assert!(save(&one, 40).error(503, "unavailable").contains("no answer"));
    save(&one, 40).ok();

    bucket.contents().next_large = Some(Pace::Stalled);
    other.post(CHAT, turn("c", "More", "append")).error(503, "unavailable");
}
