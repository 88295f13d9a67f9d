//! Work that did not reach the service: replaying it after a restart, and `lakemount recover`.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::apply::verify;
use super::content::{Content, Origin};
use super::entry::{Action, Entry, Tracked, Urgency};
use super::journal::{self, Journal, Label, Replay, SET_ASIDE};
use super::log::Log;
use super::plan::BLOCK;
use super::record::{Record, Restorer};
use super::sender::Sender;
use super::spool::Spools;
use crate::error::{Error, ErrorKind, Incident, Result};
use crate::host::Buffer;

/// A change that is waiting for a person's decision.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Parked {
    pub id: String,
    pub action: String,
    pub path: String,
    pub bytes: u64,
    pub error: String,
}

/// A journal with work in it that no live mount has open.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct IdleJournal {
    pub mount: String,
    pub source: String,
    pub entries: usize,
}

impl IdleJournal {
    pub fn read(folder: &Path) -> Option<Self> {
        let (label, replay) = (Label::read(folder)?, Replay::read(folder).ok()?);
        let entries = replay.entries.len() + replay.damaged.len();
        (entries > 0).then_some(IdleJournal { mount: label.mount, source: label.source, entries })
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Mode {
    /// What an earlier mount left in the journal is kept, and not sent.
    ReadOnly,
    Durable,
    WriteBack,
}

#[derive(Default)]
pub struct Backlog {
    pub unsent: usize,
    pub unsent_bytes: u64,
    pub parked: usize,
    pub last_error: Option<Incident>,
}

impl Log {
    /// Opens the journal in `folder`, and takes up what it holds.
    pub fn open(folder: &Path, label: &Label, sender: Arc<Sender>, mode: Mode) -> Result<Arc<Self>> {
        let (journal, replay) = (Journal::open(folder, label)?, Replay::read(folder)?);
        let log = Log::new(sender, Spools::new(folder.to_owned(), mode == Mode::WriteBack), journal);
        log.spools.keep_files(true);
        let mut state = log.state.lock();
        let mut restorer = Restorer::new(&log.sender.reader, &log.spools, replay.files, &replay.entries);
        let mut in_use = HashSet::new();
        for record in replay.entries {
            let (error, entry) = (record.error.clone(), Arc::new(restorer.entry(record)));
            in_use.extend(entry.content.iter().flat_map(Content::spools).map(|spool| spool.path()));
            let held = match mode {
                Mode::ReadOnly => Some(ErrorKind::ReadOnly.because("the mount is read-only now")),
                _ if entry.is_announcement() && !replay.damaged.is_empty() => {
                    Some(ErrorKind::Other.because("it announces work that may be among the damaged records"))
                }
                _ => None,
            };
            match error.or(held) {
                Some(error) => state.parked.push((entry, error)),
                None => {
                    state.queue.push(entry, None, true);
                    state.recovering += 1;
                }
            }
        }
        drop(restorer);
        if !replay.damaged.is_empty() {
            tracing::error!(folder = ?folder.join(SET_ASIDE), "{} damaged journal records were set aside", replay.damaged.len());
            journal::set_aside(folder, &replay.damaged)?;
        }
        for file in fs::read_dir(folder)? {
            let (path, name) = file.map(|file| (file.path(), file.file_name()))?;
            match name.to_str().is_some_and(journal::is_part_of_journal) || in_use.contains(&path) {
                true => {}
                false if replay.damaged.is_empty() => fs::remove_file(path)?,
                false => fs::rename(path, folder.join(SET_ASIDE).join(name))?,
            }
        }
        state.compact();
        state.queue.hurry();
        log.spools.keep_files(false);
        log.pump(state);
        Ok(log)
    }

    pub fn backlog(&self) -> Backlog {
        let state = self.state.lock();
        Backlog {
            unsent: state.queue.slots.len(),
            unsent_bytes: state.queue.slots.values().map(|slot| written_bytes(&slot.entry)).sum(),
            parked: state.parked.len() + usize::from(self.damage().is_some()),
            last_error: state.last_error.clone(),
        }
    }

    pub fn parked(&self) -> Vec<Parked> {
        let describe = |(entry, error): &(Arc<Entry>, Error)| Parked {
            id: short_id(entry),
            action: match (entry.action, &entry.content, &entry.from) {
                (Action::DeleteFile, ..) => "delete".to_owned(),
                (Action::DeleteFolder, ..) => "rmdir".to_owned(),
                (_, Some(_), _) => "write".to_owned(),
                (_, _, Some(from)) => format!("rename from {from}"),
                (Action::SaveFolder, ..) if !entry.is_cosmetic() => "mkdir".to_owned(),
                _ => "set attributes".to_owned(),
            },
            path: entry.key.clone(),
            bytes: written_bytes(entry),
            error: error.to_string(),
        };
        self.state.lock().parked.iter().map(describe).chain(self.damage()).collect()
    }

    fn damage(&self) -> Option<Parked> {
        let folder = self.spools.folder().join(SET_ASIDE);
        let id = format!("{SET_ASIDE}-{:.6}", self.spools.folder().file_name()?.to_str()?);
        let error = format!("damaged journal records were set aside in {}", folder.display());
        folder.exists().then(|| Parked { id, action: SET_ASIDE.to_owned(), path: String::new(), bytes: 0, error })
    }

    fn find_parked(&self, id: &str) -> Result<Arc<Entry>> {
        let found =
            self.state.lock().parked.iter().map(|(entry, _)| entry).find(|entry| short_id(entry) == id).cloned();
        found.ok_or_else(|| {
            ErrorKind::NotFound.because(format!("no change that can be saved or retried has the id {id:?}"))
        })
    }

    /// Writes the file as its writer meant it to `file`. Bytes that are damaged, or that neither the
    /// service nor the cache has any more, are left as holes and counted.
    pub async fn save_parked(&self, id: &str, file: File) -> Result<u64> {
        let entry = self.find_parked(id)?;
        let content =
            entry.content.as_ref().ok_or_else(|| ErrorKind::Invalid.because("that change has no content to save"))?;
        let (stored, mut missing) = (entry.file.stored(), 0);
        // After a power cut a spool may hold anything, an earlier file's bytes too.
        let is_whole = verify(Some(content.clone())).await.is_ok();
        file.set_len(content.size())?;
        for (span, origin) in content.all_spans().filter(|(_, origin)| **origin != Origin::Zeros) {
            if !is_whole && matches!(origin, Origin::Spool(_)) {
                missing += span.end - span.start;
                continue;
            }
            for start in span.clone().step_by(BLOCK as usize) {
                let mut data = Buffer::new(BLOCK.min(span.end - start));
                match content.read(&self.sender.reader, stored.as_ref(), start, &mut data).await {
                    Ok(()) => file.write_all_at(&data, start)?,
                    Err(error) if origin.is_remote() && error.kind != ErrorKind::Changed => return Err(error),
                    Err(_) => missing += data.len() as u64,
                }
            }
        }
        file.sync_all()?;
        Ok(missing)
    }

    /// Tries again. With `overwrite`, whatever has the name now is what gets replaced. Returns the keys that it touched.
    pub async fn retry_parked(self: &Arc<Self>, id: &str, overwrite: bool) -> Result<Vec<String>> {
        let parked = self.find_parked(id)?;
        verify(parked.content.clone()).await?;
        let mut entry = Entry { urgency: Urgency::Awaited, is_barrier: false, is_retry: true, ..parked.again() };
        if overwrite && entry.action != Action::MoveFolder {
            let now =
                self.store().stat(&entry.key).await?.map(|object| self.sender.reader.blob(entry.key.clone(), object));
            match entry.action {
                Action::SaveFile if entry.content.is_some() || entry.from.is_some() => {
                    entry.replaces = Some(Tracked::new(now))
                }
                _ => entry.file = Tracked::new(now),
            }
        }
        let (file, keys) = (entry.file.clone(), entry.keys().map(str::to_owned).collect());
        let failure = file.standing().failure;
        file.update(|standing| standing.failure = None);
        let outcome = self.submit(entry)?.outcome().await;
        if outcome.is_err() {
            file.update(|standing| standing.failure = failure);
        }
        let mut state = self.state.lock();
        state.parked.retain(|(entry, _)| entry.id != parked.id);
        match outcome {
            Ok(()) => Ok(keys),
            Err(error) => {
                self.park(&mut state, parked, error.clone());
                Err(error)
            }
        }
    }

    pub fn discard_parked(&self, id: &str) -> Result<()> {
        if self.damage().is_some_and(|damage| damage.id == id) {
            return Ok(fs::remove_dir_all(self.spools.folder().join(SET_ASIDE))?);
        }
        let (entry, mut state) = (self.find_parked(id)?, self.state.lock());
        state.journal.append(&Record::Dropped { id: entry.id }).or_else(|error| match error.kind() {
            // Discarding is how a full disk is freed.
            io::ErrorKind::StorageFull => Ok(()),
            _ => Err(error),
        })?;
        state.parked.retain(|(parked, _)| parked.id != entry.id);
        Ok(())
    }
}

fn short_id(entry: &Entry) -> String {
    format!("{:010x}", entry.id >> 88)
}

fn written_bytes(entry: &Entry) -> u64 {
    entry.content.as_ref().map_or(0, |content| content.bytes_where(|origin| matches!(origin, Origin::Spool(_))))
}
