//! The Newton-Schulz iteration, which brings all singular values of a matrix near 1.

use std::collections::BTreeMap;

use paceline_device::kernel::{
    Axis, BatchedMatmul, Binary, Convert, Fill, Function, Major, Map, Operator, Rearrange,
    SumSquares,
};
use paceline_device::{Buffer, Device, Target};

use crate::{DType, Result};

/// Each round takes a singular value `s` to `A s + B s^3 + C s^5`.
const A: f32 = 3.4445;
const B: f32 = -4.775;
const C: f32 = 2.0315;
const ROUNDS: usize = 5;
/// The least norm that a matrix is divided by.
const EPSILON: f32 = 1e-7;

/// A GPU takes up to so many matrices of a shape at once, with about so many elements in all.
const MOST_MATRICES: usize = 16;
const BATCH_ELEMENTS: usize = 1 << 24;

/// Overwrites each of the `matrices`, which are `bf16` and come with their shapes.
pub(super) fn orthogonalize(matrices: impl Iterator<Item = ([usize; 2], Buffer)>) -> Result<()> {
    let mut by_shape = BTreeMap::<_, Vec<_>>::new();
    matrices.for_each(|(shape, matrix)| by_shape.entry(shape).or_default().push(matrix));
    for (shape, matrices) in by_shape {
        let batch = Batch::new(matrices[0].device(), shape);
        matrices.chunks(batch.size).try_for_each(|some| batch.run(some))?;
    }
    Ok(())
}

struct Batch<'a> {
    device: &'a Device,
    shape: [usize; 2],
    /// It depends on the shape alone, and zeros fill a last batch. Otherwise the library's algorithm,
    /// and with it the bits, could depend on how many layers a rank has.
    size: usize,
}

impl<'a> Batch<'a> {
    fn new(device: &'a Device, shape: [usize; 2]) -> Self {
        let size = match device.info().target {
            Target::Cpu => 1,
            Target::Cuda => {
                1 << (BATCH_ELEMENTS / (shape[0] * shape[1])).clamp(1, MOST_MATRICES).ilog2()
            }
        };
        Self { device, shape, size }
    }

    fn len(&self) -> usize {
        self.shape[0] * self.shape[1]
    }

    /// The shorter side, over which the Gram matrix is taken.
    fn side(&self) -> usize {
        self.shape[0].min(self.shape[1])
    }

    fn room(&self, each: usize) -> Result<Buffer> {
        self.device.allocate(DType::BF16, self.size * each)
    }

    fn run(&self, matrices: &[Buffer]) -> Result<()> {
        let (mut x, mut next) = (self.room(self.len())?, self.room(self.len())?);
        let place =
            |all: &Buffer, index: usize| all.slice(index * self.len()..(index + 1) * self.len());
        self.device.launch(Fill { out: &x.skip(matrices.len() * self.len())?, value: 0.0 })?;
        let squares = self.device.allocate(DType::F32, self.size)?;
        self.device.launch(Fill { out: &squares, value: 0.0 })?;
        for (index, input) in matrices.iter().enumerate() {
            self.device.launch(Convert { input, out: &place(&x, index)? })?;
            let out = &squares.slice(index..index + 1)?;
            self.device.launch(SumSquares { input: &place(&x, index)?, scale: 1.0, out })?;
        }
        self.spread_norms(&squares, &next)?;
        self.device.launch(Binary {
            operator: Operator::Divide,
            left: &x,
            right: &next,
            out: &x,
        })?;
        for _ in 0..ROUNDS {
            self.round(&x, &next)?;
            std::mem::swap(&mut x, &mut next);
        }
        let copy_back =
            |(index, out)| self.device.launch(Convert { input: &place(&x, index)?, out });
        matrices.iter().enumerate().try_for_each(copy_back)
    }

