//! Fetching ahead within one file, and what its reading says about the files beside it.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{sleep, timeout};

use super::columns::Columns;
use super::credit::KEPT_FOR_OPEN_FILES;
use super::parquet::{self, TRAILER};
use super::pattern::{PAGE, Pattern, SMALLEST_PIECE, TAIL, Wish};
use super::{Blob, Reader};
use crate::host::MIB;
use crate::store::Tier;

/// The most that is fetched of a file before it is opened. Read-ahead takes over from there.
const LONGEST_HEAD: u64 = 16 * MIB;
/// On cool and cold tiers every byte is billed, so read-ahead waits for a run this long.
const PROOF_ON_COOL_TIERS: u64 = MIB;
/// The columns of files that are yet to be read wait in line for credit, for this long.
const SIBLING_WAITS: Duration = Duration::from_secs(1);
const CREDIT_SOUGHT_EVERY: Duration = Duration::from_millis(2);

/// The parts of a file that a program reads.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Shape {
    head: u64,
    tail: u64,
    /// Read to the end, so that `head` says more about the file than about the program.
    whole: bool,
    columns: BTreeSet<usize>,
}

impl Shape {
    pub fn is_empty(&self) -> bool {
        self.head == 0 && !self.is_read_by_index()
    }

    /// Whether the program finds its way through the file by an index at its end.
    pub fn is_read_by_index(&self) -> bool {
        self.tail > 0 || self.is_columnar()
    }

    pub fn is_columnar(&self) -> bool {
        !self.columns.is_empty()
    }

    /// What to expect after these. One file that was left unfinished outweighs any number read whole.
    pub fn typical(shapes: &[Shape]) -> Shape {
        let whole = shapes.iter().all(|shape| shape.whole || shape.is_empty());
        shapes.iter().filter(|shape| shape.whole == whole).fold(Shape { whole, ..Shape::default() }, |all, shape| {
            Shape {
                head: all.head.max(shape.head),
                tail: all.tail.max(shape.tail),
                columns: &all.columns | &shape.columns,
                whole,
            }
        })
    }

    /// The ranges to fetch of a file of `size` bytes, its columns aside.
    pub fn ranges(&self, size: u64) -> Vec<Range<u64>> {
        let head = if self.whole && self.head > 0 { (8 * self.head).max(SMALLEST_PIECE) } else { self.head };
        let head = head.min(LONGEST_HEAD).min(size);
        // The kernel will ask for whole pages.
        let tail = if self.tail == 0 { size } else { size.saturating_sub(self.tail.min(LONGEST_HEAD)) / PAGE * PAGE };
        let ranges = if head >= tail { [0..size, 0..0] } else { [0..head, tail..size] };
        ranges.into_iter().filter(|range| !range.is_empty()).collect()
    }
}

/// How one open file is being read.
#[derive(Default)]
pub struct Reading(Mutex<State>);

#[derive(Default)]
struct State {
    pattern: Pattern,
    shape: Shape,
    sought_footer: bool,
    columns: Option<Columns>,
}

impl Reading {
    /// The stretch that the latest read continued.
    pub fn run(&self) -> Range<u64> {
        self.0.lock().pattern.run()
    }

    pub fn shape(&self) -> Shape {
        let state = self.0.lock();
        let columns = state.columns.as_ref().map(|columns| columns.in_use.clone()).unwrap_or_default();
        Shape { columns, ..state.shape.clone() }
    }
}

/// A program that has the footer from an earlier open, or from the page cache, goes straight to the data.
fn may_be_parquet(blob: &Blob, run: &Range<u64>) -> bool {
    run.start > 0 && (run.end == blob.object.size || blob.key.ends_with(".parquet"))
}

