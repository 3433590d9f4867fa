"""What torch.nn offers: hooks of every kind, parametrizations, conversions and the stock layers."""

import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune
from torch.utils.checkpoint import checkpoint

from tests.cases.kit import calls, data, mlp, phases, replays, sweep, tiny_llama, tokens, vary, with_grads


def while_hooked(call, register, eager=False):
    """Warm `call()` before, while and after a hook is registered."""
    yield from calls(call)
    with register():
        yield from calls(call, eager=eager)
    yield from calls(call)


def gradients(fast, model):
    return lambda: with_grads(fast, data(grad=True), of=model.parameters())


@replays
def train_and_eval_of_one_submodule(jit):
    model = mlp(nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(0.5)))
    fast = jit(model)
    yield from phases(lambda: (fast(data(6, 4)), dict(model.named_buffers())), model[1][1].eval, fast.eval, model.train)


@replays
def batch_norm_with_a_cumulative_average(jit):
    norm = nn.BatchNorm1d(4, momentum=None).eval()
    fast = jit(norm)
    # In training, three calls may go on learning that the count of batches varies.
    yield from phases(lambda: (fast(data(6, 4)), dict(norm.named_buffers())), norm.train, norm.eval, eager=[1])


@replays
def model_converted_to_other_dtypes(jit):
    model = mlp()
    fast = jit(model)
    yield from phases(lambda: fast(data(dtype=model[0].weight.dtype)), model.double, fast.bfloat16, model.float)


@replays
def convolution_moved_to_channels_last(jit):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU()).requires_grad_(False)
    fast = jit(model)

    def call():
        out = fast(data(2, 3, 5, 5))
        return out, out.stride()

    yield from phases(call, lambda: model.to(memory_format=torch.channels_last))


@replays
def weights_edited_under_no_grad_inference(jit):
    model = nn.Sequential(nn.Linear(256, 256), nn.GELU(), nn.Linear(256, 4))
    fast, weight = torch.no_grad()(jit(model)), model[0].weight
    edits = lambda: weight.data.mul_(0.5), lambda: weight.detach().numpy().fill(0.01), model[0].bias.data.zero_
    yield from phases(lambda: fast(data(32, 256)), *edits)


@replays
def pre_hook_that_edits_keywords(jit):
    class Scale(nn.Module):
        def forward(self, x, scale=1):
            return x * scale

    layer = Scale()
    fast = jit(layer)
    yield from while_hooked(
        lambda: fast(data(), scale=2),
        lambda: layer.register_forward_pre_hook(lambda _, args, kwargs: (args, {"scale": 5}), with_kwargs=True),
    )


@replays
def hooks_in_a_new_order(jit):
    model = mlp()
    model[1].register_forward_hook(lambda module, args, out: out + 1)
    fast = jit(model)
    yield from while_hooked(
        lambda: fast(data()), lambda: model[1].register_forward_hook(lambda module, args, out: out * 3, prepend=True)
    )


@replays
def hook_registered_on_the_wrapper(jit):
    fast = jit(mlp())
    yield from while_hooked(lambda: fast(data()), lambda: fast.register_forward_hook(lambda module, args, out: out + 1))


@replays
def hook_that_removes_itself(jit):
    model = mlp()
    fast = jit(model)

    def arm():
        def once(module, args, out):
            handle.remove()
            return out + 1

        handle = model[0].register_forward_hook(once)

    yield from phases(lambda: fast(data()), arm, arm)


@replays
def pre_hook_on_all_modules(jit):
    fast = jit(mlp())

    def doubled(module, args):
        return args[0] * 2 if type(module) is nn.Linear else None

    yield from while_hooked(lambda: fast(data()), lambda: nn.modules.module.register_module_forward_pre_hook(doubled))


@replays
def full_backward_hook(jit):
    model = mlp()
    yield from while_hooked(
        gradients(jit(model), model),
        lambda: model[1].register_full_backward_hook(lambda _, into, out: (into[0] * 3,)),
        eager=True,
    )


