//! CPU ranks as threads, and what any build refuses.

use super::*;

#[test]
fn every_schedule_depth_and_policy_gives_the_bits_of_one_rank() {
    let project = Project::new(LLAMA);
    let one_rank = project.train(&[], "");
    for (schedule, depth) in
        SCHEDULES.into_iter().flat_map(|schedule| (1..=4).map(move |depth| (schedule, depth)))
    {
        for policy in POLICIES {
            project.assert_trains_like(
                &one_rank,
                &[],
                &format!("{} {policy}", layout(schedule, depth)),
            );
        }
    }
}

#[test]
fn so_they_do_with_dropout_a_head_of_its_own_and_every_precision() {
    let variants = [
        "",
        "model.config.tie_word_embeddings=false",
        "train.precision=bf16",
        "train.precision=fp8",
        "data.mask_documents=true",
    ];
    let project = Project::new(GPT2);
    for (shift, variant) in variants.into_iter().enumerate() {
        let one_rank = project.train(&[], variant);
        for (schedule, policy) in
            SCHEDULES.into_iter().zip(POLICIES.into_iter().cycle().skip(shift))
        {
            project.assert_trains_like(
                &one_rank,
                &[],
                &format!("{variant} {} {policy}", layout(schedule, 3)),
            );
        }
    }
}

#[test]
fn any_balance_and_any_count_of_micro_batches_work() {
    let project = Project::new(LLAMA);
    for micro_batches in
        ["train.micro_batch_size=9", "train.micro_batch_size=5", "train.micro_batch_size=1"]
    {
        let one_rank = project.train(&[], micro_batches);
        let layouts = [
            "parallel.pipeline=3 parallel.balance=[0,7,0]",
            "parallel.pipeline=9 parallel.schedule=zb-h1",
            "parallel.pipeline=2 parallel.schedule=interleaved parallel.stages_per_rank=4",
            "parallel.pipeline=2 parallel.schedule=zb-v parallel.balance=[4,1,1,1] recompute.blocks=[2,0,1,0]",
        ];
        for layout in layouts {
            project.assert_trains_like(&one_rank, &[], &format!("{micro_batches} {layout}"));
        }
    }
}

#[test]
fn a_layout_that_cannot_work_is_refused_before_any_work() {
    let project = Project::new(LLAMA);
    let cases = [
        ("parallel.data=1025 train.batch_size=2050", "the limit for those is 1024"),
        ("parallel.pipeline=10", "10 stages are more than the 9 parts"),
        (
            "parallel.pipeline=2 parallel.balance=[4,4]",
            "balance adds up to 8 layers, but the model has 7",
        ),
        (
            "parallel.pipeline=2 parallel.schedule=zb-v parallel.stages_per_rank=3",
            "stages_per_rank = 3; use 2",
        ),
    ];
    for (sets, expected) in cases {
        project.start(project.command(&[], "run", sets)).exits(2, &[expected]);
        assert!(!project.path("run").exists());
    }
}

/// One rank of `world_size`, as torchrun would start it.
pub fn start_rank(project: &Project, rank: usize, world_size: usize, sets: &str) -> Running {
    let mut command = project.command(&[], "run", sets);
    command.env("RANK", rank.to_string()).env("WORLD_SIZE", world_size.to_string());
    project.start(command)
}

#[test]
fn a_world_of_the_wrong_size_is_refused_by_every_rank() {
    let project = Project::new(LLAMA);
    for mut rank in [0, 1].map(|rank| start_rank(&project, rank, 2, "parallel.pipeline=3")) {
        rank.exits(2, &["pipeline 3 needs a world of 3, but the world has 2 ranks"]);
    }
}

#[test]
#[cfg(not(feature = "mpi"))]
fn several_cpu_processes_need_mpi() {
    let project = Project::new(LLAMA);
    for mut rank in [0, 1].map(|rank| start_rank(&project, rank, 2, "parallel.pipeline=2")) {
        rank.exits(2, &["need MPI", "--features mpi"]);
    }
}

#[test]
fn the_shell_of_a_batch_script_is_no_launcher() {
    let project = Project::new(LLAMA);
    let mut command = project.command(&[], "run", "parallel.pipeline=2");
    command.envs([
        ("SLURM_JOB_ID", "1"),
        ("SLURM_NTASKS", "2"),
        ("SLURM_PROCID", "0"),
        ("SLURM_LOCALID", "0"),
    ]);
    project.start(command).exits(0, &[]);
}

#[test]
fn a_rank_that_fails_stops_the_others_at_once() {
    let project = Project::new(LLAMA);
    fs::create_dir_all(project.path("run/metrics.jsonl")).unwrap();
    let began = Instant::now();
    assert_ne!(
        project.start(project.command(&[], "run", "parallel.pipeline=3")).ends(&["metrics.jsonl"]),
        Some(0)
    );
    assert!(began.elapsed() < Duration::from_secs(60));
}

#[test]
fn sharded_weights_train_as_one_rank_does() {
    Project::new(LLAMA).assert_data_ranks_agree(&[], "", SHARDED);
}
