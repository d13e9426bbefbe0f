//! Opens NVIDIA's shared libraries, and looks up the functions that we call.
//!
//! Statuses and attributes are read as integers: a newer library may return values that a Rust enum
//! lacks. Libraries stay loaded until the process ends.

mod search;

use std::error::Error as _;
use std::ffi::c_int;
use std::path::{Path, PathBuf};

use paceline_device::{Error, Result};

/// One of NVIDIA's shared libraries.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Library {
    /// The product's name.
    pub name: &'static str,
    /// Its file names, best first, each with the CUDA major version that the driver must support.
    files: &'static [(&'static str, u32)],
    /// How the names start of the files beside it that it opens later by name alone. Opened first,
    /// they are found off the loader's path, and never mixed with another installation's.
    companions: &'static [&'static str],
    /// Its wheels for CUDA 13 and for CUDA 12. The driver has none.
    wheels: Option<[&'static str; 2]>,
    /// Whether its best file is looked for everywhere before the next. Otherwise the first folder
    /// with any of them wins.
    best_first: bool,
}

pub(crate) const DRIVER: Library = Library {
    name: "NVIDIA driver",
    files: &[("libcuda.so.1", 0)],
    companions: &[],
    wheels: None,
    best_first: false,
};

pub(crate) const NVRTC: Library = Library {
    name: "NVRTC",
    files: &[("libnvrtc.so.13", 13), ("libnvrtc.so.12", 12)],
    companions: &["libnvrtc-builtins.so."],
    wheels: Some(["'nvidia-cuda-nvrtc>=13,<13.6'", "nvidia-cuda-nvrtc-cu12"]),
    best_first: true,
};

pub(crate) const CUBLASLT: Library = Library {
    name: "cuBLASLt",
    files: &[("libcublasLt.so.13", 13), ("libcublasLt.so.12", 12)],
    companions: &[],
    wheels: Some(["'nvidia-cublas==13.*'", "nvidia-cublas-cu12"]),
    best_first: false,
};

pub(crate) const CUDNN: Library = Library {
    name: "cuDNN",
    files: &[("libcudnn.so.9", 12)],
    companions: &["libcudnn_graph.so.", "libcudnn_heuristic.so.", "libcudnn_engines_"],
    wheels: Some(["nvidia-cudnn-cu13", "nvidia-cudnn-cu12"]),
    best_first: false,
};

pub(crate) const NCCL: Library = Library {
    name: "NCCL",
    files: &[("libnccl.so.2", 12)],
    companions: &[],
    wheels: Some(["nvidia-nccl-cu13", "nvidia-nccl-cu12"]),
    best_first: false,
};

impl Library {
    /// The newest CUDA major version that this library may be built for.
    fn newest_cuda(&self) -> u32 {
        let driver = self.wheels.and_then(|_| driver_version());
        driver.map_or(u32::MAX, |version| version / 1000)
    }

    /// The file names that suit a driver for that CUDA major version, best first.
    fn files_for(&self, cuda: u32) -> Vec<&'static str> {
        self.files.iter().filter(|&&(_, needed)| needed <= cuda).map(|&(file, _)| file).collect()
    }

    /// How to get a recent copy.
    pub fn remedy(&self) -> String {
        self.remedy_for(self.newest_cuda())
    }

    /// How to get a recent copy for that CUDA major version.
    pub fn remedy_for(&self, cuda: u32) -> String {
        let Some([cuda_13, cuda_12]) = self.wheels else {
            return "install version 525 or later of NVIDIA's driver (start a container with \
                    `--gpus all`), or use the CPU"
                .into();
        };
        let wheel = if cuda >= 13 { cuda_13 } else { cuda_12 };
        let install =
            format!("run `pip install --upgrade {wheel}` in the active Python environment");
        // A copy that the variable names would be taken before the new one.
        let (variable, files) = (search::FOLDERS, self.files_for(u32::MAX));
        if search::named(&files).next().is_some() {
            return format!("{install}, and name the new library's folder first in {variable}");
        }
        format!("{install}, or name the library's folder in {variable}")
    }

    /// The error for a copy that cannot be used because of `problem`.
    pub fn unusable(&self, problem: impl std::fmt::Display) -> Error {
        Error::Unavailable(format!("{}: {problem}; {}", self.name, self.remedy()))
    }

    /// Opens the first copy that loads.
    pub fn open(&self) -> Result<Opened> {
        self.open_for(self.newest_cuda())
    }

    /// Opens the first copy that loads and is for that CUDA major version or an earlier one.
    pub fn open_for(&self, cuda: u32) -> Result<Opened> {
        let files = self.files_for(cuda);
        let rounds = || files.chunks(if self.best_first { 1 } else { usize::MAX });
        let elsewhere = rounds().flat_map(|files| search::elsewhere(files, self.wheels.is_some()));
        let mut problem = None;
        for path in rounds().flat_map(search::named).chain(elsewhere) {
            match self.open_at(&path) {
                Ok(handle) => return Ok(Opened { library: *self, handle }),
                Err(reason) if path.is_absolute() => problem = problem.or(Some(reason)),
                Err(_) => {}
            }
        }
        let missing = || match files.as_slice() {
            [] => "the NVIDIA driver is older than CUDA 12".into(),
            _ => format!("{} was not found", files.join(" or ")),
        };
        Err(self.unusable(problem.unwrap_or_else(missing)))
    }

    fn open_at(&self, path: &Path) -> Result<&'static libloading::Library, String> {
        let handle = load(path)?;
        if let Some(folder) = path.parent().filter(|_| path.is_absolute()) {
            for companion in
                self.companions.iter().flat_map(|start| search::starting(folder, start))
            {
                // If the library needs one that does not load, it says so itself.
                let _ = load(&companion);
            }
        }
        Ok(handle)
    }
}

