//! Makes one vector of a text's hidden states, as the model asks.

use crate::domain::Pooling;

pub struct Pool {
    pooling: Pooling,
    sum: Vec<f64>,
}

impl Pool {
    pub fn new(pooling: Pooling) -> Self {
        Self { pooling, sum: Vec::new() }
    }

    /// The position of the first token whose hidden state is needed.
    pub fn start(&self, prompt_tokens: u32) -> u32 {
        if self.pooling == Pooling::Last { prompt_tokens - 1 } else { 0 }
    }

    /// Takes the hidden states of the next `count` tokens.
    pub fn add(&mut self, states: &[f32], count: u32) {
        for state in states.chunks(states.len() / count as usize) {
            if self.pooling == Pooling::First && !self.sum.is_empty() {
                return;
            }
            self.sum.resize(state.len(), 0.0);
            for (sum, &number) in self.sum.iter_mut().zip(state) {
                *sum += f64::from(number);
            }
        }
    }

    /// It has length 1, so a sum is as good as a mean.
    pub fn vector(&self) -> Vec<f32> {
        let length = self.sum.iter().map(|x| x * x).sum::<f64>().sqrt().max(f64::MIN_POSITIVE);
        self.sum.iter().map(|x| (x / length) as f32).collect()
    }
}
