//! A store in a temporary folder, and made-up states whose bytes follow from their tokens.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use rustix::fs::statvfs;
use tempfile::TempDir;

use crate::config::{StoreConfig, Trigger};
use crate::domain::*;
use crate::store::disk::{Disk, Files, RealFiles};
use crate::store::open::set_up;
use crate::store::standalone::Standalone;
use crate::store::upkeep;
use crate::store::{
    self, ForkTo, NewTurn, PendingTurn, PinnedState, SaveAs, Store, TenantStore, Tip, ToSave,
    TurnEnd, WritePolicy,
};

pub const BYTES_A_TOKEN: usize = 512;

/// In memory where that is possible: these tests sync thousands of times, and model power cuts
/// instead of relying on a disk.
pub fn scratch() -> TempDir {
    // A container's is 64 MB, which tests side by side would fill.
    let is_roomy = statvfs("/dev/shm").is_ok_and(|it| it.f_bavail * it.f_frsize >= 1 << 30);
    let in_memory = is_roomy.then(|| TempDir::new_in("/dev/shm").ok()).flatten();
    in_memory.unwrap_or_else(|| TempDir::new().unwrap())
}

pub fn config(dir: &Path) -> StoreConfig {
    StoreConfig {
        dir: dir.join("store"),
        max_disk_bytes: 1 << 30,
        max_ram_bytes: 64 << 20,
        max_warm_conversations: 100,
        warm_timeout: Duration::from_secs(3600),
        cold_retention: Duration::from_secs(7 * 24 * 3600),
        conversation_retention: None,
        cleanup_interval: Duration::from_secs(3600),
        warm_at_start: false,
        trigger: Trigger::EveryTurn,
        min_interval: Duration::ZERO,
        retention_count: 10,
        remote: None,
        encryption_key_file: None,
    }
}

/// A store without background threads, so that a test decides when upkeep happens.
pub fn open_with(config: &StoreConfig, files: Arc<dyn Files>) -> Result<Store> {
    Ok(Store::on(Arc::new(Standalone::open(set_up(config, files)?)?), config))
}

pub struct Fixture {
    pub store: Store,
    pub tenant: TenantStore,
    pub config: StoreConfig,
    pub dir: TempDir,
}

impl Fixture {
    pub fn new() -> Self {
        Self::with(|_| {})
    }

    pub fn with(adjust: impl FnOnce(&mut StoreConfig)) -> Self {
        Self::on(scratch(), Arc::new(RealFiles), adjust)
    }

    pub fn on(dir: TempDir, files: Arc<dyn Files>, adjust: impl FnOnce(&mut StoreConfig)) -> Self {
        let mut config = config(dir.path());
        adjust(&mut config);
        let store = open_with(&config, files).unwrap();
        Self { tenant: store.tenant(&Tenant::default()), store, config, dir }
    }

    /// Stops as `kill -9` would: nothing more is written.
    pub fn kill(&self) {
        self.disk().release();
    }

    pub fn reopen(&mut self) {
        self.store = open_with(&self.config, Arc::new(RealFiles)).unwrap();
        self.tenant = self.store.tenant(&Tenant::default());
    }

    pub fn restart(&mut self) {
        self.store.close().unwrap();
        self.reopen();
    }

    pub fn flush(&self) {
        self.store.source().conversations().flush().unwrap();
    }

    pub fn disk(&self) -> &Disk {
        self.store.source().disk()
    }

    pub fn tick(&self, now: Timestamp) -> Result<()> {
        upkeep::tick(self.store.source(), now)
    }

    pub fn clean(&self, now: Timestamp) -> Result<()> {
        upkeep::clean(self.store.source(), &self.config, now)
    }

    pub fn files(&self, area: &str) -> Vec<PathBuf> {
        files_under(&self.config.dir.join(area))
    }

