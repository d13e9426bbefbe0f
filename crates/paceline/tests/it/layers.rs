//! Each layer's output and gradients, against its mathematics in `f64`.

use paceline::nn::{
    Activation, Attention, AttentionConfig, Block, BlockConfig, Dropout, Embedding, Init, Layer,
    Linear, Mlp, Module, Norm, NormKind, Rotary, Sequential, Start, Visitor,
};
use paceline::{Context, DType, Device, Parameter, Result, Tensor};

use crate::common::{backward_at_random, disturb, on_both_devices, scattered_ids, weights};
use crate::pipeline::{assert_close, gradients};
use crate::reference::{self, Array, Given, check_layer, dot};

on_both_devices!(
    linear,
    embedding_alone_and_tied_to_a_linear_layer,
    a_padding_row_gets_no_gradient,
    norms,
    a_layer_with_a_parameter_of_its_own,
    dropout_keeps_the_mean_and_does_not_depend_on_the_cut,
    attention_in_each_form,
    attention_under_a_mask,
    blocks_in_each_form,
    a_block_takes_an_empty_batch,
    blocks_in_fewer_bits_stay_near_f32,
    weights_depend_on_the_seed_and_the_scope_alone,
);

const FREQUENCIES: [f32; 2] = [1.0, 0.1];
/// `[batch, sequence]`.
const TOKENS: [usize; 2] = [2, 5];

fn run(layer: &impl Layer, x: &Tensor) -> Result<Tensor> {
    layer.forward(x, &mut Context::training(3))
}

fn linear(device: &Device) -> Result<()> {
    let biased = Linear::new(&mut Init::new(device, 0), 5, 3)?;
    for layer in [biased.clone(), biased.without_bias()] {
        for shape in [&[5][..], &[4, 5], &[2, 3, 5], &[0, 5]] {
            let x = [Tensor::normal(device, shape, 1)?];
            check_layer(
                "linear",
                &layer,
                &x,
                |x| run(&layer, &x[0]),
                |given| given.linear("", &given["x"]),
            )?;
        }
    }
    Ok(())
}

fn embedding_alone_and_tied_to_a_linear_layer(device: &Device) -> Result<()> {
    let table = Embedding::new(&mut Init::new(device, 0), 7, 3)?;
    let tied = Sequential::new().then(table.clone()).then(table.tied_linear());
    for shape in [&[2, 6][..], &[], &[0]] {
        let values = scattered_ids(shape.iter().product(), 7);
        let ids = Tensor::from_ids(device, shape, &values)?;
        let rows = |table: &Array| Array {
            shape: [shape, &[3]].concat(),
            values: values
                .iter()
                .flat_map(|&id| table.values[3 * id as usize..][..3].to_vec())
                .collect(),
        };
        check_layer(
            "embedding",
            &table,
            &[],
            |_| run(&table, &ids),
            |given| rows(&given["weight"]),
        )?;
        check_layer(
            "tied",
            &tied,
            &[],
            |_| run(&tied, &ids),
            |given| given.linear("0.", &rows(&given["0.weight"])),
        )?;
    }
    Ok(())
}

fn a_padding_row_gets_no_gradient(device: &Device) -> Result<()> {
    let ids = Tensor::from_ids(device, &[5], &[0, 1, 2, 1, 2])?;
    for (row, expected) in [(0, [0.0, 2.0, 2.0]), (1, [1.0, 0.0, 2.0]), (2, [1.0, 2.0, 0.0])] {
        let table = Embedding::new(&mut Init::new(device, 0), 3, 1)?.with_padding_row(row);
        run(&table, &ids)?.sum()?.backward()?;
        assert_eq!(gradients(&table)?, expected);
    }
    Ok(())
}

fn norms(device: &Device) -> Result<()> {
    for kind in [NormKind::Layer, NormKind::Rms] {
        let norm = Norm::new(&mut Init::new(device, 0), kind, 5, 0.01)?;
        disturb(&norm)?;
        for shape in [&[5][..], &[2, 3, 5], &[0, 5]] {
            let x = [Tensor::normal(device, shape, 1)?.shift(2.0)?];
            check_layer(
                "norm",
                &norm,
                &x,
                |x| run(&norm, &x[0]),
                |given| given["x"].map_rows(5, |row| given.norm("", kind, 0.01, row)),
            )?;
        }
    }
    Ok(())
}

#[derive(Clone)]
struct Gain(Parameter);

impl Module for Gain {
    fn visit(&mut self, visitor: &mut Visitor<'_>) {
        visitor.parameter("gain", &mut self.0);
    }
}

