//! `generate --prompts`: answers the rows of a file, and prints each with its answer.

use std::path::Path;

use paceline::Device;
use paceline_train::trainer::{Answer, Generator, Prompter};
use paceline_train::{Result, data};
use serde_json::{Value, json};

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
        data::each_row(path, &mut |row| {
            prompts.push(prompter.of_row(&row, field)?);
            rows.push(if row.is_object() { row } else { json!({ field: row }) });
            Ok(())
        })?;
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
