//! What the store keeps in memory. Each part has a bound that does not depend on the store's size.

mod buffers;
mod filter;
mod ram;
mod waiting;
mod weak;

pub use buffers::Buffers;
pub use filter::Filter;
pub use ram::{Bytes, Loose, Ram, User};
pub use waiting::{Status, Waiting};
pub use weak::WeakMap;
