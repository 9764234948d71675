"""The flags that mirror the options of `train`, made from their table in options.py."""

from collections.abc import Iterable
from dataclasses import dataclass, fields, make_dataclass
from functools import partial
from typing import Annotated, Any

from minnet.cli import values
from minnet.cli.groups import Group, flag_name, option
from minnet.errors import UsageError
from minnet.optim import BY_NAME, LM, SCG, SGD, Adam, Optimizer, get_optimizer
from minnet.options import ONE_PASS, RECIPE, RESOURCES

RECIPE_PANEL, RESOURCE_PANEL = "Recipe: decides the result", "Resources: decide the time"
TYPES = {None: bool, "N": int, "X": float, "TENSOR=HOW": list[str]}  # by metavar; otherwise text
SETTINGS = {
    "lr": "The learning rate.",
    "weight_decay": "Pulls the weights towards 0.",
    "undecayed": "How many of the last weights the decay leaves alone.",
    "momentum": "The share of the last step that carries on.",
    "beta1": "The decay of the gradient's mean.",
    "beta2": "The decay of its square's.",
    "eps": "Keeps the divisor from 0.",
    "goal": "Stop at this loss.",
    "min_gradient": "Stop at a gradient this short.",
    "sigma": "The length of the probe.",
    "damping": "At first.",
    "tolerance": "Stop at gains below this.",
}

model = partial(option, "Net")


def _flags(panel: str, rows: Iterable[tuple[str, str | None, str]]) -> Any:
    """A group with a flag for each name, metavar and help text."""
    made = []
    for name, metavar, text in rows:
        flag = flag_name(name) if metavar else f"{flag_name(name)}/--no-{flag_name(name)[2:]}"
        kind: Any = TYPES.get(metavar, str) | None
        made.append((name, Annotated[kind, option(panel, metavar, text, flag)], None))
    return make_dataclass("Flags", made, bases=(Group,), frozen=True)


def _rows(names: Iterable[str]) -> list[tuple[str, str | None, str]]:
    table = RECIPE | RESOURCES
    return [(name, table[name].metavar, table[name].help) for name in names]


def _setting_row(name: str) -> tuple[str, str, str]:
    usual = [f"{kind} {vars(one)[name]:g}" for kind, one in BY_NAME.items() if name in vars(one)]
    return name, "X", f"{SETTINGS[name]} Default: {', '.join(usual)}."


_Recipe = _flags(RECIPE_PANEL, _rows(name for name in RECIPE if name != "optimizer"))
_Optimizer = _flags("Optimizer", [*_rows(["optimizer"]), *map(_setting_row, SETTINGS)])
_Resources = _flags(RESOURCE_PANEL, _rows(ONE_PASS))
_Workers = _flags(RESOURCE_PANEL, _rows(["workers"]))


@dataclass(frozen=True)
class NetFlags(Group):
    net: Annotated[
        str | None, model("NET", f"{values.NETS}. Default: one that suits the data.", "--net")
    ] = None
    activation: Annotated[
        str | None, model("NAME", "For feedforward: tanh (default), relu or sigmoid.")
    ] = None
    batch_norm: Annotated[bool, model(None, "For cnn: add batch norm.", "--batch-norm")] = False
    weights: Annotated[
        str | None, model("FILE", "Safetensors to begin with, or hf:timm/resnet18.a1_in1k.")
    ] = None
    start: Annotated[
        str | None, model("MODEL", "Begin with a saved model's net, weights and scaling.")
    ] = None


@dataclass(frozen=True)
class RecipeFlags(_Recipe):  # type: ignore[misc,valid-type]
    validation_masks: Annotated[
        str | None,
        option(
            RECIPE_PANEL,
            "PATH",
            "The masks or labels of --validation.",
            "--validation-masks",
            "--validation-labels",
        ),
    ] = None

    def options(self) -> dict[str, Any]:
        """All but validation, which takes the data's readers."""
        options: dict[str, Any] = self.given()
        options.pop("validation", None)
        options.pop("validation_masks", None)
        if self.patience == 0:
            options["patience"] = None
        for name in ("scale", "schedule"):
            if values.means_none(options.get(name, "")):
                options[name] = None
        if self.freeze is not None:
            none = values.means_none(self.freeze)
            options["freeze"] = None if none else values.items([self.freeze])
        if self.class_weights is not None:
            options["class_weights"] = values.parse_class_weights(self.class_weights)
        return options


@dataclass(frozen=True)
class OptimizerFlags(_Optimizer):  # type: ignore[misc,valid-type]
    bayes: Annotated[
        bool | None, option("Optimizer", None, "LM with Bayesian regularisation.", "--bayes")
    ] = None

    def chosen(self) -> Optimizer | None:
        """With no --optimizer, the first that has all the given settings."""
        settings = self.given()
        if not settings:
            return None
        name = settings.pop("optimizer", None)
        named = None if name is None else get_optimizer(name)
        kinds = (type(named),) if named else (Adam, SGD, SCG, LM)
        implied = {"bayes": named.bayes} if isinstance(named, LM) else {}
        for kind in kinds:
            if set(settings) <= {item.name for item in fields(kind)}:
                return kind(**implied | settings)
        takes = (
            f"{kind.__name__} takes {', '.join(flag_name(item.name) for item in fields(kind))}"
            for kind in kinds
        )
        given = ", ".join(map(flag_name, settings))
        raise UsageError(
            f"{given}: not the settings of {name or 'one optimizer'}. {'; '.join(takes)}"
        )


@dataclass(frozen=True)
class ResourceFlags(_Resources):  # type: ignore[misc,valid-type]
    spill_folder: Annotated[
        str | None, option(RESOURCE_PANEL, "FOLDER", "Spill, and to this folder.")
    ] = None

    def options(self, quiet: bool) -> dict[str, Any]:
        options: dict[str, Any] = self.given()
        if options.pop("spill_folder", None) is not None and self.spill is not False:
            options["spill"] = self.spill_folder
        if self.force is not None:
            options["force"] = values.parse_force(self.force)
        if quiet:
            options.setdefault("progress", False)
        return options


@dataclass(frozen=True)
class WorkerFlags(_Workers):  # type: ignore[misc,valid-type]
    """Apart from the other resources, which prediction takes too."""


def as_flags(recipe: dict[str, Any]) -> dict[str, Any]:
    """A plain recipe as the values of the flags that would give it."""
    flags = {name: value for name, value in recipe.items() if value is not None}
    settings = dict(flags["optimizer"])
    flags |= {"optimizer": settings.pop("name").lower(), **settings}
    flags["bayes"] = flags.get("bayes") or None  # it has no --no- form
    for name in ("freeze", "class_weights"):
        flags[name] = ",".join(map(str, flags.get(name, ()))) or None
    if augment := recipe["augment"]:
        flags["augment"] = ",".join(_augment_item(*item) for item in augment.items() if item[1])
    off = {"patience": 0, "validation": 0, "scale": "none"}
    return {name: value for name, value in (off | flags).items() if value is not None}


def _augment_item(name: str, value: Any) -> str:
    if value is True or value == "auto":
        return name
    return f"{name}:{'x'.join(map(str, value)) if name == 'crop' else value}"
