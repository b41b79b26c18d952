//! The store's promises, tested through its own interface on real files.

mod naming;
mod support;
