//! Examples in sequences: whole, apart from each other, and each of them once in an epoch.

use walkdir::WalkDir;

use super::*;

const END: i32 = 256;

impl Scratch {
    /// A file of prompts and completions.
    fn completions<S: AsRef<str>>(&self, name: &str, rows: &[[S; 2]]) -> PathBuf {
        let line = |[prompt, completion]: &[S; 2]| {
            format!("{}\n", json!({"prompt": prompt.as_ref(), "completion": completion.as_ref()}))
        };
        self.write(name, rows.iter().map(line).collect::<String>())
    }

    /// A file of examples of many lengths, each of which begins with its number.
    fn numbered(&self, name: &str, count: u64) -> PathBuf {
        let row = |number| [format!("{number}:"), "x".repeat(1 + order::mix(number) as usize % 20)];
        self.completions(name, &(0..count).map(row).collect::<Vec<_>>())
    }

    fn notes(&self, settings: Value) -> (Corpus, String) {
        let mut notes = String::new();
        let mut watch = |progress: Progress| {
            if let Progress::Note(line) = progress {
                notes += line;
            }
        };
        (self.open_watched(settings, &mut watch).unwrap(), notes)
    }
}

fn epoch(corpus: &Corpus) -> Batch {
    first_batch(corpus, corpus.epoch_samples() as usize)
}

/// The numbers of the examples of [`Scratch::numbered`] in `batch`, in their order.
fn numbers(batch: &Batch) -> Vec<u64> {
    let text: String = batch.inputs.iter().map(|&id| char::from(id as u8)).collect();
    let number = |example: &str| example.split_once(':').map(|(it, _)| it.parse().unwrap());
    text.split('\0').filter_map(number).collect()
}

fn sorted(mut numbers: Vec<u64>) -> Vec<u64> {
    numbers.sort_unstable();
    numbers
}

#[test]
fn borders_come_from_the_rows_though_the_end_token_is_text_and_padding_too() {
    let scratch = Scratch::new();
    let train = scratch.completions("a.jsonl", &[["a\n", "b\nc"], ["d", "e"]]);
    let settings = json!({"train": train, "sequence_length": 11, "end_of_document": "\n"});
    let expected = Batch {
        inputs: b"a\nb\nc\nde\n\n\n".map(i32::from).to_vec(),
        targets: vec![-1, 98, 10, 99, 10, -1, 101, 10, -1, -1, -1],
        positions: Some(vec![0, 1, 2, 3, 4, 5, 0, 1, 2, 0, 0]),
        step_targets: 6,
        ..Batch::default()
    };
    assert_eq!(epoch(&scratch.open(settings).unwrap()), expected);
}

#[test]
fn unpacked_examples_come_in_their_order_and_wrap_around() {
    let scratch = Scratch::new();
    let train = scratch.numbered("a.jsonl", 5);
    let corpus = scratch.open(json!({"train": train, "sequence_length": 64, "pack": false}));
    assert_eq!(numbers(&first_batch(&corpus.unwrap(), 7)), [0, 1, 2, 3, 4, 0, 1]);
}

#[test]
fn an_epoch_has_each_example_once_over_several_windows_and_little_padding() {
    let (here, there, count) = (Scratch::new(), Scratch::new(), 17_000);
    let [first, second] = [&here, &there].map(|scratch| {
        let train = scratch.numbered("a.jsonl", count);
        scratch.open(json!({"train": train, "sequence_length": 64, "shuffle": true})).unwrap()
    });
    let batch = epoch(&first);
    assert!(!numbers(&batch).is_sorted() && sorted(numbers(&batch)).into_iter().eq(0..count));
    assert!(first.training_tokens() as f64 > 0.99 * batch.inputs.len() as f64);
    assert!(batch == epoch(&second), "packing depends on more than the data and the seed");
}

#[test]
fn each_rank_knows_the_targets_of_the_whole_step() {
    let scratch = Scratch::new();
    let settings = json!({"train": scratch.numbered("a.jsonl", 30), "sequence_length": 32});
    let corpus = scratch.open(settings).unwrap();
    let samples = corpus.next_step(&mut Position::default(), 5);
    let whole = corpus.read(&samples).unwrap();
    let shares = [0..2, 2..2, 2..5].map(|share| corpus.read_share(&samples, share).unwrap());
    assert_eq!(whole.step_targets, whole.targets.iter().filter(|&&it| it >= 0).count() as u64);
    assert!(shares.iter().all(|share| share.step_targets == whole.step_targets));
    assert_eq!(shares.map(|share| share.targets).concat(), whole.targets);
}

