//! The tensors of a safetensors folder. Only headers are held in memory; rows are read on demand.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::rc::Rc;

use anyhow::{Context, Result, bail, ensure};
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use safetensors::Dtype;

use super::settings::Settings;
use super::{INDEX, USE_GGUF, WEIGHTS};

/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;

pub fn shard_names(folder: &Path) -> Result<Vec<String>> {
    if folder.join(WEIGHTS).exists() || !folder.join(INDEX).exists() {
        return Ok(vec![WEIGHTS.into()]);
    }
    let places: BTreeMap<String, String> = Settings::required(folder, INDEX)?.need("weight_map")?;
    let names: BTreeSet<_> = places.into_values().collect();
    for name in &names {
        ensure!(!name.contains('/'), "{INDEX} names {name}, which is outside its folder");
    }
    Ok(names.into_iter().collect())
}

pub struct Checkpoint {
    pub tensors: BTreeMap<String, Tensor>,
}

pub struct Tensor {
    pub shape: Vec<usize>,
    dtype: Dtype,
    file: Rc<File>,
    start: u64,
}

impl Checkpoint {
    pub fn open(folder: &Path, shards: &[String]) -> Result<Self> {
        let mut checkpoint = Self { tensors: BTreeMap::new() };
        for name in shards {
            let path = folder.join(name);
            ensure!(
                path.exists(),
                "it lacks {name}; download that file. Weights in other formats, such as \
                 pytorch_model.bin, are not read: save them again with transformers"
            );
            let file = File::open(path).with_context(|| format!("cannot open {name}"))?;
            checkpoint.add(Rc::new(file)).with_context(|| {
                format!("{name} is not a usable safetensors file; download it again")
            })?;
        }
        Ok(checkpoint)
    }

    fn add(&mut self, file: Rc<File>) -> Result<()> {
        let size = file.metadata()?.len();
        let mut prefix = [0; 8];
        file.read_exact_at(&mut prefix, 0).context("it is truncated")?;
        ensure!(&prefix != b"version ", "it is a Git LFS pointer; run `git lfs pull`");
        let header_bytes = u64::from_le_bytes(prefix);
        ensure!(header_bytes <= MAX_HEADER_BYTES, "its header is damaged");
        let data_start = 8 + header_bytes;
        ensure!(data_start <= size, "it is truncated: it ends inside its header");
        let mut header = vec![0; header_bytes as usize];
        file.read_exact_at(&mut header, 8)?;
        let header: safetensors::tensor::Metadata =
            serde_json::from_slice(&header).context("its header is damaged")?;

        let needed = data_start.saturating_add(header.data_len() as u64);
        ensure!(needed <= size, "it is truncated: it has {size} of {needed} bytes");
        for (name, info) in header.tensors() {
            let start = data_start + info.data_offsets.0 as u64;
            let tensor =
                Tensor { shape: info.shape.clone(), dtype: info.dtype, file: file.clone(), start };
            self.tensors.insert(name, tensor);
        }
        Ok(())
    }
}

impl Tensor {
    /// Fills `values` from the element at `index` on, in row-major order.
    pub fn read(&self, index: usize, values: &mut [f32]) -> Result<()> {
        let width = self.dtype.bitsize() / 8;
        let mut bytes = vec![0; values.len() * width];
        self.file.read_exact_at(&mut bytes, self.start + (index * width) as u64)?;
        let pairs = bytes.as_chunks().0.iter().copied();
        match self.dtype {
            Dtype::F16 => {
                pairs.map(f16::from_le_bytes).collect::<Vec<_>>().convert_to_f32_slice(values);
            }
            Dtype::BF16 => {
                pairs.map(bf16::from_le_bytes).collect::<Vec<_>>().convert_to_f32_slice(values);
            }
            Dtype::F32 => {
                for (value, bytes) in values.iter_mut().zip(bytes.as_chunks().0) {
                    *value = f32::from_le_bytes(*bytes);
                }
            }
            other => bail!("weights of type {other:?} cannot be converted; {USE_GGUF}"),
        }
        Ok(())
    }
}
