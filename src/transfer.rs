//! Copying, moving and removing many files at once, for `lakemount fs` and `dbutils.fs`.
//!
//! It runs in the caller's process, with the caller's rights. Each end is a `Side`: a store, or whatever the kernel
//! shows, mounts included. Every file appears whole or not at all, so dropping a future at any moment is safe.

mod blobs;
mod copy;
mod disk;
mod pattern;
mod plan;
mod remove;
mod side;

use std::sync::{Arc, OnceLock};

use futures_util::stream::FuturesUnordered;
use futures_util::{Stream, StreamExt, stream};
use parking_lot::Mutex;
use serde::Serialize;
use tokio::sync::Semaphore;

use crate::error::{Error, ErrorKind, Result};
use crate::host::MIB;
use crate::source::Source;
use crate::store::cut;
use crate::vfs::Progress;
pub use blobs::Blobs;
pub use copy::{Options, put};
pub use disk::Disk;
pub use pattern::{is_pattern, matches};
pub use side::{Item, Kind, Side};

const LISTINGS_IN_FLIGHT: usize = 128;
/// A file is read, sent and written in pieces of this size.
const PIECE: u64 = 4 * MIB;
const PIECES_IN_FLIGHT: usize = 64;
const MEMORY: u64 = 256 * MIB;

/// A name on one side, whether or not anything has it.
#[derive(Clone)]
pub struct Place {
    pub side: Arc<dyn Side>,
    pub key: String,
    /// As the user spelt it.
    pub shown: String,
    /// Equal for every way to the same data: a mount, another mount of the container, or a URL.
    pub address: Source,
}

/// What one argument stands for: the item at `base`, or those beneath it that a wildcard matched.
pub struct Selection {
    pub base: Place,
    pub items: Vec<Item>,
}

#[derive(Clone, Default, Serialize)]
pub struct Report {
    pub files: u64,
    pub bytes: u64,
    pub skipped: u64,
    /// Moved in one step, so that their files were never counted.
    pub renamed_folders: u64,
    pub failed: Vec<Failure>,
}

#[derive(Clone, Serialize)]
pub struct Failure {
    pub path: String,
    pub error: Error,
}

/// One command's work. A file that fails is noted, and stops no other.
pub struct Work {
    pub progress: Progress,
    report: Mutex<Report>,
    memory: Semaphore,
    /// The service stayed away through every retry, so the files that are left would each wait as long.
    outage: OnceLock<Error>,
}

impl Default for Work {
    fn default() -> Self {
        let (progress, report, outage) = Default::default();
        Work { progress, report, memory: Semaphore::new(MEMORY as usize), outage }
    }
}

impl Work {
    pub fn report(&self) -> Report {
        let mut report = self.report.lock().clone();
        report.failed.sort_by(|a, b| a.path.cmp(&b.path));
        report
    }

    fn fail(&self, path: String, error: Error) {
        if error.kind == ErrorKind::Unavailable {
            self.outage.get_or_init(|| error.clone());
        }
        self.report.lock().failed.push(Failure { path, error });
    }

    fn check_service(&self) -> Result<()> {
        self.outage.get().map_or(Ok(()), |error| Err(error.kind.because(format!("not tried: {error}"))))
    }

    /// The selected items and all beneath them, but for the folders that cannot be listed.
    pub async fn walk(&self, selection: &Selection) -> Vec<Item> {
        let (base, mut all) = (&selection.base, selection.items.clone());
        let folders = |items: &[Item]| -> Vec<String> {
            items.iter().filter(|item| item.kind == Kind::Folder).map(|item| item.key.clone()).collect()
        };
        let explore = async |key: String| (base.side.explore(&key).await, key);
        let (mut waiting, mut running, mut closed) = (folders(&all), FuturesUnordered::new(), Vec::new());
        loop {
            let room = LISTINGS_IN_FLIGHT - running.len();
            running.extend(waiting.drain(waiting.len().saturating_sub(room)..).map(explore));
            match running.next().await {
                Some((Ok((items, is_whole_tree)), _)) => {
                    waiting.extend(if is_whole_tree { Vec::new() } else { folders(&items) });
                    all.extend(items);
                }
                Some((Err(error), key)) => {
                    self.fail(base.show(base.below(&key)), error);
                    closed.push(key);
                }
                None => break,
            }
        }
        closed.sort();
        all.retain(|item| closed.binary_search(&item.key).is_err());
        all
    }
}

impl Place {
    pub fn join(&self, path: &str) -> Place {
        let (key, address) = (join(&self.key, path), self.address.join(path));
        Place { side: self.side.clone(), key, shown: self.show(path), address }
    }

    /// The path from here down to a key at or beneath this place.
    pub fn below<'a>(&self, key: &'a str) -> &'a str {
        let path = &key[self.key.len()..];
        if self.key.is_empty() { path } else { path.strip_prefix('/').unwrap_or(path) }
    }

    pub fn show(&self, path: &str) -> String {
        if path.is_empty() { self.shown.clone() } else { format!("{}/{path}", self.shown.trim_end_matches('/')) }
    }

    pub async fn stat(&self) -> Result<Option<Item>> {
        self.side.stat(&self.key).await.map_err(|error| self.blame(error))
    }

    /// It and the folders above it, where they are missing.
    pub async fn make_folder(&self) -> Result<()> {
        let make = async {
            self.side.make_parents(&self.key).await?;
            self.side.make_folder(&self.key, None).await
        };
        make.await.map_err(|error| self.blame(error))
    }

    /// The first `len` bytes of a file, in order, all of one version.
    pub fn read<'a>(&'a self, file: &'a Item, len: u64) -> impl Stream<Item = Result<bytes::Bytes>> + 'a {
        let read = async |range| self.side.read(file, range).await.map_err(|error| self.blame(error));
        stream::iter(cut(len.min(file.size), PIECE)).map(read).buffered(PIECES_IN_FLIGHT / 2)
    }

    pub fn blame(&self, error: Error) -> Error {
        error.kind.because(format!("{}: {error}", self.shown))
    }
}

pub fn join(folder: &str, path: &str) -> String {
    if folder.is_empty() || path.is_empty() { [folder, path].concat() } else { format!("{folder}/{path}") }
}

/// The folders above a path, from the nearest to the empty one.
fn ancestors(path: &str) -> impl Iterator<Item = &str> {
    crate::write::ancestors(path).chain((!path.is_empty()).then_some(""))
}

fn depth(path: &str) -> usize {
    ancestors(path).count()
}

fn needs_recursion(shown: &str) -> Error {
    ErrorKind::IsAFolder
        .because(format!("{shown} is a folder; add -r (in Python, recurse=True) to take all that is in it"))
}
