//! Which tokens each step gets: cutting, shuffling, mixing and resuming.

use proptest::prelude::*;

use super::*;

/// A mixture of sources of 100 one-token samples each, whose inputs count up from `100 * number`.
fn mixture(scratch: &Scratch, weights: &[(u16, f64)], shuffle: bool) -> Corpus {
    let source = |&(number, weight): &(u16, f64)| {
        let ids = u16_bytes(100 * number..=100 * number + 100);
        json!({"path": scratch.write(&format!("{number}.bin"), ids), "weight": weight})
    };
    let train: Vec<Value> = weights.iter().map(source).collect();
    let settings =
        json!({"train": train, "token_bytes": 2, "sequence_length": 1, "shuffle": shuffle});
    scratch.open(settings).unwrap()
}

fn saved_and_loaded(position: &Position) -> Position {
    serde_json::from_str(&serde_json::to_string(position).unwrap()).unwrap()
}

#[test]
fn samples_cross_files_overlap_by_one_and_wrap_after_the_last_whole_one() {
    let scratch = Scratch::new();
    let train = [
        scratch.write("z.bin", u16_bytes(0..3)),
        scratch.write("empty.bin", []),
        scratch.write("text.txt", "ab"),
        scratch.write("a.bin", u16_bytes(6..12)),
    ];
    let corpus = scratch.open(json!({"train": train, "token_bytes": 2})).unwrap();
    let expected = Batch {
        inputs: vec![0, 1, 2, 97, 98, 256, 6, 7, 0, 1, 2, 97],
        targets: vec![1, 2, 97, 98, 256, 6, 7, 8, 1, 2, 97, 98],
        positions: None,
        step_targets: 12,
        ..Batch::default()
    };
    assert_eq!(first_batch(&corpus, 3), expected);
}

