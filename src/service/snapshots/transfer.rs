//! Imports and exports. Each holds a thread at its client's pace, so they have a bound of their own.

use std::io::{self, BufWriter};

use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::stream::{self, BoxStream};
use tokio::io::AsyncRead;
use tokio_util::io::{ReaderStream, SyncIoBridge};

use super::catalog::Snapshots;
use crate::domain::{Choice, ConversationId, ErrorKind, Result, Selector, Snapshot};
use crate::service::joined;
use crate::service::room::Place;
use crate::store::{PinnedState, TenantStore};

const EXPORT_BUFFER: usize = 1 << 20;

impl Snapshots {
    fn begin_transfer(&self) -> Result<Place> {
        let room = &self.service.transfers;
        let full = format!("{} imports and exports are in progress; retry", room.capacity);
        room.enter(&self.tenant, false).ok_or_else(|| ErrorKind::Overloaded.because(full))
    }

    /// The snapshots that an export cannot do without: the one that it asks for, or every branch.
    async fn repair_for_export(
        &self,
        conversation: &ConversationId,
        choice: Choice,
    ) -> Result<Option<PinnedState>> {
        if !choice.is_empty() {
            return self.make_whole(conversation, choice).await.map(Some);
        }
        for snapshot in self.list(conversation.clone(), usize::MAX, None).await?.items {
            if snapshot.tier.is_none() && matches!(snapshot.selector, Selector::Branch(_)) {
                self.make_whole(conversation, snapshot.selector.into()).await?;
            }
        }
        Ok(None)
    }

    pub async fn export(
        &self,
        conversation: ConversationId,
        choice: Choice,
    ) -> Result<BoxStream<'static, Result<Bytes>>> {
        let place = self.begin_transfer()?;
        let _whole = self.repair_for_export(&conversation, choice.clone()).await?;
        let export = self.in_store(move |store| store.export(&conversation, &choice)).await?;
        let (reader, writer) = tokio::io::duplex(EXPORT_BUFFER);
        let broken = |error: io::Error| {
            ErrorKind::Unavailable.because(format!("the export was cut short: {error}"))
        };
        let mut writer = BufWriter::new(SyncIoBridge::new(writer));
        let writing = tokio::task::spawn_blocking(move || {
            let _place = place;
            export.write_to(&mut writer)?;
            io::Write::flush(&mut writer).map_err(broken)
        });
        // A failure half-way ends the stream with an error, so the file cannot pass for whole.
        let verdict =
            stream::once(joined(writing)).filter_map(async |outcome| outcome.err().map(Err));
        let chunks = ReaderStream::with_capacity(reader, EXPORT_BUFFER)
            .map(move |chunk| chunk.map_err(broken));
        Ok(chunks.chain(verdict).boxed())
    }

    pub async fn import(
        &self,
        conversation: Option<ConversationId>,
        body: impl AsyncRead + Send + Unpin + 'static,
    ) -> Result<Vec<Snapshot>> {
        let place = self.begin_transfer()?;
        let (model, mut body) = (self.service.model().clone(), SyncIoBridge::new(body));
        let import = move |store: TenantStore| {
            let _place = place;
            store.import(conversation.as_ref(), &mut body, &|state| model.accept_import(state))
        };
        self.in_store(import).await
    }
}
