//! Export. It has in memory one state, and one piece of it, at a time.

use std::collections::HashSet;
use std::io::Write;

use parking_lot::Mutex;

use super::select::unknown;
use super::{TenantStore, evicted};

use crate::domain::{Choice, ConversationId, Result, StateId};

use crate::store::format::archive::{Frame, Name, unwritable, write_frame};
use crate::store::format::{Manifest, Record, preamble_of};
use crate::store::policy::naming::Edit;
use crate::store::state::PinnedState;

pub struct Export {
    store: TenantStore,
    conversation: ConversationId,
    records: Vec<Record>,
    head: Option<PinnedState>,
    /// The one snapshot's state, if there is a selector.
    chosen: Option<PinnedState>,
}

impl TenantStore {
    /// One snapshot, or with no selector all of them and the head.
    pub fn export(&self, conversation: &ConversationId, choice: &Choice) -> Result<Export> {
        let _open = self.disk().enter()?;
        let (records, head, chosen) = if !choice.is_empty() {
            let (record, pinned) = self.select_and_pin(conversation, choice)?;
            (vec![record], None, Some(pinned))
        } else {
            let target = self.latest(conversation)?;
            let head = self.source.conversations().view(&target, |edit| self.head_of(edit))?;
            let records = self.records(conversation, None, usize::MAX)?;
            // A file names only whole states. An automatic turn that is text only is in the head's text.
            let described =
                self.describe_all(conversation, records.clone())?.into_iter().zip(records);
            let whole =
                described.filter(|(it, record)| it.tier.is_some() || !record.is_automatic());
            (whole.map(|(_, record)| record).collect(), head, None)
        };
        if records.is_empty() && head.is_none() {
            return Err(unknown(conversation, choice));
        }
        Ok(Export {
            store: self.clone(),
            conversation: conversation.clone(),
            records,
            head,
            chosen,
        })
    }

    fn pin_named(&self, conversation: &ConversationId, id: StateId) -> Result<PinnedState> {
        let _open = self.disk().enter()?;
        let named = |edit: &Edit| self.named(edit, id);
        Some(self.source.conversations().view(&self.conversation(conversation), named)?)
            .filter(|it| !it.is_text_only())
            .ok_or_else(evicted)
    }
}

impl Export {
    pub fn write_to(self, to: &mut dyn Write) -> Result<()> {
        let version = if self.records.iter().any(|it| it.metadata.is_some()) { 2 } else { 1 };
        to.write_all(&preamble_of(version)).map_err(unwritable)?;
        write_frame(to, &Frame::Begin(self.conversation.clone()))?;
        let (mut states, mut pieces) = (HashSet::new(), HashSet::new());
        let head = self.head.as_ref().map(|head| head.id);
        // Names first: a head can have lost its pieces while a name for the same state keeps them.
        let named = self.records.iter().map(|record| (record.state, self.chosen.clone()));
        for (id, pinned) in named.chain(self.head.iter().map(|head| (head.id, Some(head.clone()))))
        {
            if !states.insert(id) {
                continue;
            }
            let pinned = pinned.map_or_else(|| self.store.pin_named(&self.conversation, id), Ok)?;
            write_frame(
                to,
                &Frame::State(Box::new(Manifest::whole(&pinned)), !pinned.is_text_only()),
            )?;
            let buffer = Mutex::new(Vec::new());
            for piece in
                pinned.pieces().filter(|piece| !pinned.is_text_only() && pieces.insert(piece.id))
            {
                self.store
                    .read(&pinned, &[piece], &|_, bytes| bytes.clone_into(&mut buffer.lock()))?;
                to.write_all(&buffer.lock()).map_err(unwritable)?;
            }
        }
        let names = self.records.len() as u64;
        for Record { selector, state, label, parent, created, expires, metadata, .. } in
            self.records
        {
            write_frame(
                to,
                &Frame::Name(Name { selector, state, label, parent, created, expires, metadata }),
            )?;
        }
        write_frame(to, &Frame::End { head, names })?;
        to.flush().map_err(unwritable)
    }
}
