"""Control flow that depends on the values, sizes and layouts of tensors."""

import torch
from torch import nn

from tests.cases.kit import attempt, data, mlp, replays, sweep


@replays
def if_on_a_tensor(jit):
    fast = jit(lambda x: x.sin() if x.sum() > 0 else (x.cos(), "negative"))
    yield from sweep(lambda shift: fast(data() + shift), 10, -10)


@replays
def predicates_that_return_python_bools(jit):
    fast = jit(lambda x, y: x + torch.equal(x, y) + 2 * torch.allclose(x, y, atol=0.1) + 4 * (0 in y))
    x = torch.arange(1.0, 5.0)
    yield from sweep(lambda shift: fast(x, x + shift), 0, 0.01, 1, -1)


@replays
def tensor_as_a_size_or_python_index(jit):
    fast = jit(lambda x, n: (x[:n] * (2, 3, 5, 7)[n], torch.arange(n), torch.ones(n, 2), x.narrow(0, n, 2)))
    yield from sweep(lambda n: fast(data(6), torch.tensor(n)), 2, 3, 0)


@replays
def tolist_as_split_sizes(jit):
    fast = jit(lambda x, sizes: [part.sum(0) for part in x.split(sizes.tolist())])
    yield from sweep(lambda sizes: fast(data(6, 2), torch.tensor(sizes)), [2, 4], [5, 1], [1, 2, 3])


@replays
def nonzero_size_read_in_python(jit):
    def average(x, mask):
        rows = mask.nonzero()[:, 0]
        return x[rows].sum() / max(len(rows), 1), rows.shape

    fast = jit(average)
    yield from sweep(lambda count: fast(data(6), torch.arange(6) < count), 2, 4, 0)


@replays
def masked_size_passed_on(jit):
    def pick(x, mask):
        kept = x[mask].exp()
        return kept.mean(), kept.view(-1, 1) * torch.ones(kept.shape[0]), [value + 1 for value in kept]

    fast = jit(pick)
    yield from sweep(lambda count: fast(data(6), torch.arange(6) < count), 2, 4, 1, 0)


@replays
def expert_routing(jit):
    experts = nn.ModuleList(nn.Linear(4, 4) for _ in range(3))

    def route(x, choice):
        out = torch.zeros_like(x)
        for index, expert in enumerate(experts):
            (rows,) = torch.where(choice == index)
            if rows.numel():
                out.index_add_(0, rows, expert(x[rows]))
        return out

    fast = jit(route)
    yield from sweep(lambda choice: fast(data(4, 4), torch.tensor(choice)), [0, 0, 1, 1], [1, 0, 1, 0], [2, 2, 2, 0])


def packed_sequences(jit):
    class Encoder(nn.GRU):
        def forward(self, x, lengths):
            out, _ = super().forward(nn.utils.rnn.pack_padded_sequence(x, lengths))
            return nn.utils.rnn.pad_packed_sequence(out)[0]

    fast = jit(Encoder(4, 3))
    yield from sweep(lambda lengths: fast(data(5, 2, 4), torch.tensor(lengths)), [3, 2], [5, 1])


def except_around_an_op_that_stops_failing(jit):
    def lookup(x, index):
        try:
            return x.index_select(0, index)
        except IndexError:
            return -x[:1]

    fast = jit(lookup)
    yield from sweep(lambda row: fast(data(), torch.tensor([row])), 7, 1)


def except_around_a_shape_mismatch(jit):
    def product(a, b):
        try:
            return a @ b
        except RuntimeError:
            return a @ b.T

    fast = jit(product)
    yield from sweep(lambda shape: fast(data(), data(*shape)), (4, 3), (3, 4))


def error_from_an_op_whose_result_is_unused(jit):
    def checked(x, index):
        x.index_select(0, index)
        return x + 1

    fast = jit(checked)
    yield from sweep(lambda row: attempt(fast, data(), torch.tensor([row])), 1, 7)


def error_for_a_wrong_input_shape(jit):
    fast = jit(mlp())
    yield from sweep(lambda width: attempt(fast, data(2, width)), 4, 5)


@replays
def many_batch_and_sequence_sizes(jit):
    def attend(x):
        batch, length, _ = x.shape
        scores = (x @ x.mT / length**0.5).masked_fill(torch.ones(length, length).triu(1).bool(), -torch.inf)
        return (scores.softmax(-1) @ x).reshape(batch * length, -1)

    fast = jit(attend)
    yield from sweep(lambda size: fast(data(*size, 4)), *[(batch, n) for batch in (2, 4, 1) for n in (2, 4, 7, 1)])


@replays
def sizes_zero_and_one(jit):
    fast = jit(lambda x: (x.squeeze() * 2, x.sum(0), x.mean(), x + torch.ones(1, 4)))
    yield from sweep(lambda shape: fast(data(*shape)), (3, 4), (1, 4), (0, 4), (1, 1), (3, 1))


@replays
def len_and_iteration(jit):
    fast = jit(lambda x: sum(row * index for index, row in enumerate(x)) / len(x))
    yield from sweep(lambda rows: fast(data(rows, 4)), 3, 5, 2)


@replays
def reshape_copies_or_aliases_by_layout(jit):
    fast = jit(lambda x: x.reshape(-1).add_(1) * 2)

    def call(layout):
        x = layout(data(4, 4))
        return fast(x), x

    yield from sweep(call, lambda x: x, torch.t, lambda x: x[:1].expand(4, 4))


@replays
def strides_and_storage_offset(jit):
    fast = jit(lambda x: (x.as_strided((2,), (1,)) * 2, x.stride(), x.storage_offset(), x.is_contiguous()))
    yield from sweep(lambda part: fast(data(12)[part]), slice(0, 4), slice(3, 7), slice(0, 8, 2))


@replays
def conjugate_and_sparse_inputs(jit):
    fast = jit(lambda x: x * 2)
    forms = lambda z: z, torch.conj, torch.Tensor.to_sparse
    yield from sweep(lambda form: fast(form(torch.complex(data(), data() + 1))), *forms)
