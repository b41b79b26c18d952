//! A picture's file, through to its pixels. The one part is the file.

use std::io::Cursor;

use image::ImageFormat::{Gif, Jpeg, Png, WebP};
use image::{Rgb, RgbImage};

use super::Picture;

/// Larger ones are within the limits, but would take all of a run's time and memory.
const MOST_PIXELS: u32 = 256 * 256;

pub fn seeds() -> Vec<Vec<Vec<u8>>> {
    let image = RgbImage::from_fn(9, 5, |x, y| Rgb([28 * x as u8, 50 * y as u8, 7]));
    let seed = |format| {
        let mut file = Cursor::new(Vec::new());
        image.write_to(&mut file, format).unwrap();
        vec![file.into_inner()]
    };
    [Png, Jpeg, WebP, Gif].map(seed).into()
}

pub fn run(parts: &[&[u8]]) -> bool {
    let [file] = parts else { return false };
    let Ok(picture) = Picture::read(file.to_vec()) else { return false };
    let count = picture.width * picture.height;
    let Some(Ok(pixels)) = (count <= MOST_PIXELS).then(|| picture.pixels()) else { return false };
    assert_eq!(pixels.len(), 3 * count as usize);
    true
}
