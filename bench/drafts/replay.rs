//! Runs the worker's drafter over recorded replies, and prints the tokens a pass and the gain.
//!
//! The arguments are `WIDTH=COST`. Standard input has three lines of tokens for each call: its prompt,
//! a sibling's reply, and its reply.

#![allow(dead_code)]

use std::collections::HashMap;
use std::time::Duration;

use drafts::{Drafter, Load, Pace};

#[path = "../../src/worker/drafts/mod.rs"]
mod drafts;

mod domain {
    pub type Token = u32;
}

/// SmolLM2's.
const END_OF_TURN: u32 = 2;
const WIDEST: usize = 32;
/// A sibling's reply comes with this much of its prompt, which is the chat template's.
const LEAD_IN: usize = 5;

fn main() {
    let mut costs = HashMap::from([(1, 1.0)]);
    for argument in std::env::args().skip(1) {
        let (width, cost) = argument.split_once('=').unwrap();
        costs.insert(width.parse::<usize>().unwrap(), cost.parse::<f32>().unwrap());
    }
    let parse = |line: String| line.split_whitespace().map(|it| it.parse().unwrap()).collect();
    let lines: Vec<Vec<u32>> = std::io::stdin().lines().map(Result::unwrap).map(parse).collect();

    let load = Load::new(1, 0);
    let mut pace = Pace::default();
    let mut written = 0;
    let mut passes = 0;
    let mut spent = 0.0;
    for [prompt, sibling, reply] in lines.as_chunks().0 {
        let guess = [&prompt[prompt.len() - LEAD_IN..], sibling].concat();
        let guesses = if sibling.is_empty() { Vec::new() } else { vec![guess] };
        let mut drafter = Drafter::new(prompt.len(), guesses);
        let tokens = [prompt, reply, &[END_OF_TURN][..]].concat();
        let mut known = prompt.len() + 1;
        pace.interrupt();
        while known < tokens.len() {
            let draft = drafter.draft(&tokens[..known], &[], WIDEST - 1, |it| it == END_OF_TURN);
            let width = pace.width(load, std::slice::from_ref(&draft), WIDEST);
            let tried = draft.tokens.iter().take(width - 1).zip(&tokens[known..]);
            let gained = 1 + tried.take_while(|(drafted, actual)| drafted == actual).count();
            pace.record(load, width, Duration::from_secs_f32(costs[&width]));
            known += gained;
            written += gained;
            passes += 1;
            spent += costs[&width];
        }
    }
    println!("{:.2} {:.2}", written as f32 / passes as f32, written as f32 / spent);
}
