//! What a forward pass needs to know beside its input.

use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use paceline_device::kernel::{self, Mask};
use paceline_device::random;

use crate::balance::Balance;
use crate::cache::Extension;
use crate::{Cache, Device, Error, Group, Result, Tensor, no_grad};

/// The tokens of `[batch, sequence]`, laid end to end, padded, and dealt to the ranks in equal runs.
#[derive(Clone, Debug)]
pub(crate) struct TokenSplit {
    pub group: Group,
    pub batch: usize,
    pub sequence: usize,
}

impl TokenSplit {
    pub fn tokens(&self) -> usize {
        self.batch.saturating_mul(self.sequence)
    }

    /// Rows on each rank, padding included.
    pub fn rows(&self) -> usize {
        self.tokens().div_ceil(self.group.size())
    }

    /// This rank's elements among those of all rows.
    pub fn own(&self, width: usize) -> Range<usize> {
        let len = self.rows() * width;
        self.group.rank() * len..(self.group.rank() + 1) * len
    }

    /// Those of this rank's elements that are no padding.
    pub fn held(&self, width: usize) -> Range<usize> {
        let (own, end) = (self.own(width), self.tokens() * width);
        own.start.min(end)..own.end.min(end)
    }

    /// Whether `x` has this rank's tokens along its first axis, and not the samples.
    pub fn is_share(&self, x: &Tensor) -> bool {
        match *x.shape() {
            [batch, sequence, _, ..] if [batch, sequence] == [self.batch, self.sequence] => false,
            [rows, _, ..] => rows == self.rows(),
            _ => false,
        }
    }
}

/// The documents that are packed into a batch's sequences.
#[derive(Clone, Debug)]
pub(crate) struct Documents {
    /// `[batch, sequence]`: each token's index within its document.
    pub positions: Tensor,
    pub lengths: Arc<[usize]>,
    /// The positions on the host, from which a pipeline cuts those of a micro-batch.
    on_host: Arc<[i32]>,
}

/// Which cheap outputs are dropped after use, and made again from their inputs in backward. It is
/// set for one [`Block`](crate::nn::Block), or for any layers by [`Context::recomputing`]. To keep
/// only a block's input, run it in [`recompute`](crate::recompute).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct BlockRecompute {
    /// The outputs of norms.
    pub norms: bool,
    /// The outputs of activation functions.
    pub activation: bool,
}

/// The mode of a forward pass, and the random stream that dropout draws from.
///
/// The stream advances with each use, and a clone repeats it. A mask is a function of the stream
/// and of each element's place in the whole batch, so recomputation needs no saved state, and
/// cutting the model or the batch changes no mask.
///
/// ```
/// use paceline::nn::{Dropout, Layer};
/// use paceline::{Context, Device, Tensor};
///
/// let x = Tensor::full(&Device::cpu()?, &[4, 64], 1.0)?;
/// let (dropout, mut context) = (Dropout::new(0.5), Context::training(7));
/// let again = dropout.forward(&x, &mut context.clone())?.to_vec()?;
/// assert_eq!(dropout.forward(&x, &mut context)?.to_vec()?, again);
/// assert_ne!(dropout.forward(&x, &mut context)?.to_vec()?, again);
/// assert_eq!(dropout.forward(&x, &mut Context::evaluation())?.to_vec()?, x.to_vec()?);
/// # Ok::<(), paceline::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Context {
    training: bool,
    key: u64,
    draws: u64,
    first_sample: u64,
    pub(crate) recompute: BlockRecompute,
    /// The positions that an MLP takes at once, if not all.
    pub(crate) mlp_tile: Option<usize>,
    /// Each sequence's tokens before its padding, if any has some.
    pub(crate) lengths: Option<Arc<[i32]>>,
    /// Where experts report, and the gradient of each sequence's balancing loss.
    pub(crate) balance: Option<(Balance, f32)>,
    /// How sequence parallelism has split the tokens of this pass, if it has.
    pub(crate) split: Option<TokenSplit>,
    /// Likewise for context parallelism. Sequence parallelism then splits this rank's share further.
    pub(crate) spread: Option<TokenSplit>,
    pub(crate) documents: Option<Documents>,
    /// The caches of the sequences that this pass continues, if it does.
    extension: Option<Arc<Mutex<Extension>>>,
}

