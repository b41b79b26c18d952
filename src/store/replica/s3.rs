//! An S3-compatible bucket. It has a runtime of its own, so that no connection outlives the store.

use std::collections::HashMap;
use std::path::PathBuf;
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream};
use object_store::aws::{AmazonS3, AmazonS3Builder};
use object_store::path::Path;
use object_store::prefix::PrefixStore;
use object_store::{
    BackoffConfig, Error as S3Error, ObjectStore, ObjectStoreExt, PutMode, RetryConfig,
    UpdateVersion,
};
use parking_lot::RwLock;
use tokio::runtime::{Builder, Runtime};

use super::bucket::{Bucket, Condition, Entry, Tag};
use crate::domain::{Error, ErrorKind, Result};
use crate::sys::read_text;

/// For one call, its retries included, before the allowance for its bytes.
const DEADLINE: Duration = Duration::from_secs(5);
const SLOWEST_BYTES_A_SECOND: u64 = 2 << 20;

type Variables = HashMap<String, String>;
type Client = PrefixStore<AmazonS3>;

pub struct S3(RwLock<Option<(Runtime, Client)>>);

fn deadline(bytes: u64) -> Duration {
    DEADLINE + Duration::from_secs(bytes / SLOWEST_BYTES_A_SECOND)
}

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

/// Fills in keys from an AWS credentials file. Without any, the client would ask the cloud's
/// metadata address, which it may do only when told to.
fn find_credentials(variables: &mut Variables) -> Result<()> {
    let has = |names: &[&str]| names.iter().all(|name| variables.contains_key(*name));
    let is = |name: &str, value: &str| {
        variables.get(name).is_some_and(|it| it.eq_ignore_ascii_case(value))
    };
    if has(&["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"])
        || has(&["AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_ROLE_ARN"])
    {
        return Ok(());
    }
    let from_platform = has(&["AWS_CONTAINER_CREDENTIALS_RELATIVE_URI"])
        || has(&["AWS_CONTAINER_CREDENTIALS_FULL_URI", "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE"])
        || is("AWS_EC2_METADATA_DISABLED", "false")
        || is("AWS_SKIP_SIGNATURE", "true");
    let usual = variables.get("HOME").map(|home| PathBuf::from(home).join(".aws/credentials"));
    let named = variables.get("AWS_SHARED_CREDENTIALS_FILE").map(PathBuf::from);
    let Some(file) = named.or(usual.filter(|file| file.exists())) else {
        return if from_platform {
            Ok(())
        } else {
            Err(misconfigured(
                "no AWS credentials; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or \
                 AWS_SHARED_CREDENTIALS_FILE, or AWS_EC2_METADATA_DISABLED=false to ask the \
                 instance's metadata service",
            ))
        };
    };
    let text = read_text(&file)
        .map_err(|error| misconfigured(format_args!("cannot read {}: {error}", file.display())))?;
    let profile = variables.get("AWS_PROFILE").map_or("default", String::as_str).to_owned();
    let section = text.lines().map(str::trim).skip_while(|line| *line != format!("[{profile}]"));
    let settings = section.skip(1).take_while(|line| !line.starts_with('['));
    let found: Variables = settings
        .filter_map(|line| line.split_once('='))
        .map(|(name, value)| (name.trim().to_uppercase(), value.trim().to_owned()))
        .collect();
    if !["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"].iter().all(|name| found.contains_key(*name))
    {
        let problem = format!("{} has no keys for the profile {profile:?}", file.display());
        return if from_platform { Ok(()) } else { Err(misconfigured(problem)) };
    }
    variables.extend(found);
    Ok(())
}

