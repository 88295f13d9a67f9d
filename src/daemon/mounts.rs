//! For each mount point: what is wanted there, what is live, and bringing the two together.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, ensure};
use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::sync::SetOnce;
use tokio::task::{JoinHandle, block_in_place};

use super::live::{self, Live, Proved};
use super::protocol::{MountInfo, State};
use super::server::Peer;
use super::tree::Tree;
use crate::error::{Error, ErrorKind};
use crate::secrets::Secrets;
use crate::source::Http;
use crate::table::Spec;
use crate::vfs;

const FIRST_RETRY: Duration = Duration::from_secs(1);
const SLOWEST_RETRY: Duration = Duration::from_secs(60);

pub struct Mounts {
    pub tree: Tree,
    pub shared: Arc<vfs::Shared>,
    http: Http,
    secrets: Secrets,
    slots: Mutex<BTreeMap<String, Arc<Slot>>>,
    /// The table has been read once.
    known: SetOnce<()>,
    stopping: AtomicBool,
}

#[derive(Default)]
struct Slot {
    /// Held to mount or unmount, and never while a new store is proved.
    turn: tokio::sync::Mutex<Closing>,
    state: Mutex<SlotState>,
}

/// The last mount in a slot, while it waits for its requests to end. Until then it holds the journal.
#[derive(Default)]
struct Closing(Option<JoinHandle<()>>);

impl Closing {
    async fn finished(&mut self) {
        if let Some(task) = &mut self.0 {
            let _ = task.await;
            self.0 = None;
        }
    }
}

#[derive(Clone, Default)]
pub struct SlotState {
    pub wanted: Option<Spec>,
    pub live: Option<Arc<Live>>,
    pub failure: Option<Failure>,
}

#[derive(Clone)]
pub struct Failure {
    pub message: String,
    /// The service did not answer, so another try may take as long.
    pub unreachable: bool,
    delay: Duration,
    /// `None` while a retry runs.
    retry_at: Option<Instant>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Step {
    Add,
    Change,
    Remove,
    Keep,
}

/// What a command has seen to already.
#[derive(Clone, Default)]
pub struct Prepared {
    pub proved: Option<(Spec, Proved)>,
    /// The live mount has been found idle and drained, or is to go regardless.
    pub may_go: bool,
}

impl Step {
    pub fn between(live: Option<&Spec>, wanted: Option<&Spec>) -> Self {
        match (live, wanted) {
            (None, Some(_)) => Self::Add,
            (Some(_), None) => Self::Remove,
            (live, wanted) if live == wanted => Self::Keep,
            _ => Self::Change,
        }
    }
}

impl SlotState {
    pub fn served(&self) -> Option<&Arc<Live>> {
        self.live.as_ref().filter(|live| live.is_alive())
    }
}

impl Mounts {
    pub fn new(tree: Tree, shared: Arc<vfs::Shared>, secrets: Secrets) -> Self {
        let (slots, known, stopping) = Default::default();
        Self { tree, shared, http: Http::default(), secrets, slots, known, stopping }
    }

    fn slot(&self, path: &str) -> Arc<Slot> {
        self.slots.lock().entry(path.into()).or_default().clone()
    }

    pub fn state(&self, path: &str) -> SlotState {
        self.slots.lock().get(path).map(|slot| slot.state.lock().clone()).unwrap_or_default()
    }

    /// Every mount point that is wanted or live.
    pub fn states(&self) -> BTreeMap<String, SlotState> {
        let slots = self.slots.lock();
        let states = slots.iter().map(|(path, slot)| (path.clone(), slot.state.lock().clone()));
        states.filter(|(_, state)| state.wanted.is_some() || state.live.is_some()).collect()
    }

    /// Takes effect at the next `converge`.
    pub fn want(&self, path: &str, spec: Option<Spec>) {
        let slot = self.slot(path);
        let mut state = slot.state.lock();
        if state.wanted != spec {
            (state.wanted, state.failure) = (spec, None);
        }
    }

    pub fn set_known(&self) {
        let _ = self.known.set(());
    }

    pub async fn known(&self) {
        self.known.wait().await;
    }

    pub async fn connect(&self, spec: &Spec) -> Result<Proved> {
        Proved::connect(&self.http, &self.secrets, spec).await
    }

