//! Tells the user when large work runs on a slow general kernel.

use std::collections::HashSet;
use std::sync::Arc;

use paceline_device::kernel::{Attention, Kernel};

/// Why a library does not take a kernel.
pub(crate) type Refusal = Arc<str>;

/// What a library made of a kernel that it was offered.
pub(crate) type Offer<T = ()> = Result<T, Refusal>;

/// Multiplications below which a general kernel costs little more than its launch.
const NEGLIGIBLE: f64 = 1e9;

/// The refusals that are worth a warning.
#[derive(Default)]
pub(crate) struct Warnings {
    seen: HashSet<Refusal>,
    pub unread: Vec<String>,
}

impl Warnings {
    pub fn note(&mut self, kernel: &Kernel<'_>, reason: Refusal) {
        let sizes = |call: &Attention<'_>| {
            [call.heads.tokens(), call.heads.sequence, call.heads.out_width()]
        };
        let (what, sizes) = match kernel {
            Kernel::Matmul(product) => ("a matrix product", product.shape),
            Kernel::BatchedMatmul(call) => {
                let [m, n, k] = call.shape;
                ("a batched product", [call.batch * m, n, k])
            }
            Kernel::Attention(call) => ("attention", sizes(call)),
            Kernel::AttentionBackward(call) => ("attention's backward", sizes(&call.forward)),
            _ => return,
        };
        let work: f64 = sizes.iter().map(|&size| size as f64).product();
        if work > NEGLIGIBLE && self.seen.insert(Arc::clone(&reason)) {
            self.unread.push(format!(
                "{what} runs on a general kernel, several times more slowly: {reason}"
            ));
        }
    }
}

#[cfg(test)]
mod tests {
    use paceline_device::kernel::{Matmul, Operand};
    use paceline_device::{DType, cpu};

    use super::*;

    #[test]
    fn each_reason_is_given_once_and_only_for_large_work() {
        let buffer = cpu::open(1).unwrap().allocate(DType::BF16, 0).unwrap();
        let operand = Operand::inner(&buffer, 0);
        let mut warnings = Warnings::default();
        for (size, reason) in [(64, "small"), (4096, "first"), (8192, "first"), (4096, "second")] {
            warnings.note(&Matmul::new([size; 3], operand, operand, &buffer).into(), reason.into());
        }
        let reasons: Vec<_> =
            warnings.unread.iter().filter_map(|text| text.rsplit(' ').next()).collect();
        assert_eq!(reasons, ["first", "second"]);
    }
}
