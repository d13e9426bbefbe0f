//! Attention spelled as the graphs that cuDNN fuses.
//!
//! cuDNN recognizes them by their structure, so an algebraic rewrite can lose the fast kernel.
//! Tensors are `[sequences or documents, heads, tokens, head_dim]`.

use cudarc::cudnn::sys::cudnnDataType_t as DataType;
use cudarc::cudnn::sys::cudnnPointwiseMode_t::*;
use cudarc::cudnn::sys::cudnnReduceTensorOp_t::*;
use paceline_device::kernel::Heads;
use paceline_device::{DType, Result};

use super::graph::{BOOL, F32, Graph, I32, I64, Tensor, View};
use super::layout::{Entries, Pass};

/// All that a graph depends on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Pattern {
    pub pass: Pass,
    pub dtype: DType,
    /// The buffers' shape, which gives the strides.
    pub whole: Heads,
    /// What one call takes of it.
    pub part: Heads,
    pub entries: Entries,
    /// The bits of the `f32` that multiplies the scores.
    pub scale: u32,
    pub causal: bool,
    pub window: Option<usize>,
}

/// The tensors in device memory.
#[derive(Clone, Copy, Debug)]
pub(super) enum Slot {
    /// The queries, keys or values.
    Input(Role),
    InputGradient(Role),
    Out,
    OutGradient,
    LogSumExp,
    RowSums,
    QuerySums,
    /// The keys' or the values' gradient, before the heads of a group are added.
    PerHead(Role),
    Lengths,
    /// One of the layout's `starts`.
    Starts(usize),
}

/// A third of the merged buffer.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Role {
    Query,
    Key,
    Value,
}

impl Pattern {
    pub fn graph(self) -> Result<Graph<Slot>> {
        let mut builder = Builder::new(self)?;
        match self.pass {
            Pass::Forward => builder.forward()?,
            Pass::AtomicBackward | Pass::RepeatableBackward => builder.backward()?,
        }
        Ok(builder.graph)
    }
}

/// A graph, with the views that both passes share.
struct Builder {
    graph: Graph<Slot>,
    pattern: Pattern,
    queries: View,
    /// Of the values too.
    keys: View,
    out: View,
    log_sum_exp: View,
    scores: View,
    query_lengths: Option<Tensor>,
    key_lengths: Option<Tensor>,
}

impl Builder {
    fn new(pattern: Pattern) -> Result<Self> {
        let Pattern { whole, part, .. } = pattern;
        let [batch, heads, kv_heads, sequence, head_dim] =
            [part.batch, part.heads, part.kv_heads, part.sequence, part.head_dim]
                .map(|size| size as i64);
        let data_type = match pattern.dtype {
            DType::F16 => DataType::CUDNN_DATA_HALF,
            _ => DataType::CUDNN_DATA_BFLOAT16,
        };
        let by_token = |heads, width: usize| View {
            strides: [sequence * width as i64, head_dim, width as i64, 1],
            ..View::dense(data_type, [batch, heads, sequence, head_dim])
        };
        let mut builder = Self {
            graph: Graph::new(),
            pattern,
            queries: by_token(heads, whole.qkv_width()),
            keys: by_token(kv_heads, whole.qkv_width()),
            out: by_token(heads, whole.out_width()),
            log_sum_exp: View::dense(F32, [batch, heads, sequence, 1]),
            scores: View::dense(F32, [batch, heads, sequence, sequence]),
            query_lengths: None,
            key_lengths: None,
        };
        if pattern.entries != Entries::Sequences {
            let lengths = View::dense(I32, [batch, 1, 1, 1]);
            builder.query_lengths = Some(builder.graph.memory(Slot::Lengths, lengths)?);
            builder.key_lengths = Some(builder.graph.memory(Slot::Lengths, lengths)?);
        }
        if pattern.entries.are_documents() {
            let starts = View::dense(I64, [batch + 1, 1, 1, 1]);
            let mut views = vec![&mut builder.queries, &mut builder.out];
            if pattern.entries == Entries::Documents {
                builder.log_sum_exp.strides = [sequence * heads, 1, heads, 1];
                views.push(&mut builder.log_sum_exp);
            }
            for (index, view) in views.into_iter().enumerate() {
                view.starts = Some(builder.graph.memory(Slot::Starts(index), starts)?.raw);
            }
            builder.keys.starts = builder.queries.starts;
        }
        Ok(builder)
    }

