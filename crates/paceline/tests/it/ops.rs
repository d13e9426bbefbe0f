//! Each op's output and gradients, against its mathematics in `f64`.

use paceline::nn::{Activation, Layer};
use paceline::{Context, DType, Device, Reduce, Result, Tensor};

use crate::common::{on_both_devices, scattered_ids};
use crate::reference::{self, Array, check_op};

on_both_devices!(
    arithmetic_broadcasts,
    a_tensor_that_is_used_several_times_gets_the_sum,
    functions_of_one_number,
    sums_and_means,
    reshaping_and_transposing,
    narrowing_and_joining,
    matrix_products,
    squared_error,
    cross_entropy_leaves_masked_targets_out,
    sixteen_bit_tensors_mix_and_sum_in_f32,
    ids_pass_through_layout_ops,
);

type Unary = fn(&Tensor) -> Result<Tensor>;
type Binary = fn(&Tensor, &Tensor) -> Result<Tensor>;

/// A scalar, an empty tensor and an odd one.
const SHAPES: [&[usize]; 3] = [&[], &[2, 0], &[3, 5]];

fn positive(device: &Device, shape: &[usize], seed: u64) -> Result<Tensor> {
    Tensor::normal(device, shape, seed)?.tanh()?.shift(1.5)
}

fn arithmetic_broadcasts(device: &Device) -> Result<()> {
    let ops: [(&str, Binary); 4] =
        [("add", Tensor::add), ("sub", Tensor::sub), ("mul", Tensor::mul), ("div", Tensor::div)];
    let exact: [fn(f64, f64) -> f64; 4] = [|x, y| x + y, |x, y| x - y, |x, y| x * y, |x, y| x / y];
    let shapes: [[&[usize]; 3]; 9] = [
        [&[], &[], &[]],
        [&[3, 5], &[3, 5], &[3, 5]],
        [&[3, 5], &[], &[3, 5]],
        [&[5], &[2, 3, 5], &[2, 3, 5]],
        [&[3, 1], &[1, 5], &[3, 5]],
        [&[2, 1, 3, 1], &[4, 1, 2], &[2, 4, 3, 2]],
        [&[1, 1], &[1], &[1, 1]],
        [&[0, 3], &[1, 3], &[0, 3]],
        [&[2, 1, 2, 1, 2, 1, 2], &[2, 1, 2, 1, 2, 1], &[2; 7]],
    ];
    for ((name, op), exact) in ops.into_iter().zip(exact) {
        for [left, right, joint] in shapes {
            check_op(
                &format!("{name} of {left:?} and {right:?}"),
                &[Tensor::normal(device, left, 1)?, positive(device, right, 2)?],
                |inputs| op(&inputs[0], &inputs[1]),
                |given| Array::from_fn(joint, |at| exact(given["x"].at(at), given["y"].at(at))),
            )?;
        }
        // With one side off the tape, the op saves other tensors.
        let constant = positive(device, &[3], 3)?;
        let (x, fixed) = ([positive(device, &[3], 4)?], Array::of(&constant)?);
        check_op(name, &x, |x| op(&x[0], &constant), |given| given["x"].zip(&fixed, exact))?;
        check_op(name, &x, |x| op(&constant, &x[0]), |given| fixed.zip(&given["x"], exact))?;
    }
    Ok(())
}

fn a_tensor_that_is_used_several_times_gets_the_sum(device: &Device) -> Result<()> {
    let forward = |inputs: &[Tensor]| {
        let (x, twice) = (&inputs[0], inputs[0].add(&inputs[0])?);
        twice.mul(&twice)?.sub(&x.tanh()?)?.add(&twice)?.add(x)
    };
    check_op("diamond", &[Tensor::normal(device, &[7], 1)?], forward, |given| {
        given["x"].map(|x| 4.0 * x * x - x.tanh() + 3.0 * x)
    })
}

fn functions_of_one_number(device: &Device) -> Result<()> {
    let check = |name: &str, op: Unary, exact: fn(f64) -> f64| {
        SHAPES.into_iter().try_for_each(|shape| {
            check_op(
                name,
                &[positive(device, shape, 1)?],
                |x| op(&x[0]),
                |given| given["x"].map(exact),
            )
        })
    };
    check("scale", |x| x.scale(-2.5), |x| -2.5 * x)?;
    check("shift", |x| x.shift(0.75), |x| x + 0.75)?;
    check("exp", Tensor::exp, f64::exp)?;
    check("log", Tensor::log, f64::ln)?;
    check("sqrt", Tensor::sqrt, f64::sqrt)?;
    check("tanh", Tensor::tanh, f64::tanh)?;
    for function in [Activation::Relu, Activation::Gelu, Activation::GeluTanh, Activation::Silu] {
        for shape in SHAPES {
            check_op(
                &format!("{function:?}"),
                &[Tensor::normal(device, shape, 2)?.scale(2.0)?],
                |x| function.forward(&x[0], &mut Context::evaluation()),
                |given| given["x"].map(|x| reference::activation(function, x)),
            )?;
        }
    }
    Ok(())
}

