//! Written bytes on the local disk, until the service has committed them.

use std::collections::BTreeMap;
use std::fs::{self, File, OpenOptions};
use std::io;
use std::num::NonZeroUsize;
use std::ops::Range;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use bytes::Bytes;
use lru::LruCache;
use nix::fcntl::{FallocateFlags, fallocate};
use parking_lot::Mutex;
use rangemap::RangeSet;
use serde::{Deserialize, Serialize};
use twox_hash::XxHash3_64;

use super::gather::{Gathered, bytes_in_memory};
use super::plan::BLOCK;
use crate::cache::Lender;
use crate::host::{Buffer, GIB, KIB, direct, disk_space};

const MOST_OPEN: NonZeroUsize = NonZeroUsize::new(128).unwrap();
/// Making and removing a file costs more than all the rest of writing a small one, so small ones are used again.
const LARGEST_SPARE: u64 = 128 * KIB;
const MOST_SPARES: usize = 1024;
/// This much room cannot be written away in that time, and asking the disk is a fifth of a small write.
const PLENTY: u64 = GIB;
const PLENTY_LASTS: Duration = Duration::from_millis(5);
const EXTENSION: &str = "spool";

/// One mount's spool files. Only the busiest are kept open, so that descriptors do not run out.
pub struct Spools {
    folder: PathBuf,
    next_id: AtomicU64,
    open: Mutex<LruCache<u64, Arc<File>>>,
    /// Files that no spool has. Their old bytes are never read, as a spool knows what was written to it.
    spares: Mutex<Vec<u64>>,
    was_used: AtomicBool,
    keep_files: AtomicBool,
    had_plenty_of_room: Mutex<Option<Instant>>,
    /// As with write-back, where every spool is sealed.
    are_journalled: bool,
}

impl Spools {
    pub fn new(folder: PathBuf, are_journalled: bool) -> Arc<Self> {
        let open = Mutex::new(LruCache::sparse(MOST_OPEN));
        Arc::new(Spools {
            folder,
            next_id: (fastrand::u64(..) >> 1).into(),
            open,
            spares: Mutex::default(),
            was_used: false.into(),
            keep_files: false.into(),
            had_plenty_of_room: Mutex::default(),
            are_journalled,
        })
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    pub fn create(self: &Arc<Self>) -> io::Result<Arc<Spool>> {
        self.was_used.store(true, Relaxed);
        let spare = self.spares.lock().pop().map(|id| self.spool(id, RangeSet::new(), OnceLock::new()));
        if let Some(spool) = spare.filter(|spool| spool.file().is_ok()) {
            return Ok(spool);
        }
        let spool = self.spool(self.next_id.fetch_add(1, Relaxed), RangeSet::new(), OnceLock::new());
        let file = OpenOptions::new().read(true).write(true).create_new(true).mode(0o600).open(spool.path())?;
        self.open.lock().put(spool.id, Arc::new(file));
        Ok(spool)
    }

    /// A spool that an earlier run left. `Spool::verify` says whether it is whole.
    pub fn restore(self: &Arc<Self>, seal: &Seal) -> Arc<Spool> {
        self.spool(
            seal.id,
            seal.ranges.iter().filter(|range| !range.is_empty()).cloned().collect(),
            seal.clone().into(),
        )
    }

    fn spool(self: &Arc<Self>, id: u64, written: RangeSet<u64>, seal: OnceLock<Seal>) -> Arc<Spool> {
        Arc::new(Spool {
            id,
            spools: self.clone(),
            draining: Mutex::default(),
            state: Mutex::new(State { written, ..State::default() }),
            seal,
        })
    }

    fn path(&self, id: u64) -> PathBuf {
        self.folder.join(format!("{id:016x}.{EXTENSION}"))
    }

    /// Keeps a file as a spare, if there is room for one.
    fn spare(&self, id: u64) -> bool {
        let mut spares = self.spares.lock();
        (spares.len() < MOST_SPARES).then(|| spares.push(id)).is_some()
    }

    fn remove(&self, id: u64) {
        let file = self.open.lock().pop(&id);
        // What cannot be removed now is swept at the next start.
        let _ = fs::remove_file(self.path(id));
        drop(file);
    }

    /// False if there were none.
    pub fn remove_spares(&self) -> bool {
        let spares = std::mem::take(&mut *self.spares.lock());
        spares.iter().for_each(|&id| self.remove(id));
        !spares.is_empty()
    }

    /// Removes the spares, unless a spool has been made since the last call.
    pub fn tidy(&self) {
        if !self.was_used.swap(false, Relaxed) {
            self.remove_spares();
        }
    }

    /// While set, a spool that is dropped leaves its file for the next start.
    pub fn keep_files(&self, keep: bool) {
        self.keep_files.store(keep, Relaxed);
    }

    /// How much may be written before the disk is down to its reserve.
    fn room(&self) -> io::Result<u64> {
        disk_space(&self.folder).map(|space| space.free.saturating_sub(space.reserve() + bytes_in_memory()))
    }

    /// Where the disk cannot be asked, the write itself will tell.
    pub fn has_room(&self, len: u64) -> bool {
        if len < PLENTY / 2 && self.had_plenty_of_room.lock().is_some_and(|at| at.elapsed() < PLENTY_LASTS) {
            return true;
        }
        let Ok(room) = self.room() else { return true };
        *self.had_plenty_of_room.lock() = (room >= PLENTY).then(Instant::now);
        room >= len
    }
}

impl Drop for Spools {
    fn drop(&mut self) {
        self.remove_spares();
    }
}

/// What a finished spool holds. The journal records it, since a power cut can keep the record and lose the bytes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Seal {
    pub id: u64,
    ranges: Vec<Range<u64>>,
    checksum: u64,
}

