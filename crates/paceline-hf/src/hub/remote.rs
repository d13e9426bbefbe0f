//! What the hub is asked about one model: commits, listings, and its files' hashes and contents.

use std::fs::File;
use std::io::{Read, Seek, Write};

use serde::Deserialize;

use super::blob::{Blob, is_hash};
use super::fault::Fault;
use super::http::{Answer, Client, header};
use super::retry::Retries;
use super::revision::{DEFAULT_REVISION, is_commit};
use super::{Download, Hub, TOKENIZER_FILE};
use crate::{ADAPTER_CONFIG_FILE, CONFIG_FILE};

/// One model on a hub.
pub(super) struct Remote {
    client: Client,
    model: String,
}

/// What the hub says of a file.
pub(super) enum Description {
    Found(Blob),
    /// The hub confirms that the commit has no such file. That never changes, so it can be cached.
    Absent,
    /// Any other 404.
    NotFound,
}

impl Remote {
    pub fn new(hub: &Hub, model: &str) -> Self {
        Self { client: Client::new(hub), model: model.to_owned() }
    }

    /// The commit that `revision` stands for.
    pub fn commit_of(&self, revision: &str) -> Result<String, Fault> {
        // The hub names the commit even for an absent file, but a mirror may not, so several files
        // are tried. The config is tried twice, in case its first 404 was transient.
        for file in [CONFIG_FILE, TOKENIZER_FILE, ADAPTER_CONFIG_FILE, CONFIG_FILE] {
            let answer = self.client.head(&self.path(revision, file))?;
            check_commit(&answer, revision)?;
            match header(&answer, "x-repo-commit") {
                Some(commit) if is_hash(commit) => return Ok(commit.to_owned()),
                _ if answer.status() == 404 => {}
                _ => return Err(not_a_hub("commit")),
            }
        }
        let has_main = || revision != DEFAULT_REVISION && self.commit_of(DEFAULT_REVISION).is_ok();
        Err(if has_main() { Fault::UnknownRevision } else { Fault::UnknownModel })
    }

    /// The paths of the files in `folder`, unless there is no such folder or the server lists none.
    pub fn list(&self, commit: &str, folder: &str) -> Result<Option<Vec<String>>, Fault> {
        #[derive(Deserialize)]
        struct Item {
            path: String,
        }

        let path = format!("api/models/{}/tree/{commit}/{folder}", self.model);
        let mut answer = match self.client.get(path.trim_end_matches('/'), 0) {
            Ok(answer) if answer.status() == 200 => answer,
            Err(fault @ Fault::Passing { .. }) => return Err(fault),
            _ => return Ok(None),
        };
        let text = (answer.body_mut().read_to_vec())
            .map_err(|error| Fault::passing(format!("the listing broke off ({error})")))?;
        let items = serde_json::from_slice::<Vec<Item>>(&text).ok();
        Ok(items.map(|items| items.into_iter().map(|item| item.path).collect()))
    }

    /// The hash and size of `file`.
    pub fn describe(&self, commit: &str, file: &str) -> Result<Description, Fault> {
        let answer = self.client.head(&self.path(commit, file))?;
        check_commit(&answer, commit)?;
        match (answer.status().as_u16(), header(&answer, "x-error-code")) {
            (404, Some("EntryNotFound")) => return Ok(Description::Absent),
            (404, _) => return Ok(Description::NotFound),
            _ => {}
        }
        let either = |first, second| header(&answer, first).or_else(|| header(&answer, second));
        let tag = either("x-linked-etag", "etag");
        let hash = tag.map(|tag| tag.trim_start_matches("W/").trim_matches('"'));
        let hash = hash.filter(|hash| is_hash(hash)).ok_or_else(|| not_a_hub("hash"))?;
        let bytes = either("x-linked-size", "content-length").and_then(|size| size.parse().ok());
        let bytes = bytes.ok_or_else(|| not_a_hub("size"))?;
        Ok(Description::Found(Blob { hash: hash.to_owned(), bytes }))
    }

