//! Runs one attention pass as a loop of calls of a plan.

use paceline_device::kernel::{Attention, AttentionBackward, Documents};
use paceline_device::{Address, Buffer, Result};

use super::cudnn::Handle;
use super::graph::{ALIGNMENT, Plan};
use super::layout::{AttentionLayout, Entries, MOST_DOCUMENTS, Pass};
use super::pattern::{Pattern, Role, Slot};
use super::single_tokens;
use crate::compiler::{Source, Variant, source};
use crate::gpu::{Argument, Function, Geometry, Gpu, arguments};

const DOCUMENTS: Source = source!("documents.cu");
const THREADS: usize = 1024;
const DEFINES: [&str; 2] = ["THREADS=1024", "MOST_DOCUMENTS=256"];
const _: () = assert!(MOST_DOCUMENTS == 256);

/// How the kernels that assist cuDNN are compiled.
pub(crate) fn variants() -> [Variant; 2] {
    [(DOCUMENTS, DEFINES.map(String::from).into()), (single_tokens::SOURCE, Vec::new())]
        .map(|(source, defines)| Variant { source, defines, preload: true, oldest: 80 })
}

/// A pass's buffers.
#[derive(Clone, Copy)]
pub(crate) struct Operands<'a> {
    pub(super) forward: &'a Attention<'a>,
    /// For the backward: the gradients of the output and of the merged buffer.
    pub(super) gradients: Option<[&'a Buffer; 2]>,
}

impl<'a> Operands<'a> {
    pub fn forward(call: &'a Attention<'a>) -> Self {
        Self { forward: call, gradients: None }
    }

    pub fn backward(call: &'a AttentionBackward<'a>) -> Self {
        Self { forward: &call.forward, gradients: Some([call.gradient, call.out]) }
    }

    pub(super) fn are_aligned(&self) -> bool {
        let Attention { qkv, out, log_sum_exp, .. } = self.forward;
        let mut buffers =
            [*qkv, out, log_sum_exp].into_iter().chain(self.gradients.into_iter().flatten());
        buffers.all(|buffer| buffer.address() % ALIGNMENT == 0)
    }
}

/// Everything that a pass runs on.
pub(super) struct Call<'a> {
    pub gpu: &'a Gpu,
    pub handle: &'a Handle,
    pub plan: &'a Plan<Slot>,
    pub pattern: Pattern,
    pub layout: AttentionLayout,
    pub operands: Operands<'a>,
    pub workspace: Address,
}

