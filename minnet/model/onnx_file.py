"""Writes a model as ONNX, with all that `predict` does to raw inputs inside."""

import json
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from minnet.backend import Array
from minnet.data import Schema
from minnet.data.windows import Size
from minnet.errors import UsageError, require
from minnet.memory import format_size
from minnet.model.container import Stored
from minnet.model.description import Description
from minnet.model.files import as_path, replacing
from minnet.model.onnx_layers import CHANNELS_FIRST, CHANNELS_LAST, Layers, Writer, takes_any_size
from minnet.notices import listing, warn

OPSET, IR_VERSION = 18, 8  # those of ONNX 1.13, the first that resizes as Pillow does
MOST_BYTES = 2**31 - 2**24  # of weights: a protocol buffer holds 2 GiB, the graph included
EXTREME = 3.4e38  # float32's ends mark no data, however a file's tag rounds them
COARSE = 0.01  # of a column's spread: rounding by more than this shows in the results


def export_model(path: Any, description: Description, vector: Array) -> Path:
    """`vector` is on the host."""
    target, network = as_path(path, "the place to export to"), description.network
    if target.suffix.lower() != ".onnx":
        raise UsageError(f"minnet exports only ONNX, so the name must end in .onnx, not {path}")
    if (nbytes := network.size * np.dtype(np.float32).itemsize) > MOST_BYTES:
        raise UsageError(
            f"an ONNX file holds under 2 GiB, and the weights are {format_size(nbytes)}"
        )
    writer = Writer(require("onnx", "onnx", "exporting a model"))
    _check_scaling(description.schema)
    y = Layers(writer, network, vector).through(_scaled(writer, description.schema))
    proto = _model(writer, description, _result(writer, description, y))
    with replacing(target) as file:
        _write(file, proto, writer)
    return target


def _check_scaling(schema: Schema) -> None:
    """minnet scales float64 data in float64, and the file has only float32 to do it in."""
    parts = [("target", schema.target_names, schema.targets)]
    if schema.input_dtype == "float64":
        parts.append(("input", schema.input_names, schema.inputs))
    for what, names, scaling in parts:
        with np.errstate(all="ignore"):
            shift, scale = np.array([scaling.shift, scaling.scale], np.float32)
            lost = np.spacing(np.abs(shift)) * scale  # as a share of the values' spread
            beyond = ~np.isfinite(lost) | ((scaling.scale > 0) & ~np.isfinite(1 / scale))
        for at in np.flatnonzero(beyond)[:1]:
            raise UsageError(
                f"the file computes in float32, whose range does not reach {what} "
                f"{listing([names[at] if names else int(at)])}. Train with it in other units."
            )
        if coarse := [names[at] if names else int(at) for at in np.flatnonzero(lost > COARSE)]:
            warn(
                f"the file computes in float32, which has too few digits for {what} "
                f"{listing(coarse)}, whose values lie close together and far from 0. Its results "
                "will differ from minnet's. Subtract the offset, and train again."
            )


def _write(file: BinaryIO, model: Any, writer: Writer) -> None:
    """Write the model, and then the constants of its graph a piece at a time.

    The onnx package would hold five copies of the weights. A field of a protocol buffer is its
    number, its length and its bytes, in any order, so the graph can come last, and end with them.
    """
    onnx, graph = writer.onnx, model.graph.SerializeToString()
    tensors, length = [], len(graph)
    for name, array in writer.constants.items():
        dtype = np.dtype("<f4" if array.dtype.kind == "f" else "<i8")
        code, nbytes = onnx.helper.np_dtype_to_tensor_dtype(dtype), array.size * dtype.itemsize
        head = onnx.TensorProto(name=name, dims=array.shape, data_type=code).SerializeToString()
        head += _opening(onnx.TensorProto.RAW_DATA_FIELD_NUMBER, nbytes)
        head = _opening(onnx.GraphProto.INITIALIZER_FIELD_NUMBER, len(head) + nbytes) + head
        tensors.append((head, Stored(array, array.shape), dtype))
        length += len(head) + nbytes
    model.ClearField("graph")
    file.write(model.SerializeToString())
    file.write(_opening(onnx.ModelProto.GRAPH_FIELD_NUMBER, length) + graph)
    for head, values, dtype in tensors:
        file.write(head)
        for piece in values.pieces(to_fill=False):
            file.write(np.ascontiguousarray(piece, dtype).data)


def _opening(field: int, length: int) -> bytes:
    """What precedes a field's bytes: its number, below 16, and their length, 7 bits to a byte."""
    digits = [length >> shift & 127 for shift in range(0, length.bit_length() or 1, 7)]
    return bytes([field << 3 | 2, *(digit | 128 for digit in digits[:-1]), digits[-1]])


