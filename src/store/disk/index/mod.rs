//! The SQLite index: who refers to what, and what to evict next. It holds no text and is never
//! the truth, so a commit does not wait for it to reach the disk. It must be synced before a file
//! that it once listed is removed.

mod audit;
mod change;
mod counts;
mod lists;
mod query;
mod rows;
mod sql;

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parking_lot::Mutex;
use rusqlite::{Connection, ErrorCode};

pub use rows::{LedgerRow, Presence, StateRow, Totals};

use self::change::Change;
use self::sql::Sql;
use super::files::private;
use super::folder::failed;
use crate::domain::{Error, ErrorKind, Result};
use crate::store::eviction::Guarantee;
use crate::store::format::Key;
use crate::store::locks::{PATIENCE, closed, lock, stalled};

/// To be raised with any change to the tables or to what they mean. Any other version is rebuilt.
const SCHEMA_VERSION: i64 = 5;
/// Small, because a commit changes a few bytes in each of many scattered pages.
const PAGE_BYTES: u64 = 1024;

pub struct Index {
    path: PathBuf,
    log_bytes: u64,
    guarantee: Guarantee,
    /// Readers have their own connection, so a look-up never waits for a write.
    reader: Mutex<Option<Connection>>,
    writer: Mutex<Option<Connection>>,
    sizes: Mutex<Sizes>,
    broken: AtomicBool,
}

#[derive(Default)]
struct Sizes {
    tenants: HashMap<Key, Totals>,
    all: Totals,
    file_bytes: u64,
}

impl Index {
    /// One that is absent, unfinished, unreadable or at odds with itself opens as broken, to be rebuilt.
    pub fn open(folder: &Path, log_bytes: u64, guarantee: Guarantee) -> Self {
        let index = Self {
            path: folder.join("index.sqlite"),
            log_bytes,
            guarantee,
            reader: Mutex::default(),
            writer: Mutex::default(),
            sizes: Mutex::default(),
            broken: AtomicBool::new(false),
        };
        let version = |db: &Connection| db.query_row("PRAGMA user_version", [], |row| row.get(0));
        let usable = index.path.exists()
            && index.connect("").is_ok()
            && index.read(version) == Ok(SCHEMA_VERSION)
            && index.read(audit::counts_agree) == Ok(true)
            && index.write(|_| Ok(())).is_ok();
        index.broken.store(!usable, Relaxed);
        index
    }

    fn connect(&self, schema: &str) -> Result<()> {
        // SQLite gives its log the mode of the main file.
        private().open(&self.path).map_err(failed)?;
        let open = |setup: &str| -> Sql<Connection> {
            let db = Connection::open(&self.path)?;
            db.busy_timeout(PATIENCE)?;
            db.set_prepared_statement_cache_capacity(64);
            db.execute_batch(setup)?;
            Ok(db)
        };
        let setup = format!(
            "PRAGMA page_size = {PAGE_BYTES}; PRAGMA auto_vacuum = FULL; PRAGMA journal_mode = WAL;
             PRAGMA synchronous = NORMAL; PRAGMA secure_delete = ON; PRAGMA temp_store = MEMORY;
             PRAGMA wal_autocheckpoint = {}; PRAGMA journal_size_limit = {};
             BEGIN; {schema} COMMIT;",
            self.log_bytes / PAGE_BYTES,
            self.log_bytes,
        );
        *self.writer.lock() = Some(open(&setup).map_err(|error| self.explain(error))?);
        *self.reader.lock() = Some(open("").map_err(|error| self.explain(error))?);
        Ok(())
    }

    /// Starts again from nothing. Until `finish_rebuild`, a restart starts again too.
    pub(in crate::store::disk) fn start_rebuild(&self) -> Result<()> {
        self.close();
        for suffix in ["sqlite", "sqlite-wal", "sqlite-shm"] {
            match std::fs::remove_file(self.path.with_extension(suffix)) {
                Err(error) if error.kind() != std::io::ErrorKind::NotFound => Err(failed(error))?,
                _ => {}
            }
        }
        *self.sizes.lock() = Sizes::default();
        self.connect(include_str!("schema.sql"))
    }

    pub(in crate::store::disk) fn finish_rebuild(&self) -> Result<()> {
        self.with(&self.writer, |db| db.pragma_update(None, "user_version", SCHEMA_VERSION))?;
        self.broken.store(false, Relaxed);
        self.sync()
    }

    pub fn is_broken(&self) -> bool {
        self.broken.load(Relaxed)
    }

    pub(in crate::store::disk) fn close(&self) {
        self.reader.lock().take();
        self.writer.lock().take();
    }

    fn explain(&self, error: rusqlite::Error) -> Error {
        match error.sqlite_error_code() {
            Some(ErrorCode::DiskFull) => failed(std::io::ErrorKind::StorageFull.into()),
            Some(ErrorCode::SystemIoFailure | ErrorCode::CannotOpen | ErrorCode::DatabaseBusy) => {
                failed(std::io::Error::other(error))
            }
            _ => {
                self.broken.store(true, Relaxed);
                ErrorKind::Unavailable.because(format!(
                    "the store's index is damaged ({error}) and is being rebuilt; try again"
                ))
            }
        }
    }

    fn with<T>(
        &self,
        connection: &Mutex<Option<Connection>>,
        work: impl FnOnce(&mut Connection) -> Sql<T>,
    ) -> Result<T> {
        let mut guard = lock(connection)?;
        work(guard.as_mut().ok_or_else(closed)?).map_err(|error| self.explain(error))
    }

    fn read<T>(&self, query: impl FnOnce(&Connection) -> Sql<T>) -> Result<T> {
        self.with(&self.reader, |db| query(&*db.transaction()?))
    }

    /// One transaction.
    pub(in crate::store::disk) fn write<T>(
        &self,
        work: impl FnOnce(&mut Change) -> Sql<T>,
    ) -> Result<T> {
        self.with(&self.writer, |db| {
            let transaction = db.transaction()?;
            let mut change = Change::new(&transaction, self.guarantee);
            let outcome = work(&mut change)?;
            change.finish()?;
            let tenants = rows::totals(&transaction)?;
            transaction.commit()?;
            let pages: i64 = db.query_row("PRAGMA page_count", [], |row| row.get(0))?;
            let all = tenants.values().fold(Totals::default(), |sum, one| sum.plus(*one));
            *self.sizes.lock() = Sizes { tenants, all, file_bytes: pages as u64 * PAGE_BYTES };
            Ok(outcome)
        })
    }

    /// Makes every commit durable and empties the log, which is what scrubs deleted rows.
    pub(in crate::store::disk) fn sync(&self) -> Result<()> {
        let checkpoint = "PRAGMA wal_checkpoint(TRUNCATE)";
        let busy = self.with(&self.writer, |db| db.query_row(checkpoint, [], |row| row.get(0)))?;
        if busy { Err(stalled()) } else { Ok(()) }
    }

    /// One tenant's, or the whole store's.
    pub fn totals(&self, tenant: Option<Key>) -> Totals {
        let sizes = self.sizes.lock();
        tenant.map_or(sizes.all, |tenant| sizes.tenants.get(&tenant).copied().unwrap_or_default())
    }

    pub fn file_bytes(&self) -> u64 {
        self.sizes.lock().file_bytes
    }
}
