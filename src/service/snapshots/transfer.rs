//! Imports and exports. Each holds a thread at its client's pace, so they have a bound of their own.

use std::io::{self, BufWriter};

use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::stream::{self, BoxStream};
use tokio::io::AsyncRead;
use tokio_util::io::{ReaderStream, SyncIoBridge};

use super::catalog::Snapshots;
use crate::domain::{Choice, ConversationId, ErrorKind, Result};
use crate::service::joined;
use crate::service::room::Place;
use crate::store::{Contents, Imported, TenantStore};

const EXPORT_BUFFER: usize = 1 << 20;

impl Snapshots {
    fn begin_transfer(&self) -> Result<Place> {
        let room = &self.service.transfers;
        let full = format!("{} imports and exports are in progress; retry", room.capacity);
        room.enter(&self.tenant, false).ok_or_else(|| ErrorKind::Overloaded.because(full))
    }

    pub async fn export(
        &self,
        conversation: ConversationId,
        choice: Choice,
        contents: Contents,
    ) -> Result<BoxStream<'static, Result<Bytes>>> {
        let place = self.begin_transfer()?;
        // One turn is asked for because of its state, so that is computed again if it is lost.
        let mut _pinned = None;
        if contents == Contents::Whole && !choice.is_empty() {
            let (id, choice) = (conversation.clone(), choice.clone());
            let tip = self.in_store(move |store| store.tip(&id, &choice)).await?;
            _pinned = Some(self.make_whole(&conversation, tip).await?);
        }
        let export =
            self.in_store(move |store| store.export(&conversation, &choice, contents)).await?;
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
        rebuild: Option<bool>,
        body: impl AsyncRead + Send + Unpin + 'static,
    ) -> Result<Imported> {
        let rebuild = rebuild.unwrap_or(self.service.config.rebuild_stale_state);
        let place = self.begin_transfer()?;
        let (model, mut body) = (self.service.model().clone(), SyncIoBridge::new(body));
        let import = move |store: TenantStore| {
            let _place = place;
            store.import(conversation.as_ref(), &mut body, &|state, has_pieces| {
                model.accept_import(state, has_pieces, rebuild)
            })
        };
        self.in_store(import).await
    }
}
