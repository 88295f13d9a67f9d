//! Where to cut a long listing so that its parts can be fetched side by side. Pure policy.
//!
//! Names are read as numbers, each position in the alphabet that it has been seen to use. The span of
//! one page then says about how many entries lie in the rest of a shard. A bad guess costs a small
//! request and never an entry: shards overlap, and between them cover every key.

use crate::store::{ListRequest, Page};

const FIRST_PAGE: usize = 500;
/// A new shard may turn out to be empty, and its first page would then repeat the next one's.
const TRIAL_PAGE: usize = 100;
const LONGEST_PAGE: usize = 2500;
const MOST_SHARDS: usize = 24;
const SMALLEST_SHARD: f64 = 1200.0;
/// An estimate beyond this means that the names fill only a corner of their alphabet.
const MOST_PLAUSIBLE: f64 = 4e6;
/// As many positions as fit a `u128` at 27 values each.
const DIGITS: usize = 26;

/// The keys from `request.start_from` up to `until`.
pub struct Shard {
    pub request: ListRequest,
    until: Option<String>,
}

pub struct Splitter {
    prefix: String,
    may_split: bool,
    most_shards: usize,
    /// For each position in a name, the ASCII characters seen there.
    seen: Vec<u128>,
    /// The entries listed so far.
    count: usize,
}

const fn span(first: u8, last: u8) -> u128 {
    (1 << (last + 1)) - (1 << first)
}

impl Splitter {
    pub fn new(prefix: &str, may_split: bool, most: usize) -> (Self, Shard) {
        let limit = if may_split { Some(FIRST_PAGE.min(most)) } else { (most < 5000).then_some(most) };
        let request = ListRequest { prefix: prefix.to_owned(), limit, ..ListRequest::default() };
        (
            Splitter { prefix: prefix.to_owned(), may_split, most_shards: MOST_SHARDS, seen: Vec::new(), count: 0 },
            Shard { request, until: None },
        )
    }

    pub fn limit_shards(&mut self, most: usize) {
        self.most_shards = MOST_SHARDS.min(most);
    }

    /// What to ask after `page` of `shard`, while `others` are in flight.
    pub fn advance(&mut self, mut shard: Shard, page: &Page, others: usize) -> Vec<Shard> {
        let ends = page.entries.iter().map(|listed| listed.key.as_str());
        let (first, last) = (ends.clone().min(), ends.max());
        // Stores differ on where "a/" sorts, but never place it before "a".
        let has_passed = |until: &String| last.is_some_and(|last| last.trim_end_matches('/') >= until.as_str());
        if page.next.is_none() || shard.until.as_ref().is_some_and(has_passed) {
            return Vec::new();
        }
        shard.request.marker = page.next.clone();
        let (Some(first), Some(last), true) = (first, last, self.may_split) else { return vec![shard] };
        self.learn(page);
        let name = |key: &'_ str| key.as_bytes().get(self.prefix.len()..).unwrap_or_default().to_vec();
        let scale = Scale::new(&self.seen, &name(last), shard.until.as_deref().map(name).as_deref());
        let (from, to) =
            (scale.value(&name(last)), shard.until.as_deref().map_or(scale.size(), |until| scale.value(&name(until))));
        let page_span = from.saturating_sub(scale.value(&name(first))).max(1) as f64;
        let (width, per_entry) = (to.saturating_sub(from) as f64, page_span / page.entries.len() as f64);
        let estimate = width / per_entry;

        // No more shards than the entries so far give reason for.
        let free = self.most_shards.min(2 + self.count / 100).saturating_sub(others + 1);
        let cuts = free.min((estimate / SMALLEST_SHARD) as usize / 2 * 2).min(8);
        let offsets = (1..=cuts).map(|n| match estimate > MOST_PLAUSIBLE {
            true => per_entry * SMALLEST_SHARD * 3f64.powi(n as i32 - 1),
            // An open end gets a cut at the very top, to find characters that have not been seen yet.
            false => width * n as f64 / if shard.until.is_none() { cuts as f64 + 1e-6 } else { cuts as f64 + 1.0 },
        });
        let mut bounds: Vec<String> = offsets.filter_map(|offset| scale.name(from + offset as u128)).collect();
        bounds.iter_mut().for_each(|bound| bound.insert_str(0, &self.prefix));
        bounds.retain(|bound| bound.as_str() > last && shard.until.as_ref().is_none_or(|until| bound < until));
        bounds.dedup();

        let own_width = bounds.first().map_or(width, |bound| scale.value(&name(bound)).saturating_sub(from) as f64);
        let longest = LONGEST_PAGE.min(FIRST_PAGE.max(self.count / 8));
        shard.request.limit = Some(((own_width / per_entry * 1.1) as usize).clamp(TRIAL_PAGE, longest));
        let mut shards = vec![shard];
        for bound in bounds.into_iter().rev() {
            let (prefix, start_from) = (self.prefix.clone(), Some(bound.clone()));
            let request = ListRequest { prefix, start_from, limit: Some(TRIAL_PAGE), ..ListRequest::default() };
            let until = shards[0].until.replace(bound);
            shards.push(Shard { request, until });
        }
        shards
    }

