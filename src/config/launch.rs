//! From a raw record to what validation lets through. Nothing else can build a `Resolved`.

use std::time::Duration;

use anyhow::bail;
use serde_json::{Map, Value, json};

use super::resolved::*;
use super::settings::*;
use super::validate::validate;
use super::value::{GIB, Kind};
use super::view::View;
use super::{Host, Raw, RestoredEnv, passes, sglang};

#[derive(Clone)]
pub struct Resolved {
    config: Config,
    site: Site,
    warnings: Vec<String>,
    view: View,
    /// Kept so that a restored pod's values go through the same passes and checks.
    origin: (Raw, Host),
}

impl Raw {
    /// The error lists every problem, one a line.
    pub fn resolve(self, host: Host) -> anyhow::Result<Resolved> {
        let (mut view, unparsed) = View::parse(&self);
        passes::run(&mut view, &host);
        let found = validate(&view, &self, &host);
        let problems = [self.problems.clone(), unparsed, found.problems].concat();
        match problems.as_slice() {
            [] => {}
            [problem] => bail!("{problem}"),
            _ => {
                bail!("{} problems with the settings:\n- {}", problems.len(), problems.join("\n- "))
            }
        }
        let (config, site) = (config(&view), site(&view));
        Ok(Resolved { config, site, warnings: found.warnings, view, origin: (self, host) })
    }
}

impl Resolved {
    pub fn config(&self) -> &Config {
        &self.config
    }

    pub fn site(&self) -> &Site {
        &self.site
    }

    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    /// The same `Config`, at a restored pod's site. Its warnings are those that are new.
    pub fn rebound(&self, restored: &RestoredEnv) -> anyhow::Result<Resolved> {
        let (raw, host) = &self.origin;
        let mut rebound = raw.restored_into(restored).resolve(host.clone())?;
        rebound.warnings.retain(|warning| !self.warnings.contains(warning));
        Ok(Resolved { config: self.config.clone(), ..rebound })
    }

    /// Each setting's value, without the secret ones. SGLang's arguments may hold some too.
    pub fn flat(&self) -> Map<String, Value> {
        let public = self
            .view
            .entries()
            .iter()
            .filter(|entry| entry.setting.kind != Kind::Secret && entry.setting != WORKER_ARGS);
        public.map(|entry| (entry.setting.key(), entry.json())).collect()
    }

    /// Each setting's value and source. A secret shows only that it is set.
    pub fn report(&self) -> Map<String, Value> {
        let entries = self.view.entries().iter().map(|entry| {
            let shown = json!({"value": entry.json(), "source": entry.source.to_string()});
            (entry.setting.key(), shown)
        });
        entries.collect()
    }
}

fn config(view: &View) -> Config {
    Config {
        model: model(view),
        engine: engine(view),
        sglang: view.runs_sglang().then(|| sglang::config(view)),
        service: service(view),
        http: HttpConfig { cors_origins: view.get(CORS_ORIGIN).unwrap_or_default() },
        control_dir: view.get(SNAPSHOT_CONTROL_DIR),
        forward_pass_metrics: view.is_on(ENABLE_FORWARD_PASS_METRICS).then(|| ForwardPassConfig {
            host: view.must(HOST),
            port: view.must(DYN_FORWARDPASS_METRIC_PORT),
            trace_path: view.is_on(FPM_TRACE).then(|| view.must(DYN_FPM_OUTPUT_PATH)),
        }),
        drain: view.must(DRAIN_SECONDS),
        watchdog: Duration::from_secs(view.must(WATCHDOG_TIMEOUT)),
    }
}

fn model(view: &View) -> ModelConfig {
    ModelConfig {
        path: view.must(MODEL_PATH),
        served_name: view.must(SERVED_MODEL_NAME),
        chat_template: view.get(CHAT_TEMPLATE),
        cache_dir: view.must(MODEL_CACHE_DIR),
        hub: HubConfig {
            endpoint: view.must::<String>(HF_ENDPOINT).trim_end_matches('/').to_owned(),
            token: view.get(HF_TOKEN),
            token_file: view.get(HF_TOKEN_PATH),
            cache_dir: view.must(HF_HUB_CACHE),
            offline: view.is_on(HF_HUB_OFFLINE),
        },
    }
}

fn engine(view: &View) -> EngineConfig {
    EngineConfig {
        context_length: view.get(CONTEXT_LENGTH),
        slots: view.must(MAX_RUNNING_REQUESTS),
        threads: view.must(THREADS),
        gpu_layers: view.must(GPU_LAYERS),
        cache_type: match view.must::<String>(KV_CACHE_DTYPE).as_str() {
            "f32" => CacheType::F32,
            "q8_0" => CacheType::Q8_0,
            _ => CacheType::F16,
        },
        memory_saver: view.is_on(ENABLE_MEMORY_SAVER),
        forward_pass_metrics: view.is_on(ENABLE_FORWARD_PASS_METRICS),
    }
}

fn service(view: &View) -> ServiceConfig {
    ServiceConfig {
        max_queued: view.must(MAX_QUEUED_REQUESTS),
        single_user: view.is_on(SINGLE_USER),
        default_ttl: view.get(SNAPSHOT_TTL_SECONDS),
        rebuild_stale_state: view.is_on(REBUILD_STALE_STATE),
        health_check_interval: view.must(SNAPSHOT_HEALTH_CHECK_INTERVAL),
        health_failure: match view.must::<String>(SNAPSHOT_HEALTH_FAILURE_POLICY).as_str() {
            "skip_snapshot" => HealthFailurePolicy::SkipSnapshot,
            _ => HealthFailurePolicy::LogAndContinue,
        },
    }
}

