//! A version's details: the mode and time in the file itself, and all of them in one xattr.

use std::fs::File;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use compact_str::format_compact;
use rustix::fs::{AtFlags, FileType, Gid, Mode, Stat, Timespec, Timestamps, UTIME_OMIT, Uid, XattrFlags};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use super::changed;
use super::place::Found;
use crate::error::{ErrorKind, Result};
use crate::store::{Change, Details, MODE_KEY, Object, ObjectKind, SYMLINK_KEY};

const XATTR: &str = "user.lakemount";
const FORMAT: u32 = 1;
const MAX_XATTR: usize = 64 << 10;
const FILE_MODE: u32 = 0o644;
pub(super) const FOLDER_MODE: u32 = 0o755;
/// azcopy's key: nanoseconds since 1970.
const TIME_KEY: &str = "modtime";

#[derive(Serialize, Deserialize)]
struct Record {
    format: u32,
    id: u128,
    /// As they were left. Once another program has changed one, the file's own is what counts.
    mode: u32,
    modified: SystemTime,
    details: Details,
}

fn is_folder(stat: &Stat) -> bool {
    FileType::from_raw_mode(stat.st_mode) == FileType::Directory
}

fn usual_mode(stat: &Stat) -> u32 {
    if is_folder(stat) { FOLDER_MODE } else { FILE_MODE }
}

fn modified(stat: &Stat) -> SystemTime {
    let seconds = Duration::from_secs(stat.st_mtime.unsigned_abs());
    let whole = if stat.st_mtime < 0 { SystemTime::UNIX_EPOCH - seconds } else { SystemTime::UNIX_EPOCH + seconds };
    whole + Duration::new(0, stat.st_mtime_nsec as u32)
}

fn xattr(file: &File, name: &[u8]) -> Option<Vec<u8>> {
    let mut value = Vec::with_capacity(MAX_XATTR);
    rustix::fs::fgetxattr(file, name, rustix::buffer::spare_capacity(&mut value)).ok()?;
    Some(value)
}

pub(super) fn read(stat: Stat, file: Option<File>, link_target: Option<Vec<u8>>) -> Found {
    let record = file.as_ref().and_then(|file| serde_json::from_slice::<Record>(&xattr(file, XATTR.as_bytes())?).ok());
    let record = record.filter(|record| record.format == FORMAT);
    let (mode, modified, id) = (stat.st_mode & 0o7777, modified(&stat), record.as_ref().map(|record| record.id));
    let (is_same_mode, is_same_time) =
        record.as_ref().map_or((false, false), |r| (r.mode == mode, r.modified == modified));
    let mut details = record.map(|record| record.details).unwrap_or_default();
    if link_target.is_some() {
        details.metadata.insert(SYMLINK_KEY.to_owned(), "true".to_owned());
    } else if !is_same_mode && mode == usual_mode(&stat) {
        details.metadata.remove(MODE_KEY);
    } else if !is_same_mode {
        details.metadata.insert(MODE_KEY.to_owned(), format!("{mode:04o}"));
    }
    if !is_same_time && !is_folder(&stat) {
        details.metadata.remove(TIME_KEY);
    }
    let (kind, size) =
        if is_folder(&stat) { (ObjectKind::Folder, 0) } else { (ObjectKind::Block, stat.st_size as u64) };
    // It lasts through a rename, and a folder's through changes to its entries.
    let facts = format!("{:?}", (stat.st_ino, size, mode, id, (!is_folder(&stat)).then_some(modified)));
    let version = format_compact!("{:016x}", twox_hash::XxHash3_64::oneshot(facts.as_bytes()));
    Found { object: Object { version, size, modified, kind, details: Arc::new(details) }, stat, id, file, link_target }
}

/// Other programs write in place, so bytes count only if the file is still as it was when opened.
pub(super) fn check_unwritten(file: &File, before: &Stat) -> Result<()> {
    let now = rustix::fs::fstat(file)?;
    if (now.st_size, modified(&now)) == (before.st_size, modified(before)) { Ok(()) } else { Err(changed()) }
}

