//! Import. It trusts nothing in the file, and names nothing until the last frame has passed.

use std::collections::HashSet;
use std::io::Read;

use super::TenantStore;
use super::import_checks::check_names;
use super::import_states::{Accept, States};
use crate::domain::{
    BranchName, ConversationId, ErrorKind, MAX_METADATA_BYTES, Result, Selector, Snapshot, StateId,
};
use crate::store::disk::Purpose;
use crate::store::format::archive::{Frame, invalid, read_frame, unreadable};
use crate::store::format::{Flaw, VERSION, check_preamble, former, preamble};
use crate::store::ledger::{Ledger, tree_of_records};
use crate::store::tree::{Draft, Foreign, Name, Save, Tree, Turn};

/// Of states, and of names.
const MAX_COUNT: usize = 200_000;

pub struct Imported {
    pub conversation: ConversationId,
    /// The file's snapshots, as they are now.
    pub snapshots: Vec<Snapshot>,
    pub added_turns: usize,
    /// What the file's head became, if it neither continues the head nor comes before it.
    pub branch: Option<BranchName>,
}

/// A file that has been read to its end.
struct File {
    foreign: Foreign,
    document: Option<Vec<u8>>,
}

impl TenantStore {
    /// Adds an exported file's turns, under its own conversation's name unless one is given.
    pub fn import(
        &self,
        conversation: Option<&ConversationId>,
        from: &mut dyn Read,
        accept: Accept,
    ) -> Result<Imported> {
        let mut start = preamble();
        from.read_exact(&mut start).map_err(unreadable)?;
        let version = check_preamble(&start).map_err(|flaw| match flaw {
            Flaw::Version(_) => flaw.about("the imported file"),
            _ => invalid("it does not start with snapserve's magic number"),
        })?;
        let Frame::Begin(source) = read_frame(from)? else {
            return Err(invalid("it has no start"));
        };
        let source: ConversationId = source.as_str().parse()?;
        let conversation = conversation.unwrap_or(&source);
        self.with_staging(|staging| {
            let mut states = States::new(self, staging, conversation, accept);
            let file = read_file(from, version, &source, &mut states)?;
            self.entered(|| self.add_file(conversation, &file))
        })
    }

    fn add_file(&self, conversation: &ConversationId, file: &File) -> Result<Imported> {
        let continued = |tree: &Tree, turn: &Turn| {
            let state =
                self.source.conversations().read_state(self.scope, turn.content.state).ok()?;
            Draft::of(&state, true).parent_in(tree, tree.head).map(|parent| parent.id)
        };
        let add = |ledger: &mut Ledger, now| {
            let before = ledger.tree.turns.iter().count();
            let branch = ledger.tree.import(&file.foreign, continued, now);
            ledger.document = ledger.document.take().or(file.document.clone());
            Ok((ledger.tree.turns.iter().count() - before, branch))
        };
        let target = self.handle(conversation);
        let ((added_turns, branch), _) = self.change(&target, None, Purpose::Foreground, add)?;

        let tree = self.view_own(&target, Ok)?.tree;
        let in_file: HashSet<_> = file.foreign.turns.iter().map(|turn| turn.id).collect();
        let mut named = tree.snapshots();
        named.retain(|(_, turn)| in_file.contains(&turn.id));
        let snapshots = self.describe(conversation, &tree, &named)?;
        Ok(Imported { conversation: conversation.clone(), snapshots, added_turns, branch })
    }
}

fn read_file(
    from: &mut dyn Read,
    version: u16,
    source: &ConversationId,
    states: &mut States,
) -> Result<File> {
    let is_former = version < VERSION;
    let mut turns: Vec<Turn> = Vec::new();
    let mut records: Vec<former::Record> = Vec::new();
    let mut document = None;
    let mut names = 0;
    let head = loop {
        match read_frame(from)? {
            Frame::Chunk(bytes) if !is_former => states.add_chunk(bytes.into_vec())?,
            Frame::Document(bytes) if !is_former && bytes.len() <= 2 * MAX_METADATA_BYTES => {
                document = Some(bytes.into_vec());
            }
            Frame::State(manifest, has_pieces) => states.add(*manifest, has_pieces, from)?,
            Frame::Turn(stored) if !is_former => {
                names += stored.names.len();
                let content = states.content(stored.state)?;
                turns.push(Turn { content, request: None, ..Turn::from(*stored) });
            }
            Frame::Name(name) if is_former => {
                if records.last().is_some_and(|last| last.selector >= name.selector) {
                    return Err(invalid("its names are out of order"));
                }
                records.push(states.record(name)?);
            }
            Frame::End { head, count } if count == (turns.len() + records.len()) as u64 => {
                break head;
            }
            _ => return Err(invalid("frames are out of place")),
        }
        if [states.count(), turns.len(), records.len(), names].iter().any(|&it| it > MAX_COUNT) {
            return Err(ErrorKind::TooLarge.because(format!(
                "the imported file has more than {MAX_COUNT} turns or names; export them singly"
            )));
        }
    };
    if from.read(&mut [0]).map_err(unreadable)? > 0 {
        return Err(invalid("bytes follow its end"));
    }
    let mut foreign = match is_former {
        true => turns_of_records(source, records, head, states)?,
        false => Foreign { turns, head },
    };
    let mut ids = HashSet::new();
    for turn in &mut foreign.turns {
        check_names(turn).map_err(invalid)?;
        if !ids.insert(turn.id) {
            return Err(invalid("it has a turn twice"));
        }
        save_snapshots(turn);
    }
    match foreign.head {
        Some(head) if !ids.contains(&head) => Err(invalid("its head is absent")),
        None if ids.is_empty() && document.is_none() => Err(invalid("it holds no snapshot")),
        _ => Ok(File { foreign, document }),
    }
}

/// An import's snapshots are saves, so that nothing evicts the only copy of their pieces.
fn save_snapshots(turn: &mut Turn) {
    let own = Selector::Turn(turn.number);
    if std::mem::take(&mut turn.is_picked) && turn.name(&own).is_none() {
        turn.names.push(Name { selector: own, created: turn.created, save: None });
        turn.names.sort_by(|a, b| a.selector.cmp(&b.selector));
    }
    for name in &mut turn.names {
        name.save.get_or_insert_with(Save::default);
    }
}

/// The turns of a file of version 1 or 2.
fn turns_of_records(
    source: &ConversationId,
    records: Vec<former::Record>,
    head: Option<StateId>,
    states: &States,
) -> Result<Foreign> {
    let is_turn = |record: &&former::Record| matches!((&record.selector).into(), Selector::Turn(_));
    let last = records.iter().rfind(is_turn).or(records.last()).map(|record| record.state);
    let mut tree = tree_of_records(source.as_str(), records, 0, &|id| states.read(id).map(Some))?;
    if let Some(head) = head.filter(|&head| tree.get(head).is_none()) {
        let unlisted = Turn::new(head, states.content(head)?, states.now());
        let number = tree.take_number();
        tree.turns.push(Turn { number, ..unlisted });
    }
    let with_content = |turn: &Turn| Ok(Turn { content: states.content(turn.id)?, ..turn.clone() });
    let turns = tree.turns.iter().map(with_content).collect::<Result<_>>()?;
    Ok(Foreign { turns, head: head.or(last) })
}
