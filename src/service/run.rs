//! A request in its slot: relays the worker's tokens, and ends through the one finish path.
//!
//! However the job ends, its state is in the store and its rid can be saved before the slot is
//! released, and both before the caller sees the last event.

use std::sync::Arc;
use std::time::Instant;

use tokio::sync::{mpsc, oneshot};
use tokio_util::sync::CancellationToken;

use super::builtin::Worker;
use super::control::Admitted;
use super::generate::Order;
use super::keep::{Keeper, Said};
use super::ledger::{CaptureRequest, InFlight};
use super::prepare::Prompt;
use super::resume::Resumption;
use super::{Completion, Delta, Event, Generation, History, ReuseReport, Service, blocking};
use crate::domain::{Digest, Message, Result, Role, Sampling, Tier, Token, TokenLogprob};
use crate::prompt::{Fragment, ReplyParser};
use crate::protocol::{Call, Command, Finish, Goal, Job, Reply, Step};
use crate::supervisor::Replies;
use crate::sys::random_bytes;

/// Everything that was decided on the way to the slot.
pub struct Run {
    pub service: Service,
    pub worker: Arc<Worker>,
    pub order: Order,
    pub prompt: Prompt,
    pub history: History,
    pub builds_on_head: bool,
    pub sampling: Sampling,
    pub salt: Option<Digest>,
    pub goal: Goal,
    pub resumption: Resumption,
    pub arrived: Instant,
    /// Last, so that a drain waits until the slot is back even if the run is dropped unstarted.
    pub admitted: Arc<Admitted>,
}

type Events = mpsc::UnboundedSender<Result<Event>>;

/// The reply so far.
#[derive(Clone)]
struct Reading {
    parser: Option<ReplyParser>,
    text: String,
    output_ids: Vec<Token>,
    logprobs: Vec<TokenLogprob>,
}

impl Reading {
    fn push(&mut self, text: String) -> Vec<Fragment> {
        self.text += &text;
        match &mut self.parser {
            Some(parser) => parser.push(&text),
            None => Vec::from_iter((!text.is_empty()).then_some(Fragment::Content(text))),
        }
    }

    fn close(&mut self) -> (Vec<Fragment>, Message) {
        match self.parser.take() {
            Some(parser) => parser.finish(),
            None => (Vec::new(), Message::new(Role::Assistant, self.text.clone())),
        }
    }
}

impl Run {
    pub async fn drive(
        mut self,
        answer: oneshot::Sender<Result<Generation>>,
        in_flight: InFlight,
        capture_requests: mpsc::Receiver<CaptureRequest>,
    ) {
        let (job, admitted) = (self.job(), self.admitted.clone());
        let prompt_tokens = job.tokens.len() as u32;
        self.resumption.lease.resident = None;
        let mut replies = self.worker.link.call(Call::Run(Box::new(job)));
        if let Err(error) = replies.next().await {
            drop((self, admitted, in_flight));
            answer.send(Err(error)).ok();
            return;
        }
        // Should this request fail, its rid must not go on meaning an earlier one.
        in_flight.finish(None, None);
        let (events, receiver) = mpsc::unbounded_channel();
        answer
            .send(Ok(Generation { rid: self.order.rid.clone(), prompt_tokens, events: receiver }))
            .ok();

        let courier =
            Courier { replies, capture_requests, events: &events, abort: &admitted.abort };
        let (metrics, rid) = (self.service.metrics(), self.order.rid.clone());
        let completion = courier.until_done(self, prompt_tokens, &in_flight).await;
        drop((admitted, in_flight));
        if let Err(error) = &completion {
            // A stream has had its 200 by now, so nothing else would show this.
            metrics.failed("generate", error.kind);
            tracing::warn!(rid = rid.as_str(), code = error.kind.code(), "generation failed");
        }
        events.send(completion.map(|completion| Event::Done(Box::new(completion)))).ok();
    }

    fn job(&mut self) -> Job {
        let (model, start) = (self.service.model(), self.resumption.start);
        let tokens = self
            .resumption
            .from
            .as_ref()
            .map_or(&self.prompt.tokens, |(base, _)| &base.fit.tokens)
            .clone();
        let length = tokens.len() as u32;
        let mut goal = std::mem::replace(&mut self.goal, Goal::Embed);
        if let Goal::Generate(decoding) = &mut goal {
            decoding.max_tokens = decoding.max_tokens.min(model.context_length - length);
        }
        let marks = if model.layout.rewinds() {
            Vec::new()
        } else {
            self.prompt.marks.positions(length, start.at)
        };
        Job { start, tokens, marks, goal, capture: !self.order.caching.keep_nothing }
    }

