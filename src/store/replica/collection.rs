//! The one object through which writers and collectors agree on what may be removed.
//!
//! ```text
//! Idle --unreferenced paths are listed--> Announced --two windows, a second survey--> Removing --> Idle
//! ```
//!
//! A writer that looked before the announcement has finished before the second survey. One that
//! looked after it takes what it needs off the list, or waits until the removal is over.
//!
//! This needs no locks or synchronised clocks, but assumes that a request lands within 30 s or never.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::bucket::Condition;
use super::{Observation, Replica};
use crate::domain::{ErrorKind, Result, Timestamp};
use crate::store::format::{Collection, Flaw, Header, Key, Kind, Phase, decode, encode};
use crate::store::source::Source;

const PATH: &str = "collection";
const HEADER: Header = Header { kind: Kind::Collection, tenant: Key([0; 16]), key: Key([0; 16]) };
/// Stands for a list that cannot be read.
const ANYTHING: &str = "*";
const REMOVAL_WAIT: Duration = Duration::from_secs(5);

impl Replica {
    /// The collection's state, no older than `age`.
    pub fn observe(&self, age: Duration) -> Result<Arc<Observation>> {
        let (at, known) = (Instant::now(), self.collection.lock().clone());
        let blank =
            |phase| Collection { round: 0, phase, began: Timestamp(0), candidates: [].into() };
        let (collection, tag) = match known {
            Some(known) if known.at.elapsed() < age => return Ok(known),
            Some(known) if known.tag == self.client.call(|bucket| bucket.head(PATH))? => {
                (known.collection.clone(), known.tag.clone())
            }
            _ => match self.client.call(|bucket| bucket.get(PATH))? {
                None => (blank(Phase::Idle), None),
                Some((mut file, tag)) => {
                    match self
                        .disk()
                        .vault()
                        .open(HEADER.key, &mut file)
                        .and_then(|(_, payload)| decode(payload))
                    {
                        Ok(collection) => (collection, Some(tag)),
                        Err(flaw @ Flaw::Version(_)) => {
                            return Err(flaw.about("the bucket's `collection`"));
                        }
                        // Like an abandoned round, it is replaced once nobody can be acting on it.
                        Err(_) => (
                            Collection {
                                candidates: [ANYTHING.into()].into(),
                                ..blank(Phase::Removing)
                            },
                            Some(tag),
                        ),
                    }
                }
            },
        };
        let observation = Arc::new(Observation { at, collection, tag });
        let mut latest = self.collection.lock();
        if latest.as_ref().is_none_or(|latest| latest.at <= at) {
            *latest = Some(observation.clone());
        }
        Ok(observation)
    }

    /// Says whether it was still as seen.
    pub(super) fn advance(&self, seen: &Observation, new: &Collection) -> Result<bool> {
        let file = self.disk().vault().seal(HEADER, &encode(new)).parts().concat();
        self.client.call(|bucket| bucket.put(PATH, file, Condition::Is(seen.tag.as_ref())))
    }

    /// Keeps the collector from these paths, for a ledger that is written within the window.
    pub(super) fn exempt_from_gc(&self, paths: &[String]) -> Result<()> {
        let (began, mut age) = (Instant::now(), self.timing.window);
        while began.elapsed() < REMOVAL_WAIT {
            let seen = self.observe(std::mem::take(&mut age))?;
            let Collection { phase, candidates, .. } = &seen.collection;
            if !candidates.contains(ANYTHING) && !paths.iter().any(|path| candidates.contains(path))
            {
                return Ok(());
            }
            if *phase == Phase::Removing {
                std::thread::sleep(self.timing.poll / 20);
            } else {
                let mut spared = seen.collection.clone();
                for path in paths {
                    spared.candidates.remove(path);
                }
                self.advance(&seen, &spared)?;
            }
        }
        Err(ErrorKind::Unavailable.because(
            "an earlier copy of this data is being removed from the bucket; try again in a minute",
        ))
    }
}
