"""The programs that a run needs, and the tensors that outlive them.

Start at `add_gradient`. A request calls it and its kin: see `_training` in training.py.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from math import prod

import numpy as np

from minnet.advice import advice, phrase
from minnet.backend import Array, Backend
from minnet.data import Source
from minnet.data.windows import Size
from minnet.engine import Allowed, Job, Planner, Program, Step, Tensor
from minnet.engine.stored import spill_when_written
from minnet.errors import UsageError
from minnet.losses import Loss, SquaredError
from minnet.nets import Graph, Network, jacobian
from minnet.nets.bands import Bands, choose_bands
from minnet.nets.scoring import add_loss
from minnet.options import Resources
from minnet.planning import inputs
from minnet.planning.sizes import Tables, network_at, survey
from minnet.tuned import table_for

BYTE = np.dtype(np.uint8)
ENDLESS = 2**40  # a count of samples that stands for any
PREFETCH_BYTES = 8 * 2**20  # a batch is read ahead, or as much of one as this holds
EXCHANGE_BYTES = 2**20  # through which workers add up their sums
LARGEST_CONFUSION = 4096  # classes; past it `evaluate` leaves the matrix out
USUAL_CROP = (256, 256)  # the largest that a message suggests


@dataclass
class Workload:
    """All that will run in one arena. Each program has a planner, which finds its schedule."""

    purpose: str  # "training", "prediction", ...
    network: Network
    resources: Resources
    streaming: bool = False  # the gradient and the optimizer's state live in the spill store
    loss: Loss = field(default_factory=SquaredError)  # that its programs sum
    residents: dict[str, Tensor] = field(default_factory=dict)  # the weights come first
    stored: dict[str, Tensor] = field(default_factory=dict)  # vectors in the spill store
    planners: dict[str, Planner] = field(default_factory=dict)  # by program, the main one first
    sources: list[Source] = field(default_factory=list)  # of samples: training, validation
    windows: dict[Source, Size] = field(default_factory=dict)  # of those that are read by rows
    # By program, where images differ in size: what makes the planner for one size.
    own_sizes: dict[str, Callable[[Size], Planner]] = field(default_factory=dict)
    prefetch_bytes: int = 0  # of the ring that samples are read ahead into, if there is room
    staging_bytes: int = 0  # through which samples reach a device
    outside: dict[str, int] = field(default_factory=dict)  # bytes beside the arena, by use

    def __post_init__(self) -> None:
        self.weights = self.vector("weights", "weights", self.network.size)

    @property
    def xp(self) -> Backend:
        return self.resources.backend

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
        source: Source,
        batch: int,
        loss: Loss,
        class_weights: Array | None,
        preload: bool = False,
        count: bool = False,
    ) -> None:
        """The program "training": read, forward, loss, backward. The update divides its sums.

        With `preload` the samples stay in the arena. With `count` each class's guesses are counted.
        """
        gradient = self.vector("gradients", "gradients", self.network.gradient_size)
        graph = self._graph(self.network, gradient, batch)
        if source.own_sizes:
            height, width = np.min([*source.sizes(), USUAL_CROP], axis=0)
            raise UsageError(
                "a batch needs images of one size, and these keep their own. Train on crops, as "
                + "with "
                + advice("augment", f"crop:{height}x{width}")
                + "; validation and prediction still take each image whole."
            )
        bands = choose_bands(self.network, self.xp, self.resources.band_rows)
        if bands.rows:
            x, targets = self._read_rows(graph, source, bands)
        else:
            x, targets = self._read(graph, source, batch, preload)
        y = graph.forward(x, source.x_scale)
        self.loss = loss
        dy = add_loss(graph, loss, y, targets, class_weights, count)
        assert dy
        graph.backward(dy)
        steps = self._spilling(graph.steps, gradient) if self.streaming else graph.steps
        self._add("training", steps, batch, self.resources.chunk_size, forced=True)

    def add_least_squares(self, source: Source, batch: int, preload: bool) -> None:
        """In place of the gradient: "training" sums JᵀJ and Jᵀe, and "trial" only the loss."""
        gradient = self.vector("gradients", "gradients", self.trained, np.dtype(np.float64))
        hessian = replace(gradient, name="hessian", shape=(self.trained, self.trained))
        self.residents[hessian.name] = hessian
        for name, learns in (("training", True), ("trial", False)):
            graph = self._graph(self.network, gradient if learns else None, batch)
            x, targets = self._read(graph, source, batch, preload)
            y = graph.forward(x, source.x_scale)
            add_loss(graph, SquaredError(), y, targets, None, count=False)
            if learns:
                jacobian.normal_equations(graph, y, targets, hessian, gradient)
            self._add(name, graph.steps, batch, self.resources.chunk_size, forced=learns)

    def add_program(self, name: str, steps: list[Step]) -> None:
        """Steps that touch no samples, such as an optimizer's update."""
        self._add(name, steps, 1, None)

    def add_inference(
        self,
        name: str,
        network: Network,
        source: Source,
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
        options, batch, samples = self.resources, len(source), len(source)
        if in_flight and any_count:
            batch, samples = ENDLESS, in_flight
        chunk_size = min(filter(None, (in_flight, options.chunk_size)), default=None)

        def planner(network: Network, tables: Tables) -> Planner:
            bands = choose_bands(network, self.xp, options.band_rows, layers)
            by_rows = bool(bands.rows) or source.own_sizes
            graph = self._graph(network, None, 1 if by_rows else samples, tables)
            if by_rows:
                x, *targets = self._read_rows(graph, source, bands)
            else:
                x, *targets = self._read(graph, source, samples)
            y = graph.forward(x, source.x_scale, layers)
            if targets:
                add_loss(graph, loss, y, targets[0], None, count=head is None)
            if head:
                reads = {"out": head(graph, y), "targets": targets[0] if targets else None}
                graph.add("hand out", _hand_out, reads=reads, transfer=True)
            program = Program(name, graph.steps, self.xp, batch, chunk_size, by_rows)
            return Planner(program, self._allowed())

        def at_size(size: Size, tables: Tables = self.residents) -> Planner:
            return planner(network_at(network, source, size), tables)

        if source.own_sizes:
            found = survey(
                source,
                at_size,
                key=(
                    name,
                    head,
                    layers,
                    options.most_threads,
                    self.xp,
                    options.band_rows,
                    options.reference,
                    options.recompute,
                    bool(options.spill),
                ),
            )
            for size in found.for_tables:
                at_size(size)
            self.planners[name], self.own_sizes[name] = at_size(found.neediest), at_size
        else:
            self.planners[name] = planner(network, self.residents)
        labels, classes = source.y_dtype, network.output_shape[-1]
        if head and labels is not None and labels.kind == "i" and classes <= LARGEST_CONFUSION:
            self.outside["confusion matrix"] = 8 * classes**2

    def _spilling(self, steps: list[Step], gradient: Tensor) -> list[Step]:
        """Send each layer's gradient to the store. Batch norm's statistics, which follow, stay."""
        rest = replace(gradient, shape=(max(1, gradient.size - self.trained),))
        self.residents[gradient.name] = rest
        self.stored[gradient.name] = replace(gradient, shape=(self.trained,))
        return spill_when_written(steps, gradient, self.trained, rest)

    def _graph(
        self, network: Network, gradient: Tensor | None, samples: int, tables: Tables | None = None
    ) -> Graph:
        tables = self.residents if tables is None else tables
        tuning = None if self.resources.reference else table_for(self.xp)
        return Graph(network, self.xp, self.weights, gradient, tables, samples, tuning)

    def _read(
        self, graph: Graph, source: Source, batch: int, preload: bool = False
    ) -> list[Tensor]:
        """Add the step that brings samples in. Returns the input, and the targets if any."""
        tensors = self._inputs(source, batch)
        if preload:
            x, targets = (self._held(tensor, batch) for tensor in tensors)
            # A pass's tensors decide its grain, so they must be those of a run that reads.
            graph.add("read", _read_already, reads={"x": x, "y": targets}, transfer=True)
            return [x, targets]
        graph.add("read", inputs.read, writes=dict(zip("xy", tensors, strict=False)), transfer=True)
        return tensors

    def _read_rows(self, graph: Graph, source: Source, bands: Bands) -> list[Tensor]:
        """For images that come one at a time, in bands or at their own size. None is read ahead."""
        shape, out = graph.network.input_shape, graph.network.output_shape
        x = Tensor("input", shape, source.x_dtype, "inputs", True, band_rows=bands.rows)
        tensors, label, mask = [x], None, None
        if source.y_shape is not None and source.y_dtype is not None:
            y = Tensor("targets", out[: len(source.y_shape)], source.y_dtype, "inputs", True)
            if len(y.shape) > 1:
                mask, y.band_rows = y, bands.output_rows
            else:
                label = y
            tensors.append(y)
        graph.add("read", inputs.read_rows, writes={"x": x, "y": label}, transfer=True)
        if mask:  # in a step of its own, which can lag as far behind as the loss does
            graph.add("read targets", inputs.read_rows, writes={"y": mask}, transfer=True)

        if source not in self.sources:
            self.sources.append(source)
        rows = max(tensor.band_rows or tensor.shape[0] for tensor in (x, mask) if tensor)
        window, before = Size(rows, shape[1]), self.windows.get(source, Size(0, 0))
        self.windows[source] = max(window, before, key=lambda size: size.pixels)
        if self.xp.staging_bytes:  # rows pass through it a few at a time
            row = max(t.nbytes if t is label else t.row_bytes for t in tensors)
            staging = max(row, min(self.xp.staging_bytes, row * rows))
            self.staging_bytes = max(self.staging_bytes, staging)
        return tensors

    def _inputs(self, source: Source, batch: int) -> list[Tensor]:
        """The tensors that samples arrive in, with room made for their way there."""
        one = inputs.room_for(source, 1)
        if source.slow and self.resources.prefetch:
            ring = inputs.room_for(source, max(2, min(batch, PREFETCH_BYTES // one)))
            self.prefetch_bytes = max(self.prefetch_bytes, ring)
        if self.xp.staging_bytes:
            staging = inputs.room_for(source, max(1, min(batch, self.xp.staging_bytes // one)))
            self.staging_bytes = max(self.staging_bytes, staging)
        self.sources.append(source)
        tensors = [Tensor("input", source.x_shape, source.x_dtype, "inputs", per_sample=True)]
        if source.y_shape is not None and source.y_dtype is not None:
            tensors.append(Tensor("targets", source.y_shape, source.y_dtype, "inputs", True))
        return tensors

    def _held(self, tensor: Tensor, batch: int) -> Tensor:
        """Samples that are read once and then stay, for a batch that is always the same."""
        whole = replace(tensor, shape=(batch, *tensor.shape), per_sample=False, resident=True)
        return replace(tensor, resident=True, base=self.residents.setdefault(tensor.name, whole))

    def _add(
        self, name: str, steps: list[Step], batch: int, chunk_size: int | None, forced: bool = False
    ) -> None:
        shared = self.resources.workers > 1
        program = Program(name, steps, self.xp, batch, chunk_size, shared=shared)
        self.planners[name] = Planner(program, self._allowed(steps if forced else None))

    def _forced(self, steps: list[Step]) -> dict[str, str]:
        """The user's `force=`. A layer that is fused into the one before shares its output."""
        made = {tensor.name for step in steps for tensor in step.outputs}
        sites, shares = self.network.sites, {}
        for site in sites:
            name, same_size = f"{site.name}.out", prod(site.input_shape) == prod(site.output_shape)
            if name not in made and same_size and len(site.inputs) == 1 and site.inputs[0] >= 0:
                before = f"{sites[site.inputs[0]].name}.out"
                shares[name] = shares.get(before, before)
        forced: dict[str, str] = {}
        for name, choice in self.resources.force.items():
            if forced.setdefault(shares.get(name, name), choice) != choice:
                raise UsageError(
                    phrase("force", "--force") + f": {shares.get(name, name)} is given two "
                    "choices, since a layer that is fused into it has the same output"
                )
        return forced

    def _allowed(self, forced: list[Step] | None = None) -> Allowed:
        """`forced` has the steps of the program that the user's `force=` applies to: "training"."""
        options = self.resources
        return Allowed(
            threads=options.most_threads,
            chunk_bytes=ENDLESS if options.reference and forced else self.xp.chunk_bytes,
            recompute=options.recompute and not options.reference,
            spill=bool(options.spill),
            forced=self._forced(forced) if forced else {},
            run_ahead=not options.reference,
        )


def _read_already(xp: Backend, job: Job, x: Array, y: Array) -> None:
    """Held samples are in place."""


def _hand_out(xp: Backend, job: Job, **arrays: Array) -> None:
    arrays = {name: xp.on_host(array) for name, array in arrays.items()}
    job.batch.values["receive"](job.position, band=job.band, **arrays)
