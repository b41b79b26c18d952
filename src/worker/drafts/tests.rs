use std::time::Duration;

use super::*;
use crate::domain::Token;

const END_OF_TURN: Token = 1;

/// Tokens of which none comes twice, in this text or another.
fn text(topic: Token, length: Token) -> Vec<Token> {
    (0..length).map(|at| topic * 1000 + at * 7 % 997).collect()
}

fn draft(prompt: &[Token], guesses: Vec<Vec<Token>>, reply: &[Token], forced: &[Token]) -> Draft {
    let mut drafter = Drafter::new(prompt.len(), guesses);
    drafter.draft(&[prompt, reply].concat(), forced, 8, |token| token == END_OF_TURN)
}

fn certain(length: usize) -> Draft {
    Draft { tokens: vec![2; length], chances: vec![1.0; length] }
}

/// A pace that has seen passes of every width, on a machine whose speed keeps changing.
fn measured(load: Load, cost: impl Fn(usize) -> f32) -> Pace {
    let mut pace = Pace::default();
    for (round, width) in [2, 4, 8, 16, 32, 3, 6, 12, 24].repeat(6).into_iter().enumerate() {
        let one = Duration::from_millis([20, 50, 30][round % 3]);
        pace.interrupt();
        pace.record(load, 1, one);
        pace.record(load, width, one.mul_f32(cost(width)));
    }
    pace
}

#[test]
fn a_copy_is_followed_and_grows_more_likely() {
    let prompt = text(1, 100);
    let [short, long] = [2, 30].map(|copied| draft(&prompt, Vec::new(), &prompt[..copied], &[]));
    assert_eq!(short.tokens[..2], prompt[2..4]);
    assert_eq!(long.tokens, prompt[30..38]);
    assert!(short.chances[1] < long.chances[7]);
    assert!(draft(&prompt, Vec::new(), &text(2, 5), &[]).tokens.is_empty());
}

#[test]
fn a_copy_goes_on_after_a_token_is_replaced() {
    let prompt = text(1, 100);
    let reply = [&prompt[..40], &[9]].concat();
    assert_eq!(draft(&prompt, Vec::new(), &reply, &[]).tokens[..2], prompt[41..43]);
}

#[test]
fn a_guessed_text_is_trusted_from_its_first_token_to_its_last() {
    let guess = text(2, 6);
    let prompt = text(1, 100);
    let draft = draft(&prompt, vec![[&prompt[84..], &guess].concat()], &guess[..1], &[]);
    assert_eq!(draft.tokens, guess[1..]);
    assert!(draft.chances[4] > 0.5, "{draft:?}");
}

#[test]
fn a_draft_stops_before_the_end_of_a_turn() {
    let prompt = [text(1, 20), vec![END_OF_TURN], text(2, 20)].concat();
    assert_eq!(draft(&prompt, Vec::new(), &prompt[..17], &[]).tokens, prompt[17..20]);
}

#[test]
fn forced_tokens_come_first_and_the_text_goes_on_from_them() {
    let prompt = text(1, 100);
    assert_eq!(draft(&prompt, Vec::new(), &[9], &prompt[50..54]).tokens, prompt[50..58]);
}

#[test]
fn guesses_that_keep_failing_are_given_up() {
    let prompt = text(1, 900);
    let shuffled = Vec::from_iter((0..200).map(|at| prompt[at * 101 % 900]));
    let [early, late] = [1, 200].map(|length| draft(&prompt, Vec::new(), &shuffled[..length], &[]));
    let load = Load::new(1, 0);
    assert!(Pace::default().width(load, &[early], 32) > 1);
    assert_eq!(Pace::default().width(load, &[late], 32), 1);
}

#[test]
fn the_width_follows_the_measured_cost() {
    let load = Load::new(1, 0);
    let likely =
        || [Draft { tokens: vec![2; 7], chances: vec![0.7, 0.5, 0.4, 0.3, 0.2, 0.2, 0.1] }];
    let cheap = measured(load, |width| 1.0 + width as f32 / 100.0);
    assert_eq!(cheap.width(load, &likely(), 32), 8);
    assert_eq!(cheap.width(load, &likely(), 5), 4);

    let dear = measured(load, |width| width as f32);
    assert_eq!(dear.width(load, &likely(), 32), 1);
    assert!(dear.width(Load::new(1, 9000), &likely(), 32) > 1, "another depth has its own costs");
}

#[test]
fn a_draft_must_also_pay_for_the_switch_back() {
    let load = Load::new(1, 0);
    let width = |switch_ms: u64| {
        let mut pace = Pace::default();
        for (width, ms) in [(2, 105 + switch_ms), (1, 100 + switch_ms), (1, 100)].repeat(30) {
            pace.record(load, width, Duration::from_millis(ms));
        }
        pace.width(load, &[Draft { tokens: vec![2], chances: vec![0.35] }], 32)
    };
    assert_eq!([0, 20].map(width), [2, 1]);
}

#[test]
fn one_stalled_pass_does_not_end_drafts() {
    let load = Load::new(1, 0);
    let mut pace = Pace::default();
    pace.record(load, 1, Duration::from_millis(20));
    pace.record(load, 8, Duration::from_secs(20));
    assert_eq!(pace.width(load, &[certain(7)], 32), 8);
}

#[test]
fn one_reply_does_not_speed_up_at_the_cost_of_many() {
    let mut drafts = Vec::from_iter((0..7).map(|_| Draft::default()));
    drafts.push(certain(3));
    assert_eq!(Pace::default().width(Load::new(8, 0), &drafts, 4), 1);
    drafts.fill_with(|| certain(3));
    assert_eq!(Pace::default().width(Load::new(8, 0), &drafts, 4), 4);
}
