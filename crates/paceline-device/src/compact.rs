//! AdamW's three values for one weight, in the `bf16` working weight and a code of 24 bits.
//!
//! | Bits | Value | How |
//! |---|---|---|
//! | 6 | The master weight | Its next bits, as a signed distance from the working weight |
//! | 7 | The first moment | Over the root of the second, which bounds it: a sign, and a float of 3 + 3 bits |
//! | 11 | The second moment | A float of 7 + 4 bits, from 2^-96 to 2^32 |
//!
//! No scale is shared between weights, so an outlier spoils no neighbour and any range can be cut
//! out. Each value is rounded up or down at random, in proportion, so no small change is lost on
//! average. Four codes fill three words, and zeros stand for a fresh state.

/// Weights whose codes share [`words`].
pub const GROUP: usize = 4;

/// The `noise` with which [`encode`] rounds to nearest.
const HALVES: u32 = 1 << 31 | 1 << 22 | 1 << 9;
/// Added to the first moment's ratio, so that the steps near zero are even.
const RATIO_OFFSET: f32 = 0.0625;
/// The second moment's code 0 would have these first 13 bits as an `f32`.
const SECOND_BASE: u32 = (127 - 96) << 4;

/// The words that hold the codes of `len` weights.
pub fn words(len: usize) -> usize {
    len.div_ceil(GROUP) * 3
}

/// The codes in a group's words. The last lies in their top bytes.
#[inline(always)]
pub fn split([a, b, c]: [u32; 3]) -> [u32; GROUP] {
    [a & 0xff_ffff, b & 0xff_ffff, c & 0xff_ffff, a >> 24 | (b >> 24) << 8 | (c >> 24) << 16]
}

/// The inverse of [`split`].
#[inline(always)]
pub fn join([a, b, c, last]: [u32; GROUP]) -> [u32; 3] {
    [a | last << 24, b | (last >> 8) << 24, c | (last >> 16) << 24]
}

#[inline(always)]
fn second_of(code: u32) -> f32 {
    if code == 0 { 0.0 } else { f32::from_bits((code + SECOND_BASE) << 19) }
}

/// The master weight and the two moments.
#[inline(always)]
pub fn decode(working: u16, code: u32) -> [f32; 3] {
    let distance = ((code << 26) as i32 >> 16) as u32;
    let weight = f32::from_bits((u32::from(working) << 16).wrapping_add(distance));
    let size = f32::from_bits(((code >> 6 & 63) << 20) + RATIO_OFFSET.to_bits()) - RATIO_OFFSET;
    let (ratio, second) =
        (f32::from_bits(size.to_bits() | (code >> 12 & 1) << 31), second_of(code >> 13));
    [weight, ratio * second.sqrt(), second]
}

/// The working weight and the code. `noise` is a random word.
#[inline(always)]
pub fn encode([weight, first, second]: [f32; 3], noise: u32) -> (u16, u32) {
    let bits = if weight.is_finite() { weight.to_bits() + (noise & 0x3ff) } else { 0x7fc0_0000 };
    let master = bits >> 10;

    let raised = (second.abs().to_bits() + ((noise >> 10 & 0x1fff) << 6 | 32)) >> 19;
    let second_code = raised.saturating_sub(SECOND_BASE).clamp(1, 2047) * u32::from(second != 0.0);
    let ratio = if second_code == 0 { 0.0 } else { first / second_of(second_code).sqrt() };
    let raised = (ratio.abs() + RATIO_OFFSET).to_bits() + ((noise >> 23) << 11 | 1024);
    let size = ((raised - RATIO_OFFSET.to_bits()) >> 20).min(63);

    let code = master & 63 | size << 6 | (ratio.to_bits() >> 31) << 12 | second_code << 13;
    (((master + 32) >> 6) as u16, code)
}

/// The nearest working weight and code. What [`decode`] gave comes back as it was.
#[inline(always)]
pub fn nearest(values: [f32; 3]) -> (u16, u32) {
    // Rounding twice must not carry the working weight away from its own nearest value.
    let would_carry = (0x7e00..0x8000).contains(&(values[0].to_bits() & 0xffff));
    encode(values, if would_carry { HALVES & !0x3ff } else { HALVES })
}

/// The working copies of master `weights`.
pub fn working_copies(weights: &[f32]) -> Vec<u16> {
    weights.iter().map(|&weight| nearest([weight, 0.0, 0.0]).0).collect()
}

/// The words for master `weights` and their two `moments`, which are zero if there are none.
pub fn pack(weights: &[f32], moments: Option<[&[f32]; 2]>) -> Vec<u32> {
    let code = |at: usize| {
        let Some(&weight) = weights.get(at) else { return 0 };
        let [first, second] = moments.map_or([0.0; 2], |both| both.map(|moment| moment[at]));
        nearest([weight, first, second]).1
    };
    let group = |start: usize| join(std::array::from_fn(|at| code(start + at)));
    (0..weights.len()).step_by(GROUP).flat_map(group).collect()
}

/// Value number `which` of those that [`decode`] gives, for each of the `working` weights.
pub fn unpack(working: &[u16], words: &[u32], which: usize) -> Vec<f32> {
    let codes = words.as_chunks().0.iter().flat_map(|&group| split(group));
    working.iter().zip(codes).map(|(&working, code)| decode(working, code)[which]).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::random;

    fn sample(index: u64) -> [f32; 3] {
        let [weight, ratio, size, _] = random::normals(random::block(1, index));
        let root = (4.0 * size - 10.0).exp();
        [0.02 * weight, 0.3 * ratio * root, root * root]
    }

    #[test]
    fn stored_values_are_near_and_come_back_unchanged() {
        for (index, values) in (0..20_000).map(|index| (index, sample(index))) {
            let (working, code) = encode(values, random::block(2, index)[0]);
            let stored = decode(working, code);
            assert!((stored[0] - values[0]).abs() <= values[0].abs() / 8192.0);
            assert!(
                (stored[1] - values[1]).abs() <= values[1].abs() / 8.0 + stored[2].sqrt() / 128.0
            );
            assert!((stored[2] - values[2]).abs() <= values[2] / 16.0 + 2e-29);
            assert_eq!(nearest(stored), (working, code));
            if values[0].to_bits() & 0xffff != 0x8000 {
                assert_eq!(nearest(values).0, half::bf16::from_f32(values[0]).to_bits());
            }
        }
    }

    #[test]
    fn rounding_is_right_on_average() {
        let (values, count) = ([1.000_01, -0.037, 0.123], 100_000);
        let mut sums = [0.0_f64; 3];
        for index in 0..count {
            let (working, code) = encode(values, random::block(3, index)[0]);
            let stored = decode(working, code);
            (0..3).for_each(|at| sums[at] += f64::from(stored[at]) - f64::from(values[at]));
        }
        for (sum, allowed) in sums.into_iter().zip([5e-7, 3e-5, 3e-5]) {
            assert!((sum / count as f64).abs() < allowed, "{sums:?}");
        }
    }

    #[test]
    fn a_ruined_weight_stays_ruined() {
        for weight in [f32::from_bits(0x7fff_ffff), f32::NEG_INFINITY] {
            let (working, code) = encode([weight, 0.0, 0.0], u32::MAX);
            assert!(half::bf16::from_bits(working).is_nan() && decode(working, code)[0].is_nan());
        }
    }
}
