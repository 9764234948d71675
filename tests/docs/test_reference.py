"""docs/api.md names everything public, and its signatures are the real ones."""

import dataclasses
import importlib
import inspect
import re
from functools import reduce
from pathlib import Path

import pytest

import minnet
from minnet.options import RECIPE, RESOURCES

MODULES = [
    "minnet",
    *("minnet.layers", "minnet.memory", "minnet.data", "minnet.data.images"),
    *("minnet.backend", "minnet.testing", "minnet.report"),
]
CLASSES = [minnet.Model, minnet.Run, minnet.Epoch, minnet.Plan, minnet.Arena]
PAGE = (Path(__file__).parents[2] / "docs" / "api.md").read_text(encoding="utf-8")


def entries(module_name):
    """The code in the first column of that module's tables, by the name that it begins with."""
    section = PAGE.split(f"\n## `{module_name}`\n")[1].split("\n## ")[0]
    cells = re.findall(r"^\| (`.*?`) \|", section, re.MULTILINE)
    spans = re.findall("`([^`]+)`", " ".join(cells))
    return {span.partition("(")[0]: span for span in spans}


def members(cls):
    fields = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()
    return {name for name in (*dir(cls), *(field.name for field in fields)) if name[0] != "_"}


def parameters(function):
    found = inspect.signature(function).parameters.values()
    return [(one.name, one.kind, one.default) for one in found if one.name != "self"]


@pytest.mark.parametrize("module_name", MODULES)
def test_every_public_name_is_listed(module_name):
    module = importlib.import_module(module_name)
    listed = [
        getattr(importlib.import_module(other), name)
        for other in MODULES
        for name in entries(other)
        if name in module.__all__
    ]
    listed += [importlib.import_module(name) for name in MODULES]
    listed += CLASSES  # by their members
    missing = [name for name in module.__all__ if getattr(module, name) not in listed]
    assert missing == []


@pytest.mark.parametrize("cls", CLASSES)
def test_every_member_is_listed(cls):
    assert {f"{cls.__name__}.{name}" for name in members(cls)} - set(entries("minnet")) == set()


@pytest.mark.parametrize("module_name", MODULES)
def test_what_is_listed_exists_with_that_signature(module_name):
    module = importlib.import_module(module_name)
    for name, entry in entries(module_name).items():
        owner, _, member = name.partition(".")
        assert owner in module.__all__, entry
        assert not member or member in members(getattr(module, owner)), entry
        if entry != name:
            written = eval(f"lambda {entry[len(name) + 1 : -1]}: None", dict(vars(module)))
            real = reduce(getattr, name.split("."), module)
            assert parameters(written) == parameters(real), entry
        elif not member or hasattr(getattr(module, owner), member):
            assert not inspect.isfunction(reduce(getattr, name.split("."), module)), entry


def test_the_training_page_has_every_option():
    text = (Path(__file__).parents[2] / "docs" / "training.md").read_text(encoding="utf-8")
    for heading, options in {"The recipe": RECIPE, "Resources": RESOURCES}.items():
        section = text.split(f"\n## {heading}\n")[1].split("\n## ")[0]
        cells = re.findall(r"^\| (`.*?`) \|", section, re.MULTILINE)
        assert set(re.findall(r"\w+", " ".join(cells))) == set(options)
