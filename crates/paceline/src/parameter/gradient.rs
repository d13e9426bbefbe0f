//! Where a parameter's gradient collects.

use paceline_device::kernel::{AddRounded, Binary, Operator};
use paceline_device::{Buffer, Stored, random};

use super::storage::{Weights, convert};
use crate::{DType, Error, Result};

/// An accumulator: in `f32`, or in `bf16` for compact weights. Its memory stays when it is cleared.
#[derive(Default)]
pub(super) struct Gradient {
    /// It has the layout of the working copy.
    home: Option<Stored>,
    pub is_present: bool,
    pub sealed: bool,
    /// The stream of this step's random roundings, and how many of them there have been.
    pub rounding: (u64, u64),
}

impl Gradient {
    pub fn present(&self) -> Option<Stored> {
        self.home.clone().filter(|_| self.is_present)
    }

    /// Its memory, with zeros in the padding.
    pub fn room(&mut self, weights: &Weights) -> Result<Stored> {
        weights.master()?;
        let (len, padded, residence) =
            (weights.held().len(), weights.working.len(), weights.residence);
        if let Some(home) = self.home.as_ref().filter(|home| home.len() == padded) {
            return Ok(home.clone());
        }
        let dtype = if residence.is_compact { DType::BF16 } else { DType::F32 };
        let home =
            Stored::new(weights.working.device(), residence.gradient_on_host, dtype, padded)?;
        if padded > len {
            home.slice(len..padded)?.clear()?;
        }
        if let Some(earlier) = self.present() {
            home.slice(0..len)?.start_storing(&earlier.slice(0..len)?.fetch()?)?.wait()?;
        }
        Ok(self.home.insert(home).clone())
    }

    pub fn check_open(&self) -> Result<()> {
        if self.sealed {
            let reason = "backward adds to a gradient that is being summed over the data ranks; \
                          call reduce_after only in a step's last micro-batch";
            return Err(Error::invalid("optimizer", reason));
        }
        Ok(())
    }

    /// Adds `input` to `out`, or overwrites that. A sum in `bf16` is rounded at random, so that it
    /// goes on growing however small its terms are beside it.
    pub fn add(&mut self, input: &Buffer, out: &Buffer, accumulate: bool) -> Result<()> {
        let device = out.device();
        if !accumulate && input.dtype() == out.dtype() {
            return convert(input, out);
        }
        if out.dtype() == DType::F32 {
            return device.launch(Binary { operator: Operator::Add, left: out, right: input, out });
        }
        self.rounding.1 += 1;
        let key = random::derive(self.rounding.0, self.rounding.1);
        device.launch(AddRounded { input, out, accumulate, key })
    }
}
