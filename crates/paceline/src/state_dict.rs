//! A model's weights or an optimizer's state on the host, and in safetensors files.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::io;
use std::path::Path;

use half::{bf16, f16};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

use crate::{Device, Error, Parameter, Result, Tensor, atomic_file};

const NAME: &str = "state dictionary";

/// Named `f32` arrays on the host.
///
/// Under tensor parallelism a module gives its own rank's parts, and takes either those or the
/// whole arrays of a model that was not split.
///
/// ```
/// use paceline::nn::{Init, Linear, Module};
/// use paceline::{Device, StateDict};
///
/// # let folder = tempfile::tempdir().unwrap();
/// # let path = folder.path().join("linear.safetensors");
/// let init = &mut Init::new(&Device::cpu()?, 0);
/// let (first, second) = (Linear::new(init, 3, 2)?, Linear::new(init, 3, 2)?);
/// first.state_dict()?.save(&path)?;
/// second.load_state_dict(&StateDict::load(&path)?)?;
/// assert_eq!(first.state_dict()?, second.state_dict()?);
/// # Ok::<(), paceline::Error>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq)]
pub struct StateDict(BTreeMap<String, Array>);

#[derive(Clone, Debug, PartialEq)]
struct Array {
    shape: Vec<usize>,
    values: Vec<f32>,
}

impl StateDict {
    /// The names, in alphabetical order.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.0.keys().map(String::as_str)
    }

    /// One array as a tensor on `device`.
    pub fn get(&self, name: &str, device: &Device) -> Result<Tensor> {
        let Array { shape, values } = self.array(name)?;
        Tensor::new(device, shape, values)
    }

    /// Adds a copy of a float tensor, or replaces the array of that name.
    pub fn insert(&mut self, name: &str, tensor: &Tensor) -> Result<()> {
        self.0.insert(
            name.to_owned(),
            Array { shape: tensor.shape().to_vec(), values: tensor.to_vec()? },
        );
        Ok(())
    }

    /// Removes an array, and says whether there was one.
    pub fn remove(&mut self, name: &str) -> bool {
        self.0.remove(name).is_some()
    }

    /// Reads a safetensors file of `f64`, `f32`, `bf16` or `f16` tensors.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let failed =
            |cause: &dyn Display| Error::File(format!("cannot read {}: {cause}", path.display()));
        let bytes = std::fs::read(path).map_err(|cause| failed(&cause))?;
        let file = SafeTensors::deserialize(&bytes).map_err(|cause| {
            failed(&format_args!("it is cut off or not a safetensors file ({cause})"))
        })?;
        let array = |(name, view): (String, TensorView<'_>)| {
            let mut values = Vec::new();
            match decode_floats(view.dtype(), view.data(), &mut values) {
                true => Ok((name, Array { shape: view.shape().to_vec(), values })),
                false => Err(failed(&format_args!("{name} holds {:?}, not floats", view.dtype()))),
            }
        };
        file.tensors().into_iter().map(array).collect::<Result<_>>().map(Self)
    }

    /// Writes a safetensors file. A file that is there stays whole until the new one is.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
        self.write(path)
            .map_err(|cause| Error::File(format!("cannot write {}: {cause}", path.display())))
    }

    fn write(&self, path: &Path) -> io::Result<()> {
        let mut views = Vec::new();
        for (name, Array { shape, values }) in &self.0 {
            let view = TensorView::new(Dtype::F32, shape.clone(), bytemuck::cast_slice(values));
            views.push((name, view.map_err(io::Error::other)?));
        }
        atomic_file::write(path, |draft| {
            safetensors::serialize_to_file(views, None, draft).map_err(io::Error::other)?;
            std::fs::File::open(draft)?.sync_all()
        })
    }

    pub(crate) fn of(parameters: Vec<(String, Parameter)>) -> Result<Self> {
        let mut state = Self::default();
        for (name, parameter) in parameters {
            if state.0.contains_key(&name) {
                return Err(Error::invalid(NAME, format!("two parameters are named {name}")));
            }
            state.insert(&name, &parameter.weights()?)?;
        }
        Ok(state)
    }

    pub(crate) fn assign(&self, parameters: &[(String, Parameter)]) -> Result<()> {
        for (name, parameter) in parameters {
            let (shape, whole) = (&self.array(name)?.shape, &parameter.placement().shape);
            if shape != whole && shape != parameter.shape() {
                return Err(Error::invalid(
                    NAME,
                    format!("{name} is {shape:?}, and the model needs {whole:?}"),
                ));
            }
        }
        if let Some(name) =
            self.names().find(|name| parameters.iter().all(|(known, _)| known != name))
        {
            return Err(Error::invalid(
                NAME,
                format!("the model has no parameter {name}; remove it"),
            ));
        }
        parameters.iter().try_for_each(|(name, parameter)| {
            let (Array { shape, values }, placement) = (self.array(name)?, parameter.placement());
            if shape == parameter.shape() {
                return parameter.load(values);
            }
            let row_len = placement.row_len();
            parameter.load(&placement.gather(|rows| {
                Ok::<_, Error>(values[rows.start * row_len..rows.end * row_len].to_vec())
            })?)
        })
    }

    /// Adds an array with one axis.
    pub(crate) fn insert_values(&mut self, name: String, values: Vec<f32>) {
        self.0.insert(name, Array { shape: vec![values.len()], values });
    }

    pub(crate) fn values(&self, name: &str) -> Result<&[f32]> {
        Ok(&self.array(name)?.values)
    }

    /// Checks that it has the names and shapes that `owner` needs, and no others.
    pub(crate) fn expect_exactly(
        &self,
        owner: &str,
        wanted: &[(String, Vec<usize>)],
    ) -> Result<()> {
        for (name, wanted) in wanted {
            let shape = &self.array(name)?.shape;
            if shape != wanted {
                let reason = format!("{name} is {shape:?}, and the {owner} needs {wanted:?}");
                return Err(Error::invalid(NAME, reason));
            }
        }
        match self.names().find(|name| wanted.iter().all(|(known, _)| known != name)) {
            Some(name) => {
                Err(Error::invalid(NAME, format!("the {owner} has no {name}; remove it")))
            }
            None => Ok(()),
        }
    }

    fn array(&self, name: &str) -> Result<&Array> {
        self.0.get(name).ok_or_else(|| Error::invalid(NAME, format!("has no {name}")))
    }
}

/// Appends the values of a safetensors file's `bytes`, which need not be aligned. It returns false
/// unless they are `f64`, `f32`, `bf16` or `f16`.
pub fn decode_floats(dtype: Dtype, bytes: &[u8], out: &mut Vec<f32>) -> bool {
    fn each<const N: usize>(bytes: &[u8], out: &mut Vec<f32>, value: impl Fn([u8; N]) -> f32) {
        out.extend(bytes.as_chunks().0.iter().map(|&chunk| value(chunk)));
    }
    match dtype {
        Dtype::F64 => each(bytes, out, |bytes| f64::from_le_bytes(bytes) as f32),
        Dtype::F32 => each(bytes, out, f32::from_le_bytes),
        Dtype::BF16 => each(bytes, out, |bytes| bf16::from_le_bytes(bytes).to_f32()),
        Dtype::F16 => each(bytes, out, |bytes| f16::from_le_bytes(bytes).to_f32()),
        _ => return false,
    }
    true
}
