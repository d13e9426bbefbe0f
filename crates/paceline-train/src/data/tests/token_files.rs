//! Token files in each format, whole and damaged.

use std::io::{Cursor, Seek, SeekFrom, Write};

use proptest::prelude::*;

use super::super::token_file::IdType;
use super::*;

/// A Megatron index with a document for each sequence.
fn index(code: u8, width: u64, lengths: &[u32]) -> Vec<u8> {
    let count = lengths.len() as u64;
    let mut bytes = [&b"MMIDIDX\0\0"[..], &1u64.to_le_bytes(), &[code]].concat();
    bytes.extend([count, count + 1].into_iter().flat_map(u64::to_le_bytes));
    bytes.extend(lengths.iter().flat_map(|length| length.to_le_bytes()));
    let offset = |end| width * lengths[..end].iter().map(|&it| u64::from(it)).sum::<u64>();
    bytes.extend((0..lengths.len()).map(offset).chain(0..=count).flat_map(u64::to_le_bytes));
    bytes
}

fn stored(ids: &[i64], width: usize) -> Vec<u8> {
    ids.iter().flat_map(|id| id.to_le_bytes().into_iter().take(width)).collect()
}

fn llmc(magic: i64, version: i64, ids: &[i64], width: usize) -> Vec<u8> {
    let mut header = stored(&[magic, version, ids.len() as i64], 4);
    header.resize(1024, 0);
    [header, stored(ids, width)].concat()
}

/// `ids` in every format that states its width and length. The first file is the one to open.
fn self_describing(ids: &[i64]) -> Vec<Vec<(&'static str, Vec<u8>)>> {
    let lengths = [1, ids.len() as u32 - 1];
    let megatron = [(1, 1), (2, 1), (3, 2), (4, 4), (5, 8), (8, 2)].map(|(code, width)| {
        vec![("m.bin", stored(ids, width)), ("m.idx", index(code, width as u64, &lengths))]
    });
    let datatrove = [2, 4].map(|width| {
        vec![
            ("d.ds", stored(ids, width)),
            ("d.ds.index", stored(&[1, ids.len() as i64], 8)),
            ("d.ds.metadata", format!("org/a|b|{width}\r\n9\n9T").into()),
        ]
    });
    let llmc = [llmc(20240520, 1, ids, 2), llmc(20240801, 7, ids, 4)].map(|it| vec![("l.bin", it)]);
    megatron.into_iter().chain(datatrove).chain(llmc).collect()
}

#[test]
fn the_writer_gives_megatrons_bytes_as_wide_as_the_vocabulary_needs() {
    let scratch = Scratch::new();
    for (vocabulary_size, code, width) in [(65_499, 8, 2), (65_500, 4, 4)] {
        let mut writer = megatron::Writer::create(&scratch.path("v1.5"), vocabulary_size).unwrap();
        writer.write(&[1, 65_000], false).unwrap();
        writer.write(&[3], true).unwrap();
        writer.write(&[4], true).unwrap();
        assert!(megatron::Writer::create(&scratch.path("v1.5"), 9).is_err(), "it is locked");
        writer.finish().unwrap();
        let read = |name| fs::read(scratch.path(name)).unwrap();
        assert_eq!(read("v1.5.bin"), stored(&[1, 65_000, 3, 4], width));
        assert_eq!(read("v1.5.idx"), index(code, width as u64, &[3, 1]));
    }
}

#[test]
fn a_pair_counts_once_however_it_is_named() {
    let scratch = Scratch::new();
    scratch.write("in/v1.5.BIN", u16_bytes(0..6));
    scratch.write("in/v1.5.IDX", index(8, 2, &[6]));
    for (name, content) in self_describing(&[1, 2, 3, 4, 5, 6]).swap_remove(6) {
        scratch.write(&format!("trove/{name}"), content);
    }
    for name in ["in/v1.5", "in/v1.5.BIN", "in/v1.5.IDX", "in", "in/v*", "trove", "trove/*"] {
        let corpus = scratch.open(json!({"train": scratch.path(name)})).unwrap();
        assert_eq!(corpus.training_tokens(), 6, "{name}");
    }
}

