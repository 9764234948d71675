"""Lets commands share flags. Typer wants one parameter a flag; a command takes a dataclass."""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields, is_dataclass
from typing import Annotated, Any

import typer

from minnet.cli.terminal import Result, Terminal
from minnet.errors import UsageError

_KEYWORD = inspect.Parameter.KEYWORD_ONLY


@dataclass(frozen=True)
class Group:
    """Each field is a flag, named as its option is in Python, or another group."""

    def given(self) -> dict[str, Any]:
        """The flags that are not at their defaults."""
        changed = (item for item in fields(self) if getattr(self, item.name) != item.default)
        return {item.name: getattr(self, item.name) for item in changed}

    def words(self) -> list[str]:
        """The given flags, as they are typed."""
        words = []
        for name, value in self.given().items():
            if isinstance(value, Group):
                words += value.words()
            elif isinstance(value, bool):
                words.append(flag_name(name if value else f"no_{name}"))
            else:
                for item in value if isinstance(value, list) else [value]:
                    words += [flag_name(name), str(item)]
        return words

    def refuse(self, reason: str) -> None:
        """A flag that would do nothing is a mistake, and the user should hear of it."""
        for name, value in self.given().items():
            if not isinstance(value, Group):
                raise UsageError(f"{flag_name(name)} cannot be used: {reason}")
            value.refuse(reason)


@dataclass(frozen=True)
class OutputFlags(Group):
    json: Annotated[
        bool, typer.Option("--json", help="Print one JSON object, and nothing else, to stdout.")
    ] = False
    quiet: Annotated[
        bool, typer.Option("--quiet", "-q", help="Keep to results, warnings and errors.")
    ] = False


def option(panel: str, metavar: str | None, text: str, *names: str) -> Any:
    """A flag in one panel of the help. `text` gives the default where there is one."""
    return typer.Option(
        *names, metavar=metavar, help=text, rich_help_panel=panel, show_default=False
    )


def flag_name(name: str) -> str:
    return "--" + name.replace("_", "-")


def with_groups(command: Callable[..., Result]) -> Callable[..., Result]:
    """The command as Typer sees it, with each `Group` spread into its flags.

    The command's first parameter is the `Terminal`.
    """
    _, *own = inspect.signature(command).parameters.values()
    groups = {p.name: p.annotation for p in own if is_dataclass(p.annotation)}
    parameters = [inspect.Parameter("context", _KEYWORD, annotation=typer.Context)]
    parameters += [p.replace(kind=_KEYWORD) for p in own if p.name not in groups]
    for group in (OutputFlags, *groups.values()):
        parameters += _spread(group)

    def run(context: typer.Context, **values: Any) -> Result:
        terminal: Terminal = context.obj
        terminal.quiet = _gather(OutputFlags, values).quiet
        gathered = {name: _gather(group, values) for name, group in groups.items()}
        return command(terminal, **gathered, **values)

    run.__name__, run.__doc__ = command.__name__, command.__doc__
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return run


def _spread(group: Any) -> Iterator[inspect.Parameter]:
    for item in fields(group):
        if is_dataclass(item.type):
            yield from _spread(item.type)
        else:
            yield inspect.Parameter(item.name, _KEYWORD, default=item.default, annotation=item.type)


def _gather(group: Any, values: dict[str, Any]) -> Any:
    """Takes the group's flags out of `values`."""
    found = [
        _gather(item.type, values) if is_dataclass(item.type) else values.pop(item.name)
        for item in fields(group)
    ]
    return group(*found)
