//! Compiles the bridges to llama.cpp. Also leaves our kernels off in an
//! unoptimised build, where they are far slower than the engine's own.

use std::path::PathBuf;

const BRIDGES: [&str; 5] = [
    "src/engine/backend.cpp",
    "src/engine/cache.cpp",
    "src/engine/formats.cpp",
    "src/engine/gpu.cpp",
    "src/engine/kernels/matmul/grids.cpp",
];

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    BRIDGES.iter().for_each(|file| println!("cargo::rerun-if-changed={file}"));
    println!("cargo::rustc-check-cfg=cfg(unoptimised, fuzzing)");
    if std::env::var("OPT_LEVEL").is_ok_and(|level| level == "0") {
        println!("cargo::rustc-cfg=unoptimised");
    }
    if cfg!(feature = "portable") {
        println!("cargo::rustc-link-arg-bins=-Wl,-rpath,$ORIGIN/../lib/snapserve");
    }
    let source = engine_source();
    cc::Build::new()
        .cpp(true)
        .std("c++17")
        .includes(
            ["common", "include", "ggml/include", "ggml/src", "src", "vendor"]
                .map(|dir| source.join(dir)),
        )
        .warnings(false)
        .files(BRIDGES)
        .compile("snapserve_bridges");
}

/// The engine's crate exports no headers of its `common` library, but its build says where they are.
fn engine_source() -> PathBuf {
    let root = std::env::var_os("DEP_LLAMA_ROOT").expect("llama-cpp-sys-2 sets it");
    let cache = std::fs::read_to_string(PathBuf::from(root).join("build/CMakeCache.txt"));
    let cache = cache.expect("the engine is built with CMake");
    let home = cache.lines().find_map(|line| line.strip_prefix("CMAKE_HOME_DIRECTORY:INTERNAL="));
    home.expect("CMake records its source folder").into()
}
