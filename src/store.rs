//! Where blobs live: the `Store` trait and its backends.
//!
//! A key is a path below the store's root, with no leading slash. Every change is conditional and
//! atomic, retries itself, and ends in bounded time. Dropping a future abandons the request.

pub mod azure;
mod condition;
mod counters;
pub mod local;
mod object;
mod rotation;
pub mod s3;
mod xml;

use std::ops::Range;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;

use crate::error::Result;
pub use condition::{Condition, Contact};
pub use counters::RequestCounts;
pub use object::{Details, Object, ObjectKind, Tier, Version};
pub use rotation::{Loader, load};

/// The most blocks that one commit may name.
pub const MAX_BLOCKS: usize = 50_000;
/// The most keys that one `delete_many` takes.
pub const MAX_BATCH: usize = 256;
/// The most bytes that one `append` takes.
pub const MAX_APPEND: usize = 4 << 20;
/// The most bytes of metadata, names and values together, leaving room for the store's own.
pub const MAX_METADATA: usize = 8000;
/// The metadata that holds a mode, as octal text such as `0644`.
pub const MODE_KEY: &str = "permissions";
/// The metadata that is `true` on a symlink, whose body is its target.
pub const SYMLINK_KEY: &str = "is_symlink";
pub const LONGEST_LINK: u64 = 4095;
pub(crate) const CANNOT_LIST: &str = "This credential cannot list: exact paths open, but `ls` is refused.";
/// How the name of a version begins that is not yet in its place.
const TEMPORARY_PREFIX: &str = ".lakemount-tmp-";

/// The start of the keys beneath a folder. The root's key is empty.
pub fn prefix(folder: &str) -> String {
    if folder.is_empty() { String::new() } else { format!("{folder}/") }
}

/// A blob's ranges of `block` bytes, or larger ones where those would be too many.
pub fn cut(size: u64, block: u64) -> Vec<Range<u64>> {
    let block = block.max(size.div_ceil(MAX_BLOCKS as u64).next_power_of_two());
    (0..size.div_ceil(block)).map(|index| index * block..size.min((index + 1) * block)).collect()
}

/// From the system's generator, so that no two hosts ever draw the same.
pub fn random_id() -> u128 {
    let random = ring::rand::generate(&ring::rand::SystemRandom::new());
    u128::from_le_bytes(random.expect("the kernel has random numbers").expose())
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Capabilities {
    /// Folders are real, and `rename` works. Otherwise they are markers or bare prefixes.
    pub hierarchical: bool,
    /// `ListRequest::start_from` is a cheap seek in one folder's listing, which is sorted by key.
    pub seeks_in_listings: bool,
    /// `delete_many` is one request.
    pub batches_deletes: bool,
    /// Permission to read one blob says nothing about the next, as under ACLs.
    pub access_varies_by_blob: bool,
    /// The bytes are on this machine already, so caching and prefetching would only cost.
    pub local: bool,
}

/// One version of one blob.
#[derive(Clone, Copy, Debug)]
pub struct Pinned<'a> {
    pub key: &'a str,
    pub object: &'a Object,
}

/// A new version for `key`.
#[derive(Clone, Copy, Debug)]
pub struct Change<'a> {
    pub key: &'a str,
    /// What must be there now, or the change fails with `Changed`. With `None` the name must be
    /// free, or it fails with `AlreadyExists`.
    pub replaces: Option<&'a Object>,
    /// The details of the new version. Tags and ACLs come from the source of a copy, and else from
    /// the version replaced.
    pub details: &'a Arc<Details>,
    /// Random, and stored with the version. A change whose condition fails only because the same id
    /// is already there has succeeded: so it survives a lost reply, and a replay after a crash.
    pub id: u128,
}

#[derive(Clone, Debug, Default)]
pub struct ListRequest {
    /// Empty for the root, and else a folder's key and a slash.
    pub prefix: String,
    pub recursive: bool,
    /// Asks to skip the keys that sort before this one. A store may ignore it.
    pub start_from: Option<String>,
    /// `Page::next` of the page before.
    pub marker: Option<String>,
    /// The most entries wanted; `None` for the store's largest page.
    pub limit: Option<usize>,
}

#[derive(Clone, Debug, Default)]
pub struct Page {
    pub entries: Vec<Listed>,
    /// Only `None` ends a listing: a page may be empty and have a successor.
    pub next: Option<String>,
}

