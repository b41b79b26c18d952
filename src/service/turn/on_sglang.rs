//! A turn on SGLang, which has slots and a queue of its own. The state to start from is put into its
//! prefix cache before the job, and what the job has added is taken out of that afterwards.
//!
//! SGLang gets only tokens, because its own chat route would not tell which tokens a turn has.

use std::sync::Arc;
use std::time::Instant;

use tokio::sync::OwnedSemaphorePermit;

use super::commit::{Committed, Computed, Outcome};
use super::finish::{Outlet, PartialReply, finish};
use super::plan::Work;
use super::prepare::{Prepared, decoding};
use super::registry::InFlight;
use super::run::{Run, Wish};
use super::ticket::Ticket;
use crate::domain::{Error, ErrorKind, Result};
use crate::protocol::{JobEvent, Progress};
use crate::service::builtin::Resident;
use crate::service::reuse::{Base, Candidate, Cut, Resumption, Shortlist};
use crate::service::room::Place;
use crate::service::sglang::{Events, Job, Mover, Process, SglangWorker, progress};
use crate::service::{Completion, MissReason, blocking, no_store};
use crate::sys::random_bytes;

/// The part of one SGLang's cache in which a request works.
#[derive(Clone)]
pub struct Share {
    worker: Arc<SglangWorker>,
    process: Arc<Process>,
    salt: Option<String>,
}

pub async fn acquire(
    worker: Arc<SglangWorker>,
    ticket: Ticket,
    place: Place,
    prepared: Prepared,
) -> Result<(Share, Job, Run)> {
    blocking(move || {
        let Prepared { mut prompt, base, intent } = prepared;
        let model = &worker.model;
        model.check_prompt_length(prompt.tokens.len(), intent.room())?;
        if intent.work == Work::Embed {
            model.pooling.clone()?;
        }
        let (mut decoding, guide) = decoding(model, &intent, prompt.rendered.as_ref())?;

        let process = worker.process();
        let is_cold = matches!(base, Base::Cold(_));
        let salt_for = |from: Option<&Candidate>| {
            let confined = from.filter(|it| it.state.confined).map(|it| &it.state.owner);
            worker.salt(&ticket.tenant, intent.settings.salt, confined)
        };
        let store = ticket.store().ok();
        let metrics = &ticket.service.control.metrics;
        let search = Wish::of(&ticket, &intent).search(&ticket, &mut prompt, &base)?;
        let shortlist = Shortlist::new(&search, base, store.as_ref(), Vec::new)?;
        let resumption = shortlist.read(metrics, |candidate| {
            let salt = salt_for(Some(candidate));
            let unmovable = ErrorKind::NotFound.because("this SGLang takes no stored state");
            let mover = Mover::new(&worker, &process, salt.as_deref()).ok_or(unmovable)?;
            mover.put(candidate, store.as_ref().ok_or_else(no_store)?, metrics)
        })?;
        prompt.resume(&resumption);
        let salt = match is_cold {
            true => Some(hex::encode(random_bytes::<16>())),
            false => salt_for(resumption.from.as_ref().map(|(candidate, _)| candidate)),
        };

        let run = Run::new(ticket, place, prompt, intent, resumption)?;
        let tokens = run.prompt.tokens.clone();
        decoding.max_tokens = decoding.max_tokens.min(model.context_length - tokens.len() as u32);
        let job = Job {
            process: process.clone(),
            workshop: worker.workshop.clone(),
            tokens,
            salt: salt.clone(),
            reply: (run.intent.work == Work::Generate).then_some((decoding, guide)),
            seed: run.intent.output.seed,
            abort: run.ticket.admitted.abort.clone(),
            size: run.ticket.prompt.clone(),
        };
        Ok((Share { worker, process, salt }, job, run))
    })
    .await
}

/// Waits until the job has built its grammar, which may yet refuse the request.
pub async fn submit(job: Job) -> Result<Events> {
    let mut events = job.start()?;
    events.recv().await.ok_or_else(Error::internal)??;
    Ok(events)
}

pub async fn relay(
    mut run: Run,
    share: Share,
    mut events: Events,
    in_flight: &mut InFlight,
    outlet: &mut Outlet,
) -> Result<(Completion, Committed)> {
    let abort = run.ticket.admitted.abort.clone();
    let began = Instant::now();
    let mut reply = PartialReply::new();
    loop {
        let event = tokio::select! {
            event = events.recv() => event.ok_or_else(Error::internal)??,
            () = outlet.events.closed(), if !abort.is_cancelled() && !outlet.is_keyed => {
                abort.cancel();
                continue;
            }
            Some((_, save)) = in_flight.capture_requests.recv() => {
                let mut so_far = Outcome {
                    computed: share.to_take().await,
                    progress: progress([&run.prompt.tokens[..], &reply.output_ids].concat()),
                    run,
                    message: reply.message.clone(),
                    finish: None,
                };
                let state;
                (state, run) = blocking(move || Ok((so_far.store_unfinished(), so_far.run))).await?;
                save.send(state).ok();
                continue;
            }
        };
        match event {
            JobEvent::Sampled(sampled) => reply.push(sampled, &run, outlet),
            JobEvent::Finished(last) => {
                reconcile(&mut run.resumption, last.reused, run.prompt.tokens.len() as u32);
                return finish(share.to_take().await, run, began, reply, *last, outlet).await;
            }
            _ => {}
        }
    }
}

/// SGLang may have dropped what it was given, or have had more of its own.
fn reconcile(resumption: &mut Resumption, reused: u32, prompt_tokens: u32) {
    use MissReason::{Evicted, NoCheckpoint};
    if reused < resumption.at() / 2 {
        resumption.miss = Some(Evicted);
    } else if reused > resumption.at().max(prompt_tokens / 2) {
        resumption.miss.take_if(|miss| matches!(miss, Evicted | NoCheckpoint));
    }
}

/// What a job has left in SGLang's cache, and the right to take it out.
pub struct InCache {
    share: Share,
    _turn: Option<OwnedSemaphorePermit>,
}

impl Share {
    async fn to_take(&self) -> InCache {
        InCache { share: self.clone(), _turn: self.worker.takes.clone().acquire_owned().await.ok() }
    }
}

impl Computed for InCache {
    fn cut(&self, run: &Run, progress: &mut Progress, check_health: bool) -> Result<Cut> {
        let Share { worker, process, salt } = &self.share;
        let tokens = &progress.tokens[..progress.evaluated as usize];
        let mut prefixes = vec![tokens];
        if !worker.model.layout.rewinds() {
            // A template may print the reply otherwise once it is history.
            prefixes.insert(0, &tokens[..tokens.len().min(run.prompt.tokens.len())]);
        }
        let base = run.resumption.from.as_ref().map(|(base, _)| base);
        let base = base.filter(|base| base.pinned.is_some() && base.fit.at <= progress.evaluated);
        let cut = match Mover::new(worker, process, salt.as_deref()).zip(run.destination()) {
            Some((mover, to)) => mover.take(&prefixes, base, &to, check_health)?,
            None => Cut::default(),
        };
        progress.evaluated = cut.spans.last().map_or(0, |span| span.end);
        Ok(cut)
    }

    /// SGLang keeps it for as long as it likes.
    fn leave(&mut self, _: Resident) {}
}
