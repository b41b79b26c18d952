use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

const SMALL: Claim = Claim { held: 1, most: 2 };

fn tenant(number: usize) -> Tenant {
    format!("t{number}").parse().unwrap()
}

/// A line in which these tenants have joined, in order.
fn line_of<const N: usize>(slots: usize, tenants: [usize; N], now: Instant) -> (Line, [JobId; N]) {
    let mut line = Line::new(slots, 100);
    let ids = tenants.map(|number| {
        let id = line.join(&tenant(number), SMALL, now);
        line.advance(now);
        id
    });
    (line, ids)
}

#[test]
fn a_tenant_yields_one_slot_to_each_job_of_another_until_their_shares_are_equal() {
    let start = Instant::now();
    let (mut line, ids) = line_of(4, [0, 0, 0, 0, 0, 1, 1, 1], start);
    assert!(!line.must_yield(ids[0], start));

    let later = start + 10 * TURN;
    for (leaver, waiter) in [(0, 5), (1, 6)] {
        assert!(line.must_yield(ids[leaver], later));
        assert!(!line.must_yield(ids[3], later));
        line.park(ids[leaver], later);
        line.advance(later);
        assert!(line.is_running(ids[waiter]));
    }
    let much_later = later + 10 * TURN;
    assert!([2, 3, 5, 6].iter().all(|&holder| !line.must_yield(ids[holder], much_later)));

    line.leave(ids[2]);
    line.advance(much_later);
    assert!(line.is_running(ids[0]), "a parked job goes before its tenant's new ones");
}

#[test]
fn tenants_that_outnumber_the_slots_take_turns() {
    let start = Instant::now();
    let (mut line, [first, second]) = line_of(1, [0, 1], start);
    assert!(!line.must_yield(first, start + PATIENCE));
    assert!(line.must_yield(first, start + TURN));
    line.park(first, start + TURN);
    line.advance(start + TURN);
    assert!(!line.must_yield(second, start + TURN + PATIENCE));
    assert!(line.must_yield(second, start + 2 * TURN));
}

#[test]
fn a_tenants_own_jobs_displace_each_other_only_for_an_abort_or_a_save() {
    let start = Instant::now();
    let later = start + 10 * TURN;
    let (mut line, [first, second, _other, _queued]) = line_of(2, [0, 0, 1, 0], start);
    assert!(line.must_yield(first, later));
    line.park(first, later);
    line.advance(later);
    assert!(!line.must_yield(second, later + 10 * TURN));

    line.want_back(first);
    assert!(line.must_yield(second, later));
    line.park(second, later);
    line.advance(later);
    assert!(line.is_running(first));
}

#[test]
fn a_tenant_that_waits_for_memory_does_not_shut_out_a_job_that_fits() {
    let now = Instant::now();
    let mut line = Line::new(4, 100);
    let large = Claim { held: 60, most: 80 };
    let ids = [(0, large), (0, large), (0, SMALL), (1, SMALL)];
    let ids = ids.map(|(number, claim)| line.join(&tenant(number), claim, now));
    line.advance(now);
    assert_eq!(ids.map(|id| line.is_running(id)), [true, false, false, true]);
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(26),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn jobs_that_together_need_too_much_all_finish_within_the_budget(
        slots in 1..5usize,
        jobs in prop::collection::vec((0..3usize, 0..30u64, 0..70u64), 1..24),
    ) {
        let mut now = Instant::now();
        let mut line = Line::new(slots, 100);
        let mut arriving = jobs.into_iter();
        for _ in 0..5000 {
            now += TURN / 4;
            if let Some((number, held, more)) = arriving.next() {
                line.join(&tenant(number), Claim { held, most: held + more }, now);
            }
            for id in Vec::from_iter(line.jobs.keys().copied()) {
                let Job { claim, stage, .. } = line.jobs[&id];
                match stage {
                    Stage::Leaving => line.park(id, now),
                    Stage::Running | Stage::Growing(_) if line.must_yield(id, now) => {}
                    Stage::Running if claim.need() == 0 => line.leave(id),
                    Stage::Running => line.ask_for(id, Claim { held: claim.held + 1, ..claim }),
                    Stage::Queued | Stage::Growing(_) | Stage::Parked { .. } => {}
                }
                line.advance(now);
                prop_assert!(line.held() <= 100);
            }
        }
        prop_assert!(line.jobs.is_empty(), "a deadlock");
    }
}
