//! Branches, tags and commits.

use std::fs;

use paceline_train::hub::{FileSet, Model};

use super::WEIGHTS;
use super::mock::{COMMIT, Mock};
use crate::fixtures::assert_refused;

const NEWER: &str = "fedcba9876543210fedcba9876543210fedcba98";

fn with_two_commits() -> Mock {
    let mock = Mock::new(&[WEIGHTS]);
    mock.state().commits.insert(NEWER, [("config.json", "{}"), (WEIGHTS.0, "newer")].into());
    mock
}

fn weights(model: &Model) -> String {
    fs::read_to_string(model.folder(FileSet::Weights, &mut |_| {}).unwrap().join(WEIGHTS.0))
        .unwrap()
}

#[test]
fn a_branch_that_moves_changes_no_file_of_a_model_in_use() {
    let mock = with_two_commits();
    let model = mock.model("a/b", "main");
    model.folder(FileSet::Config, &mut |_| {}).unwrap();
    mock.state().refs.insert("main", NEWER);
    assert_eq!(weights(&model), WEIGHTS.1);
    assert_eq!(model.commit(&mut |_| {}).unwrap().as_deref(), Some(COMMIT));
    assert_eq!(mock.requests("/main/").len(), 1);

    // A rank that starts later sees the newer commit, until it is told the first rank's.
    let late = mock.model("a/b", "main");
    assert_eq!(weights(&late), "newer");
    late.pin(COMMIT);
    assert_eq!(weights(&late), WEIGHTS.1);
    assert_eq!(fs::read_to_string(mock.cached("refs/main")).unwrap(), NEWER);
}

#[test]
fn any_revision_is_fetched_and_then_works_offline() {
    for revision in ["v1.0", "refs/pr/1", NEWER, &NEWER.to_uppercase()] {
        let mut mock = with_two_commits();
        mock.state().refs.extend([("v1.0", NEWER), ("refs%2Fpr%2F1", NEWER)]);
        assert_eq!(weights(&mock.model("a/b", revision)), "newer");
        let reference = fs::read_to_string(mock.cached("refs").join(revision)).ok();
        assert_eq!(reference.as_deref(), (revision.len() < 40).then_some(NEWER));

        mock.hub.offline = true;
        assert_eq!(weights(&mock.model("a/b", revision)), "newer");
        assert_refused(mock.fetch("a/b", FileSet::Weights), &["revision main", "HF_HUB_OFFLINE"]);
    }
}

#[test]
fn a_revision_that_is_not_there_is_named() {
    for is_mirror in [false, true] {
        let mock = Mock::new(&[]);
        mock.state().is_mirror = is_mirror;
        let commit = mock.model("a/b", "mian").commit(&mut |_| {});
        assert_refused(commit, &["no branch, tag or commit \"mian\" of a/b", "model.revision"]);
    }
}

#[test]
fn a_mirror_may_not_give_one_commit_for_another() {
    let mock = Mock::new(&[]);
    mock.state().refs.insert(NEWER, COMMIT);
    assert_refused(mock.model("a/b", NEWER).commit(&mut |_| {}), &[COMMIT, "in place of", NEWER]);
}
