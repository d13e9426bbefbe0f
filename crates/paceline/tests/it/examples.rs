//! Runs each of the library's examples.

#[path = "../../examples/fp8_linear.rs"]
mod fp8_linear;
#[path = "../../examples/interleaved.rs"]
mod interleaved;
#[path = "../../examples/language_model.rs"]
mod language_model;
#[path = "../../examples/pipe.rs"]
mod pipe;
#[path = "../../examples/recomputed_norms.rs"]
mod recomputed_norms;
#[path = "../../examples/recomputed_region.rs"]
mod recomputed_region;

macro_rules! examples {
    ($($name:ident),*) => {
        $(#[test]
        fn $name() {
            $name::main().unwrap();
        })*

        #[test]
        fn none_is_left_out() {
            let folder = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/examples")).unwrap();
            let mut found: Vec<_> = folder.map(|entry| entry.unwrap().file_name()).collect();
            found.sort();
            assert_eq!(found, [$(concat!(stringify!($name), ".rs")),*]);
        }
    };
}

examples!(fp8_linear, interleaved, language_model, pipe, recomputed_norms, recomputed_region);
