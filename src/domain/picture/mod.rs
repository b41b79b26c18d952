//! A picture as its client sent it. Its header has been read and is within the limits, but the rest
//! of the file is looked at only when its pixels are needed.

#[cfg(any(test, fuzzing))]
pub mod fuzz;

use std::collections::HashSet;
use std::fmt;
use std::io::Cursor;
use std::sync::Arc;

use image::metadata::Orientation;
use image::{DynamicImage, ImageDecoder, ImageError, ImageFormat, ImageReader, Limits, Rgba};

use super::{Digest, Error, ErrorKind, Result};

const MAX_BYTES: usize = 20 << 20;
const MAX_PIXELS: u64 = 8192 * 8192;
const SPARE_DECODER_BYTES: u64 = 16 << 20;
/// Projectors scale a picture's long side, and its short side must not vanish.
const MAX_ASPECT_RATIO: u32 = 200;
/// The different pictures of one conversation, and their bytes together.
const MAX_COUNT: usize = 1000;
const MAX_TOTAL_BYTES: usize = 128 << 20;

#[derive(Clone)]
pub struct Picture {
    /// The hash of the file.
    pub id: Digest,
    pub file: Arc<Vec<u8>>,
    pub media_type: &'static str,
    /// Once it is upright.
    pub width: u32,
    pub height: u32,
}

impl Picture {
    /// Part of each picture's key. Raise it whenever `pixels` could give other bytes for a file.
    pub const DECODER_VERSION: u32 = 1;

    pub fn read(file: Vec<u8>) -> Result<Self> {
        if file.len() > MAX_BYTES {
            return Err(invalid(format!(
                "the picture has {} bytes, over the limit of {} MiB; send a smaller file",
                file.len(),
                MAX_BYTES >> 20
            )));
        }
        let (format, mut decoder) = open(&file)?;
        let (mut width, mut height) = decoder.dimensions();
        if u64::from(width) * u64::from(height) > MAX_PIXELS {
            return Err(invalid(format!(
                "the picture has {width} by {height} pixels, over the limit of {MAX_PIXELS} in \
                 all; scale it down"
            )));
        }
        if width.min(height) * MAX_ASPECT_RATIO < width.max(height).max(1) {
            return Err(invalid(format!(
                "the picture has {width} by {height} pixels, and one side may be at most \
                 {MAX_ASPECT_RATIO} times the other; crop it"
            )));
        }
        if is_sideways(orientation(&mut decoder)) {
            std::mem::swap(&mut width, &mut height);
        }
        drop(decoder);
        let id = blake3::hash(&file).into();
        Ok(Self { id, file: Arc::new(file), media_type: format.to_mime_type(), width, height })
    }

    /// Red, green and blue, row by row: upright, on white, and of an animation's first frame.
    pub fn pixels(&self) -> Result<Vec<u8>> {
        let (format, mut decoder) = open(&self.file)?;
        if format == ImageFormat::Jpeg && is_cut_short(&self.file) {
            return Err(invalid("the picture's file is broken: it is cut short; send it again"));
        }
        // A GIF's frame has a size of its own, which may be far beyond the picture's.
        let mut limits = Limits::no_limits();
        limits.max_alloc = Some(decoder.total_bytes() + SPARE_DECODER_BYTES);
        decoder.set_limits(limits).map_err(broken)?;
        let orientation = orientation(&mut decoder);
        let mut image = DynamicImage::from_decoder(decoder).map_err(broken)?;
        image.apply_orientation(orientation);
        if !image.has_alpha() {
            return Ok(image.into_rgb8().into_raw());
        }
        Ok(image.into_rgba8().pixels().flat_map(on_white).collect())
    }

    /// The first of each of these pictures.
    pub fn distinct<'a>(all: impl IntoIterator<Item = &'a Self>) -> Vec<Self> {
        let mut seen = HashSet::new();
        all.into_iter().filter(|picture| seen.insert(picture.id)).cloned().collect()
    }

    /// Refuses more pictures than a conversation may have.
    pub fn check_amount(count: usize, bytes: usize) -> Result<()> {
        if count <= MAX_COUNT && bytes <= MAX_TOTAL_BYTES {
            return Ok(());
        }
        Err(ErrorKind::TooLarge.because(format!(
            "the conversation would have {count} pictures of {bytes} bytes together, over the limit \
             of {MAX_COUNT} pictures and {} MiB; leave earlier ones out, or go on in a new one",
            MAX_TOTAL_BYTES >> 20
        )))
    }
}

/// Goes by the file's first bytes, because clients often state the wrong type.
fn open(file: &[u8]) -> Result<(ImageFormat, impl ImageDecoder)> {
    use ImageFormat::{Gif, Jpeg, Png, WebP};
    let Ok(format @ (Png | Jpeg | WebP | Gif)) = image::guess_format(file) else {
        return Err(invalid("the picture is no PNG, JPEG, WebP or GIF file; send one of those"));
    };
    let reader = ImageReader::with_format(Cursor::new(file), format);
    Ok((format, reader.into_decoder().map_err(broken)?))
}

/// Viewers show a picture with broken EXIF data as it is.
fn orientation(decoder: &mut impl ImageDecoder) -> Orientation {
    decoder.orientation().unwrap_or(Orientation::NoTransforms)
}

fn is_sideways(orientation: Orientation) -> bool {
    use Orientation::{Rotate90, Rotate90FlipH, Rotate270, Rotate270FlipH};
    matches!(orientation, Rotate90 | Rotate270 | Rotate90FlipH | Rotate270FlipH)
}

/// The decoder would paint the missing part grey. A thumbnail has an end of its own, and phones
/// append data, so the end is looked for anywhere after the first scan's start.
fn is_cut_short(jpeg: &[u8]) -> bool {
    const SCAN: u8 = 0xda;
    const END: [u8; 2] = [0xff, 0xd9];
    // Each segment before the first scan is a marker, and a length that counts itself.
    let mut rest = &jpeg[2..];
    while let [0xff, marker, high, low, ..] = *rest
        && marker != SCAN
    {
        let is_padding = marker == 0xff;
        let length = if is_padding { 1 } else { 2 + usize::from(u16::from_be_bytes([high, low])) };
        rest = rest.get(length..).unwrap_or_default();
    }
    !rest.windows(END.len()).any(|pair| pair == END)
}

fn on_white(&Rgba([red, green, blue, alpha]): &Rgba<u8>) -> [u8; 3] {
    let cover = |ink: u8| ((u32::from(255 - ink) * u32::from(alpha) + 127) / 255) as u8;
    [red, green, blue].map(|ink| 255 - cover(ink))
}

fn invalid(message: impl Into<String>) -> Error {
    ErrorKind::InvalidRequest.because(message.into())
}

fn broken(error: ImageError) -> Error {
    invalid(format!("the picture's file is broken: {:.200}; send it again", error.to_string()))
}

impl PartialEq for Picture {
    fn eq(&self, other: &Self) -> bool {
        self.id == other.id
    }
}

impl Eq for Picture {}

impl fmt::Debug for Picture {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Picture({})", self.id)
    }
}
