//! A model with experts, resumed under other degrees.

use std::fs;

use serde_json::json;

use super::{FROM, project_with, train};

#[test]
fn it_resumes_to_the_same_bits_and_under_any_expert_degree() {
    let (sandbox, common) = (project_with("qwen3_moe"), format!("{FROM} train.balance_weight=0.3"));
    let shared_out = format!("{common} parallel.data=4 parallel.expert=2");
    sandbox.succeeds(&train("whole", &shared_out));
    sandbox.succeeds(&train("same", &format!("{shared_out} --stop-after=2")));
    sandbox.succeeds(&train("same", &shared_out));
    sandbox.assert_same_run("same", "whole");
    for layout in [
        "parallel.data=3 parallel.expert=3 parallel.tensor=2 --stop-after=2",
        "parallel.data=4 parallel.expert=2 parallel.shard=weights --stop-after=4",
        "parallel.data=2 parallel.expert=2 parallel.context=2 --stop-after=5",
        "",
    ] {
        sandbox.succeeds(&train("moved", &format!("{common} {layout}")));
    }
    sandbox.assert_close_run("moved", "whole");

    let last = sandbox.record("whole").pop().unwrap();
    assert!(
        last["balance_loss"].as_f64() > Some(1.9)
            && last["busiest_expert_share"].as_f64() > Some(1.0 / 6.0)
    );
    assert!(
        fs::read_to_string(sandbox.path("whole/report.html")).unwrap().contains("Busiest expert")
    );
}

#[test]
fn adapters_that_treat_the_experts_otherwise_are_refused_with_the_cause() {
    let sandbox = project_with("qwen3_moe");
    fs::create_dir(sandbox.path("peft")).unwrap();
    let doubled =
        json!({"target_parameters": ["gate_up_proj"], "rank_pattern": {".*\\.gate_up_proj": 16}});
    for (settings, cause) in [
        (doubled, "PEFT has doubled the rank"),
        (json!({"target_modules": ["experts.0.up_proj"]}), "is one expert's"),
    ] {
        fs::write(sandbox.path("peft/adapter_config.json"), settings.to_string()).unwrap();
        sandbox.refuses(&train("new", &format!("{FROM} lora.from=peft")), &[cause]);
    }
    sandbox
        .refuses(&train("new", &format!("{FROM} lora.rank=2 lora.targets=gate")), &["is a router"]);
}
