//! Softmax, sigmoid, batched products and gather, against their mathematics in `f64`.

use paceline::{DType, Device, Result, Tensor};

use crate::common::{assert_refused, backward_at_random, on_both_devices, scattered_ids};
use crate::reference::{Array, assert_agrees, check_op};

on_both_devices!(
    sigmoid_is_right_and_saturates,
    softmax_is_right_along_every_axis,
    softmax_gives_a_masked_element_no_weight_and_no_gradient,
    batched_products_broadcast,
    gather_sums_the_gradients_of_repeated_picks,
    gather_sums_sixteen_bit_gradients_in_f32,
    sixteen_bit_results_and_gradients_are_near_those_of_f32,
    bad_shapes_and_indices_are_refused,
);

/// `index` with another position along `axis`.
fn with(index: &[usize], axis: usize, position: usize) -> Vec<usize> {
    [&index[..axis], &[position], &index[axis + 1..]].concat()
}

fn sigmoid_is_right_and_saturates(device: &Device) -> Result<()> {
    for shape in [&[][..], &[2, 0], &[3, 5]] {
        let x = [Tensor::normal(device, shape, 1)?.scale(3.0)?];
        let exact = |x: f64| 1.0 / (1.0 + (-x).exp());
        check_op("sigmoid", &x, |x| x[0].sigmoid(), |given| given["x"].map(exact))?;
    }
    let x = Tensor::new(device, &[3], &[-1e4, 0.0, f32::INFINITY])?.tracked();
    let y = x.sigmoid()?;
    y.sum()?.backward()?;
    assert_eq!(y.to_vec()?, [0.0, 0.5, 1.0]);
    assert_eq!(x.gradient().unwrap().to_vec()?, [0.0, 0.25, 0.0]);
    Ok(())
}

fn softmax_is_right_along_every_axis(device: &Device) -> Result<()> {
    for shape in [&[7][..], &[2, 0], &[3, 1], &[2, 3, 5], &[3, 130]] {
        for axis in 0..shape.len() {
            let exact = |x: &Array, at: &[usize]| {
                let row = (0..shape[axis]).map(|other| x.at(&with(at, axis, other)).exp());
                x.at(at).exp() / row.sum::<f64>()
            };
            check_op(
                &format!("softmax of {shape:?} along {axis}"),
                &[Tensor::normal(device, shape, 1)?.scale(2.0)?],
                |x| x[0].softmax(axis),
                |given| Array::from_fn(shape, |at| exact(&given["x"], at)),
            )?;
        }
    }
    Ok(())
}

fn softmax_gives_a_masked_element_no_weight_and_no_gradient(device: &Device) -> Result<()> {
    let x = Tensor::new(device, &[3], &[5e3, f32::NEG_INFINITY, 5e3])?.tracked();
    let y = x.softmax(0)?;
    y.backward_with(&Tensor::new(device, &[3], &[1.0, 7.0, 3.0])?)?;
    assert_eq!(y.to_vec()?, [0.5, 0.0, 0.5]);
    assert_eq!(x.gradient().unwrap().to_vec()?, [-0.5, 0.0, 0.5]);
    Ok(())
}

fn batched_products_broadcast(device: &Device) -> Result<()> {
    // The leading axes of the left, the right and the result, and `[m, n, k]`.
    let cases: [([&[usize]; 3], [usize; 3]); 8] = [
        ([&[3], &[3], &[3]], [2, 5, 4]),
        ([&[2, 3], &[2, 3], &[2, 3]], [17, 9, 33]),
        ([&[2, 1], &[3], &[2, 3]], [2, 3, 4]),
        ([&[], &[3], &[3]], [2, 3, 4]),
        ([&[1], &[1], &[1]], [2, 3, 4]),
        ([&[0], &[1], &[0]], [2, 3, 4]),
        ([&[2], &[2], &[2]], [2, 3, 0]),
        ([&[2], &[2], &[2]], [0, 3, 4]),
    ];
    for ([left, right, joint], [m, n, k]) in cases {
        let inputs = [
            Tensor::normal(device, &[left, &[m, k]].concat(), 1)?,
            Tensor::normal(device, &[right, &[k, n]].concat(), 2)?,
        ];
        let (rows, columns) = (joint.len(), joint.len() + 1);
        let exact = |x: &Array, y: &Array, at: &[usize]| {
            (0..k).map(|step| x.at(&with(at, columns, step)) * y.at(&with(at, rows, step))).sum()
        };
        check_op(
            &format!("the product of {inputs:?}"),
            &inputs,
            |x| x[0].matmul(&x[1]),
            |given| {
                Array::from_fn(&[joint, &[m, n]].concat(), |at| exact(&given["x"], &given["y"], at))
            },
        )?;
    }
    Ok(())
}

