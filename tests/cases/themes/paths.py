"""Operators whose layout, dtype or history changes with a setting, a number or a size."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from tests.cases.kit import across, attempt, calls, data, phases, replays, sweep, with_grads


@replays
def attention_backend_decides_the_layout(jit):
    def attend(x):
        heads = x.transpose(1, 2)
        return F.scaled_dot_product_attention(heads, heads, heads).transpose(1, 2).is_contiguous(), x + 1

    fast = jit(attend)
    for backend in (SDPBackend.FLASH_ATTENTION, SDPBackend.MATH, SDPBackend.FLASH_ATTENTION):
        with sdpa_kernel(backend):
            yield from calls(lambda: fast(data(1, 6, 2, 32)))


@replays
def onednn_switch_decides_the_layout(jit):
    convolution = nn.Conv3d(4, 4, 3).to(memory_format=torch.channels_last_3d)
    fast = jit(lambda x: convolution(x).contiguous().view(2, -1))
    for enabled in (False, True):
        with torch.backends.mkldnn.flags(enabled=enabled, allow_tf32=None):
            yield from calls(lambda: fast(data(2, 4, 5, 5, 5)))
        convolution.bias.data.add_(1)


@replays
def dropout_rate_reaches_zero(jit):
    def shift(x, rate):
        return F.dropout(x[:, :2], rate).contiguous().add_(1), x

    fast = jit(shift)
    yield from across(lambda rate: fast(data(), rate), (0.5, 0.4, 0.3, 0.2))
    yield from sweep(lambda rate: fast(data(), rate), 0.0, 0.1)


@replays
def dropout_rate_of_attention_leaves_zero(jit):
    def attend(x, rate):
        heads = x.transpose(1, 2)
        return F.scaled_dot_product_attention(heads, heads, heads, dropout_p=rate).transpose(1, 2).contiguous()

    fast = jit(attend)
    yield from sweep(lambda rate: fast(data(2, 5, 2, 8), rate), 0.1, 0.0, 0.2)


@replays
def size_decides_the_dtype_under_autocast(jit):
    def pool(weights, x):
        with torch.autocast("cpu"):
            pooled = torch.einsum("bt,btd->bd", F.dropout(weights), x)
        return pooled.dtype, pooled.bfloat16()

    fast = jit(pool)
    yield from across(lambda length: fast(data(2, length), data(2, length, 4)), (3, 4, 5, 6))
    yield from calls(lambda: fast(data(2, 1), data(2, 1, 4)))


@replays
def blocks_of_autocast_each_cast_the_weight(jit):
    weight = nn.Parameter(torch.ones(2, 2))

    @torch.autocast("cpu")
    def cell(x):
        return F.linear(x, weight)

    fast = jit(lambda x, steps: torch.stack([cell(x) for _ in range(steps)]).float())
    yield from sweep(lambda steps: with_grads(fast, torch.ones(1, 2), steps, of=[weight]), 300, 2)


@replays
def strides_decide_whether_gradients_pass(jit):
    layer = nn.Linear(128, 128).requires_grad_(False)

    def loss(x):
        with torch.no_grad():
            same_or_copy = x.contiguous()
        return layer(same_or_copy) + x

    fast = jit(loss)
    yield from across(lambda rows: with_grads(fast, data(rows, 256)[:, :128].requires_grad_()), (2, 3, 4, 5))
    yield from calls(lambda: with_grads(fast, data(3, 128, grad=True)))


def argument_that_is_a_view_of_one_that_gains_gradients(jit):
    fast = jit(lambda x, other: (x.requires_grad_() * 2, other * 2))
    yield from calls(lambda: fast(data(4), data(2)))
    base = data(4)
    yield fast(base, base[:2])


@replays
def error_of_a_tensor_made_from_sizes_comes_before_a_write(jit):
    steps = torch.zeros(())

    def pad(x):
        padding = torch.zeros(8 - len(x))
        steps.add_(1)
        return torch.cat([x, padding + 1])

    fast = jit(pad)
    yield from across(lambda length: fast(data(length)), (2, 3, 4, 5, 6))
    yield attempt(fast, data(9)), steps


def hooks_on_saved_tensors_where_the_call_turns_gradients_on(jit):
    layer, saved = nn.Linear(4, 4), []

    def signed(x):
        with torch.enable_grad():
            y = layer(x).sin()
        return y if x.sum() > 0 else -y

    fast = jit(signed)
    with torch.no_grad():
        yield from sweep(lambda sign: fast(data().abs() * sign), 1, -1)
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(1) or tensor, lambda tensor: tensor):
            yield from sweep(lambda sign: (fast(data().abs() * sign), len(saved)), -1, 1)


@replays
def dimension_of_size_one_tells_the_memory_format(jit):
    convolution = nn.Conv2d(1, 4, 3).requires_grad_(False)

    def classify(images):
        normalised = (images.permute(0, 2, 3, 1) - 0.5) / 0.2
        return F.dropout(convolution(normalised.permute(0, 3, 1, 2)))

    fast = jit(classify)
    yield from calls(lambda: fast(data(32, 1, 28, 28)))


@replays
def custom_operator_whose_dtype_follows_the_values(jit):
    @torch.library.custom_op("cases::positive_places", mutates_args=())
    def positive_places(x: torch.Tensor) -> torch.Tensor:
        return torch.tensor([at for at, number in enumerate(x.tolist()) if number > 0])

    fast = jit(lambda x: x[positive_places(x).mul_(1).long()])
    yield from sweep(lambda sign: fast(data(3).abs() * sign), 1, -1)


def dropout_rate_in_a_tensor_reaches_zero(jit):
    rate = torch.tensor(0.5)

    def shift(x):
        F.dropout(x, rate).add_(1)
        return x * 2 if x.sum() > 3 else x

    fast = jit(shift)
    yield from phases(lambda: fast(torch.zeros(6)), rate.zero_)


@replays
def dtype_of_an_autocast_that_is_off(jit):
    class Narrow(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return x.to(torch.get_autocast_dtype("cpu"))

    def narrow(x, dtype):
        with torch.autocast("cpu", dtype=dtype), torch.autocast("cpu", enabled=False):
            return Narrow.apply(x)

    fast = jit(narrow)
    yield from sweep(lambda dtype: fast(data(), dtype), torch.float16, torch.bfloat16)


@replays
def number_in_place_of_a_flag(jit):
    def activate(x, in_place):
        hidden = x * 2
        return F.relu(hidden, inplace=in_place) + hidden

    fast = jit(activate)
    yield from sweep(lambda flag: fast(data(), flag), 0, 1)


@replays
def comparison_with_a_parameter_keeps_the_left_strides(jit):
    threshold = nn.Parameter(data(8, 6))
    fast = jit(lambda x: torch.rand_like(x.gt(threshold).float()).contiguous())
    yield from calls(lambda: fast(data(6, 8).t()))


@replays
def frozen_weight_that_a_write_gives_history(jit):
    table, prompt = nn.Embedding(512, 256).requires_grad_(False), nn.Parameter(data(4, 256))

    def scores(hidden):
        table.weight[:4] = prompt
        result = F.linear(hidden, table.weight).mean() + prompt.mean()
        table.weight.detach_()
        return result

    fast = jit(scores)
    yield from calls(lambda: with_grads(fast, data(64, 256), of=[prompt]))


def base_gains_history_after_a_view_or_copy(jit):
    layer, shift = nn.Linear(128, 128).requires_grad_(False), nn.Parameter(data(128))

    def skip(x):
        hidden = x * 2
        same_or_copy = hidden.contiguous()
        hidden += shift
        return layer(same_or_copy)

    fast = jit(skip)
    for x in (data(128, 2).t(), data(128, 3).t(), data(128, 4).t(), data(5, 128)):
        yield fast(x)


@replays
def one_block_of_autocast_casts_the_weight_once(jit):
    weight = nn.Parameter(torch.ones(2, 2))

    def total(x, steps):
        result = 0
        with torch.autocast("cpu"):
            for _ in range(steps):
                product = F.linear(x, weight)
                with torch.autocast("cpu", enabled=False):
                    result = result + product.float()
        return result

    fast = jit(total)
    yield from sweep(lambda steps: with_grads(fast, torch.ones(1, 2), steps, of=[weight]), 300, 2)


def part_that_ends_a_block_of_autocast(jit):
    class Step:
        average = torch.zeros(())

        def __enter__(self):
            self.block = torch.autocast("cpu", enabled=False)
            self.block.__enter__()

        def __exit__(self, *error):
            self.average = self.average * 0.9 + 1
            self.block.__exit__(*error)

    def train(x):
        print(end="")
        with step:
            return layer(x)

    layer, step, fast = nn.Linear(4, 4), Step(), jit(train)
    for _ in range(8):
        yield fast(data())
        with torch.autocast("cpu"):
            yield layer(data())
        layer.weight.data.mul_(2)


@replays
def broadcast_may_give_back_its_argument(jit):
    fast = jit(lambda x, y: (torch.broadcast_tensors(x, y)[0] is x, x + y))
    yield from sweep(lambda rows: fast(data(rows[0]), data(rows[1])), (1, 2), (1, 3), (3, 3), (1, 4))


@replays
def array_without_dimensions_as_a_size(jit):
    size = torch.tensor(3).numpy()
    fast = jit(lambda x: x * torch.ones(size).numel())
    yield from phases(lambda: fast(data()), lambda: size.fill(5))


@replays
def attention_by_einsum_under_autocast_with_dropout(jit):
    def attend(x):
        with torch.autocast("cpu"):
            weights = F.dropout(torch.einsum("bid,bjd->bij", x, x).softmax(-1))
            return torch.einsum("bij,bjd->bid", weights, x).to(x.dtype)

    fast = jit(attend)
    yield from across(lambda length: fast(data(2, length, 4)), (3, 4, 5, 6))
    yield from calls(lambda: fast(data(2, 1, 4)))


@replays
def einsum_under_autocast_that_sums_an_ellipsis_or_a_broadcast(jit):
    @jit
    def pool(weights, values):
        with torch.autocast("cpu"):
            results = torch.einsum("...a,...b->ab", weights, weights), torch.einsum("bl,bld->bd", weights, values)
        return [(result.dtype, result.bfloat16()) for result in results]

    sizes = (2, 3, 3), (3, 4, 4), (3, 5, 1), (1, 4, 4), (4, 1, 5)
    yield from sweep(lambda size: pool(data(*size[:2]), data(size[0], size[2], 4)), *sizes)


@replays
def einsum_under_autocast_over_one_row_or_none(jit):
    @jit
    def gram(x):
        with torch.autocast("cpu"):
            return torch.einsum("na,nb->ab", x[2:], x[2:]).float()

    yield from sweep(lambda rows: gram(data(rows, 4)), 5, 3, 2)


@replays
def contiguous_at_the_start_of_a_chain_that_repeats(jit):
    def block(x):
        return x.contiguous().sigmoid_().transpose(1, 2)

    @jit
    def twice(x):
        skip = block(x * 1)
        return block(skip).transpose(1, 2) + skip

    yield from sweep(lambda length: twice(data(2, length, 4)), 3, 1, 4)


def cast_to_a_dtype_that_is_in_doubt(jit):
    weight = data(4)

    @jit
    def mixed(x):
        with torch.autocast("cpu"):
            hidden = torch.inner(F.dropout(x, 0.1), x)
        return weight.type_as(hidden).sum(), weight * 2

    yield from sweep(lambda size: mixed(data(*size)), (2, 3), (1, 1), (3, 4))


@replays
def history_that_is_in_doubt_passes_through_a_write(jit):
    weight, head = nn.Parameter(data(128)), nn.Linear(128, 128).requires_grad_(False)

    @jit
    def integrate(x):
        rows = torch.zeros(2, 128)
        rows[0] = torch.trapezoid(F.dropout(x * weight, 0.1)[x[:, 0] > 0], dim=0)
        return head(rows)

    def call(kept):
        x = data(6, 128)
        x[:, 0] = torch.arange(6) < kept
        return with_grads(integrate, x, of=[weight])

    yield from sweep(call, 0, 3)


@replays
def cast_of_a_power_that_may_be_complex(jit):
    fast = jit(lambda x, base: (F.dropout(x, 0.1) * base**0.5).to(torch.float32))
    yield from sweep(lambda base: fast(data(), base), 1.0, 2.0, -1.0)


@replays
def weighted_count_of_nothing(jit):
    fast = jit(lambda ids, weights: torch.bincount(ids[ids > 0], weights[ids > 0], 4).float())
    yield from sweep(lambda sign: fast(torch.arange(4) * sign, data(4)), 1, -1)


@replays
def condition_number_of_an_empty_matrix(jit):
    weight = data(4, grad=True)
    fast = jit(lambda x: torch.linalg.cond((x * weight)[x[:, 0] > 0]).requires_grad)
    yield from sweep(lambda sign: fast(data(3, 4).abs() * sign), 1, -1)


@replays
def table_from_outside_a_block_is_sliced_inside_it(jit):
    @jit
    def fast(x):
        positions = torch.arange(2048.0)[:, None] @ torch.ones(1, 4)
        with torch.autocast("cpu"):
            return x + positions[-len(x) :] - 2040

    yield from sweep(lambda rows: fast(data(rows, 4)), 3, 5)
