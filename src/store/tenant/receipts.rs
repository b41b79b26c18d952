//! The receipts of idempotency keys. `format::receipt` says what they hold.

use std::sync::Arc;
use std::time::Duration;

use super::TenantStore;
use super::attempt::{Attempt, outcome_of};
use crate::domain::{ConversationId, Error, ErrorKind, Result};
use crate::store::disk::Purpose;
use crate::store::format::{Marker, Receipt, decode, encode};
use crate::store::policy::eviction::KEY_LIFE;
use crate::store::policy::naming::Edit;

pub enum Claim {
    /// The first call's reply.
    Answered(Vec<u8>),
    /// What the first call generated, and the number that its turn got.
    Generated(Vec<u8>, u32),
    /// Another replica has this lease on the key.
    Busy(Option<(u64, u32)>),
    Ours,
}

fn receipt(edit: &Edit) -> Result<Option<Receipt>> {
    let fresh = edit
        .ledger
        .extra
        .document
        .as_ref()
        .filter(|_| edit.ledger.updated.after(KEY_LIFE) > edit.now);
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
        let seen = self
            .source
            .conversations()
            .view(&self.latest(&ConversationId::of_key(attempt.key))?, receipt)?;
        if let Some(seen) = &seen {
            if seen.request != attempt.request {
                return Err(key_reused());
            } else if let Some(answer) = &seen.answer {
                return Ok(Claim::Answered(answer.to_vec()));
            }
            for (id, target, generated) in &seen.generated {
                let Some(target) = target else {
                    return Ok(Claim::Generated(generated.to_vec(), 0));
                };
                if let Some(marker) = self.marker(attempt, target)?.filter(|it| it.attempt == *id) {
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

    pub(super) fn marker(
        &self,
        attempt: &Attempt,
        conversation: &ConversationId,
    ) -> Result<Option<Marker>> {
        self.source
            .conversations()
            .view(&self.latest(conversation)?, |edit| Ok(attempt.marker(edit)))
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

    /// To be called before what was generated is recorded in `target`.
    pub fn keep_generated(
        &self,
        attempt: &Attempt,
        target: Option<&ConversationId>,
        generated: &[u8],
    ) -> Result<()> {
        let _open = self.disk().enter()?;
        self.edit_receipt(attempt, |receipt| {
            let entry = (attempt.id, target.cloned(), generated.to_vec().into());
            receipt.get_or_insert_with(|| blank(attempt)).generated.push(entry);
        })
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
        let hidden = self.conversation(&ConversationId::of_key(attempt.key));
        let change = &mut |edit: &mut Edit| {
            let mut receipt = receipt(edit)?;
            change(&mut receipt);
            if let Some(receipt) = receipt {
                edit.ledger.extra.document = Some(encode(&receipt).into());
                edit.ledger.origin = attempt
                    .target
                    .get()
                    .map(|id| self.scope.conversation(id))
                    .or(edit.ledger.origin);
                edit.ledger.updated = edit.now;
            }
            Ok(())
        };
        self.source.change(&hidden, None, Purpose::Turn, change).map(drop)
    }
}

fn blank(attempt: &Attempt) -> Receipt {
    Receipt { request: attempt.request, lease: None, generated: Vec::new(), answer: None }
}
