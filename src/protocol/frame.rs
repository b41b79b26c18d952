//! A frame is a little-endian `u32` length and that many bytes of MessagePack.

use std::io::{self, Read};

use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncReadExt};

/// Above any request body, so only a broken peer reaches it.
const MAX_FRAME_BYTES: usize = 512 << 20;
/// How much is reserved on a length's word alone.
const TRUSTED_BYTES: usize = 64 << 10;

pub fn encode(message: &impl Serialize) -> Vec<u8> {
    let mut frame = vec![0; 4];
    rmp_serde::encode::write(&mut frame, message).expect("messages are plain data");
    let length = (frame.len() - 4) as u32;
    frame[..4].copy_from_slice(&length.to_le_bytes());
    frame
}

pub fn read_frame<T: DeserializeOwned>(from: &mut impl Read) -> io::Result<T> {
    let mut prefix = [0; 4];
    from.read_exact(&mut prefix)?;
    let (length, mut body) = room_for(prefix)?;
    from.take(length as u64).read_to_end(&mut body)?;
    decode(length, &body)
}

pub async fn read_frame_async<T: DeserializeOwned>(
    from: &mut (impl AsyncRead + Unpin),
) -> io::Result<T> {
    let mut prefix = [0; 4];
    from.read_exact(&mut prefix).await?;
    let (length, mut body) = room_for(prefix)?;
    from.take(length as u64).read_to_end(&mut body).await?;
    decode(length, &body)
}

fn room_for(prefix: [u8; 4]) -> io::Result<(usize, Vec<u8>)> {
    match u32::from_le_bytes(prefix) as usize {
        length @ ..=MAX_FRAME_BYTES => Ok((length, Vec::with_capacity(length.min(TRUSTED_BYTES)))),
        length => Err(io::Error::other(format!("a frame of {length} bytes is over the limit"))),
    }
}

fn decode<T: DeserializeOwned>(length: usize, body: &[u8]) -> io::Result<T> {
    if body.len() < length {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    rmp_serde::from_slice(body).map_err(io::Error::other)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_length_alone_reserves_little_and_a_cut_frame_is_the_end_of_the_stream() {
        let prefix = (MAX_FRAME_BYTES as u32).to_le_bytes();
        assert!(room_for(prefix).unwrap().1.capacity() < 1 << 20);
        // What did arrive is a whole message.
        let cut = [&prefix[..], &encode(&7)[4..]].concat();
        let error = read_frame::<u8>(&mut &cut[..]).unwrap_err();
        assert_eq!(error.kind(), io::ErrorKind::UnexpectedEof);
    }
}
