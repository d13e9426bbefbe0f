//! How attention is cut into calls of cuDNN, and what lies where in its workspace.

use paceline_device::kernel::{Attention, Heads};
use paceline_device::{ALIGNMENT, DType};

const MIB: usize = 1 << 20;

/// cuDNN pads sequences to a multiple of at most this.
const TILE: usize = 128;

/// The most documents that one call of cuDNN takes.
pub(crate) const MOST_DOCUMENTS: usize = 256;

/// A repeatable backward stores the gradient of every score. It takes only as many heads at a time
/// as keep those within this, but at least the heads that share one key head.
const SCORE_BYTES: usize = 512 * MIB;

/// What cuDNN needs for a pass of `call`; nothing if it cannot take that on any card.
pub(crate) fn workspace_bytes(call: &Attention<'_>, pass: Pass) -> usize {
    let kinds: &[Entries] = match call.visibility.documents {
        Some(_) => &[Entries::Documents, Entries::PaddedDocuments],
        None => &[Entries::Sequences],
    };
    let layouts =
        kinds.iter().filter_map(|&entries| AttentionLayout::new(call, entries, pass).ok());
    layouts.map(|layout| layout.bytes).max().unwrap_or(0)
}

fn product(factors: &[usize]) -> usize {
    factors.iter().fold(1, |product, &factor| product.saturating_mul(factor))
}

/// The largest divisor of `whole` that is at most `limit`, and at least one.
fn largest_part(whole: usize, limit: usize) -> usize {
    (1..=limit.min(whole)).rev().find(|&part| whole.is_multiple_of(part)).unwrap_or(1)
}

/// One of cuDNN's fused attention kernels.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Pass {
    /// The forward, which is always repeatable.
    Forward,
    /// The faster backward, which adds up the queries' gradient in any order.
    AtomicBackward,
    /// The backward that gives the same bits on every run.
    RepeatableBackward,
}

impl Pass {
    /// The backward of a device that is `deterministic` or not.
    pub fn backward(deterministic: bool) -> Self {
        if deterministic { Self::RepeatableBackward } else { Self::AtomicBackward }
    }
}

/// What lies along the first axis of a call of cuDNN.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Entries {
    /// Whole sequences.
    Sequences,
    /// The same, with their length stated in memory as well.
    SequencesWithLengths,
    /// Documents, whose lengths and starts are in memory.
    Documents,
    /// The same, but the log-sum-exps and all scratch give each document the room of the longest.
    /// cuDNN has only this form for cards other than Hopper and data-centre Blackwell.
    PaddedDocuments,
}

impl Entries {
    pub fn are_documents(self) -> bool {
        matches!(self, Self::Documents | Self::PaddedDocuments)
    }
}

/// How attention is cut into calls of cuDNN, and the byte offsets of its workspace's parts.
#[derive(Clone, Copy, Debug)]
pub(crate) struct AttentionLayout {
    /// What one call takes. With documents, `batch` is the most documents in it. Padded ones may
    /// instead be more and shorter, in the same number of tokens.
    pub part: Heads,
    /// `i32`, `[part.batch]`: the length of each sequence or document.
    pub lengths: usize,
    /// With documents, `i64`, `[part.batch + 1]`: where each starts in the merged buffer, in the
    /// output and in the log-sum-exps.
    pub starts: [usize; 3],
    /// With documents: the log-sum-exps as cuDNN wants them, one for each token and head.
    pub log_sum_exp: usize,
    /// Backward: each row's product of the output and its gradient.
    pub row_sums: usize,
    /// Atomic backward: the queries' gradient in `f32`.
    pub query_sums: usize,
    /// Backward with documents: the keys' and the values' gradient for each query head. cuDNN
    /// spaces their rows so widely that those of the values fit between those of the keys.
    pub per_head: [usize; 2],
    /// cuDNN's own workspace, which runs to the end.
    pub library: usize,
    /// The size of the whole.
    pub bytes: usize,
}