impl Context {
    /// Training mode, with the stream that `seed` selects.
    pub fn training(seed: u64) -> Self {
        let key = random::derive_named(seed, "dropout");
        Self {
            training: true,
            key,
            draws: 0,
            first_sample: 0,
            recompute: BlockRecompute::default(),
            mlp_tile: None,
            lengths: None,
            balance: None,
            split: None,
            spread: None,
            documents: None,
            extension: None,
        }
    }

    /// Evaluation mode: dropout does nothing. To keep no tape either, add [`no_grad`].
    pub fn evaluation() -> Self {
        Self { training: false, ..Self::training(0) }
    }

    /// Whether this is training mode.
    pub fn is_training(&self) -> bool {
        self.training
    }

    /// Advances this stream once, and returns a new one that is independent of all it gives later.
    pub fn advance(&mut self) -> Self {
        self.draws += 1;
        self.fork(u64::MAX)
    }

    /// The `index`th of many independent streams, such as one for each step or layer. It does not
    /// advance this one, so a rank can take those of its own layers alone.
    #[must_use]
    pub fn fork(&self, index: u64) -> Self {
        let key = random::derive(random::derive(self.key, self.draws), index);
        Self { key, draws: 0, ..self.clone() }
    }

    /// The same stream, for a part of the batch that starts `sample` rows into the first axis.
    #[must_use]
    pub fn starting_at(&self, sample: usize) -> Self {
        Self { first_sample: self.first_sample.wrapping_add(sample as u64), ..self.clone() }
    }

    /// The same stream, for layers that were made with
    /// [`Init::sequence_parallel`](crate::nn::Init::sequence_parallel), in a pass over `batch`
    /// sequences of `sequence` tokens. See [`Tensor::split_tokens`].
    #[must_use]
    pub fn sequence_parallel(&self, tensor: &Group, batch: usize, sequence: usize) -> Self {
        let split =
            (tensor.size() > 1).then(|| TokenSplit { group: tensor.clone(), batch, sequence });
        Self { split, ..self.clone() }
    }

    /// The same stream, for a pass in which the ranks of `group` share the tokens of `batch` sequences
    /// of `sequence` tokens. Layers then take `[1, share, width]`, made from [`Self::own_tokens`], and
    /// the ranks' losses and gradients add up to the batch's.
    ///
    /// [`Attention`](crate::nn::Attention) trades its share of the tokens for a share of the heads, so
    /// the ranks must divide those as tensor ranks do. Documents and lengths stay those of the whole
    /// batch. A [`DeltaNet`](crate::nn::DeltaNet) refuses such a pass.
    ///
    /// ```
    /// use paceline::nn::{Attention, AttentionConfig, Embedding, Init, Layer};
    /// use paceline::{Context, Device, Layout, Mesh, Result, Tensor};
    ///
    /// Mesh::on_threads(Layout::default().context(2), |mesh| -> Result<_> {
    ///     let device = Device::cpu()?;
    ///     let init = &mut Init::new(&device, 0);
    ///     let embedding = Embedding::new(init, 10, 16)?;
    ///     let attention = Attention::new(init, &AttentionConfig::new(16, 2))?;
    ///     let context = &mut Context::training(0).context_parallel(mesh.context(), 1, 5);
    ///     let ids = context.own_tokens(&[3, 1, 4, 1, 5], 0);
    ///     let x = embedding.forward(&Tensor::from_ids(&device, &[1, ids.len()], &ids)?, context)?;
    ///     assert_eq!(attention.forward(&x, context)?.shape(), [1, 3, 16]);
    ///     Ok(())
    /// })?;
    /// # Ok::<(), paceline::Error>(())
    /// ```
    #[must_use]
    pub fn context_parallel(&self, group: &Group, batch: usize, sequence: usize) -> Self {
        let spread =
            (group.size() > 1).then(|| TokenSplit { group: group.clone(), batch, sequence });
        Self { spread, ..self.clone() }
    }

    /// This rank's share of the batch's ids or targets, filled up with `padding` where the tokens do
    /// not divide. Without [context parallelism](Self::context_parallel) that is `all`.
    pub fn own_tokens<T: Copy>(&self, all: &[T], padding: T) -> Vec<T> {
        let own = self.spread.as_ref().map_or(0..all.len(), |spread| spread.own(1));
        own.map(|at| all.get(at).copied().unwrap_or(padding)).collect()
    }

