//! Sending content to the service as one new version, by the cheapest way that its blob allows.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::sync::{OnceCell, OwnedSemaphorePermit, Semaphore};

use super::content::{Content, Origin};
use super::plan::{BLOCK, Part, SMALLEST_COPY, Way, plan, window};
use super::stream::{BLOCKS_IN_FLIGHT, Stream};
use crate::cache::{LARGEST_EXTENT, Lender};
use crate::error::{ErrorKind, Result};
use crate::host::{Buffer, KIB};
use crate::read::{Blob, Reader};
use crate::store::{Block, Change, MAX_APPEND, Object, ObjectKind, Pinned, Upload};

const UPLOAD_ATTEMPTS: usize = 3;
/// A patch smaller than this is not worth a file in the cache.
const SMALLEST_CACHED_PATCH: u64 = 64 * KIB;

/// The memory for blocks in flight, shared by all mounts.
#[derive(Clone)]
pub struct UploadMemory {
    kib: Arc<Semaphore>,
    budget_kib: u64,
}

impl UploadMemory {
    pub fn new(bytes: u64) -> Self {
        let budget_kib = (bytes / KIB).clamp(1, u32::MAX.into());
        UploadMemory { kib: Arc::new(Semaphore::new(budget_kib as usize)), budget_kib }
    }

    /// A block larger than the whole budget goes alone.
    fn permits(&self, bytes: u64) -> u32 {
        bytes.div_ceil(KIB).min(self.budget_kib) as u32
    }
}

pub struct Sender {
    pub reader: Arc<Reader>,
    memory: UploadMemory,
    /// One block may always go, so that a dead account that holds all the memory stops no other mount.
    own_turn: Arc<Semaphore>,
}

/// One content on its way to one name.
pub struct Shipment<'a> {
    pub content: &'a Content,
    /// The version that the content's `Stored` pieces lie in.
    pub stored: Option<&'a Arc<Blob>>,
    pub change: Change<'a>,
    /// An earlier attempt may have got part of the way.
    pub is_repeat: bool,
}

impl Shipment<'_> {
    /// Whether it replaces the very version that it began from, whose blocks it can then keep.
    fn is_edit(&self) -> bool {
        self.stored.is_some_and(|blob| blob.key == self.change.key && Some(&blob.object) == self.change.replaces)
    }

    /// The blob that the content is an exact copy of.
    fn original(&self) -> Option<&Arc<Blob>> {
        let mut spans = self.content.all_spans();
        let (Some((span, Origin::Borrowed { blob, shift: 0 })), None) = (spans.next(), spans.next()) else {
            return None;
        };
        // A copy takes its source's type and tags, and those of the blob replaced have to stay.
        let is_plain =
            blob.object.kind == ObjectKind::Block && !blob.object.details.has_tags && self.change.replaces.is_none();
        (span.end == blob.object.size && is_plain).then_some(blob)
    }
}

impl Sender {
    pub fn new(reader: Arc<Reader>, memory: UploadMemory) -> Arc<Self> {
        Arc::new(Sender { reader, memory, own_turn: Semaphore::new(1).into() })
    }

    pub async fn reserve(&self, bytes: u64) -> Option<OwnedSemaphorePermit> {
        tokio::select! {
            biased;
            shared = self.memory.kib.clone().acquire_many_owned(self.memory.permits(bytes)) => shared.ok(),
            own = self.own_turn.clone().acquire_owned() => own.ok(),
        }
    }

    pub fn try_reserve(&self, bytes: u64) -> Option<OwnedSemaphorePermit> {
        self.memory.kib.clone().try_acquire_many_owned(self.memory.permits(bytes)).ok()
    }

