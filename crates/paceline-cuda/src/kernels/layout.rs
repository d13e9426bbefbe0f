//! Launches of the kernels that copy and convert.

use paceline_device::kernel::{Axis, Convert, Rearrange};

use super::cuts::VECTOR_BYTES;
use super::family::Module;
use super::fp8;
use super::plan::{Plan, address, covering, is_whole, run_len};
use crate::gpu::{Argument, arguments};

pub(super) fn convert(plan: &mut Plan, &Convert { input, out }: &Convert<'_>) {
    if input.dtype() == out.dtype() {
        let geometry = covering(out.bytes(), 2 * VECTOR_BYTES);
        return plan.run(Module::Copy, "copy", geometry, &arguments![input, out, out.bytes()]);
    }
    let (module, function) =
        (Module::Elementwise(input.dtype()), format!("convert_to_{}", out.dtype()));
    plan.run(module, &function, covering(out.len(), 16), &arguments![input, out, out.len()]);
}

/// The same copy in as few axes as possible, at least one, innermost in the output first.
fn simplified(axes: &[Axis]) -> Vec<Axis> {
    let mut sorted: Vec<Axis> = axes.iter().copied().filter(|axis| axis.len != 1).collect();
    sorted.sort_by_key(|axis| axis.out_stride);
    let mut merged: Vec<Axis> = Vec::new();
    for axis in sorted {
        match merged.last_mut() {
            Some(inner)
                if axis.input_stride == inner.len * inner.input_stride
                    && axis.out_stride == inner.len * inner.out_stride =>
            {
                inner.len *= axis.len;
            }
            _ => merged.push(axis),
        }
    }
    if merged.is_empty() {
        merged.push(Axis { len: 1, input_stride: 1, out_stride: 1 });
    }
    merged
}

pub(super) fn rearrange(plan: &mut Plan, &Rearrange { input, out, axes }: &Rearrange<'_>) {
    if axes.iter().any(|axis| axis.len == 0) {
        return;
    }
    let (dtype, mut axes) = (out.dtype(), simplified(axes));
    if fp8::transpose(plan, input, out, &axes) {
        return;
    }
    let (inner, outer) = axes.split_at_mut(1);
    let mut sizes = vec![inner[0].len];
    sizes.extend(outer.iter().flat_map(|axis| [axis.input_stride, axis.out_stride]));
    let contiguous = inner[0].input_stride == 1 && inner[0].out_stride == 1;
    let unit = run_len(dtype, contiguous && is_whole(dtype, &[input, out].map(address), &sizes));
    inner[0].len /= unit;
    for axis in outer {
        axis.input_stride /= unit;
        axis.out_stride /= unit;
    }

    let per_axis = |field: fn(&Axis) -> usize| {
        let values: [usize; Rearrange::MAX_AXES] =
            std::array::from_fn(|i| axes.get(i).map_or(1, field));
        Argument::of(values)
    };
    let len: usize = axes.iter().map(|axis| axis.len).product();
    let arguments = arguments![
        input,
        out,
        len,
        per_axis(|axis| axis.len),
        per_axis(|axis| axis.input_stride),
        per_axis(|axis| axis.out_stride),
    ];
    let function = format!("rearrange_{}", unit * dtype.size());
    plan.run(Module::Copy, &function, covering(len, 1), &arguments);
}

#[cfg(test)]
mod tests {
    use super::*;

    fn axes(table: &[[usize; 3]]) -> Vec<Axis> {
        table
            .iter()
            .map(|&[len, input_stride, out_stride]| Axis { len, input_stride, out_stride })
            .collect()
    }

    #[test]
    fn axes_merge_only_where_both_sides_are_contiguous() {
        assert_eq!(simplified(&axes(&[[2, 12, 12], [1, 7, 7], [12, 1, 1]])), axes(&[[24, 1, 1]]));
        assert_eq!(simplified(&axes(&[[2, 0, 12], [12, 1, 1]])), axes(&[[12, 1, 1], [2, 0, 12]]));
        assert_eq!(simplified(&axes(&[[3, 4, 1], [4, 1, 3]])), axes(&[[3, 4, 1], [4, 1, 3]]));
        assert_eq!(simplified(&axes(&[[1, 5, 9]])), axes(&[[1, 1, 1]]));
    }
}
