"""The public namespace, its docstrings, the documentation pages, and the direction of imports."""

import ast
import inspect
import re
from importlib import import_module
from pathlib import Path

import pytest

import fastml
from fastml._kernels.core import simd
from tests.subprocess_utils import run_script

ROOT = Path(__file__).parents[1]
PACKAGES = ["neighbors", "cluster", "tree", "text", "metrics", "datasets", "neural", "distributed"]
MODULES = [import_module(f"fastml.{package}") for package in PACKAGES]
PUBLIC_MEMBERS = {f"{module.__name__}.{name}": getattr(module, name) for module in MODULES for name in module.__all__}
PRIVATE_LAYERS = ["_kernels", "_core", "_search", "_graph"]


def get_described_parameters(function):
    """Return the names in the numpydoc entries of `function` that have an indented description."""
    entries = re.findall(r"^([\w*, ]+?)(?: :.*)?\n    \S", inspect.getdoc(function), re.MULTILINE)
    return set(re.findall(r"\w+", " ".join(entries)))


@pytest.mark.parametrize("name", PUBLIC_MEMBERS)
def test_docstrings_describe_every_parameter(name):
    member = PUBLIC_MEMBERS[name]
    assert set(inspect.signature(member).parameters) <= get_described_parameters(member)
    for method_name, method in inspect.getmembers(member, inspect.isfunction):
        if not method_name.startswith("_") and method.__module__.startswith("fastml"):
            assert set(inspect.signature(method).parameters) - {"self"} <= get_described_parameters(method), method_name


@pytest.mark.parametrize("name", PUBLIC_MEMBERS)
def test_getsource_returns_the_definition(name):
    member = PUBLIC_MEMBERS[name]
    assert ast.parse(inspect.getsource(member)).body[0].name == member.__name__
    assert type(member.__module__) is str
    assert f"{member.__module__}.{member.__name__}" == name


@pytest.mark.parametrize("module", MODULES, ids=PACKAGES)
def test_package_lists_only_public_names(module):
    assert [name for name in dir(module) if not name.startswith("_")] == sorted(module.__all__)


def test_subpackages_are_imported_on_first_access():
    script = "import sys, fastml; print('sklearn' in sys.modules, fastml.neighbors.NearestNeighbors.__name__)"
    assert run_script(script) == ["False", "NearestNeighbors"]
    assert {name for name in dir(fastml) if not name.startswith("_")} == {*PACKAGES, "show_config"}
    assert not hasattr(fastml, "linear_model")


@pytest.mark.parametrize("layer", PRIVATE_LAYERS[1:])
def test_private_layer_imports_only_lower_layers(layer):
    sources = "".join(path.read_text() for path in (ROOT / "fastml" / layer).rglob("*.py"))
    imported = set(re.findall(r"^ *from fastml\.(\w+)", sources, re.MULTILINE))
    assert imported <= set(PRIVATE_LAYERS[: PRIVATE_LAYERS.index(layer) + 1])


@pytest.mark.parametrize("name", PUBLIC_MEMBERS)
def test_documentation_mentions_every_public_name(name):
    assert any(name.rpartition(".")[2] in page.read_text() for page in ROOT.glob("docs/*.md"))


@pytest.mark.parametrize("page", [ROOT / "README.md", *ROOT.glob("docs/*.md")], ids=lambda page: page.name)
def test_page_has_only_doctest_examples_and_valid_links(page):
    text = page.read_text()
    assert all(block.startswith(">>> ") for block in re.findall(r"```python\n(.*?)```", text, re.DOTALL))
    assert all((page.parent / target).exists() for target in re.findall(r"\]\(([^)#:]+)[)#]", text))


def test_show_config_prints_the_instruction_set(capsys):
    fastml.show_config()
    assert f"Instruction set: {simd.get_instruction_set()} " in capsys.readouterr().out


def test_importing_neighbors_loads_no_optional_dependency():
    script = (
        "import sys, fastml.neighbors; print(*{'torch', 'dask', 'matplotlib', 'fastml.cluster'} & set(sys.modules))"
    )
    assert run_script(script) == []
