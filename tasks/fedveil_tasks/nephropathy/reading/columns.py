"""What a table's columns mean. That follows from its headers and the settings alone, which no patient can change."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from fedveil.errors import FedveilError
from fedveil.tables.headers import Wanted, simplify
from fedveil.tables.loading import Table
from fedveil_tasks.nephropathy.catalogue import Catalogue
from fedveil_tasks.nephropathy.reading.findings import Findings
from fedveil_tasks.nephropathy.reading.units import Units

# Headers beside the catalogue's that can say whose a row is. The catalogue's own list is fixed by a site's ledger.
_OTHER_ID = re.compile(
    r"(unique|anon|study|local)?(patient|patienten|pat|pt|person|subject|subj|participant|member)"
    r"(id|uid|nbr|no|nr|num|number|code|key|identifier|mrn|mrnid)"
    r"|(nhs|chi|hospital|medicalrecord)(no|number)|(unique)?pid|usubjid|empi|participant|subject|recordid"
)
_REDCAP = {"redcapeventname", "redcaprepeatinstrument", "redcaprepeatinstance", "redcapdataaccessgroup"}
_URINALYSIS = re.compile(
    r"(urine|urinary|ua)?(specificgravity|sg|puscells?|puscellclumps|nitrites?|urobilinogen|leu[ck]ocyteesterase|casts)"
    r"|.*dipstick(?!prot).*"
)
# A urinalysis has these too, under the same names as the tests of blood.
_ALSO_IN_URINE = {"albumin", "glucose", "bilirubin", "leukocytes", "wbc"}
_BRACKETED = re.compile(r"([^(\[]{1,80})[(\[](.{1,60})[)\]]\s*")
_SUFFIXED = re.compile(
    r"(?i)(.{1,80}?)[ _,]+((?:[kmun\u03bc]?(?:g|mol|kat)[ _/]|per[ _]|/)(?:[dmu\u03bc]?l|mm3|m?g|m?mol))"
)


@dataclass(frozen=True)
class ClinicalHeaders(Wanted):
    """Also finds a feature whose header states any unit that it can have, and an id under a less usual header."""

    units: Mapping[str, Units] = field(default_factory=dict)

    def positions(self, headers: Sequence[str]) -> dict[str, list[int]]:
        found = super().positions(headers)
        taken = {position for positions in found.values() for position in positions}
        for position, header in enumerate(headers):
            if position not in taken and (parts := split_unit(header)):
                for role in super().positions(parts[:1]).keys() - found.keys() - self.named.keys():
                    if role in self.units and self.units[role].find(parts[1]):
                        found[role] = [position]
        if "id" not in found and "id" not in self.named and (others := _other_ids(headers)):
            found["id"] = others[:1]
        return found


def split_unit(header: str) -> tuple[str, str] | None:
    """`WBC (/uL)` and `creatinine_mg_l` as a name and what may be a unit."""
    # This also narrows the wide brackets that Japanese keyboards type.
    header = unicodedata.normalize("NFKC", header[:200])
    if match := _BRACKETED.fullmatch(header):
        return match[1], match[2]
    if match := _SUFFIXED.fullmatch(header):
        return match[1], re.sub("(?i)^per[ _]|[ _]", "/", match[2])
    return None


def check_id(table: Table, named: Mapping[str, str], confirmed: Sequence[str], prefix: str = "") -> None:
    """Refuses a table with two columns that could each say whose a row is. The wrong one would protect a visit."""
    if not table.has("id") or "id" in named or simplify(chosen := table.header_of("id")) in map(simplify, confirmed):
        return
    rivals = [table.headers[position] for position in _other_ids(table.headers)]
    # Of the usual headers, only `id` may be a row's number. But REDCap fills any other in for one event alone.
    is_doubtful = simplify(chosen) == "id" or chosen in rivals or _is_redcap(table.headers)
    if is_doubtful and (rivals := [each for each in rivals if simplify(each) != simplify(chosen)]):
        setting = f"{prefix}columns"
        raise FedveilError(
            f"{table.path} has both {chosen!r} and {rivals[0]!r}, and either could be the patient's id. Privacy is per "
            f"patient, so name the one that is the same in all of a patient's rows: set {setting}.id in the site's "
            f"settings, or pass --column {prefix}id=HEADER."
        )


def urine_question(table: Table, name: str, prefix: str) -> str | None:
    """What to ask about a feature's column that may belong to the urinalysis beside it."""
    header = table.header_of(name)
    if simplify(header) not in _ALSO_IN_URINE:
        return None
    if beside := next((each for each in table.headers if _URINALYSIS.fullmatch(simplify(each))), None):
        return (
            f"The column {header!r} is not read: beside {beside!r}, it may be a urine dipstick. If it is {name} in "
            f"blood, name it under `{prefix}columns`, or pass --column {prefix}{name}=HEADER. "
            f'If not, set ignored = ["{name}"].'
        )
    return None


def unit_question(table: Table) -> str | None:
    """What to ask about a table of labs in which no column of units was found."""
    if header := next((each for each in table.headers if re.search("unit|uom", simplify(each))), None):
        return (
            f"The column {header!r} of the labs is not read. If it has each result's unit, name it under "
            "`labs.columns`, or pass --column labs.unit=HEADER."
        )
    return None


def sign_question(table: Table, name: str) -> str | None:
    """What to ask about a column that may have the < or > of a feature's values."""
    header = table.header_of(name)
    signs = {simplify(f"{header} {end}") for end in ("operator", "comparator", "modifier", "sign")}
    if beside := next((each for each in table.headers if simplify(each) in signs), None):
        return f"The column {beside!r} is not read. Export any < or > before the number in {header!r}."
    return None


def note_headers(findings: Findings, table: Table, roles: Sequence[str], prefix: str = "") -> None:
    for role in filter(table.has, roles):
        if (header := table.header_of(role)) not in (noted := findings.headers.setdefault(prefix + role, [])):
            noted.append(header)


def units_of(catalogue: Catalogue) -> dict[str, Units]:
    return {name: Units(feature) for name, feature in catalogue.columns.items() if feature.kind == "number"}


def _other_ids(headers: Sequence[str]) -> list[int]:
    """The positions. REDCap's first field is the record's id, whatever a project calls it."""
    first = [0] if _is_redcap(headers) and simplify(headers[0]) not in ("", "unnamed0", *_REDCAP) else []
    return [
        *first,
        *(n for n, header in enumerate(headers) if n not in first and _OTHER_ID.fullmatch(simplify(header))),
    ]


def _is_redcap(headers: Sequence[str]) -> bool:
    return any(simplify(header) in _REDCAP for header in headers)
