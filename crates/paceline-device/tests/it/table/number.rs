//! The number types by their definitions, sharing no code with the back ends.

use paceline_device::DType;

/// `(exponent bits, mantissa bits)`.
fn widths(dtype: DType) -> (i32, i32) {
    match dtype {
        DType::BF16 => (8, 7),
        DType::F16 => (5, 10),
        DType::F8E4M3 => (4, 3),
        DType::F8E5M2 => (5, 2),
        _ => (8, 23),
    }
}

fn two_to(power: i32) -> f64 {
    f64::from_bits(((1023 + power) as u64) << 52)
}

/// The distance between neighbouring numbers around `value`.
pub fn spacing(dtype: DType, value: f64) -> f64 {
    let (exponent_bits, mantissa_bits) = widths(dtype);
    let exponent = (value.abs().to_bits() >> 52) as i32 - 1023;
    two_to(exponent.max(2 - (1 << (exponent_bits - 1))) - mantissa_bits)
}

/// Element `index` of a buffer's bytes.
pub fn decode(dtype: DType, bytes: &[u8], index: usize) -> f64 {
    let at = index * dtype.size();
    let bits = match dtype.size() {
        1 => i32::from(bytes[at]),
        2 => i32::from(u16::from_ne_bytes([bytes[at], bytes[at + 1]])),
        _ => i32::from_ne_bytes([bytes[at], bytes[at + 1], bytes[at + 2], bytes[at + 3]]),
    };
    let (exponent_bits, mantissa_bits) = widths(dtype);
    let (top, one) = ((1 << exponent_bits) - 1, 1 << mantissa_bits);
    let (exponent, mantissa) = ((bits >> mantissa_bits) & top, bits & (one - 1));
    let unit = two_to(exponent.max(1) - top / 2 - mantissa_bits);
    let magnitude = match dtype {
        DType::I32 => return f64::from(bits),
        DType::F8E4M3 if exponent == top && mantissa < one - 1 => f64::from(one + mantissa) * unit,
        _ if exponent == top && mantissa == 0 => f64::INFINITY,
        _ if exponent == top => f64::NAN,
        _ if exponent == 0 => f64::from(mantissa) * unit,
        _ => f64::from(one + mantissa) * unit,
    };
    if (bits >> (exponent_bits + mantissa_bits)) & 1 == 1 { -magnitude } else { magnitude }
}
