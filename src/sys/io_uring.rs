//! Keeping io_uring, which CRIU cannot capture, from programs that have no switch for it.

#![allow(unsafe_code)]

use std::io;

use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET, BPF_W, sock_filter, sock_fprog};

/// Makes the kernel seem to lack io_uring, for this thread and all that it starts.
pub fn hide_io_uring() -> io::Result<()> {
    let step =
        |code: u32, k, skip_if_not| sock_filter { code: code as u16, jt: 0, jf: skip_if_not, k };
    // The call's number comes first in a filter's input, and is the same on every architecture.
    let mut steps = [
        step(BPF_LD | BPF_W | BPF_ABS, 0, 0),
        step(BPF_JMP | BPF_JEQ, libc::SYS_io_uring_setup as u32, 1),
        step(BPF_RET, libc::SECCOMP_RET_ERRNO | libc::ENOSYS as u32, 0),
        step(BPF_RET, libc::SECCOMP_RET_ALLOW, 0),
    ];
    let filter = sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    // Without it, only a privileged process may have a filter.
    rustix::thread::set_no_new_privs(true)?;
    let mode = libc::c_ulong::from(libc::SECCOMP_MODE_FILTER);
    // SAFETY: the kernel only copies the filter, whose steps outlive the call.
    let outcome = unsafe { libc::prctl(libc::PR_SET_SECCOMP, mode, &raw const filter) };
    if outcome == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}
