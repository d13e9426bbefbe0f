//! Rotary positions: their keys in both of transformers' spellings.

use paceline_files::keys::{Checked, Problem, require};
use paceline_model::{Rotary, RotaryScaling};
use serde_json::{Value, json};

use crate::Json;
use crate::json::Keys;

const ORIGINAL: &str = "original_max_position_embeddings";
const SHARE: &str = "partial_rotary_factor";
/// The base of the sliding layers, in the families where it differs.
pub(crate) const LOCAL_THETA: &str = "rope_local_base_freq";

/// How images are rotated. It does nothing to a text, and is only carried.
const IMAGE_KEYS: [&str; 2] = ["mrope_section", "mrope_interleaved"];

/// The keys that `rope_scaling` may hold, besides those that [`to_top_level`] moves.
pub(crate) const SCALING_KEYS: [&str; 15] = [
    "rope_type",
    "factor",
    "low_freq_factor",
    "high_freq_factor",
    ORIGINAL,
    "attention_factor",
    "beta_fast",
    "beta_slow",
    "mscale",
    "mscale_all_dim",
    "truncate",
    "short_factor",
    "long_factor",
    IMAGE_KEYS[0],
    IMAGE_KEYS[1],
];

/// A family's values for the keys that are absent.
#[derive(Clone, Copy)]
pub(crate) struct Defaults {
    pub theta: f64,
    /// The rotated share of a head, if the family can rotate a part.
    pub share: Option<f64>,
    /// The length before any stretch, if the family has that key outside `rope_scaling`.
    pub original_positions: Option<usize>,
}

impl Defaults {
    pub const fn with_theta(theta: f64) -> Self {
        Self { theta, share: None, original_positions: None }
    }
}

/// Reads the keys as [`to_top_level`] leaves them.
pub(crate) fn read(
    keys: &mut Keys,
    defaults: Defaults,
    [head_dim, max_positions]: [usize; 2],
) -> Checked<Rotary> {
    let share = match defaults.share {
        Some(absent) => keys.positive(SHARE, absent)?,
        None => keys.only(SHARE, json!(1.0)).map(|()| 1.0)?,
    };
    keys.only("rope_interleaved", json!(false))?;
    require!(keys.inspect("rope_parameters").is_none(), "rope_parameters", "expected a table");
    let theta = keys.positive("rope_theta", defaults.theta)?;
    let mut rotary = Rotary { theta, scaling: RotaryScaling::None, share };
    let width = rotary.width(head_dim);
    require!(
        width.is_multiple_of(2) && (2..=head_dim).contains(&width),
        SHARE,
        "{share} of a head of {head_dim} is {width} elements, and must be one or more of its pairs"
    );

    let original_positions = match defaults.original_positions {
        Some(absent) => Some(json!(keys.size(ORIGINAL, absent)?)),
        None => keys.inspect(ORIGINAL).cloned(),
    };
    let mut table = keys.get::<Option<Json>>("rope_scaling", None)?.unwrap_or_default();
    table.extend(original_positions.map(|positions| (ORIGINAL.to_owned(), positions)));
    let mut scaling_keys = Keys::new(&table);
    rotary.scaling = read_scaling(&mut scaling_keys, width / 2, max_positions)
        .map_err(|problem| problem.inside("rope_scaling"))?;
    let is_yarn = matches!(rotary.scaling, RotaryScaling::Yarn { .. });
    require!(!is_yarn || theta > 1.0, "rope_theta", "must be above 1 for YaRN, but is {theta}");
    let mut stated = scaling_keys.resolved;
    stated.extend(IMAGE_KEYS.iter().filter_map(|&key| Some((key.into(), table.get(key)?.clone()))));
    keys.record("rope_scaling", (stated.len() > 1).then_some(stated));
    Ok(rotary)
}

