//! Requests to a hub, with the system's certificates and proxies. Redirects are followed here, and
//! not by the library, so that the token goes to the hub's origin and to no other.

use std::cell::Cell;
use std::io::ErrorKind;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use ureq::http::{HeaderMap, Method, Request, Response, Uri};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body, Timeout};

use super::Hub;
use super::fault::Fault;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const MOST_REDIRECTS: usize = 10;
/// Headers of the hub's redirect that are copied to the final answer, since the CDN lacks them.
const CARRIED_HEADERS: [&str; 2] = ["x-repo-commit", "x-linked-etag"];

pub(super) type Answer = Response<Body>;

pub(super) struct Client {
    agent: Agent,
    endpoint: String,
    token: Option<String>,
    /// Before the first successful connection, a failure to connect is taken to mean no network.
    has_connected: Cell<bool>,
}

impl Client {
    pub fn new(hub: &Hub) -> Self {
        #[allow(deprecated, reason = "only for its lack of post-quantum key exchange")]
        let provider = rustls::crypto::ring::default_provider();
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(Arc::new(provider));
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .user_agent(concat!("paceline/", env!("CARGO_PKG_VERSION")))
            .http_status_as_error(false)
            .max_redirects(0)
            .timeout_resolve(Some(CONNECT_TIMEOUT))
            .timeout_connect(Some(CONNECT_TIMEOUT))
            .timeout_per_read(Some(hub.timeout));
        Self {
            agent: config.build().new_agent(),
            endpoint: hub.endpoint.clone(),
            token: hub.token.clone(),
            has_connected: Cell::new(false),
        }
    }

    /// The answer that describes `path`. For a large file that is itself a redirect.
    pub fn head(&self, path: &str) -> Result<Answer, Fault> {
        self.follow(Method::HEAD, path, 0)
    }

    /// The content of `path`, if possible from byte `start` on.
    pub fn get(&self, path: &str, start: u64) -> Result<Answer, Fault> {
        self.follow(Method::GET, path, start)
    }

    /// Any answer but a refusal or a server's failure. A 404 is the caller's to judge.
    fn follow(&self, method: Method, path: &str, start: u64) -> Result<Answer, Fault> {
        let (mut url, mut carried) = (format!("{}/{path}", self.endpoint), HeaderMap::new());
        for redirects in 0..=MOST_REDIRECTS {
            let mut answer = self.send(&method, &url, start)?;
            for name in CARRIED_HEADERS {
                if let Some(value) = answer.headers().get(name) {
                    carried.entry(name).or_insert_with(|| value.clone());
                }
            }
            let describes = method == Method::HEAD && header(&answer, "x-linked-size").is_some();
            match header(&answer, "location") {
                Some(location) if answer.status().is_redirection() && !describes => {
                    url = redirected(&url, location);
                }
                _ => {
                    answer.headers_mut().extend(carried);
                    return judge(answer, &url, redirects > 0);
                }
            }
        }
        Err(Fault::Refused("the server redirects without end".to_owned()))
    }

    fn send(&self, method: &Method, url: &str, start: u64) -> Result<Answer, Fault> {
        let mut request =
            Request::builder().method(method).uri(url).header("Accept-Encoding", "identity");
        if start > 0 {
            request = request.header("Range", format!("bytes={start}-"));
        }
        if let Some(token) = &self.token
            && origin(url).is_some_and(|it| Some(it) == origin(&self.endpoint))
        {
            request = request.header("Authorization", format!("Bearer {token}"));
        }
        let request = request.body(()).map_err(|error| {
            Fault::Refused(format!("HF_ENDPOINT or the token makes no valid request ({error})"))
        })?;
        let answer = self.agent.run(request).map_err(|error| {
            if is_broken_connection(&error) || self.has_connected.get() {
                Fault::passing(format!("the connection to {} failed ({error})", host(url)))
            } else {
                Fault::Unreachable(error.to_string())
            }
        })?;
        self.has_connected.set(true);
        Ok(answer)
    }
}

