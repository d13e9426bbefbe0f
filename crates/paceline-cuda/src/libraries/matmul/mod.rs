//! Matrix products through cuBLASLt.

mod cublaslt;
mod plan;
mod tuning;

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;

pub(crate) use cublaslt::CublasLt;
use cublaslt::Handle;
use paceline_device::kernel::{BatchedMatmul, Matmul};
use paceline_device::{Buffer, Result};
pub(crate) use plan::workspace_bytes;
use plan::{Call, Plan, Problem};
use tuning::Tuner;

use crate::driver::Context;
use crate::gpu::Gpu;
use crate::libraries::Offer;

/// The most products in one call, which keeps them within a grid's 65,535 blocks along z.
const LARGEST_BATCH: usize = 1 << 15;

/// cuBLASLt on one stream. A problem keeps the algorithm that it first got, so that a replayed
/// product gives the same bits.
pub(crate) struct Products {
    plans: HashMap<Problem, Offer<Plan>>,
    tuner: Tuner,
    handle: Handle,
}

impl Products {
    pub fn new(context: &Arc<Context>, deterministic: bool) -> Result<Self> {
        let handle = Handle::new(context)?;
        let (card, version) = (context.hardware.card()?, handle.object.api.version());
        let setting = format!("{card:?} {version} sparing");
        Ok(Self { plans: HashMap::new(), tuner: Tuner::new(setting, deterministic), handle })
    }

    /// Enqueues `product`, if cuBLASLt takes it.
    pub fn launch(&mut self, gpu: &Gpu, product: &Matmul<'_>, workspace: &Buffer) -> Result<Offer> {
        self.enqueue(gpu, product, 1, workspace)
    }

    /// Enqueues all products of `call`, if cuBLASLt takes them. A refusal may follow some work.
    pub fn launch_batch(
        &mut self,
        gpu: &Gpu,
        call: &BatchedMatmul<'_>,
        workspace: &Buffer,
    ) -> Result<Offer> {
        for first in (0..call.batch).step_by(LARGEST_BATCH) {
            let batch = LARGEST_BATCH.min(call.batch - first);
            let offer =
                call.with_product(first, |product| self.enqueue(gpu, product, batch, workspace))?;
            if offer.is_err() {
                return Ok(offer);
            }
        }
        Ok(Ok(()))
    }

    fn enqueue(
        &mut self,
        gpu: &Gpu,
        product: &Matmul<'_>,
        batch: usize,
        workspace: &Buffer,
    ) -> Result<Offer> {
        if product.shape.contains(&0) {
            return Ok(Err("the product is empty".into()));
        }
        let out = product.out.address();
        let call =
            Call { handle: &self.handle, stream: &gpu.stream, product, batch, out, workspace };
        let plan = match self.plans.entry(Problem::new(product, batch)) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => {
                let mut plan = Plan::new(&call, self.tuner.candidates_for(&call))?;
                self.tuner.put_fastest_first(gpu, call, &mut plan)?;
                let refusal = plan.candidates.is_empty().then(|| new.key().refusal().into());
                new.insert(refusal.map_or(Ok(plan), Err))
            }
        };
        match plan {
            // SAFETY: the plan is this problem's, and the output is the product's own.
            Ok(plan) => unsafe { call.run(plan, &plan.candidates[0]) }.map(Ok),
            Err(refusal) => Ok(Err(Arc::clone(refusal))),
        }
    }
}
