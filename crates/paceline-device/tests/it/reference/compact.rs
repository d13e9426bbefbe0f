//! Random rounding. Compact AdamW is the plain kernel, which has its own reference, between a
//! decoding and an encoding.

use paceline_device::compact::{GROUP, encode, join, split, unpack};
use paceline_device::kernel::{Adam, AddRounded, CompactAdam, Update};
use paceline_device::{DType, cpu};

use super::{read, word};
use crate::table::number::spacing;

pub fn add_rounded(kernel: &AddRounded<'_>) -> Vec<f64> {
    let rounded = |(index, (term, old)): (u64, (f64, f64))| {
        let sum = f64::from((if kernel.accumulate { term + old } else { term }) as f32);
        if !sum.is_finite() {
            return sum;
        }
        let noise = f64::from(word(kernel.key, index / 2) >> (index % 2 * 16) & 0xffff) / 65_536.0;
        let step = spacing(DType::BF16, sum);
        ((sum.abs() / step + noise).floor() * step).copysign(sum)
    };
    (0..).zip(read(kernel.input).into_iter().zip(read(kernel.out))).map(rounded).collect()
}

pub fn adam(kernel: &CompactAdam<'_>) -> Vec<Vec<f64>> {
    let CompactAdam { update, codes, rates, corrections, epsilon, key, first_index } = *kernel;
    if !read(update.sum_squares)[0].is_finite() {
        return vec![read(update.master), read(codes)];
    }
    let device = cpu::open(1).unwrap();
    let floats = |values: &[f32]| {
        let buffer = device.allocate(DType::F32, values.len()).unwrap();
        buffer.write(values).map(|()| buffer).unwrap()
    };
    let (working, words) = (update.master.read().unwrap(), codes.read::<u32>().unwrap());
    let state = [0, 1, 2].map(|which| floats(&unpack(&working, &words, which)));
    let gradient = &floats(&read(update.gradient).iter().map(|&it| it as f32).collect::<Vec<_>>());
    let (update, [_, first, second]) = (Update { master: &state[0], gradient, ..update }, &state);
    device.launch(Adam { update, first, second, rates, corrections, epsilon }).unwrap();

    let state = state.each_ref().map(|buffer| buffer.read::<f32>().unwrap());
    let mut codes: Vec<u32> = words.as_chunks().0.iter().flat_map(|&it| split(it)).collect();
    let mut weights = Vec::new();
    for index in 0..working.len() {
        let noise = word(key, first_index + index as u64);
        let (bits, code) = encode(state.each_ref().map(|values| values[index]), noise);
        weights.push(f32::from_bits(u32::from(bits) << 16).into());
        codes[index] = code;
    }
    let words = codes.as_chunks::<GROUP>().0.iter().flat_map(|&group| join(group));
    vec![weights, words.map(|word| f64::from(word as i32)).collect()]
}
