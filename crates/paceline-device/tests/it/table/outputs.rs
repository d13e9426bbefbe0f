//! What each kernel writes, and how closely that is fixed.

use paceline_device::kernel::{
    AdaptedMatmul, DeltaRule, Distribution, Function, GatedMatmul, GroupedGated,
    GroupedGatedBackward, Kernel, LowRankMatmul, Matmul, Scaling, Update, WeightedSwiGluBackward,
};
use paceline_device::{Buffer, DType};

use super::compare::Agreement::{self, Each, Exact, Private};
use super::number::spacing;

pub struct Output {
    pub name: &'static str,
    pub buffer: Buffer,
    pub agreement: Agreement,
    /// `[width, stride]`, where what follows each row may hold anything.
    pub rows: Option<[usize; 2]>,
}

/// One unit in the last place of a 16-bit type; for `f32`, room for a few dozen roundings.
fn tolerance(buffer: &Buffer) -> f64 {
    spacing(buffer.dtype(), 1.0).max(2e-6)
}

fn with(name: &'static str, buffer: &Buffer, agreement: Agreement) -> Option<Output> {
    Some(Output { name, buffer: buffer.clone(), agreement, rows: None })
}

fn exact<'a>(name: &'static str, buffer: impl Into<Option<&'a Buffer>>) -> Option<Output> {
    with(name, buffer.into()?, Exact)
}

fn close<'a>(name: &'static str, buffer: impl Into<Option<&'a Buffer>>) -> Option<Output> {
    let buffer = buffer.into()?;
    with(
        name,
        buffer,
        Agreement::Norm { tolerance: tolerance(buffer), outliers: 8.0, on_gpu: 5e-6 },
    )
}

fn amax(amax: Option<&Buffer>, of: &Buffer) -> Option<Output> {
    with("amax", amax?, Each(tolerance(of)))
}

/// The row itself demands the amax of what this back end wrote.
fn own_amax(amax: Option<&Buffer>) -> Option<Output> {
    with("amax", amax?, Private)
}

/// The first tokens' results are many times the typical size, and so are their errors.
fn attention(out: &Buffer) -> Option<Output> {
    with("out", out, Agreement::Norm { tolerance: tolerance(out), outliers: 32.0, on_gpu: 5e-6 })
}

fn product_on_gpu(operands: DType, fast: bool) -> f64 {
    match operands {
        DType::F32 => 1e-5,
        DType::BF16 | DType::F16 => 5e-5,
        _ if fast => 8e-3,
        _ => 1e-3,
    }
}

fn product(name: &'static str, out: &Buffer, operands: DType, fast: bool) -> Option<Output> {
    let on_gpu = product_on_gpu(operands, fast);
    with(name, out, Agreement::Norm { tolerance: tolerance(out), outliers: 8.0, on_gpu })
}

/// SwiGLU with a routing weight has three factors, so some results are many times the typical size.
fn weighted(name: &'static str, out: &Buffer, operands: DType) -> Option<Output> {
    let on_gpu = product_on_gpu(operands, true);
    with(name, out, Agreement::Norm { tolerance: tolerance(out), outliers: 32.0, on_gpu })
}

/// A product that a GPU may round to `bf16` if its `operand` has that type.
fn rounded_to(operand: &Buffer, name: &'static str, out: &Buffer) -> Option<Output> {
    let dtype = operand.dtype();
    let on_gpu =
        if dtype == DType::BF16 { spacing(dtype, 0.5) } else { product_on_gpu(dtype, false) };
    with(name, out, Agreement::Norm { tolerance: tolerance(out), outliers: 8.0, on_gpu })
}

/// A GPU rounds the operands of the delta rule's chain of products to the type of `qkv`, so even
/// its `f32` outputs are only within two units in the last place of that.
fn chained(name: &'static str, out: Option<&Buffer>, qkv: &Buffer) -> Option<Output> {
    let on_gpu = (2.0 * spacing(qkv.dtype(), 1.0)).max(1e-5);
    with(name, out?, Agreement::Norm { tolerance: tolerance(out?), outliers: 32.0, on_gpu })
}

fn weights(update: &Update<'_>) -> Vec<Option<Output>> {
    vec![close("master", update.master), close("working", update.working)]
}

