//! A model's parameters under family-neutral names, and where each lies in a Hugging Face file.

use super::{Mlp, ModelConfig, Norm, Positions};

/// What a parameter belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Role {
    /// `[vocabulary, hidden]`.
    Embedding,
    /// `[positions, hidden]`.
    Positions,
    /// `[hidden]`.
    AttentionNorm,
    /// `[(heads + 2 * kv_heads) * head_dim, hidden]`: all of Q, then K, then V.
    Qkv,
    /// `[head_dim]`, for all query heads.
    QueryNorm,
    /// `[head_dim]`, for all key heads.
    KeyNorm,
    /// `[hidden, heads * head_dim]`.
    AttentionOut,
    /// `[hidden]`.
    MlpNorm,
    /// `[ffn, hidden]`, or for SwiGLU `[2 * ffn, hidden]`: the gate, then the rest.
    MlpUp,
    /// `[hidden, ffn]`.
    MlpDown,
    /// `[hidden]`.
    FinalNorm,
    /// `[vocabulary, hidden]`, unless the head is tied.
    Head,
}

impl Role {
    fn name(self) -> &'static str {
        match self {
            Self::Embedding => "embedding",
            Self::Positions => "positions",
            Self::AttentionNorm => "attention_norm",
            Self::Qkv => "attention.qkv",
            Self::QueryNorm => "attention.query_norm",
            Self::KeyNorm => "attention.key_norm",
            Self::AttentionOut => "attention.out",
            Self::MlpNorm => "mlp_norm",
            Self::MlpUp => "mlp.up",
            Self::MlpDown => "mlp.down",
            Self::FinalNorm => "final_norm",
            Self::Head => "head",
        }
    }
}

/// How transformers fills a fresh parameter.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Initial {
    /// Normal around zero, with this standard deviation; but see [`ModelConfig::padding_row`].
    Normal(f32),
    /// All ones.
    Ones,
    /// All zeros.
    Zeros,
}

/// One whole parameter, as a single device holds it: row-major, and `[out, in]` if a matrix.
#[derive(Clone, Debug, PartialEq)]
pub struct LogicalTensor {
    /// Such as `blocks.3.attention.qkv.weight`.
    pub name: String,
    /// One dimension or two. The first counts the rows.
    pub shape: Vec<usize>,
    /// What it belongs to.
    pub role: Role,
    /// Its block, if it is in one.
    pub layer: Option<usize>,
    /// Whether it is the role's bias and not its weight.
    pub bias: bool,
    /// How a fresh one is filled.
    pub initial: Initial,
}

impl LogicalTensor {
    /// The number of values.
    pub fn elements(&self) -> usize {
        self.shape.iter().product()
    }

    /// The number of values in a row, which is 1 for a vector.
    pub fn columns(&self) -> usize {
        self.shape.get(1).copied().unwrap_or(1)
    }
}

/// A tensor of a Hugging Face file: some consecutive rows of a logical tensor.
pub(super) struct StoredTensor {
    /// The name as transformers saves it.
    pub name: String,
    pub rows: usize,
    /// The shape in the file.
    pub shape: Vec<usize>,
    pub transposed: bool,
}

impl ModelConfig {
    /// Every parameter, in the one global order: embedding, positions, blocks, final norm, head.
    pub fn tensors(&self) -> Vec<LogicalTensor> {
        let mut roles = vec![(Role::Embedding, None)];
        if matches!(self.positions, Positions::Learned(_)) {
            roles.push((Role::Positions, None));
        }
        let mut block = vec![Role::AttentionNorm, Role::Qkv];
        if self.qk_norm {
            block.extend([Role::QueryNorm, Role::KeyNorm]);
        }
        block.extend([Role::AttentionOut, Role::MlpNorm, Role::MlpUp, Role::MlpDown]);
        for layer in 0..self.layers {
            roles.extend(block.iter().map(|&role| (role, Some(layer))));
        }
        roles.push((Role::FinalNorm, None));
        if !self.tied {
            roles.push((Role::Head, None));
        }
        let with_bias = |(role, layer)| {
            let bias = self.has_bias(role).then(|| self.tensor(role, layer, true));
            std::iter::once(self.tensor(role, layer, false)).chain(bias)
        };
        roles.into_iter().flat_map(with_bias).collect()
    }

