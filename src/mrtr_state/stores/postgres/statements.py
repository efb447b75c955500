"""The store's SQL."""

from typing import NamedTuple

from ...core.store import PAGE

SWEEP_EVERY = 100  # writes. A sweep takes twice as many rows, so it outruns them.

_GRANTEES = """
SELECT DISTINCT CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END
FROM pg_class, aclexplode(relacl) WHERE pg_class.oid = 'mrtr_state_v1'::regclass AND grantee <> relowner"""

# Workers that start together take turns under the lock. What default privileges grant is taken back in the same
# commit, since a role that can delete a record can make its key run again.
CREATE = f"""
DO $$ DECLARE other_role text; BEGIN
    PERFORM pg_advisory_xact_lock(hashtext('mrtr_state_v1'));
    CREATE TABLE mrtr_state_v1 (
        id text COLLATE "C" PRIMARY KEY, version bytea NOT NULL, data bytea NOT NULL, timeline text NOT NULL,
        written timestamptz NOT NULL, expires timestamptz NOT NULL
    );
    CREATE INDEX IF NOT EXISTS mrtr_state_v1_expires ON mrtr_state_v1 (expires);
    FOR other_role IN {_GRANTEES} LOOP
        EXECUTE 'REVOKE ALL ON mrtr_state_v1 FROM ' || other_role;
    END LOOP;
EXCEPTION WHEN duplicate_table THEN NULL;
END $$"""

# Roles that may write to the table although nobody need have chosen that.
DEFAULT_WRITERS = f"""{_GRANTEES}
AND privilege_type IN ('INSERT', 'UPDATE', 'DELETE', 'TRUNCATE') AND grantee <> quote_ident(current_user)::regrole
AND grantee IN (
    SELECT 0 UNION SELECT given.grantee FROM pg_default_acl, aclexplode(defaclacl) AS given
    WHERE defaclrole = relowner AND defaclnamespace IN (0, relnamespace) AND defaclobjtype = 'r'
) ORDER BY 1"""

SWEEP = f"""
DELETE FROM mrtr_state_v1 WHERE id IN (
    SELECT id FROM mrtr_state_v1 WHERE expires <= statement_timestamp()
    ORDER BY expires LIMIT {2 * SWEEP_EVERY} FOR UPDATE SKIP LOCKED
)"""

# A promotion changes the timeline at once, and a restart does not. A standby has none, and fails.
_TIMELINE = "left(pg_walfile_name(pg_current_wal_lsn()), 8)"
# A worker that does detect rollbacks trusts this stamp only on a server that was never promoted.
_FIRST_TIMELINE = "'00000001'"
_EXPIRES = "statement_timestamp() + make_interval(secs => %(ttl)s)"
_DURABLY = """RETURNING id,
    CASE current_setting('synchronous_commit') WHEN 'off' THEN set_config('synchronous_commit', 'on', true) END"""

_BATCH = """unnest(
    %(id)b::text[], %(expected)b::bytea[], %(version)b::bytea[], %(data)b::bytea[], %(ttl)b::float8[], %(claim)b::bool[]
) AS asked (id, expected, version, data, ttl, claim)"""
_BRIEF_LOCK_WAIT = "(SELECT set_config('lock_timeout', '100ms', true)) IS NOT NULL"
_OVERWRITE = """ON CONFLICT (id) DO UPDATE SET
    version = excluded.version, data = excluded.data, written = excluded.written, expires = excluded.expires"""


class Statements(NamedTuple):
    read: str
    page: str
    insert: str
    update: str
    insert_batch: str
    update_batch: str


def for_entries(*, detect_rollback: bool) -> Statements:
    stamp = _TIMELINE if detect_rollback else _FIRST_TIMELINE
    trusted = _TIMELINE if detect_rollback else "timeline"
    doubtful = "timeline <> now.timeline_now" if detect_rollback else "false"
    live = f"""
SELECT id, version, data, extract(epoch FROM statement_timestamp() - written)::float8, {doubtful}
FROM mrtr_state_v1, (SELECT {stamp} AS timeline_now) AS now WHERE expires > statement_timestamp()"""
    if_free = f"""{_OVERWRITE},
    timeline = CASE WHEN kept.expires <= excluded.written THEN excluded.timeline ELSE kept.timeline END
WHERE kept.expires <= excluded.written OR kept.version = excluded.version {_DURABLY}"""
    insert = f"""
INSERT INTO mrtr_state_v1 AS kept VALUES (%(id)s, %(version)s, %(data)b, {stamp}, statement_timestamp(), {_EXPIRES})
{if_free}"""
    update = f"""
UPDATE mrtr_state_v1 SET version = %(version)s, data = %(data)b, written = statement_timestamp(), expires = {_EXPIRES}
WHERE id = %(id)s AND expires > statement_timestamp() AND CASE
    WHEN version = %(expected)s THEN NOT %(claim)s OR timeline = {trusted} ELSE version = %(version)s
END {_DURABLY}"""
    # Every worker takes its locks in the order of the ids, so two such batches cannot deadlock.
    insert_batch = f"""
INSERT INTO mrtr_state_v1 AS kept
SELECT id, version, data, {stamp}, statement_timestamp(), statement_timestamp() + make_interval(secs => ttl)
FROM {_BATCH} WHERE {_BRIEF_LOCK_WAIT} ORDER BY id COLLATE "C"
{if_free}"""
    # This one waits for no row. Each row that it inserts is there and locked, so each is an update by the index.
    # For UPDATE FROM, a plan made while the table was small would go on to scan all of it.
    update_batch = f"""
INSERT INTO mrtr_state_v1
SELECT id, version, data, timeline, statement_timestamp(), statement_timestamp() + make_interval(secs => ttl)
FROM {_BATCH}, LATERAL (
    SELECT timeline FROM mrtr_state_v1 AS kept WHERE kept.id = asked.id AND expires > statement_timestamp() AND CASE
        WHEN kept.version = expected THEN NOT claim OR timeline = {trusted} ELSE kept.version = asked.version
    END FOR UPDATE SKIP LOCKED
) AS locked
{_OVERWRITE} {_DURABLY}"""
    read, page = f"{live} AND id = %(id)s", f"{live} AND id > %(id)s ORDER BY id LIMIT {PAGE}"
    return Statements(read, page, insert, update, insert_batch, update_batch)
