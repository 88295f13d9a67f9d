//! The operation log: every change is queued, journalled and run here, in both modes.

use std::collections::BTreeSet;
use std::sync::{Arc, OnceLock, Weak};
use std::time::Instant;

use parking_lot::{Mutex, MutexGuard};
use tokio::sync::{Notify, watch};

use super::apply::Attempt;
use super::entry::{Action, Entry, Urgency, ancestors};
use super::journal::Journal;
use super::queue::{Queue, Seq, Slot};
use super::record::{FileRecord, Record};
use super::sender::Sender;
use super::spool::Spools;
use super::ticket::Ticket;
use crate::error::{Error, ErrorKind, Incident, Result};
use crate::read::Blob;
use crate::store::MAX_BATCH;

/// Requests in flight for entries that nobody waits for.
const MOST_RUNNING: usize = 96;
/// Past this many unsent entries, callers wait.
const MOST_QUEUED: usize = 50_000;

/// Told what the log does that no caller could foresee.
pub trait Observer: Send + Sync {
    /// A folder's rename has given `old` a new name and version, and is about to delete it.
    fn blob_moved(&self, old: &Blob, new: &Arc<Blob>);
}

pub(super) struct State {
    pub queue: Queue,
    pub journal: Journal,
    /// What lost a conflict or was refused, oldest first.
    pub parked: Vec<(Arc<Entry>, Error)>,
    pub running: usize,
    pub recovering: usize,
    pub is_closed: bool,
    pub last_error: Option<Incident>,
}

pub struct Log {
    pub sender: Arc<Sender>,
    pub spools: Arc<Spools>,
    pub(super) state: Mutex<State>,
    pub(super) observer: OnceLock<Weak<dyn Observer>>,
    /// The latest failure of an entry that will be tried again. Whoever waits on the log gives up with it.
    outage: watch::Sender<Option<Error>>,
    pub(super) progress: Notify,
    /// When the timer is going to look at the queue next.
    alarm: Mutex<Option<Instant>>,
}

impl Log {
    pub(super) fn new(sender: Arc<Sender>, spools: Arc<Spools>, journal: Journal) -> Arc<Self> {
        let (queue, parked) = Default::default();
        let state = State { queue, journal, parked, running: 0, recovering: 0, is_closed: false, last_error: None };
        let (outage, progress, alarm) = (watch::Sender::new(None), Notify::new(), Mutex::default());
        Arc::new(Log { sender, spools, state: Mutex::new(state), observer: OnceLock::new(), outage, progress, alarm })
    }

    pub fn observe(&self, observer: Weak<dyn Observer>) {
        self.observer.get_or_init(|| observer);
    }

    /// Queues a change. Unless it is awaited, it is in the journal when this returns.
    pub fn submit(self: &Arc<Self>, mut entry: Entry) -> Result<Ticket> {
        let mut state = self.state.lock();
        if state.is_closed {
            return Err(ErrorKind::Unavailable.because("the mount has been unmounted"));
        }
        let absorbed = state.queue.absorbable(&entry);
        let earlier = absorbed.map(|seq| state.queue.slots[&seq].entry.clone());
        earlier.iter().for_each(|earlier| entry.absorb(earlier));
        if let Some(content) = &mut entry.content {
            content.rebase(entry.file.standing().generation);
        }
        if entry.is_journalled() {
            state.journal.append(&Record::of(&entry, earlier.as_ref().map(|earlier| earlier.id), None)?)?;
        }
        if let Some(earlier) = earlier.filter(|earlier| same_generation(earlier, &entry)) {
            *entry.stream.get_mut() = earlier.stream.lock().take();
        }
        let incomplete = state.parked.iter().find(|(parked, _)| !entry.is_retry && entry.would_hide(parked));
        let refusal = incomplete.map(|(parked, error)| depends_on(parked, error));
        let ticket = state.queue.push(Arc::new(entry), absorbed, false);
        if let (Some(error), Some((&seq, _))) = (refusal, state.queue.slots.last_key_value()) {
            self.fail(&mut state, seq, &error);
        }
        self.pump(state);
        Ok(ticket)
    }

