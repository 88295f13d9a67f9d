//! Modes, owners, times and xattrs: showing them, and changing them.

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use super::node::{Ino, Node, Place, ROOT};
use super::tree::{Tree, stale};
use super::{Access, HandleId, Vfs};
use crate::error::{ErrorKind, Result};
use crate::store::{Details, LONGEST_LINK, Tier};
use crate::write::attributes::{GROUP, OWNER};
use crate::write::{Action, Urgency};

const SETUID: u16 = 0o4000;
const SETGID: u16 = 0o2000;
const GROUP_EXECUTE: u16 = 0o010;
const LINK_CHECKED_WITHIN: Duration = Duration::from_millis(200);
/// A file's attributes change only through this host, since an outside change makes a new inode.
const FILE_ATTRIBUTES_LAST: Duration = Duration::from_secs(3600);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    File,
    Folder,
    Symlink,
}

#[derive(Clone, Debug)]
pub struct Stat {
    pub ino: Ino,
    pub kind: Kind,
    pub size: u64,
    pub mode: u16,
    pub uid: u32,
    pub gid: u32,
    pub links: u32,
    pub atime: SystemTime,
    pub mtime: SystemTime,
    pub ctime: SystemTime,
    pub is_being_written: bool,
}

/// A node as the kernel is told of it, with how long it may trust the name and the attributes.
pub struct Entry {
    pub stat: Stat,
    pub name_lasts: Duration,
    pub stat_lasts: Duration,
}

/// Who creates a node, and with which mode.
#[derive(Clone, Copy)]
pub struct Creator {
    pub uid: u32,
    pub gid: u32,
    pub mode: u16,
}

#[derive(Clone, Copy)]
pub enum Time {
    Now,
    At(SystemTime),
}

#[derive(Default)]
pub struct Changes {
    pub mode: Option<u16>,
    pub uid: Option<u32>,
    pub gid: Option<u32>,
    pub size: Option<u64>,
    pub atime: Option<Time>,
    pub mtime: Option<Time>,
    pub drop_privileges: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum XattrMode {
    Any,
    Create,
    Replace,
}

impl Vfs {
    pub(super) fn stat(&self, ino: Ino, node: &Node) -> Stat {
        let (details, local, size) = (node.details_ref(), node.local.as_deref(), node.size());
        let details = details.filter(|details| !details.metadata.is_empty());
        let kind = match details {
            _ if node.is_folder() => Kind::Folder,
            Some(details) if details.is_symlink() && (1..=LONGEST_LINK).contains(&size) => Kind::Symlink,
            _ => Kind::File,
        };
        let mode = match (ino, self.options.access) {
            (ROOT, Access::Owner) => 0o700,
            (ROOT, Access::Group) => 0o770,
            _ if kind == Kind::Symlink => 0o777,
            _ => {
                details.and_then(|details| details.mode()).unwrap_or(self.options.access.default_mode(node.is_folder()))
            }
        };
        let stored = node.object.as_ref().map_or(self.mounted_at, |object| object.modified);
        let mtime = local.and_then(|local| local.mtime).or_else(|| details?.mtime()).unwrap_or(stored);
        Stat {
            ino,
            kind,
            size: if node.is_folder() { 4096 } else { size },
            mode,
            uid: details.and_then(|details| details.id(OWNER)).unwrap_or(self.options.uid),
            gid: details.and_then(|details| details.id(GROUP)).unwrap_or(self.options.gid),
            // For a folder, 1 tells programs that the count of its subfolders is not known.
            links: u32::from(node.place != Place::Unlinked),
            atime: local.and_then(|local| local.atime).unwrap_or(mtime),
            mtime,
            ctime: local.and_then(|local| local.ctime).unwrap_or(stored),
            is_being_written: node.live.as_ref().is_some_and(|live| live.writers > 0),
        }
    }

