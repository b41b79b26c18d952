//! Sees a request that has a slot to its end: each of its choices, and then its record.

use tokio::sync::{mpsc, oneshot};

use super::acquire::{Acquired, Prepared, acquire};
use super::commit::commit_load;
use super::plan::{Commit, Settings};
use super::registry::InFlight;
use super::relay::{Outlet, relay};
use crate::domain::{ConversationId, FinishReason, Result};
use crate::protocol::Job;
use crate::service::reply::{Events, Recording};
use crate::service::reuse::Base;
use crate::service::{Completion, Event, Generation, Output, ReuseReport, blocking};
use crate::store::{PinnedState, Session};
use crate::supervisor::Replies;

/// Puts `state` in its slot and makes it the head. It holds a lease, so it must not be cancelled.
pub async fn load(mut run: Acquired, job: Job, state: PinnedState) -> Result<ReuseReport> {
    let start = run.resumption.start;
    let tokens = job.tokens[..=start.at as usize].to_vec();
    let job = Job { tokens, checkpoints: Vec::new(), capture: false, ..job };
    submit(&mut run, job).await?.next().await?;
    let report = run.resumption.report(start.at, 0, run.settings.history);
    blocking(move || commit_load(run, &state)).await?;
    Ok(ReuseReport { diverged_at: None, miss_reason: None, ..report })
}

pub async fn execute(
    mut run: Acquired,
    job: Job,
    mut in_flight: InFlight,
    answer: oneshot::Sender<Result<Generation>>,
) {
    let (rid, metrics) = (run.ticket.rid.clone(), run.ticket.service.control.metrics.clone());
    let (created, prompt) = (run.ticket.created, run.ticket.prompt.clone());
    prompt.set(job.tokens.len() as u32, job.start.at);
    let job = match submit(&mut run, job).await {
        Ok(job) => job,
        Err(error) => {
            drop((run, in_flight));
            answer.send(Err(error)).ok();
            return;
        }
    };
    // Should this request fail, its rid must not go on meaning an earlier one.
    in_flight.forget_earlier();
    let (sender, events) = mpsc::unbounded_channel();
    answer
        .send(Ok(Generation { rid: rid.clone(), created, prompt, events: Events::Running(events) }))
        .ok();

    let is_keyed = run.ticket.keyed.is_some();
    let recorded = (is_keyed || matches!(run.commit, Commit::Response(..))).then(Vec::new);
    let mut outlet = Outlet { events: sender, recorded, is_keyed, choice: 0, refusal: None };
    let completion = complete(run, job, &mut in_flight, &mut outlet).await;
    let completion = outlet.refusal.take().map_or(completion, Err);
    drop(in_flight);
    if let Err(error) = &completion {
        // A stream has had its 200 by now, so nothing else would show this.
        metrics.failed("generate", error.kind);
        tracing::warn!(rid = rid.as_str(), code = error.kind.code(), "generation failed");
    }
    outlet.events.send(completion.map(|completion| Event::Done(Box::new(completion)))).ok();
}

async fn submit(run: &mut Acquired, job: Job) -> Result<Replies<Job>> {
    run.resumption.lease.begin(run.demand);
    let mut job = run.worker.link.call(job);
    job.next().await.map(|_| job)
}

async fn complete(
    run: Acquired,
    job: Replies<Job>,
    in_flight: &mut InFlight,
    outlet: &mut Outlet,
) -> Result<Completion> {
    let (ticket, work, settings) =
        (run.ticket.clone(), run.work, Settings { must_reuse: false, ..run.settings });
    let again = (run.output.other_choices > 0).then(|| (run.prompt.clone(), run.output.clone()));
    let is_stored = !matches!(run.commit, Commit::Nothing | Commit::Choices | Commit::Volatile);
    // Outside any conversation or session, a delete by its rid finds the other choices.
    let owner = run.commit.conversation().or(ticket.session.as_deref().map(Session::owner));
    let owner = owner.cloned().unwrap_or_else(|| ConversationId::from(&ticket.rid));
    let (mut first, committed) = relay(run, job, in_flight, outlet).await?;
    in_flight.stop_leading();
    let mut unrecorded = committed.unrecorded?;

    while let Some((prompt, output)) =
        again.as_ref().filter(|(_, it)| outlet.choice < it.other_choices)
        && first.finish != FinishReason::Aborted
    {
        outlet.choice += 1;
        let seed = output.seed.map(|seed| seed.wrapping_add(outlet.choice.into()));
        let (prompt, output) = (prompt.clone(), Output { seed, ..output.clone() });
        let base = Base::Search(unrecorded.as_ref().map(|(state, _)| state.clone()));
        let commit = if is_stored { Commit::Aside(owner.clone()) } else { Commit::Nothing };
        let place =
            ticket.service.room.enter(&ticket.tenant, true).expect("one that has waited gets in");
        let acquired = acquire(
            ticket.clone(),
            place,
            Prepared { prompt, base, work, commit, output, settings },
        );
        let (mut run, job) = ticket.admitted.unless_aborted(acquired).await?;
        let job = submit(&mut run, job).await?;
        let (other, aside) = relay(run, job, in_flight, outlet).await?;
        in_flight.stop_leading();
        // Only the first choice's recorder knows whether the conversation has been deleted.
        unrecorded = blocking(move || {
            if let (Some((_, first)), Ok(Some((state, _)))) = (&unrecorded, aside.unrecorded) {
                first.abandon(&state);
            }
            Ok(unrecorded)
        })
        .await?;
        if other.finish == FinishReason::Aborted {
            first.finish = FinishReason::Aborted;
        }
        first.others.push(other);
    }

    let mut recording =
        Recording { deltas: outlet.recorded.take().unwrap_or_default(), completion: first };
    let completion = blocking(move || {
        recording.completion.turn = match unrecorded {
            Some((state, recorder)) if recording.completion.finish == FinishReason::Aborted => {
                recorder.abandon(&state);
                None
            }
            Some((state, recorder)) => recorder.record(&state, &mut recording)?,
            None => None,
        };
        Ok(recording.completion)
    });
    let completion = completion.await?;
    committed.saveable.into_iter().for_each(|(finished, probe)| in_flight.finish(finished, probe));
    Ok(completion)
}
