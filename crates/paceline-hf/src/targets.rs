//! The matrices that can take an adapter, under PEFT's names for them.

use std::collections::BTreeSet;

use paceline_files::keys::{Checked, Problem, alternatives, did_you_mean, near};
use paceline_model::{LogicalTensor, TensorName};

use crate::ModelConfig;

/// The target that stands for every matrix of the blocks.
pub const ALL_TARGETS: &str = "all";
/// What PEFT calls that.
pub(crate) const ALL_LINEAR: &str = "all-linear";

/// A linear layer of a block, as transformers has it. Ours may merge several.
pub(crate) struct Matrix<'a> {
    /// Such as `model.layers.3.self_attn.q_proj`.
    pub path: String,
    /// For the experts' matrices, what their files call them. PEFT's users know those names too.
    other_paths: Vec<String>,
    /// The weight that holds it.
    pub weight: &'a LogicalTensor,
    /// Which of the weight's sections it is, unless it is the whole.
    pub section: Option<usize>,
}

impl Matrix<'_> {
    /// The modules that transformers 4 has for the first expert of a stack.
    pub fn paths_of_first_expert(&self) -> impl Iterator<Item = String> {
        self.other_paths.iter().map(|path| path.replace(".experts.", ".experts.0."))
    }

    fn is_named(&self, target: &str) -> bool {
        self.other_paths.iter().chain([&self.path]).any(|path| names(target, path))
    }
}

/// Whether PEFT takes `target`, from a list of them, to mean the module at `path`.
pub(crate) fn names(target: &str, path: &str) -> bool {
    path.strip_suffix(target).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
}

/// The last `count` parts of a module's `path`.
fn ending(path: &str, count: usize) -> &str {
    path.rmatch_indices('.').nth(count - 1).map_or(path, |(dot, _)| &path[dot + 1..])
}

impl ModelConfig {
    /// Every matrix of the blocks but the routers, in order.
    pub(crate) fn matrices(&self) -> Vec<Matrix<'_>> {
        let mut matrices = Vec::new();
        let is_adaptable =
            |it: &&LogicalTensor| it.is_matrix() && it.place().module != TensorName::ROUTER;
        for weight in self.tensors().iter().filter(is_adaptable) {
            let paths = self.family.paths(weight.place());
            let is_merged = paths.len() > 1;
            let own = paths.into_iter().enumerate().filter(|_| weight.place().layer.is_some());
            matrices.extend(own.map(|(index, path)| Matrix {
                path,
                other_paths: self.family.other_paths(weight.place()),
                weight,
                section: is_merged.then_some(index),
            }));
        }
        matrices
    }

    /// The paths of the embeddings and the head, which PEFT can adapt and Paceline cannot.
    pub(crate) fn tables(&self) -> Vec<String> {
        let names = self.tensors().iter().filter(|it| it.is_matrix()).map(|it| it.place());
        let head = TensorName { layer: None, module: TensorName::HEAD, ending: "weight" };
        let outside = names.filter(|name| name.layer.is_none()).chain([head]);
        outside.flat_map(|name| self.family.paths(name)).collect()
    }

    /// The matrices that `targets` name. Each must name one at least.
    pub(crate) fn targeted(&self, targets: &[String]) -> Checked<Vec<Matrix<'_>>> {
        let mut matrices = self.matrices();
        let means = |target: &String, matrix: &Matrix<'_>| {
            let is_all = |all: &&str| target.eq_ignore_ascii_case(all);
            matrix.is_named(target) || [ALL_TARGETS, ALL_LINEAR].iter().any(is_all)
        };
        if let Some(target) = targets.iter().find(|it| !matrices.iter().any(|m| means(it, m))) {
            return Err(self.unknown_target(target, &matrices));
        }
        matrices.retain(|matrix| targets.iter().any(|target| means(target, matrix)));
        Ok(matrices)
    }

    fn is_router(&self, target: &str) -> bool {
        let places = self.tensors().iter().map(LogicalTensor::place);
        let routers = places.filter(|place| place.module == TensorName::ROUTER);
        routers.flat_map(|place| self.family.paths(place)).any(|path| names(target, &path))
    }

    fn unknown_target(&self, target: &str, matrices: &[Matrix<'_>]) -> Problem {
        let known: BTreeSet<&str> = matrices.iter().map(|it| ending(&it.path, 1)).collect();
        let known: Vec<&str> = known.into_iter().collect();
        let fault = match self.tables().iter().any(|path| names(target, path)) {
            true => "is outside the blocks, and only their matrices take adapters".to_owned(),
            false if self.is_router(target) => "is a router, and those take no adapter".to_owned(),
            false => format!("names no matrix of this {} model", self.model_type()),
        };
        let guess =
            did_you_mean(near(target, &known)).map(|it| format!(" {it}")).unwrap_or_default();
        let known = alternatives(known);
        let message =
            format!("{target:?} {fault};{guess} use \"{ALL_TARGETS}\", or a list of {known}");
        Problem::new("lora.targets", message)
    }

    /// The shortest names that give PEFT exactly the modules at `paths`.
    pub(crate) fn shortest_targets(&self, paths: &[&str]) -> Vec<String> {
        let all = self.matrices();
        let cut = |count| paths.iter().map(|path| ending(path, count)).collect::<BTreeSet<_>>();
        let is_exact = |targets: &BTreeSet<&str>| {
            let is_named = |it: &&Matrix<'_>| targets.iter().any(|target| it.is_named(target));
            all.iter().filter(is_named).count() == paths.len()
        };
        // A short name could mean a module of the vision tower too.
        match [cut(1), cut(2)].into_iter().find(is_exact).filter(|_| !self.has_tower()) {
            Some(targets) => targets.into_iter().map(str::to_owned).collect(),
            None => paths.iter().map(|&path| path.to_owned()).collect(),
        }
    }

    /// The shortest names of the matrices that have an adapter.
    pub fn adapted_modules(&self) -> Vec<String> {
        self.adapted(|_| true)
    }

    /// The same for those that are `chosen`.
    pub(crate) fn adapted(&self, chosen: impl Fn(TensorName<'_>) -> bool) -> Vec<String> {
        let mut matrices = self.matrices();
        matrices.retain(|matrix| chosen(matrix.weight.place()));
        matrices.retain(|Matrix { weight, section, .. }| {
            self.architecture.adapter(weight.place()).is_some_and(|lora| {
                lora.sections.as_ref().zip(*section).is_none_or(|(all, own)| all.contains(&own))
            })
        });
        self.shortest_targets(&matrices.iter().map(|it| it.path.as_str()).collect::<Vec<_>>())
    }
}
