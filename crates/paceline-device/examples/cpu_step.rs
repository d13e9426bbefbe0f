//! Times the kernels of one `f32` training step of the `cpu-small` workload.
//!
//! `cargo run --release -p paceline-device --example cpu_step -- [THREADS] [STEPS]`
//!
//! Each launch counts with its best time over the steps. On one thread that is the thread's CPU
//! time, which other processes hardly disturb.

use std::collections::BTreeMap;

use paceline_device::kernel::*;
use paceline_device::{Buffer, DType, Device, Launch, Result, cpu};

const HEADS: Heads = Heads { batch: 8, sequence: 256, heads: 4, kv_heads: 2, head_dim: 64 };
const TOKENS: usize = HEADS.batch * HEADS.sequence;
const LAYERS: usize = 4;
const HIDDEN: usize = 256;
const FFN: usize = 768;
const VOCABULARY: usize = 4096;

/// Launches the step's kernels on buffers of the right sizes. The result means nothing.
struct Step {
    device: Device,
    /// All weights; then their gradients and two moments.
    state: [Buffer; 4],
    ids: Buffer,
    angles: Buffer,
    /// The calling thread's CPU time in each launch.
    seconds: Vec<f64>,
}

#[cfg(unix)]
fn thread_seconds() -> f64 {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the pointer is valid.
    unsafe { libc::clock_gettime(libc::CLOCK_THREAD_CPUTIME_ID, &mut time) };
    time.tv_sec as f64 + time.tv_nsec as f64 * 1e-9
}

#[cfg(not(unix))]
fn thread_seconds() -> f64 {
    f64::NAN
}

fn random(device: &Device, len: usize, bound: f32) -> Result<Buffer> {
    let (out, distribution) = (device.allocate(DType::F32, len)?, Distribution::Uniform(bound));
    device.launch(Random::flat(&out, 1, distribution))?;
    Ok(out)
}

/// A linear layer that has run forward.
struct Linear {
    input: Buffer,
    weight: Buffer,
    weight_gradient: Buffer,
}

/// What a block keeps for its backward.
struct Block {
    norm_inputs: [Buffer; 2],
    linears: [Linear; 4],
    /// `[qkv, out, log_sum_exp]`.
    attention: [Buffer; 3],
    gate_up: Buffer,
}

fn attention([qkv, out, log_sum_exp]: &[Buffer; 3]) -> Attention<'_> {
    let visibility = Visibility { causal: true, ..Visibility::default() };
    Attention::new(HEADS, visibility, [qkv, out, log_sum_exp])
}

impl Step {
    fn new(device: Device) -> Result<Self> {
        let block = HIDDEN * (HEADS.qkv_width() + HIDDEN + 3 * FFN);
        let len = LAYERS * block + 2 * VOCABULARY * HIDDEN;
        let draw = |bound| random(&device, len, bound);
        let ids = device.allocate(DType::I32, TOKENS)?;
        ids.write(
            &(0..TOKENS).map(|token| (token * 7919 % VOCABULARY) as i32).collect::<Vec<_>>(),
        )?;
        let angles = random(&device, HEADS.sequence * HEADS.head_dim, 1.0)?;
        let state = [draw(0.03)?, draw(0.0)?, draw(0.0)?, draw(0.0)?];
        Ok(Self { device, state, ids, angles, seconds: Vec::new() })
    }

