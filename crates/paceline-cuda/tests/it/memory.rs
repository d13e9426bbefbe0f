//! The arena's range, copies to and from the host, and use from several threads.

use paceline_device::kernel::Fill;
use paceline_device::{DType, Error};

fn counting(len: usize, salt: i32) -> Vec<i32> {
    (0..len as i32).map(|index| index.wrapping_mul(31) ^ salt).collect()
}

#[test]
#[ignore = "needs a GPU"]
fn copies_of_any_size_survive_the_ring_and_the_arena_growing() {
    let device = paceline_cuda::open(0, true).unwrap();
    let lens = [1, 3, 700_001, 1 << 20, 900_000, 19_000_003, 5, 2_100_000];
    let upload = |(len, salt)| {
        let buffer = device.allocate(DType::I32, len + 1).unwrap().skip(1).unwrap();
        buffer.write(&counting(len, salt)).unwrap();
        buffer
    };
    let buffers: Vec<_> = lens.into_iter().zip(0..).map(upload).collect();
    for (buffer, salt) in buffers.iter().zip(0..) {
        assert!(buffer.read::<i32>().unwrap() == counting(buffer.len(), salt), "{buffer:?}");
    }
}

#[test]
#[ignore = "needs a GPU"]
fn any_thread_may_use_a_device() {
    let device = paceline_cuda::open(0, true).unwrap();
    std::thread::scope(|scope| {
        for value in [1.0, 2.0, 3.0, 4.0_f32] {
            let device = &device;
            scope.spawn(move || {
                for _ in 0..20 {
                    let out = device.allocate(DType::F32, 1000).unwrap();
                    out.write(&[-value; 1000]).unwrap();
                    device.launch(Fill { out: &out.skip(500).unwrap(), value }).unwrap();
                    assert_eq!(out.read::<f32>().unwrap(), [[-value; 500], [value; 500]].concat());
                }
            });
        }
    });
}

#[test]
#[ignore = "needs a GPU"]
fn too_much_memory_and_an_absent_card_are_errors() {
    let device = paceline_cuda::open(0, true).unwrap();
    let refused = device.allocate(DType::F32, device.info().capacity / 4 + 1);
    assert!(matches!(refused, Err(Error::OutOfMemory { .. })), "{refused:?}");
    let count = paceline_cuda::device_count();
    let message = paceline_cuda::open(count, true).unwrap_err().to_string();
    assert!(message.contains(&format!("there is no cuda:{count}")), "{message}");
}

#[test]
#[ignore = "needs a GPU"]
fn a_trace_times_each_kernel() {
    let device = paceline_cuda::open(0, true).unwrap();
    let out = &device.allocate(DType::F32, 1 << 26).unwrap();
    device.start_trace();
    (0..3).for_each(|_| device.launch(Fill { out, value: 1.0 }).unwrap());
    let launches = device.take_trace().unwrap();
    assert_eq!(launches.len(), 3);
    // No card writes 20 TB a second.
    assert!(
        launches.iter().all(|launch| launch.seconds > out.bytes() as f64 / 20e12),
        "{launches:?}"
    );
}

#[test]
fn the_report_agrees_with_opening_a_card() {
    let report = paceline_cuda::report();
    assert_eq!(report.cards.len(), paceline_cuda::device_count());
    if let Err(missing) = &report.driver.version {
        let error = paceline_cuda::open(0, false).unwrap_err();
        assert!(matches!(error, Error::Unavailable(_)), "{error:?}");
        assert_eq!(error.to_string(), missing.to_string());
        assert!(report.to_string().contains("NVIDIA's driver"), "{report}");
    }
}
