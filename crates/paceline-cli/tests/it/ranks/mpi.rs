//! CPU ranks as MPI processes, and the faults that separate processes can have.

use super::threads::start_rank;
use super::*;

const RANK: &str = "OMPI_COMM_WORLD_RANK";
const WAITING: &str = "rank 0 was waiting for rank 1 (";

/// Each schedule meets each depth and each policy.
#[test]
fn every_schedule_depth_and_policy_gives_the_bits_of_one_rank() {
    let project = Project::new(GPT2);
    let one_rank = project.train(&[], "");
    for (shift, schedule) in SCHEDULES.into_iter().enumerate() {
        for (policy, depth) in POLICIES.into_iter().zip((2..=4).cycle().skip(shift)) {
            project.assert_trains_like(
                &one_rank,
                &mpirun(depth),
                &format!("{} {policy}", layout(schedule, depth)),
            );
        }
    }
}

#[test]
fn ranks_that_were_started_differently_are_refused() {
    let project = Project::new(LLAMA);
    for mut rank in [0, 1]
        .map(|rank| start_rank(&project, rank, 2, &format!("parallel.pipeline=2 run.seed={rank}")))
    {
        rank.exits(2, &["rank 0 has `run.seed = 0`, and rank 1 has `run.seed = 1`"]);
    }
    for mut rank in [0, 1].map(|rank| start_rank(&project, rank, 2 + rank, "parallel.pipeline=2")) {
        rank.exits(2, &["the world has 3 ranks"]);
    }
    assert!(!project.path("run/metrics.jsonl").exists());
}

#[test]
fn a_folder_that_only_the_first_rank_refuses_stops_the_others_too() {
    let project = Project::new(LLAMA);
    fs::create_dir_all(project.path("run/model")).unwrap();
    fs::write(project.path("run/model/notes.txt"), "mine").unwrap();
    let [mut second, mut first] =
        [1, 0].map(|rank| start_rank(&project, rank, 2, "parallel.pipeline=2"));
    first.exits(2, &["run/model"]);
    second.exits(2, &["rank 0 cannot start", "run/model"]);
}

#[test]
fn processes_that_mpi_did_not_start_are_told_to_use_mpirun() {
    let project = Project::new(LLAMA);
    let mut ranks = [0, 1].map(|rank| start_rank(&project, rank, 2, "parallel.pipeline=2"));
    assert!(
        ranks
            .iter_mut()
            .all(|rank| rank.ends(&["start several CPU processes with mpirun"]) != Some(0))
    );
}

#[test]
fn a_rank_that_never_starts_is_named_and_what_is_left_does_not_harm_the_next_launch() {
    let (project, sets) = (Project::new(LLAMA), "parallel.pipeline=3");
    for mut rank in
        [0, 2].map(|rank| start_rank(&project, rank, 3, &format!("{sets} run.timeout_seconds=3")))
    {
        rank.exits(1, &["was waiting for rank 1 (the start", "timeout of 3 s"]);
    }
    project.start(project.command(&mpirun(3), "run", sets)).exits(0, &[]);
}

#[test]
fn a_rank_that_fails_stops_the_others_at_once() {
    let project = Project::new(LLAMA);
    fs::create_dir_all(project.path("run/metrics.jsonl")).unwrap();
    let mut running = project.start(project.command(&mpirun(2), "run", "parallel.pipeline=2"));
    assert_ne!(
        running.ends(&["rank 1 was waiting for rank 0 (", "rank 0 failed", "metrics.jsonl"]),
        Some(0)
    );
}

#[test]
fn a_rank_that_is_killed_stops_the_others_at_once() {
    // Left to itself mpirun would end the others, which srun does not.
    let launcher = [mpirun(2), vec!["--enable-recovery".to_owned()]].concat();
    let project = Project::new(LLAMA);
    let mut running = project.start_endless(&launcher, "parallel.pipeline=2");
    let ranks = running.ranks(RANK);
    ranks[1].signal("KILL");
    running.ends(&[WAITING, "rank 1 has died"]);
    assert!(ranks.iter().all(RankProcess::is_gone));
}

#[test]
fn a_rank_that_freezes_stops_the_others_at_the_timeout() {
    let project = Project::new(LLAMA);
    let running = project.start_endless(&mpirun(2), "parallel.pipeline=2 run.timeout_seconds=5");
    let parts = [WAITING, "no answer within the timeout of 5 s; no sign of life from rank 1"];
    assert_fault_ends_the_run(running, RANK, "STOP", Duration::from_secs(30), &parts);
}

#[test]
fn a_signal_to_one_rank_makes_all_save_and_stop() {
    assert_a_signal_saves_the_run(&mpirun(2), "parallel.data=2", RANK);
}

#[test]
fn a_batch_that_one_rank_cannot_read_makes_all_save() {
    let project = Project::new(LLAMA);
    // An id beyond the vocabulary, in the last sample of step 4.
    let id = |index| if index == 1199 * 16 + 8 { 999 } else { index as u16 % 200 };
    let tokens: Vec<u8> = (0..40_000_usize).flat_map(|index| id(index).to_le_bytes()).collect();
    fs::write(project.path("bad.bin"), tokens).unwrap();
    let sets = "parallel.data=2 data.train=bad.bin data.token_bytes=2 data.shuffle=false \
                train.steps=9 train.batch_size=300 train.micro_batch_size=150";
    project.start(project.command(&mpirun(2), "run", sets)).exits(2, &["999", "Step 3 is saved"]);
    assert!(project.path("run/checkpoints/step-00000003").exists());
}

#[test]
fn sharded_weights_train_as_one_rank_does() {
    Project::new(GPT2).assert_data_ranks_agree(&mpirun(3), "", SHARDED);
}

#[test]
fn experts_that_are_shared_out_train_as_one_rank_does() {
    Project::new(LLAMA).assert_data_ranks_agree(
        &mpirun(4),
        EXPERTS,
        "parallel.data=4 parallel.expert=2",
    );
}

#[test]
fn context_ranks_train_as_one_rank_does() {
    let layout = "parallel.context=2 parallel.data=2";
    Project::new(LLAMA).assert_data_ranks_agree(&mpirun(4), "data.sequence_length=15", layout);
}
