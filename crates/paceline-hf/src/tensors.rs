//! Where each of a model's parameters lies in a Hugging Face file.

use paceline_files::{Error, Result};
use paceline_model::{LogicalTensor, TensorName};

use crate::family::Family;

/// A tensor of a Hugging Face file: some consecutive rows of a logical tensor.
pub(crate) struct StoredTensor {
    /// The name as transformers saves it.
    pub name: String,
    pub rows: usize,
    /// The shape in the file.
    pub shape: Vec<usize>,
    pub transposed: bool,
}

impl Family {
    /// The tensors of a file that make up `tensor`, in the order of its rows. A parameter that the
    /// family has no name for is an error, since it would be neither loaded nor exported.
    pub fn stored(&self, tensor: &LogicalTensor) -> Result<Vec<StoredTensor>> {
        let (names, TensorName { layer, module, ending }) = (self.names, tensor.place());
        let modules =
            names.modules.iter().find(|(ours, _)| *ours == module).map(|(_, theirs)| *theirs);
        let (modules, sections) = match modules {
            Some(modules @ [_]) => (modules, &tensor.shape[..1]),
            Some(modules) if modules.len() == tensor.sections.len() => {
                (modules, &tensor.sections[..])
            }
            _ => {
                let (family, name) = (self.model_type, &tensor.name);
                return Err(Error::failure(format!("the family {family} has no names for {name}")));
            }
        };
        let prefix = if module == TensorName::HEAD { "" } else { names.prefix };
        let block = layer.map(|layer| format!("{}.{layer}.", names.blocks)).unwrap_or_default();
        let transposed = names.transposed && layer.is_some() && tensor.shape.len() == 2;
        let section = |(module, &rows): (&&str, &usize)| {
            let mut shape = [&[rows], &tensor.shape[1..]].concat();
            if transposed {
                shape.reverse();
            }
            StoredTensor {
                name: format!("{prefix}{block}{module}.{ending}"),
                rows,
                shape,
                transposed,
            }
        };
        Ok(modules.iter().zip(sections).map(section).collect())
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
        changed.layers[3].attention.head_norm = Some(1e-6);
        let tensors = changed.tensors().unwrap();
        let unnamed: Vec<_> =
            tensors.iter().filter_map(|it| config.family.stored(it).err()).collect();
        assert_eq!((tensors.len(), unnamed.len()), (config.tensors().len() + 2, 2));
        let expected = "the family gpt2 has no names for blocks.3.attention.query_norm.weight";
        assert_eq!(unnamed[0].to_string(), expected);
    }
}