/// A blob under its exact key, however odd (`a//b`, `dir/`), or with no object a bare prefix, whose
/// key ends in a slash. A hierarchical store lists each folder as an object with no final slash.
#[derive(Clone, Debug)]
pub struct Listed {
    pub key: String,
    pub object: Option<Object>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Block {
    pub id: String,
    pub len: u64,
    /// Part of the version being replaced, as opposed to staged by this upload.
    pub committed: bool,
}

/// A store that can tell shows it all of a read that is there so far, whenever there is more.
pub type Arrivals<'a> = &'a mut (dyn FnMut(&[u8]) + Send);

#[async_trait]
pub trait Store: Send + Sync + 'static {
    /// The address of the root, with a final slash and no credential. With a key appended it names
    /// one blob, whichever mount, scheme or sub-folder reached it.
    fn identity(&self) -> &str;

    fn capabilities(&self) -> Capabilities;

    /// Counts up whenever the credential is replaced, which voids what the old one was seen to read.
    fn credential_epoch(&self) -> u64 {
        0
    }

    /// Reads the secrets again, and says whether the credential changed.
    async fn reload_credential(&self) -> Result<bool> {
        Ok(false)
    }

    fn requests(&self) -> RequestCounts {
        RequestCounts::default()
    }

    fn condition(&self) -> Condition {
        Condition::default()
    }

    /// A name in the root that `stat` answers without the service, so that finding it must wait for no listing.
    fn is_fixed(&self, _name: &str) -> bool {
        false
    }

    /// Refuses, with `Invalid` or `NameTooLong` and no request, a key that the service would reject or alter.
    fn check_key(&self, key: &str) -> Result<()>;

    async fn stat(&self, key: &str) -> Result<Option<Object>>;

    /// The blob at `key`, if it is the version that the change with this id made.
    async fn find_commit(&self, _key: &str, _id: u128) -> Result<Option<Object>> {
        Ok(None)
    }

    /// One page. A folder that does not exist lists as empty.
    async fn list(&self, request: &ListRequest) -> Result<Page>;

    /// Fills `into`, which lies within the blob, from `offset` on. `Changed` if that version is gone.
    async fn read_watched(&self, blob: Pinned<'_>, offset: u64, into: &mut [u8], arrived: Arrivals<'_>) -> Result<()>;

    /// For callers. A store implements `read_watched`.
    async fn read(&self, blob: Pinned<'_>, offset: u64, into: &mut [u8]) -> Result<()> {
        self.read_watched(blob, offset, into, &mut |_| {}).await
    }

    /// Stores a whole block blob in one request. Missing parents appear by themselves.
    async fn put(&self, change: Change<'_>, data: Bytes) -> Result<Object>;

    /// Begins a block blob that is sent in parts. With `reuse`, it looks up the blocks of `replaces`.
    async fn upload(&self, key: &str, replaces: Option<&Object>, reuse: bool) -> Result<Arc<dyn Upload>>;

    /// Adds to the end of an append blob, exactly once.
    async fn append(&self, blob: Pinned<'_>, data: Bytes) -> Result<Object>;

    /// Copies a whole blob of any size on the server, with its tags and content hash. The destination
    /// is never seen half made, and the type of blob is kept or the copy refused.
    async fn copy(&self, source: Pinned<'_>, change: Change<'_>) -> Result<Object>;

    /// Replaces the metadata of `change.replaces`, which may be a folder, and nothing else.
    async fn set_metadata(&self, change: Change<'_>) -> Result<Object>;

    /// Makes a folder or its marker, where `change.replaces` is `None`.
    async fn create_folder(&self, change: Change<'_>) -> Result<Object>;

    /// Deletes that version, and succeeds if the name is free already. A real folder must be empty.
    async fn delete(&self, blob: Pinned<'_>) -> Result<()>;

    /// The outcome of `delete` for each blob, in order.
    async fn delete_many(&self, blobs: &[Pinned<'_>]) -> Vec<Result<()>> {
        futures_util::future::join_all(blobs.iter().map(|blob| self.delete(*blob))).await
    }

    /// Moves a file, or a folder with all that is in it, atomically; hierarchical stores only.
    /// Only a file is held to its version, and only a file can be replaced. Repeating a rename that
    /// has happened succeeds.
    async fn rename(&self, source: Pinned<'_>, to: &str, replaces: Option<&Object>) -> Result<Object>;
}

/// The parts of one new version. Nothing shows until `commit`, and dropping it abandons them.
#[async_trait]
pub trait Upload: Send + Sync {
    /// The blocks of the version being replaced, which add up to all of it, or none.
    fn reusable(&self) -> &[Block];

    async fn stage(&self, data: Bytes) -> Result<Block>;

    /// Stages up to 4,000 MiB of another blob, or of the one being replaced, without moving the
    /// bytes through this machine. `Unsupported` where the service or the credential cannot.
    async fn stage_copy(&self, source: Pinned<'_>, range: Range<u64>) -> Result<Block>;

    /// A block may be named more than once. After `BlocksLost`, begin a new upload without `reuse`.
    async fn commit(&self, blocks: &[Block], change: Change<'_>) -> Result<Object>;
}
