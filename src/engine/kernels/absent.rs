//! Stands for the kernels on CPUs that they are not written for.

use llama_cpp_sys_2 as ffi;

type Node = &'static ffi::ggml_tensor;

pub enum Kernels {}

impl Kernels {
    pub fn new(_: fn()) -> Result<Self, &'static str> {
        Err("a CPU that is not x86-64")
    }

    pub fn can_run() -> bool {
        false
    }

    pub unsafe fn preview(&mut self, _: *mut ffi::ggml_cgraph) -> Vec<(Node, Node)> {
        match *self {}
    }

    pub unsafe fn load(&mut self, _: *mut ffi::ggml_cgraph) {}

    pub unsafe fn run(
        &mut self,
        _: ffi::ggml_backend_t,
        _: Option<&[Option<u32>]>,
    ) -> ffi::ggml_status {
        match *self {}
    }

    pub unsafe fn keep(
        &mut self,
        _: ffi::ggml_backend_t,
        _: u32,
        _: usize,
        _: usize,
    ) -> ffi::ggml_status {
        match *self {}
    }

    pub fn forget(&mut self, _: u32) {}

    pub fn can_take_back(&self) -> bool {
        match *self {}
    }

    pub fn declined(&self) -> Option<&str> {
        match *self {}
    }
}
