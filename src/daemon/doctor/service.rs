//! The links of one mount, from its secrets to reading and writing a blob.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use url::Url;

use super::{Chain, Inquiry, Outcome, names};
use crate::error::ErrorKind;
use crate::net::{Fault, Http, Stage};
use crate::secrets::Secrets;
use crate::source::{self, Connection, Route};
use crate::store::azure::Credential;
use crate::store::{Change, ListRequest, Listed, Object, ObjectKind, Pinned, Store, Tier, random_id};
use crate::table::Spec;

/// Azure refuses a request signed with a key beyond this.
const MOST_SKEW: Duration = Duration::from_mins(15);
const NOTABLE_SKEW: Duration = Duration::from_secs(60);

/// `None` if a link is broken. `key` is the part of the mount that was asked about.
pub async fn examine(
    chain: &mut Chain,
    http: &Http,
    secrets: &Secrets,
    spec: &Spec,
    key: &str,
    inquiry: &Inquiry,
) -> Option<()> {
    let resolve = secrets.resolver();
    let route = tokio::task::block_in_place(|| source::route(http, &spec.source, &spec.config, &resolve));
    let Route { endpoint, dfs_endpoint, credential } = chain.require("secret", route)?;
    if let Some(credential) = &credential {
        chain.check("secret", describe(credential))?;
    }
    if let Some(endpoint) = &endpoint
        && let Some(time) = reach(chain, http, endpoint).await?
    {
        check_clock(chain, time, matches!(credential, Some(Credential::Key(_))))?;
    }
    if let Some(Credential::Entra(principal)) = &credential {
        chain.check("token", principal.sign_in().await.map(|()| "Microsoft Entra issued one"))?;
    }
    let connection = chain.require("list", source::connect(http, &spec.source, &spec.config, resolve).await)?;
    connection.notes.iter().for_each(|note| chain.note("list", Outcome::Warning, note));
    let store = &*connection.store;
    // A private endpoint is easily made for one of the two hosts alone.
    if let Some(endpoint) = dfs_endpoint.filter(|_| store.capabilities().hierarchical) {
        reach(chain, http, &endpoint).await?;
    }
    let found = if key.is_empty() { None } else { chain.require("read", store.stat(key).await)? };
    let (folder, sample) = match found {
        Some(object) if object.kind != ObjectKind::Folder => {
            (key[..key.rfind('/').map_or(0, |slash| slash + 1)].to_owned(), Some((key.to_owned(), object)))
        }
        found => {
            let prefix = if key.is_empty() { String::new() } else { format!("{key}/") };
            let sample = list(chain, store, &prefix, key.is_empty() || found.is_some(), inquiry.names).await?;
            (prefix, sample)
        }
    };
    chain.check("read", read(store, sample).await)?;
    if inquiry.write {
        chain.check("write", write(&connection, spec, &folder).await)?;
    }
    Some(())
}

fn describe(credential: &Credential) -> Result<String> {
    Ok(match credential {
        Credential::Anonymous => "none is given".into(),
        Credential::Key(_) => "an account key".into(),
        Credential::Entra(_) => "an Entra identity".into(),
        Credential::Sas(sas) => {
            sas.check_dates(jiff::Timestamp::now())?;
            sas.expiry().map_or("a SAS".into(), |end| format!("a SAS that lasts until {}", end.strftime("%F %R UTC")))
        }
    })
}