    /// Deletes and evicts everything, and checks that no byte is left over.
    pub fn assert_empties(&self) {
        for summary in self.tenant.conversations("", usize::MAX, None).unwrap().items {
            self.tenant.delete_conversation(&summary.conversation).unwrap();
        }
        self.store.empty_ram().unwrap();

        self.clean(Timestamp(i64::MAX)).unwrap();
        self.tick(Timestamp::now()).unwrap();
        self.disk().sweep(&Default::default()).unwrap();
        for area in ["objects", "conversations"] {
            assert_eq!(self.files(area), Vec::<PathBuf>::new());
        }
        assert_eq!(self.disk().index().totals(None), Default::default());
        assert_eq!(self.store.gauges().ram_bytes, 0);
    }

    /// Whether any file of the store holds these bytes.
    pub fn holds(&self, needle: &[u8]) -> bool {
        self.files("").iter().any(|path| contains(&fs::read(path).unwrap(), needle))
    }
}

pub fn contains(haystack: &[u8], needle: &[u8]) -> bool {
    haystack.windows(needle.len()).any(|window| window == needle)
}

pub fn files_under(dir: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path());
    let mut files: Vec<_> = paths
        .flat_map(|path| if path.is_dir() { files_under(&path) } else { vec![path] })
        .collect();
    files.sort();
    files
}

/// What `du` would say.
pub fn disk_use(path: &Path) -> u64 {
    let inside =
        fs::read_dir(path).into_iter().flatten().map(|entry| disk_use(&entry.unwrap().path()));
    fs::metadata(path).map_or(0, |about| about.blocks() * 512) + inside.sum::<u64>()
}

pub fn name(text: &str) -> ConversationId {
    text.parse().unwrap()
}

pub fn turn(number: u32) -> Selector {
    Selector::Turn(number)
}

pub fn branch(name: &str) -> Selector {
    Selector::Branch(name.parse().unwrap())
}

pub fn at(selector: Selector) -> SaveAs {
    SaveAs { selector: Some(selector), names_its_state: true, ..SaveAs::default() }
}

pub fn listed_turn() -> TurnEnd {
    TurnEnd { may_be_picked: true, ..TurnEnd::default() }
}

pub fn prefix(tokens: &[Token]) -> PrefixKey {
    blake3::hash(&token_bytes(tokens)).into()
}

pub fn token_bytes(tokens: &[Token]) -> Vec<u8> {
    tokens.iter().flat_map(|token| token.to_le_bytes()).collect()
}

/// The bytes of the span that covers `start..tokens.len()`.
fn span_bytes(tokens: &[Token], start: u32) -> Vec<u8> {
    let mut bytes = vec![0; (tokens.len() - start as usize) * BYTES_A_TOKEN];
    blake3::Hasher::new().update(&token_bytes(tokens)).finalize_xof().fill(&mut bytes);
    bytes
}

/// The state after `text` follows `from`, one token a byte, and its one new piece. Its id
/// follows from its text and its owner, so that two runs can be compared.
pub fn extend(from: Option<&State>, owner: Option<&str>, text: &str) -> (State, Vec<Piece>) {
    let mut body = from.map(|state| state.body.clone()).unwrap_or_else(|| StateBody {
        fingerprint: Fingerprint {
            weights: Digest([1; 32]),
            tokenizer: Digest([2; 32]),
            cache_type: "f16".into(),
            layout: "test".into(),
        },
        model_name: "tiny".into(),
        transcript: Transcript { chat: Some(Chat::default()), ..Transcript::default() },
        encodings: Vec::new(),
        evaluated: 0,
        sampling: Sampling::default(),
        spans: Vec::new(),
        window: Vec::new(),
        checkpoints: Vec::new(),
        owner: (&name("none")).into(),
        created: Timestamp(0),
        salt: None,
        confined: false,
        keys: Vec::new(),
    });
    let Transcript { tokens, replies, chat, .. } = &mut body.transcript;
    tokens.extend(text.bytes().map(Token::from).chain([0]));
    let end = tokens.len() as u32 - 1;
    replies.push(end - 1..end);
    chat.as_mut().unwrap().messages.push(Message::new(Role::User, text));
    let piece = Piece::new(span_bytes(&tokens[..end as usize], body.evaluated));
    body.keys = vec![prefix(tokens)];
    body.spans.push(Span { end, piece: piece.reference() });
    body.evaluated = end;
    let id = id_of(&body.transcript, owner);
    let anonymous = Owner::Request(RequestId::from_random("", id.0));
    body.owner = owner.map_or(anonymous, |owner| (&name(owner)).into());
    (State { id, parent: from.map(|state| state.id), body }, vec![piece])
}

