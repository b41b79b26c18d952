//! Import. It trusts nothing in the file, and names nothing until the last frame has passed.

use std::collections::HashMap;
use std::io::Read;
use std::sync::Arc;

use super::TenantStore;
use crate::domain::{
    Checkpoint, ConversationId, Error, ErrorKind, MAX_METADATA_BYTES, PieceId, Result, Selector,
    Snapshot, State, StateBody, StateId, Timestamp, parse_json,
};
use crate::store::cache::Ancestors;
use crate::store::disk::{Commit, Purpose};
use crate::store::format::archive::{Frame, Name, invalid, read_bytes, read_frame, unreadable};
use crate::store::format::{Flaw, Key, Record, StoredSelector, check_preamble, preamble};
use crate::store::locks::Pin;
use crate::store::policy::naming::{head_at, record_of};
use crate::store::state::PinnedState;

const MAX_PIECE_BYTES: u64 = 4 << 30;
const MAX_STATES: usize = 200_000;
const MAX_PIECES: usize = 1 << 20;
/// Pieces are written in batches of this size.
const BATCH_BYTES: usize = 8 << 20;

impl TenantStore {
    /// Adds an exported file's snapshots, under its own conversation's name unless one is given.
    /// `accept` sees each state before any of its pieces is read.
    pub fn import(
        &self,
        conversation: Option<&ConversationId>,
        from: &mut dyn Read,
        accept: &dyn Fn(&StateBody) -> Result<()>,
    ) -> Result<Vec<Snapshot>> {
        let mut start = preamble();
        from.read_exact(&mut start).map_err(unreadable)?;
        check_preamble(&start).map_err(|flaw| match flaw {
            Flaw::Version(_) => flaw.about("the imported file"),
            _ => invalid("it does not start with snapserve's magic number"),
        })?;
        let Frame::Begin(source) = read_frame(from)? else {
            return Err(invalid("it has no start"));
        };
        let source: ConversationId = source.as_str().parse()?;
        let mut import = Import {
            store: self,
            conversation: conversation.unwrap_or(&source).clone(),
            source,
            states: HashMap::new(),
            pieces: HashMap::new(),
            pins: Vec::new(),
            added: Vec::new(),
        };
        let outcome = import.run(from, accept);
        // Whatever has no name by now is of no use.
        let Import { pins, added, .. } = import;
        drop(pins);
        let _open = self.disk().enter()?;

        if let Err(error) = self.source.cache().scrub(added, Ancestors::Stay) {
            tracing::warn!(%error, "an import's leftovers stay until they are evicted");
        }
        outcome
    }
}

struct Import<'a> {
    store: &'a TenantStore,
    source: ConversationId,
    conversation: ConversationId,
    /// By its id in the file, each state's record here; and its text, if it came without pieces.
    states: HashMap<StateId, (Record, Option<PinnedState>)>,
    pieces: HashMap<PieceId, u64>,
    pins: Vec<(Pin, Pin)>,
    added: Vec<Key>,
}

