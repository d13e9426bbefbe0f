//! A model with a vision tower, which training only carries.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

use super::{FROM, files, project_with, train};

/// The type and the bytes of each tensor that is no part of the language model.
fn tower(folder: &Path) -> BTreeMap<String, (String, Vec<u8>)> {
    let mut all = BTreeMap::new();
    for (_, bytes) in files(folder).iter().filter(|it| it.0.extension().unwrap() == "safetensors") {
        for (name, view) in SafeTensors::deserialize(bytes).unwrap().tensors() {
            all.insert(name, (view.dtype().to_string(), view.data().to_vec()));
        }
    }
    all.retain(|name, _| !name.contains("language_model") && !name.contains("lm_head"));
    all
}

#[test]
fn it_reaches_the_export_unchanged_even_if_the_base_is_gone_at_a_resume() {
    for model in ["gemma3", "qwen3_5", "qwen3_5_moe"] {
        let sandbox = project_with(model);
        let original = tower(&sandbox.path("base"));
        assert!(original.len() > 10);
        let said = sandbox.succeeds(&train("run", &format!("{FROM} --stop-after=2")));
        assert!((said.stdout + &said.stderr).contains("only its language model"));
        sandbox.succeeds(&train("lora", &format!("{FROM} lora.rank=2")));
        sandbox.succeeds("export lora/adapter merged");
        fs::remove_dir_all(sandbox.path("base")).unwrap();
        sandbox.succeeds(&train("run", &format!("{FROM} parallel.tensor=2")));
        sandbox.succeeds("export run short --dtype f16");
        for folder in ["run/model", "short", "lora/model", "merged"] {
            assert!(tower(&sandbox.path(folder)) == original, "{model} in {folder}");
        }
    }
}

#[test]
fn new_weights_are_a_language_model_alone() {
    let sandbox = project_with("gemma3");
    sandbox.succeeds(&train("run", &format!("{FROM} model.fresh=true")));
    let config = fs::read_to_string(sandbox.path("run/model/config.json")).unwrap();
    assert!(config.contains("Gemma3ForCausalLM") && !config.contains("vision"), "{config}");
}

#[test]
fn an_adapter_may_have_factors_in_the_tower_only_if_they_add_nothing() {
    let sandbox = project_with("gemma3");
    sandbox.succeeds(&train("run", &format!("{FROM} lora.rank=2")));
    let file = sandbox.path("run/adapter/adapter_model.safetensors");
    let own = fs::read(&file).unwrap();
    let add_to_tower = |byte: u8| {
        let (bytes, mut tensors) = ([byte; 16], SafeTensors::deserialize(&own).unwrap().tensors());
        let name =
            "base_model.model.model.vision_tower.encoder.layers.0.self_attn.q_proj.lora_B.weight";
        tensors.push((name.to_owned(), TensorView::new(Dtype::F32, vec![2, 2], &bytes).unwrap()));
        safetensors::serialize_to_file(tensors, None, &file).unwrap();
    };
    add_to_tower(0);
    sandbox.succeeds("export run/adapter merged");
    add_to_tower(1);
    sandbox.refuses("export run/adapter other", &["adapts the vision tower"]);
}
