//! The mathematics of each op in `f64`, forward only. Gradients come from its finite differences.

use std::collections::BTreeMap;
use std::ops::Index;

use paceline::nn::{Activation, Module, NormKind};
use paceline::{Device, Result, Tensor};

/// Of the largest expected value, or of the largest slope.
const TOLERANCE: f64 = 1e-4;
/// A tensor with more elements is probed along a few random directions, and not along each axis.
const MOST_AXES: usize = 40;
const STEP: f64 = 1e-6;

#[derive(Clone, Debug)]
pub struct Array {
    pub shape: Vec<usize>,
    pub values: Vec<f64>,
}

impl Array {
    pub fn of(tensor: &Tensor) -> Result<Self> {
        let values = tensor.to_vec()?.into_iter().map(f64::from).collect();
        Ok(Self { shape: tensor.shape().to_vec(), values })
    }

    pub fn scalar(value: f64) -> Self {
        Self { shape: Vec::new(), values: vec![value] }
    }

    pub fn from_fn(shape: &[usize], element: impl Fn(&[usize]) -> f64) -> Self {
        let mut index = vec![0; shape.len()];
        let at = |mut flat: usize| {
            for axis in (0..shape.len()).rev() {
                (flat, index[axis]) = (flat / shape[axis], flat % shape[axis]);
            }
            element(&index)
        };
        Self { shape: shape.to_vec(), values: (0..shape.iter().product()).map(at).collect() }
    }

    /// The element at `index`, with the array repeated along the axes that it lacks or has once.
    pub fn at(&self, index: &[usize]) -> f64 {
        let own = index[index.len() - self.shape.len()..].iter().zip(&self.shape);
        self.values[own.fold(0, |flat, (at, len)| flat * len + at % len)]
    }

    pub fn map(&self, function: impl Fn(f64) -> f64) -> Self {
        Self {
            shape: self.shape.clone(),
            values: self.values.iter().map(|&x| function(x)).collect(),
        }
    }

    /// Combines it with an array of the same shape.
    pub fn zip(&self, other: &Self, function: impl Fn(f64, f64) -> f64) -> Self {
        assert_eq!(self.shape, other.shape);
        let values = self.values.iter().zip(&other.values).map(|(&x, &y)| function(x, y)).collect();
        Self { shape: self.shape.clone(), values }
    }

    pub fn width(&self) -> usize {
        self.shape[self.shape.len() - 1]
    }

    /// Maps each run along the last axis to one of `width` elements.
    pub fn map_rows(&self, width: usize, function: impl FnMut(&[f64]) -> Vec<f64>) -> Self {
        let shape = [&self.shape[..self.shape.len() - 1], &[width]].concat();
        Self { shape, values: self.values.chunks(self.width()).flat_map(function).collect() }
    }
}

pub fn dot(left: &[f64], right: &[f64]) -> f64 {
    left.iter().zip(right).map(|(x, y)| x * y).sum()
}

/// The inputs, named `x` and `y`, and the parameters, by their names.
pub struct Given(BTreeMap<String, Array>);

impl Index<&str> for Given {
    type Output = Array;

    fn index(&self, name: &str) -> &Array {
        &self.0[name]
    }
}

impl Given {
    /// The linear layer whose parameters' names start with `prefix`.
    pub fn linear(&self, prefix: &str, x: &Array) -> Array {
        let (weight, bias) = (&self[&format!("{prefix}weight")], self.bias(prefix));
        x.map_rows(weight.shape[0], |row| {
            let products = weight.values.chunks(row.len()).map(|weights| dot(row, weights));
            products.enumerate().map(|(output, product)| product + bias(output)).collect()
        })
    }

    /// The norm of one row, by the layer whose parameters' names start with `prefix`.
    pub fn norm(&self, prefix: &str, kind: NormKind, epsilon: f32, row: &[f64]) -> Vec<f64> {
        let (weight, bias) = (&self[&format!("{prefix}weight")].values, self.bias(prefix));
        let len = row.len() as f64;
        let mean = if kind == NormKind::Layer { row.iter().sum::<f64>() / len } else { 0.0 };
        let variance = row.iter().map(|x| (x - mean).powi(2)).sum::<f64>() / len;
        let deviation = (variance + f64::from(epsilon)).sqrt();
        (0..row.len()).map(|at| (row[at] - mean) / deviation * weight[at] + bias(at)).collect()
    }

    fn bias(&self, prefix: &str) -> impl Fn(usize) -> f64 + use<'_> {
        let bias = self.0.get(&format!("{prefix}bias"));
        move |at| bias.map_or(0.0, |bias| bias.values[at])
    }

    /// The slope of `function` as the array `name` moves along `direction`.
    fn slope(&mut self, name: &str, direction: &Array, function: impl Fn(&Self) -> f64) -> f64 {
        let origin = self[name].clone();
        let [ahead, behind] = [STEP, -STEP].map(|step| {
            self.0.insert(name.to_owned(), origin.zip(direction, |x, along| x + step * along));
            function(self)
        });
        self.0.insert(name.to_owned(), origin);
        (ahead - behind) / (2.0 * STEP)
    }
}

