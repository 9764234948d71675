"""Writes a model as ONNX, with all that `predict` does to raw inputs inside."""

import json
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from minnet.backend import Array
from minnet.data import Schema
from minnet.data.scaling import Scaling
from minnet.data.windows import Size
from minnet.errors import UsageError, require
from minnet.exchange.onnx_layers import (
    CHANNELS_FIRST,
    CHANNELS_LAST,
    Layers,
    Writer,
    takes_any_size,
)
from minnet.memory import format_size
from minnet.model.container import Stored
from minnet.model.description import Description
from minnet.model.files import as_path, replacing

OPSET, IR_VERSION = 18, 8  # those of ONNX 1.13, the first that resizes as Pillow does
MOST_BYTES = 2**31 - 2**24  # of weights: a protocol buffer holds 2 GiB, the graph included
EXTREME = 3.4e38  # float32's ends mark no data, however a file's tag rounds them
FLOAT, BOOL, DOUBLE = 1, 9, 11  # ONNX's numbers for these types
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
    schema = description.schema
    precise = schema.input_dtype == "float64" and not schema.resize_to  # Resize lacks float64
    wide_input = precise and _needs_float64(schema.inputs)
    wide_output = _needs_float64(schema.targets)
    x = _scaled(writer, schema, wide_input)
    wide = set(writer.constants) if wide_input else set()  # the constants to keep in float64
    y = Layers(writer, network, vector).through(x)
    of_the_net = set(writer.constants)
    y = _result(writer, description, y, wide_output)
    wide |= set(writer.constants) - of_the_net if wide_output else set()
    proto = _model(writer, description, y, wide_input, wide_output)
    with replacing(target) as file:
        _write(file, proto, writer, wide)
    return target


def _needs_float64(scaling: Scaling) -> bool:
    """Whether float32 lacks the digits or the range for these values, as for timestamps."""
    with np.errstate(all="ignore"):
        shift, scale = np.array([scaling.shift, scaling.scale], np.float32)
        lost = np.spacing(np.abs(shift)) * scale  # as a share of the values' spread
        return not ((lost <= COARSE) & ((scaling.scale == 0) | np.isfinite(1 / scale))).all()


def _write(file: BinaryIO, model: Any, writer: Writer, wide: set[str]) -> None:
    """Write the model, and then the constants of its graph a piece at a time.

    The onnx package would hold five copies of the weights. A field of a protocol buffer is its
    number, its length and its bytes, in any order, so the graph can come last, and end with them.
    """
    onnx, graph = writer.onnx, model.graph.SerializeToString()
    tensors, length = [], len(graph)
    for name, array in writer.constants.items():
        dtype = np.dtype("<i8" if array.dtype.kind != "f" else "<f8" if name in wide else "<f4")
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


def _scaled(writer: Writer, schema: Schema, wide: bool) -> str:
    """The net's input: raw values, resized, with their gaps filled, and scaled."""
    op, x = writer.op, "input"
    missing = _missing(writer, schema, x)
    if schema.resize_to:
        x, missing = _resized(writer, schema, schema.resize_to, x, missing)
    x = op("Where", missing, schema.input_fill, x)
    x = op("Mul", op("Sub", x, schema.inputs.shift), schema.inputs.scale)
    return op("Cast", x, to=FLOAT) if wide else x


def _missing(writer: Writer, schema: Schema, x: str) -> str:
    """Where x is NaN, or holds a value that marked a missing cell or pixel in training."""
    op, no_data = writer.op, schema.details.get("no_data_values", [])
    no_data = no_data + [EXTREME] * (schema.details.get("bits", 0) > 16)
    missing = op("IsNaN", x)
    for marker in np.array(no_data, float) if schema.markers is None else schema.markers:
        if np.ndim(marker) == 0 and abs(marker) >= EXTREME:
            found = op("GreaterOrEqual", op("Abs", x), np.array(EXTREME))
        else:
            found = op("Equal", x, marker)
        if schema.details.get("bits") == 8:  # one dark band is a colour; all of them, no data
            every = op("ReduceMin", op("Cast", found, to=FLOAT), [-1])
            found = op("Cast", every, to=BOOL)
        missing = op("Or", missing, found)
    return missing


def _resized(writer: Writer, schema: Schema, size: Size, x: str, missing: str) -> tuple[str, str]:
    """The images at `size`, each pixel a weighted mean of those that have data, and their gaps."""
    op, zero, one = writer.op, np.array(0.0), np.array(1.0)
    whole_numbers = schema.details.get("bits", 32) <= 16 or schema.input_dtype.startswith("uint")

    def resize(values: str, rounding: bool) -> str:
        """As Pillow does: bilinearly, first across and then down, and rounding each time."""
        values = op("Transpose", values, perm=CHANNELS_FIRST)
        for axis, side in ((3, size.width), (2, size.height)):
            before = op("Shape", values, start=0, end=axis), op("Shape", values, start=axis + 1)
            shape = op("Concat", before[0], [side], before[1], axis=0)
            values = op(
                "Resize", values, "", "", shape, mode="linear", antialias=1, exclude_outside=1
            )
            values = op("Floor", op("Add", values, np.array(0.5))) if rounding else values
        return op("Transpose", values, perm=CHANNELS_LAST)

    x = resize(op("Where", missing, zero, x), schema.input_dtype == "uint8")
    weight = resize(op("Where", missing, zero, one), False)
    x = op("Div", x, weight)
    return op("Round", x) if whole_numbers else x, op("LessOrEqual", weight, zero)


def _result(writer: Writer, description: Description, y: str, wide: bool) -> str:
    """What `predict_proba` gives, or for regression `predict`."""
    schema = description.schema
    if description.loss.yes_no:
        return writer.op("Sigmoid", y, name="probabilities")
    if schema.classes is not None:
        return writer.op("Softmax", y, axis=-1, name="probabilities")
    y = writer.op("Cast", y, to=DOUBLE) if wide else y
    y = writer.op("Add", writer.op("Div", y, schema.targets.scale), schema.targets.shift)
    if schema.target_form == "flat":
        return writer.op("Squeeze", y, [-1], name="values")
    return writer.op("Identity", y, name="values")


def graph_model(writer: Writer, inputs: list[Any], outputs: list[Any]) -> Any:
    """The writer's nodes as a model, which still lacks their constants."""
    helper = writer.onnx.helper
    return helper.make_model(
        helper.make_graph(writer.nodes, "minnet", inputs, outputs),
        opset_imports=[helper.make_opsetid("", OPSET)],
        ir_version=IR_VERSION,
        producer_name="minnet",
    )


def _model(
    writer: Writer, description: Description, output: str, wide_input: bool, wide_output: bool
) -> Any:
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
        [helper.make_tensor_value_info(name, DOUBLE if wide else FLOAT, shape)]
        for name, shape, wide in (("input", given, wide_input), (output, made, wide_output))
    ]
    model = graph_model(writer, *ends)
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
