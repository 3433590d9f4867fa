"""A dict subclass is a leaf until it is registered, and then comes back whole."""

import dataclasses
import pickle
from collections import OrderedDict, UserDict, defaultdict

import pytest
import torch
import torch.utils._pytree as torch_pytree
from tensordict import TensorDict
from transformers import BatchEncoding, DynamicCache
from transformers.modeling_outputs import BaseModelOutput, CausalLMOutput
from transformers.utils import ModelOutput

import tracer
from tests.pytree.corpus import Bag, warm
from tracer import pytree


def doubled(tree):
    return pytree.tree_map(lambda leaf: leaf * 2, tree)


def test_unregistered_it_is_a_leaf_everywhere():
    bag = Bag(a=1)
    assert pytree.tree_map(lambda leaf: leaf is bag, [bag]) == [True]
    assert pytree.tree_leaves_with_path(bag) == [((), bag)]
    assert pytree.flatten_keys({"bag": bag}) == {"bag": bag}
    with pytest.raises(ValueError, match="type mismatch"):
        pytree.tree_map(max, {"a": 1}, bag)


def test_a_model_output_is_a_node_through_torch():
    output = CausalLMOutput(logits=torch.ones(2), hidden_states=(torch.ones(1),))
    assert pytree.tree_equal(doubled(output), torch_pytree.tree_map(lambda leaf: leaf * 2, output))
    if torch_pytree.SUPPORTED_NODES[CausalLMOutput].flatten_with_keys_fn:  # Early in Transformers 5 it has none.
        assert pytree.tree_structure(output).paths() == [path for path, _ in torch_pytree.tree_leaves_with_path(output)]


def test_a_registered_model_output_keeps_everything_and_runs_no_post_init():
    @pytree.register_model_output
    @dataclasses.dataclass
    class Output(ModelOutput):
        loss: int | None = None
        logits: int | None = None
        extra: int | None = None

        def __post_init__(self):
            self.logits += 100
            super().__post_init__()

    output = Output(logits=1)
    for _ in range(2):
        assert vars(doubled(output)) == {"loss": None, "logits": 202, "extra": None}
        warm(output)
    output["loss"], output.note = 3, "kept"
    result = doubled(output)
    assert (type(result), [*result.items()]) == (Output, [("logits", 202), ("loss", 6)])
    assert vars(result) == {"loss": 6, "logits": 202, "extra": None, "note": "kept"}


def test_registering_a_model_output_does_not_change_its_json():
    output = BaseModelOutput(torch.ones(1), attentions=(torch.ones(1),))
    pytree.register_model_output(BaseModelOutput)
    text = torch_pytree.treespec_dumps(torch_pytree.tree_structure(output))
    assert pytree.treespec_dumps(pytree.tree_structure(output)) == text
    assert pytree.treespec_loads(text) == pytree.tree_structure(output)


@pytest.mark.parametrize("base", [dict, OrderedDict, defaultdict, UserDict])
def test_own_subclass_with_a_constructor_and_attributes(base):
    @pytree.register_model_output
    class Scaled(base):
        def __init__(self, scale):
            super().__init__(*[list] * (base is defaultdict))
            self.scale = scale

    table = Scaled(3)
    table.update({"b": 1, "a": [2], 0: 3})
    leaves, spec = pytree.tree_flatten(table)
    for result in (doubled(table), pytree.treespec_loads(pytree.treespec_dumps(spec)).unflatten([2, 4, 6])):
        assert (type(result), [*result.items()], result.scale) == (Scaled, [("b", 2), ("a", [4]), (0, 6)], 3)
        assert getattr(result, "default_factory", list) is list
    table.scale = 4
    assert pytree.tree_flatten(table)[0] == leaves
    assert pytree.tree_structure(table) != spec


def test_slots_and_a_dict_that_is_its_own_namespace():
    @pytree.register_model_output
    class Slotted(dict):
        __slots__ = ("tag",)

    @pytree.register_model_output
    class Attributes(dict):
        def __init__(self, **items):
            super().__init__(items)
            self.__dict__ = self

    slotted = Slotted(a=1)
    slotted.tag = "t"
    for tree in (Attributes(), Attributes(inner=slotted)):
        result = doubled(tree)
        assert vars(result) is result
    assert (result.inner, result.inner.tag) == ({"a": 2}, "t")


def test_specs_with_tensor_attributes_compare_and_pickle():
    pytree.register_model_output(Bag)

    def spec(fill):
        bag = Bag(a=1)
        bag.mask = torch.full((3,), fill)
        return pytree.tree_structure(bag)

    assert spec(0) == pickle.loads(pickle.dumps(spec(0))) != spec(1)
    assert hash(spec(0)) == hash(spec(0))


def test_a_model_output_that_holds_itself():
    pytree.register_model_output(BaseModelOutput)
    output = BaseModelOutput(torch.ones(1), hidden_states=[])
    output.hidden_states.append(output)
    result = doubled(output)
    assert result.hidden_states[0] is result["hidden_states"][0] is result
    assert tracer.pformat(result) == "#1=BaseModelOutput(last_hidden_state=f32[1], hidden_states=[#1])"


def test_other_types_are_refused():
    with pytest.raises(TypeError, match="subclass of dict or UserDict"):
        pytree.register_model_output(list)


def test_batch_encoding():
    batch = BatchEncoding({"input_ids": torch.ones(2)}, n_sequences=1)
    assert pytree.tree_is_leaf(batch)
    pytree.register_model_output(BatchEncoding)
    result = doubled(batch)
    assert (result.input_ids.tolist(), result.n_sequences, batch.input_ids.tolist()) == ([2, 2], 1, [1, 1])


def test_dynamic_cache_is_read_as_torch_reads_it():
    cache = DynamicCache()
    cache.update(torch.ones(1, 1, 2, 4), torch.ones(1, 1, 2, 4), 0)
    assert [*map(id, pytree.tree_leaves(cache))] == [*map(id, torch_pytree.tree_leaves(cache))]
    pytree.register_opaque(DynamicCache)
    assert pytree.tree_flatten([cache], strict=True)[0][0] is cache


def test_tensordict():
    state = TensorDict({"x": torch.ones(2), "next": {"y": torch.ones(2, 3)}}, [2])
    warm(state)
    result = doubled(state)
    assert (type(result), result.batch_size, result["next", "y"].sum()) == (TensorDict, (2,), 12)
    assert [*pytree.flatten_keys(state)] == ["x", "next.y"]
    assert pytree.tree_equal(result, state * 2)
    assert len(pytree.tree_structure(state).paths()) == 2
    pytree.register_opaque(TensorDict)
    assert pytree.tree_is_leaf(state)
