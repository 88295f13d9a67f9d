//! Each kernel request as a call on the file system.

use std::ffi::OsStr;
use std::io::{self, IoSlice};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::{Arc, OnceLock};

use fuser::*;

use super::convert::{self, attr};
use super::dispatch::Dispatcher;
use super::errno::{at, errno, on};
use super::processes::{MountId, writes_to};
use super::spin::Spinner;
use crate::error::{ErrorKind, Result};
use crate::host::is_kernel_at_least;
use crate::vfs::{Entry, HandleId, Listed, NAME_MAX, Opening, Route, Vfs, XattrMode};

/// What `statfs` reports as free: a container has no size, and installers refuse a small one.
const FREE_BLOCKS: u64 = (1 << 50) / 4096;
const FREE_INODES: u64 = 1 << 31;
/// One `copy_file_range` has to report its length in 32 bits on older kernels.
const LONGEST_COPY: u64 = 1 << 30;

pub struct Adapter {
    vfs: Arc<Vfs>,
    dispatcher: Dispatcher,
    mount_id: Arc<OnceLock<MountId>>,
    /// Whether a write that goes past the page cache also drops the pages that it outdates.
    has_coherent_direct_io: bool,
}

impl Adapter {
    pub fn new(
        vfs: Arc<Vfs>,
        runtime: tokio::runtime::Handle,
        mount_id: Arc<OnceLock<MountId>>,
        spinner: Arc<Spinner>,
    ) -> Self {
        Adapter {
            dispatcher: Dispatcher::new(runtime, vfs.clone(), spinner),
            vfs,
            mount_id,
            has_coherent_direct_io: false,
        }
    }

    fn open_flags(&self, flags: OpenFlags, writes: bool) -> FopenFlags {
        // An inode's pages only ever hold one outside version, so they stay good.
        let mut open = FopenFlags::FOPEN_KEEP_CACHE;
        open.set(FopenFlags::FOPEN_NOFLUSH, !writes);
        open.set(FopenFlags::FOPEN_DIRECT_IO, self.goes_past_pages(flags));
        open
    }

    fn goes_past_pages(&self, flags: OpenFlags) -> bool {
        flags.acc_mode() == OpenAccMode::O_WRONLY && self.has_coherent_direct_io
    }

    fn create_file(
        &self,
        req: &Request,
        parent: INodeNo,
        name: Option<&OsStr>,
        creator: crate::vfs::Creator,
        flags: OpenFlags,
        reply: ReplyCreate,
    ) {
        let call = at("create", parent, name.unwrap_or_default());
        let (vfs, name) = (self.vfs.clone(), name.map(convert::name).transpose());
        let (opening, open) = (convert::opening(flags, req.pid()), self.open_flags(flags, true));
        let work = async move { vfs.create(parent.0, name?.as_deref(), creator, opening).await };
        self.dispatcher.run(call, work, move |outcome: Result<(Entry, HandleId), _>| match outcome {
            Ok((new, id)) => reply.created_with_ttls(
                &new.stat_lasts,
                &new.name_lasts,
                &attr(&new.stat),
                Generation(0),
                FileHandle(id),
                open,
            ),
            Err(errno) => reply.error(errno),
        });
    }
}

impl Filesystem for Adapter {
    fn init(&mut self, _req: &Request, config: &mut KernelConfig) -> io::Result<()> {
        // The kernel's writeback cache stays off: with it, the kernel keeps a size of its own.
        for wanted in [
            InitFlags::FUSE_ATOMIC_O_TRUNC,
            InitFlags::FUSE_DO_READDIRPLUS,
            InitFlags::FUSE_PARALLEL_DIROPS,
            InitFlags::FUSE_CACHE_SYMLINKS,
            InitFlags::FUSE_HANDLE_KILLPRIV_V2,
        ] {
            // An older kernel lacks some, and everything works without them.
            let _ = config.add_capabilities(wanted);
        }
        // No flag tells this: earlier kernels drop the pages only before the write, and a reader can bring them back.
        self.has_coherent_direct_io =
            is_kernel_at_least([6, 19]) && config.add_capabilities(InitFlags::FUSE_DIRECT_IO_ALLOW_MMAP).is_ok();
        // Direct writes would otherwise arrive out of order.
        config.remove_capabilities(InitFlags::FUSE_ASYNC_DIO);
        let _ = config.set_max_write(1 << 20);
        let _ = config.set_max_background(256);
        Ok(())
    }

