//! Attention through cuDNN's fused kernels.
//!
//! On every path the log-sum-exps are `[batch, heads, sequence]`, as the general kernel's are,
//! so forward and backward fall back independently.

mod call;
mod cudnn;
mod graph;
mod layout;
mod pattern;
mod single_tokens;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::sync::Arc;

use call::{Call, taken_documents};
pub(crate) use call::{Operands, variants};
pub(crate) use cudnn::Cudnn;
use cudnn::Handle;
use graph::Plan;
use layout::{AttentionLayout, Entries, MOST_DOCUMENTS};
pub(crate) use layout::{Pass, workspace_bytes};
use paceline_device::kernel::{Attention, Heads};
use paceline_device::{Buffer, Result};
use pattern::{Pattern, Slot};

use crate::driver::Context;
use crate::gpu::Gpu;
use crate::libraries::Offer;

/// cuDNN on one stream.
pub(crate) struct FusedAttention {
    plans: HashMap<Pattern, Offer<Plan<Slot>>>,
    handle: Handle,
    deterministic: bool,
    /// The card whose graphs it builds, where a test tries those of another.
    #[cfg(test)]
    pub posing_as: Option<u32>,
}

impl FusedAttention {
    pub fn new(context: &Arc<Context>, deterministic: bool) -> Result<Self> {
        Ok(Self {
            plans: HashMap::new(),
            handle: Handle::new(context)?,
            deterministic,
            #[cfg(test)]
            posing_as: None,
        })
    }

    /// Enqueues a pass, if cuDNN takes it.
    pub fn launch(
        &mut self,
        gpu: &Gpu,
        operands: Operands<'_>,
        workspace: &Buffer,
    ) -> Result<Offer> {
        let pass = operands.gradients.map_or(Pass::Forward, |_| Pass::backward(self.deterministic));
        let (handle, version) = (&self.handle, self.handle.api.version());
        let architecture = gpu.architecture;
        #[cfg(test)]
        let architecture = self.posing_as.unwrap_or(architecture);
        let entries = entries(operands.forward, pass, architecture, version);
        let layout = match AttentionLayout::new(operands.forward, entries, pass) {
            Ok(_) if !operands.are_aligned() => {
                return Ok(Err("cuDNN needs tensors aligned to 16 bytes".into()));
            }
            Ok(layout) => layout,
            Err(reason) => return Ok(Err(reason.into())),
        };
        let pattern = pattern(operands.forward, entries, pass, layout.part);
        let plan = self.plans.entry(pattern).or_insert_with(|| {
            check_support(&pattern, architecture, version)?;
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
    batch == 1 && !sequence.is_multiple_of(64) && work < 2e9
}

fn entries(call: &Attention<'_>, pass: Pass, architecture: u32, version: usize) -> Entries {
    match call.visibility.documents {
        Some(_) => documents_on(architecture),
        // Up to this version the backward mishandles a last, partial tile unless it has lengths.
        None if pass != Pass::Forward
            && version <= 91500
            && !call.heads.sequence.is_multiple_of(128) =>
        {
            Entries::SequencesWithLengths
        }
        None => Entries::Sequences,
    }
}

fn documents_on(architecture: u32) -> Entries {
    if matches!(architecture / 10, 9 | 10) { Entries::Documents } else { Entries::PaddedDocuments }
}

/// What one call takes of padded documents. Shorter ones leave room for more, but each size needs a plan.
fn padded_part(whole: Heads, longest: usize) -> Heads {
    let sequence = longest.next_power_of_two().max(256).min(whole.sequence);
    Heads { batch: (whole.tokens() / sequence).min(MOST_DOCUMENTS), sequence, ..whole }
}

fn pattern(call: &Attention<'_>, entries: Entries, pass: Pass, mut part: Heads) -> Pattern {
    let (whole, visibility) = (call.heads, call.visibility);
    match visibility.documents {
        Some(documents) if entries == Entries::PaddedDocuments => {
            part = padded_part(whole, documents.lengths.iter().copied().max().unwrap_or(0));
        }
        Some(documents) => {
            // Room for more documents costs little, and each size needs a plan.
            let count = taken_documents(documents);
            let bucket = [16, 64].into_iter().find(|&bucket| count <= bucket);
            part.batch = part.batch.min(bucket.unwrap_or(usize::MAX));
        }
        None => {}
    }
    let window = visibility.window.filter(|&window| window < part.sequence);
    Pattern {
        pass,
        dtype: call.qkv.dtype(),
        whole,
        part,
        entries,
        scale: call.scale.to_bits(),
        causal: visibility.causal,
        window,
    }
}

/// Refuses what cuDNN would accept and then get wrong, according to NVIDIA's own front end.
fn check_support(pattern: &Pattern, architecture: u32, version: usize) -> Offer {
    let Pattern { pass, whole, part, entries, .. } = *pattern;
    let (generation, packed, backward) =
        (architecture / 10, entries.are_documents(), pass != Pass::Forward);
    let repeatable = pass == Pass::RepeatableBackward;
    let limits = [
        (
            packed && repeatable && generation != 9,
            "a repeatable backward over masked documents is fast only on Hopper",
        ),
        (
            packed && !matches!(generation, 8 | 9 | 10 | 12),
            "cuDNN is not known to mask documents on this card",
        ),
        (
            entries == Entries::PaddedDocuments && version < 91801,
            "masking documents on this card needs cuDNN 9.18.1 or later",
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
