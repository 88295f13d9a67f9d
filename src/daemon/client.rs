//! The caller's end of the control socket. It blocks, and needs no runtime.

use std::fs::File;
use std::io::{self, BufRead, BufReader, IoSlice, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use nix::sys::socket::sockopt::PeerCredentials;
use nix::sys::socket::{ControlMessage, MsgFlags, UnixCredentials, getsockopt, sendmsg};
use serde::de::DeserializeOwned;

use super::places::Places;
use super::protocol::{Call, Hello, Progress, Reply, Request, VERSION};

/// Good for one call.
pub struct Client {
    stream: BufReader<UnixStream>,
    file: Option<File>,
}

/// Whether the daemon was killed and cannot end. A thread that is telling the kernel to drop a name
/// waits for the folder's lock, whose holder may be waiting for that daemon.
pub(super) fn is_stuck(places: &Places) -> bool {
    places.at_socket(UnixStream::connect).is_ok_and(|stream| is_killed(&stream))
}

fn is_killed(stream: &UnixStream) -> bool {
    let status = |peer: UnixCredentials| std::fs::read_to_string(format!("/proc/{}/status", peer.pid())).ok();
    getsockopt(stream, PeerCredentials).ok().and_then(status).is_some_and(|status| status.contains("\nState:\tZ"))
}

impl Client {
    /// `None` if no daemon is listening.
    pub fn connect(places: &Places) -> Result<Option<Self>> {
        match places.at_socket(UnixStream::connect) {
            Ok(stream) if is_killed(&stream) => Ok(None),
            Ok(stream) => Ok(Some(Self { stream: BufReader::new(stream), file: None })),
            Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::ConnectionRefused) => {
                Ok(None)
            }
            Err(error) => {
                Err(error).with_context(|| format!("cannot reach the daemon at {}", places.socket().display()))
            }
        }
    }

    /// Starts a daemon in the background if none is listening.
    pub fn connect_or_start(places: &Places, root: Option<&Path>) -> Result<Self> {
        if let Some(client) = Self::connect(places)? {
            return Ok(client);
        }
        let mut command = Command::new(std::env::current_exe()?);
        command.args(["daemon", "--background"]).stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::piped());
        if let Some(root) = root {
            command.arg("--root").arg(root);
        }
        // SAFETY: both calls are safe between fork and exec.
        unsafe {
            command.pre_exec(|| {
                // An inherited pipe or lock would otherwise stay open for as long as the daemon runs.
                libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_CLOEXEC);
                Ok(nix::unistd::setsid().map(drop)?)
            });
        }
        let mut complaint = String::new();
        let daemon = command.spawn().context("cannot start the daemon")?;
        // It closes stderr once it listens, or says there why it cannot. Losing to another starter is no failure.
        daemon.stderr.context("no pipe")?.read_to_string(&mut complaint)?;
        Self::connect(places)?.with_context(|| match complaint.trim().trim_start_matches("error: ") {
            "" => format!("the daemon ended at once; see {}", places.log().display()),
            complaint => complaint.to_owned(),
        })
    }

    /// The file to hand over when the daemon asks for one.
    pub fn with_file(self, file: File) -> Self {
        Self { file: Some(file), ..self }
    }

    pub fn with_timeout(self, timeout: Duration) -> Result<Self> {
        self.stream.get_ref().set_read_timeout(Some(timeout.max(Duration::from_millis(1))))?;
        Ok(self)
    }

    pub fn is_serving(self) -> bool {
        let hello =
            self.with_timeout(Duration::from_secs(1)).and_then(|mut client| client.call::<Hello>(Request::Hello));
        hello.is_ok_and(|hello| !hello.stopping)
    }

    pub fn call<T: DeserializeOwned>(&mut self, request: Request) -> Result<T> {
        self.call_with_progress(request, |_| {})
    }

    /// An error that holds an `io::Error` means that no answer came.
    pub fn call_with_progress<T: DeserializeOwned>(&mut self, request: Request, show: impl Fn(Progress)) -> Result<T> {
        const GONE: &str = "the daemon did not answer; its log may say why, and `lakemount start` brings it back";
        let call = serde_json::to_string(&Call { version: VERSION, for_user: sudo_user(), request })? + "\n";
        self.stream.get_mut().write_all(call.as_bytes()).context(GONE)?;
        loop {
            let mut line = String::new();
            if self.stream.read_line(&mut line).context(GONE)? == 0 {
                return Err(io::Error::from(io::ErrorKind::UnexpectedEof)).context(GONE);
            }
            match serde_json::from_str(&line).context("cannot understand the daemon; stop it and start it again")? {
                Reply::Progress(progress) => show(progress),
                Reply::SendFile => {
                    let file = [self.file.as_ref().context("the daemon asked for a file")?.as_raw_fd()];
                    let (socket, rights) = (self.stream.get_ref().as_raw_fd(), [ControlMessage::ScmRights(&file)]);
                    sendmsg::<()>(socket, &[IoSlice::new(b"\n")], &rights, MsgFlags::empty(), None)?;
                }
                Reply::Done(answer) => return Ok(answer),
                Reply::Failed(message) => bail!(message),
            }
        }
    }

    /// After `Stop`, the connection closes when the daemon's process ends.
    pub fn wait_for_close(mut self) {
        let _ = self.stream.read_to_end(&mut Vec::new());
    }
}

pub fn sudo_user() -> Option<u32> {
    std::env::var("SUDO_UID").ok()?.parse().ok().filter(|uid| *uid != 0 && nix::unistd::geteuid().is_root())
}
