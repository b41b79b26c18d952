//! Stands for the kernels on CPUs that they are not written for.

use llama_cpp_sys_2 as ffi;

pub struct Kernels;

impl Kernels {
    pub fn new() -> Self {
        Self
    }

    pub unsafe fn substitute(&self, _: &mut ffi::ggml_tensor) {}

    pub fn multiply(_: ffi::ggml_type) -> bool {
        false
    }

    pub fn declined(&self) -> Option<&str> {
        Some("a CPU that is not x86-64")
    }
}
