//! One origin's idle connections.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Waker};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::io::{AsyncRead, ReadBuf};

use super::Fault;
use super::dial::{Link, Route};

/// Below the minute after which Azure's front ends drop an idle connection.
const IDLE_TIMEOUT: Duration = Duration::from_secs(45);
const SWEPT_EVERY: Duration = Duration::from_secs(5);
const MOST_IDLE: usize = 512;

pub struct Pool {
    pub route: Route,
    /// The latest last.
    idle: Mutex<Vec<(Link, Instant)>>,
}

impl Pool {
    pub fn new(route: Route) -> Arc<Pool> {
        let pool = Arc::new(Pool { route, idle: Mutex::default() });
        let weak = Arc::downgrade(&pool);
        tokio::spawn(async move {
            let sweep = |pool: Arc<Pool>| pool.idle.lock().retain(|(_, since)| since.elapsed() < IDLE_TIMEOUT);
            while weak.upgrade().map(sweep).is_some() {
                tokio::time::sleep(SWEPT_EVERY).await;
            }
        });
        pool
    }

    pub async fn take(&self) -> Result<Link, Fault> {
        let usable = std::iter::from_fn(|| self.idle.lock().pop())
            .find_map(|(mut link, _)| is_silent(&mut link).then_some(link));
        match usable {
            Some(link) => Ok(link),
            None => self.route.dial().await,
        }
    }

    /// For a connection whose last reply has been read to its end.
    pub fn put_back(&self, link: Link) {
        let mut idle = self.idle.lock();
        if idle.len() < MOST_IDLE {
            idle.push((link, Instant::now()));
        }
    }
}

/// One that has been closed, or has said something unasked, is of no use.
fn is_silent(link: &mut Link) -> bool {
    Pin::new(link).poll_read(&mut Context::from_waker(Waker::noop()), &mut ReadBuf::new(&mut [0])).is_pending()
}
