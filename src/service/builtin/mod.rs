//! The built-in worker as the server sees it: its process and its slots.

mod backend;
mod blanks;
mod budget;
mod line;
mod memory;
mod slots;
mod worker;

pub use backend::Builtin;
pub use memory::{Delivery, ParkedMemory, SlotMemory};
pub use slots::{Demand, Lease, Reservation, Resident};
pub use worker::{Guided, Worker};