pub fn activation(function: Activation, x: f64) -> f64 {
    use std::f64::consts::{FRAC_2_PI, FRAC_2_SQRT_PI, SQRT_2};
    let erf = |x: f64| {
        let terms = (1..200).scan(x, |term, n| {
            Some(std::mem::replace(term, *term * 2.0 * x * x / f64::from(2 * n + 1)))
        });
        FRAC_2_SQRT_PI * (-x * x).exp() * terms.take_while(|term| term.abs() > 1e-20).sum::<f64>()
    };
    match function {
        Activation::Relu => x.max(0.0),
        Activation::Gelu => x / 2.0 * (1.0 + erf(x / SQRT_2)),
        Activation::GeluTanh => {
            x / 2.0 * (1.0 + (FRAC_2_PI.sqrt() * (x + 0.044715 * x.powi(3))).tanh())
        }
        Activation::Silu => x / (1.0 + (-x).exp()),
        other => panic!("{other:?} has no reference"),
    }
}

/// The summed loss of the rows whose target is not negative.
pub fn cross_entropy(logits: &Array, targets: &[i32]) -> f64 {
    let loss = |(row, &target): (&[f64], &i32)| {
        let right = row[usize::try_from(target).ok()?];
        Some(row.iter().map(|logit| logit.exp()).sum::<f64>().ln() - right)
    };
    logits.values.chunks(logits.width()).zip(targets).filter_map(loss).sum()
}

#[track_caller]
pub fn assert_agrees(what: &str, found: &[f64], expected: &[f64], tolerance: f64) {
    assert_eq!(found.len(), expected.len(), "{what}");
    let scale = expected.iter().fold(1e-3, |most: f64, value| most.max(value.abs()));
    for (at, (found, expected)) in found.iter().zip(expected).enumerate() {
        let agrees = (found - expected).abs() <= tolerance * scale;
        assert!(agrees, "{what}: {found} is not {expected}, at {at}");
    }
}

/// Checks an op's output against `reference`, and its gradients under a random incoming one.
pub fn check_op(
    case: &str,
    inputs: &[Tensor],
    forward: impl Fn(&[Tensor]) -> Result<Tensor>,
    reference: impl Fn(&Given) -> Array,
) -> Result<()> {
    check_layer(case, &Activation::Relu, inputs, forward, reference)
}

/// Like [`check_op`], with the gradients of `layer`'s parameters too.
pub fn check_layer(
    case: &str,
    layer: &impl Module,
    inputs: &[Tensor],
    forward: impl Fn(&[Tensor]) -> Result<Tensor>,
    reference: impl Fn(&Given) -> Array,
) -> Result<()> {
    let inputs: Vec<Tensor> = inputs.iter().map(Tensor::tracked).collect();
    layer.clear_gradients();
    let output = forward(&inputs)?;
    let incoming = Tensor::normal(&output.device(), output.shape(), 77)?;
    output.backward_with(&incoming)?;

    let mut found = Vec::new();
    for (name, input) in ["x", "y"].into_iter().zip(&inputs) {
        found.push((name.to_owned(), input.clone(), input.gradient().unwrap()));
    }
    for (name, parameter) in layer.named_parameters() {
        found.push((name, parameter.weights()?, parameter.gradient()?.unwrap()));
    }
    let given = found.iter().map(|(name, values, _)| Ok((name.clone(), Array::of(values)?)));
    let mut given = Given(given.collect::<Result<_>>()?);

    let expected = reference(&given);
    assert_eq!(output.shape(), expected.shape, "{case}");
    assert_agrees(case, &Array::of(&output)?.values, &expected.values, TOLERANCE);

    let incoming = Array::of(&incoming)?;
    let loss = |given: &Given| dot(&reference(given).values, &incoming.values);
    for (name, values, gradient) in found {
        assert_eq!(gradient.shape(), values.shape(), "{case}: {name}");
        let gradient = Array::of(&gradient)?;
        let slopes =
            |along: &Array| (dot(&gradient.values, &along.values), given.slope(&name, along, loss));
        let (found, expected): (Vec<_>, Vec<_>) = directions(&gradient)?.iter().map(slopes).unzip();
        assert_agrees(&format!("{case}: the gradient of {name}"), &found, &expected, TOLERANCE);
    }
    Ok(())
}

fn directions(Array { shape, values }: &Array) -> Result<Vec<Array>> {
    if values.len() > MOST_AXES {
        let device = Device::cpu_with_threads(1)?;
        return (0..4)
            .map(|seed| Array::of(&Tensor::normal(&device, shape, 500 + seed)?))
            .collect();
    }
    let axis = |axis| {
        let values = (0..values.len()).map(|at| f64::from(at == axis)).collect();
        Array { shape: shape.clone(), values }
    };
    Ok((0..values.len()).map(axis).collect())
}