    /// The same stream, in which the layers also drop the outputs that `policy` names. The results
    /// are the same whatever it is.
    #[must_use]
    pub fn recomputing(&self, policy: BlockRecompute) -> Self {
        let recompute = BlockRecompute {
            norms: self.recompute.norms || policy.norms,
            activation: self.recompute.activation || policy.activation,
        };
        Self { recompute, ..self.clone() }
    }

    /// The same stream, in which [`Experts`](crate::nn::Experts) add their balancing loss to
    /// `balance`. Backward then adds the gradient of `weight` times each sequence's loss, so that
    /// loss never has to leave a pipeline stage. Multiply the weight by any loss scale.
    #[must_use]
    pub fn balancing(&self, balance: &Balance, weight: f32) -> Self {
        Self { balance: Some((balance.clone(), weight)), ..self.clone() }
    }

    /// The same stream, for a batch whose sequences end in padding after these `lengths`. Padding goes
    /// to no routed [expert](crate::nn::Experts), and takes no part in the balancing loss.
    #[must_use]
    pub fn with_lengths(&self, lengths: &[usize]) -> Self {
        let lengths = lengths.iter().map(|&length| i32::try_from(length).unwrap_or(i32::MAX));
        Self { lengths: Some(lengths.collect()), ..self.clone() }
    }

    /// The same stream, for a batch whose sequences are packed with several documents each.
    /// [`Attention`](crate::nn::Attention) then stays within a document, and its rotary positions
    /// restart with each.
    ///
    /// `positions` are each token's index within its document, in the `shape` `[batch, sequence]`.
    /// Every sequence starts at 0.
    pub fn with_documents(
        &self,
        device: &Device,
        shape: [usize; 2],
        positions: &[i32],
    ) -> Result<Self> {
        let tensor = Tensor::from_ids(device, &shape, positions)?;
        let is_sound = |at: usize| {
            positions[at] == 0
                || !at.is_multiple_of(shape[1]) && positions[at] == positions[at - 1] + 1
        };
        if let Some(at) = (0..positions.len()).find(|&at| !is_sound(at)) {
            let (position, sequence, token) = (positions[at], at / shape[1], at % shape[1]);
            let reason = format!(
                "token {token} of sequence {sequence} has position {position}; positions count up \
                 from 0 in each document, and each sequence starts a document"
            );
            return Err(Error::invalid("documents", reason));
        }
        let lengths = kernel::Documents::lengths_of(positions).into();
        let documents = Documents { positions: tensor, lengths, on_host: positions.into() };
        Ok(Self { documents: Some(documents), ..self.clone() })
    }

    /// Each token's index within its document, as `[batch, sequence]` ids, if the batch has
    /// [documents](Self::with_documents).
    pub fn positions(&self) -> Option<&Tensor> {
        self.documents.as_ref().map(|documents| &documents.positions)
    }

    /// `[batch, sequence]` of the whole batch, given that of this rank's activations.
    pub(crate) fn whole_shape(&self, own: [usize; 2]) -> [usize; 2] {
        self.spread.as_ref().map_or(own, |spread| [spread.batch, spread.sequence])
    }

    /// Checks that any documents are those of `x`, which is `[batch, sequence, width]`.
    pub(crate) fn expect_documents_of(&self, op: &str, x: &Tensor) -> Result<()> {
        let Some(positions) = self.positions() else { return Ok(()) };
        let (found, wanted) = (positions.shape(), self.whole_shape([x.shape()[0], x.shape()[1]]));
        if found == wanted {
            return positions.expect_on(op, &x.device());
        }
        Err(Error::invalid(op, format!("documents of {found:?} do not fit tokens of {wanted:?}")))
    }