fn id_of(transcript: &Transcript, owner: Option<&str>) -> StateId {
    blake3::hash(format!("{transcript:?} {owner:?}").as_bytes()).into()
}

/// What the service does with a store, in short.
pub trait Drive {
    fn put_as(&self, state: State, fresh: Vec<Piece>, policy: WritePolicy) -> Result<PinnedState>;
    fn begin(&self, conversation: &str) -> Result<PendingTurn>;
    fn finish(&self, turn: &PendingTurn, state: &PinnedState, end: TurnEnd) -> Result<u32>;
    fn head_of(&self, conversation: &str) -> Option<PinnedState>;
    /// Gives the bytes written too.
    fn keep(&self, conversation: &str, state: &PinnedState, how: SaveAs)
    -> Result<(Snapshot, u64)>;
    fn forked(
        &self,
        from: &str,
        selector: Selector,
        to: &str,
        branch: Option<&str>,
    ) -> Result<Snapshot>;
    fn delete(&self, conversation: &str, selector: Selector) -> Result<Selector>;
    fn respond(&self, id: &str, state: &PinnedState) -> Result<()>;
    fn stored(&self, response: &str) -> Option<PinnedState>;
    fn cache(&self, from: Option<&PinnedState>, owner: Option<&str>, text: &str) -> PinnedState;
    /// A whole turn, on top of the head if that has its pieces.
    fn chat(&self, conversation: &str, text: &str) -> PinnedState;
    fn chat_from(
        &self,
        from: Option<&PinnedState>,
        conversation: &str,
        text: &str,
        end: TurnEnd,
    ) -> PinnedState;
    fn save_as(&self, conversation: &str, state: &PinnedState, selector: Selector) -> Snapshot;
    /// The selectors, as in `1 2 b`.
    fn listed(&self, conversation: &str) -> String;
    /// Reads every piece, and panics if one has bytes other than those that were put.
    fn read_back(&self, state: &PinnedState) -> Result<Tier>;
    fn reload(&self, conversation: &str, selector: Selector) -> Result<StateId>;
    fn exported(&self, conversation: &str, selector: Option<Selector>) -> Vec<u8>;
    fn imported(&self, conversation: &str, file: &[u8]) -> Result<Vec<Snapshot>>;
}

impl Drive for TenantStore {
    fn put_as(&self, state: State, fresh: Vec<Piece>, policy: WritePolicy) -> Result<PinnedState> {
        let arrival = self.arrive(state.owner.clone());
        self.put(state, fresh, policy, &arrival)
    }

    fn begin(&self, conversation: &str) -> Result<PendingTurn> {
        self.begin_turn(&self.arrive((&name(conversation)).into()), Line::Head)
    }

    fn finish(&self, turn: &PendingTurn, state: &PinnedState, end: TurnEnd) -> Result<u32> {
        self.finish_turn(turn, state, &NewTurn { end, has_reply: true, response: None })
    }

    fn head_of(&self, conversation: &str) -> Option<PinnedState> {
        self.head(&name(conversation)).unwrap().0.map(|tip| tip.state)
    }

    fn keep(
        &self,
        conversation: &str,
        state: &PinnedState,
        how: SaveAs,
    ) -> Result<(Snapshot, u64)> {
        let tip = Tip { turn: state.id, state: state.clone() };
        let what = ToSave { tip, is_turn: false, request: None };
        self.save(&name(conversation), &what, &how).map(|it| (it.snapshot, it.written_bytes))
    }

