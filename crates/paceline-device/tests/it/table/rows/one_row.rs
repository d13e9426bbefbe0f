//! Products of a single row, which the CPU has a path of its own for.

use paceline_device::DType::F32;
use paceline_device::kernel::{Matmul, Operand};
use paceline_device::{Target, cpu};

use crate::table::Table;

pub(super) fn small(table: &mut Table) {
    for [n, k, stride] in [[16, 16, 16], [37, 48, 51], [229, 592, 592]] {
        table.add(format!("matmul of one row by [{n}, {k}], {stride} apart"), move |bench| {
            let (rows, weights) = (&bench.input(F32, 2 * k)?, &bench.input(F32, n * stride)?);
            let (bias, addends) = (&bench.input(F32, n)?, &bench.input(F32, 2 * n)?);
            let (left, right) = (Operand::inner(rows, k), Operand::inner(weights, stride));
            let product = |m, out| Matmul {
                bias: Some(bias),
                addend: Some(addends),
                ..Matmul::new([m, n, k], left, right, out)
            };
            let (alone, both) = (&bench.output(F32, n)?, &bench.output(F32, 2 * n)?);
            bench.launch(product(1, alone))?;
            if bench.device.info().target != Target::Cpu || !cpu::ignores_cuts() {
                return Ok(());
            }
            bench.prepare(product(2, both))?;
            bench.same("a second row", alone, &both.slice(0..n)?)
        });
    }
}