    fn launch<'a>(&mut self, kernel: impl Into<Kernel<'a>>) -> Result<()> {
        let start = thread_seconds();
        self.device.launch(kernel)?;
        self.seconds.push(thread_seconds() - start);
        Ok(())
    }

    fn activations(&self, width: usize) -> Result<Buffer> {
        self.device.allocate(DType::F32, TOKENS * width)
    }

    /// Takes its weights from `offset` on.
    fn linear(
        &mut self,
        offset: &mut usize,
        input: Buffer,
        outputs: usize,
        addend: Option<&Buffer>,
    ) -> Result<(Linear, Buffer)> {
        let inputs = input.len() / TOKENS;
        let range = *offset..*offset + outputs * inputs;
        *offset = range.end;
        let (weight, weight_gradient) =
            (self.state[0].slice(range.clone())?, self.state[1].slice(range)?);
        let out = self.activations(outputs)?;
        let (left, right) = (Operand::inner(&input, inputs), Operand::inner(&weight, inputs));
        self.launch(Matmul {
            addend,
            ..Matmul::new([TOKENS, outputs, inputs], left, right, &out)
        })?;
        Ok((Linear { input, weight, weight_gradient }, out))
    }

    fn linear_backward(&mut self, linear: Linear, gradient: &Buffer) -> Result<Buffer> {
        let (inputs, outputs) = (linear.input.len() / TOKENS, gradient.len() / TOKENS);
        let out = self.activations(inputs)?;
        let (left, right) =
            (Operand::inner(gradient, outputs), Operand::outer(&linear.weight, inputs));
        self.launch(Matmul::new([TOKENS, inputs, outputs], left, right, &out))?;
        let (left, right) =
            (Operand::outer(gradient, outputs), Operand::outer(&linear.input, inputs));
        self.launch(Matmul::new([outputs, inputs, TOKENS], left, right, &linear.weight_gradient))?;
        Ok(out)
    }

    fn norm(&mut self, input: &Buffer) -> Result<Buffer> {
        let (out, weight) = (self.activations(HIDDEN)?, &self.angles.slice(0..HIDDEN)?);
        let (kind, rows, epsilon) = (NormKind::Rms, Rows::dense(TOKENS, HIDDEN), 1e-5);
        self.launch(Norm {
            sums: None,
            kind,
            rows,
            epsilon,
            input,
            residual: None,
            weight,
            bias: None,
            out: &out,
            amax: None,
        })?;
        Ok(out)
    }

    /// Adds to the residual stream's gradient, `out`.
    fn norm_backward(&mut self, input: &Buffer, gradient: &Buffer, out: &Buffer) -> Result<()> {
        self.launch(NormBackward {
            sums: None,
            kind: NormKind::Rms,
            rows: Rows::dense(TOKENS, HIDDEN),
            epsilon: 1e-5,
            input,
            weight: &self.angles.slice(0..HIDDEN)?,
            gradient,
            addend: Some(out),
            out,
            weight_gradient: Some(&self.state[1].slice(0..HIDDEN)?),
            bias_gradient: None,
            amax: None,
        })
    }

    fn rope(&mut self, qkv: &Buffer, inverse: bool) -> Result<()> {
        self.launch(Rope {
            width: HEADS.head_dim,
            heads: HEADS,
            qkv,
            table: &self.angles.clone(),
            positions: None,
            inverse,
        })
    }

    fn block(&mut self, offset: &mut usize, input: Buffer) -> Result<(Block, Buffer)> {
        let normed = self.norm(&input)?;
        let (first, qkv) = self.linear(offset, normed, HEADS.qkv_width(), None)?;
        self.rope(&qkv, false)?;
        let saved = [qkv, self.activations(HIDDEN)?, self.activations(HEADS.heads)?];
        self.launch(attention(&saved))?;
        let (second, middle) = self.linear(offset, saved[1].clone(), HIDDEN, Some(&input))?;
        let normed = self.norm(&middle)?;
        let (third, gate_up) = self.linear(offset, normed, 2 * FFN, None)?;
        let gated = self.activations(FFN)?;
        self.launch(SwiGlu {
            gating: Gating::Silu,
            input: &gate_up,
            out: &gated,
            rows: TOKENS,
            width: FFN,
            amax: None,
        })?;
        let (fourth, out) = self.linear(offset, gated, HIDDEN, Some(&middle))?;
        let linears = [first, second, third, fourth];
        Ok((Block { norm_inputs: [input, middle], linears, attention: saved, gate_up }, out))
    }

    fn block_backward(&mut self, block: Block, stream: &Buffer) -> Result<()> {
        let ([first, second, third, fourth], input) = (block.linears, &block.gate_up);
        let gradient = &self.linear_backward(fourth, stream)?;
        self.launch(SwiGluBackward {
            gating: Gating::Silu,
            input,
            gradient,
            out: input,
            rows: TOKENS,
            width: FFN,
            amax: None,
        })?;
        let gradient = self.linear_backward(third, input)?;
        self.norm_backward(&block.norm_inputs[1], &gradient, stream)?;
        let (gradient, out) =
            (&self.linear_backward(second, stream)?, &self.activations(HEADS.qkv_width())?);
        self.launch(AttentionBackward {
            norm_gradients: [None; 2],
            forward: attention(&block.attention),
            gradient,
            out,
            amax: None,
        })?;
        self.rope(out, true)?;
        let gradient = self.linear_backward(first, out)?;
        self.norm_backward(&block.norm_inputs[0], &gradient, stream)
    }

    /// Returns the residual stream's gradient.
    fn head(&mut self, offset: &mut usize, input: &Buffer) -> Result<Buffer> {
        let normed = self.norm(input)?;
        let (head, buffer) = self.linear(offset, normed, VOCABULARY, None)?;
        let (targets, losses) = (&self.ids.clone(), &self.activations(1)?);
        let logits = Logits {
            buffer: &buffer,
            targets,
            classes: VOCABULARY,
            stride: VOCABULARY,
            first_class: 0,
        };
        self.launch(CrossEntropy {
            logits,
            summaries: None,
            losses,
            gradient_scale: Some(1.0 / TOKENS as f32),
        })?;
        let gradient = self.linear_backward(head, &buffer)?;
        self.norm_backward(input, &gradient, &gradient)?;
        Ok(gradient)
    }

    fn update(&mut self) -> Result<()> {
        let [master, gradient, first, second] = &self.state.clone();
        let sum_squares = &self.device.allocate(DType::F32, 1)?;
        self.launch(SumSquares { input: gradient, scale: 1.0, out: sum_squares })?;
        let update = Update {
            master,
            working: None,
            gradient,
            gradient_scale: 1.0,
            sum_squares,
            clip_norm: 1.0,
            learning_rate: 1e-4,
            weight_scale: 0.999,
            l2: 0.0,
        };
        self.launch(Adam {
            update,
            first,
            second,
            rates: [0.1, 0.05],
            corrections: [1.0; 2],
            epsilon: 1e-8,
        })
    }

    fn run(&mut self) -> Result<Vec<Launch>> {
        self.device.start_trace();
        let (mut offset, ids) = (VOCABULARY * HIDDEN, &self.ids.clone());
        let (table, table_gradient) =
            (&self.state[0].slice(0..offset)?, &self.state[1].slice(0..offset)?);
        let (rows, width, first_id) = (VOCABULARY, HIDDEN, 0);
        let (mut stream, mut blocks) = (self.activations(HIDDEN)?, Vec::new());
        self.launch(Embedding { table, ids, out: &stream, rows, width, first_id })?;
        for _ in 0..LAYERS {
            let (block, out) = self.block(&mut offset, stream)?;
            blocks.push(block);
            stream = out;
        }
        let gradient = &self.head(&mut offset, &stream)?;
        blocks.into_iter().rev().try_for_each(|block| self.block_backward(block, gradient))?;
        self.launch(Fill { out: table_gradient, value: 0.0 })?;
        self.launch(EmbeddingBackward {
            gradient,
            ids,
            out: table_gradient,
            rows,
            width,
            first_id,
        })?;
        self.update()?;
        self.device.take_trace()
    }
}

