"""A checkpoint: the arena's weights and optimizer state, how far the run is, and which it is."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from minnet import older
from minnet.advice import phrase
from minnet.data.dataset import digest
from minnet.errors import MinnetError
from minnet.losses.totals import Totals
from minnet.model import container, description
from minnet.model.container import Container, Stored
from minnet.model.files import as_path, sole_writer
from minnet.model.model_file import (
    CHECKPOINT_FILE,
    FOLDS_FOLDER,
    MODEL_FILE,
    POSITION,
    SUPERSEDES,
    checksum_of,
)
from minnet.nets import Sequential
from minnet.notices import announce
from minnet.optim import Position
from minnet.optim.base import are_numbers
from minnet.options import RECIPE, checked
from minnet.runtime.session import Session
from minnet.training.identity import DifferentRunError, Identity, describe, progress_differences
from minnet.training.objective import start_position
from minnet.training.peers import Peers
from minnet.training.request import BEST, Training
from minnet.training.vectors import Vector

RUN, ROUNDING = "minnet.run", "minnet.rounding"
UNREADABLE = (LookupError, TypeError, ValueError, AttributeError, ArithmeticError)


@dataclass(frozen=True)
class StoredRun:
    """What a checkpoint says of how its run began."""

    path: Path
    recipe: dict[str, Any]  # as `Recipe.plain` gives it
    defaults: dict[str, Any]  # the task, and the options that were left to minnet, as it chose them
    schema: dict[str, Any]  # as `Schema.to_saved` gives it

    @property
    def net(self) -> Sequential:
        with container.reading(self.path) as file:
            return description.described(file).network.net


def stored_run(folder: Any) -> StoredRun | None:
    """None if the folder holds no run, or none that can be read: then resuming says why."""
    if folder is None:
        return None
    path = as_path(folder, "checkpoint") / CHECKPOINT_FILE
    with suppress(MinnetError, *UNREADABLE), container.reading(path) as file:
        run, schema = _record(file), replace(description.read_schema(file), seen=None).to_saved()[0]
        recipe = dict.fromkeys(RECIPE) | run["recipe"]  # a later option was off
        chosen = [name for name in RECIPE if name in run["chosen"] or name not in run["recipe"]]
        defaults = {name: recipe[name] for name in (*chosen, "task")}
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

    def _texts(self) -> dict[str, str]:
        """The layers and loss are as the run began, whatever their attributes have become."""
        begun = {name: self.identity.model[name] for name in ("layers", "loss")}
        model = describe(self.request) | begun
        return {description.KEY: json.dumps(model), RUN: json.dumps(self.identity.run)}

    def exists(self) -> bool:
        return os.path.lexists(self.path)

    def write(self, session: Session, peers: Peers, at: Position, rounding: dict[str, Any]) -> None:
        """Rank 0 writes. The others hand it their shares of the state, in the file's order."""
        state = self._state(session, peers, at)
        if peers.rank == 0:
            position = json.dumps(vars(at), default=lambda scalar: scalar.item())
            texts = {SUPERSEDES: checksum_of(self.folder / MODEL_FILE), **self._texts()}
            texts |= {POSITION: position, ROUNDING: json.dumps(rounding)}
            container.write(self.path, texts, state, session.xp)
        elif self.request.shares_state:
            for name in sorted(state):
                for _ in state[name].pieces(to_fill=False):
                    pass

    @contextmanager
    def for_folds(self) -> Iterator[Path]:
        """Holds the folder, and gives one for the fits' own checkpoints. This one names the run."""
        with sole_writer(self.folder):
            if self.position() is not None:
                announce(f"Resuming from {self.folder}: the fits that it holds are not repeated.")
            # With other epochs it is still the same run, but each fit starts from other weights.
            fits = self.folder / FOLDS_FOLDER / digest(self.identity.run)[:8]
            if not (self.exists() and fits.exists()):
                texts = {**self._texts(), POSITION: json.dumps(vars(start_position(self.request)))}
                texts[SUPERSEDES] = checksum_of(self.folder / MODEL_FILE)
                container.write(self.path, texts, {}, self.request.resources.backend)
            yield fits

    def read(self, session: Session, peers: Peers) -> tuple[Position, dict[str, Any]]:
        """Fill the arena. Returns the position, and the rounding it was reached with."""
        with container.reading(self.path) as file:
            at = self._position(file)
            for name, vector in self._state(session, peers, at).items():
                file.read(name, vector, session.xp)
            return at, file.json(ROUNDING)

    def _state(self, session: Session, peers: Peers, at: Position) -> dict[str, Stored]:
        """The file holds each vector whole, so that any number of workers can resume from it."""
        workload, state = session.layout.workload, {}
        for name, tensor in (workload.residents | workload.stored).items():
            if tensor.kind == "optimizer" and self.request.shares_state:
                state[name] = Vector(session, name).for_a_file(workload.trained, peers)
            elif tensor.kind in ("weights", "optimizer") and not tensor.constant:
                state[name] = Vector(session, name).for_a_file(tensor.size, Peers())
        if at.best_epoch is None:
            state.pop(BEST, None)
        return state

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
            doubt = older.other_reading(then.model["data"]["details"], differences)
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
                + doubt
                + phrase(
                    "minnet.load opens its weights as a model, which can train on.",
                    "--start trains a copy on, and --overwrite replaces it.",
                ),
                tuple(differences),
            )
        return replace(Position(**saved), totals=Totals(*saved["totals"]))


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