    fn interrupt(&self, _req: &Request, request_id: RequestId) -> Result<(), Errno> {
        self.dispatcher.interrupt(request_id)
    }

    fn lookup(&self, req: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        let call = at("lookup", parent, name);
        let (vfs, name, pid) = (self.vfs.clone(), convert::name(name), req.pid());
        let work = async move {
            match name {
                Err(error) if error.kind == ErrorKind::Invalid => Err(ErrorKind::NotFound.because(error.message)),
                name => vfs.lookup(parent.0, &name?, pid).await,
            }
        };
        self.dispatcher.run_interruptibly(req, call, work, convert::entry(reply));
    }

    fn forget(&self, _req: &Request, ino: INodeNo, nlookup: u64) {
        self.vfs.forget_inode(ino.0, nlookup);
    }

    fn getattr(&self, req: &Request, ino: INodeNo, _fh: Option<FileHandle>, reply: ReplyAttr) {
        let vfs = self.vfs.clone();
        self.dispatcher.run_interruptibly(
            req,
            on("stat", ino),
            async move { vfs.get_attributes(ino.0).await },
            convert::attributes(reply),
        );
    }

    fn setattr(
        &self,
        _req: &Request,
        ino: INodeNo,
        changes: SetAttr,
        fh: Option<FileHandle>,
        kill_suid_gid: bool,
        reply: ReplyAttr,
    ) {
        let (vfs, changes) = (self.vfs.clone(), convert::changes(changes, kill_suid_gid));
        let work = async move { vfs.set_attributes(ino.0, fh.map(|fh| fh.0), changes).await };
        self.dispatcher.run(on("setattr", ino), work, convert::attributes(reply));
    }

    fn readlink(&self, req: &Request, ino: INodeNo, reply: ReplyData) {
        let (vfs, pid) = (self.vfs.clone(), req.pid());
        let work = async move { vfs.attempt(pid, ino.0, vfs.read_link(ino.0)).await };
        self.dispatcher.run(on("readlink", ino), work, |outcome| match outcome {
            Ok(target) => reply.data(&target),
            Err(errno) => reply.error(errno),
        });
    }

