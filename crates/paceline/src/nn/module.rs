//! What every model and layer can do.

use std::collections::{HashMap, HashSet};
use std::fmt::Display;

use dyn_clone::DynClone;

use crate::{DType, Device, Parameter, Result, StateDict, Tensor};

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
}

fn copy<M: Module>(module: &M, device: Option<&Device>, dtype: Option<DType>) -> Result<M> {
    let (mut copy, mut copies, mut outcome) = (dyn_clone::clone(module), HashMap::new(), Ok(()));
    let mut replace = |item: Item<'_>| {
        match item {
            Item::Parameter(parameter) => {
                let identity = parameter.identity();
                let copy = match copies.get(&identity) {
                    Some(done) => Parameter::clone(done),
                    None => parameter.copied(
                        device.unwrap_or(parameter.device()),
                        dtype.unwrap_or(parameter.dtype()),
                    )?,
                };
                *parameter = copy.handle_like(parameter);
                copies.insert(identity, copy);
            }
            Item::Constant(tensor) => {
                *tensor = tensor.detach().to_device(device.unwrap_or(&tensor.device()))?
            }
        }
        Ok(())
    };
    Visitor::walk(&mut copy, |_, item| {
        if outcome.is_ok() {
            outcome = replace(item);
        }
    });
    outcome.map(|()| copy)
}

enum Item<'a> {
    Parameter(&'a mut Parameter),
    Constant(&'a mut Tensor),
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
