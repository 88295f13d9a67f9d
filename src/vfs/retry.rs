//! The kernel repeats a call that gets ESTALE, but only once. So what a thread looks up for its second
//! try is held open for it, and a name that this host keeps replacing can always be opened.

use std::sync::Arc;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use super::handles::Opening;
use super::node::Ino;
use super::{HandleId, State, Vfs};
use crate::error::{ErrorKind, Result};

/// The second try may never get here: the kernel can refuse it, or its thread be killed.
const AWAITED_FOR: Duration = Duration::from_secs(1);

/// The threads that have been sent round again, by id.
pub type Retries = FxHashMap<u32, Retry>;

pub struct Retry {
    since: Instant,
    held: Option<HandleId>,
}

impl State {
    pub fn is_retrying(&self, pid: u32) -> bool {
        self.retries.get(&pid).is_some_and(|retry| retry.since.elapsed() < AWAITED_FOR)
    }
}

impl Vfs {
    /// Runs a call on a node that its thread has just looked up.
    pub async fn attempt<T>(self: &Arc<Self>, pid: u32, call: impl Future<Output = Result<T>>) -> Result<T> {
        let outcome = call.await;
        let state = &mut *self.state.lock();
        self.end_retry(state, pid);
        if outcome.as_ref().is_err_and(|error| error.kind == ErrorKind::Changed) {
            state.retries.retain(|_, retry| retry.held.is_some() || retry.since.elapsed() < AWAITED_FOR);
            state.retries.insert(pid, Retry { since: Instant::now(), held: None });
        }
        outcome
    }

    /// Holds a file, whose blob is not leaving, until the thread's next `attempt`.
    pub(super) fn hold_for_retry(self: &Arc<Self>, state: &mut State, pid: u32, ino: Ino) -> Result<()> {
        let since = self.end_retry(state, pid).unwrap_or_else(Instant::now);
        let (vfs, held) = (self.clone(), self.add_handle(state, ino, Opening::default())?);
        state.retries.insert(pid, Retry { since, held: Some(held) });
        tokio::spawn(async move {
            tokio::time::sleep(AWAITED_FOR).await;
            let state = &mut *vfs.state.lock();
            if state.retries.get(&pid).is_some_and(|retry| retry.held == Some(held)) {
                vfs.end_retry(state, pid);
            }
        });
        Ok(())
    }

    /// Says when it began.
    pub(super) fn end_retry(self: &Arc<Self>, state: &mut State, pid: u32) -> Option<Instant> {
        let Retry { since, held } = state.retries.remove(&pid)?;
        if let Some(held) = held {
            let vfs = self.clone();
            tokio::spawn(async move { vfs.release(held).await });
        }
        Some(since)
    }
}
