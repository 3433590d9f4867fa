"""The stored format. The files in samples/ must load for ever; those in samples/torch were written by torch."""

import json
import random
import sys
import time
import types
from collections import defaultdict, namedtuple
from pathlib import Path

import pytest
import torch.utils._pytree as torch_pytree
from hypothesis import given
from hypothesis import strategies as st

from tests.pytree.corpus import STORABLE, Bag, seeded, trees
from tracer import pytree
from tracer.pytree import deep_json

SAMPLES = Path(__file__).parent / "samples"
LEAF = {"type": None, "context": None, "children_spec": []}


def dumps(tree, library=pytree):
    return library.treespec_dumps(library.tree_structure(tree))


def text_of(name, context, children=()):
    return json.dumps([1, {"type": name, "context": context, "children_spec": [*children]}])


def defaultdict_text(module, name):
    context = {"default_factory_module": module, "default_factory_name": name, "dict_context": []}
    return text_of("collections.defaultdict", context)


def enum_text(fqn, name="RED"):
    return text_of("builtins.dict", json.dumps([{"__enum__": True, "fqn": fqn, "name": name}]), [LEAF])


@seeded
@given(trees | st.sampled_from([*STORABLE.values()]))
def test_the_text_is_torchs_and_loads_back(tree):
    text = dumps(tree)
    assert text == dumps(tree, torch_pytree) == pytree.treespec_dumps(torch_pytree.tree_structure(tree))
    assert pytree.treespec_loads(text) == pytree.tree_structure(tree)


@pytest.mark.parametrize("name", ["call", "keys", "ordered", "default", "deque", "namedtuple", "dataclass"])
def test_samples_from_torch(name):
    text = (SAMPLES / "torch" / f"{name}.json").read_text()
    assert pytree.treespec_loads(text) == pytree.tree_structure(STORABLE[name])
    assert dumps(STORABLE[name]) == text.strip()


def test_sample_of_a_loop():
    text = (SAMPLES / "loop.json").read_text()
    tree = pytree.treespec_loads(text).unflatten([1])
    assert tree["items"][0] is tree
    assert dumps(tree) == text.strip()
    with pytest.raises(NotImplementedError, match="tracer.reference"):
        torch_pytree.treespec_loads(text)


def test_sample_of_a_dict_subclass_with_attributes():
    pytree.register_model_output(Bag, serialized_type_name="corpus.Bag")
    text = (SAMPLES / "attributes.json").read_text()
    bag = pytree.treespec_loads(text).unflatten(["leaf"])
    assert (type(bag), bag, vars(bag)) == (Bag, {"a": "leaf"}, {"a": "leaf", "scale": 2})
    assert dumps(bag) == text.strip()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_layout_of_the_text_does_not_matter(encoding):
    tree = [STORABLE["keys"], STORABLE["default"]]
    text = json.dumps(json.loads(dumps(tree)), indent="\t", sort_keys=True).replace("\n", "\r\n")
    assert pytree.treespec_loads(text.encode(encoding)) == pytree.tree_structure(tree)


def test_what_torch_cannot_read_back():
    point = pytree.register_namedtuple(namedtuple("Point", "x"))
    for tree in ({(1, ("a",)): 0}, defaultdict(None, {(1,): 0}), point(0)):
        assert pytree.treespec_loads(dumps(tree)) == pytree.tree_structure(tree)


def test_custom_conversions_of_the_context():
    conversions = {"to_dumpable_context": sorted, "from_dumpable_context": frozenset}
    pytree.register_pytree_node(Bag, lambda bag: ([], frozenset(bag)), max, serialized_type_name="bag", **conversions)
    assert pytree.treespec_loads(dumps(Bag(a=1))).context == {"a"}
    with pytest.raises(ValueError, match="from_dumpable_context of bag raised TypeError"):
        pytree.treespec_loads(text_of("bag", 1))


