//! A pretrained model sees what transformers sees. `--nocapture` shows the gap.

use std::fs;
use std::path::Path;

use super::*;
use crate::models::agreement::{STEPS, widest_gap};

/// In nats. The reference computes in F32, and the engine has F16 matrices and an F16 cache.
const TOLERANCE: f64 = 0.1;
const COLOUR: &str = "What color is the circle?";

fn circle(colour: [u8; 3]) -> Vec<u8> {
    let is_inside = |x: u32, y: u32| x.abs_diff(300).pow(2) + y.abs_diff(150).pow(2) < 100 * 100;
    let image =
        RgbImage::from_fn(600, 300, |x, y| Rgb(if is_inside(x, y) { colour } else { [255; 3] }));
    encode(&image, ImageFormat::Png)
}

/// The model, told to scale a picture to half the usual size: three tiles for these, and not nine.
fn with_fewer_tiles(folder: &Path) {
    let original = Launch::new(Model::SmolVlm).start();
    assert_eq!(original.get("/v1/models").ok()["data"][0]["input_modalities"][1], "image");
    let report = std::process::Command::new(env!("CARGO_BIN_EXE_snapserve"))
        .args(["config", "-m", "any"])
        .output();
    let report: Value = serde_json::from_slice(&report.unwrap().stdout).unwrap();
    let repository = Path::new(report["hf_hub_cache"]["value"].as_str().unwrap())
        .join(format!("models--{}", Model::SmolVlm.path().replace('/', "--")));
    let commit = fs::read_to_string(repository.join("refs/main")).unwrap();

    fs::create_dir(folder).unwrap();
    for file in files(&repository.join("snapshots").join(commit.trim())) {
        let copy = folder.join(file.file_name().unwrap());
        match file.ends_with("preprocessor_config.json") {
            true => {
                fs::write(copy, fs::read_to_string(file).unwrap().replace("2048", "1024")).unwrap()
            }
            false => std::os::unix::fs::symlink(file, copy).unwrap(),
        }
    }
}

#[test]
fn smolvlm_answers_through_each_api_with_the_logprobs_of_transformers() {
    let launch = Launch::new(Model::SmolVlm);
    let (folder, file) = (launch.path("model"), launch.path("red.png"));
    let (red, blue) = (circle([220, 20, 20]), circle([20, 40, 220]));
    with_fewer_tiles(&folder);
    fs::write(&file, &red).unwrap();
    let request = json!({"model": folder, "picture": file, "question": COLOUR, "steps": STEPS});
    let expected = run_python("reference_pictures.py", &request);
    // The shared cache may hold the work of an earlier converter.
    let cache = launch.path("model-cache");
    let server = launch.set("--model-path", folder).set("--model-cache-dir", cache).start();

    let chat = json!([{"role": "user", "content": [picture(&red), text(COLOUR)]}]);
    let ids = server.post("/tokenize_chat", json!({"messages": chat})).ok()["token_ids"].take();
    let known = ids.as_array().unwrap().iter().map(|id| id.as_u64().filter(|&id| id < 1 << 31));
    assert_eq!(json!(Vec::from_iter(known)), expected["token_ids"]);
    let gap = widest_gap(&server, &chat, &expected);
    println!("SmolVLM: {gap:.4}");
    assert!(gap < TOLERANCE, "{gap}");

    let says = |answer: &Value, word: &str| {
        assert!(answer.as_str().unwrap().to_lowercase().contains(word), "{answer} for {word}");
    };
    let reply = server.chat(json!({"messages": chat, "temperature": 0, "max_tokens": 16}));
    says(&reply["choices"][0]["message"]["content"], "red");

    let content = json!([
        {"type": "input_image", "image_url": data_url(&red)},
        {"type": "input_text", "text": "What shape is this?"},
    ]);
    let input = json!([{"role": "user", "content": content}]);
    let response = server
        .post("/v1/responses", json!({"input": input, "temperature": 0, "max_output_tokens": 16}));
    says(&response.ok()["output"][0]["content"][0]["text"], "circle");

    let messages = json!([{"role": "user", "content": [block(&blue), text(COLOUR)]}]);
    let message = server
        .post("/v1/messages", json!({"messages": messages, "temperature": 0, "max_tokens": 16}));
    says(&message.ok()["content"][0]["text"], "blue");
    // The control: the other picture does not pass.
    let other = json!([{"role": "user", "content": [picture(&blue), text(COLOUR)]}]);
    assert!(widest_gap(&server, &other, &expected) > 10.0 * TOLERANCE);
}