fn sums_and_means(device: &Device) -> Result<()> {
    let total = |x: &Array| x.values.iter().sum::<f64>();
    for shape in SHAPES {
        let x = [Tensor::normal(device, shape, 1)?];
        check_op("sum", &x, |x| x[0].sum(), |given| Array::scalar(total(&given["x"])))?;
    }
    let x = [Tensor::normal(device, &[2, 3, 5], 2)?];
    check_op("mean", &x, |x| x[0].mean(), |given| Array::scalar(total(&given["x"]) / 30.0))?;
    assert!(Tensor::full(device, &[0], 1.0)?.mean()?.item()?.is_nan());

    for (shape, axis) in
        [([2, 3, 5], 0), ([2, 3, 5], 1), ([2, 3, 5], 2), ([2, 0, 5], 1), ([0, 3, 1], 1)]
    {
        let sums = |x: &Array| {
            Array::from_fn(&[&shape[..axis], &shape[axis + 1..]].concat(), |at| {
                (0..shape[axis])
                    .map(|along| x.at(&[&at[..axis], &[along], &at[axis..]].concat()))
                    .sum()
            })
        };
        let (x, len) = ([Tensor::normal(device, &shape, 3)?], shape[axis] as f64);
        check_op("sum_along", &x, |x| x[0].sum_along(axis), |given| sums(&given["x"]))?;
        if len > 0.0 {
            check_op(
                "mean_along",
                &x,
                |x| x[0].mean_along(axis),
                |given| sums(&given["x"]).map(|sum| sum / len),
            )?;
        }
    }
    Ok(())
}

fn reshaping_and_transposing(device: &Device) -> Result<()> {
    for [from, to] in [[&[2, 6][..], &[3, 1, 4]], [&[], &[1, 1]], [&[1], &[]], [&[0, 3], &[5, 0]]] {
        check_op(
            "reshape",
            &[Tensor::normal(device, from, 1)?],
            |x| x[0].reshape(to),
            |given| Array { shape: to.to_vec(), values: given["x"].values.clone() },
        )?;
    }
    let cases: [(&[usize], _, _); 6] = [
        (&[3, 5], 0, 1),
        (&[2, 3, 5], 2, 0),
        (&[2, 3, 5], 1, 1),
        (&[2, 1, 3, 4], 1, 3),
        (&[2, 3, 2, 2, 1, 3, 2], 1, 5),
        (&[2, 0, 3], 0, 2),
    ];
    for (shape, first, second) in cases {
        let swapped = |index: &[usize]| {
            let mut index = index.to_vec();
            index.swap(first, second);
            index
        };
        check_op(
            &format!("transpose of {shape:?}"),
            &[Tensor::normal(device, shape, 2)?],
            |x| x[0].transpose(first, second),
            |given| Array::from_fn(&swapped(shape), |at| given["x"].at(&swapped(at))),
        )?;
    }
    Ok(())
}

fn narrowing_and_joining(device: &Device) -> Result<()> {
    let with = |index: &[usize], axis: usize, value: usize| {
        [&index[..axis], &[value], &index[axis + 1..]].concat()
    };
    for shape in [[3, 4, 3], [0, 4, 3]] {
        let x = Tensor::normal(device, &shape, 1)?;
        for (axis, range) in [(0, 0..shape[0] / 2), (1, 1..3), (2, 2..3), (1, 0..4), (1, 4..4)] {
            let part = with(&shape, axis, range.len());
            check_op(
                "narrow",
                std::slice::from_ref(&x),
                |x| x[0].narrow(axis, range.clone()),
                |given| {
                    Array::from_fn(&part, |at| {
                        given["x"].at(&with(at, axis, at[axis] + range.start))
                    })
                },
            )?;
            let (first, second) = (shape[axis], range.len());
            check_op(
                "concatenate",
                &[x.clone(), Tensor::normal(device, &part, 2)?],
                |x| Tensor::concatenate(&[x[0].clone(), x[1].clone(), x[0].clone()], axis),
                |given| {
                    Array::from_fn(&with(&shape, axis, 2 * first + second), |at| match at[axis] {
                        along if along < first => given["x"].at(at),
                        along if along < first + second => {
                            given["y"].at(&with(at, axis, along - first))
                        }
                        along => given["x"].at(&with(at, axis, along - first - second)),
                    })
                },
            )?;
        }
    }
    Ok(())
}

