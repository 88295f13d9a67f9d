//! The file that lets entries outlive the daemon: one line for each record, with its checksum.

use std::collections::{BTreeMap, HashMap};
use std::fs::{self, File, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use twox_hash::XxHash3_64;

use super::record::{EntryRecord, FileRecord, Record};
use crate::error::{ErrorKind, Result};
use crate::files::private_folder;
use crate::host::{MIB, digest};

const FORMAT: u32 = 1;
const RECORDS: &str = "journal";
const LABEL: &str = "label.json";
/// Where damaged records go, with the spools that no sound record names.
pub const SET_ASIDE: &str = "damaged";
const SMALLEST_WORTH_REWRITING: u64 = 4 * MIB;

/// Whose journal a folder holds. An entry can only ever be replayed into this source.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Label {
    version: u32,
    pub mount: String,
    pub source: String,
}

impl Label {
    pub fn new(mount: &str, source: &str) -> Self {
        Label { version: FORMAT, mount: mount.to_owned(), source: source.to_owned() }
    }

    pub fn folder_in(&self, journals: &Path) -> PathBuf {
        journals.join(format!("{:032x}", digest(&[&self.mount, "\0", &self.source])))
    }

    pub fn read(folder: &Path) -> Option<Self> {
        serde_json::from_slice(&fs::read(folder.join(LABEL)).ok()?).ok()
    }
}

/// What a journal's records add up to.
#[derive(Default)]
pub struct Replay {
    pub entries: Vec<EntryRecord>,
    pub files: HashMap<u128, FileRecord>,
    pub damaged: Vec<Vec<u8>>,
}

impl Replay {
    pub fn read(folder: &Path) -> io::Result<Self> {
        match fs::read(folder.join(RECORDS)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Replay::default()),
            text => Ok(Replay::parse(&text?)),
        }
    }

    pub fn parse(text: &[u8]) -> Self {
        let mut replay = Replay::default();
        let (mut open, mut position) = (BTreeMap::<usize, EntryRecord>::new(), HashMap::<u128, usize>::new());
        let mut of_file = HashMap::<u128, Vec<usize>>::new();
        for (at, line) in text.split(|&byte| byte == b'\n').filter(|line| !line.is_empty()).enumerate() {
            match decode(line) {
                Some(Record::Entry(entry)) => {
                    for id in [entry.id].iter().chain(&entry.absorbed) {
                        position.remove(id).map(|at| open.remove(&at));
                    }
                    replay
                        .files
                        .extend([&entry.file].into_iter().chain(&entry.replaces).map(|file| (file.id, file.clone())));
                    position.insert(entry.id, at);
                    of_file.entry(entry.file.id).or_default().push(at);
                    open.insert(at, *entry);
                }
                Some(Record::Placed { id, object }) => {
                    position
                        .get(&id)
                        .and_then(|at| open.get_mut(at))
                        .into_iter()
                        .for_each(|entry| entry.placed = Some(object.clone()));
                }
                Some(Record::Done { id, file }) => {
                    // The earlier entries go too, in case their own records were lost. Parked ones stay.
                    let done = position.remove(&id).unwrap_or(at);
                    open.remove(&done);
                    let is_outdated =
                        |at: &mut usize| *at <= done && open.get(at).is_none_or(|entry| entry.error.is_none());
                    let outdated: Vec<_> = of_file.entry(file.id).or_default().extract_if(.., is_outdated).collect();
                    outdated.iter().for_each(|at| drop(open.remove(at)));
                    replay.files.insert(file.id, file);
                }
                Some(Record::Dropped { id }) => drop(position.remove(&id).map(|at| open.remove(&at))),
                None => replay.damaged.push(line.to_vec()),
            }
        }
        replay.entries = open.into_values().collect();
        replay
    }
}

fn decode(line: &[u8]) -> Option<Record> {
    let (sum, json) = line.split_at_checked(17)?;
    (sum == format!("{:016x} ", XxHash3_64::oneshot(json)).as_bytes()).then(|| serde_json::from_slice(json).ok())?
}

/// A record starts with its line break, so that one torn by a full disk does not spoil the next.
fn encode(record: &Record) -> io::Result<Vec<u8>> {
    let json = serde_json::to_vec(record)?;
    Ok([format!("\n{:016x} ", XxHash3_64::oneshot(&json)).as_bytes(), &json].concat())
}

pub struct Journal {
    folder: PathBuf,
    file: File,
    len: u64,
    len_when_rewritten: u64,
}

impl Journal {
    pub fn open(folder: &Path, label: &Label) -> Result<Self> {
        private_folder(folder)?;
        match Label::read(folder) {
            Some(found) if found.version > FORMAT => {
                return Err(
                    ErrorKind::Unsupported.because(format!("{folder:?} was written by a newer lakemount; upgrade"))
                );
            }
            Some(_) => {}
            None => fs::write(folder.join(LABEL), serde_json::to_vec(label).map_err(io::Error::from)?)?,
        }
        let file = open_to_append(&folder.join(RECORDS))?;
        Ok(Journal { folder: folder.to_owned(), len: file.metadata()?.len(), len_when_rewritten: 0, file })
    }

    pub fn append(&mut self, record: &Record) -> io::Result<()> {
        let line = encode(record)?;
        match self.file.write_all(&line) {
            Ok(()) => self.len += line.len() as u64,
            Err(error) => return self.file.set_len(self.len).and(Err(error)),
        }
        Ok(())
    }

    pub fn is_bloated(&self) -> bool {
        self.len > SMALLEST_WORTH_REWRITING.max(4 * self.len_when_rewritten)
    }

