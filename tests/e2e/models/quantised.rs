//! Quantised files, which the engine's own quantiser makes.

use std::ffi::{CStr, CString, c_char, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use llama_cpp_sys_2 as ffi;

use super::files_in;
use crate::support::{Dialogue, Launch, Model, json, restore, same};

/// The GGUF file that the server loads for a model. It lasts as long as the launch.
pub fn as_gguf(model: Model) -> (Launch, PathBuf) {
    let launch = Launch::new(model);
    if model.path().ends_with(".gguf") {
        return (launch, model.path().into());
    }
    let cache = launch.path("model-cache");
    drop(launch.clone().set("--model-cache-dir", &cache).set("--context-length", "256").start());
    (launch, files_in(&cache.join("converted")).remove(0))
}

/// Gives the type of the embeddings in the new file, which is another if their shape does not fit.
#[allow(unsafe_code)]
pub fn quantise(from: &Path, to: &Path, ftype: ffi::llama_ftype) -> ffi::ggml_type {
    extern "C" fn discard(_: ffi::ggml_log_level, _: *const c_char, _: *mut c_void) {}
    let [from, to] = [from, to].map(|path| CString::new(path.as_os_str().as_bytes()).unwrap());
    // SAFETY: the strings outlive the calls, and the header is used only between its load and its free.
    unsafe {
        ffi::llama_log_set(Some(discard), std::ptr::null_mut());
        let defaults = ffi::llama_model_quantize_default_params();
        let params =
            ffi::llama_model_quantize_params { ftype, nthread: 1, pure_: true, ..defaults };
        assert_eq!(ffi::llama_model_quantize(from.as_ptr(), to.as_ptr(), &params), 0);

        let header_only = ffi::gguf_init_params { no_alloc: true, ctx: std::ptr::null_mut() };
        let header = ffi::gguf_init_from_file(to.as_ptr(), header_only);
        assert!(!header.is_null());
        let matrix = ffi::gguf_find_tensor(header, c"token_embd.weight".as_ptr());
        let kind = ffi::gguf_get_tensor_type(header, matrix);
        ffi::gguf_free(header);
        kind
    }
}

/// Where in a file a matrix starts, and the bytes of each of its rows, which are the vocabulary's.
#[allow(unsafe_code)]
pub fn tensor_place(file: &Path, name: &CStr) -> (usize, usize) {
    let file = CString::new(file.as_os_str().as_bytes()).unwrap();
    let header_only = ffi::gguf_init_params { no_alloc: true, ctx: std::ptr::null_mut() };
    // SAFETY: the strings outlive the calls, and the header is used only between its load and its free.
    unsafe {
        let header = ffi::gguf_init_from_file(file.as_ptr(), header_only);
        assert!(!header.is_null());
        let matrix = ffi::gguf_find_tensor(header, name.as_ptr());
        let start = ffi::gguf_get_data_offset(header) + ffi::gguf_get_tensor_offset(header, matrix);
        let rows = ffi::gguf_get_arr_n(
            header,
            ffi::gguf_find_key(header, c"tokenizer.ggml.tokens".as_ptr()),
        );
        let row_bytes = ffi::gguf_get_tensor_size(header, matrix) / rows;
        ffi::gguf_free(header);
        (start, row_bytes)
    }
}

#[test]
fn a_quantised_model_goes_on_exactly_after_a_crash() {
    let (original, converted) = as_gguf(Model::Generated("wide"));
    let file = original.path("quantised.gguf");
    for (ftype, kind) in [
        (ffi::LLAMA_FTYPE_MOSTLY_IQ4_NL, ffi::GGML_TYPE_IQ4_NL),
        (ffi::LLAMA_FTYPE_MOSTLY_Q4_K_M, ffi::GGML_TYPE_Q4_K),
    ] {
        assert_eq!(quantise(&converted, &file, ftype), kind);
        same(
            || Launch::model_path(&file),
            |server| {
                let mut dialogue = Dialogue::named("c");
                dialogue.say(server, "Tell me a story");
                dialogue.save(server);
                server.crash();
                let next = dialogue.say(server, "Go on").reused().output();
                vec![next, restore(server, json!({"conversation_id": "c", "turn_number": 1})).1]
            },
        );
    }
}
