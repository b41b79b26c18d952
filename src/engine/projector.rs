//! A model's projector, which makes a picture into rows that the model reads like tokens.

use std::ffi::{CString, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::ptr::{self, NonNull};
use std::slice;

use anyhow::{Context, ensure};
use llama_cpp_sys_2 as ffi;
use parking_lot::Mutex;

use super::backend::Backend;
use super::{MAX_CHUNK, log};
use crate::config::EngineConfig;
use crate::domain::{Digest, Position, Stretch, Tiles, Token, picture_tokens};

/// A picture with sides of this length gets as many rows as any does.
const LARGEST_SIDE: u32 = 8192;

pub struct Projector {
    raw: NonNull<ffi::mtmd_context>,
    /// The numbers in a row.
    pub row_width: usize,
    /// Each row of a tile sees all the others, so a tile takes one pass.
    pub attends_both_ways: bool,
    /// Locked while the encoder runs.
    backend: Mutex<Backend>,
    /// The engine's callback reads this.
    pause: Box<Mutex<Option<Pause>>>,
}

/// Points to the closure that a running `encode` was given.
struct Pause(*mut c_void);

/// A picture that has been scaled and cut into tiles.
pub struct Prepared(NonNull<ffi::mtmd_input_chunks>);

// SAFETY: it is plain memory that nothing else refers to.
unsafe impl Send for Prepared {}

impl Projector {
    /// # Safety
    /// The model outlives the result.
    pub(super) unsafe fn load(
        path: &Path,
        model: *const ffi::llama_model,
        config: &EngineConfig,
    ) -> anyhow::Result<Self> {
        // SAFETY: the caller's promise.
        let open = |most_rows| unsafe { Self::open(path, model, config, most_rows) };
        let mut projector = open(None)?;
        if !projector.fits_passes()? {
            drop(projector);
            projector = open(Some(MAX_CHUNK))?;
            ensure!(projector.fits_passes()?, "its tiles have over {MAX_CHUNK} rows");
        }
        Ok(projector)
    }

    /// # Safety
    /// As for `load`.
    unsafe fn open(
        path: &Path,
        model: *const ffi::llama_model,
        config: &EngineConfig,
        most_rows: Option<u32>,
    ) -> anyhow::Result<Self> {
        let name = CString::new(path.as_os_str().as_bytes())?;
        let pause = Box::new(Mutex::new(None));
        // SAFETY: takes no argument.
        let mut params = unsafe { ffi::mtmd_context_params_default() };
        params.use_gpu = config.uses_gpu();
        params.n_threads = config.threads as i32;
        params.print_timings = false;
        params.warmup = false;
        params.image_max_tokens = most_rows.map_or(-1, |rows| rows as i32);
        params.cb_eval = Some(after_products);
        params.cb_eval_user_data = ptr::from_ref(&*pause).cast_mut().cast();
        let backend = Backend::new(config.uses_gpu(), || {});
        // SAFETY: the name outlives the call, and the model and `pause` outlive the context.
        let raw =
            backend.wrap(|| unsafe { ffi::mtmd_init_from_file(name.as_ptr(), model, params) });
        let raw = NonNull::new(raw).with_context(log::complaints)?;
        // SAFETY: both are live.
        unsafe {
            let projector = Self {
                raw,
                row_width: ffi::llama_model_n_embd_inp(model) as usize,
                attends_both_ways: ffi::mtmd_decode_use_non_causal(raw.as_ptr(), ptr::null()),
                backend: Mutex::new(backend),
                pause,
            };
            ensure!(ffi::mtmd_support_vision(raw.as_ptr()), "it has no encoder for pictures");
            Ok(projector)
        }
    }

    fn fits_passes(&self) -> anyhow::Result<bool> {
        let is_too_long =
            |stretch: &Stretch| matches!(*stretch, Stretch::Tile { rows, .. } if rows > MAX_CHUNK);
        let largest = self.arrange(LARGEST_SIDE, LARGEST_SIDE)?;
        Ok(!(self.attends_both_ways && largest.iter().any(is_too_long)))
    }

    /// What becomes of any picture of this size.
    pub fn arrange(&self, width: u32, height: u32) -> anyhow::Result<Vec<Stretch>> {
        let prepared = self.cut(width, height, None)?;
        // SAFETY: the chunks are live.
        prepared.chunks().map(|chunk| unsafe { stretch(chunk) }).collect()
    }

    /// Any thread may call this, also while another encodes.
    pub fn prepare(&self, width: u32, height: u32, pixels: &[u8]) -> anyhow::Result<Prepared> {
        ensure!(pixels.len() == 3 * width as usize * height as usize, "its pixels misfit its size");
        self.cut(width, height, Some(pixels))
    }

    fn cut(&self, width: u32, height: u32, pixels: Option<&[u8]>) -> anyhow::Result<Prepared> {
        // SAFETY: there are three bytes for each pixel, or else none. The engine copies what it keeps.
        unsafe {
            let prepared =
                Prepared(NonNull::new(ffi::mtmd_input_chunks_init()).context("no memory")?);
            let bitmap =
                ffi::mtmd_bitmap_init(width, height, pixels.map_or(ptr::null(), <[u8]>::as_ptr));
            let part = ffi::mtmd_input_part { text: ptr::null(), bitmap };
            let parts = [ptr::from_ref(&part)];
            let (context, chunks) = (self.raw.as_ptr(), prepared.0.as_ptr());
            let status = ffi::mtmd_tokenize_from_parts(context, chunks, parts.as_ptr(), 1, false);
            ffi::mtmd_bitmap_free(bitmap);
            ensure!(status == 0, "{}", log::complaints());
            Ok(prepared)
        }
    }

    /// The rows of all its tiles, as little-endian floats. `pause` is called after each of the
    /// encoder's products, and says whether to go on.
    pub fn encode(
        &self,
        picture: &Prepared,
        mut pause: impl FnMut() -> bool,
    ) -> anyhow::Result<Vec<u8>> {
        let _alone = self.backend.lock();
        let mut encoding = Vec::new();
        for chunk in picture.chunks() {
            // SAFETY: the chunk is live.
            let Stretch::Tile { rows, .. } = (unsafe { stretch(chunk) })? else { continue };
            let mut goes_on = true;
            let mut ask: &mut dyn FnMut() -> bool = &mut || {
                goes_on = goes_on && pause();
                goes_on
            };
            *self.pause.lock() = Some(Pause(ptr::from_mut(&mut ask).cast()));
            // SAFETY: both are live, and no other thread encodes.
            let status = unsafe { ffi::mtmd_encode_chunk(self.raw.as_ptr(), chunk) };
            *self.pause.lock() = None;
            ensure!(goes_on, "it was abandoned");
            ensure!(status == 0, "{}", log::complaints());
            // SAFETY: the output has that many rows, and stays until the next tile is encoded.
            let numbers = unsafe {
                let first = ffi::mtmd_get_output_embd(self.raw.as_ptr());
                slice::from_raw_parts(first, rows as usize * self.row_width)
            };
            encoding.extend(numbers.iter().flat_map(|number| number.to_le_bytes()));
        }
        Ok(encoding)
    }
}

/// # Safety
/// The chunk is live, and is text or a tile.
unsafe fn stretch(chunk: *const ffi::mtmd_input_chunk) -> anyhow::Result<Stretch> {
    // SAFETY: the caller's promise.
    unsafe {
        let mut count = ffi::mtmd_input_chunk_get_n_tokens(chunk);
        if ffi::mtmd_input_chunk_get_type(chunk) == ffi::MTMD_INPUT_CHUNK_TYPE_TEXT {
            let first = ffi::mtmd_input_chunk_get_tokens_text(chunk, &mut count);
            let tokens = slice::from_raw_parts(first, count);
            ensure!(tokens.iter().all(|&token| token >= 0), "it needs tokens that the model lacks");
            return Ok(Stretch::Text(tokens.iter().map(|&token| token as Token).collect()));
        }
        ensure!(count > 0, "it gives a tile no rows");
        let tile = ffi::mtmd_input_chunk_get_tokens_image(chunk);
        let position = |row: u32| {
            let place = ffi::mtmd_image_tokens_get_decoder_pos(tile, 0, row as usize);
            Position { time: place.t, line: place.y, column: place.x }
        };
        let rows = count as u32;
        let last = position(rows - 1);
        let columns = (last.time == 0 && rows > 1).then_some(last.column + 1);
        let stretch = Stretch::Tile { rows, columns };

        let ours = Tiles::of(&picture_tokens(Digest([0; 32]), slice::from_ref(&stretch)));
        let duration = ffi::mtmd_input_chunk_get_n_pos(chunk) as u32;
        let agrees = (0..rows).all(|row| ours.position(row) == position(row))
            && ours.position(rows).time == duration;
        ensure!(agrees, "it places a picture's rows neither in a row nor on a grid");
        Ok(stretch)
    }
}

/// The engine first asks whether to stop after a node, and then says that it has.
unsafe extern "C" fn after_products(
    node: *mut ffi::ggml_tensor,
    is_asking: bool,
    pause: *mut c_void,
) -> bool {
    // SAFETY: the engine passes a live node and the pointer that `open` made. While a `Pause` is
    // there, `encode` waits on this thread with the closure that it points to.
    unsafe {
        if is_asking {
            return matches!((*node).op, ffi::GGML_OP_MUL_MAT | ffi::GGML_OP_FLASH_ATTN_EXT);
        }
        let pause = (*pause.cast::<Mutex<Option<Pause>>>()).lock();
        pause.as_ref().is_none_or(|Pause(ask)| (*ask.cast::<&mut dyn FnMut() -> bool>())())
    }
}

impl Prepared {
    fn chunks(&self) -> impl Iterator<Item = *const ffi::mtmd_input_chunk> {
        // SAFETY: the list is live.
        let count = unsafe { ffi::mtmd_input_chunks_size(self.0.as_ptr()) };
        // SAFETY: as above, and it has that many.
        (0..count).map(|index| unsafe { ffi::mtmd_input_chunks_get(self.0.as_ptr(), index) })
    }
}

impl Drop for Prepared {
    fn drop(&mut self) {
        // SAFETY: nothing borrows its chunks any more.
        unsafe { ffi::mtmd_input_chunks_free(self.0.as_ptr()) }
    }
}

impl Drop for Projector {
    fn drop(&mut self) {
        // SAFETY: nothing borrows the context any more, and its back end goes after it.
        unsafe { ffi::mtmd_free(self.raw.as_ptr()) }
    }
}
