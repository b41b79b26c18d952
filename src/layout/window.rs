//! A sliding window's rows. They never change, so they are stored once, as spans. Pure.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::domain::Span;

/// All zeros for a model that has none.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Window {
    pub tokens: u32,
    /// What each token adds to it.
    pub row_bytes: u64,
}

impl Window {
    /// The rows that it has after `at` tokens.
    pub fn rows_at(self, at: u32) -> Range<u32> {
        at.saturating_sub(self.tokens)..at
    }

    /// Absent if the span has no size that its rows could have.
    pub fn rows_of(self, span: &Span) -> Option<Range<u32>> {
        let count = u32::try_from(span.piece.bytes.checked_div(self.row_bytes)?).ok()?;
        let is_whole = count > 0 && span.piece.bytes.is_multiple_of(self.row_bytes);
        Some(span.end.checked_sub(count)?..span.end).filter(|_| is_whole)
    }

    /// Those of the ascending `spans` that hold `rows_at(at)`, unless some row is lacking.
    pub fn spans_at(self, spans: &[Span], at: u32) -> Option<&[Span]> {
        let end = spans.partition_point(|span| span.end <= at);
        let mut first = end;
        let mut covered_from = at;
        while covered_from > self.rows_at(at).start {
            first = first.checked_sub(1)?;
            covered_from =
                self.rows_of(&spans[first]).filter(|rows| rows.end == covered_from)?.start;
        }
        Some(&spans[first..end])
    }
}

#[test]
fn a_window_is_found_only_where_its_spans_have_no_gap_and_end_with_it() {
    let window = Window { tokens: 10, row_bytes: 3 };
    let span = |rows: Range<u32>| Span {
        end: rows.end,
        piece: crate::domain::Piece::new(vec![0; 3 * rows.len()]).reference(),
    };
    let spans = [0..4, 4..12, 12..15, 20..28, 28..30].map(span);
    let found = |at| window.spans_at(&spans, at).map(<[Span]>::len);
    assert_eq!([4, 12, 15, 30].map(found), [1, 2, 2, 2].map(Some));
    assert_eq!([13, 28, 31].map(found), [None; 3]);
    assert_eq!(Window::default().spans_at(&[], 7), Some(&[][..]));
}