    /// Waits for an entry that may have been acknowledged already. It gives up, and the entry goes
    /// on, if the service stays away.
    pub async fn wait(self: &Arc<Self>, tickets: impl IntoIterator<Item = Ticket>) -> Result<()> {
        let tickets: Vec<_> = tickets.into_iter().filter(|ticket| !matches!(ticket.get(), Some(Ok(())))).collect();
        if tickets.is_empty() {
            return Ok(());
        }
        let mut outage = self.outage.subscribe();
        self.state.lock().queue.hurry();
        self.pump(self.state.lock());
        let mut outcome = Ok(());
        for ticket in tickets {
            tokio::select! {
                biased;
                own = ticket.outcome() => outcome = outcome.and(own),
                _ = outage.changed() => return Err(outage.borrow().clone().unwrap_or_else(|| ErrorKind::Other.because("stopped"))),
            }
        }
        outcome
    }

    /// Waits for what is unsent at `key`, beneath it and above it.
    pub async fn drain(self: &Arc<Self>, key: &str) -> Result<()> {
        let tickets: Vec<_> = self.state.lock().queue.around(key).filter_map(Slot::ticket).collect();
        self.wait(tickets).await
    }

    /// Fails if a change in this folder was acknowledged and is now parked.
    pub fn check_folder(&self, key: &str) -> Result<()> {
        let is_in = |name: &str| ancestors(name).next().unwrap_or("") == key;
        let state = self.state.lock();
        let lost = state.parked.iter().find(|(entry, _)| entry.was_acknowledged() && entry.keys().any(is_in));
        lost.map_or(Ok(()), |(entry, error)| Err(depends_on(entry, error)))
    }

    /// Waits until the service has what an earlier run left unsent around `key`, as only the service is asked.
    pub async fn catch_up(self: &Arc<Self>, key: &str) -> Result<()> {
        let is_recovering = self.state.lock().recovering > 0;
        if is_recovering { self.outwait(key, true).await } else { Ok(()) }
    }

    /// As `drain`, but what is refused is parked and no error here: only an outage is.
    pub async fn outwait(self: &Arc<Self>, key: &str, only_recovered: bool) -> Result<()> {
        let is_awaited = |slot: &&Slot| slot.is_recovered || !only_recovered;
        let tickets: Vec<_> = self.state.lock().queue.around(key).filter(is_awaited).filter_map(Slot::ticket).collect();
        self.wait(tickets).await.or_else(|error| if error.kind == ErrorKind::Unavailable { Err(error) } else { Ok(()) })
    }

    /// Waits while the queue is at its limit.
    pub async fn admit(self: &Arc<Self>) -> Result<()> {
        while self.state.lock().queue.slots.len() >= MOST_QUEUED {
            self.wait_for_one(|_| true).await?;
        }
        Ok(())
    }

    /// Waits for the oldest such entry to end, however it does. False if there is none.
    pub async fn wait_for_one(self: &Arc<Self>, is_such: impl Fn(&Entry) -> bool) -> Result<bool> {
        let oldest = self.state.lock().queue.slots.values().find(|slot| is_such(&slot.entry)).and_then(Slot::ticket);
        let Some(ticket) = oldest else { return Ok(false) };
        self.wait([ticket.clone()]).await.map(|()| true).or_else(|error| ticket.get().map(|_| true).ok_or(error))
    }

    /// Starts what may run, and sets the alarm for what lingers.
    pub(super) fn pump(self: &Arc<Self>, mut state: MutexGuard<'_, State>) {
        let batch = if self.sender.reader.store.capabilities().batches_deletes { MAX_BATCH } else { 1 };
        while !state.is_closed {
            let is_crowded = state.running >= MOST_RUNNING;
            let entries = state.queue.start_next(is_crowded, batch);
            if entries.is_empty() {
                break;
            }
            state.running += 1;
            tokio::spawn(self.clone().run(entries));
        }
        let Some(due) = state.queue.next_due().filter(|_| !state.is_closed) else { return };
        let mut alarm = self.alarm.lock();
        if alarm.is_none_or(|set| due < set) {
            *alarm = Some(due);
            let log = Arc::downgrade(self);
            tokio::spawn(async move {
                tokio::time::sleep_until(due.into()).await;
                if let Some(log) = log.upgrade().filter(|log| log.alarm.lock().take_if(|set| *set == due).is_some()) {
                    log.pump(log.state.lock());
                }
            });
        }
    }

