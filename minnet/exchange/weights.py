"""Weights from elsewhere: a state dict or a safetensors file, on this machine or on a hub."""

import json
import os
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from minnet.advice import phrase
from minnet.backend import Array
from minnet.data import Schema
from minnet.data.depth import with_depth_of
from minnet.data.hub import on_this_machine
from minnet.data.scaling import Scaling, Seen
from minnet.data.targets import class_positions
from minnet.data.text import Vocabulary
from minnet.errors import DataError, MinnetError, UsageError
from minnet.exchange.pretrained import ENCODERS, GPT2_KEYS, for_bands, set_encoder, set_gpt2
from minnet.layers import Conv2d, ConvTranspose2d, Dense, GroupNorm, Pad, Residual, Skip
from minnet.model.container import BadFileError, reading
from minnet.model.description import read_schema
from minnet.model.files import as_path
from minnet.model.model import Model
from minnet.model.model_file import MODEL_FILE, POSITION, file_at
from minnet.nets.network import as_numbers
from minnet.nets.sites import INPUT, Site
from minnet.notices import announce, counted, some, warn


def set_weights(model: Model, weights: Any) -> None:
    """For `build`: the model is initialised, and on the host."""
    with _opened(weights) as (state, origin):
        for encoder in ENCODERS:
            if (own := _under_prefix(state, encoder.keys)) is not None:
                set_encoder(model, encoder, own)
                return
        if (own := _under_prefix(state, GPT2_KEYS)) is not None:
            heads = (state[key] for key in state if str(key).endswith("lm_head.weight"))
            set_gpt2(model, own, next(heads, None))
            return
        if origin and len({Vocabulary.of(s.details) for s in (model.schema, origin)} - {None}) > 1:
            raise DataError(
                "these weights are for another vocabulary than this text's. "
                + phrase("Give their model itself to train,", "Give them as --start,")
                + " which reads the text by its own."
            )
        inputs, outputs = _matching_names(model.schema, origin) if origin else (None, None)
        if not origin:  # one branch of a minnet model is only a part of its answer
            state = _under_prefix(state, [slot.key for slot in model.network.slots]) or state
        state = _without_other_outputs(model, _reordered(model, state, inputs, outputs))
        _load(model, _for_other_bands(model, state), of_model=origin is not None)
    if origin and model.schema.scale == "auto" and not origin.of_tokens:
        _scale_like(model, origin, inputs, outputs)


def _under_prefix(state: Mapping[str, Any], keys: Sequence[str]) -> Mapping[str, Any] | None:
    """The part of the state that has most of these keys, under a prefix such as "module."."""
    names = set(map(str, state))
    prefixes = {name.removesuffix(keys[0]) for name in names if f".{name}".endswith(f".{keys[0]}")}
    counts = {prefix: sum(prefix + key in names for key in keys) for prefix in sorted(prefixes)}
    best = [p for p, count in counts.items() if count == max(counts.values()) > len(keys) / 2]
    if not best or "" in best:
        return state if best else None
    if len(best) > 1:
        raise DataError(f"the weights hold several such nets, under {some(best)}. Pass only one.")
    announce(f"The weights are taken from under the prefix {best[0]!r}.")
    inside = [name.removeprefix(best[0]) for name in names if name.startswith(best[0])]
    return _OnDemand(inside, lambda name: state[best[0] + name])


def _for_other_bands(model: Model, state: Mapping[str, Any]) -> Mapping[str, Any]:
    first = model.network.sites[0]
    if not isinstance(first.layer, Conv2d) or (key := first.slots["weight"].key) not in state:
        return state
    filters, bands = as_numbers(key, state[key]), first.input_shape[-1]
    if filters.ndim != 4 or filters.shape[1] != 3 or bands in (2, 3):
        return state
    return ChainMap({key: for_bands(filters, bands)}, state)  # type: ignore[arg-type]


def _load(model: Model, state: Mapping[str, Any], of_model: bool) -> None:
    try:
        missing = model.network.load_state_dict(model.vector, state)
        lacking = [slot for slot in model.network.slots if slot.key in missing]
        names = some([slot.key for slot in lacking], 4)
        if any(slot.parameter.trained for slot in lacking):
            raise DataError(
                f"the weights lack {names}. To set only some, pass "
                "weights=minnet.build(net, data).state_dict() | yours"
            )
    except DataError as error:
        own_net = phrase("its model.net", "what you get without --net")
        hint = "\nThese weights are a minnet model's. The net that fits them is " + own_net + "."
        raise DataError(
            str(error) + _both_sides(model, state) + (hint if of_model else "")
        ) from None
    if lacking:
        warn(
            f"the weights lack {names}, which keep their first values, so predictions will differ "
            "from their source's. Pass its whole state_dict()."
        )