@replays
def full_backward_pre_hook(jit):
    model = mlp()
    yield from while_hooked(
        gradients(jit(model), model),
        lambda: model[2].register_full_backward_pre_hook(lambda _, out: (-out[0],)),
        eager=True,
    )


@replays
def hook_on_a_parameter(jit):
    model = mlp()
    yield from while_hooked(gradients(jit(model), model), lambda: model[0].weight.register_hook(torch.sign))


@replays
def optimizer_step_in_a_post_accumulate_hook(jit):
    model = mlp()
    fast, weight = jit(model), model[0].weight

    def descend(parameter):
        parameter.data.sub_(parameter.grad, alpha=0.1)
        parameter.grad = None

    def call():
        fast(data()).sum().backward()
        return weight, weight.grad

    yield from while_hooked(call, lambda: weight.register_post_accumulate_grad_hook(descend))


def saved_tensor_hooks_inside_and_outside(jit):
    def rounding():
        return torch.autograd.graph.saved_tensors_hooks(torch.round, lambda saved: saved)

    def inside(x):
        with rounding():
            return x.sin()

    fast, plain = jit(inside), jit(lambda x: x.sin())
    yield from calls(lambda: (with_grads(fast, data(grad=True)), with_grads(plain, data(grad=True))))
    with rounding():
        yield from calls(lambda: with_grads(plain, data(grad=True)))


@replays
def parametrization_added_and_removed(jit):
    class Symmetric(nn.Module):
        def forward(self, weight):
            return weight + weight.T

    model = mlp()
    yield from phases(
        gradients(jit(model), model),
        lambda: parametrize.register_parametrization(model[0], "weight", Symmetric()),
        lambda: parametrize.remove_parametrizations(model[0], "weight"),
    )


@replays
def weight_norm_and_spectral_norm(jit):
    model = mlp()
    parametrizations.weight_norm(model[0])
    parametrizations.spectral_norm(model[2])
    call = gradients(jit(model), model)
    yield from phases(lambda: (call(), dict(model.named_buffers())), model.eval, model.train)


@replays
def pruning_applied_twice(jit):
    model = mlp()
    call = gradients(jit(model), model)

    def halve():
        prune.l1_unstructured(model[0], "weight", 0.5)

    yield from phases(call, halve, halve, lambda: prune.remove(model[0], "weight"))


@replays
def lazy_module_materialised_by_the_first_call(jit):
    model = nn.Sequential(nn.LazyLinear(3), nn.Tanh())
    fast = jit(model)
    yield from sweep(lambda shift: (fast(data() + shift), fast(data()), type(model[0])), 0, 1)


@replays
def module_dict_and_parameter_list_edited(jit):
    class Heads(nn.Module):
        def __init__(self):
            super().__init__()
            self.heads, self.shifts = nn.ModuleDict({"a": nn.Linear(4, 2)}), nn.ParameterList([data(2)])

        def forward(self, x):
            return {name: head(x) + sum(self.shifts) for name, head in self.heads.items()}

    model = Heads()
    fast = jit(model)
    changes = lambda: model.heads.update({"b": nn.Linear(4, 2)}), lambda: model.shifts.append(data(2))
    yield from phases(lambda: fast(data()), *changes, lambda: model.heads.pop("a"))


@replays
def functional_call_with_other_weights(jit):
    model = mlp()
    fast = jit(lambda weights, x: torch.func.functional_call(model, weights, (x,)))
    yield from sweep(lambda name: (fast({name: data(4, 4)}, data()), model(data())), "0.weight", "2.weight")


@replays
def embedding_that_renormalises_its_weight(jit):
    table = nn.Embedding(32, 4, max_norm=1.0)
    fast = jit(table)
    yield from sweep(lambda shift: (fast((tokens(2, 3) + shift) % 32), table.weight), 0, 1)


@replays
def transformer_encoder_on_and_off_its_fast_path(jit):
    # The fused path gives zeros at padded positions and the plain one does not, so taking the wrong one shows.
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2)
    fast, padding = jit(model), torch.arange(5) >= torch.tensor([[5], [3]])

    def call():
        return fast(data(2, 5, 8), src_key_padding_mask=padding)

    yield from phases(call, model.eval)
    with torch.no_grad():
        yield from calls(call)


