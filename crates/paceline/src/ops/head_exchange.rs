//! Context parallelism's all-to-all, as in DeepSpeed-Ulysses. Around attention, a rank trades all
//! heads of its share of the tokens for its share of the heads of all tokens, and back.

use paceline_device::Buffer;
use paceline_device::kernel::{Axis, Convert, Fill, Heads, Rearrange, Sum};
use paceline_device::transport::{Collectives, Operation};

use crate::context::TokenSplit;
use crate::tensor::tape::{Backward, Call, Op, Slot};
use crate::{Result, Tensor};

/// The exchanges of one call of attention.
pub(crate) struct HeadExchange {
    pub split: TokenSplit,
    /// The heads that a rank has for its share of the tokens.
    pub all: Heads,
}

impl HeadExchange {
    /// Those that it has for all tokens. With fewer key heads than ranks, several ranks get each.
    pub fn own(&self) -> Heads {
        let (&TokenSplit { batch, sequence, .. }, ranks) = (&self.split, self.split.group.size());
        let (heads, kv_heads) = (self.all.heads / ranks, self.all.kv_heads.div_ceil(ranks));
        Heads { batch, sequence, heads, kv_heads, ..self.all }
    }

    /// The merged queries, keys and values, from `[1, rows, all]` to `[batch, sequence, own]`.
    pub fn to_heads(&self, qkv: Tensor) -> Result<Tensor> {
        let sections = |it: Heads| [it.heads, it.kv_heads, it.kv_heads].map(|n| n * it.head_dim);
        let widths = sections(self.all).into_iter().zip(sections(self.own())).collect();
        Call::new(Exchange { split: self.split.clone(), widths, starts_by_tokens: true })
            .run_one(vec![qkv])
    }

    /// The heads' outputs, the other way.
    pub fn to_tokens(&self, mixed: Tensor) -> Result<Tensor> {
        let widths = vec![(self.all.out_width(), self.own().out_width())];
        Call::new(Exchange { split: self.split.clone(), widths, starts_by_tokens: false })
            .run_one(vec![mixed])
    }
}

/// One direction forward, and the other backward.
struct Exchange {
    split: TokenSplit,
    /// For each section of a token's row: its width with all heads, and with a rank's own.
    widths: Vec<(usize, usize)>,
    starts_by_tokens: bool,
}

/// Where a section lies in the rows that have all heads, and in a message `[ranks, rows, own]`.
struct Section {
    start: usize,
    own_start: usize,
    /// The different parts that it has, and their width.
    parts: usize,
    own_width: usize,
    /// The neighbouring ranks that get each part.
    copies: usize,
}

impl Exchange {
    fn total_widths(&self) -> (usize, usize) {
        self.widths.iter().fold((0, 0), |sum, it| (sum.0 + it.0, sum.1 + it.1))
    }

    fn sections(&self) -> impl Iterator<Item = Section> {
        self.widths.iter().scan((0, 0), |ends, &(width, own_width)| {
            let (start, own_start) = std::mem::replace(ends, (ends.0 + width, ends.1 + own_width));
            let parts = width / own_width;
            let copies = self.split.group.size() / parts;
            Some(Section { start, own_start, parts, own_width, copies })
        })
    }

    /// The copy of a section from the rows with all heads to a message with so many `copies` of it.
    fn axes(&self, section: &Section, copies: usize) -> [Axis; 4] {
        let ((width, own), rows) = (self.total_widths(), self.split.rows());
        [
            (section.parts, section.own_width, copies * rows * own),
            (copies, 0, rows * own),
            (rows, width, own),
            (section.own_width, 1, 1),
        ]
        .map(|(len, input_stride, out_stride)| Axis { len, input_stride, out_stride })
    }

    fn trade(&self, sent: Buffer) -> Result<Buffer> {
        let received = sent.device().allocate(sent.dtype(), sent.len())?;
        self.split.group.run(Operation::AllToAll, &[sent, received.clone()])?;
        Ok(received)
    }

    fn to_heads(&self, x: Tensor) -> Result<Tensor> {
        let (split, (_, own)) = (&self.split, self.total_widths());
        let sent = x.sibling(&[split.group.size(), split.rows(), own])?.buffer;
        for section in self.sections() {
            let (input, out) = (&x.buffer.skip(section.start)?, &sent.skip(section.own_start)?);
            x.launch(Rearrange { input, out, axes: &self.axes(&section, section.copies) })?;
        }
        drop(x);
        let unpadded = self.trade(sent)?.slice(0..split.tokens() * own)?;
        Ok(Tensor::from_buffer(unpadded, &[split.batch, split.sequence, own]))
    }

    /// Padding rows become zeros, and what several ranks have of one head is summed.
    fn to_tokens(&self, x: Tensor) -> Result<Tensor> {
        let (split, (width, own), device) = (&self.split, self.total_widths(), x.device());
        let (rows, dtype) = (split.rows(), x.dtype());
        let mut sent = x.buffer.clone();
        if split.group.size() * rows > split.tokens() {
            sent = x.sibling(&[split.group.size(), rows, own])?.buffer;
            x.launch(Convert { input: &x.buffer, out: &sent.slice(0..x.len())? })?;
            x.launch(Fill { out: &sent.skip(x.len())?, value: 0.0 })?;
        }
        drop(x);
        let mut received = self.trade(sent)?;
        let all = Tensor::empty(&device, dtype, &[1, rows, width])?;
        // Queries come first and have no copies, and one sum serves both keys and values.
        for section in self.sections() {
            if received.len() > section.parts * rows * own {
                let shape = [section.parts, section.copies, rows * own];
                let out = all.sibling(&[section.parts, rows, own])?.buffer;
                all.launch(Sum {
                    input: &received,
                    out: &out,
                    shape,
                    scale: 1.0,
                    accumulate: false,
                })?;
                received = out;
            }
            let axes = self.axes(&section, 1).map(|it| Axis {
                input_stride: it.out_stride,
                out_stride: it.input_stride,
                ..it
            });
            let (input, out) =
                (&received.skip(section.own_start)?, &all.buffer.skip(section.start)?);
            all.launch(Rearrange { input, out, axes: &axes })?;
        }
        Ok(all)
    }

    fn apply(&self, x: Tensor, is_by_tokens: bool) -> Result<Tensor> {
        if is_by_tokens { self.to_heads(x) } else { self.to_tokens(x) }
    }
}

impl Op for Exchange {
    fn name(&self) -> &str {
        "all_to_all"
    }

    fn forward(&self, inputs: Vec<Tensor>) -> Result<Vec<Tensor>> {
        inputs.into_iter().map(|x| self.apply(x, self.starts_by_tokens)).collect()
    }

    fn saves(&self, _: &[bool]) -> Vec<Slot> {
        Vec::new()
    }

    fn backward(&self, pass: &mut Backward<'_>) -> Result<()> {
        let gradient = self.apply(pass.take_gradient()?, !self.starts_by_tokens)?;
        pass.give(0, gradient)
    }
}
