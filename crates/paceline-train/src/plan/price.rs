//! How long kernels and transfers take on a device with a given profile.

use paceline::DType;
use paceline_device::Launch;
use paceline_device::kernel::{Cost, KernelKind};
use paceline_device::transport::{Movement, Operation};

use super::profile::{AttentionRates, Kind, Profile};

/// Split-K: a product with too few tiles to fill the GPU is also cut along its inner dimension.
const INNER_SPLITS: [f64; 5] = [1.0, 2.0, 4.0, 8.0, 16.0];

/// The share of a product's rate that the delta rule reaches on an H100. It stands for every device.
const DELTA_SHARE: f64 = 0.09;

/// The share of a card that a collective holds while it runs: 24 of an H100's 132 multiprocessors.
const COLLECTIVE_SHARE: f64 = 0.18;

impl Profile {
    pub fn kernel_seconds(&self, Launch { kind, cost, .. }: &Launch) -> f64 {
        let memory = cost.bytes as f64 / (self.memory_gb_per_second * 1e9);
        let work = match (cost.operands, kind) {
            (None, _) => memory,
            (Some(dtype), KernelKind::Attention) => {
                self.attention_seconds(cost, dtype, false).max(memory)
            }
            (Some(dtype), KernelKind::AttentionBackward) => {
                self.attention_seconds(cost, dtype, true).max(memory)
            }
            (Some(dtype), KernelKind::DeltaRule | KernelKind::DeltaRuleBackward) => {
                (cost.flops / (DELTA_SHARE * self.tflops(dtype) * 1e12)).max(memory)
            }
            // Arithmetic hides most of a product's traffic, though not all of it.
            (Some(dtype), _) => self.product_seconds(cost, dtype).hypot(memory),
        };
        self.launch_microseconds / 1e6 + work
    }

    fn tflops(&self, dtype: DType) -> f64 {
        match dtype {
            DType::F32 => self.f32_tflops,
            DType::BF16 | DType::F16 => self.bf16_tflops,
            _ => self.fp8_tflops,
        }
    }

    /// The output is made in whole waves of whole tiles, and each tile takes a while to get going.
    fn product_seconds(&self, cost: &Cost, dtype: DType) -> f64 {
        let ([m, n, k], wave) = (cost.shape, self.tiles_per_wave as f64);
        let tiles = m.div_ceil(self.tile) as f64 * n.div_ceil(self.tile) as f64;
        let depth = |splits: f64| (tiles * splits / wave).ceil() * (k as f64 / splits + self.ramp);
        let least_depth = INNER_SPLITS.map(depth).into_iter().fold(f64::INFINITY, f64::min);
        2.0 * (self.tile as f64).powi(2) * wave * least_depth / (self.tflops(dtype) * 1e12)
    }

    fn attention_seconds(&self, cost: &Cost, dtype: DType, is_backward: bool) -> f64 {
        let [_, sequence, head_dim] = cost.shape;
        // The tiles on the diagonal are computed whole, which counts in short sequences.
        let waste = 1.0 + 2.0 * self.tile as f64 / sequence.max(1) as f64;
        let tflops = self.attention_tflops(head_dim, is_backward);
        cost.flops * waste / (tflops * self.tflops(dtype) / self.bf16_tflops * 1e12)
    }

    /// A head is padded to the next size that has rates. Larger ones run as the largest does.
    fn attention_tflops(&self, head_dim: usize, is_backward: bool) -> f64 {
        let rate = |rates: &AttentionRates| {
            let filled = (head_dim as f64 / rates.head_dim as f64).min(1.0);
            let filled = if self.kind == Kind::Cpu { 1.0 } else { filled };
            filled * if is_backward { rates.backward_tflops } else { rates.forward_tflops }
        };
        let next = self.attention.iter().find(|rates| rates.head_dim >= head_dim);
        next.or(self.attention.last()).map_or(self.bf16_tflops, rate)
    }

