"""A request to train: a net, its data and a recipe."""

from dataclasses import dataclass, replace
from functools import partial

from minnet.advice import advice, phrase
from minnet.backend import Array
from minnet.data import Schema, Source
from minnet.engine.grains import power_of_two
from minnet.engine.schedule import KEEP, SPILL
from minnet.errors import UsageError
from minnet.model import Model
from minnet.model.shapes import network_for
from minnet.nets import heads, jacobian
from minnet.optim import Descent, WholeSet
from minnet.options import Recipe
from minnet.planning import Plan
from minnet.planning.inputs import room_for
from minnet.planning.layout import Layouts
from minnet.planning.request import Request
from minnet.planning.workload import BYTE, EXCHANGE_BYTES, Workload
from minnet.shapes import ceil_div
from minnet.training.updating import add_update

SAVED_BYTES_PER_COLUMN = 336  # its scaling and range as 64 characters, five times and a little
SPLIT_BYTES_PER_SAMPLE = 20  # to sort the samples by class, beyond the indices that stay
BEST, STATE = "best weights", "optimizer"  # as `force=` names them
ORDER = "order of samples"
FOR_CLASSES = "these targets are classes"


@dataclass(frozen=True)
class Training(Request):
    """`source` is the training data."""

    recipe: Recipe
    schema: Schema
    validation: Source | None
    class_weights: Array | None
    start: Model | None
    test: Source | None = None  # scored once, when training is over
    chosen: tuple[str, ...] = ()  # the options of the recipe that were left to their defaults

    def __post_init__(self) -> None:
        if self.recipe.optimizer.needs_jacobian and (objection := self.objection_to_lm):
            labels = [] if self.start else self.schema.classes or []
            whole_numbers = len(labels) > 2 and all(type(label) is int for label in labels)
            as_values = "; or if they are quantities, " + advice("task", "regression")
            raise UsageError(
                f"{self.recipe.optimizer.name} is for small dense nets and squared error, and "
                + f"{objection}. Use "
                + advice("optimizer", "scg")
                + (as_values if whole_numbers and objection == FOR_CLASSES else "")
                + "."
            )

    @property
    def in_folds(self) -> Source | None:
        """The samples that get out-of-fold scores, if this is a request for those."""
        return None

    @property
    def objection_to_lm(self) -> str | None:
        """Why Levenberg-Marquardt cannot do this training, if it cannot."""
        if layer := jacobian.unknown_layer(self.network):
            return f"this net has a {type(layer).__name__}"
        if self.schema.classes is not None:
            return FOR_CLASSES
        if self.recipe.loss.name != "mse":
            return f"the loss is {self.recipe.loss.name}"
        xp, weights = self.resources.backend, self.network.trained
        if xp.largest_call and weights**2 > xp.largest_call:
            return f"the hessian of {weights:,} weights is more than {xp.name} takes in one call"
        return None

    @property
    def batch(self) -> int:
        """The samples behind one step."""
        return min(self.recipe.batch_size or len(self.source), len(self.source))

    @property
    def batch_size(self) -> int | None:
        return self.recipe.batch_size and self.batch

    @property
    def share(self) -> int:
        """The most samples of a batch that one worker gets."""
        return ceil_div(self.batch, self.resources.workers)

    def with_batch_size(self, batch_size: int) -> "Training":
        return self._with_recipe(batch_size=batch_size)

    @property
    def lists_order(self) -> bool:
        """Whether each epoch needs a list of its samples, since they are not read in turn."""
        recipe = self.recipe
        return recipe.shuffle or (self.resources.workers > 1 and not recipe.optimizer.whole_set)

    @property
    def score_names(self) -> list[str]:
        """The keys of the run's history."""
        guesses = self._guesses
        names = ["loss", "accuracy"] if guesses else ["loss"]
        if not self.validation:
            return names
        overlap = len(self.network.output_shape) == 3 or self.recipe.monitor == "val_mean_iou"
        overlap = overlap and not self.schema.of_tokens
        return names + [f"val_{name}" for name in names + ["mean_iou"] * (guesses and overlap)]

    @property
    def _guesses(self) -> bool:
        """Whether a prediction is right or wrong, and not merely near or far."""
        return self.schema.classes is not None or self.recipe.loss.yes_no

    @property
    def scored_again(self) -> Source | None:
        """A regression's loss is of scaled targets, so one part is scored in the user's units too.

        That is the validation data; or else the training data, unless only crops of it fit.
        """
        if self._guesses:
            return None
        whole = self.source.x_shape == self.source.dataset.input_shape
        return self.validation or (self.source if whole else None)

    @property
    def keeps_best(self) -> bool:
        return self.recipe.monitor != "last"

    @property
    def shares_state(self) -> bool:
        """Whether each worker keeps only its slice of the optimizer's state."""
        optimizer = self.recipe.optimizer
        return (
            self.resources.workers > 1 and isinstance(optimizer, Descent) and bool(optimizer.state)
        )

    @property
    def counts_in_training(self) -> bool:
        """Validation counts each class's guesses. Without it, masks repay counting in training."""
        return len(self.network.output_shape) == 3 and self._guesses and not self.validation

    def other_ways(self) -> dict[str, Request]:
        ways: dict[str, Request] = {}
        recipe = self.recipe
        if self.validation:
            words = phrase("no validation", "--validation 0")
            if not {"patience", "monitor"} <= set(self.chosen):
                words += phrase(", patience or monitor", " with no --patience or --monitor")
            alone = self._with_recipe(validation=None, patience=None, monitor="last")
            ways[words] = replace(alone, validation=None)
        if self.keeps_best:
            ways[advice("monitor", "last")] = self._with_recipe(monitor="last")
        if self.test:
            ways[phrase("no test", "no --test")] = replace(self._with_recipe(test=None), test=None)
        for name, optimizer in recipe.optimizer.leaner().items():
            patience = recipe.patience or (optimizer.default_patience if self.validation else None)
            way = self._with_recipe(optimizer=optimizer, patience=patience)
            ways[advice("optimizer", name)] = way
        return ways

    def about_outside(self, use: str) -> str:
        if use != ORDER:
            return ""
        why = f"A shuffle takes 8 bytes for each of an epoch's {len(self.source):,} samples. "
        if self.source.augment is None or self.source.augment.repeat == 1:
            return why + "Pass " + advice("shuffle", False) + ", or train on fewer."
        return why + "Lower the augmentation's repeat, and train for more epochs instead."

    def make_layouts(self) -> Layouts:
        """With the long vectors in the arena; and if the budget is too small, with them spilled."""
        vectors = [BEST] * self.keeps_best + [STATE] * isinstance(self.recipe.optimizer, Descent)
        force = dict(self.resources.force)
        choices = {name: force.pop(name, None) for name in vectors}
        for name, choice in choices.items():
            if choice not in (None, KEEP, SPILL):
                raise UsageError(f"force: the {name} can be kept or spilled, not {choice!r}")
        training = replace(self, resources=replace(self.resources, force=force))._training
        spilled = [name for name in vectors if choices[name] == SPILL]
        free = [name for name in vectors if self.resources.spill and not choices[name]]
        always, if_room = self._preloading()
        training = partial(training, preload=always)
        return Layouts(
            training(spilled),
            training(spilled, preload=True) if if_room else None,
            [partial(training, spilled + free[: count + 1]) for count in range(len(free))],
        )

    def _preloading(self) -> tuple[bool, bool]:
        """Whether a batch is read whole into the arena: always, or only if there is room."""
        xp, room = self.resources.backend, room_for(self.source, self.share)
        whole = (self.resources.chunk_size or self.share) >= self.share
        if self.resources.force.keys() & {"input", "targets"}:
            return False, False
        if self.recipe.optimizer.whole_set:  # every step sees the same samples, so read them once
            return False, whole and room <= xp.chunk_bytes
        # A GPU takes each small batch whole, since a reading would cut its graph in two.
        small = room <= xp.staging_bytes
        return small and whole, small and not whole

    def _training(self, spilled: list[str], preload: bool = False) -> Workload:
        workload = Workload(self.purpose, self.network, self.resources, STATE in spilled)
        if self.recipe.optimizer.needs_jacobian:
            workload.add_least_squares(self.source, self.share, preload)
        else:
            workload.add_gradient(
                self.source,
                self.share,
                self.recipe.loss,
                self.class_weights,
                preload,
                self.counts_in_training,
            )
        if isinstance(self.recipe.optimizer, Descent):
            add_update(workload, self.recipe.optimizer, self.recipe.clip)
        elif isinstance(self.recipe.optimizer, WholeSet):
            self.recipe.optimizer.declare(workload)
        if self.keeps_best:
            home = workload.stored if BEST in spilled else workload.residents
            home[BEST] = replace(workload.weights, name=BEST)
        if self.resources.workers > 1:
            sums = (t.nbytes for t in workload.residents.values() if t.kind == "gradients")
            largest = max(*sums, self.network.size * self.network.dtype.itemsize, 64)
            largest = max(largest, 8 * self.resources.workers)  # a float64 from each
            workload.vector("exchange", "scratch", min(EXCHANGE_BYTES, largest), BYTE)
        self._add_held_out(workload)
        columns = self.schema.input_shape[-1] + self.schema.outputs
        workload.outside["saving the model"] = SAVED_BYTES_PER_COLUMN * columns
        if isinstance(self.recipe.validation, float) or self.recipe.test:
            parts = (self.source, self.validation, self.test)
            samples = sum(len(part) for part in parts if part)
            workload.outside["making the split"] = SPLIT_BYTES_PER_SAMPLE * samples
        if self.lists_order:
            workload.outside[ORDER] = 8 * len(self.source)
        return workload

    def _add_held_out(self, workload: Workload) -> None:
        """Only "validation" runs. The others keep room for `Model.evaluate` to give the scores."""
        loss = self.recipe.loss
        guess = heads.for_prediction(self.schema.classes is not None, loss.yes_no)
        for name, source, head in (
            ("validation", self.validation, None),
            ("test", self.test, guess),
            ("scoring", None if self.recipe.folds else self.scored_again, guess),
        ):
            if source:
                network = network_for(self.network.net, self.schema, source, like=self.network)
                samples = self.share if self.batch_size else len(source)
                in_flight = power_of_two(2 * samples - 1)  # rounded up
                workload.add_inference(
                    name, network, source, head, loss, in_flight=in_flight, any_count=not head
                )

    def _with_recipe(self, **changes: object) -> "Training":
        recipe = replace(self.recipe, **changes)  # type: ignore[arg-type]
        return replace(self, recipe=recipe)


def training_of(plan: Plan) -> Training:
    """The request behind a plan for training."""
    assert isinstance(plan.request, Training)
    return plan.request
