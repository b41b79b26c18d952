//! Our kernels predict a real text as well as the engine's own.

use std::ffi::CString;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use llama_cpp_sys_2 as ffi;

use super::quantised::{as_gguf, quantise};
use crate::support::{Client, Launch, Model, json};

/// The log-probability of all tokens but the first. The server gives only those of a reply, so each
/// token is forced in turn.
fn by_the_server(server: &Client, tokens: &[i32]) -> f64 {
    let logprob = |at: usize| {
        let bias = json!({tokens[at].to_string(): 100});
        let reply = server.post(
            "/generate",
            json!({
                "input_ids": tokens[..at], "return_logprob": true,
                "sampling_params": {"temperature": 0, "max_new_tokens": 1, "logit_bias": bias},
            }),
        );
        let chosen = &reply.ok()["meta_info"]["output_token_logprobs"][0];
        assert_eq!(chosen[1], tokens[at]);
        chosen[0].as_f64().unwrap()
    };
    (1..tokens.len()).map(logprob).sum()
}

#[allow(unsafe_code)]
fn by_the_engine(file: &Path, tokens: &[i32], threads: i32) -> f64 {
    let file = CString::new(file.as_os_str().as_bytes()).unwrap();
    let (mut given, mut wanted) = (tokens.to_vec(), vec![1; tokens.len()]);
    // SAFETY: the batch's arrays outlive the pass, and its logits are read before the context goes.
    unsafe {
        let model =
            ffi::llama_model_load_from_file(file.as_ptr(), ffi::llama_model_default_params());
        assert!(!model.is_null());
        let defaults = ffi::llama_context_default_params();
        let params = ffi::llama_context_params {
            n_ctx: 1024,
            n_threads: threads,
            n_threads_batch: threads,
            ..defaults
        };
        let context = ffi::llama_init_from_model(model, params);
        let batch = ffi::llama_batch_get_one(given.as_mut_ptr(), given.len() as i32);
        assert_eq!(
            ffi::llama_decode(context, ffi::llama_batch { logits: wanted.as_mut_ptr(), ..batch }),
            0
        );

        let size = ffi::llama_vocab_n_tokens(ffi::llama_model_get_vocab(model)) as usize;
        let logprob = |at: usize| {
            let logits = ffi::llama_get_logits_ith(context, at as i32 - 1);
            let logits = std::slice::from_raw_parts(logits, size);
            let total: f64 = logits.iter().map(|&logit| f64::from(logit).exp()).sum();
            f64::from(logits[tokens[at] as usize]) - total.ln()
        };
        let sum = (1..tokens.len()).map(logprob).sum();
        ffi::llama_free(context);
        ffi::llama_model_free(model);
        sum
    }
}

/// On the first `count` tokens of the licence, against the engine's own kernels.
fn perplexity_ratio(file: &Path, count: usize, threads: i32) -> f64 {
    let text = include_str!("../../../LICENSE").split_whitespace().collect::<Vec<_>>().join(" ");
    let launch = Launch::model_path(file).set("--context-length", (count + 1).to_string());
    let server = launch.set("--threads", threads.to_string()).start();
    assert_eq!(server.get("/server_info").ok()["batch_invariant"], true);
    let mut tokens = server.post("/tokenize", json!({"prompt": text})).ok();
    let tokens: Vec<i32> = serde_json::from_value(tokens["tokens"].take()).unwrap();
    let sums =
        [by_the_server(&server, &tokens[..count]), by_the_engine(file, &tokens[..count], threads)];
    let [ours, theirs] = sums.map(|sum| (-sum / (count - 1) as f64).exp());
    println!("{}: {ours:.4} against {theirs:.4}", file.display());
    ours / theirs
}

#[test]
fn smollm2_has_the_engines_perplexity_in_f16_and_q8_0() {
    let (folder, f16) = as_gguf(Model::SmolLm2);
    let q8_0 = folder.path("q8_0.gguf");
    assert_eq!(quantise(&f16, &q8_0, ffi::LLAMA_FTYPE_MOSTLY_Q8_0), ffi::GGML_TYPE_Q8_0);
    // Inputs that are rounded to 8 bits add noise, which takes more tokens to average out.
    for (file, count) in [(f16, 128), (q8_0, 1024)] {
        let ratio = perplexity_ratio(&file, count, 1);
        assert!((ratio - 1.0).abs() < 0.005, "{ratio}");
    }
}

#[test]
#[ignore = "needs PERPLEXITY_MODEL, a GGUF file, and takes a minute on a model of 2B weights"]
fn a_given_model_predicts_as_well_as_with_the_engines_kernels() {
    let file = std::env::var("PERPLEXITY_MODEL").expect("PERPLEXITY_MODEL names a GGUF file");
    let ratio = perplexity_ratio(Path::new(&file), 1024, 2);
    assert!(ratio < 1.005, "{ratio}");
}
