//! A loaded model: its weights and its tokenizer. It does not change, so threads share it.

use std::ffi::{CStr, CString, c_char};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::ptr::{self, NonNull};
use std::sync::Once;

use anyhow::{Context, ensure};
use llama_cpp_sys_2 as ffi;

use super::kernels::Kernels;
use super::pieces::{Special, tokenize_in_pieces};
use super::{Projector, cpu, gpu, log};
use crate::config::EngineConfig;
use crate::domain::{Infill, Token, TokenKind, Vocabulary};

pub struct Model {
    pub(super) raw: NonNull<ffi::llama_model>,
    pub(super) vocab: *const ffi::llama_vocab,
    specials: Vec<Special>,
    projector: Option<Projector>,
}

// SAFETY: the engine only reads a model after loading it, and documents tokenizing as thread-safe.
// A projector locks its encoder.
unsafe impl Send for Model {}
// SAFETY: as above.
unsafe impl Sync for Model {}

pub(super) fn start_engine() -> anyhow::Result<()> {
    static BACKEND: Once = Once::new();
    log::install();
    cpu::load_backend()?;
    // SAFETY: called once, before any model is loaded.
    BACKEND.call_once(|| unsafe { ffi::llama_backend_init() });
    Ok(())
}

pub(super) fn params(config: &EngineConfig, uses_gpu: bool) -> ffi::llama_model_params {
    // SAFETY: takes no argument.
    let mut params = unsafe { ffi::llama_model_default_params() };
    // Repacked weights would be private copies, which cannot go back to the file, in a layout that
    // our kernels do not read.
    if config.memory_saver || (Kernels::can_run() && !uses_gpu) {
        params.load_mode = ffi::LLAMA_LOAD_MODE_MMAP;
        params.use_extra_bufts = false;
    }
    params
}

impl Model {
    pub fn load(path: &Path, config: &EngineConfig) -> anyhow::Result<Self> {
        start_engine()?;
        let name = CString::new(path.as_os_str().as_bytes())?;
        // SAFETY: the path and the parameters' lists outlive the call, and only it reads them.
        let load = |params| unsafe { ffi::llama_model_load_from_file(name.as_ptr(), params) };
        let offload = config.offload.clone().unwrap_or_default();
        let raw = gpu::place(&offload, params(config, config.uses_gpu()), load)?;
        let raw = NonNull::new(raw).with_context(|| {
            format!("the engine cannot load {}: {}", path.display(), log::complaints())
        })?;
        // SAFETY: `raw` is a live model, which owns its vocabulary.
        let (vocab, causal) = unsafe {
            let model = raw.as_ptr();
            let other = ffi::llama_model_has_encoder(model) || ffi::llama_model_is_diffusion(model);
            (ffi::llama_model_get_vocab(model), ffi::llama_model_has_decoder(model) && !other)
        };
        let mut model = Self { raw, vocab, specials: Vec::new(), projector: None };
        ensure!(
            causal,
            "{} does not generate token by token; use a decoder-only language model",
            path.display()
        );
        // SAFETY: the vocabulary is live.
        let tokenizes = unsafe { ffi::llama_vocab_type(vocab) } != ffi::LLAMA_VOCAB_TYPE_NONE;
        ensure!(tokenizes, "{} holds no tokenizer; use a GGUF file that has one", path.display());
        model.specials =
            (0..model.vocabulary_size() as i32).flat_map(|t| model.special(t)).collect();
        Ok(model)
    }

    pub fn load_projector(&mut self, path: &Path, config: &EngineConfig) -> anyhow::Result<()> {
        // A window then reaches over more rows than it has tokens.
        ensure!(
            !(self.has_grid_positions() && self.sliding_window().is_some()),
            "the model has both a sliding window and positions on several axes"
        );
        // SAFETY: the model drops its projector first.
        self.projector = Some(unsafe { Projector::load(path, self.raw.as_ptr(), config) }?);
        Ok(())
    }

