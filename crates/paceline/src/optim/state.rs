//! Saving and loading what the optimizer remembers.

use super::{LossScale, Member, Optimizer};
use crate::{Error, Result, StateDict};

const LOSS_SCALE: &str = "loss_scale";
const STEADY_STEPS: &str = "loss_scale.steady_steps";
const UPDATES: &str = "updates";

/// A count is stored as four digits of 16 bits, since a state dictionary holds only `f32`.
const DIGITS: [u32; 4] = [0, 16, 32, 48];

fn digits(count: u64) -> Vec<f32> {
    DIGITS.map(|shift| f32::from((count >> shift) as u16)).into()
}

fn count(digits: &[f32]) -> u64 {
    digits.iter().zip(DIGITS).map(|(&digit, shift)| u64::from(digit as u16) << shift).sum()
}

impl Member {
    fn entry(&self, name: &str) -> String {
        format!("{}.{name}", self.slot)
    }
}

impl Optimizer {
    /// A copy of all that the optimizer remembers, on the host. With the model's
    /// [state dictionary](crate::nn::Module::state_dict) it resumes a run with the same bits.
    ///
    /// The entries are named by each trainable parameter's index, as in `3.first_moment`. They
    /// cover this rank's parameters. Data ranks call it together and get the same, so it loads
    /// under any data degree. Settings, such as the learning rate, are not in it.
    pub fn state_dict(&self) -> Result<StateDict> {
        let mut saved = StateDict::default();
        for (member, state) in self.members.iter().zip(&self.states) {
            for (name, shard) in self.rules[member.group].state_names().iter().zip(&state.buffers) {
                saved.insert(&member.entry(name), &member.parameter.gather(shard)?)?;
            }
            saved.insert_values(member.entry(UPDATES), digits(state.updates));
        }
        if let Some(LossScale { scale, steady_steps }) = self.loss_scale {
            saved.insert_values(LOSS_SCALE.to_owned(), vec![scale]);
            saved.insert_values(STEADY_STEPS.to_owned(), digits(steady_steps.into()));
        }
        Ok(saved)
    }

    /// Takes over what [`Self::state_dict`] gave for the same parameters and algorithms. If a name
    /// is missing or left over, or a shape differs, it changes nothing.
    pub fn load_state_dict(&mut self, saved: &StateDict) -> Result<()> {
        saved.expect_exactly("optimizer", &self.entries())?;
        if self.loss_scale.is_some() {
            let scale = saved.values(LOSS_SCALE)?[0];
            if !(1.0..f32::INFINITY).contains(&scale) {
                let reason =
                    format!("the saved loss scale is {scale}, and must be finite and at least 1");
                return Err(Error::invalid("optimizer", reason));
            }
            let steady_steps = u32::from(count(saved.values(STEADY_STEPS)?) as u16);
            self.loss_scale = Some(LossScale { scale, steady_steps });
        }
        for (member, state) in self.members.iter().zip(&mut self.states) {
            let range = member.parameter.shard()?.range;
            for (name, shard) in self.rules[member.group].state_names().iter().zip(&state.buffers) {
                shard.write(&saved.values(&member.entry(name))?[range.clone()])?;
            }
            state.updates = count(saved.values(&member.entry(UPDATES))?);
        }
        Ok(())
    }

    /// The name and shape of each entry of its state dictionary.
    fn entries(&self) -> Vec<(String, Vec<usize>)> {
        let mut entries = Vec::new();
        for member in &self.members {
            let entry = |name: &&str| (member.entry(name), member.parameter.shape().to_vec());
            entries.extend(self.rules[member.group].state_names().iter().map(entry));
            entries.push((member.entry(UPDATES), vec![DIGITS.len()]));
        }
        if self.loss_scale.is_some() {
            entries.push((LOSS_SCALE.to_owned(), vec![1]));
            entries.push((STEADY_STEPS.to_owned(), vec![DIGITS.len()]));
        }
        entries
    }
}
