//! The engine's blobs. The parts are six settings, and a sample's whole and partial state.

use std::ops::Range;

use crate::domain::Token;
use crate::layout::shape::{Cache, Plane, Sections, Table};
use crate::layout::{Blob, Extent, Layout, Sample};

const SAMPLED: [Token; 2] = [5, 6];

pub fn layouts() -> Vec<Layout> {
    let table = |header: &[u32], planes: &[(u32, usize)]| Table {
        header: header.to_vec(),
        planes: planes.iter().map(|&(element, row_bytes)| Plane { element, row_bytes }).collect(),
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
        Layout { version: 1, magic: 0xfeed, slots, sections }
    };
    kinds.map(layout).into()
}

pub fn seeds() -> Vec<Vec<Vec<u8>>> {
    let seed = |layout: Layout| {
        let [whole, partial] = [Extent::Whole, Extent::Checkpoint].map(|extent| {
            let blob = layout.blob_to_restore(extent, 0, &SAMPLED, checkpoint_bytes(&layout, 2));
            filled(&blob.unwrap(), &[0..1, 1..2], &mut (1..=251).cycle()).0
        });
        let windowed = !layout.resumes_in_place();
        vec![vec![layout.slots as u8 - 1, windowed.into(), 1, 9, 4, 3], whole, partial]
    };
    layouts().into_iter().map(seed).collect()
}

fn checkpoint_bytes(layout: &Layout, window: usize) -> usize {
    let sections = layout.sections.as_ref().unwrap();
    window * sections.window_row_bytes() + sections.recurrent_bytes()
}

/// The blob with this payload, and its pieces: the spans, then the checkpoint.
fn filled(
    blob: &Blob,
    spans: &[Range<u32>],
    payload: &mut dyn Iterator<Item = u8>,
) -> (Vec<u8>, Vec<Vec<u8>>) {
    let (mut lane, mut pieces) = (vec![0xaa; blob.len], Vec::new());
    for mut places in blob.frame(&mut lane, spans) {
        places.iter_mut().for_each(|place| place.fill_with(|| payload.next().unwrap()));
        pieces.push(places.concat());
    }
    (lane, pieces)
}

fn cut(blob: &Blob, bytes: &[u8], spans: &[Range<u32>]) -> Vec<Vec<u8>> {
    let spans = spans.iter().map(|span| blob.cut_span(bytes, span));
    spans.chain([blob.cut_checkpoint(bytes)]).collect()
}

pub fn run(parts: &[&[u8]]) -> bool {
    let &[&[slots, windowed, slot, count, split, window], whole, partial] = parts else {
        return false;
    };
    let (slots, windowed) = (1 + u32::from(slots % 8), windowed % 2 == 1);
    let sample = Sample { version: 1, slots, windowed, tokens: &SAMPLED, whole, partial };
    let layout = Layout::discover(&sample);

    // Understood or not, the sample comes back byte for byte from its pieces.
    let spans = [0..1, 1..2];
    let captured = layout.blob_captured(Extent::Whole, 0, &SAMPLED, whole).unwrap();
    let pieces = cut(&captured, whole, &spans);
    let blob = layout.blob_to_restore(Extent::Whole, 0, &SAMPLED, pieces[2].len()).unwrap();
    assert_eq!(filled(&blob, &spans, &mut pieces.concat().into_iter()).0, whole);
    if !layout.is_understood() {
        return false;
    }

    // And pieces of any other length come back from a blob for any slot.
    let (slot, count) = (u32::from(slot) % slots, 1 + u32::from(count % 64));
    let (tokens, split): (Vec<_>, _) = ((100..100 + count).collect(), u32::from(split) % count);
    let (spans, checkpoint) = ([0..split, split..count], checkpoint_bytes(&layout, window.into()));
    for extent in [Extent::Whole, Extent::Checkpoint] {
        let blob = layout.blob_to_restore(extent, slot, &tokens, checkpoint);
        assert!(layout.rewinds() || layout.fits_checkpoint(count, checkpoint) == blob.is_some());
        let Some(blob) = blob else { continue };
        let (mut bytes, pieces) = filled(&blob, &spans, &mut whole.iter().copied().cycle());
        let captured = layout.blob_captured(extent, slot, &tokens, &bytes).unwrap();
        assert_eq!(cut(&captured, &bytes, &spans), pieces);
        assert_eq!(pieces[2].len(), checkpoint);
        if extent == Extent::Whole {
            assert_eq!(pieces[1].len(), (count - split) as usize * layout.token_bytes());
        }
        layout.diagnose_span(&pieces[1]);
        layout.diagnose_checkpoint(&pieces[2]);
        bytes.pop();
        assert!(layout.blob_captured(extent, slot, &tokens, &bytes).is_none(), "a cut blob fits");
    }
    true
}
