//! What sets the threads apart. What all transports share is tested through `paceline`'s mesh.

use std::thread;

use super::*;
use crate::transport::Operation::{ReceiveFrom, SendTo};
use crate::transport::{Cause, Collectives};
use crate::{DType, Device, cpu};

const PATIENT: Duration = Duration::from_secs(60);
const IMPATIENT: Duration = Duration::from_millis(100);

fn on_ranks<T: Send>(
    size: usize,
    timeout: Duration,
    work: impl Fn(Group, Device) -> T + Sync,
) -> Vec<T> {
    thread::scope(|scope| {
        let spawn = |group| scope.spawn(|| work(group, cpu::open(1).unwrap()));
        let ranks: Vec<_> = world(size, timeout).into_iter().map(spawn).collect();
        ranks.into_iter().map(|rank| rank.join().unwrap()).collect()
    })
}

fn buffer(device: &Device, values: &[f32]) -> [Buffer; 1] {
    let buffer = device.allocate(DType::F32, values.len()).unwrap();
    buffer.write(values).unwrap();
    [buffer]
}

#[test]
fn sums_run_in_rank_order() {
    let results = on_ranks(3, PATIENT, |group, device| {
        let sum = buffer(&device, &[[1e8, 1.0, -1e8][group.rank()]; 5]);
        group.all_reduce(&sum).unwrap();
        sum[0].read::<f32>().unwrap()
    });
    assert_eq!(results, vec![vec![0.0; 5]; 3]);
}

#[test]
fn a_send_is_not_buffered_and_holds_up_what_is_queued_behind_it() {
    let outcomes = on_ranks(3, IMPATIENT, |group, device| {
        let values = buffer(&device, &[1.0]);
        let outcome = match group.rank() {
            0 => group.start(SendTo(1), &values).and_then(|_first| group.run(SendTo(2), &values)),
            2 => group.run(ReceiveFrom(0), &values),
            _ => Ok(()),
        };
        while group.alarm().reason().is_none() {
            thread::sleep(Alarm::POLL);
        }
        outcome.map_err(|error| error.to_string())
    });
    let [first, last] = [0, 2].map(|rank| outcomes[rank].clone().unwrap_err());
    assert!(first.starts_with("rank 0 was waiting for rank 1"), "{first}");
    assert!(
        last.starts_with("rank 2 was waiting for rank 0 (a receive of the world group)"),
        "{last}"
    );
    assert!(last.ends_with("no answer within the timeout of 0.1 s"), "{last}");
}

#[test]
fn buffers_go_back_at_the_wait_and_not_before() {
    on_ranks(2, PATIENT, |group, device| {
        let operation = [SendTo(1), ReceiveFrom(0)][group.rank()];
        let pending = group.start(operation, &buffer(&device, &[1.0; 64])).unwrap();
        group.barrier().unwrap();
        assert_eq!(device.live_bytes(), 256);
        pending.wait().unwrap();
        assert_eq!(device.live_bytes(), 0);
    });
}

#[test]
fn ranks_that_disagree_are_told_so() {
    for error in on_ranks(2, PATIENT, |group, device| {
        group.all_reduce(&buffer(&device, &[1.0; 3][group.rank()..])).unwrap_err()
    }) {
        let message = error.to_string();
        assert!(message.contains("3 x f32") && message.contains("2 x f32"), "{message}");
    }
}

#[test]
fn the_alarm_keeps_the_first_cause_and_its_rank() {
    let failed = world(2, PATIENT);
    failed[1].abort("rank 0 has died");
    failed[0].barrier().unwrap_err();
    failed[0].abort("a consequence");
    assert_eq!(failed[0].alarm().cause(), Some(Cause::RankFailed(1)));

    let late = world(2, IMPATIENT);
    late[1].barrier().unwrap_err();
    assert_eq!(late[0].alarm().cause(), Some(Cause::WaitFailed(1)));
}

#[test]
fn a_rank_that_has_ended_is_noticed_at_once() {
    let outcomes =
        on_ranks(3, PATIENT, |group, _| if group.rank() == 1 { Ok(()) } else { group.barrier() });
    assert!(outcomes[0].clone().unwrap_err().to_string().ends_with("rank 1 has ended"));
}

#[test]
fn arguments_are_checked_before_anything_is_sent() {
    on_ranks(2, PATIENT, |group, device| {
        let three = buffer(&device, &[1.0; 3]);
        assert!(group.all_gather(&three).unwrap_err().to_string().contains("2 equal parts"));
        assert!(group.run(SendTo(group.rank()), &three).is_err());
        assert!(group.run(SendTo(2), &three).is_err());
        let narrow = [device.allocate(DType::F8E4M3, 2).unwrap()];
        assert!(
            group.reduce_scatter(&narrow).unwrap_err().to_string().contains("cannot be reduced")
        );
        group.barrier().unwrap();
    });
}
