//! Where each of a model's parameters lies in a Hugging Face file.

use paceline_files::{Error, Result};
use paceline_model::{LogicalTensor, TensorName};

use crate::ModelConfig;
use crate::family::Family;

/// What PEFT puts before the path of a module.
const PEFT_PREFIX: &str = "base_model.model.";

/// A tensor of a Hugging Face file: some consecutive rows of a logical tensor.
pub(crate) struct StoredTensor {
    /// The name as transformers saves it.
    pub name: String,
    pub rows: usize,
    /// The shape in the file.
    pub shape: Vec<usize>,
    pub transposed: bool,
}

impl ModelConfig {
    /// The tensors of a model's or an adapter's file that make up `tensor`, in the order of its rows.
    pub(crate) fn stored(&self, tensor: &LogicalTensor) -> Result<Vec<StoredTensor>> {
        let place = tensor.place();
        let Some(lora) = self.architecture.adapter(place).filter(|_| place.is_adapter()) else {
            return self.family.stored(tensor);
        };
        let paths = self.family.paths(place);
        let factor = if place.ending == TensorName::LORA_A { "lora_A" } else { "lora_B" };
        let (indices, sections) = match &lora.sections {
            Some(indices) => (&indices[..], &tensor.sections[..]),
            None => (&[0][..], &tensor.shape[..1]),
        };
        let pair = |(&index, &rows): (&usize, &usize)| StoredTensor {
            name: format!("{PEFT_PREFIX}{}.{factor}.weight", paths[index]),
            rows,
            shape: vec![rows, tensor.columns()],
            transposed: false,
        };
        Ok(indices.iter().zip(sections).map(pair).collect())
    }
}

impl Family {
    /// transformers' paths of the modules that are merged in the module of `name`, such as
    /// `model.layers.3.self_attn.q_proj`.
    pub fn paths(&self, name: TensorName<'_>) -> Vec<String> {
        self.paths_after(
            [self.tower.map_or(self.names.prefix, |_| "model.language_model."), ""],
            name,
        )
    }

    /// Those paths, with other `prefixes` for the head and for all else.
    fn paths_after(
        &self,
        prefixes: [&str; 2],
        TensorName { layer, module, .. }: TensorName<'_>,
    ) -> Vec<String> {
        let (names, prefix) = (self.names, prefixes[usize::from(module == TensorName::HEAD)]);
        let block = layer.map(|layer| format!("{}.{layer}.", names.blocks)).unwrap_or_default();
        let entry = names.modules.iter().copied().flatten().find(|(ours, _)| *ours == module);
        entry
            .into_iter()
            .flat_map(|it| it.1)
            .map(|module| format!("{prefix}{block}{module}"))
            .collect()
    }

    /// The tensors of a file that make up `tensor`, in the order of its rows. A parameter that the
    /// family has no name for is an error, since it would be neither loaded nor exported.
    pub fn stored(&self, tensor: &LogicalTensor) -> Result<Vec<StoredTensor>> {
        let place @ TensorName { layer, ending, .. } = tensor.place();
        let prefixes = self.tower.map_or([self.names.prefix, ""], |tower| tower.stored_prefixes);
        let paths = self.paths_after(prefixes, place);
        let sections = match paths.len() {
            1 => &tensor.shape[..1],
            count if count == tensor.sections.len() => &tensor.sections[..],
            _ => {
                let (family, name) = (self.model_type, &tensor.name);
                return Err(Error::failure(format!("the family {family} has no names for {name}")));
            }
        };
        let transposed = self.names.transposed && layer.is_some() && tensor.shape.len() == 2;
        let section = |(path, &rows): (&String, &usize)| {
            let mut shape = [&[rows], &tensor.shape[1..]].concat();
            if transposed {
                shape.reverse();
            }
            // PyTorch's convolution has an axis for the inputs of each channel, which is only itself.
            if place.module == TensorName::CONVOLUTION {
                shape.insert(1, 1);
            }
            StoredTensor { name: format!("{path}.{ending}"), rows, shape, transposed }
        };
        Ok(paths.iter().zip(sections).map(section).collect())
    }
}

/// `[rows, columns]` to `[columns, rows]`.
pub(crate) fn transpose(values: &[f32], columns: usize) -> Vec<f32> {
    let column = |index| values.iter().skip(index).step_by(columns).copied();
    (0..columns).flat_map(column).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use crate::ModelConfig;

    #[test]
    fn a_parameter_that_the_family_cannot_name_is_an_error() {
        let config =
            ModelConfig::from_json(json!({"model_type": "gpt2"}).as_object().unwrap()).unwrap();
        let mut changed = config.architecture().clone();
        changed.attentions_mut().nth(3).unwrap().head_norm = Some(1e-6);
        let tensors = changed.tensors().unwrap();
        let unnamed: Vec<_> =
            tensors.iter().filter_map(|it| config.family.stored(it).err()).collect();
        assert_eq!((tensors.len(), unnamed.len()), (config.tensors().len() + 2, 2));
        let expected = "the family gpt2 has no names for blocks.3.attention.query_norm.weight";
        assert_eq!(unnamed[0].to_string(), expected);
    }
}
