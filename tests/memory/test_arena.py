import gc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from minnet.backend.slab import HostSlab
from minnet.backend.system import resident_bytes
from minnet.errors import OutOfMemoryError, UsageError
from minnet.memory import Arena, Block, live_arenas

MIB = 2**20


def test_blocks_are_aligned_counted_and_listed():
    with Arena("1KiB") as arena:
        first = arena.alloc((3, 5), name="first")
        second = arena.alloc(65, "uint8", name="second")
        assert (first.shape, first.dtype) == ((3, 5), np.float32)
        assert second.ctypes.data - first.ctypes.data == 64
        assert second.ctypes.data % 64 == 0
        arena.free(first)
        assert (arena.used, arena.peak, arena.largest_gap) == (128, 192, 832)
        assert arena.blocks == [Block("second", 64, 128, "")]
        assert "second" in str(arena)
    assert arena.released
    assert arena.peak == 192


@given(st.lists(st.integers(-6, 6), max_size=40))
def test_alloc_agrees_with_a_map_of_cells(actions):
    cells, live, peak = "." * 16, [], 0
    with Arena(16 * 64) as arena:
        for action in actions:
            start = cells.find("." * action)
            if action < 0 and live:
                start, count, array = live.pop(action % len(live))
                assert (array == start).all()
                arena.free(array)
                cells = cells[:start] + "." * count + cells[start + count :]
            elif start < 0:
                with pytest.raises(OutOfMemoryError):
                    arena.alloc(16 * action)
            elif action >= 0:
                array = arena.alloc(16 * action)
                array[:] = start
                live.append((start, action, array))
                cells = cells[:start] + "#" * action + cells[start + action :]
                peak = max(peak, start + action)
            assert (arena.used, arena.peak) == (64 * cells.count("#"), 64 * peak)
            assert arena.largest_gap == 64 * max(map(len, cells.split("#")))


def test_fragmentation_is_named():
    with Arena(1024) as arena:
        arrays = [arena.alloc(64) for _ in range(4)]
        arena.free(arrays[0])
        arena.free(arrays[2])
        with pytest.raises(OutOfMemoryError, match="largest gap is 256 B: this is fragmentation"):
            arena.alloc(128)
        with pytest.raises(OutOfMemoryError, match="only 512 B free") as caught:
            arena.alloc(129)
        assert caught.value.needed > caught.value.budget == 1024


def test_a_wrong_free_changes_nothing():
    with Arena(1024) as arena, Arena(1024) as other:
        stale = arena.alloc(4)
        arena.free(stale)
        array = arena.alloc(4)  # at the same address
        for wrong in (stale, array[:2], np.zeros(4), other.alloc(4), None):
            with pytest.raises(UsageError, match="not a live block"):
                arena.free(wrong)
        assert arena.used == 64


def test_place_refuses_what_does_not_fit():
    with Arena(1024) as arena:
        held = arena.place(128, (32,), "float32", name="held")
        for offset, count in [(128, 1), (192, 1), (64, 17), (0, 256)]:
            with pytest.raises(UsageError, match="overlaps held"):
                arena.place(offset, (count,))
        with pytest.raises(OutOfMemoryError, match="passes the end"):
            arena.place(960, (17,))
        with pytest.raises(UsageError, match="multiple of 64"):
            arena.place(4, (1,))
        with pytest.raises(UsageError, match="outside"):
            arena.place(-64, (1,))
        assert (arena.used, arena.peak) == (128, 256)
        arena.place(64, (16,))
        arena.place(256, (16,))
        held[:] = 7
        arena.free(held)
        assert (arena.place(128, (32,)) == 7).all()
        assert (arena.raw(128, 128).view("float32") == 7).all()


@pytest.mark.parametrize(
    ("shape", "dtype"), [(-1, "f4"), ((2, 1.5), "f4"), (None, "f4"), (2, object), (2, "floaty")]
)
def test_bad_shapes_and_dtypes_are_refused(shape, dtype):
    with Arena(1024) as arena, pytest.raises(UsageError):
        arena.alloc(shape, dtype)


def test_a_base_serves_the_first_offsets_and_survives():
    base, asked = HostSlab(128), []
    with Arena(512, base=base, allocate=lambda n: asked.append(n) or HostSlab(n)) as arena:
        assert (asked, arena.peak) == ([384], 128)
        arena.alloc(32)[:] = 9
        with pytest.raises(UsageError, match="cross the end"):
            arena.place(64, (32,))
        arena.place(64, (16,))[:] = 5
        assert arena.peak == 256
    assert base.view(0, (32,), "float32").tolist() == [0] * 16 + [5] * 16
    with pytest.raises(UsageError, match="includes the base"):
        Arena(64, base=base)


def test_release_gives_pages_back_under_a_live_view():
    arenas, before = live_arenas(), resident_bytes()
    arena = Arena(64 * MIB)
    view = arena.alloc(64 * MIB, "uint8")[::4096]
    assert live_arenas() == arenas + 1
    assert resident_bytes() - before > 60 * MIB  # committed, though nothing was written
    arena.release()
    arena.release()
    assert live_arenas() == arenas
    assert resident_bytes() - before < 4 * MIB
    view[0] = 3
    assert view[0] == 3
    with pytest.raises(UsageError, match="released"):
        arena.alloc(1)


def test_a_dropped_arena_needs_no_collector():
    gc.disable()
    try:
        arenas, before = live_arenas(), resident_bytes()
        for _ in range(5):
            array = Arena(16 * MIB).alloc(100)
            array[:] = 1
            assert array.sum() == 100
        del array
        assert resident_bytes() - before < 4 * MIB
        assert live_arenas() == arenas
    finally:
        gc.enable()
