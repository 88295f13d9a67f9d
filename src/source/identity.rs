//! From OAuth settings to an Entra identity. The environment fills gaps only for the kinds that
//! Azure itself sets up that way.

use url::Url;

use super::keys::{Field, Selected};
use super::{Config, invalid};
use crate::error::Result;
use crate::net::{Identity, Proof, is_link_local, is_loopback};

const METADATA_SERVICE: &str = "http://169.254.169.254";
const TOKEN_FILE: &str = "/var/run/secrets/azure/tokens/azure-identity-token";
/// What `${env.NAME}` may name. Any other variable could be a secret of the daemon's.
const VARIABLES: [&str; 4] =
    ["AZURE_CLIENT_ID", "AZURE_TENANT_ID", "AZURE_FEDERATED_TOKEN_FILE", "AZURE_AUTHORITY_HOST"];

/// The identity that `config` describes, for some other service than storage. `cloud` is that
/// cloud's name for storage, such as `core.windows.net`.
pub fn identity(config: &Config, cloud: &str, resolve: impl Fn(&str) -> Result<String>) -> Result<Identity> {
    // No key can be for this account, so only those without a host apply.
    let nowhere = format!("abfss://none@none.dfs.{cloud}/").parse()?;
    let selected = Selected::new(&nowhere, config)?.resolved(resolve)?;
    match super::azure::kind(&selected)? {
        "anonymous" | "key" | "sas" => Err(invalid(
            "this needs an Entra identity: --auth azure-cli, managed-identity or workload-identity, or the \
             fs.azure.account.oauth2.* settings of a service principal",
        )),
        kind => of(kind, &selected, cloud),
    }
}

pub(super) fn of(kind: &str, selected: &Selected, cloud: &str) -> Result<Identity> {
    let purpose = format!("authentication by {kind}");
    let secret = |field| selected.require(field, &purpose).map(Into::into);
    let is_workload = kind == "workload-identity";
    let setting = |field, variable: &str| match selected.get(field) {
        Some(value) => expand(value).map(Some),
        None => Ok(environment(variable).filter(|_| is_workload)),
    };
    let (client_id, tenant) = (setting(Field::ClientId, VARIABLES[0])?, setting(Field::Tenant, VARIABLES[1])?);
    if tenant.as_ref().is_some_and(|tenant| tenant.starts_with('-') || tenant.contains(['/', '?', '#', ' '])) {
        return Err(invalid(format!("{} is the tenant's id or domain alone", Field::Tenant.name())));
    }
    let proof = match kind {
        "azure-cli" => return Ok(Identity::AzureCli { tenant }),
        "managed-identity" => return managed(selected.get(Field::MsiEndpoint), client_id),
        "workload-identity" => {
            Proof::TokenFile(setting(Field::TokenFile, VARIABLES[2])?.unwrap_or(TOKEN_FILE.into()).into())
        }
        "refresh-token" => Proof::RefreshToken(secret(Field::RefreshToken)?),
        "password" => Proof::Password {
            user: selected.require(Field::UserName, &purpose)?.to_owned(),
            password: secret(Field::Password)?,
            client_secret: selected.get(Field::ClientSecret).map(Into::into),
        },
        _ => Proof::ClientSecret(secret(Field::ClientSecret)?),
    };
    let missing = |field: Field| invalid(format!("{purpose} needs --config {}=...", field.name()));
    let endpoint = match (selected.get(Field::TokenEndpoint), tenant) {
        (Some(endpoint), _) => endpoint.to_owned(),
        (None, Some(tenant)) => {
            let authority = setting(Field::Authority, VARIABLES[3])?.unwrap_or_else(|| authority(cloud).to_owned());
            format!("{}/{tenant}/oauth2/v2.0/token", authority.trim_end_matches('/'))
        }
        (None, None) => return Err(missing(if is_workload { Field::Tenant } else { Field::TokenEndpoint })),
    };
    let client_id = client_id.ok_or_else(|| missing(Field::ClientId))?;
    Ok(Identity::Application { endpoint: token_endpoint(&endpoint, false)?, client_id, proof })
}

fn managed(endpoint: Option<&str>, client_id: Option<String>) -> Result<Identity> {
    let (endpoint, header) = match (endpoint, environment("IDENTITY_ENDPOINT").zip(environment("IDENTITY_HEADER"))) {
        (Some(endpoint), _) => (endpoint.to_owned(), None),
        (None, Some((endpoint, header))) => {
            let endpoint = Url::parse(&endpoint).ok().filter(|url| !url.authority().contains('@'));
            let endpoint =
                endpoint.ok_or_else(|| invalid("IDENTITY_ENDPOINT must be a URL with no user or password"))?;
            return Ok(Identity::Managed { endpoint, client_id, header: Some(header.into()) });
        }
        (None, None) => {
            let host = environment("AZURE_POD_IDENTITY_AUTHORITY_HOST").unwrap_or(METADATA_SERVICE.into());
            (format!("{}/metadata/identity/oauth2/token", host.trim_end_matches('/')), None)
        }
    };
    Ok(Identity::Managed { endpoint: token_endpoint(&endpoint, true)?, client_id, header })
}

fn authority(cloud: &str) -> &'static str {
    match cloud {
        "core.usgovcloudapi.net" => "https://login.microsoftonline.us",
        "core.chinacloudapi.cn" => "https://login.chinacloudapi.cn",
        _ => "https://login.microsoftonline.com",
    }
}

fn token_endpoint(text: &str, is_metadata: bool) -> Result<Url> {
    let url = Url::parse(text)
        .ok()
        .filter(|url| url.authority() == &url[url::Position::BeforeHost..url::Position::AfterPort]);
    let is_safe = |url: &Url| match url.scheme() {
        "http" => is_loopback(url) || (is_metadata && is_link_local(url)),
        scheme => scheme == "https",
    };
    url.filter(|url| is_safe(url) && url.path().trim_end_matches('/').ends_with("/token")).ok_or_else(|| {
        invalid("a token endpoint is an https:// address such as https://login.microsoftonline.com/TENANT/oauth2/token")
    })
}

fn expand(value: &str) -> Result<String> {
    let Some(name) = value.strip_prefix("${env.").and_then(|name| name.strip_suffix('}')) else {
        return Ok(value.to_owned());
    };
    if !VARIABLES.contains(&name) {
        return Err(invalid(format!("${{env.NAME}} can only name {}", VARIABLES.join(", "))));
    }
    environment(name).ok_or_else(|| invalid(format!("{name} is not set in the daemon's environment")))
}

fn environment(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}
