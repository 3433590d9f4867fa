"""Values that change on every call, and must not cause a trace each."""

import einops
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedTokenizerFast

from tests.cases.kit import across, calls, data, replays, replays_in_parts

NEW_SIZES = range(2, 14)


@replays_in_parts
def rate_of_adamw_under_a_schedule(jit):
    model = nn.Linear(4, 3)
    optimiser = torch.optim.AdamW(model.parameters(), lr=0.01)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimiser, lambda step: 0.9**step)
    fast = jit(optimiser.step)

    def train():
        optimiser.zero_grad()
        model(data()).square().mean().backward()
        fast()
        schedule.step()
        return model.weight

    yield from calls(train, 12)


@replays
def output_of_a_fast_tokenizer_as_one_argument(jit):
    words = Tokenizer(models.WordLevel({f"w{index}": index for index in range(64)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer, table = PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0"), nn.Embedding(64, 4)
    fast = jit(lambda batch: table(batch["input_ids"]).mean(1))
    yield from across(lambda n: fast(tokenizer([f"w3 w{n} " * n], return_tensors="pt")), NEW_SIZES)


@replays
def batch_norm_that_counts_its_batches(jit):
    fast = jit(nn.BatchNorm1d(4, momentum=None))
    yield from across(lambda shift: (fast(data(5, 4) + shift), fast.running_mean), range(12))


@replays
def sizes_through_einops(jit):
    fast = jit(lambda x: einops.rearrange(x, "b t (h d) -> b h t d", h=2).softmax(-1))
    yield from across(lambda n: fast(data(2, n, 8)), NEW_SIZES)


@replays
def float_in_a_tuple_of_the_state(jit):
    group = {}
    fast = jit(lambda x: x * group["betas"][0])

    def call(step):
        group["betas"] = (0.9 - step / 100, 0.999)
        return fast(data())

    yield from across(call, range(12))


@replays
def jitted_block_inside_a_checkpoint(jit):
    model = nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.GELU(), nn.Dropout(0.2), nn.Linear(8, 4))
    fast = jit(model)

    def gradient(n):
        model.zero_grad()
        checkpoint(fast, data(n, 4), use_reentrant=False).sum().backward()
        return model[0].weight.grad

    yield from across(gradient, NEW_SIZES)


@replays
def batch_that_carries_a_file_name(jit):
    fast = jit(lambda batch: batch["x"] + 1)
    yield from across(lambda n: fast({"x": data() + n, "file": f"{n}.png"}), range(10))


@replays
def strides_that_vary_at_a_fixed_shape(jit):
    fast = jit(lambda head, rest: head.sum() + rest.sum())

    def call(n):
        x = data(1, 3 + n, 16)
        return fast(x[:, :3], x[:, 3:])

    yield from across(call, NEW_SIZES)


@replays
def subclass_with_its_own_torch_function(jit):
    class Doubling(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            out = super().__torch_function__(func, types, args, kwargs or {})
            return out * 2 if func is torch.sin else out

    fast = jit(lambda x: torch.sin(x) + 1)
    yield from across(lambda n: fast(data(n).as_subclass(Doubling)), NEW_SIZES)


@replays
def length_and_numbers_converted(jit):
    fast = jit(lambda x: x * len(x) + int(x.shape[0]) + float(x.sum()))
    yield from across(lambda n: fast(data(n)), NEW_SIZES)


@replays
def power_of_a_flag(jit):
    fast = jit(lambda x, flag, exponent: (x + 1, type(flag**exponent) is int))
    yield from across(lambda exponent: fast(data(), True, exponent), (-1, -2, -3, 2, 3, 4, 5, 6))
