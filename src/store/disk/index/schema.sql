-- Everything here can be rebuilt from the ledgers and the states' manifests.

CREATE TABLE totals (
    tenant BLOB PRIMARY KEY,
    bytes INTEGER NOT NULL DEFAULT 0,
    kept INTEGER NOT NULL DEFAULT 0,     -- bytes that no eviction can free
    garbage INTEGER NOT NULL DEFAULT 0,  -- bytes that nothing refers to
    snapshots INTEGER NOT NULL DEFAULT 0,
    conversations INTEGER NOT NULL DEFAULT 0
) WITHOUT ROWID;

CREATE TABLE holdings (
    tenant BLOB,
    owner_kind INTEGER,
    states INTEGER NOT NULL,
    size INTEGER NOT NULL,
    PRIMARY KEY (tenant, owner_kind)
) WITHOUT ROWID;

-- Files in objects/. One that is referred to but absent has no bytes.
CREATE TABLE objects (
    key BLOB PRIMARY KEY,
    tenant BLOB NOT NULL,
    bytes INTEGER NOT NULL DEFAULT 0,
    refs INTEGER NOT NULL DEFAULT 0,
    kept INTEGER NOT NULL DEFAULT 0
) WITHOUT ROWID;
CREATE INDEX garbage ON objects (key) WHERE refs = 0;

-- Stretches of the states' lists of files. One that is in use counts once for each of its members.
CREATE TABLE groups (
    key BLOB NOT NULL UNIQUE,
    members BLOB NOT NULL,
    refs INTEGER NOT NULL,
    kept INTEGER NOT NULL
);

CREATE TABLE states (
    key BLOB NOT NULL UNIQUE,
    tenant BLOB NOT NULL,
    masked_id BLOB NOT NULL,
    owner BLOB,  -- absent, as its kind is, until the manifest has been read
    owner_kind INTEGER,
    parent BLOB,
    children INTEGER NOT NULL,
    created INTEGER NOT NULL,
    used INTEGER NOT NULL,
    presence INTEGER NOT NULL,
    size INTEGER NOT NULL,
    saves INTEGER NOT NULL,
    turns INTEGER NOT NULL,
    lines INTEGER NOT NULL,
    rank INTEGER NOT NULL,
    score INTEGER,  -- absent when there is nothing to evict
    texts BLOB NOT NULL,
    pieces BLOB NOT NULL,
    prefixes BLOB NOT NULL,
    lacking_end BLOB  -- its last checkpoint, if that is not among its pieces
);
CREATE INDEX victims ON states (rank, score) WHERE score IS NOT NULL;
CREATE INDEX owners ON states (owner) WHERE owner IS NOT NULL;

-- `state` is a rowid in `states`, so the newest comes last.
CREATE TABLE prefixes (prefix BLOB, state INTEGER, PRIMARY KEY (prefix, state)) WITHOUT ROWID;

CREATE TABLE pages (key BLOB NOT NULL UNIQUE, links BLOB NOT NULL);

CREATE TABLE ledgers (
    key BLOB NOT NULL UNIQUE,
    tenant BLOB NOT NULL,
    position BLOB,  -- its place in a listing; only a conversation has one
    origin BLOB,
    origin_kind INTEGER,
    response BLOB,  -- the state of a stored response
    has_names INTEGER NOT NULL,
    ahead INTEGER NOT NULL,
    updated INTEGER NOT NULL,
    due INTEGER,    -- when something in it next expires
    bytes INTEGER NOT NULL,
    snapshots INTEGER NOT NULL,
    copy BLOB NOT NULL,  -- the file, sealed: for listings, and in case the file is damaged
    links BLOB NOT NULL
);
CREATE INDEX listing ON ledgers (tenant, position) WHERE position IS NOT NULL;
CREATE INDEX latest ON ledgers (tenant, updated, key) WHERE position IS NOT NULL;
CREATE INDEX forks ON ledgers (origin) WHERE origin IS NOT NULL;
CREATE INDEX responses ON ledgers (response) WHERE response IS NOT NULL;
CREATE INDEX responses_by_age ON ledgers (updated) WHERE response IS NOT NULL;
CREATE INDEX unsaved ON ledgers (updated) WHERE position IS NOT NULL AND NOT has_names;
CREATE INDEX unsent ON ledgers (key) WHERE ahead;
CREATE INDEX dues ON ledgers (due) WHERE due IS NOT NULL;

CREATE TABLE damaged (key BLOB PRIMARY KEY) WITHOUT ROWID;

-- Files of a newer format. While there is one, nothing is collected.
CREATE TABLE newer (key BLOB PRIMARY KEY) WITHOUT ROWID;
