//! How closely two results must agree.

use std::ops::Range;

use paceline_device::kernel::KernelKind;

use super::Outcome;
use super::number::{decode, spacing};

/// What the catalogue promises of an output. NaN and infinity must always match.
#[derive(Clone, Copy, Debug)]
pub enum Agreement {
    /// The same numbers.
    Exact,
    /// The error's norm is at most `tolerance` times the expected norm. So that one wrong element
    /// cannot hide among many, none is off by more than `outliers` times `tolerance` times the sum
    /// of its own size and the typical size.
    Norm {
        tolerance: f64,
        outliers: f64,
        /// Replaces a smaller `tolerance` on a GPU, whose tensor cores round partial sums.
        on_gpu: f64,
    },
    /// Each element is within this of its own size, where the small ones matter as much as the large.
    Each(f64),
    /// Only the same back end reads it.
    Private,
}

type Expected<'a> = &'a (dyn Fn(usize) -> f64 + Sync);

/// Sums over some elements.
#[derive(Default)]
struct Tally {
    error_squares: f64,
    expected_squares: f64,
    finite: usize,
    /// The elements that are too far off, and the first of them.
    wrong: usize,
    first_wrong: Option<usize>,
}

impl Outcome {
    pub fn len(&self) -> usize {
        self.bytes.len() / self.dtype.size()
    }

    pub fn get(&self, index: usize) -> f64 {
        decode(self.dtype, &self.bytes, index)
    }

    fn tally_run(
        &self,
        run: Range<usize>,
        expected: Expected<'_>,
        [relative, absolute]: [f64; 2],
    ) -> Tally {
        let mut tally = Tally::default();
        for index in run {
            let (got, expected) = (self.get(index), expected(index));
            let mut right = got == expected || (got.is_nan() && expected.is_nan());
            if expected.is_finite() && got.is_finite() {
                tally.error_squares += (got - expected) * (got - expected);
                tally.expected_squares += expected * expected;
                tally.finite += 1;
                right = (got - expected).abs() <= relative * expected.abs() + absolute;
            }
            if !right {
                tally.wrong += 1;
                tally.first_wrong = tally.first_wrong.or(Some(index));
            }
        }
        tally
    }

    /// Shares long outputs among threads, since this code is not optimized in a test build.
    fn tally(&self, expected: Expected<'_>, allowed: [f64; 2]) -> Tally {
        let (len, size) = (self.len(), self.len().div_ceil(16).max(1 << 15));
        let run = |start: usize| self.tally_run(start..len.min(start + size), expected, allowed);
        std::thread::scope(|scope| {
            let others: Vec<_> =
                (size..len).step_by(size).map(|start| scope.spawn(move || run(start))).collect();
            let first = run(0);
            others.into_iter().map(|other| other.join().unwrap()).fold(first, |all, part| Tally {
                error_squares: all.error_squares + part.error_squares,
                expected_squares: all.expected_squares + part.expected_squares,
                finite: all.finite + part.finite,
                wrong: all.wrong + part.wrong,
                first_wrong: all.first_wrong.or(part.first_wrong),
            })
        })
    }

    /// Holds the output against the `expected` value of each element.
    pub fn compare(&self, expected: Expected<'_>, is_gpu: bool) -> Result<(), String> {
        let least = spacing(self.dtype, 0.0);
        let (tolerance, allowed) = match self.agreement {
            Agreement::Private => return Ok(()),
            Agreement::Exact => (0.0, [0.0; 2]),
            Agreement::Each(tolerance) => {
                (tolerance, [tolerance, least.max(f32::MIN_POSITIVE.into())])
            }
            Agreement::Norm { tolerance, outliers, on_gpu } => {
                let tolerance = if is_gpu { tolerance.max(on_gpu) } else { tolerance };
                let Tally { expected_squares, finite, .. } = self.tally(expected, [0.0; 2]);
                let typical = (expected_squares / finite.max(1) as f64).sqrt();
                (tolerance, [outliers * tolerance, outliers * tolerance * typical + least])
            }
        };
        let tally = self.tally(expected, allowed);
        let error = (tally.error_squares / tally.expected_squares.max(f64::MIN_POSITIVE)).sqrt();
        let heading = format!(
            "{}.{} has a relative error of {error:.1e} ({tolerance:.1e} allowed)",
            self.kernel, self.name
        );
        match tally.first_wrong {
            Some(index) => Err(format!(
                "{heading}; {} of {} elements are wrong, the first [{index}] = {:e}, not {:e}",
                tally.wrong,
                self.len(),
                self.get(index),
                expected(index)
            )),
            None if error > tolerance => Err(heading),
            None => Ok(()),
        }
    }
}

/// Passes if all do, and otherwise gives every complaint.
pub fn all(checks: impl IntoIterator<Item = Result<(), String>>) -> Result<(), String> {
    let errors: Vec<_> = checks.into_iter().filter_map(Result::err).collect();
    if errors.is_empty() { Ok(()) } else { Err(errors.join("\n    ")) }
}

/// Demands the same bits of two runs of a row, but for the kernel `except`.
pub fn same_bits(
    left: &[Outcome],
    right: &[Outcome],
    except: Option<KernelKind>,
) -> Result<(), String> {
    all(left.iter().zip(right).map(|(left, right)| {
        if left.bytes == right.bytes || except == Some(left.kernel) {
            return Ok(());
        }
        Err(format!("{}.{} differs between two runs", left.kernel, left.name))
    }))
}
