//! What the daemon asks of a mount on a person's behalf: sync, status, recover and the cache commands.

use std::fs::File;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use futures_util::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::Semaphore;

use super::node::{Ino, Node};
use super::tree::Tree;
use super::{Invalidation, Vfs};
use crate::cache::LARGEST_EXTENT;
use crate::error::{Error, ErrorKind, Incident, Result};
use crate::read::Blob;
use crate::store::Tier;
use crate::write::Parked;

const LISTINGS_IN_FLIGHT: usize = 32;
const WARMED_AT_ONCE: usize = 256;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Status {
    pub open_files: usize,
    pub unsent: usize,
    pub unsent_bytes: u64,
    pub parked: usize,
    /// Passed to and from programs. What the kernel serves from its own cache is not seen.
    pub read_bytes: u64,
    pub written_bytes: u64,
    /// Taken from the disk cache, and from the service instead.
    pub cache_hit_bytes: u64,
    pub cache_miss_bytes: u64,
    /// Leaving out answers such as "no such file".
    pub failed_calls: u64,
    pub last_error: Option<Incident>,
}

/// What programs have done with a mount.
#[derive(Default)]
pub(super) struct Activity {
    pub read_bytes: AtomicU64,
    pub written_bytes: AtomicU64,
    failed_calls: AtomicU64,
    last_failure: Mutex<Option<Incident>>,
}

#[derive(Debug, Default)]
pub struct Progress {
    pub files_total: AtomicU64,
    pub files_done: AtomicU64,
    pub bytes_total: AtomicU64,
    pub bytes_done: AtomicU64,
}

impl Vfs {
    /// Waits until the service has all that was closed or changed so far.
    pub async fn sync(&self) -> Result<()> {
        let outcome = self.log.drain("").await;
        match self.log.backlog().parked {
            0 => outcome,
            parked => Err(ErrorKind::Other
                .because(format!("{parked} of its changes did not reach the service; see `lakemount recover`"))),
        }
    }

    /// Stops sending, and lets go of the journal. Returns how many changes wait there unsent for the next mount.
    pub async fn close(&self) -> usize {
        let unsent = self.log.close().await;
        self.shared.release_journal(self.log.spools.folder());
        unsent
    }

    pub fn status(&self) -> Status {
        let (backlog, activity) = (self.log.backlog(), &self.activity);
        let errors = [backlog.last_error, activity.last_failure.lock().clone()];
        Status {
            open_files: self.state.lock().files.len(),
            unsent: backlog.unsent,
            unsent_bytes: backlog.unsent_bytes,
            parked: backlog.parked,
            read_bytes: activity.read_bytes.load(Relaxed),
            written_bytes: activity.written_bytes.load(Relaxed),
            cache_hit_bytes: self.reader.hit_bytes.load(Relaxed),
            cache_miss_bytes: self.reader.miss_bytes.load(Relaxed),
            failed_calls: activity.failed_calls.load(Relaxed),
            last_error: errors.into_iter().flatten().max_by(|a, b| a.unix_time.total_cmp(&b.unix_time)),
        }
    }

    /// Whether any file or folder is open or mapped.
    pub fn has_handles(&self) -> bool {
        let state = self.state.lock();
        !state.files.is_empty() || !state.folders.is_empty()
    }

    /// The path that a node has or last had, followed by `name` unless that is empty.
    pub fn last_path(&self, ino: Ino, name: &str) -> String {
        let tree = &self.state.lock().tree;
        let above = tree.lineage(ino).filter_map(|ino| Some(tree.node(ino).ok()?.name.as_str()));
        let mut names: Vec<_> = [name].into_iter().chain(above).filter(|name| !name.is_empty()).collect();
        names.reverse();
        names.join("/")
    }

    pub fn note_failure(&self, operation: &str, path: &str, error: &Error) {
        self.activity.failed_calls.fetch_add(1, Relaxed);
        *self.activity.last_failure.lock() = Some(Incident::now(operation, path, error));
    }

    pub fn parked(&self) -> Vec<Parked> {
        self.log.parked()
    }

    /// Returns how many bytes, of the version that the change began from, are no longer to be had.
    pub async fn save_parked(&self, id: &str, file: File) -> Result<u64> {
        self.log.save_parked(id, file).await
    }

    pub async fn retry_parked(&self, id: &str, overwrite: bool) -> Result<()> {
        if self.options.read_only {
            return Err(
                ErrorKind::ReadOnly.because("the mount is read-only; make it writable with `update-mount` first")
            );
        }
        for key in self.log.retry_parked(id, overwrite).await? {
            self.forget(&key).await;
        }
        Ok(())
    }

    pub fn discard_parked(&self, id: &str) -> Result<()> {
        self.log.discard_parked(id)
    }

    /// The service has been changed at or beneath `key` behind this mount, which is to show that at once.
    pub async fn forget(&self, key: &str) {
        let names = {
            let tree = &mut self.state.lock().tree;
            let known = tree.find(key).map(|ino| tree.subtree(ino)).unwrap_or_default();
            let folders = known.iter().filter_map(|&ino| Some((ino, tree.folder(ino).ok()?)));
            let beneath = folders.flat_map(|(ino, folder)| folder.children.keys().map(move |name| (ino, name)));
            let mut names: Vec<_> = beneath.map(|(ino, name)| tree.invalidation(ino, name)).collect();
            names.extend(tree.doubt_key(key).map(|(parent, name)| tree.invalidation(parent, name)));
            names
        };
        self.invalidate(names).await;
    }

