//! Self-attention and rotary positions, on merged queries, keys and values.

use super::check::{Check, Checker, dense};
use super::{AbsMax, HeadNorms, Kernel, Mask};
use crate::{Buffer, DType, Result};

/// The shape of a `[batch, sequence, heads + 2 * kv_heads, head_dim]` buffer: for each token its
/// queries, then its keys, then its values.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Heads {
    /// Sequences.
    pub batch: usize,
    /// Tokens in each.
    pub sequence: usize,
    /// Query heads.
    pub heads: usize,
    /// Key heads, and value heads. Each serves `heads / kv_heads` consecutive query heads.
    pub kv_heads: usize,
    /// Elements in a head.
    pub head_dim: usize,
}

impl Heads {
    /// Tokens in all sequences.
    pub fn tokens(&self) -> usize {
        dense(&[self.batch, self.sequence])
    }

    /// Elements for each token in the merged buffer.
    pub fn qkv_width(&self) -> usize {
        (self.heads + 2 * self.kv_heads) * self.head_dim
    }

    /// Elements for each token in attention's output.
    pub fn out_width(&self) -> usize {
        self.heads * self.head_dim
    }

    /// What most models multiply their scores by: `1 / sqrt(head_dim)`.
    pub fn usual_scale(&self) -> f32 {
        (self.head_dim as f64).sqrt().recip() as f32
    }
}

/// Rotates the first `width` elements of each query and key head in place: with `x` and `y` the same
/// element of their two halves, `(x, y)` becomes `(x * cos - y * sin, y * cos + x * sin)`.
#[derive(Clone, Copy, Debug)]
pub struct Rope<'a> {
    /// The shape of `qkv`.
    pub heads: Heads,
    /// The merged buffer.
    pub qkv: &'a Buffer,
    /// `f32`, `[sequence or more, width]`: for each position its cosines, then its sines.
    pub table: &'a Buffer,
    /// The rotated elements of a head.
    pub width: usize,
    /// `i32`, `[tokens]`, clamped to the table. By default a token's index in its sequence.
    pub positions: Option<&'a Buffer>,
    /// Rotates the other way, which is the backward.
    pub inverse: bool,
}

impl Rope<'_> {
    /// The positions in the table.
    pub fn rows(&self) -> usize {
        self.table.len().checked_div(self.width).unwrap_or(0)
    }
}

impl Check for Rope<'_> {
    fn check(&self, checker: &mut Checker<'_>) -> Result<()> {
        let Heads { sequence, heads, kv_heads, head_dim, .. } = self.heads;
        let (tokens, width) = (self.heads.tokens(), self.width);
        checker.require(
            width % 2 == 0 && (1..=head_dim).contains(&width),
            format_args!("cannot rotate {width} elements of a head of {head_dim} in pairs"),
        )?;
        let (len, rotated) =
            (dense(&[tokens, self.heads.qkv_width()]), dense(&[tokens, heads + kv_heads, width]));
        checker.spanning("qkv", self.qkv, checker.float(self.qkv)?, len, dense(&[2, rotated]))?;
        let angles = dense(&[sequence, width]);
        checker.spanning("table", self.table, DType::F32, angles, angles)?;
        checker.exact("positions", self.positions, DType::I32, tokens)
    }
}

/// Where documents start within the sequences.
#[derive(Clone, Copy, Debug)]
pub struct Documents<'a> {
    /// `i32`, `[tokens]`: each token's index within its document. Every sequence starts with 0.
    pub positions: &'a Buffer,
    /// The same documents in order, for the host, which then never waits to learn how much work
    /// they are.
    pub lengths: &'a [usize],
}

impl Documents<'_> {
    /// The lengths of the documents that have these positions.
    pub fn lengths_of(positions: &[i32]) -> Vec<usize> {
        positions.chunk_by(|_, &next| next != 0).map(<[i32]>::len).collect()
    }
}

/// Dropout on the attention weights. The weight of key `k` for query `q` of head `h` in sequence
/// `b` is element `b * sample_stride + (h * sequence + q) * sequence + k` of the mask.
#[derive(Clone, Copy, Debug)]
pub struct WeightDropout {
    /// What to keep.
    pub mask: Mask,
    /// Weights in one sequence, over the heads of all ranks.
    pub sample_stride: u64,
}

