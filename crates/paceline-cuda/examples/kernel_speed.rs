//! Times Paceline's own GPU kernels at the shapes of three Llamas and of other models, against a plain copy.
//!
//! `cargo run --release -p paceline-cuda --example kernel_speed`

use std::cell::Cell;
use std::process::ExitCode;

use paceline_device::DType::{BF16, F8E4M3, F32, I32};
use paceline_device::kernel::*;
use paceline_device::{Buffer, DType, Device, Launch, Result, random};

const REPEATS: usize = 11;

/// Rows of logits that the head makes at once.
const LOGIT_ROWS: usize = 4096;

struct Workload {
    name: &'static str,
    /// One micro-batch.
    heads: Heads,
    inner: usize,
    vocabulary: usize,
}

const WORKLOADS: [Workload; 3] = [
    Workload {
        name: "smol-135m",
        heads: Heads { batch: 16, sequence: 2048, heads: 9, kv_heads: 3, head_dim: 64 },
        inner: 1536,
        vocabulary: 49152,
    },
    Workload {
        name: "llama-1b",
        heads: Heads { batch: 8, sequence: 2048, heads: 32, kv_heads: 8, head_dim: 64 },
        inner: 8192,
        vocabulary: 128_256,
    },
    Workload {
        name: "llama-8b-stage",
        heads: Heads { batch: 2, sequence: 4096, heads: 32, kv_heads: 8, head_dim: 128 },
        inner: 14336,
        vocabulary: 32000,
    },
];

struct Bench {
    device: Device,
    /// Copied before each launch, which empties the cache and lets the host get ahead.
    ballast: [Buffer; 2],
    /// Bytes read and written in a second of that copy.
    copy_rate: f64,
    draws: Cell<u64>,
}

impl Bench {
    fn new(device: Device) -> Result<Self> {
        let ballast = [device.allocate(F32, 1 << 27)?, device.allocate(F32, 1 << 27)?];
        let mut bench = Self { device, ballast, copy_rate: 0.0, draws: Cell::new(0) };
        bench.ballast[0] = bench.random(F32, 1 << 27)?;
        let copy = bench.median(&[bench.copy()])?;
        bench.copy_rate = copy.cost.bytes as f64 / copy.seconds;
        Ok(bench)
    }