    /// Does all that is slow or likely to be refused in going to `wanted`, and changes nothing.
    pub async fn prepare(&self, path: &str, wanted: Option<&Spec>, force: bool) -> Result<Prepared> {
        let (state, mut proved) = (self.state(path), None);
        if let Some(spec) = wanted {
            block_in_place(|| live::check(&self.tree, path, spec))?;
            if state.live.is_none() {
                self.check_free(path).await?;
            }
            proved = Some((spec.clone(), self.connect(spec).await?));
        }
        let is_abandoned = |old: &Spec| !force && wanted.is_none_or(|new| new.source != old.source);
        if state.live.is_none() && state.wanted.as_ref().is_some_and(is_abandoned) {
            self.check_nothing_stranded(path).map_err(|error| anyhow!("{error}; mend it, or use --force"))?;
        }
        let stays = |live: &Live| {
            live.is_alive() && proved.as_ref().is_some_and(|(spec, new)| live.can_become(spec, Some(new)))
        };
        let leaving = state.live.filter(|live| !stays(live));
        if let Some(live) = leaving.as_ref().filter(|_| !force) {
            live.check_idle(path).await?;
            // A new mount of the same store takes over the journal, perhaps with the credential that it lacked.
            let store = |proved: &Proved| proved.connection.store.identity().to_owned();
            if !proved.as_ref().is_some_and(|(spec, new)| store(new) == store(&live.proved) && !spec.options.read_only)
            {
                live.drain(path).await?;
            }
        }
        Ok(Prepared { proved, may_go: leaving.is_some() })
    }

    /// Waits for another command that is mounting here, whose mount the kernel shows before its slot does.
    async fn check_free(&self, path: &str) -> Result<()> {
        let slot = self.slot(path);
        let _turn = slot.turn.lock().await;
        if self.state(path).live.is_none() { self.tree.check(path) } else { Ok(()) }
    }

    /// A mount that is down cannot be drained.
    fn check_nothing_stranded(&self, path: &str) -> Result<()> {
        let is_stranded = self.shared.idle_journals().iter().any(|journal| journal.mount == path);
        ensure!(!is_stranded, "{path} is down, and has changes that are not stored");
        Ok(())
    }

    /// Makes the mount point as it is wanted, with its secrets read anew. A failure is kept, and retried.
    pub async fn converge(&self, path: &str, prepared: Prepared) -> Result<Step> {
        let (slot, wanted) = (self.slot(path), self.state(path).wanted);
        let result = self.step(&slot, path, wanted.as_ref(), prepared).await;
        let mut state = slot.state.lock();
        if state.wanted == wanted {
            let earlier = state.failure.take();
            state.failure = result.as_ref().err().map(|error| {
                let message = format!("{error:#}");
                if earlier.as_ref().is_none_or(|earlier| earlier.message != message) {
                    tracing::warn!(mount = path, "{message}");
                }
                let delay = earlier.map_or(FIRST_RETRY, |earlier| (earlier.delay * 2).min(SLOWEST_RETRY));
                let unreachable =
                    error.downcast_ref::<Error>().is_some_and(|error| error.kind == ErrorKind::Unavailable);
                Failure { message, unreachable, delay, retry_at: Some(Instant::now() + delay) }
            });
        }
        result
    }

    async fn step(&self, slot: &Slot, path: &str, wanted: Option<&Spec>, mut prepared: Prepared) -> Result<Step> {
        let mut outcome = Step::between(self.state(path).served().map(|live| live.spec()).as_ref(), wanted);
        loop {
            let mut turn = slot.turn.lock().await;
            let state = self.state(path);
            ensure!(!self.stopping.load(Ordering::SeqCst), "the daemon is stopping");
            if state.wanted.as_ref() != wanted {
                // Whoever wants something else now will see to it.
                return Ok(Step::Keep);
            }
            let proved = prepared.proved.clone().filter(|(spec, _)| Some(spec) == wanted);
            let examined = proved.as_ref().map(|(_, proved)| proved);
            match (state.served(), wanted) {
                (Some(live), Some(spec)) if live.can_become(spec, examined) => {
                    if live.take_credential(spec).await? {
                        outcome = Step::Change;
                    }
                    if let Some(examined) = examined {
                        *live.notes.lock() = Some(examined.connection.notes.clone());
                    }
                    if live.notes.lock().is_some() {
                        return Ok(outcome);
                    }
                }
                (None, Some(_)) if state.live.is_some() => {
                    self.take_down(slot, &mut turn, path).await?;
                    continue;
                }
                (None, Some(_)) => block_in_place(|| self.tree.reserve(path))?,
                _ => {}
            }
            if (wanted.is_some() && proved.is_none()) || (state.live.is_some() && !prepared.may_go) {
                drop(turn);
                prepared = self.prepare(path, wanted, false).await?;
                continue;
            }
            self.take_down(slot, &mut turn, path).await?;
            if let Some((spec, proved)) = proved {
                turn.finished().await;
                let live = Live::mount(&self.shared, &self.tree, path, &spec, proved).await?;
                tracing::info!(mount = path, source = %spec.source, "mounted");
                slot.state.lock().live = Some(Arc::new(live));
            } else {
                block_in_place(|| self.tree.release(&self.tree.local(path)));
            }
            return Ok(outcome);
        }
    }

