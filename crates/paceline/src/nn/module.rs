//! What every model and layer can do.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};
use std::fmt::Display;

use dyn_clone::DynClone;

use super::init::Init;
use super::lora::{Adapter, Lora};
use crate::parameter::Storage;
use crate::{DType, Device, Error, Parameter, Result, StateDict, Tensor};

/// Anything that has parameters.
///
/// Derive `Clone` and write [`Self::visit`]; the rest follows. A clone shares its parameters with
/// the original, and [`Self::deep_copy`] does not.
///
/// ```
/// use paceline::nn::{Init, Linear, Module, Visitor};
///
/// #[derive(Clone)]
/// struct Pair {
///     first: Linear,
///     second: Linear,
/// }
///
/// impl Module for Pair {
///     fn visit(&mut self, visitor: &mut Visitor<'_>) {
///         visitor.module("first", &mut self.first);
///         visitor.module("second", &mut self.second);
///     }
/// }
///
/// let init = &mut Init::new(&paceline::Device::cpu()?, 0);
/// let pair = Pair { first: Linear::new(init, 2, 3)?, second: Linear::new(init, 3, 1)? };
/// assert_eq!(pair.named_parameters()[2].0, "second.weight");
/// # Ok::<(), paceline::Error>(())
/// ```
pub trait Module: DynClone + Send + Sync {
    /// Shows `visitor` every parameter, constant and module directly within this one.
    fn visit(&mut self, visitor: &mut Visitor<'_>);

    /// Every parameter with its dotted path. A tied one comes once, under its first.
    fn named_parameters(&self) -> Vec<(String, Parameter)> {
        let (mut found, mut seen) = (Vec::new(), HashSet::new());
        Visitor::walk(&mut *dyn_clone::clone_box(self), |path, item| {
            if let Item::Parameter(parameter) = item
                && seen.insert(parameter.identity())
            {
                found.push((path.to_owned(), parameter.clone()));
            }
        });
        found
    }

    /// Every parameter, once.
    fn parameters(&self) -> Vec<Parameter> {
        self.named_parameters().into_iter().map(|(_, parameter)| parameter).collect()
    }

    /// Makes every gradient absent. An optimizer's step does that by itself.
    fn clear_gradients(&self) {
        self.parameters().iter().for_each(Parameter::clear_gradient);
    }

    /// A copy of the weights in `f32`, on the host. Once a [distributed](crate::Optimizer::distributed)
    /// optimizer has sharded the master weights, all data-parallel ranks must call this, or a copy below, together.
    fn state_dict(&self) -> Result<StateDict> {
        StateDict::of(self.named_parameters())
    }

    /// Sets every parameter. If a name is missing or left over, or a shape differs, it changes nothing.
    fn load_state_dict(&self, state: &StateDict) -> Result<()> {
        state.assign(&self.named_parameters())
    }

    /// A copy with weights of its own and no gradients. What was tied is tied within the copy.
    fn deep_copy(&self) -> Result<Self>
    where
        Self: Sized,
    {
        copy(self, None, None)
    }

    /// A [deep copy](Self::deep_copy) on `device`.
    fn to_device(&self, device: &Device) -> Result<Self>
    where
        Self: Sized,
    {
        copy(self, Some(device), None)
    }

    /// A [deep copy](Self::deep_copy) that computes in `dtype`. Any master weights stay `f32`.
    fn to_dtype(&self, dtype: DType) -> Result<Self>
    where
        Self: Sized,
    {
        copy(self, None, Some(dtype))
    }

    /// Gives a LoRA adapter to each [`Linear`](super::Linear) layer, or layer of all
    /// [`Experts`](super::Experts), for whose dotted path `choose` returns one.
    /// If that fails, it changes nothing. It freezes nothing either: make the model
    /// with [`Storage::Frozen`].
    ///
    /// `init` gives the adapters' seed and storage. Their device, type and split over ranks are
    /// those of the layer's weight, but they never compute in FP8.
    fn add_adapters(
        &mut self,
        init: &Init,
        mut choose: impl FnMut(&str) -> Option<Lora>,
    ) -> Result<()>
    where
        Self: Sized,
    {
        let mut adapted = dyn_clone::clone(self);
        Visitor::try_walk(&mut adapted, |path, item| {
            let Item::Adapter { weight, slot } = item else { return Ok(()) };
            let Some(lora) = choose(path) else { return Ok(()) };
            if slot.is_some() {
                return Err(Error::invalid("lora", format!("{path:?} has an adapter already")));
            }
            *slot = Some(Adapter::new(init, path, weight, &lora)?);
            Ok(())
        })?;
        *self = adapted;
        Ok(())
    }

    /// Replaces each frozen parameter whose name is `chosen` by one that trains, with the same
    /// weights. So in a model that was made with [`Storage::Frozen`], only those ever have master
    /// weights. Ties stay, and a tied parameter goes by its first name. Clones and handles from
    /// before keep the frozen ones.
    fn unfreeze(&mut self, mut chosen: impl FnMut(&str) -> bool) -> Result<()>
    where
        Self: Sized,
    {
        replace_parameters(self, |name, old| {
            if old.is_trainable() || !chosen(name) {
                return Ok(old.original());
            }
            old.copied_as(Storage::Trainable, old.device(), old.dtype())
        })
    }
}

fn copy<M: Module>(module: &M, device: Option<&Device>, dtype: Option<DType>) -> Result<M> {
    let mut copy = dyn_clone::clone(module);
    replace_parameters(&mut copy, |_, old| {
        old.copied(device.unwrap_or(old.device()), dtype.unwrap_or(old.dtype()))
    })?;
    Visitor::try_walk(&mut copy, |_, item| {
        if let Item::Constant(tensor) = item {
            *tensor = tensor.detach().to_device(device.unwrap_or(&tensor.device()))?;
        }
        Ok(())
    })?;
    Ok(copy)
}

/// Puts in each parameter's place what `replace` makes of it. What was tied stays tied.
fn replace_parameters<M: Module>(
    module: &mut M,
    mut replace: impl FnMut(&str, &Parameter) -> Result<Parameter>,
) -> Result<()> {
    let mut done = HashMap::new();
    Visitor::try_walk(module, |name, item| {
        let Item::Parameter(parameter) = item else { return Ok(()) };
        let new = match done.entry(parameter.identity()) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(first) => first.insert(replace(name, parameter)?),
        };
        *parameter = new.handle_like(parameter);
        Ok(())
    })
}

