//! The stores that this process has connected to, with the user's own secrets.

use std::time::{Duration, Instant};

use tokio::sync::Mutex;

use super::name::split;
use crate::error::{ErrorKind, Result};
use crate::secrets::Secrets;
use crate::source::{self, Config, Connection, Http, Source};

/// After this a notebook reads its secrets again.
const KEPT_FOR: Duration = Duration::from_secs(60);

pub struct Stores {
    http: Http,
    secrets: Secrets,
    open: Mutex<Vec<Open>>,
}

struct Open {
    root: Source,
    config: Config,
    connection: Connection,
    since: Instant,
}

impl Stores {
    pub fn new(secrets: Secrets) -> Self {
        Stores { http: Http::default(), secrets, open: Mutex::default() }
    }

    /// A store that holds `place`, and the key of `place` in it.
    ///
    /// The whole container is tried first, as the server copies only within one store. A credential that is good
    /// for one folder alone needs one of the `narrower` roots.
    pub async fn holding(&self, place: &Source, config: &Config, narrower: &[Source]) -> Result<(Connection, String)> {
        let mut open = self.open.lock().await;
        open.retain(|open| open.since.elapsed() < KEPT_FOR);
        let found = |open: &Open| Some((open.connection.clone(), open.root.path_to(place)?.to_owned()));
        if let Some(found) = open.iter().filter(|open| open.config == *config).find_map(found) {
            return Ok(found);
        }
        let mut roots = [&[split(place).0], narrower].concat();
        roots.dedup();
        let mut refusal = ErrorKind::Invalid.because("no store holds it");
        for root in roots {
            match source::connect(&self.http, &root, config, self.secrets.resolver()).await {
                Ok(connection) => {
                    open.push(Open { root, config: config.clone(), connection, since: Instant::now() });
                    return open.last().and_then(found).ok_or(refusal);
                }
                Err(error) if error.kind == ErrorKind::Denied => refusal = error,
                Err(error) => return Err(error),
            }
        }
        Err(refusal)
    }

    pub async fn clear(&self) {
        self.open.lock().await.clear();
    }
}
