//! Frozen weights and FP8 ones take less memory, and compute the same.

use paceline::nn::{Block, BlockConfig, Init, Layer, Linear, Module, Start, Storage};
use paceline::{Context, DType, Device, Optimizer, OptimizerConfig, Result, StateDict, Tensor};

use crate::common::{
    GRAIN, assert_refused, backward_at_random, bits, disturb, on_both_devices, with_bytes_held,
};

on_both_devices!(
    a_frozen_block_gives_the_bits_of_a_trainable_one,
    the_host_rounds_frozen_weights_as_the_device_would,
    a_frozen_parameter_keeps_only_its_working_copy_and_cannot_train,
    a_trained_fp8_matrix_keeps_one_byte_beside_its_master_weights,
);

fn a_frozen_block_gives_the_bits_of_a_trainable_one(device: &Device) -> Result<()> {
    let config = BlockConfig::new(32, 2);
    for (dtype, fp8) in [(DType::F32, false), (DType::F16, false), (DType::BF16, true)] {
        let init = Init::new(device, 0).dtype(dtype).fp8(fp8);
        let trainable = Block::new(&mut init.clone(), &config)?;
        let frozen = Block::new(&mut init.storage(Storage::Frozen), &config)?;
        let run = |block: &Block| -> Result<_> {
            let x = Tensor::normal(device, &[2, 8, 32], 1)?.tracked();
            let y = block.forward(&x, &mut Context::training(0))?;
            backward_at_random(&y)?;
            Ok([bits(&y)?, bits(&x.gradient().unwrap())?])
        };
        assert_eq!(run(&frozen)?, run(&trainable)?);
        disturb(&trainable)?;
        frozen.load_state_dict(&trainable.state_dict()?)?;
        assert_eq!(run(&frozen)?, run(&trainable)?);
        assert_eq!(run(&frozen.deep_copy()?)?, run(&trainable)?);
        assert!(frozen.parameters().iter().all(|it| it.gradient().unwrap().is_none()));
    }
    Ok(())
}

/// Ties, subnormals and overflows of both types.
fn the_host_rounds_frozen_weights_as_the_device_would(device: &Device) -> Result<()> {
    let tie = |bits: i32| [1.0 + 2_f32.powi(-bits), 1.0 + 3.0 * 2_f32.powi(-bits)];
    let values = [tie(8), tie(11), [1e-39, -3e-8], [65520.0, f32::MAX]].concat();
    let (mut state, exact) = (StateDict::default(), Tensor::new(device, &[1, 8], &values)?);
    state.insert("weight", &exact)?;
    for dtype in [DType::BF16, DType::F16] {
        let init = &mut Init::new(device, 0).dtype(dtype).storage(Storage::Frozen);
        let layer = Linear::new(init, 8, 1)?.without_bias();
        layer.load_state_dict(&state)?;
        assert_eq!(bits(&layer.weight().weights()?)?, bits(&exact.to_dtype(dtype)?)?);
    }
    Ok(())
}

fn a_frozen_parameter_keeps_only_its_working_copy_and_cannot_train(device: &Device) -> Result<()> {
    let init = Init::new(device, 0).dtype(DType::BF16);
    let ((frozen, optimizer), bytes) = with_bytes_held(device, || {
        let trained = init.clone().parameter(&[128], Start::Normal(1.0))?;
        let frozen =
            init.clone().storage(Storage::Frozen).parameter(&[1024], Start::Normal(1.0))?;
        let optimizer = Optimizer::new(vec![trained, frozen.clone()], OptimizerConfig::adam(0.1))?;
        Ok((frozen, optimizer))
    })?;
    assert_eq!(bytes, 1024 * 2 + 128 * (2 + 4 + 4 + 8));
    assert!(!frozen.is_trainable() && optimizer.state_dict()?.names().count() == 3);

    frozen.set_trainable(true);
    assert_refused(frozen.tensor()?.sum()?.backward(), &["Storage::Frozen"]);
    assert_refused(Optimizer::new(vec![frozen], OptimizerConfig::adam(0.1)), &["Storage::Frozen"]);
    Ok(())
}

fn a_trained_fp8_matrix_keeps_one_byte_beside_its_master_weights(device: &Device) -> Result<()> {
    let init = &mut Init::new(device, 0).dtype(DType::BF16).fp8(true);
    let (layer, bytes) = with_bytes_held(device, || Ok(Linear::new(init, 64, 32)?.without_bias()))?;
    assert_eq!(bytes, 64 * 32 * (4 + 1) + GRAIN);
    let weight = layer.weight();
    assert_eq!(bits(&weight.tensor()?)?, bits(&weight.weights()?.to_dtype(DType::BF16)?)?);
    Ok(())
}
