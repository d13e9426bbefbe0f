//! `config.json` in and out, and `[model.config]`.

use std::path::Path;

use paceline::nn::{Activation, Mlp, Start};
use paceline_train::Result;
use paceline_train::hf::{FloatType, ModelConfig};
use paceline_train::model::{LayerDescription, Mlps, Rotary, RotaryScaling};
use paceline_train::run_file::Run;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use crate::fixtures::{self, MODELS, assert_refused};

fn config(json: Value) -> Result<ModelConfig> {
    ModelConfig::from_json(json.as_object().unwrap())
}

/// A fixture's config under the `[model.config]` lines, which begin at line 4.
fn overridden(model: &str, lines: &str) -> Result<ModelConfig> {
    let from = fixtures::path(model);
    let rest = "[data]\nsequence_length = 8\n[train]\nsteps = 1\nbatch_size = 1";
    let text = format!("[model]\nfrom = {from:?}\n[model.config]\n{lines}\n{rest}");
    Run::parse(Path::new("run.toml"), &text, &[])?.model_config(&mut |_| {})
}

#[test]
fn sizes_and_frequencies_are_those_of_transformers() {
    for model in MODELS {
        let config = ModelConfig::open(&fixtures::path(model)).unwrap();
        let expected = fixtures::expected(model);
        assert_eq!(config.parameters(), expected.parameters, "{model}");
        let layers = &config.architecture().layers;
        let full = layers.iter().filter(|it| it.rotary.is_some());
        let full = full.min_by_key(|it| it.mixer.attention().unwrap().window);
        let frequencies =
            full.map(|it| it.rotary.as_ref().unwrap().frequencies(it.mixer.heads()[2]));
        let frequencies = frequencies.map_or(Vec::new(), |it| it.frequencies);
        assert_eq!(frequencies, expected.inverse_frequencies, "{model}");
    }
}

#[test]
fn absent_and_null_keys_differ_by_family() {
    for (json, kv_heads, head_dim, window) in [
        (json!({"model_type": "llama", "num_attention_heads": 64}), 64, 64, None),
        (json!({"model_type": "llama", "sliding_window": 8, "head_dim": null}), 32, 128, None),
        (json!({"model_type": "qwen2", "num_attention_heads": 64}), 32, 64, None),
        (json!({"model_type": "qwen2", "sliding_window": 8}), 32, 128, None),
        (json!({"model_type": "qwen2", "use_sliding_window": true}), 32, 128, Some(4096)),
        (json!({"model_type": "qwen3", "hidden_size": 1024}), 32, 128, None),
        (json!({"model_type": "mistral"}), 8, 128, Some(4096)),
        (json!({"model_type": "mistral", "sliding_window": null}), 8, 128, None),
        (json!({"model_type": "mistral", "num_key_value_heads": null}), 32, 128, Some(4096)),
    ] {
        let config = config(json.clone()).unwrap();
        let (model, attention) =
            (config.architecture(), config.architecture().layers[31].mixer.attention().unwrap());
        let found = (attention.kv_heads, attention.head_dim, attention.window);
        assert_eq!(found, (kv_heads, head_dim, window), "{json}");
        assert!(!model.tied && model.norm_epsilon == 1e-6, "{json}");
    }
}

#[test]
fn gpt2_has_its_defaults_and_scaled_residual_projections() {
    let config = config(json!({"model_type": "gpt2", "n_inner": null, "n_layer": 8})).unwrap();
    let LayerDescription { mixer, mlp, dropout, .. } = &config.architecture().layers[7];
    let (attention, Mlps::Dense(mlp)) = (mixer.attention().unwrap(), mlp) else {
        panic!("{mlp:?}")
    };
    assert_eq!((mlp.inner_width, config.architecture().tied, *dropout), (3072, true, 0.1));
    assert_eq!(mlp.kind, Mlp::Plain(Activation::GeluTanh));
    assert!(attention.qkv_bias && attention.out_bias && mlp.bias);
    let tensors = config.tensors();
    let initial = |name: &str| tensors.iter().find(|tensor| tensor.name == name).unwrap().initial;
    assert_eq!(initial("blocks.7.attention.qkv.weight"), Start::Normal(0.02));
    assert_eq!(initial("blocks.7.mlp.down.weight"), Start::Normal(0.005));
    assert_eq!(initial("blocks.7.mlp.down.bias"), Start::Constant(0.0));
    assert_eq!(initial("final_norm.weight"), Start::Constant(1.0));
}

