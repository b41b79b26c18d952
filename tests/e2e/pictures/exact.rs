//! A prompt with pictures gives the same bits however it was reached, and nothing is read twice.

use std::thread::scope;

use super::*;

const KINDS: [Model; 3] = [GEMMA, QWEN, QWEN_HYBRID];

/// Qwen's projector gives it 30 by 20 rows, which are more than one pass takes.
fn large() -> Vec<u8> {
    encode(&pattern(9, 240, 160), ImageFormat::Png)
}

fn endless() -> Value {
    json!({"messages": [user("Go")], "ignore_eos": true, "max_tokens": 4000, "store": false})
}

#[test]
fn a_saved_conversation_with_pictures_goes_on_after_a_crash_as_if_computed_cold() {
    for model in KINDS {
        let mut server = launch(model).start();
        assert_eq!(server.get("/server_info").ok()["batch_invariant"], true, "{model:?}");
        let mut chat = Dialogue::named("c");
        chat.messages.push(showing(&filler(1, 150), &png(1), "What is this?"));
        // These replies are made of tokens that come back as they were sampled.
        let plain = json!({"logit_bias": {"120": 100}, "max_tokens": 3});
        assert_eq!(encoded(&chat.send(&server, plain.clone())), 1, "{model:?}");
        chat.messages.push(showing("And", &large(), "this?"));
        assert_eq!(encoded(&chat.send(&server, plain).reused()), 1, "{model:?}");
        chat.save(&server);
        let expected = chat.clone().say_with(&server, "Go on.", cold());
        assert_eq!((encoded(&expected), expected.count("reused_tokens")), (2, 0), "{model:?}");

        server.kill9();
        let other = server.launch.clone().set("--max-running-requests", "2");
        server.launch = other.args(["--no-enable-memory-tiers"]);
        server.restart();
        let restored = chat.say(&server, "Go on.").reused().from("disk");
        assert_eq!((encoded(&restored), restored.output()), (0, expected.output()), "{model:?}");
    }
}

#[test]
fn only_what_follows_a_change_is_computed_and_no_picture_is_encoded_twice() {
    for model in KINDS {
        let mut server = launch(model).start();
        let opening = filler(1, 300);
        let first = ask(&server, showing(&opening, &png(1), "What is this?"), json!({}));
        let check = |server: &Server, message: Value| {
            let turn = ask(server, message.clone(), json!({}));
            assert_eq!(turn.output(), ask(server, message, cold()).output(), "{model:?}");
            assert_ne!(turn.output(), first.output(), "{model:?}");
            turn
        };

        let other_question = check(&server, showing(&opening, &png(1), "Who made it?"));
        assert!(
            other_question.count("computed_tokens") < 40,
            "{model:?}: {}",
            other_question.reply
        );
        assert_eq!(encoded(&other_question), 0);

        let mut nearly_the_same = pattern(1, 96, 64);
        nearly_the_same[(40, 30)][0] ^= 0xff;
        let file = encode(&nearly_the_same, ImageFormat::Png);
        let other_picture = check(&server, showing(&opening, &file, "What is this?"));
        assert!(
            (300..330).contains(&other_picture.count("reused_tokens")),
            "{}",
            other_picture.reply
        );
        assert_eq!(encoded(&other_picture), 1);

        server.restart();
        let other_opening = check(&server, showing("Look.", &png(1), "What is this?"));
        assert_eq!(encoded(&other_opening), 0, "{model:?}");
        let twice = [picture(&png(2)), picture(&png(3)), picture(&png(2))];
        assert_eq!(encoded(&check(&server, json!({"role": "user", "content": twice}))), 2);
    }
}

#[test]
fn pictures_give_the_same_bits_beside_other_requests_and_on_other_threads() {
    for model in KINDS {
        let messages = [showing("A", &large(), &"ab cd ".repeat(9)), showing("B", &png(2), "?")];
        let alone = launch(model).args(["--no-speculation"]).start();
        let expected = messages.clone().map(|message| ask(&alone, message, cold()).output());

        // Threads that spin would starve each other where there are fewer cores.
        let busy = launch(model).set("--threads", "3").env("OMP_WAIT_POLICY", "passive").start();
        let mut neighbour = busy.stream("/v1/chat/completions", endless());
        assert!(neighbour.next().is_some());
        let busy = &busy;
        let together = scope(|threads| {
            let asked = messages.map(|it| threads.spawn(move || ask(busy, it, json!({})).output()));
            asked.map(|thread| thread.join().unwrap())
        });
        assert_eq!(together, expected, "{model:?}");
    }
}

#[test]
fn a_request_that_is_aborted_at_a_picture_leaves_nothing_wrong() {
    for model in [QWEN, QWEN_HYBRID] {
        let server = launch(model).start();
        let message = showing(&filler(1, 100), &large(), "What is this?");
        let expected = ask(&server, message.clone(), cold()).output();
        // Beside a stream the picture takes twenty passes, so most of these fall inside it.
        let mut neighbour = server.stream("/v1/chat/completions", endless());
        for (attempt, tokens) in [1, 4, 8, 12, 16].into_iter().enumerate() {
            let (rid, salt) = (format!("r{attempt}"), format!("s{attempt}"));
            let request = json!({"messages": [message], "rid": rid, "cache_salt": salt});
            let events = server.stream("/v1/chat/completions", request);
            assert_eq!(neighbour.by_ref().take(tokens).count(), tokens);
            server.post("/abort_request", json!({"rid": rid}));
            events.for_each(drop);
            let again = ask(&server, message.clone(), json!({"cache_salt": salt}));
            assert_eq!(again.output(), expected, "{model:?}: {}", again.reply["reuse"]);
        }
    }
}

#[test]
fn every_lossless_format_and_every_orientation_shows_the_same_picture() {
    use image::codecs::png::PngEncoder;
    use image::{ImageEncoder, Rgba, RgbaImage, imageops};

    let server = launch(QWEN).start();
    let answer = |file: &[u8]| ask(&server, showing("", file, "?"), json!({})).output();
    let upright = pattern(1, 96, 64);
    let expected = answer(&png(1));
    for format in [ImageFormat::WebP, ImageFormat::Gif] {
        assert_eq!(answer(&encode(&upright, format)), expected, "{format:?}");
    }

    // One entry, which says to turn the picture clockwise.
    let exif = b"MM\0\x2a\0\0\0\x08\0\x01\x01\x12\0\x03\0\0\0\x01\0\x06\0\0\0\0\0\0";
    let sideways = imageops::rotate270(&upright);
    let mut file = Vec::new();
    let mut encoder = PngEncoder::new(&mut file);
    encoder.set_exif_metadata(exif.to_vec()).unwrap();
    sideways.write_with_encoder(encoder).unwrap();
    assert_eq!(answer(&file), expected);

    let jpeg = encode(&sideways, ImageFormat::Jpeg);
    let turned = [&jpeg[..2], b"\xff\xe1\0\x22Exif\0\0", exif, &jpeg[2..]].concat();
    let decoded = image::load_from_memory(&jpeg).unwrap().rotate90().into_rgb8();
    assert_eq!(answer(&turned), answer(&encode(&decoded, ImageFormat::Png)));
    assert_ne!(answer(&turned), answer(&jpeg));

    let clear = RgbaImage::from_pixel(96, 64, Rgba([9, 9, 9, 0]));
    let mut file = Vec::new();
    clear.write_with_encoder(PngEncoder::new(&mut file)).unwrap();
    let white = RgbImage::from_pixel(96, 64, Rgb([255; 3]));
    assert_eq!(answer(&file), answer(&encode(&white, ImageFormat::Png)));
}
