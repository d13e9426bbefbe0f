//! `train.epochs` and `optimizer.warmup_share`, which stand for counts of steps once the data is known.

use crate::hf::Json;
use crate::keys::{Checked, require};

/// The two keys of `[train]` that give a run's length. A `--set` of one takes the other's place.
pub(super) const LENGTH_KEYS: [&str; 2] = ["steps", "epochs"];

/// The same for `[optimizer]` and the length of its warm-up.
pub(super) const WARMUP_KEYS: [&str; 2] = ["warmup_steps", "warmup_share"];

/// Refuses a run file that has both of [`WARMUP_KEYS`].
pub(super) fn check_one_warmup(tables: &Json) -> Checked {
    let has = |key| tables.get("optimizer").is_some_and(|section| section.get(key).is_some());
    require!(
        !WARMUP_KEYS.into_iter().all(has),
        "optimizer.warmup_share",
        "stands in place of optimizer.warmup_steps; remove one"
    );
    Ok(())
}

/// Refuses a run file that has both of [`LENGTH_KEYS`], or neither.
pub(super) fn check_one_length(tables: &Json) -> Checked {
    let [steps, epochs] =
        LENGTH_KEYS.map(|key| tables.get("train").is_some_and(|train| train.get(key).is_some()));
    require!(steps || epochs, "train", "needs the key `steps`, or `epochs` in its place");
    require!(!(steps && epochs), "train.epochs", "stands in place of train.steps; remove one");
    Ok(())
}

/// The steps that take `epochs` over `samples`, the last of them filled from the next epoch.
pub(super) fn steps_of(epochs: f64, samples: u64, batch_size: usize) -> u64 {
    let steps = epochs * samples as f64 / batch_size as f64;
    // In binary, 1.1 epochs of 100 samples are a little more than 110.
    ((steps * (1.0 - 4.0 * f64::EPSILON)).ceil() as u64).max(1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn steps_are_rounded_up_but_not_for_an_error_in_the_last_bit() {
        assert_eq!(steps_of(1.0, 9, 4), 3);
        assert_eq!(steps_of(2.0, 10, 4), 5);
        assert_eq!(steps_of(1.1, 100, 1), 110);
        assert_eq!(steps_of(1e-320, 1, 1 << 30), 1);
        assert_eq!(steps_of(1.0, (1 << 40) + 1, 1 << 20), (1 << 20) + 1);
    }
}
