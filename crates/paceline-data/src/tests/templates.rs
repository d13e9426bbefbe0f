//! Chat templates: their text, the answers in it, and their limits. All are written for these tests.

use std::path::Path;

use super::*;
use crate::chat::conversation::{is_answer, messages_in};

/// Turns between tags, with calls as JSON.
pub(super) const PLAIN: &str = "\
{% for m in messages %}<{{ m.role }}>{{ m.content }}\
{% for call in m.tool_calls %}<call>{{ call.function | tojson }}</call>{% endfor %}<end>{{ '\n' }}\
{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}";

fn template(source: &str) -> Result<ChatTemplate> {
    let path = Scratch::new();
    ChatTemplate::from_file(&path.write("mine.jinja", source), &path.tokenizer)
}

fn chat(messages: Value) -> Chat {
    Chat { messages: messages_in("messages", &messages).unwrap(), ..Chat::default() }
}

/// A user and the assistant in turns.
fn dialogue(texts: &[&str]) -> Chat {
    let mut chat = Chat::default();
    texts
        .iter()
        .zip(["user", "assistant"].iter().cycle())
        .for_each(|(it, role)| chat.push(role, it));
    chat
}

/// The text of `chat`, with the answers of the `wanted` messages in « and ».
fn shown_for(source: &str, chat: &Chat, wanted: &[usize]) -> Result<String> {
    let mut rendered = template(source)?.render(chat, wanted).map_err(Error::input)?;
    for answer in rendered.answers.iter().rev() {
        rendered.text.insert(answer.end, '»');
        rendered.text.insert(answer.start, '«');
    }
    Ok(rendered.text)
}

fn shown(source: &str, chat: &Chat) -> Result<String> {
    let answers = (0..chat.messages.len()).filter(|&index| is_answer(&chat.messages[index]));
    shown_for(source, chat, &answers.collect::<Vec<_>>())
}

fn printed(source: &str, value: Value) -> Result<String> {
    let mut chat = dialogue(&["q"]);
    chat.variables.insert("x".into(), value);
    template(source)?.prompt(&chat)
}

#[test]
fn an_answer_is_its_content_and_its_end_whatever_the_words() {
    let texts = ["<assistant>ok", "ok", "ok", " <end> \u{fdd0}2\u{fdd0} é\n", "", "", "bye"];
    assert_eq!(
        shown(PLAIN, &dialogue(&texts)).unwrap(),
        "<user><assistant>ok<end>\n<assistant>«ok<end>»\n<user>ok<end>\n\
         <assistant>« <end> \u{fdd0}2\u{fdd0} é\n<end>»\n<user><end>\n<assistant>«<end>»\n<user>bye<end>\n"
    );
    let odd = chat(json!([
        {"role": "assistant", "content": "a"}, {"role": "assistant", "content": "b"},
    ]));
    assert_eq!(shown(PLAIN, &odd).unwrap(), "<assistant>«a<end>»\n<assistant>«b<end>»\n");
}

#[test]
fn calls_are_answers_and_their_results_are_not() {
    let chat = chat(json!([
        {"role": "user", "content": "q"},
        {"role": "assistant", "tool_calls": [{"name": "f", "arguments": "{\"a\":\"é\"}"}]},
        {"role": "tool", "content": "r"},
        {"role": "assistant", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]},
    ]));
    assert_eq!(
        shown(PLAIN, &chat).unwrap(),
        "<user>q<end>\n<assistant>«<call>{\"name\": \"f\", \"arguments\": {\"a\": \"é\"}}</call><end>»\n\
         <tool>r<end>\n<assistant>«ab<end>»\n"
    );
}

