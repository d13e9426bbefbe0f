//! Reads the folder of a PEFT adapter, and refuses one that computes more than plain LoRA.

use std::path::{Path, PathBuf};

use fancy_regex::Regex;
use paceline_files::json::read_object;
use paceline_files::keys::{Checked, Problem, parse, require};
use paceline_files::{Error, Result};
use serde_json::{Value, json};

use crate::json::Keys;
use crate::targets::{ALL_LINEAR, names};
use crate::weights::{ADAPTER_MISMATCH, MERGING, NO_PICKLES, ONE_EXPERT};
use crate::{
    ADAPTER_CONFIG_FILE, ADAPTER_WEIGHTS_FILE, BaseName, GENERATION_FILE, Json, LoraConfig,
    ModelConfig, Weights,
};

/// Keys that change nothing once an adapter is trained, or only beside another that is refused.
/// Any key that is neither here nor read must be off, so that PEFT's later options are refused too.
const INERT_KEYS: [&str; 17] = [
    "astra_config",
    "auto_mapping",
    "corda_config",
    "ensure_weight_tying",
    "eva_config",
    // PEFT takes it from the layer's type, whatever the key says.
    "fan_in_fan_out",
    "inference_mode",
    "layers_pattern",
    "loftq_config",
    "lora_dropout",
    "lora_ga_config",
    "megatron_core",
    "peft_version",
    "qalora_group_size",
    "runtime_config",
    "transformers_version",
    "unsloth_fixed",
];
/// The values of `init_lora_weights` that leave the base model's weights as they are.
const PLAIN_STARTS: [&str; 4] = ["gaussian", "eva", "orthogonal", "nora"];

/// A folder with a LoRA adapter, as PEFT saves it.
pub struct Adapter {
    folder: PathBuf,
    /// Without its targets, which depend on the model.
    lora: LoraConfig,
    targets: Modules,
    excluded: Modules,
    /// The endings of the experts' parameters that it adapts.
    parameters: Vec<String>,
    /// The layers to which a list of targets applies. Empty means all.
    layers: Vec<usize>,
    base: Option<String>,
    revision: Option<String>,
}

/// Some of a model's modules, in one of PEFT's three ways.
enum Modules {
    AllLinear,
    Endings(Vec<String>),
    /// It must match a whole path.
    Expression(Box<Regex>),
}

impl Adapter {
    /// Whether `folder` has an adapter's config.
    fn is_in(folder: &Path) -> bool {
        folder.join(ADAPTER_CONFIG_FILE).exists()
    }

    /// Reads the config of the adapter in `folder`.
    pub fn open(folder: &Path) -> Result<Self> {
        if !Self::is_in(folder) {
            let inner = folder.join("adapter");
            let advice = match Self::is_in(&inner) {
                true => format!("did you mean {}?", inner.display()),
                false => "name the folder of a PEFT adapter".to_owned(),
            };
            let cause = format!("there is no {ADAPTER_CONFIG_FILE} in it; {advice}");
            return Err(Error::reading(folder, cause));
        }
        let path = folder.join(ADAPTER_CONFIG_FILE);
        Self::read(folder, &read_object(&path)?)
            .map_err(|Problem { key, message }| Error::reading(&path, format!("{key}: {message}")))
    }

    fn read(folder: &Path, json: &Json) -> Checked<Self> {
        let keys = &mut Keys::new(json);
        let unsupported = |it: Problem| Problem::new(it.key, format!("{}. {MERGING}", it.message));
        keys.only("peft_type", json!("LORA")).map_err(unsupported)?;
        keys.only("task_type", json!("CAUSAL_LM"))?;
        keys.only("bias", json!("none")).map_err(unsupported)?;
        if let Some(start) = keys.inspect("init_lora_weights").and_then(Value::as_str) {
            require!(
                PLAIN_STARTS.contains(&start.to_lowercase().as_str()),
                "init_lora_weights",
                "{start:?} also changes the base model's weights, which is not supported. {MERGING}"
            );
        }
        let lora = LoraConfig {
            rank: keys.get("r", 8)?,
            alpha: keys.get("lora_alpha", 8.0)?,
            rank_stabilized: keys.get("use_rslora", None)?.unwrap_or(false),
            dropout: 0.0,
            targets: Vec::new(),
        };
        lora.check(["r", "lora_alpha", "lora_dropout"])?;
        let layers = match keys.inspect("layers_to_transform") {
            None => Vec::new(),
            Some(list @ Value::Array(_)) => parse("layers_to_transform", list)?,
            Some(layer) => vec![parse("layers_to_transform", layer)?],
        };
        let parameters: Vec<String> = keys.get("target_parameters", None)?.unwrap_or_default();
        require!(
            json.get("target_modules").is_some_and(|it| !is_off(it)) || !parameters.is_empty(),
            "target_modules",
            "names no module. {MERGING}"
        );
        let adapter = Self {
            folder: folder.to_owned(),
            lora,
            targets: Modules::read(keys, "target_modules")?,
            excluded: Modules::read(keys, "exclude_modules")?,
            parameters,
            layers,
            base: keys.get("base_model_name_or_path", None)?.filter(|it: &String| !it.is_empty()),
            revision: keys.get("revision", None)?,
        };
        let doubling = |pattern: &Value| pattern.get(".*\\.gate_up_proj").is_some();
        require!(
            !json.get("rank_pattern").is_some_and(doubling),
            "rank_pattern",
            "PEFT has doubled the rank of the experts' gates and ups, as it does when target_modules \
             names them, and Paceline has one rank for all adapters. {MERGING}; or make the adapter \
             with target_parameters = [\"gate_up_proj\", \"down_proj\"]"
        );
        for (key, value) in json {
            let is_read = keys.resolved.contains_key(key) || keys.inspected.contains(&key.as_str());
            require!(
                is_read || INERT_KEYS.contains(&key.as_str()) || is_off(value),
                key,
                "{value} is not supported; Paceline computes plain LoRA and rsLoRA. {MERGING}. If \
                 the key changes nothing that the adapter computes, remove it"
            );
        }
        Ok(adapter)
    }

