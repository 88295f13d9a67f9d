//! A fresh, empty store of each kind, and a way past it to the service behind.

use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, LazyLock};

use base64::prelude::*;
use bytes::Bytes;
use http_body_util::BodyExt;
use lakemount::error::{ErrorKind, Result};
use lakemount::net::{encode_path, encode_query};
use lakemount::source::{Config, Http, Source, connect};
use lakemount::store::{Change, Details, ListRequest, Listed, Object, Pinned, Store, random_id};
use ring::hmac;
use serde_json::{Value, json};
use testserver::{FLAT_ACCOUNT, HIERARCHICAL_ACCOUNT, KEY, TestServer};

pub struct Fixture {
    pub store: Arc<dyn Store>,
    pub source: Source,
    pub config: Config,
    /// The container's URL and a SAS that may do anything.
    outside: Option<(String, String)>,
    server: Option<TestServer>,
    _folder: Option<tempfile::TempDir>,
}

/// Its port. The shell ends Azurite when this process lets go of its input.
static AZURITE: LazyLock<(u16, Child)> = LazyLock::new(|| {
    let tools =
        std::env::var_os("LAKEMOUNT_TOOLS").map_or(Path::new(env!("CARGO_MANIFEST_DIR")).join(".tools"), PathBuf::from);
    let program = tools.join("node_modules/.bin/azurite-blob");
    assert!(program.exists(), "{program:?} is missing; scripts/test installs it");
    let script = r#""$0" --blobHost 127.0.0.1 --blobPort 0 --inMemoryPersistence --disableTelemetry \
        --skipApiVersionCheck --silent & exec >&-; read _; kill -9 $!"#;
    let mut command = Command::new("sh");
    command.args(["-c", script]).arg(program).env("AZURITE_ACCOUNTS", format!("{FLAT_ACCOUNT}:{KEY}"));
    let mut shell = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    let mut lines = BufReader::new(shell.stdout.as_mut().unwrap()).lines().map(std::io::Result::unwrap);
    let line = lines.find(|line| line.contains("listens on")).expect("Azurite did not start");
    (line.rsplit(':').next().unwrap().trim().parse().unwrap(), shell)
});

impl Fixture {
    pub async fn local() -> Fixture {
        let folder = tempfile::tempdir().unwrap();
        let (source, config) = (Source::File(folder.path().to_owned()), Config::default());
        Fixture {
            store: open(&source, &config).await.unwrap(),
            source,
            config,
            outside: None,
            server: None,
            _folder: Some(folder),
        }
    }

    pub async fn azurite() -> Fixture {
        Fixture::azure(format!("http://127.0.0.1:{}/{FLAT_ACCOUNT}", AZURITE.0), FLAT_ACCOUNT, None).await
    }

    pub async fn flat() -> Fixture {
        let server = TestServer::start().unwrap();
        Fixture::azure(server.endpoint(FLAT_ACCOUNT), FLAT_ACCOUNT, Some(server)).await
    }

    pub async fn lake() -> Fixture {
        let server = TestServer::start().unwrap();
        Fixture::azure(server.endpoint(HIERARCHICAL_ACCOUNT), HIERARCHICAL_ACCOUNT, Some(server)).await
    }

    /// Only faults that leave no doubt about an outcome; `faults` has the others.
    pub async fn flat_in_a_storm() -> Fixture {
        let fixture = Fixture::flat().await;
        fixture.control("model", json!({ "busy": 0.15, "empty_page": 0.3, "page_size": 3 }));
        fixture.control("script", json!({ "fault": "cut", "writes": false, "skip": 2, "times": 3 }));
        fixture
    }

    pub async fn flat_by_sas() -> Fixture {
        let fixture = Fixture::flat().await;
        fixture.with_credential(&[("fs.azure.sas.fixed.token", &account_sas(FLAT_ACCOUNT, "rwdlac"))]).await
    }

    pub async fn lake_by_token() -> Fixture {
        let fixture = Fixture::lake().await;
        fixture.control("principal", json!({ "client_id": "app", "secrets": ["s"] }));
        let endpoint = format!("{}/oauth2/v2.0/token", fixture.server.as_ref().unwrap().endpoint("tenant"));
        let settings = [
            ("fs.azure.account.oauth2.client.id", "app"),
            ("fs.azure.account.oauth2.client.secret", "s"),
            ("fs.azure.account.oauth2.client.endpoint", &endpoint),
        ];
        fixture.with_credential(&settings).await
    }

    async fn azure(endpoint: String, account: &str, server: Option<TestServer>) -> Fixture {
        let container = format!("c{:032x}", random_id());
        let outside = (format!("{endpoint}/{container}"), account_sas(account, "rwdlacupt"));
        assert_eq!(send(&outside, "PUT", "", "restype=container", &[], b"").await.status(), 201);
        let source = format!("wasbs://{container}@{account}.blob.core.windows.net/").parse().unwrap();
        let config = Config::from_iter([("lakemount.endpoint", endpoint.as_str()), ("fs.azure.account.key", KEY)]);
        Fixture {
            store: open(&source, &config).await.unwrap(),
            source,
            config,
            outside: Some(outside),
            server,
            _folder: None,
        }
    }

    async fn with_credential(mut self, settings: &[(&str, &str)]) -> Fixture {
        self.config.remove_credential();
        self.with_settings(settings).await
    }

    pub async fn with_settings(mut self, settings: &[(&str, &str)]) -> Fixture {
        self.config.merge(settings.iter().copied().collect());
        self.store = open(&self.source, &self.config).await.unwrap();
        self
    }

    pub fn control(&self, command: &str, argument: Value) -> Value {
        self.server.as_ref().expect("only the test server is steered").control(command, argument)
    }

