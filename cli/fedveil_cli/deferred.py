"""Commands whose options depend on a task, and so are built only once their arguments are known."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from typer import Typer
from typer.core import TyperCommand
from typer.main import get_command, get_group

from fedveil.commands.options import command_group, with_option_groups
from fedveil.errors import FedveilError
from fedveil_cli import task_commands

Command = Callable[..., None]
Choose = Callable[[Mapping[str, Any], list[str]], tuple[str | None, Command]]
"""Takes the options that every task has, by name, and the remaining words. Returns their task and its command."""


def add_per_task(app: Typer, common: Command, choose: Choose, how: str = "give --task NAME") -> None:
    """Adds a command that is parsed twice: by `common`'s options to find the task, and then in full.

    `how` says how a user names the task.
    """
    name, text = common.__name__, inspect.getdoc(common) or ""

    def as_command(task: str | None, function: Command) -> Any:
        shown = f"These are the options for the task {task}." if task else "The options depend on the task."
        alone = command_group(text)
        alone.command(name, epilog=f"{shown} To see a task's, {how} with --help.")(function)
        return get_command(alone)

    def build(arguments: list[str]) -> Any:
        plain = as_command(None, with_option_groups(common))
        lenient = dict.fromkeys(("resilient_parsing", "ignore_unknown_options", "allow_extra_args"), True)
        first = plain.make_context(name, list(arguments), **lenient)
        try:
            return as_command(*choose(first.params, first.args))
        except FedveilError:
            if "--help" in arguments:
                return plain
            raise

    _add(app, name, text, build)


def add_task_groups(app: Typer) -> None:
    """Adds `fedveil TASK` for each task that registers commands. A task cannot replace one of Fedveil's own."""
    taken = get_group(app).commands.keys()
    for task in task_commands.installed():
        if task not in taken:
            _add_task_group(app, task)


def _add_task_group(app: Typer, task: str) -> None:
    def build(_: list[str]) -> Any:
        if (own := task_commands.commands_of(task).app) is None:
            raise FedveilError(f"The task {task} adds options to Fedveil's commands, and has no commands of its own.")
        return get_group(own)

    _add(app, task, f"The commands of the task {task}.", build, rich_help_panel="Tasks")


def _add(app: Typer, name: str, text: str, build: Callable[[list[str]], Any], **settings: Any) -> None:
    class Deferred(TyperCommand):
        def make_context(self, info_name: str | None, args: list[str], parent: Any = None, **extra: Any) -> Any:
            try:
                command = build(args)
            except (FedveilError, OSError):
                raise
            except Exception as error:
                raise FedveilError(f"A task's options for `{name}` are faulty: {error!r}.") from error
            # A group runs the command of the context that it gets back.
            return command.make_context(info_name, args, parent, **extra)

    app.command(name, cls=Deferred, help=text, **settings)(lambda: None)
