//! The local folders that mounts sit on, and the DBFS root around them. Every call blocks.
//!
//! A mount point that is wanted is sealed against writes, mounted or not, and so are the three upper
//! levels of /Volumes. A record of them lets a later run tidy up.

use std::collections::BTreeSet;
use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{PermissionsExt, chown, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use nix::unistd::{User, geteuid};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::kernel::{self, Folder};
use super::places::{self, Places};
use crate::files;
use crate::table::{self, DBFS_ROOT};

const VERSION: u32 = 1;
/// The names in the DBFS root that lead to mounts.
pub const BRANCHES: [&str; 2] = ["mnt", "Volumes"];
pub const USUAL_FOLDERS: [&str; 2] = ["FileStore", "tmp"];

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
struct Record {
    version: u32,
    /// `/` for the real /mnt, /Volumes and /dbfs.
    top: PathBuf,
    /// A workspace's DBFS root is mounted over the local one.
    covered: bool,
    points: BTreeSet<PathBuf>,
    /// The folders that lakemount made for mount points, and so may remove.
    made: BTreeSet<PathBuf>,
}

impl Record {
    fn read(file: &Path) -> Result<Self> {
        match files::read_text(file, table::MAX_BYTES)?.map(|text| serde_json::from_str::<Record>(&text)) {
            Some(Ok(record)) if record.version == VERSION => Ok(record),
            Some(_) => bail!("{} is damaged or from a newer release; remove it, and give --root again", file.display()),
            None => Ok(Record::default()),
        }
    }
}

/// The DBFS root of a tree whose /mnt and /Volumes are in `top`.
fn root_at(top: PathBuf) -> PathBuf {
    if top.parent().is_none() { "/dbfs".into() } else { top }
}

pub struct Tree {
    root: PathBuf,
    is_real: bool,
    displaced: PathBuf,
    for_user: Option<u32>,
    file: PathBuf,
    record: Mutex<Record>,
    saved: Mutex<Record>,
}

impl Tree {
    /// Fails every call that waits on the mounts of a killed daemon, so that it can end.
    pub fn abort_mounts(places: &Places) -> Result<()> {
        let Record { top, points, covered, .. } = Record::read(&places.tree_record())?;
        let root = root_at(top);
        let displaced = places.displaced_mounts()?;
        let is_ours = |path: &Path| points.contains(path) || path.starts_with(&displaced) || (covered && path == root);
        kernel::mounts()?
            .iter()
            .filter(|mount| mount.is_lakemount() && is_ours(&mount.path))
            .for_each(|mount| mount.abort());
        Ok(())
    }

    /// Also clears the mounts that a killed daemon left.
    pub fn open(places: &Places, top: Option<&Path>, for_user: Option<u32>) -> Result<Self> {
        let file = places.tree_record();
        let saved = Record::read(&file)?;
        let top = match top {
            Some(top) => std::path::absolute(top)?,
            None if saved.version == VERSION => saved.top.clone(),
            None if geteuid().is_root() => "/".into(),
            None => places::home()?.join("dbfs"),
        };
        let is_real = top.parent().is_none();
        let root = root_at(top);
        let displaced = places.displaced_mounts()?;
        // The record can lack the last mount before a crash, so whole folders are searched.
        let mut tops = vec![root.canonicalize().unwrap_or_else(|_| root.clone()), displaced.clone()];
        tops.extend(BRANCHES.iter().filter(|_| is_real).map(|name| Path::new("/").join(name)));
        let is_ours = |path: &Path| saved.points.contains(path) || tops.iter().any(|top| path.starts_with(top));
        for mount in kernel::mounts()?.iter().rev().filter(|mount| is_ours(&mount.path) && mount.is_dead()) {
            mount.detach().with_context(|| format!("cannot clear the dead mount at {}", mount.path.display()))?;
        }
        let advice = || format!("cannot make the DBFS root {}; choose a folder with --root", root.display());
        root.parent().map_or(Ok(()), fs::create_dir_all).with_context(advice)?;
        // Others may pass through to the mounts that are open to them, and no more.
        make_folder(&root, 0o711, for_user).with_context(advice)?;
        let root = root.canonicalize().with_context(advice)?;
        let top = if is_real { "/".into() } else { root.clone() };
        let record = Record { version: VERSION, covered: saved.covered && saved.top == top, top, ..saved.clone() };
        let tree = Self { root, is_real, displaced, for_user, file, record: record.into(), saved: saved.into() };
        tree.furnish(&tree.record.lock())
            .with_context(|| format!("cannot set up the DBFS root {}", tree.root.display()))?;
        tree.save()?;
        Ok(tree)
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    /// Where `mnt` or `Volumes` really is. The kernel lets no user mount inside a FUSE mount, so
    /// under a workspace's root they move aside and symlinks lead to them, as in the real /dbfs.
    fn branch(&self, name: &str, covered: bool) -> PathBuf {
        match (self.is_real, covered) {
            (true, _) => fs::read_link(format!("/{name}"))
                .map_or_else(|_| Path::new("/").join(name), |target| Path::new("/").join(target)),
            (false, true) => self.displaced.join(name),
            (false, false) => self.root.join(name),
        }
    }

    /// The folder that a mount point's mount sits on.
    pub fn local(&self, path: &str) -> PathBuf {
        self.local_if(path, self.is_covered())
    }

    pub fn local_if(&self, path: &str, covered: bool) -> PathBuf {
        match path[1..].split_once('/') {
            _ if path == DBFS_ROOT => self.root.clone(),
            Some((name, rest)) => self.branch(name, covered).join(rest),
            None => self.branch(&path[1..], covered),
        }
    }

    /// The path that people use, which may lead there through a symlink.
    pub fn shown(&self, path: &str) -> PathBuf {
        if self.is_real && path != DBFS_ROOT { path.into() } else { self.root.join(&path[1..]).components().collect() }
    }

    /// Turns a local path into one in the tree, and leaves any other text alone.
    pub fn translate(&self, text: &str) -> String {
        let given = Path::new(text.trim_start());
        let below = |path: &Path| {
            [&self.displaced, &self.root]
                .iter()
                .find_map(|top| Some(format!("/{}", path.strip_prefix(top).ok()?.display())))
        };
        // The root may be named through a symlink. What lies below it is not looked at: it could be a dead account.
        let through_link = || {
            let mut tops: Vec<&Path> = given.ancestors().collect();
            tops.reverse();
            let top = tops.into_iter().find(|top| top.canonicalize().is_ok_and(|top| top == self.root))?;
            below(&self.root.join(given.strip_prefix(top).ok()?))
        };
        let is_tree_path = !given.is_absolute() || BRANCHES.iter().any(|name| given.starts_with(format!("/{name}")));
        below(given).or_else(|| if is_tree_path { None } else { through_link() }).unwrap_or_else(|| text.into())
    }

    /// The same for a path below the root that was last used, when no daemon runs.
    pub fn translate_as_last_run(places: &Places, text: &str) -> String {
        let record = fs::read(places.tree_record()).ok().and_then(|json| serde_json::from_slice::<Record>(&json).ok());
        let below =
            record.and_then(|record| Some(format!("/{}", Path::new(text).strip_prefix(record.top).ok()?.display())));
        below.unwrap_or_else(|| text.into())
    }

    pub fn is_covered(&self) -> bool {
        self.record.lock().covered
    }

    /// Refuses a mount point that would cover something, or lead out of the tree.
    pub fn check(&self, path: &str) -> Result<()> {
        let point = self.local(path);
        for mount in kernel::mounts()?.iter().filter(|mount| !mount.is_placeholder()) {
            ensure!(
                !(mount.path.starts_with(&point) || (mount.is_lakemount() && point.starts_with(&mount.path))),
                "{} is occupied by {} ({}); unmount that, or choose another mount point",
                mount.path.display(),
                mount.source,
                mount.filesystem
            );
        }
        for folder in self.levels(path) {
            match fs::symlink_metadata(&folder) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
                Err(error) => return Err(error).with_context(|| format!("cannot use {}", folder.display())),
                Ok(found) if found.is_symlink() => bail!("{} is a symlink; choose a real folder", folder.display()),
                Ok(found) => ensure!(found.is_dir(), "{} is a file; choose another mount point", folder.display()),
            }
        }
        let is_empty = path == DBFS_ROOT || fs::read_dir(&point)?.next().is_none();
        ensure!(
            is_empty,
            "{} is not empty, and a mount would hide what is in it; move that, or choose another mount point",
            point.display()
        );
        Ok(())
    }

    /// From `mnt` or `Volumes` down to the mount point.
    fn levels(&self, path: &str) -> Vec<PathBuf> {
        let ends = path.match_indices('/').map(|(at, _)| at).skip(1).chain([path.len()]);
        ends.map(|end| self.local(&path[..end])).collect()
    }

    /// Makes the bare mount point, and seals it.
    pub fn reserve(&self, path: &str) -> Result<()> {
        self.check(path)?;
        let (point, levels, is_volume) = (self.local(path), self.levels(path), table::is_within(path, "/Volumes"));
        let mut record = self.record.lock();
        for (depth, folder) in levels.iter().enumerate() {
            let make = || make_folder(folder, 0o755, None);
            let made = if is_volume && depth > 0 { inside_sealed(folder, make) } else { make() };
            if made.with_context(|| format!("cannot make {}", folder.display()))? && depth > 0 {
                record.made.insert(folder.clone());
            }
        }
        record.points.insert(point.clone());
        let has_placeholder = || kernel::mounts().is_ok_and(|mounts| mounts.iter().any(|mount| mount.path == point));
        if Folder::open(&point)?.seal().is_err() && path != DBFS_ROOT && !has_placeholder() {
            // If this fails, so will the mount, which says why.
            let _ = kernel::mount_placeholder(&point);
        }
        Ok(())
    }

    /// Gives back one mount point, if it is ours.
    pub fn release(&self, point: &Path) {
        let mut record = self.record.lock();
        if !record.points.remove(point) {
            return;
        }
        for mount in kernel::mounts().unwrap_or_default().iter().filter(|mount| mount.path == point) {
            if !mount.is_placeholder() || mount.detach().is_err() {
                return;
            }
        }
        let _ = Folder::open(point).map(|folder| folder.unseal());
        let is_volume = point.ancestors().nth(3).is_some_and(|top| top.ends_with("Volumes"));
        for folder in point.ancestors() {
            if !record.made.contains(folder) || record.points.iter().any(|other| other.starts_with(folder)) {
                break;
            }
            let remove = || Folder::open(folder).map(|opened| opened.unseal()).and_then(|()| fs::remove_dir(folder));
            if (if is_volume { inside_sealed(folder, remove) } else { remove() }).is_ok() {
                record.made.remove(folder);
            }
        }
    }

    /// The mount points that are reserved, from earlier runs too.
    pub fn reserved(&self) -> BTreeSet<PathBuf> {
        self.record.lock().points.clone()
    }

    /// Refuses if a workspace's root would hide files in the local one.
    pub fn check_coverable(&self) -> Result<()> {
        let record = self.record.lock();
        let mut folders = if record.covered { Vec::new() } else { vec![self.root.clone()] };
        while let Some(folder) = folders.pop() {
            for entry in fs::read_dir(&folder)? {
                let (entry, is_root) = (entry?, folder == self.root);
                let is_branch = is_root && BRANCHES.iter().any(|name| entry.file_name() == *name);
                ensure!(
                    is_branch || entry.file_type()?.is_dir(),
                    "the local DBFS root holds files, such as {}, and the workspace's would hide them; move them away first",
                    entry.path().display()
                );
                if entry.file_type()?.is_dir() && !record.points.contains(&entry.path()) {
                    folders.push(entry.path());
                }
            }
        }
        Ok(())
    }

    /// Makes the root ready to be mounted over, or local again. Mount points that move must have been released.
    pub fn set_covered(&self, covered: bool) -> Result<()> {
        let mut record = self.record.lock();
        if !self.is_real {
            for name in BRANCHES {
                let _ = Folder::open(&self.branch(name, record.covered)).map(|folder| folder.unseal());
                let old = self.root.join(name);
                let removed = if old.is_symlink() { fs::remove_file(&old) } else { remove_empty(&old) };
                removed.with_context(|| format!("cannot remove {}", old.display()))?;
            }
        }
        if covered {
            USUAL_FOLDERS.iter().for_each(|name| drop(remove_empty(&self.root.join(name))));
        }
        record.covered = covered;
        self.furnish(&record)
    }

    fn furnish(&self, record: &Record) -> Result<()> {
        if record.covered && !self.is_real {
            make_folder(&self.displaced, 0o755, None)?;
        }
        for name in BRANCHES {
            let (branch, link) = (self.branch(name, record.covered), self.root.join(name));
            make_folder(&branch, 0o755, None)?;
            if branch != link && fs::symlink_metadata(&link).is_err() {
                symlink(branch, link)?;
            }
        }
        if !record.covered {
            for name in USUAL_FOLDERS {
                make_folder(&self.root.join(name), 0o700, self.for_user)?;
            }
        }
        // With no volume it must still refuse writes, unless it is in use for something else.
        let volumes = self.branch("Volumes", record.covered);
        if fs::read_dir(&volumes)?.next().is_none() {
            let _ = Folder::open(&volumes).and_then(|folder| folder.seal());
        }
        Ok(())
    }

    /// A root with nothing mounted in it is left as ordinary folders.
    pub fn close(&self) {
        let volumes = self.local("/Volumes");
        if !self.reserved().iter().any(|point| point.starts_with(&volumes)) {
            let _ = Folder::open(&volumes).map(|folder| folder.unseal());
        }
        let _ = self.save();
    }

    pub fn save(&self) -> Result<()> {
        let (mut saved, record) = (self.saved.lock(), self.record.lock().clone());
        if *saved != record {
            files::replace(&self.file, &serde_json::to_vec(&record)?)
                .with_context(|| format!("cannot write {}", self.file.display()))?;
            *saved = record;
        }
        Ok(())
    }
}

/// Says whether it was missing. The umask plays no part, and an existing folder is left as it is.
fn make_folder(path: &Path, mode: u32, owner: Option<u32>) -> io::Result<bool> {
    if path.is_dir() {
        return Ok(false);
    }
    fs::create_dir(path)?;
    if let Some(uid) = owner {
        chown(path, Some(uid), User::from_uid(uid.into())?.map(|user| user.gid.as_raw()))?;
    }
    fs::set_permissions(path, Permissions::from_mode(mode)).map(|()| true)
}

/// Makes or removes `child` in a folder that is sealed afterwards.
fn inside_sealed<T>(child: &Path, change: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    let parent = Folder::open(child.parent().ok_or(io::ErrorKind::InvalidInput)?)?;
    parent.unseal();
    let result = change();
    let _ = parent.seal();
    result
}

/// Removes a tree that holds nothing but folders.
fn remove_empty(folder: &Path) -> io::Result<()> {
    if !folder.try_exists()? {
        return Ok(());
    }
    for entry in fs::read_dir(folder)?.flatten().filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir())) {
        remove_empty(&entry.path())?;
    }
    fs::remove_dir(folder)
}