fn a_layer_with_a_parameter_of_its_own(device: &Device) -> Result<()> {
    for shape in [&[][..], &[3], &[2, 3]] {
        let layer = Gain(Init::new(device, 0).parameter(shape, Start::Normal(1.0))?);
        let forward = |x: &[Tensor]| x[0].mul(&layer.0.tensor()?)?.add(&layer.0.tensor()?);
        check_layer("gain", &layer, &[Tensor::normal(device, &[2, 3], 1)?], forward, |given| {
            Array::from_fn(&[2, 3], |at| (given["x"].at(at) + 1.0) * given["gain"].at(at))
        })?;
    }
    Ok(())
}

/// What the next dropout that draws from `context` multiplies a tensor of `shape` by.
fn next_mask(
    device: &Device,
    probability: f32,
    shape: &[usize],
    context: &mut Context,
) -> Result<Array> {
    Array::of(&Dropout::new(probability).forward(&Tensor::full(device, shape, 1.0)?, context)?)
}

fn dropout_keeps_the_mean_and_does_not_depend_on_the_cut(device: &Device) -> Result<()> {
    let (dropout, context) = (Dropout::new(0.2), Context::training(3));
    let mask = next_mask(device, 0.2, &[100, 101], &mut context.clone())?.values;
    assert!(mask.iter().all(|&factor| factor == 0.0 || factor == 1.25));
    assert!((mask.iter().sum::<f64>() / mask.len() as f64 - 1.0).abs() < 0.02);
    let part = next_mask(device, 0.2, &[7, 101], &mut context.starting_at(3))?;
    assert_eq!(part.values, mask[3 * 101..10 * 101]);

    for shape in [&[][..], &[0], &[3, 7]] {
        let (x, mask) = (
            [Tensor::normal(device, shape, 1)?],
            next_mask(device, 0.2, shape, &mut context.clone())?,
        );
        check_layer(
            "dropout",
            &dropout,
            &x,
            |x| run(&dropout, &x[0]),
            |given| given["x"].zip(&mask, |x, factor| x * factor),
        )?;
    }
    Ok(())
}

/// Attention as its definition has it.
struct Definition<'a> {
    config: &'a AttentionConfig,
    prefix: &'a str,
    /// Added to the scores, by sample, query and key.
    mask: Array,
    /// Multiplies the weights, by sample, head, query and key.
    kept: Array,
}

impl<'a> Definition<'a> {
    fn new(
        device: &Device,
        config: &'a AttentionConfig,
        prefix: &'a str,
        context: &mut Context,
    ) -> Result<Self> {
        let [batch, sequence] = TOKENS;
        let kept =
            next_mask(device, config.dropout, &[batch, config.heads, sequence, sequence], context)?;
        Ok(Self { config, prefix, mask: Array::scalar(0.0), kept })
    }

    /// A query or key head at `position`, after the norm called `norm` and the rotation.
    fn prepared(&self, given: &Given, norm: &str, head: &[f64], position: usize) -> Vec<f64> {
        let mut head = match self.config.head_norm {
            Some(epsilon) => {
                given.norm(&format!("{}{norm}.", self.prefix), NormKind::Rms, epsilon, head)
            }
            None => head.to_vec(),
        };
        for (low, &frequency) in
            FREQUENCIES.iter().enumerate().filter(|_| self.config.rotary.is_some())
        {
            let ((sin, cos), high) =
                ((position as f64 * f64::from(frequency)).sin_cos(), low + FREQUENCIES.len());
            (head[low], head[high]) =
                (head[low] * cos - head[high] * sin, head[high] * cos + head[low] * sin);
        }
        head
    }

    fn mixed(&self, given: &Given, qkv: &Array, [sample, query, head]: [usize; 3]) -> Vec<f64> {
        let AttentionConfig { heads, kv_heads, head_dim, causal, window, .. } = *self.config;
        let part = |token: usize, head: usize| {
            &qkv.values[(sample * TOKENS[1] + token) * qkv.width() + head * head_dim..][..head_dim]
        };
        let key_head = heads + head / (heads / kv_heads);
        let asked = self.prepared(given, "query_norm", part(query, head), query);
        let is_seen =
            |&key: &usize| !causal || (key <= query && query - key < window.unwrap_or(usize::MAX));
        let (mut mixed, mut total) = (vec![0.0; head_dim], 0.0);
        for key in (0..TOKENS[1]).filter(is_seen) {
            let score = dot(&asked, &self.prepared(given, "key_norm", part(key, key_head), key));
            let weight =
                (score / (head_dim as f64).sqrt() + self.mask.at(&[sample, query, key])).exp();
            total += weight;
            for (sum, value) in mixed.iter_mut().zip(part(key, key_head + kv_heads)) {
                *sum += weight * self.kept.at(&[sample, head, query, key]) * value;
            }
        }
        mixed.into_iter().map(|sum| if total == 0.0 { 0.0 } else { sum / total }).collect()
    }

