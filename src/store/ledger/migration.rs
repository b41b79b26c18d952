//! Makes a tree of what versions 1 and 2 stored. This happens in memory on each read, and the next
//! change writes the result. So there is no step that a crash could leave half done.

use std::collections::HashMap;

use super::{Ledger, Sharing};
use crate::domain::{ErrorKind, Line, OwnerKind, Result, Selector, State, StateId, Timestamp};
use crate::store::format::former::{self, Record, Records};
use crate::store::format::{
    Manifest, ReadText, Scope, StoredLedger, StoredSelector, VERSION, decode, encode,
};
use crate::store::tree::{Content, Draft, Extent, Name, Save, Tree, Turn, Unsent};

/// A state, unless it is lost.
type ReadState<'a> = &'a dyn Fn(StateId) -> Result<Option<State>>;

/// The contents of a ledger's file, whichever version wrote it.
pub fn open(version: u16, payload: &[u8], scope: &Scope, read: ReadText) -> Result<StoredLedger> {
    let unreadable = |flaw: crate::store::format::Flaw| flaw.about("the conversation's ledger");
    if version == VERSION {
        return decode(payload).map_err(unreadable);
    }
    let mut old: former::Ledger = decode(payload).map_err(unreadable)?;
    let mut records = Vec::new();
    let mut former_pages = Vec::new();
    for (.., page) in std::mem::take(&mut old.pages) {
        match page {
            Records::Inline(inline) => records.extend(inline),
            Records::Stored(key) => {
                records.extend(decode::<Vec<Record>>(&read(key)?).map_err(unreadable)?);
                former_pages.push(key);
            }
        }
    }
    let read_state = |id| match Manifest::read(scope.state(id), read) {
        Err(error) if error.kind == ErrorKind::Corrupt => Ok(None),
        read => read.map(|(state, _)| Some(state)),
    };
    let ledger = migrate(old, records, &read_state)?;
    Ok(StoredLedger { former_pages, ..ledger.root(Vec::new()) })
}

fn migrate(old: former::Ledger, records: Vec<Record>, read_state: ReadState) -> Result<Ledger> {
    let former::Ledger { owner, head, sharing, extra, .. } = old;
    let name = owner.0.conversation().map_or("", |id| id.as_str());
    let mut tree = tree_of_records(name, records, old.turns, read_state)?;
    let is_whole = |turn: &Turn| !extra.text_only.contains(&turn.id);
    tree.turns.change_all(is_whole, |turn| turn.content.is_whole_in_bucket = true);
    if let Some(head) = head.as_ref().filter(|head| tree.get(head.state).is_none()) {
        let told = old.unlisted.iter().rfind(|(id, _)| *id == head.state).map(|(_, it)| *it);
        add_unlisted_head(&mut tree, head, told, old.updated, read_state)?;
    }
    tree.head = head.map(|head| head.state);
    tree.last_picked = old.last_listed;
    tree.unrecorded = extra.unrecorded;

    // Version 1 says only that it is ahead.
    let ahead_of = tree.head.filter(|_| sharing.ahead && extra.unrecorded.is_none());
    let turns = if extra.unsent.is_empty() { Vec::from_iter(ahead_of) } else { extra.unsent };
    let mut from = extra.unsent_after;
    let mut unsent = Vec::new();
    for turn in turns {
        let branch = tree.get(turn).and_then(|turn| turn.branches().next().cloned());
        let line = branch.map_or(Line::Head, Line::Branch);
        let from = if line == Line::Head { from.replace(turn) } else { None };
        unsent.push(Unsent { turn, line, from });
    }
    let mut markers = extra.markers;
    for marker in &mut markers {
        if let Ok(record) = decode::<Record>(&marker.outcome) {
            marker.outcome = encode(&(record.selector, record.state)).into();
        }
    }
    Ok(Ledger {
        tree,
        updated: old.updated,
        origin: old.origin.map(|key| (key, OwnerKind::Conversation)),
        document: extra.document.map(|bytes| bytes.into_vec()),
        markers,
        sharing: Sharing {
            birth: sharing.birth,
            stamps: sharing.stamps,
            is_ahead: sharing.ahead,
            deletions: sharing.deletions,
            erased: sharing.deleted.into_iter().map(|id| (id, Timestamp(0))).collect(),
            unsent,
        },
        ..Ledger::new(owner.0)
    })
}

