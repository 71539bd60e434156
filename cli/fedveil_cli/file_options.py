"""The options that say how to read a file, and how to fit a job to it and divide it between sites."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from fedveil.errors import FedveilError

if TYPE_CHECKING:
    from fedveil.job import Job
    from fedveil.simulation.protocol import Split


def _reading(text: str, *names: str, metavar: str | None = None) -> Any:
    return Option(*names, help=text, metavar=metavar, rich_help_panel="How to read the file")


def _of_trips(text: str, *names: str, metavar: str | None = None) -> Any:
    return Option(*names, help=text, metavar=metavar, rich_help_panel="How to read trips")


def _of_charts(text: str, *names: str, metavar: str | None = None) -> Any:
    return Option(*names, help=text, metavar=metavar, rich_help_panel="How to read patients")


def _of_job(text: str, metavar: str | None = None) -> Any:
    return Option(help=text, metavar=metavar, rich_help_panel="Changes to the job")


def _of_sites(text: str, metavar: str | None = None) -> Any:
    return Option(help=text, metavar=metavar, rich_help_panel="The sites")


Texts = list[str] | None
_ATTACHMENTS = ("labs", "notes", "fundus", "histology")


@dataclass(frozen=True)
class _TableReading:
    """Each stands for a key of a site's [datasets.NAME] table."""

    column: Annotated[
        Texts, _reading("Name a column, such as pickup_time=Began or labs.code=Test.", metavar="ROLE=HEADER")
    ] = None
    value: Annotated[
        Texts, _reading("Explain a code, such as occupied=2 for trips, or sex.1=male for patients.", metavar="A=B")
    ] = None
    date_order: Annotated[str | None, _reading("month-first, day-first or year-first.", metavar="ORDER")] = None
    encoding: Annotated[str | None, _reading("Of a text file, such as cp932. The default is utf-8.")] = None
    sheet: Annotated[Texts, _reading("A workbook's sheet to read.", metavar="NAME")] = None
    header: Annotated[
        str | None, _reading("The header line that a file lacks, with its separator.", metavar="A,B,C")
    ] = None

    def keys(self) -> dict[str, Any]:
        """Those that were given."""
        return {key: value for key, value in self._keys().items() if value}

    def _keys(self) -> dict[str, Any]:
        keys: dict[str, Any] = {"columns": {}, "values": {}, "sheets": self.sheet}
        for role, header in _pairs("--column", "ROLE=HEADER", self.column):
            table, is_attached, own = role.partition(".")
            if is_attached and table not in _ATTACHMENTS:
                raise FedveilError(f"--column: {table!r} is none of: {', '.join(_ATTACHMENTS)}.")
            (keys.setdefault(table, {"columns": {}}) if is_attached else keys)["columns"][own or role] = header
        for name, meaning in _pairs("--value", "MEANING=WORD or FEATURE.WORD=MEANING", self.value):
            feature, has_word, word = name.partition(".")
            earlier = keys["values"].get(feature)
            keys["values"][feature] = (
                (earlier if isinstance(earlier, dict) else {}) | {word: meaning} if has_word else meaning
            )
        return keys | self._same("header", "date_order", "encoding")

    def _same(self, *names: str) -> dict[str, Any]:
        values = {name: getattr(self, name) for name in names}
        return {name: value.absolute() if isinstance(value, Path) else value for name, value in values.items()}


@dataclass(frozen=True)
class TripReading(_TableReading):
    times_in_utc: Annotated[bool, _of_trips("Times without an offset are UTC, not local.", "--times-in-utc")] = False
    zones: Annotated[Path | None, _of_trips("Centroids or GeoJSON, for zone ids.", metavar="FILE")] = None
    zone_column: Annotated[str | None, _of_trips("The zones' id, in that file.", metavar="NAME")] = None
    traces: Annotated[Path | None, _of_trips("GPS fixes that locate the rows.", metavar="FILE")] = None
    trace_column: Annotated[Texts, _of_trips("Name a column of the traces.", metavar="ROLE=HEADER")] = None
    vehicle_per_file: Annotated[bool, _of_trips("Each file is one vehicle's.", "--vehicle-per-file")] = False

    def _keys(self) -> dict[str, Any]:
        own = self._same("times_in_utc", "zones", "zone_column", "traces", "vehicle_per_file")
        return (
            super()._keys() | own | {"trace_columns": dict(_pairs("--trace-column", "ROLE=HEADER", self.trace_column))}
        )


