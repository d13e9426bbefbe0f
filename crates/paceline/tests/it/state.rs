//! Weights through files, into copies, and between devices and types.

use paceline::nn::{
    Block, BlockConfig, Embedding, Init, Layer, Linear, Module, Recomputed, Rotary, Sequential,
};
use paceline::{Context, DType, Device, Layout, Mesh, Result, StateDict, Tensor};

use crate::common::{assert_refused, bits, disturb, on_both_devices};
use crate::pipeline::assert_close;

on_both_devices!(
    a_model_comes_back_from_a_file,
    a_dictionary_that_does_not_fit_changes_nothing,
    a_deep_copy_has_its_own_weights_and_keeps_its_ties,
    a_model_moves_between_devices_and_types,
);

/// A tiny language model with rotary positions, whose head is tied to its embedding.
fn model(mut init: Init, device: &Device) -> Result<Sequential> {
    let (table, mut config) = (Embedding::new(&mut init, 11, 8)?, BlockConfig::new(8, 2));
    config.attention.rotary = Some(Rotary::new(device, &[1.0, 0.1], 4)?);
    let block = Recomputed::new(Block::new(&mut init, &config)?);
    Ok(Sequential::new().then(table.clone()).then(block).then(table.tied_linear()))
}

fn logits(model: &Sequential) -> Result<Tensor> {
    let ids = Tensor::from_ids(model.parameters()[0].device(), &[1, 4], &[3, 0, 10, 3])?;
    model.forward(&ids, &mut Context::evaluation())
}

fn a_model_comes_back_from_a_file(device: &Device) -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.safetensors");
    for (dtype, fp8) in [(DType::F32, false), (DType::BF16, false), (DType::BF16, true)] {
        let build = |seed| model(Init::new(device, seed).dtype(dtype).fp8(fp8), device);
        let (first, second) = (build(0)?, build(1)?);
        assert_ne!(bits(&logits(&first)?)?, bits(&logits(&second)?)?);
        first.state_dict()?.save(&path)?;
        second.load_state_dict(&StateDict::load(&path)?)?;
        assert_eq!(first.state_dict()?, second.state_dict()?);
        assert_eq!(bits(&logits(&first)?)?, bits(&logits(&second)?)?);
    }
    let state = StateDict::load(&path)?;
    assert!(state.names().take(3).eq([
        "0.weight",
        "1.attention.out.bias",
        "1.attention.out.weight"
    ]));
    assert_eq!((state.names().count(), folder.path().read_dir().unwrap().count()), (13, 1));
    Ok(())
}

fn a_dictionary_that_does_not_fit_changes_nothing(device: &Device) -> Result<()> {
    let init = &mut Init::new(device, 0);
    let (layer, other) = (Linear::new(init, 3, 2)?, Linear::new(init, 3, 2)?);
    let (before, mut state) = (layer.state_dict()?, other.state_dict()?);
    let bias = state.get("bias", device)?;
    assert!(state.remove("bias") && !state.remove("bias"));
    assert_refused(layer.load_state_dict(&state), &["has no bias"]);
    state.insert("bias", &bias.reshape(&[1, 2])?)?;
    assert_refused(layer.load_state_dict(&state), &["bias is [1, 2]", "needs [2]"]);
    state.insert("bias", &bias)?;
    state.insert("extra", &bias)?;
    assert_refused(layer.load_state_dict(&state), &["no parameter extra"]);
    assert_eq!(layer.state_dict()?, before);
    Ok(())
}

fn a_deep_copy_has_its_own_weights_and_keeps_its_ties(device: &Device) -> Result<()> {
    let original = model(Init::new(device, 0), device)?;
    original.parameters()[1].set_trainable(false);
    logits(&original)?.sum()?.backward()?;
    let (copy, before) = (original.deep_copy()?, original.state_dict()?);
    assert_eq!(copy.state_dict()?, before);
    assert!(copy.parameters().iter().all(|parameter| parameter.gradient().unwrap().is_none()));
    assert!(copy.parameters()[0].is_trainable() && !copy.parameters()[1].is_trainable());
    disturb(&copy)?;
    assert_eq!(original.state_dict()?, before);
    assert_eq!(copy.layers()[2].state_dict()?, copy.layers()[0].state_dict()?);

    // A clone is a handle to the same weights.
    disturb(&original.clone())?;
    assert_eq!(original.state_dict()?, copy.state_dict()?);
    Ok(())
}