#[test]
fn answers_are_found_where_a_shorter_chat_is_no_beginning_of_the_whole() {
    let turns =
        |body: &str, end: &str| format!("{{% for m in messages %}}{body}{{% endfor %}}{end}");
    let prompt = "{% if add_generation_prompt %}<assistant>{% endif %}";
    for (source, expected) in [
        // Only the last turn keeps its reasoning, which the generation prompt opens.
        (
            turns(
                "<{{ m.role }}>{% if loop.last and m.role == 'assistant' %}<think> hm</think>{% endif %}{{ m.content }}<end>",
                "{% if add_generation_prompt %}<assistant><think> {% endif %}",
            ),
            "<user>q<end><assistant>«<b><end>»<user>r<end><assistant><think> «hm</think>c<end>»",
        ),
        // Empty reasoning, and a tag that belongs to the question.
        (
            turns(
                "<{{ m.role }}>{{ '<think>\n\n</think>' if m.role != 'user' }}{{ m.content }}<end>",
                "{{ '<assistant><think>\n' if add_generation_prompt }}",
            ),
            "<user>q<end><assistant><think>\n\n«</think><b><end>»<user>r<end><assistant><think>\n\n«</think>c<end>»",
        ),
        (
            turns(
                "{% if m.role == 'user' %}<user>{{ m.content }}\
                 {{ '<bot><think>' if loop.last and add_generation_prompt else '<bot></think>' }}\
                 {% else %}{{ m.content }}<end>{% endif %}",
                "",
            ),
            "<user>q<bot></think>«<b><end>»<user>r<bot></think>«c<end>»",
        ),
        (
            turns(
                "{% if m.role == 'user' %}<user>{{ m.content }}\
                 {% if loop.last %}{{ '<bot><think>' if add_generation_prompt }}\
                 {% elif loop.nextitem.role in ['assistant', 'latest_reminder'] %}<bot></think>{% endif %}\
                 {% else %}{{ m.content }}<end>{% endif %}",
                "",
            ),
            "<user>q<bot></think>«<b><end>»<user>r<bot></think>«c<end>»",
        ),
        // The generation prompt allows no reasoning.
        (
            turns(
                "<{{ m.role }}>{{ '<think>hm</think> ' if m.role != 'user' }}{{ m.content }}<end>",
                "{{ '<assistant><think></think> ' if add_generation_prompt }}",
            ),
            "<user>q<end><assistant><think>hm</think> «<b><end>»<user>r<end><assistant><think>hm</think> «c<end>»",
        ),
        // A note moves to the last question, and there is no generation prompt.
        (
            turns(
                "{% if m.role == 'user' %}[Q]{{ 'note ' if loop.revindex < 3 }}{{ m.content }}[/Q]{% else %} {{ m.content }}{{ eos_token }}{% endif %}",
                "",
            ),
            "[Q]q[/Q]« <b><|endoftext|>»[Q]note r[/Q]« c<|endoftext|>»",
        ),
        // The last answer ends with another tag.
        (
            turns(
                "<{{ m.role }}>{{ m.content }}{{ '<done>' if loop.last and m.role != 'user' else '<end>' }}",
                prompt,
            ),
            "<user>q<end><assistant>«<b><end>»<user>r<end><assistant>«c<done>»",
        ),
        // The EOS follows the whole chat.
        (
            turns(
                "<{{ m.role }}>{{ m.content }}<end> ",
                "{{ '<assistant>' if add_generation_prompt else eos_token }}",
            ),
            "<user>q<end> <assistant>«<b><end>» <user>r<end> <assistant>«c<end> <|endoftext|>»",
        ),
        // The generation prompt always follows, or never.
        (
            turns("<{{ m.role }}>{{ m.content }}<end>", "<assistant>"),
            "<user>q<end><assistant>«<b><end>»<user>r<end><assistant>«c<end>»<assistant>",
        ),
        (
            turns("{{ m.role }}: {{ m.content | upper }}<end>", ""),
            "user: Q<end>assistant: «<B><end>»user: R<end>assistant: «C<end>»",
        ),
        // Only the next header ends a turn.
        (
            turns("<{{ m.role }}>{{ m.content }}", prompt),
            "<user>q<assistant>«<b><user>»r<assistant>«c»",
        ),
    ] {
        assert_eq!(shown(&source, &dialogue(&["q", "<b>", "r", "c"])).unwrap(), expected);
    }
}

#[test]
fn generation_blocks_say_what_the_answers_are() {
    let source = "{% for m in messages %}\n  {% if m.role == 'user' %}\n{{ m.content }}?\n  {% else %}\n\
        {% generation %}{{ loop.index }}{% endgeneration %}:\
        {%- generation -%} {{ m.content }} {%- endgeneration %}.\n  {% endif %}\n{% endfor %}\
        {# {% generation %} #}{{ '{% generation %}' }}";
    let chat = dialogue(&["q", "a", "r", "b"]);
    assert_eq!(shown(source, &chat).unwrap(), "q?\n«2»:«a».\nr?\n«4»:«b».\n{% generation %}");
    assert_eq!(shown_for(source, &chat, &[3]).unwrap(), "q?\n2:a.\nr?\n«4»:«b».\n{% generation %}");
    let counted =
        "{% set text %}{% generation %}a{% endgeneration %}{% endset %}{{ text | length }}";
    assert_refused(shown(counted, &chat), "alters the text of a generation block");
}

