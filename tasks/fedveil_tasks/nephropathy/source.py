"""A hospital's [datasets.NAME] table: where its records are, and how they were saved."""

from collections.abc import Mapping
from datetime import date
from pathlib import Path
from typing import Any, Self

from pydantic import Field, ValidationInfo, field_validator

from fedveil.config import Label, OptionalPath, SettingsPath
from fedveil.plugin import register
from fedveil.plugin.cohorts import CohortName
from fedveil.plugin.source import Source
from fedveil.tables.format import DateOrder, TableFormat
from fedveil.tables.headers import simplify
from fedveil_tasks.nephropathy import catalogue as catalogues
from fedveil_tasks.nephropathy.catalogue import Catalogue

_PINNED_ROLES = ("id", "first_seen")


class Attachment(TableFormat):
    """Records beside the patient table: a table of labs, notes or image files, or a folder of images."""

    path: SettingsPath
    columns: dict[str, Label] = Field(default_factory=dict)
    all_before_index: bool = False
    """For records without dates: the operator's word that each was known at the index date."""


class ClinicalFormat(TableFormat):
    columns: dict[str, Label] = Field(default_factory=dict)
    """The patient table's own headers, by feature or role."""
    units: dict[str, Label] = Field(default_factory=dict)
    """By feature, where neither the header nor the row states one."""
    values: dict[str, dict[Label, Label]] = Field(default_factory=dict)
    """By feature: the site's own words, and what each means."""
    codes: dict[Label, str] = Field(default_factory=dict)
    """The site's own codes of tests, and the feature of each."""
    date_order: DateOrder | None = None
    decimal_comma: bool | None = None
    index_date: date | None = None
    records: OptionalPath = None
    """FHIR or OMOP records of the table's patients."""
    labs: Attachment | None = None
    notes: Attachment | None = None
    fundus: Attachment | None = None
    histology: Attachment | None = None
    encoders: OptionalPath = None
    """A folder of pretrained weights. With it, nothing is downloaded."""
    opt_out: OptionalPath = None

    @property
    def files(self) -> list[Path]:
        """What is read beside the patient table."""
        attached = [each.path for each in (self.labs, self.notes, self.fundus, self.histology) if each]
        return [*attached, *filter(None, (self.records, self.opt_out))]


class NephropathySource(ClinicalFormat, Source):
    calendar_keys = ("cohort",)
    detected_keys = ("date_order",)
    live_keys = ("opt_out",)

    catalogue: str = catalogues.DEFAULT_CATALOGUE
    cohort: CohortName | None = None
    """Of the patients for whom no first_seen date is given."""

    @field_validator("catalogue")
    @classmethod
    def _beside_the_file(cls, name: str, info: ValidationInfo) -> str:
        context: dict[str, Any] = info.context or {"folder": Path()}
        return name if name in catalogues.shipped_names() else str((context["folder"] / name).absolute())

    @property
    def definitions(self) -> Catalogue:
        return catalogues.parse_catalogue(catalogues.read_catalogue(self.catalogue))

    def for_the_record(self) -> dict[str, Any]:
        """The table, with the headers under which its catalogue looks for ids and first_seen dates."""
        usual = self.definitions.usual_headers
        return super().for_the_record() | {"usual_headers": {role: list(usual[role]) for role in _PINNED_ROLES}}

    @classmethod
    def pins(cls, recorded: Mapping[str, Any]) -> dict[str, Any]:
        # The encoding decides how an id is spelt.
        pins = super().pins(recorded) | {key: recorded.get(key) for key in ("header", "encoding")}
        named = recorded.get("columns", {})
        pins |= {f"columns.{role}": named.get(role) for role in _PINNED_ROLES}
        for role, usual in recorded.get("usual_headers", {}).items():
            if role not in named:
                # A column that the settings give to another role is passed over for this one.
                taken = set(map(simplify, named.values()))
                pins[f"columns and catalogue (the headers tried for {role})"] = [
                    header for header in usual if simplify(header) not in taken
                ]
        return pins

    def upgrade_stored(self, workspace: Path, key_file: Path) -> None:
        register.upgrade(workspace, key_file)

    def check_stored(self, workspace: Path, key_file: Path) -> None:
        register.check_key(workspace, key_file)

    def clean_up(self, workspace: Path) -> None:
        from fedveil_tasks.nephropathy.images.cache import forget_patients
        from fedveil_tasks.nephropathy.reading.opt_out import read_opt_outs

        if self.opt_out:
            forget_patients(workspace, read_opt_outs(self.opt_out))

    def inspect(self) -> Self:
        from fedveil_tasks.nephropathy.reading.hospital import inspect_site

        return self.model_copy(update={"date_order": inspect_site(self).date_order})
