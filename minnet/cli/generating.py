"""`minnet generate`."""

from typing import Annotated

import typer

import minnet
from minnet.cli.predicting import SavedModel
from minnet.cli.run_flags import ResourceFlags
from minnet.cli.terminal import Result, Terminal


def generate(
    terminal: Terminal,
    resources: ResourceFlags,
    model: SavedModel,
    prompt: Annotated[str, typer.Argument(metavar="PROMPT", help="The text to continue.")],
    count: Annotated[int, typer.Option("--count", metavar="N", help="Tokens to add.")] = 200,
    temperature: Annotated[
        float, typer.Option("--temperature", metavar="X", help="0 always takes the likeliest.")
    ] = 1.0,
    seed: Annotated[int, typer.Option("--seed", metavar="N", help="For the draws.")] = 0,
) -> Result:
    """Continue a text with a language model."""
    options = {"progress": terminal.interactive} | resources.options(terminal.quiet)
    text = minnet.load(model).generate(prompt, count, temperature, seed, **options)
    terminal.say(prompt + text)
    return {"prompt": prompt, "text": text}