fn read_scaling(keys: &mut Keys, pairs: usize, max_positions: usize) -> Checked<RotaryScaling> {
    const KINDS: &str = "\"default\", \"linear\", \"llama3\", \"yarn\" and \"longrope\"";
    let needs_type = ["factor", "long_factor", "full_attention", "sliding_attention"];
    if keys.inspect("rope_type").is_none() {
        let plain = needs_type.into_iter().all(|key| keys.inspect(key).is_none());
        require!(plain, "rope_type", "is missing; the types are {KINDS}, for all layers");
    }
    let kind = keys.get("rope_type", "default".to_owned())?;
    let mut factor = |key| {
        require!(keys.inspect(key).is_some(), key, "is missing, and {kind} scaling needs it");
        keys.positive(key, 1.0)
    };
    match kind.as_str() {
        "default" => Ok(RotaryScaling::None),
        "linear" => Ok(RotaryScaling::Linear(factor("factor")?)),
        "llama3" => {
            let (low, high) = (factor("low_freq_factor")?, factor("high_freq_factor")?);
            require!(high > low, "high_freq_factor", "{high} must be above the low one, {low}");
            let factor = factor("factor")?;
            let original_positions = keys.size(ORIGINAL, max_positions)?;
            Ok(RotaryScaling::Llama3 { factor, low, high, original_positions })
        }
        "yarn" => read_yarn(keys, max_positions),
        "longrope" => read_long_rope(keys, pairs, max_positions),
        _ => Err(Problem::new("rope_type", format!("\"{kind}\" is not supported; {KINDS} are"))),
    }
}

/// The length before the stretch, and the stretch.
fn read_stretch(keys: &mut Keys, max_positions: usize) -> Checked<(usize, f64)> {
    let original = keys.size(ORIGINAL, max_positions)?;
    Ok((original, keys.stated_number("factor")?.unwrap_or(max_positions as f64 / original as f64)))
}

fn read_yarn(keys: &mut Keys, max_positions: usize) -> Checked<RotaryScaling> {
    let (original_positions, factor) = read_stretch(keys, max_positions)?;
    keys.record("factor", factor);
    // transformers takes a zero in these for no value.
    let mut unless_zero = |key| match keys.inspect(key).and_then(Value::as_f64) {
        Some(0.0) => Ok(None),
        _ => keys.stated_number(key),
    };
    let (beta_fast, beta_slow) =
        (unless_zero("beta_fast")?.unwrap_or(32.0), unless_zero("beta_slow")?.unwrap_or(1.0));
    require!(beta_fast >= beta_slow, "beta_fast", "{beta_fast} is below beta_slow, {beta_slow}");
    let gain = |weight: f64| 0.1 * weight * factor.max(1.0).ln() + 1.0;
    let usual = match unless_zero("mscale")?.zip(unless_zero("mscale_all_dim")?) {
        Some((above, below)) => gain(above) / gain(below),
        None => gain(1.0),
    };
    let amplitude = keys.stated_number("attention_factor")?.unwrap_or(usual);
    let truncate = keys.inspect("truncate").is_none() || keys.get("truncate", true)?;
    Ok(RotaryScaling::Yarn {
        factor,
        beta_fast,
        beta_slow,
        truncate,
        original_positions,
        amplitude,
    })
}

fn read_long_rope(keys: &mut Keys, pairs: usize, max_positions: usize) -> Checked<RotaryScaling> {
    let mut divisors = |key| {
        let all: Vec<f64> = keys.get(key, Vec::new())?;
        require!(all.len() == pairs, key, "has {} numbers for {pairs} rotated pairs", all.len());
        require!(
            all.iter().all(|&it| it > 0.0 && (it as f32).is_normal()),
            key,
            "must all be above 0"
        );
        Ok(all)
    };
    let (short, long) = (divisors("short_factor")?, divisors("long_factor")?);
    let (original_positions, factor) = read_stretch(keys, max_positions)?;
    require!(original_positions > 1, ORIGINAL, "must be above 1");
    let usual = (1.0 + factor.max(1.0).ln() / (original_positions as f64).ln()).sqrt();
    let amplitude = keys.stated_number("attention_factor")?.unwrap_or(usual);
    Ok(RotaryScaling::LongRope { short, long, original_positions, amplitude })
}

