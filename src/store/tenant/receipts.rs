//! The receipts of idempotency keys. `format::receipt` says what they hold.

use std::sync::Arc;
use std::time::Duration;

use super::TenantStore;
use super::attempt::{Attempt, outcome_of};
use crate::domain::{Error, ErrorKind, Owner, Result, Timestamp};
use crate::store::conversations::Arrival;
use crate::store::disk::Purpose;
use crate::store::eviction::KEY_LIFE;
use crate::store::format::{Receipt, StoredOwner, decode, encode};
use crate::store::ledger::Ledger;

pub enum Claim {
    /// The first call's reply.
    Answered(Vec<u8>),
    /// What the first call generated, and the number that its turn got.
    Generated(Vec<u8>, u32),
    /// Another replica has this lease on the key.
    Busy(Option<(u64, u32)>),
    Ours,
}

fn receipt(ledger: &Ledger, now: Timestamp) -> Result<Option<Receipt>> {
    let fresh = ledger.document.as_ref().filter(|_| ledger.updated.after(KEY_LIFE) > now);
    let receipt = fresh.map(|it| decode(it).map_err(|flaw| flaw.about("the receipt of this key")));
    // A call that failed leaves its key free for any request.
    let is_taken =
        |it: &Receipt| it.lease.is_some() || it.answer.is_some() || !it.generated.is_empty();
    Ok(receipt.transpose()?.filter(is_taken))
}

pub fn key_reused() -> Error {
    ErrorKind::Conflict
        .because("this `Idempotency-Key` came with another request; use a new key for each")
}

impl TenantStore {
    pub fn keyed(&self, attempt: &Arc<Attempt>) -> Self {
        Self { attempt: Some(attempt.clone()), ..self.clone() }
    }

    /// How long an attempt may leave its lease unrenewed. None, if it needs no lease.
    pub fn lease_time(&self) -> Option<Duration> {
        self.source.lease_time()
    }

    /// Finds out what has become of a key, and takes it if it is free or has the `lapsed` lease.
    pub fn claim(&self, attempt: &Attempt, lapsed: Option<(u64, u32)>) -> Result<Claim> {
        let _open = self.disk().enter()?;
        let now = self.disk().now();
        let seen = self.view(Owner::Receipt(attempt.key), |ledger| receipt(&ledger, now))?;
        if let Some(seen) = &seen {
            if seen.request != attempt.request {
                return Err(key_reused());
            } else if let Some(answer) = &seen.answer {
                return Ok(Claim::Answered(answer.to_vec()));
            }
            for (id, target, generated) in &seen.generated {
                let Some(StoredOwner(target)) = target else {
                    return Ok(Claim::Generated(generated.to_vec(), 0));
                };
                let marker =
                    self.view(target.clone(), |ledger| Ok(attempt.marker(&ledger, now)))?;
                if let Some(marker) = marker.filter(|marker| marker.attempt == *id) {
                    return Ok(Claim::Generated(generated.to_vec(), outcome_of(&marker)?));
                }
            }
            if seen.lease.is_some() && seen.lease != lapsed {
                return Ok(Claim::Busy(seen.lease));
            }
        }
        let mut claim = Claim::Ours;
        if self.lease_time().is_some() {
            self.edit_receipt(attempt, |receipt| {
                claim = if *receipt == seen { Claim::Ours } else { Claim::Busy(None) };
                if *receipt == seen {
                    receipt.get_or_insert_with(|| blank(attempt)).lease = Some((attempt.id, 0));
                }
            })?;
        }
        Ok(claim)
    }

    /// Renews the attempt's lease while it `is_running`, and else ends it.
    pub fn renew(&self, attempt: &Attempt, is_running: bool) -> Result<()> {
        let _open = self.disk().enter()?;
        self.edit_receipt(attempt, |receipt| {
            if let Some(receipt) = receipt
                && let Some((id, count)) = receipt.lease.filter(|lease| lease.0 == attempt.id)
            {
                receipt.lease = is_running.then_some((id, count + 1));
            }
        })
    }

    /// Keeps a reply for as long as its request's owner exists. If it is to be recorded in `target`,
    /// this comes first, and a repeat gets it only once that has happened.
    pub fn keep_generated(
        &self,
        attempt: &Attempt,
        arrival: &Arrival,
        target: Option<Owner>,
        generated: &[u8],
    ) -> Result<()> {
        attempt.target.get_or_init(|| arrival.conversation.owner.clone());
        let _open = self.disk().enter()?;
        let entry = (attempt.id, target.clone().map(StoredOwner), generated.to_vec().into());
        self.edit_receipt(attempt, |receipt| {
            receipt.get_or_insert_with(|| blank(attempt)).generated.push(entry.clone());
        })?;
        if arrival.is_void() || target.is_none() && arrival.has_met_a_delete() {
            self.source.erase_owner(&self.handle(Owner::Receipt(attempt.key)))?;
        }
        Ok(())
    }

    pub fn keep_answer(&self, attempt: &Attempt, answer: &[u8]) -> Result<()> {
        let _open = self.disk().enter()?;
        let answer = Some(answer.to_vec().into());
        self.edit_receipt(attempt, |receipt| {
            *receipt = Some(Receipt { answer: answer.clone(), ..blank(attempt) })
        })
    }

    fn edit_receipt(
        &self,
        attempt: &Attempt,
        mut change: impl FnMut(&mut Option<Receipt>),
    ) -> Result<()> {
        let origin = attempt.target.get().map(|owner| (self.scope.owner(owner), owner.kind()));
        let mut edit = |ledger: &mut Ledger, now| {
            let mut receipt = receipt(ledger, now)?;
            change(&mut receipt);
            if let Some(receipt) = receipt {
                ledger.document = Some(encode(&receipt));
                ledger.origin = origin.or(ledger.origin);
                ledger.updated = now;
            }
            Ok(())
        };
        let target = self.handle(Owner::Receipt(attempt.key));
        self.source.change(&target, None, Purpose::Turn, &mut edit).map(drop)
    }
}

fn blank(attempt: &Attempt) -> Receipt {
    Receipt { request: attempt.request, lease: None, generated: Vec::new(), answer: None }
}
