"""Which parts of a line get which colour.

Pygments' Python lexer takes ten times as long over a trace, and could not tell a shape from a module's heading.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import ClassVar, NamedTuple

from pygments.lexer import RegexLexer, bygroups, words
from pygments.token import Token

from tracer.views.rows import Language


class Paint(NamedTuple):
    name: str  # Of its CSS class.
    terminal: str  # One of the terminal's own colours, which suit its background.
    css: str


def _tint(colour: str) -> str:
    """Mixed with the colour of the page's text, it is dark on a light page and light on a dark one."""
    return f"color:color-mix(in srgb,{colour} 68%,currentColor)"


PAINTS = {
    Token.Keyword: Paint("k", "magenta", _tint("#c04ce0")),
    Token.Call: Paint("c", "blue", _tint("#2f81f7")),
    Token.Literal: Paint("l", "yellow", _tint("#d9730d")),
    Token.Shape: Paint("s", "cyan", _tint("#0aa5a5")),
    Token.Heading: Paint("h", "bold", "font-weight:bold"),
    Token.Section: Paint("m", "green", _tint("#2ea043")),
    Token.Faint: Paint("f", "dim", "opacity:.68"),
    Token.Added: Paint("a", "green", _tint("#2ea043")),
    Token.Removed: Paint("r", "red", _tint("#f8493f")),
}
_SHAPE = r"\b(?:bool|b?f\d\w*|[iuc]\d+)\[[^\]]*\]"
_KEYWORDS = ("check", "check_equal", "def", "del", "is", "not", "raise", "return", "with")
# All up to the next thing to paint, in one match: the time goes with the number of tokens.
_PLAIN = rf"""(?:[^\w#;'"]++|(?!(?:{"|".join(_KEYWORDS)}|None|True|False)\b)[^\W\d]\w*+(?!\())+"""


class _SourceLexer(RegexLexer):
    tokens: ClassVar = {
        "root": [
            (rf"^( *)(# {_SHAPE}.*)", bygroups(Token.Text, Token.Shape)),
            (r"^( *)(# .*)", bygroups(Token.Text, Token.Section)),
            (_PLAIN, Token.Text),
            (r"#.*", Token.Shape),
            (r"; del [\w, ]*\w", Token.Faint),
            (r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|\d[\d.]*(?:e[-+]?\d+)?|(?:None|True|False)\b""", Token.Literal),
            (words(_KEYWORDS, suffix=r"\b"), Token.Keyword),
            (r"\w+(?=\()", Token.Call),
            (r".", Token.Text),
        ]
    }


class _DiffLexer(RegexLexer):
    tokens: ClassVar = {
        "root": [
            (r"^(?:---|\+\+\+) [^ ].*", Token.Heading),
            (r"^@@.*", Token.Shape),
            (r"^\+.*", Token.Added),
            (r"^-.*", Token.Removed),
            (r".+", Token.Faint),
        ]
    }


class _ReportLexer(RegexLexer):
    """Headings at the margin, and below them findings of the form `path: was this, is that`."""

    tokens: ClassVar = {
        "root": [
            (r"^(\S.*?)( at .*:\d+)?( \(\d+ times\))?$", bygroups(Token.Heading, Token.Faint, Token.Literal)),
            (
                r"^( +.*?)(: was )(.*)(, is )(.*)",
                bygroups(Token.Call, Token.Text, Token.Removed, Token.Text, Token.Added),
            ),
            (r"^ +\S+(?=: )", Token.Call),
            (_SHAPE, Token.Shape),
            (r"\w+|.", Token.Text),
        ]
    }


class _TableLexer(RegexLexer):
    """Headings at the margin, and below them a name and its figures."""

    tokens: ClassVar = {
        "root": [
            (r"^\S.*", Token.Heading),
            (r"^ +\S+(?: \S+)*", Token.Call),
            (r"[\d.]+%|<- .*", Token.Literal),
            (r"[\d,]+ (?:NaN|inf)\b", Token.Removed),
            (_SHAPE, Token.Shape),
            (r"\S+|\s+", Token.Text),
        ]
    }


_LEXERS: dict[Language, RegexLexer] = {
    "source": _SourceLexer(),
    "diff": _DiffLexer(),
    "report": _ReportLexer(),
    "table": _TableLexer(),
}


def painted(line: str, language: Language) -> Iterator[tuple[Paint | None, str]]:
    """The parts of `line`, in order, each with its paint."""
    tokens = _LEXERS[language].get_tokens_unprocessed(line)
    for kind, run in itertools.groupby(tokens, lambda token: token[1]):
        yield PAINTS.get(kind), "".join([text for _, _, text in run])
