//! Tokens as text, one by one, to show a user what the model is given.

use super::Tokenizer;

impl Tokenizer {
    /// The text of each of `ids`, special tokens included. A character that takes several tokens
    /// comes with the last of them. An id that has no text is spelled as its number.
    pub fn spell(&self, ids: &[u32]) -> Vec<String> {
        let number = |id: u32| format!("<{id}>");
        let Ok(library) = self.vocabulary() else {
            return ids.iter().copied().map(number).collect();
        };
        let mut stream = library.decode_stream(false);
        let text = |&id: &u32| match library.id_to_token(id).map(|_| stream.step(id)) {
            Some(Ok(text)) => text.unwrap_or_default(),
            // Bytes that are no character have changed the text before them.
            Some(Err(_)) => {
                stream = library.decode_stream(false);
                char::REPLACEMENT_CHARACTER.into()
            }
            None => number(id),
        };
        ids.iter().map(text).collect()
    }
}
