"""A checkpoint: the arena's weights and optimizer state, how far the run is, and which it is."""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from minnet import older
from minnet.advice import phrase
from minnet.backend import Array
from minnet.engine.stored import StoredVector
from minnet.errors import MinnetError
from minnet.kernels.totals import Totals
from minnet.model import container, description
from minnet.model.container import PIECE, Container, Stored
from minnet.model.files import as_path
from minnet.model.model_file import CHECKPOINT_FILE, POSITION
from minnet.nets import Sequential
from minnet.optim import Position
from minnet.optim.base import are_numbers
from minnet.options import RECIPE, checked
from minnet.runtime.session import Session
from minnet.training.identity import DifferentRunError, Identity, progress_differences
from minnet.training.objective import start_position
from minnet.training.request import Training

RUN, ROUNDING = "minnet.run", "minnet.rounding"
UNREADABLE = (LookupError, TypeError, ValueError, AttributeError, ArithmeticError)


@dataclass(frozen=True)
class StoredRun:
    """What a checkpoint says of how its run began."""

    path: Path
    recipe: dict[str, Any]  # as `Recipe.plain` gives it
    defaults: dict[str, Any]  # the options that were left to minnet, as it chose them
    schema: dict[str, Any]  # as `Schema.to_saved` gives it

    @property
    def net(self) -> Sequential:
        with container.reading(self.path) as file:
            return description.Description.read(file, ()).network.net


def stored_run(folder: Any) -> StoredRun | None:
    """None if the folder holds no run, or none that can be read: then resuming says why."""
    if folder is None:
        return None
    path = as_path(folder, "checkpoint") / CHECKPOINT_FILE
    with suppress(MinnetError, *UNREADABLE), container.reading(path) as file:
        run, schema = _record(file), description.read_schema(file).to_saved()[0]
        recipe = dict.fromkeys(RECIPE) | run["recipe"]  # a later option was off
        chosen = [name for name in RECIPE if name in run["chosen"] or name not in run["recipe"]]
        defaults = {name: recipe[name] for name in chosen}
        if run["starting model"]:
            defaults.pop("loss", None)  # the model's own, which may be a class of the user's
        return StoredRun(path, recipe, defaults | checked(defaults, RECIPE), schema)
    return None


def _record(file: Container) -> dict[str, Any]:
    return older.run_record(file.json(RUN), file.json(POSITION))


class Checkpoint:
    """The one file in a folder that a run is saved to and resumed from."""

    def __init__(self, folder: Any, request: Training) -> None:
        self.folder: Path = as_path(folder, "checkpoint").absolute()
        self.path, self.request = self.folder / CHECKPOINT_FILE, request
        self.identity = Identity.of(request)
        self._texts = {
            description.KEY: json.dumps(self.identity.model),
            RUN: json.dumps(self.identity.run),
        }

    def exists(self) -> bool:
        return os.path.lexists(self.path)

    def write(self, session: Session, at: Position, rounding: dict[str, Any]) -> None:
        position = json.dumps(vars(at), default=lambda scalar: scalar.item())
        texts = {**self._texts, POSITION: position, ROUNDING: json.dumps(rounding)}
        container.write(self.path, texts, _state(session, at), session.xp)

    def read(self, session: Session) -> tuple[Position, dict[str, Any]]:
        """Fill the arena. Returns the position, and the rounding it was reached with."""
        with container.reading(self.path) as file:
            at = self._position(file)
            for name, vector in _state(session, at).items():
                file.read(name, vector, session.xp)
            return at, file.json(ROUNDING)

    def position(self) -> Position | None:
        """Where the run would resume, or None from the start. It raises what resuming would."""
        if not self.exists():
            return None
        with container.reading(self.path) as file:
            return self._position(file)

    def _position(self, file: Container) -> Position:
        if POSITION not in file.texts:
            raise DifferentRunError(
                f"{self.path} is a model, not a checkpoint. Use another folder."
            )
        try:
            then = Identity(file.json(description.KEY), _record(file))
            differences = self.identity.differences(then)
        except UNREADABLE as error:
            raise file.damaged("its record of the recipe is unreadable") from error
        saved = older.position(file.json(POSITION), self.request.score_names)
        if not differences and not _is_position(saved, self.request):
            raise file.damaged("its record of the run's progress is unreadable")
        differences = differences or progress_differences(self.request, Position(**saved))
        if differences:
            raise DifferentRunError(
                f"{self.folder} holds a different run: {'; '.join(differences)}. Nothing was "
                "overwritten. Undo the change to resume that run, or use another folder. "
                + phrase(
                    "minnet.load opens its weights as a model, which can train on.",
                    "--start trains a copy on.",
                ),
                tuple(differences),
            )
        return replace(Position(**saved), totals=Totals(*saved["totals"]))


@dataclass(frozen=True)
class _Spilled(Stored):
    """A vector in the spill store. It passes through `array` a piece at a time."""

    vector: StoredVector

    def pieces(self, to_fill: bool) -> Iterator[Array]:
        for start in range(0, self.shape[0], len(self.array)):
            piece = self.array[: self.shape[0] - start]
            if not to_fill:
                self.vector.read(start, piece)
            yield piece
            if to_fill:
                self.vector.write(start, piece)


def _state(session: Session, at: Position) -> dict[str, Stored]:
    state = {
        name: Stored(session.arrays[name], tensor.shape)
        for name, tensor in session.layout.workload.residents.items()
        if tensor.kind in ("weights", "optimizer") and not tensor.constant
    }
    for name, vector in session.stored.items():
        if (tensor := vector.tensor).kind == "optimizer":
            state[name] = _Spilled(session.spare(tensor.dtype, PIECE), tensor.shape, vector)
    if at.best_epoch is None:
        state.pop("best weights", None)
    return state


def _is_position(saved: dict[str, Any], request: Training) -> bool:
    if set(saved) != {item.name for item in fields(Position)}:
        return False
    at, fresh = Position(**saved), start_position(request)
    counts = [at.epoch, at.batch, at.updates, at.stale]
    counts += [] if at.best_epoch is None else [at.best_epoch]
    return (
        all(type(count) is int and 0 <= count < 2**53 for count in counts)
        and (at.batch - 1) * request.batch < len(request.source)
        and are_numbers([at.best_loss])
        and are_numbers(at.totals, len(fresh.totals))
        and are_numbers(at.rates)
        and (request.recipe.optimizer.whole_set or len(at.rates) >= at.epoch)
        and isinstance(at.history, dict)
        # A callback may have added entries of its own.
        and all(are_numbers(at.history.get(name), at.epoch) for name in fresh.history)
        and request.recipe.optimizer.is_search(at.search)
    )
