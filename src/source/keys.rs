//! What each config key means, and which of them apply to one source.

use std::collections::BTreeMap;

use url::Url;

use super::config::has_reference;
use super::{Config, Container, Source, invalid, placeholder, tidy};
use crate::error::{Error, Result};
use crate::net::is_loopback;

/// The values of `--auth` and `lakemount.auth`.
pub const AUTH_KINDS: [&str; 7] =
    ["anonymous", "key", "sas", "service-principal", "managed-identity", "workload-identity", "azure-cli"];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Field {
    // Secrets.
    AccountKey,
    Sas,
    ClientSecret,
    RefreshToken,
    Password,
    S3AccessKey,
    S3SecretKey,
    S3SessionToken,
    // The rest of a credential.
    Auth,
    AuthType,
    Provider,
    SasProvider,
    S3Provider,
    PlugIn,
    ClientId,
    TokenEndpoint,
    Tenant,
    Authority,
    MsiEndpoint,
    TokenFile,
    UserName,
    // Where the service is, and what it is like.
    Endpoint,
    DfsEndpoint,
    AllowHttp,
    Hierarchical,
    RealPermissions,
    Gen2,
    Region,
    // Read by the mount table.
    ReadOnly,
    WriteBack,
    Freshness,
    Access,
}

/// Hadoop's Azure keys may go on with the host that they are for. The first name of a field is the
/// one that messages give.
const KEYS: &[(&str, Field)] = &[
    ("lakemount.auth", Field::Auth),
    ("lakemount.endpoint", Field::Endpoint),
    ("lakemount.dfs-endpoint", Field::DfsEndpoint),
    ("lakemount.allow-http", Field::AllowHttp),
    ("lakemount.hierarchical", Field::Hierarchical),
    ("lakemount.real-permissions", Field::RealPermissions),
    ("lakemount.gen2", Field::Gen2),
    ("lakemount.read-only", Field::ReadOnly),
    ("lakemount.write-back", Field::WriteBack),
    ("lakemount.freshness", Field::Freshness),
    ("lakemount.access", Field::Access),
    ("fs.azure.account.key", Field::AccountKey),
    ("fs.azure.sas.fixed.token", Field::Sas),
    ("fs.azure.sas", Field::Sas),
    ("fs.azure.sas.token.provider.type", Field::SasProvider),
    ("fs.azure.account.auth.type", Field::AuthType),
    ("fs.azure.account.oauth.provider.type", Field::Provider),
    ("fs.azure.account.oauth2.client.id", Field::ClientId),
    ("fs.azure.account.oauth2.client.secret", Field::ClientSecret),
    ("fs.azure.account.oauth2.client.endpoint", Field::TokenEndpoint),
    ("fs.azure.account.oauth2.msi.tenant", Field::Tenant),
    ("fs.azure.account.oauth2.msi.endpoint", Field::MsiEndpoint),
    ("fs.azure.account.oauth2.msi.authority", Field::Authority),
    ("fs.azure.account.oauth2.token.file", Field::TokenFile),
    ("fs.azure.account.oauth2.refresh.token", Field::RefreshToken),
    ("fs.azure.account.oauth2.refresh.token.endpoint", Field::TokenEndpoint),
    ("fs.azure.account.oauth2.refresh.endpoint", Field::TokenEndpoint),
    ("fs.azure.account.oauth2.user.name", Field::UserName),
    ("fs.azure.account.oauth2.user.password", Field::Password),
    ("fs.azure.account.custom.token.provider.class", Field::PlugIn),
    ("fs.azure.account.keyprovider", Field::PlugIn),
    ("fs.azure.shellkeyprovider.script", Field::PlugIn),
    ("fs.azure.account.hns.enabled", Field::Hierarchical),
    ("fs.azure.abfs.endpoint", Field::Endpoint),
    ("fs.adl.oauth2.access.token.provider.type", Field::Provider),
    ("fs.adl.oauth2.access.token.provider", Field::PlugIn),
    ("fs.adl.oauth2.client.id", Field::ClientId),
    ("fs.adl.oauth2.credential", Field::ClientSecret),
    ("fs.adl.oauth2.refresh.url", Field::TokenEndpoint),
    ("fs.s3a.access.key", Field::S3AccessKey),
    ("fs.s3a.secret.key", Field::S3SecretKey),
    ("fs.s3a.session.token", Field::S3SessionToken),
    ("fs.s3a.aws.credentials.provider", Field::S3Provider),
    ("fs.s3a.endpoint", Field::Endpoint),
    ("fs.s3a.endpoint.region", Field::Region),
];

/// An unknown key with one of these in its name is a misspelt credential, not some tuning of Hadoop's.
const CREDENTIAL_WORDS: [&str; 9] = ["acc", "auth", "sas", "key", "secret", "token", "cred", "passw", "client"];

impl Field {
    pub fn name(self) -> &'static str {
        KEYS.iter().find(|(_, field)| *field == self).map_or("", |(name, _)| name)
    }
}

