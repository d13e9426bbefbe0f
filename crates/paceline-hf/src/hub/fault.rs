//! Why the hub gave no file, and what the user can do about it.

use std::time::Duration;
use std::{fmt, io};

use paceline_files::Error;

use super::Hub;

/// It displays as the bare cause.
pub(super) enum Fault {
    Offline,
    UnknownModel,
    UnknownRevision,
    Gated,
    /// An answer that another try would not change.
    Refused(String),
    /// No connection could be made.
    Unreachable(String),
    /// Something that another try may get past, after the `wait` that the server asks for.
    Passing {
        cause: String,
        wait: Option<Duration>,
    },
    Disk(io::Error),
}

impl Fault {
    pub fn passing(cause: impl Into<String>) -> Self {
        Self::Passing { cause: cause.into(), wait: None }
    }

    /// The message, with the way out.
    pub fn explain(&self, hub: &Hub, model: &str, revision: &str) -> Error {
        let Hub { endpoint, cache, .. } = hub;
        let token = match hub.token {
            Some(_) => "check that the token in HF_TOKEN, or from `hf auth login`, may read it",
            None => "set HF_TOKEN to a token that may read it",
        };
        let failed = format!("{model} cannot be fetched from {endpoint}: {self}");
        match self {
            Self::Offline => Error::input(format!(
                "HF_HUB_OFFLINE forbids fetching revision {revision} of {model} into {}; unset \
                 that, or name a folder",
                cache.display()
            )),
            Self::UnknownModel => Error::input(format!(
                "{endpoint} shows no model of that name. Check the spelling of {model}; if it is \
                 private, {token}"
            )),
            Self::UnknownRevision => Error::input(format!(
                "{endpoint} shows no branch, tag or commit \"{revision}\" of {model}. Check \
                 model.revision against {endpoint}/{model}"
            )),
            Self::Gated => Error::input(format!(
                "{model} is gated: ask for access at {endpoint}/{model}, and {token}"
            )),
            Self::Refused(_) => Error::input(failed),
            Self::Unreachable(_) => Error::failure(format!(
                "{failed}. Check the network, HTTPS_PROXY and SSL_CERT_FILE, or name a folder"
            )),
            Self::Passing { .. } => Error::failure(format!(
                "{failed}. Try again later; what has arrived soundly is kept"
            )),
            Self::Disk(error) => Error::writing(
                cache,
                format!(
                    "{error}; HF_HUB_CACHE moves the cache, and HF_HUB_OFFLINE=1 only reads it"
                ),
            ),
        }
    }

    /// As [`Self::explain`], while nothing shows that `model` is a name on the hub. It may as well
    /// be a mistyped folder, which is bad input even if there is no network.
    pub fn explain_unresolved(&self, hub: &Hub, model: &str, revision: &str) -> Error {
        let error = self.explain(hub, model, revision);
        match self {
            Self::Offline | Self::UnknownModel | Self::Refused(_) | Self::Unreachable(_) => {
                Error::input(format!("{model} is not a folder, and {error}"))
            }
            _ => error,
        }
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Offline => f.write_str("HF_HUB_OFFLINE is set"),
            Self::UnknownModel => f.write_str("the hub shows no such model"),
            Self::UnknownRevision => f.write_str("the hub shows no such revision"),
            Self::Gated => f.write_str("the model is gated"),
            Self::Refused(cause) | Self::Passing { cause, .. } => f.write_str(cause),
            Self::Unreachable(cause) => write!(f, "no connection could be made ({cause})"),
            Self::Disk(error) => error.fmt(f),
        }
    }
}

impl From<io::Error> for Fault {
    fn from(error: io::Error) -> Self {
        Self::Disk(error)
    }
}
