//! Blob bytes on disk by store, name and version, shared by all mounts under one budget.
//!
//! The cache is disposable: whatever goes wrong here is a miss. It does not know who may read what.

mod extent_file;
mod filler;
mod index;

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::{SyncSender, sync_channel};
use std::time::{SystemTime, UNIX_EPOCH};
use std::{fs, io, thread};

use bytes::Bytes;
use parking_lot::{Mutex, RwLock};
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;

use crate::files::private_folder;
use crate::host::{Buffer, MIB, digest};
pub use extent_file::Checksums;
use extent_file::ExtentFile;
use index::{Extent, Index, Place};

/// The folder's name carries the format's version.
const FOLDER: &str = "extents-v2";
const ANY_VERSION: &str = "extents-v";
pub const LARGEST_EXTENT: u64 = 2 * MIB;
/// Once the cache is full, one blob may push out this share of it and no more.
const ONE_BLOBS_SHARE: u64 = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct BlobId {
    name: u128,
    version: u64,
}

impl BlobId {
    pub fn new(store: &str, key: &str, version: &str) -> Self {
        BlobId { name: digest(&[store, key]), version: digest(&[version]) as u64 }
    }
}

/// A local file that holds a blob's bytes at their own offsets, until the cache has copied them.
pub trait Lender: Send + Sync {
    fn read_at(&self, into: &mut [u8], offset: u64) -> io::Result<()>;
}

/// Bytes for the cache, with those of their checksums that were worked out as they arrived.
pub struct Fresh {
    pub data: Bytes,
    pub checksums: Checksums,
}

impl From<Bytes> for Fresh {
    fn from(data: Bytes) -> Self {
        Fresh { data, checksums: Checksums::default() }
    }
}

/// An extent that was there when it was looked up.
pub struct Hit(Extent);

