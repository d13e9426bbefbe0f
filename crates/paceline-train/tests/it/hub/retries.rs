//! Passing faults are waited out, and lasting ones are named.

use paceline_train::hub::FileSet;

use super::mock::{Mishap, Mock, sha256};
use super::{WEIGHTS, assert_fails};

#[test]
fn every_request_is_tried_again_after_a_passing_fault() {
    let statuses = ["429 Slow", "500 Oops", "502 Oops", "503 Down"].map(Mishap::Status);
    for mishap in statuses.into_iter().chain([Mishap::HangUp, Mishap::LoginPage]) {
        for words in ["HEAD /main/", "HEAD safetensors", "hub GET safetensors", "cdn GET"] {
            let mock = Mock::new(&[WEIGHTS]);
            mock.next(2, words, mishap.clone());
            assert_eq!(mock.read(FileSet::Weights, WEIGHTS.0), WEIGHTS.1, "{words}");
            assert_eq!(mock.notes.borrow().len(), 2, "{words}");
        }
    }
}

#[test]
fn a_cdns_refusal_is_tried_again_with_a_new_link() {
    let mock = Mock::new(&[WEIGHTS]);
    mock.next(99, "cdn", Mishap::Status("403 Forbidden"));
    assert_fails(mock.fetch("a/b", FileSet::Weights), &["403 Forbidden", "6 tries"]);

    mock.recover();
    mock.next(1, "cdn", Mishap::Status("403 Forbidden"));
    assert_eq!(mock.read(FileSet::Weights, WEIGHTS.0), WEIGHTS.1);
    assert_eq!(mock.requests("hub GET safetensors").len(), 2);
}

#[test]
fn the_wait_is_the_one_that_the_server_asks_for() {
    for status in [
        "429 Slow\r\nretry-after: 1",
        "429 Slow\r\nratelimit: \"resolvers\";r=0;t=1",
        "503 Down\r\ndate: Tue, 01 Mar 2022 09:59:59 GMT\r\nretry-after: Tue, 01 Mar 2022 10:00:00 GMT",
    ] {
        let mock = Mock::new(&[]);
        mock.next(1, "", Mishap::Status(status));
        mock.fetch("a/b", FileSet::Config).unwrap();
        assert!(mock.has_noted("trying again in 1.0 s"), "{:?}", mock.notes);
    }
}

#[test]
fn a_wait_beyond_the_longest_is_not_begun() {
    let mock = Mock::new(&[]);
    mock.next(1, "", Mishap::Status("429 Slow\r\nretry-after: 86400"));
    assert_fails(
        mock.fetch("a/b", FileSet::Config),
        &["429 Too Many Requests", "86400 s", "300 s"],
    );
    assert_eq!(mock.requests("").len(), 1);
}

#[test]
fn a_server_that_stays_down_is_the_cause() {
    let mock = Mock::new(&[]);
    mock.next(99, "", Mishap::Status("500 Oops"));
    assert_fails(mock.fetch("a/b", FileSet::Config), &["status 500", "Try again later"]);
    assert_eq!(mock.requests("").len(), 6);
}

#[test]
fn a_broken_download_goes_on_where_it_stopped() {
    let mock = Mock::new(&[WEIGHTS]);
    mock.next(2, "cdn", Mishap::Cut);
    assert_eq!(mock.read(FileSet::Weights, WEIGHTS.0), WEIGHTS.1);
    let expected = [0, 8, 12].map(|start| mock.requests(&format!("cdn from-{start}")).len());
    assert_eq!((expected, mock.requests("cdn").len()), ([1; 3], 3));

    let mock = Mock::new(&[WEIGHTS]);
    mock.next(1, "cdn", Mishap::Cut);
    mock.next(1, "cdn", Mishap::IgnoreRange);
    assert_eq!(mock.read(FileSet::Weights, WEIGHTS.0), WEIGHTS.1);
    assert_eq!(mock.requests("cdn").len(), 2);
}

#[test]
fn the_next_process_goes_on_with_what_has_arrived() {
    let mock = Mock::new(&[WEIGHTS]);
    mock.next(1, "cdn", Mishap::Cut);
    mock.next(99, "cdn", Mishap::HangUp);
    assert_fails(mock.fetch("a/b", FileSet::Weights), &["the connection to 127.0.0.1 failed"]);

    mock.recover();
    assert_eq!(mock.read(FileSet::Weights, WEIGHTS.0), WEIGHTS.1);
    assert_eq!((mock.requests("cdn").len(), mock.requests("cdn from-8").len()), (1, 1));
    assert_eq!(mock.blobs(), [sha256(WEIGHTS.1)]);
}