    /// Replaces all records with these, atomically.
    pub fn rewrite(&mut self, records: &[Record]) -> io::Result<()> {
        let text = records.iter().map(encode).collect::<io::Result<Vec<_>>>()?.concat();
        if text.is_empty() {
            self.file.set_len(0)?;
        } else {
            let mut next = tempfile::Builder::new().append(true).tempfile_in(&self.folder)?;
            next.write_all(&text)?;
            next.as_file().sync_data()?;
            self.file = next.persist(self.folder.join(RECORDS))?;
        }
        (self.len, self.len_when_rewritten) = (text.len() as u64, text.len() as u64);
        Ok(())
    }

    /// A handle to sync the records with, so that nobody holds a lock meanwhile.
    pub fn handle(&self) -> io::Result<File> {
        self.file.try_clone()
    }
}

/// Keeps damaged records where a person can look at them.
pub fn set_aside(folder: &Path, lines: &[Vec<u8>]) -> io::Result<()> {
    private_folder(&folder.join(SET_ASIDE))?;
    open_to_append(&folder.join(SET_ASIDE).join(RECORDS))?.write_all(&[lines.join(&b'\n'), vec![b'\n']].concat())
}

pub fn is_part_of_journal(file_name: &str) -> bool {
    [RECORDS, LABEL, SET_ASIDE].contains(&file_name)
}

fn open_to_append(path: &Path) -> io::Result<File> {
    OpenOptions::new().create(true).append(true).mode(0o600).open(path)
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::super::entry::{Action, Entry, Tracked, Urgency};
    use super::super::spool::Spools;
    use super::*;

    #[test]
    fn damage_anywhere_costs_only_the_records_that_it_touches() {
        let entry =
            |n| Entry::new(Action::DeleteFile, Urgency::Soon, Tracked::new(None), format!("k{n}"), Arc::default());
        let lines: Vec<_> = (0..10).map(|n| encode(&Record::of(&entry(n), None, None).unwrap()).unwrap()).collect();
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..300 {
            let (mut lines, hit) = (lines.clone(), rng.usize(..10));
            let at = rng.usize(2..lines[hit].len());
            if rng.bool() {
                lines[hit].truncate(at)
            } else {
                lines[hit][at] ^= rng.u8(1..)
            }
            let replay = Replay::parse(&lines.concat());
            assert_eq!(replay.entries.len(), 9);
            assert!(!replay.damaged.is_empty());
        }
    }

    #[test]
    fn fuzz_journals() {
        let file = Tracked::new(None);
        let entries = [Action::SaveFile, Action::SaveFile, Action::DeleteFile].map(|action| Entry {
            id: action as u128,
            ..Entry::new(action, Urgency::Soon, file.clone(), "k".into(), Arc::default())
        });
        let mut records: Vec<_> = entries.iter().map(|entry| Record::of(entry, Some(1), None).unwrap()).collect();
        records.extend([Record::Done { id: entries[0].id, file: FileRecord::of(&file) }, Record::Dropped { id: 2 }]);
        let lines: Vec<_> = records.iter().map(|record| serde_json::to_string(record).unwrap()).collect();
        crate::fuzz::run(&[lines.join("\n")], |text| {
            assert!(Replay::parse(text).entries.is_empty(), "a record with no checksum was believed");
            // With right checksums, the damage reaches the records themselves.
            let sign = |json: &[u8]| [format!("\n{:016x} ", XxHash3_64::oneshot(json)).as_bytes(), json].concat();
            let replay = Replay::parse(&text.split(|&byte| byte == b'\n').flat_map(sign).collect::<Vec<_>>());
            let ids: std::collections::HashSet<_> = replay.entries.iter().map(|entry| entry.id).collect();
            assert_eq!(ids.len(), replay.entries.len(), "a change would be sent twice");
            format!("{} {}", replay.entries.len(), replay.damaged.len())
        });
    }

    #[test]
    fn a_journal_that_version_1_wrote_still_opens_with_its_spools() {
        let replay = Replay::parse(include_bytes!("released-journal-v1"));
        assert!(replay.damaged.is_empty());
        assert_eq!(replay.entries.len(), 2);
        let folder = tempfile::tempdir().unwrap();
        let spools = Spools::new(folder.path().to_owned(), true);
        for (entry, size) in replay.entries.iter().zip([5, 5 << 20]) {
            let mut record: serde_json::Value = serde_json::from_str(&serde_json::to_string(entry).unwrap()).unwrap();
            let seal = serde_json::from_value(record["content"]["spools"][0].take()).unwrap();
            let spool = spools.restore(&seal);
            std::fs::write(spool.path(), vec![b'x'; size]).unwrap();
            assert!(spool.verify());
        }
    }

    #[test]
    fn a_finished_entry_ends_the_earlier_ones_of_its_file() {
        let file = Tracked::new(None);
        let entries =
            [0; 3].map(|_| Entry::new(Action::SaveFile, Urgency::Soon, file.clone(), "k".into(), Arc::default()));
        let mut records: Vec<_> = entries.iter().map(|entry| Record::of(entry, None, None).unwrap()).collect();
        records.push(Record::Done { id: entries[1].id, file: FileRecord::of(&file) });
        let replay = Replay::parse(&records.iter().flat_map(|record| encode(record).unwrap()).collect::<Vec<_>>());
        assert_eq!(replay.entries.iter().map(|entry| entry.id).collect::<Vec<_>>(), [entries[2].id]);
    }
}
