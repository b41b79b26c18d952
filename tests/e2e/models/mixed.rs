//! Files in two parts, with another type of weights in each matrix.

#![allow(unsafe_code)]

use std::ffi::CString;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::ptr;

use llama_cpp_sys_2 as ffi;

/// All that the engine can quantise weights to.
pub fn every_type() -> Vec<ffi::ggml_type> {
    let for_inputs = [ffi::GGML_TYPE_Q8_1, ffi::GGML_TYPE_Q8_K];
    // SAFETY: only reads a table.
    let is_quantised = |&kind: &ffi::ggml_type| unsafe { ffi::ggml_is_quantized(kind) };
    (0..ffi::GGML_TYPE_COUNT)
        .filter(is_quantised)
        .filter(|kind| !for_inputs.contains(kind))
        .collect()
}

/// Gives each half-precision matrix of a layer the `next` type, if there is one. Returns the first part.
pub fn mix(from: &Path, stem: &Path, mut next: impl FnMut() -> Option<ffi::ggml_type>) -> PathBuf {
    let text = |path: &Path| CString::new(path.as_os_str().as_bytes()).unwrap();
    let paths =
        [1, 2].map(|part| PathBuf::from(format!("{}-0000{part}-of-00002.gguf", stem.display())));
    // SAFETY: the strings outlive the calls, each tensor has room for what is written to it, and
    // nothing is used after it is freed.
    unsafe {
        let mut tensors = ptr::null_mut();
        let whole = ffi::gguf_init_params { no_alloc: false, ctx: &raw mut tensors };
        let original = ffi::gguf_init_from_file(text(from).as_ptr(), whole);
        let room = ffi::ggml_init_params {
            mem_size: 64 << 20,
            mem_buffer: ptr::null_mut(),
            no_alloc: false,
        };
        let room = ffi::ggml_init(room);
        let count = ffi::gguf_get_n_tensors(original);
        let parts = [ffi::gguf_init_empty(), ffi::gguf_init_empty()];
        ffi::gguf_set_kv(parts[0], original);

        for index in 0..count {
            let name = ffi::gguf_get_tensor_name(original, index);
            let mut tensor = ffi::ggml_get_tensor(tensors, name);
            let [width, ..] = (*tensor).ne;
            let is_in_layer = std::ffi::CStr::from_ptr(name).to_bytes().starts_with(b"blk.");
            if is_in_layer
                && (*tensor).type_ == ffi::GGML_TYPE_F16
                && width % 256 == 0
                && let Some(kind) = next()
            {
                let mut numbers = vec![0.0; ffi::ggml_nelements(tensor) as usize];
                ffi::ggml_fp16_to_fp32_row(
                    (*tensor).data.cast(),
                    numbers.as_mut_ptr(),
                    numbers.len() as i64,
                );
                tensor = ffi::ggml_set_name(
                    ffi::ggml_new_tensor(room, kind, 4, (*tensor).ne.as_ptr()),
                    name,
                );
                let importance = vec![1.0; width as usize];
                let rows = ffi::ggml_nrows(tensor);
                ffi::ggml_quantize_chunk(
                    kind,
                    numbers.as_ptr(),
                    (*tensor).data,
                    0,
                    rows,
                    width,
                    importance.as_ptr(),
                );
            }
            ffi::gguf_add_tensor(parts[index as usize % 2], tensor);
        }

        for (number, (part, path)) in (0..).zip(parts.into_iter().zip(&paths)) {
            ffi::gguf_set_val_u16(part, c"split.no".as_ptr(), number);
            ffi::gguf_set_val_u16(part, c"split.count".as_ptr(), 2);
            ffi::gguf_set_val_i32(part, c"split.tensors.count".as_ptr(), count as i32);
            assert!(ffi::gguf_write_to_file(part, text(path).as_ptr(), false));
            ffi::gguf_free(part);
        }
        ffi::gguf_free(original);
        ffi::ggml_free(tensors);
        ffi::ggml_free(room);
    }
    paths[0].clone()
}
