//! Pictures in conversations: on tiny models of the Gemma and Qwen kinds, and on SmolVLM.

mod apis;
mod exact;
mod finding;
mod keeping;
mod refusals;
mod smolvlm;

use std::io::Cursor;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use image::{ImageFormat, Rgb, RgbImage};

use crate::support::*;

/// Its pictures attend both ways, and it has a sliding window.
const GEMMA: Model = Model::Seeing("gemma");
/// Its pictures lie on a grid.
const QWEN: Model = Model::Seeing("qwen");
const QWEN_HYBRID: Model = Model::Seeing("qwen-hybrid");

fn launch(model: Model) -> Launch {
    Launch::new(model).set("--context-length", "4096")
}

/// Blocks of few colours, which every format but JPEG keeps exactly.
fn pattern(seed: u32, width: u32, height: u32) -> RgbImage {
    RgbImage::from_fn(width, height, |x, y| {
        let hash = blake3::hash(format!("{seed} {} {}", x / 6, y / 6).as_bytes());
        Rgb([0, 1, 2].map(|channel| hash.as_bytes()[channel] / 64 * 85))
    })
}

fn encode(image: &RgbImage, format: ImageFormat) -> Vec<u8> {
    let mut file = Cursor::new(Vec::new());
    image.write_to(&mut file, format).unwrap();
    file.into_inner()
}

/// Qwen's projector gives it 12 by 8 rows.
fn png(seed: u32) -> Vec<u8> {
    encode(&pattern(seed, 96, 64), ImageFormat::Png)
}

fn data_url(file: &[u8]) -> String {
    format!("data:image/png;base64,{}", STANDARD.encode(file))
}

fn picture(file: &[u8]) -> Value {
    json!({"type": "image_url", "image_url": {"url": data_url(file)}})
}

/// As Anthropic's API has it.
fn block(file: &[u8]) -> Value {
    let source =
        json!({"type": "base64", "media_type": "image/png", "data": STANDARD.encode(file)});
    json!({"type": "image", "source": source})
}

fn text(text: impl Into<String>) -> Value {
    json!({"type": "text", "text": text.into()})
}

fn showing(before: &str, file: &[u8], after: &str) -> Value {
    json!({"role": "user", "content": [text(before), picture(file), text(after)]})
}

#[track_caller]
fn ask(client: &Client, message: Value, extra: Value) -> Turn {
    Dialogue { messages: vec![message], ..Dialogue::default() }.send(client, extra)
}

fn cold() -> Value {
    json!({"reuse": "off", "store": false})
}

/// How many pictures went through the encoder.
fn encoded(turn: &Turn) -> u64 {
    turn.reply["timings"]["encoded_n"].as_u64().unwrap_or(0)
}
