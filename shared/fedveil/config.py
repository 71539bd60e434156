"""Reads TOML files into checked, frozen models, with messages that name the key at fault."""

import json
import os
import re
import tomllib
import unicodedata
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, ValidationInfo
from pydantic_core import ErrorDetails

from fedveil.errors import FedveilError

MAX_DOCUMENT_BYTES = 64 * 1024


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", strict=True, allow_inf_nan=False)


SectionT = TypeVar("SectionT", bound=Section)


def _beside_the_file(path: Any, info: ValidationInfo) -> str:
    if not isinstance(path, str | Path) or "\0" in str(path):
        raise ValueError("write a path, in quotes")
    folder: Path = info.context["folder"] if info.context else Path()
    return str((folder / os.path.expanduser(path)).absolute())  # noqa: PTH111 (Path's raises for an unknown user)


def _check_address(address: str) -> str:
    host, _, port = address.rpartition(":")
    if not host or "/" in host or not port.isdecimal() or not 0 < int(port) < 65536:
        raise ValueError("write it as HOST:PORT")
    return address


def check_address(address: str, option: str) -> str:
    try:
        return _check_address(address)
    except ValueError as error:
        raise FedveilError(f"{option}: {error}.") from None


def _check_label(label: str) -> str:
    if not 0 < len(label) <= 200 or not label.isprintable():
        raise ValueError("a name is 1 to 200 printable characters")
    return label


SettingsPath = Annotated[Path, BeforeValidator(_beside_the_file), Field(strict=False, validate_default=True)]
OptionalPath = Annotated[Path, BeforeValidator(_beside_the_file), Field(strict=False)] | None
Address = Annotated[str, AfterValidator(_check_address)]
Label = Annotated[str, AfterValidator(_check_label)]


def read_toml(path: Path) -> dict[str, Any]:
    text = ""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_DOCUMENT_BYTES + 1)
        if len(content) > MAX_DOCUMENT_BYTES:
            raise FedveilError(f"{path} is larger than the limit of {MAX_DOCUMENT_BYTES // 1024} KiB.")
        # An old Mac ends its lines with a carriage return alone.
        text = re.sub(r"\r\n?", "\n", content.decode("utf-8-sig"))
        return tomllib.loads(text)
    except OSError as error:
        raise FedveilError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise FedveilError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except ValueError as error:
        raise FedveilError(f"{path} is not valid TOML: {error}.{_odd_character(text, str(error))}") from None
    except RecursionError:
        raise FedveilError(f"{path} is nested too deeply.") from None


def _odd_character(text: str, error: str) -> str:
    """Names what the parser stopped at, if it is something that a word processor or a web page brings in."""
    if not (place := re.search(r"line (\d+), column (\d+)", error)):
        return ""
    character = text.split("\n")[int(place[1]) - 1][int(place[2]) - 1 :][:1]
    if character.isascii() and character != "`":
        return ""
    return f" The character there is {unicodedata.name(character, ascii(character)).lower()}. Retype or remove it."


def load(model: type[SectionT], path: Path) -> SectionT:
    """Reads a settings file. Its relative paths start from its own folder."""
    if not path.exists():
        raise FedveilError(f"There is no settings file {path}. Run this in its folder, or name it with --config.")
    return check(model, read_toml(path), str(path), folder=path.parent, file=path.absolute())


def check(model: type[SectionT], table: Any, origin: str, folder: Path = Path(), file: Path | None = None) -> SectionT:
    try:
        return validate(model, table, {"folder": folder, "file": file})
    except ValidationError as error:
        problems = "".join(f"\n  {_describe(details)}" for details in error.errors()[:20])
        raise FedveilError(f"{origin} has a mistake:{problems}") from None
    except RecursionError:
        raise FedveilError(f"{origin} is nested too deeply.") from None


def validate(model: type[SectionT], table: Any, context: Any) -> SectionT:
    # By way of JSON, because strict mode then takes dates, paths and arrays as TOML gives them,
    # and still refuses `rounds = true`.
    return model.model_validate_json(json.dumps(table, default=str), context=context)


def _describe(details: ErrorDetails) -> str:
    key = ".".join(str(part) for part in details["loc"]) or "the file"
    problem = {"missing": "this key is required", "extra_forbidden": "there is no such key"}.get(
        details["type"], details["msg"].removeprefix("Value error, ")
    )
    return f"{key if key.isprintable() else repr(key)}: {problem}"
