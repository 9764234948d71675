"""The list of commands, and how each way of ending becomes a message and an exit status."""

import functools
import inspect
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Annotated, Any, get_args

import typer

import minnet
from minnet.cli import demo, evaluating, machine, predicting, reporting, training
from minnet.cli.flags import Flags, option
from minnet.cli.terminal import Result, Terminal
from minnet.errors import MinnetError, OutOfMemoryError, WorkerError

DONE, FAULT, BAD_INPUT, OUT_OF_MEMORY, INTERRUPTED, TERMINATED = 0, 1, 2, 3, 130, 143
HELP = ["-h", "--help"]
COMMANDS = (
    demo.demo,
    training.plan,
    training.train,
    predicting.predict,
    predicting.generate,
    evaluating.evaluate,
    predicting.export,
    reporting.report,
    machine.devices,
    machine.selftest,
)
OUTPUT = {
    "json": Annotated[bool, option("--json", None, "Print only one JSON object to stdout.")],
    "quiet": Annotated[bool, option("--quiet -q", None, "Keep to results, warnings and errors.")],
}


class Terminated(KeyboardInterrupt):
    """SIGTERM, which ends a command as Ctrl-C does."""


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status."""
    words = list(sys.argv[1:] if arguments is None else arguments)
    # --json is found before parsing, so that a mistake in the other flags is JSON too.
    end = words.index("--") if "--" in words else len(words)
    terminal = Terminal(json="--json" in words[:end])
    words[:end] = [word for word in words[:end] if word != "--json"]
    try:
        with terminal.listening(), _catching_sigterm():
            result = _run(words or ["--help"], terminal)
        terminal.finish(result)
        return DONE if result.get("ok", True) else FAULT
    except BrokenPipeError:  # the reader has all it wants, as with `| head`
        with suppress(OSError, ValueError):  # Python would complain of its last flush
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return DONE
    except (Exception, KeyboardInterrupt) as error:
        return _fail(error, terminal)


@functools.cache
def make_command() -> Any:
    app = typer.Typer(
        add_completion=False,
        context_settings={"help_option_names": HELP},
        help="Train neural nets inside a memory budget. To see how, run: minnet demo",
    )
    app.callback()(_options)
    for command in COMMANDS:
        app.command(command.__name__, help=command.__doc__)(_for_typer(command))
    group: Any = typer.main.get_command(app)
    for made in (group, *group.commands.values()):
        for parameter in made.get_params(typer.Context(made, help_option_names=HELP)):
            if getattr(parameter, "is_flag", False):
                parameter.metavar = " "  # the help would show <bool>, as if it took a value
    return group


def _for_typer(command: Callable[..., Result]) -> Callable[..., Result]:
    """A command takes the `Terminal`, then perhaps `flags: Annotated[Flags, a group]`.

    Typer wants a parameter for each flag, so that group is spread out, and gathered again.
    """
    _, *own = inspect.signature(command).parameters.values()
    group = get_args(own.pop(0).annotation)[1] if own[0].name == "flags" else {}
    named = functools.partial(inspect.Parameter, kind=inspect.Parameter.KEYWORD_ONLY)
    parameters = [named("context", annotation=typer.Context)]
    parameters += [named(one.name, default=one.default, annotation=one.annotation) for one in own]
    parameters += [named(n, default=None, annotation=kind) for n, kind in (OUTPUT | group).items()]

    def run(context: typer.Context, json: bool, quiet: bool, **values: Any) -> Result:
        context.obj.quiet = quiet
        given = Flags({name: value for name in group if (value := values.pop(name)) is not None})
        return command(context.obj, *[given] * bool(group), **values)

    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return run


def _options(
    version: Annotated[bool, option("--version", None, "Show the version.")] = False,
) -> None:
    if version:
        raise typer.BadParameter("--version takes no command")


def _run(words: list[str], terminal: Terminal) -> Result:
    if words == ["--version"]:
        terminal.say(f"minnet {minnet.__version__}")
        return {"version": minnet.__version__}
    command = make_command()
    try:
        with command.make_context("minnet", words, obj=terminal) as context:
            return dict(command.invoke(context))
    except typer.Exit:  # after --help
        return {}
    except SystemExit as error:
        if isinstance(error.__context__, BrokenPipeError):  # Rich exits when its reader has gone
            raise error.__context__ from None
        raise


@contextmanager
def _catching_sigterm() -> Iterator[None]:
    def end(*_: object) -> None:
        raise Terminated

    on_main_thread = threading.current_thread() is threading.main_thread()
    if not on_main_thread or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGTERM, end)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _fail(error: BaseException, terminal: Terminal) -> int:
    status, kind, message, figures = BAD_INPUT, type(error).__name__, str(error), {}
    if isinstance(error, typer.TyperException):
        command = getattr(getattr(error, "ctx", None), "command_path", "minnet")
        kind, message = "UsageError", f"{error.format_message()}\nSee: {command} --help"
    elif isinstance(error, Terminated):
        status, message = TERMINATED, "terminated"
    elif isinstance(error, KeyboardInterrupt):
        status, kind, message = INTERRUPTED, "Interrupted", "interrupted"
    elif isinstance(error, WorkerError):
        status = FAULT
    elif isinstance(error, OutOfMemoryError):
        status, figures = OUT_OF_MEMORY, {"needed": error.needed, "budget": error.budget}
    elif isinstance(error, MemoryError):
        status, kind = OUT_OF_MEMORY, "OutOfMemoryError"
        message = message or "the system has no memory left. Free some, or lower --budget"
    elif not isinstance(error, MinnetError | OSError):
        status, message = FAULT, f"this is a fault in minnet ({kind}: {error})"
        terminal.write_error("".join(traceback.format_exception(error)))
    terminal.fail(kind, message, status, **figures)
    return status
