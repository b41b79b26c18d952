//! Hub ids, against a mock hub.

use std::fs;

use super::mock_hub::{COMMIT, MockHub, REPOSITORY};
use super::{assert_says, files_in, signature};
use crate::support::{Model, Server, wait_for};

const CACHED: &str = "hf/hub/models--acme--tiny";

fn llama_hub() -> MockHub {
    MockHub::serving(Model::Llama.path())
}

#[test]
fn a_model_is_downloaded_once_into_the_layout_that_hub_clients_share() {
    let model = Model::Generated("llama3");
    let hub = MockHub::serving(model.path());
    hub.state().files.insert("unrelated.safetensors".into(), vec![0; 10]);
    let launch = hub.launch(REPOSITORY);
    let mut servers =
        ["a", "b"].map(|store| launch.clone().set("--snapshot-dir", launch.path(store)).spawn());
    servers.iter_mut().for_each(Server::wait_until_ready);
    assert_eq!(signature(&servers[0]), signature(&Server::start(model)));
    assert_eq!(hub.take_downloads(), [0; 3], "each of three shards once");

    let cached = launch.path(CACHED);
    assert_eq!(fs::read_to_string(cached.join("refs/main")).unwrap(), COMMIT);
    let config = cached.join("snapshots").join(COMMIT).join("config.json");
    assert!(config.read_link().unwrap().starts_with("../../blobs"));

    launch.start();
    launch.clone().set("--model-path", format!("{REPOSITORY}@{COMMIT}")).start();
    assert_eq!(hub.state().requests.len(), 0, "a restart does not ask the hub");
}

#[test]
fn a_dropped_connection_resumes_where_it_stopped() {
    let hub = llama_hub();
    hub.state().cut_every = Some(600_000);
    let server = hub.launch(REPOSITORY).start();
    assert_eq!(hub.take_downloads(), [0, 600_000, 1_200_000]);
    assert_eq!(signature(&server), signature(&Server::start(Model::Llama)));
}

#[test]
fn a_download_that_gave_up_resumes_at_the_next_launch() {
    let hub = llama_hub();
    hub.state().cut_at = Some(500_000);
    let launch = hub.launch(REPOSITORY);
    assert_says(&launch.fails(), &["model.safetensors", "stopped at 500000", "resume"]);

    hub.state().cut_at = None;
    hub.take_downloads();
    launch.start();
    assert_eq!(hub.take_downloads(), [500_000]);
}

#[test]
fn a_killed_download_is_completed_even_if_its_part_is_damaged_or_the_hub_cannot_resume() {
    for (damage, expected) in [(true, &[500_000, 0][..]), (false, &[500_000])] {
        let hub = llama_hub();
        hub.state().cut_at = Some(500_000);
        let launch = hub.launch(REPOSITORY);
        let mut server = launch.spawn();
        wait_for("a part", || server.log().contains("resuming the download").then_some(()));
        server.kill9();

        let blobs = files_in(&launch.path(CACHED).join("blobs"));
        let part = blobs.iter().find(|blob| blob.extension().is_some()).unwrap();
        if damage {
            fs::write(part, vec![7; 500_000]).unwrap();
        }
        hub.state().ignore_ranges = !damage;
        hub.state().cut_at = None;
        server.restart();
        assert!(hub.take_downloads().ends_with(expected));
        assert_eq!(signature(&server), signature(&Server::start(Model::Llama)));
    }
}

#[test]
fn a_file_that_arrives_damaged_is_never_used_or_kept() {
    for name in ["model.safetensors", "chat_template.jinja"] {
        let hub = llama_hub();
        hub.state().damaged = Some(name);
        let launch = hub.launch(REPOSITORY);
        assert_says(&launch.fails(), &[name, "checksum"]);

        hub.state().damaged = None;
        launch.start();
        let cached = launch.path(CACHED).join("snapshots").join(COMMIT).join(name);
        assert!(fs::read(cached).unwrap() == hub.state().files[name]);
    }
}

#[test]
fn offline_the_cache_is_enough_and_its_absence_is_explained() {
    let hub = llama_hub();
    let launch = hub.launch(REPOSITORY);
    let offline = launch.clone().env("HF_HUB_OFFLINE", "1");
    assert_says(&offline.fails(), &[REPOSITORY, "not been downloaded", "HF_HUB_OFFLINE"]);
    assert_eq!(hub.state().requests.len(), 0);

    launch.start();
    hub.take_downloads();
    // Without our own notes, the cache is as another client would have left it.
    fs::remove_dir_all(launch.path("model-cache")).unwrap();
    offline.start();
    assert_eq!(hub.state().requests.len(), 0);
}

#[test]
fn a_hub_that_fails_matters_only_to_a_model_that_is_not_cached() {
    let hub = llama_hub();
    let launch = hub.launch(REPOSITORY);
    hub.state().hang_up = true;
    assert_says(&launch.fails(), &["cannot reach http://127.0.0.1", "HF_ENDPOINT"]);

    hub.state().hang_up = false;
    launch.start();
    fs::remove_dir_all(launch.path("model-cache")).unwrap();
    hub.state().hang_up = true;
    let log = launch.start().log();
    assert_says(&log, &["using the cached model"]);
    assert!(!log.contains("retry 1"), "a start with a cached model waited for the hub");
}