/// One config key, taken apart.
struct Key {
    stem: &'static str,
    field: Field,
    /// The host, account or bucket that it is limited to, or empty.
    target: String,
}

impl Key {
    fn parse(name: &str) -> Option<Key> {
        let name = name.to_ascii_lowercase().replace("dfs.adls.", "fs.adl.");
        let name = if name.starts_with("lakemount.") { name.replace('_', "-") } else { name };
        let keys = KEYS.iter().filter_map(|&(stem, field)| {
            let target = match stem {
                _ if name == stem => "",
                _ if stem.starts_with("fs.azure.") => name.strip_prefix(stem)?.strip_prefix('.')?,
                _ if stem.starts_with("fs.adl.") => name.strip_prefix("fs.adl.account.")?.strip_suffix(&stem[6..])?,
                _ => name.strip_prefix("fs.s3a.bucket.")?.strip_suffix(stem.strip_prefix("fs.s3a")?)?,
            };
            Some(Key { stem, field, target: target.to_owned() })
        });
        keys.max_by_key(|key| key.stem.len())
    }

    /// How closely this key aims at `source`, where the closest wins; `None` if it is for another.
    fn closeness(&self, source: &Source, container: Option<&Container>) -> Result<Option<u8>> {
        let target = self.target.as_str();
        if self.stem.starts_with("lakemount.") {
            return Ok(Some(3));
        }
        if self.stem.starts_with("fs.s3a.") != matches!(source, Source::S3 { .. }) {
            return Ok(None);
        }
        if target.is_empty() {
            return Ok(Some(0));
        }
        let Some(container) = container.filter(|_| self.stem.starts_with("fs.azure.")) else {
            let own = matches!(source, Source::S3 { bucket: name, .. } | Source::Gen1 { account: name, .. } if name == target);
            return Ok(own.then_some(1));
        };
        let host = |host| Container::on_host(host, "").map(|named| named.blob_host());
        let (name, rest) = target.split_once('.').unwrap_or_default();
        match (host(target), host(rest)) {
            _ if target == container.account => Ok(Some(1)),
            (Some(host), _) if host == container.blob_host() => Ok(Some(1)),
            (_, Some(host)) if name.len() <= 63 => {
                Ok((host == container.blob_host() && name.eq_ignore_ascii_case(&container.name)).then_some(2))
            }
            (Some(_), _) => Ok(None),
            _ => Err(self.misdirected(source, Some(container))),
        }
    }

    /// The name is not repeated, as a well-known example puts the key itself there.
    fn misdirected(&self, source: &Source, container: Option<&Container>) -> Error {
        let expected = match container {
            Some(container) if self.field == Field::Sas => container.sas_key(),
            Some(container) if self.stem.starts_with("fs.azure.") => format!("{}.{}", self.stem, container.blob_host()),
            _ => return invalid(format!("the {} setting is not for {source}; remove or correct it", self.stem)),
        };
        invalid(format!("a config key that begins {} is not for this source; the name should be {expected}", self.stem))
    }
}

pub fn is_secret(name: &str) -> bool {
    Key::parse(name).is_some_and(|key| key.field < Field::Auth)
}

pub(super) fn is_credential(name: &str) -> bool {
    Key::parse(name).is_some_and(|key| key.field < Field::Endpoint)
}

/// The values that apply to one source, by meaning.
#[derive(Clone)]
pub(super) struct Selected {
    /// The source itself, or where a Gen1 source has moved.
    pub source: Source,
    values: BTreeMap<Field, String>,
    /// How many keys only tune Hadoop or Spark.
    pub ignored: usize,
}

impl Selected {
    pub fn new(given: &Source, config: &Config) -> Result<Selected> {
        let source = migrated(given, config)?;
        let container = if let Source::Azure { container, .. } = &source { Some(container) } else { None };
        let (mut best, mut ignored, mut for_another) = (BTreeMap::<Field, (u8, &str)>::new(), 0, None);
        for (name, value) in config.iter() {
            let Some(key) = Key::parse(name) else {
                check_ignorable(name)?;
                ignored += 1;
                continue;
            };
            let Some(closeness) = key.closeness(given, container)? else {
                for_another = for_another.or((key.field < Field::Endpoint).then_some(key));
                continue;
            };
            check_value(&key, value)?;
            match best.get(&key.field) {
                Some(&(other, _)) if other > closeness => {}
                Some(&(other, earlier)) if other == closeness && earlier != value => {
                    return Err(invalid(format!("{} is given twice, with different values; keep one", key.stem)));
                }
                _ => drop(best.insert(key.field, (closeness, value))),
            }
        }
        // Settings for other accounts may come along, but must not leave this one anonymous.
        if let Some(key) = for_another.filter(|_| !best.keys().any(|field| *field < Field::Endpoint)) {
            return Err(key.misdirected(given, container));
        }
        let values = best.into_iter().map(|(field, (_, value))| (field, value.to_owned())).collect();
        Ok(Selected { source, values, ignored })
    }

