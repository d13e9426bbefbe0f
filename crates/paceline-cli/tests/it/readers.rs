//! Files as people save them give the tokens of the clean file, or a message that names the cause.

use std::fs;
use std::io::Write;
use std::process::Stdio;

use crate::sandbox::Sandbox;

const LINES: &str = "{\"body\": \"one\", \"score\": NaN}\n{\"body\": \"two, too\"}\n";
const TOKENIZE: &str = "tokenize --tokenizer bytes --out out";

fn with_files(files: &[(&str, &str)]) -> Sandbox {
    let sandbox = Sandbox::new();
    for (name, content) in files {
        fs::create_dir_all(sandbox.path(name).parent().unwrap()).unwrap();
        fs::write(sandbox.path(name), content).unwrap();
    }
    sandbox
}

/// The documents in `out.bin`.
fn written(sandbox: &Sandbox) -> Vec<String> {
    let stored = fs::read(sandbox.path("out.bin")).unwrap();
    let ids: Vec<_> = stored.as_chunks().0.iter().map(|id| u16::from_le_bytes(*id)).collect();
    let documents = ids.strip_suffix(&[256]).unwrap().split(|&id| id == 256);
    documents.map(|ids| ids.iter().map(|&id| char::from(id as u8)).collect()).collect()
}

#[test]
fn the_format_flag_overrules_names_and_content() {
    let sandbox = with_files(&[("part-00001", LINES), ("column.txt", "body\none\ntwo, too\n")]);
    sandbox.refuses(&format!("{TOKENIZE} part-00001"), &["\"body\"", "--field", "--format"]);
    sandbox.refuses(&format!("{TOKENIZE} column.txt --field body"), &["no file is read as rows"]);
    for arguments in ["part-00001 --field body", "column.txt --field body --format csv"] {
        sandbox.succeeds(&format!("{TOKENIZE} {arguments}"));
        assert_eq!(written(&sandbox), ["one", "two, too"]);
    }
    sandbox.succeeds(&format!("{TOKENIZE} part-00001 --format text"));
    assert_eq!(written(&sandbox), [LINES]);
}

#[test]
fn rows_from_a_pipe_are_rows() {
    let sandbox = Sandbox::new();
    let mut command = sandbox.command(&format!("{TOKENIZE} /dev/stdin --field body"));
    let mut child = command.stdin(Stdio::piped()).spawn().unwrap();
    child.stdin.take().unwrap().write_all(LINES.as_bytes()).unwrap();
    assert!(child.wait().unwrap().success());
    assert_eq!(written(&sandbox), ["one", "two, too"]);
}

#[test]
fn a_downloaded_data_set_is_read_whole_with_a_warning() {
    let sandbox =
        with_files(&[("set/README.md", "a"), ("set/test.txt", "b"), ("set/train.txt", "c")]);
    let stderr = sandbox.succeeds(&format!("{TOKENIZE} set")).stderr;
    assert!(stderr.contains("set/README.md") && stderr.contains("set/test.txt"), "{stderr}");
    assert_eq!(written(&sandbox), ["a", "b", "c"]);
}
