"""What the scheduler makes, and the runner runs: passes of steps, with their buffers."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from minnet.backend import Shape
from minnet.engine.program import Program
from minnet.engine.steps import Step, Tensor
from minnet.memory import QUICK, height, pack

# What can become of a tensor that backward, or a later pass, needs. The spill store is outside the
# arena: a file, or for a GPU the host's memory.
KEEP = "keep"  # stays in the arena
REBUILD = "rebuild"  # dropped after forward, made once more in backward and then kept
RECOMPUTE = "recompute"  # the same, but made again by each pass that needs it
SPILL = "spill"  # written to the spill store, and loaded when it is needed


@dataclass(frozen=True)
class Policy:
    """The settings from which one schedule is made. They trade time for memory, never bits."""

    chunk_bytes: int  # the size of a chunk's widest tensor, unless one grain is larger
    threads: int
    choices: Mapping[str, str] = field(default_factory=dict)  # by tensor name; the rest are kept
    remake_cheap: bool = False  # cheap outputs are not kept for backward even within one pass
    run_ahead: bool = False  # each thread takes a grain through the whole loop, without waiting
    # A tiled convolution first transforms its filters. Redo that for each chunk, to hold fewer.
    filters_per_chunk: bool = False
    overlap: bool = False  # spill and load beside the arithmetic, in buffers that last the loop


@dataclass(eq=False, slots=True, repr=False)
class Buffer:
    """The bytes of a tensor, from the entry that writes it to the last that reads it.

    A tensor that is recomputed or loaded has a buffer for each time.
    """

    tensor: Tensor
    first: "Entry"
    last: "Entry"
    rows: int = 1  # samples
    size: int = 0  # aligned bytes
    start: int = 0  # alive from the entry at this time
    end: int = 0  # up to, but not at, this one
    offset: int = 0  # in bytes, above the residents; set with its schedule's `peak`
    # The rest is for saving bytes, for bands and for alignment.
    heir: "Buffer | None" = None  # takes over these bytes, chunk by chunk
    window: int = 0  # with bands: the rows that it holds of one image, if not all
    carry: "Buffer | None" = None  # keeps a window's last rows for the next band
    paged: bool = False  # it begins on a page, as its tensor does in a large spill file
    slack: int = 0  # spare bytes for `shift`: the backend's operand alignment, a page, or 0

    @property
    def whole_batch(self) -> bool:
        """Whether it holds every sample, as it must if a later pass reads it."""
        return self.tensor.per_sample and self.first.pass_number != self.last.pass_number

    @property
    def shape(self) -> Shape:
        if self.window:
            return (1, self.window, *self.tensor.shape[1:])
        return (self.rows, *self.tensor.shape) if self.tensor.per_sample else self.tensor.shape

    def shift(self, first: int, row: int = 0) -> int:
        """How many bytes into the buffer to put what begins at this sample, and this row of it.

        Each sample then has the alignment that it would have if the whole batch were kept. cuBLAS
        chooses its kernels by alignment, so otherwise the budget could change the rounding. And
        a `paged` buffer can then bypass the system's cache of the spill file.
        """
        if not self.slack:
            return 0
        return (first * self.tensor.nbytes + (row and row * self.tensor.row_bytes)) % self.slack


@dataclass(eq=False, slots=True, repr=False)
class Entry:
    """A step at one place in the schedule. A step that is repeated has an entry for each time."""

    step: Step
    role: str  # "compute", "recompute", "data", "spill" or "load"
    pass_number: int
    grain: int = 1
    parts: int = 1
    buffers: dict[Tensor, Buffer] = field(default_factory=dict)
    in_loop: bool = False
    time: int = 0  # its position among all the entries
    # The rest is for threads and bands.
    threads: int = 1
    background: bool = False  # a spill or load that another thread makes beside the arithmetic
    lag: int = 0  # in a pass that takes bands: the rows by which it runs behind
    scratch: Buffer | None = None  # a row of bytes for each thread
    slots: int = 0  # shares of each sum that a thread can hold in scratch, until its turn to add
    from_zero: bool = False  # its sums start as zeros, not as the first job's share


@dataclass(eq=False)
class Pass:
    """Entries that run once, a loop over the batch `chunk` samples at a time, and the rest."""

    before: list[Entry] = field(default_factory=list)
    loop: list[Entry] = field(default_factory=list)
    after: list[Entry] = field(default_factory=list)
    chunk: int = 1
    banded: bool = False  # its loop takes one sample at a time, and that in bands of rows
    repeats: bool = False  # its loop has more than one chunk or band
    # The loop, cut where threads wait for each other: after every entry, unless they run ahead.
    groups: list[list[Entry]] = field(default_factory=list)


@dataclass(eq=False)
class Schedule:
    """A program's steps in the order that they run, with their buffers."""

    program: Program
    policy: Policy
    passes: list[Pass]
    buffers: list[Buffer]
    spill_bytes: int = 0
    slowdown: float = 1.0  # the planner's estimate, against its fastest schedule

    def __del__(self) -> None:
        """Entries and buffers point at each other, and would otherwise wait for the collector."""
        for entry in self.entries():
            entry.buffers, entry.scratch = {}, None

    def entries(self) -> Iterator[Entry]:
        for pass_ in self.passes:
            yield from pass_.before
            yield from pass_.loop
            yield from pass_.after

    @cached_property
    def peak(self) -> int:
        """The highest address in use, once the packer has given every buffer its offset."""
        spans = self.spans()
        offsets = pack(spans, effort=QUICK)
        for chain, offset in zip(self._chains(), offsets, strict=True):
            for buffer in chain:
                buffer.offset = offset
        return height(spans, offsets)

    def spans(self) -> list[tuple[int, int, int]]:
        """(start, end, bytes) of each buffer with its heirs: all that the packer needs to know."""
        return [(chain[0].start, chain[-1].end, chain[0].size) for chain in self._chains()]

    def _chains(self) -> list[list[Buffer]]:
        heirs = {buffer.heir for buffer in self.buffers}
        chains = [[buffer] for buffer in self.buffers if buffer not in heirs]
        for chain in chains:
            while heir := chain[-1].heir:
                chain.append(heir)
        return chains

    @property
    def threads(self) -> int:
        return max(entry.threads for entry in self.entries())

    @property
    def extra_work(self) -> float:
        """Recomputation, as a share of the arithmetic that is needed anyway."""
        looped = [entry for entry in self.entries() if entry.step.looped]
        repeated = sum(entry.step.cost for entry in looped if entry.role == "recompute")
        return repeated / max(1.0, sum(entry.step.cost for entry in looped) - repeated)

    @property
    def spill_traffic(self) -> int:
        """Bytes of activations and their gradients, written and read back for one batch."""
        moves = (entry for entry in self.entries() if entry.role in ("spill", "load"))
        per_sample = (t.nbytes for entry in moves for t in entry.buffers if t.per_sample)
        return self.program.samples * sum(per_sample)