impl AttentionLayout {
    /// The layout for `call`, or why cuDNN cannot take it on any card.
    pub fn new(call: &Attention<'_>, entries: Entries, pass: Pass) -> Result<Self, &'static str> {
        let Heads { sequence, head_dim, .. } = call.heads;
        let limits = [
            (call.qkv.dtype() == DType::F32, "cuDNN has no fused attention in f32; use bf16"),
            (call.dropout.is_some(), "cuDNN cannot draw our masks; turn attention dropout off"),
            (call.visibility.bias.is_some(), "only causal and full attention have a fast kernel"),
            (head_dim % 8 != 0 || head_dim > 256, "cuDNN needs a head size of 8, 16, ... 256"),
            (call.qkv.is_empty() || sequence < 2, "cuDNN needs sequences of two tokens or more"),
            (call.heads.tokens() > i32::MAX as usize, "cuDNN counts tokens in 32 bits"),
            (
                entries == Entries::PaddedDocuments && pass == Pass::RepeatableBackward,
                "a repeatable backward over masked documents is fast only on Hopper",
            ),
        ];
        match limits.iter().find(|(exceeded, _)| *exceeded) {
            Some((_, reason)) => Err(reason),
            None => Ok(Self::of_shape(call.heads, entries, pass)),
        }
    }

    /// The layout for a shape that [`Self::new`] accepts. It does not depend on the number of
    /// documents, which is data.
    pub fn of_shape(whole: Heads, entries: Entries, pass: Pass) -> Self {
        let (documents, packed) = (entries.are_documents(), entries == Entries::Documents);
        let part = Self::part(whole, packed, pass);
        let group = whole.heads / whole.kv_heads;
        // Packed scratch is addressed like the merged buffer, whichever documents a call takes.
        let (spanned, query_width) =
            if packed { (whole, whole.qkv_width()) } else { (part, part.out_width()) };
        let row_bytes = product(&[spanned.tokens(), part.heads, size_of::<f32>()]);
        let backward = pass != Pass::Forward;

        let mut end = 0_usize;
        let mut take = |needed: bool, bytes: usize| {
            let start = end;
            if needed {
                end = end.saturating_add(product(&[bytes.div_ceil(ALIGNMENT), ALIGNMENT]));
            }
            start
        };
        let most_entries = if documents { MOST_DOCUMENTS } else { part.batch };
        let lengths = take(true, most_entries * size_of::<i32>());
        let starts = [(); 3].map(|()| take(documents, (most_entries + 1) * size_of::<i64>()));
        let log_sum_exp = take(documents, row_bytes);
        let row_sums = take(backward, row_bytes);
        let query_sums =
            take(pass == Pass::AtomicBackward, product(&[spanned.tokens(), query_width, 4]));
        let keys = take(
            backward && packed && group > 1,
            product(&[whole.tokens(), query_width, group, 2]),
        );
        let library = take(true, Self::library_bytes(part, packed, pass));
        let per_head = [keys, keys.saturating_add(2 * whole.out_width())];
        Self {
            part,
            lengths,
            starts,
            log_sum_exp,
            row_sums,
            query_sums,
            per_head,
            library,
            bytes: end,
        }
    }

    fn part(whole: Heads, packed: bool, pass: Pass) -> Heads {
        let batch = if packed { MOST_DOCUMENTS } else { whole.batch };
        if pass != Pass::RepeatableBackward {
            return Heads { batch, ..whole };
        }
        let group = whole.heads / whole.kv_heads;
        let fitting = SCORE_BYTES / product(&[group, score_bytes(whole.sequence)]);
        let kv_heads = largest_part(whole.kv_heads, fitting);
        let batch = largest_part(batch, fitting / whole.kv_heads);
        Heads { batch, heads: kv_heads * group, kv_heads, ..whole }
    }

    fn library_bytes(part: Heads, packed: bool, pass: Pass) -> usize {
        let mut bytes = MIB;
        if pass != Pass::Forward && !packed && part.heads > part.kv_heads {
            // The keys' and the values' gradient for each query head.
            bytes += product(&[2, part.tokens(), part.out_width(), 2]);
        }
        if pass == Pass::AtomicBackward && !packed {
            // Ampere's and Ada's kernel keeps a sum of its own for the queries' gradient.
            bytes +=
                product(&[part.batch, part.sequence.next_multiple_of(TILE), part.out_width(), 4]);
        }
        if pass == Pass::RepeatableBackward {
            bytes = bytes.saturating_add(product(&[
                part.batch,
                part.heads,
                score_bytes(part.sequence),
            ]));
        }
        bytes
    }
}

/// One head's scores in 16 bits, in whole tiles.
fn score_bytes(sequence: usize) -> usize {
    let padded = sequence.next_multiple_of(TILE);
    product(&[padded, padded, 2])
}

#[cfg(test)]
mod tests {
    use super::*;

    const LLAMA_1B: Heads =
        Heads { batch: 8, sequence: 2048, heads: 32, kv_heads: 8, head_dim: 64 };

    #[test]
    fn attention_keeps_its_workspace_small() {
        let mebibytes =
            |entries, pass| AttentionLayout::of_shape(LLAMA_1B, entries, pass).bytes / MIB;
        let passes = [Pass::Forward, Pass::AtomicBackward, Pass::RepeatableBackward];
        assert_eq!(passes.map(|pass| mebibytes(Entries::Sequences, pass)), [1, 387, 545]);
        assert_eq!(passes.map(|pass| mebibytes(Entries::Documents, pass)), [3, 581, 901]);
        assert_eq!(mebibytes(Entries::PaddedDocuments, Pass::AtomicBackward), 389);
    }

    #[test]
    fn a_repeatable_backward_is_cut_into_equal_parts() {
        let part = |batch, sequence| {
            let whole = Heads { batch, sequence, ..LLAMA_1B };
            let part =
                AttentionLayout::of_shape(whole, Entries::Sequences, Pass::RepeatableBackward).part;
            [part.batch, part.heads, part.kv_heads]
        };
        assert_eq!(part(12, 1024), [6, 32, 8]);
        assert_eq!(part(3, 2048), [1, 32, 8]);
        assert_eq!(part(2, 4096), [1, 16, 4]);
        assert_eq!(part(2, 1 << 20), [1, 4, 1]);
    }
}
