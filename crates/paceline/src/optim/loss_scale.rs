//! Dynamic loss scaling, which keeps `f16` gradients within their narrow range.

/// Steps without an overflow after which the scale doubles.
const GROWTH_INTERVAL: u32 = 2000;

/// What the loss is multiplied by before backward.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LossScale {
    /// The factor.
    pub scale: f32,
    /// Steps since it last changed.
    pub steady_steps: u32,
}

impl LossScale {
    /// Whether an overflow could be its own doing.
    pub fn can_shrink(self) -> bool {
        self.scale > 1.0
    }

    /// The scale after a step whose gradient was `finite` or not.
    pub(super) fn after(self, finite: bool) -> Self {
        let scale = match finite {
            false => (self.scale / 2.0).max(1.0),
            true if self.steady_steps + 1 < GROWTH_INTERVAL => {
                return Self { steady_steps: self.steady_steps + 1, ..self };
            }
            true => (self.scale * 2.0).min(2_f32.powi(64)),
        };
        Self { scale, steady_steps: 0 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_halves_down_to_one_and_doubles_after_a_quiet_stretch() {
        let start = LossScale { scale: 2.0, steady_steps: 7 };
        assert_eq!(start.after(false), LossScale { scale: 1.0, steady_steps: 0 });
        assert_eq!(start.after(false).after(false).scale, 1.0);
        let after = |steps| (0..steps).fold(start, |scale, _| scale.after(true)).scale;
        assert_eq!((after(GROWTH_INTERVAL - 8), after(GROWTH_INTERVAL - 7)), (2.0, 4.0));
    }
}
