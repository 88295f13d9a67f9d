//! This machine's own resources: memory for blob data, room on its disks, and what its kernel allows.

mod buffer;
pub mod direct;

use std::io;
use std::path::Path;

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use rustix::fs::{AtFlags, CWD, StatxFlags, statx};

pub use buffer::{Buffer, limit_idle_memory, release_idle_memory};

pub const KIB: u64 = 1 << 10;
pub const MIB: u64 = 1 << 20;
pub const GIB: u64 = 1 << 30;

#[derive(Clone, Copy)]
pub struct DiskSpace {
    pub free: u64,
    pub total: u64,
}

impl DiskSpace {
    /// What the journal leaves free: a tenth of the disk, or 1 GiB if that is less.
    pub fn reserve(self) -> u64 {
        GIB.min(self.total / 10)
    }
}

pub fn disk_space(folder: &Path) -> io::Result<DiskSpace> {
    let disk = nix::sys::statvfs::statvfs(folder)?;
    Ok(DiskSpace { free: disk.blocks_available() * disk.fragment_size(), total: disk.blocks() * disk.fragment_size() })
}

/// The major and minor number of the file system at `path`, which is sent no request.
pub fn device_at(path: &Path) -> io::Result<(u32, u32)> {
    let stat = statx(CWD, path, AtFlags::STATX_DONT_SYNC, StatxFlags::empty())?;
    Ok((stat.stx_dev_major, stat.stx_dev_minor))
}

pub fn is_kernel_at_least(wanted: [u32; 2]) -> bool {
    let release = std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
    release.split(['.', '-']).map_while(|number| number.trim().parse::<u32>().ok()).ge(wanted)
}

/// Each request in flight has a connection.
pub fn allow_many_descriptors() {
    if let Ok((_, most)) = getrlimit(Resource::RLIMIT_NOFILE) {
        let _ = setrlimit(Resource::RLIMIT_NOFILE, most, most);
    }
}

pub fn machine_memory() -> u64 {
    nix::sys::sysinfo::sysinfo().map_or(u64::MAX, |machine| machine.ram_total())
}

/// A collision-proof name for text that others choose, such as a blob's address.
pub fn digest(text: &[&str]) -> u128 {
    let mut context = ring::digest::Context::new(&ring::digest::SHA256);
    text.iter().for_each(|part| context.update(part.as_bytes()));
    u128::from_be_bytes(*context.finish().as_ref().first_chunk().expect("SHA-256 has 32 bytes"))
}

/// Runs `work` as a task, so that it may have a core to itself. Dropping the result stops it.
pub async fn apart<T: Send + 'static>(work: impl Future<Output = T> + Send + 'static) -> T {
    let mut task = tokio::task::JoinSet::new();
    task.spawn(work);
    match task.join_next().await {
        Some(Ok(outcome)) => outcome,
        Some(Err(error)) if error.is_panic() => std::panic::resume_unwind(error.into_panic()),
        // The runtime is shutting down, and drops the caller next.
        _ => std::future::pending().await,
    }
}
