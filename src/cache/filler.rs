//! The threads that do the cache's disk writes, so that no reader waits for one.

use std::fs;
use std::io;
use std::sync::Weak;
use std::sync::mpsc::Receiver;
use std::time::Duration;

use parking_lot::Mutex;

use super::extent_file::ExtentFile;
use super::index::{Chore, Extent, Place};
use super::{Cache, LARGEST_EXTENT};
use crate::host::{MIB, disk_space};

/// The cache leaves this share of its disk free.
const FREE_SHARE: u64 = 10;

/// One write at a time would leave the disk idle between them, and fall behind a fast stream.
pub const THREADS: usize = 3;
/// A smaller queue is left to the filler that is at work.
pub const BACKLOG_FOR_ANOTHER: u64 = 8 * MIB;

const PAUSE: Duration = Duration::from_millis(2);

pub fn run(cache: &Weak<Cache>, wakeups: &Mutex<Receiver<()>>) {
    // The others cannot be woken during the pause, so a run of small files costs few wakeups.
    let wakeup = || {
        let wakeups = wakeups.lock();
        wakeups.recv().inspect(|()| std::thread::sleep(PAUSE))
    };
    while wakeup().is_ok() {
        while cache.upgrade().is_some_and(|cache| cache.do_next_chore()) {}
    }
}

impl Cache {
    /// Whether there was one.
    fn do_next_chore(&self) -> bool {
        let _at_work = self.disk.read();
        let chore = self.index.lock().begin_chore();
        match chore {
            Some(Chore::File(stamp)) => self.file(stamp),
            Some(Chore::Remove(file)) => self.unlink(file),
            None => return false,
        }
        self.index.lock().chores_running -= 1;
        self.progress.notify_waiters();
        true
    }

    /// Does the removals that are due. The caller holds `disk`.
    pub(super) fn unlink_dropped(&self) {
        let next = || self.index.lock().chores.pop_front_if(|chore| matches!(chore, Chore::Remove(_)));
        while let Some(Chore::Remove(file)) = next() {
            self.unlink(file);
        }
    }

    fn unlink(&self, file: ExtentFile) {
        // What cannot be removed now is found again at the next start.
        let _ = fs::remove_file(self.folder.join(file.name()));
    }

    fn file(&self, stamp: u64) {
        let Some(extent) = self.index.lock().begin_filing(stamp) else { return };
        let outcome = self.put_on_disk(&extent);
        let mut index = self.index.lock();
        index.being_filed.remove(&stamp);
        // Meanwhile the extent may have been dropped, or carried over to another name.
        match (outcome, index.take(stamp)) {
            (Ok(()), Some(now)) => index.add(Extent { place: Place::Filed(extent.file.blob), ..now }),
            (outcome, _) => {
                index.chores.push_front(Chore::Remove(extent.file));
                if let Err(error) = outcome {
                    tracing::debug!(%error, "an extent was left out of the cache");
                }
            }
        }
    }

    fn put_on_disk(&self, extent: &Extent) -> io::Result<()> {
        let file = extent.file;
        if let Place::Filed(blob) = extent.place {
            return fs::rename(self.folder.join(ExtentFile { blob, ..file }.name()), self.folder.join(file.name()));
        }
        self.make_room(file)?;
        let known = if let Place::Queued(fresh) = &extent.place { fresh.checksums.clone() } else { Default::default() };
        file.write(&self.folder, &self.read_extent(extent, file.range())?, known)
    }

    fn make_room(&self, file: ExtentFile) -> io::Result<()> {
        loop {
            // What the other fillers are about to write does not show on the disk yet.
            let others = self.index.lock().being_filed.len().saturating_sub(1) as u64 * LARGEST_EXTENT;
            let space = disk_space(&self.folder)?;
            let short = (space.total / FREE_SHARE + others + file.size_on_disk()).saturating_sub(space.free);
            if short == 0 {
                return Ok(());
            }
            let mut index = self.index.lock();
            let keep = index.used.saturating_sub(short);
            index.shrink_to(keep);
            let is_wanted = index.peek(file.stamp).is_some();
            drop(index);
            self.unlink_dropped();
            if !is_wanted {
                return Err(io::ErrorKind::StorageFull.into());
            }
        }
    }
}
