//! Keeping a shared mapping from undoing a write that went past the page cache.
//!
//! The kernel drops a page before such a write and again after it. A mapping can fault the old bytes back in
//! between and dirty the page, which is then written back whole. So a page never counts for the bytes that
//! were written past it since the kernel last read it.

use std::ops::Range;

use rangemap::RangeSet;

const PAGE: u64 = 4096;

/// How written bytes have come.
#[derive(Clone, Copy)]
pub enum Route {
    ThroughPages,
    PastPages,
    /// Whole pages that a mapping has changed.
    FromMapping,
}

#[derive(Default)]
pub struct StalePages {
    written_past: RangeSet<u64>,
}

impl StalePages {
    /// The parts of a write that count.
    pub fn admit(&mut self, range: Range<u64>, route: Route) -> Vec<Range<u64>> {
        match route {
            _ if range.is_empty() => {}
            Route::ThroughPages => self.written_past.remove(range.clone()),
            Route::PastPages => self.written_past.insert(range.clone()),
            Route::FromMapping => return self.written_past.gaps(&range).collect(),
        }
        vec![range]
    }

    /// The kernel is about to get these bytes as they are now, or has cut them off.
    pub fn renew(&mut self, range: Range<u64>) {
        if !range.is_empty() {
            self.written_past.remove(range.start..range.end.checked_next_multiple_of(PAGE).unwrap_or(u64::MAX));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_page_counts_for_what_it_has_seen() {
        let mut pages = StalePages::default();
        [10..20, 30..40, 5000..5010].into_iter().for_each(|range| drop(pages.admit(range, Route::PastPages)));
        assert_eq!(pages.admit(0..PAGE, Route::FromMapping), [0..10, 20..30, 40..PAGE]);
        pages.admit(25..45, Route::ThroughPages);
        assert_eq!(pages.admit(0..PAGE, Route::FromMapping), [0..10, 20..PAGE]);
        pages.renew(0..5);
        assert_eq!(pages.admit(0..2 * PAGE, Route::FromMapping), [0..5000, 5010..2 * PAGE]);
    }
}
