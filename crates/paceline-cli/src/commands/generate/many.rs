//! `generate --prompts`: answers the rows of a file, and prints each with its answer.

use std::path::Path;

use paceline::Device;
use paceline_train::trainer::{Answer, Generator, Prompter};
use paceline_train::{Error, Result, data};
use serde_json::Value;

use crate::reporter::Reporter;

/// The rows of a file, and the prompt of each.
pub struct Rows {
    rows: Vec<Value>,
    prompts: Vec<Vec<u32>>,
}

impl Rows {
    /// Reads them all, so that a bad row is found before any work is done.
    pub fn read(path: &Path, field: &str, prompter: &Prompter) -> Result<Self> {
        let (mut rows, mut prompts) = (Vec::new(), Vec::new());
        data::read_prompts(path, field, &mut |place, mut row| {
            let placed = |cause| Error::reading(path, format!("{place}: {cause}"));
            prompts.push(prompter.of_row(&row, field).map_err(placed)?);
            row["row"] = place.row.into();
            rows.push(row);
            Ok(())
        })?;
        if rows.is_empty() {
            return Err(Error::reading(path, "it holds no row"));
        }
        Ok(Self { rows, prompts })
    }

    pub fn answer(
        self,
        prompter: &Prompter,
        batch_size: usize,
        device: &Device,
        reporter: &Reporter,
    ) -> Result<()> {
        let longest = self.prompts.iter().map(Vec::len).max().unwrap_or(1);
        let generator = Generator::load(prompter, longest, device, &|it| reporter.report(it))?;
        let (total, mut rows) = (self.rows.len() as u64, self.rows.into_iter().zip(1..));
        generator.answer_all(self.prompts, batch_size, &mut |Answer { text, tokens, has_ended }| {
            let Some((mut row, done)) = rows.next() else { return Ok(()) };
            row["generated"] = text.into();
            row["generated_tokens"] = tokens.into();
            row["finish_reason"] = if has_ended { "stop" } else { "length" }.into();
            reporter.answered(row, done, total)
        })
    }
}
