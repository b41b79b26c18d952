//! The vector instructions that the engine was compiled for, against those that this CPU has.

use std::ffi::c_int;

use llama_cpp_sys_2 as ffi;

/// Named as `/proc/cpuinfo` names them.
const FEATURES: [(&str, unsafe extern "C" fn() -> c_int); 12] = [
    ("avx", ffi::ggml_cpu_has_avx),
    ("avx2", ffi::ggml_cpu_has_avx2),
    ("f16c", ffi::ggml_cpu_has_f16c),
    ("fma", ffi::ggml_cpu_has_fma),
    ("avx_vnni", ffi::ggml_cpu_has_avx_vnni),
    ("avx512f", ffi::ggml_cpu_has_avx512),
    ("avx512_vnni", ffi::ggml_cpu_has_avx512_vnni),
    ("avx512_bf16", ffi::ggml_cpu_has_avx512_bf16),
    ("asimd", ffi::ggml_cpu_has_neon),
    ("asimddp", ffi::ggml_cpu_has_dotprod),
    ("i8mm", ffi::ggml_cpu_has_matmul_int8),
    ("sve", ffi::ggml_cpu_has_sve),
];

pub fn cpu_features() -> Vec<String> {
    // SAFETY: each function only returns a constant of the build.
    let used = FEATURES.iter().filter(|(_, compiled)| unsafe { compiled() } != 0);
    used.map(|(name, _)| (*name).to_owned()).collect()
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
}
