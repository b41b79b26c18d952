use std::sync::Barrier;
use std::thread::scope;

use super::*;

const CANNOT_REWIND: [Model; 3] = [Model::Mamba2, Model::Hybrid, Model::SlidingWindow];

#[test]
fn a_note_near_the_end_of_a_growing_chat_costs_the_same_at_any_length() {
    for model in CANNOT_REWIND {
        let server = Server::start(model);
        // The first turn has a long history already.
        let mut history: Vec<_> = (0..30).map(|at| user(filler(at, 50))).collect();
        for turn in 0..24 {
            history.push(user(filler(100 + turn, 50)));
            let mut messages = history.clone();
            messages.insert(messages.len() - 4, system("Keep it short."));
            let reply = server.chat(ask(messages, json!({})));
            let most = [u64::MAX, 600, 400][turn.min(2)];
            assert!(count(&reply, "computed_tokens") <= most, "{model:?}, {turn}: {reply}");
            history.push(reply["choices"][0]["message"].clone());
        }
    }
}

#[test]
fn a_system_prompt_whose_last_line_changes_is_mostly_reused_at_once_and_then_wholly() {
    for model in CANNOT_REWIND {
        let (mut server, rules) = (Server::start(model), filler(0, 3000));
        let request = |name| {
            ask(
                [system(format!("{rules}\nCustomer: {name}\n{}", filler(1, 100))), user("Hi")],
                json!({"logprobs": true}),
            )
        };
        server.chat(request("Ada"));
        let second = server.chat(request("Alan"));
        let parted = count(&second, "diverged_at");
        assert!(count(&second, "reused_tokens") * 10 >= parted * 8, "{second}");
        assert_eq!(second["reuse"]["miss_reason"], "no_checkpoint");

        server.restart();
        let third = server.chat(request("Grace"));
        assert!(count(&third, "reused_tokens") + 16 >= parted, "{third}");
        assert_eq!(third["reuse"]["miss_reason"], "diverged");
        let cold = server.chat(with(request("Grace"), json!({"reuse": "off"})));
        let [third, cold] = [third, cold]
            .map(|it| it["choices"][0]["logprobs"]["content"][0]["logprob"].as_f64().unwrap());
        assert!((third - cold).abs() < 0.005, "{third}, {cold}");
    }
}

#[test]
fn wherever_a_long_prompt_parts_four_fifths_of_what_matches_is_reused() {
    let (server, text) = (Server::start(Model::Hybrid), filler(0, 7000));
    let complete = |prompt: &str| {
        server.post("/v1/completions", json!({"prompt": prompt, "max_tokens": 0})).ok()
    };
    complete(&text);
    for at in (1500..7000).step_by(1100) {
        let reply = complete(&format!("{}, but", &text[..at]));
        assert!(count(&reply, "reused_tokens") * 10 >= count(&reply, "diverged_at") * 8, "{reply}");
    }
}

#[test]
fn requests_that_arrive_together_compute_what_they_share_once() {
    for model in Model::KINDS {
        for tails in [["Hi"; 4], ["one", "two", "three", "four"]] {
            let (server, barrier) = (Server::start(model), Barrier::new(4));
            let request = |tail| {
                ask([user(format!("{}{tail}", filler(0, 4000)))], json!({"max_tokens": 100}))
            };
            let replies = scope(|threads| {
                let send = |tail| (barrier.wait(), server.chat(request(tail))).1;
                tails.map(|tail| threads.spawn(move || send(tail))).map(|it| it.join().unwrap())
            });
            let computed: u64 = replies.iter().map(|it| count(it, "computed_tokens")).sum();
            let once = replies[0]["usage"]["prompt_tokens"].as_u64().unwrap();
            assert!(computed < once + once / 4, "{model:?}: {computed} for {once}");
        }
    }
}

#[test]
fn a_running_request_shares_nothing_with_another_salt_or_when_it_is_not_stored() {
    for first in [json!({"cache_salt": "mine"}), json!({"store": false}), json!({})] {
        let (server, messages) = (Server::start(Model::Llama), [user(filler(0, 800))]);
        let endless = with(first.clone(), json!({"max_tokens": 7000, "rid": "r"}));
        let mut running = server.stream(CHAT, ask(messages.clone(), endless));
        running.nth(2).unwrap();
        let second = ask(messages, json!({"store": false}));
        let reused = count(&server.chat(second.clone()), "reused_tokens");
        assert_eq!(reused > 0, first == json!({}), "{first}");

        // What was captured for the second goes with the first.
        server.post("/abort_request", json!({"rid": "r"})).ok();
        running.count();
        server.post("/delete_conversation", json!({"rid": "r"})).ok();
        assert_eq!(count(&server.chat(second), "reused_tokens"), 0);
    }
}
