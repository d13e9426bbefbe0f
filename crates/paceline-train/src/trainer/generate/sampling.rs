//! How the next token is chosen from its logits.
//!
//! The settings mean what they do in transformers, and apply in its order: the repetition penalty,
//! the temperature, top-k, top-p and min-p.

use std::collections::HashSet;

use paceline_device::random;
use serde_json::{Value, json};

use crate::hf::Json;
use crate::keys::{Checked, parse, require};
use crate::{Error, Result};

/// What the user has chosen. The rest has defaults, which for a chat are the model's own.
#[derive(Clone, Copy, Debug, Default)]
pub struct SamplingChoices {
    /// The most tokens to add.
    pub max_tokens: Option<usize>,
    /// Divides the logits; 0 always takes the likeliest token.
    pub temperature: Option<f32>,
    /// How many of the likeliest tokens can be taken; 0 is all.
    pub top_k: Option<usize>,
    /// The fewest of the likeliest tokens whose probabilities add up to this can be taken.
    pub top_p: Option<f32>,
    /// A token can be taken if its probability is at least this share of the likeliest one's.
    pub min_p: Option<f32>,
    /// Divides the positive logits of tokens that the text has already, and multiplies the negative.
    pub repetition_penalty: Option<f32>,
    /// Decides the draws.
    pub seed: u64,
}

/// [`SamplingChoices`] with every default filled in.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Sampling {
    pub max_tokens: usize,
    temperature: f32,
    top_k: usize,
    top_p: f32,
    min_p: f32,
    repetition_penalty: f32,
    seed: u64,
}

/// The length of an answer, where the model states none.
const ANSWER_TOKENS: usize = 1024;

impl SamplingChoices {
    /// The settings for continuing plain text.
    pub(super) fn for_text(&self) -> Sampling {
        Sampling {
            max_tokens: self.max_tokens.unwrap_or(200),
            temperature: self.temperature.unwrap_or(0.8),
            top_k: self.top_k.unwrap_or(40),
            top_p: self.top_p.unwrap_or(1.0),
            min_p: self.min_p.unwrap_or(0.0),
            repetition_penalty: self.repetition_penalty.unwrap_or(1.0),
            seed: self.seed,
        }
    }

    /// The settings for a chat, with the model's `generation_config.json` and then transformers'
    /// defaults behind the choices. A key that a choice replaces is not read, so it may be wrong.
    pub(super) fn for_chat(&self, config: &Json) -> Checked<Sampling> {
        let stated = |key: &str| config.get(key).filter(|value| !value.is_null());
        let count = |chosen: Option<usize>, key, absent| match (chosen, stated(key)) {
            (None, Some(value)) => parse(key, value),
            _ => Ok(chosen.unwrap_or(absent)),
        };
        let number = |chosen: Option<f32>, key, absent, [least, most]: [f32; 2], range: &str| {
            let (None, Some(value)) = (chosen, stated(key)) else {
                return Ok(chosen.unwrap_or(absent));
            };
            let number = value.as_f64().map_or(f32::NAN, |number| number as f32);
            require!((least..=most).contains(&number), key, "must be {range}, but is {value}");
            Ok(number)
        };
        let share = |chosen, key, absent| number(chosen, key, absent, [0.0, 1.0], "from 0 to 1");
        // Whoever says how to draw wants to draw.
        let draws = self.top_k.is_some()
            || self.temperature.or(self.top_p).or(self.min_p).is_some()
            || stated("do_sample").map_or(Ok(false), |value| parse("do_sample", value))?;
        let penalty = [f32::MIN_POSITIVE, f32::MAX];
        let greedy = Sampling {
            max_tokens: count(self.max_tokens, "max_new_tokens", ANSWER_TOKENS)?,
            temperature: 0.0,
            repetition_penalty: number(
                self.repetition_penalty,
                "repetition_penalty",
                1.0,
                penalty,
                "above 0",
            )?,
            ..self.for_text()
        };
        if !draws || self.temperature == Some(0.0) {
            return Ok(greedy);
        }
        Ok(Sampling {
            temperature: number(
                self.temperature,
                "temperature",
                1.0,
                [0.0, f32::MAX],
                "at least 0",
            )?,
            top_k: count(self.top_k, "top_k", 50)?,
            top_p: share(self.top_p, "top_p", 1.0)?,
            min_p: share(self.min_p, "min_p", 0.0)?,
            ..greedy
        })
    }
}

