//! What `/proc` says about the process behind a request.

use std::fs::{self, File};
use std::io::{self, Seek};
use std::mem::MaybeUninit;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::path::Path;

use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use rustix::fs::{AtFlags, Mode, OFlags, RawDir, open, statat};

use crate::host::device_at;

/// A process with more descriptors than this is not searched to the end.
const MOST_DESCRIPTORS: usize = 1024;
/// Nor is one that writes this many other files of the mount, as each of their closes would search again.
const MOST_OTHER_FILES: usize = 64;
const MOST_KEPT: usize = 8;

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
    static LAST: Mutex<Option<Descriptors>> = Mutex::new(None);
    let search = |mut descriptors: Descriptors| {
        let found = descriptors.has_writer(mount, ino).ok()?;
        *LAST.lock() = Some(descriptors);
        Some(found)
    };
    // What was kept fails once its process has gone, and another may have that number by now.
    let kept = LAST.lock().take_if(|kept| kept.pid == pid);
    kept.and_then(search).or_else(|| search(Descriptors::of(pid).ok()?)).unwrap_or(false)
}

/// One process's files in `/proc`. They are kept open, as opening them is most of a search and each read is live.
struct Descriptors {
    pid: u32,
    folder: File,
    infos: FxHashMap<u32, File>,
}

impl Descriptors {
    fn of(pid: u32) -> io::Result<Self> {
        Ok(Descriptors { pid, folder: File::open(format!("/proc/{pid}/fd"))?, infos: FxHashMap::default() })
    }

    fn has_writer(&mut self, mount: &MountId, ino: u64) -> io::Result<bool> {
        let Descriptors { pid, folder, infos } = self;
        folder.rewind()?;
        let (mut buffer, mut text) = ([MaybeUninit::uninit(); 4096], [0; 256]);
        let (mut names, mut seen, mut other_files) = (RawDir::new(&*folder, &mut buffer), 0, 0);
        while seen < MOST_DESCRIPTORS && other_files < MOST_OTHER_FILES {
            let Some(entry) = names.next().transpose()? else { break };
            seen += 1;
            let name = entry.file_name();
            let Some(number) = name.to_str().ok().and_then(|name| name.parse().ok()) else { continue };
            let info = infos.remove(&number).or_else(|| {
                // The mode of a link shows how its descriptor was opened.
                let link = statat(&*folder, name, AtFlags::SYMLINK_NOFOLLOW).ok()?;
                Mode::from_raw_mode(link.st_mode).contains(Mode::WUSR).then_some(())?;
                File::open(format!("/proc/{pid}/fdinfo/{number}")).ok()
            });
            let Some(info) = info else { continue };
            let written = info.read_at(&mut text, 0).ok().and_then(|len| written_file(&text[..len]));
            let Some((mount_id, its_ino)) = written else { continue };
            if infos.len() < MOST_KEPT {
                infos.insert(number, info);
            }
            if its_ino == ino && mount.is_known_as(mount_id, *pid) {
                return Ok(true);
            }
            other_files += usize::from(mount_id == mount.id);
        }
        Ok(false)
    }
}

/// The mount and the inode in a descriptor's `fdinfo`, if it is open for writing.
fn written_file(info: &[u8]) -> Option<(&str, u64)> {
    let info = str::from_utf8(info).ok()?;
    let flags = i32::from_str_radix(field(info, "flags")?, 8).ok()?;
    matches!(flags & libc::O_ACCMODE, libc::O_WRONLY | libc::O_RDWR).then_some(())?;
    Some((field(info, "mnt_id")?, field(info, "ino")?.parse().ok()?))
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
