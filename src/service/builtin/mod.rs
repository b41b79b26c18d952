//! The built-in worker as the server sees it: its process, its slots and its store.

mod backend;
mod slots;
mod worker;

pub use backend::Builtin;
pub use slots::{Lease, Reservation, Resident};
pub use worker::Worker;
