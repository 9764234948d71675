"""A checkpoint: the arena's weights and optimizer state, how far the run is, and which it is."""

import json
import math
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from minnet.advice import phrase
from minnet.backend import Array
from minnet.engine.stored import StoredVector
from minnet.errors import MinnetError
from minnet.kernels.totals import Totals
from minnet.model import container, description
from minnet.model.container import PIECE, Container, Stored
from minnet.model.files import as_path
from minnet.model.model_file import CHECKPOINT_FILE, POSITION
from minnet.optim import Position
from minnet.optim.base import are_numbers
from minnet.runtime.session import Session
from minnet.training.identity import DifferentRunError, Identity, progress_differences
from minnet.training.objective import start_position
from minnet.training.request import Training

RUN, ROUNDING = "minnet.run", "minnet.rounding"
FIRST_PATIENCE = 6  # SCG's default in minnet 0.1


def stored_options(folder: Any) -> dict[str, Any]:
    """The options of the run in a folder. If it has none that can be read, resuming says why."""
    return _stored(folder, RUN, "options")


def stored_schema(folder: Any) -> dict[str, Any]:
    """Likewise, what the run remembers of its data."""
    schema = _stored(folder, description.KEY, "data")
    sound = isinstance(schema.get("details"), dict) and isinstance(
        schema.get("classes"), list | None
    )
    return schema if sound else {}


def _stored(folder: Any, key: str, part: str) -> dict[str, Any]:
    if folder is not None:
        with (
            suppress(MinnetError),
            container.reading(as_path(folder, "checkpoint") / CHECKPOINT_FILE) as file,
        ):
            if isinstance(found := file.json(key).get(part), dict):
                return found
    return {}


def with_former_defaults(options: dict[str, Any], folder: Any, from_model: bool) -> dict[str, Any]:
    """Adds what a stored run was given by default, where today's default is another."""
    stored = stored_options(folder)
    began = [stored.get(name) for name in ("optimizer", "patience")]
    former = began == ["SCG", FIRST_PATIENCE] and stored.get("validation")
    options = {"patience": FIRST_PATIENCE} | options if former else options
    guessed = not (from_model or options.get("task") or options.get("loss"))
    if guessed and stored.get("task") == "classification":  # today's guess may be quantities
        return options | {"task": "classification"}
    return options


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
        then = Identity(file.json(description.KEY), file.json(RUN))
        try:
            differences = self.identity.differences(then)
        except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
            raise file.damaged("its record of the recipe is unreadable") from error
        saved = _with_mean_iou(file.json(POSITION), self.request)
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


def _with_mean_iou(saved: dict[str, Any], request: Training) -> dict[str, Any]:
    """minnet 0.1 did not record it, so the epochs of its runs get NaN."""
    match saved:
        case {"history": {"loss": list(losses)} as history} if (
            "val_mean_iou" in request.score_names
        ):
            history.setdefault("val_mean_iou", [math.nan] * len(losses))
    return saved


def _is_position(saved: dict[str, Any], request: Training) -> bool:
    if set(saved) != {item.name for item in fields(Position)}:
        return False
    at, fresh = Position(**saved), start_position(request)
    counts = [at.epoch, at.batch, at.updates, at.stale]
    counts += [] if at.best_epoch is None else [at.best_epoch]
    return (
        all(type(count) is int and 0 <= count < 2**53 for count in counts)
        and (at.batch - 1) * request.batch < len(request.source)
        and (at.best_epoch is None or request.keeps_best)
        and are_numbers([at.best_loss])
        and are_numbers(at.totals, len(fresh.totals))
        and are_numbers(at.rates)
        and (request.recipe.optimizer.whole_set or len(at.rates) >= at.epoch)
        and isinstance(at.history, dict)
        # A callback may have added entries of its own.
        and all(are_numbers(at.history.get(name), at.epoch) for name in fresh.history)
        and request.recipe.optimizer.is_search(at.search)
    )
