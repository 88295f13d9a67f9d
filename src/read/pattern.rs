//! What the reads of one file say about the next ones. Pure policy: it fetches nothing.
//!
//! Reads arrive through the kernel's page cache: whole pages, at most 128 KiB at a time, a little
//! out of order, and with up to two such requests of the kernel's own read-ahead at a run's end.

use std::ops::Range;

use crate::cache::LARGEST_EXTENT;
use crate::host::{KIB, MIB};

pub const PAGE: u64 = 4 * KIB;
const KERNEL_READ: u64 = 128 * KIB;
pub const KERNEL_READ_AHEAD: u64 = 2 * KERNEL_READ;
/// One round trip takes as long as moving several times this much.
pub const SMALLEST_PIECE: u64 = 256 * KIB;
pub const TAIL: u64 = 64 * KIB;
const WIDEST_WINDOW: u64 = 128 * MIB;
const MOST_RUNS: usize = 16;
const MOST_STRIDES: u64 = 64;
/// A file this small that is read all over is cheaper to fetch whole.
const SMALL_FILE: u64 = 16 * MIB;

/// A range worth fetching, in requests of about `piece` bytes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Wish {
    pub range: Range<u64>,
    pub piece: u64,
}

impl Wish {
    /// Cut so that about eight requests run side by side.
    pub fn new(range: Range<u64>) -> Self {
        let piece = ((range.end - range.start) / 8).next_power_of_two().clamp(SMALLEST_PIECE, LARGEST_EXTENT);
        Wish { range, piece }
    }
}

#[derive(Default)]
pub struct Pattern {
    /// Stretches read from start to end, the latest last.
    runs: Vec<Range<u64>>,
    /// The length of the recent runs, if they agree.
    usual_run: Option<u64>,
    /// Where the latest evenly spaced runs began, and how many steps there have been since.
    strides: (u64, u64),
    jumps: u64,
}

impl Pattern {
    /// The run that the latest read belongs to.
    pub fn run(&self) -> Range<u64> {
        self.runs.last().cloned().unwrap_or_default()
    }

    pub fn observe(&mut self, read: Range<u64>, size: u64) -> Vec<Wish> {
        let continued = self.runs.iter().rposition(|run| {
            // A long run tolerates requests that overtake each other, and pages that the kernel has.
            let slack = if run.end - run.start >= KERNEL_READ_AHEAD { KERNEL_READ } else { 0 };
            run.start <= read.start && run.end <= read.end + slack && read.start <= run.end + slack
        });
        let mut wishes = match continued {
            Some(at) => {
                let run = self.runs.remove(at);
                self.runs.push(run.start..run.end.max(read.end));
                self.ahead_of_run(read.clone(), size).into_iter().collect()
            }
            None => self.begin_run(read.clone(), size),
        };
        wishes.iter_mut().for_each(|wish| wish.range.end = wish.range.end.min(size));
        wishes.retain(|wish| !wish.range.is_empty() && wish.range != read);
        wishes
    }

    fn ahead_of_run(&self, read: Range<u64>, size: u64) -> Option<Wish> {
        let run = self.run();
        let len = run.end - run.start;
        let is_proven = len > self.usual_run.unwrap_or(0).max(if run.start == 0 { 32 * KIB } else { KERNEL_READ });
        is_proven.then(|| {
            let growth = if run.start == 0 { 8 } else { 4 };
            // While the window is still narrow, smaller pieces arrive sooner.
            let piece = Wish::new(0..(len * growth).min(WIDEST_WINDOW) / 4).piece;
            // Ending on a piece's edge keeps the window from creeping forward in slivers.
            let end = (run.end + (len * growth).min(WIDEST_WINDOW)).next_multiple_of(piece);
            Wish { range: if read.end == run.end { read.start } else { run.end }..end.min(size), piece }
        })
    }

    fn begin_run(&mut self, read: Range<u64>, size: u64) -> Vec<Wish> {
        let len_of = |run: &Range<u64>| run.end - run.start;
        if let [.., older, newer] = &self.runs[..] {
            let (shorter, longer) = (len_of(older).min(len_of(newer)), len_of(older).max(len_of(newer)));
            self.usual_run = (longer <= 2 * shorter && longer <= 16 * MIB).then_some(longer);
        }
        let stride =
            self.runs.last().map(|previous| previous.start).and_then(|previous| self.step(previous, read.start));
        if self.runs.len() == MOST_RUNS {
            self.runs.remove(0);
        }
        self.runs.push(read.clone());
        self.jumps += 1;

        let expected = self.usual_run.unwrap_or(0).max(len_of(&read));
        if let Some(stride) = stride {
            return self.strides_ahead(read.start, stride, expected);
        }
        let wish = match read.start {
            _ if size <= TAIL || (self.jumps > 4 && size <= SMALL_FILE.min(self.jumps * MIB)) => 0..size,
            // A full-sized first request means a program that reads in bulk.
            0 if len_of(&read) >= KERNEL_READ => 0..2 * MIB,
            // Formats with an index at the end are read from their last bytes backwards.
            start if read.end == size => start.min(size - TAIL)..size,
            start if expected > KERNEL_READ => start..start + expected,
            _ => return Vec::new(),
        };
        vec![Wish::new(wish.start..wish.end.min(size))]
    }

