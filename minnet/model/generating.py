"""Continuing a sequence, one token after another."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from minnet.backend import Array, Backend, Slab
from minnet.data import Schema
from minnet.data.text import TOKEN, Vocabulary, checked_tokens
from minnet.engine import Batch, Job, Tensor
from minnet.errors import DataError, UsageError
from minnet.model.results import check_finite
from minnet.nets import Network
from minnet.options import Resources
from minnet.planning.fitting import make_plan
from minnet.planning.layout import Layouts
from minnet.planning.request import Request
from minnet.runtime.progress import progress_bar
from minnet.runtime.session import open_session

FILLING = "filling the cache"


@dataclass(frozen=True)
class Generation(Request):
    """Two programs share the caches: one fills them from many tokens, and one adds a token."""

    prompt: Array
    count: int

    @staticmethod
    def of(
        network: Network, schema: Schema, prompt: Any, count: int, resources: Resources
    ) -> "Generation":
        if not schema.of_tokens:
            raise UsageError("only a model that was trained on text or sequences can generate")
        if isinstance(prompt, str):
            if not (vocabulary := Vocabulary.of(schema.details)):
                raise UsageError("this model knows numbers and no text, so give a list of tokens")
            prompt = vocabulary.encode(prompt)
        tokens, (length,) = checked_tokens(prompt, 1, schema.outputs), schema.input_shape
        if not 0 < len(tokens) <= length:
            raise DataError(
                f"the prompt has {len(tokens):,} tokens, and must have from 1 to {length:,}, "
                "which is the model's length"
            )
        source = schema.source(tokens[None], targets=False)
        return Generation("generation", network.shortened(1), source, resources, tokens, count)

    @property
    def context(self) -> int:
        """The most tokens that one prediction sees."""
        return min(len(self.prompt) + max(0, self.count - 1), self.network.full_shape[0])

    @property
    def filled(self) -> int:
        """The tokens that fill the caches at once: all but the last of a prompt or a window."""
        slides = len(self.prompt) + self.count - 1 > self.context
        return (self.context if slides else len(self.prompt)) - 1

    def make_layouts(self) -> Layouts:
        workload = self._workload()
        for name, length in {FILLING: self.filled, self.purpose: 1}.items():
            if length:
                graph = workload.graph(self.network.shortened(length), None, 1)
                graph.context = self.context
                x = Tensor("input", (length,), TOKEN, "inputs", per_sample=True)
                graph.add("read", _read, writes={"x": x}, transfer=True)
                y = graph.forward(x, 1, -1 if name == FILLING else None)
                if name != FILLING:
                    graph.add("hand out", _hand_out, reads={"y": y}, transfer=True)
                workload.add_program(name, graph.finish())
        workload.outside["drawing a token"] = 4 * 8 * self.network.outputs
        return Layouts(workload)

    def run(self, weights: Slab, temperature: float, seed: int) -> Array:
        """The new tokens."""
        tokens, random = self.prompt.tolist(), np.random.default_rng(seed)
        scores = np.empty((1, 1, self.network.outputs), self.network.dtype)
        with (
            open_session(make_plan(self, to_run=True).layout, weights) as session,
            progress_bar(self.count, "token", self.resources.progress or False) as bar,
        ):
            for number in range(self.count):
                *earlier, last = tokens[-self.context :]
                # Once the window slides, each token has another position, and the caches are stale.
                if earlier and (number == 0 or len(tokens) > self.context):
                    padded = earlier + [0] * (self.filled - len(earlier))  # which they cannot see
                    session.run(FILLING, Batch(1, 1), tokens=padded, start=0)
                values = {"tokens": [last], "start": len(earlier), "scores": scores}
                session.run(self.purpose, Batch(1, 1), **values)
                check_finite(0, scores)
                tokens.append(_draw(scores.reshape(-1), temperature, random))
                bar.update(1)
        return np.array(tokens[len(self.prompt) :], TOKEN)


def _draw(scores: Array, temperature: float, random: np.random.Generator) -> int:
    """The best score after Gumbel noise is a draw from softmax(scores / temperature)."""
    return int(np.argmax(scores + temperature * random.gumbel(size=len(scores))))


def _read(xp: Backend, job: Job, x: Array) -> None:
    xp.upload(np.array([job.batch.values["tokens"]], TOKEN), x)


def _hand_out(xp: Backend, job: Job, y: Array) -> None:
    xp.download(y, job.batch.values["scores"])
