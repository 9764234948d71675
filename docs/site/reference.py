"""Writes docs/api.md and docs/flags.md from the code: python docs/site/reference.py

Each page keeps its own prose, down to the line MARK. The files hold each docstring's first
paragraph, less what a guide explains or few will need. The site holds everything.
"""

import ast
import importlib
import inspect
import re
import textwrap
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from minnet.cli.app import make_command

DOCS = Path(__file__).resolve().parents[1]
MARK = "<!-- The rest is written by docs/site/reference.py: edit the code, and run that. -->"
MODULES = ["minnet.layers", "minnet.memory", "minnet.data", "minnet.data.images", "minnet.backend"]
MODULES = ["minnet", *MODULES, "minnet.sklearn", "minnet.testing", "minnet.report"]
# Classes whose members are for users. The first are given to users, who never construct them.
RECEIVED = {"Model", "Run", "Epoch", "Update", "Plan", "Comparison"}
IN_A_GUIDE = {"Layer", "Loss", "Comparison"}
WITH_MEMBERS = RECEIVED | IN_A_GUIDE | {"Arena", "Sequential"}
OF_DATASETS = ("classes", "task", "input_names", "target_names", "class_counts", "details")
LONE_MEMBERS = {"SCG.minimize", *(f"Dataset.{name}" for name in OF_DATASETS)}
NOT_CONSTRUCTED = RECEIVED | {
    "Backend",
    "Dataset",
    "Photos",
    "Schema",
    "Segmentation",
    "Slab",
    "Source",
}
# Members that only minnet's other packages call
INTERNAL = {"Model.to_json", "Layer.built_in_base", "Loss.is_weighted", "Loss.totals"}
PANELS = {"json": "Output", "quiet": "Output", "overwrite": "Files that exist"}  # to be listed once
# The file only names these: functions behind methods such as `plot()`, and the engine's own parts.
ONLY_NAMED = """
    arena_html explain plan_html plot_arena plot_plan plot_run run_html write_report
    align check_spill_folder height trip Block Fault QUICK SpillFile THOROUGH
    fit_schema ClassCounts Schema Source Subset find_photos photo_size Photos Segmentation
    default_backend Array Backend Shape Slab Difference
"""
ARGUMENTS = re.compile(r"^([a-z_]\w*(?:, \w+)*): ", re.MULTILINE)


class Entry(NamedTuple):
    name: str
    parameters: str  # in brackets; empty for what is not called
    text: str


def parameters(function: Any) -> str:
    """As they are written in a call: without types, or `self`."""
    found = inspect.signature(function).parameters.values()
    shown = [one.replace(annotation=one.empty) for one in found if one.name != "self"]
    return str(inspect.Signature(shown)).replace("'", '"')


def assignments(owner: Any) -> dict[str, str]:
    """What a class or module assigns, with the comment beside or above it, or the string below."""
    source = textwrap.dedent(inspect.getsource(owner))
    lines, tree = source.splitlines(), ast.parse(source)
    body = tree.body[0].body if inspect.isclass(owner) else tree.body
    found = {}
    for node, following in pairwise([*body, None]):
        if not isinstance(node, ast.Assign | ast.AnnAssign):
            continue
        above = re.search(r"(^ *# .*\n)*\Z", "\n".join(lines[: node.lineno - 1]) + "\n", re.M)[0]
        text = lines[node.end_lineno - 1].partition("  # ")[2] or re.sub(r" *# ", "", above)
        if isinstance(following, ast.Expr) and isinstance(following.value, ast.Constant):
            text = inspect.cleandoc(following.value.value)
        target = node.target if isinstance(node, ast.AnnAssign) else node.targets[0]
        found[ast.unparse(target)] = text.strip()
    return found


def members(cls: type) -> Iterator[Entry]:
    found = {}
    for base in reversed(cls.__mro__):
        if base.__module__.startswith("minnet"):
            found |= {name: ("", text) for name, text in assignments(base).items()}
            for name, value in vars(base).items():
                if inspect.isfunction(value):
                    found[name] = parameters(value), inspect.getdoc(value) or ""
                elif hasattr(value, "fget") or hasattr(value, "func"):  # a property
                    found[name] = "", inspect.getdoc(value) or ""
    for name, (called_with, text) in found.items():
        entry = Entry(f"{cls.__name__}.{name}", called_with, text)
        wanted = cls.__name__ in (WITH_MEMBERS if text else RECEIVED) and name[0] != "_"
        if (wanted and entry.name not in INTERNAL) or entry.name in LONE_MEMBERS:
            yield entry


