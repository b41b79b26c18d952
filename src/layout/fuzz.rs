//! The engine's blobs. The parts are five settings, and a sample's whole and partial state.

use crate::domain::Token;
use crate::layout::blob::Blob;
use crate::layout::shape::{Cache, Plane, Sections, Table};
use crate::layout::{Element, Extent, Layout, Sample};

const SAMPLED: [Token; 2] = [5, 6];

pub fn layouts() -> Vec<Layout> {
    let table = |header: &[u32], planes: &[(u32, usize)]| Table {
        header: header.to_vec(),
        planes: planes
            .iter()
            .map(|&(element, row_bytes)| Plane { element: Element(element), row_bytes })
            .collect(),
    };
    let cache = |axes, planes| Some(Cache { axes, table: table(&[0, 1, 7, 7], planes) });
    let (both, keys) = (&[(1, 4), (8, 6)][..], &[(0, 8)][..]);
    let recurrent = || Some(table(&[0, 1], &[(0, 4), (0, 8)]));
    let kinds = [
        (1, cache(false, both), None, None),
        (2, cache(true, keys), None, None),
        (3, cache(false, both), cache(false, both), None),
        (1, None, None, recurrent()),
        (2, cache(false, both), None, recurrent()),
    ];
    let layout = |(slots, attention, window, recurrent)| {
        let sections = Some(Sections { attention, window, recurrent });
        Layout { version: 1, magic: 0xfeed, slots, sections, ring: None }
    };
    kinds.map(layout).into()
}

pub fn seeds() -> Vec<Vec<Vec<u8>>> {
    let seed = |layout: Layout| {
        let [whole, partial] = [Extent::Whole, Extent::Checkpoint].map(|extent| {
            filled(&layout.blob_to_load(extent, 0, &SAMPLED).unwrap(), (1..=251).cycle())
        });
        let windowed = layout.sections.as_ref().unwrap().window.is_some();
        vec![vec![layout.slots as u8 - 1, windowed.into(), 1, 9, 3], whole, partial]
    };
    layouts().into_iter().map(seed).collect()
}

fn checkpoint_bytes(layout: &Layout, window: usize) -> usize {
    let sections = layout.sections.as_ref().unwrap();
    window * sections.window_row_bytes() + sections.recurrent_bytes()
}

fn payload(blob: &Blob) -> impl Iterator<Item = usize> {
    let planes = &blob.planes;
    planes.attention.iter().chain(&planes.window).chain(&planes.recurrent).flat_map(|it| it.all())
}

fn filled(blob: &Blob, with: impl Iterator<Item = u8>) -> Vec<u8> {
    let mut bytes = vec![0xaa; blob.len];
    blob.write_headers(&mut bytes);
    payload(blob).zip(with).for_each(|(at, byte)| bytes[at] = byte);
    bytes
}

pub fn run(parts: &[&[u8]]) -> bool {
    let &[&[slots, windowed, slot, count, window], whole, partial] = parts else {
        return false;
    };
    let (slots, windowed) = (1 + u32::from(slots % 8), windowed % 2 == 1);
    let sample = Sample { version: 1, slots, windowed, tokens: &SAMPLED, whole, partial };
    let layout = Layout::discover(&sample);

    // The sample comes back byte for byte from its payload.
    let Some(saved) = layout.blob_saved(Extent::Whole, 0, &SAMPLED, whole) else {
        assert!(!layout.is_understood());
        return false;
    };
    assert_eq!(filled(&saved, payload(&saved).map(|at| whole[at])), whole);

    // And a blob of any other length, for any slot, is read as it was written.
    let (slot, count) = (u32::from(slot) % slots, 1 + u32::from(count % 64));
    let tokens = Vec::from_iter(100..100 + count);
    for extent in [Extent::Whole, Extent::Checkpoint] {
        let blob = layout.blob_to_load(extent, slot, &tokens).unwrap();
        let mut bytes = filled(&blob, whole.iter().copied().cycle());
        let saved = layout.blob_saved(extent, slot, &tokens, &bytes).unwrap();
        assert!(payload(&saved).eq(payload(&blob)));
        let checkpoint = checkpoint_bytes(&layout, window.into());
        if let Some(cells) = layout.window_cells(count, checkpoint) {
            let window = blob.planes.window.iter().flat_map(|it| it.rows(count - cells..count));
            let recurrent = blob.planes.recurrent.iter().flat_map(|it| it.all());
            let piece = Vec::from_iter(window.chain(recurrent).map(|at| bytes[at]));
            assert_eq!(piece.len(), checkpoint);
            layout.is_zero_checkpoint(&piece);
            layout.is_zero_span(&piece);
        }
        bytes.pop();
        assert!(layout.blob_saved(extent, slot, &tokens, &bytes).is_none(), "a cut blob fits");
    }
    true
}
