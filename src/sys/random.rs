//! Randomness that differs between clones of one process image.

use rustix::io::Errno;
use rustix::rand::{GetRandomFlags, getrandom};

/// Asks the kernel on every call. A generator with state in this process, glibc's included, would
/// be captured with it and give every restored clone the same values.
pub fn random_bytes<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    let mut filled = 0;
    while filled < N {
        match getrandom(&mut bytes[filled..], GetRandomFlags::empty()) {
            Ok(count) => filled += count,
            Err(Errno::INTR) => {}
            Err(error) => panic!("the kernel gives no random bytes: {error}"),
        }
    }
    bytes
}
