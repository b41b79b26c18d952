//! What the server says about itself. None of it holds prompt text or keys, or can stall a request.

mod forward_pass;
mod logs;
mod metrics;
mod prefill_speed;
mod publisher;
mod trace;

pub use forward_pass::{Load, Pass, Prefill};
pub use logs::{announce, init_logs};
pub use metrics::{Gauges, Metrics};
pub use publisher::ForwardPasses;