#[test]
fn an_example_that_is_too_long_is_refused_or_counted() {
    let scratch = Scratch::new();
    let rows = [["a", "bc"], ["d", "efghi"], ["jklm", "n"], ["o", "p"]];
    let train = scratch.completions("a.jsonl", &rows);
    let settings = |choice| json!({"train": train, "too_long": choice, "pack": false});
    for part in ["a.jsonl: line 2", "has 7 tokens", "2 of the 4 rows", "data.too_long"] {
        assert_refused(scratch.open(settings("error")), part);
    }
    // The second time they come from the cache.
    for _ in 0..2 {
        let (corpus, notes) = scratch.notes(settings("skip"));
        assert_eq!(epoch(&corpus).inputs, [97, 98, 99, END, 111, 112, END, END]);
        assert!(notes.contains("2 of 4 examples are longer than 4 tokens: skipped"), "{notes}");
        let (corpus, notes) = scratch.notes(settings("truncate"));
        assert_eq!(epoch(&corpus).targets[4..], [101, 102, 103, -1, 112, END, -1, -1]);
        assert!(notes.contains("1 truncated, and 1 skipped since no target"), "{notes}");
    }
    let nothing = json!({"train": train, "too_long": "skip", "sequence_length": 2});
    assert_refused(scratch.open(nothing), "That leaves nothing");
}

#[test]
fn examples_mix_with_text_by_weight_or_joined() {
    let scratch = Scratch::new();
    let examples = scratch.completions("a.jsonl", &[["a", "b"]]);
    let text = scratch.write("b.txt", "cdefghijklmn");
    let weighted = json!([{"path": examples, "weight": 1}, {"path": text, "weight": 3}]);
    for train in [weighted, json!([examples, text])] {
        let corpus = scratch.open(json!({"train": train})).unwrap();
        assert_eq!((corpus.holds(), corpus.epoch_samples()), (Holds::Examples, 4));
        let batch = epoch(&corpus);
        assert_eq!(batch.inputs[..8], [99, 100, 101, 102, 97, 98, END, END]);
        assert_eq!(batch.positions.unwrap()[..8], [0, 1, 2, 3, 0, 1, 2, 0]);
        assert_eq!(batch.step_targets, 14);
    }
    let stray = json!({"train": [examples, scratch.write("README.md", "a")]});
    assert_refused(scratch.open(stray), "README.md is read as documents");
}

#[test]
fn pairs_are_packed_side_by_side_and_go_with_nothing_else() {
    let scratch = Scratch::new();
    let pairs = r#"{"prompt": "a", "chosen": "b", "rejected": "cd"}
        {"prompt": "e", "chosen": "fg", "rejected": "h"}"#;
    let train = scratch.write("pairs.jsonl", pairs);
    let batch = epoch(&scratch.open(json!({"train": train, "sequence_length": 8})).unwrap());
    let sides = [[97, 98, END, 101, 102, 103, END, END], [97, 99, 100, END, 101, 104, END, END]];
    assert_eq!(batch.inputs, sides.concat());
    let places = [Pair { chosen: 0..3, rejected: 8..12 }, Pair { chosen: 3..7, rejected: 12..15 }];
    assert_eq!((&batch.pairs[..], batch.step_pairs, batch.step_targets), (&places[..], 2, 10));

    let examples = scratch.completions("a.jsonl", &[["a", "b"]]);
    let text = scratch.write("b.txt", "abcdef");
    assert_refused(scratch.open(json!({"train": [train, examples]})), "a.jsonl holds examples");
    let validated = json!({"train": train, "validation": text});
    assert_refused(scratch.open(validated), "b.txt holds documents");
    let both = format!("{pairs}\n{}", fs::read_to_string(examples).unwrap());
    assert_refused(scratch.open(json!({"train": scratch.write("c.jsonl", both)})), "line 3");
}

