//! Which known names a writer may have meant. Only near ones count, since a far one misleads.

/// Names that other tools give to one key of `config.json`, or to one value.
const SYNONYMS: [&str; 15] = [
    "num_hidden_layers n_layer n_layers num_layers layers depth",
    "hidden_size n_embd dim d_model model_dim",
    "num_attention_heads n_head n_heads num_heads heads",
    "num_key_value_heads n_kv_heads num_kv_heads kv_heads num_query_groups",
    "intermediate_size n_inner ffn_hidden_size d_ff",
    "max_position_embeddings n_positions max_seq_len context_length block_size",
    "rms_norm_eps layer_norm_epsilon norm_eps norm_epsilon layer_norm_eps",
    "hidden_act activation_function",
    "head_dim kv_channels",
    "rope_theta rotary_base rope_base",
    "f32 fp32 float32",
    "f16 fp16 float16 half",
    "bf16 bfloat16",
    "cuda gpu",
    "adamw adamw_torch adamw_torch_fused",
];

/// `word` without the differences of case and hyphens.
pub fn plain(word: &str) -> String {
    word.trim().to_lowercase().replace(['-', ' '], "_")
}

/// Those of `known` that are other names for `word`.
pub(super) fn synonyms<'a>(word: &str, known: &[&'a str]) -> Vec<&'a str> {
    let word = plain(word);
    let group = SYNONYMS.iter().find(|group| group.split(' ').any(|name| name == word));
    let group = group.copied().unwrap_or(&word);
    known.iter().copied().filter(|known| group.split(' ').any(|name| name == *known)).collect()
}

/// Those of `known` at the least edit distance from `word`: one, or two in a long name.
pub fn misspelt<'a>(word: &str, known: &[&'a str]) -> Vec<&'a str> {
    let word = plain(word);
    let slips = |name: &str| {
        let most = match word.len().min(name.len()) {
            ..=2 => 0,
            3..=7 => 1,
            _ => 2,
        };
        let is_possible = word.len().abs_diff(name.len()) <= most;
        is_possible.then(|| strsim::osa_distance(&word, name)).filter(|&slips| slips <= most)
    };
    let fewest = known.iter().filter_map(|name| slips(name)).min();
    known.iter().copied().filter(|name| fewest.is_some() && slips(name) == fewest).collect()
}

/// Those of `known` that `word` is short for, as `seq_len` is for `sequence_length`.
fn shortened<'a>(word: &str, known: &[&'a str]) -> Vec<&'a str> {
    let word = plain(word);
    let is_short_for = |name: &&str| {
        let mut parts = name.split('_');
        let is_found = |short: &str| short.len() >= 3 && parts.any(|part| part.starts_with(short));
        name.starts_with(word.split('_').next().unwrap_or(&word)) && word.split('_').all(is_found)
    };
    known.iter().copied().filter(is_short_for).collect()
}

/// Those of `known` that the writer of `word` may have meant. Often there is none.
pub fn near<'a>(word: &str, known: &[&'a str]) -> Vec<&'a str> {
    let mut guesses = [synonyms, misspelt, shortened].into_iter().map(|rule| rule(word, known));
    guesses.find(|names| !names.is_empty()).unwrap_or_default()
}