/// The keys of a `generation_config.json` that change the text in transformers, and not here.
pub(super) fn unfollowed_keys(config: &Json) -> Vec<&str> {
    const OFF_AT_ONE: [&str; 4] =
        ["num_beams", "typical_p", "guidance_scale", "encoder_repetition_penalty"];
    const OFF_AT_ZERO: [&str; 14] = [
        "min_length",
        "min_new_tokens",
        "no_repeat_ngram_size",
        "epsilon_cutoff",
        "eta_cutoff",
        "top_h",
        "penalty_alpha",
        "bad_words_ids",
        "suppress_tokens",
        "begin_suppress_tokens",
        "sequence_bias",
        "stop_strings",
        "forced_bos_token_id",
        "forced_eos_token_id",
    ];
    let is_on =
        |value: &Value, off| !value.is_null() && value.as_f64() != Some(off) && *value != json!([]);
    let keys =
        OFF_AT_ONE.map(|key| (key, 1.0)).into_iter().chain(OFF_AT_ZERO.map(|key| (key, 0.0)));
    keys.filter(|&(key, off)| config.get(key).is_some_and(|it| is_on(it, off)))
        .map(|it| it.0)
        .collect()
}

impl Sampling {
    /// The token that follows `text`. Each `draw` has a random number of its own.
    pub fn choose(&self, logits: Vec<f32>, text: &[u32], draw: u64) -> Result<u32> {
        let candidates = self.candidates(logits, text)?;
        let [word, ..] = random::block(random::derive_named(self.seed, "sampling"), draw);
        let total: f64 = candidates.iter().map(|(_, weight)| weight).sum();
        let mut rest = f64::from(random::unit(word)) * total;
        let chosen = candidates.iter().find(|(_, weight)| {
            rest -= weight;
            rest <= 0.0
        });
        Ok(chosen.unwrap_or(&candidates[0]).0)
    }

    /// The tokens that can be taken, likeliest first, each with its probability over the first one's.
    /// There is at least one.
    fn candidates(&self, mut logits: Vec<f32>, text: &[u32]) -> Result<Vec<(u32, f64)>> {
        if logits.iter().any(|logit| !logit.is_finite()) {
            return Err(Error::failure(
                "the model's logits are not finite; its weights are damaged or it has diverged",
            ));
        }
        self.penalize(&mut logits, text);
        let ranked = likeliest(&logits, if self.temperature == 0.0 { 1 } else { self.top_k });
        let &(best, largest) =
            ranked.first().ok_or_else(|| Error::input("the tokenizer has no tokens"))?;
        if ranked.len() == 1 {
            return Ok(vec![(best, 1.0)]);
        }
        let weight = |logit: f32| (f64::from(logit - largest) / f64::from(self.temperature)).exp();
        let mut weighted: Vec<_> = ranked.iter().map(|&(id, logit)| (id, weight(logit))).collect();
        if self.top_p < 1.0 {
            let mut missing = f64::from(self.top_p) * weighted.iter().map(|it| it.1).sum::<f64>();
            let last = weighted.iter().position(|(_, weight)| {
                missing -= weight;
                missing <= 0.0
            });
            weighted.truncate(last.map_or(usize::MAX, |last| last + 1));
        }
        weighted.retain(|&(_, weight)| weight >= f64::from(self.min_p));
        Ok(weighted)
    }

    fn penalize(&self, logits: &mut [f32], text: &[u32]) {
        let penalty = self.repetition_penalty;
        if penalty == 1.0 {
            return;
        }
        for &id in text.iter().collect::<HashSet<_>>() {
            if let Some(logit) = logits.get_mut(id as usize) {
                let changed = if *logit < 0.0 { *logit * penalty } else { *logit / penalty };
                *logit = changed.clamp(f32::MIN, f32::MAX);
            }
        }
    }
}

/// The `count` largest logits with their ids, or all for 0, in order. Among equals the lower id leads.
fn likeliest(logits: &[f32], count: usize) -> Vec<(u32, f32)> {
    let order = |a: &(u32, f32), b: &(u32, f32)| b.1.total_cmp(&a.1).then(a.0.cmp(&b.0));
    let mut ranked: Vec<(u32, f32)> = (0..).zip(logits.iter().copied()).collect();
    if (1..ranked.len()).contains(&count) {
        ranked.select_nth_unstable_by(count - 1, order);
        ranked.truncate(count);
    }
    ranked.sort_unstable_by(order);
    ranked
}

#[cfg(test)]
mod tests {
    use super::*;

    fn for_chat(choices: SamplingChoices, config: Value) -> Checked<Sampling> {
        choices.for_chat(config.as_object().unwrap())
    }

    #[test]
    fn tokens_are_drawn_by_their_probability_among_the_top_k() {
        let logits = [1_f32, 6.0, 0.5, 3.0].map(f32::ln);
        let share = |temperature, top_k, id| {
            let sampling =
                Sampling { temperature, top_k, seed: 1, ..SamplingChoices::default().for_text() };
            let is_drawn = |&draw: &u64| sampling.choose(logits.to_vec(), &[], draw).unwrap() == id;
            (0..4000).filter(is_drawn).count() as f64 / 4000.0
        };
        assert_eq!(share(0.0, 0, 1), 1.0);
        assert_eq!(share(1.0, 3, 2), 0.0);
        assert!((share(1.0, 3, 3) - 0.3).abs() < 0.03);
        assert!((share(0.5, 2, 1) - 0.8).abs() < 0.03);
    }