    /// Fills each matrix of `out` with the root of its entry of `squares`, or with [`EPSILON`].
    fn spread_norms(&self, squares: &Buffer, out: &Buffer) -> Result<()> {
        let plus = |shift| Function::Affine { scale: 1.0, shift };
        for function in [Function::Sqrt, plus(-EPSILON), Function::Relu, plus(EPSILON)] {
            self.device.launch(Map { function, input: squares, out: squares })?;
        }
        let norms = &self.room(1)?;
        self.device.launch(Convert { input: squares, out: norms })?;
        let axes = [
            Axis { len: self.size, input_stride: 1, out_stride: self.len() },
            Axis { len: self.len(), input_stride: 0, out_stride: 1 },
        ];
        self.device.launch(Rearrange { input: norms, out, axes: &axes })
    }

    /// With the Gram matrix `G`, the factor `A + B G + C G^2` is taken as `C (G + B / 2C)^2` plus a
    /// constant. No term then cancels another after it has been rounded.
    fn round(&self, x: &Buffer, out: &Buffer) -> Result<()> {
        use Major::{Inner, Outer};
        let ([rows, columns], side) = (self.shape, self.side());
        let (gram, factor) = (&self.room(side * side)?, &self.room(side * side)?);
        let multiply = |shape, majors, [left, right, out]: [&Buffer; 3]| {
            self.device.launch(BatchedMatmul { batch: self.size, shape, majors, left, right, out })
        };
        let is_wide = rows <= columns;
        multiply(
            [side, side, rows.max(columns)],
            [if is_wide { Inner } else { Outer }; 2],
            [x, x, gram],
        )?;
        self.add_to_diagonals(gram, B / (2.0 * C))?;
        multiply([side; 3], [Inner; 2], [gram, gram, factor])?;
        let function = Function::Affine { scale: C, shift: 0.0 };
        self.device.launch(Map { function, input: factor, out: factor })?;
        self.add_to_diagonals(factor, A - B * B / (4.0 * C))?;
        match is_wide {
            true => multiply([rows, columns, side], [Inner, Outer], [factor, x, out]),
            false => multiply([rows, columns, side], [Inner, Inner], [x, factor, out]),
        }
    }

    fn add_to_diagonals(&self, squares: &Buffer, shift: f32) -> Result<()> {
        let (side, diagonals) = (self.side(), &self.room(self.side())?);
        let taking = [
            Axis { len: self.size, input_stride: side * side, out_stride: side },
            Axis { len: side, input_stride: side + 1, out_stride: 1 },
        ];
        let giving = taking.map(|it| Axis {
            input_stride: it.out_stride,
            out_stride: it.input_stride,
            ..it
        });
        self.device.launch(Rearrange { input: squares, out: diagonals, axes: &taking })?;
        let function = Function::Affine { scale: 1.0, shift };
        self.device.launch(Map { function, input: diagonals, out: diagonals })?;
        self.device.launch(Rearrange { input: diagonals, out: squares, axes: &giving })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Tensor;

    #[test]
    fn each_singular_value_follows_the_polynomial_in_a_wide_and_a_tall_matrix() -> Result<()> {
        let device = crate::Device::cpu_with_threads(1)?;
        let follow =
            |value: f32| (0..ROUNDS).fold(value, |s, _| A * s + B * s.powi(3) + C * s.powi(5));
        // Its singular values are 3 and 4, and its norm is 5.
        for (shape, values) in
            [([2, 3], [0.0, 3.0, 0.0, 0.0, 0.0, -4.0]), ([3, 2], [0.0, 0.0, 3.0, 0.0, 0.0, -4.0])]
        {
            let matrix = Tensor::new(&device, &shape, &values)?.copied(DType::BF16)?;
            orthogonalize([(shape, matrix.buffer.clone())].into_iter())?;
            for (found, value) in matrix.to_vec()?.into_iter().zip(values) {
                assert!((found - follow(value / 5.0)).abs() < 0.04, "{found} from {value}");
            }
        }
        Ok(())
    }
}
