//! Gives a model its adapters and its frozen weights, from the names that users know them by.

use std::collections::BTreeSet;
use std::sync::Arc;

use glob::Pattern;
use paceline_files::keys::{Checked, Problem, require};
use paceline_model::{LogicalTensor, TensorName};

use crate::targets::Matrix;
use crate::{FineTuning, ModelConfig};

const FREEZE: &str = "model.freeze";

impl ModelConfig {
    /// This model, trained as `fine_tuning` says. A problem names the run file's key.
    pub fn tuned(&self, fine_tuning: &FineTuning) -> Checked<Self> {
        if *fine_tuning == self.fine_tuning {
            return Ok(self.clone());
        }
        let frozen = self.matching(&fine_tuning.freeze)?;
        let mut architecture = self.architecture.untuned();
        for tensor in self.tensors() {
            if fine_tuning.lora.is_some() || frozen.contains(tensor.path()) {
                let TensorName { layer, module, .. } = tensor.place();
                architecture.tuning_mut(layer).frozen.insert(module.to_owned());
            }
        }
        if let Some(lora) = &fine_tuning.lora {
            let targeted = self.targeted(&lora.targets)?.into_iter();
            for Matrix { weight, section, .. } in
                targeted.filter(|it| !frozen.contains(it.weight.path()))
            {
                let place @ TensorName { layer, module, .. } = weight.place();
                require!(
                    lora.dropout == 0.0 || !place.is_stack(),
                    "lora.dropout",
                    "the experts' adapters cannot have dropout, here as in PEFT; set it to 0, or \
                     leave the experts out of lora.targets"
                );
                let adapter = architecture.tuning_mut(layer).adapters.entry(module.to_owned());
                let adapter = adapter.or_insert_with(|| lora.layer());
                if let Some(section) = section {
                    adapter.sections.get_or_insert_default().push(section);
                }
            }
        }
        let all = architecture.tensors().map_err(|it| Problem::new("lora", it.to_string()))?;
        require!(
            all.iter().any(|tensor| tensor.trained),
            FREEZE,
            "leaves nothing to train; {}",
            self.listing()
        );
        let (adapters, tensors): (Vec<_>, Vec<_>) =
            all.into_iter().partition(|tensor| tensor.place().is_adapter());
        let (adapters, tensors, fine_tuning) =
            (adapters.into(), tensors.into(), fine_tuning.clone());
        Ok(Self { architecture, tensors, adapters, fine_tuning, ..self.clone() })
    }

    /// The same model without adapters, and with nothing frozen.
    pub fn untuned(&self) -> Self {
        let trained = |tensor: &LogicalTensor| LogicalTensor { trained: true, ..tensor.clone() };
        Self {
            architecture: self.architecture.untuned(),
            tensors: self.tensors().iter().map(trained).collect(),
            adapters: Arc::default(),
            fine_tuning: FineTuning::default(),
            ..self.clone()
        }
    }

    /// What it was [tuned](Self::tuned) with.
    pub fn fine_tuning(&self) -> &FineTuning {
        &self.fine_tuning
    }

    /// The factors of the adapters, in the model's order.
    pub fn adapters(&self) -> &[LogicalTensor] {
        &self.adapters
    }

    /// The parameters that training changes, the adapters' included.
    pub fn trained(&self) -> impl Iterator<Item = &LogicalTensor> {
        self.tensors().iter().chain(self.adapters()).filter(|tensor| tensor.trained)
    }

    /// The number of weights that training changes.
    pub fn trained_parameters(&self) -> usize {
        self.trained().map(LogicalTensor::elements).sum()
    }

    /// The paths that `patterns` match. Each must match one at least.
    fn matching(&self, patterns: &[String]) -> Checked<BTreeSet<&str>> {
        let (mut matched, mut names_tied_head) = (BTreeSet::new(), false);
        for text in patterns {
            let pattern = Pattern::new(text)
                .map_err(|error| Problem::new(FREEZE, format!("{text:?}: {}", error.msg)))?;
            let paths = self.tensors().iter().map(LogicalTensor::path);
            let own: Vec<&str> = paths.filter(|path| pattern.matches(path)).collect();
            let is_tied_head = self.architecture.tied && pattern.matches(TensorName::HEAD);
            require!(
                !own.is_empty() || is_tied_head,
                FREEZE,
                "{text:?} matches no tensor; {}",
                self.listing()
            );
            names_tied_head |= own.is_empty();
            matched.extend(own);
        }
        require!(
            !names_tied_head || matched.contains(TensorName::EMBEDDING),
            FREEZE,
            "the head of this model is tied to its embedding, and cannot be frozen alone; \
             \"embedding\" freezes both"
        );
        Ok(matched)
    }

    /// The paths that there are, in a sentence.
    fn listing(&self) -> String {
        let mut paths = Vec::new();
        for TensorName { layer, module, .. } in self.tensors().iter().map(LogicalTensor::place) {
            let path = format!("{}{module}", layer.map_or("", |_| "blocks.N."));
            if !paths.contains(&path) {
                paths.push(path);
            }
        }
        format!(
            "the model has {}, with N from 0 to {}. A pattern matches a whole name, and * in it \
             stands for any text, as in \"blocks.0.*\"",
            paths.join(", "),
            self.architecture.layers.len() - 1
        )
    }
}