    pub async fn send(&self, shipment: &Shipment<'_>, stream: Option<Stream>) -> Result<Object> {
        let Shipment { content, change, .. } = *shipment;
        let store = &self.reader.store;
        if let Some(blob) = shipment.stored.filter(|blob| blob.object.kind == ObjectKind::Append) {
            return self.append(shipment, blob).await;
        }
        // A copy would also take its source's ACL, where a new file is due its folder's.
        if let Some(original) = shipment.original().filter(|_| !store.capabilities().hierarchical) {
            return store.copy(original.pinned(), change).await;
        }
        if content.size() <= BLOCK && stream.is_none() && content.bytes_where(Origin::is_remote) < SMALLEST_COPY {
            let _memory = self.reserve(content.size()).await;
            let data = self.assemble(shipment, 0..content.size()).await?;
            let object = store.put(change, data.clone()).await?;
            self.cache_whole(shipment, &object, &data);
            return Ok(object);
        }
        let mut outcome = self.send_blocks(shipment, stream.filter(|stream| stream.key() == change.key), true).await;
        for _ in 1..UPLOAD_ATTEMPTS {
            // Anyone's commit discards staged blocks. If it is still there, sending them again is futile.
            if !outcome.as_ref().is_err_and(|error| error.kind == ErrorKind::BlocksLost) {
                break;
            }
            if store.stat(change.key).await?.map(|now| now.version) != change.replaces.map(|old| old.version.clone()) {
                return Err(ErrorKind::Changed.because("someone else wrote the blob during the upload"));
            }
            outcome = self.send_blocks(shipment, None, false).await;
        }
        outcome.inspect(|object| self.cache_pieces(shipment, object))
    }

    async fn assemble(&self, shipment: &Shipment<'_>, range: Range<u64>) -> Result<Bytes> {
        let mut data = Buffer::new(range.end - range.start);
        shipment.content.read(&self.reader, shipment.stored, range.start, &mut data).await?;
        Ok(data.freeze())
    }

    async fn append(&self, shipment: &Shipment<'_>, blob: &Blob) -> Result<Object> {
        let Shipment { content, change, .. } = *shipment;
        if !shipment.is_edit() || !content.is_stored(0..blob.object.size) {
            return Err(ErrorKind::NotPermitted.because("an append blob can only be added to"));
        }
        let (store, mut object) = (&self.reader.store, blob.object.clone());
        let now = if shipment.is_repeat { store.stat(change.key).await? } else { None };
        // An append carries no commit id, so only the bytes can tell what an earlier attempt has added.
        let now =
            now.filter(|now| now.kind == ObjectKind::Append && (object.size + 1..=content.size()).contains(&now.size));
        let overtaken = || ErrorKind::Changed.because("someone else has appended to the blob meanwhile");
        while object.size < content.size() {
            let _memory = self.reserve(MAX_APPEND as u64).await;
            let added = now.as_ref().filter(|now| object.size < now.size);
            let end = added.map_or(content.size(), |now| now.size).min(object.size + MAX_APPEND as u64);
            let data = self.assemble(shipment, object.size..end).await?;
            object = match added {
                Some(now) => {
                    let mut stored = Buffer::new(end - object.size);
                    store.read(Pinned { key: change.key, object: now }, object.size, &mut stored).await?;
                    (*stored == *data).then(|| Object { size: end, ..now.clone() }).ok_or_else(overtaken)?
                }
                None => store.append(Pinned { key: change.key, object: &object }, data).await?,
            };
            if object.size != end {
                return Err(overtaken());
            }
        }
        if object.details.metadata != change.details.metadata {
            object = store.set_metadata(Change { replaces: Some(&object), ..change }).await?;
        }
        self.cache_pieces(shipment, &object);
        Ok(object)
    }