    /// Appends to `partial` what it lacks of `file`, and goes on after a broken connection.
    pub fn download(
        &self,
        commit: &str,
        file: &str,
        blob: &Blob,
        partial: &mut File,
        mut retries: Retries,
        progress: &mut dyn FnMut(Download),
    ) -> Result<(), Fault> {
        let (path, model, total) = (self.path(commit, file), &self.model, blob.bytes);
        let mut furthest = partial.stream_position()?;
        loop {
            let report = &mut |done| progress(Download::Bytes { model, file, done, total });
            let Err(fault) = self.append(&path, total, partial, report) else { return Ok(()) };
            let done = partial.stream_position()?;
            if done > furthest {
                furthest = done;
                retries.reset();
            }
            retries.wait_after(fault, progress)?;
        }
    }

    fn append(
        &self,
        path: &str,
        total: u64,
        partial: &mut File,
        report: &mut dyn FnMut(u64),
    ) -> Result<(), Fault> {
        let mut done = partial.stream_position()?;
        if done == total {
            return Ok(());
        }
        let answer = self.client.get(path, done).map_err(|fault| match fault {
            // The hub has just described this file, so the refusal is that of a CDN before it.
            Fault::Refused(cause) => Fault::passing(cause),
            fault => fault,
        })?;
        let status = answer.status();
        let length = header(&answer, "content-length").and_then(|size| size.parse::<u64>().ok());
        let range = header(&answer, "content-range");
        let is_rest = range.is_none_or(|range| range.starts_with(&format!("bytes {done}-")));
        match (status.as_u16(), length) {
            (206, _) if is_rest => {}
            (200, Some(length)) if length != total => {
                let cause = format!("the server sent {length} bytes for a file of {total}");
                return Err(Fault::passing(cause));
            }
            (200, _) => done = start_over(partial)?,
            (206 | 416, _) => {
                start_over(partial)?;
                return Err(Fault::passing("the server did not send the part that was asked for"));
            }
            _ => return Err(Fault::passing(format!("the server answered with status {status}"))),
        }
        let mut body = answer.into_body().into_reader().take(total - done);
        let mut buffer = vec![0; 1 << 20];
        while done < total {
            let broke_off = |cause: &dyn std::fmt::Display| {
                Fault::passing(format!(
                    "the download broke off at {done} of {total} bytes ({cause})"
                ))
            };
            let count = match body.read(&mut buffer) {
                Ok(0) => return Err(broke_off(&"the connection was closed")),
                read => read.map_err(|error| broke_off(&error))?,
            };
            partial.write_all(&buffer[..count])?;
            done += count as u64;
            report(done);
        }
        Ok(())
    }

    fn path(&self, revision: &str, file: &str) -> String {
        let file: Vec<String> = file.split('/').map(escaped).collect();
        format!("{}/resolve/{}/{}", self.model, escaped(revision), file.join("/"))
    }
}

/// A mirror that has only one commit of a model may answer with it, whichever is asked for.
fn check_commit(answer: &Answer, revision: &str) -> Result<(), Fault> {
    match header(answer, "x-repo-commit") {
        Some(commit) if is_commit(revision) && !commit.eq_ignore_ascii_case(revision) => {
            Err(Fault::Refused(format!("the server gave commit {commit} in place of {revision}")))
        }
        _ => Ok(()),
    }
}

fn start_over(partial: &mut File) -> std::io::Result<u64> {
    partial.set_len(0).and_then(|()| partial.rewind()).map(|()| 0)
}

fn not_a_hub(what: &str) -> Fault {
    Fault::passing(format!(
        "the answer names no {what}, so it comes from a proxy or a login page and not from a hub"
    ))
}

/// `text` as one step of a URL's path.
fn escaped(text: &str) -> String {
    let escape = |byte: u8| match byte.is_ascii_alphanumeric() || b"-._~".contains(&byte) {
        true => char::from(byte).to_string(),
        false => format!("%{byte:02X}"),
    };
    text.bytes().map(escape).collect()
}
