//! Safetensors folders in and out.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use paceline_train::hf::{Existing, Export, FloatType, ModelConfig, Weights};
use paceline_train::model::LogicalTensor;
use paceline_train::{Error, Result};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde_json::json;
use tempfile::{TempDir, tempdir};

use crate::fixtures::{self, MODELS, assert_refused};

type Stored = BTreeMap<String, (Dtype, Vec<usize>, Vec<u8>)>;

fn open(folder: &Path) -> Result<(ModelConfig, Weights)> {
    let config = ModelConfig::open(folder)?;
    let weights = Weights::open(folder, &config)?;
    Ok((config, weights))
}

fn whole(weights: &Weights, tensor: &LogicalTensor) -> Result<Vec<f32>> {
    weights.read(&tensor.name, 0..tensor.shape[0])
}

fn all_values(folder: &Path) -> Vec<Vec<f32>> {
    let (config, weights) = open(folder).unwrap();
    config.tensors().iter().map(|tensor| whole(&weights, tensor).unwrap()).collect()
}

fn export(model: &str, export: &Export) -> Result<()> {
    let (config, weights) = open(&fixtures::path(model))?;
    export.write(
        &config,
        &mut |tensor| whole(&weights, tensor),
        weights.carried()?.as_deref(),
        |_| Ok(()),
    )
}

fn stored(folder: &Path) -> Stored {
    let mut all = Stored::new();
    for name in names_in(folder).iter().filter(|name| name.ends_with(".safetensors")) {
        let bytes = fs::read(folder.join(name)).unwrap();
        let owned = |view: TensorView| (view.dtype(), view.shape().to_vec(), view.data().to_vec());
        let tensors = SafeTensors::deserialize(&bytes).unwrap().tensors();
        all.extend(tensors.into_iter().map(|(name, view)| (name, owned(view))));
    }
    all
}

/// A copy of a fixture whose stored tensors are changed.
fn altered(model: &str, change: impl FnOnce(&mut Stored)) -> TempDir {
    let (source, folder) = (fixtures::path(model), tempdir().unwrap());
    fs::copy(source.join("config.json"), folder.path().join("config.json")).unwrap();
    let mut tensors = stored(&source);
    change(&mut tensors);
    let views = tensors.iter().map(|(name, (dtype, shape, bytes))| {
        (name, TensorView::new(*dtype, shape.clone(), bytes).unwrap())
    });
    safetensors::serialize_to_file(views, None, &folder.path().join("model.safetensors")).unwrap();
    folder
}

