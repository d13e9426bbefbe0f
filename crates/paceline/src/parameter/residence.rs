//! Where, and in which form, a parameter's values are kept between their uses.

use paceline_device::blocks::BlockFormat;

/// How a parameter spares its device's memory. By default all its values are there, ready for use.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Residence {
    /// Whether each data rank keeps only its shard of the weights and of the gradient.
    pub is_sharded: bool,
    /// Whether the working weights are in host memory.
    pub weights_on_host: bool,
    /// Whether the gradient is.
    pub gradient_on_host: bool,
    /// Whether the master weights and the optimizer's state are.
    pub optimizer_on_host: bool,
    /// For `bf16` weights that AdamW trains: the gradient is `bf16` too, and the master weights and
    /// the moments are [compact](paceline_device::compact).
    pub is_compact: bool,
    /// For a frozen matrix: the blocks that it is quantized to.
    pub format: Option<BlockFormat>,
}

impl Residence {
    /// Whether the weights are copied or gathered for each use.
    pub(crate) fn moves_weights(self) -> bool {
        self.is_sharded || self.weights_on_host
    }

    /// Whether backward adds to a copy of the gradient, which then goes back.
    pub(crate) fn moves_gradient(self) -> bool {
        self.is_sharded || self.gradient_on_host
    }

    /// Whether any of its values are in host memory.
    pub(crate) fn is_offloaded(self) -> bool {
        self.weights_on_host || self.gradient_on_host || self.optimizer_on_host
    }

    /// Whether an FP8 copy of the weights is kept beside them, and not made for each use.
    pub(crate) fn keeps_fp8_copy(self) -> bool {
        !self.moves_weights() && !self.is_compact && self.format.is_none()
    }
}