#[test]
fn positions_restart_after_each_document_and_with_each_sample() {
    let scratch = Scratch::new();
    let train = scratch.write("a.jsonl", r#"{"text": "a"} {"text": ""} {"text": "bcdefg"}"#);
    let corpus = scratch.open(json!({"train": train, "mask_documents": true})).unwrap();
    assert_eq!(first_batch(&corpus, 2).positions.unwrap(), [0, 1, 0, 0, 0, 1, 2, 3]);
}

#[test]
fn each_epoch_is_a_new_permutation_whatever_the_batch_size() {
    let scratch = Scratch::new();
    let corpus = mixture(&scratch, &[(0, 1.0)], true);
    let two_epochs = first_batch(&corpus, 200).inputs;
    assert_ne!(two_epochs[..100], two_epochs[100..]);
    for epoch in two_epochs.chunks(100) {
        let mut sorted = epoch.to_vec();
        sorted.sort();
        assert!(!epoch.is_sorted() && sorted.into_iter().eq(0..100));
    }
    let (mut position, mut resumed) = (Position::default(), Vec::new());
    for _ in 0..25 {
        resumed.extend(next_batch(&corpus, &mut position, 8).inputs);
        position = saved_and_loaded(&position);
    }
    assert_eq!(resumed, two_epochs);
}

#[test]
fn the_permutation_is_that_of_existing_checkpoints() {
    let order = |seed| [0, 1, 2].map(|index| order::shuffled(index, 1_000_000_000_000, seed, 3));
    assert_eq!(order(0), [247254696821, 686197278004, 901916908340]);
    assert_ne!(order(1), order(0));
}

#[test]
fn a_mixture_draws_from_the_source_furthest_behind() {
    let corpus = mixture(&Scratch::new(), &[(0, 1.0), (1, 3.0), (2, 0.0)], false);
    assert_eq!(first_batch(&corpus, 9).inputs, [100, 0, 101, 102, 1, 103, 104, 105, 2]);
}

#[test]
fn new_weights_hold_at_once_and_no_sample_is_repeated_or_lost() {
    let scratch = Scratch::new();
    let (mut position, mut seen) = (Position::default(), Vec::new());
    let mut step = |weights: &[(u16, f64)]| {
        position = saved_and_loaded(&position);
        let ids = next_batch(&mixture(&scratch, weights, false), &mut position, 20).inputs;
        seen.extend(ids.clone());
        [0, 1, 2].map(|source| ids.iter().filter(|&id| id / 100 == source).count())
    };
    assert_eq!(step(&[(0, 0.9), (1, 0.1)]), [18, 2, 0]);
    assert_eq!(step(&[(1, 0.5), (0, 0.5)]), [10, 10, 0]);
    assert_eq!(step(&[(1, 1.0), (2, 3.0)]), [0, 5, 15]);
    assert_eq!(step(&[(0, 1.0)]), [20, 0, 0]);
    seen.sort();
    assert!(seen.into_iter().eq((0..48).chain(100..117).chain(200..215)));
}

#[test]
fn a_moved_source_keeps_its_place_and_its_fingerprint() {
    let (here, there) = (Scratch::new(), Scratch::new());
    let [before, after] = [&here, &there].map(|it| mixture(it, &[(0, 1.0)], false));
    let mut position = Position::default();
    before.next_step(&mut position, 5);
    assert_eq!(next_batch(&after, &mut position, 1).inputs, [5]);
    assert!(after.fingerprint().differences(&before.fingerprint()).is_empty());
    let other = mixture(&here, &[(1, 1.0)], false).fingerprint();
    assert!(other.differences(&before.fingerprint())[0].contains("1.bin (101 tokens"));
}

#[test]
fn validation_gives_the_first_samples_of_each_source() {
    let scratch = Scratch::new();
    let [a, b] = [("a.txt", "aaaabbbbcccc"), ("b.txt", "dddd")].map(|it| scratch.write(it.0, it.1));
    let settings = json!({"train": b, "validation": [{"path": a}, {"path": b}], "shuffle": true});
    let corpus = scratch.open(settings).unwrap();
    let sets = corpus.validation(2);
    assert_eq!(sets[0].name, a.to_str().unwrap());
    let inputs = |set: &ValidationSet| corpus.read(&set.samples).unwrap().inputs;
    assert_eq!(inputs(&sets[0]), b"aaaabbbb".map(i32::from));
    assert_eq!(inputs(&sets[1]), b"dddd".map(i32::from));
    assert_eq!(corpus.validation(0)[0].samples.len(), 3);
}

#[test]
fn settings_that_cannot_work_are_refused() {
    let scratch = Scratch::new();
    let (a, b) = (scratch.write("a.txt", "abcd"), scratch.write("b.bin", [0; 30]));
    for (settings, expected) in [
        (json!({}), "data.train: not set"),
        (json!({"train": a, "validation": "absent"}), "data.validation: no such file"),
        (json!({"train": a, "sequence_length": 5}), "holds 5 tokens, and one sample needs 6"),
        (json!({"train": a, "sequence_length": 0}), "at least 1"),
        (json!({"train": a, "end_of_document": 1000}), "id 1000 is outside"),
        (json!({"train": a, "end_of_document": "</s>"}), "not one token"),
        (json!({"train": b, "token_bytes": 3}), "use 1, 2, 4 or 8"),
        (json!({"train": [{"path": a, "weight": -1}]}), "weight -1"),
        (json!({"train": [{"path": a, "weight": 0}]}), "add up to 0"),
        (json!({"train": [{"path": a, "weight": 1}, {"path": b}]}), "has no weight"),
        (json!({"train": [{"path": a}, {"path": a}]}), "twice"),
    ] {
        assert_refused(scratch.open(settings), expected);
    }
}

#[test]
fn every_form_of_sources_reads_back_from_toml() {
    let parse =
        |train| toml::from_str::<Settings>(&format!("sequence_length = 1\ntrain = {train}"));
    for train in ["'a'", "['a', 'b']", "[{ path = 'a', weight = 2 }, { path = 'b', weight = 0.5 }]"]
    {
        let settings = parse(train).unwrap();
        assert_eq!(toml::from_str(&toml::to_string(&settings).unwrap()), Ok(settings));
    }
    let message = |train| parse(train).unwrap_err().to_string();
    assert!(message("[{ path = 'a', wieght = 1 }]").contains("unknown field `wieght`"));
    assert!(message("['a', { path = 'b' }]").contains("every entry is a table"));
}

proptest! {
    #![proptest_config(seeded(64))]

    #[test]
    fn shuffling_is_a_permutation(count in 1..600u64, seed: u64, epoch in 0..9u64) {
        let mut order: Vec<u64> = (0..count).map(|it| order::shuffled(it, count, seed, epoch)).collect();
        order.sort();
        prop_assert!(order.into_iter().eq(0..count));
    }
}

#[test]
fn each_shifted_epoch_starts_at_another_offset_and_its_last_sample_wraps_around() {
    let scratch = Scratch::new();
    let train = scratch.write("a.bin", u16_bytes(0..13));
    let corpus = scratch.open(json!({"train": train, "token_bytes": 2, "shift": true})).unwrap();
    let Batch { inputs, targets, .. } = first_batch(&corpus, 4 * 3);
    let mut offsets: Vec<i32> = inputs.iter().copied().step_by(12).collect();
    for (epoch, offset) in offsets.iter().enumerate() {
        let expected = |first: i32| Vec::from_iter((first..first + 12).map(|id| id % 13));
        assert_eq!(inputs[12 * epoch..][..12], expected(*offset));
        assert_eq!(targets[12 * epoch..][..12], expected(offset + 1));
    }
    offsets.sort_unstable();
    assert_eq!(offsets, [0, 1, 2, 3]);
}