#[test]
fn unusable_files_are_refused_by_name() {
    let scratch = Scratch::new();
    let open = |name| TokenFile::open(&scratch.path(name), None);
    scratch.write("a.bin", u16_bytes(0..4));
    assert_refused(open("a.bin"), "set data.token_bytes");
    for (content, expected) in [
        (index(6, 8, &[1]), "a.idx: type code 6 at byte offset 17 is float64"),
        (index(7, 4, &[2]), "float32"),
        (b"TNTIDX\0\0\x01\0".into(), "old TNTIDX format"),
        (index(8, 2, &[3]), "describes 6 bytes, and it has 8"),
    ] {
        scratch.write("a.idx", content);
        assert_refused(open("a.bin"), expected);
    }
    scratch.write("torch.bin", b"PK\x03\x04....");
    assert_refused(open("torch.bin"), "pickle");
    scratch.write("new.bin", llmc(20240520, 2, &[1], 2));
    assert_refused(open("new.bin"), "version 2");
    let odd = scratch.write("odd.bin", [1, 0, 2]);
    assert_refused(TokenFile::open(&odd, Some(IdType::U16)), "cut off");
}

#[test]
fn ids_outside_the_vocabulary_are_named_at_once_or_when_read() {
    let scratch = Scratch::new();
    let early = scratch.write("early.bin", llmc(20240520, 1, &[1, 2, 1000, 3, 4], 2));
    assert_refused(
        scratch.open(json!({"train": early})),
        "early.bin: token offset 2 (byte offset 1028) holds id 1000",
    );
    scratch.write("signed.idx", index(4, 4, &[5]));
    let signed = scratch.write("signed.bin", stored(&[1, 2, 3, -100, 4], 4));
    assert_refused(scratch.open(json!({"train": signed})), "holds id -100");

    let good = scratch.write("good.bin", u16_bytes(0..10));
    let late = scratch.write("late.bin", u16_bytes([5; 20_000].into_iter().chain([4321; 9])));
    let corpus = scratch.open(json!({"train": [good, late], "token_bytes": 2})).unwrap();
    let samples = corpus.next_step(&mut Position::default(), 5003);
    assert!(corpus.read(&samples[..5002]).is_ok());
    assert_refused(corpus.read(&samples), "late.bin: token offset 20000 (byte offset 40000)");
}

#[test]
fn files_are_read_past_four_gibibytes() {
    let scratch = Scratch::new();
    let lengths = [2_000_000_000, 2_000_000_000, 2_000_000_000, 5];
    scratch.write("huge.idx", index(8, 2, &lengths));
    let mut sparse = fs::File::create(scratch.path("huge.bin")).unwrap();
    sparse.seek(SeekFrom::Start(12_000_000_000)).unwrap();
    sparse.write_all(&u16_bytes(1..=5)).unwrap();
    let corpus = scratch.open(json!({"train": scratch.path("huge")})).unwrap();

    let mut position = Position::default();
    corpus.next_step(&mut position, 1);
    let mut saved = json!(position);
    saved["sources"][0]["taken"] = json!(1_500_000_000);
    let batch = next_batch(&corpus, &mut serde_json::from_value(saved).unwrap(), 2);
    assert_eq!(batch.targets, [2, 3, 4, 5, 0, 0, 0, 0]);
}

proptest! {
    #![proptest_config(seeded(24))]

    #[test]
    fn every_format_reads_back_and_is_refused_when_cut_off(
        ids in prop::collection::vec(0..128i64, 2..40),
        cut: prop::sample::Index,
    ) {
        let scratch = Scratch::new();
        for files in self_describing(&ids) {
            let paths: Vec<_> = files.iter().map(|(name, it)| scratch.write(name, it)).collect();
            prop_assert_eq!(&all_ids(&TokenFile::open(&paths[0], None).unwrap()), &ids);
            for (name, content) in files.iter().take(2) {
                scratch.write(name, &content[..cut.index(content.len())]);
                prop_assert!(TokenFile::open(&paths[0], None).is_err(), "{}", name);
                scratch.write(name, content);
            }
        }
    }
}

proptest! {
    #![proptest_config(seeded(500))]

    #[test]
    fn a_changed_header_never_describes_the_same_tokens(at in 0..34usize, flip in 1..=255u8) {
        let mut bytes = index(8, 2, &[3, 4]);
        bytes[at] ^= flip;
        prop_assert_ne!(megatron::read_index(Cursor::new(bytes)).ok(), Some((IdType::U16, 14)));
    }
}
