//! Checked reads of single files. Damage is counted once, and remembered so that it can heal.

use std::sync::atomic::Ordering::Relaxed;

use super::Area;
use super::Disk;
use crate::domain::{ErrorKind, Result, Timestamp};
use crate::store::format::{Flaw, Key, ReadText, StoredLedger, check_preamble};
use crate::store::ledger;

pub struct FoundLedger {
    pub tenant: Key,
    pub ledger: StoredLedger,
    /// Its file is damaged or missing, and this is the index's copy.
    pub is_copy: bool,
}

impl Disk {
    /// Hands an object's checked payload to `take`, or says what is wrong with it.
    pub fn try_read<T>(&self, key: Key, take: impl FnOnce(&[u8]) -> T) -> Result<Result<T, Flaw>> {
        let length = self.folder.length(Area::Objects, key)?.unwrap_or(0);
        self.buffers.with(length as usize, |buffer| {
            let file = self
                .folder
                .read(&self.folder.path(Area::Objects, key), buffer)?
                .ok_or(Flaw::Missing);
            Ok(file.and_then(|file| self.vault.open(key, file)).map(|(_, payload)| take(payload)))
        })
    }

    /// Reads an object that ought to be there.
    pub fn read<T>(&self, key: Key, what: &str, take: impl FnOnce(&[u8]) -> T) -> Result<T> {
        self.try_read(key, take)?.map_err(|flaw| {
            self.note_flaw(key, flaw);
            flaw.about(what)
        })
    }

    pub fn note_flaw(&self, key: Key, flaw: Flaw) {
        let noted = match flaw {
            Flaw::Version(_) => self.index.write(|change| change.set_newer(key)),
            // A file that the index does not vouch for was collected, or is known to be damaged.
            _ if self.index.missing([key]).is_ok_and(|missing| !missing.is_empty()) => Ok(()),
            _ => {
                self.count_damage(key, flaw);
                self.index.write(|change| change.set_damaged(key, true))
            }
        };
        if let Err(error) = noted {
            tracing::warn!(%error, "cannot record damage in the index");
        }
    }

    /// Trusts a file again that has passed its check, as after it was put back from a backup.
    pub fn note_sound(&self, tenant: Key, key: Key) -> Result<()> {
        if self.index.missing([key])?.is_empty() {
            return Ok(());
        }
        let _claim = self.in_use.files().claim(vec![key])?;
        let Ok(bytes) = self.try_read(key, |payload| self.folder.cost(payload.len()))? else {
            return Ok(());
        };
        self.folder
            .sync(&[self.folder.path(Area::Objects, key), self.folder.area(Area::Objects)])?;
        self.index.write(|change| {
            change.set_bytes(tenant, key, bytes);
            change.set_damaged(key, false)
        })
    }

    pub fn count_damage(&self, key: Key, flaw: Flaw) {
        self.damage_found.fetch_add(1, Relaxed);
        tracing::error!(file = %key, ?flaw, "a stored file failed its check");
    }

    /// A manifest, a chunk or a page.
    pub fn read_text(&self, key: Key) -> Result<Vec<u8>> {
        self.read(key, "a file of the snapshot", <[u8]>::to_vec)
    }

    /// The ledger in a file, or what is wrong with that file.
    pub fn open_ledger(&self, key: Key, mut file: Vec<u8>) -> Result<Result<FoundLedger, Flaw>> {
        self.open_ledger_with(key, &mut file, &|key| self.read_text(key))
    }

    /// One of an older version needs its pages, which `read` gives.
    pub fn open_ledger_with(
        &self,
        key: Key,
        file: &mut [u8],
        read: ReadText,
    ) -> Result<Result<FoundLedger, Flaw>> {
        let version = check_preamble(file);
        let (version, (header, payload)) =
            match version.and_then(|it| Ok((it, self.vault.open(key, file)?))) {
                Ok(opened) => opened,
                Err(flaw) => return Ok(Err(flaw)),
            };
        let ledger = ledger::open(version, payload, &self.vault.scope_of(header.tenant), read)?;
        Ok(Ok(FoundLedger { tenant: header.tenant, ledger, is_copy: false }))
    }

    pub(super) fn ledger_file(&self, key: Key) -> Result<Option<Vec<u8>>> {
        self.folder.read_to_vec(&self.folder.path(Area::Ledgers, key))
    }

    pub fn ledger_keys(&self) -> Result<impl Iterator<Item = Result<Key>> + use<>> {
        self.folder.keys(Area::Ledgers)
    }

    /// The index's copy stands in for a file that is damaged or missing.
    pub fn read_ledger(&self, key: Key) -> Result<Option<FoundLedger>> {
        let opened = self.ledger_file(key)?.map(|file| self.open_ledger(key, file)).transpose()?;
        let flaw = match opened.unwrap_or(Err(Flaw::Missing)) {
            Ok(found) => return Ok(Some(found)),
            Err(flaw @ Flaw::Version(_)) => {
                self.note_flaw(key, flaw);
                return Err(flaw.about("the conversation's ledger"));
            }
            Err(flaw) => flaw,
        };
        let copy =
            self.index.ledger(key)?.and_then(|(_, copy)| self.open_ledger(key, copy).ok()?.ok());
        if flaw == Flaw::Missing {
            // Without its head's text it was deleted, and the index is from before that.
            let head = |it: &FoundLedger| {
                Some(self.vault.scope_of(it.tenant).state(it.ledger.summary.head.as_ref()?.state))
            };
            let text =
                copy.as_ref().and_then(head).map(|key| self.folder.length(Area::Objects, key));
            if text.transpose()?.flatten().is_none() {
                return Ok(None);
            }
        }
        if !self.half_deleted.lock().contains(&key) {
            self.count_damage(key, flaw);
        }
        let lost = "the conversation's ledger is damaged; restore it from a backup, or delete the conversation";
        let copy = copy.ok_or_else(|| ErrorKind::Corrupt.because(lost))?;
        Ok(Some(FoundLedger { is_copy: true, ..copy }))
    }

    /// Sets the time at which something in a ledger next expires.
    pub fn set_due(&self, ledger: Key, due: Option<Timestamp>) -> Result<()> {
        self.index.write(|change| change.set_due(ledger, due))
    }
}
