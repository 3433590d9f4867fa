"""JSON nested deeper than the standard parser, which recurses, can read."""

from __future__ import annotations

import json
import re
from typing import Any

from tracer.pytree.limits import MAX_DEPTH, TreeLimitError

_MAX_NESTING = 2 * MAX_DEPTH + 16  # An object and a list for each level of a tree.
_SPACE = re.compile(r"[ \t\n\r]*")
_CLOSING: dict[type, str] = {list: "]", dict: "}"}


def loads(text: str | bytes) -> Any:
    """`json.loads`, for a text as deep as a tree may be."""
    try:
        return json.loads(text)
    except RecursionError:
        return _Parser(text if isinstance(text, str) else text.decode(json.detect_encoding(text))).parse()


class _Parser:
    """Keeps the open lists and objects on a stack, and leaves everything else to the standard decoder."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.at = 0
        self.decoder = json.JSONDecoder()

    def parse(self) -> Any:
        document: list[Any] = []
        enclosing: list[Any] = [document]
        while True:
            value = self.read_into(enclosing[-1])
            if type(value) in _CLOSING and not self.take(_CLOSING[type(value)]):
                enclosing.append(value)
                if len(enclosing) > _MAX_NESTING:
                    raise TreeLimitError(f"The text is nested past the depth limit of {MAX_DEPTH:,}.")
                continue
            while len(enclosing) > 1 and not self.take(","):
                self.expect(_CLOSING[type(enclosing.pop())])
            if len(enclosing) == 1:
                if self.peek():
                    raise json.JSONDecodeError("Extra data", self.text, self.at)
                return document[0]

    def read_into(self, container: Any) -> Any:
        """Add the next member to `container`. A list or object is added empty."""
        if type(container) is list:
            container.append(value := self.start_value())
            return value
        if self.peek() != '"':
            raise json.JSONDecodeError("Expecting a property name", self.text, self.at)
        name = self.start_value()
        self.expect(":")
        container[name] = value = self.start_value()
        return value

    def start_value(self) -> Any:
        if self.take("["):
            return []
        if self.take("{"):
            return {}
        value, self.at = self.decoder.raw_decode(self.text, self.at)
        return value

    def peek(self) -> str:
        self.at = _SPACE.match(self.text, self.at).end()  # type: ignore[union-attr]
        return self.text[self.at : self.at + 1]

    def take(self, character: str) -> bool:
        found = self.peek() == character
        self.at += found
        return found

    def expect(self, character: str) -> None:
        if not self.take(character):
            raise json.JSONDecodeError(f"Expecting {character!r}", self.text, self.at)
