//! Bad answers never stay in the cache, and what is bad in it is replaced.

use std::fs;

use paceline_train::hub::FileSet;

use super::mock::{COMMIT, CONFIG, Mishap, Mock, git_hash, sha256};
use super::{WEIGHTS, assert_fails};
use crate::fixtures::assert_refused;

#[test]
fn wrong_content_is_fetched_again() {
    for mishap in [Mishap::Damage, Mishap::LoginPage] {
        let mock = Mock::new(&[WEIGHTS]);
        mock.next(1, "GET /content config.json", mishap.clone());
        mock.next(1, "cdn GET", mishap);
        assert_eq!(mock.read(FileSet::Config, "config.json"), CONFIG);
        assert_eq!(mock.read(FileSet::Weights, WEIGHTS.0), WEIGHTS.1);
        assert_eq!((mock.notes.borrow().len(), mock.blobs().len()), (2, 2));
    }
}

#[test]
fn content_that_stays_wrong_is_named_and_not_kept() {
    let mock = Mock::new(&[WEIGHTS]);
    mock.next(99, "GET /content", Mishap::Damage);
    assert_fails(mock.fetch("a/b", FileSet::Config), &["config.json", "wrong Git hash"]);
    assert_fails(mock.fetch("a/b", FileSet::Weights), &["model.safetensors", "wrong SHA-256"]);
    assert_eq!(mock.blobs(), [""; 0]);
}

#[test]
fn a_damaged_file_in_the_cache_is_set_aside_and_replaced() {
    let mut mock = Mock::new(&[]);
    let path = mock.fetch("a/b", FileSet::Config).unwrap().join("config.json");
    fs::write(&path, CONFIG.repeat(2)).unwrap();
    mock.hub.offline = true;
    assert_refused(mock.fetch("a/b", FileSet::Config), &["config.json does not match", "OFFLINE"]);

    mock.hub.offline = false;
    assert_eq!(mock.read(FileSet::Config, "config.json"), CONFIG);
    assert!(mock.has_noted("does not match its hash"));
    let aside = mock.cached(&format!("blobs/{}.damaged", git_hash(CONFIG)));
    assert_eq!(fs::read_to_string(aside).unwrap(), CONFIG.repeat(2));
}

#[test]
fn a_wrong_beginning_from_an_earlier_download_is_dropped() {
    let mock = Mock::new(&[WEIGHTS]);
    fs::create_dir_all(mock.cached("blobs")).unwrap();
    fs::write(mock.cached(&format!("blobs/{}.incomplete", sha256(WEIGHTS.1))), "<html>").unwrap();
    assert_eq!(mock.read(FileSet::Weights, WEIGHTS.0), WEIGHTS.1);
    assert_eq!(mock.requests("cdn from-6").len(), 1);
    assert_eq!(mock.blobs(), [sha256(WEIGHTS.1)]);
}

#[test]
fn a_proxys_404_hides_no_file() {
    let settings = ("tokenizer_config.json", "settings");
    for (has_no_listing, count) in [(true, 1), (false, 3)] {
        let mock = Mock::new(&[WEIGHTS, settings]);
        mock.state().has_no_listing = has_no_listing;
        for words in ["resolve tokenizer_config.json", "resolve model.safetensors"] {
            mock.next(count, words, Mishap::Status("404 Not Found"));
        }
        assert_eq!(mock.read(FileSet::Tokenizer, settings.0), settings.1);
        assert_eq!(mock.read(FileSet::Weights, WEIGHTS.0), WEIGHTS.1);
    }
}

#[test]
fn only_the_hubs_own_not_found_is_remembered() {
    let mock = Mock::new(&[WEIGHTS]);
    mock.state().has_no_listing = true;
    mock.next(2, "resolve model.safetensors", Mishap::Status("404 Not Found"));
    assert_refused(mock.fetch("a/b", FileSet::Weights), &["no weights"]);
    assert_eq!(mock.read(FileSet::Weights, WEIGHTS.0), WEIGHTS.1);
    assert_eq!(mock.requests("adapter_config.json").len(), 1);
}

#[test]
fn another_programs_mark_of_absence_is_checked() {
    let mock = Mock::new(&[WEIGHTS]);
    let marker = mock.cached(".no_exist").join(COMMIT).join(WEIGHTS.0);
    fs::create_dir_all(marker.parent().unwrap()).unwrap();
    fs::write(&marker, "").unwrap();
    assert_eq!(mock.read(FileSet::Weights, WEIGHTS.0), WEIGHTS.1);
    assert!(!marker.exists());
}
