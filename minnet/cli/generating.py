"""`minnet generate`."""

from typing import Annotated

import typer

import minnet
from minnet.cli.predicting import SavedModel
from minnet.cli.run_flags import ResourceFlags
from minnet.cli.terminal import Result, Terminal
from minnet.errors import UsageError


def generate(
    terminal: Terminal,
    resources: ResourceFlags,
    model: SavedModel,
    prompt: Annotated[
        str | None, typer.Argument(metavar="[PROMPT]", help="The text to continue.")
    ] = None,
    named: Annotated[
        str | None, typer.Option("--prompt", metavar="TEXT", help="The same as PROMPT.")
    ] = None,
    count: Annotated[int, typer.Option("--count", metavar="N", help="Tokens to add.")] = 200,
    temperature: Annotated[
        float, typer.Option("--temperature", metavar="X", help="0 always takes the likeliest.")
    ] = 1.0,
    seed: Annotated[int, typer.Option("--seed", metavar="N", help="For the draws.")] = 0,
) -> Result:
    """Continue a text with a language model."""
    if (prompt is None) == (named is None):
        raise UsageError("give the text to continue once: as PROMPT, or with --prompt")
    prompt = prompt or named or ""
    options = {"progress": terminal.interactive} | resources.options(terminal.quiet)
    text = minnet.load(model).generate(prompt, count, temperature, seed, **options)
    terminal.say(prompt + text)
    return {"prompt": prompt, "text": text}
