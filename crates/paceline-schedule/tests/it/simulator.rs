use paceline_schedule::Schedule::{GPipe, Interleaved, OneFOneB, ZbH1, ZbV};
use paceline_schedule::{Program, Rank, Schedule, Timeline, UniformCosts};

use crate::program;

/// Forward 1 and backward 2 for all of one rank's layers.
fn timeline(
    schedule: Schedule,
    ranks: usize,
    stages_per_rank: usize,
    micro_batches: usize,
) -> Timeline {
    let costs = UniformCosts::each(1.0 / stages_per_rank as f64);
    program(schedule, ranks, stages_per_rank, micro_batches).simulate(&costs).unwrap()
}

#[test]
fn idle_time_and_activations_are_the_published_ones() {
    let table: [(Schedule, usize, f64, &[usize]); 5] = [
        (GPipe, 1, 9.0, &[12, 12, 12, 12]),
        (OneFOneB, 1, 9.0, &[4, 3, 2, 1]),
        (Interleaved, 2, 4.5, &[11, 9, 7, 5]),
        (Interleaved, 4, 0.75, &[9, 7]),
        (ZbH1, 1, 3.0, &[4, 4, 4, 4]),
    ];
    for (schedule, stages_per_rank, idle, held) in table {
        let timeline = timeline(schedule, held.len(), stages_per_rank, 12);
        for (rank, &held) in held.iter().enumerate() {
            assert_eq!(timeline.idle(Rank(rank)), idle, "{schedule}, rank {rank}");
            assert_eq!(timeline.most_held(Rank(rank)), held, "{schedule}, rank {rank}");
        }
    }
}

#[test]
fn zb_v_never_waits_between_a_ranks_first_action_and_its_last() {
    let timeline = timeline(ZbV, 4, 2, 12);
    for rank in (0..4).map(Rank) {
        assert!(timeline.spans(rank).windows(2).all(|pair| pair[0].end == pair[1].start));
        assert!(timeline.most_held(rank) <= 8);
    }
}

#[test]
fn a_remainder_of_micro_batches_costs_interleaved_no_idle_time() {
    for micro_batches in 4..=17 {
        assert_eq!(
            timeline(Interleaved, 4, 2, micro_batches).idle(Rank(0)),
            4.5,
            "{micro_batches}"
        );
    }
}

#[test]
fn evaluation_keeps_every_rank_busy() {
    for (schedule, idle) in [(OneFOneB, 3.0), (Interleaved, 3.0), (ZbV, 6.0)] {
        let map = schedule.stage_map(4, schedule.default_stages_per_rank()).unwrap();
        let timeline =
            Program::forward_only(map, 12).unwrap().simulate(&UniformCosts::default()).unwrap();
        assert!(timeline.idle(Rank(0)) <= idle, "{schedule}: {}", timeline.idle(Rank(0)));
    }
}

#[test]
fn transfers_take_time() {
    let costs = UniformCosts { transfer: 0.25, ..UniformCosts::default() };
    let duration =
        |micro_batches| program(GPipe, 2, 1, micro_batches).simulate(&costs).unwrap().duration();
    assert_eq!(duration(1), 6.5);
    assert_eq!(duration(8), 27.5, "all but the first in each direction overlap an action");
}

#[test]
fn a_cost_that_is_no_number_is_refused() {
    let error = program(GPipe, 2, 1, 2).simulate(&UniformCosts::each(f64::NAN)).unwrap_err();
    assert_eq!(error.to_string(), "a cost must be finite and not negative, but is NaN");
}

#[test]
fn drawings_show_every_action() {
    let timeline = timeline(OneFOneB, 2, 1, 2);
    assert_eq!(timeline.to_text(3), "rank 0  F0 F1 .  .  B0    .  B1\nrank 1  .  F0 B0    F1 B1\n");
    let svg = timeline.to_svg("a < b", Some(&timeline.held_chart()));
    assert!(svg.contains(">a &lt; b<"));
    assert_eq!(svg.matches("text-anchor=\"middle\"").count(), 8);
}
