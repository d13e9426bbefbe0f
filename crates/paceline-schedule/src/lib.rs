//! Pipeline schedules as lists of actions. Internal to Paceline: its API may change in any release.
//!
//! A [`Schedule`] gives each rank a list of [`Action`]s. [`Program::new`] checks the lists and adds
//! the transfers between ranks in one global order, so that no rank can wait for ever even though
//! a send blocks until it is received. [`Program::simulate`] plays a program with given [`Costs`].
//!
//! ```
//! use paceline_schedule::{Program, Rank, Schedule, UniformCosts};
//!
//! let stages = Schedule::OneFOneB.stage_map(4, 1)?;
//! let program = Program::new(Schedule::OneFOneB, stages, 12)?;
//! let timeline = program.simulate(&UniformCosts::default())?;
//! assert_eq!(timeline.idle(Rank(0)), 9.0);
//! # Ok::<(), paceline_schedule::Error>(())
//! ```

mod action;
mod balance;
mod draw;
mod error;
mod generate;
mod order;
mod program;
mod schedule;
mod simulate;
mod stage_map;
pub mod svg;
mod timeline;
mod validate;

pub use action::{Action, Instruction, MicroBatch, Rank, Stage, Transfer, Work};
pub use balance::{balance, balance_layers, check_layer_balance};
pub use draw::Chart;
pub use error::{Error, Result};
pub use program::Program;
pub use schedule::Schedule;
pub use simulate::{Costs, UniformCosts};
pub use stage_map::StageMap;
pub use timeline::{Span, Timeline};