/// A sparse file with each byte at its offset in the blob. It takes writes until its draft is frozen.
pub struct Spool {
    id: u64,
    spools: Arc<Spools>,
    /// Held while a gathered block is put on disk. Lock order: this, then `state`.
    draining: Mutex<()>,
    state: Mutex<State>,
    seal: OnceLock<Seal>,
}

#[derive(Default)]
struct State {
    written: RangeSet<u64>,
    gathered: Gathered,
    /// The whole blocks that went past the page cache, each with its checksum if that is going to be needed.
    direct: BTreeMap<u64, Option<u64>>,
}

impl Spool {
    pub fn path(&self) -> PathBuf {
        self.spools.path(self.id)
    }

    fn open(&self) -> io::Result<File> {
        OpenOptions::new().read(true).write(true).open(self.path())
    }

    fn file(&self) -> io::Result<Arc<File>> {
        self.spools.open.lock().try_get_or_insert(self.id, || self.open().map(Arc::new)).cloned()
    }

    pub fn write(self: &Arc<Self>, mut offset: u64, mut data: &[u8]) -> io::Result<()> {
        while !data.is_empty() {
            let block = offset / BLOCK * BLOCK..offset / BLOCK * BLOCK + BLOCK;
            let piece = &data[..data.len().min((block.end - offset) as usize)];
            let range = offset..offset + piece.len() as u64;
            let is_gathered = {
                let mut state = self.state.lock();
                let follows_a_block = offset >= BLOCK && state.written.gaps(&(offset - BLOCK..offset)).next().is_none();
                let may_begin = follows_a_block && !state.written.overlaps(&block);
                state.gathered.take(offset, piece, may_begin) > 0
            };
            if !is_gathered {
                self.drain(&range)?;
                self.state.lock().direct.remove(&block.start);
                self.file()?.write_all_at(piece, offset)?;
            } else if range.end == block.end {
                // If this fails the block stays in memory, and whoever needs it on disk gets the error.
                let spool = Arc::downgrade(self);
                tokio::task::spawn_blocking(move || spool.upgrade().map(|spool| spool.drain(&block)));
            }
            (offset, data) = (range.end, &data[piece.len()..]);
            self.state.lock().written.insert(range);
        }
        Ok(())
    }

