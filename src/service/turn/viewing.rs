//! Gives a job the encoding of each picture as it comes to it: a stored one, or else the encoder's.
//! The job's state then keeps them all.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::plan::{Keep, Work};
use super::run::Run;
use crate::domain::{
    Digest, Encoding, Error, ErrorKind, Picture, Piece, PieceRef, Result, is_picture_token,
};
use crate::service::blocking;
use crate::service::builtin::Worker;
use crate::service::gallery::{Sighting, Tokenised, count_rows};
use crate::service::reuse::encoding_key;
use crate::service::tokenizer::blind;
use crate::store::{HeldPieces, PinnedState, TenantStore};

/// It must fit a frame to the worker.
const MAX_ENCODING_BYTES: usize = 384 << 20;
/// Of the states that have an encoding, the newest few are tried.
const STATES_TRIED: usize = 4;

#[derive(Default)]
pub struct Viewing {
    /// The pictures that the job has yet to read, in order.
    unread: VecDeque<Sighting>,
    /// These maps go by a picture's key.
    stored: HashMap<Digest, Stored>,
    /// The encodings of pictures that come again later in the prompt.
    repeated: HashMap<Digest, Arc<Vec<u8>>>,
    row_bytes: usize,
    /// For the job's state.
    pub encodings: Vec<Encoding>,
    held: Vec<HeldPieces>,
    pub effort: Effort,
}

#[derive(Clone, Copy, Default)]
pub struct Effort {
    /// The pictures that went through the encoder.
    pub encoded: u32,
    /// How long the job waited for encodings.
    pub waited: Duration,
}

#[derive(Clone)]
struct Stored {
    store: TenantStore,
    state: PinnedState,
    piece: PieceRef,
}

/// One picture's encoding, on its way to the job.
pub struct Fetched {
    key: Digest,
    bytes: Arc<Vec<u8>>,
    /// The bytes of the rows that the job's slot had from the start.
    skipped: usize,
    held: Option<(PieceRef, HeldPieces)>,
    effort: Effort,
}

impl Viewing {
    /// Refuses the request if a picture that it has to compute is absent or broken.
    pub async fn new(run: &Run, worker: &Worker, may_reuse: bool) -> Result<Self> {
        let (tokens, gallery) = (&run.prompt.tokens, &run.prompt.gallery);
        let start = run.resumption.at() as usize;
        let projector = run.ticket.service.model().projector;
        if run.intent.work == Work::Load || count_rows(tokens) == 0 {
            return Ok(Self::default());
        }
        if !gallery.covers(tokens, start) || tokens.last().copied().is_some_and(is_picture_token) {
            let partial = ErrorKind::Incompatible.because(
                "the state ends inside a picture, or has one that another projector read; send the \
                 messages again",
            );
            return Err(projector.map_or_else(blind, |_| partial));
        }
        let mut sightings = gallery.sightings(tokens);
        let base = run.resumption.from.as_ref().and_then(|(base, _)| base.pinned.clone());
        let mut encodings = base.as_ref().map_or(Vec::new(), |base| base.encodings.clone());
        encodings.retain(|encoding| sightings.iter().any(|it| it.of.key == encoding.key));
        sightings.retain(|it| {
            count_rows(&tokens[it.range.start.max(start)..it.range.end.max(start)]) > 0
        });

        let mut viewing = Self {
            unread: sightings.into(),
            row_bytes: projector.map_or(0, |projector| projector.row_bytes),
            encodings,
            ..Self::default()
        };
        if let Some(store) = run.ticket.store().ok().filter(|_| may_reuse) {
            let (unread, salt) = (viewing.unread.clone(), run.intent.settings.salt);
            let row_bytes = viewing.row_bytes;
            let find = move |Sighting { of, .. }| {
                Some((of.key, Stored::find(&store, base.as_ref(), &of, row_bytes, salt)?))
            };
            viewing.stored =
                blocking(move || Ok(unread.into_iter().filter_map(find).collect())).await?;
        }
        viewing.check(run, worker).await.map(|()| viewing)
    }

    /// Decodes all that has no encoding yet, so that a broken file is refused before any work.
    async fn check(&self, run: &Run, worker: &Worker) -> Result<()> {
        let mut checked = Vec::from_iter(self.stored.keys().copied());
        for Sighting { of, .. } in &self.unread {
            if checked.contains(&of.key) {
                continue;
            }
            checked.push(of.key);
            let outcome = match count_rows(&of.tokens) * self.row_bytes {
                ..=MAX_ENCODING_BYTES => worker.check_picture(of.picture.clone()).await,
                _ => Err(ErrorKind::TooLarge.because(format!(
                    "its encoding would be over {} MiB; scale it down",
                    MAX_ENCODING_BYTES >> 20
                ))),
            };
            outcome.map_err(|error| about(run, &of.picture, error))?;
        }
        Ok(())
    }

