"""From the flags that `plan`, `train` and `report` share to the arguments of `minnet.train`."""

import shlex
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import minnet
from minnet.advice import for_the_shell
from minnet.cli import recipes, values
from minnet.cli.data_flags import ImageFlags, MaskFlags, SyntheticFlags, TableFlags, TextFlags
from minnet.cli.groups import Group
from minnet.cli.reading import Reader, is_images, made_up, made_up_text
from minnet.cli.run_flags import (
    SETTINGS,
    NetFlags,
    OptimizerFlags,
    RecipeFlags,
    ResourceFlags,
    WorkerFlags,
    as_flags,
)
from minnet.data import Dataset
from minnet.data.hub import HUB
from minnet.errors import DataError, UsageError
from minnet.model import Model
from minnet.model.criteria import read_for
from minnet.model.explaining import is_table
from minnet.nets import Sequential
from minnet.notices import announce, counted
from minnet.optim import get_optimizer
from minnet.options import SEPARATE
from minnet.planning import Plan
from minnet.training import Run, automatic
from minnet.training.checkpoint import StoredRun, stored_run
from minnet.training.recipe import hold_out
from minnet.training.scores import open_choices

USUAL_SHARE, TEXT_SHARE = "0.15", "0.1"


@dataclass(frozen=True)
class Job:
    subject: Sequential | Model
    data: Dataset
    options: dict[str, Any]
    flags: "JobFlags"  # those that were given, and those that were chosen for the data

    def plan(self, folder: str | None = None) -> Plan:
        return minnet.plan(self.subject, self.data, **self.options, checkpoint=folder)

    def command(self, path: str | None, run: Run) -> str | None:
        """That repeats the run whatever the defaults. None if only a checkpoint named the net."""
        if not (self.flags.net.net or self.flags.net.start):
            return None
        spelled = {name: value for name, value in as_flags(run.recipe).items() if value != SEPARATE}
        for name in open_choices(run.plan):
            for flag in (name, *SETTINGS) if name == "optimizer" else (name,):
                spelled.pop(flag, None)
        if len(self.data.input_shape) == 3:  # or images would get their usual ones
            spelled = dict.fromkeys(("augment", "schedule", "class_weights"), "none") | spelled
        flags = self.flags._with(spelled | self.flags.recipe.given())
        return shlex.join(["minnet", "train", *([] if path is None else [path]), *flags.words()])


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
    text: TextFlags
    synthetic: SyntheticFlags

    def job(
        self, path: str | None, quiet: bool, to_train: bool = False, folder: str | None = None
    ) -> Job:
        """What is quick to check comes first, and reading the data last."""
        subject, options, stored = self._subject(), self._options(quiet), stored_run(folder)
        reader = Reader(self.table, self.image, self.mask)
        chosen: recipes.Flags = {}
        if path is None:
            data = self._made_up(subject, to_train)
        else:
            self.synthetic.refuse(f"the data is {path}, and its own sizes count")
            if isinstance(subject, Model):
                self.text.refuse("--start reads the data as its model's was read")
                data = reader.for_model(path, subject.schema)
            elif self._is_text(subject or (stored.net if stored else None)):
                data = reader.text(path, **self._text_options(stored))
                chosen |= {"length": data.input_shape[0]}
            else:
                data = self._read(reader, path, stored)
                if size := self._size_for(data, path, stored):
                    chosen["size"] = size
                    reader = replace(reader, image=replace(self.image, size=size))
                    data = self._read(reader, path, stored)
        held_out, masks = self.recipe.validation, self.recipe.validation_masks
        if held_out is None and not self._is_automatic(data, options, stored):
            held_out = _usual_validation(data, options, stored)
        validation = None if held_out is None else reader.validation(held_out, masks, data, path)

        if path is not None and len(data.input_shape) == 3 and not isinstance(subject, Model):
            chosen |= self._for_images(data, stored, validated=validation is not None)
            if chosen and not stored:
                announce(f"Chosen for these images (any can be changed): {recipes.spelled(chosen)}")
        none_asked = validation is None and held_out is not None
        held = {"validation": 0 if none_asked else validation}
        if is_table(data) and not isinstance(subject, Model):
            chosen |= self._for_table(data, options | held, stored)
        flags = self._with(chosen)
        options = flags._options(quiet) | held
        if subject is None and flags.net.net is None and stored:
            subject = stored.net
        elif subject is None:
            net = flags.net.net or ("transformer" if data.of_tokens else "cnn:32,64")
            subject, flags = flags._net(net), flags._with({"net": net})
        # A plan needs the weights too: the scaling that they bring decides the inputs' type.
        if self.net.weights is not None and isinstance(subject, Sequential):
            options = ({"split": stored.recipe["split"]} if stored else {}) | options
            subject, data, options = _with_weights(subject, data, options, self.net.weights)
        return Job(subject, data, options, flags)

    def _options(self, quiet: bool) -> dict[str, Any]:
        options: dict[str, Any] = self.recipe.options() | self.resources.options(quiet)
        options |= self.workers.given()
        return options | {"optimizer": self.optimizer.chosen()}

    def _read(self, reader: Reader, path: str, stored: StoredRun | None) -> Dataset:
        begun = stored.recipe["task"] if stored and not self.recipe.loss else None
        # Any targets can be classes, so this cannot hide that the data is another.
        task = self.recipe.task or (begun if begun == "classification" else None)
        read = partial(reader.labelled, path, stored.schema if stored else {})
        try:
            return read_for(self.recipe.loss, task, read)
        except DataError as error:
            if not path.lower().endswith(".txt") or self.net.given() or self.table.given():
                raise
            hint = " If this is prose and no table, give --net transformer."
            raise DataError(for_the_shell(str(error)) + hint) from error

    def _is_text(self, net: Sequential | None) -> bool:
        """A file's name does not say, since tables come as .txt too."""
        return bool(self.text.given() or (net and next(net.every_layer()).takes_tokens))

    def _text_options(self, stored: StoredRun | None) -> dict[str, Any]:
        usual: dict[str, Any] = {"length": stored.schema["input_shape"][0]} if stored else {}
        if (self.net.weights or "").startswith(HUB):
            usual["tokenizer"] = self.net.weights
        return usual | self.text.given()

    def _size_for(self, data: Dataset, path: str, stored: StoredRun | None) -> str | None:
        """To read labelled photos at, where they are large and --size is not given."""
        if self.image.size or data.masks or not is_images(path):
            return None
        if not stored:
            return None if self.recipe.augment else recipes.shrunk_size(data)  # it may crop
        begun = stored.schema["input_shape"][:2]
        return None if begun == list(data.input_shape[:2]) else "x".join(map(str, begun))

    def _is_automatic(
        self, data: Dataset, options: dict[str, Any], stored: StoredRun | None
    ) -> bool:
        """Whether it is left to `train` what to hold out."""
        if str(options.get("monitor")).startswith("val_"):
            return False
        if stored:
            return "validation" in stored.defaults
        anew = not (self.net.start or self.net.weights or self.recipe.freeze)
        anew = anew and len(data) >= automatic.FEWEST_FOR_FOLDS
        return bool(options.get("folds")) or (anew and automatic.is_left_open(data, options))

    def _for_table(
        self, data: Dataset, options: dict[str, Any], stored: StoredRun | None
    ) -> recipes.Flags:
        """The net, unless it is given; and how far the folds may change it."""
        if stored:
            chosen = {"net_shape": stored.recipe["net_shape"]}
        else:
            widths, activation = automatic.usual_net(data, options)
            net = {"net": f"feedforward:{','.join(map(str, widths))}", "activation": activation}
            chosen = {} if self.net.net else net
            if automatic.tries_folds(data, options):
                chosen["net_shape"] = "wider" if self.net.net else "any"
        given = self.net.given() | self.recipe.given()
        return {name: value for name, value in chosen.items() if name not in given}

    def _for_images(
        self, data: Dataset, stored: StoredRun | None, validated: bool
    ) -> recipes.Flags:
        """The flags of the usual recipe, or of the stored run's, that go with those given."""
        given = self.net.given() | self.recipe.given() | self.optimizer.given()
        if stored:
            begun = as_flags(stored.recipe)
            usual = {name: begun[name] for name in begun if name in (*recipes.PARTS, *SETTINGS)}
        else:
            usual = recipes.for_masks(data) if data.masks else recipes.for_labels(data)
            usual |= {"lr": None} if "weights" in given else {}  # it would undo their training
        optimizer = self.optimizer.chosen()
        unsuited = set()
        if (optimizer and optimizer.whole_set) or "feedforward" in given.get("net", "").lower():
            unsuited = set(usual) - {"net"}  # the rest is for convolutions trained in batches
        if "net" in given:
            unsuited.add("batch_norm")
        if given.get("loss") == "dice":  # which takes no weights
            unsuited.add("class_weights")
        if not (validated or stored):
            unsuited.add("monitor")
        kind = get_optimizer(given.get("optimizer", usual["optimizer"]))
        is_another = type(kind) is not type(get_optimizer(usual["optimizer"]))
        if is_another or not set(self.optimizer.given()) <= {"optimizer", *vars(kind)}:
            unsuited |= {"optimizer", *SETTINGS}
        left_out = unsuited | set(given)
        return {name: usual[name] for name in usual if usual[name] and name not in left_out}

    def _with(self, flags: recipes.Flags) -> "JobFlags":
        def filled(group: Any) -> Any:
            return replace(group, **{name: flags[name] for name in vars(group) if name in flags})

        groups = ("net", "recipe", "optimizer", "image", "text")
        return replace(self, **{name: filled(getattr(self, name)) for name in groups})

    def _subject(self) -> Sequential | Model | None:
        """None leaves the choice to the data."""
        if self.net.start is None:
            return None if self.net.net is None else self._net(self.net.net)
        if len(self.net.given()) > 1:
            raise UsageError("--start takes its net from the model, so leave the net's flags out")
        return minnet.load(self.net.start)

    def _net(self, text: str) -> Sequential:
        return values.parse_net(text, self.net.activation, self.net.batch_norm)

    def _made_up(self, subject: Sequential | Model | None, to_train: bool) -> Dataset:
        if self.synthetic.shape is None:
            raise UsageError(
                "give DATA, a table or a folder of images; or describe it, as in "
                "--shape 360x480x3 --samples 367 --classes 11"
            )
        for flags in (self.table, self.image, self.mask, self.text):
            flags.refuse("with --shape there are no files to read")
        if self._is_text(subject.net if isinstance(subject, Model) else subject):
            return made_up_text(self.synthetic, to_train)
        if isinstance(subject, Model):
            masks = subject.schema.masks
        else:
            masks = (self.net.net or "").strip().lower().startswith(("segnet", "unet"))
        read = partial(made_up, self.synthetic, masks, to_train=to_train)
        return read_for(self.recipe.loss, self.recipe.task, read)


