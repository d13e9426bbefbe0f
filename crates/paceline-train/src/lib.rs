//! Paceline's trainer: run files, steps, checkpoints and the planner.
//!
//! This crate is internal to the `paceline` command, and its items may change in any release.

pub mod checkpoint;
pub mod pairs;
pub mod plan;
mod ranks;
pub mod record;
mod routing;
pub mod run_file;
pub mod step;
mod thread_pool;
pub mod trainer;

pub use paceline_data as data;
pub use paceline_files::{Error, Result};
use paceline_files::{keys, text};
pub use paceline_hf::{self as hf, hub};
pub use paceline_model as model;

/// Takes a line for the user.
pub type Note<'a> = &'a (dyn Fn(&str) + Sync);

#[cfg(test)]
mod tests {
    use paceline::{Device, Tensor};

    use super::*;

    #[test]
    fn an_op_that_refuses_its_arguments_is_a_failure_and_a_setting_is_input() {
        let tensor = Tensor::full(&Device::cpu_with_threads(1).unwrap(), &[2, 3], 0.0).unwrap();
        assert!(matches!(tensor.reshape(&[7]).unwrap_err().into(), Error::Failure(_)));
        assert!(matches!(Device::cpu_with_threads(9999).unwrap_err().into(), Error::Input(_)));
    }
}
