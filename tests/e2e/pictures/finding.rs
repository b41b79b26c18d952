//! Which projector a launch uses.

use std::fs;
use std::path::Path;

use super::*;
use crate::models::mock_hub::{MockHub, REPOSITORY};

fn sees(launch: &Launch) -> bool {
    launch.start().get("/v1/models").ok()["data"][0]["input_modalities"][1] == "image"
}

fn file(model: Model, name: &str) -> std::path::PathBuf {
    Path::new(&model.path()).join(name)
}

#[test]
fn a_projector_on_the_hub_is_downloaded_with_its_model_unless_it_is_not_wanted() {
    let hub = MockHub::serving(QWEN.path());
    let launch = hub.launch(REPOSITORY);
    assert!(!sees(&launch.clone().args(["--no-mmproj"])));
    assert!(hub.state().requests.iter().all(|request| !request.path.contains("mmproj")));
    assert!(sees(&launch));
    assert!(sees(&launch.env("HF_HUB_OFFLINE", "1")));
}

#[test]
fn a_projector_that_misfits_stops_a_launch_only_if_it_was_asked_for() {
    let launch = launch(QWEN);
    let (model, misfit) = (launch.path("tiny.gguf"), launch.path("mmproj-F16.gguf"));
    fs::copy(file(QWEN, "tiny-F16.gguf"), &model).unwrap();
    fs::copy(file(GEMMA, "mmproj-F16.gguf"), &misfit).unwrap();
    let launch = launch.set("--model-path", &model);

    assert!(launch.start().log().contains("the model is served without pictures"));
    let refusal = launch.clone().set("--mmproj", &misfit).fails();
    assert!(
        refusal.contains("cannot use the projector") && refusal.contains("mismatch"),
        "{refusal}"
    );
    assert!(
        launch.clone().set("--mmproj", &model).fails().contains("is no projector for pictures")
    );
    assert!(sees(&launch.set("--mmproj", file(QWEN, "mmproj-F16.gguf"))));
}
