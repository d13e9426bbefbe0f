//! The table on the CPU.

use std::collections::BTreeSet;

use paceline_device::cpu;
use paceline_device::kernel::KernelKind;

use crate::reference;
use crate::table::{self, Outcome, Placement, Row, check_each, compare};

fn small_rows() -> Vec<Row> {
    table::rows().into_iter().filter(|row| !row.large).collect()
}

fn matches_reference(outcome: &Outcome) -> Result<(), String> {
    assert_eq!(outcome.expected.len(), outcome.len(), "{}.{}", outcome.kernel, outcome.name);
    outcome.compare(&|index| reference::round(outcome.dtype, outcome.expected[index]), false)
}

#[test]
fn every_kernel_agrees_with_f64_and_has_the_same_bits_on_any_threads_and_at_any_address() {
    let [alone, two, three] = [1, 2, 3].map(|threads| cpu::open(threads).unwrap());
    let (mut covered, mut first) = (BTreeSet::new(), Vec::new());
    check_each(&small_rows(), |row, placement| {
        if placement == Placement::Shifted {
            return compare::same_bits(&first, &row.run(&three, placement, None)?, None);
        }
        first.clear();
        first = row.run(&alone, placement, Some(reference::compute))?;
        covered.extend(first.iter().map(|outcome| outcome.kernel));
        compare::all(first.iter().map(matches_reference))?;
        compare::same_bits(&first, &row.run(&two, placement, None)?, None)
    });
    assert_eq!(covered, KernelKind::ALL.iter().copied().collect(), "a kernel has no row");
}

#[test]
fn the_comparison_sees_one_wrong_element_among_many() {
    let row = small_rows().into_iter().find(|row| row.name.starts_with("map Silu of 70001 x bf16"));
    let outcomes = row.unwrap().run(&cpu::open(1).unwrap(), Placement::Aligned, None).unwrap();
    let outcome = &outcomes[0];
    for error in [0.5, f64::NAN] {
        let expected = |index| outcome.get(index) + if index == 70_000 { error } else { 0.0 };
        assert!(outcome.compare(&expected, true).unwrap_err().contains("1 of 70001"));
    }
}
