"""Has `torch.export` list a module's operations. It runs on shapes alone, and computes nothing."""

import linecache
import logging
import traceback
from collections.abc import Iterable
from contextlib import redirect_stderr
from io import StringIO
from types import FrameType
from typing import Any

from minnet.backend import Shape
from minnet.errors import UsageError, require

SAMPLES = 2  # the fewest that batch norm takes, and that `squeeze` leaves alone
Node = Any  # of torch.fx


def pytorch() -> Any:
    return require("torch", "torch", "exchanging a net with PyTorch")


def exported(module: Any, shape: Shape) -> Any:
    """The module's program in training, for samples of this shape, which has its channels last."""
    torch, name = pytorch(), type(module).__name__
    if (weight := next(module.parameters(), None)) is None:
        raise UsageError(f"{name} has no weights to train")
    for path, part in module.named_modules():
        if getattr(part, "momentum", 0) is None:
            raise UsageError(
                f"minnet cannot import {path}, as its momentum is None. Give a number."
            )
    x = torch.empty(SAMPLES, shape[-1], *shape[:-1], dtype=weight.dtype, device=weight.device)

    class NotingLines(torch.overrides.TorchFunctionMode):  # type: ignore[misc, name-defined]
        """PyTorch's own notes leave out every function that is not named `forward`."""

        def __torch_function__(
            self, function: Any, _: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            with torch.fx.traceback.annotate({"line": _own_line(traceback.walk_stack(None))}):
                return function(*args, **kwargs or {})

    modes, quiet = {part: part.training for part in module.modules()}, logging.root.manager.disable
    try:
        logging.disable()  # PyTorch would log and print each error that it raises
        if not module.training:
            module.train()
        with redirect_stderr(StringIO()), torch.fx.traceback.preserve_node_meta(), NotingLines():
            return torch.export.export(module, (x,), strict=False)
    except Exception as error:  # the user's code runs here
        line = _own_line(reversed(list(traceback.walk_tb(error.__traceback__))))
        raise UsageError(
            f"PyTorch cannot trace {name} on inputs of shape {tuple(x.shape)}, for samples of "
            f"{shape} with their channels last: {str(error).strip().partition(chr(10))[0]}{line}"
        ) from error
    finally:
        logging.disable(quiet)
        for part, mode in modes.items():
            part.training = mode


def operation(node: Node) -> str:
    """Such as "relu", whether that was a module, a function or a method, and in place or not."""
    return str(getattr(node.target, "__name__", node.target)).partition(".")[0].strip("_")


def arguments(node: Node) -> dict[str, Any]:
    """By their names in PyTorch's schema, defaults included."""
    found = node.normalized_arguments(None, normalize_to_only_use_kwargs=True)
    return dict(found.kwargs) if found else {"input": node.args[0]}


def shape_of(node: Node) -> Shape:
    """PyTorch's, samples included. Of a pool that also gives indices, that of its values."""
    value = node.meta["val"]
    return tuple((value[0] if isinstance(value, tuple | list) else value).shape)


def needed(graph: Any) -> list[Node]:
    """The operations that lead to the output, in order."""
    *nodes, end = graph.nodes
    if len(end.args[0]) != 1:
        raise UsageError(f"the module's forward must return one tensor, not {len(end.args[0])}")
    wanted = {end}
    for node in reversed(nodes):
        if wanted.intersection(node.users):
            wanted.add(node)
    changed: dict[Any, Node] = {}  # by storage: the last operation to write there in place
    for node in (*nodes, end):
        for source in node.all_input_nodes if node in wanted else ():
            if (writer := changed.get(_storage(source))) and source < writer:
                raise refusal(writer, "it changes a tensor that is also read through another view")
        if getattr(getattr(node.target, "_schema", None), "is_mutable", False):
            changed[_storage(node)] = node
    return [node for node in nodes if node in wanted and node.op == "call_function"]


def _storage(node: Node) -> Any:
    value = node.meta.get("val")
    return value.untyped_storage() if hasattr(value, "untyped_storage") else node


def refusal(node: Node, why: str) -> UsageError:
    *_, (path, kind) = (node.meta.get("nn_module_stack") or {"": ("", "")}).values()
    inside = f" in {path} ({kind.rpartition('.')[2]})" if path else ""
    line = node.meta.get("custom", {}).get("line", "")
    return UsageError(f"minnet cannot import {operation(node)}{inside}: {why}.{line}")


def _own_line(frames: Iterable[tuple[FrameType, int]]) -> str:
    """From the innermost frame out, the first of the module's own code, if it has any."""
    for frame, number in frames:
        if frame.f_code is exported.__code__:
            break
        package, file = (
            frame.f_globals.get("__name__", "").partition(".")[0],
            frame.f_code.co_filename,
        )
        generated = file == "<string>" and package != "__main__"
        if package not in ("torch", "minnet", "contextlib") and not generated:
            return (
                f'\n  File "{file}", line {number}\n    {linecache.getline(file, number).strip()}'
            )
    return ""