    /// Runs `pass` on the next tokens of some sequences, with one of `caches` for each row of its
    /// batch. [`Attention`](crate::nn::Attention) then also sees the earlier tokens, counts its
    /// rotary positions on from them, and adds the new ones to the caches, which may differ in length.
    ///
    /// The pass is in evaluation mode and keeps no tape. It must call the same layers in the same
    /// order each time. If it fails, the caches are left empty.
    ///
    /// ```
    /// use paceline::nn::{Attention, AttentionConfig, Init, Layer};
    /// use paceline::{Cache, Context, Device, Tensor};
    ///
    /// let device = Device::cpu()?;
    /// let attention = Attention::new(&mut Init::new(&device, 0), &AttentionConfig::new(16, 2))?;
    /// let (x, cache) = (Tensor::normal(&device, &[1, 6, 16], 1)?, &mut Cache::default());
    /// Context::continuing([&mut *cache], |context| attention.forward(&x.narrow(1, 0..5)?, context))?;
    /// let last = Context::continuing([cache], |context| attention.forward(&x.narrow(1, 5..6)?, context))?;
    ///
    /// let whole = attention.forward(&x, &mut Context::evaluation())?.narrow(1, 5..6)?;
    /// assert!(last.to_vec()?.iter().zip(whole.to_vec()?).all(|(a, b)| (a - b).abs() < 1e-5));
    /// # Ok::<(), paceline::Error>(())
    /// ```
    pub fn continuing<'a, T>(
        caches: impl IntoIterator<Item = &'a mut Cache>,
        pass: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        let mut places: Vec<&mut Cache> = caches.into_iter().collect();
        let caches = places.iter_mut().map(|place| std::mem::take(*place)).collect();
        let extension = Some(Arc::new(Mutex::new(Extension::new(caches))));
        let context = Self { extension, ..Self::evaluation() };
        let result = no_grad(|| pass(&mut context.clone()))?;
        let extension = context.extension().map(|mut it| std::mem::take(&mut *it));
        for (place, cache) in places.into_iter().zip(extension.unwrap_or_default().finish()?) {
            *place = cache;
        }
        Ok(result)
    }

    /// The caches, in a pass that is [continuing](Self::continuing) sequences.
    pub(crate) fn extension(&self) -> Option<MutexGuard<'_, Extension>> {
        self.extension.as_ref().map(|it| it.lock().unwrap_or_else(PoisonError::into_inner))
    }

    /// The same stream, for the micro-batch of these `rows` on `device`.
    pub(crate) fn for_rows(&self, rows: Range<usize>, device: &Device) -> Result<Self> {
        let own = |all: &Arc<[i32]>| all.iter().copied().take(rows.end).skip(rows.start).collect();
        let part = Self { lengths: self.lengths.as_ref().map(own), ..self.starting_at(rows.start) };
        let Some(Documents { positions, on_host, .. }) = &self.documents else { return Ok(part) };
        let [batch, sequence] = positions.matrix();
        let own = on_host.get(rows.start * sequence..rows.end * sequence).ok_or_else(|| {
            Error::invalid("documents", format!("cover {batch} sequences, and the batch has more"))
        })?;
        part.with_documents(device, [rows.len(), sequence], own)
    }

    /// Draws the mask for elements that start `offset` into this part of a batch whose samples have
    /// `sample_len` elements each. There is none in evaluation, or if nothing would be dropped.
    pub(crate) fn mask(
        &mut self,
        probability: f32,
        sample_len: usize,
        offset: usize,
    ) -> Option<Mask> {
        let Some(spread) = &self.spread else {
            return self.whole_mask(probability, sample_len, offset);
        };
        // This rank's one sample is a run of the batch's tokens.
        let token_len = sample_len / spread.rows().max(1);
        let (sample_len, start) =
            (spread.sequence.wrapping_mul(token_len), spread.own(token_len).start);
        self.whole_mask(probability, sample_len, start.wrapping_add(offset))
    }

    /// The same for a tensor that has whole sequences even under context parallelism.
    pub(crate) fn whole_mask(
        &mut self,
        probability: f32,
        sample_len: usize,
        offset: usize,
    ) -> Option<Mask> {
        let key = self.advance().key;
        let first_index =
            self.first_sample.wrapping_mul(sample_len as u64).wrapping_add(offset as u64);
        (self.training && probability != 0.0).then_some(Mask { key, first_index, probability })
    }
}

/// A `context` in which a [`FeedForward`](crate::nn::FeedForward) works through
/// `[batch, sequence, width]` in tiles of so many `positions`, if it can.
pub fn tiling_mlp(context: Context, positions: Option<usize>) -> Context {
    Context { mlp_tile: positions, ..context }
}

/// Undoes [`Context::own_tokens`] for a number of each token, and says whether this is the first of
/// the ranks that share them. All of those call it, and the host waits.
pub fn of_all_tokens(context: &Context, own: &[f32]) -> Result<(Vec<f32>, bool)> {
    let Some(spread) = &context.spread else { return Ok((own.to_vec(), true)) };
    let bytes = spread.group.exchange(bytemuck::cast_slice(own))?.concat();
    let all = bytes.as_chunks().0.iter().take(spread.tokens()).map(|&it| f32::from_ne_bytes(it));
    Ok((all.collect(), spread.group.rank() == 0))
}
