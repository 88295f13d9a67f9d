//! The ways of asking Microsoft Entra for a token.

use std::path::PathBuf;
use std::process::Stdio;
use std::time::{Duration, SystemTime};

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use bytes::Bytes;
use http::{HeaderValue, Request, StatusCode};
use serde_json::Value;
use url::Url;

use super::{Http, Secret, encode_query, excerpt};
use crate::error::{Error, ErrorKind, Result};

const CLI_TIMEOUT: Duration = Duration::from_secs(20);
/// For a reply that does not say.
const ASSUMED_LIFETIME: Duration = Duration::from_secs(300);
/// What a virtual machine's metadata service answers while Azure updates it.
const WHILE_UPDATING: [u16; 2] = [404, 410];

/// Who asks. Equal identities share their tokens.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Identity {
    Application {
        endpoint: Url,
        client_id: String,
        proof: Proof,
    },
    /// With a `header`, this is App Service's endpoint rather than a virtual machine's.
    Managed {
        endpoint: Url,
        client_id: Option<String>,
        header: Option<Secret>,
    },
    AzureCli {
        tenant: Option<String>,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Proof {
    ClientSecret(Secret),
    /// A federated token, which is read each time as the file rotates.
    TokenFile(PathBuf),
    RefreshToken(Secret),
    Password {
        user: String,
        password: Secret,
        client_secret: Option<Secret>,
    },
}

#[derive(Debug)]
pub struct Token {
    /// `Bearer ...`, marked as sensitive.
    pub authorization: HeaderValue,
    pub(super) asked: SystemTime,
    pub(super) lifetime: Duration,
}

impl Token {
    /// The object id of whoever it was issued to, who owns the files that it creates.
    pub fn principal(&self) -> Option<String> {
        let claims = BASE64_URL_SAFE_NO_PAD.decode(self.authorization.to_str().ok()?.split('.').nth(1)?).ok()?;
        Some(serde_json::from_slice::<Value>(&claims).ok()?["oid"].as_str()?.to_owned())
    }

    fn from_reply(reply: &Value, asked: SystemTime) -> Result<Token> {
        let token = reply["access_token"].as_str().or(reply["accessToken"].as_str());
        let authorization = token.and_then(|token| HeaderValue::try_from(format!("Bearer {token}")).ok());
        let mut authorization = authorization.ok_or_else(|| {
            ErrorKind::Denied.because("the token endpoint's reply holds no token; it should end in /oauth2/token")
        })?;
        authorization.set_sensitive(true);
        // Version 1 of the protocol writes its numbers as strings.
        let seconds =
            |name| reply[name].as_u64().or_else(|| reply[name].as_str()?.parse().ok()).map(Duration::from_secs);
        let until_end = || SystemTime::UNIX_EPOCH.checked_add(seconds("expires_on")?)?.duration_since(asked).ok();
        Ok(Token {
            authorization,
            asked,
            lifetime: seconds("expires_in").or_else(until_end).unwrap_or(ASSUMED_LIFETIME),
        })
    }
}

impl Identity {
    /// `resource` is an audience such as `https://storage.azure.com/`.
    pub(super) async fn fetch(&self, http: &Http, resource: &str) -> Result<Token> {
        let asked = SystemTime::now();
        let request = match self {
            Identity::AzureCli { tenant } => {
                return Token::from_reply(&ask_cli(resource, tenant.as_deref()).await?, asked);
            }
            Identity::Application { endpoint, client_id, proof } => {
                let form = proof.form(client_id, endpoint, resource).await?;
                Request::post(endpoint.as_str())
                    .header("content-type", "application/x-www-form-urlencoded")
                    .body(form.into())
            }
            Identity::Managed { endpoint, client_id, header } => {
                let version = if header.is_some() { "2019-08-01" } else { "2018-02-01" };
                let client_id = client_id.as_deref().map(|id| ("client_id", id));
                let mut url = endpoint.clone();
                url.set_query(Some(&encode_query(
                    [("api-version", version), ("resource", resource)].into_iter().chain(client_id),
                )));
                let request = Request::get(url.as_str());
                match header {
                    Some(header) => request.header("x-identity-header", header.expose()),
                    None => request.header("metadata", "true"),
                }
                .body(Bytes::new())
            }
        };
        let passing = if matches!(self, Identity::Managed { header: None, .. }) { &WHILE_UPDATING[..] } else { &[] };
        let (status, reply) = http.ask_for_json(request, passing).await.map_err(|error| self.unreachable(error))?;
        if status.is_success() { Token::from_reply(&reply, asked) } else { Err(self.refusal(status, &reply)) }
    }

    fn unreachable(&self, error: Error) -> Error {
        error.kind.because(match self {
            Identity::Managed { .. } => format!("no managed identity: {error}; only machines in Azure have one"),
            _ => format!("no token: {error}; check the token endpoint, the network and HTTPS_PROXY"),
        })
    }

    fn refusal(&self, status: StatusCode, reply: &Value) -> Error {
        let description = ["error_description", "message", "error"].iter().find_map(|name| reply[name].as_str());
        let mut description = description.and_then(|text| text.lines().next()).unwrap_or("no reason given").to_owned();
        let mut client_secret = "";
        if let Identity::Application { proof, .. } = self {
            for secret in proof.secrets() {
                description = description.replace(secret.expose(), "[REDACTED]");
            }
            if let Proof::ClientSecret(secret) = proof {
                client_secret = secret.expose();
            }
        }
        let fix = match description.split(':').next().unwrap_or_default() {
            "AADSTS7000215" if is_guid(client_secret) => {
                "the client secret looks like a secret's ID; use what the portal shows under Value instead"
            }
            "AADSTS7000215" => "check the client secret",
            "AADSTS7000222" => "the client secret has expired; make a new one",
            "AADSTS700016" => "check the client id, and that the tenant is the application's own",
            "AADSTS90002" | "AADSTS900023" => "check the tenant in the token endpoint",
            _ if matches!(self, Identity::Managed { .. }) => "check that this machine has that managed identity",
            _ => "check the client id, its credential and the token endpoint",
        };
        let (status, description) = (status.as_u16(), excerpt(&description));
        ErrorKind::Denied.because(format!("Microsoft Entra gave no token: {fix} ({status} {description})"))
    }
}

impl Proof {
    async fn form(&self, client_id: &str, endpoint: &Url, resource: &str) -> Result<String> {
        let scope = format!("{}/.default", resource.trim_end_matches('/'));
        let audience =
            if endpoint.path().contains("/v2.0/") { ("scope", scope.as_str()) } else { ("resource", resource) };
        let mut form = vec![("client_id", client_id), audience];
        let assertion;
        match self {
            Proof::ClientSecret(secret) => {
                form.extend([("grant_type", "client_credentials"), ("client_secret", secret.expose())]);
            }
            Proof::TokenFile(path) => {
                assertion = tokio::fs::read_to_string(path).await.map_err(|error| {
                    ErrorKind::Denied
                        .because(format!("cannot read the workload identity's token file {path:?}: {error}"))
                })?;
                form.extend([
                    ("grant_type", "client_credentials"),
                    ("client_assertion_type", "urn:ietf:params:oauth:client-assertion-type:jwt-bearer"),
                    ("client_assertion", assertion.trim()),
                ]);
            }
            Proof::RefreshToken(token) => {
                form.extend([("grant_type", "refresh_token"), ("refresh_token", token.expose())])
            }
            Proof::Password { user, password, client_secret } => {
                form.extend([("grant_type", "password"), ("username", user), ("password", password.expose())]);
                form.extend(client_secret.iter().map(|secret| ("client_secret", secret.expose())));
            }
        }
        Ok(encode_query(form))
    }

    fn secrets(&self) -> Vec<&Secret> {
        match self {
            Proof::ClientSecret(secret) | Proof::RefreshToken(secret) => vec![secret],
            Proof::Password { password, client_secret, .. } => client_secret.iter().chain([password]).collect(),
            Proof::TokenFile(_) => Vec::new(),
        }
    }
}

async fn ask_cli(resource: &str, tenant: Option<&str>) -> Result<Value> {
    let mut command = tokio::process::Command::new("az");
    command.args(["account", "get-access-token", "--output", "json", "--resource", resource]);
    command.args(tenant.into_iter().flat_map(|tenant| ["--tenant", tenant])).stdin(Stdio::null()).kill_on_drop(true);
    let output = tokio::time::timeout(CLI_TIMEOUT, command.output()).await;
    let output = output.map_err(|_| ErrorKind::Unavailable.because("`az account get-access-token` did not answer"))?;
    let output = output.map_err(|error| {
        ErrorKind::Denied.because(format!("cannot run `az`: {error}; install the Azure CLI on the daemon's PATH"))
    })?;
    serde_json::from_slice(&output.stdout).ok().filter(|_| output.status.success()).ok_or_else(|| {
        let reason = excerpt(String::from_utf8_lossy(&output.stderr).trim());
        ErrorKind::Denied
            .because(format!("the Azure CLI gave no token; run `az login` as the daemon's user ({reason})"))
    })
}

fn is_guid(text: &str) -> bool {
    text.split('-').map(str::len).eq([8, 4, 4, 4, 12])
        && text.bytes().all(|byte| byte == b'-' || byte.is_ascii_hexdigit())
}