def _scaled(writer: Writer, schema: Schema) -> str:
    """The net's input: raw values, resized, with their gaps filled, and scaled."""
    op, x = writer.op, "input"
    missing = _missing(writer, schema, x)
    if schema.resize_to:
        x, missing = _resized(writer, schema, schema.resize_to, x, missing)
    x = op("Where", missing, schema.input_fill, x)
    return op("Mul", op("Sub", x, schema.inputs.shift), schema.inputs.scale)


def _missing(writer: Writer, schema: Schema, x: str) -> str:
    """Where x is NaN, or holds a value that marked a missing cell or pixel in training."""
    op, no_data = writer.op, schema.details.get("no_data", ())
    missing = op("IsNaN", x)
    for marker in np.array(no_data, float) if schema.markers is None else schema.markers:
        if np.ndim(marker) == 0 and abs(marker) >= EXTREME:
            found = op("GreaterOrEqual", op("Abs", x), np.array(EXTREME))
        else:
            found = op("Equal", x, marker)
        if schema.details.get("bits") == 8:  # one dark band is a colour; all of them, no data
            every = op("ReduceMin", op("Cast", found, to=writer.onnx.TensorProto.FLOAT), [-1])
            found = op("Cast", every, to=writer.onnx.TensorProto.BOOL)
        missing = op("Or", missing, found)
    return missing


def _resized(writer: Writer, schema: Schema, size: Size, x: str, missing: str) -> tuple[str, str]:
    """The images at `size`, each pixel a weighted mean of those that have data, and their gaps."""
    op, zero, one = writer.op, np.array(0.0), np.array(1.0)
    whole_numbers, gaps = schema.input_dtype.startswith("uint"), schema.details.get("no_data")

    def resize(values: str, rounding: bool) -> str:
        """As Pillow does: bilinearly, first across and then down, and rounding each time."""
        values = op("Transpose", values, perm=CHANNELS_FIRST)
        for axis, side in ((3, size.width), (2, size.height)):
            before = op("Shape", values, start=0, end=axis), op("Shape", values, start=axis + 1)
            shape = op("Concat", before[0], [side], before[1], axis=0)
            filtering = {"mode": "linear", "antialias": 1, "exclude_outside": 1}
            values = op("Resize", values, "", "", shape, **filtering)
            values = op("Floor", op("Add", values, np.array(0.5))) if rounding else values
        return op("Transpose", values, perm=CHANNELS_LAST)

    x = resize(op("Where", missing, zero, x), schema.input_dtype == "uint8" and not gaps)
    weight = resize(op("Where", missing, zero, one), False)
    x = op("Div", x, weight)
    return op("Round", x) if whole_numbers else x, op("LessOrEqual", weight, zero)


def _result(writer: Writer, description: Description, y: str) -> str:
    """What `predict_proba` gives, or for regression `predict`."""
    schema = description.schema
    if description.loss.yes_no:
        return writer.op("Sigmoid", y, name="probabilities")
    if schema.classes is not None:
        return writer.op("Softmax", y, axis=-1, name="probabilities")
    y = writer.op("Add", writer.op("Div", y, schema.targets.scale), schema.targets.shift)
    if schema.target_form == "flat":
        return writer.op("Squeeze", y, [-1], name="values")
    return writer.op("Identity", y, name="values")


def _model(writer: Writer, description: Description, output: str) -> Any:
    network, schema, helper = description.network, description.schema, writer.onnx.helper
    given: list[int | str] = ["batch", *network.input_shape]
    made: list[int | str] = ["batch", *network.output_shape]
    if output == "values" and schema.target_form == "flat":
        made.pop()
    if schema.resize_to or takes_any_size(network):
        given[1:3] = "height", "width"
        if len(network.output_shape) == 3 and not schema.resize_to:
            made[1:3] = "output_height", "output_width"
    ends = [
        [helper.make_tensor_value_info(name, writer.onnx.TensorProto.FLOAT, shape)]
        for name, shape in (("input", given), (output, made))
    ]
    model = helper.make_model(
        helper.make_graph(writer.nodes, "minnet", *ends),
        opset_imports=[helper.make_opsetid("", OPSET)],
        ir_version=IR_VERSION,
        producer_name="minnet",
    )
    sized = len(schema.input_shape) == 3 and schema.details.get("size") != "own"
    facts = {
        "columns": schema.input_names,
        "classes": schema.classes,
        "targets": schema.target_names,
        "size": schema.input_shape[:2] if sized else None,
    }
    texts = {key: json.dumps(value, ensure_ascii=False) for key, value in facts.items() if value}
    # A file name's undecodable byte is not UTF-8, but its escape is sound JSON.
    sound = {key: text.encode(errors="backslashreplace").decode() for key, text in texts.items()}
    helper.set_model_props(model, sound)
    return model