/// Completes a new `rope_scaling` in `overrides` from the model's `file`. Images stay rotated as they
/// were. YaRN and LongRoPE stretch from the model's own length, and not from its new one.
pub(crate) fn complete_override(file: &Json, overrides: &mut Json) {
    let Some(Value::Object(scaling)) = overrides.get_mut("rope_scaling") else { return };
    let own = |key: &str| file.get("rope_scaling")?.get(key);
    let stretches = scaling.get("rope_type").is_some_and(|it| it == "yarn" || it == "longrope");
    let length = own(ORIGINAL).or(file.get("max_position_embeddings")).filter(|_| stretches);
    for (key, value) in
        IMAGE_KEYS.map(|key| (key, own(key))).into_iter().chain([(ORIGINAL, length)])
    {
        value.into_iter().for_each(|value| _ = scaling.entry(key).or_insert(value.clone()));
    }
}

/// Rewrites transformers 5's `rope_parameters` as the `rope_theta` and `rope_scaling` of version 4.
/// Both versions read those, while version 4 would silently take a theta of 10,000 otherwise.
pub(crate) fn to_top_level(config: &mut Json) {
    if config.get("rope_parameters").is_some_and(Value::is_object) {
        let parameters = config.shift_remove("rope_parameters").unwrap_or_default();
        // With both present, transformers 5 lets `rope_scaling` win.
        let scaling = config.get("rope_scaling").and_then(Value::as_object);
        if scaling.is_none_or(Json::is_empty) {
            config.insert("rope_scaling".into(), parameters);
        }
    }
    let Some(Value::Object(scaling)) = config.get_mut("rope_scaling") else { return };
    if let Some(kind) = scaling.shift_remove("type") {
        scaling.entry("rope_type").or_insert(kind);
    }
    let moved = ["rope_theta", SHARE].map(|key| Some((key.into(), scaling.shift_remove(key)?)));
    config.extend(moved.into_iter().flatten());
}

/// The other way: `rope_theta` and `rope_scaling` as one of transformers 5's `rope_parameters`.
pub(crate) fn as_parameters(config: &Json) -> Json {
    let mut parameters = Json::from_iter([("rope_type".into(), json!("default"))]);
    parameters
        .extend(config.get("rope_scaling").and_then(Value::as_object).cloned().unwrap_or_default());
    for key in ["rope_theta", SHARE] {
        parameters.extend(config.get(key).map(|value| (key.into(), value.clone())));
    }
    parameters
}

/// [`to_top_level`] for a family whose sliding layers have parameters of their own. Their base
/// becomes [`LOCAL_THETA`], and any scaling of theirs is set aside for [`read_local`] to refuse.
pub(crate) fn by_layer_type_to_top_level(config: &mut Json) {
    let take = |config: &mut Json, kind: &str| {
        config.get_mut("rope_parameters")?.as_object_mut()?.shift_remove(kind)?.as_object().cloned()
    };
    let (full, sliding) = (take(config, "full_attention"), take(config, "sliding_attention"));
    if let Some(mut full) = full {
        full.extend(
            config.get("rope_scaling").and_then(Value::as_object).cloned().unwrap_or_default(),
        );
        config.insert("rope_scaling".into(), full.into());
    }
    to_top_level(config);
    let Some(mut sliding) = sliding else { return };
    config.extend(sliding.shift_remove("rope_theta").map(|theta| (LOCAL_THETA.into(), theta)));
    if sliding.values().any(|value| value != "default") {
        config.insert("sliding_rope_parameters".into(), sliding.into());
    }
}

/// The rotary positions of the sliding layers, as [`by_layer_type_to_top_level`] leaves their keys.
pub(crate) fn read_local(keys: &mut Keys, full: &Rotary, absent_theta: f64) -> Checked<Rotary> {
    require!(
        keys.inspect("sliding_rope_parameters").is_none(),
        "rope_parameters.sliding_attention",
        "only the layers with full attention can be scaled"
    );
    // transformers overlooks these two in such a family.
    require!(keys.inspect(ORIGINAL).is_none(), ORIGINAL, "belongs inside rope_scaling");
    let is_truncated = !matches!(full.scaling, RotaryScaling::Yarn { truncate: false, .. });
    require!(is_truncated, "rope_scaling.truncate", "false is not supported in this family");
    let theta = keys.positive(LOCAL_THETA, absent_theta)?;
    Ok(Rotary { theta, scaling: RotaryScaling::None, share: 1.0 })
}
