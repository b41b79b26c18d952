//! What the converted file will hold. The plan is complete and checked before a byte is written,
//! and writing holds one row at a time, whatever the model's size.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{BufWriter, Write};

use anyhow::{Context, Result, bail, ensure};
use half::f16;
use half::slice::HalfFloatSliceExt;

use super::USE_GGUF;
use super::checkpoint::{Checkpoint, Tensor};
use crate::model::gguf::{Metadata, Precision, TensorInfo, Value, Writer};
use crate::model::progress;

/// The source row of each row that is written.
#[derive(Clone, Copy)]
pub enum Rows {
    Same,
    /// Within each head, from transformers' two halves to the engine's rotary pairs.
    Paired {
        head: usize,
    },
    /// One of the two matrices, each `height` rows, that are stacked in every block of the source.
    Half {
        height: usize,
        second: bool,
    },
}

impl Rows {
    fn source(self, row: usize) -> usize {
        match self {
            Self::Same => row,
            Self::Paired { head } => row / head * head + row % 2 * (head / 2) + row % head / 2,
            Self::Half { height, second } => {
                (row / height * 2 + usize::from(second)) * height + row % height
            }
        }
    }
}

enum Data<'a> {
    Rows { source: &'a Tensor, rows: Rows },
    Values(Vec<f32>),
}

pub struct Plan<'a> {
    pub metadata: Metadata,
    architecture: &'static str,
    checkpoint: &'a Checkpoint,
    used: BTreeSet<&'a str>,
    tensors: Vec<(TensorInfo, Data<'a>)>,
}

impl<'a> Plan<'a> {
    pub fn new(checkpoint: &'a Checkpoint) -> Self {
        let (metadata, used, tensors) = Default::default();
        Self { metadata, architecture: "", checkpoint, used, tensors }
    }

    /// Comes first, because the other keys are filed under the architecture's name.
    pub fn architecture(&mut self, name: &'static str) {
        self.architecture = name;
        self.metadata.insert("general.architecture".into(), name.into());
        self.metadata.insert("general.file_type".into(), (Precision::F16 as u32).into());
    }

    pub fn set(&mut self, key: &str, value: impl Into<Value>) {
        self.metadata.insert(format!("{}.{key}", self.architecture), value.into());
    }

    pub fn set_size(&mut self, key: &str, size: usize) {
        self.set(key, u32::try_from(size).unwrap_or(u32::MAX));
    }

    pub fn has(&self, source: &str) -> bool {
        self.checkpoint.tensors.contains_key(source)
    }

    /// A matrix, or a stack of them, in F16. `shape` is the source's.
    pub fn matrix(&mut self, name: &str, source: &str, shape: &[usize], rows: Rows) -> Result<()> {
        let source = self.take(source, shape)?;
        let mut shape = shape.to_vec();
        if let (Rows::Half { height, .. }, [.., stacked, _]) = (rows, &mut shape[..]) {
            *stacked = height;
        }
        let info = TensorInfo { name: name.into(), shape, precision: Precision::F16 };
        self.tensors.push((info, Data::Rows { source, rows }));
        Ok(())
    }

    /// A vector in F32.
    pub fn vector(&mut self, name: &str, source: &str, length: usize, rows: Rows) -> Result<()> {
        let values = self.read(source, &[length])?;
        self.values(name, &[length], (0..length).map(|row| values[rows.source(row)]).collect());
        Ok(())
    }

    /// A whole tensor, for the small ones that change their shape or their values.
    pub fn read(&mut self, source: &str, shape: &[usize]) -> Result<Vec<f32>> {
        let tensor = self.take(source, shape)?;
        let mut values = vec![0.0; shape.iter().product()];
        tensor.read(0, &mut values)?;
        Ok(values)
    }

    pub fn values(&mut self, name: &str, shape: &[usize], values: Vec<f32>) {
        let info = TensorInfo { name: name.into(), shape: shape.into(), precision: Precision::F32 };
        self.tensors.push((info, Data::Values(values)));
    }

    fn take(&mut self, source: &str, shape: &[usize]) -> Result<&'a Tensor> {
        let Some((name, tensor)) = self.checkpoint.tensors.get_key_value(source) else {
            bail!("its weights lack {source}; if they are complete, {USE_GGUF}");
        };
        ensure!(
            tensor.shape == shape,
            "{source} has the shape {:?} where config.json implies {shape:?}; the two are not \
             from the same model",
            tensor.shape
        );
        self.used.insert(name);
        Ok(tensor)
    }

    /// A tensor left behind would make a model that runs and is wrong.
    pub fn check_complete(&self) -> Result<()> {
        // Old checkpoints hold the rotary frequencies, which follow from the settings.
        let mut names = self.checkpoint.tensors.keys().filter(|name| !name.ends_with(".inv_freq"));
        match names.find(|name| !self.used.contains(name.as_str())) {
            Some(name) => bail!("its tensor {name} cannot be converted; {USE_GGUF}"),
            None => Ok(()),
        }
    }

    pub fn write(&self, file: &File) -> Result<()> {
        let infos: Vec<_> = self.tensors.iter().map(|(info, _)| info).collect();
        let bar = progress::bytes("converting", infos.iter().map(|info| info.bytes()).sum());
        let mut out = BufWriter::with_capacity(1 << 20, bar.wrap_write(file));
        let mut writer = Writer::start(&mut out, &self.metadata, &infos)?;
        for (info, data) in &self.tensors {
            match data {
                Data::Values(values) => {
                    values.iter().try_for_each(|value| writer.data(&value.to_le_bytes()))?;
                }
                Data::Rows { source, rows } => write_rows(&mut writer, info, source, *rows)
                    .with_context(|| format!("in the tensor {}", info.name))?,
            }
            writer.align()?;
        }
        Ok(out.flush()?)
    }
}

fn write_rows(
    writer: &mut Writer<impl Write>,
    info: &TensorInfo,
    source: &Tensor,
    rows: Rows,
) -> Result<()> {
    let (&width, outer) = info.shape.split_last().context("it has no shape")?;
    let (mut wide, mut narrow) = (vec![0.0; width], vec![f16::ZERO; width]);
    let mut bytes = vec![[0; 2]; width];
    for row in 0..outer.iter().product() {
        source.read(rows.source(row) * width, &mut wide)?;
        narrow.convert_from_f32_slice(&wide);
        let mut finite = true;
        for (bytes, value) in bytes.iter_mut().zip(&narrow) {
            finite &= value.is_finite();
            *bytes = value.to_le_bytes();
        }
        ensure!(finite, "a weight is not a number, or is too large for F16; {USE_GGUF}");
        writer.data(bytes.as_flattened())?;
    }
    Ok(())
}
