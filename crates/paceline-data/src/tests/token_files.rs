//! Token files in each format, whole and damaged.

use std::io::{Cursor, Seek, SeekFrom, Write};

use proptest::prelude::*;

use super::super::binary::IdType;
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
    let open = |name| TokenFile::open(&scratch.path(name), None, Rules::CURRENT);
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
    assert_refused(TokenFile::open(&odd, Some(IdType::U16), Rules::CURRENT), "cut off");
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

fn npy(descr: &str, order: &str, shape: &str, data: &[u8]) -> Vec<u8> {
    let text = format!("{{'descr': '{descr}', 'fortran_order': {order}, 'shape': {shape}, }}");
    [b"\x93NUMPY\x01\0\x76\0", format!("{text:117}\n").as_bytes(), data].concat()
}

#[test]
fn numpy_arrays_are_read_by_their_header_or_refused_by_name() {
    let (scratch, ids) = (Scratch::new(), [7, 300, 0, 9, 999, 4]);
    let open = |name, content: Vec<u8>| {
        scratch.open(json!({"train": scratch.write(name, content), "token_bytes": 2}))
    };
    for (name, content) in [
        ("a.npy", npy("<u2", "False", "(6,)", &stored(&ids, 2))),
        ("b.npy", npy("<i8", "False", "(2, 3)", &stored(&ids, 8))),
        ("saved.bin", npy("<u4", "False", "(6,)", &stored(&ids, 4))),
        ("headerless.npy", stored(&ids, 2)),
    ] {
        assert_eq!(first_batch(&open(name, content).unwrap(), 1).targets, [300, 0, 9, 999]);
    }
    for (content, expected) in [
        (npy("<f4", "False", "(6,)", &[0; 24]), "of type \"<f4\""),
        (npy(">u2", "False", "(6,)", &[0; 12]), "little-endian"),
        (npy("|O", "False", "(6,)", &[0; 12]), "of type \"|O\""),
        (npy("<u2", "True", "(2, 3)", &[0; 12]), "Fortran"),
        (npy("<u2", "False", "(7,)", &[0; 12]), "its NumPy header describes 142 bytes"),
        (b"\x93NUMPY\x01\0\x76\0{".into(), "header is cut off"),
    ] {
        assert_refused(open("bad.npy", content), expected);
    }
}

#[test]
fn a_width_that_is_too_small_is_refused_with_the_right_one() {
    let scratch = Scratch::new();
    let ids: Vec<i64> = (0..64).map(|index| 1 + index * 7 % 200).collect();
    for (name, width, stated) in [("a.bin", 4, 2), ("b.bin", 8, 2), ("c.ds", 8, 4), ("d.npy", 2, 1)]
    {
        let train = scratch.write(name, stored(&ids, width));
        let open = |bytes: usize| scratch.open(json!({"train": train, "token_bytes": bytes}));
        assert_refused(open(stated), &format!("set data.token_bytes = {width}"));
        assert_eq!(first_batch(&open(width).unwrap(), 1).inputs, [1, 8, 15, 22]);
    }
    // In a vocabulary of 128,256 the high halves are 0 or 1.
    let large = scratch.write("large.bin", stored(&[100_000, 17].repeat(16), 4));
    let file = TokenFile::open(&large, Some(IdType::U16), Rules::CURRENT).unwrap();
    let halves: Vec<i32> = all_ids(&file).into_iter().map(|id| id as i32).collect();
    assert_refused(file.check_width(&halves, 128_256), "set data.token_bytes = 4");
}

#[test]
fn a_pointer_is_not_taken_for_bare_ids() {
    let scratch = Scratch::new();
    let pointer = "version https://git-lfs.github.com/spec/v1\noid sha256:00ff\nsize 12345\n";
    let train = scratch.write("a.bin", pointer);
    assert_refused(scratch.open(json!({"train": train, "token_bytes": 1})), "git lfs pull");
    // These ids begin as a pickle does.
    let train = scratch.write("b.bin", u16_bytes([640, 1, 2, 3, 4]));
    assert!(scratch.open(json!({"train": train, "token_bytes": 2})).is_ok());
}