    async fn send_blocks(&self, shipment: &Shipment<'_>, stream: Option<Stream>, may_reuse: bool) -> Result<Object> {
        let Shipment { content, change, .. } = *shipment;
        let reuse = may_reuse && shipment.is_edit() && content.bytes_where(|origin| *origin == Origin::Stored) > 0;
        let begun = match &stream {
            Some(stream) => stream.upload(self).await,
            None => self.reader.store.upload(change.key, change.replaces, reuse).await,
        };
        let upload = begun?;
        let staged: Vec<_> = stream.iter().flat_map(Stream::blocks).map(|(range, _)| range.clone()).collect();
        let parts = plan(content, if reuse { upload.reusable() } else { &[] }, &staged);
        let zeros = OnceCell::new();
        let stage = |part| self.stage(shipment, &*upload, stream.as_ref(), &zeros, part);
        let mut staging: Vec<_> = parts.into_iter().enumerate().collect();
        // What has not started yet goes first, beside the blocks that are still on their way.
        staging.sort_by_key(|(_, (_, way))| *way == Way::Staged);
        let tasks = stream::iter(staging).map(|(at, part)| {
            let blocks = stage(part);
            async move { blocks.await.map(|blocks| (at, blocks)) }
        });
        let mut blocks: Vec<(usize, Vec<Block>)> = tasks.buffer_unordered(BLOCKS_IN_FLIGHT).try_collect().await?;
        blocks.sort_by_key(|(at, _)| *at);
        upload.commit(&blocks.into_iter().flat_map(|(_, blocks)| blocks).collect::<Vec<_>>(), change).await
    }

    async fn stage(
        &self,
        shipment: &Shipment<'_>,
        upload: &dyn Upload,
        stream: Option<&Stream>,
        zeros: &OnceCell<Block>,
        (range, way): Part,
    ) -> Result<Vec<Block>> {
        let send = async |range: Range<u64>| {
            let _memory = self.reserve(range.end - range.start).await;
            upload.stage(self.assemble(shipment, range).await?).await
        };
        let shortcut = match way {
            Way::Keep(block) => Some(block),
            Way::Zeros => Some(zeros.get_or_try_init(|| send(range.clone())).await?.clone()),
            Way::Staged => match stream.and_then(|stream| stream.block_at(range.start)) {
                Some(staging) => staging.wait().await.clone().ok(),
                None => None,
            },
            Way::Copy => self.stage_copy(shipment, upload, &range).await?,
            Way::Send => None,
        };
        if let Some(block) = shortcut {
            return Ok(vec![block]);
        }
        let (mut blocks, mut at) = (Vec::new(), range.start);
        while at < range.end {
            let end = range.end.min(at + window(at).count() as u64);
            blocks.push(send(at..end).await?);
            at = end;
        }
        Ok(blocks)
    }

    /// `None` where the server cannot copy.
    async fn stage_copy(
        &self,
        shipment: &Shipment<'_>,
        upload: &dyn Upload,
        range: &Range<u64>,
    ) -> Result<Option<Block>> {
        let Some((_, origin)) = shipment.content.spans(range.clone()).next() else { return Ok(None) };
        let Some((blob, source)) = origin.remote(range, shipment.stored)? else { return Ok(None) };
        match upload.stage_copy(blob.pinned(), source).await {
            Err(error) if error.kind == ErrorKind::Unsupported => Ok(None),
            outcome => outcome.map(Some),
        }
    }

    fn cache_whole(&self, shipment: &Shipment<'_>, object: &Object, data: &Bytes) {
        let Some(cache) = self.reader.cache() else { return };
        let id = self.reader.blob(shipment.change.key.to_owned(), object.clone()).id;
        cache.evict(id);
        for start in (0..data.len()).step_by(LARGEST_EXTENT as usize) {
            cache.offer(id, start as u64, data.slice(start..data.len().min(start + LARGEST_EXTENT as usize)).into());
        }
    }

    fn cache_pieces(&self, shipment: &Shipment<'_>, object: &Object) {
        let Some(cache) = self.reader.cache() else { return };
        let id = self.reader.blob(shipment.change.key.to_owned(), object.clone()).id;
        if let Some(old) = shipment.stored {
            cache.carry_over(old.id, id, |range| shipment.content.is_stored(range));
        }
        for (span, origin) in shipment.content.all_spans() {
            if let (Origin::Spool(spool), true) = (origin, span.end - span.start >= SMALLEST_CACHED_PATCH) {
                cache.borrow(id, span, &(spool.clone() as Arc<dyn Lender>));
            }
        }
    }
}