impl Hit {
    pub fn end(&self) -> u64 {
        self.0.file.range().end
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Status {
    pub used_bytes: u64,
    pub budget_bytes: u64,
    pub entries: usize,
    pub hit_bytes: u64,
    pub miss_bytes: u64,
}

/// Lock order: `disk`, then `index`.
pub struct Cache {
    folder: PathBuf,
    budget: u64,
    most_queued: u64,
    index: Mutex<Index>,
    /// Shared while files are written, renamed or removed.
    disk: RwLock<()>,
    wake_filler: SyncSender<()>,
    progress: Notify,
    next_stamp: AtomicU64,
    hit_bytes: AtomicU64,
    miss_bytes: AtomicU64,
}

impl Cache {
    /// `most_queued` bounds the memory that waits for the disk. A folder that cannot be used gives
    /// a cache that holds nothing.
    pub fn open(parent: &Path, budget: u64, most_queued: u64) -> io::Result<Arc<Self>> {
        remove_other_versions(parent);
        let folder = parent.join(FOLDER);
        let (files, budget) = match scan(&folder) {
            Ok(files) => (files, budget),
            Err(error) => {
                tracing::warn!(folder = ?folder, %error, "running without a disk cache");
                (Vec::new(), 0)
            }
        };
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos() as u64;
        let next_stamp = files.last().map_or(now, |newest| now.max(newest.stamp.saturating_add(1)));
        let (wake_filler, wakeups) = sync_channel(1);
        let cache = Arc::new(Cache {
            folder,
            budget,
            most_queued,
            index: Mutex::default(),
            disk: RwLock::default(),
            wake_filler,
            progress: Notify::new(),
            next_stamp: next_stamp.into(),
            hit_bytes: 0.into(),
            miss_bytes: 0.into(),
        });
        cache.change(|index| {
            files.into_iter().for_each(|file| index.add(Extent { file, place: Place::Filed(file.blob) }))
        });
        let wakeups = Arc::new(Mutex::new(wakeups));
        for _ in 0..filler::THREADS {
            let (weak, wakeups) = (Arc::downgrade(&cache), wakeups.clone());
            thread::Builder::new().name("cache-filler".into()).spawn(move || filler::run(&weak, &wakeups))?;
        }
        Ok(cache)
    }

    pub fn budget(&self) -> u64 {
        self.budget
    }

    pub fn status(&self) -> Status {
        let index = self.index.lock();
        Status {
            used_bytes: index.used,
            budget_bytes: self.budget,
            entries: index.len(),
            hit_bytes: self.hit_bytes.load(Relaxed),
            miss_bytes: self.miss_bytes.load(Relaxed),
        }
    }

    /// The extent that holds the byte at `offset`, or else where the next one starts.
    pub fn find(&self, blob: BlobId, offset: u64) -> Result<Hit, u64> {
        self.index.lock().find(blob, offset).map(|extent| Hit(extent.clone()))
    }

    /// Reads a part of a hit, blocking on the disk. An extent that fails its check is dropped.
    pub fn read(&self, hit: &Hit, range: Range<u64>) -> Option<Bytes> {
        match self.read_extent(&hit.0, range) {
            Ok(data) => {
                self.hit_bytes.fetch_add(data.len() as u64, Relaxed);
                Some(data)
            }
            Err(error) => {
                if error.kind() != io::ErrorKind::NotFound {
                    tracing::warn!(file = hit.0.file.name(), %error, "dropping a damaged cache file");
                }
                self.change(|index| index.remove(hit.0.file.stamp));
                None
            }
        }
    }

    fn read_extent(&self, extent: &Extent, range: Range<u64>) -> io::Result<Bytes> {
        let ExtentFile { offset, .. } = extent.file;
        match &extent.place {
            Place::Queued(fresh) => {
                Ok(fresh.data.slice((range.start - offset) as usize..(range.end - offset) as usize))
            }
            Place::Filed(blob) => ExtentFile { blob: *blob, ..extent.file }.read(&self.folder, range),
            Place::Lent(lender) => {
                let mut data = Buffer::new(range.end - range.start);
                lender.read_at(&mut data, range.start)?;
                Ok(data.freeze())
            }
        }
    }

    pub fn count_miss(&self, bytes: u64) {
        self.miss_bytes.fetch_add(bytes, Relaxed);
    }

    /// Keeps the bytes if the disk is keeping up and this blob has not had its share.
    pub fn offer(&self, blob: BlobId, offset: u64, fresh: Fresh) {
        let len = fresh.data.len() as u64;
        self.change(|index| {
            if index.queued + len <= self.most_queued && self.admits(index, blob, len) {
                self.add(index, blob, offset..offset + len, Place::Queued(fresh.into()));
            }
        });
    }

    /// Keeps the bytes, and waits for the disk if need be.
    pub async fn insert(&self, blob: BlobId, offset: u64, fresh: Fresh) {
        self.until(|index| index.queued <= self.most_queued / 2).await;
        self.change(|index| {
            self.add(index, blob, offset..offset + fresh.data.len() as u64, Place::Queued(fresh.into()))
        });
    }

    /// Keeps `range` of a blob that has just been written from `lender`.
    pub fn borrow(&self, blob: BlobId, range: Range<u64>, lender: &Arc<dyn Lender>) {
        self.change(|index| {
            for start in range.clone().step_by(LARGEST_EXTENT as usize) {
                let end = range.end.min(start + LARGEST_EXTENT);
                if !self.admits(index, blob, end - start) {
                    break;
                }
                self.add(index, blob, start..end, Place::Lent(lender.clone()));
            }
        });
    }

    /// After a rename or an edit: the extents of `old` that are `unchanged` now belong to `new`.
    pub fn carry_over(&self, old: BlobId, new: BlobId, unchanged: impl Fn(Range<u64>) -> bool) {
        self.change(|index| {
            for file in index.of_name(old.name).filter(|file| file.blob == old).collect::<Vec<_>>() {
                if !unchanged(file.range()) {
                    index.remove(file.stamp);
                } else if let Some(extent) = index.take(file.stamp) {
                    index.add(Extent { file: ExtentFile { blob: new, ..file }, ..extent });
                }
            }
        });
    }

    /// Drops every version of a blob, and says how many bytes that was.
    pub fn evict(&self, blob: BlobId) -> u64 {
        self.change(|index| {
            let files: Vec<_> = index.of_name(blob.name).collect();
            files.iter().map(|file| index.remove(file.stamp)).sum()
        })
    }

    /// Frees about `bytes` of the disk at once, blocking. False when there was nothing to free.
    pub fn give_way(&self, bytes: u64) -> bool {
        let _disk = self.disk.write();
        let freed = self.change(|index| index.shrink_to(index.used.saturating_sub(bytes)));
        self.unlink_dropped();
        freed > 0
    }

    /// Waits until the disk agrees with all that was asked so far.
    pub async fn settled(&self) {
        self.until(|index| index.chores.is_empty() && index.chores_running == 0).await;
    }

    async fn until(&self, holds: impl Fn(&Index) -> bool) {
        loop {
            let progress = self.progress.notified();
            if holds(&self.index.lock()) {
                return;
            }
            progress.await;
        }
    }

    fn admits(&self, index: &Index, blob: BlobId, len: u64) -> bool {
        let held = || index.of_name(blob.name).filter(|file| file.blob == blob).map(|file| file.len).sum::<u64>();
        index.used + len <= self.budget || held() + len <= self.budget / ONE_BLOBS_SHARE
    }

    fn add(&self, index: &mut Index, blob: BlobId, range: Range<u64>, place: Place) {
        if !range.is_empty() {
            let stamp = self.next_stamp.fetch_add(1, Relaxed);
            index.add(Extent {
                file: ExtentFile { blob, offset: range.start, len: range.end - range.start, stamp },
                place,
            });
        }
    }

    fn change<T>(&self, edit: impl FnOnce(&mut Index) -> T) -> T {
        let mut index = self.index.lock();
        let result = edit(&mut index);
        index.shrink_to(self.budget);
        if !index.chores.is_empty() && (index.chores_running == 0 || index.queued > filler::BACKLOG_FOR_ANOTHER) {
            // A full channel means that the filler is about to look anyway.
            let _ = self.wake_filler.try_send(());
        }
        result
    }
}

/// They would hold their disk space outside the budget.
fn remove_other_versions(parent: &Path) {
    for entry in fs::read_dir(parent).into_iter().flatten().flatten() {
        let name = entry.file_name();
        let version = name.to_str().and_then(|name| name.strip_prefix(ANY_VERSION));
        if name != FOLDER && version.is_some_and(|version| version.parse::<u8>().is_ok()) {
            // The next start tries again.
            let _ = fs::remove_dir_all(entry.path());
        }
    }
}

/// The extents in `folder`, oldest first.
fn scan(folder: &Path) -> io::Result<Vec<ExtentFile>> {
    private_folder(folder)?;
    let mut files = Vec::new();
    for entry in fs::read_dir(folder)? {
        files.extend(entry?.file_name().to_str().and_then(ExtentFile::from_name));
    }
    files.sort_by_key(|file| file.stamp);
    Ok(files)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn id(key: &str) -> BlobId {
        BlobId::new("store/", key, "v1")
    }

    fn holds(cache: &Cache, blob: BlobId, offset: u64) -> bool {
        cache.find(blob, offset).is_ok_and(|hit| cache.read(&hit, offset..offset + 1).is_some())
    }

    #[tokio::test]
    async fn a_huge_stream_leaves_most_of_the_rest_in_place() {
        let folder = tempfile::tempdir().unwrap();
        let cache = Cache::open(folder.path(), 16 * MIB + MIB / 2, 64 * MIB).unwrap();
        let data = Bytes::from(vec![7; MIB as usize]);
        (0..16).for_each(|n| cache.offer(id(&n.to_string()), 0, data.clone().into()));
        (0..40).for_each(|n| cache.offer(id("huge"), n * MIB, data.clone().into()));
        cache.settled().await;
        assert_eq!((0..16).filter(|n| holds(&cache, id(&n.to_string()), 0)).count(), 12);
        assert_eq!(fs::read_dir(folder.path().join(FOLDER)).unwrap().count(), 16);
    }

    #[test]
    fn a_cache_of_another_version_is_removed_and_nothing_else() {
        let folder = tempfile::tempdir().unwrap();
        let names = [FOLDER, "extents-v1", "extents-v1.bak", "other"].map(|name| folder.path().join(name).join("x"));
        names.iter().for_each(|name| fs::create_dir_all(name).unwrap());
        Cache::open(folder.path(), MIB, MIB).unwrap();
        assert_eq!(names.map(|name| name.exists()), [true, false, true, true]);
    }

    #[tokio::test]
    async fn carried_extents_are_found_under_the_new_name_after_a_restart() {
        let folder = tempfile::tempdir().unwrap();
        let cache = Cache::open(folder.path(), 16 * MIB, 64 * MIB).unwrap();
        cache.offer(id("old"), 0, Bytes::from_static(b"kept").into());
        cache.offer(id("old"), 4, Bytes::from_static(b"edited").into());
        cache.settled().await;
        cache.carry_over(id("old"), id("new"), |range| range.end <= 4);
        cache.settled().await;
        let cache = Cache::open(folder.path(), 16 * MIB, 64 * MIB).unwrap();
        assert!(holds(&cache, id("new"), 0) && !holds(&cache, id("new"), 4) && !holds(&cache, id("old"), 0));
    }
}
