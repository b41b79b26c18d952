//! One job in one slot, from its first unevaluated token to its finish.
//!
//! However it ends (in prefill, as an embedding, in decode, aborted), it ends through `end` and
//! `finish`, with its last token unevaluated: a state holds no logits, so whoever continues it
//! needs that token to make them.

use std::ops::Range;
use std::time::{Duration, Instant};

use super::grammars::Guides;
use super::schedule::Want;
use super::slots::{Slots, Taken};
use super::writer::Writer;
use crate::domain::{Error, ErrorKind, FinishReason, Result, Token, TokenKind, Vocabulary};
use crate::engine::{Chunk, Model};
use crate::layout::Extent;
use crate::protocol::{CallId, Finish, Goal, Job, Parked, Progress, Sampled, Share};

const LOG_EVERY: Duration = Duration::from_secs(10);

pub struct Sequence {
    pub id: CallId,
    pub slot: u32,
    /// Waiting for the server to read a capture.
    pub paused: bool,
    /// Where the server wants a capture.
    pub capture_at: Option<u32>,
    /// The tokens that the slot has memory for.
    pub allowed: u32,
    /// The last pass that it took part in.
    pub served: u64,
    tokens: Vec<Token>,
    prompt_tokens: u32,
    reused: u32,
    computed: u32,
    /// Tokens that the slot holds.
    evaluated: u32,
    /// Where it is going. Once it has ended, the slot only catches up with the final tokens.
    target: u32,
    task: Task,
    ended: Option<FinishReason>,
    checkpoint_positions: Vec<u32>,
    checkpoints: Vec<Taken>,
    /// What a model that cannot rewind may have to go back to.
    anchor: Option<Taken>,
    /// While it is parked, where in the lane the part of its state is that cannot rewind.
    parked_checkpoint: Range<usize>,
    capture: bool,
    logged: Instant,
}

enum Task {
    Ingest,
    Embed(Option<Vec<f32>>),
    Generate(Box<Writer>),
}

impl Sequence {
    pub fn new(id: CallId, job: Job, guides: Guides, model: &Model) -> Self {
        let task = match job.goal {
            Goal::Embed => Task::Embed(None),
            Goal::Ingest => Task::Ingest,
            Goal::Generate(settings) => {
                Task::Generate(Writer::new(*settings, guides, model).into())
            }
        };
        let prompt_tokens = job.tokens.len() as u32;
        let ingests = matches!(task, Task::Ingest);
        Self {
            id,
            slot: job.start.slot,
            paused: false,
            capture_at: None,
            allowed: job.allowed,
            logged: Instant::now(),
            served: 0,
            tokens: job.tokens,
            prompt_tokens,
            reused: job.start.at,
            computed: 0,
            evaluated: job.start.at,
            target: prompt_tokens - u32::from(ingests),
            task,
            ended: ingests.then_some(FinishReason::Length),
            checkpoint_positions: job.checkpoints,
            checkpoints: Vec::new(),
            anchor: None,
            parked_checkpoint: 0..0,
            capture: job.capture,
        }
    }

    pub fn want(&self) -> Want {
        let live = self.ended.is_none();
        let embeds = live && matches!(self.task, Task::Embed(_));
        let next = self.checkpoint_positions.iter().copied().find(|&at| at > self.evaluated);
        let until = (self.target - u32::from(embeds)).min(next.unwrap_or(u32::MAX));
        let until = until.min(self.capture_at.unwrap_or(u32::MAX)).min(self.allowed);
        match until.saturating_sub(self.evaluated) {
            _ if self.paused => Want::Nothing,
            0 if embeds && self.capture_at.is_none_or(|at| at > self.evaluated) => Want::Embed,
            0 => Want::Nothing,
            _ if live && self.evaluated >= self.prompt_tokens => Want::Decode,
            tokens => Want::Prefill { tokens, served: self.served },
        }
    }

    pub fn share(&self, count: u32) -> Share {
        Share { prompt_tokens: self.prompt_tokens, cached: self.evaluated, computed: count }
    }

