"""The programs that a run needs, and the tensors that outlive them.

Start at `add_gradient`. A request calls it and its kin: see `_training` in training/request.py.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from minnet.advice import advice, phrase
from minnet.backend import Array, Backend
from minnet.engine import Job, Planner, Program, Step, Tensor
from minnet.engine.schedule import KEEP, REBUILD, RECOMPUTE, SPILL, Policy
from minnet.engine.spilling import spill_when_written
from minnet.errors import UsageError
from minnet.losses import Loss, SquaredError
from minnet.nets import Graph, Network, jacobian
from minnet.nets.bands import Bands, choose_bands
from minnet.nets.scoring import add_loss
from minnet.nets.sites import Site
from minnet.options import Resources
from minnet.planning.inputs import Inputs, Samples, Size
from minnet.planning.sizes import Tables, check_one_size, network_at, sizes_to_plan
from minnet.tuned import table_for

BYTE = np.dtype(np.uint8)
ENDLESS = 2**40  # a count of samples that stands for any
EXCHANGE_BYTES = 2**20  # through which workers add up their sums
LARGEST_CONFUSION = 4096  # classes; past it `evaluate` leaves the matrix out


@dataclass
class Workload:
    """All that will run in one arena. Each program has a planner, which finds its schedule."""

    purpose: str  # "training", "prediction", ...: the name of its main program
    network: Network
    resources: Resources
    streaming: bool = False  # the gradient and the optimizer's state live in the spill store
    loss: Loss = field(default_factory=SquaredError)  # that its programs sum
    residents: dict[str, Tensor] = field(default_factory=dict)  # the weights come first
    stored: dict[str, Tensor] = field(default_factory=dict)  # vectors in the spill store
    planners: dict[str, Planner] = field(default_factory=dict)  # by program
    # By program, where images differ in size: what makes the planner for one size.
    own_sizes: dict[str, Callable[[Size], Planner]] = field(default_factory=dict)
    afterwards: list[str] = field(default_factory=list)  # programs that only keep room for later
    outside: dict[str, int] = field(default_factory=dict)  # bytes beside the arena, by use
    hosts: dict[int, Site] = field(default_factory=dict)  # by index: who does a fused layer's work

    def __post_init__(self) -> None:
        if self.tf32 and (self.xp.host_arrays or self.network.dtype != np.float32):
            raise UsageError(
                advice("precision", "tf32") + f" is for float32 on a GPU, and this is "
                f"{self.network.dtype} on {self.xp.name}. Leave it out."
            )
        if self.resources.force and self.purpose != "training":
            raise UsageError(
                phrase("force", "--force") + " says what becomes of the outputs that backward "
                f"needs, and {self.purpose} has no backward: it drops each output as soon as the "
                "layers after it have read it. Leave it out; a budget lowers the peak here too."
            )
        self.weights = self.vector("weights", "weights", self.network.size)
        self.inputs = Inputs(self.xp, self.resources.prefetch)

    @property
    def xp(self) -> Backend:
        return self.resources.backend

    @property
    def program(self) -> Program:
        return self.planners[self.purpose].program

    @property
    def tf32(self) -> bool:
        return self.resources.precision == "tf32"

    @property
    def trained(self) -> int:
        """How many weights the optimizer moves."""
        return self.network.trained

    def vector(self, name: str, kind: str, size: int, dtype: np.dtype | None = None) -> Tensor:
        """Reserve a resident: a vector that stays for the whole run."""
        tensor = Tensor(name, (size,), dtype or self.network.dtype, kind, resident=True)
        home = self.stored if self.streaming and kind == "optimizer" else self.residents
        return home.setdefault(name, tensor)

    @property
    def stored_traffic(self) -> int:
        """Bytes for each batch. The gradient is read twice; the best weights seldom move."""
        trips = {"gradients": 3, "optimizer": 2, "weights": 0}
        return sum(vector.nbytes * trips[vector.kind] for vector in self.stored.values())

    # Programs

    def add_gradient(
        self,
        source: Samples,
        batch: int,
        loss: Loss,
        class_weights: Array | None,
        preload: bool = False,
        count: bool = False,
    ) -> None:
        """The program "training": read, forward, loss, backward. The update divides its sums.

        With `preload` the samples stay in the arena. With `count` each class's guesses are counted.
        """
        check_one_size(source)
        gradient = self.vector("gradients", "gradients", self.network.gradient_size)
        graph, self.loss = self.graph(self.network, gradient, batch), loss
        bands = choose_bands(self.network, self.xp, self.resources.band_rows)
        x, targets = self.inputs.read(graph, source, bands, preload)
        y = self._forward(graph, x, source)
        dy = add_loss(graph, loss, y, targets, class_weights, count)
        assert dy
        graph.backward(dy)
        if self.streaming:  # each layer's gradient leaves, but batch norm's statistics stay
            rest = replace(gradient, shape=(max(1, gradient.size - self.trained),))
            self.residents[gradient.name] = rest
            self.stored[gradient.name] = replace(gradient, shape=(self.trained,))
            graph.steps = spill_when_written(graph.steps, gradient, self.trained, rest)
        self._add_training(graph, batch)

    def add_least_squares(self, source: Samples, batch: int, preload: bool) -> None:
        """In place of the gradient: "training" sums JᵀJ and Jᵀe, and "trial" only the loss."""
        gradient = self.vector("gradients", "gradients", self.trained, np.dtype(np.float64))
        hessian = replace(gradient, name="hessian", shape=(self.trained, self.trained))
        self.residents[hessian.name] = hessian
        for name, learns in (("training", True), ("trial", False)):
            graph = self.graph(self.network, gradient if learns else None, batch)
            x, targets = self.inputs.read(graph, source, Bands(), preload)
            y = self._forward(graph, x, source)
            add_loss(graph, SquaredError(), y, targets, None, count=False)
            if learns:
                jacobian.normal_equations(graph, y, targets, hessian, gradient)
                self._add_training(graph, batch)
            else:
                self.add_program(name, graph.finish(), batch)

    def add_program(self, name: str, steps: list[Step], batch: int = 1) -> None:
        """Further steps, such as an optimizer's update."""
        self.planners[name] = self._planner(self._program(name, steps, batch))

    def add_inference(
        self,
        name: str,
        network: Network,
        source: Samples,
        head: Callable[[Graph, Tensor], Tensor] | None,
        loss: Loss,
        layers: int | None = None,
        in_flight: int | None = None,
        any_count: bool = False,
    ) -> None:
        """Forward only, with the loss if there are targets. `head` makes what is handed out.

        With no head, the guesses of each class are counted instead.

        `in_flight` limits the chunk. With `any_count` too, the plan is the same for any number of
        samples.
        """
        self.loss = loss
        self.afterwards += [name] if head and name != self.purpose else []
        counts = head is None and not source.of_tokens  # most tokens are never the guess
        options, batch, samples = self.resources, len(source), len(source)
        if in_flight and any_count:
            batch, samples = ENDLESS, in_flight
        chunk_size = min(filter(None, (in_flight, options.chunk_size)), default=None)

        def planner(network: Network, tables: Tables) -> Planner:
            bands = choose_bands(network, self.xp, options.band_rows, layers)
            by_rows = bool(bands.rows) or source.own_sizes
            graph = self.graph(network, None, 1 if by_rows else samples, tables)
            x, *targets = self.inputs.read(graph, source, bands)
            y = self._forward(graph, x, source, layers)
            if targets:
                add_loss(graph, loss, y, targets[0], None, count=counts)
            if head:
                reads = {"out": head(graph, y), "targets": targets[0] if targets else None}
                graph.add("hand out", _hand_out, reads=reads, transfer=True)
            return self._planner(Program(name, graph.finish(), self.xp, batch, chunk_size, by_rows))

        def at_size(size: Size, tables: Tables = self.residents) -> Planner:
            return planner(network_at(network, source, size), tables)

        if source.own_sizes:
            settings = options.most_threads, options.band_rows, options.reference, options.recompute
            key = name, head, layers, self.xp, bool(options.spill), settings
            for size in sizes_to_plan(source, at_size, key):
                self.planners[name] = at_size(size)
            self.own_sizes[name] = at_size
        else:
            self.planners[name] = planner(network, self.residents)
        labels, classes = source.y_dtype, network.output_shape[-1]
        if head and labels is not None and labels.kind == "i" and classes <= LARGEST_CONFUSION:
            self.outside["confusion matrix"] = 8 * classes**2

    def graph(
        self, network: Network, gradient: Tensor | None, samples: int, tables: Tables | None = None
    ) -> Graph:
        tables = self.residents if tables is None else tables
        tuning = None if self.resources.reference else table_for(self.xp)
        graph = Graph(network, self.xp, self.weights, gradient, tables, samples, tuning)
        graph.tf32 = self.tf32
        return graph

    def _forward(
        self, graph: Graph, x: Tensor, source: Samples, layers: int | None = None
    ) -> Tensor:
        y = graph.forward(x, source.x_scale, layers)
        if not self.planners:  # the main program is the one that a summary shows
            self.hosts = {
                n.site.index: host.site for host in graph.forms for n in host.absorbed.values()
            }
        return y

    def _add_training(self, graph: Graph, batch: int) -> None:
        """Make a program of the graph's steps, with a planner. Only this one obeys `force=`."""
        program = self._program("training", graph.steps, batch)
        forced = _forced(graph, program, self.resources.force)
        whole = {"chunk_bytes": ENDLESS} if self.resources.reference else {}
        self.planners["training"] = self._planner(program, choices=forced, **whole)
        graph.finish()

    def _program(self, name: str, steps: list[Step], batch: int) -> Program:
        options = self.resources
        return Program(name, steps, self.xp, batch, options.chunk_size, shared=options.workers > 1)

    def _planner(self, program: Program, **limits: Any) -> Planner:
        options, tuned = self.resources, not self.resources.reference
        most = replace(Policy(self.xp.chunk_bytes, options.most_threads, run_ahead=tuned), **limits)
        return Planner(program, most, options.recompute and tuned, bool(options.spill))