pub fn outputs(kernel: &Kernel<'_>) -> Vec<Output> {
    let outputs = match *kernel {
        Kernel::Fill(kernel) => vec![exact("out", kernel.out)],
        Kernel::Random(kernel) => match kernel.distribution {
            Distribution::Uniform(_) => vec![exact("out", kernel.out)],
            Distribution::Normal(_) => vec![close("out", kernel.out)],
        },
        Kernel::Convert(kernel) => vec![exact("out", kernel.out)],
        Kernel::Rearrange(kernel) => vec![exact("out", kernel.out)],
        Kernel::Map(kernel) => match kernel.function {
            Function::Affine { .. } | Function::Relu | Function::Sqrt => {
                vec![exact("out", kernel.out)]
            }
            _ => vec![close("out", kernel.out)],
        },
        Kernel::MapBackward(kernel) => vec![close("out", kernel.out)],
        Kernel::Binary(kernel) => vec![exact("out", kernel.out)],
        Kernel::ScaleRows(kernel) => vec![exact("out", kernel.out)],
        Kernel::Sum(kernel) => vec![close("out", kernel.out)],
        Kernel::Dropout(kernel) => vec![exact("out", kernel.out)],
        Kernel::SwiGlu(kernel) => {
            vec![close("out", kernel.out), amax(kernel.amax, kernel.out)]
        }
        Kernel::SwiGluBackward(kernel) => {
            vec![close("out", kernel.out), amax(kernel.amax, kernel.out)]
        }
        Kernel::Softmax(kernel) => vec![close("out", kernel.out)],
        Kernel::SoftmaxBackward(kernel) => vec![close("out", kernel.out)],
        Kernel::Norm(kernel) => vec![
            exact("sum", kernel.residual.map(|(_, sum)| sum)),
            close("out", kernel.out),
            amax(kernel.amax, kernel.out),
        ],
        Kernel::NormBackward(kernel) => vec![
            close("out", kernel.out),
            close("weight_gradient", kernel.weight_gradient),
            close("bias_gradient", kernel.bias_gradient),
            amax(kernel.amax, kernel.out),
        ],
        Kernel::NormSums(kernel) => vec![close("out", kernel.out)],
        Kernel::Matmul(kernel) | Kernel::AdaptedMatmul(AdaptedMatmul { product: kernel, .. }) => {
            let Matmul { out, left, fast_accumulation, .. } = kernel;
            vec![product("out", out, left.buffer.dtype(), fast_accumulation)]
        }
        Kernel::BatchedMatmul(kernel) => {
            vec![product("out", kernel.out, kernel.left.dtype(), false)]
        }
        Kernel::GatedMatmul(GatedMatmul { input, gate_up, out, scaling, .. }) => {
            let rounded = |name, out| product(name, out, input.dtype(), true);
            [rounded("gate_up", gate_up), rounded("out", out)]
                .into_iter()
                .chain(of_scaling(scaling))
                .collect()
        }
        Kernel::GatedMatmulBackward(kernel) => {
            let out = product("out", kernel.out, kernel.gradient.dtype(), false);
            [out].into_iter().chain(of_scaling(kernel.scaling)).collect()
        }
        Kernel::LowRankMatmul(LowRankMatmul { input, out, gradient, quantize, .. }) => vec![
            out.and_then(|out| product("out", out, input.dtype(), false)),
            gradient.and_then(|it| product("gradient", it.out, input.dtype(), false)),
            exact("quantized", quantize.and_then(|it| it.out)),
            exact("transposed", quantize.and_then(|it| it.transposed)),
            exact("scale", quantize.map(|it| it.scale)),
        ],
        Kernel::Rope(kernel) => vec![close("qkv", kernel.qkv)],
        Kernel::Attention(kernel) => vec![
            close(
                "qkv",
                (kernel.norms.is_some() || kernel.rotation.is_some()).then_some(kernel.qkv),
            ),
            with("log_sum_exp", kernel.log_sum_exp, Private),
            attention(kernel.out),
            own_amax(kernel.amax),
        ],
        Kernel::AttentionBackward(kernel) => {
            // These sum what has been rounded to the type of `out`.
            let rounded =
                Agreement::Norm { tolerance: tolerance(kernel.out), outliers: 8.0, on_gpu: 5e-6 };
            let [of_queries, of_keys] =
                kernel.norm_gradients.map(|it| with("norm_gradient", it?, rounded));
            vec![of_queries, of_keys, attention(kernel.out), own_amax(kernel.amax)]
        }
        Kernel::CachedAttention(kernel) => vec![attention(kernel.out)],
        Kernel::Convolution(kernel) => vec![close("out", kernel.out)],
        Kernel::ConvolutionBackward(kernel) => {
            vec![close("out", kernel.out), close("weight_gradient", kernel.weight_gradient)]
        }
        Kernel::DeltaRule(DeltaRule { inputs, state, out }) => {
            vec![chained("out", Some(out), inputs.qkv), chained("state", state, inputs.qkv)]
        }
        Kernel::DeltaRuleBackward(kernel) => vec![
            chained("qkv_gradient", Some(kernel.qkv_gradient), kernel.inputs.qkv),
            chained("gates_gradient", Some(kernel.gates_gradient), kernel.inputs.qkv),
            chained("a_log_gradient", kernel.a_log_gradient, kernel.inputs.qkv),
            chained("dt_bias_gradient", kernel.dt_bias_gradient, kernel.inputs.qkv),
        ],
        Kernel::Route(kernel) => vec![
            exact("choices", kernel.choices),
            close("weights", kernel.weights),
            exact("loads", kernel.loads),
            close("balance", kernel.balance),
        ],
        Kernel::RouteBackward(kernel) => vec![close("out", kernel.out)],
        Kernel::SortChoices(kernel) => vec![
            exact("offsets", kernel.offsets),
            exact("rows", kernel.rows),
            exact("tokens", kernel.tokens),
            exact("row_weights", kernel.row_weights),
        ],
        Kernel::SumChoices(kernel) => vec![close("out", kernel.out)],
        Kernel::GroupedMatmul(kernel) => {
            vec![product("out", kernel.out, kernel.left.buffer.dtype(), true)]
        }
        Kernel::GroupedGradient(kernel) => vec![rounded_to(kernel.left.buffer, "out", kernel.out)],
        Kernel::WeightedSwiGlu(kernel) => {
            vec![weighted("out", kernel.out, DType::F32), own_amax(kernel.amax)]
        }
        Kernel::WeightedSwiGluBackward(WeightedSwiGluBackward { out, .. }) => {
            vec![
                weighted("gate_up", out.gate_up, DType::F32),
                close("weights", out.weights),
                own_amax(out.amax),
            ]
        }
        Kernel::GroupedGated(GroupedGated { input, activation, .. }) => vec![
            product("gate_up", activation.inputs.gate_up, input.buffer.dtype(), true),
            weighted("out", activation.out, input.buffer.dtype()),
            own_amax(activation.amax),
        ],
        Kernel::GroupedGatedBackward(GroupedGatedBackward { gradient, out, .. }) => {
            let operands = gradient.buffer.dtype();
            // It sums over a product that is rounded to the type of the gates.
            let on_gpu = product_on_gpu(operands, true);
            let of_weights =
                Agreement::Norm { tolerance: tolerance(out.gate_up), outliers: 8.0, on_gpu };
            vec![
                weighted("gate_up", out.gate_up, operands),
                with("weights", out.weights, of_weights),
                own_amax(out.amax),
            ]
        }
        Kernel::Embedding(kernel) => vec![exact("out", kernel.out)],
        Kernel::EmbeddingBackward(kernel) => vec![close("out", kernel.out)],
        Kernel::Gather(kernel) => vec![exact("out", kernel.out)],
        Kernel::GatherBackward(kernel) => vec![close("out", kernel.out)],
        Kernel::LogitSummary(kernel) => vec![with("out", kernel.out, Each(1e-5))],
        Kernel::CrossEntropy(kernel) => {
            // The targets' gradients are so large that a norm would not see the others.
            let logits = kernel.logits;
            let gradient = kernel.gradient_scale.map(|_| Output {
                name: "gradient",
                buffer: logits.buffer.clone(),
                agreement: Each(tolerance(logits.buffer).max(1e-5)),
                rows: Some([logits.classes, logits.stride]),
            });
            vec![close("losses", kernel.losses), gradient]
        }
        // The row itself holds the gradient to that of the two parts.
        Kernel::MatmulCrossEntropy(kernel) => vec![
            rounded_to(kernel.input, "losses", kernel.losses),
            with("gradient", kernel.logits.buffer, Private),
            with("factors", kernel.factors, Private),
        ],
        Kernel::AbsMax(kernel) => vec![exact("out", kernel.out)],
        Kernel::Quantize(kernel) => vec![
            exact("out", kernel.out),
            exact("transposed", kernel.transposed),
            exact("scale", kernel.scale),
        ],
        Kernel::Dequantize(kernel) => vec![exact("out", kernel.out)],
        Kernel::QuantizeBlocks(kernel) => vec![exact("out", kernel.out)],
        Kernel::DequantizeBlocks(kernel) => vec![exact("out", kernel.out)],
        Kernel::AddRounded(kernel) => vec![exact("out", kernel.out)],
        Kernel::CompactAdam(kernel) => {
            vec![exact("weights", kernel.update.master), exact("codes", kernel.codes)]
        }
        Kernel::SumSquares(kernel) => vec![close("out", kernel.out)],
        Kernel::Adam(kernel) => {
            let state = [close("first", kernel.first), close("second", kernel.second)];
            weights(&kernel.update).into_iter().chain(state).collect()
        }
        Kernel::Sgd(kernel) => {
            let state = close("velocity", kernel.momentum.map(|(velocity, _)| velocity));
            weights(&kernel.update).into_iter().chain([state]).collect()
        }
    };
    outputs.into_iter().flatten().collect()
}

/// What a product beside SwiGLU writes in FP8.
fn of_scaling(scaling: Option<Scaling<'_>>) -> [Option<Output>; 5] {
    let quantized = scaling.and_then(|all| all.quantized);
    [
        own_amax(scaling.map(|all| all.amax)),
        exact("quantized", quantized.and_then(|it| it.out)),
        exact("transposed", quantized.and_then(|it| it.transposed)),
        exact("scale", quantized.map(|it| it.scale)),
        exact("activation", quantized.and_then(|it| Some(it.activation?.transposed))),
    ]
}
