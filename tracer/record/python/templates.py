"""Template strings. A template only holds its parts, so they are read as any fields are."""

from __future__ import annotations

import itertools
from typing import Any

from tracer.python_versions import Interpolation, Template
from tracer.record.python import attributes, contents, polyfills
from tracer.record.python.handlers import handles, methods
from tracer.record.recorder import Recorder


@handles(Template)
def _new_template(recorder: Recorder, function: Any, *parts: Any) -> Any:
    return function(*map(recorder.symbols.pin, parts))  # It joins the texts that are next to each other.


@handles(Interpolation, takes=(1, 4), keywords=("expression", "conversion", "format_spec"))
def _new_interpolation(recorder: Recorder, function: Any, value: Any, *texts: Any, **named: Any) -> Any:
    contents.look_at(recorder, texts, named)
    return function(value, *texts, **named)


@handles(*methods(Template, "__iter__"), takes=1)
def _iterate(recorder: Recorder, function: Any, template: Any) -> Any:
    return itertools.chain(recorder.call(polyfills.template_parts, template))


@handles(*methods(Template, "__add__"), takes=2)
def _join(recorder: Recorder, function: Any, *operands: Any) -> Any:
    for template in operands:
        if type(template) is Template:
            recorder.heap.pin(attributes.load(recorder, template, "strings"))
            contents.read_whole(recorder, attributes.load(recorder, template, "interpolations"))
    return function(*operands)
