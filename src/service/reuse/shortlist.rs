//! Which stored states a request may start from, in which order they are tried, and what it is told
//! if the best does not serve. How a state gets into the worker is that worker's matter.

use std::sync::Arc;

use super::search::{Candidate, Found, Search};
use crate::domain::{ErrorKind, Result, State, Tier};
use crate::service::{History, MissReason, ReuseReport};
use crate::store::{PinnedState, TenantStore};
use crate::telemetry::Metrics;

/// The state that a prompt may start from.
#[derive(Clone, strum::IntoStaticStr)]
pub enum Base<S> {
    Cold(MissReason),
    /// The best that can be found. This state is the first guess, and a miss is no error.
    Search(Option<S>),
    /// The caller named this state. If it is not complete, the best that is left serves. It is
    /// recomputed if it is damaged and `rebuild`.
    Named {
        state: S,
        rebuild: bool,
    },
    /// The best that can be found, in place of another model's state.
    Rebuilt,
    /// This state, or an error.
    Exactly(S),
}

impl<S> Base<S> {
    pub fn is_a_search(&self) -> bool {
        matches!(self, Self::Search(_) | Self::Rebuilt)
    }

    pub fn state(&self) -> Option<&S> {
        match self {
            Self::Cold(_) | Self::Rebuilt | Self::Search(None) => None,
            Self::Search(Some(state)) | Self::Named { state, .. } | Self::Exactly(state) => {
                Some(state)
            }
        }
    }
}

/// Where a job starts, and why not further on.
pub struct Resumption {
    /// The state that the job starts from, and its tier. Absent for a cold start.
    pub from: Option<(Candidate, Tier)>,
    /// Usable or not, and first the one that leaves least to compute.
    pub candidates: Vec<Arc<State>>,
    pub diverged_at: Option<u32>,
    pub miss: Option<MissReason>,
}

impl Resumption {
    /// How many tokens the state supplies.
    pub fn at(&self) -> u32 {
        self.from.as_ref().map_or(0, |(candidate, _)| candidate.fit.at)
    }

    pub fn report(
        &self,
        reused_tokens: u32,
        computed_tokens: u32,
        history: History,
    ) -> ReuseReport {
        // SGLang's own cache may supply a prompt for which nothing is stored.
        let tier = self.from.as_ref().map_or(Tier::Resident, |(_, tier)| *tier);
        let source = (reused_tokens > 0).then_some(tier);
        let (diverged_at, miss_reason) = (self.diverged_at, self.miss);
        ReuseReport { source, reused_tokens, computed_tokens, diverged_at, miss_reason, history }
    }
}

pub struct Shortlist {
    found: Found,
    /// The request fails if the best cannot be read.
    is_required: bool,
    /// Unless it is damaged.
    may_rebuild: bool,
}

impl Shortlist {
    /// `only_in_worker` gives the states whose bytes the store lacks.
    pub fn new(
        search: &Search<'_>,
        base: Base<PinnedState>,
        store: Option<&TenantStore>,
        only_in_worker: impl FnOnce() -> Vec<Arc<State>>,
    ) -> Result<Self> {
        let (is_required, may_rebuild) = match &base {
            Base::Cold(_) | Base::Rebuilt | Base::Search(_) => (false, false),
            Base::Named { state, rebuild } => (state.is_complete(), *rebuild),
            Base::Exactly(_) => (true, false),
        };
        let found = match base {
            Base::Cold(reason) => Found { passed_over: Some(reason), ..Found::default() },
            Base::Rebuilt => Found {
                passed_over: Some(MissReason::Rebuilt),
                ..search.automatic(None, store, Vec::new())
            },
            Base::Search(head) => search.automatic(head, store, only_in_worker()),
            Base::Named { state, .. } if !is_required => {
                search.automatic(Some(state), store, Vec::new())
            }
            Base::Named { state, .. } | Base::Exactly(state) => search.exactly(state)?,
        };
        Ok(Self { found, is_required, may_rebuild })
    }

    pub fn best(&self) -> Option<&Candidate> {
        self.found.candidates.first()
    }

    /// Has `fetch` bring each candidate into the worker, until one is there.
    pub fn read(
        self,
        metrics: &Metrics,
        mut fetch: impl FnMut(&Candidate) -> Result<Tier>,
    ) -> Result<Resumption> {
        let best = self.best();
        let miss = best.map_or(Some(MissReason::NoState), |best| best.fit.miss);
        let mut resumption = Resumption {
            from: None,
            candidates: self.found.candidates.iter().map(|it| it.state.clone()).collect(),
            diverged_at: best.and_then(|best| best.fit.diverged_at),
            miss: self.found.passed_over.or(miss),
        };
        let mut failure = None;
        for candidate in self.found.candidates {
            if candidate.fit.at == 0 {
                // A turn whose state could not be stored leaves only its text.
                resumption.miss.get_or_insert(MissReason::Evicted);
                break;
            }
            match fetch(&candidate) {
                Ok(tier) => {
                    resumption.from = Some((candidate, tier));
                    break;
                }
                Err(error) if failure.is_none() => {
                    metrics.failed("restore", error.kind);
                    resumption.miss = Some(match error.kind {
                        ErrorKind::Corrupt => MissReason::Damaged,
                        ErrorKind::NotFound => MissReason::Evicted,
                        _ => MissReason::Unreachable,
                    });
                    failure = Some(error);
                }
                Err(_) => {}
            }
        }
        match failure.filter(|_| self.is_required) {
            Some(error) if !(self.may_rebuild && error.kind == ErrorKind::Corrupt) => Err(error),
            Some(_) => Ok(Resumption { miss: Some(MissReason::Rebuilt), ..resumption }),
            None => Ok(resumption),
        }
    }
}
