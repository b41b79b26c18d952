//! The snapshot operations that need no slot: they go to the store, off the async threads.

use std::io::{self, BufWriter};

use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::stream::{self, BoxStream};
use tokio::io::AsyncRead;
use tokio_util::io::{ReaderStream, SyncIoBridge};

use super::{Service, blocking};
use crate::domain::{
    BranchName, ConversationId, ErrorKind, RequestId, Result, Selector, Snapshot, StateId, Tenant,
    Tier, Token, Usage,
};
use crate::store::{ConversationSummary, Deleted, Page, PinnedState, TenantStore, Verified};

const EXPORT_BUFFER: usize = 1 << 20;

pub struct Stats {
    pub usage: Usage,
    pub resident_slots: u32,
    pub slots: u32,
}

impl Service {
    pub(super) async fn on_shelf<T: Send + 'static>(
        &self,
        tenant: &Tenant,
        work: impl FnOnce(TenantStore) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let shelf = self.shelf(tenant)?;
        blocking(move || work(shelf)).await
    }

    /// The store does not know what the slots hold.
    fn locate(&self, tenant: &Tenant, snapshots: &mut [Snapshot]) {
        let residents = self.0.builtin.worker().slots.residents(tenant);
        for snapshot in snapshots {
            if residents.iter().any(|state| state.id == snapshot.state) {
                snapshot.tier = Tier::Resident;
            }
        }
    }

    pub(super) async fn snapshot_held(
        &self,
        tenant: &Tenant,
        conversation: ConversationId,
        selector: Option<Selector>,
    ) -> Result<(Snapshot, PinnedState)> {
        self.on_shelf(tenant, move |shelf| shelf.snapshot(&conversation, selector.as_ref())).await
    }

    /// A record, and every token of its state.
    pub async fn snapshot(
        &self,
        tenant: &Tenant,
        conversation: ConversationId,
        selector: Option<Selector>,
    ) -> Result<(Snapshot, Vec<Token>)> {
        let (mut snapshot, held) = self.snapshot_held(tenant, conversation, selector).await?;
        self.locate(tenant, std::slice::from_mut(&mut snapshot));
        Ok((snapshot, held.transcript.tokens.clone()))
    }

    pub async fn snapshots(
        &self,
        tenant: &Tenant,
        conversation: ConversationId,
        limit: usize,
        cursor: Option<String>,
    ) -> Result<Page<Snapshot>> {
        let mut page = self
            .on_shelf(tenant, move |shelf| shelf.snapshots(&conversation, limit, cursor.as_deref()))
            .await?;
        self.locate(tenant, &mut page.items);
        Ok(page)
    }

    pub async fn conversations(
        &self,
        tenant: &Tenant,
        limit: usize,
        cursor: Option<String>,
    ) -> Result<Page<ConversationSummary>> {
        self.on_shelf(tenant, move |shelf| shelf.conversations(limit, cursor.as_deref())).await
    }

    pub async fn fork(
        &self,
        tenant: &Tenant,
        from: ConversationId,
        selector: Option<Selector>,
        to: ConversationId,
        branch: Option<BranchName>,
    ) -> Result<Snapshot> {
        self.on_shelf(tenant, move |shelf| {
            shelf.fork(&from, selector.as_ref(), &to, branch.as_ref())
        })
        .await
    }

    pub async fn delete_snapshot(
        &self,
        tenant: &Tenant,
        conversation: ConversationId,
        selector: Selector,
        if_state: Option<StateId>,
    ) -> Result<()> {
        self.delete(tenant, move |shelf| shelf.delete_snapshot(&conversation, &selector, if_state))
            .await
    }

    pub async fn delete_conversation(
        &self,
        tenant: &Tenant,
        conversation: ConversationId,
    ) -> Result<Deleted> {
        self.0.ledger.deleting(tenant, &conversation);
        self.delete(tenant, move |shelf| shelf.delete_conversation(&conversation)).await
    }

    /// Deletes from the store, and then from the slots whatever the store no longer has.
    async fn delete<T: Send + 'static>(
        &self,
        tenant: &Tenant,
        delete: impl FnOnce(&TenantStore) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (slots, owner) = (self.0.builtin.worker().slots.clone(), tenant.clone());
        self.on_shelf(tenant, move |shelf| {
            let deleted = delete(&shelf)?;
            let mut gone = slots.residents(&owner);
            gone.retain(|state| shelf.pin(state.id).is_err());
            slots.forget(|resident| {
                resident.tenant == owner && gone.iter().any(|state| state.id == resident.state.id)
            });
            Ok(deleted)
        })
        .await
    }

    pub(super) async fn response(&self, tenant: &Tenant, id: &RequestId) -> Result<PinnedState> {
        let conversation = ConversationId::of_response(id);
        self.on_shelf(tenant, move |shelf| shelf.head(&conversation)).await?.ok_or_else(|| {
            let id = id.as_str();
            ErrorKind::NotFound.because(format!(
                "no response {id:?} is stored; it was deleted, expired or never stored"
            ))
        })
    }

    pub async fn delete_response(&self, tenant: &Tenant, id: &RequestId) -> Result<()> {
        self.response(tenant, id).await?;
        self.delete_conversation(tenant, ConversationId::of_response(id)).await.map(drop)
    }

    pub async fn export(
        &self,
        tenant: &Tenant,
        conversation: ConversationId,
        selector: Option<Selector>,
    ) -> Result<BoxStream<'static, Result<Bytes>>> {
        let export = self
            .on_shelf(tenant, move |shelf| shelf.export(&conversation, selector.as_ref()))
            .await?;
        let (reader, writer) = tokio::io::duplex(EXPORT_BUFFER);
        let broken = |error: io::Error| {
            ErrorKind::Unavailable.because(format!("the export was cut short: {error}"))
        };
        let mut writer = BufWriter::new(SyncIoBridge::new(writer));
        let writing = tokio::task::spawn_blocking(move || {
            export.write_to(&mut writer)?;
            io::Write::flush(&mut writer).map_err(broken)
        });
        // A failure half-way ends the stream with an error, so the file cannot pass for whole.
        let verdict =
            stream::once(super::joined(writing)).filter_map(async |outcome| outcome.err().map(Err));
        let chunks = ReaderStream::with_capacity(reader, EXPORT_BUFFER)
            .map(move |chunk| chunk.map_err(broken));
        Ok(chunks.chain(verdict).boxed())
    }

    pub async fn import(
        &self,
        tenant: &Tenant,
        conversation: Option<ConversationId>,
        body: impl AsyncRead + Send + Unpin + 'static,
    ) -> Result<Vec<Snapshot>> {
        let (model, mut body) = (self.0.model.clone(), SyncIoBridge::new(body));
        let import = move |shelf: TenantStore| {
            shelf.import(conversation.as_ref(), &mut body, &|state| model.accept_import(state))
        };
        self.on_shelf(tenant, import).await
    }

    pub async fn verify(
        &self,
        tenant: &Tenant,
        conversation: Option<ConversationId>,
    ) -> Result<Verified> {
        self.on_shelf(tenant, move |shelf| shelf.verify(conversation.as_ref())).await
    }

    pub async fn stats(
        &self,
        tenant: &Tenant,
        conversation: Option<ConversationId>,
    ) -> Result<Stats> {
        let mut residents = self.0.builtin.worker().slots.residents(tenant);
        residents.retain(|state| conversation.is_none() || state.owner == conversation);
        let usage = self.on_shelf(tenant, move |shelf| shelf.usage(conversation.as_ref())).await?;
        Ok(Stats { usage, resident_slots: residents.len() as u32, slots: self.0.slots })
    }
}
