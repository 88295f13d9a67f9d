//! The one place where errors become errnos, and where the unexpected ones are logged.

use std::ffi::OsStr;

use compact_str::CompactString;
use fuser::{Errno, INodeNo};

use crate::error::{Error, ErrorKind};
use crate::vfs::Vfs;

/// What a request does, and to which node or to which name in it.
pub struct Call {
    operation: &'static str,
    ino: INodeNo,
    name: CompactString,
}

pub fn on(operation: &'static str, ino: INodeNo) -> Call {
    Call { operation, ino, name: CompactString::default() }
}

pub fn at(operation: &'static str, parent: INodeNo, name: &OsStr) -> Call {
    Call { operation, ino: parent, name: name.to_string_lossy().into() }
}

pub fn errno(vfs: &Vfs, Call { operation, ino, name }: Call, error: &Error) -> Errno {
    use ErrorKind::*;
    let (errno, is_routine) = match error.kind {
        NotFound => (Errno::ENOENT, true),
        AlreadyExists => (Errno::EEXIST, true),
        NotEmpty => (Errno::ENOTEMPTY, true),
        NotAFolder => (Errno::ENOTDIR, true),
        IsAFolder => (Errno::EISDIR, true),
        NoAttribute => (Errno::ENODATA, true),
        Unsupported => (Errno::EOPNOTSUPP, true),
        ReadOnly => (Errno::EROFS, true),
        NameTooLong => (Errno::ENAMETOOLONG, true),
        // At these it is how the kernel is sent to the new version.
        Changed => (Errno::ESTALE, matches!(operation, "open" | "readlink")),
        Denied => (Errno::EACCES, false),
        Busy => (Errno::EBUSY, false),
        NotPermitted => (Errno::EPERM, false),
        Invalid => (Errno::EINVAL, false),
        TooLarge => (Errno::EFBIG, false),
        NoSpace => (Errno::ENOSPC, false),
        Archived | BlocksLost | Unavailable | Other => (Errno::EIO, false),
    };
    let (mount, path) = (&vfs.options.name, || vfs.last_path(ino.0, &name));
    if is_routine {
        tracing::debug!(mount, operation, path = path(), %error);
    } else {
        let path = path();
        tracing::warn!(mount, operation, path, %error, "a call failed");
        vfs.note_failure(operation, &path, error);
    }
    errno
}
