//! `generate --chat` without a prompt: each line of standard input is a turn of the user.

use std::io::{self, IsTerminal};

use paceline::Device;
use paceline_train::data::Chat;
use paceline_train::trainer::{Generator, Prompter, Report};
use paceline_train::{Error, Result};

use super::note_if_cut;
use crate::output;

pub fn hold(prompter: &Prompter, device: &Device, report: Report<'_>) -> Result<()> {
    let mut generator = Generator::load(prompter, prompter.longest_conversation(), device, report)?;
    let is_typed = io::stdin().is_terminal();
    if is_typed {
        output::note("Each line is a turn. Ctrl-D ends the conversation.");
    }
    let (mut chat, mut lines) = (Chat::default(), io::stdin().lines());
    for number in 0.. {
        if is_typed {
            output::invite("\n> ");
        }
        let Some(line) = lines.next() else { break };
        let line = line.map_err(|cause| Error::input(format!("standard input: {cause}")))?;
        if line.trim().is_empty() {
            continue;
        }
        chat.push("user", &line);
        forget_what_does_not_fit(&mut chat, prompter)?;
        let write = &mut |text: &str| output::write(text);
        let answer = generator.answer(prompter.of_chat(&chat)?, number, write)?;
        output::line("")?;
        note_if_cut(&answer);
        chat.push("assistant", &answer.text);
    }
    Ok(())
}

/// Drops the oldest questions with their answers.
fn forget_what_does_not_fit(chat: &mut Chat, prompter: &Prompter) -> Result<()> {
    let (turns, most) = (chat.messages.len(), prompter.longest_conversation());
    while chat.messages.len() > 1 && prompter.tokens_of(chat)?.len() > most {
        chat.messages.drain(..2);
    }
    if chat.messages.len() < turns {
        let forgotten = turns - chat.messages.len();
        output::note(format_args!("The model has no room for the {forgotten} oldest turns."));
    }
    Ok(())
}
