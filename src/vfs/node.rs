//! One inode: a file, a folder or a symlink, as plain data.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::{Instant, SystemTime};

use compact_str::CompactString;

use super::file::File;
use super::listing::Flight;
use crate::store::{Details, Object};
use crate::write::{Ticket, Tracked};

pub type Ino = u64;
pub const ROOT: Ino = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    Named,
    /// Someone else's version has its name now. Each outside version gets an inode of its own, since
    /// the kernel cannot drop one version's pages for another's without mixing them.
    Replaced,
    /// Removed here, or not yet given a name.
    Unlinked,
}

pub struct Node {
    pub parent: Ino,
    pub name: CompactString,
    pub place: Place,
    /// The kernel's references.
    pub lookups: u64,
    /// When the request began that last showed it to be so.
    pub seen: Option<Instant>,
    /// The stored blob, or a folder's marker.
    pub object: Option<Object>,
    pub folder: Option<Box<Folder>>,
    pub local: Option<Box<Local>>,
    pub live: Option<Box<Live>>,
}

/// What this host knows better than the service.
#[derive(Default)]
pub struct Local {
    /// Not stored yet.
    pub details: Option<Arc<Details>>,
    pub atime: Option<SystemTime>,
    pub mtime: Option<SystemTime>,
    pub ctime: Option<SystemTime>,
    /// The file that `link` has just made this one from.
    pub original: Option<Ino>,
}

/// The state of a node that is open, or has changes on their way.
pub struct Live {
    pub file: Arc<File>,
    pub handles: u32,
    pub writers: u32,
    /// Its entries in the log, and the latest of them.
    pub pending: u32,
    pub last_ticket: Option<Ticket>,
    /// A file that was renamed over another before its first commit replaces that one then.
    pub shadows: Option<Arc<Tracked>>,
    /// Created with `O_EXCL`.
    pub is_exclusive: bool,
    /// A copy may show this file's inode number for a while, so its descriptors cannot be told from this one's.
    pub is_linked: bool,
}

#[derive(Default)]
pub struct Folder {
    pub children: BTreeMap<CompactString, Ino>,
    /// As of when `children` is all that there is.
    pub listed: Option<Instant>,
    /// When its children were last put in doubt. A listing that began before proves no absence.
    pub doubted: Option<Instant>,
    /// Names that were asked for one by one, and as of when they are free.
    pub absent: HashMap<CompactString, Instant>,
    /// A marker in rclone's style, `folder/`.
    pub slash_marker: Option<(Object, Instant)>,
    pub flight: Option<Arc<Flight>>,
    /// About how many entries it has.
    pub size_hint: Option<usize>,
    /// Its listing would not fit in memory, so only some of its children are ever known.
    pub is_too_large: bool,
    /// Recent lookups that needed a request.
    pub misses: f32,
    pub last_miss: Option<Instant>,
    /// Lookups that the listing has answered.
    pub hits: usize,
    /// The kernel has asked for it by name since it was last asked about ahead of time.
    pub is_on_a_path: bool,
    pub last_used: Option<Instant>,
    pub last_walked: Option<Instant>,
    /// What listing it ahead of a walk cost, until the walk gets here.
    pub listed_ahead: usize,
    pub handles: u32,
    /// The handles that read from a list of its names, and so need every child.
    pub snapshots: u32,
    /// It has, or has had, a job's work folder in it.
    pub is_job_output: bool,
}

impl Node {
    pub fn new(object: Option<Object>, is_folder: bool) -> Self {
        let (name, folder) = (CompactString::default(), is_folder.then(Box::default));
        Node {
            parent: ROOT,
            name,
            place: Place::Unlinked,
            lookups: 0,
            seen: None,
            object,
            folder,
            local: None,
            live: None,
        }
    }

    pub fn is_folder(&self) -> bool {
        self.folder.is_some()
    }

    pub fn local(&mut self) -> &mut Local {
        self.local.get_or_insert_default()
    }

    pub fn details_ref(&self) -> Option<&Arc<Details>> {
        self.local
            .as_ref()
            .and_then(|local| local.details.as_ref())
            .or(self.object.as_ref().map(|object| &object.details))
    }

    pub fn details(&self) -> Arc<Details> {
        self.details_ref().cloned().unwrap_or_default()
    }

    pub fn size(&self) -> u64 {
        self.live.as_ref().map_or_else(|| self.object.as_ref().map_or(0, |object| object.size), |live| live.file.size())
    }

    pub fn is_dirty(&self) -> bool {
        self.live.as_ref().is_some_and(|live| live.file.is_dirty())
    }

    /// Whether this host has changes to it that the service has not.
    pub fn is_ahead(&self) -> bool {
        self.live.as_ref().is_some_and(|live| live.pending > 0 || live.file.is_dirty())
    }

    /// Created here, and never sent.
    pub fn is_new(&self) -> bool {
        self.object.is_none() && self.live.as_ref().is_some_and(|live| live.pending == 0 && live.file.is_dirty())
    }

    pub fn mark_modified(&mut self) {
        let (now, local) = (Some(SystemTime::now()), self.local());
        (local.mtime, local.ctime, local.original) = (now, now, None);
    }

    pub fn mark_changed(&mut self) {
        self.local().ctime = Some(SystemTime::now());
    }
}
