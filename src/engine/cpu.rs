//! The vector instructions that the engine uses, against those that this CPU has. They are fixed
//! when it is compiled, or, in a `portable` build, by the backend that is loaded for this CPU.

use std::ffi::{CStr, CString};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use anyhow::{Context, ensure};
use llama_cpp_sys_2 as ffi;

/// As `/proc/cpuinfo` names them, and as the engine does.
const FEATURES: [(&str, &CStr); 12] = [
    ("avx", c"AVX"),
    ("avx2", c"AVX2"),
    ("f16c", c"F16C"),
    ("fma", c"FMA"),
    ("avx_vnni", c"AVX_VNNI"),
    ("avx512f", c"AVX512"),
    ("avx512_vnni", c"AVX512_VNNI"),
    ("avx512_bf16", c"AVX512_BF16"),
    ("asimd", c"NEON"),
    ("asimddp", c"DOTPROD"),
    ("i8mm", c"MATMUL_INT8"),
    ("sve", c"SVE"),
];

/// Loads the best backend for this CPU from the package's folder, unless one is linked in. Left to
/// itself, the engine would also run whatever library it finds in the working directory.
pub(super) fn load_backend() -> anyhow::Result<()> {
    if backend().is_null() {
        let folder = library_folder()?;
        let name = CString::new(folder.as_os_str().as_bytes())?;
        // SAFETY: the path outlives the call, and no model is loaded yet.
        unsafe { ffi::ggml_backend_load_all_from_path(name.as_ptr()) };
        ensure!(
            !backend().is_null(),
            "no engine backend for this CPU in {}; a portable build needs its libggml-cpu-*.so files there",
            folder.display()
        );
    }
    Ok(())
}

pub(super) fn library_folder() -> anyhow::Result<PathBuf> {
    let binary = std::env::current_exe().context("cannot find this program's own folder")?;
    Ok(binary.with_file_name("../lib/snapserve"))
}

fn backend() -> ffi::ggml_backend_reg_t {
    // SAFETY: looks a terminated name up in the engine's registry.
    unsafe { ffi::ggml_backend_reg_by_name(c"CPU".as_ptr()) }
}

pub fn cpu_features() -> Vec<String> {
    let reported = reported_features();
    let used = FEATURES.iter().filter(|(_, name)| reported.contains(name));
    used.map(|(name, _)| (*name).to_owned()).collect()
}

fn reported_features() -> Vec<&'static CStr> {
    let backend = backend();
    let mut names = Vec::new();
    if backend.is_null() {
        return names;
    }
    // SAFETY: the backend is never unloaded. Its function of this name, if any, has this type, and
    // returns a static list of terminated strings that ends with a null name.
    unsafe {
        let name = c"ggml_backend_get_features";
        let list: ffi::ggml_backend_get_features_t =
            std::mem::transmute(ffi::ggml_backend_reg_get_proc_address(backend, name.as_ptr()));
        let Some(list) = list else { return names };
        let mut feature = list(backend);
        while !(*feature).name.is_null() {
            names.push(CStr::from_ptr((*feature).name));
            feature = feature.add(1);
        }
    }
    names
}

/// What a native build would add on the CPU that `cpuinfo` describes.
pub fn unused_cpu_features(cpuinfo: &str, used: &[String]) -> Vec<&'static str> {
    let offered = |name: &str| cpuinfo.split_whitespace().any(|word| word == name);
    let names = FEATURES.iter().map(|(name, _)| *name);
    names.filter(|name| offered(name) && !used.iter().any(|feature| feature == name)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_build_that_lacks_instructions_knows_which() {
        let used = ["avx".to_owned(), "avx2".to_owned()];
        assert_eq!(
            unused_cpu_features("flags : fpu avx avx2 avx512f avx512fx", &used),
            ["avx512f"]
        );
    }

    #[test]
    fn the_backend_reports_instructions_that_this_cpu_has() {
        load_backend().unwrap();
        let cpuinfo = std::fs::read_to_string("/proc/cpuinfo").unwrap();
        let used = cpu_features();
        assert!(!used.is_empty());
        assert!(used.iter().all(|name| cpuinfo.split_whitespace().any(|word| word == name)));
    }
}
