//! From a raw record to what validation lets through. Nothing else can build a `Resolved`.

use std::time::Duration;

use anyhow::{Context, bail};
use serde_json::{Map, Value, json};

use super::resolved::*;
use super::settings::{Setting, Settings};
use super::validate::validate;
use super::value::{Kind, Seconds};
use super::{Host, Raw, RestoredEnv, passes, sglang};

#[derive(Clone)]
pub struct Resolved {
    config: Config,
    site: Site,
    warnings: Vec<String>,
    settings: Settings,
    /// Kept so that a restored pod's values go through the same passes and checks.
    origin: (Raw, Host),
}

impl Raw {
    /// The error lists every problem, one a line.
    pub fn resolve(self, host: Host) -> anyhow::Result<Resolved> {
        let (mut settings, mut options) = (Settings::defaults(&host), self.sglang.clone());
        let mut problems = self.problems.clone();
        problems.extend(settings.all_mut().filter_map(|setting| setting.read(&self).err()));
        passes::run(&mut settings, &mut options, &host);
        let found = validate(&settings, &options, &self);
        problems.extend(found.problems);
        match problems.as_slice() {
            [] => {}
            [problem] => bail!("{problem}"),
            all => bail!("{} problems with the settings:\n- {}", all.len(), all.join("\n- ")),
        }
        let (config, site) = (config(&settings, &options, &host)?, site(&settings)?);
        Ok(Resolved { config, site, warnings: found.warnings, settings, origin: (self, host) })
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
        let public = self.settings.all().filter(|setting| {
            setting.kind != Kind::Secret && setting.key != self.settings.worker_args.key
        });
        public.map(|setting| (setting.key.into(), setting.json())).collect()
    }

    /// Each setting's value and source. A secret shows only that it is set.
    pub fn report(&self) -> Map<String, Value> {
        let shown = |it: &Setting| json!({"value": it.json(), "source": it.source.to_string()});
        self.settings.all().map(|setting| (setting.key.into(), shown(setting))).collect()
    }
}

fn required<T: Clone>(setting: &Setting<Option<T>>) -> anyhow::Result<T> {
    setting.value.clone().with_context(|| format!("{} is required", setting.key))
}

fn config(s: &Settings, options: &sglang::Options, host: &Host) -> anyhow::Result<Config> {
    let publisher_port =
        s.dyn_forwardpass_metric_port.value.filter(|_| s.enable_forward_pass_metrics.value);
    Ok(Config {
        model: model(s)?,
        engine: engine(s, host),
        gpu_layers: s.gpu_layers.value,
        sglang: sglang::config(s, options),
        service: service(s),
        http: HttpConfig {
            allowed_hosts: s.allowed_host.value.clone().unwrap_or_default(),
            cors_origins: s.cors_origin.value.clone().unwrap_or_default(),
        },
        control_dir: s.snapshot_control_dir.value.clone(),
        forward_pass_metrics: publisher_port.map(|port| ForwardPassConfig {
            host: s.host.value.clone(),
            port,
            trace_path: s.fpm_trace.value.then(|| s.dyn_fpm_output_path.value.clone()),
        }),
        drain: s.drain_seconds.value.duration(),
        watchdog: Duration::from_secs(s.watchdog_timeout.value),
    })
}

fn model(s: &Settings) -> anyhow::Result<ModelConfig> {
    Ok(ModelConfig {
        path: required(&s.model_path)?.display().to_string(),
        served_name: required(&s.served_model_name)?,
        chat_template: s.chat_template.value.clone(),
        projector: match &s.mmproj.value {
            _ if s.no_mmproj.value => ProjectorChoice::Without,
            Some(path) => ProjectorChoice::File(path.clone()),
            None => ProjectorChoice::Find,
        },
        trust_special_tokens: s.trust_special_tokens.value,
        sampling_defaults: s.sampling_defaults.value,
        cache_dir: required(&s.model_cache_dir)?,
        hub: HubConfig {
            endpoint: s.hf_endpoint.value.trim_end_matches('/').to_owned(),
            token: s.hf_token.value.clone(),
            token_file: s.hf_token_path.value.clone(),
            cache_dir: required(&s.hf_hub_cache)?,
            offline: s.hf_hub_offline.value,
        },
    })
}