@replays
def multihead_attention_with_and_without_weights(jit):
    fast = torch.no_grad()(jit(nn.MultiheadAttention(8, 2, batch_first=True).eval()))

    def call(need_weights):
        x = data(2, 5, 8)
        return fast(x, x, x, need_weights=need_weights)

    yield from sweep(call, True, False)


@replays
def lstm_that_carries_its_state(jit):
    fast, state = torch.no_grad()(jit(nn.LSTM(4, 3, num_layers=2))), None
    for _ in range(6):
        out, state = fast(data(5, 2, 4), state)
        yield out, state


@replays
def checkpointing_without_reentry(jit):
    model = mlp(nn.Dropout(0.5))
    fast = jit(lambda x: checkpoint(model, x * 2, use_reentrant=False) + 1)
    yield from vary(gradients(fast, model), model[1], "p", 0.25)


@replays
def checkpointing_with_reentry(jit):
    model = mlp(nn.Dropout(0.5))
    fast = jit(lambda x: checkpoint(model, x * 2, use_reentrant=True) + 1)

    def call():
        x = data(grad=True)
        fast(x).square().sum().backward()
        return x.grad, [parameter.grad for parameter in model.parameters()]

    yield from vary(call, model[1], "p", 0.25)


@replays
def jitted_module_inside_a_checkpoint(jit):
    model = mlp(nn.Dropout(0.5))
    fast = jit(model)
    yield from vary(gradients(lambda x: checkpoint(fast, x, use_reentrant=False), model), model[1], "p", 0.25)


@replays
def gradient_checkpointing_of_a_language_model(jit):
    model = tiny_llama().train()
    fast = jit(model)

    def call():
        ids = tokens(2, 5)
        return with_grads(lambda: fast(ids, labels=ids, use_cache=False).loss, of=model.parameters())

    yield from phases(call, model.gradient_checkpointing_enable, model.lm_head.weight.data.neg_)


def whole_training_step_inside(jit):
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)

    def step(x):
        optimizer.zero_grad()
        loss = model(x).square().mean()
        loss.backward()
        optimizer.step()
        return loss.detach()

    fast = jit(step)
    yield from calls(lambda: (fast(data()), model[0].weight, model[0].weight.grad), 6)


@replays
def gradient_of_a_parameter_read_inside(jit):
    weight = nn.Parameter(data(4))
    fast = jit(lambda x: x if weight.grad is None else x * weight.grad)
    yield from vary(lambda: fast(data()), weight, "grad", data(4), data(4) + 1)


@replays
def custom_function_with_saved_and_dirty_tensors(jit):
    class Gate(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            opened = x > 0
            ctx.mark_dirty(x.mul_(opened))
            ctx.mark_non_differentiable(opened)
            ctx.save_for_backward(opened)
            return x, opened

        @staticmethod
        def backward(ctx, grad, _):
            return grad * ctx.saved_tensors[0] * 7

    fast = jit(lambda x: sum(Gate.apply(x * 2)))
    yield from sweep(lambda shift: with_grads(fast, data(grad=True) + shift), 0, 1)


def scripted_module_inside(jit):
    scripted = getattr(torch.jit, "script", lambda module: module)(mlp())  # Newer torch has no TorchScript.
    fast = jit(lambda x: scripted(x * 2) + 1)
    yield from sweep(lambda shift: fast(data() + shift), 0, 1)


def custom_operator_that_writes(jit):
    @torch.library.custom_op("cases::bump", mutates_args=["total"])
    def bump(total: torch.Tensor, x: torch.Tensor) -> None:
        total.numpy()[...] += x.numpy().sum()

    def layer(total, x):
        bump(total, x)
        return x * 2 if total > 0 else x

    fast, total = jit(layer), torch.zeros(())
    yield from sweep(lambda shift: (fast(total, data() + shift), total), 5, -10)
