//! Attention through cuDNN's fused kernels.
//!
//! On every path the log-sum-exps are `[batch, heads, sequence]`, as the general kernel's are,
//! so forward and backward fall back independently.

mod call;
mod cudnn;
mod graph;
mod layout;
mod pattern;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::sync::Arc;

use call::Call;
pub(crate) use call::{Operands, variant};
pub(crate) use cudnn::Cudnn;
use cudnn::Handle;
use graph::Plan;
pub(crate) use layout::{AttentionLayout, Pass, workspace_bytes};
use paceline_device::kernel::{Attention, Heads};
use paceline_device::{Buffer, Result};
use pattern::{Entries, Pattern, Slot};

use crate::driver::Context;
use crate::gpu::Gpu;
use crate::libraries::Offer;

/// cuDNN on one stream.
pub(crate) struct FusedAttention {
    plans: HashMap<Pattern, Offer<Plan<Slot>>>,
    handle: Handle,
    deterministic: bool,
}

impl FusedAttention {
    pub fn new(context: &Arc<Context>, deterministic: bool) -> Result<Self> {
        Ok(Self { plans: HashMap::new(), handle: Handle::new(context)?, deterministic })
    }

    /// Enqueues a pass, if cuDNN takes it.
    pub fn launch(
        &mut self,
        gpu: &Gpu,
        operands: Operands<'_>,
        workspace: &Buffer,
    ) -> Result<Offer> {
        let pass = operands.gradients.map_or(Pass::Forward, |_| Pass::backward(self.deterministic));
        let layout = match AttentionLayout::new(operands.forward, pass) {
            Ok(_) if !operands.are_aligned() => {
                return Ok(Err("cuDNN needs tensors aligned to 16 bytes".into()));
            }
            Ok(layout) => layout,
            Err(reason) => return Ok(Err(reason.into())),
        };
        let (handle, version) = (&self.handle, self.handle.api.version());
        let pattern = pattern(operands.forward, pass, layout.part, version);
        let plan = self.plans.entry(pattern).or_insert_with(|| {
            check_support(&pattern, gpu.architecture, version)?;
            let compiled = pattern
                .graph()
                .and_then(|graph| graph.compile(handle, layout.bytes - layout.library));
            compiled.map_err(|error| error.to_string().into())
        });
        match plan {
            Ok(plan) => {
                let workspace = workspace.address();
                // SAFETY: the device has checked the operands, and sized the workspace by the layout.
                unsafe { Call { gpu, handle, plan, pattern, layout, operands, workspace }.run() }
                    .map(Ok)
            }
            Err(refusal) => Ok(Err(Arc::clone(refusal))),
        }
    }
}

/// Whether `call` looks like one step of generating text, where every step has a new length, and
/// is small enough for the general kernel to be done before cuDNN has compiled a plan.
pub(crate) fn is_generation_step(call: &Attention<'_>) -> bool {
    let Heads { batch, sequence, .. } = call.heads;
    let work = call.heads.out_width() as f64 * (sequence as f64).powi(2);
    batch == 1 && sequence % 64 != 0 && work < 2e9
}

fn pattern(call: &Attention<'_>, pass: Pass, mut part: Heads, version: usize) -> Pattern {
    let (whole, visibility) = (call.heads, call.visibility);
    let entries = match visibility.documents {
        Some(documents) => {
            // Room for more documents costs little, and each size needs a plan.
            let bucket = [16, 64].into_iter().find(|&bucket| documents.count <= bucket);
            part.batch = part.batch.min(bucket.unwrap_or(usize::MAX));
            Entries::Documents
        }
        // Up to this version the backward mishandles a last, partial tile unless it has lengths.
        None if pass != Pass::Forward && version <= 91500 && whole.sequence % 128 != 0 => {
            Entries::SequencesWithLengths
        }
        None => Entries::Sequences,
    };
    let window = visibility.window.filter(|&window| window < whole.sequence);
    Pattern {
        pass,
        dtype: call.qkv.dtype(),
        whole,
        part,
        entries,
        causal: visibility.causal,
        window,
    }
}

/// Refuses what cuDNN would accept and then get wrong, according to NVIDIA's own front end.
fn check_support(pattern: &Pattern, architecture: u32, version: usize) -> Offer {
    let Pattern { pass, whole, part, entries, .. } = *pattern;
    let (generation, packed, backward) =
        (architecture / 10, entries == Entries::Documents, pass != Pass::Forward);
    let repeatable = pass == Pass::RepeatableBackward;
    let limits = [
        (
            packed && repeatable && generation != 9,
            "a repeatable backward over masked documents is fast only on Hopper",
        ),
        (
            packed && !matches!(generation, 9 | 10),
            "masking documents is fast only on Hopper and Blackwell data-centre cards",
        ),
        (
            packed && backward && part.head_dim % 16 != 0,
            "masking documents needs a head size that is a multiple of 16",
        ),
        (
            backward && generation != 9 && part.head_dim > 128,
            "cuDNN takes heads of at most 128 on this card",
        ),
        (
            repeatable && generation == 10 && version < 91800,
            "a repeatable backward on this card needs cuDNN 9.18 or later",
        ),
        (
            !packed && part != whole && part.heads * part.sequence % 4 != 0,
            "a repeatable backward needs long sequences to be a multiple of 4 tokens",
        ),
    ];
    limits.iter().find(|(exceeded, _)| *exceeded).map_or(Ok(()), |&(_, reason)| Err(reason.into()))
}
