//! Cuts what a job left in its slot into pieces. What it inherited is not cut again.

use std::collections::HashSet;
use std::ops::Range;

use super::copying::{Copier, Copies, Destination, Source};
use super::search::Candidate;
use super::spacing::{bound_replay, thin, written};
use crate::domain::{Checkpoint, Encoding, Error, ErrorKind, PieceRef, Result, Span, Written};
use crate::layout::SPAN_TOKENS;
use crate::protocol::Progress;
use crate::service::ModelInfo;
use crate::service::builtin::SlotMemory;

/// A state keeps this many of its latest checkpoints: before the last message, before the reply,
/// and after it.
const RECENT_CHECKPOINTS: usize = 3;

#[derive(Default)]
pub struct Cut {
    pub spans: Vec<Span>,
    pub window: Vec<Span>,
    pub checkpoints: Vec<Checkpoint>,
    pub encodings: Vec<Encoding>,
    pub copies: Copies,
    /// No store has room for its pieces, so they have only been given names.
    pub is_only_in_slot: bool,
}

/// The rows of a job's window that were cut while it ran, before they slid away.
#[derive(Default)]
pub struct EarlyCut {
    spans: Vec<Span>,
    copies: Copies,
    is_only_in_slot: bool,
    failure: Option<Error>,
}

pub struct Capture<'a> {
    pub model: &'a ModelInfo,
    pub memory: &'a SlotMemory,
    /// The state that the job started from.
    pub base: Option<&'a Candidate>,
    /// The checkpoints to keep whatever lies near them.
    pub wanted: &'a [u32],
    pub to: Option<Destination>,
    /// The most tokens that a crash may leave to be computed again.
    pub most_replayed: u32,
    pub check_health: bool,
}

