//! One table of kernel launches that runs on any device.
//!
//! The CPU's results are held against plain `f64` code, and the GPU's against the CPU's: the CUDA
//! crate's tests include this module by its path. A new kernel needs an arm in `outputs.rs`, rows
//! under `rows/` and a reference.

mod bench;
pub mod compare;
pub mod number;
mod outputs;
mod rows;

use std::panic::{AssertUnwindSafe, catch_unwind};

use paceline_device::{Device, Result};

use self::bench::Bench;
pub use self::bench::{Outcome, Reference};

type Body = Box<dyn Fn(&mut Bench) -> Result<()> + Send + Sync>;

/// Builds seeded inputs, and launches one kernel or a few.
pub struct Row {
    pub name: String,
    /// Sized for a GPU's fast paths, and too slow for the `f64` reference.
    pub large: bool,
    body: Body,
}

/// Where a row's buffers start.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Placement {
    /// At the start of their allocations.
    Aligned,
    /// One element further on.
    Shifted,
}

impl Row {
    /// Every output of the row's launches, or what went wrong.
    pub fn run(
        &self,
        device: &Device,
        placement: Placement,
        reference: Option<Reference>,
    ) -> Result<Vec<Outcome>, String> {
        let run = || {
            let mut bench = Bench::new(device, placement, reference)?;
            (self.body)(&mut bench)?;
            bench.finish()
        };
        let outcomes = catch_unwind(AssertUnwindSafe(run)).map_err(|_| "panicked")?;
        outcomes.map_err(|error| error.to_string())
    }
}

#[derive(Default)]
struct Table {
    rows: Vec<Row>,
    /// Whether the rows that are added now are large.
    large: bool,
}

impl Table {
    fn add(
        &mut self,
        name: String,
        body: impl Fn(&mut Bench) -> Result<()> + Send + Sync + 'static,
    ) {
        self.rows.push(Row { name, large: self.large, body: Box::new(body) });
    }
}

/// The whole table.
pub fn rows() -> Vec<Row> {
    let mut table = Table::default();
    rows::small(&mut table);
    table.large = true;
    rows::large(&mut table);
    table.rows
}

/// Runs `check` on every row, whatever fails. Each failure is printed at once, in case a later row
/// ends the process.
pub fn check_each<'a>(
    rows: impl IntoIterator<Item = &'a Row>,
    mut check: impl FnMut(&Row, Placement) -> Result<(), String>,
) {
    let (mut runs, mut failures) = (0, 0);
    for row in rows {
        let placements = [Placement::Aligned, Placement::Shifted];
        for &placement in &placements[..if row.large { 1 } else { 2 }] {
            runs += 1;
            if let Err(error) = check(row, placement) {
                failures += 1;
                eprintln!("FAILED {} ({placement:?}): {error}", row.name);
            }
        }
    }
    eprintln!("{} of {runs} runs passed", runs - failures);
    assert!(failures == 0, "{failures} of {runs} runs failed");
}
