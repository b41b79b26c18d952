//! The standby as a container's process 1. A restore leaves the clone to it as an orphan.

use std::fs::{self, File};
use std::process::{Child, Command};

use rustix::process::{Pid, Signal, kill_process};

use super::children;
use crate::support::{Client, Launch, Model, json, user, wait_for};

/// Everything in it dies with its handle.
struct Container {
    unshare: Child,
    launch: Launch,
}

impl Container {
    /// `orphan` is a shell command, in which `"$@"` is the launch's server.
    fn start(launch: Launch, orphan: &str) -> Self {
        let (serve, control) = (launch.command(), launch.path("control"));
        let standby = format!("SNAPSHOT_RESTORE_STANDBY=1 SNAPSHOT_CONTROL_DIR={control:?}");
        let unshare = Command::new("unshare")
            .args(["--map-root-user", "--pid", "--fork", "--mount-proc", "--kill-child"])
            .args(["sh", "-c", &format!(r#"({orphan} &); exec env {standby} "$@""#), "sh"])
            .arg(serve.get_program())
            .args(serve.get_args())
            .stderr(File::create(launch.path("log")).unwrap())
            .spawn()
            .unwrap();
        let mut container = Self { unshare, launch };
        container.word_after("standing by ");
        container
    }

    fn log(&self) -> String {
        fs::read_to_string(self.launch.path("log")).unwrap()
    }

    fn word_after(&mut self, text: &str) -> String {
        wait_for(text, || {
            assert!(self.unshare.try_wait().unwrap().is_none(), "{}", self.log());
            Some(self.log().split_once(text)?.1.split_once(char::is_whitespace)?.0.into())
        })
    }

    fn signal(&self, signal: Signal) {
        let standby = children(self.unshare.id() as i32)[0];
        kill_process(Pid::from_raw(standby).unwrap(), signal).unwrap();
    }

    fn exit_code(&mut self) -> Option<i32> {
        wait_for("the container to stop", || self.unshare.try_wait().unwrap()).code()
    }
}

impl Drop for Container {
    fn drop(&mut self) {
        let _ = self.unshare.kill();
        let _ = self.unshare.wait();
    }
}

#[test]
fn a_signal_to_the_standby_lets_the_clone_drain() {
    for signal in [Signal::TERM, Signal::INT] {
        let launch = Launch::new(Model::Llama).set("--drain-seconds", "300");
        let mut container = Container::start(launch, r#""$@""#);
        let clone = Client::new(container.word_after("listening on "));
        let request = json!({"messages": [user("Hello")], "max_tokens": 1000, "ignore_eos": true});
        let mut events = clone.stream("/v1/chat/completions", request);
        events.next().unwrap();

        container.signal(signal);

        assert_eq!(events.last().unwrap()["choices"][0]["finish_reason"], "length");
        assert_eq!(container.exit_code(), Some(0), "{}", container.log());
    }
}

#[test]
fn the_standby_fails_if_the_clone_did() {
    let clone = r#"sh -c 'trap "sleep 1; exit 1" TERM; echo "trap is set" >&2; while sleep 0.1; do :; done'"#;
    let mut container = Container::start(Launch::model_path("unused"), clone);
    container.word_after("trap is ");
    container.signal(Signal::TERM);
    assert_eq!(container.exit_code(), Some(1));
    assert!(container.log().contains("the restored server did not stop cleanly"));
}