fn site(view: &View) -> Site {
    let key = |inline, file| {
        view.get(inline).map(KeySource::Inline).or_else(|| view.get(file).map(KeySource::File))
    };
    Site {
        host: view.must(HOST),
        port: view.must(PORT),
        store: view.has_store().then(|| store(view)),
        keys: KeySources {
            api: key(API_KEY, API_KEY_FILE),
            admin: key(ADMIN_API_KEY, ADMIN_API_KEY_FILE),
            tenants_file: view.get(TENANT_KEYS),
        },
    }
}

fn store(view: &View) -> StoreConfig {
    let bytes = |setting| (view.must::<f64>(setting) * GIB) as u64;
    StoreConfig {
        dir: view.must(SNAPSHOT_DIR),
        max_disk_bytes: bytes(MAX_DISK_GB),
        max_ram_bytes: bytes(MAX_WARM_MEMORY_GB),
        max_warm_conversations: view.must(MAX_WARM_CONVERSATIONS),
        warm_timeout: view.must(CONVERSATION_WARM_TIMEOUT),
        cold_retention: view.must(CONVERSATION_COLD_RETENTION),
        cleanup_interval: view.must(TIER_CLEANUP_INTERVAL),
        warm_at_start: view.is_on(SNAPSHOT_AUTO_RESTORE),
        trigger: match view.must::<String>(SNAPSHOT_TRIGGER_POLICY).as_str() {
            "every_n_turns" => Trigger::EveryNTurns(view.must(SNAPSHOT_EVERY_N_TURNS)),
            "on_tool_call" => Trigger::OnToolCall,
            "manual_only" => Trigger::ManualOnly,
            _ => Trigger::EveryTurn,
        },
        min_interval: view.must(SNAPSHOT_MIN_INTERVAL_SECONDS),
        retention_count: view.must(SNAPSHOT_RETENTION_COUNT),
        remote: view.get(SNAPSHOT_REMOTE),
        encryption_key_file: view.get(ENCRYPTION_KEY_FILE),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn captured(flags: &[(&'static Setting, &str)], variables: &[(&str, &str)]) -> Resolved {
        let host = Host {
            cores: 8,
            memory_bytes: Some(2 << 30),
            gpu_build: false,
            home: None,
            data_home: Some("/data".into()),
            cache_home: Some("/cache".into()),
        };
        let flags = [&[(MODEL_PATH, "m")], flags].concat();
        let flags = flags.into_iter().map(|(setting, text)| (setting, text.to_owned())).collect();
        let variables = [&[("SNAPSHOT_CONTROL_DIR", "/control")], variables].concat();
        let variables = variables.into_iter().map(|(name, text)| (name.into(), text.into()));
        Raw::gather(flags, None, variables).resolve(host).unwrap()
    }

    fn pod(variables: &[(&str, Option<&str>)]) -> RestoredEnv {
        RestoredEnv::new(variables.iter().map(|&(name, text)| (name.into(), text.map(Into::into))))
            .0
    }

    #[test]
    fn the_typed_configuration_is_what_the_report_shows() {
        let asked = [(ENABLE_MEMORY_SAVER, "false"), (FPM_TRACE, "true"), (MAX_DISK_GB, "0.5")];
        let resolved = captured(&asked, &[]);
        let (engine, store) = (&resolved.config().engine, resolved.site().store.as_ref().unwrap());
        assert!(engine.memory_saver && !engine.forward_pass_metrics);
        assert!(resolved.config().forward_pass_metrics.is_none());
        assert_eq!(
            (engine.threads, store.max_ram_bytes, store.max_disk_bytes),
            (8, 1 << 29, 1 << 29)
        );
    }

    #[test]
    fn a_restored_value_beats_a_flag_but_unsetting_removes_only_a_variable() {
        let flags = [(PORT, "1"), (HOST, "localhost")];
        let variables = [("SNAPSERVE_SNAPSHOT_DIR", "/old"), ("POD_NAME", "old"), ("POD_UID", "u")];
        let clone = captured(&flags, &variables).rebound(&pod(&[
            ("SNAPSERVE_PORT", Some("2")),
            ("SNAPSERVE_HOST", None),
            ("SNAPSERVE_SNAPSHOT_DIR", None),
            ("POD_NAME", Some("new")),
        ]));
        let clone = clone.unwrap();
        assert_eq!((clone.site().host.as_str(), clone.site().port), ("localhost", 2));
        assert_eq!(clone.site().store.as_ref().unwrap().dir.as_path(), "/data/snapserve/snapshots");
        assert_eq!([&clone.flat()["pod_name"], &clone.flat()["pod_uid"]], ["new", "u"]);
    }

    #[test]
    fn a_restored_pod_is_validated_like_a_launch() {
        let original = captured(&[(SINGLE_USER, "true"), (PORT, "1")], &[]);
        let rebound = |name, text| original.rebound(&pod(&[(name, Some(text))]));
        assert_eq!(rebound("SNAPSERVE_PORT", "tcp://10.0.0.1:80").unwrap().site().port, 1);
        assert!(rebound("SNAPSERVE_HOST", "0.0.0.0").unwrap().warnings()[0].contains("NO API KEY"));
        let refusal = rebound("SNAPSERVE_SNAPSHOT_REMOTE", "s3://b").err().unwrap().to_string();
        assert!(refusal.starts_with("--single-user cannot be used with SNAPSERVE_SNAPSHOT_REMOTE"));
    }
}
