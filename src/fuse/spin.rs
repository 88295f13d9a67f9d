//! Staying awake between the requests of a busy program.
//!
//! Each call is a round trip to this daemon, and waking a sleeping core takes longer than all the
//! rest of it. So when requests come back to back, the next is awaited by polling.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use parking_lot::Mutex;

/// Larger transfers keep the cores busy by themselves.
const SMALL_TRANSFER: u32 = 32 << 10;
const BACK_TO_BACK: Duration = Duration::from_micros(150);

#[derive(Default)]
pub struct Spinner {
    pub requests: OnceLock<OwnedFd>,
    last_reply: Mutex<Option<Instant>>,
}

impl Spinner {
    /// After a request that moved `len` bytes: returns when the kernel has another, or the program has paused.
    pub fn after_reply(&self, len: u32) {
        let now = Instant::now();
        let is_busy = self.last_reply.lock().replace(now).is_some_and(|last| now - last < BACK_TO_BACK);
        let Some(requests) = self.requests.get().filter(|_| is_busy && len <= SMALL_TRANSFER) else { return };
        let mut requests = [PollFd::new(requests.as_fd(), PollFlags::POLLIN)];
        while poll(&mut requests, PollTimeout::ZERO) == Ok(0) && now.elapsed() < BACK_TO_BACK {
            std::thread::yield_now();
        }
    }
}
