//! Which names this host has changed lately. An answer from the service that was asked for before
//! such a change had landed says nothing about that name: a slow listing must not bring it back.

use std::collections::{BTreeMap, HashMap};
use std::time::Instant;

use crate::write::{ancestors, is_within};

#[derive(Default)]
struct Mark {
    pending: u32,
    landed: Option<Instant>,
}

impl Mark {
    fn overtakes(&self, asked: Instant) -> bool {
        self.pending > 0 || self.landed >= Some(asked)
    }
}

#[derive(Default)]
pub struct Overlay {
    names: HashMap<String, Mark>,
    /// The two ends of folder renames, which concern all beneath them.
    trees: HashMap<String, Mark>,
    /// When each request in flight was asked, and how many were asked then.
    inquiries: BTreeMap<Instant, u32>,
}

impl Overlay {
    pub fn begin_change(&mut self, key: &str, is_tree: bool) {
        self.marks(is_tree).entry(key.to_owned()).or_default().pending += 1;
    }

    pub fn end_change(&mut self, key: &str, is_tree: bool) {
        let is_watched = !self.inquiries.is_empty();
        let Some(mark) = self.marks(is_tree).get_mut(key) else { return };
        *mark = Mark { pending: mark.pending - 1, landed: Some(Instant::now()) };
        if mark.pending == 0 && !is_watched {
            self.marks(is_tree).remove(key);
        }
    }

    fn marks(&mut self, is_tree: bool) -> &mut HashMap<String, Mark> {
        if is_tree { &mut self.trees } else { &mut self.names }
    }

    pub fn is_empty(&self) -> bool {
        self.names.is_empty() && self.trees.is_empty()
    }

    pub fn is_pending(&self, key: &str) -> bool {
        [&self.names, &self.trees].iter().any(|marks| marks.get(key).is_some_and(|mark| mark.pending > 0))
    }

    /// Whether a folder at or above `key` is being renamed.
    pub fn is_moving(&self, key: &str) -> bool {
        self.trees_over(key).any(|mark| mark.pending > 0)
    }

    pub fn has_moved(&self, key: &str, asked: Instant) -> bool {
        self.trees_over(key).any(|mark| mark.overtakes(asked))
    }

    pub fn overtakes(&self, key: &str, asked: Instant) -> bool {
        self.names.get(key).is_some_and(|mark| mark.overtakes(asked)) || self.has_moved(key, asked)
    }

    /// Slow, as it looks at every mark.
    pub fn overtakes_beneath(&self, folder: &str, asked: Instant) -> bool {
        self.names.iter().chain(&self.trees).any(|(key, mark)| is_within(key, folder) && mark.overtakes(asked))
    }

    fn trees_over<'a>(&'a self, key: &'a str) -> impl Iterator<Item = &'a Mark> {
        let keys = [key].into_iter().chain(ancestors(key)).take_while(|_| !self.trees.is_empty());
        keys.filter_map(|key| self.trees.get(key))
    }

    pub fn begin_inquiry(&mut self) -> Instant {
        let asked = Instant::now();
        *self.inquiries.entry(asked).or_default() += 1;
        asked
    }

    pub fn end_inquiry(&mut self, asked: Instant) {
        self.inquiries.entry(asked).and_modify(|count| *count -= 1);
        if self.inquiries.get(&asked) == Some(&0) {
            self.inquiries.remove(&asked);
        }
    }

    /// Drops the marks that no request in flight is older than.
    pub fn tidy(&mut self) {
        let oldest = self.inquiries.keys().next().copied().unwrap_or_else(Instant::now);
        for marks in [&mut self.names, &mut self.trees] {
            marks.retain(|_, mark| mark.overtakes(oldest));
            marks.shrink_to_fit();
        }
    }
}