    pub fn projector(&self) -> Option<&Projector> {
        self.projector.as_ref()
    }

    /// Whether a row's position has a line and a column too.
    pub fn has_grid_positions(&self) -> bool {
        // SAFETY: the model is live.
        let kind = unsafe { ffi::llama_model_rope_type(self.raw.as_ptr()) };
        matches!(kind, ffi::LLAMA_ROPE_TYPE_MROPE | ffi::LLAMA_ROPE_TYPE_IMROPE)
    }

    /// The output counts as one, as it does for a GPU.
    pub fn layers(&self) -> u32 {
        // SAFETY: the model is live.
        unsafe { ffi::llama_model_n_layer(self.raw.as_ptr()) as u32 + 1 }
    }

    pub fn trained_context(&self) -> u32 {
        // SAFETY: the model is live.
        unsafe { ffi::llama_model_n_ctx_train(self.raw.as_ptr()) as u32 }
    }

    /// The tokens in its sliding window, if it has one.
    pub fn sliding_window(&self) -> Option<u32> {
        // SAFETY: the model is live.
        u32::try_from(unsafe { ffi::llama_model_n_swa(self.raw.as_ptr()) })
            .ok()
            .filter(|&it| it > 0)
    }

    /// Some models state the width of several streams, and leave one. The engine aborts as it
    /// reads past its end.
    pub fn gives_embeddings(&self) -> bool {
        let model = self.raw.as_ptr();
        // SAFETY: the model is live.
        unsafe { ffi::llama_model_n_embd_out(model) <= ffi::llama_model_n_embd(model) }
    }

    pub fn weight_bytes(&self) -> u64 {
        // SAFETY: the model is live.
        unsafe { ffi::llama_model_size(self.raw.as_ptr()) }
    }

    pub fn vocabulary_size(&self) -> usize {
        // SAFETY: the vocabulary is live.
        unsafe { ffi::llama_vocab_n_tokens(self.vocab) as usize }
    }

    pub fn chat_template(&self) -> Option<String> {
        // SAFETY: the model is live, and owns the terminated string that it returns.
        unsafe {
            let text = ffi::llama_model_chat_template(self.raw.as_ptr(), ptr::null());
            (!text.is_null()).then(|| CStr::from_ptr(text).to_string_lossy().into_owned())
        }
    }

    /// The texts that templates know as `bos_token` and `eos_token`.
    pub fn bos_and_eos(&self) -> [String; 2] {
        // SAFETY: the vocabulary is live.
        let tokens =
            unsafe { [ffi::llama_vocab_bos(self.vocab), ffi::llama_vocab_eos(self.vocab)] };
        tokens.map(|token| match token {
            0.. => String::from_utf8_lossy(&self.spelling(token)).into_owned(),
            _ => String::new(),
        })
    }

    /// Absent unless it has all three tokens.
    pub fn infill(&self) -> Option<Infill> {
        let text = |find: unsafe extern "C" fn(*const ffi::llama_vocab) -> i32| {
            // SAFETY: the vocabulary is live.
            let token = unsafe { find(self.vocab) };
            Some(self.special(Some(token).filter(|&token| token >= 0)?)?.text)
        };
        Some(Infill {
            prefix: text(ffi::llama_vocab_fim_pre)?,
            suffix: text(ffi::llama_vocab_fim_suf)?,
            middle: text(ffi::llama_vocab_fim_mid)?,
        })
    }

    pub fn adds_bos(&self) -> bool {
        // SAFETY: the vocabulary is live.
        unsafe { ffi::llama_vocab_get_add_bos(self.vocab) }
    }