    pub fn names(&self) -> Value {
        let Source::Azure { container, .. } = &self.source else { panic!("not Azure") };
        json!({ "account": container.account, "container": container.name })
    }

    /// A request of another client's, which must succeed.
    pub async fn outside(
        &self,
        method: &str,
        key: &str,
        query: &str,
        headers: &[(&str, &str)],
        body: &[u8],
    ) -> http::Response<String> {
        let reply =
            send(self.outside.as_ref().unwrap(), method, &format!("/{}", encode_path(key)), query, headers, body).await;
        assert!(reply.status().is_success(), "{method} {key}?{query}: {}", reply.body());
        reply
    }

    pub async fn header(&self, key: &str, query: &str, name: &str) -> Option<String> {
        let reply = self.outside("HEAD", key, query, &[], b"").await;
        reply.headers().get(name).map(|value| value.to_str().unwrap().to_owned())
    }

    pub async fn try_put(&self, key: &str, replaces: Option<&Object>, data: &[u8]) -> Result<Object> {
        let details = replaces.map(|old| old.details.clone()).unwrap_or_default();
        self.store.put(change(key, replaces, &details), Bytes::copy_from_slice(data)).await
    }

    pub async fn put(&self, key: &str, data: &[u8]) -> Object {
        self.try_put(key, None, data).await.unwrap()
    }

    pub async fn stat(&self, key: &str) -> Object {
        self.store.stat(key).await.unwrap().unwrap_or_else(|| panic!("{key:?} is missing"))
    }

    pub async fn get(&self, key: &str) -> Vec<u8> {
        let object = self.stat(key).await;
        let mut data = vec![0; object.size as usize];
        self.store.read(pin(key, &object), 0, &mut data).await.unwrap();
        data
    }

    pub async fn list(&self, prefix: &str, recursive: bool, limit: Option<usize>) -> Vec<Listed> {
        let mut request = ListRequest { prefix: prefix.to_owned(), recursive, limit, ..ListRequest::default() };
        let mut entries = Vec::new();
        loop {
            let page = self.store.list(&request).await.unwrap();
            assert!(limit.is_none_or(|limit| page.entries.len() <= limit));
            entries.extend(page.entries);
            request.marker = page.next;
            if request.marker.is_none() {
                return entries;
            }
        }
    }

    /// Sorted, and with a final slash on each folder however the store shows it.
    pub async fn keys(&self, prefix: &str, recursive: bool, limit: Option<usize>) -> Vec<String> {
        let is_folder = |entry: &Listed| {
            entry.object.as_ref().is_some_and(|object| object.kind == lakemount::store::ObjectKind::Folder)
        };
        let name =
            |entry: Listed| if is_folder(&entry) && !entry.key.ends_with('/') { entry.key + "/" } else { entry.key };
        let mut keys: Vec<String> = self.list(prefix, recursive, limit).await.into_iter().map(name).collect();
        keys.sort();
        keys
    }
}

pub async fn open(source: &Source, config: &Config) -> Result<Arc<dyn Store>> {
    Ok(connect(&Http::default(), source, config, Arc::new(|value| Ok(value.to_owned()))).await?.store)
}

async fn send(
    (container, sas): &(String, String),
    method: &str,
    path: &str,
    query: &str,
    headers: &[(&str, &str)],
    body: &[u8],
) -> http::Response<String> {
    let request = http::Request::builder().method(method).uri(format!("{container}{path}?{sas}&{query}"));
    let request =
        request.header("x-direct", "1").header("x-ms-version", "2023-11-03").header("content-length", body.len());
    let request = headers.iter().fold(request, |request, (name, value)| request.header(*name, *value));
    let request = request.body(lakemount::net::payload(Bytes::copy_from_slice(body))).unwrap();
    let (head, body) = Http::default().send(request).await.unwrap().into_parts();
    http::Response::from_parts(head, String::from_utf8_lossy(&body.collect().await.unwrap().to_bytes()).into_owned())
}

fn account_sas(account: &str, permissions: &str) -> String {
    let text = format!("{account}\n{permissions}\nb\nsco\n\n2099-01-01T00:00:00Z\n\n\n2021-12-02\n\n");
    let key = hmac::Key::new(hmac::HMAC_SHA256, &BASE64_STANDARD.decode(KEY).unwrap());
    let signature = BASE64_STANDARD.encode(hmac::sign(&key, text.as_bytes()));
    format!(
        "sv=2021-12-02&ss=b&srt=sco&se=2099-01-01T00:00:00Z&{}",
        encode_query([("sp", permissions), ("sig", &signature)])
    )
}

pub fn change<'a>(key: &'a str, replaces: Option<&'a Object>, details: &'a Arc<Details>) -> Change<'a> {
    Change { key, replaces, details, id: random_id() }
}

pub fn pin<'a>(key: &'a str, object: &'a Object) -> Pinned<'a> {
    Pinned { key, object }
}

pub fn details(metadata: &[(&str, &str)], headers: &[(&str, &str)]) -> Arc<Details> {
    let own = |pairs: &[(&str, &str)]| pairs.iter().map(|&(name, value)| (name.to_owned(), value.to_owned())).collect();
    Arc::new(Details { metadata: own(metadata), headers: own(headers), ..Details::default() })
}

pub fn noise(seed: u64, len: usize) -> Vec<u8> {
    let mut data = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut data);
    data
}

#[track_caller]
pub fn assert_fails<T>(outcome: Result<T>, kind: ErrorKind) -> String {
    let Err(error) = outcome else { panic!("it succeeded, instead of failing with {kind:?}") };
    assert_eq!(error.kind, kind, "{error}");
    error.message
}
