//! What `/proc` says about the process behind a request.

use std::ffi::CStr;
use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::path::Path;
use std::{fs, io};

use rustix::fs::{AtFlags, CWD, Mode, OFlags, RawDir, Statx, StatxFlags, open, statx};

/// A process with more descriptors than this is not searched to the end.
const MOST_DESCRIPTORS: usize = 1024;

/// Unlike a mount's id, it is the same through a bind mount and in a container.
#[derive(Clone, Copy, PartialEq)]
pub struct Device(u32, u32);

impl Device {
    pub fn at(point: &Path) -> io::Result<Self> {
        Ok(Device::of(&cached_stat(CWD, point)?))
    }

    fn of(stat: &Statx) -> Self {
        Device(stat.stx_dev_major, stat.stx_dev_minor)
    }
}

/// What the kernel knows without asking any file system, which might be this one or a dead one.
fn cached_stat(folder: impl AsFd, path: impl rustix::path::Arg) -> io::Result<Statx> {
    Ok(statx(folder, path, AtFlags::STATX_DONT_SYNC | AtFlags::NO_AUTOMOUNT, StatxFlags::INO)?)
}

fn field<'a>(text: &'a str, name: &str) -> Option<&'a str> {
    text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':')).map(str::trim)
}

/// Whether a process has a descriptor that writes to this inode. False when that cannot be told.
///
/// The kernel sends a flush for every `close`, also of a duplicate and at a child's exit. Only this
/// tells the last one from the others.
pub fn writes_to(pid: u32, device: Device, ino: u64) -> bool {
    let Ok(folder) = open(format!("/proc/{pid}/fd"), OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty()) else {
        return false;
    };
    let is_writer = |name: &CStr| {
        // The mode of the link itself shows how the descriptor was opened.
        let link = || statx(&folder, name, AtFlags::SYMLINK_NOFOLLOW, StatxFlags::MODE);
        name.to_bytes()[0] != b'.'
            && cached_stat(&folder, name).is_ok_and(|file| Device::of(&file) == device && file.stx_ino == ino)
            && link().is_ok_and(|link| Mode::from_raw_mode(link.stx_mode.into()).contains(Mode::WUSR))
    };
    let mut buffer = [MaybeUninit::uninit(); 4096];
    let mut descriptors = RawDir::new(&folder, &mut buffer);
    (0..MOST_DESCRIPTORS).map_while(|_| Some(is_writer(descriptors.next()?.ok()?.file_name()))).any(|writes| writes)
}

/// Whether a process has been told to stop. Other signals, such as a runtime's timers, must not turn
/// a slow call into EINTR, which few programs expect of a file.
pub fn is_told_to_stop(pid: u32) -> bool {
    let stopping = [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT, libc::SIGKILL, libc::SIGTERM];
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default();
    let pending =
        ["SigPnd", "ShdPnd"].into_iter().filter_map(|name| u64::from_str_radix(field(&status, name)?, 16).ok());
    pending.into_iter().any(|mask| stopping.iter().any(|signal| mask >> (signal - 1) & 1 == 1))
}
