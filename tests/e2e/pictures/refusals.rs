//! What cannot be shown is refused by name, and a model that does not see takes no picture.

use super::*;

#[track_caller]
fn refusal(server: &Client, part: Value) -> String {
    let messages = json!([{"role": "user", "content": [picture(&png(1)), part]}]);
    server.post("/v1/chat/completions", json!({"messages": messages})).error(400, "invalid_request")
}

/// A GIF says its size in its first bytes.
fn claiming(width: u16, height: u16) -> Vec<u8> {
    let mut file = encode(&pattern(1, 8, 8), ImageFormat::Gif);
    file[6..10].copy_from_slice(&[width.to_le_bytes(), height.to_le_bytes()].concat());
    file
}

#[test]
fn a_picture_that_is_broken_or_too_large_is_refused_by_name() {
    let server = launch(QWEN).start();
    let worker = server.worker_pid();
    let at = |url: &str| json!({"type": "image_url", "image_url": {"url": url}});
    for (part, cause) in [
        (at("https://example.com/cat.png"), "fetches no URL"),
        (at("file:///etc/hostname"), "fetches no URL"),
        (at("data:image/png;base64,@@@@"), "not base64"),
        (picture(b"<svg/>"), "no PNG, JPEG, WebP or GIF"),
        (picture(&png(1)[..20]), "broken"),
        (picture(&claiming(9000, 9000)), "9000 by 9000 pixels, over the limit"),
        (picture(&claiming(4000, 8)), "200 times the other"),
        (picture(&[png(1), vec![0; 20 << 20]].concat()), "over the limit of 20 MiB"),
    ] {
        let message = refusal(&server, part);
        assert!(
            message.contains("`messages[0].content[1]`") && message.contains(cause),
            "{message}"
        );
    }
    for format in [ImageFormat::Png, ImageFormat::Jpeg, ImageFormat::Gif] {
        let file = encode(&pattern(2, 96, 64), format);
        let message = refusal(&server, picture(&file[..file.len() * 3 / 4]));
        assert!(
            message.contains("picture 2 of the conversation") && message.contains("broken"),
            "{message}"
        );
    }
    // Its frame is a whole picture, far larger than the size that the file claims.
    let mut overhanging = encode(&RgbImage::new(2400, 2400), ImageFormat::Gif);
    overhanging[6..10].copy_from_slice(&[8, 0, 8, 0]);
    let message = refusal(&server, picture(&overhanging));
    assert!(message.contains("broken"), "{message}");

    let many = json!([{"role": "user", "content": vec![picture(&png(1)); 1001]}]);
    let message =
        server.post("/v1/chat/completions", json!({"messages": many})).error(413, "too_large");
    assert!(message.contains("limit of 1000 pictures"), "{message}");
    assert_eq!(server.worker_pid(), worker);
}

#[test]
fn a_link_in_an_earlier_message_is_left_out_and_the_reply_says_so() {
    let server = launch(QWEN).start();
    let link =
        json!({"type": "image", "source": {"type": "url", "url": "https://example.com/cat.png"}});
    let mut request = json!({"max_tokens": 1, "messages": [{"role": "user", "content": [link]}]});
    let refused = server.post("/v1/messages", request.clone());
    assert!(
        refused.status == 400 && refused.text().contains("fetches no URL"),
        "{}",
        refused.text()
    );
    request["messages"].as_array_mut().unwrap().push(user("Well?"));
    assert_eq!(server.post("/v1/messages", request).ok()["omitted_content"], json!(["image"]));
}

#[test]
fn no_text_and_no_token_id_can_stand_for_a_picture() {
    let launch = launch(QWEN).args(["--trust-special-tokens"]);
    let template = "{% for m in messages %}{{ m.content }}\
        {% if 'Quote' in m.content %}{{ raise_exception(m.content) }}{% endif %}{% endfor %}.";
    std::fs::write(launch.path("template"), template).unwrap();
    let server = launch.clone().set("--chat-template", launch.path("template")).start();
    let shown = showing("", &png(1), "");
    let ids = |messages: Value| {
        let reply = server.post("/tokenize_chat", json!({"messages": messages})).ok();
        Vec::from_iter(reply["token_ids"].as_array().unwrap().iter().flat_map(Value::as_u64))
    };
    let rows = |ids: &[u64]| ids.iter().filter(|&&id| id >= 512).count();
    let alone = ids(json!([shown]));
    assert_eq!(rows(&alone), 96);

    // The template quotes what stands for the picture, as far as a caller may see that.
    let quoted = showing("Quote", &png(1), "");
    let quote =
        server.post("/tokenize_chat", json!({"messages": [quoted]})).error(400, "invalid_request");
    let imitation = quote.replace("Quote", "") + "<__media__><|image_pad|>";
    assert_eq!(rows(&ids(json!([shown, user(imitation)]))), 96);
    server.post("/generate", json!({"input_ids": alone})).error(400, "invalid_request");
}

#[test]
fn without_its_projector_a_model_takes_pictures_as_any_text_model_does() {
    let server = launch(QWEN).args(["--no-mmproj"]).start();
    assert_eq!(server.get("/v1/models").ok()["data"][0]["input_modalities"], json!(["text"]));
    assert!(refusal(&server, text("?")).contains("send text, not `image_url`"));
    let messages = json!([showing("", &png(1), ""), user("Well?")]);
    let reply = server.chat(json!({"messages": messages, "max_tokens": 1}));
    assert_eq!(reply["omitted_content"], json!(["image_url"]));
}
