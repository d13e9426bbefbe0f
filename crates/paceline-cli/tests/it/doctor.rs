//! `doctor`, and what all commands share.

use std::fs::File;

use crate::sandbox::Sandbox;

#[test]
fn doctor_reports_a_machine_without_a_gpu() {
    let report = Sandbox::new().succeeds("doctor");
    for part in ["cpu: ", "No GPU was found", "NVRTC", "model hub: offline"] {
        assert!(report.stdout.contains(part), "{} lacks {part}", report.stdout);
    }
    assert_eq!(report.stderr, "");
}

#[test]
fn a_misspelt_command_is_bad_input() {
    Sandbox::new().refuses("docter", &["'doctor'"]);
}

#[test]
fn a_reader_that_has_left_is_no_error() {
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let output = Sandbox::new().command("doctor").stdout(writer).output().unwrap();
    assert_eq!((output.status.code(), &*output.stderr), (Some(0), &b""[..]));
}

#[test]
#[cfg(target_os = "linux")]
fn results_that_cannot_be_written_are_a_failure() {
    let full = File::options().write(true).open("/dev/full").unwrap();
    let output = Sandbox::new().command("doctor").stdout(full).output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert!(String::from_utf8_lossy(&output.stderr).contains("cannot write to standard output"));
}
