//! Export and import.

use serde_json::Value;

use super::support::*;
use crate::domain::{Checkpoint, ErrorKind, StateBody, Timestamp};
use crate::store::{Contents, TurnEnd, WritePolicy};

fn source() -> Fixture {
    let it = Fixture::new();
    it.tenant.chat("c", "one");
    let second = it.tenant.chat("c", "two");
    it.tenant.save_as("c", &second, branch("b"));
    it.tenant.chat_from(Some(&second), "c", "an unlisted head", TurnEnd::default());
    it
}

#[test]
fn an_import_keeps_names_times_bytes_and_head_and_stays_within_its_conversation() {
    let (from, mut to) = (source(), Fixture::new());
    let file = from.tenant.exported("c", None);
    let imported = to.tenant.imported("copy", &file).unwrap();
    to.kill();
    to.reopen();
    let originals = from.tenant.snapshots(&name("c"), 10, None).unwrap().items;
    assert_eq!(imported.len(), 3);
    for (copy, original) in imported.iter().zip(originals) {
        assert_eq!(
            (&copy.selector, copy.created, copy.turn),
            (&original.selector, original.created, original.turn)
        );
        let (state, original) =
            (to.tenant.pin(copy.state).unwrap(), from.tenant.pin(original.state).unwrap());
        assert_eq!((&state.transcript, &state.spans), (&original.transcript, &original.spans));
        assert!(state.confined && to.tenant.find(original.keys[0], 5).unwrap().is_empty());
        to.tenant.read_back(&state).unwrap();
    }
    assert_eq!(imported[1].parent_snapshot.as_deref(), Some("copy-t1"));
    let head = to.tenant.head_of("copy").unwrap();
    assert_eq!(head.transcript, from.tenant.head_of("c").unwrap().transcript);
    to.tenant.read_back(&head).unwrap();
}

#[test]
fn importing_what_is_there_does_nothing_and_another_history_becomes_a_branch() {
    let it = source();
    let file = it.tenant.exported("c", None);
    let head = it.tenant.chat("taken", "something else").id;
    it.flush();
    let objects = it.files("objects");
    let again = it.tenant.import(None, &mut &file[..], &|_, _| Ok(true)).unwrap();
    assert_eq!((again.snapshots.len(), again.added_turns, it.files("objects")), (3, 0, objects));
    it.tenant.imported("taken", &file).unwrap();
    assert!(
        it.tenant.listed("taken").starts_with("1 2 4 b imported-"),
        "{}",
        it.tenant.listed("taken")
    );
    assert_eq!(it.tenant.head_of("taken").unwrap().id, head);

    it.tenant.imported("single", &it.tenant.exported("c", Some(branch("b")))).unwrap();
    assert_eq!(it.tenant.listed("single"), "b");
    assert_eq!(
        kind(it.tenant.export(&name("c"), &turn(9).into(), Contents::Whole)),
        ErrorKind::NotFound
    );
}

#[test]
fn a_head_without_pieces_travels_as_its_text() {
    let (from, to) = (Fixture::new(), Fixture::new());
    let state = from.tenant.chat("c", "one").state();
    from.flush();
    from.clean(Timestamp(i64::MAX)).unwrap();
    to.tenant.imported("c", &from.tenant.exported("c", None)).unwrap();
    let head = to.tenant.head_of("c").unwrap();
    assert!(head.is_text_only() && head.transcript == state.transcript);
}

#[test]
fn a_cut_flipped_or_refused_file_leaves_nothing_behind() {
    let (file, to) = (source().tenant.exported("c", None), Fixture::new());
    for at in (0..40).chain((40..file.len()).step_by(97)).chain(file.len() - 40..file.len()) {
        let mut flipped = file.clone();
        flipped[at] ^= 0x40;
        for bad in [&flipped[..], &file[..at]] {
            assert_eq!(kind(to.tenant.imported("c", bad)), ErrorKind::InvalidRequest, "at {at}");
        }
    }
    assert_eq!(
        kind(to.tenant.imported("c", &[&file[..], b"!"].concat())),
        ErrorKind::InvalidRequest
    );
    let refuse = |_: &StateBody, _| Err(ErrorKind::Incompatible.because("another model"));
    assert_eq!(kind(to.tenant.import(None, &mut &file[..], &refuse)), ErrorKind::Incompatible);
    assert_eq!((to.files("objects").len(), to.tenant.listed("c").as_str()), (0, ""));
}

#[test]
fn a_well_formed_file_with_an_impossible_state_is_refused() {
    type Harm = fn(&mut StateBody);
    let harms: [(Harm, &str); 7] = [
        (|body| body.spans.reverse(), "spans"),
        (|body| body.evaluated -= 1, "spans"),
        (|body| body.transcript.tokens.truncate(3), "evaluated"),
        (|body| body.transcript.replies[0].end = 999, "replies"),
        (
            |body| {
                body.checkpoints.push(Checkpoint {
                    at: 1,
                    piece: body.spans[0].piece,
                    written: Default::default(),
                })
            },
            "checkpoints",
        ),
        (
            |body| {
                let piece = body.spans[0].piece;
                body.checkpoints = [1, body.evaluated]
                    .map(|at| Checkpoint { at, piece, written: Default::default() })
                    .into();
            },
            "inside a span",
        ),
        (|body| body.sampling.top_p = f32::NAN, "sampling"),
    ];
    let (from, to) = (Fixture::new(), Fixture::new());
    let first = from.tenant.cache(None, None, "one");
    for (harm, problem) in harms {
        let (mut state, fresh) = extend(Some(&first), None, "two");
        harm(&mut state.body);
        let pinned = from.tenant.put_as(state, fresh, WritePolicy::Behind).unwrap();
        from.tenant.save_as("c", &pinned, turn(1));
        let refusal =
            to.tenant.imported("c", &from.tenant.exported("c", Some(turn(1)))).unwrap_err();
        assert!(refusal.message.contains(problem), "{refusal}");
    }
}

#[test]
fn a_small_file_that_would_take_much_memory_or_stack_is_refused() {
    let deep = (0..200).fold(Value::Null, |inner, _| Value::Array(vec![inner]));
    let wide = Value::Array(vec![Value::Null; 2_000_000]);
    let hidden = serde_json::json!({"$serde_json::private::RawValue": "[0]"});
    let (from, to) = (Fixture::new(), Fixture::new());
    for (tool, problem) in [(deep, "parse"), (wide, "2,000,000 values"), (hidden, "parse")] {
        let (mut state, fresh) = extend(None, None, "one");
        state.body.transcript.chat.as_mut().unwrap().tools.push(tool);
        let pinned = from.tenant.put_as(state, fresh, WritePolicy::Behind).unwrap();
        from.tenant.save_as("c", &pinned, turn(1));
        let refusal =
            to.tenant.imported("c", &from.tenant.exported("c", Some(turn(1)))).unwrap_err();
        assert!(refusal.message.contains(problem), "{refusal}");
    }
}
