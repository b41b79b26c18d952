use super::templates::*;
use super::*;

/// The prompt with ① at the system prompt's end, and ② and ③ around the last message.
fn marked(source: &str, chat: &Chat) -> String {
    let template = template(source);
    let mut text = template.render(chat, true).unwrap();
    let found = template.landmarks(chat, &text);
    let mut marks =
        [(found.system_end, '①'), (found.last_message_start, '②'), (found.last_message_end, '③')];
    marks.sort();
    for (offset, mark) in marks.into_iter().rev() {
        if let Some(offset) = offset {
            text.insert(offset, mark);
        }
    }
    text
}

#[test]
fn landmarks_stand_where_other_chats_edits_and_replies_part() {
    let chat = chat([system("天"), user("a"), assistant("b"), user("a")]);
    assert_eq!(
        marked(OPENS_REASONING, &chat),
        "<system>天<end><user>①a<end><assistant>b<end><user>②a<end>③<assistant><think>\n"
    );
}

#[test]
fn a_default_or_folded_system_prompt_is_shared_too() {
    assert_eq!(
        marked(PLAIN, &chat([user("a")])),
        "<system>Be kind.<end><user>①②a<end>③<assistant>"
    );
    assert_eq!(marked(FOLDING, &chat([system("S"), user("a")])), "<user>(S) ①②a<end><assistant>③");
}

#[test]
fn tools_belong_to_the_system_prompt_and_a_result_is_a_last_message() {
    let chat = chat_with_tools([user("a"), calling("1", "clock", "{}"), result("1", "noon")]);
    let text = marked(STRICT, &chat);
    assert!(text.contains("tags.\n\n①a<end>"), "{text}");
    assert!(text.ends_with("<tool_response>\n②noon\n</tool_response><end>③<assistant>"), "{text}");
}

#[test]
fn a_block_that_is_always_opened_is_no_part_of_the_last_message() {
    let source =
        "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}<assistant><think>";
    assert_eq!(marked(source, &chat([user("a")])), "<user>①②a<assistant>③<think>");
}

#[test]
fn an_agents_notes_end_where_the_users_words_begin() {
    let notes = "<note>\nx\n</note>\n<note>\ny\n</note>";
    let rest = |chat: Chat| {
        let text = template(PLAIN).render(&chat, true).unwrap();
        template(PLAIN).landmarks(&chat, &text).notes_end.map(|at| text[at..].to_owned())
    };
    let question = format!("{notes}\n\na\nb");
    assert!(rest(chat([user(&question), system("a")])).unwrap().starts_with("a\nb<end>"));
    assert_eq!(rest(chat([user(notes)])), None);
    assert_eq!(rest(chat([user(&question), assistant("b"), user("c")])), None);
}

#[test]
fn a_template_that_will_not_tell_gives_none() {
    let source = "{{ 'a' if add_generation_prompt and messages[0].content == 'a' else raise_exception('No.') }}";
    assert_eq!(marked(source, &chat([user("a")])), "a");
}