impl Import<'_> {
    fn run(
        &mut self,
        from: &mut dyn Read,
        accept: &dyn Fn(&StateBody) -> Result<()>,
    ) -> Result<Vec<Snapshot>> {
        let mut records: Vec<Record> = Vec::new();
        let mut saw_text_only = false;
        let head = loop {
            match read_frame(from)? {
                Frame::State(manifest, whole) if self.states.len() < MAX_STATES => {
                    let state = manifest.into_foreign_state().map_err(|flaw| match flaw {
                        Flaw::Damaged(how) => invalid(&format!("a state is refused ({how})")),
                        _ => invalid("a state is not whole"),
                    })?;
                    let whole = whole && !state.lacks_pieces();
                    if !whole && std::mem::replace(&mut saw_text_only, true) {
                        return Err(invalid("more than one state lacks its pieces"));
                    }
                    check_structure(&state).map_err(invalid)?;
                    accept(&state)?;
                    self.add_state(state, whole, from)?;
                }
                Frame::Name(name) if records.len() < MAX_STATES => {
                    if records.last().is_some_and(|last| last.selector >= name.selector) {
                        return Err(invalid("its names are out of order"));
                    }
                    records.push(self.record(name)?);
                }
                Frame::End { head, names } if names == records.len() as u64 => break head,
                Frame::State(..) | Frame::Name(_) => {
                    return Err(ErrorKind::TooLarge.because(format!(
                        "the imported file has more than {MAX_STATES} snapshots; export them singly"
                    )));
                }
                Frame::Begin(_) | Frame::End { .. } => {
                    return Err(invalid("frames are out of place"));
                }
            }
        };
        if from.read(&mut [0]).map_err(unreadable)? > 0 {
            return Err(invalid("bytes follow its end"));
        }
        let head = head.map(|id| self.states.get(&id).ok_or_else(|| invalid("its head is absent")));
        let (head, text) = match head.transpose()? {
            Some((record, text)) => (Some(record), text.as_ref()),
            None => (
                records
                    .iter()
                    .rfind(|it| matches!(it.selector, StoredSelector::Turn(_)))
                    .or(records.last()),
                None,
            ),
        };
        let mut head = head_at(head.ok_or_else(|| invalid("it holds no snapshot"))?);
        head.text_only = text.is_some();

        let store = self.store;
        let _open = store.disk().enter()?;
        let (listed, _) = store.change(&self.conversation, text, |edit| {
            let mut listed = Vec::new();
            for record in &records {
                let same = |it: &Record| (it.created, it.tokens_hash, it.size_bytes);
                listed.push(match edit.get(&record.selector)? {
                    Some(there) if same(&there) == same(record) => there,
                    Some(_) => return Err(clash(&self.conversation, &record.selector)),
                    None => {
                        edit.ledger.insert(record.clone(), edit.pages).map(|()| record.clone())?
                    }
                });
            }
            edit.ledger.head.get_or_insert_with(|| head.clone());
            Ok(listed)
        })?;
        store.describe_all(&self.conversation, listed)
    }

    fn add_state(&mut self, mut state: State, whole: bool, from: &mut dyn Read) -> Result<()> {
        let (disk, scope, id) = (self.store.disk(), self.store.scope, state.id);
        state.body.owner = Some(self.conversation.clone());
        state.body.confined = true;
        state.body.keys.clear();
        let state = Arc::new(State::new(state.body, None));
        let key = scope.state(state.id);
        let pinned = disk.in_use().pin(scope, state);
        let record = record_of(StoredSelector::Turn(0), &pinned, Timestamp(0));
        if !whole {
            self.states.insert(id, (record, Some(pinned.text_only())));
            return Ok(());
        }
        let mut batch = Commit::new(scope, Purpose::Foreground, Vec::new());
        let write = |batch: &mut Commit| {
            disk.enter().and_then(|_open| self.store.source.cache().commit(batch))
        };
        let mut fresh = Vec::new();
        for piece in pinned.pieces() {
            match self.pieces.insert(piece.id, piece.bytes) {
                Some(bytes) if bytes == piece.bytes => continue,
                Some(_) => return Err(invalid("a piece has two sizes")),
                None if self.pieces.len() > MAX_PIECES => {
                    return Err(invalid("it has too many pieces"));
                }
                None => {}
            }
            let bytes = read_bytes(from, piece.bytes)?;
            if PieceId::from(blake3::hash(&bytes)) != piece.id {
                return Err(invalid("a piece does not match its hash"));
            }
            fresh.push(scope.piece(piece.id));
            batch.pieces.insert(scope.piece(piece.id), Arc::new(bytes));
            if batch.pieces.values().map(|bytes| bytes.len()).sum::<usize>() >= BATCH_BYTES {
                write(&mut batch)?;
                batch.pieces.clear();
            }
        }
        self.pins.push((disk.in_use().files().pin(fresh), disk.in_use().intend(&pinned)?));
        if disk.enter().and_then(|_open| disk.index().state(key))?.is_none() {
            self.added.push(key);
        }
        batch.states.push(pinned);
        write(&mut batch)?;
        self.states.insert(id, (record, None));
        Ok(())
    }

    fn record(&self, name: Name) -> Result<Record> {
        let Some((record, None)) = self.states.get(&name.state) else {
            return Err(invalid("a name has no state"));
        };
        if [&name.label, &name.parent].into_iter().flatten().any(|text| text.len() > 1024) {
            return Err(invalid("a label is too long"));
        }
        // A default id starts with its conversation's name, which may differ here.
        let parent = name.parent.map(|parent| match parent.strip_prefix(self.source.as_str()) {
            Some(rest) if rest.starts_with("-t") || rest.starts_with("-b-") => {
                format!("{}{rest}", self.conversation)
            }
            _ => parent,
        });
        let Name { selector, label, created, expires, metadata, .. } = name;
        let is_object = |json: &String| {
            json.len() <= MAX_METADATA_BYTES
                && matches!(parse_json(json), Ok(serde_json::Value::Object(_)))
        };
        if !metadata.iter().all(is_object) {
            return Err(invalid("a save's metadata is not a short JSON object"));
        }
        Ok(Record {
            selector,
            label,
            parent,
            saved: true,
            created,
            expires,
            metadata,
            ..record.clone()
        })
    }
}