fn engine(s: &Settings, host: &Host) -> EngineConfig {
    EngineConfig {
        context_length: s.context_length.value,
        memory_bytes: host
            .memory_for(s)
            .map(|all| all.saturating_sub(s.max_warm_memory_gb.value.bytes())),
        slots: s.max_running_requests.value,
        threads: s.threads.value,
        offload: None,
        cache_type: s.kv_cache_dtype.value,
        memory_saver: s.enable_memory_saver.value,
        forward_pass_metrics: s.enable_forward_pass_metrics.value,
        speculation: s.speculation.value,
    }
}

fn service(s: &Settings) -> ServiceConfig {
    ServiceConfig {
        max_queued: s.max_queued_requests.value,
        single_user: s.single_user.value,
        default_ttl: s.snapshot_ttl_seconds.value.map(Seconds::duration),
        max_replay: s.max_replay_seconds.value.duration(),
        rebuild_stale_state: s.rebuild_stale_state.value,
        health_check_interval: s.snapshot_health_check_interval.value,
        health_failure: s.snapshot_health_failure_policy.value,
        unstored_state: s.unstored_state.value,
    }
}

fn site(s: &Settings) -> anyhow::Result<Site> {
    let key = |inline: &Setting<Option<_>>, file: &Setting<Option<_>>| {
        inline.value.clone().map(KeySource::Inline).or(file.value.clone().map(KeySource::File))
    };
    Ok(Site {
        host: s.host.value.clone(),
        port: s.port.value,
        store: s.has_store().then(|| store(s)).transpose()?,
        keys: KeySources {
            api: key(&s.api_key, &s.api_key_file),
            admin: key(&s.admin_api_key, &s.admin_api_key_file),
            tenants_file: s.tenant_keys.value.clone(),
        },
    })
}

fn store(s: &Settings) -> anyhow::Result<StoreConfig> {
    Ok(StoreConfig {
        dir: required(&s.snapshot_dir)?,
        max_disk_bytes: s.max_disk_gb.value.bytes(),
        max_ram_bytes: s.max_warm_memory_gb.value.bytes(),
        max_warm_conversations: s.max_warm_conversations.value,
        warm_timeout: s.conversation_warm_timeout.value.duration(),
        cold_retention: s.conversation_cold_retention.value.duration(),
        conversation_retention: s.conversation_retention.value.map(Seconds::duration),
        cleanup_interval: s.tier_cleanup_interval.value.duration(),
        warm_at_start: s.snapshot_auto_restore.value,
        trigger: match s.snapshot_trigger_policy.value {
            Trigger::EveryNTurns(_) => Trigger::EveryNTurns(s.snapshot_every_n_turns.value),
            other => other,
        },
        min_interval: s.snapshot_min_interval_seconds.value.duration(),
        retention_count: s.snapshot_retention_count.value,
        remote: s.snapshot_remote.value.clone(),
        encryption_key_file: s.encryption_key_file.value.clone(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn captured(flags: &[(&'static str, &str)], variables: &[(&str, &str)]) -> Resolved {
        let host = Host {
            cores: 8,
            memory_bytes: Some(2 << 30),
            data_home: Some("/data".into()),
            cache_home: Some("/cache".into()),
            ..Host::default()
        };
        let flags = [&[("model_path", "m")], flags].concat();
        let flags = flags.into_iter().map(|(key, text)| (key, text.to_owned())).collect();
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
        let asked =
            [("enable_memory_saver", "false"), ("fpm_trace", "true"), ("max_disk_gb", "0.5")];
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
        let flags = [("port", "1"), ("host", "localhost")];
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
        let original = captured(&[("single_user", "true"), ("port", "1")], &[]);
        let rebound = |name, text| original.rebound(&pod(&[(name, Some(text))]));
        assert_eq!(rebound("SNAPSERVE_PORT", "tcp://10.0.0.1:80").unwrap().site().port, 1);
        assert!(rebound("SNAPSERVE_HOST", "0.0.0.0").unwrap().warnings()[0].contains("NO API KEY"));
        let refusal = rebound("SNAPSERVE_SNAPSHOT_REMOTE", "s3://b").err().unwrap().to_string();
        assert!(refusal.starts_with("--single-user cannot be used with SNAPSERVE_SNAPSHOT_REMOTE"));
    }
}
