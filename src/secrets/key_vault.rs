//! Azure Key Vault. Values are fetched whenever they are asked for, and never kept.

use std::sync::{LazyLock, mpsc};

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde_json::Value;
use tokio::runtime::Runtime;
use url::Url;

use super::read_only::Provider;
use crate::net::{self, Http, TokenSource};
use crate::source::{self, Config};

const API: &str = "api-version=7.4";
/// The end of a vault's host name, which is also its tokens' audience, and that cloud's name for storage.
const CLOUDS: [(&str, &str); 3] = [
    ("vault.azure.net", "core.windows.net"),
    ("vault.usgovcloudapi.net", "core.usgovcloudapi.net"),
    ("vault.azure.cn", "core.chinacloudapi.cn"),
];

/// Scopes are read by blocking calls, with or without a runtime around them, so vaults have their own.
static NETWORK: LazyLock<std::io::Result<(Runtime, Http)>> = LazyLock::new(|| {
    let mut builder = tokio::runtime::Builder::new_multi_thread();
    Ok((builder.worker_threads(1).thread_name("key-vault").enable_all().build()?, Http::default()))
});

#[derive(Clone)]
pub struct KeyVault {
    url: Url,
    network: &'static (Runtime, Http),
    tokens: TokenSource,
}

/// From a vault's name, its address, or the address of a secret in it.
pub fn address(text: &str) -> Result<Url> {
    let url = match text.trim() {
        text if text.contains("://") => Url::parse(text),
        text if text.contains('.') => Url::parse(&format!("https://{text}")),
        name => Url::parse(&format!("https://{name}.{}", CLOUDS[0].0)),
    };
    let url = url.ok().and_then(|url| Url::parse(&url.origin().ascii_serialization()).ok());
    url.filter(|url| cloud(url).is_some()).context("give a vault by its name, or as https://NAME.vault.azure.net")
}

/// `None` for a host that must not be shown a vault's token.
fn cloud(url: &Url) -> Option<(&'static str, &'static str)> {
    let (name, suffix) = url.host_str()?.split_once('.').unwrap_or_default();
    let known = CLOUDS.into_iter().find(|(own, _)| *own == suffix && !name.is_empty() && url.scheme() == "https");
    known.or(net::is_loopback(url).then_some(CLOUDS[0]))
}

impl KeyVault {
    pub fn open(vault: &str, config: &Config, resolve: impl Fn(&str) -> Result<String>) -> Result<KeyVault> {
        let url = address(vault)?;
        let (audience, cloud) = cloud(&url).expect("an address has a cloud");
        let resolve =
            |value: &str| resolve(value).map_err(|error| crate::error::ErrorKind::Denied.because(format!("{error:#}")));
        let identity = source::identity(config, cloud, resolve)?;
        let network = NETWORK.as_ref().map_err(|error| anyhow!("cannot start a thread: {error}"))?;
        Ok(KeyVault { url, network, tokens: network.1.tokens(&identity, &format!("https://{audience}")) })
    }

    fn ask(&self, url: Url) -> Result<Value> {
        let (vault, (sender, reply)) = (self.clone(), mpsc::channel());
        self.network.0.spawn(async move { sender.send(vault.fetch(url).await) });
        reply.recv()?
    }

    async fn fetch(&self, url: Url) -> Result<Value> {
        let mut has_renewed = false;
        let (status, reply) = loop {
            let token = self.tokens.get().await?;
            let request = http::Request::get(url.as_str()).header("authorization", &token.authorization);
            match self.network.1.ask_for_json(request.body(Default::default()), &[]).await? {
                (status, _) if status == 401 && !has_renewed => self.tokens.discard(&token),
                answered => break answered,
            }
            has_renewed = true;
        };
        let error = &reply["error"];
        let code = net::excerpt(error["innererror"]["code"].as_str().or(error["code"].as_str()).unwrap_or_default());
        let problem = match (status.as_u16(), code.as_str()) {
            (200, _) => return Ok(reply),
            (404, _) => "has no such secret; add it there",
            (401, _) => "does not accept the token; check that the identity is in the vault's tenant",
            (_, "SecretDisabled") => "has this secret disabled; enable it there",
            (_, "ForbiddenByFirewall" | "ForbiddenByConnection") => {
                "does not admit this machine; allow it in the firewall"
            }
            (403, _) => "refuses this identity; give it the Key Vault Secrets User role, or Get and List in a policy",
            _ => "refused the request",
        };
        bail!("the vault {} {problem} ({} {code})", self.url.authority(), status.as_u16())
    }
}

impl Provider for KeyVault {
    fn get(&self, key: &str) -> Result<Vec<u8>> {
        ensure!(!key.contains(['_', '.']), "a name in Key Vault has only letters, digits and dashes");
        let secret = self.ask(self.url.join(&format!("secrets/{key}?{API}"))?)?;
        Ok(secret["value"].as_str().context("the vault's reply holds no value")?.into())
    }

    fn keys(&self) -> Result<Vec<String>> {
        let (mut keys, mut next) = (Vec::new(), Some(self.url.join(&format!("secrets?{API}"))?));
        while let Some(url) = next {
            ensure!(url.origin() == self.url.origin(), "the vault's listing leads to another host");
            let page = self.ask(url)?;
            let secrets = page["value"].as_array().context("the vault's reply is not a listing")?;
            keys.extend(
                secrets.iter().filter_map(|secret| Some(net::excerpt(secret["id"].as_str()?.rsplit('/').next()?))),
            );
            next = page["nextLink"].as_str().filter(|link| !link.is_empty()).map(Url::parse).transpose()?;
        }
        Ok(keys)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_vault_is_taken_for_one() {
        for text in ["acme", " acme.vault.azure.net/", "https://ACME.vault.azure.net:443/secrets/key/1?a=b"] {
            assert_eq!(address(text).unwrap().as_str(), "https://acme.vault.azure.net/");
        }
        for text in ["", "a b", "http://acme.vault.azure.net", "https://acme.vault.azure.net.invalid", "x/y"] {
            assert!(address(text).is_err(), "{text}");
        }
    }
}
