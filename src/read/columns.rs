//! Which columns of a Parquet file a program reads, and so which ranges it will ask for next.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

use rangemap::RangeSet;

use super::parquet::Chunk;
use super::pattern::{KERNEL_READ_AHEAD, PAGE};
use crate::host::MIB;

/// How far ahead of the program columns are fetched, in their own bytes.
pub const HORIZON: u64 = 32 * MIB;

/// How many reads that stop at a chunk's end outweigh one that does not.
const SPILL_REMEMBERED_FOR: u8 = 8;

/// Whether the kernel has lately read on past the ends of chunks. It does for a program that takes
/// a chunk in several reads, and for one that takes it at once those bytes would be wasted.
#[derive(Default)]
pub struct Spill(AtomicU8);

impl Spill {
    fn note(&self, has_spilled: bool) {
        self.0.update(Relaxed, Relaxed, |left| if has_spilled { SPILL_REMEMBERED_FOR } else { left.saturating_sub(1) });
    }

    fn is_likely(&self) -> bool {
        self.0.load(Relaxed) > 0
    }

    fn after(&self, chunk: &Range<u64>) -> u64 {
        if self.is_likely() { KERNEL_READ_AHEAD.min(2 * (chunk.end - chunk.start)) } else { 0 }
    }
}

pub struct Columns {
    chunks: Vec<Chunk>,
    pub in_use: BTreeSet<usize>,
    /// What has been asked for or read already.
    pub done: RangeSet<u64>,
}

impl Columns {
    pub fn new(chunks: Vec<Chunk>, in_use: BTreeSet<usize>) -> Self {
        Columns { chunks, in_use, done: RangeSet::new() }
    }

    pub fn width(&self) -> usize {
        self.chunks.iter().map(|chunk| chunk.column + 1).max().unwrap_or(0)
    }

    pub fn bytes_of(&self, columns: &BTreeSet<usize>) -> u64 {
        let chunks = self.chunks.iter().filter(|chunk| columns.contains(&chunk.column));
        chunks.map(|chunk| chunk.range.end - chunk.range.start).sum()
    }

    /// Notes the columns that a run of reads has reached, and says how many chunks it spans.
    pub fn observe(&mut self, run: Range<u64>, spill: &Spill) -> usize {
        // A run starts on the page where its chunk does.
        let start = run.start + PAGE - 1;
        let first = self.chunks.partition_point(|chunk| chunk.range.end <= start && chunk.range.start < run.start);
        let chunks = &self.chunks[first..];
        let whole = chunks.partition_point(|chunk| chunk.range.end <= run.end);
        let is_exact = whole > 0 && run.end - chunks[whole - 1].range.end < PAGE;
        // Unless it stops where a chunk does, the kernel may have added to its end.
        let sure_end = run.end.saturating_sub(KERNEL_READ_AHEAD).max(run.start + PAGE);
        let sure = chunks.partition_point(|chunk| chunk.range.start < sure_end);
        let count = if is_exact && !spill.is_likely() { whole } else { sure };
        self.in_use.extend(chunks[..count].iter().map(|chunk| chunk.column));
        if whole >= count.max(1) {
            spill.note(!is_exact);
        }
        count
    }

    /// What is still to be fetched of the columns in use, from `offset` on.
    pub fn wanted(&self, offset: u64, spill: &Spill) -> Vec<Range<u64>> {
        let (mut wanted, mut total) = (RangeSet::new(), 0);
        let first = self.chunks.partition_point(|chunk| chunk.range.end <= offset);
        for Chunk { range, .. } in self.chunks[first..].iter().filter(|chunk| self.in_use.contains(&chunk.column)) {
            let start = range.start.max(offset) / PAGE * PAGE;
            let end = (range.end + spill.after(range))
                .next_multiple_of(PAGE)
                .min((start + HORIZON - total).next_multiple_of(2 * MIB));
            wanted.insert(start..end);
            total += end - start;
            if total >= HORIZON {
                break;
            }
        }
        wanted.iter().flat_map(|range| self.done.gaps(range)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CHUNK: u64 = 200_000;

    /// Two row groups of six columns.
    fn columns() -> Columns {
        let chunk = |n: u64| Chunk { column: n as usize % 6, range: 4 + n * CHUNK..4 + (n + 1) * CHUNK };
        Columns::new((0..12).map(chunk).collect(), BTreeSet::new())
    }

    fn pages(chunks: Range<u64>) -> Range<u64> {
        (4 + chunks.start * CHUNK) / PAGE * PAGE..(4 + chunks.end * CHUNK).next_multiple_of(PAGE)
    }

    #[test]
    fn chunks_that_are_read_at_once_are_fetched_exactly() {
        let (mut columns, spill) = (columns(), Spill::default());
        assert_eq!(columns.observe(pages(2..4), &spill), 2);
        assert_eq!(columns.wanted(6 * CHUNK, &spill), [pages(8..10)]);
    }

    #[test]
    fn what_the_kernel_adds_is_fetched_too_and_is_no_column_in_use() {
        let (mut columns, spill) = (columns(), Spill::default());
        columns.observe(pages(2..3).start..pages(2..3).end + 30 * PAGE, &spill);
        assert_eq!(columns.in_use, BTreeSet::from([2]));
        let with_spill = pages(8..9).start..pages(8..9).end + KERNEL_READ_AHEAD;
        assert_eq!(columns.wanted(6 * CHUNK, &spill), [with_spill]);
    }
}