    fn forked(
        &self,
        from: &str,
        selector: Selector,
        to: &str,
        branch: Option<&str>,
    ) -> Result<Snapshot> {
        let (source, state) = self.snapshot(&name(from), &selector.into())?;
        let branch = branch.map(|name| name.parse().unwrap());
        self.fork(&source, state, &ForkTo { conversation: name(to), branch, if_new: false })
    }

    fn delete(&self, conversation: &str, selector: Selector) -> Result<Selector> {
        Ok(self.delete_turn(&name(conversation), &selector.into(), None, false)?.selector)
    }

    fn respond(&self, id: &str, state: &PinnedState) -> Result<()> {
        let id: RequestId = id.parse().unwrap();
        let owner = state.owner.conversation().map_or(Owner::Response(id.clone()), Into::into);
        self.store_response(&id, &self.arrive(owner), state, b"a document")
    }

    fn stored(&self, response: &str) -> Option<PinnedState> {
        match self.response(&response.parse().unwrap()) {
            Err(error) if error.kind == ErrorKind::NotFound => None,
            found => Some(found.unwrap().0),
        }
    }

    fn cache(&self, from: Option<&PinnedState>, owner: Option<&str>, text: &str) -> PinnedState {
        let (state, fresh) = extend(from.map(|pinned| &**pinned), owner, text);
        self.put_as(state, fresh, WritePolicy::Behind).unwrap()
    }

    fn chat(&self, conversation: &str, text: &str) -> PinnedState {
        let head = self.head_of(conversation).filter(|head| !head.is_text_only());
        self.chat_from(head.as_ref(), conversation, text, listed_turn())
    }

    fn chat_from(
        &self,
        from: Option<&PinnedState>,
        conversation: &str,
        text: &str,
        end: TurnEnd,
    ) -> PinnedState {
        let turn = self.begin(conversation).unwrap();
        let state = self.cache(from, Some(conversation), text);
        self.finish(&turn, &state, end).unwrap();
        state
    }

    fn save_as(&self, conversation: &str, state: &PinnedState, selector: Selector) -> Snapshot {
        self.keep(conversation, state, at(selector)).unwrap().0
    }

    fn listed(&self, conversation: &str) -> String {
        let snapshots = self.snapshots(&name(conversation), usize::MAX, None).unwrap().items;
        let show = |snapshot: Snapshot| match snapshot.selector {
            Selector::Turn(number) => number.to_string(),
            Selector::Branch(name) => name.to_string(),
        };
        snapshots.into_iter().map(show).collect::<Vec<_>>().join(" ")
    }

    fn read_back(&self, state: &PinnedState) -> Result<Tier> {
        let pieces: Vec<_> = state.pieces().collect();
        let seen = Mutex::new(0);
        let tier = self.read(state, &pieces, &|at, bytes| {
            assert_eq!(
                PieceId::from(blake3::hash(bytes)),
                pieces[at].id,
                "wrong bytes got through"
            );
            *seen.lock() += 1;
        })?;
        assert_eq!(seen.into_inner(), pieces.len());
        Ok(tier)
    }

    fn reload(&self, conversation: &str, selector: Selector) -> Result<StateId> {
        let (_, state) = self.snapshot(&name(conversation), &selector.clone().into())?;
        let owner = state.owner.conversation().map(ConversationId::as_str);
        assert!(state.confined || id_of(&state.transcript, owner) == state.id, "the text changed");
        self.read_back(&state).map(|_| state.id)
    }

    fn exported(&self, conversation: &str, selector: Option<Selector>) -> Vec<u8> {
        let mut file = Vec::new();
        self.export(
            &name(conversation),
            &selector.map(Into::into).unwrap_or_default(),
            store::Contents::Whole,
        )
        .unwrap()
        .write_to(&mut file)
        .unwrap();
        file
    }

    fn imported(&self, conversation: &str, mut file: &[u8]) -> Result<Vec<Snapshot>> {
        self.import(Some(&name(conversation)), &mut file, &|_, _| Ok(true)).map(|it| it.snapshots)
    }
}

#[track_caller]
pub fn kind<T>(outcome: Result<T>) -> ErrorKind {
    outcome.err().expect("the call should have failed").kind
}