    /// The same, with each reference replaced by what it stands for.
    pub fn resolved(mut self, resolve: impl Fn(&str) -> Result<String>) -> Result<Selected> {
        for (field, value) in self.values.iter_mut().filter(|(_, value)| has_reference(value)) {
            *value = tidy(&resolve(value)?).to_owned();
            if value.is_empty() {
                return Err(invalid(format!("the secret for {} is empty; put its value again", field.name())));
            }
        }
        Ok(self)
    }

    pub fn get(&self, field: Field) -> Option<&str> {
        self.values.get(&field).map(String::as_str)
    }

    pub fn require(&self, field: Field, purpose: &str) -> Result<&str> {
        self.get(field).ok_or_else(|| invalid(format!("{purpose} needs --config {}=...", field.name())))
    }

    pub fn flag(&self, field: Field) -> Result<Option<bool>> {
        let parse = |value: &str| value.to_ascii_lowercase().parse();
        let flag = self.get(field).map(parse).transpose();
        flag.map_err(|_| invalid(format!("{} is either true or false", field.name())))
    }

    /// The address of a service. Plain HTTP would show the data, and a SAS or token, to the network.
    pub fn endpoint(&self, text: &str) -> Result<Url> {
        let url = Url::parse(&if text.contains("://") { text.to_owned() } else { format!("https://{text}") }).ok();
        let is_plain = |url: &Url| url.query().is_none() && url.fragment().is_none() && !url.authority().contains('@');
        let url = url.filter(|url| matches!(url.scheme(), "http" | "https") && is_plain(url)).ok_or_else(|| {
            invalid("an endpoint is an address such as https://HOST or http://127.0.0.1:10000/ACCOUNT, with nothing after it")
        })?;
        if url.scheme() == "http" && !is_loopback(&url) && self.flag(Field::AllowHttp)? != Some(true) {
            return Err(invalid(format!(
                "plain HTTP to {} is not encrypted; use https://, or add --config lakemount.allow-http=true",
                url.authority()
            )));
        }
        Ok(url)
    }

    pub fn credential_fields(&self) -> impl Iterator<Item = Field> {
        self.values.keys().copied().filter(|field| *field < Field::Endpoint)
    }
}

fn migrated(source: &Source, config: &Config) -> Result<Source> {
    let Source::Gen1 { folder, .. } = source else { return Ok(source.clone()) };
    match config.get(Field::Gen2.name()).map(str::parse).transpose()? {
        Some(gen2 @ Source::Azure { .. }) => Ok(gen2.join(folder)),
        _ => Err(invalid(
            "Data Lake Storage Gen1 (adl://) was retired on 2024-02-29; name the place that its root was migrated to \
             with --config lakemount.gen2=abfss://CONTAINER@ACCOUNT.dfs.core.windows.net/, or mount that address",
        )),
    }
}

fn check_value(key: &Key, value: &str) -> Result<()> {
    let stem = key.stem;
    if value.is_empty() {
        return Err(invalid(format!("{stem} has no value; if it came from a shell variable, that is not set")));
    }
    if let Some(unfilled) = placeholder(value).filter(|found| key.field != Field::Password || *found == value) {
        return Err(invalid(format!("{stem} still holds the placeholder {unfilled}; put the real value there")));
    }
    if value.starts_with("dbutils.secrets.get") || value.starts_with("{secrets/") {
        return Err(invalid(format!("write the secret for {stem} as {{{{secrets/SCOPE/KEY}}}}")));
    }
    if key.field >= Field::Auth && ["sig=", "AccountKey="].iter().any(|part| value.contains(part)) {
        return Err(invalid(format!("{stem} holds a credential; give that as fs.azure.account.key or fs.azure.sas")));
    }
    Ok(())
}

fn check_ignorable(name: &str) -> Result<()> {
    let lower = name.to_ascii_lowercase();
    let is_plain = name.len() <= 100 && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-_".contains(&byte));
    let is_foreign = ["fs.azure.", "fs.s3a.", "spark."].iter().any(|prefix| lower.starts_with(prefix));
    let is_credential = CREDENTIAL_WORDS
        .iter()
        .any(|word| lower.replace("style.access", "").replace("check.access", "").contains(word));
    if is_plain && is_foreign && !is_credential {
        return Ok(());
    }
    let distance = |stem: &str| strsim::levenshtein(&lower.chars().take(stem.len() + 1).collect::<String>(), stem);
    let nearest = KEYS.iter().min_by_key(|(stem, _)| distance(stem) as isize * 4 - stem.len() as isize);
    let hint = match nearest.filter(|(stem, _)| distance(stem) <= stem.len() / 3) {
        Some((stem, _)) => format!("did you mean {stem}?"),
        None => "docs/credentials.md lists the keys".to_owned(),
    };
    // Only plain words are repeated: anything else may be a secret in the wrong place.
    let is_word = |part: &&str| {
        part.len() <= 16 && part.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'-' | b'_' | b'2' | b'3'))
    };
    let words: Vec<&str> = name.split('.').take_while(is_word).take(8).collect();
    let shown = words.join(".");
    Err(invalid(format!("unknown config key \"{shown}{}\"; {hint}", if shown == name { "" } else { "..." })))
}
