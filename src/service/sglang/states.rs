//! Moves state between the store's pieces and SGLang's prefix cache. Every call blocks.
//!
//! SGLang may drop any prefix at any time, so nothing here counts on what it held a moment ago. The
//! worst outcome is that it computes those tokens again, which the reply's counts then show.

use std::path::Path;
use std::sync::OnceLock;
use std::time::Instant;

use parking_lot::Mutex;
use serde_json::json;
use tokio::runtime::Handle;

use super::channel::{Call, Prefix};
use super::plugin::{StateReport, total_bytes};
use super::process::Process;
use super::worker::SglangWorker;
use crate::domain::{Checkpoint, Error, ErrorKind, Piece, Result, Span, Tier, Token, Written};
use crate::layout::{BATCH_BYTES, Element, SPAN_TOKENS};
use crate::service::reuse::{Candidate, Cut, Destination};
use crate::store::TenantStore;
use crate::telemetry::Metrics;

/// A state keeps its own checkpoints, and this many of those that it went on from.
const INHERITED_CHECKPOINTS: usize = 2;

pub struct Mover<'a> {
    worker: &'a SglangWorker,
    report: &'a StateReport,
    socket: &'a Path,
    salt: Option<&'a str>,
}

impl<'a> Mover<'a> {
    /// Nothing, where the plug-in cannot move state.
    pub fn new(
        worker: &'a SglangWorker,
        process: &'a Process,
        salt: Option<&'a str>,
    ) -> Option<Self> {
        Some(Self {
            worker,
            report: process.findings.state.as_ref()?,
            socket: &process.socket,
            salt,
        })
    }

    /// Sees to it that SGLang holds what a candidate supplies. Gives where that came from.
    pub fn put(
        &self,
        candidate: &Candidate,
        store: &TenantStore,
        metrics: &Metrics,
    ) -> Result<Tier> {
        let Candidate { state, fit, pinned } = candidate;
        let prefix = Prefix { tokens: &fit.tokens[..fit.at as usize], salt: self.salt };
        let held: u32 = Call::begin(self.socket, prefix, json!({}))?.answer()?;
        if held + self.report.page_tokens > fit.at {
            return Ok(Tier::Resident);
        }
        let evicted = "the state's bytes were evicted; only its text is left";
        let pinned = pinned.as_ref().ok_or(ErrorKind::NotFound.because(evicted))?;
        self.worker.model.check_pieces(state).map_err(|_| {
            ErrorKind::Corrupt
                .because("a stored piece does not have the size that this model needs")
        })?;

        let _turn = Handle::current().block_on(self.worker.puts.acquire());
        let began = Instant::now();
        let first = state.spans.partition_point(|span| span.end <= held);
        let last = state.spans.partition_point(|span| span.end < fit.at);
        let spans = &state.spans[first..=last];
        let start = state.spans[..first].last().map_or(0, |span| span.end);
        let bounds = Vec::from_iter([start].into_iter().chain(spans.iter().map(|span| span.end)));
        let checkpoint = state.checkpoints.iter().find(|checkpoint| checkpoint.at == fit.at);
        let pieces = Vec::from_iter(
            spans.iter().map(|span| span.piece).chain(checkpoint.map(|it| it.piece)),
        );

        let errand = json!({"put": {"bounds": bounds, "pieces": pieces.len()}});
        let call = Mutex::new(Call::begin(self.socket, prefix, errand)?);
        let failure = OnceLock::new();
        // The plug-in touches nothing until it has every piece.
        let send = |index: usize, bytes: &[u8]| {
            let planes = match index < spans.len() {
                true => &self.report.row_planes,
                false => &self.report.checkpoint_planes,
            };
            let sent = check_finite(planes, bytes).and_then(|()| call.lock().send(index, bytes));
            if let Err(error) = sent {
                failure.get_or_init(|| error);
            }
        };
        let tier = store.read(pinned, &pieces, &send)?;
        failure.into_inner().map_or(Ok(()), Err)?;
        call.into_inner().answer::<()>()?;
        metrics.restored(tier, began.elapsed(), pieces.iter().map(|piece| piece.bytes).sum());
        Ok(tier)
    }

    /// Cuts as much of each prefix as SGLang holds, the shortest first. What the job took over from
    /// its `base` is not cut again.
    pub fn take(
        &self,
        prefixes: &[&[Token]],
        base: Option<&Candidate>,
        to: &Destination,
        check_health: bool,
    ) -> Result<Cut> {
        let mut cut = base.map(inherit).unwrap_or_default();
        let StateReport { row_planes, checkpoint_planes, .. } = self.report;
        for &tokens in prefixes {
            let start = cut.spans.last().map_or(0, |span| span.end);
            let errand = json!({"take": {"start": start, "step": SPAN_TOKENS}});
            let mut call = Call::begin(self.socket, Prefix { tokens, salt: self.salt }, errand)?;
            let ends: Vec<u32> = call.answer()?;
            let copies = &mut cut.copies;
            let mut receive = |planes: &[(String, usize)]| {
                let waiting: u64 = copies.fresh.iter().map(|piece| piece.reference().bytes).sum();
                if waiting >= BATCH_BYTES && to.room.is_none() {
                    copies.hand_over(to)?;
                }
                let bytes = call.receive()?;
                check_finite(planes, &bytes)?;
                let is_zero = |(element, plane): (Element, _)| element.all_zero(plane);
                copies.has_zero_piece |= check_health && split(planes, &bytes).all(is_zero);
                let piece = Piece::new(bytes);
                let reference = piece.reference();
                copies.fresh.push(piece);
                Ok::<_, Error>(reference)
            };
            for &end in &ends {
                cut.spans.push(Span { end, piece: receive(row_planes)? });
            }
            if let Some(&at) = ends.last().filter(|_| !checkpoint_planes.is_empty()) {
                let piece = receive(checkpoint_planes)?;
                cut.checkpoints.push(Checkpoint { at, piece, written: Written::WithState });
            }
        }
        Ok(cut)
    }
}

fn inherit(Candidate { state, fit, .. }: &Candidate) -> Cut {
    let spans = state.spans.iter().take_while(|span| span.end <= fit.at);
    let reached = state.checkpoints.partition_point(|checkpoint| checkpoint.at <= fit.at);
    let checkpoints = &state.checkpoints[reached.saturating_sub(INHERITED_CHECKPOINTS)..reached];
    Cut { spans: spans.copied().collect(), checkpoints: checkpoints.to_vec(), ..Cut::default() }
}

/// A piece's planes, each of which has as many rows as the piece.
fn split<'a>(
    planes: &'a [(String, usize)],
    mut piece: &'a [u8],
) -> impl Iterator<Item = (Element, &'a [u8])> {
    let rows = piece.len() / total_bytes(planes);
    planes.iter().map(move |(kind, bytes)| {
        (Element::of_torch(kind), piece.split_off(..rows * bytes).unwrap_or_default())
    })
}

fn check_finite(planes: &[(String, usize)], piece: &[u8]) -> Result<()> {
    let is_finite = split(planes, piece).all(|(element, plane)| element.all_finite(plane));
    is_finite.then_some(()).ok_or_else(|| {
        ErrorKind::Corrupt.because(
            "a piece of the state holds NaN or infinity; send `rebuild: true` to recompute it, or \
             delete it",
        )
    })
}
