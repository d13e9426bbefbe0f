//! All that is ever compiled for a card.

use crate::compiler::{Variant, Version};
use crate::libraries::attention;
use crate::{hopper, kernels};

/// Every variant that is used on `architecture` with that version of NVRTC. Hopper's take longest
/// to compile, so they come first.
pub(super) fn variants(architecture: u32, nvrtc: Version) -> Vec<Variant> {
    let mut all =
        if hopper::is_used(architecture, nvrtc) { hopper::variants() } else { Vec::new() };
    all.extend(kernels::variants());
    all.extend(attention::variants());
    all.retain(|variant| variant.oldest <= architecture);
    all
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::compiler::{self, Nvrtc};

    #[test]
    fn hopper_kernels_are_compiled_only_for_hopper_and_by_a_trusted_compiler() {
        let has_them = |architecture, version| {
            variants(architecture, version).iter().any(|it| it.oldest == hopper::ARCHITECTURE)
        };
        assert!(has_them(90, Version(13, 0)) && !has_them(100, Version(13, 0)));
        assert!((0..=9).all(|minor| !has_them(90, Version(12, minor))));
    }

    /// `PACELINE_TEST_ARCHITECTURES`, such as `80,89`, narrows it.
    #[test]
    #[ignore = "needs NVRTC"]
    fn nvrtc_compiles_every_kernel_that_it_would_be_given() {
        let nvrtc = Nvrtc::usable().unwrap();
        let compile_all = |architecture| {
            for Variant { source, defines, .. } in variants(architecture, nvrtc.version()) {
                let (cubin, log) = compiler::uncached(source, &defines, architecture)
                    .unwrap_or_else(|error| panic!("{error}"));
                assert!(cubin.starts_with(b"\x7fELF"));
                // Such a kernel is right, but its tensor cores wait for each product.
                assert!(!log.contains("serialized"), "{}: {log}", source.name);
            }
        };
        let listed = std::env::var("PACELINE_TEST_ARCHITECTURES").unwrap_or("80,89,90,100".into());
        std::thread::scope(|scope| {
            for architecture in listed.split(',').map(|it| it.parse::<u32>().unwrap()) {
                if architecture < 100 || nvrtc.check_architecture(architecture).is_ok() {
                    scope.spawn(move || compile_all(architecture));
                }
            }
        });
    }
}
