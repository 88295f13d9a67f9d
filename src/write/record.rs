//! The journal's records, and their translation to and from entries. `docs/architecture.md` has the format.

use std::collections::HashMap;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::content::{Content, Origin, Piece};
use super::entry::{Action, Entry, Standing, Tracked, Urgency};
use super::spool::{Seal, Spool, Spools};
use crate::error::Error;
use crate::read::Reader;
use crate::store::{Details, Object};

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Record {
    /// A change to make. It takes the place of the entry that it absorbed, or of an older copy of itself.
    Entry(Box<EntryRecord>),
    /// A rename has made its new blob.
    Placed { id: u128, object: Object },
    /// The change is made, with this result. So are all earlier changes of that file.
    Done { id: u128, file: FileRecord },
    /// The change was refused to a caller who waited, or discarded.
    Dropped { id: u128 },
}

#[derive(Serialize, Deserialize)]
pub struct EntryRecord {
    pub id: u128,
    pub absorbed: Option<u128>,
    /// Why it is parked.
    pub error: Option<Error>,
    action: Action,
    pub file: FileRecord,
    key: String,
    from: Option<String>,
    content: Option<ContentRecord>,
    details: Arc<Details>,
    pub replaces: Option<FileRecord>,
    is_barrier: bool,
    urgency: Urgency,
    pub placed: Option<Object>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct FileRecord {
    pub id: u128,
    stored: Option<(String, Object)>,
    generation: u64,
}

#[derive(Serialize, Deserialize)]
struct ContentRecord {
    generation: u64,
    spools: Vec<Seal>,
    /// Each with its generation.
    pieces: Vec<(Range<u64>, OriginRecord, u64)>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum OriginRecord {
    Stored,
    Zeros,
    Spool(u64),
    Borrowed { key: String, object: Object, shift: i64 },
    GivenUp,
}

impl FileRecord {
    pub fn of(file: &Tracked) -> Self {
        let Standing { stored, generation, .. } = file.standing();
        FileRecord { id: file.id, stored: stored.map(|blob| (blob.key.clone(), blob.object.clone())), generation }
    }
}

impl Record {
    pub fn of(entry: &Entry, absorbed: Option<u128>, error: Option<&Error>) -> io::Result<Self> {
        Ok(Record::Entry(Box::new(EntryRecord {
            id: entry.id,
            absorbed,
            error: error.cloned(),
            action: entry.action,
            file: FileRecord::of(&entry.file),
            key: entry.key.clone(),
            from: entry.from.clone(),
            content: entry.content.as_ref().map(ContentRecord::of).transpose()?,
            details: entry.details.clone(),
            replaces: entry.replaces.as_deref().map(FileRecord::of),
            is_barrier: entry.is_barrier,
            urgency: entry.urgency,
            placed: entry.placed.get().cloned(),
        })))
    }
}

impl ContentRecord {
    fn of(content: &Content) -> io::Result<Self> {
        let piece = |(range, piece): (&Range<u64>, &Piece)| {
            let origin = match &piece.origin {
                Origin::Stored => OriginRecord::Stored,
                Origin::Zeros => OriginRecord::Zeros,
                Origin::Spool(spool) => OriginRecord::Spool(spool.seal()?.id),
                Origin::Borrowed { blob, shift } => {
                    OriginRecord::Borrowed { key: blob.key.clone(), object: blob.object.clone(), shift: *shift }
                }
                Origin::GivenUp => OriginRecord::GivenUp,
            };
            Ok((range.clone(), origin, piece.generation))
        };
        Ok(ContentRecord {
            generation: content.generation,
            spools: content.spools().iter().map(|spool| spool.seal().cloned()).collect::<io::Result<_>>()?,
            pieces: content.pieces.iter().map(piece).collect::<io::Result<_>>()?,
        })
    }
}

/// Turns records back into entries that share their files and spools as they did.
pub struct Restorer<'a> {
    reader: &'a Reader,
    spools: &'a Arc<Spools>,
    /// The last that the journal says of each file.
    latest: HashMap<u128, FileRecord>,
    files: HashMap<u128, Arc<Tracked>>,
    /// A file is used again once its entry is done. If the record of that is lost, two entries name it, and the later has it.
    last_seals: HashMap<u64, Seal>,
    restored_spools: HashMap<u64, Arc<Spool>>,
}

impl<'a> Restorer<'a> {
    pub fn new(
        reader: &'a Reader,
        spools: &'a Arc<Spools>,
        latest: HashMap<u128, FileRecord>,
        entries: &[EntryRecord],
    ) -> Self {
        let seals = entries.iter().flat_map(|entry| &entry.content).flat_map(|content| &content.spools);
        let last_seals = seals.map(|seal| (seal.id, seal.clone())).collect();
        Restorer { reader, spools, latest, last_seals, files: HashMap::new(), restored_spools: HashMap::new() }
    }

    pub fn entry(&mut self, record: EntryRecord) -> Entry {
        // Whoever waited for it is gone.
        let urgency = if record.error.is_some() { record.urgency } else { record.urgency.max(Urgency::Soon) };
        let file = self.file(&record.file);
        Entry {
            id: record.id,
            from: record.from,
            content: record.content.map(|content| self.content(content, file.standing().generation)),
            replaces: record.replaces.map(|replaced| self.file(&replaced)),
            is_barrier: record.is_barrier,
            placed: record.placed.map(Into::into).unwrap_or_default(),
            ..Entry::new(record.action, urgency, file, record.key, record.details)
        }
    }

    fn file(&mut self, record: &FileRecord) -> Arc<Tracked> {
        let FileRecord { id, stored, generation } = self.latest.get(&record.id).unwrap_or(record).clone();
        let stored = stored.map(|(key, object)| self.reader.blob(key, object));
        self.files
            .entry(id)
            .or_insert_with(|| Tracked::with_id(id, Standing { stored, generation, failure: None }))
            .clone()
    }

    fn content(&mut self, record: ContentRecord, committed: u64) -> Content {
        let own: HashMap<_, _> = (record.spools.iter())
            .filter(|seal| self.last_seals.get(&seal.id) == Some(seal))
            .map(|seal| {
                (seal.id, self.restored_spools.entry(seal.id).or_insert_with(|| self.spools.restore(seal)).clone())
            })
            .collect();
        let piece = |(range, origin, generation)| {
            let origin = match origin {
                OriginRecord::Stored => Origin::Stored,
                OriginRecord::Zeros => Origin::Zeros,
                OriginRecord::Spool(id) => own.get(&id).cloned().map_or(Origin::GivenUp, Origin::Spool),
                OriginRecord::Borrowed { key, object, shift } => {
                    Origin::Borrowed { blob: self.reader.blob(key, object), shift }
                }
                OriginRecord::GivenUp => Origin::GivenUp,
            };
            (range, Piece { origin, generation })
        };
        let pieces = record.pieces.into_iter().filter(|(range, ..)| !range.is_empty()).map(piece).collect();
        let mut content = Content { pieces, generation: record.generation };
        content.rebase(committed);
        content
    }
}
