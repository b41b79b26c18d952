//! The server's phase, changed by one pure function. Readiness and admission derive from it.
//!
//! ```text
//! starting -> serving -> draining -> released -> captured
//!                ^                      |           |
//!                +------ resuming <-----+-----------+
//!
//! any phase -> restarting -> serving or released      any phase -> stopping, for good
//! ```

use std::collections::BTreeSet;

use serde::Serialize;

use crate::domain::{ErrorKind, Result};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Phase {
    #[default]
    Starting,
    Serving,
    Draining,
    Released,
    Captured,
    Resuming,
    Restarting,
    Stopping,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, strum::EnumString)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum MemoryTag {
    KvCache,
    Weights,
    CudaGraph,
}

impl MemoryTag {
    pub const ALL: [Self; 3] = [Self::KvCache, Self::Weights, Self::CudaGraph];
}

pub type Tags = BTreeSet<MemoryTag>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum PauseMode {
    Abort,
    Retract,
    InPlace,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Lifecycle {
    pub phase: Phase,
    pub paused: Option<PauseMode>,
    pub released: Tags,
}

#[derive(Clone, Debug)]
pub enum Change {
    WorkerUp,
    WorkerDied,
    Pause(PauseMode),
    Continue,
    BeginRelease,
    BeginResume,
    /// A release or resume is over, and these tags are now released.
    Settle(Tags),
    Capture,
    Stop,
}

impl Lifecycle {
    pub fn after(mut self, change: Change) -> Self {
        use Phase::*;

        match &change {
            Change::Pause(mode) => self.paused = Some(*mode),
            Change::Continue => self.paused = None,
            Change::Settle(tags) => self.released.clone_from(tags),
            _ => {}
        }
        let resting = if self.released.is_empty() { Serving } else { Released };
        self.phase = match (self.phase, change) {
            (Stopping, _) | (_, Change::Stop) => Stopping,
            (_, Change::WorkerDied) => Restarting,
            (Starting | Restarting, Change::WorkerUp) => resting,
            (Serving | Released, Change::BeginRelease) => Draining,
            (Released | Captured, Change::BeginResume) => Resuming,
            (Draining | Resuming, Change::Settle(_)) => resting,
            (Released, Change::Capture) => Captured,
            (phase, _) => phase,
        };
        self
    }

    /// Whether a generation may start now, and if not, why.
    pub fn admits(&self) -> Result<()> {
        let reason = match self.phase {
            Phase::Serving if self.paused.is_none() => return Ok(()),
            Phase::Serving => "generation is paused; call /continue_generation",
            Phase::Starting => "the server is starting",
            Phase::Draining => "the server is releasing its memory",
            Phase::Released | Phase::Captured => {
                "memory is released; call /resume_memory_occupation"
            }
            Phase::Resuming => "the server is resuming its memory",
            Phase::Restarting => "the worker died and is being restarted; nothing saved is lost",
            Phase::Stopping => "the server is shutting down",
        };
        Err(ErrorKind::Unavailable.because(reason))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// What the controls do, each as the changes that it makes.
    fn step() -> impl Strategy<Value = Vec<Change>> {
        let tags = || {
            proptest::sample::subsequence(MemoryTag::ALL.to_vec(), 0..=3).prop_map(Tags::from_iter)
        };
        prop_oneof![
            Just(vec![Change::Pause(PauseMode::InPlace)]),
            Just(vec![Change::Continue]),
            Just(vec![Change::WorkerDied]),
            Just(vec![Change::WorkerUp]),
            tags().prop_map(|tags| vec![Change::BeginRelease, Change::Settle(tags)]),
            tags().prop_map(|tags| vec![
                Change::BeginRelease,
                Change::WorkerDied,
                Change::Settle(tags)
            ]),
        ]
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn no_history_admits_work_without_memory_or_bars_the_way_back(steps in proptest::collection::vec(step(), 0..20)) {
            let mut lifecycle = Lifecycle::default().after(Change::WorkerUp);
            for change in steps.concat() {
                lifecycle = lifecycle.after(change);
                prop_assert!(lifecycle.admits().is_err() || lifecycle.released.is_empty());
            }
            let back = [Change::WorkerUp, Change::Continue, Change::BeginResume, Change::Settle(Tags::new())];
            let revive = |from| back.iter().cloned().fold(from, Lifecycle::after);
            prop_assert!(revive(lifecycle.clone()).admits().is_ok());
            prop_assert_eq!(revive(lifecycle.after(Change::Stop)).phase, Phase::Stopping);
        }
    }
}