    /// For the picture that the job has come to, at `position`. Dropping it stops the encoder.
    pub fn fetch(
        &mut self,
        run: &Run,
        worker: Arc<Worker>,
        position: u32,
    ) -> impl Future<Output = Result<Fetched>> + use<> {
        let Sighting { range, of } =
            self.unread.pop_front().expect("the gallery covers the prompt");
        let skipped =
            count_rows(&run.prompt.tokens[range.start..position as usize]) * self.row_bytes;
        let repeated = self.repeated.remove(&of.key);
        let stored = self.stored.remove(&of.key);
        let is_new = repeated.is_none() && run.intent.commit.keep != Keep::Nothing;
        let destination = run.destination().filter(|_| is_new);
        let began = Instant::now();
        async move {
            let known = match repeated {
                Some(bytes) => Some(bytes),
                None => blocking(move || Ok(stored.and_then(Stored::read))).await?,
            };
            let encoded = u32::from(known.is_none());
            let bytes = match known {
                Some(bytes) => bytes,
                None => Arc::new(worker.encode(&of.picture).await?),
            };
            let own = bytes.clone();
            // Without room for it, the state does without.
            let hold = move || {
                let to = destination?;
                let piece = Piece::new(own.to_vec());
                let reference = piece.reference();
                Some((reference, to.store.hold(vec![piece], to.room.is_none(), &to.arrival).ok()?))
            };
            let held = blocking(move || Ok(hold())).await?;
            let effort = Effort { encoded, waited: began.elapsed() };
            Ok(Fetched { key: of.key, bytes, skipped, held, effort })
        }
    }

    /// Gives what the job is to be shown.
    pub fn take(&mut self, Fetched { key, bytes, skipped, held, effort }: Fetched) -> Vec<u8> {
        self.effort.encoded += effort.encoded;
        self.effort.waited += effort.waited;
        if let Some((piece, held)) = held {
            self.encodings.retain(|encoding| encoding.key != key);
            self.encodings.push(Encoding { key, piece });
            self.held.push(held);
        }
        if self.unread.iter().any(|sighting| sighting.of.key == key) {
            self.repeated.insert(key, bytes.clone());
        }
        Arc::unwrap_or_clone(bytes).split_off(skipped)
    }
}

impl Stored {
    /// An imported state has no keys, so its encodings serve only a job that starts from it. This blocks.
    fn find(
        store: &TenantStore,
        base: Option<&PinnedState>,
        wanted: &Tokenised,
        row_bytes: usize,
        salt: Option<Digest>,
    ) -> Option<Self> {
        let bytes = (count_rows(&wanted.tokens) * row_bytes) as u64;
        let found = store.find(encoding_key(wanted.key, salt), STATES_TRIED).unwrap_or_default();
        let found = found.into_iter().filter_map(|id| store.pin(id).ok());
        base.cloned().into_iter().chain(found).find_map(|state| {
            let fits = |it: &&Encoding| it.key == wanted.key && it.piece.bytes == bytes;
            let piece = state.encodings.iter().find(fits)?.piece;
            Some(Self { store: store.clone(), state, piece })
        })
    }

    /// This blocks.
    fn read(self) -> Option<Arc<Vec<u8>>> {
        let bytes = Mutex::new(Vec::new());
        let read =
            self.store.read(&self.state, &[self.piece], &|_, it| it.clone_into(&mut bytes.lock()));
        read.inspect_err(|error| tracing::warn!(%error, "a picture is encoded again")).ok()?;
        Some(Arc::new(bytes.into_inner()))
    }
}

/// Says which picture an error is about.
fn about(run: &Run, picture: &Picture, error: Error) -> Error {
    let before = match &run.prompt.chat {
        Some(chat) => chat.pictures().take_while(|other| *other != picture).count(),
        None => run.prompt.gallery.pictures.iter().take_while(|other| *other != picture).count(),
    };
    let Picture { media_type, width, height, .. } = picture;
    error.kind.because(format!(
        "picture {} of the conversation ({media_type}, {width} by {height}): {error}",
        before + 1
    ))
}
