//! The two FP8 formats, one number at a time.

/// An 8-bit float with subnormal numbers.
#[derive(Clone, Copy, Debug)]
pub struct Format {
    mantissa_bits: u32,
    bias: u32,
    /// The code of the largest finite value. Those above it are NaN, but for `infinity`.
    largest: u32,
    infinity: Option<u32>,
}

/// Four exponent bits, and no infinity.
pub const E4M3: Format = Format { mantissa_bits: 3, bias: 7, largest: 0x7e, infinity: None };
/// Five exponent bits.
pub const E5M2: Format = Format { mantissa_bits: 2, bias: 15, largest: 0x7b, infinity: Some(0x7c) };

impl Format {
    /// The bits of an `f32`'s mantissa that the format lacks.
    #[inline(always)]
    fn dropped_bits(self) -> u32 {
        23 - self.mantissa_bits
    }

    /// The difference of the two biases, placed as an `f32`'s exponent.
    #[inline(always)]
    fn rebias(self) -> u32 {
        (127 - self.bias) << 23
    }

    /// The `f32` whose last place is worth the format's least subnormal number.
    #[inline(always)]
    fn subnormal_base(self) -> f32 {
        f32::from_bits(self.rebias() + ((self.dropped_bits() + 1) << 23))
    }

    /// Rounds to nearest even, and saturates.
    #[inline(always)]
    pub fn encode(self, value: f32) -> u8 {
        let (bits, dropped, base) =
            (value.abs().to_bits(), self.dropped_bits(), self.subnormal_base());
        let rounded = bits.wrapping_add((1 << (dropped - 1)) - 1 + ((bits >> dropped) & 1));
        let normal = rounded.wrapping_sub(self.rebias()) >> dropped;
        let subnormal = (value.abs() + base).to_bits().wrapping_sub(base.to_bits());
        let code = if bits < self.rebias() + (1 << 23) { subnormal } else { normal };
        let signed = code.min(self.largest) | ((value.to_bits() >> 24) & 0x80);
        if value.is_nan() { 0x7f } else { signed as u8 }
    }

    /// The number that `byte` stands for.
    #[inline(always)]
    pub fn decode(self, byte: u8) -> f32 {
        let (code, base) = (u32::from(byte & 0x7f), self.subnormal_base());
        let normal = f32::from_bits((code << self.dropped_bits()).wrapping_add(self.rebias()));
        let subnormal = f32::from_bits(base.to_bits() | code) - base;
        let finite = if code >> self.mantissa_bits == 0 { subnormal } else { normal };
        let special = if self.infinity == Some(code) { f32::INFINITY } else { f32::NAN };
        let magnitude = if code > self.largest { special } else { finite };
        f32::from_bits(magnitude.to_bits() | (u32::from(byte & 0x80) << 24))
    }
}