    /// A stop string or an embedding will take the job back past the end of its prompt. A model
    /// that cannot rewind needs to remember the last position before that.
    pub fn prepare(&mut self, count: u32, slots: &mut Slots<'_>) -> anyhow::Result<()> {
        let may_go_back = match &self.task {
            Task::Ingest => false,
            Task::Embed(_) => true,
            Task::Generate(writer) => !writer.settings.stop.is_empty(),
        };
        let ends_prompt = self.ended.is_none() && self.evaluated + count == self.prompt_tokens;
        if ends_prompt && may_go_back && self.capture && !slots.layout.rewinds() {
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

    /// Takes in the result of a pass, which has no `output` if it poisoned the slot. Gives the token
    /// that it sampled, if any.
    pub fn apply(
        &mut self,
        count: u32,
        output: Option<&[f32]>,
        vocabulary: &Vocabulary,
    ) -> Result<Option<Sampled>> {
        self.evaluated += count;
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
        let is_wanted = self.ended.is_none() && self.evaluated == self.target;
        let Some(output) = output.filter(|_| is_wanted) else { return Ok(None) };
        let Task::Generate(writer) = &mut self.task else {
            self.task = Task::Embed(Some(normalised(output)));
            self.end(FinishReason::Length);
            return Ok(None);
        };

        let sampled = writer.sample(output, vocabulary)?;
        self.tokens.push(sampled.token);
        self.target += 1;
        let settings = &writer.settings;
        let ends_turn =
            vocabulary.kind(sampled.token) == TokenKind::EndOfTurn && !settings.ignore_eos;
        if let Some(stop) = writer.text.stopped_by() {
            let reason = FinishReason::StopString(stop.to_owned());
            let reply = self.tokens.split_off(self.prompt_tokens as usize);
            let (whole, rest) = cut_reply(&reply, writer.text.bytes(), vocabulary);
            self.tokens.extend(reply[..whole].iter().chain(&rest));
            self.target = self.prompt_tokens + whole as u32;
            self.end(reason);
        } else if ends_turn || writer.hit_stop_token {
            self.end(FinishReason::StopToken(sampled.token));
        } else if self.target - self.prompt_tokens == settings.max_tokens {
            self.end(FinishReason::Length);
        }
        Ok(Some(sampled))
    }

    fn end(&mut self, reason: FinishReason) {
        self.target = self.target.min(self.tokens.len() as u32 - 1);
        self.ended = Some(reason);
    }

    /// Ends the job where it stands, keeping what it has evaluated.
    pub fn abort(&mut self) {
        self.target = self.target.min(self.evaluated);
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
        }
        if self.evaluated > self.target && self.capture {
            self.evaluated =
                slots.rewind(self.slot, &self.tokens, self.target, self.anchor.as_ref())?;
        }
        slots.slide(self.slot, self.evaluated);
        Ok(())
    }

    /// Pauses the job if it has come as far as the server wants for a capture.
    pub fn pause_for_capture(&mut self) -> bool {
        let is_due = self.capture_at.take_if(|at| *at <= self.evaluated && !self.paused).is_some();
        self.paused |= is_due;
        is_due
    }

    /// Leaves all of its state where the server can reach it: in the attention rows and the lane.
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
        Ok(Parked { evaluated: self.evaluated, lane })
    }

    pub fn unpark(&mut self, slot: u32, slots: &mut Slots<'_>) -> anyhow::Result<()> {
        self.slot = slot;
        if self.evaluated > 0 {
            slots.load(slot, Extent::Whole, self.held(), self.parked_checkpoint.clone())?;
        }
        slots.truncate(slot, self.evaluated)
    }

    pub fn is_done(&self) -> bool {
        self.ended.is_some() && self.evaluated >= self.target && !self.paused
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
        let ((text, parsed), embedding) = match self.task {
            Task::Ingest => Default::default(),
            Task::Embed(embedding) => (Default::default(), embedding),
            Task::Generate(writer) => (writer.finish(), None),
        };
        let reason = self.ended.unwrap_or(FinishReason::Aborted);
        Finish {
            reason,
            text,
            parsed,
            embedding,
            reused: self.reused,
            computed: self.computed,
            progress,
        }
    }
}

/// Spells `kept`, the reply up to a stop string: how many sampled tokens lie wholly within it, and
/// tokens for the start of the one that the stop string began in.
fn cut_reply(reply: &[Token], kept: &[u8], vocabulary: &Vocabulary) -> (usize, Vec<Token>) {
    let mut rest = kept;
    let whole = reply
        .iter()
        .take_while(|&&token| rest.split_off(..vocabulary.visible(token).len()).is_some())
        .count();
    (whole, vocabulary.tokens_spelling(rest).unwrap_or_default())
}

fn normalised(vector: &[f32]) -> Vec<f32> {
    let length =
        vector.iter().map(|&x| f64::from(x).powi(2)).sum::<f64>().sqrt().max(f64::MIN_POSITIVE);
    vector.iter().map(|&x| (f64::from(x) / length) as f32).collect()
}
