//! Running a request: on the kernel's thread if it needs no waiting, and else as a task.

use std::sync::Arc;
use std::task::{Context, Waker};
use std::time::Duration;

use fuser::{Errno, Request, RequestId};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use tokio::runtime::Handle;
use tokio::sync::oneshot;

use super::errno::{Call, errno};
use super::processes::is_told_to_stop;
use super::spin::Spinner;
use crate::error::Result;
use crate::vfs::Vfs;

const SIGNALS_SOUGHT_EVERY: Duration = Duration::from_millis(500);

/// The waiting requests that may be abandoned, each with its process.
type Interruptible = Arc<Mutex<FxHashMap<u64, (u32, oneshot::Sender<()>)>>>;

pub struct Dispatcher {
    pub runtime: Handle,
    pub spinner: Arc<Spinner>,
    vfs: Arc<Vfs>,
    interruptible: Interruptible,
}

impl Dispatcher {
    pub fn new(runtime: Handle, vfs: Arc<Vfs>, spinner: Arc<Spinner>) -> Self {
        Dispatcher { runtime, spinner, vfs, interruptible: Arc::default() }
    }

    /// Runs `work` to its end, as a change has to be.
    pub fn run<T>(
        &self,
        call: Call,
        work: impl Future<Output = Result<T>> + Send + 'static,
        reply: impl FnOnce(Result<T, Errno>) + Send + 'static,
    ) {
        self.start(call, work, reply, std::future::pending);
    }

    /// Runs `work`, which may be dropped at any point where it waits, unless its process is told to stop.
    pub fn run_interruptibly<T>(
        &self,
        request: &Request,
        call: Call,
        work: impl Future<Output = Result<T>> + Send + 'static,
        reply: impl FnOnce(Result<T, Errno>) + Send + 'static,
    ) {
        self.start(call, work, reply, || {
            let (interrupt, interrupted) = oneshot::channel();
            let registration = Registration { id: request.request_id().0, requests: self.interruptible.clone() };
            self.interruptible.lock().insert(registration.id, (request.pid(), interrupt));
            let pid = request.pid();
            // The kernel never interrupts its read-ahead, though a program may be waiting for that.
            let noticed = async move {
                loop {
                    tokio::time::sleep(SIGNALS_SOUGHT_EVERY).await;
                    if is_told_to_stop(pid) {
                        break;
                    }
                }
            };
            async move {
                let _registration = registration;
                tokio::select! {
                    _ = interrupted => {}
                    () = noticed => {}
                }
            }
        });
    }

    fn start<T, I: Future<Output = ()> + Send + 'static>(
        &self,
        call: Call,
        work: impl Future<Output = Result<T>> + Send + 'static,
        reply: impl FnOnce(Result<T, Errno>) + Send + 'static,
        interruption: impl FnOnce() -> I,
    ) {
        let (_runtime, vfs) = (self.runtime.enter(), self.vfs.clone());
        let mut work = Box::pin(async move { work.await.map_err(|error| errno(&vfs, call, &error)) });
        // Most requests are hits, and a hop to another thread would halve their rate.
        if let std::task::Poll::Ready(outcome) = work.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
            reply(outcome);
            return self.spinner.after_reply(0);
        }
        let interrupted = interruption();
        self.runtime.spawn(async move {
            reply(tokio::select! {
                biased;
                outcome = work => outcome,
                () = interrupted => Err(Errno::EINTR),
            });
        });
    }

    /// EAGAIN has the question put again later, by when a signal that counts may have come.
    pub fn interrupt(&self, id: RequestId) -> Result<(), Errno> {
        let pid = self.interruptible.lock().get(&id.0).map(|(pid, _)| *pid);
        match pid {
            Some(pid) if is_told_to_stop(pid) => {
                self.interruptible.lock().remove(&id.0);
                Ok(())
            }
            _ => Err(Errno::EAGAIN),
        }
    }
}

struct Registration {
    id: u64,
    requests: Interruptible,
}

impl Drop for Registration {
    fn drop(&mut self) {
        self.requests.lock().remove(&self.id);
    }
}
