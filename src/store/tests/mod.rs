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
mod privacy;
mod races;
pub mod support;
