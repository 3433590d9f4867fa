"""Keeps images channels-last from one convolution to the next, so that no kernel converts them on the way.

An image is in that layout until a call needs it that might tell; there it is copied into the layout it has in eager.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from tracer import torch_private
from tracer.backends.contest import Kernel
from tracer.backends.dataflow import Dataflow, is_fixed, needs_grad
from tracer.backends.kernels.convolution import Convolution, fastest_convolution, layout_of
from tracer.trace import Trace, operators
from tracer.trace.ir import Call, Step, TensorInfo, Value, calls_in, substitute

# Their results are laid out as their arguments are.
_KEEP_LAYOUT = (
    *("adaptive_avg_pool2d", "avg_pool2d", "batch_norm", "max_pool2d", "add", "mul"),
    *("gelu", "hardsigmoid", "hardswish", "hardtanh", "leaky_relu", "relu", "relu6", "sigmoid", "silu", "tanh"),
)
_CONVOLUTIONS_PER_COPY = 1.5  # With fewer, the copies cost more than the layout saves.
_GEOMETRY = (("stride", 1), ("padding", 0), ("dilation", 1))


class _Image(NamedTuple):
    value: Value  # The channels-last stand-in for a recorded value.
    layout: Value | torch.memory_format  # Of the recorded value.


def _tuned_call(convolution: Convolution, *tensors: Any) -> Call:
    return Call(fastest_convolution(convolution, torch.get_num_threads()), (*tensors, None, None))


def use_channels_last(trace: Trace, convolve: Callable[..., Call] = _tuned_call) -> Trace:
    """`convolve` makes the call for a `Convolution` of an image, a weight and a bias."""
    if not any(call.target is F.conv2d for call in calls_in(trace.steps)):
        return trace
    if not torch_private.onednn_computes(torch.float32):
        return trace
    rewriter = _Rewriter(Dataflow(trace), convolve)
    for step in trace.steps:
        rewriter.add(step)
    rewriter.restore(trace.outputs())
    if rewriter.convolutions < _CONVOLUTIONS_PER_COPY * rewriter.copies:
        return trace
    return trace.rewritten("use_channels_last", rewriter.steps)


class _Rewriter:
    def __init__(self, flow: Dataflow, convolve: Callable[..., Call]) -> None:
        self.flow, self._convolve = flow, convolve
        self.steps: list[Step] = []
        self.convolutions = self.copies = 0
        self._last_kernel: Kernel | None = None
        self._images: dict[Value, _Image] = {}
        self._layouts: dict[Value, Value | torch.memory_format] = {}  # Of the images that were restored.

    def add(self, step: Step) -> None:
        if type(step) is Call and self._add_on_stand_ins(step):
            return
        if type(step) is Call and operators.name_of(step) in ("shape", "size") and step.args[0] in self._images:
            step = substitute(step, {step.args[0]: self._images[step.args[0]].value})
        self.restore(step.inputs())
        self.steps.append(step)

    def restore(self, values: list[Value]) -> None:
        """From here on these values have eager's layout. Their stand-ins would miss a write, so they go."""
        for value in values:
            if image := self._images.pop(value, None):
                maker = self.flow.maker[value]
                options = {"memory_format": image.layout}
                self.steps.append(Call(torch.Tensor.clone, (image.value,), options, value, maker.site, maker.contexts))
                self._layouts[value] = image.layout
                self.copies += value.tensor is not None and value.tensor.shape[2:] != (1, 1)

    def _add_on_stand_ins(self, call: Call) -> bool:
        if not self.flow.is_plain(call) or needs_grad(call) or not call.args:
            return False
        made = _info(call.outputs()[0])
        is_image = made.dtype is torch.float32 and len(made.shape) == 4 and made.shape[1] > 1
        return is_image and (self._convolution(call) or self._fuse(call) or self._keep_layout(call))

    def _convolution(self, call: Call) -> bool:
        convolution = _describe(call)
        if not convolution or _info(call.args[0]).shape[2:] == (1, 1):
            return False
        x, weight = call.args[:2]
        image = self._images.get(x) or self._convert(x, call)
        layout = image.layout
        if layout_of(*_info(weight)[1:3]) is torch.channels_last:
            layout = torch.channels_last
        new = self._convolve(convolution, image.value, weight, operators.argument(call.args, call.kwargs, 2, "bias"))
        self._last_kernel = new.target if operators.is_kernel(new) else None
        self._emit(dataclasses.replace(new, site=call.site, contexts=call.contexts), call, layout)
        self.convolutions += 1
        return True

    def _convert(self, x: Value, reader: Call) -> _Image:
        layout: Value | torch.memory_format = layout_of(*_info(x)[1:3])
        self.copies += layout is not torch.channels_last and _info(x).shape[1] > 4
        if x in self._layouts and not self.flow.is_written(x):
            layout = self._layouts[x]
        elif not is_fixed(x):
            layout = Value("layout")
            self.steps.append(Call(eager_layout, (x,), {}, layout, reader.site, reader.contexts))
        value, options = _stand_in(x), {"memory_format": torch.channels_last}
        self.steps.append(Call(torch.Tensor.contiguous, (x,), options, value, reader.site, reader.contexts))
        return _Image(value, layout)

    def _fuse(self, call: Call) -> bool:
        """Make a batch normalisation or a sum part of the convolution that was emitted last."""
        last, name = self.steps[-1] if self.steps else None, operators.name_of(call)
        if type(last) is not Call or last.target is not self._last_kernel:
            return False
        fed = [value for value in call.inputs() if value in self._images and self._images[value].value is last.result]
        if len(fed) != 1 or self.flow.only_reader(fed[0]) is not call:
            return False
        *operands, norm, residual = last.args
        if residual is not None or not (layout := self._common_layout(call)):
            return False
        if name in ("add", "add_") and len(call.args) == 2 and not call.kwargs:
            other = call.args[call.args[0] is fed[0]]
            if type(other) is not Value or other not in self._images or _info(other).shape != _info(fed[0]).shape:
                return False
            residual = self._images[other].value
        elif call.target is F.batch_norm and norm is None and not call.kwargs.get("training"):
            norm = (*call.args[1:3], *map(call.kwargs.get, ("weight", "bias", "eps")))
        else:
            return False
        self.steps.pop()
        self._emit(dataclasses.replace(last, args=(*operands, norm, residual)), call, layout)
        return True

    def _keep_layout(self, call: Call) -> bool:
        layout = self._common_layout(call)
        if layout:
            stand_ins = {value: self._images[value].value for value in call.inputs() if value in self._images}
            self._emit(substitute(call, stand_ins), call, layout)
        return bool(layout)

    def _common_layout(self, call: Call) -> Value | torch.memory_format | None:
        """The layout that eager gives the result, if `call` can run on stand-ins."""
        name, first = operators.name_of(call).removesuffix("_"), call.args[0]
        if name not in _KEEP_LAYOUT or type(first) is not Value or first not in self._images:
            return None
        if call not in self.flow.pure:  # It may write to an image that is not read again under its old name.
            is_last_read = self.flow.readers[first][-1] is call and first not in self.flow.outputs
            if call.writes != (first,) or "out" in call.kwargs or not is_last_read:
                return None
        operands = [first] if name == "batch_norm" else [value for value in call.inputs() if value.number is None]
        layouts = {self._images[value].layout if value in self._images else None for value in operands}
        # A single pixel says nothing of its layout, so eager would take that from another operand or forget it.
        has_pixels = all(_info(value).shape[2:] != (1, 1) for value in operands)
        return layouts.pop() if len(layouts) == 1 and has_pixels else None

    def _emit(self, step: Any, recorded: Call, layout: Value | torch.memory_format) -> None:
        (made,) = recorded.outputs()
        self._images[made] = _Image(_stand_in(made), layout)
        self.steps.append(dataclasses.replace(step, result=self._images[made].value))


@operators.kernel
def eager_layout(x: torch.Tensor) -> torch.memory_format:
    return layout_of(x.shape, x.stride())


def _info(value: Value) -> TensorInfo:
    assert value.tensor
    return value.tensor


def _stand_in(value: Value) -> Value:
    _, channels, height, width = _info(value).shape
    return Value(value.hint, _info(value)._replace(stride=(height * width * channels, 1, width * channels, channels)))


def _describe(call: Call) -> Convolution | None:
    if call.target is not F.conv2d or len(call.args) < 2 or not is_fixed(call.args[1]):
        return None
    groups, pairs = operators.argument(call.args, call.kwargs, 6, "groups", 1), []
    for position, (name, default) in enumerate(_GEOMETRY, 3):
        given = operators.argument(call.args, call.kwargs, position, name, default)
        pairs.append((given, given) if type(given) is int else given)
    if type(groups) is not int or not all(type(pair) in (tuple, list) for pair in pairs):
        return None
    if any([*map(type, pair)] != [int, int] for pair in pairs):
        return None
    stride, padding, dilation = ((down, across) for down, across in pairs)
    return Convolution(call.args[1].tensor.shape, stride, padding, dilation, groups)
