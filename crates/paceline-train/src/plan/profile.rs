//! Device profiles: what a card holds, and how fast it computes and communicates.

use std::path::Path;

use serde::Deserialize;
use serde_json::Value;

use crate::hf::Json;
use crate::keys::{Checked, Problem, alternatives, field_names, parse, require};
use crate::run_file::{MOST_RANKS, document};
use crate::text::read_text;
use crate::{Error, Result};

const CARDS: [(&str, &str); 7] = [
    ("H100", include_str!("profiles/h100.toml")),
    ("H200", include_str!("profiles/h200.toml")),
    ("A100", include_str!("profiles/a100.toml")),
    ("B200", include_str!("profiles/b200.toml")),
    ("L40S", include_str!("profiles/l40s.toml")),
    ("RTX4090", include_str!("profiles/rtx4090.toml")),
    ("RTX5090", include_str!("profiles/rtx5090.toml")),
];

/// What a profile without a base may leave out, as those for release 0.1.0 do.
const DEFAULTS: [(&str, f64); 2] = [("host_gb_per_second", 22.0), ("host_gib", 60.0)];

/// Every rate and size of a profile lies within these, so that no time overflows.
pub(super) const AMOUNTS: std::ops::RangeInclusive<f64> = 1e-6..=1e9;

/// Whose workspace rules apply, and whether a node's ranks share one memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Kind {
    Gpu,
    Cpu,
}

/// Attention's rates at one head size, on long sequences.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct AttentionRates {
    pub head_dim: usize,
    pub forward_tflops: f64,
    pub backward_tflops: f64,
}

/// A profile file. `docs/planning.md` gives the meaning of each key.
#[derive(Clone, Debug, Deserialize)]
pub(super) struct Profile {
    pub name: String,
    pub source: String,
    pub kind: Kind,
    pub memory_gib: f64,
    pub context_mib: f64,
    pub memory_gb_per_second: f64,
    pub launch_microseconds: f64,
    pub f32_tflops: f64,
    pub bf16_tflops: f64,
    pub fp8_tflops: f64,
    pub tile: usize,
    pub tiles_per_wave: usize,
    pub ramp: f64,
    pub attention: Vec<AttentionRates>,
    pub host_gb_per_second: f64,
    pub host_gib: f64,
    pub cards_per_node: usize,
    pub link_gb_per_second: f64,
    pub link_microseconds: f64,
    pub network_gb_per_second: f64,
    pub network_microseconds: f64,
}

fn card(name: &str) -> Option<&'static str> {
    let name = name.replace([' ', '-', '_'], "");
    CARDS.iter().find(|(card, _)| card.eq_ignore_ascii_case(&name)).map(|(_, text)| *text)
}

fn card_names() -> String {
    alternatives(CARDS.map(|(name, _)| name))
}

impl Profile {
    /// The built-in card of this name, or else the file.
    pub fn open(name: &str) -> Result<Self> {
        let path = Path::new(name);
        match card(name) {
            Some(text) => Self::parse(path, text),
            None if path.exists() => Self::parse(path, &read_text(path)?),
            None => Err(Error::input(format!(
                "`{name}` is neither a known card nor a file; use {}, or the path of a profile",
                card_names()
            ))),
        }
    }

    /// The built-in card that a product such as `NVIDIA H100 80GB HBM3` is, if any.
    pub fn of_product(product: &str) -> Option<Self> {
        let product = product.replace("RTX ", "RTX");
        // These are slower than the cards that the profiles describe.
        let words = || product.split([' ', '-']);
        let is_other =
            words().any(|word| ["PCIe", "PCIE", "NVL", "MIG", "Laptop", "D"].contains(&word));
        Self::open(words().find(|word| !is_other && card(word).is_some())?).ok()
    }

    /// The proportions of any device of this kind.
    pub fn typical(kind: Kind) -> Result<Self> {
        match kind {
            Kind::Gpu => Self::open("H100"),
            Kind::Cpu => Self::parse(Path::new("CPU"), include_str!("profiles/cpu.toml")),
        }
    }

    /// Scales the arithmetic, attention included, so that a large product of the usual type runs
    /// at `tflops`.
    pub fn scale_to(&mut self, tflops: f64) {
        let factor = tflops / self.bf16_tflops;
        let products = [&mut self.f32_tflops, &mut self.bf16_tflops, &mut self.fp8_tflops];
        let attention = (self.attention.iter_mut())
            .flat_map(|rates| [&mut rates.forward_tflops, &mut rates.backward_tflops]);
        products.into_iter().chain(attention).for_each(|rate| *rate *= factor);
    }

