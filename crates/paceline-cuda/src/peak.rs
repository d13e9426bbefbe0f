//! What NVIDIA's data sheets give as each card's ceiling.

use paceline_device::DType;

/// The words that mark a card's name, and its TFLOP/s in bf16 and in FP8, dense and summed in
/// `f32`. The first match counts.
const CARDS: &[(&[&str], f64, Option<f64>)] = &[
    (&["GB200"], 2500.0, Some(5000.0)),
    (&["B200"], 2250.0, Some(4500.0)),
    (&["GH200"], 989.5, Some(1979.0)),
    (&["H200", "NVL"], 835.5, Some(1670.5)),
    (&["H200"], 989.5, Some(1979.0)),
    (&["H100", "NVL"], 835.5, Some(1670.5)),
    (&["H100", "PCIe"], 756.5, Some(1513.0)),
    (&["H100"], 989.5, Some(1979.0)),
    (&["A100"], 312.0, None),
    (&["L40S"], 362.0, Some(733.0)),
    (&["L4"], 121.0, Some(242.5)),
    (&["RTX", "4090"], 165.2, Some(330.3)),
];

/// The peak of the card called `name`, in operations per second on `operands`, if it is known.
pub fn peak_flops(name: &str, operands: DType) -> Option<f64> {
    let has = |word: &&str| name.split([' ', '-']).any(|part| part == *word);
    if ["MIG", "Laptop"].iter().any(has) {
        return None;
    }
    let &(_, half, fp8) = CARDS.iter().find(|(words, ..)| words.iter().all(has))?;
    let teraflops = match operands {
        DType::BF16 | DType::F16 => Some(half),
        _ => operands.fp8_limit().and(fp8),
    };
    teraflops.map(|teraflops| teraflops * 1e12)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cards_are_told_apart_by_whole_words() {
        assert_eq!(peak_flops("NVIDIA H100 80GB HBM3", DType::F8E4M3), Some(1979e12));
        assert_eq!(peak_flops("NVIDIA H100 PCIe", DType::BF16), Some(756.5e12));
        assert_eq!(peak_flops("NVIDIA A100-SXM4-80GB", DType::F16), Some(312e12));
        assert_eq!(peak_flops("NVIDIA A100-SXM4-80GB", DType::F8E4M3), None);
        assert_eq!(peak_flops("NVIDIA H200", DType::F32), None);
        for unknown in ["NVIDIA RTX A1000", "NVIDIA L40", "NVIDIA H100 80GB HBM3 MIG 1g.10gb"] {
            assert_eq!(peak_flops(unknown, DType::BF16), None);
        }
    }
}
