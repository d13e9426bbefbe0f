//! Loops and functions without branches or library calls, which the compiler turns into vector code.
//!
//! Everything here is inlined into a [`vectorized!`] block. Each lane computes what the scalar code
//! says, so the bits depend neither on the vector width nor on an element's place.

use std::f32::consts::LOG2_E;

/// Compiles an expression for each vector instruction set, and runs the best that the CPU has.
/// Outside it, `mul_add` is a slow library call on x86.
macro_rules! vectorized {
    ($body:expr) => {
        $crate::cpu::math::run_best(
            #[inline(always)]
            || $body,
        )
    };
}
pub(super) use vectorized;

/// The bound matters: a closure that could be called twice is called through a shim, which is not
/// inlined and so is compiled without the vector instructions.
#[inline(always)]
pub(super) fn run_best<R>(body: impl FnOnce() -> R) -> R {
    pulp::Arch::new().dispatch(body)
}

/// Independent partial results in a reduction: enough to fill the widest vectors twice.
const LANES: usize = 32;

/// Replaces each value with a function of it.
#[inline(always)]
pub(super) fn update(values: &mut [f32], function: impl Fn(f32) -> f32) {
    for value in values {
        *value = function(*value);
    }
}

/// Replaces each value with a function of it and its counterpart.
#[inline(always)]
pub(super) fn combine(values: &mut [f32], others: &[f32], function: impl Fn(f32, f32) -> f32) {
    for (value, &other) in values.iter_mut().zip(others) {
        *value = function(*value, other);
    }
}

/// `values += others`.
pub(super) fn add(values: &mut [f32], others: &[f32]) {
    vectorized!(combine(values, others, |value, other| value + other));
}

/// `sums += left * right`.
pub(super) fn add_products(sums: &mut [f32], left: &[f32], right: &[f32]) {
    vectorized!(for ((sum, left), &right) in sums.iter_mut().zip(left).zip(right) {
        *sum = left.mul_add(right, *sum);
    });
}

/// `values *= others`.
pub(super) fn multiply(values: &mut [f32], others: &[f32]) {
    vectorized!(combine(values, others, |value, other| value * other));
}

/// `values *= factor`.
pub(super) fn scale(values: &mut [f32], factor: f32) {
    vectorized!(update(values, |value| value * factor));
}

/// The sum of `term` over pairs: in `f32` lanes over short runs, and in `f64` across the runs.
#[inline(always)]
pub(super) fn sum_pairs(left: &[f32], right: &[f32], term: impl Fn(f32, f32) -> f32) -> f64 {
    let mut total = 0.0;
    for (left, right) in left.chunks(16 * LANES).zip(right.chunks(16 * LANES)) {
        let ((left, left_rest), (right, right_rest)) =
            (left.as_chunks::<LANES>(), right.as_chunks::<LANES>());
        let mut lanes = [0.0_f32; LANES];
        for (left, right) in left.iter().zip(right) {
            for lane in 0..LANES {
                lanes[lane] += term(left[lane], right[lane]);
            }
        }
        let quarter = |at: usize| (lanes[at] + lanes[at + 8]) + (lanes[at + 16] + lanes[at + 24]);
        let eight: [f64; 8] = std::array::from_fn(|at| f64::from(quarter(at)));
        total += eight.iter().sum::<f64>();
        for (&left, &right) in left_rest.iter().zip(right_rest) {
            total += f64::from(term(left, right));
        }
    }
    total
}

/// The sum of `term` over values.
#[inline(always)]
pub(super) fn sum(values: &[f32], term: impl Fn(f32) -> f32) -> f64 {
    sum_pairs(values, values, |value, _| term(value))
}

/// The larger one; `kept` if either is NaN.
#[inline(always)]
pub(super) fn larger(kept: f32, value: f32) -> f32 {
    if value > kept { value } else { kept }
}

/// The largest value that is not NaN, or minus infinity.
#[inline(always)]
pub(super) fn largest(values: &[f32]) -> f32 {
    let (runs, rest) = values.as_chunks::<LANES>();
    let mut lanes = [f32::NEG_INFINITY; LANES];
    for run in runs {
        combine(&mut lanes, run, larger);
    }
    lanes.iter().chain(rest).copied().fold(f32::NEG_INFINITY, larger)
}

/// A polynomial, given from its highest coefficient down.
#[inline(always)]
fn polynomial<const N: usize>(x: f32, coefficients: [f32; N]) -> f32 {
    let mut value = coefficients[0];
    for &coefficient in &coefficients[1..] {
        value = value.mul_add(x, coefficient);
    }
    value
}

/// `e^x` as a number near 1 and a power of two, for `|x| < 200`.
#[inline(always)]
fn exp_parts(x: f32) -> (f32, i32) {
    // Adding it leaves the nearest integer in the low bits.
    const ROUNDER: f32 = 1.5 * (1 << 23) as f32;
    const LN_2: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];
    const SERIES: [f32; 8] =
        [1.987_569_1e-4, 1.398_199_9e-3, 8.333_452e-3, 4.166_579_6e-2, 0.166_666_66, 0.5, 1.0, 1.0];
    let shifted = x.mul_add(LOG2_E, ROUNDER);
    let power = shifted - ROUNDER;
    let rest = power.mul_add(-LN_2[1], power.mul_add(-LN_2[0], x));
    (polynomial(rest, SERIES), shifted.to_bits().wrapping_sub(ROUNDER.to_bits()) as i32)
}

