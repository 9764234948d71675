"""`minnet export`."""

from typing import Annotated

import typer

import minnet
from minnet.cli.outputs import Overwrite, check_outputs
from minnet.cli.predicting import SavedModel, model_file
from minnet.cli.terminal import Result, Terminal
from minnet.errors import UsageError
from minnet.model.files import as_path


def export(
    terminal: Terminal,
    model: SavedModel,
    file: Annotated[
        str | None,
        typer.Argument(
            metavar="[FILE]",
            show_default=False,
            help="The .onnx file to write. Default: beside the model's file, with its name.",
        ),
    ] = None,
    out: Annotated[
        str | None, typer.Option("--out", "-o", metavar="FILE", help="The same as FILE.")
    ] = None,
    overwrite: Overwrite = False,
) -> Result:
    """Write a model as ONNX, which treats raw inputs as the model does."""
    if file is not None and out is not None:
        raise UsageError("name the file to write once: as FILE, or with --out")
    source = model_file(model)
    target = as_path(file or out or source.with_suffix(".onnx"), "the file to write")
    check_outputs([target], [source], overwrite)
    written = minnet.load(source).export(target)
    terminal.say(f"Wrote {written}")
    return {"out": str(written)}
