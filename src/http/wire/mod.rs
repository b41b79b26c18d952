//! Fields and reply parts that several routes share. What leaves here for the service is in range.

pub mod check;
pub mod envelope;
pub mod logprobs;
pub mod messages;
pub mod parts;
pub mod pictures;
pub mod prompts;
pub mod record;
pub mod refused;
pub mod report;
pub mod sampling;
pub mod timings;
pub mod tools;
pub mod turn;