@dataclass(frozen=True)
class ChartReading(_TableReading):
    labs: Annotated[Path | None, _of_charts("A table of dated lab values.", metavar="FILE")] = None
    notes: Annotated[Path | None, _of_charts("A table of dated notes.", metavar="FILE")] = None
    fundus: Annotated[Path | None, _of_charts("A table of photographs' files, or their folder.", metavar="PATH")] = None
    histology: Annotated[Path | None, _of_charts("The same for tissue patches.", metavar="PATH")] = None
    records: Annotated[Path | None, _of_charts("FHIR or OMOP records of the table's patients.", metavar="PATH")] = None
    index_date: Annotated[str | None, _of_charts("Of every row, if no column has it.", metavar="YYYY-MM-DD")] = None
    all_before_index: Annotated[
        bool, _of_charts("Records without dates were all known at the index date.", "--all-before-index")
    ] = False
    unit: Annotated[Texts, _of_charts("A column's unit, such as creatinine=umol/L.", metavar="NAME=UNIT")] = None
    code: Annotated[Texts, _of_charts("A test's own code, such as 50912=creatinine.", metavar="CODE=NAME")] = None
    decimal_comma: Annotated[
        bool | None, _of_charts("Whether 1,200 is 1.2 or 1200.", "--decimal-comma/--decimal-point")
    ] = None
    encoders: Annotated[Path | None, _of_charts("Pretrained weights, in place of the hub.", metavar="FOLDER")] = None
    opt_out: Annotated[Path | None, _of_charts("The ids of patients to leave out.", metavar="FILE")] = None

    def keys(self) -> dict[str, Any]:
        return super().keys() | ({} if self.decimal_comma is None else {"decimal_comma": self.decimal_comma})

    def _keys(self) -> dict[str, Any]:
        keys = super()._keys() | self._same("records", "index_date", "encoders", "opt_out")
        for name, path in self._same(*_ATTACHMENTS).items():
            if path:
                keys[name] = keys.get(name, {}) | {"path": path, "all_before_index": self.all_before_index}
        units, codes = _pairs("--unit", "NAME=UNIT", self.unit), _pairs("--code", "CODE=NAME", self.code)
        return keys | {"units": dict(units), "codes": dict(codes)}


@dataclass(frozen=True)
class Reading(ChartReading, TripReading):
    """For a command that takes either task's files."""


@dataclass(frozen=True)
class JobChanges:
    rounds: Annotated[int | None, _of_job("The rounds. Epsilon stays; the noise follows.", "N")] = None
    patience: Annotated[str | None, _of_job("Stop after so many rounds without gain.", "N|none")] = None
    area: Annotated[str | None, _of_job("The area, in degrees.", "SOUTH,WEST,NORTH,EAST")] = None
    start: Annotated[str | None, _of_job("The first day.", "YYYY-MM-DD")] = None
    end: Annotated[str | None, _of_job("The first day that is not read.", "YYYY-MM-DD")] = None
    timezone: Annotated[str | None, _of_job("The time zone, such as America/New_York.")] = None
    evaluate_on: Annotated[str | None, _of_job("Score the validation part while tuning.", "test|validation")] = None

    def applied_to(self, job_file: Path) -> "Job":
        """For one run, so it does not recur."""
        from fedveil.job import UNSET, Job

        patience: object = self.patience
        if self.patience is not None:
            if self.patience.lower() != "none" and not (self.patience.isdecimal() and len(self.patience) < 10):
                raise FedveilError("--patience takes a number of rounds, or none.")
            patience = int(self.patience) if self.patience.isdecimal() else UNSET
        task = {key: getattr(self, key) for key in ("start", "end", "timezone", "evaluate_on")}
        changes = {
            "training": {"rounds": self.rounds, "patience": patience},
            "task": task | {"area": parse_area(self.area)},
        }
        return Job.from_file(job_file, changes).model_copy(update={"recur": None})


@dataclass(frozen=True)
class Division:
    site_column: Annotated[str | None, _of_sites("Names each row's site. Without it, the sites are artificial.")] = None
    sites: Annotated[int | None, _of_sites("Take the N largest, or make N artificial ones (4 by default).", "N")] = None
    opened: Annotated[Texts, _of_sites("A site's first day with records.", "SITE=DATE")] = None
    closed: Annotated[Texts, _of_sites("A site's first day without records.", "SITE=DATE")] = None
    gap: Annotated[Texts, _of_sites("A site has no records from START up to END.", "SITE=START..END")] = None

    def of(self, data: Path, reading: Reading) -> "Split":
        from fedveil.simulation.protocol import Split

        declared: dict[str, dict[str, Any]] = {}
        for key, given in (("opened", self.opened), ("closed", self.closed)):
            for site, day in _pairs(f"--{key}", "SITE=DATE", given):
                declared.setdefault(site.lower(), {})[key] = day
        for site, span in _pairs("--gap", "SITE=START..END", self.gap):
            start, _, end = span.partition("..")
            declared.setdefault(site.lower(), {}).setdefault("gaps", []).append({"start": start, "end": end})
        return Split(data, self.site_column, self.sites, reading.keys(), declared)


def parse_area(text: str | None) -> dict[str, float] | None:
    if text is None:
        return None
    try:
        return dict(zip(("south", "west", "north", "east"), map(float, text.split(",")), strict=True))
    except ValueError:
        raise FedveilError("--area takes SOUTH,WEST,NORTH,EAST in degrees, such as 40.5,-74.3,41,-73.7.") from None


def _pairs(option: str, form: str, given: Texts) -> list[tuple[str, str]]:
    parts = [text.partition("=") for text in given or []]
    if not all(mark for _, mark, _ in parts):
        raise FedveilError(f"{option} takes {form}.")
    return [(key, value) for key, _, value in parts]
