//! Randomness as a function of a key and an index, so that it needs no state and no order.

/// The four words of Philox4x32-10 for the counter `(counter, 0)`. Element `i` of a random tensor
/// takes word `i % 4` of block `i / 4`.
#[inline(always)]
pub fn block(key: u64, counter: u64) -> [u32; 4] {
    let mut key = [key as u32, (key >> 32) as u32];
    let mut words = [counter as u32, (counter >> 32) as u32, 0, 0];
    for _ in 0..10 {
        let first = 0xD251_1F53 * u64::from(words[0]);
        let second = 0xCD9E_8D57 * u64::from(words[2]);
        words = [
            (second >> 32) as u32 ^ words[1] ^ key[0],
            second as u32,
            (first >> 32) as u32 ^ words[3] ^ key[1],
            first as u32,
        ];
        key = [key[0].wrapping_add(0x9E37_79B9), key[1].wrapping_add(0xBB67_AE85)];
    }
    words
}

/// A key that is independent of `key` and of those for other indices.
pub fn derive(key: u64, index: u64) -> u64 {
    let [low, high, ..] = block(key, index);
    u64::from(high) << 32 | u64::from(low)
}

/// Like [`derive()`], by name.
pub fn derive_named(key: u64, name: &str) -> u64 {
    name.bytes().fold(derive(key, u64::MAX), |key, byte| derive(key, byte.into()))
}

/// A word as a number strictly between 0 and 1. The result is exact in `f32`.
#[inline]
pub fn unit(word: u32) -> f32 {
    ((word >> 9) as f32 + 0.5) / (1 << 23) as f32
}

/// A block as four standard normal numbers, by the Box-Muller transform of each pair of words.
#[inline]
pub fn normals([a, b, c, d]: [u32; 4]) -> [f32; 4] {
    let pair = |radius: u32, angle: u32| {
        let radius = (-2.0 * unit(radius).ln()).sqrt();
        let (sin, cos) = (std::f32::consts::TAU * unit(angle)).sin_cos();
        (radius * cos, radius * sin)
    };
    let ((w, x), (y, z)) = (pair(a, b), pair(c, d));
    [w, x, y, z]
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_generator_gives_philox_known_answer() {
        assert_eq!(super::block(0, 0), [0x6627_e8d5, 0xe169_c58d, 0xbc57_ac4c, 0x9b00_dbd8]);
    }
}