    /// The expected values come from the logits processors that transformers builds for each config.
    #[test]
    fn each_config_gives_the_probabilities_of_transformers() {
        let (logits, text) = ([2.0, -0.5, 1.7, 0.3, 1.1, -0.4, 0.9], [0, 5, 0, 4]);
        let cases: [(Value, [f64; 7]); 7] = [
            (
                json!({"repetition_penalty": 1.5}),
                [0.23253, 0.03718, 0.33553, 0.08274, 0.12762, 0.03364, 0.15076],
            ),
            (
                json!({"temperature": 0.5, "top_p": 0.8}),
                [0.64566, 0.0, 0.35434, 0.0, 0.0, 0.0, 0.0],
            ),
            (json!({"top_k": 3, "top_p": 0.75}), [0.57444, 0.0, 0.42556, 0.0, 0.0, 0.0, 0.0]),
            (json!({"top_p": 0}), [1.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0]),
            (
                json!({"temperature": 2, "min_p": 0.5}),
                [0.32517, 0.0, 0.27988, 0.0, 0.20734, 0.0, 0.18761],
            ),
            (json!({"top_p": 0.7, "min_p": 0.35}), [0.46568, 0.0, 0.34499, 0.0, 0.18933, 0.0, 0.0]),
            (
                json!({"repetition_penalty": 1.3, "temperature": 0.7, "top_k": 5, "top_p": 0.95, "min_p": 0.2}),
                [0.32969, 0.0, 0.41526, 0.0, 0.12262, 0.0, 0.13243],
            ),
        ];
        for (mut config, expected) in cases {
            config["do_sample"] = true.into();
            let sampling = for_chat(SamplingChoices::default(), config.clone()).unwrap();
            let candidates = sampling.candidates(logits.to_vec(), &text).unwrap();
            let (total, mut found) = (candidates.iter().map(|it| it.1).sum::<f64>(), [0.0; 7]);
            candidates.iter().for_each(|&(id, weight)| found[id as usize] = weight / total);
            assert!(
                found.iter().zip(expected).all(|(a, b)| (a - b).abs() < 1e-5),
                "{config}: {found:?}"
            );
        }
    }

    #[test]
    fn a_chat_takes_the_choices_then_the_models_settings_then_those_of_transformers() {
        let none = SamplingChoices::default();
        let greedy = for_chat(none, json!({"temperature": 0.6, "repetition_penalty": 2})).unwrap();
        assert_eq!((greedy.temperature, greedy.max_tokens), (0.0, 1024));
        assert_eq!(greedy.choose(vec![3.0, 2.0], &[0], 0).unwrap(), 1);

        let config = json!({"do_sample": true, "top_p": 0.9, "top_k": null, "max_new_tokens": 7});
        let stated =
            Sampling { max_tokens: 7, temperature: 1.0, top_k: 50, top_p: 0.9, ..none.for_text() };
        assert_eq!(for_chat(none, config.clone()).unwrap(), stated);
        let chosen = SamplingChoices { top_p: Some(0.5), max_tokens: Some(3), ..none };
        assert_eq!(
            for_chat(chosen, config).unwrap(),
            Sampling { max_tokens: 3, top_p: 0.5, ..stated }
        );
        assert_eq!(for_chat(chosen, json!({"temperature": 0.6})).unwrap().temperature, 0.6);
    }

    #[test]
    fn a_wrong_setting_is_named_unless_it_is_not_used() {
        let none = SamplingChoices::default();
        let wrong = json!({"top_p": 1.5, "top_k": -1, "temperature": "hot", "min_p": -0.1,
            "repetition_penalty": 0, "do_sample": "yes", "max_new_tokens": 0.5});
        for (key, value) in wrong.as_object().unwrap() {
            let mut config = json!({"do_sample": true});
            config[key] = value.clone();
            assert_eq!(for_chat(none, config).unwrap_err().key, *key);
        }
        assert!(for_chat(none, json!({"top_k": -1})).is_ok());
        let chosen = SamplingChoices { top_k: Some(0), ..none };
        assert!(for_chat(chosen, json!({"do_sample": true, "top_k": -1})).is_ok());
        let config =
            json!({"num_beams": 1, "typical_p": 0.9, "bad_words_ids": [], "min_length": 0});
        assert_eq!(unfollowed_keys(config.as_object().unwrap()), ["typical_p"]);
    }
}
