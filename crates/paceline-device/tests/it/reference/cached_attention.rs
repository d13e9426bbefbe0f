//! Attention to a cache, a whole row of weights at a time.

use paceline_device::kernel::{CachedAttention, Heads};

use super::linear::dot;
use super::read;

pub fn forward(kernel: &CachedAttention<'_>) -> Vec<f64> {
    let Heads { sequence, heads, kv_heads, head_dim, .. } = kernel.heads;
    let (qkv, cache) = (read(kernel.qkv), read(kernel.cache));
    let cached = |token: usize, head: usize| &cache[(token * 2 * kv_heads + head) * head_dim..];
    let mut out = Vec::new();
    for index in 0..sequence * heads {
        let (token, head) = (index / heads, index % heads);
        let query = &qkv[token * kernel.heads.qkv_width() + head * head_dim..][..head_dim];
        let (position, kv_head) = (kernel.past + token, head * kv_heads / heads);
        let weight = |key| (dot(query, cached(key, kv_head)) * f64::from(kernel.scale)).exp();
        let seen: Vec<(f64, &[f64])> = (0..=position)
            .filter(|key| kernel.window.is_none_or(|window| position - key < window))
            .map(|key| (weight(key), cached(key, kv_heads + kv_head)))
            .collect();
        let total: f64 = seen.iter().map(|(weight, _)| weight).sum();
        out.extend((0..head_dim).map(|element| {
            seen.iter().map(|(weight, value)| weight / total * value[element]).sum::<f64>()
        }));
    }
    out
}
