//! One job in one slot, from its first unevaluated token to its finish.
//!
//! However it ends (in prefill, as an embedding, in decode, aborted), it ends through `end` and
//! `finish`, with its last token unevaluated: a state holds no logits, so whoever continues it
//! needs that token to make them.
//!
//! A reply's last token may be tried out together with a draft. Of those, `tokens` and `evaluated`
//! only ever count what has been sampled, so nothing else here sees a difference.

use std::mem;
use std::ops::Range;
use std::time::{Duration, Instant};

use super::drafts::{Draft, Drafter};
use super::pooling::Pool;
use super::schedule::Want;
use super::scribe::{Scribe, Step};
use super::shown::Shown;
use super::sliding::Sliding;
use super::slots::{Slots, Taken};
use super::writer::{Cut, Ending};
use crate::domain::{
    DraftCounts, Error, ErrorKind, FinishReason, Result, Tiles, Token, TokenKind, Vocabulary,
    is_picture_token,
};
use crate::engine::Chunk;
use crate::layout::{Extent, Window};
use crate::prompt::Fragment;
use crate::protocol::{CallId, Finish, Job, Parked, Progress, Sampled, Share};

const LOG_EVERY: Duration = Duration::from_secs(10);

pub struct Sequence {
    pub id: CallId,
    pub slot: u32,
    /// Waiting for the server to read a capture, or the window.
    pub paused: bool,
    /// Where the server wants a capture.
    pub capture_at: Option<u32>,
    /// The tokens that the slot has memory for.
    pub allowed: u32,
    /// The server wants its slot, and gets it once no trial is open.
    pub must_leave: bool,
    /// The last pass that it took part in.
    pub served: u64,
    pub shown: Shown,
    tokens: Vec<Token>,
    tiles: Tiles,
    prompt_tokens: u32,
    reused: u32,
    computed: u32,
    /// Tokens that the slot holds.
    evaluated: u32,
    /// Where it is going. Once it has ended, the slot only catches up with the final tokens.
    target: u32,
    task: Task,
    /// Absent if it gets no drafts.
    drafter: Option<Drafter>,
    /// What its grammar demands next.
    forced: Vec<Token>,
    trial: Option<Trial>,
    /// Its last trial gave NaN, and only a plain pass can tell whether its own token did.
    is_suspect: bool,
    drafts: DraftCounts,
    ended: Option<FinishReason>,
    /// An abort came while a token was being sampled.
    must_abort: bool,
    /// Once the reply has ended, its text and the fragments that were held back.
    written: (String, Vec<Fragment>),
    checkpoint_positions: Vec<u32>,
    checkpoints: Vec<Taken>,
    sliding: Sliding,
    /// What a recurrent state may have to go back to.
    anchor: Option<Taken>,
    /// While it is parked, where in the lane the part of its state is that cannot rewind.
    parked_checkpoint: Range<usize>,
    capture: bool,
    began: Instant,
    first_token: Option<Instant>,
    logged: Instant,
}

/// A pass with a draft, until the slot has been told how much of it to keep.
struct Trial {
    positions: Range<u32>,
    /// Its tokens have been sampled.
    is_judged: bool,
}

pub enum Task {
    Ingest,
    Embed(Pool),
    Generate(Scribe),
}

impl Sequence {
    pub fn new(id: CallId, job: Job, task: Task, drafter: Option<Drafter>, window: Window) -> Self {
        let prompt_tokens = job.tokens.len() as u32;
        let ingests = matches!(task, Task::Ingest);
        Self {
            id,
            slot: job.start.slot,
            paused: false,
            capture_at: None,
            allowed: job.allowed,
            began: Instant::now(),
            first_token: None,
            logged: Instant::now(),
            must_leave: false,
            served: 0,
            shown: Shown::default(),
            tiles: Tiles::of(&job.tokens),
            tokens: job.tokens,
            prompt_tokens,
            reused: job.start.at,
            computed: 0,
            evaluated: job.start.at,
            target: prompt_tokens - u32::from(ingests),
            task,
            drafter,
            forced: Vec::new(),
            trial: None,
            is_suspect: false,
            drafts: DraftCounts::default(),
            ended: ingests.then_some(FinishReason::Length),
            must_abort: false,
            written: Default::default(),
            checkpoint_positions: job.checkpoints,
            checkpoints: Vec::new(),
            sliding: Sliding::new(window, job.start.at),
            anchor: None,
            parked_checkpoint: 0..0,
            capture: job.capture,
        }
    }

