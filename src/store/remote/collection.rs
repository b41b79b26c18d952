//! The one object through which writers and collectors agree on what may be removed.
//!
//! ```text
//! Idle --unreferenced paths are listed--> Announced --two windows, a second survey--> Removing --> Idle
//! ```
//!
//! A writer that looked before the announcement has finished before the second survey. One that
//! looked after it takes what it needs off the list, or waits until the removal is over.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::{Condition, Remote, Tag};
use crate::domain::{ErrorKind, Result, Timestamp};
use crate::store::format::{Collection, Flaw, Header, Key, Kind, Phase, Vault, decode, encode};

const PATH: &str = "collection";
const HEADER: Header = Header { kind: Kind::Collection, tenant: Key([0; 16]), key: Key([0; 16]) };
/// Stands for a list that cannot be read.
const ANYTHING: &str = "*";
const REMOVAL_WAIT: Duration = Duration::from_secs(5);

pub struct Sighting {
    /// It was current at this instant or later.
    pub at: Instant,
    pub collection: Collection,
    tag: Option<Tag>,
}

impl Remote {
    /// The collection's state, no older than `age`.
    pub(super) fn sight(&self, vault: &Vault, age: Duration) -> Result<Arc<Sighting>> {
        let (at, known) = (Instant::now(), self.collection.lock().clone());
        let blank = |phase| Collection { round: 0, phase, began: Timestamp(0), doomed: [].into() };
        let (collection, tag) = match known {
            Some(known) if known.at.elapsed() < age => return Ok(known),
            Some(known) if known.tag == self.call(|bucket| bucket.head(PATH))? => {
                (known.collection.clone(), known.tag.clone())
            }
            _ => match self.call(|bucket| bucket.get(PATH))? {
                None => (blank(Phase::Idle), None),
                Some((mut file, tag)) => {
                    match vault.open(HEADER.key, &mut file).and_then(|(_, payload)| decode(payload))
                    {
                        Ok(collection) => (collection, Some(tag)),
                        Err(flaw @ Flaw::Version(_)) => {
                            return Err(flaw.about("the bucket's `collection`"));
                        }
                        // Like an abandoned round, it is replaced once nobody can be acting on it.
                        Err(_) => (
                            Collection {
                                doomed: [ANYTHING.into()].into(),
                                ..blank(Phase::Removing)
                            },
                            Some(tag),
                        ),
                    }
                }
            },
        };
        let sighting = Arc::new(Sighting { at, collection, tag });
        let mut latest = self.collection.lock();
        if latest.as_ref().is_none_or(|latest| latest.at <= at) {
            *latest = Some(sighting.clone());
        }
        Ok(sighting)
    }

    /// Says whether it was still as seen.
    pub(super) fn advance(&self, vault: &Vault, seen: &Sighting, new: &Collection) -> Result<bool> {
        let file = vault.seal(HEADER, &encode(new)).parts().concat();
        self.call(|bucket| bucket.put(PATH, file, Condition::Is(seen.tag.as_ref())))
    }

    /// Keeps the collector from these paths, for a ledger that is written within the window.
    pub(super) fn pardon(&self, vault: &Vault, paths: &[String]) -> Result<()> {
        let (began, mut age) = (Instant::now(), self.timing.window);
        while began.elapsed() < REMOVAL_WAIT {
            let seen = self.sight(vault, std::mem::take(&mut age))?;
            let Collection { phase, doomed, .. } = &seen.collection;
            if !doomed.contains(ANYTHING) && !paths.iter().any(|path| doomed.contains(path)) {
                return Ok(());
            }
            if *phase == Phase::Removing {
                std::thread::sleep(self.timing.poll / 20);
            } else {
                let mut spared = seen.collection.clone();
                for path in paths {
                    spared.doomed.remove(path);
                }
                self.advance(vault, &seen, &spared)?;
            }
        }
        Err(ErrorKind::Unavailable.because(
            "an earlier copy of this data is being removed from the bucket; try again in a minute",
        ))
    }
}
