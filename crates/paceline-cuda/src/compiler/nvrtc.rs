//! NVIDIA's run-time compiler, and what each version of it is trusted with.

use std::ffi::{c_char, c_int, c_void};
use std::fmt::{self, Display};
use std::ops::RangeInclusive;

use paceline_device::Result;

use crate::driver;
use crate::loader::{self, NVRTC, api};

api! {
    /// NVIDIA's run-time compiler.
    Nvrtc: NVRTC;
    fn nvrtcVersion(major: *mut c_int, minor: *mut c_int) -> c_int;
    fn nvrtcGetNumSupportedArchs(count: *mut c_int) -> c_int;
    fn nvrtcGetSupportedArchs(architectures: *mut c_int) -> c_int;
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

/// NVRTC's major and minor version.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Version(pub c_int, pub c_int);

/// 12.0 cannot convert to FP8 on Ada cards.
const OLDEST: Version = Version(12, 1);

/// The versions that are known to build our Hopper kernels well. No other is given them: 12.8 and
/// 12.9 crash the process on attention's backward, and earlier ones serialize the tensor cores'
/// work. Before adding one, run the `nvrtc` tests and the GPU tests with it, and let the pip
/// requirement in [`NVRTC`] admit it.
const FOR_HOPPER: RangeInclusive<Version> = Version(13, 0)..=Version(13, 5);

impl Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.0, self.1)
    }
}

impl Version {
    pub fn builds_hopper_kernels(self) -> bool {
        FOR_HOPPER.contains(&self)
    }

    /// What a Hopper card loses with this version, if anything, and how to get it back.
    pub fn hopper_note(self) -> Option<String> {
        let driver_is_old = driver::version().is_ok_and(|version| version < 13000);
        (!self.builds_hopper_kernels()).then(|| self.without_hopper_kernels(driver_is_old))
    }

    fn without_hopper_kernels(self, driver_is_old: bool) -> String {
        let (first, last) = FOR_HOPPER.into_inner();
        let driver = match driver_is_old {
            true => "install version 580 or later of NVIDIA's driver, then ",
            false => "",
        };
        format!(
            "Paceline's faster kernels for Hopper cards (H100, H200) need NVRTC {first} to {last}. \
             This is NVRTC {self}, so cuDNN and cuBLASLt do their work. To get them, {driver}{}.",
            NVRTC.remedy_for(13)
        )
    }
}

impl Nvrtc {
    /// The library, if it is recent enough.
    pub fn usable() -> Result<&'static Self> {
        let nvrtc = Self::get()?;
        let found = nvrtc.version();
        if found < OLDEST {
            let problem = format!("version {found} was found, and {OLDEST} or later is needed");
            return Err(NVRTC.unusable(problem));
        }
        Ok(nvrtc)
    }

    pub fn version(&self) -> Version {
        let (mut major, mut minor) = (0, 0);
        // SAFETY: both pointers are valid.
        unsafe { self.nvrtcVersion(&mut major, &mut minor) };
        Version(major, minor)
    }

    /// Tells this compiler from any other. NVRTC does not give its patch version, so the size and
    /// the time of its file stand in for that.
    pub fn identity(&self) -> String {
        let file = loader::file_at(self.nvrtcVersion as usize);
        let metadata = file.and_then(|path| path.metadata().ok());
        format!("{} {:?}", self.version(), metadata.map(|it| (it.len(), it.modified().ok())))
    }

    /// Refuses a compute capability, such as 100 for 10.0, that is newer than the compiler.
    pub fn check_architecture(&self, architecture: u32) -> Result<()> {
        let mut count = 0;
        // SAFETY: the pointer is valid.
        unsafe { self.nvrtcGetNumSupportedArchs(&mut count) };
        let mut known = vec![0; count as usize];
        // SAFETY: the list has the length that NVRTC just gave.
        unsafe { self.nvrtcGetSupportedArchs(known.as_mut_ptr()) };
        if known.contains(&(architecture as c_int)) {
            return Ok(());
        }
        let (version, major, minor) = (self.version(), architecture / 10, architecture % 10);
        Err(NVRTC.unusable(format!(
            "version {version} cannot compile for compute capability {major}.{minor}"
        )))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_version_off_the_list_gets_a_note_with_the_way_to_one_on_it() {
        for version in
            [Version(12, 1), Version(12, 8), Version(12, 9), Version(13, 6), Version(14, 0)]
        {
            let note = version.hopper_note().unwrap();
            assert!(note.contains(&format!("This is NVRTC {version},")), "{note}");
            let (Version(major, _), Version(_, last)) = FOR_HOPPER.into_inner();
            let requirement = format!("'nvidia-cuda-nvrtc>={major},<{major}.{}'", last + 1);
            assert!(note.contains(&requirement), "{note}");
        }
        assert_eq!([Version(13, 0), Version(13, 5)].map(Version::hopper_note), [None, None]);
        let names_driver = |old| Version(12, 9).without_hopper_kernels(old).contains("version 580");
        assert!(names_driver(true) && !names_driver(false));
    }

    /// `.ci/run` says in `PACELINE_TEST_NVRTC` which of the installed versions must be chosen.
    #[test]
    #[ignore = "needs NVRTC"]
    fn nvrtc_is_the_expected_one_and_refuses_a_newer_card() {
        let nvrtc = Nvrtc::usable().unwrap();
        if let Ok(expected) = std::env::var("PACELINE_TEST_NVRTC") {
            assert_eq!(nvrtc.version().to_string(), expected);
        }
        assert!(nvrtc.identity().contains("Some("), "{}", nvrtc.identity());
        assert_eq!(nvrtc.check_architecture(100).is_ok(), nvrtc.version() >= Version(12, 8));
        let message = nvrtc.check_architecture(990).unwrap_err().to_string();
        assert!(
            message.contains("capability 99.0") && message.contains("pip install"),
            "{message}"
        );
    }
}
