//! An S3-compatible bucket. It has a runtime of its own, so that no connection outlives the store.

use std::collections::BTreeMap;
use std::io;
use std::path::PathBuf;
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream};
use object_store::aws::{AmazonS3, AmazonS3Builder, AmazonS3ConfigKey as Setting};
use object_store::path::Path;
use object_store::prefix::PrefixStore;
use object_store::{
    BackoffConfig, ClientConfigKey, Error as S3Error, ObjectStore, ObjectStoreExt, PutMode,
    RetryConfig, UpdateVersion, WriteMultipart,
};
use parking_lot::RwLock;
use tokio::runtime::{Builder, Runtime};

use super::bucket::{Bucket, Condition, Entry, Tag};
use crate::domain::{Error, ErrorKind, Result, Timestamp};
use crate::sys::read_text;

/// How long the bucket may be silent.
const PATIENCE: Duration = Duration::from_secs(5);
/// Ends an upload that is never answered by a bucket that answers others.
const SLOWEST_BYTES_A_SECOND: u64 = 16 << 10;
/// Collection trusts a ledger to land within its window.
const LONGEST_CONDITIONAL_WRITE: Duration = Duration::from_secs(30);
/// One request takes at most 5 GB.
const LARGEST_REQUEST: usize = 4 << 30;
/// Written during a long write, and never read.
const PROBE: &str = "probe";

/// In order, so that of two names for one setting the same one always wins.
type Variables = BTreeMap<String, String>;

struct Client {
    /// Gives up on a reply whose bytes stop coming.
    reader: PrefixStore<AmazonS3>,
    /// Does not, because that clock also runs while a request is being sent.
    writer: PrefixStore<AmazonS3>,
}

pub struct S3(RwLock<Option<(Runtime, Client)>>);

fn misconfigured(problem: impl std::fmt::Display) -> Error {
    ErrorKind::InvalidRequest.because(format!("--snapshot-remote: {problem}"))
}

fn away(problem: impl std::fmt::Display) -> Error {
    ErrorKind::Unavailable.because(format!("the bucket is not available: {problem}; try again"))
}

fn explain(error: S3Error) -> Error {
    // The client's own text can quote the server's reply, which can quote a key id or a token.
    away(match error {
        S3Error::PermissionDenied { .. } | S3Error::Unauthenticated { .. } => {
            "it refuses these credentials, so check the AWS_* settings"
        }
        S3Error::NotFound { .. } => "it does not exist, so create it or correct --snapshot-remote",
        other => {
            tracing::debug!(error = %other, "a call to the bucket failed");
            "it cannot be reached or gives errors, so check AWS_ENDPOINT_URL and AWS_REGION"
        }
    })
}

/// The profile in an AWS credentials file, if the keys are to come from there. Without any, the
/// client would ask the cloud's metadata address, which it may do only when told to.
fn profile(variables: &Variables) -> Result<Variables> {
    let has = |names: &[&str]| names.iter().all(|name| variables.contains_key(*name));
    let is = |name: &str, value: &str| {
        variables.get(name).is_some_and(|it| it.eq_ignore_ascii_case(value))
    };
    if has(&["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"])
        || has(&["AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_ROLE_ARN"])
    {
        return Ok(Variables::new());
    }
    let from_platform = has(&["AWS_CONTAINER_CREDENTIALS_RELATIVE_URI"])
        || has(&["AWS_CONTAINER_CREDENTIALS_FULL_URI", "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE"])
        || is("AWS_EC2_METADATA_DISABLED", "false")
        || is("AWS_SKIP_SIGNATURE", "true");
    let no_keys =
        |problem: &str| from_platform.then(Variables::new).ok_or_else(|| misconfigured(problem));
    let usual = variables.get("HOME").map(|home| PathBuf::from(home).join(".aws/credentials"));
    let named = variables.get("AWS_SHARED_CREDENTIALS_FILE").map(PathBuf::from);
    let Some(file) = named.or(usual.filter(|file| file.exists())) else {
        return no_keys(
            "no AWS credentials; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or \
             AWS_SHARED_CREDENTIALS_FILE, or AWS_CONTAINER_CREDENTIALS_FULL_URI and \
             AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE, or AWS_EC2_METADATA_DISABLED=false to ask \
             the instance's metadata service",
        );
    };
    let text = match read_text(&file) {
        // The manifests name a file whether or not the Secret has one.
        Err(error) if error.kind() == io::ErrorKind::NotFound && from_platform => String::new(),
        read => {
            read.map_err(|error| misconfigured(format!("cannot read {}: {error}", file.display())))?
        }
    };
    let profile = variables.get("AWS_PROFILE").map_or("default", String::as_str).to_owned();
    let section = text.lines().map(str::trim).skip_while(|line| *line != format!("[{profile}]"));
    let settings = section.skip(1).take_while(|line| !line.starts_with('['));
    let found: Variables = settings
        .filter_map(|line| line.split_once('='))
        .map(|(name, value)| (name.trim().to_uppercase(), value.trim().to_owned()))
        .collect();
    if !["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"].iter().all(|name| found.contains_key(*name))
    {
        return no_keys(&format!("{} has no keys for the profile {profile:?}", file.display()));
    }
    Ok(found)
}

