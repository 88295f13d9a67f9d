//! Getting one extent's bytes: from the disk cache if this mount may have them, else from the service.

use std::num::NonZeroUsize;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use bytes::Bytes;
use lru::LruCache;

use super::hedge::Hedger;
use super::{Blob, Reader};
use crate::cache::{BlobId, Checksums, Fresh, Hit};
use crate::error::Result;
use crate::host::Buffer;
use crate::store::Arrivals;

const MOST_PROOFS: NonZeroUsize = NonZeroUsize::new(16_384).unwrap();
/// An ACL can be withdrawn without a new version, so a proof for one blob does not last.
const PROOF_LASTS: Duration = Duration::from_secs(60);

/// What this mount's own credential has been seen to read. The cache is shared between mounts, and
/// serves a mount only within that.
pub struct Proofs {
    epoch: u64,
    any_blob: bool,
    /// When each was last seen to be readable, and so also to be the current version.
    blobs: LruCache<BlobId, Instant>,
}

impl Default for Proofs {
    fn default() -> Self {
        Proofs { epoch: 0, any_blob: false, blobs: LruCache::sparse(MOST_PROOFS) }
    }
}

impl Reader {
    pub(super) fn may_use_cache(&self, blob: &Blob) -> bool {
        let proofs = self.proofs.lock();
        proofs.epoch == self.store.credential_epoch()
            && (proofs.any_blob || proofs.blobs.peek(&blob.id).is_some_and(|at| at.elapsed() < PROOF_LASTS))
    }

    /// When a read last showed that this version is still the current one.
    pub fn last_confirmed(&self, blob: BlobId) -> Option<Instant> {
        self.proofs.lock().blobs.peek(&blob).copied()
    }

    pub(super) async fn load(self: &Arc<Self>, blob: &Blob, range: Range<u64>, hit: Hit) -> Result<Bytes> {
        if !self.may_use_cache(blob) {
            self.request(blob, range.start..range.start + 1, &mut |_| {}).await?;
        }
        let (reader, wanted) = (self.clone(), range.clone());
        match tokio::task::spawn_blocking(move || reader.read_cached(&hit, wanted)).await {
            Ok(Some(data)) => Ok(data),
            _ => self.download(blob, range).await.map(|fresh| fresh.data),
        }
    }

    pub(super) async fn download(&self, blob: &Blob, range: Range<u64>) -> Result<Fresh> {
        let (len, started, answered) = (range.end - range.start, Instant::now(), OnceLock::new());
        self.shared.cache.count_miss(len);
        self.miss_bytes.fetch_add(len, Relaxed);
        let send = || async {
            let mut checksums = Checksums::default();
            let mut arrived = |so_far: &[u8]| {
                answered.get_or_init(|| started.elapsed());
                checksums.extend(so_far);
            };
            let data = self.request(blob, range.clone(), &mut arrived).await?;
            Ok(Fresh { data, checksums })
        };
        let patience = |hedger: &mut Hedger| match answered.get() {
            None => hedger.answers.patience(1.0),
            Some(_) => hedger.ends(len).patience(1.0),
        };
        let (fresh, took) = self.hedged(send, patience).await?;
        let hedger = &mut *self.hedger.lock();
        hedger.answers.record(answered.get().copied().unwrap_or(took));
        hedger.ends(len).record(took);
        Ok(fresh)
    }

    pub(super) async fn request(&self, blob: &Blob, range: Range<u64>, arrived: Arrivals<'_>) -> Result<Bytes> {
        let (epoch, started) = (self.store.credential_epoch(), Instant::now());
        let mut data = Buffer::new(range.end - range.start);
        self.store.read_watched(blob.pinned(), range.start, &mut data, arrived).await?;
        let mut proofs = self.proofs.lock();
        if proofs.epoch < epoch {
            *proofs = Proofs { epoch, ..Proofs::default() };
        }
        if proofs.epoch == epoch {
            proofs.any_blob = !self.store.capabilities().access_varies_by_blob;
            proofs.blobs.put(blob.id, started);
        }
        Ok(data.freeze())
    }
}
