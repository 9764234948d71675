"""Which of a file's arrays holds the inputs, which the labels, and which way round they lie."""

import re
from typing import NamedTuple

from minnet.advice import advice
from minnet.data.arrays import MOST_USUAL_CHANNELS
from minnet.data.tables.options import Request, advising, refusal
from minnet.data.tables.variables import Variable
from minnet.errors import DataError

_INPUT_NAME = re.compile(r"(^|[._])x|x$|input|data|fea|image", re.IGNORECASE)
_LABEL_NAME = re.compile(r"(^|[._])(y|t$)|y$|label|target|class|gnd|output|species", re.IGNORECASE)


class Matrices(NamedTuple):
    """Inputs and labels, both with their samples first."""

    x: Variable
    y: Variable | None
    notes: list[str]


def choose_matrices(variables: list[Variable], y: Variable | None, request: Request) -> Matrices:
    """`y` are the labels, if another file holds them."""
    path, options, widths = request.origin, request.options, request.widths
    variables = [variable for variable in variables if variable.size]
    if not variables:
        raise DataError(f"{path.name} holds no array of numbers")
    contents = f"{path.name} holds {', '.join(map(str, variables[:20]))}."
    by_name = {variable.name: variable for variable in variables}
    wanted = [key for key in options.target or () if isinstance(key, str) and key in by_name]
    wanted = wanted if len(variables) > 1 and y is None else []
    if len(wanted) > 1:
        raise refusal(f"{contents} Join the targets into one matrix, for", target=...)
    y = by_name[wanted[0]] if wanted else y
    if options.variable is not None and options.variable not in by_name:
        raise DataError(f"{contents} There is no variable {options.variable!r}.")
    others = [variable for variable in variables if variable is not y]
    x = by_name[options.variable] if options.variable else _inputs(others, contents)
    if y is None and not options.target:
        y = _labels(x, variables, contents, needed=options.target is None)
    roles = f"The inputs are {x}" + (f", the labels {y}." if y else ".")
    notes = [roles] if y or len(variables) > 1 else []
    if options.transpose is None and _samples_last(x, y):
        notes.append(f"The samples are along the last axis of {x}.")
        x, y = x.last_axis_first(), y.last_axis_first() if y and len(y.shape) > 2 else y

    flip = options.transpose
    open_question = flip is None and len(x.shape) == 2
    if open_question and y:
        fitting = [length for length in x.shape if length in _sample_counts(y)]
        flip = max(fitting, default=x.shape[0]) != x.shape[0]
    elif open_question:
        flip = x.shape[0] in widths and x.shape[1] not in widths
    if flip:
        notes.append(f"The samples are the columns of {x}, so it is transposed.")
        x = x.transposed()
    elif open_question and not widths and (y is None or x.shape[0] == x.shape[1]):
        notes.append(advising(f"The samples are the rows of {x}, unless you pass", transpose=True))
    if y is not None and y.shape[0] != x.shape[0]:
        if len(y.shape) != 2 or y.shape[1] != x.shape[0]:
            raise DataError(f"{path.name}: the labels {y} do not match the samples of {x}")
        y = y.transposed()
    return Matrices(x, None if options.target is False else y, notes)


def _samples_last(x: Variable, y: Variable | None) -> bool:
    """Whether images lie as MATLAB keeps them: (height, width, channels, samples)."""
    if len(x.shape) == 2 or (y and x.shape[-1] not in _sample_counts(y) | {y.shape[-1]}):
        return False
    few_channels = len(x.shape) == 4 and x.shape[2] in (1, 3) and x.shape[3] > MOST_USUAL_CHANNELS
    return few_channels or bool(y and x.shape[0] not in _sample_counts(y))


def _inputs(variables: list[Variable], contents: str) -> Variable:
    if len(variables) == 1:
        return variables[0]
    numeric = [variable for variable in variables if variable.numeric and variable.size > 1]
    matrices = [variable for variable in numeric if min(variable.shape[:2]) > 1] or numeric
    unlabelled = [variable for variable in matrices if not _LABEL_NAME.search(variable.name)]
    named = [variable for variable in matrices if _INPUT_NAME.search(variable.name)]
    for choice in (matrices, unlabelled, named):
        if len(choice) == 1:
            return choice[0]
    raise refusal(f"{contents} Say which holds the inputs, with", variable=...)


def _labels(x: Variable, variables: list[Variable], contents: str, needed: bool) -> Variable | None:
    lengths = set(x.shape if len(x.shape) == 2 else x.shape[:1])
    others = [variable for variable in variables if variable is not x]
    if x.shape[-1] > MOST_USUAL_CHANNELS and not any(lengths & _sample_counts(v) for v in others):
        lengths = {x.shape[-1]}
    fitting = [variable for variable in others if lengths & _sample_counts(variable)]
    named = [variable for variable in fitting if _LABEL_NAME.search(variable.name)]
    named = [variable for variable in named if "name" not in variable.name.lower()]
    by_rows = [variable for variable in named if x.shape[0] in variable.shape]
    for choice in (named, fitting, [v for v in by_rows if min(v.shape) == 1]):
        if len(choice) == 1:
            return choice[0]
    if needed and others:
        problem = "Several could be" if fitting else f"None has as many samples as {x.name} to be"
        cure = "Name a variable or the position of a column with " + advice("target") + ", or pass"
        raise refusal(f"{contents} {problem} the labels. " + cure, target=False)
    return None


def _sample_counts(labels: Variable) -> set[int]:
    if len(labels.shape) > 2:
        return {labels.shape[0]}
    return {max(labels.shape)} if min(labels.shape) == 1 else set(labels.shape)