#[test]
fn both_spellings_of_rotary_keys_are_read_and_the_older_is_written() {
    for json in [
        json!({"model_type": "llama", "rope_theta": 500, "rope_scaling": {"type": "linear", "factor": 2}}),
        json!({"model_type": "llama", "rope_parameters": {"rope_theta": 5e2, "rope_type": "linear", "factor": 2.0}}),
    ] {
        let config = config(json).unwrap();
        let rotary = Rotary { theta: 500.0, scaling: RotaryScaling::Linear(2.0), share: 1.0 };
        assert_eq!(config.architecture().layers[0].rotary, Some(rotary));
        let written = config.config_json(FloatType::Bf16);
        assert_eq!(written["rope_theta"], json!(500.0));
        assert_eq!(written["rope_scaling"], json!({"rope_type": "linear", "factor": 2.0}));
        assert!(!written.contains_key("rope_parameters"));
        assert!(written["dtype"] == "bfloat16" && written["torch_dtype"] == "bfloat16");
    }
}

#[test]
fn what_would_change_the_arithmetic_is_refused() {
    for (model_type, key, value, part) in [
        ("gemma", "vocab_size", json!(8), "\"gemma\" is not supported; it must be \"llama\""),
        ("llama", "partial_rotary_factor", json!(0.5), "0.5 is not supported"),
        ("llama", "rope_parameters", json!({"partial_rotary_factor": 0.5}), "0.5 is not"),
        ("llama", "rope_scaling", json!({"type": "dynamic", "factor": 4}), "\"dynamic\" is not"),
        (
            "llama",
            "rope_scaling",
            json!({"type": "longrope"}),
            "has 0 numbers for 64 rotated pairs",
        ),
        ("llama", "rope_scaling", json!({"type": "yarn", "beta_fast": 0.5}), "below beta_slow"),
        ("phi3", "partial_rotary_factor", json!(0.1), "0.1 of a head of 96 is 9 elements"),
        ("phi3", "rope_scaling", json!({"type": "linear", "factor": 2}), "only with \"longrope\""),
        ("smollm3", "no_rope_layers", json!([1, 0]), "2 entries for 36 layers"),
        ("olmo3", "sliding_window", Value::Null, "sliding layers, which need a sliding_window"),
        ("granite", "logits_scaling", json!(0), "must be above 0"),
        ("gemma3_text", "final_logit_softcapping", json!(30), "final_logit_softcapping: is not"),
        ("gemma3", "text_config", json!({"attn_logit_softcapping": 50}), "attn_logit_softcapping"),
        ("gemma3_text", "use_bidirectional_attention", json!(true), "true is not supported"),
        ("gemma3_text", "hidden_activation", json!("gelu"), "only \"gelu_pytorch_tanh\""),
        (
            "gemma3_text",
            "rope_parameters",
            json!({"sliding_attention": {"factor": 2}}),
            "only the layers with full",
        ),
        ("qwen3_5_text", "attn_output_gate", json!(false), "false is not supported"),
        ("qwen3_5_text", "output_gate_type", json!("sigmoid"), "\"sigmoid\" is not supported"),
        ("qwen3_5_text", "linear_key_head_dim", json!(256), "above the limit of 128"),
        ("qwen3_5_text", "linear_num_key_heads", json!(5), "do not divide the 32 value heads"),
        ("qwen3_5_text", "layer_types", json!(vec!["sliding_attention"; 32]), "can hold only"),
        ("llama", "rope_scaling", json!({"rope_type": "llama3"}), "low_freq_factor: is missing"),
        ("llama", "rope_scaling", json!({"factor": 4}), "rope_type: is missing"),
        ("llama", "rope_theta", json!({"__float__": "NaN"}), "a finite number, but is NaN"),
        ("llama", "rope_interleaved", json!(true), "rope_interleaved"),
        ("llama", "hidden_act", json!("gelu"), "only \"silu\""),
        ("llama", "quantization_config", json!({"bits": 4}), "quantized"),
        ("llama", "num_key_value_heads", json!(5), "5 key and value heads do not divide the 32"),
        ("llama", "num_attention_heads", json!(0), "must be from 1"),
        ("llama", "head_dim", json!(7), "even width"),
        ("llama", "hidden_size", json!("big"), "expected a whole number"),
        ("llama", "num_hidden_layers", json!(1_000_000), "limit of 10000"),
        ("llama", "pad_token_id", json!(32_000), "outside the vocabulary"),
        ("qwen2", "layer_types", json!(["full_attention"]), "1 entries for 32 layers"),
        ("gpt2", "scale_attn_by_inverse_layer_idx", json!(true), "true is not supported"),
        ("gpt2", "attn_pdrop", json!(1), "below 1"),
    ] {
        assert_refused(config(json!({"model_type": model_type, key: value})), &[part]);
    }
}

