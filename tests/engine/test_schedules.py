"""Small schedules, written out."""

import random
import sys

import pytest
from engine.toys import Toy, normalised_chain

from minnet.engine.choices import Sketch
from minnet.engine.schedule import Policy
from minnet.engine.scheduler import schedule


def scheduled(toy, chunk_bytes=0, **choices):
    return schedule(toy.program(), Policy(chunk_bytes, threads=1, choices=choices))


def passes(result):
    """A repeated step is in brackets."""
    return [
        ", ".join(
            f"({entry.step.name})" if entry.role == "recompute" else entry.step.name
            for entry in one.loop
        )
        for one in result.passes
    ]


def stored(result):
    """The first and last pass of each tensor that is held for the whole batch."""
    whole = [buffer for buffer in result.buffers if buffer.whole_batch]
    return [(b.tensor.name, b.first.pass_number, b.last.pass_number) for b in whole]


def test_a_pass_ends_where_a_sum_is_needed_and_cheap_steps_are_repeated():
    result = scheduled(normalised_chain(2))
    assert passes(result) == [
        "read, f1, sum1",
        "n1, f2, sum2",
        "n2, loss, dsum2",
        "dn2, n1, df2, dsum1",
        "dn1, df1",
    ]
    assert stored(result) == [
        ("y0", 0, 4),
        ("x1", 0, 4),
        ("x2", 1, 3),
        ("dy2", 2, 3),
        ("dy1", 3, 4),
    ]


def test_a_recomputed_tensor_is_made_by_every_pass_that_needs_it():
    result = scheduled(normalised_chain(2), x1="recompute")
    assert passes(result)[1:] == [
        "(f1), n1, f2, sum2",
        "n2, loss, dsum2",
        "dn2, (f1), n1, df2, dsum1",
        "(f1), dn1, df1",
    ]
    assert result.extra_work == 3000 / 6000


def test_a_rebuilt_tensor_is_made_once_more_in_backward_and_then_kept():
    result = scheduled(normalised_chain(2), x1="rebuild")
    assert passes(result)[3:] == ["dn2, (f1), n1, df2, dsum1", "dn1, df1"]
    assert [span for span in stored(result) if span[0] == "x1"] == [("x1", 0, 1), ("x1", 3, 4)]


def test_a_spilled_tensor_is_written_once_and_loaded_by_each_pass():
    result = scheduled(normalised_chain(1), x1="spill")
    assert passes(result) == [
        "read, f1, spill x1, sum1",
        "load x1, n1, loss, dsum1",
        "load x1, dn1, df1",
    ]
    assert (result.spill_bytes, result.spill_traffic) == (4 * 64, 3 * 4 * 64)


def test_a_buffer_lives_from_its_writer_to_its_last_reader():
    toy = Toy(a=64, b=128, c=64)
    toy.step("read", writes="a", transfer=True)
    toy.step("f", "a", "b")
    toy.step("g", "b", "c")
    toy.step("use", "c")
    result = scheduled(toy, chunk_bytes=2**20)
    lives = [(b.tensor.name, b.start, b.end, b.size) for b in result.buffers]
    assert lives == [("a", 0, 2, 256), ("b", 1, 3, 512), ("c", 2, 4, 256)]
    assert result.peak == 768


@pytest.mark.parametrize("second", [{"writes": "b"}, {"sums": "S"}, {"writes": "S"}])
def test_a_second_writer_is_refused(second):
    toy = Toy()
    toy.step("f", "a", "b", "S")
    toy.step("g", "a", **second)
    with pytest.raises(ValueError, match="written by both f and g"):
        toy.program()


def test_the_sketch_counts_what_the_scheduler_does():
    draw = random.Random(0)
    for _ in range(60):
        sizes = {f"{name}{n}": draw.choice([64, 128]) for name in ("x", "dy") for n in range(5)}
        toy = normalised_chain(4, **sizes)
        sketch = Sketch(toy.program(), {})
        again = sketch.repeatable
        choices = {
            name: draw.choice(["keep", "spill", *["rebuild", "recompute"] * (name in again)])
            for name in sketch.size
        }
        cost = sketch.propose(choices)
        result = scheduled(toy, **cost.choices)
        between = [
            sum(
                toy.tensors[name].nbytes
                for name, first, last in stored(result)
                if first <= n < last
            )
            for n in range(len(result.passes))
        ]
        assert cost.crossing == max(between), choices
        assert cost.arithmetic == sum(entry.step.cost for entry in result.entries()), choices
        assert 4 * cost.traffic == result.spill_traffic, choices


def test_cheap_steps_that_branch_are_counted_once_at_any_depth():
    toy, depth = Toy(), sys.getrecursionlimit()
    toy.step("read", writes="x0", transfer=True)
    toy.step("sum", "x0", sums="S")
    for n in range(depth):  # x + relu(x): the paths back to x0 double each time
        toy.step(f"relu{n}", f"x{n}", f"r{n}", cheap=True, cost=1)
        toy.step(f"add{n}", f"x{n} r{n}", f"x{n + 1}", cheap=True, cost=1)
    toy.step("last", f"x{depth} S", "y", cost=5)
    last = Sketch(toy.program(), {}).writer["y"]
    assert (last.inputs, last.cost) == (("x0",), 2 * depth + 5)
    assert len(scheduled(toy).passes[1].loop) == 2 * depth + 1
