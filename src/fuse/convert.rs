//! Between the kernel's values and the file system's.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use fuser::{
    Errno, FileAttr, FileType, Generation, INodeNo, Mode, OpenFlags, Owner, ReplyAttr, ReplyDirectoryPlus, ReplyEmpty,
    ReplyEntry, ReplyXattr, SetAttr, TimeOrNow,
};

use crate::error::{ErrorKind, Result};
use crate::vfs::{Changes, Creator, Entry, Kind, Listed, NAME_MAX, Opening, Stat, Time};

/// Programs size their buffers by this. Large writes are much quicker, but a large first read would
/// hide that a program wants only a header.
const BLOCK_WHEN_WRITING: u32 = 1 << 20;
const BLOCK: u32 = 4096;

pub fn name(name: &OsStr) -> Result<String> {
    match name.to_str() {
        _ if name.len() > NAME_MAX => Err(ErrorKind::NameTooLong.because("a name has at most 255 bytes")),
        Some(name) => Ok(name.to_owned()),
        None => Err(ErrorKind::Invalid.because(format!("{name:?} is not UTF-8, as a blob's name must be"))),
    }
}

/// Outside `user.` the answer is "unsupported" and not "absent", so that programs stop asking for each file.
pub fn xattr_name(name: &OsStr) -> Result<Vec<u8>> {
    let own = name.as_bytes().strip_prefix(b"user.").map(<[u8]>::to_vec);
    own.ok_or_else(|| ErrorKind::Unsupported.because("only user. attributes are kept"))
}

pub fn creator(owner: Owner, mode: Mode) -> Creator {
    Creator { uid: owner.uid, gid: owner.gid, mode: mode.bits() }
}

pub fn opening(flags: OpenFlags, pid: u32) -> Opening {
    let has = |flag| flags.0 & flag != 0;
    Opening {
        writes: has(libc::O_ACCMODE),
        reads_and_writes: has(libc::O_RDWR),
        truncates: has(libc::O_TRUNC),
        is_exclusive: has(libc::O_EXCL),
        pid,
    }
}

pub fn changes(asked: SetAttr, drop_privileges: bool) -> Changes {
    let time = |time| if let TimeOrNow::SpecificTime(time) = time { Time::At(time) } else { Time::Now };
    let (mode, atime, mtime) = (asked.mode.map(|mode| mode.bits()), asked.atime.map(time), asked.mtime.map(time));
    Changes { mode, uid: asked.uid, gid: asked.gid, size: asked.size, atime, mtime, drop_privileges }
}

pub fn file_type(kind: Kind) -> FileType {
    match kind {
        Kind::File => FileType::RegularFile,
        Kind::Folder => FileType::Directory,
        Kind::Symlink => FileType::Symlink,
    }
}

pub fn attr(stat: &Stat) -> FileAttr {
    FileAttr {
        ino: INodeNo(stat.ino),
        size: stat.size,
        blocks: stat.size.div_ceil(512),
        atime: stat.atime,
        mtime: stat.mtime,
        ctime: stat.ctime,
        crtime: stat.ctime,
        kind: file_type(stat.kind),
        perm: stat.mode,
        nlink: stat.links,
        uid: stat.uid,
        gid: stat.gid,
        rdev: 0,
        blksize: if stat.is_being_written { BLOCK_WHEN_WRITING } else { BLOCK },
        flags: 0,
    }
}

pub fn empty(reply: ReplyEmpty) -> impl FnOnce(Result<(), Errno>) {
    |outcome| match outcome {
        Ok(()) => reply.ok(),
        Err(errno) => reply.error(errno),
    }
}

pub fn attributes(reply: ReplyAttr) -> impl FnOnce(Result<Entry, Errno>) {
    |outcome| match outcome {
        Ok(entry) => reply.attr(&entry.stat_lasts, &attr(&entry.stat)),
        Err(errno) => reply.error(errno),
    }
}

pub fn entry(reply: ReplyEntry) -> impl FnOnce(Result<Entry, Errno>) {
    |outcome| match outcome {
        Ok(entry) => reply.entry_with_ttls(&entry.stat_lasts, &entry.name_lasts, &attr(&entry.stat), Generation(0)),
        Err(errno) => reply.error(errno),
    }
}

/// Whether the reply was too full for it.
pub fn listed(reply: &mut ReplyDirectoryPlus, name: &str, listed: Listed, next: u64) -> bool {
    match listed {
        Listed::Whole(entry) => {
            reply.add_with_ttls(next, name, &entry.stat_lasts, &entry.name_lasts, &attr(&entry.stat), Generation(0))
        }
        Listed::Bare(ino, kind) => reply.add_without_attr(INodeNo(ino), next, file_type(kind), name),
    }
}

/// A caller asks for the size first, with no room.
pub fn xattr(reply: ReplyXattr, room: u32) -> impl FnOnce(Result<Vec<u8>, Errno>) {
    move |outcome| match outcome {
        Ok(value) if room == 0 => reply.size(value.len() as u32),
        Ok(value) if value.len() <= room as usize => reply.data(&value),
        Ok(_) => reply.error(Errno::ERANGE),
        Err(errno) => reply.error(errno),
    }
}
