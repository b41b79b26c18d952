//! Writes a file front to back: the header, then each tensor in the header's order.

use std::io::{self, Write};

use super::value::Scalar;
use super::{DEFAULT_ALIGNMENT, MAGIC, Metadata};

/// The discriminants are the engine's type numbers.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Precision {
    F32 = 0,
    F16 = 1,
}

pub struct TensorInfo {
    pub name: String,
    /// Outermost first, as in PyTorch. The file has them the other way round.
    pub shape: Vec<usize>,
    pub precision: Precision,
}

impl TensorInfo {
    pub fn bytes(&self) -> u64 {
        let element = match self.precision {
            Precision::F32 => 4,
            Precision::F16 => 2,
        };
        self.shape.iter().product::<usize>() as u64 * element
    }
}

pub struct Writer<W> {
    out: W,
    written: u64,
}

impl<W: Write> Writer<W> {
    pub fn start(out: W, metadata: &Metadata, tensors: &[&TensorInfo]) -> io::Result<Self> {
        let mut header = MAGIC.to_vec();
        header.extend(3u32.to_le_bytes());
        header.extend((tensors.len() as u64).to_le_bytes());
        header.extend((metadata.len() as u64).to_le_bytes());
        for (key, value) in metadata {
            key.as_str().append_to(&mut header);
            header.extend_from_slice(value.encoded());
        }
        let mut offset = 0u64;
        for tensor in tensors {
            tensor.name.as_str().append_to(&mut header);
            header.extend((tensor.shape.len() as u32).to_le_bytes());
            header.extend(tensor.shape.iter().rev().flat_map(|&size| (size as u64).to_le_bytes()));
            header.extend((tensor.precision as u32).to_le_bytes());
            header.extend(offset.to_le_bytes());
            offset += tensor.bytes().next_multiple_of(DEFAULT_ALIGNMENT);
        }
        let mut writer = Self { out, written: 0 };
        writer.data(&header)?;
        writer.align()?;
        Ok(writer)
    }

    pub fn data(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.written += bytes.len() as u64;
        self.out.write_all(bytes)
    }

    /// Must follow each tensor's data.
    pub fn align(&mut self) -> io::Result<()> {
        let padding = self.written.next_multiple_of(DEFAULT_ALIGNMENT) - self.written;
        self.data(&[0; DEFAULT_ALIGNMENT as usize][..padding as usize])
    }
}