    pub fn want(&self) -> Want {
        let pooled_from = self.pooled_from();
        let served = self.served;
        match self.room().min(self.target.saturating_sub(self.evaluated)) {
            _ if self.paused || self.must_leave => Want::Nothing,
            0 => Want::Nothing,
            tokens if self.is_at_picture() => self.shown.want(tokens, served),
            tokens if pooled_from.is_some_and(|at| at <= self.evaluated) => {
                Want::Embed { tokens, served }
            }
            _ if self.ended.is_none() && self.evaluated >= self.prompt_tokens => Want::Decode,
            tokens => Want::Prefill { tokens, served },
        }
    }

    /// How many tokens it may evaluate before it has to stop for something.
    fn room(&self) -> u32 {
        let next_tile = self.tiles.from(self.evaluated);
        if let Some(tile) = next_tile.as_ref().filter(|_| self.is_at_picture()) {
            return tile.end - self.evaluated;
        }
        let ahead = self.checkpoint_positions.iter().copied().chain(self.pooled_from());
        let ahead = ahead.chain(next_tile.map(|tile| tile.start));
        let stops = ahead.filter(|&at| at > self.evaluated).chain(self.capture_at);
        stops.fold(self.allowed, u32::min).saturating_sub(self.evaluated)
    }

    fn is_at_picture(&self) -> bool {
        self.tokens.get(self.evaluated as usize).copied().is_some_and(is_picture_token)
    }

    /// No state ends there, so a capture or an abort waits for the tile's end.
    fn is_inside_tile(&self) -> bool {
        self.tiles.cut_after(self.evaluated) > self.evaluated
    }

    /// It has been aborted, and must get there even while all others stand still.
    pub fn is_ending_tile(&self) -> bool {
        self.ended == Some(FinishReason::Aborted) && self.is_inside_tile()
    }

    /// The position from which it needs a picture's encoding, if it has not asked for that yet.
    pub fn ask_for_picture(&mut self) -> Option<u32> {
        let needs_rows = self.is_at_picture() && self.evaluated < self.target;
        (needs_rows && self.shown.ask()).then_some(self.evaluated)
    }

    pub fn evaluated(&self) -> u32 {
        self.evaluated
    }

    /// The first token whose hidden state is needed, while an embedding is being computed.
    fn pooled_from(&self) -> Option<u32> {
        match &self.task {
            Task::Embed(pool) if self.ended.is_none() => Some(pool.start(self.prompt_tokens)),
            _ => None,
        }
    }

    /// Whether its scribe is at work, so that its last token or its last text is not known yet.
    fn is_sampling(&self) -> bool {
        matches!(&self.task, Task::Generate(scribe) if scribe.is_busy())
    }

    pub fn share(&self, count: u32) -> Share {
        Share { prompt_tokens: self.prompt_tokens, cached: self.evaluated, computed: count }
    }

