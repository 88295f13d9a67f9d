//! The order of unsent entries: what waits for what, what merges, and what may run. No I/O.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::entry::{Action, Entry, Urgency, ancestors};
use super::ticket::Ticket;

/// Long enough for a program to set a time and rename, as rsync does.
const LINGER: Duration = Duration::from_millis(40);
/// Long enough to gather a batch.
const LINGER_OF_DELETES: Duration = Duration::from_millis(10);
const LINGER_WHEN_LAZY: Duration = Duration::from_millis(600);
/// Entries that are due within this of each other start together, which saves waking a thread for each.
const TICK: Duration = Duration::from_millis(5);

pub type Seq = u64;

pub struct Slot {
    pub entry: Arc<Entry>,
    /// Its own, and those of the entries that it absorbed.
    pub tickets: Vec<Ticket>,
    pub is_started: bool,
    /// Left by an earlier run of the daemon.
    pub is_recovered: bool,
    pub attempts: u32,
    due: Instant,
    waits_for: usize,
    dependents: Vec<Seq>,
}

impl Slot {
    pub fn ticket(&self) -> Option<Ticket> {
        self.tickets.last().cloned()
    }
}

#[derive(Default)]
pub struct Queue {
    pub slots: BTreeMap<Seq, Slot>,
    next_seq: Seq,
    by_key: BTreeMap<String, Vec<Seq>>,
    lingering: BTreeSet<(Instant, Seq)>,
    ready: VecDeque<Seq>,
    /// The entries that a barrier waits for, and the barriers that wait.
    data: BTreeSet<Seq>,
    barriers: BTreeSet<Seq>,
    /// Someone is waiting for the entries before this one, so they linger no longer.
    hurried_below: Seq,
}

impl Queue {
    /// The entry that `entry` can take over: one that has not started and that nothing waits for.
    pub fn absorbable(&self, entry: &Entry) -> Option<Seq> {
        let seq = *self.by_key.get(entry.from.as_ref().unwrap_or(&entry.key))?.last()?;
        let slot = &self.slots[&seq];
        let holds_barrier = self.data.contains(&seq) && self.barriers.range(seq..).next().is_some();
        let is_free = !slot.is_started && slot.attempts == 0 && !slot.is_recovered && slot.dependents.is_empty();
        (is_free && !holds_barrier && entry.can_absorb(&slot.entry)).then_some(seq)
    }

    pub fn push(&mut self, entry: Arc<Entry>, absorbed: Option<Seq>, is_recovered: bool) -> Ticket {
        let linger = match (entry.urgency, entry.action) {
            (Urgency::Awaited, _) => Duration::ZERO,
            (Urgency::Soon, Action::DeleteFile | Action::DeleteFolder) => LINGER_OF_DELETES,
            // A rename is what it would wait for.
            (Urgency::Soon, _) if absorbed.is_some() && entry.from.is_some() => TICK,
            (Urgency::Soon, _) => LINGER,
            (Urgency::Lazy, _) => LINGER_WHEN_LAZY,
        };
        let (ticket, mut due, mut tickets) = (Ticket::default(), Instant::now() + linger, Vec::new());
        due = self.lingering.range((due - TICK, 0)..(due, 0)).next_back().map_or(due, |(other, _)| *other);
        if let Some(earlier) = absorbed.and_then(|seq| self.unlist(seq)) {
            (due, tickets) = (due.min(earlier.due), earlier.tickets);
        }
        tickets.push(ticket.clone());

        let seq = self.next_seq;
        self.next_seq += 1;
        let needs = self.needs(&entry);
        needs.iter().for_each(|need| self.slots.get_mut(need).into_iter().for_each(|slot| slot.dependents.push(seq)));
        let is_barred = entry.is_barrier && !self.data.is_empty() && self.barriers.insert(seq);
        if !entry.is_barrier && !entry.is_cosmetic() {
            self.data.insert(seq);
        }
        entry.keys().for_each(|key| self.by_key.entry(key.to_owned()).or_default().push(seq));
        let waits_for = needs.len() + usize::from(is_barred);
        if waits_for > 0 && entry.urgency == Urgency::Awaited {
            self.hurry();
        }
        let dependents = Vec::new();
        self.slots.insert(
            seq,
            Slot { entry, tickets, is_started: false, is_recovered, attempts: 0, due, waits_for, dependents },
        );
        if waits_for == 0 {
            self.unblock(seq);
        }
        ticket
    }

