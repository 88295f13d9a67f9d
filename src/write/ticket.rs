//! The promise of an entry's outcome.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::SetOnce;

use crate::error::Result;

type Sequel = Box<dyn FnOnce(Result<()>) + Send>;

#[derive(Clone, Default)]
pub struct Ticket(Arc<Promise>);

#[derive(Default)]
struct Promise {
    outcome: SetOnce<Result<()>>,
    sequel: Mutex<Option<Sequel>>,
}

impl Ticket {
    /// However long it takes.
    pub async fn outcome(&self) -> Result<()> {
        self.0.outcome.wait().await.clone()
    }

    /// Has a task call `sequel` with the outcome. A task that awaited it would wake a thread for nothing first.
    pub fn then(&self, sequel: impl FnOnce(Result<()>) + Send + 'static) {
        *self.0.sequel.lock() = Some(Box::new(sequel));
        self.start_sequel();
    }

    pub(super) fn get(&self) -> Option<&Result<()>> {
        self.0.outcome.get()
    }

    pub(super) fn end(&self, outcome: Result<()>) {
        drop(self.0.outcome.set(outcome));
        self.start_sequel();
    }

    fn start_sequel(&self) {
        let mut waiting = self.0.sequel.lock();
        if let Some(outcome) = self.get().cloned()
            && let Some(sequel) = waiting.take()
        {
            tokio::spawn(async move { sequel(outcome) });
        }
    }
}
