//! Which extents the cache holds, where each is, and which was used longest ago.

use std::collections::{BTreeMap, HashSet, VecDeque};
use std::ops::Range;
use std::sync::Arc;

use lru::LruCache;

use super::extent_file::ExtentFile;
use super::{BlobId, Fresh, Lender};
use crate::host::KIB;

/// Each extent counts as this much at least, which bounds the index's memory and the number of files.
const LEAST_CHARGE: u64 = 32 * KIB;

#[derive(Clone)]
pub enum Place {
    /// In memory, waiting for the filler.
    Queued(Arc<Fresh>),
    /// In someone else's file, waiting for the filler.
    Lent(Arc<dyn Lender>),
    /// On disk under this blob's name, which lags behind a rename.
    Filed(BlobId),
}

#[derive(Clone)]
pub struct Extent {
    pub file: ExtentFile,
    pub place: Place,
}

/// Disk work for the filler.
pub enum Chore {
    /// Make the disk agree with the extent of this stamp.
    File(u64),
    Remove(ExtentFile),
}

pub struct Index {
    by_use: LruCache<u64, Extent>,
    by_position: BTreeMap<(BlobId, u64), u64>,
    pub used: u64,
    pub queued: u64,
    pub chores: VecDeque<Chore>,
    pub chores_running: usize,
    pub being_filed: HashSet<u64>,
}

impl Default for Index {
    fn default() -> Self {
        Index {
            by_use: LruCache::unbounded(),
            by_position: BTreeMap::new(),
            used: 0,
            queued: 0,
            chores: VecDeque::new(),
            chores_running: 0,
            being_filed: HashSet::new(),
        }
    }
}

impl Index {
    pub fn len(&self) -> usize {
        self.by_use.len()
    }

    pub fn begin_chore(&mut self) -> Option<Chore> {
        self.chores.pop_front().inspect(|_| self.chores_running += 1)
    }

    /// `None` if it is gone, or another filler has it. That one looks at it again when it is done.
    pub fn begin_filing(&mut self, stamp: u64) -> Option<Extent> {
        self.peek(stamp).cloned().filter(|_| self.being_filed.insert(stamp))
    }

    pub fn add(&mut self, extent: Extent) {
        let file = extent.file;
        if let Some(&twin) = self.by_position.get(&(file.blob, file.offset)) {
            self.remove(twin);
        }
        self.remove(file.stamp);
        self.by_position.insert((file.blob, file.offset), file.stamp);
        self.used += file.size_on_disk().max(LEAST_CHARGE);
        if matches!(extent.place, Place::Queued(_)) {
            self.queued += file.len;
        }
        if !matches!(extent.place, Place::Filed(blob) if blob == file.blob) {
            self.chores.push_back(Chore::File(file.stamp));
        }
        self.by_use.put(file.stamp, extent);
    }

    /// Takes an extent out of the index, and leaves its file alone.
    pub fn take(&mut self, stamp: u64) -> Option<Extent> {
        let extent = self.by_use.pop(&stamp)?;
        self.by_position.remove(&(extent.file.blob, extent.file.offset));
        self.used -= extent.file.size_on_disk().max(LEAST_CHARGE);
        if matches!(extent.place, Place::Queued(_)) {
            self.queued -= extent.file.len;
        }
        Some(extent)
    }

    /// Drops an extent, and says how long it was.
    pub fn remove(&mut self, stamp: u64) -> u64 {
        let Some(extent) = self.take(stamp) else { return 0 };
        if let Place::Filed(blob) = extent.place {
            self.chores.push_front(Chore::Remove(ExtentFile { blob, ..extent.file }));
        }
        extent.file.len
    }

    /// Drops the extents that were used longest ago until `most` is left, and says how much went.
    pub fn shrink_to(&mut self, most: u64) -> u64 {
        let mut freed = 0;
        while let Some((&stamp, _)) = self.by_use.peek_lru().filter(|_| self.used > most) {
            freed += self.remove(stamp);
        }
        freed
    }

    pub fn peek(&self, stamp: u64) -> Option<&Extent> {
        self.by_use.peek(&stamp)
    }

    /// The extent that holds the byte at `offset`, or else where the blob's next extent starts.
    pub fn find(&mut self, blob: BlobId, offset: u64) -> Result<&Extent, u64> {
        let before = self.by_position.range((blob, 0)..=(blob, offset)).next_back().map(|(_, &stamp)| stamp);
        match before.filter(|&stamp| self.peek(stamp).is_some_and(|extent| extent.file.range().contains(&offset))) {
            Some(stamp) => self.by_use.get(&stamp).ok_or(u64::MAX),
            None => {
                Err(self.by_position.range((blob, offset)..(blob, u64::MAX)).next().map_or(u64::MAX, |(at, _)| at.1))
            }
        }
    }

    /// The extents of every version of one blob.
    pub fn of_name(&self, name: u128) -> impl Iterator<Item = ExtentFile> {
        let versions: Range<_> = (BlobId { name, version: 0 }, 0)..(BlobId { name, version: u64::MAX }, u64::MAX);
        self.by_position.range(versions).filter_map(|(_, &stamp)| Some(self.peek(stamp)?.file))
    }
}
