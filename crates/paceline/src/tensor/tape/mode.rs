//! Scopes that change what the tape keeps.

use std::cell::Cell;

use crate::{Result, Tensor};

/// What recording an op does on this thread.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Mode {
    /// An output that backward needs stays in memory.
    Keep,
    /// An output that backward needs is made again.
    Drop,
    /// Nothing is recorded.
    NoGrad,
}

thread_local! {
    static MODE: Cell<Mode> = const { Cell::new(Mode::Keep) };
}

impl Mode {
    pub fn current() -> Self {
        MODE.get()
    }

    /// Runs `work` in this mode. A thread that works for another one starts with this.
    pub fn during<T>(self, work: impl FnOnce() -> T) -> T {
        struct Restore(Mode);
        impl Drop for Restore {
            fn drop(&mut self) {
                MODE.set(self.0);
            }
        }
        let _restore = Restore(MODE.replace(self));
        work()
    }
}

/// Runs `work` without recording on this thread: its results carry no gradient, and nothing is saved.
pub fn no_grad<T>(work: impl FnOnce() -> T) -> T {
    Mode::NoGrad.during(work)
}

/// Runs `region` and keeps nothing that it makes but its result. Backward makes again what it
/// needs of the rest, once, with the same bits, and no more than that.
///
/// A region may use any tensors and parameters, and contain other regions.
///
/// ```
/// use paceline::nn::{Activation, Init, Layer, Linear};
/// use paceline::{Context, Device, Tensor, recompute};
///
/// let device = Device::cpu()?;
/// let init = &mut Init::new(&device, 0);
/// let (up, down) = (Linear::new(init, 8, 1024)?, Linear::new(init, 1024, 8)?);
/// let (x, context) = (Tensor::normal(&device, &[32, 8], 1)?, &mut Context::training(0));
///
/// let before = device.live_bytes();
/// let y = recompute(|| {
///     let wide = Activation::Gelu.forward(&up.forward(&x, context)?, context)?;
///     down.forward(&wide, context)
/// })?;
/// assert_eq!(device.live_bytes() - before, 32 * 8 * 4);
/// y.sum()?.backward()?;
/// assert!(up.weight().gradient()?.is_some());
/// # Ok::<(), paceline::Error>(())
/// ```
pub fn recompute<T: Outputs>(region: impl FnOnce() -> Result<T>) -> Result<T> {
    let first_value = super::value::next_number();
    let mut outputs = dropping_if(true, region)?;
    if Mode::current() == Mode::Keep {
        outputs.for_each(&mut |tensor| super::value::keep(tensor, first_value));
    }
    Ok(outputs)
}

/// Like [`recompute`], but the result is not kept either: once the layers that follow have used
/// it, it is freed, and backward makes it again from the inputs of `work`.
///
/// That pays for a cheap op whose input is kept anyway, such as a norm or an activation function.
///
/// ```
/// use paceline::nn::{Init, Layer, Linear};
/// use paceline::{Context, Device, Tensor, drop_output};
///
/// let device = Device::cpu()?;
/// let linear = Linear::new(&mut Init::new(&device, 0), 1024, 8)?;
/// let x = Tensor::normal(&device, &[32, 1024], 1)?.tracked();
///
/// let before = device.live_bytes();
/// let y = linear.forward(&drop_output(|| x.tanh())?, &mut Context::training(0))?;
/// assert_eq!(device.live_bytes() - before, 32 * 8 * 4);
/// y.sum()?.backward()?;
/// # Ok::<(), paceline::Error>(())
/// ```
pub fn drop_output<T>(work: impl FnOnce() -> T) -> T {
    dropping_if(true, work)
}

/// Runs `work`; if `condition` holds, nothing that it makes is kept, its result included.
pub(crate) fn dropping_if<T>(condition: bool, work: impl FnOnce() -> T) -> T {
    if condition && Mode::current() == Mode::Keep { Mode::Drop.during(work) } else { work() }
}

/// What a [`recompute`]d region can return: a tensor, or a collection of them.
pub trait Outputs {
    /// Shows `visit` each tensor.
    fn for_each(&mut self, visit: &mut dyn FnMut(&mut Tensor));
}

impl Outputs for Tensor {
    fn for_each(&mut self, visit: &mut dyn FnMut(&mut Tensor)) {
        visit(self);
    }
}

impl<T: Outputs> Outputs for Vec<T> {
    fn for_each(&mut self, visit: &mut dyn FnMut(&mut Tensor)) {
        self.iter_mut().for_each(|item| item.for_each(visit));
    }
}

impl<T: Outputs, const N: usize> Outputs for [T; N] {
    fn for_each(&mut self, visit: &mut dyn FnMut(&mut Tensor)) {
        self.iter_mut().for_each(|item| item.for_each(visit));
    }
}

impl<A: Outputs, B: Outputs> Outputs for (A, B) {
    fn for_each(&mut self, visit: &mut dyn FnMut(&mut Tensor)) {
        self.0.for_each(visit);
        self.1.for_each(visit);
    }
}