/// Which keys a query sees. A query that sees none gives zeros, and has no gradient.
#[derive(Clone, Copy, Debug, Default)]
pub struct Visibility<'a> {
    /// Query `q` sees key `k` only if `k <= q`.
    pub causal: bool,
    /// With `causal`: and only if `q - k < window`.
    pub window: Option<usize>,
    /// With `causal`: and only if `q - k <= positions[q]`.
    pub documents: Option<Documents<'a>>,
    /// `f32`, `[sequence, sequence]` or `[batch, sequence, sequence]`, by query and then key. It is
    /// added to the scaled scores of every head, and minus infinity hides a key.
    pub bias: Option<&'a Buffer>,
}

/// The angles of a [`Rope`] that is joined with attention.
#[derive(Clone, Copy, Debug)]
pub struct Rotation<'a> {
    /// See [`Rope::table`].
    pub table: &'a Buffer,
    /// See [`Rope::width`].
    pub width: usize,
    /// See [`Rope::positions`].
    pub positions: Option<&'a Buffer>,
}

/// `out = dropout(softmax(scale * q k^T)) v`, without ever holding all scores.
#[derive(Clone, Copy, Debug)]
pub struct Attention<'a> {
    /// The shape of `qkv`.
    pub heads: Heads,
    /// Multiplies the scores. It is above zero.
    pub scale: f32,
    /// Which keys a query sees.
    pub visibility: Visibility<'a>,
    /// Dropout on the weights.
    pub dropout: Option<WeightDropout>,
    /// Where `qkv` comes from, if it is not given.
    pub norms: Option<HeadNorms<'a>>,
    /// Then rotates `qkv`, in place.
    pub rotation: Option<Rotation<'a>>,
    /// The merged buffer.
    pub qkv: &'a Buffer,
    /// `[tokens, heads, head_dim]`.
    pub out: &'a Buffer,
    /// `f32`, `tokens * heads` of them: each softmax's log-sum-exp, in a layout that only the
    /// same back end's backward needs to know.
    pub log_sum_exp: &'a Buffer,
    /// Receives the largest magnitude in `out`.
    pub amax: Option<&'a Buffer>,
}

impl<'a> Attention<'a> {
    /// Attention with the usual scale, and without dropout or anything fused.
    pub fn new(
        heads: Heads,
        visibility: Visibility<'a>,
        [qkv, out, log_sum_exp]: [&'a Buffer; 3],
    ) -> Self {
        let (scale, dropout, norms, rotation, amax) = (heads.usual_scale(), None, None, None, None);
        Self { heads, scale, visibility, dropout, norms, rotation, qkv, out, log_sum_exp, amax }
    }

    /// Its rotation as a kernel of its own.
    pub fn rope(&self) -> Option<Rope<'a>> {
        let Rotation { table, width, positions } = self.rotation?;
        Some(Rope { heads: self.heads, qkv: self.qkv, table, width, positions, inverse: false })
    }

    /// The same with nothing fused.
    pub fn alone(&self) -> Self {
        Self { norms: None, rotation: None, amax: None, ..*self }
    }

    /// Whether norms, a rotation or an amax are fused with it.
    pub fn has_parts(&self) -> bool {
        self.norms.is_some() || self.rotation.is_some() || self.amax.is_some()
    }

