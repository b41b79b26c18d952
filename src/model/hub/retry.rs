//! Which failures of the hub are worth another try, and after how long. No I/O.

use std::time::Duration;

use reqwest::header::{HeaderMap, RETRY_AFTER};

pub const RETRIES: u32 = 5;
/// Twice the window of the hub's rate limits. A longer wait is left to whoever starts the server.
pub const LONGEST_WAIT: Duration = Duration::from_secs(600);

/// The statuses that the hub's own client tries again.
pub fn is_transient(status: u16) -> bool {
    matches!(status, 408 | 429 | 500 | 502 | 503 | 504)
}

pub fn backoff(retries_so_far: u32) -> Duration {
    Duration::from_millis(500 << retries_so_far)
}

/// The wait that a reply asks for. The hub says `RateLimit: "api";r=0;t=55` when no request remains
/// for the next 55 seconds.
pub fn requested_wait(headers: &HeaderMap) -> Option<Duration> {
    let header = |name: &str| headers.get(name)?.to_str().ok();
    let limit = |name: &str| {
        let mut fields = header("ratelimit")?.split([';', ',']);
        fields.find_map(|field| field.trim().strip_prefix(name)?.parse::<u64>().ok())
    };
    let reset = limit("t=").filter(|_| limit("r=") == Some(0));
    let seconds = reset.or_else(|| header(RETRY_AFTER.as_str())?.trim().parse().ok())?;
    // The hub rounds down.
    Some(Duration::from_secs(seconds).saturating_add(backoff(1)))
}
