//! Qwen3.5: most layers are gated DeltaNet. The others are Qwen3's attention with an output gate
//! and a partial rotation. Norms scale by `1 + weight`.

use paceline::nn::{DeltaNetConfig, NormKind};
use paceline_device::kernel::{ConvolutionInputs, DeltaHeads};
use paceline_files::keys::{Checked, require};
use paceline_model::{Architecture, Mixer};
use serde_json::json;

use super::layer_types::{self, LayerType};
use super::llama::{
    DEFAULTS, Defaults, MODULES, NAMES, add_head_norms, derived, read_attention_bias, read_shared,
};
use super::{Family, Modules, Names, Tower};
use crate::json::Keys;
use crate::{Json, rotary};

const PERIOD: &str = "full_attention_interval";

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
    ..derived("qwen3_5_text", "Qwen3_5ForCausalLM", read)
};

pub(super) static QWEN3_5_TEXT: Family = TEXT;

pub(super) static QWEN3_5: Family = Family {
    model_type: "qwen3_5",
    class: "Qwen3_5ForConditionalGeneration",
    tower: Some(Tower { text: &QWEN3_5_TEXT, stored_prefixes: ["model.language_model.", ""] }),
    ..TEXT
};

/// The family came after transformers 4, so its readers know only the newer spelling.
fn respell(config: &mut Json) {
    config.insert("rope_parameters".into(), rotary::as_parameters(config).into());
    config.retain(|key, _| key != "rope_theta" && key != "rope_scaling");
}

fn read(keys: &mut Keys) -> Checked<Architecture> {
    keys.only("attn_output_gate", json!(true))?;
    if keys.inspect("output_gate_type").is_some_and(|kind| kind != "silu") {
        keys.only("output_gate_type", json!("swish"))?;
    }
    let defaults = Defaults {
        vocabulary: 248_320,
        ffn: 12_288,
        heads: 16,
        kv_heads: Some(4),
        head_dim: Some(256),
        max_positions: 32_768,
        rotary: rotary::Defaults { share: Some(0.25), ..DEFAULTS.rotary },
        ..DEFAULTS
    };
    let mut model =
        Architecture { norm: NormKind::ZeroCenteredRms, ..read_shared(keys, &defaults)? };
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
