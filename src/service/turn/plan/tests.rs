use super::*;
use crate::domain::{Chat, ConversationId, ErrorKind, Selector, SessionId, StateId, Tenant};
use crate::service::reuse::test_state;
use crate::service::{Caching, ResponseOptions, ReusePolicy, TurnOptions};

fn state_of(model: &str, is_chat: bool) -> Arc<State> {
    let mut body = test_state(vec![1], Vec::new(), &[]);
    body.fingerprint.layout = model.into();
    body.transcript.chat = is_chat.then(Chat::default);
    Arc::new(State { id: StateId::from(blake3::hash(model.as_bytes())), parent: None, body })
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
        selector: is("branch").then(|| Selector::Branch("b".parse().unwrap())),
        follows: Default::default(),
    };
    let reuse = if is("reuse=off") { ReusePolicy::Off } else { ReusePolicy::Auto };
    let caching = Caching {
        salt: None,
        session: is("session").then(|| SessionId::of("s")),
        reuse,
        store_nothing: is("store=false"),
    };
    let tip = |state: &Arc<State>| Tip { turn: state.id, state: state.clone() };
    let mut facts = Facts {
        fingerprint: &served.fingerprint,
        default_sampling: Default::default(),
        single_user: is("single_user"),
        unstored_state: words.rsplit(' ').next().unwrap().parse().unwrap_or(UnstoredState::Ram),
        rebuild_by_default: false,
        has_store: !is("storeless"),
        tip: is("known").then(|| tip(&state)),
        tip_confirmed: fails("outage", ErrorKind::Unavailable),
        tip_is_latest: fails("unrecorded", ErrorKind::Conflict),
        is_open: is("open"),
        chosen: Ok(is("chosen").then(|| tip(&served))),
        is_restored: is("staged") || is("restored"),
        is_staged: is("staged"),
        previous: fails("expired", ErrorKind::NotFound)
            .map(|()| is("previous").then_some(state.clone())),
        guess: None,
    };
    let (tenant, rebuild) = (Tenant::default(), turn.rebuild);
    let request = match words.split(' ').next() {
        Some("continue") => {
            Request::Continue { tip: tip(&state), input, output: output.into(), rebuild }
        }
        Some("repair") => Request::Repair { tip: tip(&state), rebuild },
        Some("extend") => Request::Extend(Vec::new()),
        Some("load") => Request::Load(tip(&state)),
        Some("recompute") => Request::Recompute(state),
        _ => Request::Generate(
            GenerateRequest { tenant, rid: None, input, output, turn, caching, key: None }.into(),
        ),
    };
    if matches!(&request, Request::Generate(generation) if facts.needs_guess(generation)) {
        facts.guess = Some(Ok(History::Append));
    }
    let TurnPlan { prompt, base, intent, .. } = plan(request, &facts)?;
    let Intent { work, settings, commit, .. } = intent;
    let stored = match (&commit.response, commit.record) {
        (Some(_), record) => format!("Response{}", record.map_or("", |_| "+Turn")),
        (None, Some(record)) => <&str>::from(record).to_owned(),
        (None, None) => format!("{:?}", commit.keep),
    };
    let guard = match (commit.holds_line, commit.is_required) {
        (true, _) => "+same_line",
        (false, true) => "+required",
        (false, false) => "",
    };
    let [prompt, base]: [&str; 2] = [prompt.into(), base.into()];
    Ok(format!("{prompt} {base} {work:?} {stored}{guard} {:?}", settings.history))
}

#[test]
fn every_kind_of_request_has_its_plan_or_its_refusal() {
    for (request, expected) in [
        ("anonymous", "Whole Search Generate Cached Full"),
        ("anonymous max_tokens=0", "Whole Search Ingest Cached Full"),
        ("anonymous embed", "Whole Search Embed Cached Full"),
        ("anonymous reuse=off", "Whole Cold Generate Cached Full"),
        ("new", "Whole Search Generate Turn Full"),
        ("known outage", "Whole Search Generate Turn Full"),
        ("known store=false", "Whole Search Generate Nothing Full"),
        ("anonymous store=false session", "Whole Search Generate InRam Full"),
        ("known store=false session", "Whole Search Generate Nothing Full"),
        ("response previous store=false session", "Whole Search Generate Nothing Append"),
        ("response store=false session disk", "Whole Search Generate Cached Full"),
        ("anonymous store=false session none", "Whole Search Generate Nothing Full"),
        ("known session none", "Whole Search Generate Turn Full"),
        ("extend known chat", "Whole Search Ingest Turn+same_line Append"),
        ("known if_state", "Whole Search Generate Turn+same_line Full"),
        ("known append", "After Named Generate Turn+same_line Append"),
        ("known append stale rebuild", "After Rebuilt Generate Turn+same_line Append"),
        ("known staged keyless", "After Named Generate Turn+same_line Append"),
        ("known staged full", "Whole Search Generate Turn Full"),
        ("known single_user", "After Named Generate Turn+same_line Append"),
        ("known single_user keyless", "Whole Search Generate Turn Full"),
        ("response", "Whole Search Generate Response+required Full"),
        ("response previous", "Whole Search Generate Response+required Append"),
        ("response known staged", "Whole Search Generate Response+Turn+required Full"),
        ("load", "After Exactly Load Restore Full"),
        ("repair stale rebuild", "Again Rebuilt Ingest Replace+required Full"),
        ("continue", "After Named Generate Turn Append"),
        ("recompute", "Again Search Ingest Cached Full"),
        ("repair", "Again Search Ingest Replace+required Full"),
        ("known unrecorded", "Whole Search Generate Turn Full"),
        ("known append unrecorded", "conflict"),
        ("known append chat", "Whole Named Generate Turn+same_line Append"),
        ("known branch", "Whole Search Generate Turn+required Full"),
        ("known chat embed restored", "Whole Search Embed Cached Full"),
        ("known embed", "Whole Search Embed Turn Full"),
        ("known restored", "After Named Generate Turn+same_line Append"),
        ("known restored keyless", "unauthorized"),
        ("known append stale unrecorded chosen", "After Named Generate Turn+same_line Append"),
        ("response known append chat", "Whole Named Generate Response+Turn+same_line Append"),
        ("response new append open keyless", "Whole Search Generate Response+Turn+same_line Full"),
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
