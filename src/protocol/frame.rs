//! A frame is a little-endian `u32` length and that many bytes of MessagePack.

use std::io::{self, Read};

use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncReadExt};

/// Above any request body, so only a broken peer reaches it.
const MAX_FRAME_BYTES: usize = 512 << 20;

pub fn encode(message: &impl Serialize) -> Vec<u8> {
    let mut frame = vec![0; 4];
    rmp_serde::encode::write(&mut frame, message).expect("messages are plain data");
    let length = (frame.len() - 4) as u32;
    frame[..4].copy_from_slice(&length.to_le_bytes());
    frame
}

pub fn read_frame<T: DeserializeOwned>(from: &mut impl Read) -> io::Result<T> {
    let mut length = [0; 4];
    from.read_exact(&mut length)?;
    let mut body = room_for(length)?;
    from.read_exact(&mut body)?;
    rmp_serde::from_slice(&body).map_err(io::Error::other)
}

pub async fn read_frame_async<T: DeserializeOwned>(
    from: &mut (impl AsyncRead + Unpin),
) -> io::Result<T> {
    let mut length = [0; 4];
    from.read_exact(&mut length).await?;
    let mut body = room_for(length)?;
    from.read_exact(&mut body).await?;
    rmp_serde::from_slice(&body).map_err(io::Error::other)
}

fn room_for(length: [u8; 4]) -> io::Result<Vec<u8>> {
    match u32::from_le_bytes(length) as usize {
        length @ ..=MAX_FRAME_BYTES => Ok(vec![0; length]),
        length => Err(io::Error::other(format!("a frame of {length} bytes is over the limit"))),
    }
}
