//! The hub's `resolve` address, over HTTP, with the system's certificates and proxies.

use std::fs::File;
use std::io::{self, Read, Write};
use std::sync::Arc;
use std::time::Duration;

use ureq::config::RedirectAuthHeaders;
use ureq::http::Response;
use ureq::tls::{RootCerts, TlsConfig};
use ureq::typestate::WithoutBody;
use ureq::{Agent, Body, RequestBuilder};

use super::{CONFIG_FILE, Hub, TOKENIZER_FILE};
use crate::Error;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const MOST_REDIRECTS: usize = 5;
/// How often in a row a download may break off without having gained a byte.
const ATTEMPTS: u32 = 3;

/// One model on a hub.
pub(super) struct Remote<'a> {
    hub: &'a Hub,
    model: &'a str,
    agent: Agent,
}

/// The content of a file.
pub(super) struct Blob {
    pub url: String,
    /// Its name in the cache.
    pub hash: String,
    pub bytes: u64,
}

/// Why the hub gave no file.
pub(super) enum Fault {
    Offline,
    Unknown,
    Gated,
    Unreachable(String),
    Disk(io::Error),
}

impl<'a> Remote<'a> {
    pub fn new(hub: &'a Hub, model: &'a str) -> Self {
        #[allow(deprecated, reason = "only for its lack of post-quantum key exchange")]
        let provider = rustls::crypto::ring::default_provider();
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(Arc::new(provider));
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .user_agent(concat!("paceline/", env!("CARGO_PKG_VERSION")))
            .http_status_as_error(false)
            // Large files come from other hosts, which must not see the token.
            .redirect_auth_headers(RedirectAuthHeaders::SameHost)
            .timeout_resolve(Some(CONNECT_TIMEOUT))
            .timeout_connect(Some(CONNECT_TIMEOUT))
            .timeout_per_read(Some(hub.timeout));
        Self { hub, model, agent: config.build().new_agent() }
    }

    /// The commit of `main`. A repository that holds only a tokenizer has no config.
    pub fn newest_commit(&self) -> Result<String, Fault> {
        for file in [CONFIG_FILE, TOKENIZER_FILE] {
            let (_, response) = self.head("main", file)?;
            match header(&response, "x-repo-commit") {
                Some(commit) if is_hash(commit) => return Ok(commit.to_owned()),
                _ if response.status() == 404 => {}
                _ => return Err(not_a_hub("commit")),
            }
        }
        Err(Fault::Unknown)
    }

    /// The file's hash and size, if the commit has such a file.
    pub fn describe(&self, commit: &str, file: &str) -> Result<Option<Blob>, Fault> {
        let (url, response) = self.head(commit, file)?;
        if response.status() == 404 {
            return Ok(None);
        }
        let either = |first, second| header(&response, first).or_else(|| header(&response, second));
        let tag = either("x-linked-etag", "etag");
        let hash = tag.map(|tag| tag.trim_start_matches("W/").trim_matches('"'));
        let hash = hash.filter(|hash| is_hash(hash)).ok_or_else(|| not_a_hub("hash"))?;
        let bytes = either("x-linked-size", "content-length").and_then(|size| size.parse().ok());
        let bytes = bytes.ok_or_else(|| not_a_hub("size"))?;
        Ok(Some(Blob { url, hash: hash.to_owned(), bytes }))
    }

    /// Appends to `file` what it lacks of the blob, and goes on after a broken connection.
    pub fn download(
        &self,
        blob: &Blob,
        file: &mut File,
        report: &mut dyn FnMut(u64),
    ) -> Result<(), Fault> {
        let length = |file: &File| file.metadata().map(|data| data.len()).map_err(Fault::Disk);
        let (mut furthest, mut failures) = (0, 0);
        loop {
            let before = length(file)?;
            if before == blob.bytes {
                return Ok(());
            }
            failures = if before > furthest { 1 } else { failures + 1 };
            furthest = furthest.max(before);
            match self.append(blob, file, before, report) {
                Err(Fault::Unreachable(_)) if failures < ATTEMPTS => {
                    std::thread::sleep(Duration::from_millis(250) * failures);
                }
                result => return result,
            }
        }
    }