impl Call<'_> {
    /// Enqueues the pass.
    ///
    /// # Safety
    /// The operands must be checked and aligned; the pattern, plan and layout theirs; and the
    /// workspace of the layout's size.
    pub unsafe fn run(&self) -> Result<()> {
        self.handle.set_stream(&self.gpu.stream)?;
        let Pattern { whole, part, entries, .. } = self.pattern;
        if entries == Entries::SequencesWithLengths {
            let (driver, stream) = (self.gpu.context.driver, self.gpu.stream.raw());
            let lengths = self.scratch(self.layout.lengths);
            // SAFETY: the layout has room for a length for each sequence.
            unsafe { driver.cuMemsetD32Async(lengths, part.sequence as u32, part.batch, stream) }
                .check("fill memory")?;
        }
        let documents = self.operands.forward.visibility.documents;
        for kv_head in (0..whole.kv_heads).step_by(part.kv_heads) {
            match documents {
                Some(documents) => self.over_documents(documents, kv_head)?,
                None => (0..whole.batch)
                    .step_by(part.batch)
                    .try_for_each(|sequence| self.execute(sequence, kv_head))?,
            }
        }
        let (Some(documents), Operands { forward, gradients }) = (documents, self.operands) else {
            return Ok(());
        };
        // SAFETY: the caller vouches for the operands, and a layout exists only for 16 bits.
        unsafe { single_tokens::launch(self.gpu, forward, gradients, documents) }
    }

    /// cuDNN's log-sum-exps are by token or by document here. They are kept by head, as on every
    /// other path.
    fn over_documents(&self, documents: Documents<'_>, kv_head: usize) -> Result<()> {
        let Pattern { part, pass, entries, .. } = self.pattern;
        let (forward, padded) = (pass == Pass::Forward, entries == Entries::PaddedDocuments);
        if !padded && !forward {
            self.move_log_sum_exp(kv_head)?;
        }
        for first in (0..taken_documents(documents)).step_by(part.batch) {
            self.locate(documents.positions, first)?;
            if padded && !forward {
                self.move_padded_log_sum_exp()?;
            }
            self.execute(0, kv_head)?;
            if padded && forward {
                self.move_padded_log_sum_exp()?;
            }
        }
        if !padded && forward { self.move_log_sum_exp(kv_head) } else { Ok(()) }
    }

    fn execute(&self, sequence: usize, kv_head: usize) -> Result<()> {
        let address = |slot| self.address(slot, sequence, kv_head);
        // SAFETY: parts divide the whole, so each lies within the buffers that `run` vouches for.
        unsafe { self.plan.execute(self.handle, address, self.scratch(self.layout.library)) }
    }

    fn scratch(&self, offset: usize) -> Address {
        self.workspace + offset as Address
    }

    /// Where a tensor starts in the call that begins with that sequence and key head.
    fn address(&self, slot: Slot, sequence: usize, kv_head: usize) -> Address {
        let (whole, layout, forward) = (self.pattern.whole, &self.layout, self.operands.forward);
        let (token, head) = (sequence * whole.sequence, kv_head * (whole.heads / whole.kv_heads));
        let [out_gradient, qkv_gradient] =
            self.operands.gradients.unwrap_or([forward.out, forward.qkv]);
        let at = |buffer: &Buffer, element: usize| {
            buffer.address() + (element * buffer.dtype().size()) as Address
        };
        let in_out = token * whole.out_width() + head * whole.head_dim;
        let in_merged = |role| {
            let head = match role {
                Role::Query => head,
                Role::Key => whole.heads + kv_head,
                Role::Value => whole.heads + whole.kv_heads + kv_head,
            };
            token * whole.qkv_width() + head * whole.head_dim
        };
        match slot {
            Slot::Input(role) => at(forward.qkv, in_merged(role)),
            Slot::InputGradient(role) => at(qkv_gradient, in_merged(role)),
            Slot::Out => at(forward.out, in_out),
            Slot::OutGradient => at(out_gradient, in_out),
            Slot::LogSumExp if self.pattern.entries.are_documents() => {
                self.scratch(layout.log_sum_exp)
            }
            Slot::LogSumExp => {
                at(forward.log_sum_exp, (sequence * whole.heads + head) * whole.sequence)
            }
            Slot::RowSums => self.scratch(layout.row_sums),
            Slot::QuerySums => self.scratch(layout.query_sums),
            Slot::PerHead(role) => self.scratch(layout.per_head[usize::from(role == Role::Value)]),
            Slot::Lengths => self.scratch(layout.lengths),
            Slot::Starts(index) => self.scratch(layout.starts[index]),
        }
    }

    fn assistant(&self, name: &str) -> Result<Function> {
        self.gpu.function(DOCUMENTS, &DEFINES, name)
    }

    /// Writes the lengths and starts of one call's documents.
    fn locate(&self, positions: &Buffer, first: usize) -> Result<()> {
        let Pattern { whole, part, .. } = self.pattern;
        let widths = [whole.qkv_width(), whole.out_width(), part.heads].map(|width| width as u64);
        let starts = Argument::of([self.layout.starts.map(|offset| self.scratch(offset)), widths]);
        let [tokens, sequence, first, count, longest] =
            [whole.tokens(), whole.sequence, first, part.batch, part.sequence]
                .map(|size| size as u32);
        let lengths = self.scratch(self.layout.lengths);
        let arguments =
            arguments![positions, tokens, sequence, first, count, longest, lengths, starts];
        // SAFETY: there is a position for each token, and the layout has room for the tables.
        unsafe {
            self.gpu.launch(
                self.assistant("locate_documents")?,
                Geometry::new(1, THREADS),
                &arguments,
            )
        }
    }

    /// Takes one part's log-sum-exps out of the workspace after a forward, or else into it.
    fn move_log_sum_exp(&self, kv_head: usize) -> Result<()> {
        let Pattern { whole, part, pass, .. } = self.pattern;
        let skipped = kv_head * (whole.heads / whole.kv_heads) * whole.sequence;
        let by_head = self.operands.forward.log_sum_exp.skip(skipped)?;
        let (by_token, len) = (self.scratch(self.layout.log_sum_exp), whole.tokens() * part.heads);
        let arguments = arguments![
            &by_head,
            by_token,
            len,
            whole.sequence,
            part.heads,
            whole.heads,
            pass == Pass::Forward
        ];
        let geometry = Geometry::new(len.div_ceil(256), 256);
        // SAFETY: the part's heads lie within the whole's, and the layout has room for them.
        unsafe { self.gpu.launch(self.assistant("move_log_sum_exp")?, geometry, &arguments) }
    }

    /// The same for the documents of one call, which takes all heads.
    fn move_padded_log_sum_exp(&self) -> Result<()> {
        let (Pattern { whole, part, pass, .. }, layout) = (self.pattern, &self.layout);
        let [by_document, lengths, starts] =
            [layout.log_sum_exp, layout.lengths, layout.starts[2]].map(|at| self.scratch(at));
        let len = part.tokens() * part.heads;
        let arguments = arguments![
            self.operands.forward.log_sum_exp,
            by_document,
            lengths,
            starts,
            len,
            whole.sequence,
            whole.heads,
            part.sequence,
            pass == Pass::Forward
        ];
        let geometry = Geometry::new(len.div_ceil(256), 256);
        // SAFETY: the located documents lie within the batch, and the layout has room for a call's.
        unsafe { self.gpu.launch(self.assistant("move_padded_log_sum_exp")?, geometry, &arguments) }
    }
}

/// How many of the documents cuDNN takes: those of two tokens or more.
pub(super) fn taken_documents(documents: Documents<'_>) -> usize {
    documents.lengths.iter().filter(|&&length| length > 1).count()
}
