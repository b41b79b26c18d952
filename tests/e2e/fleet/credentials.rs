//! Where the bucket's keys and settings come from.

use std::fs;

use super::mock_bucket::MockBucket;
use crate::support::{Launch, Model};

/// The key id and the region that a replica signs with.
#[track_caller]
fn signs_as(bucket: &MockBucket, launch: &Launch) -> [String; 2] {
    let server = launch.start();
    server.get("/list_conversations").ok();
    let signature = bucket.contents().signature.clone();
    let scope: Vec<_> = signature.split_once("Credential=").unwrap().1.split('/').collect();
    [scope[0].into(), scope[2].into()]
}

#[test]
fn a_variable_wins_over_the_credentials_file_under_any_of_its_names() {
    let (bucket, other) = (MockBucket::start(), MockBucket::start());
    let launch = bucket.keyless(Model::Llama);
    let profile = format!(
        "[default]\naws_access_key_id = file-id\naws_secret_access_key = secret\n\
         region = file-region\naws_endpoint_url_s3 = {}\n",
        other.url
    );
    fs::write(launch.path("credentials"), profile).unwrap();
    let with = |name, value| signs_as(&bucket, &launch.clone().env(name, value));

    assert_eq!(with("AWS_REGION", "given"), ["file-id", "given"]);
    assert_eq!(with("AWS_DEFAULT_REGION", "given"), ["file-id", "given"]);
    assert_eq!(with("AWS_ACCESS_KEY_ID", "given"), ["given", "file-region"]);
    assert_eq!(other.contents().signature, "");

    // An empty variable is not set.
    assert_eq!(signs_as(&other, &launch.env("AWS_ENDPOINT_URL", "")), ["file-id", "file-region"]);
}

#[test]
fn a_named_file_may_be_missing_only_where_the_container_has_credentials() {
    let bucket = MockBucket::start();
    let launch = bucket.keyless(Model::Llama);
    let launch =
        launch.env("AWS_CONTAINER_CREDENTIALS_FULL_URI", format!("{}/credentials", bucket.url));
    // Without a token file the client would ignore the address, and ask the metadata service.
    assert!(launch.fails().contains("cannot read"));
    assert_eq!(bucket.contents().signature, "");

    let token = launch.path("token");
    fs::write(&token, "pod-token").unwrap();
    let launch = launch.env("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE", token);
    assert_eq!(signs_as(&bucket, &launch)[0], "container-id");

    // A file that is there but unreadable may hold other keys than the container's.
    fs::create_dir(launch.path("credentials")).unwrap();
    assert!(launch.fails().contains("cannot read"));
}
