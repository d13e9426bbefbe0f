//! Where NVIDIA's libraries may be.

use std::env;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::LazyLock;

/// Folders to search before all others, separated as in `PATH`.
pub(super) const FOLDERS: &str = "PACELINE_CUDA_LIBRARIES";

/// The files with one of the names `files` in the folders that the user named.
pub(super) fn named<'a>(files: &'a [&str]) -> impl Iterator<Item = PathBuf> + 'a {
    listed_in(FOLDERS).into_iter().flat_map(|folder| within(folder, files))
}

/// The other paths to try, best first. A bare name leaves the search to the system's loader.
pub(super) fn elsewhere<'a>(
    files: &'a [&str],
    packaged: bool,
) -> impl Iterator<Item = PathBuf> + 'a {
    let within = |folder| within(folder, files);
    let (mut wheels, mut toolkits) = (Vec::new(), Vec::new());
    if packaged {
        wheels.extend(environments().iter().flat_map(|prefix| in_environment(prefix)));
        let roots = listed_in("CUDA_HOME").into_iter().chain(["/usr/local/cuda".into()]);
        toolkits.extend(roots.map(|root| root.join("lib64")));
        toolkits.extend(listed_in("CONDA_PREFIX").iter().map(|prefix| prefix.join("lib")));
    }
    let last_resort = packaged.then_some(()).into_iter().flat_map(|()| KNOWN_TO_PYTHON.clone());
    (wheels.into_iter().flat_map(within))
        .chain(files.iter().map(PathBuf::from))
        .chain(toolkits.into_iter().chain(last_resort).flat_map(within))
}

fn within<'a>(folder: PathBuf, files: &'a [&str]) -> impl Iterator<Item = PathBuf> + 'a {
    let paths = files.iter().filter_map(move |file| std::path::absolute(folder.join(file)).ok());
    paths.filter(|path| path.is_file())
}

fn listed_in(variable: &str) -> Vec<PathBuf> {
    let list = env::var_os(variable).unwrap_or_default();
    env::split_paths(&list).filter(|path| !path.as_os_str().is_empty()).collect()
}

/// The prefixes of the Python environment that this program was installed into, and of the active ones.
fn environments() -> Vec<PathBuf> {
    let own = env::current_exe().ok().and_then(|program| installed_in(&program));
    let python = listed_in("PATH").into_iter().find(|folder| folder.join("python3").is_file());
    let prefix = python.and_then(|folder| Some(folder.parent()?.to_owned()));
    [
        Vec::from_iter(own),
        listed_in("VIRTUAL_ENV"),
        listed_in("CONDA_PREFIX"),
        Vec::from_iter(prefix),
    ]
    .concat()
}

/// The library folders of the wheels in the Python environment at `prefix`.
fn in_environment(prefix: &Path) -> Vec<PathBuf> {
    packages(prefix).flat_map(|packages| in_packages(&packages)).collect()
}

/// Where that environment may have its packages.
fn packages(prefix: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let versions = starting(&prefix.join("lib"), "python3").into_iter();
    versions.flat_map(|version| ["site-packages", "dist-packages"].map(|name| version.join(name)))
}

/// The prefix of the environment that has `program` as the command of Paceline's wheel.
fn installed_in(program: &Path) -> Option<PathBuf> {
    let prefix = program.parent()?.parent()?;
    packages(prefix).any(|packages| packages.join("paceline").is_dir()).then(|| prefix.to_owned())
}

fn in_packages(packages: &Path) -> Vec<PathBuf> {
    starting(&packages.join("nvidia"), "").iter().map(|wheel| wheel.join("lib")).collect()
}

/// The wheels' folders according to Python itself, which sees through shims and knows the user's
/// own packages, but takes a moment to start.
static KNOWN_TO_PYTHON: LazyLock<Vec<PathBuf>> = LazyLock::new(|| {
    // The first entry is the working directory.
    let script = "import sys; print(*sys.path[1:], sep='\\n')";
    let output = Command::new("python3").args(["-c", script]).stdin(Stdio::null()).output();
    let listing = output.map(|output| output.stdout).unwrap_or_default();
    String::from_utf8_lossy(&listing).lines().flat_map(|line| in_packages(line.as_ref())).collect()
});

/// The entries of `folder` whose names begin with `start`, in order.
pub(super) fn starting(folder: &Path, start: &str) -> Vec<PathBuf> {
    let entries = folder.read_dir().into_iter().flatten().flatten();
    let matching = entries.filter(|entry| entry.file_name().to_string_lossy().starts_with(start));
    let mut paths: Vec<PathBuf> = matching.map(|entry| entry.path()).collect();
    paths.sort();
    paths
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn wheels_are_found_in_the_layouts_of_cuda_12_and_13() {
        let prefix = tempfile::tempdir().unwrap();
        let wheels = prefix.path().join("lib/python3.12/site-packages/nvidia");
        let folders = ["cu13/lib", "cublas/lib", "cudnn/lib"].map(|folder| wheels.join(folder));
        folders.iter().for_each(|folder| std::fs::create_dir_all(folder).unwrap());
        assert_eq!(in_environment(prefix.path()), folders);
        assert!(in_environment(&prefix.path().join("absent")).is_empty());

        let program = prefix.path().join("bin/paceline");
        assert_eq!(installed_in(&program), None);
        std::fs::create_dir(wheels.with_file_name("paceline")).unwrap();
        assert_eq!(installed_in(&program).as_deref(), Some(prefix.path()));
    }
}
