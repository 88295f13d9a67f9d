//! What the kernel knows about mount points: what is mounted, who holds it, and what may be written.

use std::ffi::OsString;
use std::fs::{self, File, Permissions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};
use nix::errno::Errno;
use nix::mount::{MntFlags, MsFlags, mount, umount2};

use crate::host::device_at;

pub const FILESYSTEM: &str = "fuse.lakemount";
const PLACEHOLDER: &str = "lakemount-placeholder";
const FS_IMMUTABLE_FL: libc::c_int = 0x10;

pub struct KernelMount {
    pub source: String,
    pub path: PathBuf,
    pub filesystem: String,
}

pub fn mounts() -> Result<Vec<KernelMount>> {
    let table = fs::read("/proc/self/mounts").context("cannot read /proc/self/mounts; is /proc mounted?")?;
    let mount = |line: &[u8]| {
        let mut fields = line.split(|byte| *byte == b' ').map(unescape);
        let text = |field: OsString| field.to_string_lossy().into_owned();
        Some(KernelMount {
            source: text(fields.next()?),
            path: fields.next()?.into(),
            filesystem: text(fields.next()?),
        })
    };
    Ok(table.split(|byte| *byte == b'\n').filter_map(mount).collect())
}

/// The kernel writes a space as `\040`, and likewise tab, newline and backslash.
fn unescape(field: &[u8]) -> OsString {
    let mut parts = field.split(|byte| *byte == b'\\');
    let mut bytes = parts.next().unwrap_or_default().to_vec();
    for (digits, rest) in parts.filter_map(|part| part.split_at_checked(3)) {
        bytes.push(digits.iter().fold(0, |byte, digit| byte << 3 | digit & 7));
        bytes.extend(rest);
    }
    OsString::from_vec(bytes)
}

impl KernelMount {
    pub fn is_lakemount(&self) -> bool {
        self.filesystem == FILESYSTEM
    }

    /// Left behind by a daemon that was killed.
    pub fn is_dead(&self) -> bool {
        self.is_lakemount()
            && matches!(nix::sys::statfs::statfs(&self.path), Err(Errno::ENOTCONN | Errno::ECONNABORTED))
    }

    pub fn is_placeholder(&self) -> bool {
        self.source == PLACEHOLDER
    }

    /// A user can do this only through `/sys`, which a container may lack.
    pub fn abort(&self) {
        let through_sys = |(_, minor)| fs::write(format!("/sys/fs/fuse/connections/{minor}/abort"), "1");
        if device_at(&self.path).and_then(through_sys).is_err() {
            let _ = umount2(&self.path, MntFlags::MNT_FORCE | MntFlags::MNT_DETACH | MntFlags::UMOUNT_NOFOLLOW);
        }
    }

    pub fn detach(&self) -> Result<()> {
        if umount2(&self.path, MntFlags::MNT_DETACH | MntFlags::UMOUNT_NOFOLLOW).is_err() {
            let helper = |name| Command::new(name).args(["-u", "-z", "--"]).arg(&self.path).output();
            let done = helper("fusermount3").or_else(|_| helper("fusermount")).context("cannot run fusermount3")?;
            ensure!(done.status.success(), "{}", String::from_utf8_lossy(&done.stderr).trim());
        }
        Ok(())
    }
}

/// Covers a folder with an empty read-only one, for where root cannot set the immutable flag, as in a container.
pub fn mount_placeholder(path: &Path) -> io::Result<()> {
    Ok(mount(Some(PLACEHOLDER), path, Some("tmpfs"), MsFlags::MS_RDONLY, Some("size=4k,mode=555"))?)
}

pub fn check_fuse() -> Result<()> {
    let Err(error) = File::options().read(true).write(true).open("/dev/fuse") else { return Ok(()) };
    match error.kind() {
        io::ErrorKind::NotFound => {
            bail!(
                "/dev/fuse is missing; run `modprobe fuse`, or give a container `--device /dev/fuse --cap-add SYS_ADMIN`"
            )
        }
        io::ErrorKind::PermissionDenied => {
            bail!(
                "this user may not open /dev/fuse; use sudo, or have root give it the usual mode with `chmod 666 /dev/fuse`"
            )
        }
        _ => bail!("cannot open /dev/fuse ({error}); run `modprobe fuse`"),
    }
}

/// The processes, as `name (pid N)`, that have a file, a mapping or their working folder under `folder`.
/// Without `has_handles` it can only be the last, which spares a look at every descriptor on the machine.
pub fn holders(folder: &Path, has_handles: bool) -> Vec<String> {
    let namespace = fs::read_link("/proc/self/ns/mnt").ok();
    let inside = |link: PathBuf| fs::read_link(link).is_ok_and(|target| target.starts_with(folder));
    let mapped = format!(" {}/", folder.display());
    let holder = |entry: fs::DirEntry| {
        let (pid, process) = (entry.file_name().to_str()?.parse::<u32>().ok()?, entry.path());
        // In another namespace the same path is another place.
        let holds = fs::read_link(process.join("ns/mnt")).ok() == namespace
            && (inside(process.join("cwd"))
                || has_handles
                    && (fs::read_dir(process.join("fd")).ok()?.flatten().any(|fd| inside(fd.path()))
                        || String::from_utf8_lossy(&fs::read(process.join("maps")).ok()?).contains(&mapped)));
        let name = (holds && pid != std::process::id()).then(|| fs::read_to_string(process.join("comm")))?.ok()?;
        Some(format!("{} (pid {pid})", name.trim_end()))
    };
    fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(holder).collect()
}

/// A local folder that can be made to refuse writes. It stays in reach after a mount has covered it.
pub struct Folder(File);

impl Folder {
    pub fn open(path: &Path) -> io::Result<Self> {
        File::options().read(true).custom_flags(libc::O_DIRECTORY | libc::O_NOFOLLOW).open(path).map(Self)
    }

    /// The mode stops users. Only the immutable flag stops root, so the result says whether that was set.
    pub fn seal(&self) -> io::Result<()> {
        self.change_mode(|mode| mode & !0o222);
        self.set_immutable(true)
    }

    /// Failures show in the write that follows.
    pub fn unseal(&self) {
        let _ = self.set_immutable(false);
        self.change_mode(|mode| mode | 0o200);
    }

    fn change_mode(&self, change: impl Fn(u32) -> u32) {
        let mode = self.0.metadata().map(|metadata| change(metadata.permissions().mode()));
        let _ = mode.and_then(|mode| self.0.set_permissions(Permissions::from_mode(mode)));
    }

    fn set_immutable(&self, immutable: bool) -> io::Result<()> {
        if !nix::unistd::geteuid().is_root() {
            return Ok(());
        }
        let mut flags: libc::c_int = 0;
        // SAFETY: both calls take a pointer to one int, on a descriptor that `self` keeps open.
        unsafe {
            Errno::result(libc::ioctl(self.0.as_raw_fd(), libc::FS_IOC_GETFLAGS, &raw mut flags))?;
            flags = if immutable { flags | FS_IMMUTABLE_FL } else { flags & !FS_IMMUTABLE_FL };
            Errno::result(libc::ioctl(self.0.as_raw_fd(), libc::FS_IOC_SETFLAGS, &raw const flags))?;
        }
        Ok(())
    }
}
