//! Files whose names do not say what they hold, or that were not meant as data.

use std::cell::Cell;
use std::io;
use std::os::unix::fs::symlink;

use parquet::basic::Compression;

use super::super::kinds::Kind;
use super::rows::{gzip, parquet, utf16};
use super::*;

const LINES: &str = "{\"id\": 1, \"text\": \"one\"}\n{\"id\": 2, \"text\": \"two\"}\n";
const TABLE: &str = "id,text\n1,one\n2,two\n";

/// The documents so far, and after them the one that is begun.
struct Collected(Vec<String>);

impl documents::Sink for Collected {
    fn text(&mut self, text: &str) -> io::Result<()> {
        self.0.last_mut().unwrap().push_str(text);
        Ok(())
    }

    fn end_document(&mut self) -> io::Result<()> {
        self.0.push(String::new());
        Ok(())
    }
}

fn resolve(path: PathBuf, format: Format, rules: Rules) -> Result<Vec<(PathBuf, Kind)>> {
    sources::resolve(&[path], format, rules, &mut |_| {})
}

fn read_as(path: PathBuf, format: Format, rules: Rules) -> Result<Vec<String>> {
    let mut sink = Collected(vec![String::new()]);
    for (path, kind) in resolve(path, format, rules)? {
        let Kind::Documents(layout) = kind else { panic!("{path:?} is taken for tokens") };
        documents::read(&path, layout, "text", &Cell::new(0), &mut sink).map_err(Error::input)?;
    }
    sink.0.pop();
    Ok(sink.0)
}

fn read(path: PathBuf) -> Result<Vec<String>> {
    read_as(path, Format::Auto, Rules::CURRENT)
}

fn table() -> Vec<u8> {
    parquet("text", &[Some("one"), Some("two")], Compression::SNAPPY)
}

#[test]
fn rows_under_another_name_are_rows() {
    let array = json!([{"text": "one"}, {"text": "two"}]);
    let scratch = Scratch::new();
    for (name, content) in [
        ("b.jsonl.07", LINES.into()),
        ("b.jsonl.gzip", gzip(LINES.as_bytes())),
        ("part-00003", LINES.into()),
        ("data.txt", utf16(LINES)),
        ("array.txt", format!("{array:#}").into()),
        ("indented", format!("{:#}\n{:#}", array[0], array[1]).into()),
        ("x.csv.1", "text\none\ntwo\n".into()),
        ("x.tsv-00001-of-00002.gz", gzip(b"text\none\ntwo\n")),
        ("export", TABLE.into()),
        ("shard", table()),
        ("shard.gz", gzip(&table())),
        ("frame.parquet.gzip", table()),
        ("frame.parquet.zstd", table()),
    ] {
        assert_eq!(read(scratch.write(name, content)).unwrap(), ["one", "two"], "{name}");
    }
    assert_eq!(read(scratch.write("single", "{\"text\": \"one\"}\n")).unwrap(), ["one"]);
}

#[test]
fn what_only_looks_like_rows_is_refused_until_the_format_says_text() {
    let scratch = Scratch::new();
    for (name, content) in [
        ("other-key", "{\"body\": \"one\"}\n"),
        ("cut.jsonl.ab", "e\"}\n{\"text\": \"two\"}\n"),
        ("xab", &format!("e\"}}\n{LINES}")),
        ("numbers.csv", "1,2\n3,4\n"),
        ("poem.txt", "Sound, text, and light\nby day, by dusk, by night\n"),
    ] {
        let path = scratch.write(name, content);
        assert_refused(read(path.clone()), "data.format");
        assert_eq!(read_as(path, Format::Text, Rules::CURRENT).unwrap(), [content]);
    }
}

#[test]
fn text_that_begins_like_something_else_stays_text() {
    let scratch = Scratch::new();
    for content in [
        "{Preface} It was a dark night.\n{Chapter 1}\n",
        "{\"text\": \"one\"} is a row of JSON.\nSo much for that.\n",
        "{\n  \"cells\": []\n}\n",
        "{}",
        "[1] A footnote.\n",
        "text\nis a word\n",
        "Sound, text, and light.\nThey met at noon.\nIt rained.\n",
        "GIF89a is a format. \x0c\x1b[0m \u{fffd}",
        "PAR1 is a receptor.",
    ] {
        assert_eq!(read(scratch.write("notes.json.md", content)).unwrap(), [content]);
    }
}

#[test]
fn the_format_decides_for_every_file_of_a_folder() {
    for (format, content) in
        [(Format::Jsonl, LINES.into()), (Format::Csv, TABLE.into()), (Format::Parquet, table())]
    {
        let scratch = Scratch::new();
        for name in ["in/a.bin", "in/a.idx", "in/b.pt"] {
            scratch.write(name, &content);
        }
        let documents = read_as(scratch.path("in"), format, Rules::CURRENT).unwrap();
        assert_eq!(documents, ["one", "two"].repeat(3));
    }
    let scratch = Scratch::new();
    for name in ["a.idx", "a.tok", "b.ds", "b.ds.index", "b.ds.metadata", "c.txt"] {
        scratch.write(&format!("in/{name}"), "");
    }
    let tokens = ["in/a.tok", "in/b.ds", "in/c.txt"].map(|it| (scratch.path(it), Kind::Tokens));
    assert_eq!(resolve(scratch.path("in"), Format::Tokens, Rules::CURRENT).unwrap(), tokens);

    scratch.tokenize_new("a.txt", "text").unwrap();
    let pair = resolve(scratch.path("out.*"), Format::Jsonl, Rules::CURRENT).unwrap();
    assert_eq!(pair, [(scratch.path("out.bin"), Kind::Tokens)]);
}

