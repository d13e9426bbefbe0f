//! Where each of a model's parameters lies in a Hugging Face file.

use paceline_files::{Error, Result};
use paceline_model::{LogicalTensor, TensorName};

use crate::ModelConfig;
use crate::family::{Family, Modules};

/// What PEFT puts before the path of a module.
const PEFT_PREFIX: &str = "base_model.model.";

/// A tensor of a Hugging Face file: some consecutive rows of a logical tensor.
pub(crate) struct StoredTensor {
    /// The name as transformers saves it.
    pub name: String,
    pub rows: usize,
    /// The shape in the file.
    pub shape: Vec<usize>,
    /// If the file has its transpose: the columns of the matrix that was transposed.
    pub transposed: Option<usize>,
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
        if place.is_stack() {
            return Ok(vec![self.stacked_factor(tensor, &paths[0], factor)]);
        }
        let (indices, sections) = match &lora.sections {
            Some(indices) => (&indices[..], &tensor.sections[..]),
            None => (&[0][..], &tensor.shape[..1]),
        };
        let pair = |(&index, &rows): (&usize, &usize)| StoredTensor {
            name: format!("{PEFT_PREFIX}{}.{factor}.weight", paths[index]),
            rows,
            shape: vec![rows, tensor.columns()],
            transposed: None,
        };
        Ok(indices.iter().zip(sections).map(pair).collect())
    }

    /// PEFT wraps the experts' module once for each parameter that it adapts, the first innermost.
    /// It keeps all experts' `B` as `[outputs, rank * experts]`, with the expert as the last index.
    fn stacked_factor(&self, tensor: &LogicalTensor, path: &str, factor: &str) -> StoredTensor {
        let (place, [first, second]) = (tensor.place(), TensorName::STACKS);
        let is_wrapped = place.module == first
            && self.architecture.adapter(TensorName { module: second, ..place }).is_some();
        let (module, rows) = (path.rsplit_once('.').map_or(path, |it| it.0), tensor.shape[0]);
        let inner = if is_wrapped { ".base_layer" } else { "" };
        let name = format!("{PEFT_PREFIX}{module}{inner}.{factor}.weight");
        if place.ending == TensorName::LORA_A {
            return StoredTensor { name, rows, shape: tensor.shape.clone(), transposed: None };
        }
        let shape = vec![rows / tensor.experts, tensor.columns() * tensor.experts];
        StoredTensor { name, rows, shape, transposed: Some(tensor.elements() / tensor.experts) }
    }
}

impl Family {
    /// transformers' paths of the modules that are merged in the module of `name`, such as
    /// `model.layers.3.self_attn.q_proj`.
    pub fn paths(&self, name: TensorName<'_>) -> Vec<String> {
        let tables = if name.is_stack() { &[self.names.stacked] } else { self.names.modules };
        self.paths_in(tables, self.loaded_prefixes(), name)
    }

    /// For a stack of the experts' matrices, the paths that the files have for it, without the
    /// experts' numbers.
    pub fn other_paths(&self, name: TensorName<'_>) -> Vec<String> {
        let paths = self.paths_in(self.names.modules, self.loaded_prefixes(), name).into_iter();
        paths.filter(|_| name.is_stack()).map(|path| path.replace(".*", "")).collect()
    }

    /// The modules that its files have as one tensor.
    pub fn whole_modules(&self) -> Vec<&'static str> {
        let is_whole = |&module: &&str| {
            let name = TensorName { layer: None, module, ending: "" };
            self.paths_in(self.names.modules, ["", ""], name).len() == 1
        };
        self.names.modules.iter().copied().flatten().map(|it| it.0).filter(is_whole).collect()
    }

    fn loaded_prefixes(&self) -> [&str; 2] {
        [self.tower.map_or(self.names.prefix, |_| "model.language_model."), ""]
    }

    fn stored_prefixes(&self) -> [&str; 2] {
        self.tower.map_or([self.names.prefix, ""], |tower| tower.stored_prefixes)
    }

    /// The paths that `tables` give, with `prefixes` for the head and for all else.
    fn paths_in(
        &self,
        tables: &[Modules],
        prefixes: [&str; 2],
        TensorName { layer, module, .. }: TensorName<'_>,
    ) -> Vec<String> {
        let (names, prefix) = (self.names, prefixes[usize::from(module == TensorName::HEAD)]);
        let block = layer.map(|layer| format!("{}.{layer}.", names.blocks)).unwrap_or_default();
        let entry = tables.iter().copied().flatten().find(|(ours, _)| *ours == module);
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
        let mut paths = self.paths_in(self.names.modules, self.stored_prefixes(), place);
        if place.is_stack() && paths.iter().any(|path| path.contains('*')) {
            let of_expert =
                |expert: usize| paths.iter().map(move |it| it.replace('*', &expert.to_string()));
            paths = (0..tensor.experts).flat_map(of_expert).collect();
        } else if let (true, [path]) = (place.is_stack(), &paths[..]) {
            return Ok(vec![in_one_piece(tensor, format!("{path}.{ending}"))]);
        }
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
            let transposed = transposed.then(|| tensor.columns());
            StoredTensor { name: format!("{path}.{ending}"), rows, shape, transposed }
        };
        Ok(paths.iter().zip(sections).map(section).collect())
    }

    /// A router's or the experts' weight, where a file has it as transformers 5 holds it.
    pub fn stored_stacked(&self, tensor: &LogicalTensor) -> Option<StoredTensor> {
        let place = Some(tensor.place()).filter(|place| !place.is_adapter())?;
        let path = self.paths_in(&[self.names.stacked], self.stored_prefixes(), place).pop()?;
        Some(in_one_piece(tensor, if place.is_stack() { path } else { format!("{path}.weight") }))
    }
}

/// All of `tensor`, with a first axis for any experts.
fn in_one_piece(tensor: &LogicalTensor, name: String) -> StoredTensor {
    let (rows, experts) = (tensor.shape[0], tensor.place().is_stack().then_some(tensor.experts));
    let shape = experts.into_iter().chain([rows / tensor.experts, tensor.columns()]).collect();
    StoredTensor { name, rows, shape, transposed: None }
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
