"""Finds the tasks that are installed. A job can name one, and can never bring code of its own."""

from functools import cache
from importlib.metadata import EntryPoint, entry_points
from typing import Any

from fedveil.errors import FedveilError
from fedveil.plugin.spec import TaskSpec

GROUP = "fedveil.tasks"


@cache
def installed() -> dict[str, list[EntryPoint]]:
    """The entry points under each task's name. Nothing is imported, so one broken package stops no other task."""
    found: dict[str, list[EntryPoint]] = {}
    for entry in sorted(entry_points(group=GROUP)):
        found.setdefault(entry.name, []).append(entry)
    return found


def task_named(name: str) -> type[TaskSpec]:
    """Imports the task. Raises FedveilError if it is not installed or is unusable."""
    if name not in installed():
        raise FedveilError(f"The task {name!r} is not installed. The tasks are: {', '.join(installed())}.")
    entry, *others = installed()[name]
    if others:
        raise FedveilError(f"More than one package has a task named {name}. Uninstall all but one.")
    try:
        task = entry.load()
    except Exception as error:
        raise FedveilError(f"Cannot import the task {name} from {entry.value}: {error!r}.") from error
    if not (isinstance(task, type) and issubclass(task, TaskSpec)):
        raise FedveilError(f"The entry point of the task {name} is {entry.value}, which is no task's class.")
    return task


def version_of(name: str) -> str:
    """Of the task as it is installed here."""
    declared, package = task_named(name).task_version, installed()[name][0].dist
    return declared or (package.version if package else "1")


def task_in(table: Any, key: str) -> type[TaskSpec]:
    """The task that an unchecked table names under `key`. It raises ValueError, as a validator must."""
    name = table.get(key) if isinstance(table, dict) else None
    if not isinstance(name, str) or name not in installed():
        problem = "is required" if name is None else "names no task that is installed"
        raise ValueError(f"the key `{key}` {problem}; the tasks are: {', '.join(installed())}")
    try:
        return task_named(name)
    except FedveilError as error:
        raise ValueError(str(error)) from None