#[test]
fn the_first_rules_read_all_but_json_and_parquet_as_text() {
    let scratch = Scratch::new();
    let first =
        |name, content: &[u8]| read_as(scratch.write(name, content), Format::Auto, Rules::First);
    for (name, content) in [
        ("a.csv", TABLE),
        ("a.jsonl.00", LINES),
        ("a.txt", LINES),
        ("a.npy", "stray \0 and \x01\x02\x03\x04\x05\x06"),
        ("a.pdf", "%PDF-1.4"),
    ] {
        assert_eq!(first(name, content.as_bytes()).unwrap(), [content]);
    }
    assert_eq!(first("a.jsonl", LINES.as_bytes()).unwrap(), ["one", "two"]);
    assert_refused(first("wide.txt", &utf16("some words")[2..]), "UTF-16 without");
}

#[test]
fn a_chosen_field_must_apply_to_some_file() {
    let scratch = Scratch::new();
    let check = |field| {
        let files = resolve(scratch.path("in"), Format::Auto, Rules::CURRENT).unwrap();
        sources::check_field("--field", field, &files)
    };
    scratch.write("in/a.txt", "words");
    scratch.write("in/b.npy", "");
    check("text").unwrap();
    assert_refused(check("body"), "--field is \"body\", but no file is read as rows");
    scratch.write("in/part-0", "id\tbody\n1\tone\n");
    check("body").unwrap();
}

#[test]
fn descriptions_and_other_splits_are_named_in_a_warning() {
    let scratch = Scratch::new();
    let names = ["README.md", "LICENSE-MIT", "d/train-0.txt", "d/test-0.txt", "val/latest.txt"];
    for name in names {
        scratch.write(&format!("test/{name}"), "some words");
    }
    let named = |key, pattern| {
        let train = scratch.path(pattern);
        let settings: Settings =
            serde_json::from_value(json!({"train": train, "sequence_length": 4})).unwrap();
        let mut notes = String::new();
        let mut note = |progress: Progress| match progress {
            Progress::Note(note) if note.starts_with("warning") => notes.push_str(note),
            other => panic!("{other:?}"),
        };
        sources::plan(key, &settings.train, &settings, Rules::CURRENT, &mut note).unwrap();
        names.into_iter().filter(|name| notes.contains(name)).collect::<Vec<_>>()
    };
    let strays = ["README.md", "LICENSE-MIT", "d/test-0.txt", "val/latest.txt"];
    assert_eq!(named("data.train", "test"), strays);
    assert_eq!(named("data.train", "test/d/*.txt"), ["d/test-0.txt"]);
    assert_eq!(named("data.validation", "test/d"), ["d/train-0.txt"]);
    for meant in ["test/README.md", "test/d/test-*", "test/val"] {
        assert!(named("data.train", meant).is_empty(), "{meant}");
    }
    assert_eq!(read(scratch.path("test")).unwrap().len(), names.len());
}

#[test]
fn other_formats_are_named_under_any_extension() {
    let scratch = Scratch::new();
    let cases: [(&[u8], &str); 10] = [
        (b"ARROW1\0\0\xff\xff\xff\xff", "pyarrow.ipc.open_file"),
        (b"\xff\xff\xff\xff\x78\0\0\0\x10\0\0\0", "pyarrow.ipc.open_stream"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "git lfs pull"),
        (b"PK\x03\x04\x14\0\0\0[Content_Types].xml", "save a sheet as CSV"),
        (b"PK\x03\x04\x14\0\0\0corpus.txt", "a zip archive"),
        (b"%PDF-1.7\n", "a PDF"),
        (b"SQLite format 3\0", "SQLite"),
        (b"\x89PNG\r\n", "an image"),
        (b"GIF89a\x01\0", "an image"),
        (b"\x04\x22\x4d\x18\x64", "lz4"),
    ];
    for (content, expected) in cases {
        for name in ["a", "a.txt", "a.jsonl", "a.csv", "a.parquet", "a.json.gz"] {
            assert_refused(read(scratch.write(name, content)), expected);
        }
    }
    assert_refused(read(scratch.write("a.jsonl", table())), "--format to \"parquet\"");
    assert_refused(read(scratch.write("ids.txt", u16_bytes(40..90))), "binary");
    assert_refused(read(scratch.path("ids.txt")), "data.format = \"tokens\"");
}

#[test]
fn links_that_lead_nowhere_are_named() {
    for (target, patterns, expected) in [
        ("gone", ["in", "in/link", "in/*"], "link: a broken symbolic link: gone does not exist"),
        ("link", ["in", "in/link", "in/*"], "link: a loop of symbolic links"),
        (".", ["in", "in/*", "in/**/*.txt"], "link: a loop of symbolic links"),
    ] {
        let scratch = Scratch::new();
        scratch.write("in/a.txt", "words");
        symlink("nowhere", scratch.path("in/.#a.txt")).unwrap();
        assert_eq!(read(scratch.path("in")).unwrap(), ["words"]);
        symlink(target, scratch.path("in/link")).unwrap();
        for pattern in patterns {
            assert_refused(read(scratch.path(pattern)), expected);
        }
    }
}