fn judge(answer: Answer, url: &str, is_redirected: bool) -> Result<Answer, Fault> {
    let status = answer.status();
    let cause = || {
        let words = header(&answer, "x-error-message").map(|words| format!(" (\"{words}\")"));
        format!("{} answered with status {status}{}", host(url), words.unwrap_or_default())
    };
    match (status.as_u16(), header(&answer, "x-error-code")) {
        (_, Some("GatedRepo")) => Err(Fault::Gated),
        (_, Some("RevisionNotFound")) => Err(Fault::UnknownRevision),
        (_, Some("RepoNotFound")) => Err(Fault::UnknownModel),
        (..=399 | 404 | 416, _) => Ok(answer),
        (408 | 429 | 500.., _) => Err(Fault::Passing { cause: cause(), wait: asked_wait(&answer) }),
        // A CDN refuses a signed link that has expired, and the hub gives a new one each time.
        (401 | 403, None) if is_redirected => Err(Fault::passing(cause())),
        (401, _) => Err(Fault::UnknownModel),
        _ => Err(Fault::Refused(cause())),
    }
}

/// The wait that `answer` asks for: by `Retry-After`, in seconds or as a date, or by the hub's
/// `RateLimit`, such as `"api";r=0;t=55`.
fn asked_wait(answer: &Answer) -> Option<Duration> {
    let seconds = |text: &str| Duration::try_from_secs_f64(text.trim().parse().ok()?).ok();
    let date = |name: &str| httpdate::parse_http_date(header(answer, name)?).ok();
    // The server's own clock, since this machine's may be off.
    let now = || date("date").unwrap_or_else(SystemTime::now);
    let rate_limit = || {
        let limit = header(answer, "ratelimit").filter(|_| answer.status() == 429)?;
        seconds(limit.split([';', ',']).find_map(|part| part.trim().strip_prefix("t="))?)
    };
    (header(answer, "retry-after").and_then(seconds))
        .or_else(|| date("retry-after")?.duration_since(now()).ok())
        .or_else(rate_limit)
}

/// Whether the connection was made, and then failed.
fn is_broken_connection(error: &ureq::Error) -> bool {
    use ErrorKind::{BrokenPipe, ConnectionAborted, ConnectionReset, UnexpectedEof};
    match error {
        ureq::Error::Io(error) => {
            matches!(error.kind(), BrokenPipe | ConnectionAborted | ConnectionReset | UnexpectedEof)
        }
        ureq::Error::Timeout(step) => !matches!(step, Timeout::Resolve | Timeout::Connect),
        ureq::Error::Protocol(_) => true,
        _ => false,
    }
}

pub(super) fn header<'a>(answer: &'a Answer, name: &str) -> Option<&'a str> {
    answer.headers().get(name)?.to_str().ok()
}

/// The scheme, host and port of `url`.
fn origin(url: &str) -> Option<(String, String, u16)> {
    let uri: Uri = url.parse().ok()?;
    let scheme = uri.scheme_str()?.to_lowercase();
    let port = uri.port_u16().unwrap_or(if scheme == "https" { 443 } else { 80 });
    Some((scheme, uri.host()?.to_lowercase(), port))
}

/// For messages, which must not show a link's signature.
fn host(url: &str) -> String {
    origin(url).map_or_else(|| "the server".to_owned(), |(_, host, _)| host)
}

/// Where a redirect from `url` to `location` leads.
fn redirected(url: &str, location: &str) -> String {
    let steps: Vec<&str> = url.split('?').next().unwrap_or(url).split('/').collect();
    let start = |count: usize| steps[..count.min(steps.len())].join("/");
    match location {
        _ if origin(location).is_some() => location.to_owned(),
        _ if location.starts_with("//") => start(1) + location,
        _ if location.starts_with('/') => start(3) + location,
        _ => start((steps.len() - 1).max(3)) + "/" + location,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_origin_is_scheme_host_and_port() {
        let hub = origin("https://hub.example/mirror");
        assert_eq!(origin("https://HUB.example:443/a?b"), hub);
        for other in ["http://hub.example", "https://hub.example:8443", "https://cdn.hub.example"] {
            assert_ne!(origin(other), hub, "{other}");
        }
    }

    #[test]
    fn a_redirect_may_be_relative() {
        for (location, expected) in [
            ("http://cdn.example/x", "http://cdn.example/x"),
            ("//cdn.example/x", "https://cdn.example/x"),
            ("/x?to=http://y", "https://hub.example:1/x?to=http://y"),
            ("x", "https://hub.example:1/a/x"),
        ] {
            assert_eq!(redirected("https://hub.example:1/a/b?c=/d", location), expected);
        }
    }
}