fn names_in(folder: &Path) -> Vec<String> {
    let entries = fs::read_dir(folder).unwrap();
    let mut names: Vec<_> =
        entries.map(|e| e.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

#[test]
fn an_export_holds_the_tensors_that_transformers_saved() {
    for model in MODELS {
        let folder = tempdir().unwrap();
        export(model, &Export::new(folder.path(), FloatType::Bf16, Existing::Refuse)).unwrap();
        let (mut found, mut saved) = (stored(folder.path()), stored(&fixtures::path(model)));
        // That one was saved with its experts stacked, and an export has each apart.
        if model == "qwen3_5_moe" {
            assert!(
                found.keys().any(|name| name.ends_with("layers.1.mlp.experts.5.up_proj.weight"))
            );
            [&mut found, &mut saved]
                .into_iter()
                .for_each(|it| it.retain(|name, _| !name.contains(".experts.")));
        }
        assert!(found == saved, "{model}");
    }
}

#[test]
fn shards_in_other_float_types_read_back() {
    for (model, float_type) in [("gpt2", FloatType::F32), ("qwen2", FloatType::F16)] {
        let folder = tempdir().unwrap();
        let whole = Export::new(folder.path(), float_type, Existing::Refuse);
        export(model, &Export { shard_bytes: 4000, ..whole }).unwrap();
        assert!(names_in(folder.path()).len() > 6);
        let mut expected = all_values(&fixtures::path(model));
        if float_type == FloatType::F16 {
            expected.iter_mut().flatten().for_each(|x| *x = half::f16::from_f32(*x).to_f32());
        }
        assert_eq!(all_values(folder.path()), expected);
    }
}

#[test]
fn any_rows_are_those_of_the_whole_tensor() {
    for model in ["gpt2", "llama-biased"] {
        let (config, weights) = open(&fixtures::path(model)).unwrap();
        for tensor in config.tensors() {
            let (all, rows, columns) =
                (whole(&weights, tensor).unwrap(), tensor.shape[0], tensor.columns());
            for range in [0..0, 1..rows / 2 + 3, rows / 2 + 1..rows - 1, rows - 1..rows] {
                let part = weights.read(&tensor.name, range.clone()).unwrap();
                assert_eq!(
                    part,
                    all[range.start * columns..range.end * columns],
                    "{}",
                    tensor.name
                );
            }
            assert!(weights.read(&tensor.name, 0..rows + 1).is_err());
        }
    }
}

#[test]
fn eight_and_sixty_four_bit_floats_are_decoded() {
    let f64_bytes = [-448f64, 0.5].map(f64::to_le_bytes).concat();
    for (dtype, pair, expected) in [
        (Dtype::F8_E4M3, vec![0xfe, 0x01], [-448.0, 1.0 / 512.0]),
        (Dtype::F8_E5M2, vec![0xfb, 0x3c], [-57_344.0, 1.0]),
        (Dtype::F64, f64_bytes, [-448.0, 0.5]),
    ] {
        let folder = altered("mistral", |tensors| {
            tensors.insert("model.norm.weight".into(), (dtype, vec![16], pair.repeat(8)));
        });
        assert_eq!(
            open(folder.path()).unwrap().1.read("final_norm.weight", 2..4).unwrap(),
            expected
        );
    }
}

#[test]
fn names_as_other_tools_save_them_are_understood() {
    fn rename(tensors: &mut Stored, new: fn(&str) -> String) {
        *tensors = tensors.iter().map(|(name, tensor)| (new(name), tensor.clone())).collect();
    }
    let changes: [fn(&mut Stored); 6] = [
        |tensors| rename(tensors, |name| format!("module._orig_mod.{name}")),
        |tensors| rename(tensors, |name| format!("base_model.model.{name}")),
        |tensors| {
            rename(tensors, |name| {
                name.replace(".mlp", "._checkpoint_wrapped_module._orig_mod.mlp")
            })
        },
        |tensors| {
            rename(tensors, |name| name.replace("transformer.", ""));
            tensors.insert("h.0.attn.bias".into(), (Dtype::U8, vec![1], vec![1]));
        },
        |tensors| {
            drop(tensors.insert("lm_head.weight".into(), tensors["transformer.wte.weight"].clone()))
        },
        |tensors| {
            let embedding = tensors.remove("transformer.wte.weight").unwrap();
            tensors.insert("lm_head.weight".into(), embedding);
        },
    ];
    for change in changes {
        assert_eq!(all_values(altered("gpt2", change).path()), all_values(&fixtures::path("gpt2")));
    }
}

#[test]
fn weights_that_do_not_fit_the_config_are_refused() {
    let missing = altered("qwen3", |tensors| drop(tensors.remove("model.norm.weight")));
    assert_refused(open(missing.path()), &["model.norm.weight is missing"]);
    let wrapped = altered("qwen3", |tensors| {
        *tensors =
            tensors.iter().map(|(name, it)| (format!("student.{name}"), it.clone())).collect();
    });
    assert_refused(open(wrapped.path()), &["names like student.model.embed_tokens.weight"]);
    for (name, dtype, shape, part) in [
        ("model.norm.weight", Dtype::BF16, vec![17], "is [17], and should be [16]"),
        ("model.norm.weight", Dtype::I16, vec![16], "holds I16"),
        (
            "model.layers.0.mlp.up_proj.bias",
            Dtype::BF16,
            vec![20],
            "no place for model.layers.0.mlp.up_proj.bias",
        ),
        (
            "model.layers.4.input_layernorm.weight",
            Dtype::BF16,
            vec![16],
            "no place for model.layers.4",
        ),
        ("lm_head.weight", Dtype::BF16, vec![37, 16], "set tie_word_embeddings to false"),
    ] {
        let bytes = vec![0; 2 * shape.iter().product::<usize>()];
        let folder =
            altered("qwen3", |tensors| drop(tensors.insert(name.into(), (dtype, shape, bytes))));
        assert_refused(open(folder.path()), &[part]);
    }
}

#[test]
fn missing_experts_are_named_as_the_files_name_the_others() {
    for (model, name) in [
        ("qwen3_5_moe", "model.language_model.layers.0.mlp.experts.gate_up_proj"),
        ("qwen3_5_moe", "model.language_model.layers.1.mlp.experts.down_proj"),
        ("olmoe", "model.layers.0.mlp.experts.0.down_proj.weight"),
        ("granitemoe", "model.layers.0.block_sparse_moe.input_linear.weight"),
    ] {
        let folder = altered(model, |tensors| drop(tensors.remove(name).unwrap()));
        assert_refused(open(folder.path()), &[&format!("{name} is missing")]);
    }
}

#[test]
fn damaged_files_pickles_and_escaping_shards_are_refused() {
    let folder = altered("qwen3", |_| {});
    let file = folder.path().join("model.safetensors");
    let bytes = fs::read(&file).unwrap();
    for (content, part) in [
        (&bytes[..0], "cut off"),
        (&bytes[..100], "cut off"),
        (&bytes[..bytes.len() - 1], "cut off"),
        (b"PK\x03\x04 and an archive", "pickle"),
        (b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
    ] {
        fs::write(&file, content).unwrap();
        assert_refused(open(folder.path()), &["model.safetensors", part]);
    }
    fs::rename(&file, folder.path().join("pytorch_model.bin")).unwrap();
    assert_refused(open(folder.path()), &["pytorch_model.bin", "never loads a pickle"]);
    let elsewhere = fixtures::path("qwen3/model.safetensors");
    for shard in ["../model.safetensors", "a/../../b", elsewhere.to_str().unwrap()] {
        let index = json!({"weight_map": {"model.norm.weight": shard}}).to_string();
        fs::write(folder.path().join("model.safetensors.index.json"), index).unwrap();
        assert_refused(open(folder.path()), &["index.json", shard, "not inside"]);
    }
}

#[test]
fn only_our_own_model_is_replaced_and_added_files_stay() {
    let parent = tempdir().unwrap();
    let target = Export::new(parent.path().join("model"), FloatType::F32, Existing::ReplaceOwn);
    export("gpt2", &Export { shard_bytes: 4000, ..target.clone() }).unwrap();
    fs::write(target.folder.join("README.md"), "mine").unwrap();
    assert_refused(
        export("qwen2", &Export { existing: Existing::Refuse, ..target.clone() }),
        &["other files"],
    );
    export("qwen2", &target).unwrap();
    assert_eq!(names_in(parent.path()), ["model"]);
    let files = ["README.md", "config.json", "generation_config.json", "model.safetensors"];
    assert_eq!(names_in(&target.folder), files);
    assert_eq!(all_values(&target.folder), all_values(&fixtures::path("qwen2")));

    let foreign = altered("mistral", |_| {});
    assert_refused(
        export("qwen2", &Export { folder: foreign.path().into(), ..target }),
        &["other files"],
    );
    assert_eq!(all_values(foreign.path()), all_values(&fixtures::path("mistral")));
}

#[test]
fn a_failed_export_leaves_the_old_model_and_nothing_else() {
    let parent = tempdir().unwrap();
    let target = Export::new(parent.path().join("model"), FloatType::F16, Existing::ReplaceOwn);
    export("gpt2", &target).unwrap();
    let (before, (config, weights)) = (all_values(&target.folder), open(&target.folder).unwrap());
    let too_large =
        target.write(&config, &mut |tensor| Ok(vec![1e5; tensor.elements()]), None, |_| Ok(()));
    assert_refused(too_large, &["embedding.weight", "beyond f16"]);
    let no_tokenizer = |_: &Path| Err(Error::input("no tokenizer"));
    assert_refused(
        target.write(&config, &mut |t| whole(&weights, t), None, no_tokenizer),
        &["tokenizer"],
    );
    assert_eq!(names_in(parent.path()), ["model"]);
    assert_eq!(all_values(&target.folder), before);
}
