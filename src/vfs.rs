//! One mount's inodes, listings, handles and freshness. It knows nothing of FUSE.
//!
//! Lock order: a mount's `state`, a file's draft, the log, the reader, the cache. None is held across
//! the network. A change holds a `Claim` on its names instead, which stops only changes to those.

mod admin;
mod change;
mod cursor;
mod editing;
mod file;
mod foresight;
mod handles;
mod janitor;
mod jobs;
mod listing;
mod lookup;
mod names;
mod node;
mod observe;
mod overlay;
mod paging;
mod readdir;
mod rename;
mod retry;
mod shared;
mod shuffle;
mod space;
pub mod split;
mod stale_pages;
mod stat;
mod sweep;
mod tree;
mod walk;

use std::ops::Range;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant, SystemTime};

use parking_lot::Mutex;
use rustc_hash::{FxHashMap, FxHashSet};
use tokio::sync::Notify;
use tokio::task::JoinHandle;

use crate::error::Result;
use crate::read::Reader;
use crate::store::Store;
use crate::write::{Label, Log, Mode, Sender};
pub use admin::{Progress, Status};
pub use handles::Opening;
pub use node::Ino;
pub use observe::can_show;
pub use readdir::Listed;
pub use shared::{Settings, Shared};
pub use stale_pages::Route;
pub use stat::{Changes, Creator, Entry, Kind, Stat, Time, XattrMode};

pub const NAME_MAX: usize = 255;

pub type HandleId = u64;

/// Who may enter a mount, besides root.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    Owner,
    Group,
    Everyone,
}

impl Access {
    /// The mode of a blob that records none.
    pub fn default_mode(self, is_folder: bool) -> u16 {
        let mode = match self {
            Access::Owner => 0o755,
            Access::Group => 0o775,
            Access::Everyone => 0o777,
        };
        if is_folder { mode } else { mode & 0o666 }
    }
}

#[derive(Clone, Debug)]
pub struct Options {
    /// The mount point, such as `/mnt/x`. With the store's identity it names the journal.
    pub name: String,
    pub read_only: bool,
    pub write_back: bool,
    pub freshness: Duration,
    pub uid: u32,
    pub gid: u32,
    pub access: Access,
}

/// Something that the kernel has cached and has to drop.
pub enum Invalidation {
    Name(Ino, String),
    FolderName(Ino, String),
    Attributes(Ino),
    Pages(Ino, Range<u64>),
}

type Invalidator = Arc<dyn Fn(Invalidation) + Send + Sync>;

pub struct Vfs {
    pub options: Options,
    shared: Arc<Shared>,
    reader: Arc<Reader>,
    log: Arc<Log>,
    state: Mutex<State>,
    /// A claim has been released, or a change has ended.
    changed: Notify,
    was_refused_listing: AtomicBool,
    mounted_at: SystemTime,
    kernel: OnceLock<Invalidator>,
    activity: admin::Activity,
}

struct State {
    tree: tree::Tree,
    files: FxHashMap<HandleId, handles::Handle>,
    folders: FxHashMap<HandleId, readdir::FolderHandle>,
    next_handle: HandleId,
    claims: Vec<(u64, String)>,
    /// The files whose drafts point into other blobs.
    borrowers: FxHashSet<Ino>,
    /// The files whose blobs are being deleted or replaced. They cannot be opened until that is decided.
    leaving: FxHashSet<Ino>,
    retries: retry::Retries,
    /// The keys of the last change that met a conflict.
    last_refused: Option<Vec<String>>,
    last_pruned: Instant,
    rest_from_pruning: Duration,
    walk: walk::Walk,
    sweeps: sweep::Sweeps,
}

impl Vfs {
    /// Sends nothing but what an earlier run left in the journal.
    pub fn open(shared: &Arc<Shared>, store: Arc<dyn Store>, options: Options) -> Result<Arc<Self>> {
        let label = Label::new(&options.name, store.identity());
        let (folder, reader) = (shared.take_journal(&label)?, Reader::new(&shared.reads, store));
        let mode = match (options.read_only, options.write_back) {
            (true, _) => Mode::ReadOnly,
            (_, true) => Mode::WriteBack,
            _ => Mode::Durable,
        };
        let log = Log::open(&folder, &label, Sender::new(reader.clone(), shared.uploads.clone()), mode);
        let state = State {
            tree: tree::Tree::default(),
            files: FxHashMap::default(),
            folders: FxHashMap::default(),
            next_handle: 0,
            claims: Vec::new(),
            borrowers: FxHashSet::default(),
            leaving: FxHashSet::default(),
            retries: retry::Retries::default(),
            last_refused: None,
            last_pruned: Instant::now(),
            rest_from_pruning: Duration::ZERO,
            walk: walk::Walk::default(),
            sweeps: sweep::Sweeps::default(),
        };
        let vfs = Arc::new(Vfs {
            options,
            shared: shared.clone(),
            reader,
            log: log.inspect_err(|_| shared.release_journal(&folder))?,
            state: Mutex::new(state),
            changed: Notify::new(),
            was_refused_listing: false.into(),
            mounted_at: SystemTime::now(),
            kernel: OnceLock::new(),
            activity: admin::Activity::default(),
        });
        let weak = Arc::downgrade(&vfs);
        vfs.log.observe(weak.clone());
        tokio::spawn(janitor::run(weak));
        Ok(vfs)
    }

    pub fn store(&self) -> &dyn Store {
        &*self.reader.store
    }

    pub fn on_invalidation(&self, tell_kernel: impl Fn(Invalidation) + Send + Sync + 'static) {
        self.kernel.get_or_init(|| Arc::new(tell_kernel));
    }

    /// Telling the kernel takes locks that a waiting request may hold, so no request may wait for this.
    fn invalidate(&self, stale: Vec<Invalidation>) -> impl Future<Output = ()> + use<> {
        let kernel = self.kernel.get().filter(|_| !stale.is_empty()).cloned();
        let told: Option<JoinHandle<()>> =
            kernel.map(|tell| tokio::task::spawn_blocking(move || stale.into_iter().for_each(&*tell)));
        async move { drop(futures_util::future::OptionFuture::from(told).await) }
    }

    /// The oldest knowledge that a call which begins now may rely on.
    fn cutoff(&self) -> Option<Instant> {
        Instant::now().checked_sub(self.options.freshness)
    }

    /// How much longer knowledge as of then may be relied on.
    fn time_left(&self, as_of: Instant) -> Duration {
        self.options.freshness.saturating_sub(as_of.elapsed())
    }

    /// Waits until `attempt` gives something.
    async fn when<T>(&self, mut attempt: impl FnMut(&mut State) -> Option<T>) -> T {
        loop {
            let changed = self.changed.notified();
            if let Some(result) = attempt(&mut self.state.lock()) {
                return result;
            }
            changed.await;
        }
    }
}
