"""The printed trace: valid Python, in the caller's names, and the code that runs."""

import ast
import builtins
import logging
import os
import traceback

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tracer
from tests.replay import replaying, warm
from tracer.trace.runtime import Miss


def source_of(target, *args, **kwargs):
    fast = tracer.jit(target, backend="python")
    warm(fast, *args, **kwargs)
    text = str(tracer.last_trace(fast))
    compile(text, "trace", "exec")
    return text


def test_values_are_named_after_arguments_parameters_and_modules():
    class Head(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.score = nn.Embedding(5, 4), nn.Linear(4, 5, bias=False)
            self.score.weight = self.embed.weight

        def forward(self, ids):
            return self.score(self.embed(ids))

    text = source_of(nn.Sequential(Head()), torch.ones(1, 3, dtype=torch.long))
    assert text.startswith("def Sequential(input_1):  # i64[1,3]\n")
    assert "# 0  test_source.py:" in text
    assert "embed = F.embedding(input_1, item_0_embed_weight)  # f32[1,3,4]" in text
    assert "F.linear(embed, item_0_embed_weight, None)" in text


def test_a_size_is_returned_stored_and_printed():
    def describe(x, notes):
        notes["shape"] = x.shape
        return x.shape, x.shape[1:], x.new_zeros(x.shape)

    fast = tracer.jit(describe)
    for rows in (2, 3, 4):
        fast(torch.ones(rows, 3), {})
    notes = {}
    with replaying(fast):
        shape, rest, zeros = fast(torch.ones(7, 3), notes)
    assert [type(size) for size in (shape, rest, notes["shape"])] == [torch.Size] * 3
    assert (shape, rest, notes["shape"], zeros.shape) == ((7, 3), (3,), (7, 3), (7, 3))
    assert "f32[batch,3]" in str(tracer.last_trace(fast))
    assert tracer.pformat(shape) == "Size(7, 3)"


def test_an_error_after_the_commit_point_shows_the_lines_that_eager_shows():
    def look_up(x, ids):
        return x[ids]

    def noisy(x, ids):
        first = look_up(F.dropout(x), ids[:1])
        return first + look_up(x, ids)

    def own_lines(function):
        with pytest.raises(IndexError) as raised:
            function(torch.ones(3), torch.tensor([0, 9]))
        frames = traceback.extract_tb(raised.value.__traceback__)
        return [(frame.name, frame.line) for frame in frames if frame.filename == __file__]

    fast = tracer.jit(noisy)
    warm(fast, torch.ones(3), torch.tensor([0, 1]))
    with replaying(fast):
        assert own_lines(fast) == own_lines(noisy)


def test_after_an_error_the_last_trace_ends_at_it_and_the_traceback_is_the_callers():
    fast, table = tracer.jit(lambda ids, table: F.embedding(ids, table * 2)), torch.ones(3, 2)
    warm(fast, torch.tensor([1]), table)
    with pytest.raises(IndexError) as raised:
        fast(torch.tensor([9]), table)
    files = [frame.filename for frame in traceback.extract_tb(raised.value.__traceback__)]
    assert sum(file.startswith((os.path.dirname(tracer.__file__), "<tracer")) for file in files) <= 2
    assert files.count(__file__) == 2
    text = str(tracer.last_trace(fast))
    assert "F.embedding(ids, mul)" in text and "IndexError" in text and "f32[3,2]" in text
    fast(torch.tensor([1]), table)
    assert "IndexError" not in str(tracer.last_trace(fast))


@pytest.mark.parametrize("text", ["a\nb = 1/0", "'\"#", "\u2028", "class", "{x}", "\udc80"])
def test_users_text_stays_text(text):
    model = nn.Sequential()
    model.add_module(text, nn.Tanh())
    fast = tracer.jit(lambda batch, **named: {key: (model(value), *named) for key, value in batch.items()})
    warm(fast, {text: torch.zeros(1)}, **{text: 1})
    with replaying(fast):
        assert fast({text: torch.zeros(1)}, **{text: 1}) == {text: (0, text)}


def test_a_branch_reads_as_an_if():
    text = source_of(lambda x: x + 1 if x.sum() > 0 else x, torch.ones(2))
    assert "check(gt)  # test_source.py:" in text


def explanation_of(target, *calls):
    fast = tracer.jit(target)
    for args in calls:
        warm(fast, *args)
    return str(tracer.explain(fast))


def test_a_retrace_is_explained_in_the_callers_names(caplog):
    x = torch.ones(2)
    with caplog.at_level(logging.INFO, "tracer"):
        text = explanation_of(
            lambda batch: batch["pixels"][1] + 1, [{"pixels": [x, x + 1]}], [{"pixels": [x, x.double()]}]
        )
    assert "batch['pixels'][1]: was f32[2], is f64[2]" in text
    assert "batch['pixels'][1]: was f32[2], is f64[2]" in caplog.text


def test_a_difference_in_every_layer_is_told_once():
    model = nn.Sequential(*(nn.Dropout() for _ in range(5)))
    fast = tracer.jit(model)
    warm(fast, torch.ones(2))
    model.eval()
    warm(fast, torch.ones(2))
    assert "model.*.training: was True, is False" in str(tracer.explain(fast))


def test_no_value_takes_the_name_of_a_builtin():
    text = source_of(lambda input, max: input.sum() + max.abs() if input.all() and max.any() else 0, *torch.ones(2, 2))
    nodes = list(ast.walk(ast.parse(text)))
    names = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    assert names
    assert (names | {node.arg for node in nodes if isinstance(node, ast.arg)}).isdisjoint(dir(builtins))


@pytest.mark.parametrize(("values", "line", "found"), [([-1, 2], 1, False), ([1, 3], 2, [[1, 3]])])
def test_a_miss_tells_which_check_failed_and_what_it_found(values, line, found):
    def choose(x):
        if x[0] > 0:
            return x + len(str(x[None].tolist()))

    fast = tracer.jit(choose, backend="python")
    warm(fast, torch.tensor([1, 2]))
    with pytest.raises(Miss) as raised:
        tracer.last_trace(fast).function(torch.tensor(values))
    check, seen = raised.value.args
    assert (check.site.line - choose.__code__.co_firstlineno, seen) == (line, found)
