//! What an entry in a workspace's table would use on this host.
//!
//! Whoever can write that table must not gain the host's secrets, identities, files or network. So each
//! thing that an entry uses is a grant, `KIND=VALUE`, which the host's own table must allow.

use std::collections::BTreeSet;

use anyhow::{Result, bail, ensure};

use super::{Access, Options, references};
use crate::secrets::Reference;
use crate::source::{Config, Source, is_secret};

const EVERYONE: &str = "access=everyone";

pub(super) fn checked(text: &str) -> Result<String> {
    let (kind, value) = text.split_once('=').unwrap_or_default();
    match (kind.trim().to_lowercase().as_str(), value.trim()) {
        ("access", value) => Ok(format!("access={}", value.parse::<Access>()?)),
        (kind @ ("account" | "scope"), value) if !value.is_empty() => Ok(format!("{kind}={}", value.to_lowercase())),
        (kind @ ("endpoint" | "identity"), value) if !value.is_empty() => {
            Ok(format!("{kind}={}", value.trim_end_matches('/')))
        }
        _ => bail!(
            "allow one of account=HOST, endpoint=URL, scope=NAME, identity=NAME and access=group:NAME or everyone"
        ),
    }
}

pub(super) fn account(source: &Source) -> Option<String> {
    match source {
        Source::Azure { container, .. } => Some(container.blob_host()),
        Source::Gen1 { account, .. } => Some(format!("{account}.azuredatalakestore.net")),
        Source::S3 { bucket, .. } => Some(format!("s3://{bucket}")),
        Source::File(_) => None,
    }
}

pub(super) fn needed(source: &Source, config: &Config) -> Result<BTreeSet<String>> {
    let mut grants: Vec<String> = account(source).iter().map(|account| format!("account={account}")).collect();
    grants.extend(references(config).map(|reference| format!("scope={}", reference.scope)));
    for (name, value) in config.iter().filter(|(name, _)| !is_secret(name)) {
        let is_address = ["endpoint", "authority", "url", "gen2"].iter().any(|word| name.to_lowercase().contains(word));
        // These only say which secret to use. All else in a credential can select an identity of the host's.
        let rests_on_a_secret = ["anonymous", "key", "sharedkey", "sas"].contains(&value.to_lowercase().as_str())
            && ["lakemount.auth", "fs.azure.account.auth.type"].iter().any(|key| name.starts_with(key))
            || name.starts_with("fs.azure.sas.token.provider.type");
        if is_address {
            grants.push(format!("endpoint={value}"));
        } else if Config::from_iter([(name, value)]).has_credential() && !rests_on_a_secret {
            grants.push(format!("identity={value}"));
        }
    }
    match Options::take(&mut config.clone())?.access {
        Access::Owner => {}
        access => grants.push(format!("access={access}")),
    }
    grants.iter().map(|grant| checked(grant)).collect()
}

/// Refuses a shared entry that needs more than is allowed, with the command that allows it.
pub(super) fn check(source: &Source, config: &Config, allowed: &[String]) -> Result<()> {
    ensure!(account(source).is_some(), "a workspace cannot share a file:// source; keep it to one host with --local");
    // More than a bare reference could be a connection string that names an endpoint of its own.
    let is_reference =
        |value: &str| Reference::find(value).is_ok_and(|found| found.iter().any(|(span, _)| span.len() == value.len()));
    ensure!(
        config.iter().all(|(name, value)| !is_secret(name) || is_reference(value)),
        "a shared credential must be {{{{secrets/SCOPE/KEY}}}} and nothing else"
    );
    let is_allowed = |grant: &String| {
        allowed.iter().any(|allowed| allowed == grant || (allowed == EVERYONE && grant.starts_with("access=")))
    };
    let missing: Vec<String> =
        needed(source, config)?.iter().filter(|grant| !is_allowed(grant)).map(|grant| quoted(grant)).collect();
    ensure!(
        missing.is_empty(),
        "this host does not let shared entries use that; to allow it, run: lakemount workspace allow {}",
        missing.join(" ")
    );
    Ok(())
}

/// Someone else wrote this text, and the user is about to paste it into a shell.
fn quoted(word: &str) -> String {
    if word.chars().all(|c| c.is_ascii_alphanumeric() || "=:/._-".contains(c)) {
        return word.into();
    }
    format!("'{}'", word.replace('\'', r"'\''"))
}