    /// What `take` makes of the files at or beneath `key`, until there are `most`, by listings no older than `cutoff`.
    /// It holds on to no node, as any may be dropped while it waits.
    pub(super) async fn files_under<T>(
        self: &Arc<Self>,
        key: String,
        (cutoff, most): (Option<Instant>, usize),
        take: fn(&Self, &Tree, Ino) -> Option<T>,
    ) -> Result<Vec<T>> {
        let (mut files, mut level) = (Vec::new(), vec![key]);
        while !level.is_empty() && files.len() < most {
            let visit = |key: String| async move {
                loop {
                    let ino = self.resolve(&key).await?;
                    let is_folder = self.state.lock().tree.node(ino).map(Node::is_folder);
                    if is_folder == Ok(true) {
                        self.ensure_listed(ino, cutoff).await?;
                    }
                    let tree = &self.state.lock().tree;
                    let children: Vec<Ino> = match tree.node(ino).map(|node| &node.folder) {
                        Ok(None) => vec![ino],
                        Ok(Some(folder)) if folder.listed.is_some() => folder.children.values().copied().collect(),
                        _ => continue,
                    };
                    let (folders, files): (Vec<_>, Vec<_>) =
                        children.into_iter().partition(|&child| tree.folder(child).is_ok());
                    let files: Vec<T> = files.into_iter().filter_map(|file| take(self, tree, file)).collect();
                    return Result::<_>::Ok((
                        files,
                        Vec::from_iter(folders.into_iter().map(|folder| tree.last_key(folder))),
                    ));
                }
            };
            let in_flight = LISTINGS_IN_FLIGHT.min(2 * self.shared.most_pages());
            let found: Vec<_> =
                stream::iter(std::mem::take(&mut level)).map(visit).buffered(in_flight).try_collect().await?;
            for (own, subfolders) in found {
                files.extend(own);
                level.extend(subfolders);
            }
        }
        Ok(files)
    }

    async fn blobs_under(self: &Arc<Self>, key: &str) -> Result<Vec<(Ino, Arc<Blob>)>> {
        let blob = |vfs: &Self, tree: &Tree, ino| {
            Some((ino, vfs.reader.blob(tree.key(ino).ok()?, tree.node(ino).ok()?.object.clone()?)))
        };
        self.files_under(key.to_owned(), (self.cutoff(), usize::MAX), blob).await
    }

    /// Brings all at or beneath `key` into the disk cache, archived blobs aside.
    pub async fn warm(self: &Arc<Self>, key: &str, progress: Arc<Progress>) -> Result<()> {
        let Some(cache) = self.reader.cache() else { return self.resolve(key).await.map(drop) };
        let mut blobs = self.blobs_under(key).await?;
        blobs.retain(|(_, blob)| blob.object.details.tier != Tier::Archive);
        let total: u64 = blobs.iter().map(|(_, blob)| blob.object.size).sum();
        if total > cache.budget() {
            let message = format!(
                "that is {total} bytes, and the cache holds {}; warm a part, or raise its size",
                cache.budget()
            );
            return Err(ErrorKind::TooLarge.because(message));
        }
        progress.files_total.fetch_add(blobs.len() as u64, Relaxed);
        progress.bytes_total.fetch_add(total, Relaxed);
        let pieces = |(at, (_, blob)): (usize, &(Ino, Arc<Blob>))| {
            (0..blob.object.size.max(1)).step_by(LARGEST_EXTENT as usize).map(move |start| (at, start))
        };
        let pieces: Vec<(usize, u64)> = blobs.iter().enumerate().flat_map(pieces).collect();
        let memory = Semaphore::new((self.shared.memory_bytes / 4).max(LARGEST_EXTENT) as usize);
        let (blobs, progress, memory) = (&blobs, &progress, &memory);
        let warm = |(at, start): (usize, u64)| async move {
            let blob = &blobs[at].1;
            let end = blob.object.size.min(start + LARGEST_EXTENT);
            let _room = memory.acquire_many((end - start) as u32).await;
            self.reader
                .warm(blob, start..end)
                .await
                .map_err(|error| error.kind.because(format!("{:?}: {error}", blob.key)))?;
            progress.bytes_done.fetch_add(end - start, Relaxed);
            progress.files_done.fetch_add(u64::from(end == blob.object.size), Relaxed);
            Ok(())
        };
        let outcome = stream::iter(pieces).map(warm).buffer_unordered(WARMED_AT_ONCE).try_collect().await;
        cache.settled().await;
        outcome
    }

    /// Drops all at or beneath `key` from every cache, the kernel's too, and says how many bytes of disk that frees.
    pub async fn evict(self: &Arc<Self>, key: &str) -> Result<u64> {
        let blobs = self.blobs_under(key).await?;
        let freed = blobs.iter().map(|(_, blob)| self.reader.evict(blob)).sum();
        self.invalidate(blobs.iter().map(|(ino, _)| Invalidation::Pages(*ino, 0..i64::MAX as u64)).collect()).await;
        self.shared.cache.settled().await;
        Ok(freed)
    }
}
