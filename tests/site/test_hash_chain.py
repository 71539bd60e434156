"""A head that a privacy officer has noted must mean the same in every release.

The rows and the head were written by commit 10fe89b, the first release.
"""

import hashlib
import json
import sqlite3
from contextlib import closing
from datetime import datetime

import time_machine

from fedveil_client.ledger.audit_log import AuditLog
from support.commands import fedveil, refusal

AT = "2025-01-02T03:04:05.678901+00:00"
ENTRIES = [
    (1, AT, "created", "", '{"chain": "abababababababababababababababab"}'),
    (2, AT, "refuse", "0123abcd", r'{"code": "JOB_INVALID", "reason": "Z\u00fcrich said \"no\"\n"}'),
    (3, AT, "charge", "0123abcd", '{"z": [0.1, 1e-06, 3], "a": null, "b": true}'),
]
HASHES = [
    "8099860d1e24c8cd7b3ace9bd20dc4d4fd0aa89527f2ec87ef167ff4fe36a084",
    "05b1e8985b358ce5260e7c9cb14bfa1f12f7760a52dfca37bfc343b3c324797f",
    "0f595c3852e278a118e2ec31aabf96fcb966cbc85084ab92813e9588ccba99c9",
]
ROWS = [(*entry, digest) for entry, digest in zip(ENTRIES, HASHES, strict=True)]


def write_ledger(folder, rows):
    with closing(sqlite3.connect(folder / "ledger.sqlite")) as database, database:
        database.execute("PRAGMA user_version = 1")
        database.execute("CREATE TABLE entries (number INTEGER PRIMARY KEY, at, kind, job, detail, hash)")
        database.executemany("INSERT INTO entries VALUES (?, ?, ?, ?, ?, ?)", rows)
    (folder / "ledger.head").write_text(json.dumps({"version": 1, "number": len(rows), "hash": rows[-1][-1]}))


def test_a_chain_that_is_built_as_the_reference_says_has_the_released_hashes_and_verifies(tmp_path):
    rows, previous = [], ""
    for entry in ENTRIES:
        previous = hashlib.sha256(json.dumps([previous, *entry]).encode()).hexdigest()
        rows.append((*entry, previous))
    assert rows == ROWS
    write_ledger(tmp_path, rows)
    done = fedveil("site", "verify", "--ledger", tmp_path, "--head", HASHES[1])
    assert done.returncode == 0, done.stderr
    assert f"Head: {HASHES[2]}" in done.stdout


def test_the_hash_covers_the_stored_text_of_a_detail_and_not_its_meaning(tmp_path):
    *start, detail, digest = ROWS[2]
    write_ledger(tmp_path, [*ROWS[:2], (*start, detail.replace(" ", ""), digest)])
    assert "entry 3 was edited" in refusal("site", "verify", "--ledger", tmp_path)


def test_new_entries_are_written_as_the_release_wrote_them(tmp_path):
    write_ledger(tmp_path, ROWS[:1])
    log = AuditLog(tmp_path)
    with time_machine.travel(datetime.fromisoformat(AT), tick=False):
        for _, _, kind, job, detail in ENTRIES[1:]:
            log.read_new()
            log.append(kind, job, json.loads(detail))
    with closing(sqlite3.connect(tmp_path / "ledger.sqlite")) as database:
        assert database.execute("SELECT * FROM entries ORDER BY number").fetchall() == ROWS
    assert json.loads((tmp_path / "ledger.head").read_text()) == {"version": 1, "number": 3, "hash": HASHES[2]}