    fn learn(&mut self, page: &Page) {
        self.count += page.entries.len();
        for listed in page.entries.iter().step_by(1 + page.entries.len() / 128).chain(page.entries.last()) {
            let name = listed.key.as_bytes().get(self.prefix.len()..).unwrap_or_default();
            self.seen.resize(self.seen.len().max(name.len()), 0);
            name.iter()
                .zip(&mut self.seen)
                .filter(|(byte, _)| byte.is_ascii())
                .for_each(|(byte, seen)| *seen |= 1 << byte);
        }
    }
}

/// Names that start with `stem`, as numbers.
struct Scale {
    stem: Vec<u8>,
    /// The characters of each position after the stem, in order.
    alphabets: Vec<Vec<u8>>,
}

impl Scale {
    fn new(seen: &[u128], from: &[u8], to: Option<&[u8]>) -> Self {
        let (digits, hex, lower, upper) = (span(b'0', b'9'), span(b'a', b'f'), span(b'a', b'z'), span(b'A', b'Z'));
        let is_hex = |seen: u128| seen & !(digits | hex) == 0;
        let has_hex = seen.iter().take(4).any(|&seen| is_hex(seen) && seen & digits != 0 && seen & hex != 0);
        let widen = |&seen: &u128| {
            let classes = if has_hex && is_hex(seen) { vec![digits | hex] } else { vec![digits, lower, upper] };
            let all = classes.into_iter().filter(|class| seen & class != 0).fold(seen, |all, class| all | class);
            (b' '..0x7f).filter(|&byte| all >> byte & 1 == 1 && byte != b'/').collect::<Vec<u8>>()
        };
        let stem_len = match to {
            Some(to) => from.iter().zip(to).take_while(|(a, b)| a == b).count(),
            // With no end in sight, the words that all names start with are taken to stay.
            None => {
                seen.iter().take_while(|&&seen| seen.count_ones() == 1 && seen & digits == 0).count().min(from.len())
            }
        };
        let mut size = 1u128;
        let alphabets = seen.iter().skip(stem_len).map(widen).take(DIGITS).take_while(|alphabet| {
            size = size.saturating_mul(alphabet.len() as u128);
            (1..u128::MAX >> 8).contains(&size)
        });
        Scale { stem: from[..stem_len].to_vec(), alphabets: alphabets.collect() }
    }

    fn size(&self) -> u128 {
        self.alphabets.iter().map(|alphabet| alphabet.len() as u128).product()
    }

    fn value(&self, name: &[u8]) -> u128 {
        let Some(rest) = name.strip_prefix(&self.stem[..]) else {
            return if name < &self.stem[..] { 0 } else { self.size() };
        };
        self.alphabets.iter().enumerate().fold(0, |value, (at, alphabet)| {
            let digit = rest.get(at).map_or(0, |byte| alphabet.partition_point(|known| known < byte));
            value * alphabet.len() as u128 + digit.min(alphabet.len() - 1) as u128
        })
    }

