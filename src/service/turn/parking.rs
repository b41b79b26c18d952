//! Takes a running job out of its slot when that is owed to another, and puts it into one again.
//! The worker keeps its sampler, grammar and parser meanwhile, so the reply goes on with the same bits.
//!
//! Dropping its state would free memory, but computing it again is exact only where the server is
//! batch-invariant.

use std::mem;
use std::time::Duration;

use tokio::task::block_in_place;
use tokio::time::{Instant, Interval, MissedTickBehavior, interval_at};

use crate::protocol::{CallId, Parked, Signal};
use crate::service::builtin::{Lease, ParkedMemory};
use crate::supervisor::Link;

/// How often a running job asks whether its slot is owed.
const LOOK_EVERY: Duration = Duration::from_millis(50);

enum Whereabouts {
    InSlot,
    /// The worker has been told to park it.
    Leaving,
    Parked(ParkedMemory),
}

pub struct Parking {
    link: Link,
    job: CallId,
    whereabouts: Whereabouts,
    looks: Interval,
}

impl Parking {
    pub fn new(link: Link, job: CallId) -> Self {
        let mut looks = interval_at(Instant::now() + LOOK_EVERY, LOOK_EVERY);
        looks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        Self { link, job, whereabouts: Whereabouts::InSlot, looks }
    }

    pub fn is_in_slot(&self) -> bool {
        matches!(self.whereabouts, Whereabouts::InSlot)
    }

    /// Waits until it is time to `look`. It is safe to cancel.
    pub async fn tick(&mut self) {
        self.looks.tick().await;
    }

    /// Makes the next move, if one is due. The job `is_wanted` if an abort or a save waits for it.
    pub fn look(&mut self, lease: &mut Lease, is_wanted: bool) {
        match mem::replace(&mut self.whereabouts, Whereabouts::InSlot) {
            Whereabouts::InSlot if !is_wanted && lease.must_yield() => {
                self.link.signal(Signal::Park(self.job));
                self.whereabouts = Whereabouts::Leaving;
            }
            Whereabouts::Parked(memory) if lease.may_unpark() => {
                block_in_place(|| lease.unpark(memory));
                self.link.signal(Signal::Unpark(self.job, lease.index));
            }
            unchanged => self.whereabouts = unchanged,
        }
        if is_wanted {
            lease.want_back();
        }
    }

    pub fn has_left(&mut self, lease: &mut Lease, left: &Parked) {
        self.whereabouts = Whereabouts::Parked(block_in_place(|| lease.park(left)));
    }

    /// The worker does not park a job that it has paused.
    pub fn stay(&mut self) {
        self.whereabouts = Whereabouts::InSlot;
    }
}