def _both_sides(model: Model, state: Mapping[str, Any]) -> str:
    """The keys and shapes that only the net has, and those that only the weights have."""
    ours = [f"{s.key} {shape}" for s, _, shape in model.network.pytorch_views(model.vector)]
    theirs = []
    for key in state:
        with suppress(MinnetError):  # such as for a count of batches, which is no weight
            theirs.append(f"{key} {as_numbers(key, state[key]).shape}")
    theirs = [entry for entry in theirs if "num_batches_tracked" not in entry]
    sides = {"net": (ours, set(theirs)), "weights": (theirs, set(ours))}
    only = {side: [e for e in own if e not in other] for side, (own, other) in sides.items()}
    return "".join(f"\n  Only in the {side}: {some(e, 12)}" for side, e in only.items() if e)


def _matching_names(schema: Schema, origin: Schema) -> tuple[Array | None, Array | None]:
    """For each input, and each output, its place in the origin. None if that is the same."""
    outputs = (side.classes or side.target_names for side in (schema, origin))
    return _places("inputs", schema.input_names, origin.input_names), _places("outputs", *outputs)


def _places(what: str, names: Sequence[Any] | None, theirs: Sequence[Any] | None) -> Array | None:
    """Names that both have are matched, and any others are paired in their order."""
    if not names or not theirs or len(names) != len(theirs) or len(set(names)) < len(names):
        return None
    places = class_positions(list(names), list(theirs))
    places[places < 0] = np.setdiff1d(np.arange(len(theirs)), places)
    if (places == np.arange(len(names))).all():
        return None
    announce(f"The weights' {what} are in another order, so they are matched by name.")
    return places


def _reordered(
    model: Model, state: Mapping[str, Any], inputs: Array | None, outputs: Array | None
) -> Mapping[str, Any]:
    """The weights for inputs and outputs that are taken from those places.

    The layers between an end of the net and the nearest `Dense` or `Conv2d` treat each column
    alone, so their weights move with it.
    """
    moved: dict[str, Array] = {}

    def move(site: Site, places: Array, axis: int) -> None:
        by_place = isinstance(site.layer, ConvTranspose2d | GroupNorm | Pad)
        if by_place or (site.layer.written_by_user and site.slots):
            raise _immovable(site)
        for name, slot in site.slots.items():
            values = as_numbers(slot.key, moved.get(slot.key, state.get(slot.key, ())))
            if (name == "weight" or not axis) and values.shape[axis:][:1] == places.shape:
                moved[slot.key] = values.take(places, axis)

    sites = model.network.sites
    orders = {} if inputs is None else {INPUT: inputs}  # of the columns that each layer makes
    for site in sites:
        if not orders.keys() & set(site.inputs):
            continue
        widths = (site.input_shape if i == INPUT else sites[i].output_shape for i in site.inputs)
        places, *other = (
            orders.get(i, np.arange(shape[-1]))
            for i, shape in zip(site.inputs, widths, strict=True)
        )
        if isinstance(site.layer, Skip):
            places = np.concatenate([places, len(places) + other[0]])
        elif other and not np.array_equal(places, other[0]):
            raise _immovable(site)
        move(site, places, int(_mixes(site)))  # a weight is (outputs, inputs, ...)
        if not _mixes(site):
            orders[site.index] = places
    if outputs is not None:
        ending = _ending(sites)
        inner = {site.index for site in ending if not _mixes(site)}
        for site in ending:
            adds = isinstance(site.layer, Residual) and INPUT not in site.inputs
            if (len(site.inputs) > 1 and not adds) or not inner.issuperset(site.readers):
                raise _immovable(site)
            move(site, outputs, 0)
    return ChainMap(moved, state)  # type: ignore[arg-type]


def _mixes(site: Site) -> bool:
    return isinstance(site.layer, Conv2d | Dense)


def _ending(sites: Sequence[Site]) -> list[Site]:
    """From the net's end back to the last `Dense` or `Conv2d` of each branch."""
    found, wanted = [], {sites[-1].index}
    for site in reversed(sites):
        if site.index in wanted:
            found.append(site)
            wanted.update(() if _mixes(site) else site.inputs)
    return found


def _immovable(site: Site) -> DataError:
    return DataError(
        "the weights' columns or classes are in another order than the data's, and cannot be "
        f"moved through layer {site.position}. Put the data in their order, or train the model "
        "itself on, which matches them by name."
    )


def _scale_like(model: Model, origin: Schema, inputs: Array | None, outputs: Array | None) -> None:
    """Weights suit only the scaling, and the marks for gaps, that they were trained with."""
    schema = model.schema
    same_units = _units(schema) & _units(origin)
    if not same_units or schema.input_shape[-1] != origin.input_shape[-1]:
        announce("These weights were trained on inputs of another kind, so scaling is fitted anew.")
        return
    at, to = (slice(None) if places is None else places for places in (inputs, outputs))
    scaling = Scaling(origin.inputs.shift[at], origin.inputs.scale[at])
    schema = replace(schema, scale=origin.scale, inputs=scaling, input_fill=origin.input_fill[at])
    if schema.classes is None and schema.targets.shift.shape == origin.targets.shift.shape:
        scaling = Scaling(origin.targets.shift[to], origin.targets.scale[to])
        schema = replace(schema, targets=scaling)
    if seen := origin.seen:
        schema = replace(schema, seen=Seen(seen.low[at], seen.high[at], seen.gaps[at]))
    if origin.markers is not None:
        theirs = origin.details["table"]
        table = schema.details.get("table", theirs)  # arrays have the origin's columns
        table = table | {"missing": list(dict.fromkeys(table["missing"] + theirs["missing"]))}
        schema = replace(schema, details=schema.details | {"table": table})
    schema = with_depth_of(origin, schema)
    if marks := origin.details.get("no_data_values"):
        marks = list(dict.fromkeys([*marks, *schema.details.get("no_data_values", ())]))
        gaps = {
            "no_data_values": marks,
            "bits": origin.details["bits"],
            "dtype": origin.input_dtype,
        }
        schema = replace(schema, input_dtype=origin.input_dtype, details=schema.details | gaps)
    model.schema = schema