/// The variables' settings, and the profile's where no variable is about the same thing.
fn settings(variables: Variables) -> Result<Vec<(Setting, String)>> {
    let parse = |names: Variables| -> Vec<(Setting, String)> {
        let known = |(name, value): (String, _)| Some((name.to_lowercase().parse().ok()?, value));
        names.into_iter().filter_map(known).collect()
    };
    let subject = |setting: &Setting| match setting {
        Setting::DefaultRegion => Setting::Region,
        Setting::S3Endpoint => Setting::Endpoint,
        other => *other,
    };
    let (mut filed, given) = (parse(profile(&variables)?), parse(variables));
    filed.retain(|(setting, _)| given.iter().all(|(other, _)| subject(other) != subject(setting)));
    Ok([filed, given].concat())
}

impl S3 {
    /// Asks the bucket nothing yet.
    pub fn open(url: &str) -> Result<Self> {
        let place =
            url.strip_prefix("s3://").ok_or_else(|| misconfigured("use s3://bucket/prefix"))?;
        let (bucket, prefix) = place.split_once('/').unwrap_or((place, ""));
        let variables: Variables = std::env::vars_os()
            .filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()))
            .filter(|(name, value)| {
                (name.starts_with("AWS_") || name == "HOME") && !value.is_empty()
            })
            .collect();
        let settings = settings(variables)?;

        let is_plain = |(setting, value): &(Setting, String)| {
            matches!(setting, Setting::Endpoint | Setting::S3Endpoint)
                && value.starts_with("http://")
        };
        let mut builder = AmazonS3Builder::new().with_allow_http(settings.iter().any(is_plain));
        for (setting, value) in settings {
            builder = builder.with_config(setting, value);
        }
        let backoff =
            BackoffConfig { init_backoff: Duration::from_millis(50), ..Default::default() };
        let builder = builder
            .with_bucket_name(bucket)
            .with_retry(RetryConfig { backoff, max_retries: 3, retry_timeout: PATIENCE })
            // The deadlines here are the ones that count.
            .with_config(Setting::Client(ClientConfigKey::Timeout), "24h");
        let silence = Setting::Client(ClientConfigKey::ReadTimeout);
        let reader = builder.clone().with_config(silence, format!("{PATIENCE:?}"));
        let reader = reader.build().map_err(misconfigured)?;
        let writer = builder.with_credentials(reader.credentials().clone());
        let writer = writer.build().map_err(misconfigured)?;
        let runtime = Builder::new_multi_thread()
            .worker_threads(2)
            .thread_name("store-bucket")
            .enable_all()
            .build()
            .map_err(away)?;
        let prefix = Path::parse(prefix).map_err(misconfigured)?;
        let [reader, writer] = [reader, writer].map(|it| PrefixStore::new(it, prefix.clone()));
        Ok(Self(RwLock::new(Some((runtime, Client { reader, writer })))))
    }

    fn run<T>(&self, call: impl AsyncFnOnce(&Client) -> Result<T>) -> Result<T> {
        let open = self.0.read();
        let (runtime, client) = open.as_ref().ok_or_else(|| away("the store is closed"))?;
        runtime.block_on(call(client))
    }
}

impl Client {
    /// Ends once the bucket takes no writes. An upload's own progress cannot be seen, because the
    /// system buffers megabytes of it; the system does drop a connection that is stuck for 30 s.
    async fn stalled(&self) -> Error {
        loop {
            tokio::time::sleep(PATIENCE).await;
            if let Err(error) = within(PATIENCE, self.writer.put(&PROBE.into(), "?".into())).await {
                return error;
            }
        }
    }
}

/// Only pieces can be larger than one request, and their writes have no condition.
async fn upload(
    store: &impl ObjectStore,
    path: &Path,
    bytes: Vec<u8>,
    mode: PutMode,
    largest_request: usize,
) -> Result<(), S3Error> {
    if bytes.len() <= largest_request || mode != PutMode::Overwrite {
        return store.put_opts(path, bytes.into(), mode.into()).await.map(drop);
    }
    let upload = store.put_multipart(path).await?;
    let mut parts = WriteMultipart::new_with_chunk_size(upload, largest_request);
    parts.put(bytes.into());
    parts.finish().await.map(drop)
}

async fn within<T>(limit: Duration, call: impl Future<Output = T>) -> Result<T> {
    tokio::time::timeout(limit, call)
        .await
        .map_err(|_| away(format_args!("no answer in {limit:?}")))
}

fn unless_absent<T>(outcome: Result<T, S3Error>) -> Result<Option<T>> {
    match outcome {
        Err(S3Error::NotFound { .. }) => Ok(None),
        other => other.map(Some).map_err(explain),
    }
}

impl Bucket for S3 {
    fn get(&self, path: &str) -> Result<Option<(Vec<u8>, Tag)>> {
        self.run(async |client| {
            let Some(reply) =
                unless_absent(within(PATIENCE, client.reader.get(&path.into())).await?)?
            else {
                return Ok(None);
            };
            let tag = reply.meta.e_tag.clone().unwrap_or_default();
            Ok(Some((reply.bytes().await.map_err(explain)?.into(), tag)))
        })
    }

