//! One of the engine's samplers, or a chain of them.

use std::ptr::NonNull;

use llama_cpp_sys_2 as ffi;

pub struct Stage(NonNull<ffi::llama_sampler>);

// SAFETY: a stage is memory that only its owner reaches, and is bound to no thread.
unsafe impl Send for Stage {}

impl Stage {
    /// # Safety
    /// `raw` is null, or a sampler that nothing else owns.
    pub unsafe fn own(raw: *mut ffi::llama_sampler) -> Option<Self> {
        NonNull::new(raw).map(Self)
    }

    /// Returns the chosen token, if this stage chooses.
    pub fn apply(&self, candidates: &mut [ffi::llama_token_data]) -> Option<i32> {
        let (data, size) = (candidates.as_mut_ptr(), candidates.len());
        let mut array = ffi::llama_token_data_array { data, size, selected: -1, sorted: false };
        if size > 0 {
            // SAFETY: the stages used here reorder and shorten the array in place.
            unsafe { ffi::llama_sampler_apply(self.0.as_ptr(), &mut array) };
        }
        candidates.get(usize::try_from(array.selected).ok()?).map(|chosen| chosen.id)
    }

    pub fn allows(&self, id: i32) -> bool {
        let mut alone = [ffi::llama_token_data { id, logit: 0.0, p: 0.0 }];
        self.apply(&mut alone);
        alone[0].logit.is_finite()
    }

    pub fn reset(&self) {
        // SAFETY: the stage is live. A grammar parses its rules again, which it has done before.
        unsafe { ffi::llama_sampler_reset(self.0.as_ptr()) }
    }

    pub fn accept(&self, token: i32) -> bool {
        // SAFETY: the stage is live, and this entry point catches the engine's exceptions.
        unsafe { ffi::llama_rs_sampler_accept(self.0.as_ptr(), token) == ffi::LLAMA_RS_STATUS_OK }
    }
}

impl Drop for Stage {
    fn drop(&mut self) {
        // SAFETY: this is the stage's only owner.
        unsafe { ffi::llama_sampler_free(self.0.as_ptr()) }
    }
}
