//! Learns a model's layout from a sample of its state, so that no architecture is listed here.

use super::shape::{Cache, Plane, Sections, Table};
use super::{Element, Extent, Layout};
use crate::domain::Token;

/// What the engine wrote for slot 0 after evaluating `tokens`.
pub struct Sample<'a> {
    pub version: u32,
    pub slots: u32,
    pub windowed: bool,
    pub tokens: &'a [Token],
    pub whole: &'a [u8],
    /// The engine's "partial" state. A model with one kind of memory gives it all.
    pub partial: &'a [u8],
}

/// The magic number and the slot.
const PREAMBLE: usize = 8;

impl Layout {
    /// The first reading of the sample that rebuilds it exactly, or else no reading at all.
    pub fn discover(sample: &Sample<'_>) -> Self {
        let magic = Reader(sample.whole).word().unwrap_or_default();
        let with = |sections| Self {
            version: sample.version,
            magic,
            slots: sample.slots,
            sections,
            ring: None,
        };
        let rebuilds = |layout: &Self| {
            let fits = |extent, bytes| layout.blob_saved(extent, 0, sample.tokens, bytes).is_some();
            fits(Extent::Whole, sample.whole)
                && (layout.rewinds() || fits(Extent::Checkpoint, sample.partial))
        };
        let readings = [false, true].into_iter().flat_map(|axes| readings(sample, axes));
        readings
            .flatten()
            .map(|sections| with(Some(sections)))
            .find(rebuilds)
            .unwrap_or_else(|| with(None))
    }
}

fn readings(sample: &Sample<'_>, axes: bool) -> [Option<Sections>; 3] {
    let body = |bytes| Reader(<[u8]>::get(bytes, PREAMBLE..).unwrap_or_default());
    let cache = |reader: &mut Reader<'_>, planes_a_layer| {
        reader.cache(sample.tokens.len(), axes, planes_a_layer)
    };
    let read = |attention: Option<usize>| {
        let mut reader = body(sample.whole);
        let mut sections = Sections::default();
        if let Some(planes_a_layer) = attention {
            sections.attention = Some(cache(&mut reader, planes_a_layer)?);
        }
        if sample.windowed {
            sections.window = Some(cache(&mut reader, attention?)?);
        }
        if !reader.0.is_empty() {
            sections.recurrent = Some(reader.recurrent()?);
        }
        Some(sections)
    };
    // Keys and values; keys alone, as latent attention has it; no attention.
    [read(Some(2)), read(Some(1)), read(None)]
}

struct Reader<'a>(&'a [u8]);

impl Reader<'_> {
    fn skip(&mut self, bytes: usize) -> Option<()> {
        self.0.split_off(..bytes).map(drop)
    }

    fn word(&mut self) -> Option<u32> {
        Some(u32::from_le_bytes(self.0.split_off(..4)?.try_into().ok()?))
    }

    fn words(&mut self, count: usize) -> Option<Vec<u32>> {
        (0..count).map(|_| self.word()).collect()
    }

    fn plane(&mut self, cells: usize) -> Option<Plane> {
        let element = Element(self.word()?);
        let row_bytes =
            usize::try_from(u64::from(self.word()?) | u64::from(self.word()?) << 32).ok()?;
        self.skip(row_bytes.checked_mul(cells)?)?;
        Some(Plane { element, row_bytes })
    }

    fn cache(&mut self, cells: usize, axes: bool, planes_a_layer: usize) -> Option<Cache> {
        let streams = self.word()? as usize;
        self.skip(4 + cells * if axes { 24 } else { 12 })?;
        let header = self.words(4)?;
        let (transposed, layers) = (header[0] != 0, header[1] as usize);
        if transposed {
            return None;
        }
        let planes =
            (0..layers * planes_a_layer).map(|_| self.plane(cells)).collect::<Option<_>>()?;
        self.skip(4 * streams.checked_sub(1)?)?;
        Some(Cache { axes, table: Table { header, planes } })
    }

    fn recurrent(&mut self) -> Option<Table> {
        self.skip(12)?;
        let mut table = Table { header: self.words(2)?, planes: Vec::new() };
        while !self.0.is_empty() {
            table.planes.push(self.plane(1)?);
        }
        Some(table)
    }
}