#[test]
fn a_loss_mask_chooses_the_targets_of_its_own_file() {
    let scratch = Scratch::new();
    let masked = scratch.write("part.ds", u16_bytes(1..7));
    let train = [masked.clone(), scratch.write("plain.ds", u16_bytes(7..10))];
    let open = |mask: &[u8], loss_on: &str| {
        scratch.write("part.ds.loss", mask);
        scratch.open(json!({"train": train, "token_bytes": 2, "loss_on": loss_on}))
    };
    let corpus = open(&[0, 0, 1, 1, 0, 0], "answers").unwrap();
    let batch = first_batch(&corpus, 2);
    assert_eq!((batch.targets, batch.step_targets), (vec![-1, 3, 4, -1, -1, 7, 8, 9], 5));
    let other = open(&[0, 1, 1, 1, 0, 0], "answers").unwrap();
    assert_ne!(other.fingerprint(), corpus.fingerprint());
    assert_eq!(first_batch(&open(&[0; 6], "all").unwrap(), 1).targets, [2, 3, 4, 5]);

    assert_refused(open(&[1; 5], "answers"), "part.ds.loss: a loss mask has a byte for each token");
    assert_refused(open(&[1, 1, 7, 1, 1, 1], "answers"), "byte offset 2 holds 7");
    scratch.write("part.ds.loss", [0; 6]);
    assert_refused(scratch.open(json!({"train": masked, "token_bytes": 2})), "leave no token");
}

#[test]
fn a_file_that_is_cut_off_during_a_run_is_named() {
    let scratch = Scratch::new();
    let train = scratch.write("a.bin", u16_bytes(1..900));
    let corpus = scratch.open(json!({"train": train, "token_bytes": 2})).unwrap();
    fs::File::options().write(true).open(&train).unwrap().set_len(100).unwrap();
    let samples = corpus.next_step(&mut Position::default(), 200);
    assert_refused(corpus.read(&samples), "a.bin: cut off while it was in use: it had 1798 bytes");
}

#[test]
fn more_files_are_read_than_can_be_open_at_once() {
    let scratch = Scratch::new();
    for index in 0..1500 {
        scratch.write(&format!("many/{index:04}.bin"), u16_bytes([index % 1000]));
    }
    let corpus = scratch.open(json!({"train": scratch.path("many"), "token_bytes": 2})).unwrap();
    assert!(first_batch(&corpus, 374).inputs.into_iter().eq((0..1496).map(|it| it % 1000)));
}

#[test]
fn an_index_gives_the_borders_and_the_end_token_does_only_without_one() {
    let scratch = Scratch::new();
    let ids = [1, 256, 2, 256, 3, 256, 4, 5, 256];
    // Its first document has two sequences.
    let mut megatron = index(8, 2, &[2, 2, 5]);
    megatron[26] = 3;
    megatron.truncate(megatron.len() - 32);
    megatron.extend(stored(&[0, 2, 3], 8));
    scratch.write("m.idx", megatron);
    scratch.write("d.ds.index", stored(&[4, 4, 9], 8));
    let positions = |name: &str, length: usize| {
        let train = scratch.write(name, stored(&ids, 2));
        let settings = json!({
            "train": [train, train], "token_bytes": 2, "mask_documents": true, "sequence_length": length,
        });
        first_batch(&scratch.open(settings).unwrap(), 12 / length).positions.unwrap()
    };
    for name in ["m.bin", "d.ds"] {
        assert_eq!(positions(name, 12), [0, 1, 2, 3, 0, 1, 2, 3, 4, 0, 1, 2], "{name}");
        assert_eq!(positions(name, 3), [0, 1, 2, 0, 0, 1, 0, 1, 2, 0, 1, 2], "{name}");
    }
    assert_eq!(positions("bare.bin", 12), [0, 1, 0, 1, 0, 1, 0, 1, 2, 0, 1, 0]);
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
            prop_assert_eq!(&all_ids(&TokenFile::open(&paths[0], None, Rules::CURRENT).unwrap()), &ids);
            for (name, content) in files.iter().take(2) {
                scratch.write(name, &content[..cut.index(content.len())]);
                prop_assert!(TokenFile::open(&paths[0], None, Rules::CURRENT).is_err(), "{}", name);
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
        let index = megatron::read_index(Cursor::new(bytes)).ok();
        prop_assert_ne!(index.map(|it| (it.id_type, it.bin_bytes)), Some((IdType::U16, 14)));
    }
}
