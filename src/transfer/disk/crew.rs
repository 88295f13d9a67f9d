//! The threads that make a transfer's blocking calls.

use std::collections::VecDeque;
use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::oneshot;

use crate::error::Result;

/// Waking a thread costs about as much as a brief job, so this many may wait for each that is at work.
const BRIEF_JOBS_PER_THREAD: usize = 24;

type Job = Box<dyn FnOnce() + Send>;

pub struct Crew {
    most_threads: usize,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    jobs: VecDeque<Job>,
    threads: usize,
}

impl Crew {
    pub fn new(most_threads: usize) -> Arc<Self> {
        Arc::new(Crew { most_threads, state: Mutex::default() })
    }

    /// Work that has not begun when this is dropped never does.
    pub async fn run<T: Send + 'static>(
        self: &Arc<Self>,
        is_brief: bool,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (answer, outcome) = oneshot::channel();
        self.add(is_brief, Box::new(move || drop((!answer.is_closed()).then(|| answer.send(work())))));
        outcome.await.map_err(io::Error::other)?
    }

    fn add(self: &Arc<Self>, is_brief: bool, job: Job) {
        let mut state = self.state.lock();
        state.jobs.push_back(job);
        let is_short = !is_brief || state.jobs.len() > state.threads * BRIEF_JOBS_PER_THREAD;
        if is_short && state.threads < self.most_threads {
            state.threads += 1;
            drop(state);
            let crew = self.clone();
            // A job that panics fails its caller, and must not take the thread from the others.
            let work = move || {
                std::iter::from_fn(|| crew.next_job()).for_each(|job| drop(catch_unwind(AssertUnwindSafe(job))))
            };
            tokio::task::spawn_blocking(work);
        }
    }

    /// A thread that gets none ends.
    fn next_job(&self) -> Option<Job> {
        let mut state = self.state.lock();
        let job = state.jobs.pop_front();
        state.threads -= usize::from(job.is_none());
        job
    }
}
