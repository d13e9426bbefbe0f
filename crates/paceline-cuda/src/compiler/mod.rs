//! Compiles our kernels with NVRTC, which needs neither a GPU nor the CUDA toolkit.

mod nvrtc;

use std::collections::HashMap;
use std::ffi::{CString, c_char, c_int, c_void};
use std::ptr::null_mut;
use std::sync::{Arc, LazyLock, OnceLock};
use std::time::{Duration, Instant};

use paceline_device::{Error, Result};
use parking_lot::Mutex;

pub(crate) use self::nvrtc::{Nvrtc, Version};
use crate::cache::Cache;
use crate::loader::NVRTC;

/// A file of CUDA C++.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Source {
    /// Its name, which no other source has.
    pub name: &'static str,
    pub text: &'static str,
    /// The headers that its `#include` lines name.
    pub includes: &'static [Source],
}

impl Source {
    /// This file, and then once each header that it includes, directly or not.
    fn with_headers(self) -> Vec<Self> {
        let mut files = vec![self];
        for header in self.includes.iter().flat_map(|header| header.with_headers()) {
            if files.iter().all(|file| file.name != header.name) {
                files.push(header);
            }
        }
        files
    }
}

/// The [`Source`] in the named file, which lies beside the Rust file that names it. Its includes follow.
macro_rules! source {
    ($name:literal $(, $header:expr)*) => {
        $crate::compiler::Source { name: $name, text: include_str!($name), includes: &[$($header),*] }
    };
}
pub(crate) use source;

/// One way in which a source is compiled.
#[derive(Clone, Debug)]
pub(crate) struct Variant {
    pub source: Source,
    /// Macros, as `NAME=value`.
    pub defines: Vec<String>,
    /// Whether most training runs need it, so that it is compiled while the run starts.
    pub preload: bool,
    /// The oldest architecture that it compiles for, such as 89 for `sm_89`.
    pub oldest: u32,
}

/// Machine code for one architecture.
pub(crate) type Cubin = Arc<[u8]>;

/// Compiles `source`, unless this process or an earlier one has. If another thread is at it, waits.
pub(crate) fn cubin(
    source: Source,
    defines: &[impl AsRef<str>],
    architecture: u32,
) -> Result<Cubin> {
    type Slots = HashMap<(&'static str, Vec<String>), Arc<OnceLock<Result<Cubin>>>>;
    static COMPILED: LazyLock<Mutex<Slots>> = LazyLock::new(Mutex::default);
    let options = options(defines, architecture);
    let slot = Arc::clone(COMPILED.lock().entry((source.name, options.clone())).or_default());
    slot.get_or_init(|| through_disk(source, &options)).clone()
}

fn options(defines: &[impl AsRef<str>], architecture: u32) -> Vec<String> {
    // The suffix unlocks instructions that only this very architecture has.
    let suffix = if architecture >= 90 { "a" } else { "" };
    let target = format!("--gpu-architecture=sm_{architecture}{suffix}");
    // The kernels spell out each fused multiply-add, so that their bits never depend on inlining.
    let fixed = [target, "--std=c++17".into(), "--fmad=false".into(), "-default-device".into()];
    fixed.into_iter().chain(defines.iter().map(|define| format!("-D{}", define.as_ref()))).collect()
}

fn through_disk(source: Source, options: &[String]) -> Result<Cubin> {
    static COMPILER: OnceLock<String> = OnceLock::new();
    let nvrtc = Nvrtc::usable()?;
    let compiler = COMPILER.get_or_init(|| nvrtc.identity());
    let key = format!("{compiler} {options:?} {source:?}");
    let cache = Cache::new("kernels");
    if let Some(cubin) = cache.get(&key) {
        return Ok(cubin.into());
    }
    let began = Instant::now();
    let cubin = Program::new(nvrtc, source)?.compile(options)?;
    *TIME_SPENT.lock() += began.elapsed();
    cache.put(&key, &cubin);
    Ok(cubin.into())
}

/// The machine code and the compiler's remarks, past every cache.
#[cfg(test)]
pub(crate) fn uncached(
    source: Source,
    defines: &[impl AsRef<str>],
    architecture: u32,
) -> Result<(Vec<u8>, String)> {
    let program = Program::new(Nvrtc::usable()?, source)?;
    Ok((program.compile(&options(defines, architecture))?, program.log()?))
}

static TIME_SPENT: Mutex<Duration> = Mutex::new(Duration::ZERO);

/// How long this process has been compiling, summed over its threads. A warm cache costs nothing.
pub(crate) fn time_spent() -> Duration {
    *TIME_SPENT.lock()
}

/// Strings as C takes them.
struct Strings {
    _owned: Vec<CString>,
    pointers: Vec<*const c_char>,
}

impl Strings {
    fn new<'a>(strings: impl IntoIterator<Item = &'a str>) -> Result<Self> {
        let owned: Result<Vec<CString>, _> = strings.into_iter().map(CString::new).collect();
        let owned = owned.map_err(|error| Error::Backend(format!("NVRTC: {error}")))?;
        Ok(Self { pointers: owned.iter().map(|string| string.as_ptr()).collect(), _owned: owned })
    }
}

