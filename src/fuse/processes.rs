//! What `/proc` says about the process behind a request.

use std::cell::Cell;
use std::ffi::CStr;
use std::fs;
use std::io::{self, Read};
use std::mem::MaybeUninit;
use std::os::fd::AsRawFd;
use std::path::Path;

use rustix::fs::{AtFlags, Mode, OFlags, RawDir, open, statat};

use crate::host::device_at;

/// A process with more descriptors than this is not searched to the end.
const MOST_DESCRIPTORS: usize = 1024;
/// Nor is one that writes this many other files of the mount, as each of their closes would search again.
const MOST_OTHER_FILES: usize = 64;

/// A mount as `/proc` names it.
pub struct MountId {
    id: String,
    /// Unlike the id, this is the same through a bind mount and in a container.
    device: String,
}

impl MountId {
    /// It sends that mount no request.
    pub fn at(point: &Path) -> io::Result<Self> {
        let (opened, (major, minor)) = (open(point, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?, device_at(point)?);
        let info = fs::read_to_string(format!("/proc/self/fdinfo/{}", opened.as_raw_fd()))?;
        let id = field(&info, "mnt_id").ok_or_else(|| io::Error::other("the kernel does not show mount ids"))?;
        Ok(MountId { id: id.to_owned(), device: format!("{major}:{minor}") })
    }

    fn is_known_as(&self, id: &str, pid: u32) -> bool {
        let is_alias = |line: &[u8]| {
            let mut fields = line.split(|&byte| byte == b' ');
            fields.next() == Some(id.as_bytes()) && fields.nth(1) == Some(self.device.as_bytes())
        };
        id == self.id
            || fs::read(format!("/proc/{pid}/mountinfo"))
                .is_ok_and(|table| table.split(|&byte| byte == b'\n').any(is_alias))
    }
}

fn field<'a>(text: &'a str, name: &str) -> Option<&'a str> {
    text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':')).map(str::trim)
}

/// Whether a process has a descriptor that writes to this inode. False when that cannot be told.
///
/// The kernel sends a flush for every `close`, also of a duplicate and at a child's exit. Only this
/// tells the last one from the others. The links in `fd` must not be followed: on some kernels that
/// waits for a process in `exec`, which is waiting for this flush.
pub fn writes_to(pid: u32, mount: &MountId, ino: u64) -> bool {
    let Ok(folder) = open(format!("/proc/{pid}/fd"), OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty()) else {
        return false;
    };
    let other_files = Cell::new(0);
    let is_writer = |name: &CStr| {
        // The mode of a link shows how its descriptor was opened.
        let link = statat(&folder, Some(name).filter(|name| name.to_bytes()[0] != b'.')?, AtFlags::SYMLINK_NOFOLLOW);
        Mode::from_raw_mode(link.ok()?.st_mode).contains(Mode::WUSR).then_some(())?;
        let mut info = [0; 256];
        let path = format!("/proc/{pid}/fdinfo/{}", name.to_str().ok()?);
        let len = fs::File::open(path).ok()?.read(&mut info).ok()?;
        let info = str::from_utf8(&info[..len]).ok()?;
        other_files.update(|count| count + usize::from(field(info, "mnt_id") == Some(&mount.id)));
        Some(field(info, "ino")?.parse() == Ok(ino) && mount.is_known_as(field(info, "mnt_id")?, pid))
    };
    let mut buffer = [MaybeUninit::uninit(); 4096];
    let mut descriptors = RawDir::new(&folder, &mut buffer);
    let mut found = (0..MOST_DESCRIPTORS)
        .take_while(|_| other_files.get() < MOST_OTHER_FILES)
        .map_while(|_| Some(is_writer(descriptors.next()?.ok()?.file_name())));
    found.any(|writes| writes == Some(true))
}

/// Whether a process has been told to stop. Other signals, such as a runtime's timers, must not turn
/// a slow call into EINTR, which few programs expect of a file.
pub fn is_told_to_stop(pid: u32) -> bool {
    let stopping = [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT, libc::SIGKILL, libc::SIGTERM];
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default();
    let mask = |name| field(&status, name).and_then(|mask| u64::from_str_radix(mask, 16).ok()).unwrap_or(0);
    let pending = (mask("SigPnd") | mask("ShdPnd")) & !mask("SigBlk");
    stopping.iter().any(|signal| pending >> (signal - 1) & 1 == 1)
}