    /// Where it is.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// The model that it says it was trained on.
    pub fn base(&self) -> BaseName<'_> {
        BaseName { name: self.base.as_deref(), revision: self.revision.as_deref() }
    }

    /// The generation config that lies beside it, if there is one.
    pub fn generation(&self) -> Result<Option<Json>> {
        let path = self.folder.join(GENERATION_FILE);
        path.exists().then(|| read_object(&path)).transpose()
    }

    /// Its rank and scale, and the matrices of `config` that it adapts. It has no dropout.
    pub fn lora(&self, config: &ModelConfig) -> Result<LoraConfig> {
        let path = &self.folder.join(ADAPTER_CONFIG_FILE);
        let is_adapted = |module: &str, layer: Option<usize>| {
            let is_in_layers = match &self.targets {
                Modules::Endings(endings) if !endings.iter().any(|it| it == module) => {
                    self.layers.is_empty() || layer.is_some_and(|it| self.layers.contains(&it))
                }
                Modules::AllLinear => layer.is_some(),
                _ => true,
            };
            let has =
                |modules: &Modules| modules.has(module).map_err(|it| Error::reading(path, it));
            Ok::<_, Error>(is_in_layers && has(&self.targets)? && !has(&self.excluded)?)
        };
        for table in config.tables() {
            if is_adapted(&table, None)? {
                let cause = format!(
                    "target_modules: {table} is outside the blocks, and only their matrices take \
                     adapters. {MERGING}"
                );
                return Err(Error::reading(path, cause));
            }
        }
        let (matrices, mut adapted) = (config.matrices(), Vec::new());
        for matrix in &matrices {
            let is_meant = match matrix.weight.place() {
                place if place.is_stack() => {
                    self.parameters.iter().any(|it| names(it, &matrix.path))
                }
                place => is_adapted(&matrix.path, place.layer)?,
            };
            adapted.extend(is_meant.then_some(matrix.path.as_str()));
        }
        let stacks = || matrices.iter().filter(|it| it.weight.place().is_stack());
        if let Some(other) =
            self.parameters.iter().find(|it| !stacks().any(|stack| names(it, &stack.path)))
        {
            let cause = format!(
                "target_parameters: {other:?} names no matrices of experts, and other parameters are not supported. {MERGING}"
            );
            return Err(Error::reading(path, cause));
        }
        let mut expert_paths = stacks().flat_map(|stack| stack.paths_of_first_expert());
        if adapted.is_empty() && expert_paths.any(|it| self.targets.has(&it) == Ok(true)) {
            return Err(Error::reading(
                path,
                format!("target_modules: each {ONE_EXPERT}. {MERGING}"),
            ));
        }
        if adapted.is_empty() {
            let fault = format!("target_modules names no matrix of this {}", config.model_type());
            return Err(ADAPTER_MISMATCH.at(path, fault + " model"));
        }
        Ok(LoraConfig { targets: config.shortest_targets(&adapted), ..self.lora.clone() })
    }

    /// Maps its weights, and checks them against a `config` that is tuned with its [`Self::lora`].
    pub fn weights(&self, config: &ModelConfig) -> Result<Weights> {
        let (file, pickle) = (self.folder.join(ADAPTER_WEIGHTS_FILE), "adapter_model.bin");
        if !file.exists() && self.folder.join(pickle).exists() {
            let advice = NO_PICKLES.replace("transformers", "PEFT");
            let cause = format!("it has {pickle}, and no {ADAPTER_WEIGHTS_FILE}. {advice}");
            return Err(Error::reading(&self.folder, cause));
        }
        Weights::of_adapters(&file, config)
    }
}

impl Modules {
    fn read(keys: &mut Keys<'_>, key: &'static str) -> Checked<Self> {
        match keys.inspect(key) {
            None => Ok(Self::Endings(Vec::new())),
            Some(Value::String(text)) if text.eq_ignore_ascii_case(ALL_LINEAR) => {
                Ok(Self::AllLinear)
            }
            Some(Value::String(text)) => match Regex::new(&format!("^(?:{text})$")) {
                Ok(expression) => Ok(Self::Expression(Box::new(expression))),
                Err(cause) => Err(Problem::new(key, format!("is no regular expression: {cause}"))),
            },
            Some(list) => parse(key, list).map(Self::Endings),
        }
    }

    fn has(&self, path: &str) -> Result<bool, String> {
        match self {
            Self::AllLinear => Ok(true),
            Self::Endings(endings) => Ok(endings.iter().any(|ending| names(ending, path))),
            Self::Expression(expression) => expression.is_match(path).map_err(|cause| {
                format!("a regular expression fails on {path} ({cause}); list the modules instead")
            }),
        }
    }
}

/// Whether an option has the value that PEFT writes for one that is not used.
fn is_off(value: &Value) -> bool {
    [json!(null), json!(false), json!({}), json!([])].contains(value)
}
