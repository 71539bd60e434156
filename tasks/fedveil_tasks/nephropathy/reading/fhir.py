"""A FHIR R4 export as facts: each resource in its latest version, and each person under one id."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from fedveil.tables.loading import Loaded
from fedveil_tasks.nephropathy.reading.attachments import stage
from fedveil_tasks.nephropathy.reading.facts import Export, Kind, facts_table
from fedveil_tasks.nephropathy.reading.fhir_files import FAULTS, WHERE, resources_in
from fedveil_tasks.nephropathy.reading.fhir_resources import CORRECTED, Fact, Interpreter
from fedveil_tasks.nephropathy.reading.reader import Reader

_COLUMNS = ("position", "id", "resource", "version", "standing", *Fact._fields)


def load_fhir(reader: Reader, path: Path) -> Export:
    database = reader.database
    stage(reader, "resources", _COLUMNS, _rows_in(reader, path))
    # A resource is known by its patient too, so that no patient's record can displace another's.
    database.execute("CREATE TABLE facts AS SELECT *, patient_of(id) AS person FROM resources; DROP TABLE resources")
    _count_respelt_ids(reader)
    _keep_latest_versions(reader, "kind IN ('person', 'link')")
    _apply_deletions(reader)
    groups = _same_people(reader)
    if groups:
        pairs = [(other, group[0]) for group in groups for other in group[1:]]
        database.execute(
            "UPDATE facts SET person = kept FROM (SELECT unnest(?) AS other, unnest(?) AS kept) WHERE person = other",
            list(map(list, zip(*pairs, strict=True))),
        )
    _keep_latest_versions(reader, "kind NOT IN ('person', 'link', 'medicine', 'deletion')")
    _keep_corrections(reader)
    database.execute(
        """
        UPDATE facts SET value = name
        FROM (SELECT resource AS medicine, max(value) AS name FROM facts WHERE kind = 'medicine' GROUP BY ALL)
        WHERE kind = 'text' AND value ISNULL AND code = medicine;
        -- An age at onset stands for the last day of that year of life.
        UPDATE facts SET date = try((born + to_years(unit::DOUBLE::INT + 1) - INTERVAL 1 DAY)::DATE::VARCHAR)
        FROM (
            SELECT person AS whose, max(try_cast(if(length(date) = 4, date || '-12-31', date) AS DATE)) AS born
            FROM facts WHERE kind = 'person' GROUP BY ALL
        )
        WHERE kind = 'diagnosis' AND date ISNULL AND unit NOTNULL AND person = whose
        """
    )

    def of_kind(kind: Kind) -> Loaded:
        # Of a merged patient's Patient resources, the one that stays goes first.
        order = "patient_of(id) != person, position::BIGINT DESC" if kind == "person" else "rowid"
        return facts_table(reader, f"fhir_{kind}", f"FROM facts WHERE kind = '{kind}' ORDER BY {order}")

    kinds: tuple[Kind, ...] = ("person", "value", "diagnosis", "text", "seen")
    export = Export([(WHERE, kind, of_kind(kind)) for kind in kinds], groups, lists_diagnoses=True)
    database.execute("DROP TABLE facts")
    return export


def _rows_in(reader: Reader, path: Path) -> Iterator[tuple[str, ...]]:
    interpreter = Interpreter(reader)
    for position, resource, bundled in resources_in(reader, path):
        try:
            rows = None if resource is None else interpreter.rows_of(position, resource, bundled)
        except FAULTS:
            rows = None
        reader.findings.tally(WHERE, lost=rows is None, among=1)
        if rows is None:
            reader.findings.count(WHERE, "that cannot be read", [position])
            rows = interpreter.rows_of_unreadable(resource, bundled)
        yield from ((str(position), *row) for row in rows)


def _count_respelt_ids(reader: Reader) -> None:
    query = "SELECT position::BIGINT FROM facts WHERE kind = 'person' QUALIFY id != min(id) OVER (PARTITION BY person)"
    reader.findings.count(
        WHERE,
        "Patient(s) that count as one with another, whose id differs only in letter case or leading zeros",
        [position for (position,) in reader.database.execute(query).fetchall()],
    )


def _keep_latest_versions(reader: Reader, among: str) -> None:
    # Where nothing shows that one is later, two facts are one only if they agree in what and when they are about.
    same = "PARTITION BY person, resource, kind, if(kind = 'diagnosis', NULL, code), date"
    _drop(
        reader,
        "that a later version or a copy replaces",
        f"SELECT rowid FROM facts WHERE resource NOTNULL AND {among} "
        "QUALIFY version < max(version) OVER (PARTITION BY person, resource) OR position != first(position) OVER "
        f"({same}, if(kind IN ('link', 'diagnosis'), concat(code, value), NULL) "
        "ORDER BY version DESC, result_date DESC, position::BIGINT DESC)",
    )


def _apply_deletions(reader: Reader) -> None:
    """Drops each version of a deleted resource, unless its time or else its number shows that it came later.

    A DELETE names no patient, so it does the same to each patient's versions, whatever others have. A deleted
    Patient's links stay, because an opt-out and a budget follow them.
    """
    if not reader.database.execute("SELECT 1 FROM facts WHERE kind = 'deletion' LIMIT 1").fetchall():
        return
    time, number = (f"nullif(try_cast(split_part(version, ' ', {part}) AS DOUBLE), 0)" for part in (1, 2))
    deletions = (
        f"SELECT resource AS name, max({time}) AS at_time, max({number}) AS at_number "
        "FROM facts WHERE kind = 'deletion' GROUP BY ALL"
    )
    _drop(
        reader,
        "that a DELETE removes",
        f"SELECT facts.rowid FROM facts JOIN ({deletions}) ON name = split_part(resource, '#', 1) "
        f"WHERE kind NOT IN ('deletion', 'link') AND NOT coalesce({time} > at_time, {number} > at_number, false)",
    )


def _keep_corrections(reader: Reader) -> None:
    """A correction may be a resource of its own, for the same test at the same time."""
    # A cast would raise for a zone's name that it does not know.
    is_instant = r"regexp_full_match(date, '\d{4}-\d\d-\d\dT[\d:.]{8,18}(Z|[-+]\d\d:\d\d)')"
    moment = f"CASE WHEN {is_instant} THEN try_cast(date AS TIMESTAMPTZ)::VARCHAR ELSE date END"
    order = f"standing DESC, if(standing = '{CORRECTED}', result_date, NULL) DESC"
    _drop(
        reader,
        "result(s) that a final or corrected one replaces",
        "SELECT rowid FROM facts WHERE kind = 'value' AND date NOTNULL "
        f"QUALIFY rank() OVER (PARTITION BY person, code, {moment} ORDER BY {order}) > 1",
    )


def _drop(reader: Reader, why: str, query: str) -> None:
    found = reader.database.execute(f"DELETE FROM facts WHERE rowid IN ({query}) RETURNING position::BIGINT AS p")
    reader.findings.pass_over(WHERE, why, sorted(set(found.fetchnumpy()["p"].tolist())))


def _same_people(reader: Reader) -> list[list[str]]:
    """The ids that links join, in groups. Each group is one person, whose first id is the one that stays.

    Every type of link says that two resources are about the same person, and one side's word is enough.
    """
    query = "SELECT person, patient_of(value), code, position::BIGINT FROM facts WHERE kind = 'link' AND NOT blank"
    links = [each for each in reader.database.execute(query).fetchall() if each[0] and each[1]]
    if not links:
        return []
    reader.findings.pass_over(
        WHERE, "Patient(s) linked to another, with whom they are one", sorted({e[3] for e in links})
    )
    neighbours: dict[str, list[str]] = defaultdict(list)
    for own, other, _, _ in links:
        neighbours[own].append(other)
        neighbours[other].append(own)
    replaced = {other if kind == "replaces" else own for own, other, kind, _ in links if kind != "seealso"}
    query = "SELECT person, bool_or(code NOTNULL) FROM facts WHERE kind = 'person' GROUP BY ALL"
    is_inactive = dict(reader.database.execute(query).fetchall())

    def precedence(each: str) -> tuple[bool, bool, bool, str]:
        return each not in is_inactive, each in replaced, is_inactive.get(each, True), each

    groups = []
    for first in list(neighbours):
        group, waiting = [], [first]
        while waiting:
            if (each := waiting.pop()) in neighbours:
                group.append(each)
                waiting += neighbours.pop(each)
        if len(group) > 1:
            groups.append(sorted(group, key=precedence))
    return groups