#[test]
fn answers_that_cannot_be_found_are_refused() {
    for source in [
        "a fixed text",
        "{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}",
        "{% for m in messages | reverse %}<{{ m.role }}>{{ m.content }}<end>{% endfor %}",
        "{% for m in messages %}<{{ m.role }}>{{ m.content | length }}<end>{% endfor %}",
        "{% for m in messages[-3:] %}<{{ m.role }}>{{ m.content }}<end>{% endfor %}",
        "{% for m in messages | sort(attribute='role', reverse=true) %}<{{ m.role }}>{{ m.content }}<end>{% endfor %}",
    ] {
        let chat = dialogue(&["q", "a", "r", "b", "s", "c"]);
        assert_refused(shown(source, &chat), "the answers cannot be found");
    }
    let parts = "{% for m in messages %}<{{ m.role }}>{% for p in m.content %}{{ p.text }}{% endfor %}<end>{% endfor %}";
    assert_refused(shown(parts, &dialogue(&["q", "a"])), "wants each content as a list");
    let listed =
        chat(json!([{"role": "user", "content": ["q"]}, {"role": "assistant", "content": ["a"]}]));
    assert_eq!(shown(parts, &listed).unwrap(), "<user>q<end><assistant>«a<end>»");
}

/// The expected texts are those of Python 3.11 with Jinja 3.1.
#[test]
fn values_are_written_as_python_writes_them() {
    let value =
        json!({"z": [1e-7, 1e16, 2.0, 0.0001], "a": "<é'\u{a0}🦀>", "n": null, "t": true, "e": {}});
    for (source, expected) in [
        (
            "{{ x | tojson }}",
            "{\"z\": [1e-07, 1e+16, 2.0, 0.0001], \"a\": \"<é'\u{a0}🦀>\", \"n\": null, \"t\": true, \"e\": {}}",
        ),
        (
            "{{ x }}",
            r#"{'z': [1e-07, 1e+16, 2.0, 0.0001], 'a': "<é'\xa0🦀>", 'n': None, 't': True, 'e': {}}"#,
        ),
        ("{{ x.a | tojson(ensure_ascii=true) }}", r#""<\u00e9'\u00a0\ud83e\udd80>""#),
        ("{{ {'b': [1], 'a': []} | tojson(indent=1) }}", "{\n \"b\": [\n  1\n ],\n \"a\": []\n}"),
        (
            "{{ {'b': 1, 'a': 2} | tojson(sort_keys=true, separators=(',', ':')) }}",
            r#"{"a":2,"b":1}"#,
        ),
        ("{{ x.z[0] ~ '' }} {{ x.z[0] is number }}", "1e-07 True"),
        ("{{ x.a is sequence }} {{ x is sequence }} {{ x.n is iterable }}", "True True False"),
        ("[{{ '\x1c a\x1f' | trim }}{{ '\x1c a'.strip() }}{{ 'xax' | trim('x') }}]", "[aaa]"),
        ("a\r\n  {% if tools is none %}\r\nb\r\n  {% endif %}\r\nc\r\n", "a\nb\nc"),
    ] {
        assert_eq!(printed(source, value.clone()).unwrap(), expected, "{source}");
    }
}

#[test]
fn macros_and_generation_blocks_see_every_outer_variable() {
    let body = "{{ a[1:] }}{% set ns.b = 2 %}{% set c = c + 1 %}{{ c }}";
    let outer = "{% set a = 'xy' %}{% set ns = namespace(b=1) %}{% set c = 4 %}";
    for block in [
        format!("{{% macro m() -%}} {body} {{%- endmacro %}}{{{{ m() }}}}"),
        format!("{{% generation %}}\n{body}{{% endgeneration %}}"),
    ] {
        let source = format!("{outer}{block}{{{{ ns.b }}}}{{{{ c }}}}");
        assert_eq!(printed(&source, Value::Null).unwrap(), "y524", "{block}");
    }
}

#[test]
fn a_template_runs_under_limits_and_reads_no_file() {
    let looped = |body: &str| {
        format!(
            "{{% set ns = namespace(a='ab', b=[1]) %}}{{% for i in range(100000) %}}{body}{{% endfor %}}"
        )
    };
    for (source, expected) in [
        (
            looped("{% for j in range(100000) %}{% set c = ns.a * 100000 %}{% endfor %}"),
            "limit of 10000000 steps",
        ),
        (looped("{% set ns.a = ns.a ~ ns.a %}"), "limit of 10000000 steps"),
        (looped("{{ ns.a * 10000 }}"), "limit of 32 MiB"),
        (looped("{% set ns.b = [ns.b] %}"), "nested deeper"),
        ("{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}".into(), "recursion limit"),
        ("{% include 'mine.jinja' %}".into(), "may read none"),
        (
            "\n{{ raise_exception('No system turns.') }}".into(),
            "fails: No system turns (its line 2)",
        ),
        ("{% for m in messages %}".into(), "mine.jinja: the chat template is not valid"),
        ("{{ strftime_now('%Q') }}".into(), "no format of time"),
    ] {
        assert_refused(printed(&source, Value::Null), expected);
    }
}

#[test]
fn the_end_of_a_turn_is_the_last_tag_of_an_answer() {
    let ended = template(&PLAIN.replace("<end>", "</text>{{ eos_token }}")).unwrap();
    assert_eq!(ended.end_of_turn(), Some(256));
    let plain = template(PLAIN).unwrap();
    assert_eq!((plain.end_of_turn(), plain.end_of_turn_text()), (None, Some("<end>")));
    let row =
        json!({"conversations": [{"from": "human", "value": "q"}, {"from": "gpt", "value": "a"}]});
    for row in
        [row, json!({"prompt": "q"}), json!({"instruction": "q", "input": "", "output": "a"})]
    {
        let prompt = plain.prompt(&Chat::from_prompt_row(&row).unwrap()).unwrap();
        assert_eq!(prompt, "<user>q<end>\n<assistant>");
    }
}

/// The tokenizer of bytes in `folder`, with more keys in its `tokenizer_config.json`.
fn tokenizer_with(folder: &Path, keys: Value) -> Tokenizer {
    Tokenizer::bytes().save(folder).unwrap();
    fs::write(folder.join("tokenizer_config.json"), keys.to_string()).unwrap();
    Tokenizer::open(folder).unwrap()
}

#[test]
fn templates_are_found_where_transformers_finds_them_and_go_into_exports() {
    let scratch = Scratch::new();
    let folder = scratch.folder.path();
    let prompts = |tokenizer: &Tokenizer| {
        let template = ChatTemplate::of(tokenizer).unwrap();
        let chats = [None, Some(vec![json!({})])].map(|tools| Chat { tools, ..dialogue(&["q"]) });
        chats.map(|chat| template.prompt(&chat).unwrap())
    };
    assert_refused(ChatTemplate::of(&scratch.tokenizer), "has no chat template; name a Jinja file");
    let one = json!({"chat_template": "{{ pad_token }}", "pad_token": {"content": "<pad>"}});
    assert_eq!(prompts(&tokenizer_with(folder, one)), ["<pad>", "<pad>"]);
    let named = |name| json!({"name": name, "template": name});
    let only_tools = tokenizer_with(folder, json!({"chat_template": [named("tool_use")]}));
    assert_refused(ChatTemplate::of(&only_tools), "[\"tool_use\"] is its default");
    let two = json!({"chat_template": [named("tool_use"), named("default")]});
    assert_eq!(prompts(&tokenizer_with(folder, two.clone())), ["default", "tool_use"]);
    scratch.write("chat_template.jinja", "file");
    scratch.write("additional_chat_templates/tool_use.jinja", "tools");
    let mut tokenizer = tokenizer_with(folder, two);
    assert_eq!(prompts(&tokenizer), ["file", "tools"]);
    tokenizer.set_chat_template(&scratch.write("other/mine.jinja", "\u{feff}mine")).unwrap();
    tokenizer.save(&scratch.path("export")).unwrap();
    assert_eq!(prompts(&Tokenizer::open(&scratch.path("export")).unwrap()), ["mine", "mine"]);
    let stored = Tokenizer::stored(folder, tokenizer.files(), Rules::CURRENT).unwrap().unwrap();
    assert_eq!(prompts(&stored), ["mine", "mine"]);
}

#[test]
fn a_resumed_run_keeps_the_date_that_it_began_with() {
    let scratch = Scratch::new();
    let source = "{{ strftime_now('%d %b %Y') }}";
    let keys = json!({"chat_template": source, "chat_template_date": "2001-02-03"});
    let stored = tokenizer_with(&scratch.path("stored"), keys.clone());
    let told = |checkpoint: Option<&Tokenizer>| {
        let mut tokenizer = tokenizer_with(&scratch.path("base"), keys.clone());
        tokenizer.pin_template_date(checkpoint);
        let template = ChatTemplate::as_of(&tokenizer, tokenizer.template_time()).unwrap();
        template.prompt(&dialogue(&["q"])).unwrap()
    };
    assert_eq!(told(Some(&stored)), "03 Feb 2001");
    assert_ne!(told(None), "03 Feb 2001", "a new run is told today's");
}
