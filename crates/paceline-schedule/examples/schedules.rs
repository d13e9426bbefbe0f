//! Simulates every schedule with equal stages and free transfers, and draws it.
//!
//! `schedules RANKS MICRO_BATCHES [FOLDER]` prints each, and writes it into `FOLDER` as an SVG file.

use std::error::Error;
use std::path::Path;

use paceline_schedule::{Program, Rank, Schedule, UniformCosts};

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [ranks, micro_batches, folder @ ..] = &arguments[..] else {
        return Err("usage: schedules RANKS MICRO_BATCHES [FOLDER]".into());
    };
    let (ranks, micro_batches) = (ranks.parse()?, micro_batches.parse()?);
    for &schedule in Schedule::ALL {
        let map = schedule.stage_map(ranks, schedule.default_stages_per_rank())?;
        let timeline =
            Program::new(schedule, map, micro_batches)?.simulate(&UniformCosts::default())?;
        let idle = timeline.idle_share();
        let held: Vec<usize> = (0..ranks).map(|rank| timeline.most_held(Rank(rank))).collect();
        println!(
            "{schedule}: speed-up {:.3}, most stage activations held {held:?}",
            ranks as f64 * (1.0 - idle)
        );
        println!("{}", timeline.to_text(3));
        if let [folder] = folder {
            let title = format!("{schedule}: idle for {:.0}% of the step", 100.0 * idle);
            let svg = timeline.to_svg(&title, Some(&timeline.held_chart()));
            std::fs::write(Path::new(folder).join(format!("{schedule}.svg")), svg)?;
        }
    }
    Ok(())
}