def _forced(graph: Graph, program: Program, force: Mapping[str, str]) -> dict[str, str]:
    """By the names of tensors. A layer with no output of its own shares that of the one before."""
    shared = {
        f"{one.name}.out": node.y.root.name
        for node in graph.forms
        for one in (node, *node.absorbed.values())
        if one.site.index >= node.site.index
    }
    tensors = {tensor.name: tensor for tensor in program.writer if tensor.per_sample}
    option, forced = phrase("force", "--force"), dict[str, str]()
    for given, choice in force.items():
        name = shared.get(given, given)
        if choice not in (KEEP, REBUILD, RECOMPUTE, SPILL):
            raise UsageError(
                option + f': {choice!r} is not "{KEEP}", "{REBUILD}", "{RECOMPUTE}" or "{SPILL}"'
            )
        if name not in tensors and any(name == f"{site.name}.out" for site in graph.network.sites):
            if choice in (REBUILD, RECOMPUTE):
                continue  # as it is already
            raise UsageError(
                option + f": {name} is never stored, as what reads it makes it a piece at a time. "
                "Force this layer's input, or pass " + advice("reference", True) + "."
            )
        if name == "input" and name not in tensors:  # it is held whole, unless forced by name
            raise UsageError(option + f": {given} is the input's own bytes, so force {name!r}")
        if name not in tensors:
            raise UsageError(option + f": {name!r} is not one of {', '.join(tensors)}")
        if choice in (REBUILD, RECOMPUTE) and not program.can_recompute(tensors[name]):
            raise UsageError(option + f": {name} can be kept or spilled, but not made again")
        if forced.setdefault(name, choice) != choice:
            raise UsageError(option + f": {name} is given two choices, since it holds {given} too")
    return forced


def _hand_out(xp: Backend, job: Job, **arrays: Array) -> None:
    arrays = {name: xp.on_host(array) for name, array in arrays.items()}
    job.batch.values["receive"](job.position, band=job.band, **arrays)
