//! Reading blobs: the ranges in flight, and the policy for fetching ahead.
//!
//! Every range is pinned to one version, and is looked for in memory, then on disk, then on the service.

mod columns;
mod credit;
mod fetch;
mod footers;
mod hedge;
mod parquet;
mod pattern;
mod reading;
mod resident;

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::try_join_all;
use parking_lot::{Mutex, MutexGuard};

use crate::cache::{BlobId, Cache, Hit, LARGEST_EXTENT};
use crate::error::Result;
use crate::store::{Object, Pinned, Store};
use credit::Credit;
use pattern::{SMALLEST_PIECE, Wish};
pub use reading::{Reading, Shape};
use resident::{Extent, Memory, Resident};

/// How long unread bytes stay in memory, when there is room and when there is none.
const PATIENCE: Duration = Duration::from_secs(10);
const PATIENCE_WHEN_FULL: Duration = Duration::from_secs(1);

/// One version of one blob, by a name that the cache knows too.
#[derive(Debug)]
pub struct Blob {
    pub key: String,
    pub object: Object,
    pub id: BlobId,
}

impl Blob {
    pub fn pinned(&self) -> Pinned<'_> {
        Pinned { key: &self.key, object: &self.object }
    }
}

/// What the readers of all mounts share.
#[derive(Clone)]
pub struct Shared {
    pub cache: Arc<Cache>,
    memory: Arc<Memory>,
    speculate: bool,
}

impl Shared {
    pub fn new(cache: Arc<Cache>, memory_bytes: u64, speculate: bool) -> Self {
        Shared { cache, memory: Memory::new(memory_bytes), speculate }
    }
}

/// One mount's reads. Lock order: `resident`, then any other, the cache's too.
pub struct Reader {
    pub store: Arc<dyn Store>,
    /// This mount's share of the cache's counts.
    pub hit_bytes: AtomicU64,
    pub miss_bytes: AtomicU64,
    shared: Shared,
    resident: Mutex<Resident>,
    credit: Mutex<Credit>,
    footers: Mutex<footers::Footers>,
    spill: columns::Spill,
    sibling_turn: tokio::sync::Mutex<()>,
    hedger: Mutex<hedge::Hedger>,
    proofs: Mutex<fetch::Proofs>,
}

/// Where the bytes from some offset on are to be had.
enum Whereabouts {
    Resident(Arc<Extent>),
    Cached(Hit),
    Service,
}

#[derive(Clone, Copy, PartialEq)]
enum Purpose {
    Demand,
    Speculation,
    /// Wanted on disk, and not in memory.
    Warming,
}

impl Reader {
    pub fn new(shared: &Shared, store: Arc<dyn Store>) -> Arc<Self> {
        Arc::new(Reader {
            store,
            hit_bytes: 0.into(),
            miss_bytes: 0.into(),
            shared: shared.clone(),
            resident: Mutex::default(),
            credit: Mutex::default(),
            footers: Mutex::default(),
            spill: columns::Spill::default(),
            sibling_turn: tokio::sync::Mutex::default(),
            hedger: Mutex::default(),
            proofs: Mutex::default(),
        })
    }

    pub fn blob(&self, key: String, object: Object) -> Arc<Blob> {
        Arc::new(Blob { id: BlobId::new(self.store.identity(), &key, &object.version), key, object })
    }

    /// The cache, unless the store is on a local disk itself.
    pub fn cache(&self) -> Option<&Cache> {
        (!self.store.capabilities().local).then_some(&self.shared.cache)
    }

    pub fn speculates(&self) -> bool {
        self.shared.speculate && self.cache().is_some()
    }