fn gather_sums_the_gradients_of_repeated_picks(device: &Device) -> Result<()> {
    // The axis, and the shapes of the input and of the indices.
    let cases: [(usize, &[usize], &[usize]); 7] = [
        (0, &[5], &[12]),
        (1, &[4, 7], &[4, 1]),
        (0, &[4, 3], &[6, 1]),
        (1, &[2, 3, 4], &[2, 5, 4]),
        (2, &[2, 3, 4], &[1, 3, 2]),
        (1, &[2, 3], &[2, 0]),
        (1, &[0, 3], &[0, 2]),
    ];
    for (axis, shape, index_shape) in cases {
        let ids = scattered_ids(index_shape.iter().product(), shape[axis]);
        let indices = Tensor::from_ids(device, index_shape, &ids)?;
        let picks =
            Array { shape: index_shape.to_vec(), values: ids.into_iter().map(f64::from).collect() };
        let out_shape = with(shape, axis, index_shape[axis]);
        check_op(
            &format!("gather of {index_shape:?} from {shape:?} along {axis}"),
            &[Tensor::normal(device, shape, 1)?],
            |x| x[0].gather(axis, &indices),
            |given| {
                Array::from_fn(&out_shape, |at| {
                    given["x"].at(&with(at, axis, picks.at(at) as usize))
                })
            },
        )?;
    }
    Ok(())
}

/// A running sum in bf16 would stop at 256.
fn gather_sums_sixteen_bit_gradients_in_f32(device: &Device) -> Result<()> {
    let x = Tensor::new(device, &[2], &[1.0, 2.0])?.to_dtype(DType::BF16)?.tracked();
    x.gather(0, &Tensor::from_ids(device, &[1024], &[1; 1024])?)?.sum()?.backward()?;
    assert_eq!(x.gradient().unwrap().to_vec()?, [0.0, 1024.0]);
    Ok(())
}

/// Gated attention and a pick of its rows, which has all four ops.
fn sixteen_bit_results_and_gradients_are_near_those_of_f32(device: &Device) -> Result<()> {
    let rows = Tensor::from_ids(device, &[1, 20, 1], &scattered_ids(20, 12))?;
    let run = |dtype| -> Result<[Array; 2]> {
        let x = Tensor::normal(device, &[3, 12, 8], 1)?
            .to_dtype(DType::BF16)?
            .to_dtype(dtype)?
            .tracked();
        let weights = x.matmul(&x.transpose(1, 2)?)?.scale(0.125)?.softmax(2)?;
        let y = weights.matmul(&x)?.mul(&x.sigmoid()?)?.gather(1, &rows)?;
        backward_at_random(&y.to_dtype(DType::F32)?)?;
        let gradient = x.gradient().unwrap();
        assert_eq!([y.dtype(), gradient.dtype()], [dtype; 2]);
        Ok([Array::of(&y)?, Array::of(&gradient)?])
    };
    let expected = run(DType::F32)?;
    // Two units in the last place of the largest value.
    for (dtype, tolerance) in [(DType::BF16, 2.0 / 128.0), (DType::F16, 2.0 / 1024.0)] {
        for (found, expected) in run(dtype)?.iter().zip(&expected) {
            assert_agrees(&dtype.to_string(), &found.values, &expected.values, tolerance);
        }
    }
    Ok(())
}

fn bad_shapes_and_indices_are_refused(device: &Device) -> Result<()> {
    let floats = |shape: &[usize]| Tensor::full(device, shape, 1.0).unwrap();
    let ids = |shape: &[usize], ids: &[i32]| Tensor::from_ids(device, shape, ids).unwrap();
    let (x, pair) = (floats(&[2, 3]), ids(&[2, 1], &[0, 1]));
    assert_refused(pair.sigmoid(), &["sigmoid", "i32"]);
    assert_refused(pair.softmax(0), &["softmax", "i32"]);
    assert_refused(x.softmax(2), &["softmax", "no axis 2"]);
    assert_refused(floats(&[]).softmax(0), &["softmax", "no axis 0"]);

    let batch = floats(&[4, 2, 3]);
    assert_refused(batch.matmul(&floats(&[5, 3, 2])), &["matmul", "[5, 3, 2]", "do not broadcast"]);
    assert_refused(batch.matmul(&batch), &["matmul", "[4, 2, 3]", "[.., k, n]"]);
    assert_refused(floats(&[2]).matmul(&batch), &["matmul", "[2]", "[.., m, k]"]);
    assert_refused(x.matmul(&floats(&[4, 3, 2]).to_dtype(DType::F16)?), &["f16", "to_dtype"]);

    assert_refused(x.gather(1, &ids(&[2, 1], &[0, 3])), &["gather", "id 3", "0 to 2"]);
    assert_refused(x.gather(1, &ids(&[2, 1], &[-1, 0])), &["gather", "id -1"]);
    assert_refused(x.gather(1, &ids(&[2], &[0, 1])), &["gather", "[2]", "as many axes"]);
    assert_refused(x.gather(0, &ids(&[1, 2], &[0, 1])), &["gather", "[1, 2]", "[2, 3]"]);
    assert_refused(x.gather(2, &pair), &["gather", "no axis 2"]);
    assert_refused(x.gather(1, &x), &["gather", "i32"]);
    assert_refused(floats(&[2, 0]).gather(1, &pair), &["gather", "nothing to pick"]);
    Ok(())
}