enum Item<'a> {
    Parameter(&'a mut Parameter),
    Constant(&'a mut Tensor),
    /// A linear layer's place for an adapter.
    Adapter {
        weight: &'a Parameter,
        slot: &'a mut Option<Adapter>,
    },
}

/// Is shown a [`Module`]'s parts.
pub struct Visitor<'a> {
    /// The path of the module being visited, with a final dot.
    prefix: String,
    action: &'a mut dyn FnMut(&str, Item<'_>),
}

impl Visitor<'_> {
    fn walk<M: Module + ?Sized>(module: &mut M, mut action: impl FnMut(&str, Item<'_>)) {
        module.visit(&mut Visitor { prefix: String::new(), action: &mut action });
    }

    /// Like [`Self::walk`], up to the first error.
    fn try_walk<M: Module>(
        module: &mut M,
        mut action: impl FnMut(&str, Item<'_>) -> Result<()>,
    ) -> Result<()> {
        let mut outcome = Ok(());
        Self::walk(module, |path, item| {
            if outcome.is_ok() {
                outcome = action(path, item);
            }
        });
        outcome
    }

    /// Shows it the adapter of the linear layer with this `weight`, or that it has none.
    pub(super) fn adapter(&mut self, weight: &Parameter, slot: &mut Option<Adapter>) {
        let path = self.prefix.strip_suffix('.').unwrap_or_default();
        (self.action)(path, Item::Adapter { weight, slot });
        if let Some(Adapter { a, b, .. }) = slot {
            self.parameter("lora_a", a);
            self.parameter("lora_b", b);
        }
    }

    /// Shows it a parameter.
    pub fn parameter(&mut self, name: &str, parameter: &mut Parameter) {
        (self.action)(&format!("{}{name}", self.prefix), Item::Parameter(parameter));
    }

    /// Shows it a tensor that moves with the module, and is neither trained nor saved.
    pub fn constant(&mut self, tensor: &mut Tensor) {
        (self.action)(&self.prefix, Item::Constant(tensor));
    }

    /// Shows it a module.
    pub fn module<M: Module + ?Sized>(&mut self, name: impl Display, module: &mut M) {
        module
            .visit(&mut Visitor { prefix: format!("{}{name}.", self.prefix), action: self.action });
    }
}

impl<M: Module + Clone> Module for Vec<M> {
    fn visit(&mut self, visitor: &mut Visitor<'_>) {
        self.iter_mut().enumerate().for_each(|(index, module)| visitor.module(index, module));
    }
}

impl<M: Module + Clone> Module for Option<M> {
    fn visit(&mut self, visitor: &mut Visitor<'_>) {
        self.iter_mut().for_each(|module| module.visit(visitor));
    }
}
