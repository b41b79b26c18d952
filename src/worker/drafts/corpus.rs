//! The text that a reply may copy from, indexed by what comes before each token. Pure.

use std::iter::{successors, zip};
use std::mem;

use crate::domain::Token;

/// A token is indexed under this many tokens before it, for each of these numbers.
const ORDERS: [usize; 4] = [1, 2, 4, 8];
/// How many of the latest places are looked at for each order, so that no text makes a search slow.
const PLACES_AN_ORDER: usize = 12;
const BUCKET_BITS: u32 = 14;

#[derive(Default)]
pub struct Corpus {
    text: Vec<Token>,
    chains: [Chain; ORDERS.len()],
}

/// Places that share a hash, latest first. Place 0 has nothing before it, and ends a chain.
struct Chain {
    latest: Vec<u32>,
    earlier: Vec<u32>,
}

impl Default for Chain {
    fn default() -> Self {
        Self { latest: vec![0; 1 << BUCKET_BITS], earlier: Vec::new() }
    }
}

impl Corpus {
    pub fn text(&self) -> &[Token] {
        &self.text
    }

    pub fn extend(&mut self, tokens: &[Token]) {
        let start = self.text.len();
        self.text.extend_from_slice(tokens);
        for (order, chain) in zip(ORDERS, &mut self.chains) {
            for place in start..self.text.len() {
                let latest = &mut chain.latest[bucket(&self.text[..place], order)];
                chain.earlier.push(mem::replace(latest, place as u32));
            }
        }
    }

    /// Places that probably come after the same tokens as `context` ends with. Some come twice.
    pub fn places_after(&self, context: &[Token]) -> impl Iterator<Item = usize> {
        zip(ORDERS, &self.chains).flat_map(move |(order, chain)| {
            let latest = chain.latest[bucket(context, order)] as usize;
            successors(Some(latest), |&place| chain.earlier.get(place).map(|&it| it as usize))
                .take_while(|&place| place > 0)
                .take(PLACES_AN_ORDER)
        })
    }

    /// How many of the tokens before `place` are those that `context` ends with.
    pub fn matched(&self, place: usize, context: &[Token]) -> usize {
        let backwards = zip(self.text[..place].iter().rev(), context.iter().rev());
        backwards.take_while(|(there, here)| there == here).count()
    }
}

fn bucket(context: &[Token], order: usize) -> usize {
    const MIXER: u32 = 0x9e37_79b1;
    let last = context.iter().rev().take(order);
    let hash = last.fold(0, |hash: u32, token| (hash.rotate_left(9) ^ token).wrapping_mul(MIXER));
    (hash >> (u32::BITS - BUCKET_BITS)) as usize
}
