//! The names of a model's parameters.

/// The parts of a [`LogicalTensor`](crate::LogicalTensor)'s name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TensorName<'a> {
    /// Its block, if it is in one.
    pub layer: Option<usize>,
    /// Its module within the block or the model, such as `attention.qkv`.
    pub module: &'a str,
    /// Such as `weight`, `bias` or `lora_a`.
    pub ending: &'a str,
}

impl<'a> TensorName<'a> {
    /// The module that holds the table of tokens, and in a tied model the head too.
    pub const EMBEDDING: &'static str = "embedding";
    /// The module of a head that has weights of its own.
    pub const HEAD: &'static str = "head";
    /// The module of DeltaNet's convolution, whose weight has two axes and is no matrix.
    pub const CONVOLUTION: &'static str = "delta.convolution";
    /// The module of the router of a layer of experts.
    pub const ROUTER: &'static str = "mlp.router";
    /// The modules that hold a matrix of each expert, one below the other.
    pub const STACKS: [&'static str; 2] = ["mlp.experts.up", "mlp.experts.down"];
    /// The ending of an adapter's first factor: `[rank, inputs]` for each of its pairs, stacked.
    pub const LORA_A: &'static str = "lora_a";
    /// The ending of its second factor: `[outputs, rank]` for each pair, stacked.
    pub const LORA_B: &'static str = "lora_b";

    /// Whether it is a factor of an adapter, and so no part of the base model.
    pub fn is_adapter(self) -> bool {
        [Self::LORA_A, Self::LORA_B].contains(&self.ending)
    }

    /// Whether its module is one of [`Self::STACKS`].
    pub fn is_stack(self) -> bool {
        Self::STACKS.contains(&self.module)
    }

    /// Takes a tensor's `name` apart.
    pub fn of(name: &'a str) -> Self {
        let in_block = name.strip_prefix("blocks.").and_then(|rest| rest.split_once('.'));
        let (layer, rest) =
            in_block.map_or((None, name), |(layer, rest)| (layer.parse().ok(), rest));
        let (module, ending) = rest.rsplit_once('.').unwrap_or(("", rest));
        Self { layer, module, ending }
    }
}
