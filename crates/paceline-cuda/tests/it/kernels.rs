//! The table of kernel launches, on the GPU against the CPU.
//!
//! `PACELINE_TEST_ROWS` narrows it: `small` suits `compute-sanitizer`, `large` is the rest, and
//! anything else takes the rows whose names contain it.

use std::time::Instant;

use paceline_device::kernel::KernelKind;
use paceline_device::{Device, cpu};

use crate::table::{self, Outcome, Placement, Row, check_each, compare};

/// Kinds of row that wait for a library's plans, and so run beside the others.
const PLANNED: [&str; 2] = ["attention", "matmul"];

fn is_selected(row: &Row) -> bool {
    match std::env::var("PACELINE_TEST_ROWS").as_deref() {
        Ok("small") => !row.large,
        Ok("large") => row.large,
        Ok(part) => row.name.contains(part),
        Err(_) => true,
    }
}

fn matches_cpu((gpu, cpu): (&Outcome, &Outcome)) -> Result<(), String> {
    if gpu.bytes == cpu.bytes { Ok(()) } else { gpu.compare(&|index| cpu.get(index), true) }
}

fn check(row: &Row, placement: Placement, gpu: &Device, cpu: &Device) -> Result<(), String> {
    let started = Instant::now();
    let (first, expected) = (row.run(gpu, placement, None)?, row.run(cpu, placement, None)?);
    let may_differ = (!gpu.info().deterministic).then_some(KernelKind::AttentionBackward);
    let repeated = compare::same_bits(&first, &row.run(gpu, placement, None)?, may_differ);
    let verdict = compare::all(first.iter().zip(&expected).map(matches_cpu).chain([repeated]));
    for fallback in paceline_cuda::fallbacks(gpu) {
        eprintln!("note: {} ({placement:?}): {fallback}", row.name);
    }
    if started.elapsed().as_secs() >= 2 {
        eprintln!("slow: {} took {:.1?}", row.name, started.elapsed());
    }
    verdict
}

/// Checks the rows of one [`PLANNED`] kind, or with `None` all others.
fn check_kind(kind: Option<&str>, deterministic: bool) {
    let mut rows = table::rows();
    rows.retain(is_selected);
    assert!(!rows.is_empty(), "PACELINE_TEST_ROWS matches no row");
    rows.retain(|row| PLANNED.into_iter().find(|kind| row.name.starts_with(kind)) == kind);
    let gpu = paceline_cuda::open(0, deterministic).unwrap_or_else(|error| panic!("{error}"));
    if !gpu.info().fp8 {
        eprintln!("note: {} has no FP8 products, so their rows are left out", gpu.info().name);
        rows.retain(|row| !(row.name.starts_with("matmul") && row.name.contains("F8")));
    }
    let cpu = cpu::open(0).unwrap();
    check_each(&rows, |row, placement| {
        let mode = if deterministic { "deterministic" } else { "fastest" };
        check(row, placement, &gpu, &cpu).map_err(|error| format!("[{mode}] {error}"))
    });
}

#[test]
#[ignore = "needs a GPU"]
fn memory_bound_kernels_agree_with_the_cpu() {
    check_kind(None, true);
}

#[test]
#[ignore = "needs a GPU"]
fn deterministic_products_agree_with_the_cpu() {
    check_kind(Some("matmul"), true);
}

#[test]
#[ignore = "needs a GPU"]
fn fastest_products_agree_with_the_cpu() {
    check_kind(Some("matmul"), false);
}

#[test]
#[ignore = "needs a GPU"]
fn deterministic_attention_agrees_with_the_cpu() {
    check_kind(Some("attention"), true);
}

#[test]
#[ignore = "needs a GPU"]
fn fastest_attention_agrees_with_the_cpu() {
    check_kind(Some("attention"), false);
}

/// A parameter's place in its flat buffer may change with the pipeline's depth, and must not show.
#[test]
#[ignore = "needs a GPU"]
fn alignment_changes_no_bit_of_a_memory_bound_kernel() {
    let gpu = paceline_cuda::open(0, true).unwrap_or_else(|error| panic!("{error}"));
    let mut rows = table::rows();
    rows.retain(|row| !row.large && !PLANNED.iter().any(|kind| row.name.starts_with(kind)));
    check_each(&rows, |row, placement| {
        if placement == Placement::Aligned {
            return Ok(());
        }
        let aligned = row.run(&gpu, Placement::Aligned, None)?;
        compare::same_bits(&aligned, &row.run(&gpu, placement, None)?, None)
    });
}
