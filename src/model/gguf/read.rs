//! Reads one file's header. No length in it is trusted further than the file's own size.

use std::fs::File;
use std::io::{BufReader, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::value::{ARRAY, STRING, fixed_size};
use super::{DEFAULT_ALIGNMENT, MAGIC, Metadata, Value};
use crate::model::cache::Stat;

/// Far above any real header, which is mostly the vocabulary.
const MAX_HEADER_BYTES: u64 = 256 << 20;

pub struct Part {
    pub path: PathBuf,
    pub stat: Stat,
    pub metadata: Metadata,
    pub tensor_count: u64,
    /// The hash of every tensor's name, shape, type and place.
    pub tensor_table: blake3::Hash,
    pub data_start: u64,
}

impl Part {
    pub fn read(path: &Path) -> Result<Self> {
        let file = File::open(path).with_context(|| format!("cannot open {}", path.display()))?;
        let stat = Stat::from(file.metadata()?);
        let mut header =
            Header { file: BufReader::new(file), size: stat.size, at: 0, taken: Vec::new() };
        let magic = header.bytes(stat.size.min(8))?;
        ensure!(
            magic.starts_with(MAGIC),
            "{} is not a GGUF file: {}",
            path.display(),
            advice(path, magic)
        );
        Self::parse(path, stat, header).with_context(|| {
            format!("{} is not a usable GGUF file; download or convert it again", path.display())
        })
    }

    fn parse(path: &Path, stat: Stat, mut header: Header) -> Result<Self> {
        ensure!(
            matches!(header.taken[4..], [2 | 3, 0, 0, 0]),
            "its format is not little-endian GGUF version 2 or 3"
        );
        let (tensor_count, key_count) = (header.u64()?, header.u64()?);

        let mut metadata = Metadata::new();
        for _ in 0..key_count {
            let key = String::from_utf8_lossy(header.string()?).into_owned();
            header.taken.clear();
            header.value()?;
            metadata.insert(key, Value(std::mem::take(&mut header.taken)));
        }

        header.taken.clear();
        let mut data_bytes = 0;
        for _ in 0..tensor_count {
            data_bytes = header.tensor_end()?.max(data_bytes);
        }
        let alignment = metadata.get("general.alignment").and_then(Value::as_unsigned);
        let alignment = alignment.unwrap_or(DEFAULT_ALIGNMENT);
        ensure!(alignment.is_power_of_two(), "its header is damaged: alignment {alignment}");
        let data_start = header.at.next_multiple_of(alignment);
        let needed = data_start.saturating_add(data_bytes);
        ensure!(
            tensor_count == 0 || needed <= stat.size,
            "it is truncated: it has {} bytes, and its tensors end at {needed}",
            stat.size
        );
        let tensor_table = blake3::hash(&header.taken);
        Ok(Self { path: path.into(), stat, metadata, tensor_count, tensor_table, data_start })
    }
}

fn advice(path: &Path, start: &[u8]) -> &'static str {
    if start.is_empty() {
        "it is empty; download it again"
    } else if start == b"version " {
        "it is a Git LFS pointer; run `git lfs pull` to fetch the model"
    } else if path.extension().is_some_and(|end| end == "safetensors" || end == "json") {
        "give --model-path the folder that holds it"
    } else {
        "give --model-path a .gguf file, a folder of safetensors or a hub id"
    }
}

struct Header {
    file: BufReader<File>,
    size: u64,
    at: u64,
    /// The bytes read since this was last cleared.
    taken: Vec<u8>,
}

impl Header {
    fn bytes(&mut self, count: u64) -> Result<&[u8]> {
        self.at = self.at.saturating_add(count);
        ensure!(self.at <= MAX_HEADER_BYTES, "its header is damaged: a length is absurd");
        ensure!(self.at <= self.size, "it is truncated: it ends inside its header");
        let start = self.taken.len();
        self.taken.resize(start + count as usize, 0);
        self.file.read_exact(&mut self.taken[start..])?;
        Ok(&self.taken[start..])
    }

    fn u32(&mut self) -> Result<u32> {
        Ok(u32::from_le_bytes(self.bytes(4)?.try_into()?))
    }

    fn u64(&mut self) -> Result<u64> {
        Ok(u64::from_le_bytes(self.bytes(8)?.try_into()?))
    }

    fn string(&mut self) -> Result<&[u8]> {
        let length = self.u64()?;
        self.bytes(length)
    }

    fn value(&mut self) -> Result<()> {
        let (kind, count) = match self.u32()? {
            ARRAY => (self.u32()?, self.u64()?),
            kind => (kind, 1),
        };
        match fixed_size(kind) {
            Some(size) => self.bytes(size.saturating_mul(count)).map(drop),
            None if kind == STRING => (0..count).try_for_each(|_| self.string().map(drop)),
            None => bail!("its header is damaged: unknown value type {kind}"),
        }
    }

    /// Where the next tensor ends, counted from the start of the data.
    fn tensor_end(&mut self) -> Result<u64> {
        self.string()?;
        let rank = self.u32()?;
        ensure!(rank <= 4, "its header is damaged: a tensor has {rank} dimensions");
        let mut elements = 1u64;
        for _ in 0..rank {
            elements = elements.saturating_mul(self.u64()?);
        }
        let (kind, offset) = (self.u32()?, self.u64()?);
        let (block_elements, block_bytes) = block(kind);
        Ok(offset.saturating_add((elements / block_elements).saturating_mul(block_bytes)))
    }
}

/// Elements and bytes in a block of a tensor type. Rarer types get a lower bound, one bit an
/// element, which leaves the last word on their length to the engine.
fn block(kind: u32) -> (u64, u64) {
    match kind {
        0 => (1, 4),        // F32
        1 | 30 => (1, 2),   // F16, BF16
        2 | 20 => (32, 18), // Q4_0, IQ4_NL
        3 => (32, 20),      // Q4_1
        6 => (32, 22),      // Q5_0
        7 => (32, 24),      // Q5_1
        8 => (32, 34),      // Q8_0
        10 => (256, 84),    // Q2_K
        11 => (256, 110),   // Q3_K
        12 => (256, 144),   // Q4_K
        13 => (256, 176),   // Q5_K
        14 => (256, 210),   // Q6_K
        _ => (8, 1),
    }
}
