//! Gates on a mixer's output.

use paceline_device::kernel::{self, Function, Heads, Operator};

use super::layout::copy_rows;
use crate::tensor::combine;
use crate::tensor::tape::{Backward, Call, Op, Slot, unpack};
use crate::{Result, Tensor};

/// `function(gates) * values`, in the shape of the gates. It saves only its inputs.
pub(crate) fn gate(function: Function, gates: Tensor, values: Tensor) -> Result<Tensor> {
    Call::new(Gate(function)).run_one(vec![gates, values])
}

struct Gate(Function);

impl Gate {
    fn open(&self, gates: &Tensor) -> Result<Tensor> {
        let out = gates.sibling(gates.shape())?;
        let map = kernel::Map { function: self.0, input: &gates.buffer, out: &out.buffer };
        gates.launch(map).map(|()| out)
    }
}

impl Op for Gate {
    fn name(&self) -> &str {
        "gate"
    }

    fn forward(&self, inputs: Vec<Tensor>) -> Result<Vec<Tensor>> {
        let [gates, values] = unpack(self, inputs)?;
        Ok(vec![combine(Operator::Multiply, self.open(&gates)?, values.viewed(gates.shape()))?])
    }

    fn backward(&self, pass: &mut Backward<'_>) -> Result<()> {
        let (gradient, gates) = (pass.take_gradient()?, pass.take(Slot::Input(0))?.read()?);
        let values = pass.take(Slot::Input(1))?.read()?;
        let of_values = combine(Operator::Multiply, self.open(&gates)?, gradient.clone())?;
        pass.give(1, of_values.viewed(values.shape()))?;
        let of_gates = combine(Operator::Multiply, gradient, values.viewed(gates.shape()))?;
        let (input, out) = (&gates.buffer, &of_gates.buffer);
        gates.launch(kernel::MapBackward { function: self.0, input, gradient: out, out })?;
        pass.give(0, of_gates)
    }
}

/// Parts attention's projection, in which a gate follows each query head, into the merged queries,
/// keys and values, and the gates.
pub(crate) fn split_gates(heads: Heads, projected: Tensor) -> Result<[Tensor; 2]> {
    unpack(&SplitGates(heads), Call::new(SplitGates(heads)).run(vec![projected])?)
}

struct SplitGates(Heads);

impl SplitGates {
    /// Copies `projected` to its two parts, or `back` from them.
    fn copy(&self, projected: &Tensor, [qkv, gates]: &[Tensor; 2], back: bool) -> Result<()> {
        let all @ Heads { heads, head_dim, .. } = self.0;
        let (merged, queries) = (all.qkv_width(), all.out_width());
        let rest = [(projected, 2 * queries, merged + queries), (qkv, queries, merged)];
        let [input, out] = if back { [rest[1], rest[0]] } else { rest };
        copy_rows(
            [all.tokens(), merged - queries],
            (&input.0.buffer.skip(input.1)?, input.2),
            (&out.0.buffer.skip(out.1)?, out.2),
        )?;
        for (start, part, width) in [(0, qkv, merged), (head_dim, gates, queries)] {
            let axes = [
                (all.tokens(), merged + queries, width),
                (heads, 2 * head_dim, head_dim),
                (head_dim, 1, 1),
            ]
            .map(|(len, joint, apart)| {
                let (input_stride, out_stride) = if back { (apart, joint) } else { (joint, apart) };
                kernel::Axis { len, input_stride, out_stride }
            });
            let joint = &projected.buffer.skip(start)?;
            let (input, out) = if back { (&part.buffer, joint) } else { (joint, &part.buffer) };
            projected.launch(kernel::Rearrange { input, out, axes: &axes })?;
        }
        Ok(())
    }
}

impl Op for SplitGates {
    fn name(&self) -> &str {
        "split_gates"
    }

    fn forward(&self, inputs: Vec<Tensor>) -> Result<Vec<Tensor>> {
        let [projected] = unpack(self, inputs)?;
        let part = |width| projected.sibling(&projected.shape_ending(width));
        let parts = [part(self.0.qkv_width())?, part(self.0.out_width())?];
        self.copy(&projected, &parts, false).map(|()| parts.into())
    }

    fn saves(&self, _: &[bool]) -> Vec<Slot> {
        Vec::new()
    }

    fn backward(&self, pass: &mut Backward<'_>) -> Result<()> {
        let parts = [pass.gradient(0)?, pass.gradient(1)?];
        let projected = parts[0].sibling(&pass.input_shape(0))?;
        self.copy(&projected, &parts, true)?;
        pass.give(0, projected)
    }
}