impl S3 {
    /// Asks the bucket nothing yet.
    pub fn open(url: &str) -> Result<Self> {
        let place =
            url.strip_prefix("s3://").ok_or_else(|| misconfigured("use s3://bucket/prefix"))?;
        let (bucket, prefix) = place.split_once('/').unwrap_or((place, ""));
        let mut variables: Variables = std::env::vars_os()
            .filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()))
            .filter(|(name, value)| {
                (name.starts_with("AWS_") || name == "HOME") && !value.is_empty()
            })
            .collect();
        find_credentials(&mut variables)?;

        let is_plain = |(name, value): (&String, &String)| {
            name.starts_with("AWS_ENDPOINT") && value.starts_with("http://")
        };
        let mut builder = AmazonS3Builder::new().with_allow_http(variables.iter().any(is_plain));
        for (name, value) in variables {
            if let Ok(setting) = name.to_lowercase().parse() {
                builder = builder.with_config(setting, value);
            }
        }
        let backoff =
            BackoffConfig { init_backoff: Duration::from_millis(50), ..Default::default() };
        let builder = builder
            .with_bucket_name(bucket)
            .with_retry(RetryConfig { backoff, max_retries: 3, retry_timeout: DEADLINE })
            // The deadlines here are the ones that count.
            .with_config("aws_timeout".parse().map_err(misconfigured)?, "1h");
        let runtime = Builder::new_multi_thread()
            .worker_threads(2)
            .thread_name("store-bucket")
            .enable_all()
            .build()
            .map_err(away)?;
        let prefix = Path::parse(prefix).map_err(misconfigured)?;
        let client = PrefixStore::new(builder.build().map_err(misconfigured)?, prefix);
        Ok(Self(RwLock::new(Some((runtime, client)))))
    }

    fn run<T>(&self, call: impl AsyncFnOnce(&Client) -> Result<T>) -> Result<T> {
        let open = self.0.read();
        let (runtime, client) = open.as_ref().ok_or_else(|| away("the store is closed"))?;
        runtime.block_on(call(client))
    }
}

async fn within<T>(bytes: u64, call: impl Future<Output = T>) -> Result<T> {
    let limit = deadline(bytes);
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
            let Some(reply) = unless_absent(within(0, client.get(&path.into())).await?)? else {
                return Ok(None);
            };
            let (size, tag) = (reply.meta.size, reply.meta.e_tag.clone().unwrap_or_default());
            Ok(Some((within(size, reply.bytes()).await?.map_err(explain)?.into(), tag)))
        })
    }

    fn head(&self, path: &str) -> Result<Option<Tag>> {
        self.run(async |client| {
            let about = unless_absent(within(0, client.head(&path.into())).await?)?;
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
        self.run(async |client| {
            let (path, size) = (path.into(), bytes.len() as u64);
            match within(size, client.put_opts(&path, bytes.into(), mode.into())).await? {
                Err(S3Error::AlreadyExists { .. } | S3Error::Precondition { .. }) => Ok(false),
                other => other.map(|_| true).map_err(explain),
            }
        })
    }

    fn list(&self, folder: &str, after: &str, limit: usize) -> Result<Vec<Entry>> {
        self.run(async |client| {
            let folder = folder.into();
            let listing = match after {
                "" => client.list(Some(&folder)),
                _ => client.list_with_offset(Some(&folder), &after.into()),
            };
            let entries = listing.take(limit).map_ok(|about| Entry {
                path: about.location.into(),
                bytes: about.size,
                tag: about.e_tag.unwrap_or_default(),
            });
            within(0, entries.try_collect()).await?.map_err(explain)
        })
    }

    fn delete(&self, paths: &[String]) -> Result<()> {
        let paths: Vec<_> = paths.iter().map(|path| Ok(Path::from(path.as_str()))).collect();
        self.run(async |client| {
            let outcomes = client.delete_stream(stream::iter(paths).boxed()).collect::<Vec<_>>();
            within(0, outcomes).await?.into_iter().try_for_each(|it| unless_absent(it).map(drop))
        })
    }

    fn close(&self) {
        if let Some((runtime, client)) = self.0.write().take() {
            drop(client);
            runtime.shutdown_timeout(DEADLINE);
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
        let mut variables =
            given.iter().map(|&(name, value)| (name.into(), value.into())).collect();
        find_credentials(&mut variables).map(|()| variables)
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
