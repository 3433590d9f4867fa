"""State that the function reads without being given it, changed between calls."""

import copy

import torch
from peft import LoraConfig, get_peft_model
from torch import nn

from tests.cases.kit import calls, data, mlp, phases, replays, sweep, tiny_llama, tokens, vary, with_grads


@replays
def global_number(jit):
    global SCALE
    SCALE = 2
    fast = jit(lambda x: x * SCALE)
    yield from vary(lambda: fast(data(dtype=torch.int32)), globals(), "SCALE", 3, 2.0)


@replays
def global_tensor_rebound_and_edited(jit):
    global BIAS
    BIAS = data()
    fast = jit(lambda x: x + BIAS)
    yield from vary(lambda: fast(data()), globals(), "BIAS", data() + 1, data(4))
    yield from phases(lambda: fast(data()), BIAS.neg_, BIAS.neg_)


@replays
def global_function_rebound(jit):
    global ACTIVATION
    ACTIVATION = torch.sin

    def layer(x):
        return ACTIVATION(x) + 1

    fast = jit(lambda x: layer(x) * 2)
    yield from vary(lambda: fast(data()), globals(), "ACTIVATION", lambda x: x + 1, lambda x: x - 1)


@replays
def closure_cell_of_a_called_function(jit):
    scale = 2

    def layer(x):
        return x * scale

    fast = jit(lambda x: layer(x) + 1)
    yield from vary(lambda: fast(data()), layer.__closure__[0], "cell_contents", 3, data())


@replays
def class_attribute_then_shadowed(jit):
    class Base(nn.Module):
        scale = 2

    class Layer(Base):
        def forward(self, x):
            return x * self.scale

    layer = Layer()
    fast = jit(layer)
    yield from vary(lambda: fast(data()), Base, "scale", 3)
    for owner in (Layer, layer):
        owner.scale = 4
        yield from phases(lambda: fast(data()), lambda owner=owner: delattr(owner, "scale"))


@replays
def forward_patched_on_an_instance(jit):
    model = mlp()
    fast = jit(model)
    yield from vary(lambda: fast(data()), model[1], "forward", torch.relu)


@replays
def module_attribute_edited_or_added(jit):
    class Layer(nn.LeakyReLU):
        def forward(self, x):
            return super().forward(x) + getattr(self, "shift", 0)

    model = mlp(Layer())
    fast = jit(model)
    yield from vary(lambda: fast(data()), model[1], "negative_slope", 0.5)
    yield from phases(lambda: fast(data()), lambda: setattr(model[1], "shift", 1), lambda: delattr(model[1], "shift"))


@replays
def model_config_edited(jit):
    model = tiny_llama()
    fast = jit(model)
    yield from vary(lambda: fast(tokens(1, 4), use_cache=False), model.config, "output_hidden_states", True)
    yield from vary(lambda: fast(tokens(1, 4), use_cache=False), model.config, "num_hidden_layers", 1)


@replays
def forward_hooks_added_and_removed(jit):
    model = mlp()
    fast = jit(model)
    yield from calls(lambda: fast(data()))
    with model[0].register_forward_hook(lambda module, args, out: out + 1):
        yield from calls(lambda: fast(data()))
    with model.register_forward_pre_hook(lambda module, args: args[0] * 2):
        yield from calls(lambda: fast(data()))
    yield from calls(lambda: fast(data()))


@replays
def hook_on_all_modules(jit):
    fast = jit(mlp())
    yield from calls(lambda: fast(data()))
    with nn.modules.module.register_module_forward_hook(lambda m, args, out: out + 1 if type(m) is nn.Tanh else None):
        yield from calls(lambda: fast(data()))
    yield from calls(lambda: fast(data()))


@replays
def load_state_dict(jit):
    model = mlp()
    fast, first = jit(model), copy.deepcopy(model.state_dict())
    yield from phases(
        lambda: fast(data()),
        lambda: model.load_state_dict(mlp().state_dict()),
        lambda: model.load_state_dict(mlp().state_dict(), assign=True),
        lambda: model.load_state_dict(first),
    )


@replays
def parameter_data_edited(jit):
    model = mlp()
    fast, weight = jit(model), model[2].weight
    yield from phases(lambda: fast(data()), weight.data.neg_, weight.data.neg_)
    yield from vary(lambda: fast(data()), weight, "data", data(4, 4))


@replays
def weights_tied_then_untied(jit):
    model = mlp()
    model[2].weight = model[0].weight
    fast, untied = jit(model), nn.Parameter(data(4, 4))
    yield from vary(lambda: with_grads(fast, data(), of=model.parameters()), model[2], "weight", untied)


@replays
def submodules_swapped_and_appended(jit):
    model = mlp()
    fast = jit(model)
    yield from vary(lambda: fast(data()), model, "1", nn.ReLU(), nn.Linear(4, 4))
    yield from phases(lambda: fast(data()), lambda: model.append(nn.Sigmoid()), lambda: model.pop(3))


@replays
def one_method_on_two_instances(jit):
    fast = jit(nn.LeakyReLU.forward)
    yield from sweep(lambda layer: fast(layer, data()), nn.LeakyReLU(0.1), nn.LeakyReLU(0.7))


@replays
def lora_adapters_off_switched_and_merged(jit):
    model = get_peft_model(mlp(), LoraConfig(r=2, target_modules=["0"], init_lora_weights=False)).eval()
    model.add_adapter("other", LoraConfig(r=2, target_modules=["0", "2"], init_lora_weights=False))
    fast = jit(model)
    yield from calls(lambda: fast(data()))
    with model.disable_adapter():
        yield from calls(lambda: fast(data()))
    changes = lambda: model.set_adapter("other"), model.merge_adapter, model.unmerge_adapter
    yield from phases(lambda: fast(data()), *changes, lambda: model.set_adapter("default"))