    fn mknod(
        &self,
        _req: &Request,
        parent: INodeNo,
        name: &OsStr,
        kind: FileType,
        mode: Mode,
        _umask: Mode,
        _rdev: u32,
        owner: Owner,
        _labels: &[SecurityContext<'_>],
        reply: ReplyEntry,
    ) {
        let call = at("mknod", parent, name);
        let (vfs, name) = (self.vfs.clone(), convert::name(name));
        let work = async move {
            match kind {
                FileType::RegularFile => vfs.make_node(parent.0, &name?, None, convert::creator(owner, mode)).await,
                _ => Err(ErrorKind::NotPermitted.because("a blob cannot be a pipe, a socket or a device")),
            }
        };
        self.dispatcher.run(call, work, convert::entry(reply));
    }

    fn mkdir(
        &self,
        _req: &Request,
        parent: INodeNo,
        name: &OsStr,
        mode: Mode,
        _umask: Mode,
        owner: Owner,
        _labels: &[SecurityContext<'_>],
        reply: ReplyEntry,
    ) {
        let call = at("mkdir", parent, name);
        let (vfs, name) = (self.vfs.clone(), convert::name(name));
        let work = async move { vfs.make_folder(parent.0, &name?, convert::creator(owner, mode)).await };
        self.dispatcher.run(call, work, convert::entry(reply));
    }

    fn unlink(&self, _req: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        let call = at("unlink", parent, name);
        let (vfs, name) = (self.vfs.clone(), convert::name(name));
        self.dispatcher.run(call, async move { vfs.unlink(parent.0, &name?).await }, convert::empty(reply));
    }

    fn rmdir(&self, _req: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        let call = at("rmdir", parent, name);
        let (vfs, name) = (self.vfs.clone(), convert::name(name));
        self.dispatcher.run(call, async move { vfs.remove_folder(parent.0, &name?).await }, convert::empty(reply));
    }

    fn symlink(
        &self,
        _req: &Request,
        parent: INodeNo,
        name: &OsStr,
        target: &Path,
        owner: Owner,
        _labels: &[SecurityContext<'_>],
        reply: ReplyEntry,
    ) {
        let call = at("symlink", parent, name);
        let (vfs, name, target) = (self.vfs.clone(), convert::name(name), target.as_os_str().as_bytes().to_vec());
        let work =
            async move { vfs.make_node(parent.0, &name?, Some(&target), convert::creator(owner, Mode::empty())).await };
        self.dispatcher.run(call, work, convert::entry(reply));
    }

    fn rename(
        &self,
        _req: &Request,
        parent: INodeNo,
        name: &OsStr,
        new_parent: INodeNo,
        new_name: &OsStr,
        flags: RenameFlags,
        _owner: Option<Owner>,
        reply: ReplyEmpty,
    ) {
        let call = at("rename", parent, name);
        if !RenameFlags::RENAME_NOREPLACE.contains(flags) {
            return reply.error(Errno::EINVAL);
        }
        let (vfs, name, new_name) = (self.vfs.clone(), convert::name(name), convert::name(new_name));
        let work = async move { vfs.rename((parent.0, &name?), (new_parent.0, &new_name?), !flags.is_empty()).await };
        self.dispatcher.run(call, work, convert::empty(reply));
    }

    fn link(&self, _req: &Request, ino: INodeNo, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        let call = at("link", parent, name);
        let (vfs, name) = (self.vfs.clone(), convert::name(name));
        self.dispatcher.run(call, async move { vfs.link(ino.0, parent.0, &name?).await }, convert::entry(reply));
    }

    fn open(&self, req: &Request, ino: INodeNo, flags: OpenFlags, kill_suid_gid: bool, reply: ReplyOpen) {
        let (vfs, opening): (_, Opening) = (self.vfs.clone(), convert::opening(flags, req.pid()));
        let open = self.open_flags(flags, opening.writes);
        let work = async move {
            if kill_suid_gid {
                vfs.drop_privileges(ino.0).await?;
            }
            vfs.attempt(opening.pid, ino.0, vfs.open_file(ino.0, opening)).await
        };
        self.dispatcher.run_interruptibly(req, on("open", ino), work, move |outcome| match outcome {
            Ok(id) => reply.opened(FileHandle(id), open),
            Err(errno) => reply.error(errno),
        });
    }

    fn create(
        &self,
        req: &Request,
        parent: INodeNo,
        name: &OsStr,
        mode: Mode,
        _umask: Mode,
        flags: OpenFlags,
        _kill_suid_gid: bool,
        owner: Owner,
        _labels: &[SecurityContext<'_>],
        reply: ReplyCreate,
    ) {
        self.create_file(req, parent, Some(name), convert::creator(owner, mode), flags, reply);
    }

    fn tmpfile(
        &self,
        req: &Request,
        parent: INodeNo,
        mode: Mode,
        _umask: Mode,
        flags: OpenFlags,
        _kill_suid_gid: bool,
        owner: Owner,
        _labels: &[SecurityContext<'_>],
        reply: ReplyCreate,
    ) {
        self.create_file(req, parent, None, convert::creator(owner, mode), flags, reply);
    }

    fn read(
        &self,
        req: &Request,
        ino: INodeNo,
        fh: FileHandle,
        offset: u64,
        size: u32,
        _flags: OpenFlags,
        _owner: Option<LockOwner>,
        reply: ReplyData,
    ) {
        let vfs = self.vfs.clone();
        let work = async move { vfs.read(fh.0, offset..offset + u64::from(size)).await };
        self.dispatcher.run_interruptibly(req, on("read", ino), work, |outcome| match outcome {
            Ok(parts) => reply.data_vectored(&parts.iter().map(|part| IoSlice::new(part)).collect::<Vec<_>>()),
            Err(errno) => reply.error(errno),
        });
    }

    fn write(
        &self,
        _req: &Request,
        ino: INodeNo,
        fh: FileHandle,
        offset: u64,
        data: &[u8],
        how: WriteFlags,
        flags: OpenFlags,
        _owner: Option<LockOwner>,
        reply: ReplyWrite,
    ) {
        let len = data.len() as u32;
        let answer = move |outcome| match outcome {
            Ok(()) => reply.written(len),
            Err(errno) => reply.error(errno),
        };
        let route = match how.contains(WriteFlags::FUSE_WRITE_CACHE) {
            true => Route::FromMapping,
            false if self.goes_past_pages(flags) => Route::PastPages,
            false => Route::ThroughPages,
        };
        let drops_privileges = how.contains(WriteFlags::FUSE_WRITE_KILL_SUIDGID) && self.vfs.has_privileges(ino.0);
        if !drops_privileges && self.vfs.has_room(len.into()) {
            let _runtime = self.dispatcher.runtime.enter();
            answer(
                self.vfs.write(fh.0, offset, data, route).map_err(|error| errno(&self.vfs, on("write", ino), &error)),
            );
            return self.dispatcher.spinner.after_reply(len);
        }
        let (vfs, data) = (self.vfs.clone(), data.to_vec());
        let work = async move {
            vfs.make_room(fh.0, len.into()).await?;
            vfs.write(fh.0, offset, &data, route)?;
            if drops_privileges { vfs.drop_privileges(ino.0).await } else { Ok(()) }
        };
        self.dispatcher.run(on("write", ino), work, answer);
    }

    fn flush(&self, req: &Request, ino: INodeNo, fh: FileHandle, _owner: LockOwner, reply: ReplyEmpty) {
        let (vfs, mount_id, caller) = (self.vfs.clone(), self.mount_id.clone(), req.pid());
        let is_still_open = move |opener| {
            mount_id.get().is_some_and(|mount| {
                writes_to(opener, mount, ino.0) || (caller != opener && writes_to(caller, mount, ino.0))
            })
        };
        self.dispatcher.run(
            on("close", ino),
            async move { vfs.flush(fh.0, is_still_open).await },
            convert::empty(reply),
        );
    }

    fn release(
        &self,
        _req: &Request,
        ino: INodeNo,
        fh: FileHandle,
        _flags: OpenFlags,
        _owner: Option<LockOwner>,
        _flush: bool,
        reply: ReplyEmpty,
    ) {
        let vfs = self.vfs.clone();
        let work = async move {
            vfs.release(fh.0).await;
            Ok(())
        };
        self.dispatcher.run(on("release", ino), work, convert::empty(reply));
    }

    fn fsync(&self, _req: &Request, ino: INodeNo, fh: FileHandle, _datasync: bool, reply: ReplyEmpty) {
        let vfs = self.vfs.clone();
        self.dispatcher.run(on("fsync", ino), async move { vfs.fsync(fh.0).await }, convert::empty(reply));
    }

    fn opendir(&self, _req: &Request, ino: INodeNo, _flags: OpenFlags, reply: ReplyOpen) {
        match self.vfs.open_folder(ino.0) {
            Ok(id) => reply.opened(FileHandle(id), FopenFlags::empty()),
            Err(error) => reply.error(errno(&self.vfs, on("open", ino), &error)),
        }
    }

    fn readdirplus(&self, req: &Request, ino: INodeNo, fh: FileHandle, offset: u64, mut reply: ReplyDirectoryPlus) {
        let (vfs, reader) = (self.vfs.clone(), self.vfs.clone());
        self.dispatcher.run_interruptibly(
            req,
            on("readdir", ino),
            async move { vfs.prepare_reading(fh.0, offset).await },
            move |ready| {
                let add = |name: &str, listed: Listed, next| convert::listed(&mut reply, name, listed, next);
                match ready.and_then(|()| {
                    reader.read_folder(fh.0, offset, add).map_err(|error| errno(&reader, on("readdir", ino), &error))
                }) {
                    Ok(()) => reply.ok(),
                    Err(errno) => reply.error(errno),
                }
            },
        );
    }

    fn releasedir(&self, _req: &Request, _ino: INodeNo, fh: FileHandle, _flags: OpenFlags, reply: ReplyEmpty) {
        self.vfs.close_folder(fh.0);
        reply.ok();
    }

    fn fsyncdir(&self, _req: &Request, ino: INodeNo, _fh: FileHandle, _datasync: bool, reply: ReplyEmpty) {
        let vfs = self.vfs.clone();
        self.dispatcher.run(on("fsync", ino), async move { vfs.sync_folder(ino.0).await }, convert::empty(reply));
    }

    fn statfs(&self, _req: &Request, _ino: INodeNo, reply: ReplyStatfs) {
        reply.statfs(FREE_BLOCKS, FREE_BLOCKS, FREE_BLOCKS, FREE_INODES, FREE_INODES, 4096, NAME_MAX as u32, 4096);
    }

    fn setxattr(
        &self,
        _req: &Request,
        ino: INodeNo,
        name: &OsStr,
        value: &[u8],
        flags: XattrFlags,
        _position: u32,
        _kill_sgid: bool,
        reply: ReplyEmpty,
    ) {
        let mode = match flags {
            XattrFlags::XATTR_CREATE => XattrMode::Create,
            XattrFlags::XATTR_REPLACE => XattrMode::Replace,
            _ => XattrMode::Any,
        };
        let (vfs, name, value) = (self.vfs.clone(), convert::xattr_name(name), value.to_vec());
        self.dispatcher.run(
            on("setxattr", ino),
            async move { vfs.set_xattr(ino.0, &name?, Some(&value), mode).await },
            convert::empty(reply),
        );
    }

    fn getxattr(&self, _req: &Request, ino: INodeNo, name: &OsStr, size: u32, reply: ReplyXattr) {
        let value = convert::xattr_name(name).and_then(|name| {
            let found = self.vfs.xattrs(ino.0)?.into_iter().find(|(own, _)| *own == name);
            found.map(|(_, value)| value).ok_or_else(|| ErrorKind::NoAttribute.because("no such attribute"))
        });
        convert::xattr(reply, size)(value.map_err(|error| errno(&self.vfs, on("getxattr", ino), &error)));
    }

    fn listxattr(&self, _req: &Request, ino: INodeNo, size: u32, reply: ReplyXattr) {
        let names = self
            .vfs
            .xattrs(ino.0)
            .map(|all| all.iter().flat_map(|(name, _)| [b"user.", &name[..], b"\0"].concat()).collect());
        convert::xattr(reply, size)(names.map_err(|error| errno(&self.vfs, on("listxattr", ino), &error)));
    }

    fn removexattr(&self, _req: &Request, ino: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        let (vfs, name) = (self.vfs.clone(), convert::xattr_name(name));
        let work = async move { vfs.set_xattr(ino.0, &name?, None, XattrMode::Replace).await };
        self.dispatcher.run(on("removexattr", ino), work, convert::empty(reply));
    }

    fn fallocate(
        &self,
        _req: &Request,
        ino: INodeNo,
        fh: FileHandle,
        offset: u64,
        length: u64,
        mode: FallocateFlags,
        reply: ReplyEmpty,
    ) {
        let zeroes = mode.intersects(FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_ZERO_RANGE);
        let outcome = self.vfs.allocate(
            fh.0,
            offset..offset + length,
            zeroes,
            mode.contains(FallocateFlags::FALLOC_FL_KEEP_SIZE),
        );
        convert::empty(reply)(outcome.map_err(|error| errno(&self.vfs, on("fallocate", ino), &error)));
    }

    fn copy_file_range(
        &self,
        _req: &Request,
        _from: INodeNo,
        source: FileHandle,
        start: u64,
        target_ino: INodeNo,
        target: FileHandle,
        offset: u64,
        len: u64,
        _flags: CopyFileRangeFlags,
        reply: ReplyCopyFileRange,
    ) {
        match self.vfs.copy_range(source.0, start..start + len.min(LONGEST_COPY), target.0, offset) {
            Ok(copied) => reply.copied(copied),
            Err(error) => reply.error(errno(&self.vfs, on("copy_file_range", target_ino), &error)),
        }
    }

    // ENOSYS, quietly, has the kernel do these itself from then on.

    fn statx(&self, _req: &Request, _ino: INodeNo, _fh: Option<FileHandle>, _mask: StatxMask, reply: ReplyStatx) {
        reply.error(Errno::ENOSYS);
    }

    fn lseek(&self, _req: &Request, _ino: INodeNo, _fh: FileHandle, _offset: u64, _whence: Whence, reply: ReplyLseek) {
        reply.error(Errno::ENOSYS);
    }

    fn poll(
        &self,
        _req: &Request,
        _ino: INodeNo,
        _fh: FileHandle,
        _events: PollEvents,
        _notifier: Option<PollNotifier>,
        reply: ReplyPoll,
    ) {
        reply.error(Errno::ENOSYS);
    }

    fn ioctl(
        &self,
        _req: &Request,
        _ino: INodeNo,
        _fh: FileHandle,
        _flags: IoctlFlags,
        _cmd: u32,
        _data: &[u8],
        _room: u32,
        reply: ReplyIoctl,
    ) {
        reply.error(Errno::ENOTTY);
    }
}