/// What the engine relies on, whatever the model.
fn check_structure(state: &StateBody) -> Result<(), &'static str> {
    let tokens = state.transcript.tokens.len() as u64;
    let covers = |ends: Vec<u32>| {
        ends.is_sorted_by(|a, b| a < b)
            && ends.first().is_none_or(|&first| first > 0)
            && ends.last().is_none_or(|&last| last == state.evaluated)
    };
    // A restore from a checkpoint takes the spans before it whole.
    let ends_a_span =
        |at: &Checkpoint| state.spans.binary_search_by_key(&at.at, |span| span.end).is_ok();
    let replies = state.transcript.replies.iter().flat_map(|reply| [reply.start, reply.end]);
    let names = [&state.model_name, &state.fingerprint.layout, &state.fingerprint.cache_type];
    let sampling = state.sampling;
    let numbers = [
        sampling.temperature,
        sampling.top_p,
        sampling.min_p,
        sampling.frequency_penalty,
        sampling.presence_penalty,
        sampling.repetition_penalty,
    ];
    let checks = [
        (u64::from(state.evaluated) < tokens, "a state has evaluated more tokens than it may"),
        (
            covers(state.spans.iter().map(|span| span.end).collect()),
            "a state's spans are out of order",
        ),
        (
            covers(state.checkpoints.iter().map(|checkpoint| checkpoint.at).collect()),
            "a state's checkpoints are out of order",
        ),
        (
            state.spans.is_empty() || state.checkpoints.iter().all(ends_a_span),
            "a state has a checkpoint inside a span",
        ),
        (state.evaluated == 0 || state.pieces().next().is_some(), "a state has no pieces"),
        (state.pieces().all(|piece| piece.bytes <= MAX_PIECE_BYTES), "a piece is too large"),
        (replies.map(u64::from).chain([tokens]).is_sorted(), "a state's replies are out of range"),
        (names.iter().all(|name| name.len() <= 4096), "a model's name is too long"),
        (numbers.iter().all(|number| number.is_finite()), "a sampling setting is not a number"),
    ];
    checks.into_iter().find(|(holds, _)| !holds).map_or(Ok(()), |(_, problem)| Err(problem))
}

fn clash(conversation: &ConversationId, selector: &StoredSelector) -> Error {
    ErrorKind::Conflict.because(format!(
        "{} of {:?} is another snapshot; delete it, or import under another `conversation_id`",
        Selector::from(selector),
        conversation.as_str()
    ))
}