fn load(path: &Path) -> Result<&'static libloading::Library, String> {
    // SAFETY: the initializers of NVIDIA's libraries have no preconditions.
    match unsafe { libloading::Library::new(path) } {
        Ok(handle) => Ok(Box::leak(Box::new(handle))),
        Err(error) => Err(error.source().map_or_else(|| error.to_string(), ToString::to_string)),
    }
}

/// A loaded [`Library`].
pub(crate) struct Opened {
    library: Library,
    handle: &'static libloading::Library,
}

impl Opened {
    /// Looks up a function.
    ///
    /// # Safety
    /// `F` must be the function pointer type of `name`.
    pub unsafe fn function<F: Copy>(&self, name: &str) -> Result<F> {
        // SAFETY: the caller vouches for the type, and the library is never unloaded.
        let found = unsafe { self.handle.get::<F>(name) };
        let too_old = |_| self.library.unusable(format!("it is too old to have {name}"));
        found.map(|function| *function).map_err(too_old)
    }
}

/// A version that is packed as `major * 10000 + minor * 100 + patch`.
pub(crate) fn dotted(version: usize) -> String {
    format!("{}.{}.{}", version / 10000, version / 100 % 100, version % 100)
}

/// The file that is mapped at `address`.
pub(crate) fn file_at(address: usize) -> Option<PathBuf> {
    std::fs::read_to_string("/proc/self/maps").ok()?.lines().find_map(|line| {
        let (start, end) = line.split_once(' ')?.0.split_once('-')?;
        let range = usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?;
        let path = &line[line.find('/')?..];
        range.contains(&address).then(|| path.into())
    })
}

/// Declares a table of a library's functions. `Table::get()` opens the library once and looks all
/// of them up, so that a missing one is an error there and never later.
macro_rules! api {
    ($(#[$doc:meta])* $table:ident: $library:expr;
     $(fn $name:ident($($argument:ident: $kind:ty),* $(,)?) $(-> $result:ty)?;)+) => {
        $(#[$doc])*
        #[allow(non_snake_case)]
        pub(crate) struct $table {
            $(pub $name: unsafe extern "C" fn($($kind),*) $(-> $result)?,)+
        }

        // A function that is only passed around leaves its method unused.
        #[allow(non_snake_case, dead_code, clippy::too_many_arguments)]
        impl $table {
            pub fn get() -> paceline_device::Result<&'static Self> {
                static TABLE: std::sync::LazyLock<paceline_device::Result<$table>> =
                    std::sync::LazyLock::new(|| {
                        let opened = $library.open()?;
                        // SAFETY: each declaration repeats the one in NVIDIA's header.
                        unsafe { Ok($table { $($name: opened.function(stringify!($name))?,)+ }) }
                    });
                TABLE.as_ref().map_err(Clone::clone)
            }

            $(pub unsafe fn $name(&self, $($argument: $kind),*) $(-> $result)? {
                // SAFETY: the caller keeps the function's contract.
                unsafe { (self.$name)($($argument),*) }
            })+
        }
    };
}
pub(crate) use api;

api! {
    /// All that the search for the other libraries needs of the driver.
    DriverVersion: DRIVER;
    fn cuDriverGetVersion(version: *mut c_int) -> c_int;
}

/// The newest CUDA that the driver supports, such as 12040 for 12.4, if there is a driver.
fn driver_version() -> Option<u32> {
    let mut version = 0;
    // SAFETY: the pointer is valid.
    let status = unsafe { DriverVersion::get().ok()?.cuDriverGetVersion(&mut version) };
    (status == 0).then_some(version.unsigned_abs())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_missing_library_is_named_with_the_way_out() {
        let absent = Library { files: &[("libpaceline-absent.so.9", 0)], ..CUDNN };
        let message = absent.open().err().unwrap().to_string();
        assert!(message.starts_with("cuDNN: libpaceline-absent.so.9 was not found"), "{message}");
        assert!(message.contains("pip install --upgrade nvidia-cudnn-cu1"), "{message}");
    }

    #[test]
    fn a_library_for_a_newer_cuda_than_the_drivers_is_not_looked_for() {
        assert_eq!(NVRTC.files_for(12), ["libnvrtc.so.12"]);
        assert_eq!(NVRTC.files_for(13), ["libnvrtc.so.13", "libnvrtc.so.12"]);
    }

    #[test]
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    fn a_missing_function_is_an_error() {
        let opened = Library { files: &[("libm.so.6", 0)], ..DRIVER }.open().unwrap();
        // SAFETY: that is the type of `cos`, and neither function is called.
        let look_up = |name| unsafe { opened.function::<extern "C" fn(f64) -> f64>(name) };
        let file = file_at(look_up("cos").unwrap() as usize).unwrap();
        assert!(file.to_string_lossy().contains("libm"), "{file:?}");
        assert!(look_up("cuInit").unwrap_err().to_string().contains("too old to have cuInit"));
    }
}
