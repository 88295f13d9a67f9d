//! Sending a second copy of a request that has fallen far behind its peers.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::Reader;
use crate::error::Result;
use crate::store::{ListRequest, Object, Page};

const SAMPLES: usize = 64;
/// With fewer than this, the slowest counts as usual.
const ENOUGH_SAMPLES: usize = 8;
/// One request in this many may be sent twice, and four ahead of that.
const REQUESTS_PER_TURN: u32 = 25;
const MOST_OWED: u32 = 4 * REQUESTS_PER_TURN;
/// Below this, lateness is the scheduler's and not the service's.
const LEAST_LATENESS: Duration = Duration::from_millis(8);
/// Listing this many entries takes about as long as a round trip.
const ENTRIES_PER_TRIP: usize = 100;
const LARGEST_PAGE: usize = 5000;

/// How long the latest requests of one kind took.
#[derive(Default)]
pub struct Times(VecDeque<Duration>);

impl Times {
    pub fn record(&mut self, took: Duration) {
        self.0.truncate(SAMPLES - 1);
        self.0.push_front(took);
    }

    /// How long a request that is `weight` times the work may take before it counts as slow.
    pub fn patience(&self, weight: f32) -> Option<Duration> {
        let (mut times, count) = (Vec::from(self.0.clone()), self.0.len());
        let rank = if count < ENOUGH_SAMPLES { count } else { count * 7 / 8 }.checked_sub(1)?;
        let usual = times.select_nth_unstable(rank).1.mul_f32(weight);
        Some(usual + LEAST_LATENESS.max(usual / 2))
    }
}

#[derive(Default)]
pub struct Hedger {
    /// Until a read's first bytes, or a blob's properties.
    pub answers: Times,
    /// Until a read's last bytes, for each class of sizes.
    ends: [Times; 5],
    /// For each round trip's worth of a listing.
    pages: Times,
    /// The requests that have yet to end to pay for the turns taken.
    owed: u32,
}

impl Hedger {
    pub fn ends(&mut self, len: u64) -> &mut Times {
        &mut self.ends[(len >> 17).checked_ilog2().map_or(0, |log| (log as usize + 1).min(4))]
    }

    fn take_turn(&mut self) -> bool {
        let has_turn = self.owed + REQUESTS_PER_TURN <= MOST_OWED;
        self.owed += if has_turn { REQUESTS_PER_TURN } else { 0 };
        has_turn
    }
}

impl Reader {
    pub async fn stat(&self, key: &str) -> Result<Option<Object>> {
        let (found, took) = self.hedged(|| self.store.stat(key), |hedger| hedger.answers.patience(1.0)).await?;
        self.hedger.lock().answers.record(took);
        Ok(found)
    }

    pub async fn list(&self, request: &ListRequest) -> Result<Page> {
        let weight = |entries: usize| 1.0 + entries as f32 / ENTRIES_PER_TRIP as f32;
        let patience = |hedger: &mut Hedger| hedger.pages.patience(weight(request.limit.unwrap_or(LARGEST_PAGE)));
        let (page, took) = self.hedged(|| self.store.list(request), patience).await?;
        self.hedger.lock().pages.record(took.div_f32(weight(page.entries.len())));
        Ok(page)
    }

    /// The outcome of the first copy, or the success of a second that overtakes it, and how long that took in all.
    pub(super) async fn hedged<T, F: Future<Output = Result<T>>>(
        &self,
        send: impl Fn() -> F,
        patience: impl Fn(&mut Hedger) -> Option<Duration>,
    ) -> Result<(T, Duration)> {
        let started = Instant::now();
        let time_left = || {
            let (hedger, waited) = (&mut *self.hedger.lock(), started.elapsed());
            match patience(hedger).map(|patience| patience.checked_sub(waited)) {
                Some(Some(left)) => Some(left),
                Some(None) if hedger.take_turn() => None,
                // The requests that end meanwhile bring samples and turns.
                _ => Some(LEAST_LATENESS.max(waited / 4)),
            }
        };
        let second = async {
            while let Some(left) = time_left() {
                tokio::time::sleep(left).await;
            }
            // Most requests never need room for a second.
            Box::pin(send()).await
        };
        let answer = tokio::select! {
            biased;
            first = send() => first?,
            Ok(second) = second, if self.speculates() => second,
        };
        let hedger = &mut *self.hedger.lock();
        hedger.owed = hedger.owed.saturating_sub(1);
        Ok((answer, started.elapsed()))
    }
}