def _usual_validation(data: Dataset, options: dict[str, Any], stored: StoredRun | None) -> str:
    """A share, unless the optimizer needs none or there are no samples to spare."""
    if stored and isinstance(share := stored.recipe["validation"], float):
        return str(share)
    few = len(data) < (automatic.FEWEST_FOR_SPLIT if is_table(data) else 2)
    needless = options["optimizer"] is not None and options["optimizer"].regularised
    wanted = str(options.get("monitor")).startswith("val_")
    if wanted or not (few or needless):
        return TEXT_SHARE if data.of_tokens else USUAL_SHARE
    if not needless:
        count = counted(len(data), "row" if is_table(data) else "image")
        announce(f"With only {count}, none is set aside for validation.")
    return "0"


def _with_weights(
    net: Sequential, data: Dataset, options: dict[str, Any], weights: str
) -> tuple[Model, Dataset, dict[str, Any]]:
    """The split comes first, so that the scaling is fitted on the training part alone."""
    recipe = {
        name: options[name]
        for name in ("seed", "loss", "task", "scale", "dtype")
        if name in options
    }
    data, validation, test = hold_out(
        data, options | {name: options.get(name) or None for name in ("test", "validation")}
    )
    options = options | {"validation": validation, "test": test}
    return minnet.build(net, data, weights=weights, **recipe), data, options