    pub(super) fn entry(&self, ino: Ino, node: &Node, name_lasts: Duration) -> Entry {
        let stat_lasts = match node.is_folder() {
            true if ino == ROOT => self.options.freshness,
            true => name_lasts,
            false => FILE_ATTRIBUTES_LAST,
        };
        Entry { stat: self.stat(ino, node), name_lasts, stat_lasts }
    }

    /// An entry that the kernel is about to take a reference to.
    pub(super) fn remember(&self, tree: &mut Tree, ino: Ino, name_lasts: Duration) -> Result<Entry> {
        let node = tree.node_mut(ino)?;
        node.lookups += 1;
        Ok(self.entry(ino, node, name_lasts))
    }

    pub fn forget_inode(&self, ino: Ino, lookups: u64) {
        let tree = &mut self.state.lock().tree;
        tree.node_mut(ino).into_iter().for_each(|node| node.lookups = node.lookups.saturating_sub(lookups));
        tree.collect(ino);
    }

    pub async fn get_attributes(self: &Arc<Self>, ino: Ino) -> Result<Entry> {
        // A file is reached by its name, which expires. A folder may be a working directory.
        if self.state.lock().tree.node(ino)?.is_folder() && !self.options.freshness.is_zero() {
            self.revalidate(ino).await?;
        }
        let mut entry = self.current_entry(ino)?;
        // Programs such as git check a `link` by its inode number, so the first look shows the original's.
        let original = self.state.lock().tree.node_mut(ino)?.local.as_mut().and_then(|local| local.original.take());
        if let Some(original) =
            original.filter(|_| entry.stat.ctime.elapsed().is_ok_and(|age| age < LINK_CHECKED_WITHIN))
        {
            (entry.stat.ino, entry.stat_lasts) = (original, Duration::ZERO);
        }
        Ok(entry)
    }

    fn current_entry(&self, ino: Ino) -> Result<Entry> {
        let tree = &self.state.lock().tree;
        let node = tree.node(ino)?;
        let as_of = if node.is_ahead() { Some(Instant::now()) } else { node.seen };
        Ok(self.entry(ino, node, as_of.map_or(Duration::ZERO, |as_of| self.time_left(as_of))))
    }

    /// The details of a new node. Only what differs from the mount's defaults is recorded.
    pub(super) fn new_details(&self, tree: &Tree, parent: Ino, kind: Kind, creator: Creator) -> Result<Arc<Details>> {
        let (above, Creator { uid, mut gid, mut mode }) = (self.stat(parent, tree.node(parent)?), creator);
        if above.mode & SETGID != 0 {
            gid = above.gid;
            mode |= if kind == Kind::Folder { SETGID } else { 0 };
        }
        let mut details = Details::default();
        self.record(
            &mut details,
            kind,
            &Changes { mode: Some(mode), uid: Some(uid), gid: Some(gid), ..Changes::default() },
        );
        if kind == Kind::Symlink {
            details.mark_symlink();
        }
        Ok(Arc::new(details))
    }

    fn record(&self, details: &mut Details, kind: Kind, changes: &Changes) {
        if let Some(mode) = changes.mode.filter(|_| kind != Kind::Symlink) {
            details.set_mode(Some(mode).filter(|&mode| {
                mode != self.options.access.default_mode(kind == Kind::Folder) || details.mode().is_some()
            }));
        }
        for (name, id, default) in [(OWNER, changes.uid, self.options.uid), (GROUP, changes.gid, self.options.gid)] {
            id.into_iter().for_each(|id| details.set_id(name, Some(id).filter(|&id| id != default)));
        }
    }