impl Reader {
    /// Notes a program's read, just before it is served, and fetches what is likely to follow.
    pub fn read_ahead(self: &Arc<Self>, reading: &Arc<Reading>, blob: &Arc<Blob>, read: Range<u64>) {
        if !self.speculates() || blob.object.details.tier == Tier::Archive {
            return;
        }
        let (size, mut state) = (blob.object.size, reading.0.lock());
        let mut wishes = state.pattern.observe(read.clone(), size);
        let run = state.pattern.run();
        if run.start <= state.shape.head {
            state.shape.head = state.shape.head.max(run.end);
            state.shape.whole = state.shape.head == size;
        } else if run.end + state.shape.tail >= size && (state.columns.is_none() || read.end == size) {
            state.shape.tail = state.shape.tail.max(size - run.start).max(TAIL);
        }
        if blob.object.details.tier != Tier::Hot {
            wishes.retain(|_| run.end - run.start >= PROOF_ON_COOL_TIERS);
        } else if let Some(columns) = &mut state.columns {
            // The footer knows better than the pattern, unless the program reads straight through.
            if self.follow_columns(blob, columns, run, read) < 3 {
                wishes.clear();
            }
        } else if may_be_parquet(blob, &run) && !std::mem::replace(&mut state.sought_footer, true) {
            let (reader, reading, blob) = (self.clone(), reading.clone(), blob.clone());
            // The tail goes first, so that the search for a footer finds it on its way.
            self.prefetch_all(&blob, wishes.drain(..).chain([Wish::new(read)]), 0);
            tokio::spawn(async move {
                let Some(mut columns) = reader.columns_of(&blob, BTreeSet::new()).await else { return };
                reader.footers.lock().note(&blob, &columns);
                let mut state = reading.0.lock();
                let run = state.pattern.run();
                if run.end < size {
                    reader.follow_columns(&blob, &mut columns, run.clone(), run);
                }
                state.columns = Some(columns);
            });
        }
        self.prefetch_all(blob, wishes, 0);
    }

    /// Fetches the `shape` of a file that nobody has opened yet. False when credit or memory is short.
    pub fn prefetch_shape(self: &Arc<Self>, blob: &Arc<Blob>, shape: &Shape) -> bool {
        let wishes = shape.ranges(blob.object.size).into_iter().map(|range| Wish { range, piece: 2 * MIB });
        if !self.prefetch_all(blob, wishes, KEPT_FOR_OPEN_FILES) {
            return false;
        }
        if shape.is_columnar() {
            self.prefetch_sibling(blob.clone(), shape.columns.clone());
        }
        true
    }

    /// Fetches ahead of `read`, in this file and the next ones. Says how many chunks its run spans.
    fn follow_columns(
        self: &Arc<Self>,
        blob: &Arc<Blob>,
        columns: &mut Columns,
        run: Range<u64>,
        read: Range<u64>,
    ) -> usize {
        let known = columns.in_use.len();
        let chunks = columns.observe(run, &self.spill);
        self.prefetch_columns(blob, columns, read.start, 0);
        columns.done.insert(read);
        if columns.in_use.len() > known {
            let (siblings, wanted) = self.footers.lock().follow(blob.id, columns);
            siblings.into_iter().for_each(|sibling| self.prefetch_sibling(sibling, wanted.clone()));
        }
        chunks
    }

    fn prefetch_sibling(self: &Arc<Self>, blob: Arc<Blob>, in_use: BTreeSet<usize>) {
        let reader = self.clone();
        tokio::spawn(timeout(SIBLING_WAITS, async move {
            let Some(mut columns) = reader.columns_of(&blob, in_use).await else { return };
            let _turn = reader.sibling_turn.lock().await;
            while !reader.prefetch_columns(&blob, &mut columns, 0, KEPT_FOR_OPEN_FILES) {
                sleep(CREDIT_SOUGHT_EVERY).await;
            }
        }));
    }

    fn prefetch_all(self: &Arc<Self>, blob: &Arc<Blob>, wishes: impl IntoIterator<Item = Wish>, reserve: u64) -> bool {
        wishes.into_iter().all(|wish| self.prefetch(blob, &wish, reserve) == wish.range.end)
    }

    /// False when credit or memory is short.
    fn prefetch_columns(self: &Arc<Self>, blob: &Arc<Blob>, columns: &mut Columns, offset: u64, reserve: u64) -> bool {
        for range in columns.wanted(offset, &self.spill) {
            let range = range.start..range.end.min(blob.object.size);
            let reached = self.prefetch(blob, &Wish { range: range.clone(), piece: 2 * MIB }, reserve);
            if reached > range.start {
                columns.done.insert(range.start..reached);
            }
            if reached < range.end {
                return false;
            }
        }
        true
    }

    async fn columns_of(self: &Arc<Self>, blob: &Arc<Blob>, in_use: BTreeSet<usize>) -> Option<Columns> {
        let size = blob.object.size;
        // The program may never read the footer itself, so it is paid for like any guess.
        let afford = |range: Range<u64>| self.prefetch_all(blob, [Wish::new(range.clone())], 0).then_some(range);
        afford(size.saturating_sub(TAIL)..size)?;
        let trailer = self.peek(blob, size.checked_sub(TRAILER)?..size).await.ok()?;
        let footer = self.peek(blob, afford(parquet::footer_range(&trailer, size)?)?).await.ok()?;
        Some(Columns::new(parquet::chunks(&footer, size)?, in_use))
    }
}
