//! Random histories against a plain map. The vocabulary has two words, to force sharing.

use std::collections::BTreeMap;

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::support::*;
use crate::domain::{ErrorKind, Selector, StateId, Timestamp};
use crate::store::TurnEnd;

const NAMES: [&str; 3] = ["a", "b", "c"];

#[derive(Clone, Debug)]
enum Step {
    /// A turn that is no snapshot.
    Turn(usize, bool),
    Save(usize, Selector, bool),
    Fork(usize, Selector, usize, u8),
    DeleteSnapshot(usize, Selector),
    DeleteConversation(usize),
    WriteBehind,
    Evict,
    Collect,
    Restart,
    Kill,
    LoseIndex,
}

fn branch_name(number: u8) -> String {
    format!("b{number}")
}

fn step() -> impl Strategy<Value = Step> {
    let who = || 0..NAMES.len();
    // Numbers move between turns by rules that the model of the whole server checks.
    let selector = || (0..9u8).prop_map(|n| branch(&branch_name(n)));
    prop_oneof![
        3 => (who(), any::<bool>()).prop_map(|(c, word)| Step::Turn(c, word)),
        12 => (who(), selector(), any::<bool>()).prop_map(|(c, at, word)| Step::Save(c, at, word)),
        4 => (who(), selector(), who(), 0..3u8).prop_map(|(c, at, to, b)| Step::Fork(c, at, to, b)),
        4 => (who(), selector()).prop_map(|(c, at)| Step::DeleteSnapshot(c, at)),
        1 => who().prop_map(Step::DeleteConversation),
        6 => proptest::sample::select(vec![
            Step::WriteBehind, Step::Evict, Step::Collect, Step::Restart, Step::Kill, Step::LoseIndex,
        ]),
    ]
}

type Model = [BTreeMap<Selector, StateId>; 3];

fn apply(it: &mut Fixture, model: &mut Model, step: Step) {
    let tenant = it.tenant.clone();
    let head = |c: usize| tenant.head_of(NAMES[c]).filter(|head| !head.is_text_only());
    let word = |which| if which { "x" } else { "y" };
    match step {
        Step::Turn(c, which) => {
            tenant.chat_from(head(c).as_ref(), NAMES[c], word(which), TurnEnd::default());
        }
        Step::Save(c, selector, which) => {
            let state = tenant.cache(head(c).as_ref(), None, word(which));
            tenant.save_as(NAMES[c], &state, selector.clone());
            model[c].insert(selector, state.id);
        }
        Step::Fork(c, selector, to, b) => {
            let target = branch_name(b).parse().unwrap();
            let forked =
                tenant.forked(NAMES[c], selector.clone(), NAMES[to], Some(&branch_name(b)));
            let expected = match model[c].get(&selector).copied() {
                None => Err(ErrorKind::NotFound),
                Some(id) if *model[to].entry(Selector::Branch(target)).or_insert(id) == id => {
                    Ok(id)
                }
                Some(_) => Err(ErrorKind::Conflict),
            };
            assert_eq!(forked.map(|it| it.state).map_err(|error| error.kind), expected);
        }
        Step::DeleteSnapshot(c, selector) => {
            let deleted = tenant.delete(NAMES[c], selector.clone());
            let expected = model[c].remove(&selector).map(|_| selector).ok_or(ErrorKind::NotFound);
            assert_eq!(deleted.map_err(|error| error.kind), expected);
        }
        Step::DeleteConversation(c) => {
            let deleted = tenant.delete_conversation(&name(NAMES[c])).unwrap();
            assert_eq!(deleted.snapshots as usize, std::mem::take(&mut model[c]).len());
            assert!(head(c).is_none());
        }
        Step::WriteBehind => it.store.empty_ram().unwrap(),
        Step::Evict => it.clean(Timestamp(i64::MAX)).unwrap(),
        Step::Collect => it.tick(Timestamp::now()).unwrap(),
        Step::Restart => it.restart(),
        Step::Kill | Step::LoseIndex => {
            it.kill();
            if matches!(step, Step::LoseIndex) {
                std::fs::remove_file(it.config.dir.join("index.sqlite")).unwrap();
            }
            it.reopen();
        }
    }
}

proptest! {
    #![proptest_config(Config {
        cases: 48,
        rng_seed: RngSeed::Fixed(3),
        failure_persistence: None,
        ..Config::default()
    })]

    #[test]
    fn the_store_agrees_with_a_map_and_leaks_nothing(
        steps in proptest::collection::vec(step(), 20..70),
        ram in proptest::sample::select(vec![0, 4 << 10, 1 << 20]),
    ) {
        let mut it = Fixture::with(|config| config.max_ram_bytes = ram);
        let mut model = Model::default();
        for step in steps {
            apply(&mut it, &mut model, step);
            for (name, expected) in NAMES.into_iter().zip(&model) {
                let listed = it.tenant.snapshots(&name.parse().unwrap(), 100, None).unwrap().items;
                let listed: Vec<_> = listed.into_iter().map(|it| (it.selector, it.state)).collect();
                prop_assert_eq!(listed, expected.clone().into_iter().collect::<Vec<_>>());
            }
            let count: usize = model.iter().map(BTreeMap::len).sum();
            prop_assert_eq!(it.store.gauges().snapshots as usize, count);
        }
        it.restart();
        for (name, expected) in NAMES.into_iter().zip(model) {
            for (selector, id) in expected {
                prop_assert_eq!(it.tenant.reload(name, selector), Ok(id));
            }
        }
        it.assert_empties();
    }
}