struct Program {
    nvrtc: &'static Nvrtc,
    raw: *mut c_void,
    name: &'static str,
}

type Query<T> = unsafe extern "C" fn(*mut c_void, *mut T) -> c_int;

impl Program {
    fn new(nvrtc: &'static Nvrtc, source: Source) -> Result<Self> {
        let files = source.with_headers();
        let texts = Strings::new(files.iter().map(|file| file.text))?;
        let names = Strings::new(files.iter().map(|file| file.name))?;
        let mut program = Self { nvrtc, raw: null_mut(), name: source.name };
        // SAFETY: both lists hold the source and then every header, and NVRTC copies them.
        let status = unsafe {
            nvrtc.nvrtcCreateProgram(
                &mut program.raw,
                texts.pointers[0],
                names.pointers[0],
                files.len() as c_int - 1,
                texts.pointers[1..].as_ptr(),
                names.pointers[1..].as_ptr(),
            )
        };
        program.check(status).map(|()| program)
    }

    fn compile(&self, options: &[String]) -> Result<Vec<u8>> {
        let nvrtc = self.nvrtc;
        let strings = Strings::new(options.iter().map(String::as_str))?;
        let count = options.len() as c_int;
        // SAFETY: the list holds `count` strings.
        let status =
            unsafe { nvrtc.nvrtcCompileProgram(self.raw, count, strings.pointers.as_ptr()) };
        if status == 0 {
            return self.output(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN);
        }
        let (version, name, options) = (nvrtc.version(), self.name, options.join(" "));
        Err(Error::Backend(format!(
            "NVRTC {version} cannot compile {name} with {options}:\n{}\nTo get another NVRTC, {}",
            self.log()?,
            NVRTC.remedy()
        )))
    }

    /// The compiler's errors and remarks.
    fn log(&self) -> Result<String> {
        let log = self.output(self.nvrtc.nvrtcGetProgramLogSize, self.nvrtc.nvrtcGetProgramLog)?;
        Ok(String::from_utf8_lossy(&log).trim_end_matches(['\0', '\n']).to_owned())
    }

    fn output(&self, size: Query<usize>, contents: Query<u8>) -> Result<Vec<u8>> {
        let mut bytes = 0;
        // SAFETY: the program is live.
        self.check(unsafe { size(self.raw, &mut bytes) })?;
        let mut output = vec![0; bytes];
        // SAFETY: `output` has the size that NVRTC just gave.
        self.check(unsafe { contents(self.raw, output.as_mut_ptr()) })?;
        Ok(output)
    }

    fn check(&self, status: c_int) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        Err(Error::Backend(format!("NVRTC failed on {} with status {status}", self.name)))
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        // SAFETY: the program is ours; NVRTC refuses a null one.
        unsafe { self.nvrtc.nvrtcDestroyProgram(&mut self.raw) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[ignore = "needs NVRTC"]
    fn nvrtc_errors_name_the_file_and_the_way_out() {
        let source = Source {
            name: "value.cu",
            text: "__global__ void set(int* x) { *x = VALUE; }",
            includes: &[],
        };
        let compile = |defines: &[&str]| uncached(source, defines, 90);
        assert!(compile(&["VALUE=1"]).unwrap().0.starts_with(b"\x7fELF"));
        let message = compile(&[]).unwrap_err().to_string();
        for part in ["value.cu(1)", "VALUE", "pip install --upgrade"] {
            assert!(message.contains(part), "{message}");
        }
    }
}
