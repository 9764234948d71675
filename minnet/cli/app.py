"""The list of commands, and how each way of ending becomes a message and an exit status."""

import functools
import os
import signal
import sys
import threading
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from enum import IntEnum
from typing import Annotated, Any

import typer

import minnet
from minnet.cli import (
    demo,
    evaluating,
    exporting,
    generating,
    machine,
    predicting,
    reporting,
    training,
)
from minnet.cli.groups import with_groups
from minnet.cli.terminal import Result, Terminal
from minnet.errors import MinnetError, OutOfMemoryError, WorkerError


class Status(IntEnum):
    DONE = 0
    FAULT = 1  # a failed self-test, a lost worker, or a fault in minnet itself
    BAD_INPUT = 2
    OUT_OF_MEMORY = 3
    INTERRUPTED = 130
    TERMINATED = 143


class Terminated(KeyboardInterrupt):
    """SIGTERM, which ends a command as Ctrl-C does."""


HELP = ["-h", "--help"]
COMMANDS = (
    demo.demo,
    training.plan,
    training.train,
    predicting.predict,
    generating.generate,
    evaluating.evaluate,
    exporting.export,
    reporting.report,
    machine.devices,
    machine.selftest,
)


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
        status = Status.DONE if result.get("ok", True) else Status.FAULT
        terminal.finish(result)
    except BrokenPipeError:  # the reader has all it wants, as with `| head`
        with suppress(OSError, ValueError):  # Python would complain of its last flush
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return int(Status.DONE)
    except (Exception, KeyboardInterrupt) as error:
        return _fail(error, terminal)
    return int(status)


@functools.cache
def make_command() -> Any:
    app = typer.Typer(
        add_completion=False,
        context_settings={"help_option_names": HELP},
        help="Train neural nets inside a memory budget. To see how, run: minnet demo",
    )
    app.callback()(_options)
    for command in COMMANDS:
        app.command()(with_groups(command))
    group: Any = typer.main.get_command(app)
    for made in (group, *group.commands.values()):
        for parameter in made.get_params(typer.Context(made, help_option_names=HELP)):
            if getattr(parameter, "is_flag", False):
                parameter.metavar = " "  # the help would show <bool>, as if it took a value
    return group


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


def _options(
    version: Annotated[bool, typer.Option("--version", help="Show the version.")] = False,
) -> None:
    if version:
        raise typer.BadParameter("--version takes no command")


def _fail(error: BaseException, terminal: Terminal) -> int:
    status, kind, message = int(Status.BAD_INPUT), type(error).__name__, str(error)
    if isinstance(error, typer.TyperException):
        context = getattr(error, "ctx", None)
        command = context.command_path if context else "minnet"
        kind, message = "UsageError", f"{error.format_message()}\nSee: {command} --help"
    elif isinstance(error, Terminated):
        status, message = int(Status.TERMINATED), "terminated"
    elif isinstance(error, KeyboardInterrupt):
        status, kind, message = int(Status.INTERRUPTED), "Interrupted", "interrupted"
    elif isinstance(error, WorkerError):
        status = int(Status.FAULT)
    elif isinstance(error, MemoryError):
        status, kind = int(Status.OUT_OF_MEMORY), "OutOfMemoryError"
        message = message or "the system has no memory left. Free some, or lower --budget"
    elif not isinstance(error, MinnetError | OSError):
        status, message = int(Status.FAULT), f"this is a fault in minnet ({kind}: {error})"
        terminal.write_error("".join(traceback.format_exception(error)))
    figures = {}
    if isinstance(error, OutOfMemoryError):
        figures = {"needed": error.needed, "budget": error.budget}
    terminal.fail(kind, message, status, **figures)
    return status
