//! What `--fit` finds fits, keeps what it is told, and is about as fast as any setting.

use paceline_train::Result;
use paceline_train::plan::{self, Fit, Machine};
use paceline_train::run_file::{FrozenWeights, LayerCount, Run, State};

use super::{LLAMA_1B, h100, plan, run_file};

fn card(gib: f64) -> Machine {
    h100().with_memory(gib).unwrap()
}

/// A card whose host has no room for anything that is offloaded.
fn on_a_small_host(gib: f64) -> Machine {
    card(gib).with_host_memory(0.5).unwrap()
}

/// Keeps a search from offloading and from other arithmetic.
const PLAIN_MEMORY: &str = "memory.offload=[] memory.state=f32";

fn fit(run: &Run, cards: usize, machine: &Machine) -> Result<Fit> {
    plan::fit(run, &run.model_config(&mut |_| {}).unwrap(), cards, machine)
}

/// The changes that end a piece of advice, as `--set` arguments.
fn sets_of(advice: &str) -> String {
    advice.lines().next().unwrap().rsplit(": ").next().unwrap().replace(' ', "").replace(';', " ")
}

#[test]
fn on_a_small_card_it_recomputes_about_as_little_as_it_can() {
    let (machine, size) = (card(32.0), "train.micro_batch_size=8");
    let Fit { best, alternatives, .. } = fit(&run_file(LLAMA_1B, size), 1, &machine).unwrap();
    assert!(best.fits && best.needed_bytes <= 32 << 30 && alternatives.is_empty());
    assert_eq!(best.setting.micro_batch_size, 8);

    let with = |sets: &str| plan(&run_file(LLAMA_1B, &format!("{size} {sets}")), &machine);
    assert!(!with("").fits);
    assert!(best.step_seconds < 0.95 * with("recompute.blocks=all").step_seconds);
    for blocks in 0..=16 {
        for rest in ["", "recompute.norms=all recompute.activations=all"] {
            let other = with(&format!("recompute.blocks={blocks} {rest}"));
            assert!(!other.fits || best.step_seconds <= 1.01 * other.step_seconds, "{other}");
        }
    }
}

#[test]
fn no_plain_layout_beats_the_winner_and_its_keys_give_its_plan() {
    let machine = card(16.0);
    let Fit { best, alternatives, .. } = fit(&run_file(LLAMA_1B, ""), 4, &machine).unwrap();
    assert!(alternatives.len() >= 2);
    assert!(alternatives.iter().all(|it| it.fits && it.step_seconds >= best.step_seconds));

    let pasted = format!("{LLAMA_1B}{}", best.setting.to_string().replace("[train]", ""));
    let again = plan(&run_file(&pasted, ""), &machine);
    assert_eq!((&again.peak_bytes, again.step_seconds), (&best.peak_bytes, best.step_seconds));

    for [tensor, pipeline] in [[1, 1], [2, 1], [4, 1], [1, 2], [2, 2], [1, 4]] {
        for (size, schedule) in [(1, "1f1b"), (1, "zb-v"), (2, "zb-h1"), (4, "1f1b")] {
            let sets = format!(
                "parallel.tensor={tensor} parallel.pipeline={pipeline} parallel.data={} \
                 parallel.schedule={schedule} train.micro_batch_size={size}",
                4 / (tensor * pipeline)
            );
            let other = plan(&run_file(LLAMA_1B, &sets), &machine);
            assert!(
                !other.fits || best.step_seconds <= 1.01 * other.step_seconds,
                "{other}\n{best}"
            );
        }
    }
}

#[test]
fn what_the_run_file_states_is_kept() {
    let sets = "parallel.pipeline=2 parallel.schedule=gpipe parallel.balance=[5,11] \
                recompute.norms=[1,2] train.micro_batch_size=3";
    let Fit { best, alternatives, .. } = fit(&run_file(LLAMA_1B, sets), 4, &card(24.0)).unwrap();
    for plan in alternatives.iter().chain([&best]) {
        let (parallel, recompute) = (&plan.setting.parallel, &plan.setting.recompute);
        assert_eq!((parallel.ranks(), parallel.pipeline), (4, 2));
        assert_eq!((parallel.schedule.name(), &parallel.balance), ("gpipe", &Some(vec![5, 11])));
        assert_eq!(recompute.norms, LayerCount::ByStage(vec![1, 2]));
        assert!(plan.fits && plan.setting.micro_batch_size == 3);
    }
}

