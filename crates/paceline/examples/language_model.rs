//! A small language model with a block of its own, on tensor 2 x pipeline 2. It is trained once
//! without a break, and once with a stop and a resume halfway, and both end with the same bits.
//!
//! The four ranks are threads. With the argument `cuda` they share the first GPU.

use std::ops::Range;
use std::path::Path;

use paceline::nn::{
    Attention, AttentionConfig, Branch, Embedding, Head, Init, Layer, Linear, Module, Norm,
    NormKind, Residual, Rotary, Sequential, SubLayer, Visitor,
};
use paceline::pipeline::{Pipeline, Schedule};
use paceline::{
    Context, Device, Layout, Mesh, Optimizer, OptimizerConfig, Result, StateDict, Tensor,
    drop_output,
};

const TEXT: &[u8] = b"the rider in front takes the wind, and the others take turns behind. ";
const VOCABULARY: usize = 128;
const WIDTH: usize = 32;
const BATCH: usize = 4;
const LENGTH: usize = 16;

/// A mixer of our own: `down(tanh(gate(x)) * up(x))`.
#[derive(Clone)]
struct TanhGate {
    gate: Linear,
    up: Linear,
    down: Linear,
}

impl Module for TanhGate {
    fn visit(&mut self, visitor: &mut Visitor<'_>) {
        visitor.module("gate", &mut self.gate);
        visitor.module("up", &mut self.up);
        visitor.module("down", &mut self.down);
    }
}

impl Layer for TanhGate {
    fn forward(&self, x: &Tensor, context: &mut Context) -> Result<Tensor> {
        self.branch(x.clone(), context)?.into_tensor(context)
    }

    fn branch(&self, x: Tensor, context: &mut Context) -> Result<Branch> {
        let (gate, up) = (self.gate.forward(&x, context)?, self.up.forward(&x, context)?);
        // This is cheap, so backward makes it again and forward keeps none of it.
        self.down.branch(drop_output(|| gate.tanh()?.mul(&up))?, context)
    }
}

#[derive(Clone)]
struct Block {
    attention: SubLayer<Attention>,
    mlp: SubLayer<TanhGate>,
}

impl Block {
    fn new(init: &mut Init, device: &Device) -> Result<Self> {
        let mut attention = AttentionConfig::new(WIDTH, 4);
        attention.rotary = Some(Rotary::new(device, &[1.0, 0.1, 0.01, 0.001], LENGTH)?);
        let mlp = TanhGate {
            gate: Linear::column(init, WIDTH, 2 * WIDTH)?,
            up: Linear::column(init, WIDTH, 2 * WIDTH)?,
            down: Linear::row(init, 2 * WIDTH, WIDTH)?,
        };
        Ok(Self {
            attention: SubLayer::new(norm(init)?, Attention::new(init, &attention)?),
            mlp: SubLayer::new(norm(init)?, mlp).dropout(0.1),
        })
    }
}

impl Module for Block {
    fn visit(&mut self, visitor: &mut Visitor<'_>) {
        self.attention.visit_as("attention", visitor);
        self.mlp.visit_as("mlp", visitor);
    }
}

impl Layer for Block {
    fn forward(&self, x: &Tensor, context: &mut Context) -> Result<Tensor> {
        let h = self.attention.add_to(Residual::new(x), context)?;
        self.mlp.add_to(h, context)?.into_tensor()
    }
}

fn norm(init: &mut Init) -> Result<Norm> {
    Norm::new(init, NormKind::Rms, WIDTH, 1e-5)
}

/// What one rank holds: the embedding and a block, or a block, the final norm and the head.
#[derive(Clone)]
struct Model {
    stage: [Sequential; 1],
    /// It is on the embedding's weights, of which both stages have a copy.
    head: Head,
}