    /// Only ASCII names, on whose order all stores agree.
    fn name(&self, mut value: u128) -> Option<String> {
        let mut rest = Vec::new();
        for alphabet in self.alphabets.iter().rev() {
            rest.push(alphabet[(value % alphabet.len() as u128) as usize]);
            value /= alphabet.len() as u128;
        }
        let name: Vec<u8> = self.stem.iter().copied().chain(rest.into_iter().rev()).collect();
        String::from_utf8(name).ok().filter(|name| value == 0 && name.is_ascii())
    }
}

#[cfg(test)]
mod tests {
    use std::collections::{BTreeMap, BTreeSet};

    use super::*;
    use crate::store::Listed;

    /// Lists on a modelled service, and returns the requests, the entries moved and the milliseconds.
    fn list(keys: &BTreeSet<String>) -> (usize, usize, usize) {
        let (mut splitter, first) = Splitter::new("d/", true, usize::MAX);
        let (mut flying, mut starting, mut found) = (BTreeMap::new(), vec![first], BTreeSet::new());
        let (mut requests, mut moved, mut now) = (0, 0, 0);
        loop {
            for shard in starting {
                let from = shard.request.marker.clone().max(shard.request.start_from.clone()).unwrap_or_default();
                let mut rest = keys.range(from..).cloned();
                let entries: Vec<_> =
                    rest.by_ref().take(shard.request.limit.unwrap()).map(|key| Listed { key, object: None }).collect();
                (requests, moved) = (requests + 1, moved + entries.len());
                flying.insert((now + 10 + entries.len() / 10, requests), (shard, Page { entries, next: rest.next() }));
            }
            let Some(((at, _), (shard, page))) = flying.pop_first() else { break };
            (now, starting) = (at, splitter.advance(shard, &page, flying.len()));
            found.extend(page.entries.into_iter().map(|listed| listed.key));
        }
        assert!(found == *keys, "{} of {} keys", found.len(), keys.len());
        (requests, moved, now)
    }

    #[test]
    fn long_listings_of_any_naming_are_whole_parallel_and_frugal() {
        let namings: [fn(usize, &mut fastrand::Rng) -> String; 7] = [
            |_, rng| format!("{:016x}.json", rng.u64(..)),
            |n, _| format!("img_{n:08}.jpg"),
            |n, _| format!("file{n}"),
            |n, rng| format!("part-{n:05}-{:032x}.snappy.parquet", rng.u128(..)),
            |n, _| {
                format!(
                    "events-2024-{:02}-{:02}T{:02}-{:02}.avro",
                    1 + n / 40_320,
                    1 + n / 1440 % 28,
                    n / 60 % 24,
                    n % 60
                )
            },
            |_, rng| (0..rng.usize(4..12)).map(|_| rng.lowercase()).collect(),
            |n, rng| format!("{}_{n:06}/", ["cat", "dog", "zebra"][rng.usize(..3)]),
        ];
        for naming in namings {
            let mut rng = fastrand::Rng::with_seed(1);
            let keys: BTreeSet<_> = (0..100_000).map(|n| format!("d/{}", naming(n, &mut rng))).collect();
            let (requests, moved, ms) = list(&keys);
            println!("{:?}: {requests} requests, {moved} entries, {ms} ms", keys.first());
            assert!(requests <= 400 && moved <= 2 * keys.len() && ms <= 2500);
        }
    }

    #[test]
    fn no_name_is_lost_whatever_its_characters() {
        let mut rng = fastrand::Rng::with_seed(2);
        for _ in 0..20 {
            let letters = rng.usize(2..12);
            let alphabet: Vec<char> = rng.choose_multiple("09afzAZ-._ ~é日🦀".chars(), letters);
            let mut name = || (0..rng.usize(1..40)).map(|_| alphabet[rng.usize(..alphabet.len())]).collect::<String>();
            list(&(0..5000).map(|_| format!("d/{}", name())).collect());
        }
    }
}
