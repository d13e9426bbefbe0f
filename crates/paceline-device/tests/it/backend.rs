//! The CPU device's memory, threads and trace.

use paceline_device::kernel::{Attention, Documents, Fill, Heads, Visibility};
use paceline_device::{DType, Error, Result, cpu};

#[test]
fn more_memory_than_the_machine_has_is_an_error() {
    let device = cpu::open(1).unwrap();
    let refused = device.allocate(DType::F32, device.info().capacity / 4 + 1);
    assert!(matches!(refused, Err(Error::OutOfMemory { .. })), "{refused:?}");
    assert_eq!(device.live_bytes(), 0);
}

#[test]
fn hundreds_of_open_devices_keep_their_own_memory() {
    let fill = |value: u16| {
        let out = cpu::open(1).unwrap().allocate(DType::F32, 3).unwrap();
        out.device().launch(Fill { out: &out, value: value.into() }).unwrap();
        out
    };
    for (buffer, value) in (0..200).map(fill).collect::<Vec<_>>().iter().zip(0_u16..) {
        assert_eq!(buffer.read::<f32>().unwrap(), [f32::from(value); 3]);
    }
}

#[test]
fn an_absurd_number_of_threads_is_an_error() {
    let message = cpu::open(1_000_000).unwrap_err().to_string();
    assert!(message.contains("1000000") && message.contains("0 uses every core"), "{message}");
}

#[test]
fn attention_counts_the_operations_within_documents_whose_lengths_must_fit() -> Result<()> {
    let (device, heads) =
        (cpu::open(1)?, Heads { batch: 1, sequence: 8, heads: 1, kv_heads: 1, head_dim: 2 });
    let zeros = |len| {
        let out = device.allocate(DType::F32, len)?;
        device.launch(Fill { out: &out, value: 0.0 }).map(|()| out)
    };
    let (buffers, positions) =
        ([&zeros(48)?, &zeros(16)?, &zeros(8)?], &device.allocate(DType::I32, 8)?);
    let values = [0, 1, 2, 3, 4, 5, 0, 0];
    positions.write(&values)?;
    let flops = |lengths: Option<&[usize]>| {
        let documents = lengths.map(|lengths| Documents { positions, lengths });
        let visibility = Visibility { causal: true, documents, ..Visibility::default() };
        device.start_trace();
        device.launch(Attention::new(heads, visibility, buffers))?;
        device.take_trace().map(|launches| launches[0].cost.flops)
    };
    assert_eq!(
        flops(Some(&Documents::lengths_of(&values)))? / flops(None)?,
        (36.0 + 1.0 + 1.0) / 64.0
    );
    assert!(flops(Some(&[6, 1])).unwrap_err().to_string().contains("add up to the 8 tokens"));
    Ok(())
}
