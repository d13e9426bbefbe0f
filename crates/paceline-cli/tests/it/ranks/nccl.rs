//! NCCL ranks that share the first GPU. `PACELINE_TORCHRUN` replaces the command `torchrun`.

use super::*;

const WAITING: &str = "rank 0 was waiting for rank 1 (";

fn on_one_gpu(schedule: &str, depth: usize) -> String {
    format!("run.device=cuda run.gpus=[{}] {}", vec!["0"; depth].join(","), layout(schedule, depth))
}

fn assert_every_schedule_trains_like_one_rank(model: &str, depth: usize) {
    let project = Project::new(model);
    let one_rank = project.train(&[], "run.device=cuda");
    for (schedule, policy) in SCHEDULES.into_iter().zip(POLICIES.into_iter().cycle().skip(depth)) {
        project.assert_trains_like(
            &one_rank,
            &[],
            &format!("{} {policy}", on_one_gpu(schedule, depth)),
        );
    }
}

#[test]
#[ignore = "needs a GPU"]
fn two_ranks_give_the_bits_of_one_under_every_schedule() {
    assert_every_schedule_trains_like_one_rank(GPT2, 2);
}

#[test]
#[ignore = "needs a GPU"]
fn four_ranks_give_the_bits_of_one_under_every_schedule() {
    assert_every_schedule_trains_like_one_rank(LLAMA, 4);
}

#[test]
#[ignore = "needs a GPU"]
fn torchrun_can_start_the_ranks() {
    let port = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let torchrun = env::var("PACELINE_TORCHRUN").unwrap_or("torchrun".to_owned());
    let launcher = format!(
        "{torchrun} --master-addr 127.0.0.1 --master-port {port} --nproc-per-node 2 --no-python"
    );
    let launcher: Vec<String> = launcher.split_whitespace().map(str::to_owned).collect();
    let project = Project::new(LLAMA);
    project.assert_trains_like(
        &project.train(&[], "run.device=cuda"),
        &launcher,
        &on_one_gpu("zb-v", 2),
    );
}

#[test]
#[ignore = "needs a GPU"]
fn mpirun_can_start_the_ranks() {
    let project = Project::new(LLAMA);
    project.assert_trains_like(
        &project.train(&[], "run.device=cuda"),
        &mpirun(2),
        &on_one_gpu("interleaved", 2),
    );
}

#[test]
#[ignore = "needs a GPU"]
fn a_rank_that_is_killed_stops_the_others_at_once() {
    let project = Project::new(LLAMA);
    let running = project.start_endless(&[], &on_one_gpu("1f1b", 2));
    let parts = [WAITING, "the run stopped: rank 1 was killed by signal 9"];
    assert_fault_ends_the_run(running, "RANK", "KILL", Duration::from_secs(15), &parts);
}

#[test]
#[ignore = "needs a GPU"]
fn a_rank_that_freezes_stops_the_others_at_the_timeout() {
    let project = Project::new(LLAMA);
    // A first run fills the caches of compiled kernels, which would take longer than the timeout.
    project.train(&[], "run.device=cuda");
    let running =
        project.start_endless(&[], &format!("{} run.timeout_seconds=15", on_one_gpu("1f1b", 2)));
    let parts = [
        WAITING,
        "no answer within the timeout of 15 s",
        "rank 1 did not stop and had to be killed",
    ];
    assert_fault_ends_the_run(running, "RANK", "STOP", Duration::from_secs(40), &parts);
}

#[test]
#[ignore = "needs a GPU"]
fn the_ranks_do_not_outlive_the_command() {
    let project = Project::new(LLAMA);
    let mut running = project.start_endless(&[], &on_one_gpu("1f1b", 2));
    let ranks = running.ranks("RANK");
    running.child.kill().unwrap();
    wait_until("the end of all ranks", || {
        ranks.len() == 2 && ranks.iter().all(RankProcess::is_gone)
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_request_to_stop_reaches_the_ranks_and_they_save() {
    let project = Project::new(LLAMA);
    let mut running =
        project.start_endless(&[], &format!("{} run.save=true", on_one_gpu("1f1b", 2)));
    RankProcess(running.child.id()).signal("TERM");
    running.exits(0, &["which is saved"]);
}

#[test]
#[ignore = "needs a GPU"]
fn a_signal_to_one_rank_makes_all_save_a_checkpoint_and_stop() {
    assert_a_signal_saves_the_run(&[], "run.device=cuda run.gpus=[0,0] parallel.data=2", "RANK");
}

#[test]
#[ignore = "needs a GPU"]
fn sharded_weights_train_as_one_rank_does() {
    Project::new(LLAMA).assert_data_ranks_agree(&[], "run.device=cuda run.gpus=[0,0,0]", SHARDED);
}

#[test]
#[ignore = "needs a GPU"]
fn experts_that_are_shared_out_train_as_one_rank_does() {
    let (project, common) =
        (Project::new(LLAMA), format!("{EXPERTS} run.device=cuda run.gpus=[0,0,0,0]"));
    for layout in ["parallel.data=4 parallel.shard=weights", "parallel.data=2 parallel.tensor=2"] {
        project.assert_data_ranks_agree(&[], &common, &format!("{layout} parallel.expert=2"));
    }
}

/// These sizes take Hopper's own products.
#[test]
#[ignore = "needs a GPU"]
fn with_experts_depth_and_recomputation_change_no_bit() {
    let project = Project::new(LLAMA);
    let common = format!(
        "{EXPERTS} model.config.hidden_size=128 model.config.moe_intermediate_size=64 \
         parallel.data=2 parallel.expert=2 run.device=cuda run.gpus=[0,0,0,0]"
    );
    let plain = project.train(&[], &common);
    for (schedule, policy) in [("zb-v", POLICIES[2]), ("1f1b", POLICIES[1])] {
        project.assert_trains_like(
            &plain,
            &[],
            &format!("{common} {} {policy}", layout(schedule, 2)),
        );
    }
}

#[test]
#[ignore = "needs a GPU"]
fn context_ranks_train_as_one_rank_does() {
    let common =
        "data.sequence_length=15 data.mask_documents=true run.device=cuda run.gpus=[0,0,0,0]";
    for (model, other) in [("", "tensor=2"), (EXPERTS, "data=2 parallel.expert=2")] {
        let common = format!("{common} {model} model.config.num_attention_heads=4");
        let layout = format!("parallel.context=2 parallel.{other}");
        Project::new(LLAMA).assert_data_ranks_agree(&[], &common, &layout);
    }
}

/// From three ranks on, the order of a sum matters.
fn assert_depth_and_resuming_change_no_bit(data: usize) {
    let (project, gpus) = (Project::new(LLAMA), vec!["0"; 2 * data].join(","));
    let common = format!("run.device=cuda run.gpus=[{gpus}] parallel.data={data}");
    let mut first_step = project.command(&[], "resumed", &common);
    first_step.arg("--stop-after=1");
    let plain = thread::scope(|scope| {
        scope.spawn(|| project.start(first_step).exits(0, &[]));
        project.train(&[], &common)
    });
    let deeper = format!("{common} {}", layout("1f1b", 2));
    assert!(project.train_in("resumed", &[], &deeper) == plain);
}

#[test]
#[ignore = "needs a GPU"]
fn with_three_data_ranks_depth_and_resuming_change_no_bit() {
    assert_depth_and_resuming_change_no_bit(3);
}

#[test]
#[ignore = "needs a GPU"]
fn with_four_data_ranks_depth_and_resuming_change_no_bit() {
    assert_depth_and_resuming_change_no_bit(4);
}
