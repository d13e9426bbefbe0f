//! Qwen3.5: most layers are gated DeltaNet. The others are Qwen3's attention with an output gate
//! and a partial rotation. Norms scale by `1 + weight`. The models with experts have a gated shared one.

use paceline::nn::{DeltaNetConfig, NormKind};
use paceline_device::kernel::{ConvolutionInputs, DeltaHeads};
use paceline_files::keys::{Checked, require};
use paceline_model::{Architecture, Mixer};
use serde_json::json;

use super::experts::{self, COUNT, EXPERT_NAMES, EXPERTS, ExpertDefaults};
use super::layer_types::{self, LayerType};
use super::llama::{
    self, Defaults, MODULES, NAMES, add_head_norms, derived, read_attention_bias, read_shared,
};
use super::{Family, Modules, Names, Tower};
use crate::json::Keys;
use crate::{Json, rotary};

const PERIOD: &str = "full_attention_interval";
const STORED_PREFIXES: [&str; 2] = ["model.language_model.", ""];

const DELTA_NET: Modules = &[
    ("delta_norm", &["input_layernorm"]),
    ("delta", &["linear_attn"]),
    ("delta.qkv", &["linear_attn.in_proj_qkv"]),
    ("delta.gates", &["linear_attn.in_proj_b", "linear_attn.in_proj_a"]),
    ("delta.output_gate", &["linear_attn.in_proj_z"]),
    ("delta.convolution", &["linear_attn.conv1d"]),
    ("delta.norm", &["linear_attn.norm"]),
    ("delta.out", &["linear_attn.out_proj"]),
];

const TEXT: Family = Family {
    respell,
    lists: &[(layer_types::KEY, &[PERIOD])],
    names: &Names { modules: &[DELTA_NET, MODULES], ..NAMES },
    foreign: &["visual.", "mtp."],
    ..derived("qwen3_5_text", "Qwen3_5ForCausalLM", |keys| read(keys, &DEFAULTS))
};

pub(super) static QWEN3_5_TEXT: Family = TEXT;

pub(super) static QWEN3_5: Family = Family {
    model_type: "qwen3_5",
    class: "Qwen3_5ForConditionalGeneration",
    tower: Some(Tower { text: &QWEN3_5_TEXT, stored_prefixes: STORED_PREFIXES }),
    ..TEXT
};

const MOE_TEXT: Family = Family {
    model_type: "qwen3_5_moe_text",
    class: "Qwen3_5MoeForCausalLM",
    read: read_with_experts,
    names: &Names { modules: &[DELTA_NET, EXPERTS, MODULES], ..EXPERT_NAMES },
    ..TEXT
};

pub(super) static QWEN3_5_MOE_TEXT: Family = MOE_TEXT;

pub(super) static QWEN3_5_MOE: Family = Family {
    model_type: "qwen3_5_moe",
    class: "Qwen3_5MoeForConditionalGeneration",
    tower: Some(Tower { text: &QWEN3_5_MOE_TEXT, stored_prefixes: STORED_PREFIXES }),
    ..MOE_TEXT
};

const DEFAULTS: Defaults = Defaults {
    vocabulary: 248_320,
    ffn: 12_288,
    heads: 16,
    kv_heads: Some(4),
    head_dim: Some(256),
    max_positions: 32_768,
    rotary: rotary::Defaults { share: Some(0.25), ..llama::DEFAULTS.rotary },
    ..llama::DEFAULTS
};

/// The family came after transformers 4, so its readers know only the newer spelling.
fn respell(config: &mut Json) {
    config.insert("rope_parameters".into(), rotary::as_parameters(config).into());
    config.retain(|key, _| key != "rope_theta" && key != "rope_scaling");
}

fn read_with_experts(keys: &mut Keys) -> Checked<Architecture> {
    let ffn_key = "moe_intermediate_size";
    let defaults =
        Defaults { hidden: 2048, layers: 40, kv_heads: Some(2), ffn: 512, ffn_key, ..DEFAULTS };
    let mut model = read(keys, &defaults)?;
    let defaults =
        ExpertDefaults { count_keys: COUNT, experts: 256, top_k: 8, balance_weight: 0.001 };
    let mut experts = experts::read(keys, &mut model, &defaults)?;
    experts.shared_width = Some(keys.size("shared_expert_intermediate_size", 512)?);
    experts.shared_gate = true;
    Ok(experts::in_all_layers(model, &experts))
}

fn read(keys: &mut Keys, defaults: &Defaults) -> Checked<Architecture> {
    keys.only("attn_output_gate", json!(true))?;
    if keys.inspect("output_gate_type").is_some_and(|kind| kind != "silu") {
        keys.only("output_gate_type", json!("swish"))?;
    }
    let mut model =
        Architecture { norm: NormKind::ZeroCenteredRms, ..read_shared(keys, defaults)? };
    read_attention_bias(keys, &mut model)?;
    add_head_norms(&mut model);
    model.attentions_mut().for_each(|attention| attention.output_gate = true);

    let delta = read_delta_net(keys, &model)?;
    let implied = LayerType::Linear.with_full_every(keys.size(PERIOD, 4)?, model.layers.len());
    let types = LayerType::Linear.read(keys, implied)?;
    keys.record(layer_types::KEY, &types);
    for (layer, _) in model.layers.iter_mut().zip(types).filter(|it| it.1 == LayerType::Linear) {
        (layer.mixer, layer.rotary) = (Mixer::Delta(delta.clone()), None);
    }
    Ok(model)
}

fn read_delta_net(keys: &mut Keys, model: &Architecture) -> Checked<DeltaNetConfig> {
    const KEY_HEADS: &str = "linear_num_key_heads";
    let (key_heads, heads) = (keys.size(KEY_HEADS, 16)?, keys.size("linear_num_value_heads", 32)?);
    require!(
        heads.is_multiple_of(key_heads),
        KEY_HEADS,
        "{key_heads} key heads do not divide the {heads} value heads"
    );
    let mut delta = DeltaNetConfig::new(model.hidden, heads);
    (delta.key_heads, delta.epsilon) = (key_heads, model.norm_epsilon);
    delta.value_dim = keys.size("linear_value_head_dim", 128)?;
    let mut at_most = |key, absent, most| {
        let size = keys.size(key, absent)?;
        require!(size <= most, key, "{size} is above the limit of {most}");
        Ok(size)
    };
    delta.key_dim = at_most("linear_key_head_dim", 128, DeltaHeads::MOST_KEY_DIM)?;
    delta.taps = at_most("linear_conv_kernel_dim", 4, ConvolutionInputs::MOST_TAPS)?;
    Ok(delta)
}