    fn apply(&self, given: &Given, x: &Array) -> Array {
        let (qkv, mut tokens) = (given.linear(&format!("{}qkv.", self.prefix), x), 0..);
        let mixed = x.map_rows(self.config.heads * self.config.head_dim, |_| {
            let token = tokens.next().unwrap();
            let head = |head| self.mixed(given, &qkv, [token / TOKENS[1], token % TOKENS[1], head]);
            (0..self.config.heads).flat_map(head).collect()
        });
        given.linear(&format!("{}out.", self.prefix), &mixed)
    }
}

fn tokens(device: &Device, width: usize) -> Result<[Tensor; 1]> {
    Ok([Tensor::normal(device, &[TOKENS[0], TOKENS[1], width], 1)?])
}

fn attention_in_each_form(device: &Device) -> Result<()> {
    let rotary = Some(Rotary::new(device, &FREQUENCIES, 9)?);
    let forms: [&dyn Fn(&mut AttentionConfig); 9] = [
        &|_| {},
        &|config| config.causal = false,
        &|config| config.window = Some(2),
        &|config| config.window = Some(100),
        &|config| config.dropout = 0.3,
        &|config| {
            (config.heads, config.kv_heads, config.qkv_bias, config.out_bias) = (4, 2, false, false)
        },
        &|config| (config.head_dim, config.rotary) = (4, rotary.clone()),
        &|config| config.head_norm = Some(0.01),
        &|config| {
            (config.kv_heads, config.head_dim, config.rotary) = (1, 4, rotary.clone());
            (config.head_norm, config.dropout, config.window) = (Some(0.01), 0.3, Some(3));
        },
    ];
    for form in forms {
        let mut config = AttentionConfig::new(6, 2);
        form(&mut config);
        let layer = Attention::new(&mut Init::new(device, 0), &config)?;
        disturb(&layer)?;
        let exact = Definition::new(device, &config, "", &mut Context::training(3))?;
        let (case, x) = (format!("{config:?}"), tokens(device, 6)?);
        check_layer(
            &case,
            &layer,
            &x,
            |x| run(&layer, &x[0]),
            |given| exact.apply(given, &given["x"]),
        )?;
    }
    Ok(())
}

fn attention_under_a_mask(device: &Device) -> Result<()> {
    for (shape, causal) in [(&[5, 5][..], false), (&[2, 5, 5], false), (&[2, 5, 5], true)] {
        // Every third key is hidden, and all of them are from the second query.
        let hide = |(at, bias)| if at % 3 == 0 || at / 5 == 1 { f32::NEG_INFINITY } else { bias };
        let biases = Tensor::normal(device, shape, 2)?.to_vec()?.into_iter().enumerate().map(hide);
        let mask = Tensor::new(device, shape, &biases.collect::<Vec<_>>())?;
        let mut config = AttentionConfig::new(6, 2);
        config.causal = causal;
        let (layer, context) =
            (Attention::new(&mut Init::new(device, 0), &config)?, Context::evaluation());
        let exact = Definition {
            mask: Array::of(&mask)?,
            ..Definition::new(device, &config, "", &mut context.clone())?
        };
        let forward = |x: &[Tensor]| layer.forward_masked(&x[0], &mask, &mut context.clone());
        check_layer("mask", &layer, &tokens(device, 6)?, forward, |given| {
            exact.apply(given, &given["x"])
        })?;
    }
    Ok(())
}

fn check_block(device: &Device, config: &BlockConfig, context: &Context) -> Result<()> {
    let (block, x) = (Block::new(&mut Init::new(device, 0), config)?, tokens(device, 6)?);
    disturb(&block)?;
    let draws = &mut context.clone().advance();
    let attention = Definition::new(device, &config.attention, "attention.", draws)?;
    let first_mask = next_mask(device, config.dropout, x[0].shape(), draws)?;
    let second_mask = next_mask(device, config.dropout, x[0].shape(), draws)?;

    let exact = |given: &Given| {
        let norm = |prefix, x: &Array| {
            x.map_rows(6, |row| given.norm(prefix, config.norm, config.epsilon, row))
        };
        let add = |x: &Array, branch: Array, mask| {
            x.zip(&branch.zip(mask, |x, kept| x * kept), |x, y| x + y)
        };
        let x = add(
            &given["x"],
            attention.apply(given, &norm("attention_norm.", &given["x"])),
            &first_mask,
        );
        let wide = given.linear("mlp.up.", &norm("mlp_norm.", &x));
        let hidden = match config.mlp {
            Mlp::Plain(function) => wide.map(|x| reference::activation(function, x)),
            _ => wide.map_rows(config.mlp_width, |row| {
                let (gate, up) = row.split_at(config.mlp_width);
                gate.iter()
                    .zip(up)
                    .map(|(&gate, up)| reference::activation(Activation::Silu, gate) * up)
                    .collect()
            }),
        };
        add(&x, given.linear("mlp.down.", &hidden), &second_mask)
    };
    check_layer(
        &format!("{config:?}"),
        &block,
        &x,
        |x| block.forward(&x[0], &mut context.clone()),
        exact,
    )
}