    /// What was written since the last drain stays in the journal.
    async fn take_down(&self, slot: &Slot, closing: &mut Closing, path: &str) -> Result<()> {
        let Some(live) = slot.state.lock().live.take() else { return Ok(()) };
        let detached = live.detach().await;
        closing.0 = Some(tokio::spawn(async move {
            live.vfs.close().await;
        }));
        // Only a forced unmount from a silent account takes longer, and that must hold up no other command.
        let _ = tokio::time::timeout(Duration::from_millis(200), closing.finished()).await;
        tracing::info!(mount = path, "unmounted");
        detached
    }

    /// Retries what failed, and brings back what someone else unmounted. It sends nothing while all is well.
    pub fn heal(self: &Arc<Self>) {
        for (path, slot) in self.slots.lock().iter() {
            let state = &mut *slot.state.lock();
            let is_due = match &mut state.failure {
                Some(failure) => failure.retry_at.take_if(|at| *at <= Instant::now()).is_some(),
                None => state.live.is_some() && state.served().is_none() && slot.turn.try_lock().is_ok(),
            };
            if is_due {
                let (mounts, path) = (self.clone(), path.clone());
                tokio::spawn(async move { mounts.converge(&path, Prepared::default()).await });
            }
        }
    }

    /// Unmounts everything, then waits for the service. Returns what could not be stored.
    pub async fn stop(&self) -> Vec<String> {
        self.stopping.store(true, Ordering::SeqCst);
        let slots = self.slots.lock().clone();
        let stops = slots.iter().map(|(path, slot)| async move {
            let mut turn = slot.turn.lock().await;
            turn.finished().await;
            let is_wanted = slot.state.lock().wanted.is_some();
            let live = slot.state.lock().live.take();
            let Some(live) = live else { return if is_wanted { self.check_nothing_stranded(path) } else { Ok(()) } };
            let (detached, drained) = (live.detach().await, live.drain(path).await);
            let unsent = live.vfs.close().await;
            drained.and(detached)?;
            anyhow::ensure!(unsent == 0, "{path} was still in use, and {unsent} late changes wait for the next start");
            Ok(())
        });
        let problems =
            join_all(stops).await.into_iter().filter_map(Result::err).map(|error| format!("{error:#}")).collect();
        self.tree.close();
        // The cache is disposable, so a slow disk does not hold the stop up for long.
        let _ = tokio::time::timeout(std::time::Duration::from_secs(5), self.shared.flush_cache()).await;
        problems
    }

    pub fn info(&self, path: &str, state: &SlotState) -> Option<MountInfo> {
        let (live, error) = (state.served(), state.failure.as_ref().map(|failure| failure.message.clone()));
        let mut info = MountInfo::stopped(path, &live.map(|live| live.spec()).or(state.wanted.clone())?);
        info.state = match (live, &error) {
            (Some(_), _) => State::Mounted,
            (None, Some(_)) => State::Failed,
            (None, None) => State::Starting,
        };
        if let Some(live) = live {
            info.read_only |= live.proved.connection.read_only;
            info.notes = live.notes.lock().clone().unwrap_or_default();
        }
        Some(MountInfo { local_path: Some(self.tree.shown(path)), error, ..info })
    }

    pub fn infos(&self, peer: Peer) -> Vec<MountInfo> {
        let infos = self.states().into_iter().filter_map(|(path, state)| self.info(&path, &state));
        // Errors and notes name secrets and describe credentials.
        infos
            .map(|info| if peer.is_admin() { info } else { MountInfo { error: None, notes: Vec::new(), ..info } })
            .collect()
    }
}
