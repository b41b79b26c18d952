//! The shape of one model's state, which tells the payload of an engine blob from its headers.
//!
//! Only payload is stored. Every header that the engine reads is built here from the running
//! model, so stored bytes fit any slot and slot count, and cannot misdescribe themselves.

use serde::{Deserialize, Serialize};

use super::{Element, Footprint, Window};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Layout {
    /// The engine's version of its state format.
    pub(super) version: u32,
    pub(super) magic: u32,
    pub(super) slots: u32,
    /// Absent when the blob is not understood. A checkpoint is then the whole blob, as it came.
    pub(super) sections: Option<Sections>,
    /// If a window's rows go round in this many cells. A row's cell is then its index modulo that.
    pub ring: Option<u32>,
}

/// In the order of the blob.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Sections {
    /// Keeps every token. Stored as spans.
    pub attention: Option<Cache>,
    /// Keeps the latest tokens only. Stored as spans, but before format 3 in each checkpoint.
    pub window: Option<Cache>,
    /// One row a plane. Stored as a checkpoint.
    pub recurrent: Option<Table>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Cache {
    /// Each cell has a column, a line and a token too, as in models with multi-axis RoPE.
    pub axes: bool,
    pub table: Table,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Table {
    pub header: Vec<u32>,
    pub planes: Vec<Plane>,
}

/// One layer's keys, values or recurrent state: a row for each cell.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Plane {
    pub element: Element,
    pub row_bytes: usize,
}

impl Table {
    fn row_bytes(&self) -> usize {
        self.planes.iter().map(|plane| plane.row_bytes).sum()
    }

    fn lengths(&self, cells: usize) -> impl Iterator<Item = (Element, usize)> {
        self.planes.iter().map(move |plane| (plane.element, plane.row_bytes * cells))
    }
}

impl Sections {
    pub fn window_row_bytes(&self) -> usize {
        self.window.as_ref().map_or(0, |cache| cache.table.row_bytes())
    }

    pub fn recurrent_bytes(&self) -> usize {
        self.recurrent.as_ref().map_or(0, Table::row_bytes)
    }

    fn window_cells(&self, at: u32, checkpoint_bytes: usize) -> Option<u32> {
        let window_bytes = checkpoint_bytes.checked_sub(self.recurrent_bytes())?;
        match self.window_row_bytes() {
            0 => (window_bytes == 0).then_some(0),
            row => {
                let cells = u32::try_from(window_bytes / row).ok()?;
                (window_bytes % row == 0 && cells <= at).then_some(cells)
            }
        }
    }
}

impl Layout {
    /// For a worker that reads its pieces by itself, so that only their sizes matter here.
    pub fn of_sizes(token_bytes: usize, checkpoint_bytes: usize) -> Self {
        let table = |row_bytes| {
            let planes = vec![Plane { element: Element::OPAQUE, row_bytes }];
            (row_bytes > 0).then_some(Table { header: Vec::new(), planes })
        };
        let sections = Sections {
            attention: table(token_bytes).map(|table| Cache { axes: false, table }),
            window: None,
            recurrent: table(checkpoint_bytes),
        };
        Self { version: 0, magic: 0, slots: 0, sections: Some(sections), ring: None }
    }

    /// Whether the state after any prefix follows from the state after the whole.
    pub fn rewinds(&self) -> bool {
        self.sections
            .as_ref()
            .is_some_and(|sections| sections.window.is_none() && sections.recurrent.is_none())
    }

    /// Whether a slot goes back a few tokens by forgetting their rows.
    pub fn is_only_rows(&self) -> bool {
        self.sections.as_ref().is_some_and(|sections| sections.recurrent.is_none())
    }

    pub fn is_understood(&self) -> bool {
        self.sections.is_some()
    }

    /// The bytes that each token adds to a span.
    pub fn token_bytes(&self) -> usize {
        self.attention().map_or(0, Table::row_bytes)
    }

    /// The rows of the window that a checkpoint holds itself, which are none since format 3. Absent
    /// if it cannot be one taken after `at` tokens.
    pub fn window_cells(&self, at: u32, checkpoint_bytes: usize) -> Option<u32> {
        match &self.sections {
            _ if self.rewinds() => None,
            Some(sections) => sections.window_cells(at, checkpoint_bytes),
            None => Some(0),
        }
    }

    /// Absent if the state is not understood.
    pub fn footprint(&self, window: u32) -> Option<Footprint> {
        self.sections.as_ref().map(|sections| Footprint {
            span_token: self.token_bytes() as u64,
            window: Window { tokens: window, row_bytes: sections.window_row_bytes() as u64 },
            checkpoint_token: 0,
            recurrent: sections.recurrent_bytes() as u64,
        })
    }

    fn attention(&self) -> Option<&Table> {
        Some(&self.sections.as_ref()?.attention.as_ref()?.table)
    }

    /// Part of the fingerprint, so its wording is part of the stored format.
    pub fn describe(&self) -> String {
        let Some(sections) = &self.sections else {
            return format!("v{} whole slots={}", self.version, self.slots);
        };
        format!(
            "v{} attention={} window={} recurrent={}",
            self.version,
            self.token_bytes(),
            sections.window_row_bytes(),
            sections.recurrent_bytes()
        )
    }

    /// The kind of number in each plane of a recurrent state, and that plane's length. Absent if the
    /// state is not understood.
    pub fn recurrent_planes(&self) -> Option<Vec<(Element, usize)>> {
        Some(self.sections.as_ref()?.recurrent.iter().flat_map(|table| table.lengths(1)).collect())
    }

    pub fn is_zero_span(&self, payload: &[u8]) -> bool {
        let Some(table) = self.attention() else { return false };
        let cells = payload.len().checked_div(table.row_bytes());
        cells.is_some_and(|cells| all_zero(payload, table.lengths(cells)))
    }

    pub fn is_zero_checkpoint(&self, payload: &[u8]) -> bool {
        !payload.is_empty() && self.recurrent_planes().is_some_and(|it| all_zero(payload, it))
    }
}

fn all_zero(mut payload: &[u8], planes: impl IntoIterator<Item = (Element, usize)>) -> bool {
    let mut planes = planes.into_iter();
    planes
        .all(|(element, length)| element.all_zero(payload.split_off(..length).unwrap_or_default()))
}
