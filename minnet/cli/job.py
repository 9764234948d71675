"""From the flags that `plan`, `train` and `report` share to the arguments of `minnet.train`."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import minnet
from minnet.cli import values
from minnet.cli.data_flags import ImageFlags, MaskFlags, SyntheticFlags, TableFlags
from minnet.cli.groups import Group
from minnet.cli.reading import Reader, made_up
from minnet.cli.run_flags import NetFlags, OptimizerFlags, RecipeFlags, ResourceFlags, WorkerFlags
from minnet.data import Dataset
from minnet.errors import UsageError
from minnet.model import Model
from minnet.model.criteria import read_for
from minnet.nets import Sequential
from minnet.notices import announce, counted
from minnet.planning import Plan
from minnet.training.checkpoint import StoredRun, stored_run
from minnet.training.recipe import hold_out

USUAL_SHARE = "0.15"
FEWEST_ROWS = 30  # that share of fewer says little, and training would miss it


@dataclass(frozen=True)
class Job:
    subject: Sequential | Model
    data: Dataset
    options: dict[str, Any]

    def plan(self) -> Plan:
        return minnet.plan(self.subject, self.data, **self.options)


@dataclass(frozen=True)
class JobFlags(Group):
    net: NetFlags
    recipe: RecipeFlags
    optimizer: OptimizerFlags
    resources: ResourceFlags
    workers: WorkerFlags
    table: TableFlags
    image: ImageFlags
    mask: MaskFlags
    synthetic: SyntheticFlags

    def job(
        self, path: str | None, quiet: bool, to_train: bool = False, folder: str | None = None
    ) -> Job:
        """What is quick to check comes first, and reading the data last."""
        subject = self._subject()
        options = self.recipe.options() | self.resources.options(quiet) | self.workers.given()
        options["optimizer"] = self.optimizer.chosen()
        stored = stored_run(folder)
        reader = Reader(self.table, self.image, self.mask)
        if path is None:
            data = self._made_up(subject, to_train)
        else:
            self.synthetic.refuse(f"the data is {path}, and its own sizes count")
            if isinstance(subject, Model):
                data = reader.for_model(path, subject.schema)
            else:
                begun = stored.recipe["task"] if stored and not self.recipe.loss else None
                read = partial(reader.labelled, path, stored.schema if stored else {})
                # Any targets can be classes, so this cannot hide that the data is another.
                begun = begun if begun == "classification" else None
                data = read_for(self.recipe.loss, options.get("task", begun), read)
        held_out, masks = self.recipe.validation, self.recipe.validation_masks
        if held_out is None:
            held_out = _usual_validation(data, options, stored)
        options["validation"] = reader.validation(held_out, masks, data, path)
        subject = self._net(usual_net(data)) if subject is None else subject
        # A plan needs the weights too: the scaling that they bring decides the inputs' type.
        if self.net.weights is not None and isinstance(subject, Sequential):
            options = ({"split": stored.recipe["split"]} if stored else {}) | options
            return _with_weights(subject, data, options, self.net.weights)
        return Job(subject, data, options)

    def _subject(self) -> Sequential | Model | None:
        """None leaves the choice to the data."""
        if self.net.start is None:
            return None if self.net.net is None else self._net(self.net.net)
        if len(self.net.given()) > 1:
            raise UsageError("--start takes its net from the model, so leave the net's flags out")
        model = minnet.load(self.net.start)
        asked = self.recipe.options()
        for name in ("task", "scale", "dtype"):
            own = getattr(model.schema, name)
            if asked.get(name, own) not in (own, "auto"):
                raise UsageError(
                    f"--start keeps its model's --{name}, {own or 'none'}. "
                    "To change that, give its --net, and its file as --weights"
                )
        return model

    def _net(self, text: str) -> Sequential:
        return values.parse_net(text, self.net.activation, self.net.batch_norm)

    def _made_up(self, subject: Sequential | Model | None, to_train: bool) -> Dataset:
        if self.synthetic.shape is None:
            raise UsageError(
                "give DATA, a table or a folder of images; or describe it, as in "
                "--shape 360x480x3 --samples 367 --classes 11"
            )
        for flags in (self.table, self.image, self.mask):
            flags.refuse("with --shape there are no files to read")
        if isinstance(subject, Model):
            masks = subject.schema.masks
        else:
            masks = (self.net.net or "").strip().lower().startswith(("segnet", "unet"))
        read = partial(made_up, self.synthetic, masks, to_train=to_train)
        return read_for(self.recipe.loss, self.recipe.task, read)


def _usual_validation(data: Dataset, options: dict[str, Any], stored: StoredRun | None) -> str:
    """A share, unless the optimizer needs none or a table has no rows to spare."""
    if stored and isinstance(share := stored.recipe["validation"], float):
        return str(share)
    few = len(data.input_shape) == 1 and len(data) < FEWEST_ROWS
    needless = options["optimizer"] is not None and options["optimizer"].regularised
    wanted = str(options.get("monitor")).startswith("val_")
    if wanted or not (few or needless):
        return USUAL_SHARE
    if not needless:
        announce(f"With only {counted(len(data), 'row')}, none is set aside for validation.")
    return "0"


def _with_weights(net: Sequential, data: Dataset, options: dict[str, Any], weights: str) -> Job:
    """The split comes first, so that the scaling is fitted on the training part alone."""
    recipe = {
        name: options[name]
        for name in ("seed", "loss", "task", "scale", "dtype")
        if name in options
    }
    data, validation, test = hold_out(data, options | {"test": options.get("test") or None})
    options = options | {"validation": validation, "test": test}
    return Job(minnet.build(net, data, weights=weights, **recipe), data, options)


def usual_net(data: Dataset) -> str:
    if len(data.input_shape) == 1:
        return "feedforward:10"
    return "segnet:basic" if data.masks else "cnn:32,64"
