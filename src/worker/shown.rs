//! The encoding of the one picture that a job is reading. The server gives it when it is asked.

use super::schedule::Want;
use crate::engine::Projector;

#[derive(Default)]
pub enum Shown {
    #[default]
    Nothing,
    Asked,
    Rows {
        numbers: Vec<f32>,
        /// How many of them the model has read.
        read: usize,
        row_width: usize,
        attends_both_ways: bool,
    },
}

impl Shown {
    pub fn new(encoding: &[u8], projector: &Projector) -> Self {
        let Projector { row_width, attends_both_ways, .. } = *projector;
        let numbers = encoding.as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes));
        Self::Rows { numbers: numbers.collect(), read: 0, row_width, attends_both_ways }
    }

    /// Whether the server has to be asked now.
    pub fn ask(&mut self) -> bool {
        let must_ask = matches!(self, Self::Nothing);
        if must_ask {
            *self = Self::Asked;
        }
        must_ask
    }

    /// For a job with so many `tokens` left of a tile.
    pub fn want(&self, tokens: u32, served: u64) -> Want {
        match *self {
            Self::Nothing | Self::Asked => Want::Nothing,
            Self::Rows { attends_both_ways, .. } => {
                Want::Tile { tokens, served, is_whole: attends_both_ways }
            }
        }
    }

    /// The numbers of the next rows.
    pub fn next(&self, rows: u32) -> &[f32] {
        match self {
            Self::Nothing | Self::Asked => &[],
            Self::Rows { numbers, read, row_width, .. } => {
                &numbers[*read..][..rows as usize * row_width]
            }
        }
    }

    pub fn advance(&mut self, rows: u32) {
        if let Self::Rows { numbers, read, row_width, .. } = self {
            *read += rows as usize * *row_width;
            if *read == numbers.len() {
                *self = Self::Nothing;
            }
        }
    }
}
