//! Blocks, by a search among all the codes' values.

use paceline_device::DType;
use paceline_device::blocks::{BLOCK, BlockFormat, NF4};
use paceline_device::kernel::{DequantizeBlocks, QuantizeBlocks};

use super::{read, round};
use crate::table::number::decode;

fn value(format: BlockFormat, code: usize) -> f64 {
    match format {
        BlockFormat::Nf4 => NF4[code].into(),
        BlockFormat::Fp8 => decode(DType::F8E4M3, &[code as u8], 0),
    }
}

fn code(format: BlockFormat, ratio: f64) -> usize {
    if format == BlockFormat::Fp8 {
        let rounded = round(DType::F8E4M3, ratio).abs();
        let size = (0..127).find(|&code| value(format, code) == rounded).unwrap();
        return size + 128 * usize::from(ratio.is_sign_negative());
    }
    let distance = |code: &usize| (value(format, *code) - ratio).abs();
    (0..16).min_by(|a, b| distance(a).total_cmp(&distance(b))).unwrap()
}

pub fn quantize(&QuantizeBlocks { input, shape, format, .. }: &QuantizeBlocks<'_>) -> Vec<f64> {
    let (values, mut words) = (read(input), Vec::new());
    for block in values.chunks(shape[1]).flat_map(|row| row.chunks(BLOCK)) {
        let amax = super::abs_max(block)[0] as f32;
        let largest = if format == BlockFormat::Nf4 { 1.0 } else { 448.0 };
        let scale = if amax.is_finite() { amax / largest } else { f32::NAN };
        let mut codes = vec![0; BLOCK * format.bits() / 32];
        for index in 0..BLOCK {
            let weight = block.get(index).filter(|_| scale > 0.0);
            let ratio = weight.map_or(0.0, |weight| weight / f64::from(scale));
            let bit = index * format.bits();
            codes[bit / 32] |= (code(format, ratio) as u32) << (bit % 32);
        }
        words.extend([scale.to_bits()].into_iter().chain(codes));
    }
    words.into_iter().map(|word| f64::from(word as i32)).collect()
}

pub fn dequantize(kernel: &DequantizeBlocks<'_>) -> Vec<f64> {
    let (format, words) = (kernel.format, kernel.input.read::<u32>().unwrap());
    let of_block = |block: &[u32]| {
        let (scale, codes) = (f64::from(f32::from_bits(block[0])), block[1..].to_vec());
        let shifts = move |word: u32| (0..32).step_by(format.bits()).map(move |bit| word >> bit);
        let codes = codes.into_iter().flat_map(shifts);
        codes.map(move |code| scale * value(format, code as usize % (1 << format.bits())))
    };
    let of_row = |row: &[u32]| {
        let all = row.chunks(format.row_words(BLOCK)).flat_map(of_block);
        all.skip(kernel.first_column).take(kernel.shape[1]).collect::<Vec<_>>()
    };
    words.chunks(kernel.row_words()).flat_map(of_row).collect()
}