fn matrix_products(device: &Device) -> Result<()> {
    let cases: [(&[usize], _, _); 6] =
        [(&[3], 5, 2), (&[2, 3], 4, 7), (&[], 3, 1), (&[0], 3, 2), (&[3], 0, 2), (&[3], 2, 0)];
    for (rows, k, n) in cases {
        let inputs = [
            Tensor::normal(device, &[rows, &[k]].concat(), 1)?,
            Tensor::normal(device, &[k, n], 2)?,
        ];
        check_op(
            "matmul",
            &inputs,
            |x| x[0].matmul(&x[1]),
            |given| {
                Array::from_fn(&[rows, &[n]].concat(), |at| {
                    let (row, column) = (&at[..rows.len()], at[rows.len()]);
                    (0..k)
                        .map(|k| given["x"].at(&[row, &[k]].concat()) * given["y"].at(&[k, column]))
                        .sum()
                })
            },
        )?;
    }
    Ok(())
}

fn squared_error(device: &Device) -> Result<()> {
    let inputs = [Tensor::normal(device, &[3, 5], 1)?, Tensor::normal(device, &[3, 5], 2)?];
    [(Reduce::Sum, 1.0), (Reduce::Mean, 15.0)].into_iter().try_for_each(|(reduce, count)| {
        check_op(
            "squared_error",
            &inputs,
            |x| x[0].squared_error(&x[1], reduce),
            |given| {
                let squares = given["x"].zip(&given["y"], |x, y| (x - y).powi(2));
                Array::scalar(squares.values.iter().sum::<f64>() / count)
            },
        )
    })
}

fn cross_entropy_leaves_masked_targets_out(device: &Device) -> Result<()> {
    let cases: [(&[usize], Vec<i32>); 5] = [
        (&[2, 3], scattered_ids(6, 5)),
        (&[2, 3], vec![4, -1, 0, -100, 2, 2]),
        (&[2], vec![-1, -1]),
        (&[], vec![3]),
        (&[0], Vec::new()),
    ];
    for (shape, ids) in cases {
        let logits = [Tensor::normal(device, &[shape, &[5]].concat(), 1)?.scale(3.0)?];
        let targets = Tensor::from_ids(device, shape, &ids)?;
        let counted = ids.iter().filter(|&&id| id >= 0).count().max(1);
        for (reduce, count) in [(Reduce::Sum, 1), (Reduce::Mean, counted)] {
            check_op(
                "cross_entropy",
                &logits,
                |x| x[0].cross_entropy(&targets, reduce),
                |given| Array::scalar(reference::cross_entropy(&given["x"], &ids) / count as f64),
            )?;
        }
    }
    let huge = Tensor::new(device, &[1, 2], &[1e4, -1e4])?;
    let wrong = Tensor::from_ids(device, &[1], &[1])?;
    assert_eq!(huge.cross_entropy(&wrong, Reduce::Sum)?.item()?, 2e4);
    Ok(())
}

fn sixteen_bit_tensors_mix_and_sum_in_f32(device: &Device) -> Result<()> {
    for (dtype, third) in [(DType::F16, 1365.0 / 4096.0), (DType::BF16, 171.0 / 512.0)] {
        let x = Tensor::full(device, &[3], 1.0 / 3.0)?.tracked();
        let short = x.to_dtype(dtype)?;
        assert_eq!((short.dtype(), short.to_vec()?), (dtype, vec![third; 3]));
        assert_eq!((short.add(&short)?.dtype(), short.add(&x)?.dtype()), (dtype, DType::F32));
        short.scale(2.0)?.sum()?.backward()?;
        let gradient = x.gradient().unwrap();
        assert_eq!((gradient.dtype(), gradient.to_vec()?), (DType::F32, vec![2.0; 3]));

        // The sums are beyond f16's range, and have more digits than bf16.
        let bias = Tensor::full(device, &[1], 1.0)?.to_dtype(dtype)?.tracked();
        let many = Tensor::full(device, &[4096], 16.0)?.to_dtype(dtype)?;
        let sum = many.add(&bias)?.sum()?;
        assert_eq!(sum.item()?, 4096.0 * 17.0);
        sum.backward()?;
        let gradient = bias.gradient().unwrap();
        assert_eq!((gradient.dtype(), gradient.item()?), (dtype, 4096.0));
    }
    Ok(())
}

fn ids_pass_through_layout_ops(device: &Device) -> Result<()> {
    let ids = Tensor::from_ids(device, &[2, 3], &[0, 1, 2, -3, 4, i32::MAX])?.tracked();
    assert!(!ids.is_tracked());
    let turned = ids.transpose(0, 1)?;
    let joined = Tensor::concatenate(&[turned.narrow(0, 2..3)?, ids.reshape(&[3, 2])?], 0)?;
    let moved = joined.to_device(&Device::cpu_with_threads(1)?)?;
    assert_eq!(moved.to_ids()?, [2, i32::MAX, 0, 1, 2, -3, 4, i32::MAX]);
    Ok(())
}