    pub fn credit(&self) -> MutexGuard<'_, Credit> {
        self.credit.lock()
    }

    /// The bytes of `range`, which lies within the blob, in one or more parts.
    pub async fn read(self: &Arc<Self>, blob: &Arc<Blob>, range: Range<u64>) -> Result<Vec<Bytes>> {
        self.credit().earn(range.end - range.start);
        self.gather(blob, range, true).await
    }

    /// Reads on the daemon's own behalf, which proves no guess right.
    async fn peek(self: &Arc<Self>, blob: &Arc<Blob>, range: Range<u64>) -> Result<Vec<u8>> {
        Ok(self.gather(blob, range, false).await?.concat())
    }

    async fn gather(self: &Arc<Self>, blob: &Arc<Blob>, range: Range<u64>, is_served: bool) -> Result<Vec<Bytes>> {
        if self.cache().is_none() {
            return Ok(vec![self.request(blob, range, &mut |_| {}).await?]);
        }
        // Every request starts before any is waited for.
        let (mut parts, mut at) = (Vec::new(), range.start);
        while at < range.end {
            let mut resident = self.resident.lock();
            let (whereabouts, end) = self.locate(&resident, blob, at..range.end.min(at + LARGEST_EXTENT));
            let part = match whereabouts {
                Whereabouts::Resident(extent) => Err(extent),
                Whereabouts::Cached(hit) if self.may_use_cache(blob) => {
                    drop(resident);
                    let Some(data) = self.read_cached(&hit, at..end) else { continue };
                    Ok(data)
                }
                Whereabouts::Cached(hit) => Err(self.start(&mut resident, blob, at..end, Some(hit), Purpose::Demand)),
                Whereabouts::Service => Err(self.start(&mut resident, blob, at..end, None, Purpose::Demand)),
            };
            parts.push((at..end, part));
            at = end;
        }
        let mut data = Vec::with_capacity(parts.len());
        for (range, part) in parts {
            data.push(match part {
                Ok(ready) => ready,
                Err(extent) => self.take_from(blob, &extent, range, is_served).await?,
            });
        }
        Ok(data)
    }

    /// Blocks on the disk.
    fn read_cached(&self, hit: &Hit, range: Range<u64>) -> Option<Bytes> {
        self.shared.cache.read(hit, range).inspect(|data| _ = self.hit_bytes.fetch_add(data.len() as u64, Relaxed))
    }

    async fn take_from(&self, blob: &Blob, extent: &Arc<Extent>, range: Range<u64>, is_served: bool) -> Result<Bytes> {
        let data = extent.data.wait().await.as_ref().map_err(Clone::clone)?;
        let (newly_served, is_spent) = extent.serve(if is_served { range.end - range.start } else { 0 });
        if extent.is_staked {
            self.credit().refund(newly_served);
        }
        if is_spent {
            self.resident.lock().remove(blob.id, extent);
        }
        Ok(data.slice((range.start - extent.range.start) as usize..(range.end - extent.range.start) as usize))
    }

    /// Starts fetching as much of a wish as memory and the credit above `reserve` allow, and says where that ends.
    fn prefetch(self: &Arc<Self>, blob: &Arc<Blob>, wish: &Wish, reserve: u64) -> u64 {
        let (mut resident, mut at) = (self.resident.lock(), wish.range.start);
        while at < wish.range.end {
            let (whereabouts, mut end) = self.locate(&resident, blob, at..wish.range.end);
            let hit = match whereabouts {
                Whereabouts::Resident(_) => {
                    at = end;
                    continue;
                }
                Whereabouts::Cached(hit) => Some(hit),
                Whereabouts::Service => {
                    end = end.min(at + wish.piece);
                    let mut credit = self.credit();
                    let balance = credit.balance().saturating_sub(reserve);
                    // With little credit a stream still gets its very next bytes, in smaller pieces.
                    if balance < end - at && at < wish.range.start + SMALLEST_PIECE {
                        end = end.min(at + (balance / SMALLEST_PIECE).max(1) * SMALLEST_PIECE);
                    }
                    if balance < end - at || !self.has_room(&mut resident, end - at) {
                        break;
                    }
                    credit.spend(end - at);
                    None
                }
            };
            if hit.is_some() && !self.has_room(&mut resident, end - at) {
                break;
            }
            self.start(&mut resident, blob, at..end, hit, Purpose::Speculation);
            at = end;
        }
        at
    }

    fn has_room(&self, resident: &mut Resident, len: u64) -> bool {
        if self.shared.memory.room() < len {
            resident.expire(PATIENCE_WHEN_FULL);
        }
        self.shared.memory.room() >= len
    }

    /// Brings `range` into the disk cache.
    pub async fn warm(self: &Arc<Self>, blob: &Arc<Blob>, range: Range<u64>) -> Result<()> {
        let (mut extents, mut at) = (Vec::new(), range.start);
        while at < range.end {
            let mut resident = self.resident.lock();
            let (whereabouts, end) = self.locate(&resident, blob, at..range.end.min(at + LARGEST_EXTENT));
            match whereabouts {
                Whereabouts::Resident(extent) => extents.push(extent),
                Whereabouts::Cached(_) => {}
                Whereabouts::Service => extents.push(self.start(&mut resident, blob, at..end, None, Purpose::Warming)),
            }
            at = end;
        }
        try_join_all(extents.iter().map(|extent| async { extent.data.wait().await.clone() })).await.map(drop)
    }

    /// Whether a part of this blob is still on its way.
    pub fn is_loading(&self, blob: BlobId) -> bool {
        self.resident.lock().of_blob(blob).any(|extent| !extent.data.initialized())
    }

    /// Where the start of `range` is, and how far that holds.
    fn locate(&self, resident: &Resident, blob: &Blob, range: Range<u64>) -> (Whereabouts, u64) {
        let end = match resident.find(blob.id, range.start) {
            Ok(extent) => return (Whereabouts::Resident(extent.clone()), range.end.min(extent.range.end)),
            Err(next) => range.end.min(next),
        };
        match self.shared.cache.find(blob.id, range.start) {
            Ok(hit) => {
                let end = end.min(hit.end());
                (Whereabouts::Cached(hit), end)
            }
            Err(next) => (Whereabouts::Service, end.min(next)),
        }
    }

    fn start(
        self: &Arc<Self>,
        resident: &mut Resident,
        blob: &Arc<Blob>,
        range: Range<u64>,
        hit: Option<Hit>,
        purpose: Purpose,
    ) -> Arc<Extent> {
        let extent = Extent::new(range.clone(), purpose == Purpose::Speculation && hit.is_none(), &self.shared.memory);
        resident.insert(blob.id, extent.clone());
        let (reader, blob, filled) = (self.clone(), blob.clone(), extent.clone());
        tokio::spawn(async move {
            let outcome = match hit {
                Some(hit) => reader.load(&blob, range, hit).await,
                None => reader.download_into_cache(&blob, range, purpose).await,
            };
            if outcome.is_err() || purpose == Purpose::Warming {
                reader.resident.lock().remove(blob.id, &filled);
            }
            // Only this task sets it.
            let _ = filled.data.set(outcome);
        });
        extent
    }

    async fn download_into_cache(&self, blob: &Blob, range: Range<u64>, purpose: Purpose) -> Result<Bytes> {
        let fresh = self.download(blob, range.clone()).await?;
        let data = fresh.data.clone();
        match purpose {
            Purpose::Warming => self.shared.cache.insert(blob.id, range.start, fresh).await,
            _ => self.shared.cache.offer(blob.id, range.start, fresh),
        }
        Ok(data)
    }

    /// Drops a blob from memory and from the cache, and says how many bytes of disk that frees.
    pub fn evict(&self, blob: &Blob) -> u64 {
        self.resident.lock().remove_blob(blob.id);
        self.shared.cache.evict(blob.id)
    }

    /// Lets go of what was fetched ahead and has not been read for a while.
    pub fn tidy(&self) {
        self.resident.lock().expire(PATIENCE);
        self.footers.lock().tidy();
    }
}
