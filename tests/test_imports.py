"""The top-level names are imported when first used."""

import ast
import inspect
import subprocess
import sys

import pytest

import minnet


def test_every_public_name_is_found_and_listed():
    assert set(minnet.__all__) <= set(dir(minnet))
    assert all(getattr(minnet, name) is not None for name in minnet.__all__)
    with pytest.raises(AttributeError, match="no attribute 'fit'"):
        minnet.fit  # noqa: B018


def test_each_public_name_is_what_type_checkers_take_it_for():
    declared = {}
    for node in ast.walk(ast.parse(inspect.getsource(minnet))):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("minnet"):
            exec(ast.unparse(node), {}, declared)
    assert declared == {name: getattr(minnet, name) for name in minnet.__all__}


@pytest.mark.parametrize("first", ["backend", "data", "layers", "nets", "training", "testing"])
def test_any_package_can_be_imported_first(first):
    code = f"import sys, minnet; assert 'numpy' not in sys.modules; import minnet.{first}"
    subprocess.run([sys.executable, "-c", code], check=True)
