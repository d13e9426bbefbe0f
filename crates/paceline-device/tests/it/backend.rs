//! The CPU device's memory and threads.

use paceline_device::kernel::Fill;
use paceline_device::{DType, Error, cpu};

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
