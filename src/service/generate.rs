//! A request's way to a slot: admission, its conversation's floor, its prompt, the queue, and the
//! state that it starts from. Everything that can refuse it does so here, before the first byte.

use std::sync::Arc;
use std::time::Instant;

use tokio::sync::{mpsc, oneshot};
use tracing::Instrument;

use super::builtin::Worker;
use super::control::Admitted;
use super::ledger::Running;
use super::prepare::{Preparer, Prompt};
use super::resume::{Resumer, Resumption};
use super::run::Run;
use super::search::{Found, Search};
use super::slots::Reservation;
use super::turn::{Base, Floor, Source, Understood};
use super::{
    Caching, GenerateRequest, Generation, MissReason, Output, ReusePolicy, Service, TurnOptions,
    blocking,
};
use crate::domain::{Digest, ErrorKind, RequestId, Result, Sampling, Tenant};
use crate::protocol::{Decoding, Goal};
use crate::sys::random_bytes;

/// A request in the service's own terms, which a restore and a rebuild can make too.
pub struct Order {
    pub tenant: Tenant,
    pub rid: RequestId,
    pub output: Output,
    pub turn: TurnOptions,
    pub caching: Caching,
    /// Whether policy may list the turn. A restore only moves the head.
    pub listed: bool,
    /// Its conversation's, if it has been taken already.
    pub floor: Option<Floor>,
}

impl Order {
    pub fn new(tenant: &Tenant, output: Output, turn: TurnOptions) -> Self {
        Self {
            tenant: tenant.clone(),
            rid: mint(""),
            output,
            turn,
            caching: Caching::default(),
            listed: false,
            floor: None,
        }
    }

    fn reply_room(&self) -> u32 {
        u32::from(!self.output.embedding && self.output.max_tokens != Some(0))
    }

    pub fn salt(&self) -> Option<Digest> {
        self.caching.salt.as_ref().map(|salt| blake3::hash(salt.as_bytes()).into())
    }
}

pub fn mint(prefix: &str) -> RequestId {
    RequestId::from_random(prefix, random_bytes())
}

impl Service {
    pub async fn generate(&self, request: GenerateRequest) -> Result<Generation> {
        let GenerateRequest { tenant, rid, input, output, mut turn, caching } = request;
        let rid =
            if turn.response.is_some() { mint("resp_") } else { rid.unwrap_or_else(|| mint("")) };
        turn.conversation =
            turn.conversation.or_else(|| self.0.ledger.staged(&tenant, (&rid).into()));
        let order = Order { tenant, rid, output, turn, caching, listed: true, floor: None };
        self.order(self.admit()?, order, Source::Request(input)).await
    }

    pub(super) fn admit(&self) -> Result<Arc<Admitted>> {
        self.control().admit(self.0.capacity).map(Arc::new)
    }

    /// The request runs in a task of its own: once the worker has it, it is seen to its end
    /// whether or not its caller stays.
    pub(super) async fn order(
        &self,
        admitted: Arc<Admitted>,
        order: Order,
        source: Source,
    ) -> Result<Generation> {
        let (captures, capture_requests) = mpsc::channel(1);
        let running = Running { conversation: order.turn.conversation.clone(), captures };
        let in_flight = self.0.ledger.begin(&order.tenant, &order.rid, running)?;
        let (mut answer, answered) = oneshot::channel();
        let service = self.clone();
        let task = async move {
            let approach = service.approach(order, source, admitted.clone());
            let approach = tokio::select! {
                run = admitted.unless_aborted(approach) => run,
                () = answer.closed() => return,
            };
            drop(admitted);
            match approach {
                Ok(run) => run.drive(answer, in_flight, capture_requests).await,
                Err(error) => {
                    drop(in_flight);
                    answer.send(Err(error)).ok();
                }
            }
        };
        tokio::spawn(task.in_current_span());
        answered
            .await
            .map_err(|_| ErrorKind::Unavailable.because("the request was lost; send it again"))?
    }