    /// Runs it unfused: `launch` gets each part as a kernel of its own.
    pub fn in_parts(
        &self,
        workspace: &Buffer,
        launch: impl Fn(&Kernel<'_>, &Buffer) -> Result<()>,
    ) -> Result<()> {
        if let Some(norms) = self.norms {
            norms.in_parts((self.qkv, self.heads), |part| launch(part, workspace))?;
        }
        let parts = [
            self.rope().map(Kernel::from),
            Some(self.alone().into()),
            amax_kernel(self.out, self.amax),
        ];
        parts.iter().flatten().try_for_each(|part| launch(part, workspace))
    }
}

fn amax_kernel<'a>(input: &'a Buffer, amax: Option<&'a Buffer>) -> Option<Kernel<'a>> {
    amax.map(|out| AbsMax { input, out }.into())
}

impl Check for Attention<'_> {
    fn check(&self, checker: &mut Checker<'_>) -> Result<()> {
        let Heads { batch, sequence, heads, kv_heads, head_dim } = self.heads;
        let Visibility { causal, window, documents, bias } = self.visibility;
        checker.require(
            heads > 0 && head_dim > 0 && heads.checked_rem(kv_heads) == Some(0),
            format_args!("{heads} heads of size {head_dim} cannot share {kv_heads} key heads"),
        )?;
        checker.require(
            window != Some(0) && (causal || (window.is_none() && documents.is_none())),
            "a window or documents need causal attention, and a window at least one key",
        )?;
        checker.scale(self.scale)?;
        if let Some(dropout) = self.dropout {
            dropout.mask.check(checker)?;
        }
        let (dtype, tokens) = (checker.float(self.qkv)?, self.heads.tokens());
        checker.exact("qkv", self.qkv, dtype, dense(&[tokens, self.heads.qkv_width()]))?;
        checker.exact("out", self.out, dtype, dense(&[tokens, self.heads.out_width()]))?;
        checker.exact("log_sum_exp", self.log_sum_exp, DType::F32, dense(&[tokens, heads]))?;
        checker.exact("positions", documents.map(|of| of.positions), DType::I32, tokens)?;
        checker.require(
            documents.is_none_or(|of| of.lengths.iter().sum::<usize>() == tokens),
            format_args!("the documents' lengths must add up to the {tokens} tokens"),
        )?;
        let square = dense(&[sequence, sequence]);
        let biases = if bias.is_some_and(|bias| bias.len() == square) { 1 } else { batch };
        checker.exact("bias", bias, DType::F32, dense(&[biases, square]))?;
        checker.scalar("amax", self.amax)?;
        self.norms.map_or(Ok(()), |norms| norms.check(self.qkv, self.heads, checker))?;
        self.rope().map_or(Ok(()), |rope| rope.check(checker))?;

        let pairs_in = |length: usize| {
            let (all, reach) = (length as f64, window.map_or(length, |it| it.min(length)) as f64);
            if causal { reach * (all - reach / 2.0) } else { all * all }
        };
        let pairs = match documents {
            Some(documents) => documents.lengths.iter().copied().map(pairs_in).sum(),
            None => batch as f64 * pairs_in(sequence),
        };
        checker.cost.flops = 4.0 * (heads * head_dim) as f64 * pairs;
        checker.cost.operands = Some(dtype);
        checker.cost.shape = [batch * heads, sequence, head_dim];
        Ok(())
    }
}

/// The gradient of [`Attention`]'s merged input, as it was before any norms and rotation.
#[derive(Clone, Copy, Debug)]
pub struct AttentionBackward<'a> {
    /// The forward, with its buffers as it left them. It reads those, but not the amax.
    pub forward: Attention<'a>,
    /// The gradient of the forward's output.
    pub gradient: &'a Buffer,
    /// Shaped like `qkv`.
    pub out: &'a Buffer,
    /// `f32`, `[head_dim]`: those of the norms' weights, which it adds to.
    pub norm_gradients: [Option<&'a Buffer>; 2],
    /// Receives the largest magnitude in `out`.
    pub amax: Option<&'a Buffer>,
}

impl<'a> AttentionBackward<'a> {
    /// One without the gradients of norms, and without an amax.
    pub fn new(forward: Attention<'a>, gradient: &'a Buffer, out: &'a Buffer) -> Self {
        Self { forward, gradient, out, norm_gradients: [None; 2], amax: None }
    }

    /// Whether norms, a rotation or an amax are fused with it.
    pub fn has_parts(&self) -> bool {
        self.forward.norms.is_some() || self.forward.rotation.is_some() || self.amax.is_some()
    }

    /// Runs it unfused: `launch` gets each part as a kernel of its own.
    pub fn in_parts(
        &self,
        workspace: &Buffer,
        launch: impl Fn(&Kernel<'_>, &Buffer) -> Result<()>,
    ) -> Result<()> {
        let launch = |part: &Kernel<'_>| launch(part, workspace);
        launch(&Self::new(self.forward.alone(), self.gradient, self.out).into())?;
        if let Some(rope) = self.forward.rope() {
            launch(&Rope { qkv: self.out, inverse: true, ..rope }.into())?;
        }
        if let Some(norms) = self.forward.norms {
            norms.backward_in_parts((self.out, self.forward.heads), self.norm_gradients, launch)?;
        }
        amax_kernel(self.out, self.amax).iter().try_for_each(launch)
    }
}

impl Check for AttentionBackward<'_> {
    fn check(&self, checker: &mut Checker<'_>) -> Result<()> {
        let Attention { qkv, out, .. } = self.forward;
        self.forward.check(checker)?;
        // Five products to the forward's two, since the scores are made again.
        checker.cost.flops *= 2.5;
        checker.exact("gradient", self.gradient, out.dtype(), out.len())?;
        checker.exact("out", self.out, qkv.dtype(), qkv.len())?;
        for gradient in self.norm_gradients {
            checker.require(gradient.is_none() || self.forward.norms.is_some(), "has no norms")?;
            checker.exact("norm_gradient", gradient, DType::F32, self.forward.heads.head_dim)?;
        }
        checker.scalar("amax", self.amax)
    }
}
