//! A metric over any number of steps, in constant space.

/// About one for each pixel of a chart's width.
const MAX_BUCKETS: usize = 512;

/// Some consecutive points. The extremes are kept so that no spike is averaged away.
#[derive(Clone, Copy)]
pub(super) struct Bucket {
    count: u64,
    step_sum: f64,
    sum: f64,
    pub(super) low: f64,
    pub(super) high: f64,
}

impl Bucket {
    pub(super) fn step(&self) -> f64 {
        self.step_sum / self.count as f64
    }

    pub(super) fn mean(&self) -> f64 {
        self.sum / self.count as f64
    }

    fn joined(self, other: Self) -> Self {
        Self {
            count: self.count + other.count,
            step_sum: self.step_sum + other.step_sum,
            sum: self.sum + other.sum,
            low: self.low.min(other.low),
            high: self.high.max(other.high),
        }
    }
}

#[derive(Default)]
pub(super) struct Curve {
    buckets: Vec<Bucket>,
    /// A full bucket holds two to the power of this many points.
    halvings: u32,
}

impl Curve {
    /// Adds a point, unless its value is not finite.
    pub(super) fn add(&mut self, step: u64, value: f64) {
        if !value.is_finite() {
            return;
        }
        let point = Bucket { count: 1, step_sum: step as f64, sum: value, low: value, high: value };
        match self.buckets.last_mut() {
            Some(last) if last.count < 1 << self.halvings => *last = last.joined(point),
            _ => {
                if self.buckets.len() == MAX_BUCKETS {
                    let (pairs, _) = self.buckets.as_chunks();
                    self.buckets = pairs.iter().map(|&[a, b]| a.joined(b)).collect();
                    self.halvings += 1;
                }
                self.buckets.push(point);
            }
        }
    }

    pub(super) fn buckets(&self) -> &[Bucket] {
        &self.buckets
    }
}
