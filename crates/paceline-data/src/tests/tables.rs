//! CSV and TSV, as spreadsheets, scripts and people write them.

use paceline_files::text::{Controls, TextReader};
use proptest::prelude::*;

use super::rows::{gzip, utf16, zstd};
use super::*;

const DOCUMENTS: [&str; 4] = ["plain", "a, b; c\td", "say \"hi\"\ntwice", " naïve 🦀"];
const CLEAN: &str =
    "id,text\n1,plain\n2,\"a, b; c\td\"\n3,\"say \"\"hi\"\"\ntwice\"\n4, naïve 🦀\n";

fn documents(content: &str) -> std::io::Result<Vec<String>> {
    let mut documents = Vec::new();
    csv_rows::read(TextReader::new(content.as_bytes(), Controls::Few)?, "text", &mut |text| {
        documents.push(text.to_owned());
        Ok(())
    })?;
    Ok(documents)
}

fn quoted(text: &str) -> String {
    format!("\"{}\"", text.replace('"', "\"\""))
}

#[test]
fn a_table_gives_the_same_tokens_however_it_is_stored() {
    let tabs = DOCUMENTS.map(|text| format!("{}\t7\r\n", quoted(text))).concat();
    let tabs = format!("text\tid\r\n{tabs}");
    let scratch = Scratch::new();
    for (name, content) in [
        ("clean.csv", CLEAN.into()),
        ("marked.CSV", format!("\u{feff}{CLEAN}").into()),
        ("packed.csv.gz", gzip(CLEAN.as_bytes())),
        ("packed.tsv.zst", zstd(tabs.as_bytes())),
        ("tabs.csv", tabs.clone().into()),
        ("unicode text.txt", utf16(&tabs)),
    ] {
        assert_eq!(scratch.tokenize_new(name, content).unwrap(), byte_ids(&DOCUMENTS), "{name}");
    }
}

#[test]
fn what_surrounds_the_cells_is_left_out() {
    for content in [
        "id;text\r\n1;one\r\n2;\"t,w;o\"",
        "id,text\r1,one\r\r2,\"t,w;o\"\r",
        "\n,\nid,text\n\n1,one\n,\n  \n2,\"t,w;o\"  \n,,,\n\"\",\"\"\n",
        "sep=|\nid|text\n1|one\n2|t,w;o\n",
        "\"sep=;\"\r\nid;text\r\n1;one\r\n2;\"t,w;o\"\r\n",
        "Text,\n,\nid,text\n1,one\n2,\"t,w;o\"\n",
        "\"Reviews, March\"\n# Source: shop\nid\ttext\n1\tone\n2\tt,w;o\n",
        " id , Text \n1,one\n2,\"t,w;o\"\n",
        "id, \"text\"\n1, one\n2, \"t,w;o\"\n",
        "id,text,\n1,one,\n2,\"t,w;o\"\n",
        ",text,n,n\n0,one,1,1\n1,\"t,w;o\",2,2\n",
        "TEXT,text\nno,one\nno,\"t,w;o\"\n",
        "id,text\n1,one\n\u{feff}\"text\",\"id\"\n\"t,w;o\",2\n",
        "text\none\n\nt,w;o\n",
        "Reviews\n\"\"\ntext\none\n\"\"\nt,w;o\n",
        "id,text\n1,one\nID,Text\n2,\"t,w;o\"\n",
        "Reviews\r\n\r\ntext\r\none\r\n\"t,w;o\"\r\n",
    ] {
        assert_eq!(documents(content).unwrap(), ["one", "t,w;o"], "{content:?}");
    }
    assert_eq!(documents("id,text\n1,\n2,5\" disk\n3,").unwrap(), ["", "5\" disk", ""]);
    assert_eq!(documents("id, text\n1,a\n2, b\n").unwrap(), ["a", " b"]);
    assert!(documents("\n,,\n").unwrap().is_empty());
}