#[inline(always)]
fn power_of_two(power: i32) -> f32 {
    f32::from_bits((power.wrapping_add(127) << 23) as u32)
}

/// `e^x` within an ulp, down through the subnormal numbers.
#[inline(always)]
pub(super) fn exp(x: f32) -> f32 {
    let (near_one, power) = exp_parts(x.clamp(-105.0, 90.0));
    near_one * power_of_two(power >> 1) * power_of_two(power.wrapping_sub(power >> 1))
}

/// `e^x` for `x < 88`. It is zero where it would be subnormal, which many CPUs are slow at.
#[inline(always)]
pub(super) fn exp_normal(x: f32) -> f32 {
    let (near_one, power) = exp_parts(larger(x, -87.0));
    let value = near_one * power_of_two(power);
    if x < -87.0 { 0.0 } else { value }
}

/// `(sigmoid(x), 1 - sigmoid(x))`, neither by cancellation.
#[inline(always)]
pub(super) fn sigmoids(x: f32) -> (f32, f32) {
    let ratio = exp_normal(-x.abs());
    let high = 1.0 / (1.0 + ratio);
    if x < 0.0 { (ratio * high, high) } else { (high, ratio * high) }
}

/// The hyperbolic tangent, within two ulps.
#[inline(always)]
pub(super) fn tanh(x: f32) -> f32 {
    const SERIES: [f32; 5] =
        [-5.704_988_7e-3, 2.063_908_8e-2, -5.373_971_5e-2, 0.133_314_42, -0.333_332_8];
    let square = x * x;
    let small = (polynomial(square, SERIES) * square).mul_add(x, x);
    let large = sigmoids(2.0 * x.abs()).1.mul_add(-2.0, 1.0);
    if x.abs() < 0.625 { small } else { large }.copysign(x)
}

/// The standard normal distribution's `(cumulative probability, density)`, with a small relative
/// error far into the lower tail, where `1 + erf` would cancel.
#[inline(always)]
pub(super) fn normal(x: f32) -> (f32, f32) {
    // A least-squares fit of `tail * exp(x^2 / 2) / t`, relative to its value, for `|x| < 14.5`.
    const TAIL: [f32; 10] = [
        0.018_967_932,
        -0.075_339_4,
        0.080_180_94,
        -0.008_344_348_5,
        0.042_291_51,
        0.071_292_706,
        0.077_146_396,
        0.094_444_54,
        0.099_618_15,
        0.099_741_586,
    ];
    const PEAK: f32 = 0.398_942_3;
    let distance = x.abs().clamp(0.0, 14.5);
    let exponent = -0.5 * distance * distance;
    let lost = (-0.5 * distance).mul_add(distance, -exponent);
    let bell = exp_normal(exponent) * (1.0 + lost);
    let t = 1.0 / distance.mul_add(0.25, 1.0);
    let tail = polynomial(t, TAIL) * t * bell;
    (if x < 0.0 { tail } else { 1.0 - tail }, PEAK * bell)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The worst error of `function` from `-reach` to `reach`, in units of the last place.
    fn worst_ulps(reach: f32, function: fn(f32) -> f32, exact: fn(f64) -> f64) -> f64 {
        let error = |x: f32| {
            let exact = exact(x.into());
            let rounded = (exact as f32).abs();
            (f64::from(function(x)) - exact).abs() / f64::from(rounded.next_up() - rounded)
        };
        (-50_000..=50_000).map(|step| error(step as f32 * reach / 50_000.0)).fold(0.0, f64::max)
    }

    #[test]
    fn the_functions_are_within_two_ulps() {
        assert!(worst_ulps(104.0, |x| exp(-x.abs()), |x| (-x.abs()).exp()) < 1.5);
        assert!(worst_ulps(88.7, exp, f64::exp) < 1.5);
        assert!(worst_ulps(87.0, exp_normal, f64::exp) < 1.5);
        assert!(worst_ulps(10.0, tanh, f64::tanh) < 2.0);
        assert!(worst_ulps(1e-3, tanh, f64::tanh) < 2.0);
    }

    #[test]
    fn the_ends_and_nan_pass_through() {
        let inputs = [f32::NEG_INFINITY, f32::MIN, f32::MAX, f32::INFINITY];
        assert_eq!(inputs.map(exp), [0.0, 0.0, f32::INFINITY, f32::INFINITY]);
        assert_eq!([f32::NEG_INFINITY, f32::MIN, -1e9, -88.0].map(exp_normal), [0.0; 4]);
        assert_eq!(inputs.map(tanh), [-1.0, -1.0, 1.0, 1.0]);
        assert_eq!(inputs.map(normal), [(0.0, 0.0), (0.0, 0.0), (1.0, 0.0), (1.0, 0.0)]);
        let nan = f32::NAN;
        let results = [exp(nan), exp_normal(nan), tanh(nan), sigmoids(nan).0, normal(nan).0];
        assert!(results.iter().all(|result| result.is_nan()));
    }
}