    /// The number of trainable values; a tied embedding counts once.
    pub fn parameters(&self) -> usize {
        self.tensors().iter().map(LogicalTensor::elements).sum()
    }

    pub(super) fn tensor(&self, role: Role, layer: Option<usize>, bias: bool) -> LogicalTensor {
        let block = layer.map(|layer| format!("blocks.{layer}.")).unwrap_or_default();
        let (parts, columns) = self.weight_shape(role);
        let columns = columns.filter(|_| !bias);
        let initial = match role {
            _ if bias => Initial::Zeros,
            _ if columns.is_none() => Initial::Ones,
            Role::AttentionOut | Role::MlpDown => {
                Initial::Normal(self.initializer_range * (self.family.residual_scale)(self.layers))
            }
            _ => Initial::Normal(self.initializer_range),
        };
        LogicalTensor {
            name: format!("{block}{}.{}", role.name(), ending(bias)),
            shape: std::iter::once(parts.iter().sum()).chain(columns).collect(),
            role,
            layer,
            bias,
            initial,
        }
    }

    /// The tensors of a Hugging Face file that make up `tensor`, in the order of its rows.
    pub(super) fn stored(&self, tensor: &LogicalTensor) -> Vec<StoredTensor> {
        let names = self.family.names;
        let modules = (names.modules)(tensor.role);
        let prefix = if tensor.role == Role::Head { "" } else { names.prefix };
        let block = tensor.layer.map(|layer| format!("{}.{layer}.", names.blocks));
        let transposed = names.transposed && block.is_some() && tensor.shape.len() == 2;
        let block = block.unwrap_or_default();
        let parts = match modules {
            [_] => vec![tensor.shape[0]],
            _ => self.weight_shape(tensor.role).0,
        };
        let part = |(module, rows)| {
            let mut shape = tensor.shape.clone();
            shape[0] = rows;
            if transposed {
                shape.reverse();
            }
            let name = format!("{prefix}{block}{module}.{}", ending(tensor.bias));
            StoredTensor { name, rows, shape, transposed }
        };
        modules.iter().zip(parts).map(part).collect()
    }

    /// The rows of each merged part, and the columns if it is a matrix.
    fn weight_shape(&self, role: Role) -> (Vec<usize>, Option<usize>) {
        let (queries, keys) = (self.heads * self.head_dim, self.kv_heads * self.head_dim);
        match role {
            Role::Embedding | Role::Head => (vec![self.vocabulary], Some(self.hidden)),
            Role::Positions => (vec![self.max_positions], Some(self.hidden)),
            Role::AttentionNorm | Role::MlpNorm | Role::FinalNorm => (vec![self.hidden], None),
            Role::QueryNorm | Role::KeyNorm => (vec![self.head_dim], None),
            Role::Qkv => (vec![queries, keys, keys], Some(self.hidden)),
            Role::AttentionOut => (vec![self.hidden], Some(queries)),
            Role::MlpUp if self.mlp == Mlp::SwiGlu => (vec![self.ffn; 2], Some(self.hidden)),
            Role::MlpUp => (vec![self.ffn], Some(self.hidden)),
            Role::MlpDown => (vec![self.hidden], Some(self.ffn)),
        }
    }

    fn has_bias(&self, role: Role) -> bool {
        match role {
            Role::AttentionNorm | Role::MlpNorm | Role::FinalNorm => self.norm == Norm::Layer,
            Role::Qkv => self.biases.qkv,
            Role::AttentionOut => self.biases.out,
            Role::MlpUp | Role::MlpDown => self.biases.mlp,
            Role::Embedding | Role::Positions | Role::QueryNorm | Role::KeyNorm | Role::Head => {
                false
            }
        }
    }
}

fn ending(bias: bool) -> &'static str {
    if bias { "bias" } else { "weight" }
}

/// `[rows, columns]` to `[columns, rows]`.
pub(super) fn transpose(values: &[f32], columns: usize) -> Vec<f32> {
    let column = |index| values.iter().skip(index).step_by(columns).copied();
    (0..columns).flat_map(column).collect()
}
