//! Compiles our kernels with NVRTC, which needs neither a GPU nor the CUDA toolkit.

use std::collections::HashMap;
use std::ffi::{CString, c_char, c_int, c_void};
use std::ptr::null_mut;
use std::sync::{Arc, LazyLock, OnceLock};
use std::time::{Duration, Instant};

use paceline_device::{Error, Result};
use parking_lot::Mutex;

use crate::cache::Cache;
use crate::hopper;
use crate::kernels::{self, HEADERS};
use crate::libraries::{NVRTC, api};

api! {
    /// NVIDIA's run-time compiler.
    Nvrtc: NVRTC;
    fn nvrtcVersion(major: *mut c_int, minor: *mut c_int) -> c_int;
    fn nvrtcCreateProgram(
        program: *mut *mut c_void,
        text: *const c_char,
        name: *const c_char,
        header_count: c_int,
        header_texts: *const *const c_char,
        header_names: *const *const c_char,
    ) -> c_int;
    fn nvrtcCompileProgram(program: *mut c_void, count: c_int, options: *const *const c_char) -> c_int;
    fn nvrtcGetProgramLogSize(program: *mut c_void, bytes: *mut usize) -> c_int;
    fn nvrtcGetProgramLog(program: *mut c_void, log: *mut u8) -> c_int;
    fn nvrtcGetCUBINSize(program: *mut c_void, bytes: *mut usize) -> c_int;
    fn nvrtcGetCUBIN(program: *mut c_void, cubin: *mut u8) -> c_int;
    fn nvrtcDestroyProgram(program: *mut *mut c_void) -> c_int;
}

/// NVRTC's status for an option that it does not know, such as a newer architecture.
const INVALID_OPTION: c_int = 5;

impl Nvrtc {
    pub fn version(&self) -> String {
        let (mut major, mut minor) = (0, 0);
        // SAFETY: both pointers are valid.
        unsafe { self.nvrtcVersion(&mut major, &mut minor) };
        format!("{major}.{minor}")
    }
}

/// A file of CUDA C++.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Source {
    /// Its name, which no other source has.
    pub name: &'static str,
    pub text: &'static str,
}

/// The [`Source`] in the named file, which lies beside the Rust file that names it.
macro_rules! source {
    ($name:literal) => {
        $crate::compiler::Source { name: $name, text: include_str!($name) }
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

/// Every variant that runs on `architecture`. Hopper's take longest to compile, so they come first.
pub(crate) fn variants(architecture: u32) -> Vec<Variant> {
    let mut all =
        if architecture == hopper::ARCHITECTURE { hopper::variants() } else { Vec::new() };
    all.extend(kernels::variants());
    all.push(crate::attention::variant());
    all.retain(|variant| variant.oldest <= architecture);
    all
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
    let nvrtc = Nvrtc::get()?;
    let key = format!("{} {options:?} {source:?} {HEADERS:?}", nvrtc.version());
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
        let files = || std::iter::once(&source).chain(HEADERS);
        let texts = Strings::new(files().map(|file| file.text))?;
        let names = Strings::new(files().map(|file| file.name))?;
        let mut program = Self { nvrtc, raw: null_mut(), name: source.name };
        // SAFETY: both lists hold the source and then every header, and NVRTC copies them.
        let status = unsafe {
            nvrtc.nvrtcCreateProgram(
                &mut program.raw,
                texts.pointers[0],
                names.pointers[0],
                HEADERS.len() as c_int,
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
        let log = self.output(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)?;
        let log = String::from_utf8_lossy(&log);
        let log = log.trim_end_matches(['\0', '\n']);
        if status == INVALID_OPTION {
            return Err(NVRTC.unusable(format!("version {} says: {log}", nvrtc.version())));
        }
        let (name, options) = (self.name, options.join(" "));
        Err(Error::Backend(format!("NVRTC cannot compile {name} with {options}:\n{log}")))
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

    fn compile(source: Source, defines: &[String], architecture: u32) -> Result<Vec<u8>> {
        Program::new(Nvrtc::get()?, source)?.compile(&options(defines, architecture))
    }

    #[test]
    #[ignore = "needs NVRTC"]
    fn nvrtc_compiles_every_kernel_for_every_architecture() {
        std::thread::scope(|scope| {
            for architecture in [80, 89, 90, 100] {
                scope.spawn(move || {
                    for Variant { source, defines, .. } in variants(architecture) {
                        let cubin = compile(source, &defines, architecture);
                        let cubin = cubin.unwrap_or_else(|error| panic!("{error}"));
                        assert!(cubin.starts_with(b"\x7fELF"), "{}", source.name);
                    }
                });
            }
        });
    }

    #[test]
    #[ignore = "needs NVRTC"]
    fn nvrtc_errors_name_the_file_or_the_way_out() {
        let source =
            Source { name: "value.cu", text: "__global__ void set(int* x) { *x = VALUE; }" };
        let defines = ["VALUE=1".to_owned()];
        assert!(compile(source, &defines, 90).unwrap().starts_with(b"\x7fELF"));
        let message = compile(source, &[], 90).unwrap_err().to_string();
        assert!(message.contains("value.cu(1)") && message.contains("VALUE"), "{message}");
        let message = compile(source, &defines, 990).unwrap_err().to_string();
        assert!(message.contains("pip install --upgrade"), "{message}");
    }
}
