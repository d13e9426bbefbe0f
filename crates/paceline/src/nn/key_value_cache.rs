//! What [`Attention`](super::Attention) keeps in a [`Cache`](crate::Cache), and how new tokens attend to it.

use std::ops::RangeInclusive;

use paceline_device::Buffer;
use paceline_device::kernel::{Axis, CachedAttention, Convert, Heads, Rearrange, Rope};

use crate::Result;
use crate::cache::{LayerState, of_another_model};
use crate::ops::Angles;

/// The fewest tokens that room is made for.
const LEAST_ROOM: usize = 256;

/// One layer's keys and values for one sequence.
#[derive(Default)]
pub(super) struct KeysAndValues {
    /// `[room, 2 * kv_heads, head_dim]`, with the keys rotated. The cache knows how much is in use.
    buffer: Option<Buffer>,
    /// `2 * kv_heads * head_dim`.
    width: usize,
    /// The lengths of the texts whose keys are rotated like these.
    pub text_lengths: Option<RangeInclusive<usize>>,
}

impl LayerState for KeysAndValues {
    fn rewinds_to(&self, _: usize) -> bool {
        true
    }

    fn suits_text_of(&self, len: usize) -> bool {
        self.text_lengths.as_ref().is_none_or(|lengths| lengths.contains(&len))
    }
}

/// One sequence's new tokens.
pub(super) struct NewTokens {
    /// With a batch of one.
    pub heads: Heads,
    /// Tokens before them.
    pub past: usize,
    /// Their merged queries, keys and values, which are rotated in place.
    pub qkv: Buffer,
    pub angles: Option<Angles>,
    /// Multiplies their scores.
    pub scale: f32,
}

impl KeysAndValues {
    /// Adds the keys and values of `new`, and writes its attention to all so far into `out`.
    pub fn attend(&mut self, new: NewTokens, window: Option<usize>, out: &Buffer) -> Result<()> {
        let NewTokens { heads, past, ref qkv, angles, scale } = new;
        let (device, width) = (qkv.device(), heads.qkv_width() - heads.out_width());
        if let Some(Angles { ref table, width, .. }) = angles {
            device.launch(Rope { heads, qkv, table, width, positions: None, inverse: false })?;
        }
        let cache = &self.with_room(qkv, width, past, past + heads.sequence)?;
        let axes = &[
            Axis { len: heads.sequence, input_stride: heads.qkv_width(), out_stride: width },
            Axis { len: width, input_stride: 1, out_stride: 1 },
        ];
        let (input, end) = (&qkv.skip(heads.out_width())?, &cache.skip(past * width)?);
        device.launch(Rearrange { input, out: end, axes })?;
        device.launch(CachedAttention { heads, scale, past, window, qkv, cache, out })
    }

    /// A view of `tokens` rows of `width`, of which the first `past` are those that it holds. It
    /// grows by half at a time, so copying stays a small part of the work.
    fn with_room(
        &mut self,
        like: &Buffer,
        width: usize,
        past: usize,
        tokens: usize,
    ) -> Result<Buffer> {
        let is_alike = |it: &Buffer| (it.dtype(), self.width) == (like.dtype(), width);
        if !self.buffer.as_ref().map_or(past == 0, is_alike) {
            return Err(of_another_model());
        }
        if let Some(buffer) = self.buffer.as_ref().filter(|it| it.len() >= tokens * width) {
            return buffer.slice(0..tokens * width);
        }
        let room = (tokens + past / 2).next_multiple_of(LEAST_ROOM);
        let grown = like.device().allocate(like.dtype(), room * width)?;
        if let Some(buffer) = &self.buffer {
            let input = &buffer.slice(0..past * width)?;
            like.device().launch(Convert { input, out: &grown.slice(0..past * width)? })?;
        }
        self.width = width;
        self.buffer.insert(grown).slice(0..tokens * width)
    }
}