#[test]
fn quotes_are_text_in_tsv_that_is_not_quoted() {
    for first in ["\"Well,\" she said", "\"never closed", "a 5\" disk"] {
        let texts = ["plain", first, "\"All of it\"", "end\""];
        let rows = texts.map(|text| format!("1\t{text}\n")).concat();
        assert_eq!(documents(&format!("id\ttext\n{rows}")).unwrap(), texts);
    }
}

#[test]
fn what_could_be_misread_is_refused_with_its_line() {
    for (content, expected) in [
        ("id,text\n1,a\n2,\"open\n3,b\n", "line 3: a cell begins with a quote that is not closed"),
        ("id,text\r1,\"open\r2,\"b\"\r", "line 2: a cell begins with a quote"),
        ("text\n\"Well,\" she said\n", "line 2: a cell begins with a quote"),
        ("id,text\n1,\"a \\\"b\\\"\"\n", "line 2: a cell begins with a quote"),
        ("id,text\n1,\"", "line 2: a cell begins with a quote"),
        ("id,text\r\n1,\"a\r\nb\"\r\n2,c, d\r\n", "line 4: 3 cells, but the header names 2"),
        ("id,text,\n1,c, d\n", "line 2: 3 cells, but the header names 2"),
        ("text,id\nbroken\nline,1\n", "line 2: 1 cell, but the header names 2"),
        ("text,id,text\na,1,b\n", "line 1: columns 1 and 3 are both named \"text\""),
        ("text\na\ntext\nb\n", "line 3: the header again"),
        ("id;body\n1;a\n", "line 1: no field \"text\"; present are [\"id\", \"body\"]"),
        ("Title\n\nid,body\n1,a\n", "line 3: no field \"text\"; present are [\"id\", \"body\"]"),
        ("id,type,body\n1,text,a\n2,image,b\n", "line 2: the first row with \"text\" in it"),
        ("word\ntext\nimage\n", "line 2: the first row with \"text\" in it"),
        (
            "id\ttext\n1\t\"a\"\n2\tsay \"b\"\n",
            "line 3: a quote is part of the text, but on line 2",
        ),
        ("id\ttext\n1\t\"I came.\n2\tI saw.\"\n", "line 2: quotes span several lines"),
        ("id\ttext\n1\t5\" disk\n2\t\"a\nb\"\n", "line 4: 1 cell, but the header names 2; quotes"),
    ] {
        let message = documents(content).expect_err(content).to_string();
        assert!(message.contains(expected), "{content:?}: {message}");
    }
}

#[test]
fn a_row_may_cross_the_end_of_a_block_anywhere() {
    let row = "1,\"é \"\"b\"\"\r\nc\",\r\n";
    for before_the_end in 0..=row.len() {
        let filler = "x".repeat((64 << 10) - before_the_end - "id,text,n\n0,,\n".len());
        let content = format!("id,text,n\n0,{filler},\n{row}{row}");
        assert!(documents(&content).unwrap() == [&filler, "é \"b\"\r\nc", "é \"b\"\r\nc"]);
        let message = documents(&(content + "ragged")).unwrap_err().to_string();
        assert!(message.starts_with("line 7:"), "{message}");
    }
}

proptest! {
    #![proptest_config(seeded(300))]

    #[test]
    fn any_cells_read_back(
        texts in prop::collection::vec("[ab,;\t\"\n\r é]{0,8}", 0..6),
        separator in "[,;\t]",
        line_end in "\n|\r\n|\r",
    ) {
        let rows = texts.iter().map(|text| format!("{line_end}1{separator}{}", quoted(text)));
        let content = format!("\"id\"{separator}\"text\"{}", rows.collect::<String>());
        prop_assert_eq!(documents(&content).unwrap(), texts);
    }

    #[test]
    fn no_table_makes_the_reader_panic(head in "(text|a\ttext|a, text)?", rest in "[a,;\t\"\n\r é\u{feff}]{0,16}") {
        if let Err(error) = documents(&(head + &rest)) {
            prop_assert!(error.to_string().starts_with("line "), "{}", error);
        }
    }
}