    fn parse(path: &Path, text: &str) -> Result<Self> {
        let (mut keys, origins) = keys_with_base(path, text)?;
        DEFAULTS.into_iter().for_each(|(key, value)| _ = keys.entry(key).or_insert(value.into()));
        let read = || {
            let known = field_names::<Self>();
            if let Some(key) = keys.keys().find(|key| !known.contains(&key.as_str())) {
                return Err(Problem::unknown(key, known.iter().copied().chain(["base"])));
            }
            if let Some(key) = known.iter().find(|key| !keys.contains_key(**key)) {
                let message = "is missing; give it, or take what is missing from base = \"H100\"";
                return Err(Problem::new(*key, message));
            }
            let profile: Self = parse("", &Value::Object(keys)).map_err(|problem| {
                Problem::new(problem.key.trim_start_matches('.'), problem.message)
            })?;
            profile.check().map(|()| profile)
        };
        read().map_err(|problem| origins.blame(&problem))
    }

    fn check(&self) -> Checked {
        let needed = [
            ("memory_gib", self.memory_gib),
            ("memory_gb_per_second", self.memory_gb_per_second),
            ("f32_tflops", self.f32_tflops),
            ("bf16_tflops", self.bf16_tflops),
            ("host_gb_per_second", self.host_gb_per_second),
            ("host_gib", self.host_gib),
            ("link_gb_per_second", self.link_gb_per_second),
            ("network_gb_per_second", self.network_gb_per_second),
        ];
        let may_be_zero = [
            ("context_mib", self.context_mib),
            ("launch_microseconds", self.launch_microseconds),
            ("fp8_tflops", self.fp8_tflops),
            ("ramp", self.ramp),
            ("link_microseconds", self.link_microseconds),
            ("network_microseconds", self.network_microseconds),
        ];
        let attention = (self.attention.iter())
            .flat_map(|rates| [rates.forward_tflops, rates.backward_tflops])
            .map(|rate| ("attention", rate));
        let given = may_be_zero.into_iter().filter(|&(_, amount)| amount != 0.0);
        let (least, most) = (AMOUNTS.start(), AMOUNTS.end());
        for (key, amount) in needed.into_iter().chain(given).chain(attention) {
            require!(
                AMOUNTS.contains(&amount),
                key,
                "must be from {least} to {most}, but is {amount}"
            );
        }
        for (key, count) in [
            ("tile", self.tile),
            ("tiles_per_wave", self.tiles_per_wave),
            ("cards_per_node", self.cards_per_node),
        ] {
            require!(
                (1..=MOST_RANKS).contains(&count),
                key,
                "must be from 1 to {MOST_RANKS}, but is {count}"
            );
        }
        require!(
            !self.attention.is_empty()
                && self.attention.is_sorted_by(|a, b| a.head_dim < b.head_dim),
            "attention",
            "needs the rates of at least one head size, in rising order of head_dim"
        );
        Ok(())
    }
}

/// The keys of a profile's `text`, over those of the card that it names as its `base`.
fn keys_with_base(path: &Path, text: &str) -> Result<(Json, document::Origins)> {
    let (mut own, origins) = document::read(path, text, &[])?;
    own.entry("name").or_insert(path.file_stem().unwrap_or_default().to_string_lossy().into());
    own.entry("source").or_insert(format!("from {}", path.display()).into());
    let Some(base) = own.remove("base") else { return Ok((own, origins)) };
    let unknown = || Problem::new("base", format!("must be {}, but is {base}", card_names()));
    let text = base.as_str().and_then(card).ok_or_else(|| origins.blame(&unknown()))?;
    let (mut keys, _) = keys_with_base(path, text)?;
    keys.extend(own);
    Ok((keys, origins))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_product_has_a_profile_only_if_it_is_that_very_card() {
        let name = |product| Profile::of_product(product).map(|profile| profile.name);
        assert_eq!(name("NVIDIA H100 80GB HBM3").as_deref(), Some("H100"));
        assert_eq!(name("NVIDIA A100-SXM4-80GB").as_deref(), Some("A100"));
        assert_eq!(name("NVIDIA H200").as_deref(), Some("H200"));
        assert_eq!(name("NVIDIA GeForce RTX 4090").as_deref(), Some("RTX4090"));
        assert!(CARDS.iter().all(|(card, _)| name(card).as_deref() == Some(card)));
        for other in ["NVIDIA H100 PCIe", "NVIDIA RTX A1000", "NVIDIA GeForce RTX 4090 Laptop GPU"]
        {
            assert_eq!(name(other), None);
        }
    }
}
