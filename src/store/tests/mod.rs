//! The store's promises, tested through its own interface on real files.

mod archive;
mod budgets;
mod crashes;
mod damage;
mod deletion;
mod faulty;
mod model;
mod naming;
mod support;
