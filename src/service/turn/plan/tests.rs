use super::*;
use crate::domain::{Chat, SessionId, Tenant};
use crate::service::reuse::test_state;
use crate::service::{Caching, ResponseOptions};

fn state_of(model: &str, is_chat: bool) -> Arc<State> {
    let mut body = test_state(vec![1], Vec::new(), &[]);
    body.fingerprint.layout = model.into();
    body.transcript.chat = is_chat.then(Chat::default);
    Arc::new(State::new(body, None))
}

/// Plans the request that `words` describe, and tells the plan in words.
fn planned(words: &str) -> Result<String> {
    let is = |word| words.split(' ').any(|it| it == word);
    let fails = |word, kind: ErrorKind| if is(word) { Err(kind.because("")) } else { Ok(()) };
    let (served, state) = (
        state_of("ours", is("chat")),
        state_of(if is("stale") { "other" } else { "ours" }, is("chat")),
    );
    let (id, input) = ("c".parse::<ConversationId>().unwrap(), Input::Chat(Chat::default()));
    let max_tokens = is("max_tokens=0").then_some(0);
    let output = Output { embedding: is("embed"), max_tokens, ..Output::default() };
    let turn = TurnOptions {
        conversation: (is("new") || is("known")).then(|| id.clone()),
        history: is("append").then_some(History::Append).or(is("full").then_some(History::Full)),
        if_state: is("if_state").then_some(served.id),
        may_read_stored: !is("keyless"),
        rebuild: is("rebuild").then_some(true),
        response: is("response")
            .then(|| ResponseOptions { opens_conversation: true, ..Default::default() }),
        selector: None,
        follows: Default::default(),
    };
    let reuse = if is("reuse=off") { ReusePolicy::Off } else { ReusePolicy::Auto };
    let caching = Caching {
        salt: None,
        session: is("session").then(|| SessionId::of("s")),
        reuse,
        store_nothing: is("store=false"),
    };
    let facts = Facts {
        fingerprint: &served.fingerprint,
        default_sampling: Default::default(),
        single_user: is("single_user"),
        unstored_state: words.rsplit(' ').next().unwrap().parse().unwrap_or(UnstoredState::Ram),
        rebuild_by_default: false,
        has_store: !is("storeless"),
        head: is("known").then(|| state.clone()),
        head_confirmed: fails("outage", ErrorKind::Unavailable),
        head_is_latest: fails("unrecorded", ErrorKind::Conflict),
        is_open: is("open"),
        branch: Ok(is("branch").then(|| served.clone())),
        chosen: Ok(is("chosen").then(|| served.clone())),
        staged: is("staged"),
        previous: fails("expired", ErrorKind::NotFound)
            .map(|()| is("previous").then_some(state.clone())),
        guess: Ok(History::Append),
    };
    let (tenant, rebuild) = (Tenant::default(), turn.rebuild);
    let request = match words.split(' ').next() {
        Some("continue") => Request::Continue { id, state, input, output: output.into(), rebuild },
        Some("repair") => Request::Repair(id, state),
        Some("rewrite") => Request::Rewrite(id, Vec::new()),
        Some("load") => Request::Load(id, state),
        Some("recompute") => Request::Recompute(turn.conversation, state),
        _ => Request::Generate(
            GenerateRequest { tenant, rid: None, input, output, turn, caching, key: None }.into(),
        ),
    };
    let TurnPlan { prompt, base, work, commit, settings, .. } = plan(request, facts)?;
    let guard = match &commit {
        Commit::Turn(next) if next.advances_from.is_some() => "+same_branch",
        Commit::Turn(next) | Commit::Response(Some(next), _) => {
            ["+any_head", "+same_head"][usize::from(next.builds_on_head)]
        }
        _ => "",
    };
    let [prompt, base, commit]: [&str; 3] = [prompt.into(), base.into(), commit.into()];
    Ok(format!("{prompt} {base} {work:?} {commit}{guard} {:?}", settings.history))
}

#[test]
fn every_kind_of_request_has_its_plan_or_its_refusal() {
    for (request, expected) in [
        ("anonymous", "Whole Search Generate Cache Full"),
        ("anonymous max_tokens=0", "Whole Search Ingest Cache Full"),
        ("anonymous embed", "Whole Search Embed Cache Full"),
        ("anonymous reuse=off", "Whole Cold Generate Cache Full"),
        ("new", "Whole Search Generate Turn+any_head Full"),
        ("known outage", "Whole Search Generate Turn+any_head Full"),
        ("known store=false", "Whole Search Generate Nothing Full"),
        ("anonymous store=false session", "Whole Search Generate Volatile Full"),
        ("known store=false session", "Whole Search Generate Nothing Full"),
        ("response previous store=false session", "Whole Search Generate Nothing Append"),
        ("response store=false session disk", "Whole Search Generate Cache Full"),
        ("anonymous store=false session none", "Whole Search Generate Nothing Full"),
        ("known session none", "Whole Search Generate Turn+any_head Full"),
        ("rewrite known chat", "Whole Search Ingest Turn+same_head Append"),
        ("known if_state", "Whole Search Generate Turn+same_head Full"),
        ("known append", "After Named Generate Turn+same_head Append"),
        ("known append stale rebuild", "After Cold Generate Turn+same_head Append"),
        ("known staged keyless", "After Named Generate Turn+same_head Append"),
        ("known staged full", "Whole Search Generate Turn+any_head Full"),
        ("known single_user", "After Named Generate Turn+same_head Append"),
        ("known single_user keyless", "Whole Search Generate Turn+any_head Full"),
        ("response", "Whole Search Generate Response Full"),
        ("response previous", "Whole Search Generate Response Append"),
        ("response known staged", "Whole Search Generate Response+any_head Full"),
        ("load", "After Exactly Load Head Full"),
        ("recompute known stale", "Again Cold Ingest Head Full"),
        ("continue", "After Named Generate Head Append"),
        ("recompute", "Again Cold Ingest Cache Full"),
        ("repair", "Again Named Ingest Replace Append"),
        ("known unrecorded", "Whole Search Generate Turn+any_head Full"),
        ("known append unrecorded", "conflict"),
        ("known append chat", "Whole Named Generate Turn+same_head Append"),
        ("known append stale branch if_state", "After Named Generate Turn+same_branch Append"),
        ("known append stale unrecorded chosen", "After Named Generate Turn+same_head Append"),
        ("response known append chat", "Whole Named Generate Response+same_head Append"),
        ("response new append open keyless", "Whole Search Generate Response+same_head Full"),
        ("response known append chat keyless", "not_found"),
        ("response known append", "conflict"),
        ("new if_state", "conflict"),
        ("known stale if_state", "conflict"),
        ("known if_state outage", "unavailable"),
        ("known append keyless", "unauthorized"),
        ("anonymous append", "invalid_request"),
        ("new append storeless", "unsupported"),
        ("known append outage", "unavailable"),
        ("new append", "not_found"),
        ("known append stale", "incompatible"),
        ("response expired", "not_found"),
        ("load stale", "incompatible"),
        ("continue stale", "incompatible"),
    ] {
        let outcome = planned(request).unwrap_or_else(|error| error.kind.code().into());
        assert_eq!(outcome, expected, "{request}");
    }
}