    /// A stop string or an embedding will take the job back past the end of its prompt. A
    /// recurrent state needs to remember the last position before that.
    pub fn prepare(&mut self, count: u32, slots: &mut Slots<'_>) -> anyhow::Result<()> {
        self.slide(slots);
        let may_go_back = match &self.task {
            Task::Ingest => false,
            Task::Embed(_) => true,
            Task::Generate(scribe) => scribe.may_be_cut,
        };
        let ends_prompt = self.ended.is_none() && self.evaluated + count == self.prompt_tokens;
        if ends_prompt && may_go_back && self.capture && !slots.layout.is_only_rows() {
            self.sliding.note_anchor(self.evaluated);
            self.anchor = Some(match self.evaluated {
                0 => Taken::default(),
                _ => {
                    slots.checkpoint(self.slot, self.held(), self.checkpoint_positions.len() + 1)?
                }
            });
        }
        Ok(())
    }

    fn held(&self) -> &[Token] {
        &self.tokens[..self.evaluated as usize]
    }

    pub fn chunk(&self, count: u32) -> Chunk<'_> {
        let tokens = &self.tokens[self.evaluated as usize..][..count as usize];
        Chunk { slot: self.slot, position: self.evaluated, tokens }
    }

    /// The positions that a pass of `count` tokens evaluates.
    pub fn next(&self, count: u32) -> Range<u32> {
        self.evaluated..self.evaluated + count
    }

    pub fn poisoned(&self) -> Error {
        ErrorKind::Internal.because(format!(
            "the model computed NaN or infinity within this request's first {} tokens, so nothing \
             of it is kept; its weights, or an imported state that it follows, are at fault",
            self.evaluated
        ))
    }

    /// Takes in the result of a pass, which has no `output` if it poisoned the slot.
    pub fn apply(&mut self, count: u32, output: Option<&[f32]>) {
        let is_pooled = self.pooled_from().is_some_and(|at| at <= self.evaluated);
        if self.is_at_picture() {
            self.shown.advance(count);
        }
        self.evaluated += count;
        self.is_suspect = false;
        self.computed = self.computed.max(self.evaluated.min(self.prompt_tokens) - self.reused);
        if self.evaluated < self.prompt_tokens && self.logged.elapsed() >= LOG_EVERY {
            let Self { slot, reused, computed, .. } = *self;
            tracing::info!(
                slot,
                reused,
                computed,
                left = self.prompt_tokens - self.evaluated,
                "computing a prompt"
            );
            self.logged = Instant::now();
        }
        let Some(output) = output else { return };
        let has_arrived = self.ended.is_none() && self.evaluated == self.target;
        match &mut self.task {
            Task::Embed(pool) if is_pooled => {
                pool.add(output, count);
                if has_arrived {
                    self.end(FinishReason::Length);
                }
            }
            Task::Generate(scribe) if has_arrived => scribe.sample(output, &[]),
            _ => {}
        }
    }

    /// The most tokens that it could try out now.
    pub fn widest_trial(&self) -> usize {
        if self.is_suspect { 1 } else { self.room() as usize }
    }

    /// Up to `most` tokens that may follow its reply so far.
    pub fn draft(&mut self, most: usize, vocabulary: &Vocabulary) -> Draft {
        let ends =
            |token| vocabulary.kind(token) == TokenKind::EndOfTurn || is_picture_token(token);
        let draft = |drafter: &mut Drafter| drafter.draft(&self.tokens, &self.forced, most, ends);
        self.drafter.as_mut().map(draft).unwrap_or_default()
    }

    /// Its last token and the draft. A short one is padded, since a pass has one `width`.
    pub fn tokens_to_try(&self, draft: &[Token], width: usize) -> Vec<Token> {
        let last = self.tokens[self.evaluated as usize];
        let mut tokens = [&[last], draft].concat();
        tokens.resize(width, last);
        tokens
    }

    /// Takes in the `logits` after its last token and each of the draft's, unless they are not all
    /// numbers. A wrong token may be the cause, so the reply then goes on as if it had had no draft.
    pub fn apply_trial(&mut self, draft: &[Token], width: usize, logits: Option<&[f32]>) {
        let positions = self.next(width as u32);
        self.trial = Some(Trial { positions, is_judged: logits.is_none() });
        self.drafts.drafted += draft.len() as u32;
        if let (Task::Generate(scribe), Some(logits)) = (&mut self.task, logits) {
            self.evaluated += 1;
            scribe.sample(logits, draft);
        } else {
            self.drafter = None;
            self.is_suspect = true;
        }
    }

    pub fn is_on_trial(&self) -> bool {
        self.trial.is_some()
    }

    /// Ends a trial whose tokens have been sampled, and gives its positions. The slot must then
    /// drop those that do not count as `evaluated`.
    pub fn end_trial(&mut self) -> Option<Range<u32>> {
        self.trial.take_if(|trial| trial.is_judged).map(|trial| trial.positions)
    }

    /// Gives the tokens that have been sampled since the last call.
    pub fn collect(&mut self) -> Result<Vec<Sampled>> {
        let mut all = Vec::new();
        while let Task::Generate(scribe) = &mut self.task
            && let Some(step) = scribe.collect()
        {
            if let Some(trial) = &mut self.trial {
                trial.is_judged = true;
            }
            let Step { sampled, forced, ending } = *step?;
            if !sampled.is_empty() {
                // All but the last were in the draft, and so have been evaluated.
                let accepted = sampled.len() as u32 - 1;
                self.first_token.get_or_insert_with(Instant::now);
                self.tokens.extend(sampled.iter().map(|sampled| sampled.token));
                self.drafts.accepted += accepted;
                self.evaluated += accepted;
                self.target += accepted + 1;
            }
            self.forced = forced;
            all.extend(sampled);
            if let Some(ending) = ending {
                self.end_reply(ending);
            }
            if mem::take(&mut self.must_abort) {
                self.abort();
            }
        }
        Ok(all)
    }

    fn end_reply(&mut self, Ending { reason, cut, text, fragments }: Ending) {
        if let Some(Cut { whole, rest }) = cut {
            self.target = self.prompt_tokens + whole as u32;
            self.tokens.truncate(self.target as usize);
            self.tokens.extend(rest);
        }
        self.written = (text, fragments);
        self.end(reason);
    }

    fn end(&mut self, reason: FinishReason) {
        self.target = self.target.min(self.tokens.len() as u32 - 1);
        self.ended = Some(reason);
    }

    /// Ends the job where it stands, keeping what it has evaluated.
    pub fn abort(&mut self) {
        match &mut self.task {
            Task::Generate(scribe) if scribe.is_busy() => {
                self.must_abort = true;
                return;
            }
            Task::Generate(scribe) if self.ended.is_none() => scribe.abort(),
            _ => {}
        }
        let end = if self.capture { self.tiles.cut_after(self.evaluated) } else { self.evaluated };
        self.target = self.target.min(end);
        self.tokens.truncate(self.target as usize + 1);
        self.end(FinishReason::Aborted);
    }

    /// Takes a checkpoint if the slot has just reached a position for one, and rewinds if it has gone too far.
    pub fn settle(&mut self, slots: &mut Slots<'_>) -> anyhow::Result<()> {
        if self.capture
            && self.checkpoint_positions.get(self.checkpoints.len()) == Some(&self.evaluated)
        {
            self.checkpoints.push(slots.checkpoint(
                self.slot,
                self.held(),
                self.checkpoints.len(),
            )?);
            self.sliding.note_checkpoint(self.evaluated);
        }
        if self.evaluated > self.target && self.capture {
            // A very long stop string outruns the window's rows, and then only the text is kept.
            if self.anchor.is_none() && !self.sliding.reaches_back_to(self.target) {
                self.target = 0;
                self.checkpoints.clear();
            }
            self.evaluated =
                slots.rewind(self.slot, &self.tokens, self.target, self.anchor.as_ref())?;
            self.sliding.go_back_to(self.evaluated);
        }
        self.slide(slots);
        Ok(())
    }

    fn slide(&mut self, slots: &mut Slots<'_>) {
        if !self.paused {
            for rows in self.sliding.slide(self.evaluated) {
                slots.discard_window(self.slot, rows);
            }
        }
    }

    /// Pauses the job if the server must cut these checkpoints' windows before it goes on.
    pub fn pause_for_window(&mut self) -> Option<Vec<u32>> {
        let goes_on = !self.paused && !self.is_done();
        let due = goes_on.then(|| self.sliding.take_due(self.evaluated)).flatten();
        self.paused |= due.is_some();
        due
    }

    /// Pauses the job if it has come as far as the server wants for a capture.
    pub fn pause_for_capture(&mut self) -> bool {
        let is_ready = !self.paused && !self.is_sampling() && !self.is_inside_tile();
        let is_due = self.capture_at.take_if(|at| *at <= self.evaluated && is_ready).is_some();
        self.paused |= is_due;
        is_due
    }

    /// Whether it could be parked, now or once its trial is over.
    pub fn may_leave(&self) -> bool {
        !self.paused && !self.is_done()
    }

    /// Leaves all of its state where the server can reach it: in its rows and its lane.
    pub fn park(&mut self, slots: &mut Slots<'_>) -> anyhow::Result<Parked> {
        self.parked_checkpoint = 0..0;
        if self.evaluated > 0 {
            slots.mirror(self.slot, self.held(), self.reused)?;
            if !slots.layout.rewinds() {
                let index = self.checkpoints.len();
                self.parked_checkpoint = slots.checkpoint(self.slot, self.held(), index)?.1;
            }
        }
        let earlier = self.checkpoints.iter().chain(&self.anchor).map(|(_, place)| place.clone());
        let lane = earlier.chain([self.parked_checkpoint.clone()]).collect();
        Ok(Parked { evaluated: self.evaluated, window: self.sliding.held(self.evaluated), lane })
    }

    pub fn unpark(&mut self, slot: u32, slots: &mut Slots<'_>) -> anyhow::Result<()> {
        self.slot = slot;
        slots.context.place(slot, self.tiles.clone());
        if self.evaluated > 0 {
            slots.load(slot, Extent::Whole, self.held(), self.parked_checkpoint.clone())?;
        }
        if slots.context.cache().is_none() {
            self.sliding.note_reloaded(self.evaluated);
        }
        slots.truncate(slot, self.evaluated)
    }

    pub fn is_done(&self) -> bool {
        self.ended.is_some() && self.evaluated >= self.target && !self.paused && !self.is_sampling()
    }

    pub fn progress(&self, slots: &mut Slots<'_>) -> anyhow::Result<Progress> {
        let known = if self.is_done() { self.tokens.len() } else { self.evaluated as usize + 1 };
        let mut checkpoints = self.checkpoints.clone();
        if self.capture && self.evaluated > 0 {
            slots.mirror(self.slot, self.held(), self.reused)?;
            if !slots.layout.rewinds()
                && checkpoints.last().is_none_or(|(at, _)| *at != self.evaluated)
            {
                checkpoints.push(slots.checkpoint(self.slot, self.held(), checkpoints.len())?);
            }
        }
        Ok(Progress {
            tokens: self.tokens[..known].to_vec(),
            evaluated: self.evaluated,
            checkpoints,
        })
    }

    pub fn finish(self, progress: Progress) -> Finish {
        let reason = self.ended.unwrap_or(FinishReason::Aborted);
        let embedding = match &self.task {
            Task::Embed(pool) if reason != FinishReason::Aborted => Some(pool.vector()),
            _ => None,
        };
        let (text, fragments) = self.written;
        let decode = self.first_token.map_or(Duration::ZERO, |at| at.elapsed());
        Finish {
            reason,
            text,
            fragments,
            embedding,
            reused: self.reused,
            computed: self.computed,
            prefill: self.began.elapsed() - decode,
            decode,
            drafts: self.drafts,
            progress,
        }
    }
}

#[cfg(test)]
mod tests;