@pytest.mark.parametrize(
    ("tree", "error", "message"),
    [
        ([namedtuple("Point", "x")(0)], NotImplementedError, r"tree\[0\].*register_namedtuple"),
        ([{b"key": 0}], TypeError, r"tree\[0\]: a bytes is not JSON data"),
        (defaultdict(lambda: 0), TypeError, "default_factory"),
    ],
)
def test_what_cannot_be_stored(tree, error, message):
    with pytest.raises(error, match=message):
        dumps(tree)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not valid JSON"),
        ("{}", "a protocol and a node"),
        ("[2, {}]", "Unknown protocol 2"),
        ("[1, {}]", "has the fields"),
        ("[" * 100_000, "depth limit"),
        ("[" * 5000 + "]" * 5000, "a protocol and a node"),
        (text_of(None, "null"), "a leaf"),
        (text_of("nowhere.Type", "null"), "no type is registered under the name 'nowhere.Type'"),
        (text_of("builtins.list", "null", [LEAF, 3]), r"root\.children_spec\[1\]"),
        (text_of("builtins.list", "1"), "expected null"),
        (text_of("builtins.list", None), "a string of JSON"),
        (text_of("builtins.dict", "["), "is not JSON"),
        (text_of("builtins.dict", "[" * 200_000), "nested too deeply"),
        (text_of("builtins.dict", '["a"]'), "0 distinct keys"),
        (text_of("builtins.dict", '["a", "a"]', [LEAF] * 2), "2 distinct keys"),
        (text_of("builtins.dict", "[{}]", [LEAF]), "expected a key"),
        (text_of("collections.deque", "1", [LEAF] * 2), "maxlen of at least 2"),
        (text_of("collections.namedtuple", "corpus.Pair", [LEAF]), "a namedtuple of 1"),
        (text_of("corpus.Pair", "corpus.Pair", [LEAF]), "a namedtuple of 1"),
        (text_of("tracer.reference", "1"), "no container 1 back"),
        (text_of("tracer.reference", "0"), "positive distance"),
        (defaultdict_text("sys", "version"), "can be called"),
        (enum_text("builtins:int"), "not an enum"),
        (enum_text("tests.pytree.corpus:Colour", "BLUE"), "member 'BLUE'"),
    ],
    ids=lambda value: value[:40],
)
def test_malformed_text_says_what_is_wrong(text, message):
    with pytest.raises(ValueError, match=message):
        pytree.treespec_loads(text)


def test_loading_imports_nothing_and_runs_nothing(monkeypatch, tmp_path):
    (tmp_path / "not_imported.py").write_text("factory = list")
    monkeypatch.syspath_prepend(tmp_path)
    lazy, calls = types.ModuleType("lazy"), []
    lazy.__getattr__, lazy.factory = calls.append, lambda: calls.append("factory")
    monkeypatch.setitem(sys.modules, "lazy", lazy)
    for module in ("not_imported", "lazy"):
        for text in (defaultdict_text(module, "absent"), enum_text(f"{module}:Colour")):
            with pytest.raises(ValueError, match="Import it before loading"):
                pytree.treespec_loads(text)
    assert pytree.treespec_loads(defaultdict_text("lazy", "factory")).unflatten([]) == {}
    assert not calls
    assert "not_imported" not in sys.modules


def damaged(generator, text):
    """The text with a piece cut out, or with one of its values replaced."""
    if generator.random() < 0.2:
        start = generator.randrange(len(text))
        return text[:start] + generator.choice(["", *'[]{},:"0']) + text[start + generator.randrange(8) :]
    pairs, spec = pytree.tree_flatten_with_path(json.loads(text))
    document, (path, _) = spec.unflatten([leaf for _, leaf in pairs]), generator.choice(pairs)
    *above, last = path[: generator.randint(1, len(path))] if generator.random() < 0.3 else path
    odd = [[], {}, True, -1, 1e999, "", "[[]]", "{}", "9" * 30, LEAF, *torch_pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE][:24]
    value = generator.choice([*odd, "tracer.reference", "corpus.Bag", *(leaf for _, leaf in pairs)])
    pytree.key_get(document, above)[last.key if isinstance(last, pytree.MappingKey) else last.idx] = value
    return json.dumps(document)


@pytest.mark.parametrize("seconds", [1, pytest.param(20, marks=pytest.mark.slow)])
def test_fuzzed_text_gives_a_spec_or_a_value_error(seconds):
    pytree.register_model_output(Bag, serialized_type_name="corpus.Bag")
    generator, texts = random.Random(seconds), [path.read_text() for path in sorted(SAMPLES.rglob("*.json"))]
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        text = damaged(generator, generator.choice(texts))
        try:
            spec = pytree.treespec_loads(text)
        except ValueError:
            continue
        assert repr(pytree.treespec_loads(pytree.treespec_dumps(spec))) == repr(spec), text
        assert len(spec.paths()) == spec.num_leaves, text


@pytest.mark.parametrize(
    "inner",
    [
        '{"a": [1, {}, [], "]"], "b" : null}',
        " 1.5e3 ",
        "[1,]",
        "[1 2]",
        '{"a"}',
        "{1: 2}",
        '{"a": 1,}',
        "[}",
        "1]",
        ",",
    ],
)
def test_deep_json_is_read_as_shallow_json_is(inner):
    def read(loads, depth):
        try:
            value = loads("[" * depth + inner + "]" * depth)
        except json.JSONDecodeError:
            return "refused"
        for _ in range(depth):
            [value] = value
        return value

    assert read(deep_json.loads, 15_000) == read(json.loads, 2)


@pytest.mark.parametrize("protocol", [1.0, True])
def test_protocol_is_an_integer(protocol):
    leaf = pytree.treespec_leaf()
    with pytest.raises(ValueError, match="Unknown protocol"):
        pytree.treespec_loads(json.dumps([protocol, json.loads(pytree.treespec_dumps(leaf))[1]]))
    with pytest.raises(ValueError, match="Unknown protocol"):
        pytree.treespec_dumps(leaf, protocol)