/// Gives the service's time, if it tells.
async fn reach(chain: &mut Chain, http: &Http, endpoint: &Url) -> Option<Option<SystemTime>> {
    let (outcome, host) = (http.reach(endpoint).await, endpoint.authority());
    let tls_fix = match &outcome {
        Err(Fault { cause, .. }) if cause.contains("expired") || cause.contains("not valid yet") => {
            "check this machine's clock, and the certificate's dates"
        }
        Err(Fault { cause, .. }) if cause.contains("not valid for name") => {
            "use the account's own host name, and have DNS lead it to a private endpoint"
        }
        Err(Fault { cause, .. }) if !cause.contains("certificate") => "check that this port speaks HTTPS",
        _ => "if a private CA or a proxy signed it, add that CA to the system's store or name it in SSL_CERT_FILE",
    };
    let links = [
        (
            Stage::Dns,
            "dns",
            "resolves",
            "has no address",
            "check the account's name, --endpoint and this machine's DNS",
        ),
        (Stage::Connection, "network", "answers", "does not answer", "check --endpoint, the firewall and HTTPS_PROXY"),
        (Stage::Tls, "tls", "is trusted", "gave no trusted connection", tls_fix),
    ];
    for (stage, link, good, bad, fix) in links {
        match &outcome {
            Err(fault) if fault.stage == stage || (fault.stage, stage) == (Stage::Exchange, Stage::Connection) => {
                return chain.require(link, Err(format!("{host} {bad} ({fault}); {fix}")));
            }
            _ if stage == Stage::Tls && endpoint.scheme() != "https" => {}
            _ => chain.note(link, Outcome::Ok, format!("{host} {good}")),
        }
    }
    outcome.ok()
}

fn check_clock(chain: &mut Chain, service: SystemTime, signs_with_it: bool) -> Option<()> {
    let (skew, way) = service.elapsed().map_or_else(|early| (early.duration(), "behind"), |late| (late, "ahead of"));
    let problem = format!(
        "this machine's is {} minutes {way} the service's; set it right, as with `timedatectl set-ntp true`",
        (skew.as_secs() + 30) / 60
    );
    match skew {
        _ if skew > MOST_SKEW && signs_with_it => return chain.require("clock", Err(problem)),
        _ if skew > NOTABLE_SKEW => chain.note("clock", Outcome::Warning, problem),
        _ => chain.note("clock", Outcome::Ok, "within a minute of the service's"),
    }
    Some(())
}

/// Lists a folder, looks through the names beneath it, and gives a blob that should be readable.
async fn list(
    chain: &mut Chain,
    store: &dyn Store,
    prefix: &str,
    is_known: bool,
    most_names: usize,
) -> Option<Option<(String, Object)>> {
    let page =
        match store.list(&ListRequest { prefix: prefix.into(), limit: Some(100), ..ListRequest::default() }).await {
            // Such a source mounts, with a warning that has been given.
            Err(error) if error.kind == ErrorKind::Denied && prefix.is_empty() => return Some(None),
            page => chain.require("list", page)?,
        };
    if !is_known && page.entries.is_empty() && page.next.is_none() {
        let name = prefix.trim_end_matches('/');
        return chain
            .require("read", Err(format!("the service has nothing named {name:?}; names match in exact case")));
    }
    chain.note("list", Outcome::Ok, "the service accepts the credential");
    let beneath = names::examine(chain, store, prefix, most_names).await;
    let is_readable = |key: &str, object: &Object| {
        object.size > 0 && object.details.tier != Tier::Archive && store.check_key(key).is_ok()
    };
    let mut blobs = page.entries.into_iter().chain(beneath).filter_map(|Listed { key, object }| Some((key, object?)));
    Some(blobs.find(|(key, object)| is_readable(key, object)))
}

async fn read(store: &dyn Store, sample: Option<(String, Object)>) -> Result<String> {
    let Some((key, object)) = sample else { return Ok("not tried: no blob was seen; give a file's path".into()) };
    let blob = Pinned { key: &key, object: &object };
    // The service tells that a version has gone meanwhile only to those who may read it.
    store
        .read(blob, 0, &mut [0][..object.size.min(1) as usize])
        .await
        .or_else(|error| error.unless(ErrorKind::Changed))?;
    Ok(format!("{key:?} can be read"))
}

async fn write(connection: &Connection, spec: &Spec, folder: &str) -> Result<&'static str> {
    ensure!(!spec.options.read_only, "the mount is read-only; change that with `update-mount --read-only=false`");
    ensure!(!connection.read_only, "this source or credential can only read; a SAS needs racwdl to write");
    let (store, id) = (&connection.store, random_id());
    let key = format!("{folder}.lakemount-doctor-{id:032x}");
    let object = store.put(Change { key: &key, replaces: None, details: &Arc::default(), id }, "test".into()).await?;
    let deleted = store.delete(Pinned { key: &key, object: &object }).await;
    deleted.with_context(|| format!("{key:?} was made, and has to be deleted by hand"))?;
    Ok("a blob was made and deleted")
}