#[test]
fn a_share_of_the_examples_is_held_out_packed_or_not() {
    let scratch = Scratch::new();
    let train = scratch.numbered("a.jsonl", 50);
    let held_out = [true, false].map(|pack| {
        let settings = json!({
            "train": train, "sequence_length": 64, "validation_share": 0.2, "pack": pack,
            "shuffle": true,
        });
        let corpus = scratch.open(settings).unwrap();
        let held = numbers(&corpus.read(&corpus.validation(0)[0].samples).unwrap());
        assert!(sorted([numbers(&epoch(&corpus)), held.clone()].concat()).into_iter().eq(0..50));
        sorted(held)
    });
    assert_eq!((held_out[0].len(), &held_out[0]), (10, &held_out[1]));
    let settings = json!({"train": scratch.numbered("b.jsonl", 1), "validation_share": 0.5,
        "sequence_length": 64});
    assert_refused(scratch.open(settings), "only one example");
}

#[test]
fn a_share_of_the_documents_is_held_out_or_the_end_of_a_single_one() {
    let scratch = Scratch::new();
    let rows = |letters: &str| -> String {
        letters.chars().map(|it| json!({"text": it.to_string().repeat(3)}).to_string()).collect()
    };
    let train = [scratch.write("a.jsonl", rows("abcde")), scratch.write("b.jsonl", rows("fghij"))];
    let parts = |train: Value| {
        let settings = json!({"train": train, "sequence_length": 1, "validation_share": 0.3});
        let corpus = scratch.open(settings).unwrap();
        let held_out = corpus.read(&corpus.validation(0)[0].samples).unwrap();
        [epoch(&corpus), held_out].map(|batch| -> String {
            batch.inputs.iter().filter(|&&id| id != END).map(|&id| char::from(id as u8)).collect()
        })
    };
    let [training, held_out] = parts(json!(train));
    assert_eq!((training.len(), held_out.len()), (21, 9));
    assert!(held_out.chars().all(|letter| !training.contains(letter)), "{training} {held_out}");
    let text = scratch.write("c.txt", "abcdefghi");
    assert_eq!(parts(json!(text)), ["abcdef", "hi"]);
    let settings = json!({"train": text, "validation_share": 0.3});
    assert_refused(scratch.open(settings), "raise data.validation_share");
}

#[test]
fn keys_for_examples_do_not_pass_silently_on_documents() {
    let scratch = Scratch::new();
    let train = scratch.write("a.txt", "abcdef");
    assert_refused(scratch.open(json!({"train": train, "loss_on": "last_answer"})), "data.loss_on");
    assert!(scratch.notes(json!({"train": train, "pack": false})).1.contains("data.pack"));

    let train = scratch.write("b.jsonl", r#"{"text": "abcd", "prompt": "a", "completion": "b"}"#);
    let found = ["auto", "documents", "examples"].map(|rows| {
        let (corpus, notes) = scratch.notes(json!({"train": train, "rows": rows}));
        (corpus.holds(), notes.contains("every token is a target"))
    });
    assert_eq!(
        found,
        [(Holds::Documents, true), (Holds::Documents, false), (Holds::Examples, false)]
    );
}

#[test]
fn examples_are_tokenized_once_and_again_after_an_edit_or_damage() {
    let scratch = Scratch::new();
    let train = scratch.completions("a.jsonl", &[["a", "b"]]);
    let open = |loss_on: &str| {
        let mut tokenized = false;
        let mut watch = |it: Progress| tokenized |= matches!(it, Progress::Tokenizing { .. });
        let corpus = scratch.open_watched(json!({"train": train, "loss_on": loss_on}), &mut watch);
        (epoch(&corpus.unwrap()).targets, tokenized)
    };
    let ranks = std::thread::scope(|scope| {
        [(); 3].map(|()| scope.spawn(|| open("answers"))).map(|rank| rank.join().unwrap())
    });
    assert!(ranks.iter().all(|(targets, _)| targets == &[98, END, -1, -1]));
    assert_eq!(ranks.iter().filter(|(_, tokenized)| *tokenized).count(), 1);

    scratch.completions("a.jsonl", &[["ab", "c"]]);
    assert_eq!(open("answers"), (vec![-1, 99, END, -1], true));
    assert_eq!(open("all"), (vec![98, 99, END, -1], true));
    for entry in WalkDir::new(scratch.path("cache")).into_iter().map(Result::unwrap) {
        if ["tokens", "members"].iter().any(|name| entry.file_name() == *name) {
            fs::write(entry.path(), [0]).unwrap();
        }
    }
    assert_eq!(open("answers"), (vec![-1, 99, END, -1], true));
}