    pub async fn set_attributes(
        self: &Arc<Self>,
        ino: Ino,
        handle: Option<HandleId>,
        mut changes: Changes,
    ) -> Result<Entry> {
        if let Some(size) = changes.size {
            self.truncate(ino, handle, size).await?;
            changes.mtime.take_if(|time| matches!(time, Time::Now));
        }
        let now = SystemTime::now();
        let moment = |time| if let Time::At(time) = time { time } else { now };
        self.amend(ino, |node, old, details| {
            if changes.drop_privileges && old.kind == Kind::File {
                let mode = changes.mode.unwrap_or(old.mode);
                changes.mode = Some(mode & !if mode & GROUP_EXECUTE == 0 { SETUID } else { SETUID | SETGID });
            }
            changes.mode.take_if(|mode| *mode == old.mode);
            changes.uid.take_if(|uid| *uid == old.uid);
            changes.gid.take_if(|gid| *gid == old.gid);
            self.record(details, old.kind, &changes);
            if let Some(time) = changes.mtime.filter(|_| ino != ROOT) {
                // The coming commit has the present for its time anyway.
                details.set_mtime((!node.is_dirty() || !matches!(time, Time::Now)).then(|| moment(time)));
            }
            let local = node.local();
            local.atime = changes.atime.map(moment).or(changes.mtime.map(|_| old.atime)).or(local.atime);
            local.mtime = changes.mtime.map(moment).or(local.mtime);
            Ok(())
        })
        .await?;
        self.current_entry(ino)
    }

    /// Edits a node's details. They ride on the coming commit if there is one, and else follow shortly.
    async fn amend(
        self: &Arc<Self>,
        ino: Ino,
        edit: impl FnOnce(&mut Node, &Stat, &mut Details) -> Result<()>,
    ) -> Result<()> {
        let _claim = self.claim_node(ino).await?;
        let tree = &mut self.state.lock().tree;
        let node = tree.node_mut(ino)?;
        if node.place == Place::Replaced && !node.is_dirty() {
            return Err(stale());
        }
        let (old, mut details) = (self.stat(ino, node), node.details());
        edit(node, &old, Arc::make_mut(&mut details))?;
        node.mark_changed();
        if details == node.details() {
            return Ok(());
        }
        if ino == ROOT {
            return Err(ErrorKind::NotPermitted.because("only --access sets the owner and mode of a mount's root"));
        }
        if !node.is_dirty() && node.place == Place::Named {
            if details.tier == Tier::Archive {
                return Err(ErrorKind::Archived.because("the blob is archived; rehydrate it first"));
            }
            Arc::make_mut(&mut details).keep_mtime(old.mtime);
            self.save_details(tree, ino, details.clone())?;
        }
        tree.node_mut(ino)?.local().details = Some(details);
        Ok(())
    }

    pub(super) fn save_details(self: &Arc<Self>, tree: &mut Tree, ino: Ino, details: Arc<Details>) -> Result<()> {
        let action = if tree.node(ino)?.is_folder() { Action::SaveFolder } else { Action::SaveFile };
        let entry = crate::write::Entry { details, ..self.entry_for(tree, ino, action, Urgency::Lazy)? };
        self.submit(tree, ino, entry).map(|change| self.settle_later(change))
    }

    /// The names, without `user.`, and the values.
    pub fn xattrs(&self, ino: Ino) -> Result<Vec<(Vec<u8>, Vec<u8>)>> {
        Ok(self.state.lock().tree.node(ino)?.details().xattrs().collect())
    }

    pub async fn set_xattr(
        self: &Arc<Self>,
        ino: Ino,
        name: &[u8],
        value: Option<&[u8]>,
        mode: XattrMode,
    ) -> Result<()> {
        self.amend(ino, |_, _, details| {
            let exists = details.xattrs().any(|(existing, _)| existing == name);
            match (mode, exists) {
                (XattrMode::Create, true) => Err(ErrorKind::AlreadyExists.because("the attribute exists")),
                (XattrMode::Replace, false) => Err(ErrorKind::NoAttribute.because("no such attribute")),
                _ => details.set_xattr(name, value),
            }
        })
        .await
    }

    /// Whether it is setuid or setgid.
    pub fn has_privileges(&self, ino: Ino) -> bool {
        self.state.lock().tree.node(ino).is_ok_and(|node| self.stat(ino, node).mode & (SETUID | SETGID) != 0)
    }
}