#[test]
fn a_busy_hub_is_asked_again_when_it_says() {
    let hub = llama_hub();
    hub.state().failures = vec![
        ("/api/", 429, r#"RateLimit: "api";r=0;t=2"#),
        ("/model.safetensors", 503, "Retry-After: 1"),
        ("/content/", 429, r#"RateLimit: "resolvers";r=9;t=300"#),
    ];
    let server = hub.launch(REPOSITORY).start();
    assert_says(&server.log(), &["1 of 5 in 3s", "1 of 5 in 2s", "1 of 5 in 500ms"]);
    assert_eq!(signature(&server), signature(&Server::start(Model::Llama)));
}

#[test]
fn a_hub_that_stays_busy_is_not_waited_for_without_end() {
    let hub = llama_hub();
    hub.state().failures = vec![("/content/", 429, "Retry-After: 0"); 7];
    assert_says(&hub.launch(REPOSITORY).fails(), &["429", "set HF_TOKEN", "resume"]);
    assert_eq!(hub.take_downloads().len(), 6);

    hub.state().failures = vec![("/api/", 429, "Retry-After: 86400")];
    assert_says(&hub.launch(REPOSITORY).fails(), &["429", "asks for a wait of 86401s"]);
    assert_eq!(hub.state().requests.len(), 1);
}

#[test]
fn the_older_variables_of_the_hubs_client_are_read() {
    let hub = llama_hub();
    hub.state().token = Some("hf_secret");
    let launch = hub.launch(REPOSITORY);
    let older = (launch.clone().env("HUGGING_FACE_HUB_TOKEN", "hf_secret"))
        .env("HF_HUB_CACHE", "")
        .env("HUGGINGFACE_HUB_CACHE", launch.path("older"));
    let offline = older.clone().env("HF_HUB_OFFLINE", "").env("TRANSFORMERS_OFFLINE", "1");
    assert_says(&offline.fails(), &["while offline", "TRANSFORMERS_OFFLINE"]);
    assert_says(&older.clone().env("HF_TOKEN", "hf_other").fails(), &["gated"]);
    let captured = older.clone().env("SNAPSHOT_CONTROL_DIR", launch.path("control"));
    assert_says(&captured.fails(), &["HUGGING_FACE_HUB_TOKEN would be captured"]);

    let server = older.start();
    assert!(launch.path("older/models--acme--tiny/refs/main").exists());
    let environment = fs::read(format!("/proc/{}/environ", server.worker_pid())).unwrap();
    assert!(!String::from_utf8_lossy(&environment).contains("hf_secret"));
}

#[test]
fn an_unknown_repository_or_revision_is_named() {
    let hub = llama_hub();
    assert_says(&hub.launch("acme/typo").fails(), &["acme/typo", "spelling", "HF_TOKEN"]);
    assert_says(&hub.launch("acme/tiny@v9").fails(), &["no revision v9"]);
}

#[test]
fn a_gated_model_needs_a_token_which_only_the_hub_sees() {
    let hub = llama_hub();
    hub.state().token = Some("hf_secret");
    let launch = hub.launch(REPOSITORY);
    assert_says(&launch.fails(), &["gated", "set HF_TOKEN"]);

    let server = launch.env("HF_TOKEN", "hf_secret").start();
    assert!(!server.log().contains("hf_secret"));
    let state = hub.state();
    let elsewhere = state.requests.iter().filter(|request| request.path.starts_with("/content/"));
    assert_eq!(elsewhere.map(|request| &request.token).collect::<Vec<_>>(), [&None]);
}

#[test]
fn an_unsupported_model_is_refused_before_its_weights_are_downloaded() {
    let hub = llama_hub();
    hub.state().files.insert("config.json".into(), br#"{"model_type": "gpt2"}"#.into());
    assert_says(&hub.launch(REPOSITORY).fails(), &["gpt2", "GGUF build"]);
    assert_eq!(hub.take_downloads(), [0; 0]);
}

#[test]
fn one_gguf_of_a_repository_is_chosen_by_name() {
    let hub = MockHub::serving(Model::Generated("split").path());
    let single = fs::read(Model::SlidingWindow.path()).unwrap();
    hub.state().files.insert("half/tiny-F16.gguf".into(), single);
    assert_says(&hub.launch(REPOSITORY).fails(), &["acme/tiny:FILE", "half/tiny-F16.gguf"]);

    let expected = signature(&Server::start(Model::SlidingWindow));
    for (selector, parts) in [("f16", 1), ("model", 2)] {
        assert_eq!(signature(&hub.launch(&format!("{REPOSITORY}:{selector}")).start()), expected);
        assert_eq!(hub.take_downloads().len(), parts);
    }
}

#[test]
fn the_model_is_found_as_llama_cpp_finds_it() {
    let hub = llama_hub();
    let model = fs::read(Model::SlidingWindow.path()).unwrap();
    let names = "m_f16 m_q8_0 m_q4_k_m mtp-m-Q4_K_M eagle3-m-Q8_0 mtp-m-Q5_0 imatrix mmproj-F16";
    hub.state().files = names.split(' ').map(|it| (format!("{it}.gguf"), model.clone())).collect();
    let downloaded = |selector: &str| {
        let launch = hub.launch(&format!("{REPOSITORY}{selector}"));
        launch.start();
        let files = files_in(&launch.path(CACHED).join("snapshots").join(COMMIT));
        Vec::from_iter(files.iter().map(|it| it.file_stem().unwrap().to_str().unwrap().to_owned()))
    };
    assert_eq!(downloaded(""), ["m_q4_k_m", "mmproj-F16"]);
    assert_eq!(downloaded(":Q4_K_M"), ["m_q4_k_m", "mmproj-F16"]);
    let only_a_draft = hub.launch(&format!("{REPOSITORY}:Q5_0")).fails();
    assert_says(&only_a_draft, &["it has m_f16.gguf, m_q4_k_m.gguf, m_q8_0.gguf"]);

    hub.state().files.remove("m_q4_k_m.gguf");
    assert_eq!(downloaded(""), ["m_q8_0", "mmproj-F16"]);
    hub.state().files.remove("m_q8_0.gguf");
    assert_eq!(downloaded(""), ["m_f16", "mmproj-F16"]);
}