fn blocks_in_each_form(device: &Device) -> Result<()> {
    let (mut config, training) = (BlockConfig::new(6, 2), Context::training(3));
    config.mlp_width = 7;
    check_block(device, &config, &training)?;
    (config.dropout, config.attention.dropout, config.mlp) =
        (0.2, 0.1, Mlp::Plain(Activation::GeluTanh));
    check_block(device, &config, &training)?;
    check_block(device, &config, &Context::evaluation())?;
    (config.norm, config.mlp, config.mlp_bias) = (NormKind::Rms, Mlp::SwiGlu, false);
    check_block(device, &config, &training)?;
    (config.dropout, config.mlp_bias, config.attention.kv_heads) = (0.0, true, 1);
    check_block(device, &config, &training)
}

fn a_block_takes_an_empty_batch(device: &Device) -> Result<()> {
    let mut config = BlockConfig::new(8, 2);
    (config.dropout, config.attention.head_norm) = (0.1, Some(1e-6));
    for (shape, fp8) in [([0, 5, 8], false), ([2, 0, 8], false), ([0, 5, 8], true)] {
        let block = Block::new(&mut Init::new(device, 0).fp8(fp8), &config)?;
        let x = Tensor::normal(device, &shape, 1)?.tracked();
        run(&block, &x)?.sum()?.backward()?;
        assert_eq!(x.gradient().unwrap().shape(), shape);
        for gradient in block.parameters().iter().filter_map(|each| each.gradient().unwrap()) {
            assert!(gradient.to_vec()?.iter().all(|&value| value == 0.0));
        }
    }
    Ok(())
}

fn blocks_in_fewer_bits_stay_near_f32(device: &Device) -> Result<()> {
    let mut config = BlockConfig::new(64, 2);
    (config.norm, config.mlp, config.mlp_width) = (NormKind::Rms, Mlp::SwiGlu, 72);
    let results = |dtype, fp8| -> Result<_> {
        let block = Block::new(&mut Init::new(device, 0).dtype(dtype).fp8(fp8), &config)?;
        let x = Tensor::normal(device, &[3, 11, 64], 1)?.tracked();
        let y = run(&block, &x)?;
        assert_eq!(y.dtype(), dtype);
        backward_at_random(&y)?;
        Ok([y.to_vec()?, x.gradient().unwrap().to_vec()?, gradients(&block)?])
    };
    let exact = results(DType::F32, false)?;
    for (dtype, fp8, tolerance) in
        [(DType::F16, false, 3e-3), (DType::BF16, false, 2e-2), (DType::BF16, true, 0.15)]
    {
        for (found, expected) in results(dtype, fp8)?.iter().zip(&exact) {
            assert_close(found, expected, tolerance);
        }
    }
    Ok(())
}

fn weights_depend_on_the_seed_and_the_scope_alone(device: &Device) -> Result<()> {
    let draw = |init: &mut Init| weights(&Linear::new(init, 100, 50)?.parameters());
    let init = &mut Init::new(device, 0);
    let (scoped, first) = (draw(&mut init.scope("a"))?, draw(init)?);
    assert_eq!(draw(&mut init.scope("a"))?, scoped);
    assert_eq!(draw(&mut Init::new(device, 0).dtype(DType::BF16).fp8(true))?, first);
    for other in
        [scoped, draw(init)?, draw(&mut init.scope("b"))?, draw(&mut Init::new(device, 1))?]
    {
        assert_ne!(other, first);
    }
    // Uniform within 1 / sqrt(inputs).
    let mean_square = first.iter().map(|weight| weight * weight).sum::<f32>() / first.len() as f32;
    assert!(
        first.iter().all(|weight| weight.abs() <= 0.1) && (mean_square * 300.0 - 1.0).abs() < 0.05
    );
    Ok(())
}
