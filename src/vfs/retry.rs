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
    held: Option<Hold>,
}

/// A handle that is closed when this is dropped, which may be under the state's lock.
struct Hold {
    vfs: Arc<Vfs>,
    ino: Ino,
    id: HandleId,
}

impl Drop for Hold {
    fn drop(&mut self) {
        let (vfs, id) = (self.vfs.clone(), self.id);
        tokio::spawn(async move { vfs.release(id).await });
    }
}

impl State {
    pub fn is_retrying(&self, pid: u32) -> bool {
        self.retries.get(&pid).is_some_and(|retry| retry.since.elapsed() < AWAITED_FOR)
    }
}

impl Vfs {
    /// Runs a call on a node that its thread has just looked up.
    pub async fn attempt<T>(&self, pid: u32, ino: Ino, call: impl Future<Output = Result<T>>) -> Result<T> {
        let (is_last_try, _held) = {
            let state = &mut *self.state.lock();
            let (is_retrying, retry) = (state.is_retrying(pid), state.retries.remove(&pid));
            // A hold on another node is left over from a call that has ended.
            let held = retry.and_then(|retry| retry.held);
            (is_retrying && held.as_ref().is_none_or(|held| held.ino == ino), held)
        };
        let outcome = call.await;
        if !is_last_try && outcome.as_ref().is_err_and(|error| error.kind == ErrorKind::Changed) {
            let retries = &mut self.state.lock().retries;
            retries.retain(|_, retry| retry.held.is_some() || retry.since.elapsed() < AWAITED_FOR);
            retries.insert(pid, Retry { since: Instant::now(), held: None });
        }
        outcome
    }

    /// Holds a file, whose blob is not leaving, until the thread's next `attempt` has ended.
    pub(super) fn hold_for_retry(self: &Arc<Self>, state: &mut State, pid: u32, ino: Ino) -> Result<()> {
        let (vfs, id) = (self.clone(), self.add_handle(state, ino, Opening::default())?);
        let retry = state.retries.entry(pid).or_insert(Retry { since: Instant::now(), held: None });
        retry.held = Some(Hold { vfs: vfs.clone(), ino, id });
        tokio::spawn(async move {
            tokio::time::sleep(AWAITED_FOR).await;
            vfs.state.lock().retries.retain(|_, retry| retry.held.as_ref().is_none_or(|held| held.id != id));
        });
        Ok(())
    }
}