    fn append(
        &self,
        blob: &Blob,
        file: &mut File,
        mut done: u64,
        report: &mut dyn FnMut(u64),
    ) -> Result<(), Fault> {
        let mut request = self.agent.get(&blob.url);
        if (1..blob.bytes).contains(&done) {
            request = request.header("Range", format!("bytes={done}-"));
        }
        let response = self.send(request)?;
        match response.status().as_u16() {
            206 => {}
            200 => {
                file.set_len(0).map_err(Fault::Disk)?;
                done = 0;
            }
            status => return Err(Fault::Unreachable(format!("it answered with status {status}"))),
        }
        let mut body = response.into_body().into_reader().take(blob.bytes.saturating_sub(done));
        let mut buffer = vec![0; 1 << 20];
        while done < blob.bytes {
            let broke_off = |cause: &dyn std::fmt::Display| {
                let Blob { url, bytes, .. } = blob;
                Fault::Unreachable(format!("{url} broke off at {done} of {bytes} bytes: {cause}"))
            };
            let count = match body.read(&mut buffer) {
                Ok(0) => return Err(broke_off(&"the connection was closed")),
                read => read.map_err(|error| broke_off(&error))?,
            };
            file.write_all(&buffer[..count]).map_err(Fault::Disk)?;
            done += count as u64;
            report(done);
        }
        Ok(())
    }

    /// The answer that describes a file, and its address. Redirects are followed only up to that
    /// answer: for a large file it is itself a redirect, to a host that knows no commits.
    fn head(&self, revision: &str, file: &str) -> Result<(String, Response<Body>), Fault> {
        let endpoint = &self.hub.endpoint;
        let file = file.replace(' ', "%20");
        let mut url = format!("{endpoint}/{}/resolve/{revision}/{file}", self.model);
        let origin: Vec<&str> = endpoint.split('/').take(3).collect();
        for _ in 0..MOST_REDIRECTS {
            let response = self.send(self.agent.head(&url).config().max_redirects(0).build())?;
            let path = header(&response, "location")
                .map(|location| location.strip_prefix(&origin.join("/")).unwrap_or(location));
            match path.filter(|path| path.starts_with('/') && !path.starts_with("//")) {
                Some(path) if header(&response, "x-linked-size").is_none() => {
                    url = origin.join("/") + path;
                }
                _ => return Ok((url, response)),
            }
        }
        Err(Fault::Unreachable("it redirects without end".to_owned()))
    }

    /// Any answer but a refusal or a server's failure. A missing file is the caller's to judge.
    fn send(&self, mut request: RequestBuilder<WithoutBody>) -> Result<Response<Body>, Fault> {
        if let Some(token) = &self.hub.token {
            request = request.header("Authorization", format!("Bearer {token}"));
        }
        let response = request.header("Accept-Encoding", "identity").call();
        let response = response.map_err(|error| Fault::Unreachable(error.to_string()))?;
        match (response.status().as_u16(), header(&response, "x-error-code")) {
            (_, Some("GatedRepo")) => Err(Fault::Gated),
            (401 | 403, _) | (_, Some("RepoNotFound")) => Err(Fault::Unknown),
            (..=399 | 404, _) => Ok(response),
            (status, _) => Err(Fault::Unreachable(format!("it answered with status {status}"))),
        }
    }
}

impl Fault {
    pub fn explain(&self, hub: &Hub, model: &str) -> Error {
        let Hub { endpoint, cache, .. } = hub;
        let token = match hub.token {
            Some(_) => "check that the token in HF_TOKEN, or from `hf auth login`, may read it",
            None => "set HF_TOKEN to a token that may read it",
        };
        match self {
            Self::Offline => Error::input(format!(
                "{model} is not a folder, and HF_HUB_OFFLINE forbids fetching it into {}; \
                 unset that, or name a folder",
                cache.display()
            )),
            Self::Unknown => Error::input(format!(
                "{model} is not a folder, and {endpoint} shows no model of that name. \
                 Check the spelling; if it is private, {token}"
            )),
            Self::Gated => Error::input(format!(
                "{model} is gated: ask for access at {endpoint}/{model}, and {token}"
            )),
            Self::Unreachable(cause) => Error::failure(format!(
                "{model} is not a folder, and cannot be fetched from {endpoint}: {cause}. \
                 Check the network, HTTPS_PROXY and SSL_CERT_FILE, or name a folder"
            )),
            Self::Disk(error) => Error::writing(cache, format!("{error}; HF_HOME moves the cache")),
        }
    }
}

fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

fn not_a_hub(what: &str) -> Fault {
    Fault::Unreachable(format!("its answer names no {what}, as a model hub's would"))
}

/// Commits and blobs become file names, so a server's word for them is checked.
pub(super) fn is_hash(text: &str) -> bool {
    let allowed = |byte: u8| byte.is_ascii_alphanumeric() || byte == b'-';
    (1..=128).contains(&text.len()) && text.bytes().all(allowed)
}
