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
const LAPSE_AFTER: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct Footers {
    files: VecDeque<File>,
    last_use: Option<Instant>,
}

struct File {
    blob: Arc<Blob>,
    /// Its number of columns, which tells the tables of a join apart.
    width: usize,
    /// The columns that have been read or fetched.
    done: BTreeSet<usize>,
    is_scanned: bool,
}

impl Footers {
    pub fn note(&mut self, blob: &Arc<Blob>, columns: &Columns) {
        self.last_use = Some(Instant::now());
        if self.files.iter().any(|file| file.blob.id == blob.id) {
            return;
        }
        if self.files.len() == MOST_FILES {
            self.files.pop_front();
        }
        let (blob, width) = (blob.clone(), columns.width());
        self.files.push_back(File { blob, width, done: BTreeSet::new(), is_scanned: false });
    }

    /// A program reads these columns of a file. Returns the files after it that should have theirs fetched now.
    pub fn follow(&mut self, blob: BlobId, columns: &Columns) -> Vec<Arc<Blob>> {
        self.last_use = Some(Instant::now());
        let width = columns.width();
        let mut table = self.files.iter_mut().filter(|file| file.width == width).collect::<Vec<_>>();
        let Some(at) = table.iter().position(|file| file.blob.id == blob) else { return Vec::new() };
        table[at].is_scanned = true;
        table[at].done.extend(&columns.in_use);
        let proof = table.iter().filter(|file| file.is_scanned).count() - 1;
        let reach = (proof * FILES_AHEAD).min((HORIZON / columns.bytes_in_use().max(1)).max(1) as usize);
        let due = table.into_iter().skip(at + 1).take(reach).filter(|file| !file.done.is_superset(&columns.in_use));
        due.map(|file| {
            file.done.extend(&columns.in_use);
            file.blob.clone()
        })
        .collect()
    }

    pub fn tidy(&mut self) {
        if self.last_use.is_some_and(|last| last.elapsed() > LAPSE_AFTER) {
            *self = Footers::default();
        }
    }
}