    fn forward(&mut self) -> Result<()> {
        let queries = self.graph.memory(Slot::Input(Role::Query), self.queries)?;
        let keys = self.graph.memory(Slot::Input(Role::Key), self.keys.transposed())?;
        let values = self.graph.memory(Slot::Input(Role::Value), self.keys)?;
        let out = self.graph.memory(Slot::Out, self.out)?;
        let log_sum_exp = self.graph.memory(Slot::LogSumExp, self.log_sum_exp)?;
        let scale = self.scale()?;

        let scores = self.scaled_scores(queries, keys, scale)?;
        let scores = self.hide_outside_band(scores)?;
        let (largest, sums) = (self.one_for_each_row()?, self.one_for_each_row()?);
        self.graph.reduce(CUDNN_REDUCE_TENSOR_MAX, scores, largest)?;
        let shifted = self.graph.map(CUDNN_POINTWISE_SUB, &[scores, largest], F32)?;
        let powers = self.graph.map(CUDNN_POINTWISE_EXP, &[shifted], F32)?;
        self.graph.reduce(CUDNN_REDUCE_TENSOR_ADD, powers, sums)?;
        let logarithms = self.graph.map(CUDNN_POINTWISE_LOG, &[sums], F32)?;
        self.graph.pointwise(CUDNN_POINTWISE_ADD, &[largest, logarithms], log_sum_exp)?;
        let weights = self.graph.map(CUDNN_POINTWISE_DIV, &[powers, sums], self.out.data_type)?;
        self.sum_over_keys(weights, values, out)
    }

    fn backward(&mut self) -> Result<()> {
        let queries = self.graph.memory(Slot::Input(Role::Query), self.queries)?;
        let keys = self.graph.memory(Slot::Input(Role::Key), self.keys.transposed())?;
        let values = self.graph.memory(Slot::Input(Role::Value), self.keys.transposed())?;
        let d_out = self.graph.memory(Slot::OutGradient, self.out)?;
        let log_sum_exp = self.graph.memory(Slot::LogSumExp, self.log_sum_exp)?;
        let scale = self.scale()?;
        let row_sums = self.row_sums(d_out)?;

        let scores = self.scaled_scores(queries, keys, scale)?;
        let shifted = self.graph.map(CUDNN_POINTWISE_SUB, &[scores, log_sum_exp], F32)?;
        let shifted = self.hide_outside_band(shifted)?;
        let weights = self.graph.map(CUDNN_POINTWISE_EXP, &[shifted], F32)?;
        self.sum_over_queries(weights, d_out, Role::Value)?;

        let d_weights = self.pair_products(d_out, values)?;
        let centred = self.graph.map(CUDNN_POINTWISE_SUB, &[d_weights, row_sums], F32)?;
        let d_scores = self.graph.map(CUDNN_POINTWISE_MUL, &[centred, weights], F32)?;
        let d_scores = self.graph.map(CUDNN_POINTWISE_MUL, &[d_scores, scale], F32)?;
        self.sum_over_queries(d_scores, queries, Role::Key)?;
        self.query_gradient(d_scores, keys)
    }

    fn scale(&mut self) -> Result<Tensor> {
        self.graph.scalar(f32::from_bits(self.pattern.scale))
    }

    fn one_for_each_row(&mut self) -> Result<Tensor> {
        self.graph.temporary(View::dense(F32, self.log_sum_exp.dims))
    }

    /// Each row's product of the output and its gradient.
    fn row_sums(&mut self, d_out: Tensor) -> Result<Tensor> {
        let out = self.graph.memory(Slot::Out, self.out)?;
        let products = self.graph.map(CUDNN_POINTWISE_MUL, &[d_out, out], F32)?;
        let sums = self.one_for_each_row()?;
        self.graph.reduce(CUDNN_REDUCE_TENSOR_ADD, products, sums)?;
        // cuDNN's pattern multiplies by dropout's keep probability here, which is 1 for us.
        let (one, stored) =
            (self.graph.scalar(1.0)?, self.graph.memory(Slot::RowSums, self.log_sum_exp)?);
        self.graph.pointwise(CUDNN_POINTWISE_MUL, &[sums, one], stored).map(|()| stored)
    }

