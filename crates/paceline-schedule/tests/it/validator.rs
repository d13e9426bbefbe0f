use paceline_schedule::{Action, Program, Rank, Schedule, Stage, Work};

/// Why two ranks with two micro-batches cannot run these lists, written as in "F0 F1 B0 B1".
fn refusal(lists: [&str; 2]) -> String {
    let works = [Work::Forward, Work::Backward, Work::BackwardInput, Work::BackwardWeight];
    let parse = |stage: usize, word: &str| {
        let work = works.into_iter().find(|work| word.starts_with(work.letter())).unwrap();
        Action::new(work, Stage(stage), word[1..].parse().unwrap())
    };
    let lists = [0, 1].map(|rank| lists[rank].split(' ').map(|word| parse(rank, word)).collect());
    let map = Schedule::GPipe.stage_map(2, 1).unwrap();
    Program::from_actions(map, 2, &lists).unwrap_err().to_string()
}

#[test]
fn faulty_lists_are_refused_with_the_action_at_fault() {
    let cases = [
        ("F0 F1 B0", "never runs Backward of micro-batch 1 on stage 0"),
        ("F0 F1 I0 I1 W0", "never runs BackwardWeight of micro-batch 1 on stage 0"),
        ("F0 F1 B1 B0", "Backward of micro-batch 1 on stage 0: an earlier micro-batch"),
        ("F0 F1 I0 B1 W0", "Backward of micro-batch 1 on stage 0: an earlier micro-batch"),
        ("F0 F0 F1 B0 B1", "has been done already"),
        ("F0 B0 B1 F1", "its forward has to come first"),
        ("F0 F1 W0 I0 B1", "its input gradient has to come first"),
        ("F0 F1 F2 B0 B1", "no such micro-batch"),
        ("F0 B0 F1 B1", "would hang:\n  rank 0 waits at its action 1, Backward of micro-batch 0"),
    ];
    for (first_rank, expected) in cases {
        let message = refusal([first_rank, "F0 F1 B0 B1"]);
        assert!(message.contains(expected), "{first_rank}: {message}");
    }
}

#[test]
fn impossible_layouts_are_refused_with_the_way_out() {
    let message =
        |schedule: Schedule, ranks, each| schedule.stage_map(ranks, each).unwrap_err().to_string();
    assert_eq!(
        message(Schedule::ZbV, 4, 1),
        "schedule \"zb-v\" cannot run with stages_per_rank = 1; use 2"
    );
    assert!(message(Schedule::Interleaved, 4, 0).ends_with("use 2 or more"));
    assert!(message(Schedule::GPipe, 0, 1).contains("at least one rank"));
    assert!(message(Schedule::Interleaved, usize::MAX, 3).contains("use fewer stages"));

    let map = Schedule::Interleaved.stage_map(2, 2).unwrap();
    assert!(Program::new(Schedule::Interleaved, map, 0).is_err());
    assert!(Program::new(Schedule::Interleaved, map, usize::MAX).is_err());
    assert!(Program::new(Schedule::ZbV, map, 4).is_err());
}

#[test]
fn names_read_back() {
    for &schedule in Schedule::ALL {
        assert_eq!(schedule.to_string().parse(), Ok(schedule));
    }
    let message = "1F1B".parse::<Schedule>().unwrap_err().to_string();
    assert!(message.ends_with("gpipe, 1f1b, interleaved, zb-h1, zb-v"));
}

#[test]
fn stages_go_round_the_ranks_or_down_and_up() {
    for (schedule, stages) in [(Schedule::Interleaved, [1, 5]), (Schedule::ZbV, [1, 6])] {
        let map = schedule.stage_map(4, 2).unwrap();
        assert!(map.stages_of(Rank(1)).eq(stages.map(Stage)));
        assert_eq!(stages.map(|stage| map.rank_of(Stage(stage))), [Rank(1); 2]);
    }
}