    /// Safe to cancel: the worker has not heard of the slot yet.
    async fn approach(
        &self,
        mut order: Order,
        source: Source,
        admitted: Arc<Admitted>,
    ) -> Result<Run> {
        let (arrived, model) = (Instant::now(), &self.0.model);
        model.vocabulary.check(&order.output.stop_tokens)?;
        model
            .vocabulary
            .check(&order.output.logit_bias.iter().map(|&(token, _)| token).collect::<Vec<_>>())?;
        if let (None, Some(conversation)) = (&order.floor, &order.turn.conversation) {
            order.floor = Some(self.take_floor(&order.tenant, conversation.clone()).await?);
        }
        let worker = self.0.builtin.worker();
        let sampling = order.output.sampling.over(match &source {
            Source::Request(_) => Sampling::default(),
            Source::After(held, _) => held.sampling,
            Source::Again(state) => state.sampling,
        });
        let preparer = Preparer { model, worker: &worker };
        let Understood { prompt, base, history, builds_on_head, salt } = self
            .understand(&order.tenant, source, &order.turn, order.floor.as_ref(), &preparer)
            .await?;
        model.check_prompt_length(prompt.tokens.len(), order.reply_room())?;
        let salt = order.salt().or(salt);
        let goal = self.goal(&order.output, sampling, &prompt)?;

        let waiting = self
            .0
            .queue
            .join((order.tenant.clone(), order.rid.clone()), prompt.tokens.len() as u32);
        let reservation = worker.slots.reserve().await;
        drop(waiting);

        let service = self.clone();
        blocking(move || {
            let search =
                Search { model: service.model(), prompt: &prompt, room: order.reply_room(), salt };
            let resumption = service.resume(&order, &search, base, &worker, reservation)?;
            Ok(Run {
                service,
                worker,
                order,
                prompt,
                history,
                builds_on_head,
                sampling,
                salt,
                goal,
                resumption,
                arrived,
                admitted,
            })
        })
        .await
    }

    fn goal(&self, output: &Output, sampling: Sampling, prompt: &Prompt) -> Result<Goal> {
        if output.embedding {
            return Ok(Goal::Embed);
        }
        let constraint = match &prompt.rendered {
            Some(rendered) => self.model().template()?.constraint(
                &rendered.chat,
                &rendered.text,
                &output.format,
                &output.tool_choice,
            )?,
            None => output.format.constraint()?,
        };
        Ok(Goal::Generate(Decoding {
            max_tokens: output.max_tokens.unwrap_or(u32::MAX),
            sampling,
            seed: output.seed.unwrap_or_else(|| u64::from_le_bytes(random_bytes())),
            logit_bias: output.logit_bias.clone(),
            stop: output.stop.clone(),
            stop_tokens: output.stop_tokens.clone(),
            ignore_eos: output.ignore_eos,
            logprobs: output.logprobs,
            constraint,
        }))
    }

    /// The search comes after the queue, because the requests ahead may have stored what this one needs.
    fn resume(
        &self,
        order: &Order,
        search: &Search<'_>,
        base: Base,
        worker: &Arc<Worker>,
        reservation: Reservation,
    ) -> Result<Resumption> {
        let shelf = self.shelf(&order.tenant).ok();
        let cold = |reason| Found { candidates: Vec::new(), passed_over: Some(reason) };
        let named = match &base {
            Base::Named { held, rebuild } if !held.is_text_only() => Some(*rebuild),
            _ => None,
        };
        let found = match base {
            _ if order.caching.reuse == ReusePolicy::Off => cold(MissReason::Disabled),
            Base::Named { held, rebuild: true } if held.fingerprint != search.model.fingerprint => {
                cold(MissReason::Rebuilt)
            }
            Base::Named { held, .. } => search.exactly(held)?,
            Base::Search(head) if shelf.is_some() => {
                search.automatic(head, shelf.as_ref(), Vec::new())
            }
            Base::Search(_) => search.automatic(None, None, worker.slots.residents(&order.tenant)),
        };
        let resumer = Resumer {
            model: search.model,
            tenant: &order.tenant,
            shelf: shelf.as_ref(),
            metrics: &self.0.metrics,
        };
        let mut resumption = resumer.resume(reservation, found);
        match (resumption.failure.take(), named) {
            (Some(error), Some(true)) if error.kind == ErrorKind::Corrupt => {
                resumption.miss = Some(MissReason::Rebuilt)
            }
            (Some(error), Some(_)) => return Err(error),
            _ => {}
        }
        if order.caching.reuse == ReusePolicy::Require && resumption.from.is_none() {
            let reason = resumption.miss.unwrap_or(MissReason::NoState).name();
            return Err(ErrorKind::ReuseUnavailable.because(format!(
                "no stored state fits this prompt ({reason}); send `reuse: \"auto\"` to compute it"
            )));
        }
        Ok(resumption)
    }
}