    async fn run(self: Arc<Self>, entries: Vec<(Seq, Arc<Entry>)>) {
        let mut changing = Vec::new();
        for (_, entry) in &entries {
            changing.push(entry.file.changing.write().await);
        }
        let outcomes = match &entries[..] {
            [(seq, entry)] => {
                let attempt = match self.state.lock().queue.slots.get(seq) {
                    Some(slot) if slot.is_recovered => Attempt::AfterRestart,
                    Some(slot) if slot.attempts == 0 && !entry.is_retry => Attempt::First,
                    _ => Attempt::Again,
                };
                vec![self.apply(entry, attempt).await]
            }
            many => self.delete_together(many.iter().map(|(_, entry)| &**entry).collect()).await,
        };
        for ((_, entry), outcome) in entries.iter().zip(&outcomes) {
            if let (Err(_), Some(content)) = (outcome, &entry.content) {
                // Parking needs the checksums, and they are not to be worked out under the lock.
                let spools: Vec<_> = content.spools().into_iter().cloned().collect();
                let _ = tokio::task::spawn_blocking(move || spools.iter().try_for_each(|spool| spool.seal().map(drop)))
                    .await;
            }
        }
        let mut state = self.state.lock();
        state.running -= 1;
        for ((seq, entry), outcome) in entries.iter().zip(outcomes) {
            match outcome {
                Ok(()) => self.succeed(&mut state, *seq, entry),
                Err(error) if error.kind == ErrorKind::Unavailable && entry.urgency != Urgency::Awaited => {
                    self.postpone(&mut state, *seq, entry, error);
                }
                Err(_) if entry.action == Action::KeepFolder => self.succeed(&mut state, *seq, entry),
                Err(error) => self.fail(&mut state, *seq, &error),
            }
        }
        if state.journal.is_bloated() {
            state.compact();
        }
        self.pump(state);
        self.progress.notify_waiters();
    }

    fn succeed(&self, state: &mut State, seq: Seq, entry: &Entry) {
        state.note(&Record::Done { id: entry.id, file: FileRecord::of(&entry.file) });
        state.conclude(seq, Ok(()));
    }

    fn postpone(&self, state: &mut State, seq: Seq, entry: &Entry, error: Error) {
        tracing::warn!(path = entry.key, %error, "a change is still unsent, and will be tried again");
        state.last_error = Some(Incident::now("send", &entry.key, &error));
        state.queue.postpone(seq);
        state.queue.held_up().into_iter().for_each(|held| self.fail(state, held, &error));
        self.outage.send_replace(Some(error));
    }

    /// Ends an entry with an error, and with it those that depend on it.
    fn fail(&self, state: &mut State, seq: Seq, error: &Error) {
        let Some(failed) = state.queue.slots.get(&seq).map(|slot| slot.entry.clone()) else { return };
        let doomed: BTreeSet<Seq> = state.queue.doomed_by(seq);
        let consequence = depends_on(&failed, error);
        for (seq, error) in [(seq, error)].into_iter().chain(doomed.into_iter().map(|seq| (seq, &consequence))) {
            let Some(entry) = state.queue.slots.get(&seq).map(|slot| slot.entry.clone()) else { continue };
            // What a caller was not told of, what it wrote, and what is half done are kept.
            let has_own_data = entry.content.is_some() && !entry.is_copy;
            let is_half_done = entry.action == Action::MoveFolder && entry.placed.get().is_some();
            let is_kept = !entry.is_retry && (entry.urgency != Urgency::Awaited || has_own_data || is_half_done);
            if is_kept && entry.action != Action::KeepFolder {
                if !entry.is_cosmetic() {
                    entry.file.update(|standing| standing.failure = Some(error.clone()));
                }
                self.park(state, entry, error.clone());
            } else if !entry.is_retry {
                state.note(&Record::Dropped { id: entry.id });
            }
            state.conclude(seq, Err(error.clone()));
        }
    }

