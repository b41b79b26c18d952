//! What gets a name, and what goes first. Nothing here does I/O or reads a clock.

pub mod eviction;
pub mod naming;
