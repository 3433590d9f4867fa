"""Containers going in and out: exact types, extra attributes, sharing, cycles and depth."""

import dataclasses
from collections import OrderedDict, deque, namedtuple
from types import SimpleNamespace

import torch
from tensordict import TensorDict
from transformers import BatchEncoding
from transformers.modeling_outputs import BaseModelOutput, CausalLMOutput

from tests.cases.kit import attempt, calls, data, phases, replays, sweep, tiny_llama, tokens, vary


@replays
def namedtuples(jit):
    Pair, Flipped = namedtuple("Pair", "a b"), namedtuple("Flipped", "b a")
    fast = jit(lambda pair: pair._replace(a=pair.a - 2 * pair.b))
    yield from sweep(lambda kind: fast(kind(data(), data() + 1)), Pair, Flipped)


@replays
def namedtuple_with_its_own_indexing(jit):
    class Batch(namedtuple("Batch", "x y")):
        def __getitem__(self, row):
            return Batch(self.x[row], self.y[row])

    fast = jit(lambda batch, row: batch[row])
    yield from sweep(lambda row: fast(Batch(data(), data() + 1), row), 0, 1)


@replays
def dataclass_with_post_init(jit):
    @dataclasses.dataclass
    class Box:
        value: torch.Tensor
        scale: int

        def __post_init__(self):
            self.value = self.value * self.scale

    fast = jit(lambda box: Box(box.value + 1, box.scale))
    yield from sweep(lambda scale: fast(Box(data(), scale)), 2, 3)


@replays
def frozen_dataclass_with_slots(jit):
    @dataclasses.dataclass(frozen=True, slots=True)
    class Box:
        value: torch.Tensor
        scale: int = dataclasses.field(compare=False)

    fast = jit(lambda box: dataclasses.replace(box, value=box.value * box.scale))
    yield from sweep(lambda scale: fast(Box(data(), scale)), 2, 3)


@replays
def bounded_deque(jit):
    def average(window, x):
        window.append(x * 2)
        return torch.stack(list(window)).mean(0), window

    fast = jit(average)
    yield from sweep(lambda size: fast(deque([data(), data() + 1], maxlen=size), data()), 2, 3, None)


@replays
def sets(jit):
    fast = jit(lambda x, flags: (x.relu() if "relu" in flags else x * len(flags), flags | {"seen"}))
    yield from sweep(lambda flags: fast(data(), flags), {"relu"}, frozenset({"relu"}), {1, 2}, {1.0, 2}, set())


@replays
def dict_subclass_with_attributes(jit):
    class Scaled(dict):
        def __init__(self, scale, **items):
            super().__init__(items)
            self.scale = scale

        def __getitem__(self, key):
            return super().__getitem__(key) * self.scale

    fast = jit(lambda table: Scaled(table.scale + 1, y=table["x"]))
    yield from sweep(lambda scale: fast(Scaled(scale, x=data())), 2, 3)


@replays
def dict_with_attribute_access(jit):
    class Options(dict):
        __getattr__ = dict.get

    fast, options = jit(lambda x, options: x * options.scale + (options.shift or 0)), Options(scale=2)
    yield from vary(lambda: fast(data(), options), options, "scale", 3)


@replays
def list_and_tuple_subclasses_with_attributes(jit):
    class Row(list):
        pass

    class Record(tuple):
        pass

    def tagged(kind, items, scale):
        made = kind(items)
        made.scale = scale
        return made

    fast = jit(lambda items: tagged(type(items), [item * items.scale for item in items], -items.scale))
    yield from sweep(
        lambda form: fast(tagged(form[0], [data()], form[1])), (Row, 2), (Row, 3), (Record, 3), (Record, 2)
    )


@replays
def ordered_dict_after_move_to_end(jit):
    fast, table = jit(lambda table: torch.cat(list(table.values()))), OrderedDict(a=data(), b=data() + 1)

    def call(last):
        table.move_to_end(last)
        return fast(table)

    yield from sweep(call, "b", "a")


@replays
def model_output_in_and_out(jit):
    def head(encoded):
        loss = encoded.hidden_states[0].mean() if encoded.hidden_states else None
        return CausalLMOutput(loss=loss, logits=encoded[0] + encoded["last_hidden_state"])

    fast = jit(head)
    yield from sweep(lambda extra: fast(BaseModelOutput(data(), (data(),) if extra else None)), False, True)


@replays
def model_output_from_a_model(jit):
    fast = jit(tiny_llama())
    options = {}, {"output_hidden_states": True}, {"labels": tokens(1, 4)}, {"return_dict": False}
    yield from sweep(lambda extra: fast(input_ids=tokens(1, 4), use_cache=False, **extra), *options)


@replays
def batch_encoding_in_and_out(jit):
    fast = jit(lambda batch: BatchEncoding({**batch, "input_ids": batch.input_ids * batch.get("attention_mask", 2)}))
    keys = ["input_ids"], ["input_ids", "attention_mask"]
    yield from sweep(lambda names: fast(BatchEncoding({name: tokens(2, 3) for name in names})), *keys)


@replays
def tensordict_in_and_out(jit):
    def step(state):
        state["next", "x"] = state["x"] * state.batch_dims
        return state

    fast = jit(step)

    def call(batch_size):
        state = TensorDict({"x": data()}, batch_size)
        return fast(state), state

    yield from sweep(call, [2], [2, 4])


@replays
def self_containing_dict_and_list(jit):
    fast = jit(lambda table: (table["loop"]["x"] + table["items"][1][0], table))

    def call(looped):
        table = {"x": data(), "items": [data()]}
        table["loop"] = table if looped else {"x": data() + 1}
        table["items"].append(table["items"])
        return fast(table), table

    yield from sweep(call, True, False)