    /// Only the graph's shape selects the backward: through a sum in `f32` it is the atomic one.
    fn query_gradient(&mut self, d_scores: Tensor, transposed_keys: Tensor) -> Result<()> {
        let out = self.graph.memory(Slot::InputGradient(Role::Query), self.queries)?;
        let keys = self.graph.transpose(transposed_keys, self.keys.data_type)?;
        if self.pattern.pass == Pass::RepeatableBackward {
            return self.sum_over_keys(d_scores, keys, out);
        }
        let view = match self.pattern.entries {
            Entries::Documents => View { data_type: F32, ..self.queries },
            _ => View::dense(F32, self.queries.dims),
        };
        let sums = self.graph.memory(Slot::QuerySums, view)?;
        self.sum_over_keys(d_scores, keys, sums)?;
        self.graph.pointwise(CUDNN_POINTWISE_IDENTITY, &[sums], out)
    }

    /// `[queries, keys]` for each head.
    fn pair_products(&mut self, by_query: Tensor, by_key: Tensor) -> Result<Tensor> {
        let (out, extents) =
            (self.graph.temporary(self.scores)?, [self.query_lengths, self.key_lengths, None]);
        self.graph.matmul(by_query, by_key, extents, out).map(|()| out)
    }

    fn sum_over_keys(&mut self, weights: Tensor, by_key: Tensor, out: Tensor) -> Result<()> {
        self.graph.matmul(weights, by_key, [self.query_lengths, None, self.key_lengths], out)
    }

    /// Writes the gradient of the keys or the values, summed over each group's heads too.
    fn sum_over_queries(&mut self, weights: Tensor, by_query: Tensor, role: Role) -> Result<()> {
        let extents = [self.key_lengths, None, self.query_lengths];
        let weights = self.graph.transpose(weights, self.keys.data_type)?;
        let out = self.graph.memory(Slot::InputGradient(role), self.keys)?;
        let group = self.queries.dims[1] / self.keys.dims[1];
        if group == 1 {
            return self.graph.matmul(weights, by_query, extents, out);
        }
        let per_head = if self.pattern.entries == Entries::Documents {
            // cuDNN multiplies this tensor's starts by the size of a group.
            let mut view = self.queries;
            view.strides[0] *= group;
            view.strides[2] *= group;
            self.graph.memory(Slot::PerHead(role), view)?
        } else {
            self.graph.temporary(View::dense(self.keys.data_type, self.queries.dims))?
        };
        self.graph.matmul(weights, by_query, extents, per_head)?;
        self.graph.reduce(CUDNN_REDUCE_TENSOR_ADD, per_head, out)
    }

    /// The scores, hidden beyond each entry's length.
    fn scaled_scores(&mut self, queries: Tensor, keys: Tensor, scale: Tensor) -> Result<Tensor> {
        let products = self.pair_products(queries, keys)?;
        let scores = self.graph.map(CUDNN_POINTWISE_MUL, &[products, scale], F32)?;
        let Some((queries, keys)) = self.query_lengths.zip(self.key_lengths) else {
            return Ok(scores);
        };
        let (query, key) = self.indices(scores)?;
        let real_query = self.graph.map(CUDNN_POINTWISE_CMP_LT, &[query, queries], BOOL)?;
        let real_key = self.graph.map(CUDNN_POINTWISE_CMP_LT, &[key, keys], BOOL)?;
        let real = self.graph.map(CUDNN_POINTWISE_LOGICAL_AND, &[real_query, real_key], BOOL)?;
        self.keep(scores, real)
    }

    /// Hides later keys, and those before the window.
    fn hide_outside_band(&mut self, mut scores: Tensor) -> Result<Tensor> {
        if self.pattern.causal {
            let (query, key) = self.indices(scores)?;
            let not_later = self.graph.map(CUDNN_POINTWISE_CMP_GE, &[query, key], BOOL)?;
            scores = self.keep(scores, not_later)?;
        }
        if let Some(window) = self.pattern.window {
            let ((query, key), window) = (self.indices(scores)?, self.graph.scalar(window as f32)?);
            let reach = self.graph.map(CUDNN_POINTWISE_ADD, &[key, window], F32)?;
            let within = self.graph.map(CUDNN_POINTWISE_CMP_GT, &[reach, query], BOOL)?;
            scores = self.keep(scores, within)?;
        }
        Ok(scores)
    }

    /// Each score's query and key.
    fn indices(&mut self, scores: Tensor) -> Result<(Tensor, Tensor)> {
        Ok((self.graph.index(scores, 2)?, self.graph.index(scores, 3)?))
    }

    fn keep(&mut self, scores: Tensor, visible: Tensor) -> Result<Tensor> {
        let hidden = self.graph.scalar(f32::NEG_INFINITY)?;
        self.graph.map(CUDNN_POINTWISE_BINARY_SELECT, &[scores, hidden, visible], F32)
    }
}
