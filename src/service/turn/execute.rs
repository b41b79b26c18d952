//! Sees a request that has a slot to its end: each of its choices, and then its record.

use tokio::sync::{mpsc, oneshot};

use super::dispatch::{Acquired, Submitted, acquire};
use super::finish::Outlet;
use super::plan::{Commit, Intent, Keep};
use super::prepare::Prepared;
use super::prompt::Prompt;
use super::record::Recorder;
use super::registry::{Finished, InFlight};
use super::run::Run;
use super::ticket::Ticket;
use crate::domain::{FinishReason, Result};
use crate::service::reply::{Events, Recording};
use crate::service::reuse::Base;
use crate::service::{Completion, Event, Generation, ReuseReport, blocking};
use crate::store::PinnedState;

/// Puts `state` in its slot and makes it the head. It holds a lease, so it must not be cancelled.
pub async fn load(run: Run, acquired: Acquired, state: PinnedState) -> Result<ReuseReport> {
    acquired.load(&run, &state).await?;
    let report = run.resumption.report(run.resumption.at(), 0, run.intent.settings.history);
    blocking(move || Recorder::new(run, state, None)?.restore()).await?;
    Ok(ReuseReport { diverged_at: None, miss_reason: None, ..report })
}

pub async fn execute(
    run: Run,
    acquired: Acquired,
    mut in_flight: InFlight,
    answer: oneshot::Sender<Result<Generation>>,
) {
    let (rid, metrics) = (run.ticket.rid.clone(), run.ticket.service.control.metrics.clone());
    let (created, prompt) = (run.ticket.created, run.ticket.prompt.clone());
    prompt.set(run.prompt.tokens.len() as u32, run.resumption.at());
    let job = match acquired.submit().await {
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
    let recorded = (is_keyed || run.intent.commit.response.is_some()).then(Vec::new);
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

async fn complete(
    run: Run,
    job: Submitted,
    in_flight: &mut InFlight,
    outlet: &mut Outlet,
) -> Result<Completion> {
    let ticket = run.ticket.clone();
    let other_choices = run.intent.output.other_choices;
    let again = (other_choices > 0).then(|| (run.prompt.clone(), run.intent.clone()));
    let (mut first, committed) = job.relay(run, in_flight, outlet).await?;
    in_flight.stop_leading();
    let recorder = committed.recorder?;

    while let Some((prompt, intent)) = again.clone().filter(|_| outlet.choice < other_choices)
        && first.finish != FinishReason::Aborted
    {
        outlet.choice += 1;
        let prepared = other_choice(prompt, intent, outlet.choice, recorder.as_ref());
        let other = complete_other(&ticket, prepared, in_flight, outlet).await?;
        if other.finish == FinishReason::Aborted {
            first.finish = FinishReason::Aborted;
        }
        first.others.push(other);
    }

    let deltas = outlet.recorded.take().unwrap_or_default();
    let mut recording = Recording { deltas, completion: first };
    let completion = blocking(move || {
        let recorder = recorder.filter(|_| recording.completion.finish != FinishReason::Aborted);
        let turn = recorder.map(|recorder| recorder.record(&mut recording)).transpose()?;
        Ok(Completion { turn: turn.flatten(), ..recording.completion })
    });
    let completion = completion.await?;
    if let Some((finished, probe)) = committed.saveable {
        in_flight.finish(Finished { is_turn: completion.turn.is_some(), ..finished }, probe);
    }
    Ok(completion)
}

/// A choice after the first starts from that one's state, and is no part of its conversation.
fn other_choice(
    prompt: Prompt,
    mut intent: Intent,
    choice: u32,
    first: Option<&Recorder>,
) -> Prepared {
    let keep = if intent.commit.keep == Keep::Cached { Keep::Cached } else { Keep::Nothing };
    intent.commit = Commit { keep, ..Commit::default() };
    intent.settings.must_reuse = false;
    intent.output.seed = intent.output.seed.map(|seed| seed.wrapping_add(choice.into()));
    Prepared { prompt, base: Base::Search(first.map(|first| first.state.clone())), intent }
}

async fn complete_other(
    ticket: &Ticket,
    prepared: Prepared,
    in_flight: &mut InFlight,
    outlet: &mut Outlet,
) -> Result<Completion> {
    let place =
        ticket.service.room.enter(&ticket.tenant, true).expect("one that has waited gets in");
    let acquired = acquire(ticket.clone(), place, prepared);
    let (run, acquired) = ticket.admitted.unless_aborted(acquired).await?;
    let job = acquired.submit().await?;
    let (completion, committed) = job.relay(run, in_flight, outlet).await?;
    in_flight.stop_leading();
    blocking(move || Ok((completion, committed).0)).await
}
