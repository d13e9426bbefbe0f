//! Changes a template's source where minijinja would not run it as transformers' Jinja does.
//!
//! Nothing is added outside a tag and no line is added, so white space and line numbers stay.

use std::collections::BTreeSet;
use std::ops::Range;

use minijinja::Error;
use minijinja::machinery::{Token, tokenize};
use minijinja::syntax::SyntaxConfig;

/// The function that a `generation` block becomes a call of, as in transformers.
pub(super) const GENERATION: &str = "__generation";
/// The function that checks each value put into a namespace. Only there can a loop nest a value
/// ever deeper, until to free it overflows the stack.
pub(super) const SHALLOW: &str = "__shallow";

/// Names that are no variables, or that mean something of their own in a macro.
const RESERVED: [&str; 9] = ["if", "else", "and", "or", "not", "in", "is", "caller", "self"];

/// The source to compile, and whether it has `generation` blocks.
pub(super) fn rewritten(source: &str, syntax: &SyntaxConfig) -> Result<(String, bool), Error> {
    let tokens = tokenize(source, false, syntax.clone()).map(|token| {
        token.map(|(token, span)| (token, span.start_offset as usize..span.end_offset as usize))
    });
    let tokens = tokens.collect::<Result<Vec<_>, _>>()?;
    let (mut edits, mut has_blocks) = (Vec::<(Range<usize>, String)>::new(), false);
    // For each macro or call block that is open: the end of its tag's words, and the names in it.
    let mut bodies: Vec<(usize, BTreeSet<&str>)> = Vec::new();
    for (index, pair) in tokens.windows(2).enumerate() {
        let [(before, _), (Token::Ident(name), span)] = pair else { continue };
        let tag = &tokens[index + 1..];
        let words = || tag.iter().take_while(|(token, _)| !matches!(token, Token::BlockEnd));
        let end = || words().last().map_or(span.end, |(_, last)| last.end);
        match (before, *name) {
            (Token::BlockStart, "macro" | "call" | "generation") => {
                bodies.push((end(), BTreeSet::new()));
                if *name == "generation" {
                    edits.push((span.clone(), format!("call {GENERATION}()")));
                    has_blocks = true;
                }
            }
            (Token::BlockStart, "endmacro" | "endcall" | "endgeneration") => {
                if *name == "endgeneration" {
                    edits.push((span.clone(), "endcall".to_owned()));
                }
                edits.extend(bodies.pop().map(|(end, names)| (end..end, mention(names))));
            }
            (Token::BlockStart, "set") => {
                if let [_, _, (Token::Dot, _), _, (Token::Assign, assign), ..] = tag {
                    edits.push((assign.end..assign.end, format!(" {SHALLOW}((")));
                    edits.push((end()..end(), "))".to_owned()));
                }
            }
            (Token::BlockStart | Token::Dot | Token::Pipe, _) => {}
            _ if RESERVED.contains(name) => {}
            _ => bodies.iter_mut().for_each(|(_, names)| names.extend([*name])),
        }
    }
    edits.sort_by_key(|(range, _)| range.start);
    let (mut text, mut copied) = (String::new(), 0);
    for (range, replacement) in edits {
        text.push_str(&source[copied..range.start.max(copied)]);
        text.push_str(&replacement);
        copied = range.end.max(copied);
    }
    Ok((text + &source[copied..], has_blocks))
}

/// What ends a macro's tag, and names its variables in a branch that is never taken.
///
/// minijinja lets a macro see only the outer variables that it finds in its body. It overlooks one
/// that is only sliced or assigned to, which would then silently be undefined.
fn mention(names: BTreeSet<&str>) -> String {
    let names = Vec::from_iter(names).join(", ");
    format!(" %}}{{% if false %}}{{{{ [{names}] }}}}{{% endif ")
}