def entries(module: Any, name: str) -> list[Entry]:
    """A public name, followed by its members."""
    value = getattr(module, name)
    if inspect.isfunction(value):
        return [Entry(name, parameters(value), inspect.getdoc(value) or "")]
    if inspect.isclass(value) and value.__module__.startswith("minnet"):
        constructed = name not in NOT_CONSTRUCTED and inspect.isfunction(value.__init__)
        built_in = [one for one in value.__bases__ if one.__module__ == "builtins"]
        text = "".join(f"(`{one.__name__}`) " for one in built_in if one is not object)
        if not (value.__doc__ or "").startswith(f"{name}("):  # as a dataclass writes for itself
            text += inspect.cleandoc(value.__doc__ or "")
        return [Entry(name, parameters(value) if constructed else "", text), *members(value)]
    files = sorted(Path(module.__file__).parent.glob("*.py"))
    homes = (file for file in files if re.search(rf"^{name}\b.* = ", file.read_text("utf-8"), re.M))
    home = importlib.import_module(f"{module.__name__}.{next(homes).stem}")
    return [Entry(name, "", assignments(home)[name])]


def api(whole: bool) -> Iterator[str]:
    seen = set()
    for module in map(importlib.import_module, MODULES):
        yield f"\n## `{module.__name__}`\n\n{inspect.getdoc(module).splitlines()[0]}\n"
        named = []
        for name in sorted(module.__all__, key=lambda name: (name[0].isupper(), name.lower())):
            value = getattr(module, name)
            if inspect.ismodule(value) or (name, id(value)) in seen:
                continue
            seen.add((name, id(value)))
            if not whole and name in ONLY_NAMED.split():
                named.append(f"`{name}`")
                continue
            for entry in entries(module, name):
                code, is_member = entry.name + entry.parameters, "." in entry.name
                if whole:
                    text = "\n\n".join(map(as_list, entry.text.split("\n\n")))
                    signature = f"```python\n{wrapped(code)}\n```\n\n" * bool(entry.parameters)
                    yield f"\n{'#' * (3 + is_member)} `{entry.name}`\n\n{signature}{text}"
                elif not (is_member and name in IN_A_GUIDE):
                    first = " ".join(entry.text.split("\n\n")[0].split())
                    yield f"{'    ' * is_member}- `{code}`{': ' * bool(first)}{first}"
        if named:
            yield f"- On the site: {', '.join(named)}."


def as_list(paragraph: str) -> str:
    """A paragraph of lines such as "sheet, variable: ..." would otherwise run together."""
    return ARGUMENTS.sub(r"- `\1`: ", paragraph) if ARGUMENTS.match(paragraph) else paragraph


def wrapped(code: str) -> str:
    return textwrap.fill(code, 80, subsequent_indent="    ", break_on_hyphens=False)


def flags(whole: bool) -> Iterator[str]:
    """Each command with its own flags, and then the panels of those that commands share."""
    commands, panels, explained = make_command().commands, {}, set()
    yield "\n## Commands\n"
    for name, command in commands.items():
        arguments = [one for one in command.params if one.param_type_name == "argument"]
        usage = " ".join(["minnet", name, *(one.metavar for one in arguments)])
        yield f"- `{usage}`: {command.help}"
        for one in command.params:
            value = "" if one in arguments or one.is_flag else f" {one.metavar}"
            spelling = one.metavar if one in arguments else ", ".join(one.opts + one.secondary_opts)
            line = f"- `{spelling}{value}`: {one.help}"
            if panel := one.rich_help_panel or PANELS.get(one.name):
                takers, lines = panels.setdefault(panel, ({}, {}))
                takers[f"`{name}`"], lines[line] = None, None
            elif one not in arguments or line not in explained:
                explained.add(line)
                yield f"    {line}"
    for panel, (takers, lines) in panels.items():
        names = "every command" if len(takers) == len(commands) else ", ".join(takers)
        yield from (f"\n## {panel}\n\nFor {names}.\n", *lines)


PAGES = {"api.md": api, "flags.md": flags}


def page(name: str, whole: bool = False) -> str:
    prose, _ = (DOCS / name).read_text(encoding="utf-8").split(MARK)
    return prose + MARK + "\n" + "\n".join(PAGES[name](whole)) + "\n"


if __name__ == "__main__":
    for name in PAGES:
        (DOCS / name).write_text(page(name), encoding="utf-8")