    /// Puts the gathered blocks within `range` on disk.
    fn drain(&self, range: &Range<u64>) -> io::Result<()> {
        while self.state.lock().gathered.overlapping(range).is_some() {
            let _draining = self.draining.lock();
            let Some((start, data)) = self.state.lock().gathered.overlapping(range) else { break };
            direct::write_at(&self.open()?, &data, start)?;
            let checksum = self.spools.are_journalled.then(|| XxHash3_64::oneshot_with_seed(start, &data));
            let mut state = self.state.lock();
            state.gathered.remove(start);
            state.direct.extend((data.len() as u64 == BLOCK).then_some((start, checksum)));
        }
        Ok(())
    }

    /// A block that is still in memory.
    pub fn gathered(&self, range: &Range<u64>) -> Option<Bytes> {
        self.state.lock().gathered.whole(range)
    }

    pub fn holds(&self, range: &Range<u64>) -> bool {
        self.state.lock().written.gaps(range).next().is_none()
    }

    /// Frees the disk under `range`.
    pub fn give_up(&self, range: Range<u64>) -> io::Result<()> {
        self.drain(&range)?;
        self.state.lock().written.remove(range.clone());
        let flags = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
        Ok(fallocate(&*self.file()?, flags, range.start as i64, (range.end - range.start) as i64)?)
    }

    /// Once this has returned, all its bytes are in the file.
    pub fn seal(&self) -> io::Result<&Seal> {
        if let Some(seal) = self.seal.get() {
            return Ok(seal);
        }
        self.drain(&(0..u64::MAX))?;
        let known = self.state.lock().direct.clone();
        let seal = self.measure(&known)?;
        Ok(self.seal.get_or_init(|| seal))
    }

    pub fn verify(&self) -> bool {
        self.measure(&BTreeMap::new()).is_ok_and(|found| Some(&found) == self.seal.get())
    }

    /// The checksum is the sum of those of its pieces, cut at the edges of blocks.
    fn measure(&self, known: &BTreeMap<u64, Option<u64>>) -> io::Result<Seal> {
        let ranges: Vec<_> = self.state.lock().written.iter().cloned().collect();
        let mut checksum = 0u64;
        for mut range in ranges.iter().cloned() {
            while !range.is_empty() {
                let (start, end) = (range.start, range.end.min(range.start / BLOCK * BLOCK + BLOCK));
                checksum = checksum.wrapping_add(match known.get(&start) {
                    Some(&Some(known)) => known,
                    _ => XxHash3_64::oneshot_with_seed(start, &self.read(start..end)?),
                });
                range.start = end;
            }
        }
        Ok(Seal { id: self.id, ranges, checksum })
    }

    pub fn read(&self, range: Range<u64>) -> io::Result<Bytes> {
        let mut data = Buffer::new(range.end - range.start);
        self.read_at(&mut data, range.start).map(|()| data.freeze())
    }

    pub fn sync(&self) -> io::Result<()> {
        self.file()?.sync_data()
    }
}

impl Lender for Spool {
    fn read_at(&self, into: &mut [u8], offset: u64) -> io::Result<()> {
        let range = offset..offset + into.len() as u64;
        self.drain(&range)?;
        let is_direct = self.state.lock().direct.contains_key(&(offset / BLOCK * BLOCK));
        let read = match is_direct {
            true => self.open().and_then(|file| direct::read_at(&file, into, offset)),
            false => self.file().and_then(|file| file.read_exact_at(into, offset)),
        };
        read.map_err(|error| io::Error::other(format!("cannot read {:?}: {error}", self.path())))?;
        // Checked afterwards, so that a hole punched meanwhile is never taken for data.
        match self.holds(&range) {
            true => Ok(()),
            false => Err(io::Error::other("this part of the file was given up for lack of local disk")),
        }
    }
}

impl Drop for Spool {
    fn drop(&mut self) {
        let is_small = self.state.get_mut().written.last().is_some_and(|last| last.end <= LARGEST_SPARE);
        if !(self.spools.keep_files.load(Relaxed) || (is_small && self.spools.spare(self.id))) {
            self.spools.remove(self.id);
        }
    }
}
