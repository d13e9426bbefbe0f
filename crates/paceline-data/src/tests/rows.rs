//! Finding files, and reading their documents in every layout, encoding and compression.

use std::io::Write;
use std::sync::Arc;

use flate2::write::GzEncoder;
use paceline_files::text::{Controls, TextReader};
use parquet::basic::Compression;
use parquet::data_type::{ByteArray, ByteArrayType};
use parquet::file::properties::WriterProperties;
use parquet::file::writer::SerializedFileWriter;
use parquet::schema::parser::parse_message_type;
use proptest::prelude::*;

use super::*;

const DOCUMENTS: [&str; 3] = ["one {\"[\\", "", "naïve\r\n🦀"];

pub(super) fn gzip(content: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(content).unwrap();
    encoder.finish().unwrap()
}

pub(super) fn zstd(content: &[u8]) -> Vec<u8> {
    zstd::encode_all(content, 1).unwrap()
}

pub(super) fn utf16(text: &str) -> Vec<u8> {
    u16_bytes("\u{feff}".encode_utf16().chain(text.encode_utf16()))
}

/// A table of one nullable column, in groups of two rows.
pub(super) fn parquet(column: &str, rows: &[Option<&str>], compression: Compression) -> Vec<u8> {
    let schema = parse_message_type(&format!("message m {{ optional binary {column} (UTF8); }}"));
    let properties = WriterProperties::builder().set_compression(compression).build();
    let mut file =
        SerializedFileWriter::new(Vec::new(), Arc::new(schema.unwrap()), properties.into())
            .unwrap();
    for rows in rows.chunks(2) {
        let values: Vec<ByteArray> = rows.iter().flatten().map(|&text| text.into()).collect();
        let levels: Vec<i16> = rows.iter().map(|row| row.is_some().into()).collect();
        let mut group = file.next_row_group().unwrap();
        let mut column = group.next_column().unwrap().unwrap();
        (column.typed::<ByteArrayType>().write_batch(&values, Some(&levels), None)).unwrap();
        column.close().unwrap();
        group.close().unwrap();
    }
    file.into_inner().unwrap()
}

fn json_objects<S: AsRef<str>>(documents: &[S]) -> Vec<Value> {
    let row = |text: &S| json!({"meta": {"text": [1, "}"]}, "text": text.as_ref()});
    documents.iter().map(row).collect()
}

fn json_documents(content: &[u8]) -> std::io::Result<Vec<String>> {
    let mut documents = Vec::new();
    json_rows::read(TextReader::new(content, Controls::Few)?, "text", &mut |text| {
        documents.push(text.to_owned());
        Ok(())
    })?;
    Ok(documents)
}

#[test]
fn rows_give_the_same_tokens_however_they_are_saved() {
    let objects = json_objects(&DOCUMENTS);
    let lines: Vec<String> = objects.iter().map(Value::to_string).collect();
    let clean = lines.join("\n") + "\n";
    let (head, tail) = clean.as_bytes().split_at(20);
    let table = |compression| parquet("text", &DOCUMENTS.map(Some), compression);
    let forms: [(&str, Vec<u8>); 15] = [
        ("clean.jsonl", clean.clone().into()),
        ("crlf.ndjson", lines.join("\r\n").into()),
        ("blank.json", format!("\n{}\n \n", lines.join("\n\n")).into()),
        ("marks.jsonl", format!("\u{feff}{}", lines.join("\n\u{feff}")).into()),
        ("my données [1]/UTF 16.JSONL", utf16(&clean)),
        ("array.json", json!(objects).to_string().into()),
        ("pretty.json", format!("{:#}", json!(objects)).into()),
        ("members.json.GZ", [gzip(head), gzip(tail)].concat()),
        ("frames.jsonl.zst", [zstd(head), zstd(tail)].concat()),
        ("unannounced.jsonl", gzip(&utf16(&clean))),
        ("plain.parquet", table(Compression::UNCOMPRESSED)),
        ("snappy.PARQUET", table(Compression::SNAPPY)),
        ("zstd.parquet", table(Compression::ZSTD(Default::default()))),
        ("gzip.parquet", table(Compression::GZIP(Default::default()))),
        ("packed.parquet.gz", gzip(&table(Compression::LZ4_RAW))),
    ];
    let scratch = Scratch::new();
    for (name, content) in forms {
        let ids = scratch.tokenize_new(name, content).unwrap();
        assert_eq!(ids, byte_ids(&DOCUMENTS), "{name}");
    }
}

#[test]
fn what_python_writes_in_other_fields_is_read() {
    let row = format!(
        r#"{{"a": NaN, "b": [Infinity, {{"c": -Infinity, "d": "cut \ud83d"}}], "e": 1e999,
            "text": "\ud83e\udd80 \\ud", "f": {}, "g": "\uDC80"}}"#,
        "9".repeat(400)
    );
    assert_eq!(json_documents(row.repeat(2).as_bytes()).unwrap(), ["🦀 \\ud"; 2]);
}