fn a_model_moves_between_devices_and_types(device: &Device) -> Result<()> {
    let host = Device::cpu_with_threads(1)?;
    let (moved, expected) = {
        let original = model(Init::new(&host, 0), &host)?;
        (original.to_device(device)?, logits(&original)?.to_vec()?)
    };
    assert_eq!((host.live_bytes(), logits(&moved)?.device()), (0, device.clone()));
    assert_close(&logits(&moved)?.to_vec()?, &expected, 1e-5);

    let short = moved.to_dtype(DType::F16)?;
    assert_eq!(logits(&short)?.dtype(), DType::F16);
    assert_close(&logits(&short)?.to_vec()?, &expected, 5e-3);
    let back = short.to_dtype(DType::F32)?.to_device(&host)?;
    assert_eq!(logits(&back)?.to_vec()?, expected);
    Ok(())
}

/// A safetensors file of one tensor `x` with two elements.
fn file_of(dtype: &str, data: &[u8]) -> Vec<u8> {
    let header =
        format!(r#"{{"x":{{"dtype":"{dtype}","shape":[2],"data_offsets":[0,{}]}}}}"#, data.len());
    [&(header.len() as u64).to_le_bytes(), header.as_bytes(), data].concat()
}

#[test]
fn files_of_any_float_type_are_read_and_others_refused() -> Result<()> {
    let (device, folder) = (Device::cpu_with_threads(1)?, tempfile::tempdir().unwrap());
    let path = folder.path().join("x.safetensors");
    let load = |bytes: &[u8]| {
        std::fs::write(&path, bytes).unwrap();
        StateDict::load(&path)?.get("x", &device)?.to_vec()
    };
    let doubles = [1.5_f64.to_le_bytes(), (-2.0_f64).to_le_bytes()].concat();
    for (dtype, data) in
        [("F16", &[0, 0x3e, 0, 0xc0][..]), ("BF16", &[0xc0, 0x3f, 0, 0xc0]), ("F64", &doubles)]
    {
        assert_eq!(load(&file_of(dtype, data))?, [1.5, -2.0]);
    }
    assert_refused(load(&file_of("I64", &doubles)), &["x.safetensors", "x holds I64"]);
    assert_refused(load(&file_of("F64", &doubles)[..70]), &["x.safetensors", "cut off"]);
    assert_refused(load(b""), &["x.safetensors", "not a safetensors file"]);
    assert_refused(StateDict::load(folder.path().join("none")), &["cannot read", "none"]);
    assert_refused(StateDict::default().save(path.join("within")), &["cannot write", "within"]);

    let mut state = StateDict::default();
    for (name, shape) in [("scalar", &[][..]), ("empty", &[0, 3])] {
        state.save(&path)?;
        assert_eq!(StateDict::load(&path)?, state);
        state.insert(name, &Tensor::normal(&device, shape, 1)?)?;
    }
    state.save(&path)?;
    assert_eq!(StateDict::load(&path)?, state);
    Ok(())
}

#[test]
fn several_ranks_can_save_to_one_path() -> Result<()> {
    let (device, folder) = (Device::cpu_with_threads(1)?, tempfile::tempdir().unwrap());
    let state = Linear::new(&mut Init::new(&device, 0), 50, 50)?.state_dict()?;
    let path = folder.path().join("linear.safetensors");
    Mesh::on_threads(Layout::default().data(4), |mesh| -> Result<()> {
        for _ in 0..5 {
            mesh.world().barrier()?;
            state.save(&path)?;
            assert!(StateDict::load(&path)? == state);
        }
        Ok(())
    })?;
    assert_eq!(folder.path().read_dir().unwrap().count(), 1);
    Ok(())
}