    /// The time of an operation that world rank `rank` takes part in.
    pub fn movement_seconds(&self, movement: &Movement, rank: usize) -> f64 {
        let (members, bytes) = (&movement.members, movement.bytes as f64);
        match movement.operation {
            Operation::SendTo(peer) | Operation::ReceiveFrom(peer) => {
                self.send_seconds(bytes, [rank, members[peer]])
            }
            Operation::AllReduce => 2.0 * self.ring_seconds(bytes, members),
            Operation::ReduceScatter | Operation::AllGather => self.ring_seconds(bytes, members),
            // The bytes are those of both its buffers.
            Operation::AllToAll => self.ring_seconds(bytes / 2.0, members),
        }
    }

    /// What kernels that take `work` seconds lose to a collective of `seconds` beside them. On a GPU it
    /// holds some multiprocessors, and on a CPU the same cores do its copies and sums.
    pub fn overlap_cost(&self, seconds: f64, work: f64) -> f64 {
        seconds.min(work) * if self.kind == Kind::Cpu { 1.0 } else { COLLECTIVE_SHARE }
    }

    /// What such a collective adds to the time of those kernels, if the next ones wait for it.
    pub fn exposed_seconds(&self, seconds: f64, work: f64) -> f64 {
        self.overlap_cost(seconds, work) + (seconds - work).max(0.0)
    }

    pub fn send_seconds(&self, bytes: f64, ranks: [usize; 2]) -> f64 {
        let (rate, latency) = self.link(&ranks);
        latency + bytes / rate
    }

    /// A reduce-scatter or an all-gather of `bytes` in all, among these world ranks.
    pub fn ring_seconds(&self, bytes: f64, members: &[usize]) -> f64 {
        let ((rate, latency), ranks) = (self.link(members), members.len() as f64);
        latency * ranks.log2() + bytes * (ranks - 1.0) / ranks / rate
    }

    /// Bytes in a second, and seconds of latency. Members on one node pool their adapters.
    fn link(&self, members: &[usize]) -> (f64, f64) {
        let node = |rank: &usize| rank / self.cards_per_node;
        let nodes = members.chunk_by(|a, b| node(a) == node(b)).count();
        if nodes <= 1 {
            return (self.link_gb_per_second * 1e9, self.link_microseconds / 1e6);
        }
        let pooled = self.network_gb_per_second * (members.len() / nodes) as f64;
        (pooled.min(self.link_gb_per_second) * 1e9, self.network_microseconds / 1e6)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn h100() -> Profile {
        Profile::open("H100").unwrap()
    }

    #[test]
    fn products_cost_about_what_they_took_on_the_card() {
        for (dtype, [m, n, k], measured) in [
            (DType::BF16, [16384, 2048, 16384], 1565e-6),
            (DType::BF16, [32768, 576, 1536], 105e-6),
            (DType::BF16, [576, 1536, 32768], 104e-6),
            (DType::F8E4M3, [16384, 2048, 8192], 416e-6),
        ] {
            let bytes = dtype.size() * (m + n) * k + 2 * m * n;
            let flops = 2.0 * (m * n * k) as f64;
            let cost = Cost { bytes, flops, operands: Some(dtype), shape: [m, n, k] };
            let launch = Launch {
                kind: KernelKind::Matmul,
                cost,
                seconds: 0.0,
                live_bytes: 0,
                workspace_bytes: 0,
            };
            let ratio = h100().kernel_seconds(&launch) / measured;
            assert!((0.9..1.1).contains(&ratio), "{m}x{n}x{k} in {dtype}: {ratio}");
        }
    }

    #[test]
    fn a_collective_beside_kernels_costs_its_share_and_what_outlasts_them() {
        let exposed = |seconds| h100().exposed_seconds(seconds, 100.0).round();
        assert_eq!([0.0, 50.0, 130.0].map(exposed), [0.0, 9.0, 48.0]);
    }

    #[test]
    fn a_group_is_as_fast_as_the_links_that_it_spans() {
        let rate = |members: &[usize]| h100().link(members).0 / 1e9;
        assert_eq!(rate(&[0, 2, 4, 6]), 360.0);
        assert_eq!(rate(&[7, 8]), 45.0);
        assert_eq!(rate(&[0, 4, 8, 12]), 90.0);
        assert_eq!(h100().ring_seconds(1e9, &[3]), 0.0);
    }
}
