//! The store's promises, tested through its own interface on real files.

mod archive;
mod bucket;
mod budgets;
mod crashes;
mod damage;
mod deletion;
mod faulty;
mod fleet;
mod model;
mod naming;
mod outages;
mod privacy;
mod races;
mod recovery;
mod spares;
pub mod support;
mod turns;