fn report(launches: &[Launch]) {
    let mut groups = BTreeMap::<_, [f64; 3]>::new();
    for Launch { kind, cost, seconds, .. } in launches {
        let sums = groups.entry((kind.to_string(), cost.shape)).or_default();
        *sums = [sums[0] + seconds, sums[1] + cost.flops, sums[2] + cost.bytes as f64];
    }
    for ((name, shape), [seconds, flops, bytes]) in groups {
        let rate = match flops > 0.0 {
            true => format!("{:5.1} GFLOP/s {shape:?}", flops / seconds / 1e9),
            false => format!("{:5.1} GB/s", bytes / seconds / 1e9),
        };
        println!("{name:20} {:6.1} ms  {rate}", seconds * 1e3);
    }
    let seconds: f64 = launches.iter().map(|launch| launch.seconds).sum();
    println!("{:20} {:6.1} ms  {:5.0} tokens/s", "step", seconds * 1e3, TOKENS as f64 / seconds);
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let argument =
        |index, default| std::env::args().nth(index).map_or(Ok(default), |text| text.parse());
    let (threads, steps) = (argument(1, 0)?, argument(2, 5)?);
    let mut step = Step::new(cpu::open(threads)?)?;
    // The first step pays for the arena's pages.
    let mut best = step.run()?;
    for _ in 0..steps {
        step.seconds.clear();
        for ((best, launch), &own) in best.iter_mut().zip(step.run()?).zip(&step.seconds) {
            best.seconds = best.seconds.min(if threads == 1 { own } else { launch.seconds });
        }
    }
    report(&best);
    Ok(())
}