    fn needs(&self, entry: &Entry) -> BTreeSet<Seq> {
        let on = |key: &str| self.by_key.get(key).into_iter().flatten().copied();
        let mut needs = BTreeSet::new();
        for key in entry.keys() {
            // A cosmetic entry orders what follows it, but does not pass on the failure of what it follows.
            needs.extend(on(key).next_back());
            for name in [key].into_iter().chain(ancestors(key)) {
                needs.extend(on(name).rfind(|seq| !self.slots[seq].entry.is_cosmetic()));
            }
            if entry.spans_tree() {
                needs.extend(self.beneath(key).flatten());
            }
        }
        if entry.is_announcement() {
            // Empty files are barriers themselves, and so not among the data that it waits for anyway.
            needs.extend(self.beneath(entry.scope()).flatten().filter(|seq| self.slots[seq].entry.is_barrier));
        }
        needs
    }

    fn beneath(&self, folder: &str) -> impl Iterator<Item = &Vec<Seq>> {
        let prefix = crate::store::prefix(folder);
        self.by_key.range(prefix.clone()..).take_while(move |(key, _)| key.starts_with(&prefix)).map(|(_, seqs)| seqs)
    }

    /// The entries for `key`, for what lies beneath it, and for the folders above it.
    pub fn around(&self, key: &str) -> impl Iterator<Item = &Slot> {
        let above = [key].into_iter().chain(ancestors(key)).filter_map(|name| self.by_key.get(name));
        above.chain(self.beneath(key)).flatten().map(|seq| &self.slots[seq])
    }

    fn unblock(&mut self, seq: Seq) {
        let slot = &self.slots[&seq];
        match slot.entry.urgency {
            Urgency::Awaited => self.ready.push_front(seq),
            _ if seq < self.hurried_below => self.ready.push_back(seq),
            _ => drop(self.lingering.insert((slot.due, seq))),
        }
    }

    pub fn hurry(&mut self) {
        self.hurried_below = self.next_seq;
        // Those that pause after a failure keep pausing.
        let eager = self.lingering.extract_if(.., |(_, seq)| self.slots[seq].attempts == 0);
        self.ready.extend(eager.map(|(_, seq)| seq));
    }

    /// When the next lingering entry is due.
    pub fn next_due(&self) -> Option<Instant> {
        self.lingering.first().map(|(due, _)| *due)
    }

    /// Marks the next entry as started. A delete takes up to `batch` other deletes with it.
    pub fn start_next(&mut self, only_awaited: bool, batch: usize) -> Vec<(Seq, Arc<Entry>)> {
        let now = Instant::now();
        self.ready.extend(self.lingering.extract_if(..(now, Seq::MAX), |_| true).map(|(_, seq)| seq));
        let first = loop {
            let Some(&seq) = self.ready.front() else { return Vec::new() };
            match self.slots.get(&seq) {
                Some(slot) if only_awaited && slot.entry.urgency != Urgency::Awaited => return Vec::new(),
                found => {
                    self.ready.pop_front();
                    if found.is_some() {
                        break seq;
                    }
                }
            }
        };
        let slots = &self.slots;
        let is_batched = |seq: &Seq| {
            slots
                .get(seq)
                .is_some_and(|slot| slot.entry.action == Action::DeleteFile && slot.entry.urgency == Urgency::Soon)
        };
        let mut chosen = vec![first];
        if is_batched(&first) {
            let mut joins = |seq: &Seq| {
                let joins = chosen.len() < batch && is_batched(seq);
                chosen.extend(joins.then_some(seq));
                joins
            };
            self.ready.retain(|seq| !joins(seq));
            self.lingering.retain(|(_, seq)| !joins(seq));
        }
        let start = |seq| {
            let slot = self.slots.get_mut(&seq)?;
            slot.is_started = true;
            Some((seq, slot.entry.clone()))
        };
        chosen.into_iter().filter_map(start).collect()
    }

    /// Puts an entry back, to run again after a pause that grows with its attempts.
    pub fn postpone(&mut self, seq: Seq) {
        let Some(slot) = self.slots.get_mut(&seq) else { return };
        slot.attempts += 1;
        (slot.is_started, slot.due) = (false, Instant::now() + Duration::from_secs(slot.attempts.min(10).into()));
        self.lingering.insert((slot.due, seq));
    }

    /// Takes an entry out, and lets those run that waited for it.
    pub fn finish(&mut self, seq: Seq) -> Option<Slot> {
        let slot = self.unlist(seq)?;
        let first_data = self.data.first().copied().unwrap_or(Seq::MAX);
        let unbarred: Vec<_> = self.barriers.extract_if(..first_data, |_| true).collect();
        for seq in slot.dependents.iter().chain(&unbarred) {
            let Some(dependent) = self.slots.get_mut(seq) else { continue };
            dependent.waits_for -= 1;
            if dependent.waits_for == 0 {
                self.unblock(*seq);
            }
        }
        Some(slot)
    }

