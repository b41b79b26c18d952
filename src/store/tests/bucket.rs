//! A bucket in memory that fails on cue, and replicas that share it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};

use super::support::*;
use crate::config::StoreConfig;
use crate::domain::{ErrorKind, Result, Tenant, Timestamp};
use crate::store::Store;
use crate::store::disk::RealFiles;
use crate::store::open::set_up;
use crate::store::replica::{Bucket, Collector, Condition, Entry, Replica, Tag, Timing};

#[derive(Default)]
pub struct FakeBucket(Mutex<Contents>);

#[derive(Default)]
pub struct Contents {
    pub objects: BTreeMap<String, Vec<u8>>,
    pub down: bool,
    /// One call in this many fails: half like a 5xx, and half like a time-out after taking effect.
    pub fail_one_in: Option<u8>,
    pub calls: u64,
    pub failures: u64,
    pub fetched: Vec<String>,
    /// Runs once, just before the next write of a ledger.
    pub before_ledger: Option<Box<dyn FnOnce() + Send>>,
}

/// As in S3, equal bytes have equal tags.
fn tag(bytes: &[u8]) -> Tag {
    blake3::hash(bytes).to_string()
}

impl FakeBucket {
    pub fn lock(&self) -> MutexGuard<'_, Contents> {
        self.0.lock()
    }

    pub fn paths(&self, folder: &str) -> Vec<String> {
        self.lock().objects.keys().filter(|path| path.starts_with(folder)).cloned().collect()
    }

    pub fn holds(&self, needle: &[u8]) -> bool {
        let has = |(path, bytes): (&String, &Vec<u8>)| {
            contains(path.as_bytes(), needle) || contains(bytes, needle)
        };
        self.lock().objects.iter().any(has)
    }

    fn call<T>(&self, act: impl FnOnce(&mut Contents) -> T) -> Result<T> {
        std::thread::yield_now();
        let mut contents = self.lock();
        contents.calls += 1;
        let [roll, coin, ..] = *blake3::hash(&contents.calls.to_le_bytes()).as_bytes();
        if !contents.down && contents.fail_one_in.is_none_or(|odds| roll % odds != 0) {
            return Ok(act(&mut contents));
        }
        if !contents.down && coin % 2 == 0 {
            act(&mut contents);
        }
        contents.failures += 1;
        Err(ErrorKind::Unavailable.because("the bucket is not available"))
    }
}

impl Bucket for FakeBucket {
    fn get(&self, path: &str) -> Result<Option<(Vec<u8>, Tag)>> {
        self.call(|it| {
            it.fetched.push(path.into());
            it.objects.get(path).map(|bytes| (bytes.clone(), tag(bytes)))
        })
    }

    fn head(&self, path: &str) -> Result<Option<Tag>> {
        self.call(|it| it.objects.get(path).map(|bytes| tag(bytes)))
    }

    fn put(&self, path: &str, bytes: Vec<u8>, condition: Condition) -> Result<bool> {
        let hook = self.lock().before_ledger.take_if(|_| path.starts_with("conversations/"));
        hook.into_iter().for_each(|hook| hook());
        self.call(|it| match condition {
            Condition::Is(wanted) if wanted != it.objects.get(path).map(|it| tag(it)).as_ref() => {
                false
            }
            _ => {
                it.objects.insert(path.into(), bytes);
                true
            }
        })
    }

    fn list(&self, folder: &str, after: &str, limit: usize) -> Result<Vec<Entry>> {
        self.call(|it| {
            let found = it
                .objects
                .iter()
                .filter(|(path, _)| path.starts_with(folder) && path.as_str() > after);
            let entry = |(path, bytes): (&String, &Vec<u8>)| Entry {
                path: path.clone(),
                bytes: bytes.len() as u64,
                tag: tag(bytes),
                written: crate::domain::Timestamp(0),
            };
            found.take(limit).map(entry).collect()
        })
    }

    fn delete(&self, paths: &[String]) -> Result<()> {
        self.call(|it| it.objects.retain(|path, _| !paths.contains(path)))
    }

    fn close(&self) {}
}

pub struct ReplicaFixture {
    fixture: Fixture,
    replica: Arc<Replica>,
}

impl std::ops::Deref for ReplicaFixture {
    type Target = Fixture;

    fn deref(&self) -> &Fixture {
        &self.fixture
    }
}

pub fn open_replica(
    config: &StoreConfig,
    bucket: &Arc<FakeBucket>,
) -> Result<(Store, Arc<Replica>)> {
    let setup = set_up(config, Arc::new(RealFiles))?;
    let replica = Arc::new(Replica::open(setup, bucket.clone(), Timing::default())?);
    Ok((Store::on(replica.clone(), config), replica))
}

pub fn replica(bucket: &Arc<FakeBucket>) -> ReplicaFixture {
    try_replica(bucket, |_| {}).unwrap()
}

pub fn try_replica(
    bucket: &Arc<FakeBucket>,
    adjust: impl FnOnce(&mut StoreConfig),
) -> Result<ReplicaFixture> {
    let dir = scratch();
    let mut config = config(dir.path());
    adjust(&mut config);
    let (store, replica) = open_replica(&config, bucket)?;
    let fixture = Fixture { tenant: store.tenant(&Tenant::default()), store, config, dir };
    Ok(ReplicaFixture { fixture, replica })
}

impl ReplicaFixture {
    pub fn reopen(&mut self, bucket: &Arc<FakeBucket>) {
        (self.fixture.store, self.replica) = open_replica(&self.config, bucket).unwrap();
        self.fixture.tenant = self.store.tenant(&Tenant::default());
    }

    /// What the replica's background thread does every few seconds.
    pub fn poll(&self) -> Result<()> {
        self.replica.poll(&Default::default())
    }

    /// Stands for the time after which a replica asks about collection again.
    pub fn observe(&self) -> Result<()> {
        self.replica.observe(Duration::ZERO).map(drop)
    }

    pub fn review(&self) -> Result<()> {
        self.replica.review(&Default::default())
    }
}

/// A replica's collector, with a clock that the test moves.
pub struct Sweeper {
    replica: Arc<Replica>,
    collector: Collector,
    clock: Instant,
    pub now: Timestamp,
}

impl Sweeper {
    pub fn on(it: &ReplicaFixture) -> Self {
        let (replica, collector) = (it.replica.clone(), Collector::default());
        Self { replica, collector, clock: Instant::now(), now: Timestamp::now() }
    }

    pub fn step(&mut self) -> Result<()> {
        self.replica.observe(Duration::ZERO)?;
        self.step_unprompted()
    }

    pub fn step_unprompted(&mut self) -> Result<()> {
        self.collector.step(&self.replica, &Default::default(), (self.now, self.clock))
    }

    pub fn wait_out_the_grace(&mut self) {
        self.clock += 5 * Timing::default().window;
    }

    /// Begins a round, and sees it announced.
    pub fn announce(&mut self) {
        self.now = self.now.after(2 * Timing::default().interval);
        self.step().and_then(|()| self.step()).unwrap();
    }

    pub fn finish(&mut self) {
        self.wait_out_the_grace();
        self.step().unwrap();
    }

    pub fn round(&mut self) {
        self.announce();
        self.finish();
    }
}
