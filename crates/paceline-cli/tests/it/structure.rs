//! Rules for the workspace's source that the compiler does not check.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

fn crates() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

/// The source files at or below `path`, without those of tests.
fn sources(path: &Path) -> Vec<PathBuf> {
    match fs::read_dir(path) {
        _ if path.file_stem().is_some_and(|stem| stem == "tests") => Vec::new(),
        Ok(entries) => entries.flat_map(|entry| sources(&entry.unwrap().path())).collect(),
        Err(_) => {
            path.extension().filter(|it| *it == "rs").map(|_| path.to_owned()).into_iter().collect()
        }
    }
}

/// The paths of each import in `text` that starts a line with `start`, as lists of names.
fn imports<'a>(text: &'a str, start: &str) -> Vec<Vec<&'a str>> {
    let names = |rest: &'a str| {
        let statement = rest.split(';').next().unwrap_or_default();
        statement
            .split(|it: char| !it.is_alphanumeric() && it != '_')
            .filter(|it| !it.is_empty())
            .collect()
    };
    text.split(&format!("\n{start}")).skip(1).map(names).collect()
}

/// For each top-level module of a crate, the others that it imports from.
fn dependencies(name: &str) -> BTreeMap<String, BTreeSet<String>> {
    let src = crates().join(name).join("src");
    let stem = |path: &Path| path.file_stem().unwrap().to_str().unwrap().to_owned();
    let paths = fs::read_dir(&src).unwrap().map(|entry| entry.unwrap().path());
    let modules: BTreeMap<_, _> =
        paths.map(|path| (stem(&path), path)).filter(|(name, _)| name != "lib").collect();

    // What the crate's root re-exports counts as its module's.
    let root = fs::read_to_string(src.join("lib.rs")).unwrap().replace("use self::", "use ");
    let mut homes = BTreeMap::new();
    for names in imports(&root, "pub use ").iter().filter(|names| modules.contains_key(names[0])) {
        homes.extend(names.iter().map(|&name| (name, names[0])));
    }
    homes.extend(modules.keys().map(|name| (name.as_str(), name.as_str())));

    let imported_by = |(module, path): (&String, &PathBuf)| {
        let mut found = BTreeSet::new();
        for text in sources(path).iter().map(|file| fs::read_to_string(file).unwrap()) {
            for names in imports(&text, "use crate::") {
                let from_root =
                    if modules.contains_key(names[0]) { &names[..1] } else { &names[..] };
                found.extend(
                    from_root.iter().filter_map(|name| homes.get(name)).map(|&it| it.to_owned()),
                );
            }
        }
        found.remove(module);
        (module.clone(), found)
    };
    modules.iter().map(imported_by).collect()
}

#[test]
fn no_module_imports_one_above_it() {
    for name in ["paceline", "paceline-model", "paceline-hf", "paceline-train"] {
        let mut rest = dependencies(name);
        assert!(rest.values().any(|imports| !imports.is_empty()), "{name}");
        // Peel off the modules that import none of the remaining ones. Only circles stay.
        let is_lowest = |rest: &BTreeMap<String, BTreeSet<String>>, module: &String| {
            rest[module].iter().all(|import| !rest.contains_key(import))
        };
        while let Some(lowest) = rest.keys().find(|module| is_lowest(&rest, module)).cloned() {
            rest.remove(&lowest);
        }
        assert!(rest.is_empty(), "modules of {name} import each other: {rest:?}");
    }
}

#[test]
fn at_most_five_items_are_hidden_from_the_documentation() {
    let mut hidden = Vec::new();
    for file in sources(crates()) {
        let count = fs::read_to_string(&file).unwrap().matches("#[doc(hidden)]").count();
        hidden.extend(std::iter::repeat_n(file, count));
    }
    assert!((1..=5).contains(&hidden.len()), "{hidden:#?}");
}