    /// The entries that must not run now that `seq` has failed, in order.
    pub fn doomed_by(&self, seq: Seq) -> BTreeSet<Seq> {
        let (mut doomed, mut open) = (BTreeSet::new(), vec![seq]);
        while let Some(slot) = open.pop().map(|seq| &self.slots[&seq]) {
            if slot.entry.is_cosmetic() || slot.entry.urgency == Urgency::Awaited {
                continue;
            }
            let barriers = self.barriers.range(seq..).filter(|seq| self.slots[seq].entry.would_hide(&slot.entry));
            let next = slot.dependents.iter().chain(barriers).filter(|seq| self.slots.contains_key(seq));
            open.extend(next.filter(|&&next| next != seq && doomed.insert(next)));
        }
        doomed
    }

    /// The awaited entries that have not started because others go first.
    pub fn held_up(&self) -> Vec<Seq> {
        let is_held = |slot: &Slot| slot.entry.urgency == Urgency::Awaited && slot.waits_for > 0;
        self.slots.iter().filter(|(_, slot)| is_held(slot)).map(|(&seq, _)| seq).collect()
    }

    fn unlist(&mut self, seq: Seq) -> Option<Slot> {
        let slot = self.slots.remove(&seq)?;
        for key in slot.entry.keys() {
            self.by_key.get_mut(key).into_iter().for_each(|seqs| seqs.retain(|&other| other != seq));
            if self.by_key.get(key).is_some_and(Vec::is_empty) {
                self.by_key.remove(key);
            }
        }
        self.lingering.remove(&(slot.due, seq));
        self.data.remove(&seq);
        self.barriers.remove(&seq);
        Some(slot)
    }
}

#[cfg(test)]
mod tests {
    use super::super::content::Content;
    use super::super::entry::Tracked;
    use super::*;

    fn entry(action: Action, file: &Arc<Tracked>, key: &str) -> Entry {
        Entry::new(action, Urgency::Soon, file.clone(), key.into(), Arc::default())
    }

    fn push(queue: &mut Queue, mut entry: Entry) {
        let absorbed = queue.absorbable(&entry);
        absorbed.into_iter().for_each(|seq| entry.absorb(&queue.slots[&seq].entry));
        queue.push(Arc::new(entry), absorbed, false);
    }

    /// The keys that run side by side, round after round.
    fn rounds(queue: &mut Queue) -> Vec<String> {
        queue.hurry();
        let round = || {
            let started: Vec<_> = std::iter::from_fn(|| queue.start_next(false, 1).pop()).collect();
            let keys: BTreeSet<_> =
                started.iter().filter_map(|(seq, _)| Some(queue.finish(*seq)?.entry.key.clone())).collect();
            (!keys.is_empty()).then(|| Vec::from_iter(keys).join(" "))
        };
        std::iter::from_fn(round).collect()
    }

    #[test]
    fn a_write_a_time_and_a_rename_become_one_entry() {
        let (mut queue, file) = (Queue::default(), Tracked::new(None));
        push(&mut queue, Entry { content: Some(Content::stored(0, 1)), ..entry(Action::SaveFile, &file, "tmp") });
        push(&mut queue, Entry { urgency: Urgency::Lazy, ..entry(Action::SaveFile, &file, "tmp") });
        push(&mut queue, Entry { from: Some("tmp".into()), ..entry(Action::SaveFile, &file, "f") });
        assert!(queue.slots.values().all(|slot| slot.entry.content.is_some() && slot.tickets.len() == 3));
        assert_eq!(rounds(&mut queue), ["f"]);
    }

    #[test]
    fn folders_and_markers_keep_their_place() {
        let mut queue = Queue::default();
        let new = |action, key| entry(action, &Tracked::new(None), key);
        push(&mut queue, new(Action::SaveFolder, "d"));
        ["d/a", "d/b", "x"].into_iter().for_each(|key| push(&mut queue, new(Action::SaveFile, key)));
        push(&mut queue, Entry { is_barrier: true, ..new(Action::SaveFile, "d/_SUCCESS") });
        push(&mut queue, new(Action::DeleteFolder, "d"));
        assert_eq!(queue.doomed_by(1), [4, 5].into());
        assert_eq!(queue.doomed_by(3), [].into());
        assert_eq!(rounds(&mut queue), ["d x", "d/a d/b", "d/_SUCCESS", "d"]);
    }
}