    fn reading(&self) -> Result<Reading> {
        let parser = self.prompt.rendered.as_ref().map(|rendered| {
            let (template, choice) =
                (self.service.model().template()?, &self.order.output.tool_choice);
            Ok(template.reply_parser(&rendered.chat, &rendered.text, choice, random_bytes()))
        });
        Ok(Reading {
            parser: parser.transpose()?,
            text: String::new(),
            output_ids: Vec::new(),
            logprobs: Vec::new(),
        })
    }
}

/// Carries one job's replies to its caller, and aborts and captures to the worker.
struct Courier<'a> {
    replies: Replies,
    capture_requests: mpsc::Receiver<CaptureRequest>,
    events: &'a Events,
    abort: &'a CancellationToken,
}

impl Courier<'_> {
    async fn until_done(
        mut self,
        mut run: Run,
        prompt_tokens: u32,
        in_flight: &InFlight,
    ) -> Result<Completion> {
        let (link, id, mut reading) = (run.worker.link.clone(), self.replies.id, run.reading()?);
        let (mut aborted, mut capturing) = (false, None::<CaptureRequest>);
        loop {
            let left = async {
                tokio::select! { () = self.events.closed() => {}, () = self.abort.cancelled() => {} }
            };
            let reply = tokio::select! {
                reply = self.replies.next() => reply?,
                () = left, if !aborted => {
                    aborted = true;
                    link.send(Command::Abort(id));
                    continue;
                }
                Some(request) = self.capture_requests.recv(), if capturing.is_none() => {
                    capturing = Some(request);
                    link.send(Command::Capture(id));
                    continue;
                }
            };
            match reply {
                Reply::Step(step) => self.step(&run, &mut reading, step),
                Reply::Captured(progress) => {
                    let said = Said {
                        progress,
                        prompt_tokens,
                        message: reading.clone().close().1,
                        finish: None,
                    };
                    let held;
                    (run, held) = blocking(move || Ok(Keeper::new(run, said).partial())).await?;
                    link.send(Command::Proceed(id));
                    capturing.take().map(|request| request.send(held));
                }
                Reply::Finished(finish) => {
                    return self.finish(run, reading, *finish, prompt_tokens, in_flight).await;
                }
                other => unreachable!("{other:?} is no part of a job"),
            }
        }
    }

    fn step(&self, run: &Run, reading: &mut Reading, Step { token, logprob, text }: Step) {
        if reading.output_ids.is_empty() {
            run.service.0.metrics.first_token(run.arrived.elapsed());
        }
        run.service.0.last_token.send_replace(Some(Instant::now()));
        reading.output_ids.push(token);
        reading.logprobs.extend(logprob.clone());
        let delta = Delta { token: Some(token), logprob, fragments: reading.push(text) };
        self.events.send(Ok(Event::Delta(delta))).ok();
    }

    async fn finish(
        &self,
        run: Run,
        mut reading: Reading,
        finish: Finish,
        prompt_tokens: u32,
        in_flight: &InFlight,
    ) -> Result<Completion> {
        let mut fragments = reading.push(finish.text);
        let (last, message) = reading.close();
        fragments.extend(last);
        if !fragments.is_empty() {
            self.events
                .send(Ok(Event::Delta(Delta { token: None, logprob: None, fragments })))
                .ok();
        }
        let reuse = ReuseReport {
            source: run.resumption.from.as_ref().map(|(_, tier)| *tier),
            reused_tokens: finish.reused,
            computed_tokens: finish.computed,
            diverged_at: run.resumption.diverged_at,
            miss_reason: run.resumption.miss,
            history: run.history,
        };
        let (metrics, rid, arrived) = (run.service.metrics(), run.order.rid.clone(), run.arrived);
        let miss_reason = reuse.miss_reason.map(super::MissReason::name);
        metrics.prompted(reuse.source, finish.reused, finish.computed, miss_reason);

        // A reply that nobody is there to receive is no part of the conversation.
        let reason = if self.events.is_closed() {
            crate::domain::FinishReason::Aborted
        } else {
            finish.reason
        };
        let said = Said {
            progress: finish.progress,
            prompt_tokens,
            message: message.clone(),
            finish: Some(reason.clone()),
        };
        let kept = blocking(move || Ok(Keeper::new(run, said).last())).await?;
        in_flight.finish(kept.finished, kept.probe);

        let Reading { text, output_ids, logprobs, .. } = reading;
        metrics.finished(&reason, output_ids.len() as u32, arrived.elapsed());
        tracing::info!(
            rid = rid.as_str(),
            reason = reason.name(),
            source = reuse.source.map_or("none", Tier::name),
            reused = finish.reused,
            computed = finish.computed,
            generated = output_ids.len(),
            miss_reason,
            ms = arrived.elapsed().as_millis() as u64,
            "finished"
        );
        let (embedding, turn) = (finish.embedding, kept.turn?);
        Ok(Completion {
            rid,
            prompt_tokens,
            output_ids,
            logprobs,
            text,
            message,
            embedding,
            finish: reason,
            reuse,
            turn,
        })
    }
}