    /// `is_marker` is asked of each special token, with its spelling and whether it is a control token.
    pub fn vocabulary(&self, is_marker: impl Fn(&[u8], bool) -> bool) -> Vocabulary {
        let mut vocabulary = Vocabulary::default();
        for token in 0..self.vocabulary_size() as i32 {
            let spelling = self.spelling(token);
            // SAFETY: the vocabulary is live and the token is in it.
            let (ends, control) = unsafe {
                (
                    ffi::llama_vocab_is_eog(self.vocab, token),
                    ffi::llama_vocab_is_control(self.vocab, token),
                )
            };
            let kind = if ends {
                TokenKind::EndOfTurn
            } else if self.special(token).is_some() && is_marker(&spelling, control) {
                TokenKind::Marker
            } else if control {
                TokenKind::Control
            } else {
                TokenKind::Text
            };
            vocabulary.push(&spelling, kind);
        }
        vocabulary
    }

    fn spelling(&self, token: i32) -> Vec<u8> {
        // SAFETY: the token is in the vocabulary, and `fill` passes a buffer of the stated room.
        fill(32, |to: *mut u8, room| unsafe {
            ffi::llama_token_to_piece(self.vocab, token, to.cast(), room, 0, true)
        })
    }

    fn special(&self, token: i32) -> Option<Special> {
        let kinds = ffi::LLAMA_TOKEN_ATTR_CONTROL
            | ffi::LLAMA_TOKEN_ATTR_USER_DEFINED
            | ffi::LLAMA_TOKEN_ATTR_UNKNOWN;
        // SAFETY: the token is in the vocabulary, which owns its terminated text.
        let text = unsafe {
            (ffi::llama_vocab_get_attr(self.vocab, token) & kinds != 0)
                .then(|| CStr::from_ptr(ffi::llama_vocab_get_text(self.vocab, token)))?
        };
        Some(Special { token: token as Token, text: text.to_str().ok()?.to_owned() })
    }

    /// Special tokens in the text are recognised, as templates need.
    pub fn tokenize(&self, text: &str, add_special: bool) -> Vec<Token> {
        let plain = |piece: &str| self.tokenize_whole(piece, false);
        let Some(tokens) = tokenize_in_pieces(text, &self.specials, plain) else {
            return self.tokenize_whole(text, add_special);
        };
        let around = self.tokenize_whole("", add_special);
        let (before, after) = around.split_at(around.len().min(self.adds_bos().into()));
        [before, &tokens, after].concat()
    }

    fn tokenize_whole(&self, text: &str, add_special: bool) -> Vec<Token> {
        let (bytes, length) = (text.as_ptr().cast::<c_char>(), text.len() as i32);
        // SAFETY: the text has that length, and `fill` passes a buffer of the stated room.
        fill(text.len() + 4, |to: *mut Token, room| unsafe {
            ffi::llama_tokenize(self.vocab, bytes, length, to.cast(), room, add_special, true)
        })
    }

    pub fn detokenize(&self, tokens: &[Token], skip_special: bool) -> String {
        assert!(
            tokens.iter().all(|&token| (token as usize) < self.vocabulary_size()),
            "the server checks token ids"
        );
        let (ids, count) = (tokens.as_ptr().cast(), tokens.len() as i32);
        // SAFETY: the ids are in range, and `fill` passes a buffer of the stated room.
        let bytes = fill(tokens.len() * 8, |to: *mut u8, room| unsafe {
            ffi::llama_detokenize(self.vocab, ids, count, to.cast(), room, false, !skip_special)
        });
        String::from_utf8_lossy(&bytes).into_owned()
    }
}

impl Drop for Model {
    fn drop(&mut self) {
        self.projector = None;
        // SAFETY: every context holds an `Arc` of its model, so none is left.
        unsafe { ffi::llama_model_free(self.raw.as_ptr()) }
    }
}

/// Calls an engine function that returns the count written, or minus the room that it needs.
fn fill<T: Copy + Default>(guess: usize, write: impl Fn(*mut T, i32) -> i32) -> Vec<T> {
    let mut buffer = vec![T::default(); guess];
    loop {
        match write(buffer.as_mut_ptr(), buffer.len() as i32) {
            written @ 0.. => break buffer.truncate(written as usize),
            needed => buffer.resize(needed.unsigned_abs() as usize, T::default()),
        }
    }
    buffer
}