    fn copy(&self) -> Kernel<'_> {
        Convert { input: &self.ballast[0], out: &self.ballast[1] }.into()
    }

    fn random(&self, dtype: DType, len: usize) -> Result<Buffer> {
        let (drawn, out) = (self.device.allocate(F32, len)?, self.device.allocate(dtype, len)?);
        let key = self.draws.replace(self.draws.get() + 1);
        self.device.launch(Random::flat(&drawn, key, Distribution::Normal(1.0)))?;
        self.device.launch(Convert { input: &drawn, out: &out })?;
        Ok(out)
    }

    /// Token ids as text has them: the chance of each falls with its rank.
    fn ids(&self, len: usize, vocabulary: usize) -> Result<Buffer> {
        let unit = |index| random::unit(random::block(7, index as u64)[0]);
        let ids: Vec<i32> =
            (0..len).map(|i| (vocabulary as f32).powf(unit(i)) as i32 - 1).collect();
        let buffer = self.device.allocate(I32, len)?;
        buffer.write(&ids).map(|()| buffer)
    }

    /// Runs `kernels` again and again, and gives the median launch of the last.
    fn median(&self, kernels: &[Kernel<'_>]) -> Result<Launch> {
        self.device.start_trace();
        for _ in 0..REPEATS {
            self.device.launch(self.copy())?;
            kernels.iter().try_for_each(|&kernel| self.device.launch(kernel))?;
        }
        let trace = self.device.take_trace()?.into_iter();
        let mut timed: Vec<Launch> = trace.skip(kernels.len()).step_by(kernels.len() + 1).collect();
        timed.sort_by(|left, right| left.seconds.total_cmp(&right.seconds));
        Ok(timed.swap_remove(REPEATS / 2))
    }

    fn time<'a>(&self, label: &str, kernel: impl Into<Kernel<'a>>) -> Result<()> {
        self.time_last(label, &[kernel.into()])
    }

    fn time_last(&self, label: &str, kernels: &[Kernel<'_>]) -> Result<()> {
        let Launch { kind, cost, seconds, .. } = self.median(kernels)?;
        let rate = cost.bytes as f64 / seconds;
        let speed = if cost.flops > 0.0 {
            format!("{:6.0} TFLOP/s", cost.flops / seconds / 1e12)
        } else {
            format!("{:6.0} GB/s {:4.0}%", rate / 1e9, 100.0 * rate / self.copy_rate)
        };
        println!("  {kind:<19}{label:<22}{:9.1} us{speed}", seconds * 1e6);
        Ok(())
    }

    fn norms(&self, kind: NormKind, tokens: usize, width: usize) -> Result<()> {
        let rows = Rows::dense(tokens, width);
        let [input, stream, gradient, out] = [(); 4].map(|()| self.random(BF16, tokens * width));
        let (input, stream, gradient, out) = (&input?, &stream?, &gradient?, &out?);
        let (weight, sums) = (&self.random(BF16, width)?, &self.random(F32, width)?);
        let (bias, bias_sums) = (&self.random(BF16, width)?, &self.random(F32, width)?);
        let (biased, epsilon) = (kind == NormKind::Layer, 1e-5);
        let bias = biased.then_some(bias);
        let plain = Norm {
            kind,
            rows,
            epsilon,
            input,
            residual: None,
            weight,
            bias,
            sums: None,
            out,
            amax: None,
        };
        self.time(&format!("{width}"), plain)?;
        let (residual, amax) = (Some((stream, stream)), &self.random(F32, 1)?);
        self.time(&format!("{width}, residual"), Norm { residual, ..plain })?;
        self.time(&format!("{width}, and amax"), Norm { residual, amax: Some(amax), ..plain })?;
        let backward = NormBackward {
            sums: None,
            kind,
            rows,
            epsilon,
            input,
            weight,
            gradient,
            addend: Some(stream),
            out: stream,
            weight_gradient: Some(sums),
            bias_gradient: biased.then_some(bias_sums),
            amax: None,
        };
        self.time(&format!("{width}, addend"), backward)
    }

    fn stream(&self, tokens: usize, width: usize) -> Result<()> {
        let (left, right) =
            (&self.random(BF16, tokens * width)?, &self.random(BF16, tokens * width)?);
        let (wide, sums) = (&self.random(F32, tokens * width)?, &self.random(F32, width)?);
        self.time("add", Binary { operator: Operator::Add, left, right, out: left })?;
        self.time("f32 to bf16", Convert { input: wide, out: right })?;
        self.time("zero", Fill { out: wide, value: 0.0 })?;
        self.time("one", Fill { out: wide, value: 1.0 })?;
        let shape = [1, tokens, width];
        self.time("bias", Sum { input: left, out: sums, shape, scale: 1.0, accumulate: true })
    }

    fn rope(&self, heads: Heads) -> Result<()> {
        let qkv = &self.random(BF16, heads.tokens() * heads.qkv_width())?;
        let table = &self.random(F32, heads.sequence * heads.head_dim)?;
        self.time(
            "",
            Rope { heads, qkv, table, width: heads.head_dim, positions: None, inverse: false },
        )
    }

    fn swiglu(&self, rows: usize, width: usize) -> Result<()> {
        let (input, out) =
            (&self.random(BF16, 2 * rows * width)?, &self.random(BF16, rows * width)?);
        let (gradient, scalar) = (&self.random(BF16, rows * width)?, &self.random(F32, 1)?);
        for (label, amax) in [("", None), ("amax", Some(scalar))] {
            self.time(label, SwiGlu { gating: Gating::Silu, input, out, rows, width, amax })?;
            self.time(
                label,
                SwiGluBackward {
                    gating: Gating::Silu,
                    input,
                    gradient,
                    out: input,
                    rows,
                    width,
                    amax,
                },
            )?;
        }
        Ok(())
    }

    fn embedding(&self, tokens: usize, rows: usize, width: usize) -> Result<()> {
        let (table, sums) = (&self.random(BF16, rows * width)?, &self.random(F32, rows * width)?);
        let (ids, out) = (&self.ids(tokens, rows)?, &self.random(BF16, tokens * width)?);
        self.time("", Embedding { table, ids, out, rows, width, first_id: 0 })?;
        self.time("", EmbeddingBackward { gradient: out, ids, out: sums, rows, width, first_id: 0 })
    }

    fn loss(&self, classes: usize, stride: usize) -> Result<()> {
        let fresh = &self.random(BF16, LOGIT_ROWS * stride)?;
        let (buffer, losses) =
            (&self.device.allocate(BF16, fresh.len())?, &self.random(F32, LOGIT_ROWS)?);
        let targets = &self.ids(LOGIT_ROWS, classes)?;
        let logits = Logits { buffer, targets, classes, stride, first_class: 0 };
        let loss = CrossEntropy { logits, summaries: None, losses, gradient_scale: Some(1e-4) };
        let restore = Convert { input: fresh, out: buffer };
        self.time_last(&format!("{classes} in {stride}"), &[restore.into(), loss.into()])
    }

    fn fp8(&self, shape: [usize; 2]) -> Result<()> {
        let (len, label) = (shape[0] * shape[1], shape[1].to_string());
        let (input, amax, scale) =
            (&self.random(BF16, len)?, &self.random(F32, 1)?, &self.random(F32, 1)?);
        let (out, turned) =
            (&self.device.allocate(F8E4M3, len)?, &self.device.allocate(F8E4M3, len)?);
        self.time(&label, AbsMax { input, out: amax })?;
        let plain = Quantize { input, shape, amax, out: Some(out), transposed: None, scale };
        self.time(&label, plain)?;
        self.time(&format!("{label}, both ways"), Quantize { transposed: Some(turned), ..plain })
    }

    fn optimizer(&self, len: usize) -> Result<()> {
        let [master, gradient, first, second] = [(); 4].map(|()| self.random(F32, len));
        let (master, gradient, first, second) = (&master?, &gradient?, &first?, &second?);
        let (working, sum_squares) = (&self.random(BF16, len)?, &self.random(F32, 1)?);
        self.device.launch(Map { function: Function::Exp, input: second, out: second })?;
        self.time(&len.to_string(), SumSquares { input: gradient, scale: 1.0, out: sum_squares })?;
        let update = Update {
            master,
            working: Some(working),
            gradient,
            gradient_scale: 1.0,
            sum_squares,
            clip_norm: 1.0,
            learning_rate: 1e-3,
            weight_scale: 0.9999,
            l2: 0.0,
        };
        let (rates, corrections) = ([0.1, 0.05], [0.5, 0.25]);
        self.time(
            &len.to_string(),
            Adam { update, first, second, rates, corrections, epsilon: 1e-8 },
        )
    }

    fn llama(&self, &Workload { name, heads, inner, vocabulary }: &Workload) -> Result<()> {
        let (tokens, hidden) = (heads.tokens(), heads.out_width());
        println!("{name}: {tokens} tokens");
        self.norms(NormKind::Rms, tokens, hidden)?;
        self.stream(tokens, hidden)?;
        self.rope(heads)?;
        self.swiglu(tokens, inner)?;
        self.embedding(tokens, vocabulary, hidden)?;
        self.loss(vocabulary, vocabulary)?;
        [hidden, 2 * inner].into_iter().try_for_each(|width| self.fp8([tokens, width]))?;
        [1, 2 * inner, vocabulary].into_iter().try_for_each(|rows| self.optimizer(rows * hidden))
    }

    /// What GPT-2 needs and a Llama does not.
    fn gpt2(&self) -> Result<()> {
        let heads = Heads { batch: 32, sequence: 1024, heads: 12, kv_heads: 12, head_dim: 64 };
        let (tokens, hidden) = (heads.tokens(), heads.out_width());
        println!("gpt2: {tokens} tokens");
        self.norms(NormKind::Layer, tokens, hidden)?;
        [50257, 50304].into_iter().try_for_each(|stride| self.loss(50257, stride))?;
        let (input, out) =
            (&self.random(BF16, 4 * tokens * hidden)?, &self.random(BF16, 4 * tokens * hidden)?);
        let (function, mask) =
            (Function::GeluTanh, Mask { key: 1, first_index: 0, probability: 0.1 });
        self.time("GELU", Map { function, input, out })?;
        self.time("GELU", MapBackward { function, input, gradient: out, out })?;
        self.time("", Dropout { input, out, mask })?;
        self.attention_with_dropout(heads, mask)
    }

    /// A layer of Qwen3.5-9B's gated DeltaNet.
    fn delta_net(&self, batch: usize, sequence: usize) -> Result<()> {
        let heads = DeltaHeads {
            batch,
            sequence,
            key_heads: 16,
            value_heads: 32,
            key_dim: 128,
            value_dim: 128,
        };
        let (tokens, channels) = (heads.tokens(), heads.qkv_width());
        println!("qwen3.5-9b: {batch} x {sequence} tokens");
        let random = |width: usize| self.random(BF16, tokens * width);
        let (qkv, of_qkv, weight) =
            (&random(channels)?, &random(channels)?, &self.random(BF16, 4 * channels)?);
        let inputs = ConvolutionInputs {
            shape: [batch, sequence, channels],
            taps: 4,
            positions: None,
            input: qkv,
            weight,
        };
        self.time("", Convolution { inputs, out: of_qkv })?;
        let (gradient, weight_gradient) =
            (&random(channels)?, Some(&self.random(F32, weight.len())?));
        self.time("", ConvolutionBackward { inputs, gradient, out: of_qkv, weight_gradient })?;

        let (gates, by_head) =
            (&random(2 * heads.value_heads)?, &self.random(BF16, heads.value_heads)?);
        let inputs =
            DeltaInputs { heads, positions: None, qkv, gates, a_log: by_head, dt_bias: by_head };
        let (out, sums) =
            (&random(heads.out_width())?, Some(&self.random(F32, heads.value_heads)?));
        self.time("", DeltaRule { inputs, state: None, out })?;
        let (gates_gradient, a_log_gradient, dt_bias_gradient) =
            (&random(2 * heads.value_heads)?, sums, sums);
        self.time(
            "",
            DeltaRuleBackward {
                inputs,
                gradient: out,
                qkv_gradient: of_qkv,
                gates_gradient,
                a_log_gradient,
                dt_bias_gradient,
            },
        )
    }

    fn attention_with_dropout(&self, heads: Heads, mask: Mask) -> Result<()> {
        let (merged, mixed) =
            (heads.tokens() * heads.qkv_width(), heads.tokens() * heads.out_width());
        let sample_stride = (heads.heads * heads.sequence * heads.sequence) as u64;
        let forward = Attention {
            heads,
            scale: heads.usual_scale(),
            visibility: Visibility { causal: true, ..Visibility::default() },
            dropout: Some(WeightDropout { mask, sample_stride }),
            norms: None,
            rotation: None,
            qkv: &self.random(BF16, merged)?,
            out: &self.random(BF16, mixed)?,
            log_sum_exp: &self.random(F32, heads.tokens() * heads.heads)?,
            amax: None,
        };
        self.time("dropout", forward)?;
        let (gradient, out) = (&self.random(BF16, mixed)?, &self.random(BF16, merged)?);
        self.time("dropout", AttentionBackward::new(forward, gradient, out))
    }
}

fn run() -> Result<()> {
    let bench = Bench::new(paceline_cuda::open(0, false)?)?;
    println!("{}: a copy moves {:.0} GB/s", bench.device.info().name, bench.copy_rate / 1e9);
    WORKLOADS.iter().try_for_each(|workload| bench.llama(workload))?;
    bench.gpt2()?;
    bench.delta_net(1, 8192)?;
    bench.delta_net(4, 2048)?;
    println!("narrow and wide rows");
    [128, 16384]
        .into_iter()
        .try_for_each(|width| bench.norms(NormKind::Rms, (1 << 26) / width, width))
}

fn main() -> ExitCode {
    run().map_or_else(
        |error| {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}