/// One turn for each state, with that state's id. Numbers up to `last_number` were given out.
pub fn tree_of_records(
    conversation: &str,
    records: Vec<Record>,
    last_number: u32,
    read_state: ReadState,
) -> Result<Tree> {
    let snapshot_id = |record: &Record| match (&record.label, &record.selector) {
        (Some(label), _) => label.clone(),
        (None, StoredSelector::Turn(number)) => format!("{conversation}-t{number}"),
        (None, StoredSelector::Branch(name)) => format!("{conversation}-b-{name}"),
    };
    let by_label: HashMap<_, _> = records.iter().map(|it| (snapshot_id(it), it)).collect();
    let mut by_state: HashMap<StateId, Vec<&Record>> = HashMap::new();
    for record in &records {
        by_state.entry(record.state).or_default().push(record);
    }
    // A label may have passed to another state since, and then names no shorter one.
    let stored_parent = |state: StateId| {
        by_state[&state].iter().find_map(|record| {
            let parent = by_label.get(record.parent.as_ref()?)?;
            (parent.token_count < record.token_count).then_some(parent.state)
        })
    };
    let highest = records.iter().filter_map(number_of).max().unwrap_or(0);
    let mut tree = Tree { last_number: last_number.max(highest), ..Tree::default() };
    let mut oldest_first = Vec::from_iter(&records);
    oldest_first.sort_by_key(|record| record.created);
    let mut placed = std::collections::HashSet::new();
    for record in oldest_first {
        let ancestry = std::iter::successors(Some(record.state), |&state| stored_parent(state));
        let unplaced = Vec::from_iter(ancestry.take_while(|&state| placed.insert(state)));
        for state in unplaced.into_iter().rev() {
            let names = &by_state[&state];
            let mut turn = turn_of(names, &mut tree);
            turn.parent = stored_parent(state);
            let lost_parent = names.iter().filter_map(|record| record.parent.as_ref());
            let mut lost_parent = lost_parent.filter(|label| !by_label.contains_key(*label));
            if let (None, Some(label)) = (turn.parent, lost_parent.next()) {
                turn.parent = continued_by(read_state(state)?.as_ref(), &tree);
                let is_own =
                    ["t", "b-"].iter().any(|it| label.starts_with(&format!("{conversation}-{it}")));
                turn.source = Some(label.clone()).filter(|_| !is_own && turn.parent.is_none());
            }
            tree.automatic.extend(turn.is_picked.then_some(state));
            tree.turns.push(turn);
        }
    }
    Ok(tree)
}

fn number_of(record: &Record) -> Option<u32> {
    if let StoredSelector::Turn(number) = record.selector { Some(number) } else { None }
}

/// The turn of one state, from all the records that name it.
fn turn_of(records: &[&Record], tree: &mut Tree) -> Turn {
    let first = records[0];
    let content = Content {
        state: first.state,
        is_whole_in_bucket: false,
        messages: None,
        tokens: Extent { count: first.token_count, hash: first.tokens_hash },
        token_count: first.token_count,
        size_bytes: first.size_bytes,
        model_name: first.model_name.clone(),
        layout: first.layout.clone(),
        excerpt: None,
    };
    let own = records.iter().rfind(|record| number_of(record).is_some());
    let is_automatic = |record: &&&Record| !record.saved && own == Some(*record);
    let name = |record: &&Record| Name {
        selector: Selector::from(&record.selector),
        created: record.created,
        save: record.saved.then(|| Save {
            label: record.label.clone(),
            metadata: record.metadata.clone(),
            expires: record.expires,
        }),
    };
    Turn {
        number: own.and_then(|record| number_of(record)).unwrap_or_else(|| tree.take_number()),
        is_picked: own.is_some_and(|record| !record.saved),
        names: records.iter().filter(|record| !is_automatic(record)).map(name).collect(),
        ..Turn::new(first.state, content, own.unwrap_or(&first).created)
    }
}

fn continued_by(state: Option<&State>, tree: &Tree) -> Option<StateId> {
    Draft::of(state?, true).parent_in(tree, None).map(|turn| turn.id)
}

fn add_unlisted_head(
    tree: &mut Tree,
    head: &former::Head,
    told_number: Option<u32>,
    created: Timestamp,
    read_state: ReadState,
) -> Result<()> {
    // Alone it has no parent to find, as for every stored response.
    let state = if tree.turns.is_empty() { None } else { read_state(head.state)? };
    let content = Content {
        state: head.state,
        is_whole_in_bucket: !head.text_only,
        messages: None,
        tokens: Extent { count: head.token_count, hash: head.tokens_hash },
        token_count: head.token_count,
        size_bytes: state.as_ref().map_or(0, |state| state.size_bytes()),
        model_name: state.as_ref().map(|it| it.model_name.clone()).unwrap_or_default(),
        layout: state.as_ref().map(|it| it.fingerprint.layout.clone()).unwrap_or_default(),
        excerpt: None,
    };
    let free = told_number.filter(|&number| tree.named(&Selector::Turn(number)).is_none());
    let number = free.unwrap_or_else(|| tree.take_number());
    let parent = continued_by(state.as_ref(), tree);
    tree.turns.push(Turn { parent, number, ..Turn::new(head.state, content, created) });
    Ok(())
}
