//! What all the mounts of one daemon share: the cache, the budgets and the journals' folder.

use std::collections::HashSet;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;

use crate::cache::{self, Cache};
use crate::error::{ErrorKind, Result};
use crate::files::private_folder;
use crate::host::{MIB, limit_idle_memory, release_idle_memory};
use crate::read;
use crate::write::{IdleJournal, Label, UploadMemory, limit_gathering};

/// The program itself, and the buffers of its connections.
const OVERHEAD: u64 = 48 * MIB;
/// The share of the memory budget that one node stands for, with room for long names and for growth between prunings.
const BUDGET_PER_NODE: u64 = 1200;
const BYTES_PER_ENTRY: u64 = 420;
const BUDGET_PER_PAGE: u64 = 16 * MIB;
const TRIM_EVERY: Duration = Duration::from_secs(2);

#[derive(Clone, Debug)]
pub struct Settings {
    pub memory_bytes: u64,
    pub cache_bytes: u64,
    pub cache_dir: PathBuf,
    pub journal_dir: PathBuf,
    pub speculate: bool,
}

pub struct Shared {
    pub(super) cache: Arc<Cache>,
    pub(super) reads: read::Shared,
    pub(super) uploads: UploadMemory,
    pub(super) memory_bytes: u64,
    /// Whether shrinking the cache makes room for the journals.
    pub(super) is_one_disk: bool,
    pub(super) nodes: AtomicUsize,
    journal_dir: PathBuf,
    open_journals: Mutex<HashSet<PathBuf>>,
}

impl Shared {
    pub fn open(settings: Settings) -> Result<Arc<Self>> {
        let Settings { memory_bytes, cache_bytes, cache_dir, journal_dir, speculate } = settings;
        private_folder(&journal_dir)?;
        // The cache's queue mostly holds the same bytes as the reader, and gathered blocks the same as
        // the uploads. What these shares leave is for nodes.
        let sixteenths = |count| memory_bytes.saturating_sub(OVERHEAD).max(memory_bytes / 4) / 16 * count;
        limit_idle_memory(sixteenths(2));
        limit_gathering(sixteenths(1));
        let cache = Cache::open(&cache_dir, cache_bytes, sixteenths(4))?;
        let device = |folder: &Path| fs::metadata(folder).ok().map(|metadata| metadata.dev());
        let shared = Arc::new(Shared {
            reads: read::Shared::new(cache.clone(), sixteenths(5), speculate),
            uploads: UploadMemory::new(sixteenths(4)),
            cache,
            memory_bytes,
            is_one_disk: device(&cache_dir) == device(&journal_dir),
            nodes: 0.into(),
            journal_dir,
            open_journals: Mutex::default(),
        });
        tokio::spawn(trim_memory(Arc::downgrade(&shared)));
        Ok(shared)
    }

    pub(super) fn most_nodes(&self) -> usize {
        (self.memory_bytes / BUDGET_PER_NODE) as usize
    }

    /// The most entries of one folder that are held at once. They may use the memory that other work leaves.
    pub(super) fn largest_listing(&self) -> usize {
        (self.memory_bytes.saturating_sub(OVERHEAD).max(self.memory_bytes / 4) / BYTES_PER_ENTRY) as usize
    }

    /// How many pages of listings may be on their way at once, for one folder or one walk.
    pub(super) fn most_pages(&self) -> usize {
        (self.memory_bytes / BUDGET_PER_PAGE).max(2) as usize
    }

    pub fn cache_status(&self) -> cache::Status {
        self.cache.status()
    }

    /// Waits until the cache has on disk what it has accepted, so that a stop loses none of it.
    pub async fn flush_cache(&self) {
        self.cache.settled().await;
    }

    pub fn idle_journals(&self) -> Vec<IdleJournal> {
        let folders =
            fs::read_dir(&self.journal_dir).into_iter().flatten().filter_map(|entry| Some(entry.ok()?.path()));
        folders
            .filter(|folder| !self.open_journals.lock().contains(folder))
            .filter_map(|folder| IdleJournal::read(&folder))
            .collect()
    }

    /// Deletes a journal that no live mount has open, with all its unsent work.
    pub fn discard_journal(&self, mount: &str, source: &str) -> Result<()> {
        let folder = self.take_journal(&Label::new(mount, source))?;
        let removed = fs::remove_dir_all(&folder);
        self.release_journal(&folder);
        Ok(removed?)
    }

    pub(super) fn take_journal(&self, label: &Label) -> Result<PathBuf> {
        let folder = label.folder_in(&self.journal_dir);
        match self.open_journals.lock().insert(folder.clone()) {
            true => Ok(folder),
            false => {
                Err(ErrorKind::Busy.because(format!("an earlier mount at {} is still closing; try again", label.mount)))
            }
        }
    }

    pub(super) fn release_journal(&self, folder: &Path) {
        self.open_journals.lock().remove(folder);
    }
}

async fn trim_memory(shared: Weak<Shared>) {
    while shared.strong_count() > 0 {
        tokio::time::sleep(TRIM_EVERY).await;
        release_idle_memory();
    }
}