    pub(super) fn park(&self, state: &mut State, entry: Arc<Entry>, error: Error) {
        tracing::error!(path = entry.key, %error, "a change was not stored; `lakemount recover` has it");
        state.last_error = Some(Incident::now("send", &entry.key, &error));
        match Record::of(&entry, None, Some(&error)) {
            Ok(record) => state.note(&record),
            Err(error) => tracing::error!(path = entry.key, %error, "the journal cannot keep this change"),
        }
        // It may stay for days, so it has to survive a power cut too.
        let spools: Vec<_> = entry.content.iter().flat_map(|content| content.spools()).cloned().collect();
        if let (Ok(journal), false) = (state.journal.handle(), spools.is_empty()) {
            tokio::task::spawn_blocking(move || {
                spools.iter().try_for_each(|spool| spool.sync()).and(journal.sync_data())
            });
        }
        entry.stream.lock().take();
        state.parked.push((entry, error));
    }

    /// Stops sending, and says how many entries stay in the journal unsent, for the next start.
    pub async fn close(&self) -> usize {
        self.state.lock().is_closed = true;
        loop {
            let progress = self.progress.notified();
            if self.state.lock().running == 0 {
                break;
            }
            progress.await;
        }
        let mut state = self.state.lock();
        state.compact();
        self.spools.keep_files(!state.queue.slots.is_empty() || !state.parked.is_empty());
        let error = ErrorKind::Unavailable.because("the mount has been unmounted");
        let unsent: Vec<Seq> = state.queue.slots.keys().copied().collect();
        unsent.iter().for_each(|&seq| state.conclude(seq, Err(error.clone())));
        unsent.len()
    }
}

impl State {
    /// Appends a record whose loss a replay can make up for.
    pub fn note(&mut self, record: &Record) {
        if let Err(error) = self.journal.append(record) {
            tracing::warn!(%error, "cannot write to the journal");
        }
    }

    fn conclude(&mut self, seq: Seq, outcome: Result<()>) {
        let Some(slot) = self.queue.finish(seq) else { return };
        self.recovering -= usize::from(slot.is_recovered);
        slot.tickets.iter().for_each(|ticket| ticket.end(outcome.clone()));
    }

    /// Rewrites the journal with only what is still open.
    pub fn compact(&mut self) {
        let parked = self.parked.iter().map(|(entry, error)| Record::of(entry, None, Some(error)));
        let queued = self.queue.slots.values().filter(|slot| slot.entry.is_journalled());
        let records: std::io::Result<Vec<_>> =
            parked.chain(queued.map(|slot| Record::of(&slot.entry, None, None))).collect();
        if let Err(error) = records.and_then(|records| self.journal.rewrite(&records)) {
            tracing::warn!(%error, "cannot compact the journal");
        }
    }
}

impl Drop for Log {
    fn drop(&mut self) {
        let state = self.state.get_mut();
        if !state.queue.slots.is_empty() || !state.parked.is_empty() {
            self.spools.keep_files(true);
        }
    }
}

fn same_generation(a: &Entry, b: &Entry) -> bool {
    a.content.as_ref().map(|content| content.generation) == b.content.as_ref().map(|content| content.generation)
}

fn depends_on(failed: &Entry, error: &Error) -> Error {
    // The other entry's "exists" or "not found" would mislead as this one's errno.
    let is_about_a_name = matches!(error.kind, ErrorKind::AlreadyExists | ErrorKind::NotFound | ErrorKind::NotEmpty);
    let kind = if is_about_a_name { ErrorKind::Changed } else { error.kind };
    kind.because(format!("it depends on the change to {:?}, which failed: {error}", failed.key))
}
