"""Finds what the installed tasks add to the command. A task's module is imported only when a command needs it."""

from functools import cache
from importlib.metadata import EntryPoint, entry_points

from fedveil.commands.task import TaskCommands, TaskDefault
from fedveil.errors import FedveilError

GROUP = "fedveil.commands"


@cache
def installed() -> dict[str, list[EntryPoint]]:
    found: dict[str, list[EntryPoint]] = {}
    for entry in sorted(entry_points(group=GROUP)):
        found.setdefault(entry.name, []).append(entry)
    return found


def commands_of(task: str) -> TaskCommands:
    """A task that registers no commands gets the defaults. Raises FedveilError if those it registers are unusable."""
    if task not in installed():
        return TaskCommands()
    entry, *others = installed()[task]
    if others:
        raise FedveilError(f"More than one package has commands for the task {task}. Uninstall all but one.")
    return _load(entry)


def bundled() -> dict[str, TaskCommands]:
    """Of the tasks that ship with Fedveil. Only they set defaults, so that no new package changes a command."""
    entries = [entry for alike in installed().values() for entry in alike]
    return {entry.name: _load(entry) for entry in entries if entry.dist and entry.dist.name == "fedveil"}


def default_task(command: TaskDefault) -> str:
    for task, commands in bundled().items():
        if command in commands.default_for:
            return task
    raise FedveilError(f"`fedveil {command}` has no default task here. Name one, as `fedveil task list` shows them.")


def _load(entry: EntryPoint) -> TaskCommands:
    try:
        commands = entry.load()
    except Exception as error:
        raise FedveilError(f"Cannot import the commands of {entry.name} from {entry.value}: {error!r}.") from error
    if not isinstance(commands, TaskCommands):
        raise FedveilError(f"The commands of {entry.name} are at {entry.value}, which is no TaskCommands.")
    return commands
