//! The one error type of the data path, from a store up to the kernel.

use std::time::SystemTime;
use std::{fmt, io};

use rustix::io::Errno;
use serde::{Deserialize, Serialize};

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, by meaning. `fuse::errno` maps each to an errno.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ErrorKind {
    NotFound,
    /// The name was expected to be free.
    AlreadyExists,
    /// The version that the work began from has been replaced or deleted.
    Changed,
    NotEmpty,
    NotAFolder,
    IsAFolder,
    /// The credential is wrong, has expired or lacks the permission.
    Denied,
    /// A lease or a pending copy holds the blob.
    Busy,
    /// No credential could do this: write-once blobs, blobs with snapshots, the wrong type of blob.
    NotPermitted,
    ReadOnly,
    Archived,
    /// Staged or reused blocks are gone or unusable, and the upload must start again.
    BlocksLost,
    Invalid,
    NameTooLong,
    TooLarge,
    NoSpace,
    NoAttribute,
    Unsupported,
    /// The service stayed out of reach or overloaded through every retry. Trying later may work.
    Unavailable,
    Other,
}

/// A kind and a message for people, which names the cause and the fix and never holds a secret.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Error {
    pub kind: ErrorKind,
    pub message: String,
}

/// An error that a mount remembers for `lakemount status`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Incident {
    pub unix_time: f64,
    pub operation: String,
    /// Below the mount point.
    pub path: String,
    pub message: String,
}

impl Incident {
    pub fn now(operation: &str, path: &str, error: &Error) -> Self {
        let unix_time = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64();
        Incident { unix_time, operation: operation.into(), path: path.into(), message: error.to_string() }
    }
}

impl ErrorKind {
    pub fn because(self, message: impl Into<String>) -> Error {
        Error { kind: self, message: message.into() }
    }
}

impl Error {
    /// This error, unless it is of a kind that the caller can live with.
    pub fn unless(self, harmless: ErrorKind) -> Result<()> {
        if self.kind == harmless { Ok(()) } else { Err(self) }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        let kind = match error.kind() {
            io::ErrorKind::NotFound => ErrorKind::NotFound,
            io::ErrorKind::AlreadyExists => ErrorKind::AlreadyExists,
            io::ErrorKind::DirectoryNotEmpty => ErrorKind::NotEmpty,
            io::ErrorKind::NotADirectory => ErrorKind::NotAFolder,
            io::ErrorKind::IsADirectory => ErrorKind::IsAFolder,
            io::ErrorKind::PermissionDenied => ErrorKind::Denied,
            io::ErrorKind::ReadOnlyFilesystem => ErrorKind::ReadOnly,
            io::ErrorKind::InvalidFilename => ErrorKind::NameTooLong,
            io::ErrorKind::FileTooLarge => ErrorKind::TooLarge,
            io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => ErrorKind::NoSpace,
            _ => ErrorKind::Other,
        };
        kind.because(error.to_string())
    }
}

impl From<Errno> for Error {
    fn from(errno: Errno) -> Error {
        let error = Error::from(io::Error::from(errno));
        match errno {
            Errno::INVAL => ErrorKind::Invalid.because(error.message),
            Errno::OPNOTSUPP | Errno::XDEV => ErrorKind::Unsupported.because(error.message),
            _ => error,
        }
    }
}
