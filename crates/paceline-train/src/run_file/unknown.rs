//! Refuses unknown keys and sections, with the known ones that may have been meant.

use super::other_names::{self, Advice};
use super::{
    CheckpointSettings, DpoSettings, LoraSettings, MemorySettings, ModelSettings,
    OptimizerSettings, ParallelSettings, RecomputeSettings, RunSettings, TrainSettings,
};
use crate::data;
use crate::hf::Json;
use crate::keys::{Checked, Problem, did_you_mean, field_names, misspelt, near, plain};

/// Keys whose name takes its meaning from its section: `data.format` is no `checkpoint.format`.
const AT_HOME_ONLY: [&str; 19] = [
    "state",
    "rank",
    "alpha",
    "dropout",
    "targets",
    "name",
    "from",
    "fresh",
    "config",
    "train",
    "data",
    "format",
    "field",
    "sample",
    "save",
    "sequence",
    "schedule",
    "every",
    "micro_batches",
];

type Section = (&'static str, &'static [&'static str]);

fn sections() -> [Section; 11] {
    [
        ("run", field_names::<RunSettings>()),
        ("model", field_names::<ModelSettings>()),
        ("lora", field_names::<LoraSettings>()),
        ("data", field_names::<data::Settings>()),
        ("train", field_names::<TrainSettings>()),
        ("optimizer", field_names::<OptimizerSettings>()),
        ("dpo", field_names::<DpoSettings>()),
        ("recompute", field_names::<RecomputeSettings>()),
        ("memory", field_names::<MemorySettings>()),
        ("parallel", field_names::<ParallelSettings>()),
        ("checkpoint", field_names::<CheckpointSettings>()),
    ]
}

/// It comes before all other checks, since a misspelling also makes its key go missing.
pub(super) fn check_keys(tables: &Json) -> Checked {
    for (name, value) in tables {
        let section = sections().into_iter().find(|section| section.0 == name);
        match (section, value.as_object()) {
            (Some((name, keys)), Some(table)) => {
                let Some(key) = table.keys().find(|key| !keys.contains(&key.as_str())) else {
                    continue;
                };
                let listed = || format!("the keys of [{name}] are {}", keys.join(", "));
                let advice = advice((name, keys), key).unwrap_or_else(listed);
                return Err(Problem::new(key, format!("unknown key; {advice}")).inside(name));
            }
            (None, Some(_)) => {
                let advice = for_section(name).or_else(|| for_bare_key(name));
                let advice = advice.unwrap_or_else(all_sections);
                return Err(Problem::new(name, format!("unknown section; {advice}")));
            }
            (_, None) => {
                let advice = for_bare_key(name).unwrap_or_else(all_sections);
                return Err(Problem::new(name, format!("is in no section; {advice}")));
            }
        }
    }
    Ok(())
}

/// The advice for a key that was written without a section.
pub(super) fn for_bare_key(key: &str) -> Option<String> {
    advice(("", &[]), key)
}

fn all_sections() -> String {
    format!("the sections are {}", sections().map(|(name, _)| format!("[{name}]")).join(", "))
}

fn for_section(name: &str) -> Option<String> {
    let is_listed = |names: &str| names.split(' ').any(|other| other == plain(name));
    let other = other_names::SECTIONS.iter().find(|(names, _)| is_listed(names));
    let near = || near(name, &sections().map(|section| section.0)).first().copied();
    other.map(|entry| entry.1).or_else(near).map(|section| format!("did you mean [{section}]?"))
}

/// The first of these that there is: what another trainer means by `key`, the same key of another
/// section, a near key of its own section, and a misspelt key of any other.
fn advice((section, own): Section, key: &str) -> Option<String> {
    let worded = |advice: Advice| {
        let ask = |dotted: &str| {
            let own = dotted.strip_prefix(section).and_then(|rest| rest.strip_prefix('.'));
            did_you_mean([own.unwrap_or(dotted)])
        };
        match advice {
            Advice::Same(ours) => ask(ours),
            Advice::Similar(ours, meaning) => Some(format!("{} {meaning}", ask(ours)?)),
            Advice::NoKey(reason) => Some(reason.to_owned()),
        }
    };
    let elsewhere = |is_meant: &dyn Fn(&str) -> bool| {
        let others = sections().into_iter().filter(|other| other.0 != section);
        let keys = others.flat_map(|(home, keys)| keys.iter().map(move |&key| (home, key)));
        let keys = keys.filter(|(_, key)| section.is_empty() || !AT_HOME_ONLY.contains(key));
        did_you_mean(keys.filter(|it| is_meant(it.1)).map(|(home, key)| format!("{home}.{key}")))
    };
    (other_names::exactly(section, key).and_then(worded))
        .or_else(|| elsewhere(&|known| known == plain(key)))
        .or_else(|| did_you_mean(near(key, own)))
        .or_else(|| elsewhere(&|known| known.len() > 4 && !misspelt(key, &[known]).is_empty()))
        .or_else(|| other_names::nearly(key).and_then(worded))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_key(section: &str, key: &str) -> bool {
        sections().iter().any(|(name, keys)| *name == section && keys.contains(&key))
    }

    /// A key that is added to the run file must leave the table of other trainers' names.
    #[test]
    fn other_names_are_none_of_ours_and_lead_to_keys_that_exist() {
        for (names, advice) in other_names::KEYS {
            let text = match advice {
                Advice::Same(ours) => (*ours).to_owned(),
                Advice::Similar(ours, meaning) => format!("{ours} {meaning}"),
                Advice::NoKey(reason) => (*reason).to_owned(),
            };
            let words = text.split(' ').map(|word| word.trim_end_matches([',', '.', ':']));
            for (section, key) in words.filter_map(|word| word.split_once('.')) {
                let is_section = sections().iter().any(|it| it.0 == section);
                assert!(!is_section || is_key(section, key), "{section}.{key}");
            }
            for name in names.split_whitespace().filter(|&name| name != "data") {
                let is_ours = match name.split_once('.') {
                    Some((section, key)) => is_key(section, key),
                    None => sections().iter().any(|it| is_key(it.0, name.trim_end_matches('*'))),
                };
                assert!(!is_ours, "{name}");
            }
        }
    }
}