    /// The distance between runs, once three in a row were the same but for rounding to pages.
    fn step(&mut self, previous: u64, start: u64) -> Option<f64> {
        let (first, steps) = self.strides;
        let usual = (previous as f64 - first as f64) / steps.max(1) as f64;
        let is_even = steps > 0 && (start as f64 - previous as f64 - usual).abs() <= PAGE as f64;
        self.strides = if is_even { (first, steps + 1) } else { (previous, 1) };
        (is_even && steps >= 2).then(|| (start as f64 - first as f64) / (steps + 1) as f64)
    }

    fn strides_ahead(&self, start: u64, stride: f64, len: u64) -> Vec<Wish> {
        let steps = self.strides.1;
        if stride < 0.0 && -stride <= (len + PAGE) as f64 {
            let piece = Wish::new(0..(steps * len * 8).min(WIDEST_WINDOW)).piece;
            let first = start.saturating_sub((steps * len * 8).min(WIDEST_WINDOW)) / piece;
            let pieces = (first..=start / piece).rev().map(|n| n * piece..((n + 1) * piece).min(start + len));
            return pieces.map(|range| Wish { range, piece }).collect();
        }
        // Guesses drift by a page as the estimate improves, so each is made once, with a margin.
        let reach = |steps: u64| steps + (2 * steps).min(MOST_STRIDES);
        let new =
            if steps == 3 { 0..=reach(steps) - steps } else { reach(steps - 1) + 1 - steps..=reach(steps) - steps };
        let margin = if (stride as u64).is_multiple_of(PAGE) && stride.fract() == 0.0 { 0 } else { 2 * PAGE };
        let starts = new.map(|n| start as f64 + stride * n as f64).take_while(|&at| at >= 0.0).map(|at| at as u64);
        starts.map(|at| Wish::new(at.saturating_sub(margin)..at + len + margin)).collect()
    }
}

#[cfg(test)]
mod tests {
    use rangemap::RangeSet;

    use super::*;

    const SIZE: u64 = 4 << 30;

    /// How many reads no earlier one had wished for, and how many bytes were wished for and not read.
    fn replay(reads: impl Iterator<Item = Range<u64>>) -> (usize, u64) {
        let (mut pattern, mut unread, mut misses) = (Pattern::default(), RangeSet::new(), 0);
        for read in reads {
            misses += usize::from(unread.gaps(&read).next().is_some());
            pattern.observe(read.clone(), SIZE).into_iter().for_each(|wish| unread.insert(wish.range));
            unread.remove(read);
        }
        (misses, unread.iter().map(|range| range.end - range.start).sum())
    }

    fn at(start: u64, len: u64) -> Range<u64> {
        start / PAGE * PAGE..(start + len).next_multiple_of(PAGE)
    }

    #[test]
    fn random_reads_fetch_nothing_else() {
        let mut rng = fastrand::Rng::with_seed(1);
        assert_eq!(replay((0..500).map(|_| at(rng.u64(MIB..SIZE - MIB), 64 * KIB))), (500, 0));
    }

    #[test]
    fn regular_reads_are_foreseen() {
        let forwards = replay((0..2000).map(|n| at(n * KERNEL_READ, KERNEL_READ)));
        let backwards = replay((1..2000).map(|n| at(SIZE - n * 64 * KIB, 64 * KIB)));
        let strided = replay((1..2000).map(|n| at(n * MIB, 16 * KIB)));
        let interleaved = replay((0..2000).map(|n| at(n % 4 * (SIZE / 4) + n / 4 * KERNEL_READ, KERNEL_READ)));
        for (misses, unread) in [forwards, backwards, strided, interleaved] {
            assert!(misses <= 8 && unread <= 4 * (WIDEST_WINDOW + LARGEST_EXTENT), "{misses} misses, {unread} unread");
        }
    }

    #[test]
    fn large_random_reads_cost_one_round_trip_each() {
        let mut rng = fastrand::Rng::with_seed(2);
        let starts: Vec<u64> = (0..100).map(|_| rng.u64(1..4000) * MIB).collect();
        let (misses, unread) =
            replay(starts.iter().flat_map(|start| (0..8).map(move |n| at(start + n * KERNEL_READ, KERNEL_READ))));
        assert!(misses <= 104 && unread <= 32 * MIB, "{misses} misses, {unread} unread");
    }
}