#[test]
fn a_row_may_cross_the_end_of_a_block_anywhere() {
    let row =
        r#"{"n": [-1.5e+3, -Infinity, null, true], "o": "\ud83d", "text": "é\ud83e\udd80\n"}"#;
    for before_the_end in 0..=row.len() {
        let content = format!("{}{row}{row}", " ".repeat((64 << 10) - before_the_end));
        assert_eq!(json_documents(content.as_bytes()).unwrap(), ["é🦀\n"; 2]);
    }
    let long = ["short".to_owned(), "long ".repeat(100_000), "short".to_owned()];
    assert!(json_documents(json!(json_objects(&long)).to_string().as_bytes()).unwrap() == long);
}

#[test]
fn a_text_file_is_one_document_in_any_encoding() {
    let text = "naïve 🦀\r\n\n".repeat(20_000);
    let scratch = Scratch::new();
    for (name, content) in [
        ("plain", text.clone().into_bytes()),
        ("wide.TXT", utf16(&text)),
        ("packed.md.gz", gzip(text.as_bytes())),
    ] {
        assert!(scratch.tokenize_new(name, content).unwrap() == byte_ids(&[&text]), "{name}");
    }
}

#[test]
fn broken_rows_are_named_by_line() {
    let deep = format!("{{\"a\": {}", "[".repeat(100_000));
    let scratch = Scratch::new();
    for (row, expected) in [
        ("{\"text\": \"cut", "broken JSON: EOF while parsing a string"),
        ("{\"text\": \"a\nb\"}", "broken JSON: control character"),
        ("{\"text\": \"a\"\n{\"text\": \"b\"}", "broken JSON: expected `,` or `}` on line 4"),
        ("{\"id\": 1, \"body\": \"a\"}", "no field \"text\"; present are [\"id\", \"body\"]"),
        ("{\"text\": null}", "field \"text\" is null, not a string"),
        ("{\"text\": \"a\", \"text\": \"b\"}", "broken JSON: field \"text\" again"),
        (r#"{"text": "a\ud83d b"}"#, "field \"text\" holds half of a surrogate pair"),
        (r#"{"text": "\udc80"}"#, "field \"text\" holds half of a surrogate pair"),
        (r#"{"text": NaN}"#, "field \"text\" is NaN, not a string"),
        ("[{\"text\": \"a\"}]", "expected a row like"),
        (&deep, "broken JSON: nested deeper than the limit of 200"),
    ] {
        let result = scratch.tokenize_new("rows.jsonl", format!("{{\"text\": \"a\"}}\n\n{row}"));
        assert_refused(result, &format!("rows.jsonl: line 3, row 2: {expected}"));
    }
}

#[test]
fn text_with_no_end_of_a_word_is_refused_past_the_limit() {
    let mut scratch = Scratch::new();
    let definition = format!("{:#}", byte_vocabulary::definition());
    scratch.tokenizer = Tokenizer::open(&scratch.write("t.json", definition)).unwrap();
    assert_refused(scratch.tokenize_new("a.txt", "𝐚".repeat(9 << 18)), "limit of 8 MiB");
}

#[test]
fn a_table_may_be_wide_but_not_deep() {
    let empty_table = |columns: String| {
        let schema = parse_message_type(&format!("message m {{ {columns} }}")).unwrap();
        let file = SerializedFileWriter::new(Vec::new(), schema.into(), Default::default());
        file.unwrap().into_inner().unwrap()
    };
    let nested = |name: &str, levels: usize| {
        let opening = format!("optional group {name} {{").repeat(levels - 1);
        format!("{opening} optional binary a (STRING); {}", "}".repeat(levels - 1))
    };
    let scratch = Scratch::new();
    let wide = empty_table(["a", "b", "c"].map(|name| nested(name, 100)).concat());
    assert_refused(scratch.tokenize_new("a.parquet", wide), r#"present are ["a", "b", "c"]"#);
    let deep = empty_table(nested("a", 3) + &nested("b", 101));
    assert_refused(scratch.tokenize_new("a.parquet", deep), "deeper than the limit of 100");
}

#[test]
fn unreadable_files_are_refused_and_leave_the_earlier_output() {
    let row = b"{\"text\": \"a\"}\n".repeat(50);
    let table = |column, rows: &[_]| parquet(column, rows, Compression::SNAPPY);
    let cut = |mut content: Vec<u8>| content.drain(..content.len() - 5).collect();
    let cases: [(&str, Vec<u8>, &str); 14] = [
        ("a.json", "[{\"text\": \"a\"}".into(), "cut off before its array is closed"),
        ("a.json", "[{\"text\": \"a\"}] x".into(), "more follows the end"),
        ("a.jsonl", "\n".into(), "no documents"),
        ("a.txt", b"ok\ncaf\xe9s".into(), "a.txt: line 2, byte offset 6"),
        ("a.jsonl.gz", cut(gzip(&row)), "gzip data is cut off"),
        ("a.jsonl.zst", cut(zstd(&row)), "zstd data is cut off"),
        ("a.jsonl.gz", row.clone(), "no gzip or zstd header"),
        ("a.dat", b"\x80\x04\x95".into(), "a pickle"),
        ("a.pkl", "(lp0\n.".into(), "a pickle"),
        ("a.bin.gz", gzip(&row), "decompress"),
        ("a.bin", row.clone(), "needs no tokenizing"),
        ("a.parquet", cut(table("text", &[Some("a")])), "cut-off"),
        ("a.parquet", table("body", &[Some("a")]), "present are [\"body\"]"),
        (
            "a.parquet",
            table("text", &[Some("a"), Some("b"), None]),
            "row 3: field \"text\" is null",
        ),
    ];
    let scratch = Scratch::new();
    let earlier = scratch.tokenize_new("good.txt", "good").unwrap();
    for (name, content, expected) in cases {
        assert_refused(scratch.tokenize_new(name, content), expected);
        let kept = TokenFile::open(&scratch.path("out.idx"), None, Rules::CURRENT).unwrap();
        assert_eq!(all_ids(&kept), earlier);
        assert!(!scratch.path(".out.bin.partial").exists());
    }
}

#[test]
fn folders_and_globs_are_read_in_the_order_of_their_paths() {
    let scratch = Scratch::new();
    for name in ["b.txt", "a/z.txt", "a.txt", "c.md", ".hidden.txt", ".git/x.txt"] {
        scratch.write(&format!("in/{name}"), name);
    }
    let found = |pattern| scratch.tokenize(pattern).unwrap();
    assert_eq!(found("in"), byte_ids(&["a.txt", "a/z.txt", "b.txt", "c.md"]));
    assert_eq!(found("in/*.txt"), byte_ids(&["a.txt", "b.txt"]));
    assert_eq!(found("in/**/*.txt"), byte_ids(&["a.txt", "a/z.txt", "b.txt"]));
    assert_eq!(found("in/.h*"), byte_ids(&[".hidden.txt"]));
    assert_eq!(found(""), found("in"), "the earlier output is no input");
    assert_refused(scratch.tokenize("in/*.jsonl"), "no such file or folder");
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn any_rows_read_back(
        documents in prop::collection::vec("[a-c{}\\[\\],:\"\\\\\n\r é🦀\u{feff}]{0,12}", 0..6),
        separator in "[ \t\r\n]{0,3}",
    ) {
        let objects = json_objects(&documents);
        let lines: Vec<String> = objects.iter().map(Value::to_string).collect();
        for content in [lines.join(&separator), format!("{separator}{:#}", json!(objects))] {
            prop_assert_eq!(&json_documents(content.as_bytes()).unwrap(), &documents);
            prop_assert_eq!(&json_documents(&utf16(&content)).unwrap(), &documents);
        }
    }

    #[test]
    fn a_damaged_array_is_read_as_a_whole_parser_reads_it(
        at: prop::sample::Index,
        damage in "[{}\\[\\],:\"\\\\\n a]{0,2}",
    ) {
        let mut content = json!(json_objects(&["ab", "c\"d"])).to_string();
        let at = 1 + at.index(content.len() - 1);
        content.replace_range(at..=at, &damage);
        let whole = serde_json::from_str::<Vec<Value>>(&content).ok().and_then(|rows| {
            rows.iter().map(|row| Some(row.get("text")?.as_str()?.to_owned())).collect()
        });
        prop_assert_eq!(json_documents(content.as_bytes()).ok(), whole);
    }

    #[test]
    fn a_damaged_table_keeps_its_rows_or_is_bad_input(at: prop::sample::Index, flip in 1..=255u8) {
        let mut table = parquet("text", &DOCUMENTS.map(Some), Compression::UNCOMPRESSED);
        let at = at.index(table.len());
        table[at] ^= flip;
        match Scratch::new().tokenize_new("a.parquet", table) {
            Ok(ids) => prop_assert_eq!(ids.iter().filter(|&&id| id == 256).count(), 3),
            Err(error) => prop_assert!(matches!(error, Error::Input(_)), "{}", error),
        }
    }

    #[test]
    fn bytes_are_decoded_exactly_or_refused(bytes in prop::collection::vec(1..0xefu8, 0..6)) {
        let decoded = TextReader::new(&bytes[..], Controls::Any).and_then(|mut reader| {
            reader.extend()?;
            Ok(reader.unread().to_owned())
        });
        prop_assert_eq!(decoded.ok(), String::from_utf8(bytes).ok());
    }
}
