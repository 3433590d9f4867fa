"""Rules on the source that `lint-imports` cannot state."""

import ast
import graphlib
import re
from pathlib import Path

import grimp
import pytest
import torch

import tracer

SOURCE = Path(tracer.__file__).parent
PRIVATE_PATH = re.compile(r"torch(\.\w+)*\._[a-zA-Z][\w.]*")
PRIVATE_NAMES = {
    name
    for owner in (torch, torch._C, torch._C._nn, torch.Tensor, torch.nn.Module(), torch.autograd.Function)
    for name in dir(owner)
    if re.match(r"_[a-zA-Z]", name)
}
# The second holds facts on ATen's operators by their names. It looks none up, and tests/operators checks each.
EXEMPT = (SOURCE / "torch_private.py", SOURCE / "trace" / "unstated.py")


def test_no_modules_import_each_other_in_a_cycle():
    graph = grimp.build_graph("tracer", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert "tracer.record.tape" in graphlib.TopologicalSorter(imports).static_order()  # It raises on a cycle.


def private_names_in(source):
    """Torch's private names, whether imported, read as attributes or spelt in strings."""
    tree = ast.parse(source)
    docstrings = {node.value for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(value=ast.Name("self")):
                continue
            case ast.Attribute():
                words = [ast.unparse(node), node.attr]
            case ast.Import() | ast.ImportFrom():
                words = [f"{getattr(node, 'module', '')}.{alias.name}".lstrip(".") for alias in node.names]
            case ast.Constant(str(text)) if node not in docstrings:
                words = text.split()
            case _:
                continue
        for word in words:
            if PRIVATE_PATH.fullmatch(word) or word in PRIVATE_NAMES or word.startswith("_torch"):
                yield node.lineno, word


@pytest.mark.parametrize(
    "source",
    [
        "torch._C.Anything",
        "import torch._dynamo",
        "from torch.utils import _pytree",
        "module._forward_hooks",
        "getattr(tensor, '_version')",
    ],
)
def test_each_way_to_use_a_private_name_is_found(source):
    assert list(private_names_in(source))


def test_private_names_of_torch_are_in_one_file():
    files = (path for path in SOURCE.rglob("*.py") if path not in EXEMPT)
    found = {f"{path}:{line}: {name}" for path in files for line, name in private_names_in(path.read_text())}
    assert not found, "\n".join(sorted(found))