/// `before` is what a file that is not new had.
pub(super) fn write(file: &File, change: &Change<'_>, before: Option<&Details>) -> Result<()> {
    let (stat, metadata) = (rustix::fs::fstat(file)?, &change.details.metadata);
    let is_new = |key| before.is_none_or(|before| before.metadata.get(key) != metadata.get(key));
    let wanted = metadata.get(MODE_KEY).and_then(|mode| u32::from_str_radix(mode, 8).ok()).unwrap_or(usual_mode(&stat));
    // Never set-user-id, and never closed to the daemon itself. The record has the mode as it was given.
    let own = if is_folder(&stat) { 0o700 } else { 0o400 };
    let mode = if is_new(MODE_KEY) { wanted & 0o1777 | own } else { stat.st_mode & 0o7777 };
    if is_new(TIME_KEY) && (before.is_none() || metadata.contains_key(TIME_KEY)) {
        rustix::fs::futimens(file, &times(change.details))?;
    }
    let details = Details { metadata: metadata.clone(), headers: change.details.headers.clone(), ..Details::default() };
    let record = Record { format: FORMAT, id: change.id, mode, modified: modified(&rustix::fs::fstat(file)?), details };
    let text = serde_json::to_vec(&record).expect("a record is plain data");
    // Setting an xattr takes permission to write.
    let is_protected = stat.st_mode & 0o200 == 0;
    if is_protected {
        rustix::fs::fchmod(file, Mode::from(stat.st_mode & 0o7777 | 0o200))?;
    }
    let stored = rustix::fs::fsetxattr(file, XATTR, &text, XattrFlags::empty());
    if is_protected || mode != stat.st_mode & 0o7777 {
        rustix::fs::fchmod(file, Mode::from(mode))?;
    }
    let needs_record =
        !record.details.headers.is_empty() || metadata.keys().any(|key| key != MODE_KEY && key != TIME_KEY);
    match stored {
        Err(Errno::OPNOTSUPP) if !needs_record => Ok(()),
        Err(Errno::OPNOTSUPP) => {
            Err(ErrorKind::Unsupported.because("its file system has no xattrs to keep metadata in"))
        }
        Err(Errno::TOOBIG | Errno::RANGE) => {
            Err(ErrorKind::TooLarge.because("its metadata is too much for its file system"))
        }
        stored => Ok(stored?),
    }
}

/// A symlink takes no xattrs, so only its time is kept.
pub(super) fn write_link(folder: &File, name: &str, details: &Details) -> Result<()> {
    Ok(rustix::fs::utimensat(folder, name, &times(details), AtFlags::SYMLINK_NOFOLLOW)?)
}

/// The time in the metadata, or else now, more finely than the kernel would stamp it.
fn times(details: &Details) -> Timestamps {
    let given = details.metadata.get(TIME_KEY).and_then(|time| time.parse::<i64>().ok());
    let nanoseconds = given.unwrap_or_else(|| jiff::Timestamp::now().as_nanosecond() as i64);
    Timestamps {
        last_access: Timespec { tv_sec: 0, tv_nsec: UTIME_OMIT },
        last_modification: Timespec {
            tv_sec: nanoseconds.div_euclid(1_000_000_000),
            tv_nsec: nanoseconds.rem_euclid(1_000_000_000),
        },
    }
}

/// Keeps a daemon that runs as root from filling someone's folder with its own files. For any other
/// daemon it mostly fails, and should.
pub(super) fn give_owner(file: &File, model: &File) {
    if let Ok(model) = rustix::fs::fstat(model) {
        let _ = rustix::fs::fchown(file, Some(Uid::from_raw(model.st_uid)), Some(Gid::from_raw(model.st_gid)));
    }
}

/// Carries over the owner, the ACL and other programs' xattrs.
pub(super) fn inherit(file: &File, old: &File) -> Result<()> {
    give_owner(file, old);
    let mut names = Vec::with_capacity(MAX_XATTR);
    let _ = rustix::fs::flistxattr(old, rustix::buffer::spare_capacity(&mut names));
    let is_kept =
        |name: &&[u8]| (name.starts_with(b"user.") && *name != XATTR.as_bytes()) || *name == b"system.posix_acl_access";
    for name in names.split(|byte| *byte == 0).filter(is_kept) {
        if let Some(value) = xattr(old, name) {
            rustix::fs::fsetxattr(file, name, &value, XattrFlags::empty())?;
        }
    }
    Ok(())
}