def _units(schema: Schema) -> set[str]:
    """Whole-number pixels of which some have no data come as floats, and so count as both."""
    decoded = "float" if "float" in schema.input_dtype else schema.input_dtype
    return {decoded, f"uint{schema.details['bits']}" if "bits" in schema.details else decoded}


def _without_other_outputs(model: Model, state: Mapping[str, Any]) -> Mapping[str, Any]:
    """If the given last layer is for another number of outputs, the model's own stands in."""
    network = model.network
    widened, ending = list(filter(_mixes, network.sites)), _ending(network.sites)
    if set(widened) <= set(ending):  # there would be nothing left to keep
        return state
    last = {slot for site in ending for slot in site.slots.values()}
    own = {
        slot.key: view.reshape(shape).copy()
        for slot, view, shape in network.pytorch_views(model.vector)
        if slot in last
    }
    key = widened[-1].slots["weight"].key
    given, wanted = as_numbers(key, state.get(key, ())).shape, own[key].shape
    if given == wanted or given[1:] != wanted[1:]:
        return state
    announce(
        f"The weights' last layer has {counted(given[0], 'output')} and this net's has "
        f"{wanted[0]:,}, so a new last layer is drawn. The others are kept."
    )
    return ChainMap(own, state)  # type: ignore[arg-type]


class _OnDemand(Mapping[str, Array]):
    """Reads a tensor only when it is asked for."""

    def __init__(self, names: Iterable[str], read: Callable[[str], Array]) -> None:
        self.names, self.read = set(names), read

    def __contains__(self, name: object) -> bool:
        return name in self.names

    def __getitem__(self, name: str) -> Array:
        if name not in self.names:
            raise KeyError(name)
        return self.read(name)

    def __iter__(self) -> Iterator[str]:
        return iter(sorted(self.names))

    def __len__(self) -> int:
        return len(self.names)


def _tensor(path: Path, file: Any, name: str) -> Array:
    stored = file.get_slice(name).get_dtype()
    if stored in ("F16", "F32", "F64"):
        return file.get_tensor(name)
    if stored != "BF16":
        raise BadFileError(f"{path} holds {name} as {stored}. Save it as float32.")
    # NumPy has no bfloat16, so the library cannot hand one over. It is a float32's upper half.
    with open(path, "rb") as raw:
        entry = json.loads(raw.read(int.from_bytes(raw.read(8), "little")))[name]
        start, end = entry["data_offsets"]
        halves = np.fromfile(raw, "<u2", (end - start) // 2, offset=start)
    return (halves.astype(np.uint32) << 16).view(np.float32).reshape(entry["shape"])


@contextmanager
def _opened(weights: Any) -> Iterator[tuple[Mapping[str, Any], Schema | None]]:
    """A state dict, and if it is a minnet model's, what that knows of its data."""
    if isinstance(weights, Model):
        yield weights.state_dict(), weights.schema
        return
    if isinstance(weights, Mapping):
        yield weights, None
        return
    if not isinstance(weights, str | os.PathLike):
        raise UsageError(
            "weights must be a state dict, a minnet model or the path of a safetensors file, "
            f"not a {type(weights).__name__}"
        )
    from safetensors import SafetensorError, safe_open

    weights = on_this_machine(weights, MODEL_FILE, BadFileError)
    path = file_at(as_path(weights, "weights"))
    if not os.path.isfile(path):
        raise BadFileError(f"there is no file {path}")
    try:
        with safe_open(path, framework="numpy") as file:
            is_own = "minnet.format" in (file.metadata() or {})
            yield (
                _OnDemand(file.keys(), partial(_tensor, path, file)),
                _own_schema(path) if is_own else None,
            )
    except BadFileError:
        raise
    except (SafetensorError, OSError) as error:
        raise BadFileError(
            f"{path} cannot be read as safetensors ({error}). minnet unpickles nothing: load a "
            ".pth file with PyTorch, and pass its state dict."
        ) from error


def _own_schema(path: Path) -> Schema:
    with reading(path) as file:  # which verifies the checksum
        if POSITION in file.texts:
            raise BadFileError(
                f"{path} is a checkpoint. "
                + phrase("Pass weights=minnet.load(path).", "Give it as --start.")
            )
        return read_schema(file)
