//! The Parquet files whose footers a program has read, in that order. Query engines read footers far
//! ahead of the data, so these are the files whose columns they will ask for next.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Blob;
use super::columns::{Columns, HORIZON};
use crate::cache::BlobId;

const MOST_FILES: usize = 2048;
/// For each file after the first whose data has been read.
const FILES_AHEAD: usize = 4;
const MOST_AHEAD: u64 = 64;
/// What is known of a blob, such as its tier, is not renewed here.
const LAPSE_AFTER: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct Footers(VecDeque<File>);

struct File {
    blob: Arc<Blob>,
    noted: Instant,
    /// Its number of columns, which tells the tables of a join apart.
    width: usize,
    read: BTreeSet<usize>,
    /// The columns that have been read or fetched.
    done: BTreeSet<usize>,
}

impl Footers {
    pub fn note(&mut self, blob: &Arc<Blob>, columns: &Columns) {
        if self.0.iter().any(|file| file.blob.id == blob.id) {
            return;
        }
        if self.0.len() == MOST_FILES {
            self.0.pop_front();
        }
        let (read, done) = Default::default();
        self.0.push_back(File { blob: blob.clone(), noted: Instant::now(), width: columns.width(), read, done });
    }

    /// A program reads these columns of a file. Returns the files after it that are due, and what to fetch of them.
    pub fn follow(&mut self, blob: BlobId, columns: &Columns) -> (Vec<Arc<Blob>>, BTreeSet<usize>) {
        let width = columns.width();
        let mut table: Vec<_> = self.0.iter_mut().filter(|file| file.width == width).collect();
        let Some(at) = table.iter().position(|file| file.blob.id == blob) else { return Default::default() };
        table[at].read = columns.in_use.clone();
        table[at].done.extend(&columns.in_use);
        // This file has only begun to be read, and the one before shows what is to come.
        let before = table[..at].iter().rfind(|file| !file.read.is_empty());
        let wanted = before.map_or_else(|| columns.in_use.clone(), |before| &before.read | &columns.in_use);
        let proof = table.iter().filter(|file| !file.read.is_empty()).count().saturating_sub(1);
        let reach =
            (proof * FILES_AHEAD).min((HORIZON / columns.bytes_of(&wanted).max(1)).clamp(1, MOST_AHEAD) as usize);
        let due = table.into_iter().skip(at + 1).take(reach).filter(|file| !file.done.is_superset(&wanted));
        let take = |file: &mut File| {
            file.done.extend(&wanted);
            file.blob.clone()
        };
        (due.map(take).collect(), wanted)
    }

    pub fn tidy(&mut self) {
        self.0.retain(|file| file.noted.elapsed() < LAPSE_AFTER);
    }
}