#[test]
fn an_override_meets_its_key_in_any_spelling() {
    let lines = "rope_theta = 7\nrope_scaling.factor = 3";
    let rotary = Rotary { theta: 7.0, scaling: RotaryScaling::Linear(3.0), share: 1.0 };
    assert_eq!(
        overridden("llama-biased", lines).unwrap().architecture().layers[0].rotary,
        Some(rotary)
    );
    let windows = |model, lines| -> Vec<_> {
        let config = overridden(model, lines).unwrap();
        config
            .architecture()
            .layers
            .iter()
            .map(|layer| layer.mixer.attention().unwrap().window)
            .collect()
    };
    assert_eq!(windows("gpt2", "num_hidden_layers = 2"), [None; 2]);
    assert_eq!(windows("qwen2", "num_hidden_layers = 3"), [None, None, Some(4)]);
    assert_eq!(windows("mistral", "sliding_window = 'null'"), [None; 4]);
    assert_eq!(windows("gemma3", "num_hidden_layers = 2"), [Some(4), None]);
    assert_eq!(windows("gemma3", "text_config.sliding_window_pattern = 1"), [None; 4]);
    assert_eq!(windows("olmo3", "num_hidden_layers = 5")[2..], [Some(4), None, Some(4)]);
}

#[test]
fn a_context_is_extended_from_the_models_own_length_and_exported() {
    let lines = "max_position_embeddings = 256\nrope_scaling = { rope_type = 'yarn', factor = 4 }";
    let yarn = json!({"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64});
    let written = overridden("qwen3", lines).unwrap().config_json(FloatType::F32);
    assert_eq!(
        (&written["rope_scaling"], &written["max_position_embeddings"]),
        (&yarn, &json!(256))
    );

    let written = overridden("qwen3_5", lines).unwrap().config_json(FloatType::F32);
    let mut expected = yarn.as_object().unwrap().clone();
    let own = json!({"mrope_section": [1, 1, 0], "rope_theta": 50.0, "partial_rotary_factor": 0.5});
    expected.extend(own.as_object().unwrap().clone());
    assert_eq!(written["text_config"]["rope_parameters"], json!(expected));
}

#[test]
fn longer_sequences_than_stated_change_no_angle_of_the_exported_model() {
    for model in MODELS {
        let mut config = ModelConfig::open(&fixtures::path(model)).unwrap();
        config.allow_length(1000);
        let again = ModelConfig::from_json(&config.config_json(FloatType::F32)).unwrap();
        assert_eq!(again.architecture(), config.architecture(), "{model}");
    }
}

#[test]
fn a_bad_override_is_placed_in_the_run_file() {
    let parts = ["run.toml, line 4: model.config.hiden_size", "did you mean `hidden_size`?"];
    assert_refused(overridden("qwen3", "hiden_size = 32"), &parts);
    assert_refused(overridden("llama-tied", "rope_scaling.factr = 2"), &["`factor`"]);
    assert_refused(overridden("llama-tied", "sliding_window = 2"), &["unknown key"]);
    assert_refused(overridden("gpt2", "n_head = 5"), &["line 4", "5 heads do not divide"]);
}

fn any_value() -> impl Strategy<Value = Value> {
    let words = ["silu", "relu", "linear", "llama3", "sliding_attention"].map(Value::from);
    prop_oneof![
        Just(Value::Null),
        any::<bool>().prop_map(Value::from),
        (-2..40).prop_map(Value::from),
        any::<u64>().prop_map(Value::from),
        Just(json!(i32::MAX)),
        any::<f64>().prop_map(Value::from),
        prop::sample::select(words.to_vec()),
        (0..9).prop_map(|factor| json!({"rope_type": "linear", "factor": factor})),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn a_changed_config_is_refused_or_survives_its_export(
        model in prop::sample::select(MODELS.to_vec()),
        changes in prop::collection::vec((any::<prop::sample::Index>(), any_value()), 0..3),
    ) {
        let mut json = ModelConfig::open(&fixtures::path(model)).unwrap().config_json(FloatType::F32);
        let keys: Vec<String> = json.keys().cloned().collect();
        for (index, value) in changes {
            json.insert(index.get(&keys).clone(), value);
        }
        if let Ok(config) = ModelConfig::from_json(&json) {
            let again = ModelConfig::from_json(&config.config_json(FloatType::F32)).unwrap();
            prop_assert_eq!(config.parameters(), again.parameters());
            prop_assert_eq!(config.architecture(), again.architecture());
        }
    }
}