@replays
def objects_in_a_ring(jit):
    fast = jit(lambda node: node.x + node.next.x - 3 * node.next.next.x)

    def call(length):
        nodes = [SimpleNamespace(x=data() + index) for index in range(length)]
        for index, node in enumerate(nodes):
            node.next = nodes[(index + 1) % length]
        return fast(nodes[0])

    yield from sweep(call, 1, 3, 2)


@replays
def shared_sub_containers(jit):
    def bump(table):
        table["a"][0] = table["a"][0] + 1
        return table["b"][0] * 2, table

    fast = jit(bump)

    def call(shared):
        items = [data()]
        return fast({"a": items, "b": items if shared else list(items)})

    yield from sweep(call, False, True)


def sharing_that_doubles_at_each_level(jit):
    # 41 lists, but 2**40 paths through them.
    def leftmost(tree):
        while isinstance(tree, list):
            tree = tree[0]
        return tree * 2

    fast = jit(leftmost)

    def call(shift):
        tree = data() + shift
        for _ in range(40):
            tree = [tree, tree]
        return fast([tree])

    yield from sweep(call, 0, 1)


def nesting_5000_deep(jit):
    def innermost(nest):
        depth = 0
        while isinstance(nest, list):
            nest, depth = nest[0], depth + 1
        return nest * depth

    fast = jit(innermost)

    def call(depth):
        nest = data()
        for _ in range(depth):
            nest = [nest]
        return fast(nest)

    yield from sweep(call, 5000, 5001)


@replays
def items_that_no_subscript_reaches(jit):
    fast = jit(lambda batch, *, more: batch["x"] * batch["scales"][-1] + more[0]["y"])
    for name in "abc":
        for scales in ([1, 2], [5, 2], [1, 3], [2], (1, 2)):
            yield from calls(lambda: fast({name: [name], "scales": scales, "x": data()}, more=[{"y": data()}, name]))  # noqa: B023
    yield attempt(lambda: fast({"scales": [1, 2]}, more=[{"y": data()}, "c"]))


@replays
def subscript_of_a_key_that_comes_and_goes(jit):
    def scale(batch):
        try:
            return batch["x"] * batch["scale"]
        except KeyError:
            return batch["x"] + 1

    fast = jit(scale)
    yield from sweep(lambda extra: fast({"x": data(), **extra}), {}, {"scale": 2}, {"other": 2}, {"scale": 3})


@replays
def subscripted_and_also_used_whole(jit):
    def through_a_closure(batch):
        return batch["x"] * (lambda: len(batch))()

    def through_locals(batch):
        return batch["x"] * len(locals()["batch"])

    def one_item_whole(batch):
        return batch["x"] * batch["list"][0] * sum(batch["list"])

    for function in (through_a_closure, through_locals, one_item_whole):
        fast = jit(function)
        for extra in ({"list": [1, 2]}, {"list": [1, 3], "y": 0}, {"list": [1, 3], "y": 0, "z": 0}):
            yield from calls(lambda: fast({"x": data(), **extra}))  # noqa: B023


@replays
def subscripted_container_written_through_another_name(jit):
    def overwrite(first, second):
        second["x"] = second["x"] * 2
        return first["inner"]["x"] + 1

    def call(is_shared):
        inner = {"x": data()}
        return fast({"inner": inner}, inner if is_shared else {"x": data()}), inner

    fast = jit(overwrite)
    yield from sweep(call, False, True)


@replays
def attributes_of_a_list_whose_items_were_edited(jit):
    class Cache(list):
        pass

    def extend(x, cache):
        cache[0] = cache[0] + x
        cache.length += 1
        return cache[0] * cache.length

    cache = Cache([data()])
    cache.length = 0
    fast = jit(extend)
    yield from calls(lambda: (fast(data(), cache), cache.length), 6)


@replays
def order_of_a_set_of_the_keys_of_a_dict(jit):
    scales = {17: 1, 2: 2, 35: 3, 4: 4, 21: 5}
    fast = jit(lambda x: [x * scales[key] for key in set(scales)])
    yield from vary(lambda: fast(data()), scales, 17, 6)


@replays
def default_that_hides_a_slot_of_the_base(jit):
    @dataclasses.dataclass(slots=True)
    class Base:
        hidden: torch.Tensor

    @dataclasses.dataclass
    class Derived(Base):
        hidden: torch.Tensor | None = None

    fast = jit(lambda x: Derived(x * 2))
    yield from sweep(lambda rows: fast(data(rows, 4)).hidden, 2, 3)


@replays
def update_from_a_mapping_that_reads_its_target(jit):
    totals = {"first": 0}

    class Next:
        def keys(self):
            return ["first", "second"]

        def __getitem__(self, key):
            return totals["first"] + 1

    @jit
    def advance(x):
        totals.update(Next())
        return x * totals["second"]

    yield from calls(lambda: advance(data()), times=8)


@replays
def list_subclass_extended_by_itself(jit):
    class Row(list):
        pass

    @jit
    def doubled(x, length):
        row = Row(range(length))
        row += row
        return x * len(row)

    yield from sweep(lambda length: doubled(data(), length), 2, 3)


@replays
def set_discarded_from_a_set(jit):
    unwanted = {1}

    @jit
    def count(x):
        groups = {frozenset({1})}
        groups.discard(unwanted)
        return x * len(groups)

    yield from phases(lambda: count(data()), lambda: unwanted.add(5))