#[test]
fn when_nothing_fits_it_names_the_memory_and_the_cards_that_would_do() {
    let run = run_file(LLAMA_1B, PLAIN_MEMORY);
    let message = fit(&run, 1, &card(16.0)).unwrap_err().to_string();
    let number_after = |words: &str| -> f64 {
        let rest = message.split_once(words).unwrap_or_else(|| panic!("{message}")).1;
        rest.split([' ', ',']).next().unwrap().parse().unwrap()
    };
    let (lack, needed) = (number_after(", by "), number_after("needs "));
    // The need is rounded up to a tenth, and the lack to the nearest.
    assert!((-0.051..0.151).contains(&(needed - lack - 16.0)), "{message}");
    assert!(fit(&run, 1, &card(needed)).is_ok() && fit(&run, 1, &card(needed - 0.1)).is_err());
    assert_eq!(number_after("enough are "), 2.0);
    assert!(fit(&run, 2, &card(16.0)).is_ok());
}

#[test]
fn advice_and_search_give_one_figure_for_the_leanest_setting() {
    let run = run_file(LLAMA_1B, PLAIN_MEMORY);
    let config = run.model_config(&mut |_| {}).unwrap();
    let figure = |text: String| -> f64 {
        assert!(text.contains("reserve of 2.1 GiB"), "{text}");
        text.split_once("needs ").unwrap().1.split(' ').next().unwrap().parse().unwrap()
    };
    let needed = figure(fit(&run, 1, &card(16.0)).unwrap_err().to_string());
    // Short by less than the reserve.
    let advice = plan::cheapest_change(&run, &config, &on_a_small_host(needed - 1.0)).unwrap();
    assert_eq!(figure(advice), needed);
}

#[test]
fn advice_changes_no_more_than_it_has_to_and_then_the_run_fits() {
    for (machine, words, changes_layout) in [
        (card(24.0), "cheapest change", false),
        (card(16.0), "cheapest change", true),
        (card(10.0), "memory.offload", false),
        (on_a_small_host(10.0), "cards", true),
    ] {
        let run = run_file(LLAMA_1B, "parallel.data=2");
        assert!(!plan(&run, &machine).fits);
        let config = run.model_config(&mut |_| {}).unwrap();
        let advice = plan::cheapest_change(&run, &config, &machine).unwrap();
        assert!(advice.contains(words), "{advice}");
        assert_eq!(advice.contains("parallel."), changes_layout, "{advice}");
        let changed = run_file(LLAMA_1B, &format!("parallel.data=2 {}", sets_of(&advice)));
        assert!(plan(&changed, &machine).fits, "{advice}");
    }
}

#[test]
fn it_offloads_before_it_changes_the_arithmetic_and_says_when_it_does() {
    let run = run_file(LLAMA_1B, "");
    let offloaded = fit(&run, 1, &card(16.0)).unwrap();
    let memory = &offloaded.best.setting.memory;
    assert!(!memory.offload.is_empty() && memory.state == State::F32);
    assert!(!offloaded.changes_arithmetic && !offloaded.to_string().contains("arithmetic"));
    assert!(offloaded.best.step_seconds > fit(&run, 1, &card(79.0)).unwrap().best.step_seconds);

    let compact = fit(&run, 1, &on_a_small_host(16.0)).unwrap();
    assert_eq!(compact.best.setting.memory.state, State::Compact);
    assert!(compact.changes_arithmetic && compact.to_string().contains("changes the results"));

    let quantized = fit(&run_file(LLAMA_1B, "lora.rank=16"), 1, &on_a_small_host(4.7)).unwrap();
    assert_ne!(quantized.best.setting.memory.frozen_weights, FrozenWeights::Auto);
    assert!(quantized.changes_arithmetic);
}

#[test]
fn it_shares_out_experts_that_fit_no_card_whole() {
    let sets = format!(
        "model.config.model_type=qwen3_moe model.config.num_hidden_layers=8 model.config.num_experts=128 \
         train.batch_size=8 parallel.pipeline=1 parallel.tensor=1 parallel.shard=optimizer {PLAIN_MEMORY}"
    );
    let Fit { best, .. } = fit(&run_file(LLAMA_1B, &sets), 4, &card(36.0)).unwrap();
    assert!(best.fits && best.setting.parallel.expert > 1, "{best}");
    assert!(best.setting.to_string().contains("\nexpert = "));
}

#[test]
fn it_shares_out_a_sequence_that_fits_no_card_whole() {
    let sets =
        format!("data.sequence_length=131072 train.batch_size=1 parallel.tensor=1 {PLAIN_MEMORY}");
    let Fit { best, .. } = fit(&run_file(LLAMA_1B, &sets), 4, &h100()).unwrap();
    assert!(best.fits && best.setting.parallel.context == 4, "{best}");
    assert!(best.setting.to_string().contains("\ncontext = 4"));
}
