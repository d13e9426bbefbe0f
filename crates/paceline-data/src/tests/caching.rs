//! Text is tokenized once, and again only when something has changed.

use std::thread;

use walkdir::WalkDir;

use super::*;

/// The first inputs of `settings`, and whether anything was tokenized for them.
fn open(scratch: &Scratch, settings: Value) -> (Vec<i32>, bool) {
    let mut tokenized = false;
    let mut watch =
        |progress: Progress| tokenized |= matches!(progress, Progress::Tokenizing { .. });
    let corpus = scratch.open_watched(settings, &mut watch).unwrap();
    (first_batch(&corpus, 1).inputs, tokenized)
}

fn cached_token_files(scratch: &Scratch) -> Vec<PathBuf> {
    let paths = WalkDir::new(scratch.path("cache")).into_iter().map(|it| it.unwrap().into_path());
    paths.filter(|path| files::extension(path) == "bin").collect()
}

#[test]
fn a_change_to_the_files_or_the_conversion_is_noticed() {
    let mut scratch = Scratch::new();
    let train = scratch.write("a.jsonl", r#"{"text": "abcd", "title": "ABCD"}"#);
    let plain = json!({"train": train});
    assert_eq!(open(&scratch, plain.clone()), (vec![97, 98, 99, 100], true));
    assert_eq!(open(&scratch, plain.clone()), (vec![97, 98, 99, 100], false));

    let modified = fs::metadata(&train).unwrap().modified().unwrap();
    scratch.write("a.jsonl", r#"{"text": "dcba", "title": "ABCD"}"#);
    fs::File::open(&train).unwrap().set_modified(modified).unwrap();
    assert_eq!(open(&scratch, plain.clone()), (vec![100, 99, 98, 97], true));
    assert_eq!(cached_token_files(&scratch).len(), 1, "the stale tokens are gone");

    assert_eq!(open(&scratch, json!({"train": train, "field": "title"})).0, [65, 66, 67, 68]);
    assert!(open(&scratch, json!({"train": train, "end_of_document": "\n"})).1);

    let mut definition = byte_vocabulary::definition();
    definition["model"]["vocab"]["a"] = json!(300);
    scratch.tokenizer = Tokenizer::open(&scratch.write("t.json", definition.to_string())).unwrap();
    let settings = json!({"train": train, "end_of_document": 256});
    assert_eq!(open(&scratch, settings), (vec![100, 99, 98, 300], true));
}

#[test]
fn a_damaged_entry_is_made_again() {
    let scratch = Scratch::new();
    let settings = json!({"train": scratch.write("a.txt", "abcd")});
    let first = open(&scratch, settings.clone());
    fs::write(&cached_token_files(&scratch)[0], [0, 0]).unwrap();
    assert_eq!(open(&scratch, settings), first);
}

#[test]
fn ranks_that_ask_together_tokenize_once() {
    let scratch = Scratch::new();
    let settings = json!({"train": scratch.write("a.txt", "abcd".repeat(50_000))});
    let results = thread::scope(|scope| {
        let ranks = [(); 4].map(|()| scope.spawn(|| open(&scratch, settings.clone())));
        ranks.map(|rank| rank.join().unwrap())
    });
    assert!(results.iter().all(|(inputs, _)| inputs == &[97, 98, 99, 100]));
    assert_eq!(results.iter().filter(|(_, tokenized)| *tokenized).count(), 1);
}

#[test]
fn only_unfinished_tokens_whose_writer_is_gone_are_removed() {
    let scratch = Scratch::new();
    let settings = json!({"train": scratch.write("a.txt", "abcd")});
    open(&scratch, settings.clone());
    let entry = cached_token_files(&scratch)[0].ancestors().nth(2).unwrap().to_owned();
    let host = fs::read_to_string("/proc/sys/kernel/hostname").unwrap();
    let writers = [(host.trim(), u32::MAX), (host.trim(), std::process::id()), ("elsewhere", 1)];
    let folders = writers.map(|(host, process)| entry.join(format!("partial@{host}@{process}@x")));
    folders.iter().for_each(|folder| fs::create_dir(folder).unwrap());
    scratch.write("a.txt", "abcde");
    open(&scratch, settings);
    assert_eq!(folders.map(|folder| folder.exists()), [false, true, true]);
}