impl Capture<'_> {
    /// Cuts the windows that end at these checkpoints. A failure waits for the job's last cut.
    pub fn cut_early(&self, checkpoints: &[u32], early: &mut EarlyCut) {
        if early.failure.is_some() {
            return;
        }
        let rows = self.window_rows(checkpoints, early);
        let sources = Vec::from_iter(rows.iter().cloned().map(Source::Window));
        let copier = self.copier(&sources, early);
        let copied = copy_if_there_is_room(copier, |copier| {
            let pieces = copier.copy(&sources, &mut early.copies)?;
            early.copies.hand_over(copier.to).map(|()| pieces)
        });
        let pieces = match copied {
            Ok(Some(pieces)) => pieces,
            Ok(None) => {
                early.is_only_in_slot = true;
                early.copies = Copies::default();
                self.names(&sources)
            }
            Err(error) => return *early = EarlyCut { failure: Some(error), ..EarlyCut::default() },
        };
        early.spans.extend(spans(&rows, &mut pieces.into_iter()));
    }

    pub fn cut(&self, progress: &Progress, early: &EarlyCut) -> Result<Cut> {
        early.failure.clone().map_or(Ok(()), Err)?;
        let evaluated = progress.evaluated;
        let mut cut = Cut::default();
        if evaluated == 0 {
            return Ok(cut);
        }
        if let Some(Candidate { state, fit, .. }) = self.base {
            // Part of a span would keep the rest alive, which may be another conversation's.
            cut.spans.extend(state.spans.iter().take_while(|span| span.end <= fit.at));
        }
        cut.window = [self.inherited_window(), &early.spans].concat();
        cut.checkpoints = self.inherited_checkpoints();
        let taken = self.thin(&mut cut.checkpoints, progress);

        let positions = Vec::from_iter(taken.iter().map(|(at, _)| *at));
        let uncut = cut.spans.last().map_or(0, |span| span.end)..evaluated;
        let attention = match self.model.footprint.span_token {
            0 => Vec::new(),
            _ => split(uncut, &positions),
        };
        let window = self.window_rows(&positions, early);
        // Checkpoints come last, so that the latest are never in a batch that has to be written.
        let sources = Vec::from_iter(
            (attention.iter().cloned().map(Source::Attention))
                .chain(window.iter().cloned().map(Source::Window))
                .chain(taken.into_iter().map(|(_, place)| Source::Lane(place))),
        );
        let copier = self.copier(&sources, early);
        let copied =
            copy_if_there_is_room(copier, |copier| copier.copy(&sources, &mut cut.copies))?;
        if copied.is_none() {
            cut.is_only_in_slot = true;
            cut.copies = Copies::default();
        }
        let mut pieces = copied.unwrap_or_else(|| self.names(&sources)).into_iter();

        cut.spans.extend(spans(&attention, &mut pieces));
        cut.window.extend(spans(&window, &mut pieces));
        for (at, piece) in positions.into_iter().zip(pieces) {
            let written = match piece.bytes {
                0 => Written::WithState,
                _ => written(at, evaluated, self.wanted, self.opens()),
            };
            cut.checkpoints.push(Checkpoint { at, piece, written });
        }
        bound_replay(&mut cut.checkpoints, self.most_replayed);
        self.drop_needless_window(&mut cut);
        Ok(cut)
    }

    /// Whether the job begins a conversation, or leaves its base before that one's last reply.
    fn opens(&self) -> bool {
        self.base.is_none_or(|Candidate { state, fit, .. }| {
            let mut around_reply = state.checkpoints.iter().rev().take(2);
            !around_reply.any(|it| it.at == fit.at && it.written != Written::AtRest)
        })
    }

    /// None, if the job starts from a checkpoint that holds its own window.
    fn inherited_window(&self) -> &[Span] {
        let window = self.model.footprint.window;
        let base = self.base.filter(|it| window.spans_at(&it.state.window, it.fit.at).is_some());
        base.map_or(&[], |Candidate { state, fit, .. }| {
            &state.window[..state.window.partition_point(|span| span.end <= fit.at)]
        })
    }

    fn inherited_checkpoints(&self) -> Vec<Checkpoint> {
        let Some(Candidate { state, fit, pinned }) = self.base else { return Vec::new() };
        let earlier = state.checkpoints.iter().take_while(|checkpoint| checkpoint.at <= fit.at);
        let Some(pinned) = pinned else { return earlier.copied().collect() };
        let mut checkpoints = Vec::from_iter(earlier.filter(|it| pinned.has(it)).copied());
        // A replay starts from there at no cost, as after a save.
        if let Some(start) = checkpoints.last_mut().filter(|start| pinned.has_written(start)) {
            start.written = Written::WithState;
        }
        checkpoints
    }

    /// Drops the `inherited` checkpoints that the new state does not need, and gives those of the
    /// job's own that it does.
    fn thin(
        &self,
        inherited: &mut Vec<Checkpoint>,
        progress: &Progress,
    ) -> Vec<(u32, Range<usize>)> {
        // A job that evaluated nothing gives the checkpoint that it started from again.
        let start = inherited.last().map_or(0, |checkpoint| checkpoint.at);
        let mut taken = progress.checkpoints.clone();
        taken.retain(|(at, _)| *at > start);

        let all =
            Vec::from_iter(inherited.iter().map(|it| it.at).chain(taken.iter().map(|it| it.0)));
        let mut fixed = self.wanted.to_vec();
        fixed.extend(all.first());
        // By this the store knows which state the new one supersedes.
        fixed.push(start);
        fixed.extend(all.iter().rev().take(RECENT_CHECKPOINTS));
        // A replay starts from the last of these, unless the next turn parts before it.
        fixed.extend(inherited.iter().rev().filter(|it| !it.is_spare()).take(2).map(|it| it.at));
        let kept = thin(&all, &fixed, progress.evaluated, self.model.most_checkpoints + 1);
        inherited.retain(|checkpoint| kept.contains(&checkpoint.at));
        taken.retain(|(at, _)| kept.contains(at));
        taken
    }

    /// The rows of each span that the windows of these checkpoints still lack.
    fn window_rows(&self, checkpoints: &[u32], early: &EarlyCut) -> Vec<Range<u32>> {
        let window = self.model.footprint.window;
        let inherited = self.inherited_window().last();
        let mut cut_to = early.spans.last().or(inherited).map_or(0, |span| span.end);
        let mut rows = Vec::new();
        for &at in checkpoints {
            rows.extend(split(window.rows_at(at).start.max(cut_to)..at, &[]));
            cut_to = cut_to.max(at);
        }
        rows
    }

    fn drop_needless_window(&self, cut: &mut Cut) {
        let window = self.model.footprint.window;
        let needed = cut.checkpoints.iter().filter_map(|it| window.spans_at(&cut.window, it.at));
        let ends: HashSet<_> = needed.flatten().map(|span| span.end).collect();
        cut.window.retain(|span| ends.contains(&span.end));
    }

    /// Nothing, if the state would have no room in the store with these pieces.
    fn copier(&self, sources: &[Source], early: &EarlyCut) -> Option<Copier<'_>> {
        let to = self.to.as_ref().filter(|_| !early.is_only_in_slot)?;
        let inherited = match self.base {
            Some(base) => base.pinned.as_ref()?.unwritten_bytes(),
            None => 0,
        };
        let cut_early = early.spans.iter().map(|span| span.piece.bytes);
        let own: u64 = sources.iter().map(|it| it.bytes(self.model)).chain(cut_early).sum();
        let Self { model, memory, check_health, .. } = *self;
        let fits = to.room.is_none_or(|room| inherited + own < room);
        fits.then_some(Copier { model, memory, to, check_health })
    }

    fn names(&self, sources: &[Source]) -> Vec<PieceRef> {
        sources.iter().map(|source| source.name(self.model)).collect()
    }
}

/// Nothing, if the store has no room for a state that is not to be written.
fn copy_if_there_is_room(
    copier: Option<Copier>,
    copy: impl FnOnce(&Copier) -> Result<Vec<PieceRef>>,
) -> Result<Option<Vec<PieceRef>>> {
    let Some(copier) = copier else { return Ok(None) };
    match copy(&copier) {
        Err(error) if error.kind == ErrorKind::StorageFull && copier.to.room.is_some() => Ok(None),
        copied => copied.map(Some),
    }
}

/// The rows of each span. A restore from one of the `checkpoints` needs the spans before it, and no more.
fn split(rows: Range<u32>, checkpoints: &[u32]) -> Vec<Range<u32>> {
    let mut spans = Vec::new();
    let mut start = rows.start;
    while start < rows.end {
        let ends = checkpoints.iter().copied().chain([(start + 1).next_multiple_of(SPAN_TOKENS)]);
        let end = ends.filter(|&end| end > start).fold(rows.end, u32::min);
        spans.push(start..end);
        start = end;
    }
    spans
}

/// Takes a piece for each stretch of rows.
fn spans(rows: &[Range<u32>], pieces: &mut impl Iterator<Item = PieceRef>) -> Vec<Span> {
    rows.iter().zip(pieces).map(|(rows, piece)| Span { end: rows.end, piece }).collect()
}