    fn head(&self, path: &str) -> Result<Option<Tag>> {
        self.run(async |client| {
            let about = unless_absent(within(PATIENCE, client.reader.head(&path.into())).await?)?;
            Ok(about.map(|about| about.e_tag.unwrap_or_default()))
        })
    }

    fn put(&self, path: &str, bytes: Vec<u8>, condition: Condition) -> Result<bool> {
        let mode = match condition {
            Condition::Always => PutMode::Overwrite,
            Condition::Is(None) => PutMode::Create,
            Condition::Is(tag) => {
                PutMode::Update(UpdateVersion { e_tag: tag.cloned(), version: None })
            }
        };
        let limit = match mode {
            PutMode::Overwrite => {
                PATIENCE + Duration::from_secs(bytes.len() as u64 / SLOWEST_BYTES_A_SECOND)
            }
            // It may queue behind other replicas' writes. SeaweedFS makes each wait over 2 s.
            _ => LONGEST_CONDITIONAL_WRITE,
        };
        self.run(async |client| {
            let path = path.into();
            let upload = upload(&client.writer, &path, bytes, mode, LARGEST_REQUEST);
            let outcome = tokio::select! {
                biased;
                outcome = within(limit, upload) => outcome?,
                error = client.stalled() => return Err(error),
            };
            match outcome {
                Err(S3Error::AlreadyExists { .. } | S3Error::Precondition { .. }) => Ok(false),
                other => other.map(|()| true).map_err(explain),
            }
        })
    }

    fn list(&self, folder: &str, after: &str, limit: usize) -> Result<Vec<Entry>> {
        self.run(async |client| {
            let folder = folder.into();
            let listing = match after {
                "" => client.reader.list(Some(&folder)),
                _ => client.reader.list_with_offset(Some(&folder), &after.into()),
            };
            let entries = listing.take(limit).map_ok(|about| Entry {
                path: about.location.into(),
                bytes: about.size,
                tag: about.e_tag.unwrap_or_default(),
                written: Timestamp(about.last_modified.timestamp_micros()),
            });
            entries.try_collect().await.map_err(explain)
        })
    }

    fn delete(&self, paths: &[String]) -> Result<()> {
        let paths: Vec<_> = paths.iter().map(|path| Ok(Path::from(path.as_str()))).collect();
        self.run(async |client| {
            let outcomes =
                client.writer.delete_stream(stream::iter(paths).boxed()).collect::<Vec<_>>();
            within(PATIENCE, outcomes)
                .await?
                .into_iter()
                .try_for_each(|it| unless_absent(it).map(drop))
        })
    }

    fn close(&self) {
        if let Some((runtime, client)) = self.0.write().take() {
            drop(client);
            runtime.shutdown_timeout(PATIENCE);
        }
    }
}

impl Drop for S3 {
    fn drop(&mut self) {
        // The last handle may be dropped inside another runtime, where nothing may block.
        if let Some((runtime, _)) = self.0.get_mut().take() {
            runtime.shutdown_background();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn credentials(given: &[(&str, &str)]) -> Result<Variables> {
        profile(&given.iter().map(|&(name, value)| (name.into(), value.into())).collect())
    }

    #[tokio::test]
    async fn a_piece_that_is_too_large_for_one_request_arrives_whole() {
        let store = object_store::memory::InMemory::new();
        let path = Path::from("piece");
        let bytes = Vec::from_iter(0..=250);
        upload(&store, &path, bytes.clone(), PutMode::Overwrite, 100).await.unwrap();
        assert_eq!(store.get(&path).await.unwrap().bytes().await.unwrap(), bytes);
    }

    #[test]
    fn without_keys_the_metadata_service_needs_an_opt_in() {
        for given in
            [&[][..], &[("AWS_ACCESS_KEY_ID", "id")], &[("AWS_EC2_METADATA_DISABLED", "true")]]
        {
            assert!(credentials(given).unwrap_err().message.contains("no AWS credentials"));
        }
        credentials(&[("AWS_EC2_METADATA_DISABLED", "false")]).unwrap();
        credentials(&[("AWS_WEB_IDENTITY_TOKEN_FILE", "token"), ("AWS_ROLE_ARN", "role")]).unwrap();
    }

    #[test]
    fn a_credentials_file_gives_its_profiles_keys() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let text = "[default]\naws_access_key_id=a\naws_secret_access_key=b\n\n\
                    [fleet]\naws_access_key_id = c\naws_secret_access_key = d==\n";
        std::fs::write(&file, text).unwrap();
        let path = ("AWS_SHARED_CREDENTIALS_FILE", file.path().to_str().unwrap());
        let secret = |profile| {
            credentials(&[path, ("AWS_PROFILE", profile)])
                .map(|it| it["AWS_SECRET_ACCESS_KEY"].clone())
        };
        assert_eq!((secret("default"), secret("fleet")), (Ok("b".into()), Ok("d==".into())));
        assert!(secret("other").unwrap_err().message.contains("no keys for the profile"));
    }
}
