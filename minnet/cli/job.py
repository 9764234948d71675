"""From the flags that `plan`, `train` and `report` share to the arguments of `minnet.train`.

What the user leaves out is chosen as further flags, so that they can be printed and typed again.
"""

import shlex
from contextlib import suppress
from functools import partial
from typing import Any

import minnet
from minnet.advice import for_the_shell
from minnet.cli import reading, recipes, values
from minnet.cli.flags import FILES, MADE_UP, NET, RESOURCE, SETTINGS, TABLE, TEXT, WORKERS, Flags
from minnet.data import Dataset
from minnet.data.hub import HUB
from minnet.errors import DataError, MinnetError, UsageError
from minnet.model import Model
from minnet.model.criteria import read_for
from minnet.model.explaining import is_table
from minnet.nets import Sequential
from minnet.notices import announce, counted
from minnet.optim import get_optimizer
from minnet.options import RECIPE
from minnet.planning import Plan
from minnet.training import Run, automatic
from minnet.training.checkpoint import stored_run
from minnet.training.recipe import hold_out
from minnet.training.scores import open_choices

USUAL_SHARE, TEXT_SHARE = "0.15", "0.1"
LAYERS = ("net", "activation", "batch_norm")  # the flags that make a net


class Job:
    """`subject`, `data` and `options` are the arguments. A run in `folder` lends its own choices.

    What is quick to check comes first, and reading the data last.
    """

    def __init__(
        self, given: Flags, path: str | None, to_train: bool = False, folder: str | None = None
    ) -> None:
        self.given, self.path, self.flags = given, path, Flags(given)  # with those chosen since
        self.held_out: dict[str, Any] = {}
        subject, options, self.stored = self._named_subject(), self.options, stored_run(folder)
        self.net_is_of_weights = isinstance(subject, Sequential) and "net" not in given
        self.data = self._made_up(subject, to_train) if path is None else self._read(subject, path)
        if "validation" not in given and (share := self._usual_validation(options)):
            self.flags["validation"] = share
        if "validation" in self.flags:
            self.held_out["validation"] = reading.validation(self.flags, self.data, path)
        if not isinstance(subject, Model):
            self._choose_recipe()
        self.subject = self._usual_net() if subject is None else subject
        if "weights" in given:  # a plan needs them too, since they may bring a scaling
            self._take_weights()

    @property
    def options(self) -> dict[str, Any]:
        options = self.flags.options([*RECIPE, *RESOURCE, *WORKERS])
        optimizer = values.parse_optimizer(options.get("optimizer"), self.flags.within(SETTINGS))
        return options | {"optimizer": optimizer} | self.held_out

    def plan(self, folder: str | None = None) -> Plan:
        return minnet.plan(self.subject, self.data, **self.options, checkpoint=folder)

    def command(self, run: Run) -> str | None:
        """That repeats the run whatever the defaults. None if only a checkpoint knows the net."""
        if not self.flags.within(("net", "start")) and not self.net_is_of_weights:
            return None
        spelled = values.as_flags(run.recipe)
        if len(self.data.input_shape) == 3:  # or images would get their usual ones
            spelled = dict.fromkeys(("augment", "schedule", "class_weights"), "none") | spelled
        # What the folds settled is left to them again. Naming it would narrow their search.
        settled = open_choices(run.plan)
        settled |= set(SETTINGS) if "optimizer" in settled else set()
        settled |= set(LAYERS) - set(self.given) if run.recipe["net_shape"] == "any" else set()
        flags = Flags(self.flags | Flags(spelled).without(self.flags)).without(settled)
        return f"{shlex.join(['minnet', 'train', *filter(None, [self.path])])} {flags}"

    def _choose(self, flags: dict[str, Any]) -> None:
        self.flags |= Flags(flags).without([*self.given, *LAYERS * self.net_is_of_weights])

    # The data

    def _read(self, subject: Sequential | Model | None, path: str) -> Dataset:
        flags, stored = self.flags, self.stored
        flags.refuse(MADE_UP, f"the data is {path}, and its own sizes count")
        if isinstance(subject, Model):
            flags.refuse(TEXT, "--start reads the data as its model's was read")
            return reading.for_model(flags, path, subject.schema)
        if self._is_text(subject or (stored.net if stored else None)):
            flags.refuse(FILES, f"{path} is read as text")
            if stored:
                flags.setdefault("length", stored.schema["input_shape"][0])
            if flags.get("weights", "").startswith(HUB):
                flags.setdefault("tokenizer", flags["weights"])
            text = minnet.read_text(path, **flags.options(TEXT))
            flags["length"] = text.input_shape[0]
            return text
        data = self._labelled(path)
        if "size" in flags or data.masks or not reading.is_images(path):
            return data
        # Large labelled photos are shrunk, unless the user's augmentation may crop them.
        if stored and (begun := stored.schema["input_shape"][:2]) != list(data.input_shape[:2]):
            flags["size"] = "x".join(map(str, begun))
        elif not (stored or "augment" in flags) and (size := recipes.shrunk_size(data)):
            flags["size"] = size
        return self._labelled(path) if "size" in flags else data

    def _labelled(self, path: str) -> Dataset:
        flags, stored = self.flags, self.stored
        # Any targets can be classes, so this cannot hide that the data is another.
        as_classes = stored and stored.recipe["task"] == "classification" and "loss" not in flags
        task = flags.get("task", "classification" if as_classes else None)
        read = partial(reading.labelled, flags, path, stored.schema["details"] if stored else {})
        try:
            return read_for(flags.get("loss"), task, read)
        except DataError as error:
            if not path.lower().endswith(".txt") or flags.within(NET | TABLE):
                raise
            hint = " If this is prose and no table, give --net transformer."
            raise DataError(for_the_shell(str(error)) + hint) from error

    def _made_up(self, subject: Sequential | Model | None, to_train: bool) -> Dataset:
        flags = self.flags
        if "shape" not in flags:
            raise UsageError(
                "give DATA, a table or a folder of images; or describe it, as in "
                "--shape 360x480x3 --samples 367 --classes 11"
            )
        flags.refuse(FILES | TEXT, "with --shape there are no files to read")
        masks = flags.get("net", "").strip().lower().startswith(("segnet", "unet"))
        if isinstance(subject, Model):
            masks, subject = subject.schema.masks, subject.net
        kind = "tokens" if self._is_text(subject) else "masks" if masks else "labels"
        read = partial(reading.made_up, flags, kind, to_train)
        return read_for(flags.get("loss"), flags.get("task"), read)

    def _is_text(self, net: Sequential | None) -> bool:
        """A file's name does not say, since tables come as .txt too."""
        return bool(self.flags.within(TEXT) or (net and next(net.every_layer()).takes_tokens))

    # The recipe

    def _usual_validation(self, options: dict[str, Any]) -> str | None:
        """A share, or "0". None leaves it to `train`, which has its own recipe for tables."""
        data, stored = self.data, self.stored
        wanted = self.flags.get("monitor", "").startswith("val_")
        if stored:
            is_left = "validation" in stored.defaults
        else:
            anew = not self.flags.within(("start", "weights", "freeze"))
            anew = anew and len(data) >= automatic.FEWEST_FOR_FOLDS
            is_left = bool(options.get("folds")) or (anew and automatic.is_left_open(data, options))
        if is_left and not wanted:
            return None
        if stored and isinstance(share := stored.recipe["validation"], float):
            return str(share)
        few = len(data) < (automatic.FEWEST_FOR_SPLIT if is_table(data) else 2)
        needless = options["optimizer"] and options["optimizer"].regularised
        if wanted or not (few or needless):
            return TEXT_SHARE if data.of_tokens else USUAL_SHARE
        if not needless:
            count = counted(len(data), "row" if is_table(data) else "image")
            announce(f"With only {count}, none is set aside for validation.")
        return "0"

    def _choose_recipe(self) -> None:
        data, stored, options = self.data, self.stored, self.options
        if is_table(data):
            widths, activation = automatic.usual_net(data, options)
            net = {"net": f"feedforward:{','.join(map(str, widths))}", "activation": activation}
            self._choose({} if "net" in self.given else net)
            if stored:
                self._choose(Flags(values.as_flags(stored.recipe)).within(["net_shape"]))
            elif automatic.tries_folds(data, options):
                self._choose({"net_shape": "wider" if "net" in self.given else "any"})
        elif self.path is not None and len(data.input_shape) == 3:
            self._choose(self._for_images(options))
            if not stored and (chosen := self.flags.without([*self.given, "validation"])):
                announce(f"Chosen for these images (any can be changed): {chosen}")

    def _for_images(self, options: dict[str, Any]) -> Flags:
        """The flags of the usual recipe, or of the stored run's, that go with those given."""
        data, given, optimizer = self.data, self.given, options["optimizer"]
        usual = Flags(recipes.for_masks(data) if data.masks else recipes.for_labels(data))
        unsuited = {"batch_norm"} if "net" in given else set()
        if self.stored:
            begun = Flags(values.as_flags(self.stored.recipe)).within([*recipes.PARTS, *SETTINGS])
            usual = Flags(usual.within(LAYERS) | begun)
        else:
            unsuited |= {"lr"} if "weights" in given else set()  # it would undo their training
            unsuited |= set() if options.get("validation") else {"monitor"}
        if (optimizer and optimizer.whole_set) or "feedforward" in given.get("net", "").lower():
            unsuited |= set(usual) - {"net"}  # the rest is for convolutions trained in batches
        if given.get("loss") == "dice":  # which takes no weights
            unsuited.add("class_weights")
        kind = get_optimizer(usual["optimizer"])
        is_another = type(get_optimizer(given.get("optimizer", kind))) is not type(kind)
        if is_another or given.within(SETTINGS).without(vars(kind)):
            unsuited |= {"optimizer", *SETTINGS}
        return usual.within(name for name in usual if usual[name]).without(unsuited)

    # The net

    def _named_subject(self) -> Sequential | Model | None:
        if set(self.given.within(NET)) == {"weights"}:
            with suppress(MinnetError):  # only minnet's own files say what their net is
                return minnet.load(self.given["weights"]).net
        if "start" not in self.given:
            return values.parse_net(**self.given.within(LAYERS)) if "net" in self.given else None
        if len(self.given.within(NET)) > 1:
            raise UsageError("--start takes its net from the model, so leave the net's flags out")
        return minnet.load(self.given["start"])

    def _usual_net(self) -> Sequential | Model:
        self.flags.setdefault("net", "transformer" if self.data.of_tokens else "cnn:32,64")
        net = values.parse_net(**self.flags.within(LAYERS))
        if self.stored and (begun := self.stored.net) != net:
            self.flags = self.flags.without(LAYERS)
            return begun
        return net

    def _take_weights(self) -> None:
        """The split comes first, so that the scaling is fitted on the training part alone."""
        self._choose({"split": self.stored.recipe["split"]} if self.stored else {})
        options = self.options
        shares = {name: options.get(name) or None for name in ("validation", "test")}
        self.data, *parts = hold_out(self.data, options | shares)
        self.held_out = dict(zip(shares, parts, strict=True))
        recipe = self.flags.options(("seed", "loss", "task", "scale", "dtype"))
        self.subject = minnet.build(
            self.subject, self.data, weights=self.given["weights"], **recipe
        )
