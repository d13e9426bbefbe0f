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

/// A path from a crate's root, such as `["plan", "fit", "Search"]`.
type Names = Vec<String>;

/// The paths that a `use` tree such as `a::{b, c::{self, D}}` names.
fn use_paths(tree: &str) -> Vec<Names> {
    let (mut paths, mut path, mut group_starts) = (Vec::new(), Names::new(), Vec::new());
    for piece in tree.split_inclusive(['{', '}', ',']) {
        let text = piece.trim_end_matches(['{', '}', ',']).split(" as ").next().unwrap();
        let names = text.split("::").map(str::trim).filter(|name| !name.is_empty());
        path.extend(names.filter(|&name| name != "self").map(str::to_owned));
        if piece.ends_with('{') {
            group_starts.push(path.len());
            continue;
        }
        if !text.trim().is_empty() {
            paths.push(path.clone());
        }
        if piece.ends_with('}') {
            group_starts.pop();
        }
        path.truncate(group_starts.last().copied().unwrap_or(0));
    }
    paths
}

/// Each module of a crate that has a file, with the paths that it imports or re-exports.
struct Imports(BTreeMap<Names, Vec<Names>>);

impl Imports {
    fn of(src: &Path) -> Self {
        let mut imports = Self(BTreeMap::new());
        for file in sources(src) {
            let path = file.strip_prefix(src).unwrap().with_extension("");
            let names = path.iter().map(|name| name.to_str().unwrap().to_owned());
            let module = names.filter(|name| !["mod", "lib", "main"].contains(&&**name));
            imports.add(module.collect(), &fs::read_to_string(&file).unwrap());
        }
        imports
    }

    /// Reads the `use` statements that start a line, which leaves out those of inline tests.
    fn add(&mut self, module: Names, text: &str) {
        let statements = text.match_indices("use ").filter_map(|(at, keyword)| {
            let before = text[..at].rsplit('\n').next()?;
            let is_import = before.is_empty() || before.starts_with("pub") && before.len() < 40;
            text[at + keyword.len()..].split(';').next().filter(|_| is_import)
        });
        let from_root = |path: Names| {
            let mut whole = module.clone();
            for name in path {
                match &*name {
                    "crate" => whole.clear(),
                    "super" => drop(whole.pop()),
                    _ => whole.push(name),
                }
            }
            whole
        };
        let paths = statements.flat_map(use_paths).map(from_root).collect();
        self.0.insert(module, paths);
    }

    /// The module that defines the item at `path`, following re-exports.
    fn home(&self, path: &[String]) -> Names {
        let depth = (0..=path.len()).rfind(|&depth| self.0.contains_key(&path[..depth])).unwrap();
        let (module, rest) = path.split_at(depth);
        let is_source = |it: &&Names| it.last() == rest.first() && it.get(depth) != rest.first();
        match self.0[module].iter().find(is_source) {
            Some(source) if !rest.is_empty() => self.home(&[source, &rest[1..]].concat()),
            _ => module.to_vec(),
        }
    }

    /// The modules that are on a circle of imports among siblings. An import from anywhere inside
    /// one module to anywhere inside its sibling counts.
    fn circular(&self) -> BTreeSet<String> {
        let mut edges = BTreeSet::new();
        for (module, paths) in &self.0 {
            for home in paths.iter().map(|path| self.home(path)) {
                if let Some(fork) = module.iter().zip(&home).position(|(a, b)| a != b) {
                    edges.insert((module[..=fork].join("::"), home[..=fork].join("::")));
                }
            }
        }
        // Drop the edges that no other one leads into or out of, until only circles remain.
        loop {
            let (importers, imported): (BTreeSet<_>, BTreeSet<_>) = edges.iter().cloned().unzip();
            if importers == imported {
                return importers;
            }
            edges.retain(|(from, to)| imported.contains(from) && importers.contains(to));
        }
    }
}

/// The modules of a crate that may import each other, since they are one layer.
fn one_layer(name: &str) -> &'static [&'static str] {
    match name {
        // A buffer keeps its device alive, a kernel borrows buffers, and a back end runs kernels.
        "paceline-device" => &["device::backend", "device::buffer", "device::kernel"],
        _ => &[],
    }
}

#[test]
fn no_module_imports_one_above_it() {
    let mut circles = BTreeMap::new();
    for entry in fs::read_dir(crates()).unwrap() {
        let name = entry.unwrap().file_name().into_string().unwrap();
        let circular = Imports::of(&crates().join(&name).join("src")).circular();
        if !circular.iter().eq(one_layer(&name)) {
            circles.insert(name, circular);
        }
    }
    assert!(circles.is_empty(), "these modules import each other: {circles:#?}");
}

#[test]
fn a_circle_is_found_at_any_depth_and_through_re_exports() {
    let mut imports = Imports(BTreeMap::new());
    for (module, text) in [
        ("", "pub use self::a::{Thing, c};"),
        ("a", "pub(crate) use b::{Other, Thing};"),
        ("a/b", "use std::fs;\nuse crate::{a::{self, d}, c::Item as Renamed};"),
        ("a/c", "use crate::Thing;"),
        ("a/d", "mod tests {\n    use super::super::b;\n}"),
    ] {
        imports.add(module.split_terminator('/').map(str::to_owned).collect(), text);
    }
    assert_eq!(Vec::from_iter(imports.circular()), ["a::b", "a::c"]);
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