impl Model {
    fn new(mesh: &Mesh, device: &Device, pipeline: &Pipeline) -> Result<Self> {
        let (init, rank) =
            (Init::new(device, 0).tensor_parallel(mesh.tensor()), mesh.pipeline().rank());
        let shared = &mut init.scope("embedding").tied_across(pipeline.stage_map());
        let embedding = Embedding::new(shared, VOCABULARY, WIDTH)?;
        embedding.weight().set(&embedding.weight().weights()?.scale(0.1)?)?;
        let (head, init) = (Head::tied(&embedding), &mut init.scope(&format!("stage {rank}")));
        let stage = match rank {
            0 => Sequential::new().then(embedding).then(Block::new(init, device)?),
            _ => Sequential::new().then(Block::new(init, device)?).then(norm(init)?),
        };
        Ok(Self { stage: [stage], head })
    }
}

impl Module for Model {
    fn visit(&mut self, visitor: &mut Visitor<'_>) {
        visitor.module("stage", &mut self.stage[0]);
        visitor.module("head", &mut self.head);
    }
}

/// Some `rows` of a step's batch, from `offset` tokens into the text.
fn tokens(device: &Device, step: u64, rows: Range<usize>, offset: usize) -> Result<Tensor> {
    let start = step as usize * BATCH * LENGTH + offset;
    let span = start + rows.start * LENGTH..start + rows.end * LENGTH;
    let ids: Vec<i32> = span.map(|at| TEXT[at % TEXT.len()].into()).collect();
    Tensor::from_ids(device, &[rows.len(), LENGTH], &ids)
}

/// Takes `steps` as one rank. It resumes from `folder` unless they are the first, and saves there.
fn train(mesh: &Mesh, device: &Device, steps: Range<u64>, folder: &Path) -> Result<StateDict> {
    let pipeline = Pipeline::new(mesh, device, Schedule::OneFOneB, 1)?;
    let model = Model::new(mesh, device, &pipeline)?;
    let config = OptimizerConfig::adamw(0.01).clip_norm(1.0);
    let mut optimizer = Optimizer::distributed(model.parameters(), config, mesh)?;
    let file = |what: &str| folder.join(format!("{what}-{}.safetensors", mesh.world().rank()));
    if steps.start > 0 {
        model.load_state_dict(&StateDict::load(file("model"))?)?;
        optimizer.load_state_dict(&StateDict::load(file("optimizer"))?)?;
    }

    for step in steps {
        // A step's data and dropout masks follow from its number, so they need no saving.
        let (inputs, context) =
            ([tokens(device, step, 0..BATCH, 0)?], Context::training(0).fork(step));
        let loss = pipeline.step(&model.stage, &inputs, &mut context.clone(), |hidden, rows| {
            let targets = tokens(device, step, rows, 1)?;
            // In the end each token's loss is divided by the count of tokens in the whole batch.
            let gradient = 1.0 / (BATCH * LENGTH) as f32;
            let sum = model.head.loss_expecting(hidden[0].clone(), &targets, gradient, &context)?;
            sum.scale(1.0 / targets.len() as f32)
        })?;
        optimizer.step()?;
        if let Some(loss) = loss.filter(|_| step % 10 == 9 && mesh.tensor().rank() == 0) {
            println!("step {}: loss {:.4}", step + 1, loss.item()?);
        }
    }
    optimizer.state_dict()?.save(file("optimizer"))?;
    let weights = model.state_dict()?;
    weights.save(file("model")).map(|()| weights)
}

pub(crate) fn main() -> Result<(), Box<dyn std::error::Error>> {
    let on_gpu = std::env::args().any(|argument| argument == "cuda");
    let folder = tempfile::tempdir()?;
    let run = |steps: Range<u64>| {
        Mesh::on_threads(Layout::default().tensor(2).pipeline(2), |mesh| {
            let device =
                if on_gpu { Device::cuda_deterministic(0) } else { Device::cpu_with_threads(1) }?;
            train(mesh, &device, steps.clone(), folder.path())
        })
    };
    println!("Without a break:");
    let unbroken = run(0..40)?;
    println!("Stopping after step 20:");
    run(0..20)?;
    println!("Resumed:");
    assert!(run(20..40)? == unbroken);
    println!("Both runs end with the same weights on every rank.");
    Ok(())
}
