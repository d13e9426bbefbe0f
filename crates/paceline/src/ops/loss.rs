//! Losses.

use paceline_device::kernel::{self, Logits};

use crate::tensor::Known;
use crate::tensor::tape::{Backward, Call, Op, unpack};
use crate::{DType, Error, Result, Tensor};

/// How a loss's terms become one number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reduce {
    /// Their mean.
    Mean,
    /// Their sum.
    Sum,
}

impl Tensor {
    /// The squared differences from `target`, which must have the same shape, as an `f32` scalar.
    pub fn squared_error(&self, target: &Self, reduce: Reduce) -> Result<Self> {
        self.expect_float("squared_error")?;
        target.expect_float("squared_error")?;
        target.expect_on("squared_error", &self.device())?;
        if self.shape() != target.shape() {
            let reason = format!("the shapes {:?} and {:?} differ", self.shape(), target.shape());
            return Err(Error::invalid("squared_error", reason));
        }
        let difference = self.to_dtype(DType::F32)?.sub(target)?;
        let squares = difference.mul(&difference)?;
        match reduce {
            Reduce::Mean => squares.mean(),
            Reduce::Sum => squares.sum(),
        }
    }

    /// The cross-entropy of logits `[.., classes]` against the right classes `[..]`, as an `f32`
    /// scalar. A negative target is left out, of the mean's count too.
    ///
    /// ```
    /// use paceline::{Device, Reduce, Tensor};
    ///
    /// let device = Device::cpu()?;
    /// let targets = Tensor::from_ids(&device, &[2], &[3, -1])?;
    /// let loss = Tensor::full(&device, &[2, 4], 0.0)?.cross_entropy(&targets, Reduce::Mean)?;
    /// assert!((loss.item()? - 4_f32.ln()).abs() < 1e-6);
    /// # Ok::<(), paceline::Error>(())
    /// ```
    pub fn cross_entropy(&self, targets: &Self, reduce: Reduce) -> Result<Self> {
        const NAME: &str = "cross_entropy";
        self.expect_float(NAME)?;
        let Some((&classes, _)) =
            self.shape().split_last().filter(|(_, rows)| *rows == targets.shape())
        else {
            let reason =
                format!("logits {:?} do not fit targets {:?}", self.shape(), targets.shape());
            return Err(Error::invalid(NAME, reason));
        };
        targets.expect_on(NAME, &self.device())?;
        targets.expect_ids_within(NAME, i64::MIN..=classes as i64 - 1)?;
        let sum = Call::new(CrossEntropy).run_one(vec![self.clone(), targets.clone()])?.sum()?;
        if reduce == Reduce::Sum {
            return Ok(sum);
        }
        let counted = match &targets.known {
            Known::IdsWithin(bounds) if *bounds.start() >= 0 => targets.len(),
            _ => targets.to_ids()?.iter().filter(|&&target| target >= 0).count(),
        };
        sum.scale(1.0 / counted.max(1) as f32)
    }
}

/// The loss of each row.
struct CrossEntropy;

impl CrossEntropy {
    fn run(logits: &Tensor, targets: &Tensor, gradient_scale: Option<f32>) -> Result<Tensor> {
        let (losses, classes) =
            (Tensor::empty(&logits.device(), DType::F32, targets.shape())?, logits.matrix()[1]);
        let (buffer, targets) = (&logits.buffer, &targets.buffer);
        logits.launch(kernel::CrossEntropy {
            logits: Logits { buffer, targets, classes, stride: classes, first_class: 0 },
            summaries: None,
            losses: &losses.buffer,
            gradient_scale,
        })?;
        Ok(losses)
    }
}

impl Op for CrossEntropy {
    fn name(&self) -> &str {
        "cross_entropy"
    }

    fn forward(&self, inputs: Vec<Tensor>) -> Result<Vec<Tensor>> {
        let [logits, targets] = unpack(self, inputs)?;
        Ok(vec![Self::run(&logits, &targets, None)?])
    }

    fn backward(&self, pass: &mut Backward<'_>) -> Result<()> {
        // In `f32`, so that small probabilities survive until the loss scale has multiplied them.
        let slopes = pass.input(0)?.copied(DType::F32)?;
        Self::run(&slopes, &pass.input(1)?, Some(1.0))?;
        let weights = pass.take_gradient()?.viewed(&slopes.shape_ending(1));
        pass.give(0, slopes.mul(&weights)?)
    }
}
