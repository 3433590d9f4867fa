"""Every view as HTML and in a terminal."""

import io
import re
import subprocess
import sys
from html.parser import HTMLParser

import pytest
import torch
from torch import nn

import tracer
from tests.replay import warm
from tests.views.kit import Block, Stack, trace_of

HOSTILE = "</pre><script>alert(1)</script>&amp;[bold]\x1b[2J"
VIEWS = ("trace", "fold", "guards", "diff", "profile", "explanation", "values", "comparison")
X = torch.ones(2, 8)


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.open, self.text = set(), set(), [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)
        self.open += [tag] * (tag != "meta")

    def handle_endtag(self, tag):
        assert self.open.pop() == tag
        self.text += "\n" * (tag in ("pre", "summary"))

    def handle_data(self, data):
        self.text += data * (not {"style", "small", "svg"}.intersection(self.open))


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture(scope="module")
def views():
    """Each with the hostile text in it, as the name of a module and as a key."""
    model = nn.ModuleDict({HOSTILE: Block()})
    fast = tracer.jit(lambda batch: {HOSTILE: model[HOSTILE](batch[HOSTILE])[: batch["rows"][0]]}, backend="python")
    for batch in ({HOSTILE: X[None], "rows": [1]}, {HOSTILE: X, "rows": [1]}):
        warm(fast, batch)
    old, new = tracer.traces(fast)
    found = new, new.fold(), new.list_guards(), old.diff(new), new.profile(batch), tracer.explain(fast)
    found += new.values(batch), new.values(batch).compare(new.values({**batch, HOSTILE: X + 1}))
    return dict(zip(VIEWS, found, strict=True))


@pytest.fixture(params=VIEWS)
def view(request, views, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    for name in ("NO_COLOR", "FORCE_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(name, raising=False)
    return views[request.param]


def test_html_holds_the_text_and_nothing_active(view):
    page = Page(view._repr_html_())
    assert not page.open
    assert page.tags <= {
        "style",
        "div",
        "pre",
        "span",
        "details",
        "summary",
        "small",
        "svg",
        "path",
        "rect",
        "text",
        "title",
    }
    assert not [name for name in page.attributes if re.match("on|href|src|style", name)]
    assert "<script>alert(1)</script>&amp;" in page.text
    shown = iter(line.strip() for line in page.text.splitlines())
    assert all(line.strip() in shown for line in str(view).splitlines() if line)


def test_a_page_needs_no_network_and_follows_the_theme(view):
    text = view.to_html()
    assert not Page(text).open
    assert 'name="color-scheme" content="light dark"' in text
    assert not re.search(r"https?:|url\(|@import|<script", text)


def test_modules_fold_and_repeats_start_closed():
    sections = re.findall(r"<details( open)?><summary><span[^>]*># ([\w.]+)", trace_of(Stack(3), X)._repr_html_())
    assert sections[:4] == [(" open", "layers"), (" open", "layers.0"), ("", "layers.1"), ("", "layers.2")]


def test_a_terminal_gets_colour_and_the_same_text(view):
    view.show(terminal := Terminal())
    plain, colours = re.subn(r"\x1b\[[\d;]*m", "", terminal.getvalue())
    assert colours
    assert "\x1b" not in plain
    assert plain.rstrip() == str(view).rstrip()


def test_pipes_and_no_color_get_plain_text(view, monkeypatch):
    view.show(pipe := io.StringIO())
    monkeypatch.setenv("NO_COLOR", "1")
    view.show(terminal := Terminal())
    assert pipe.getvalue() == terminal.getvalue() == str(view).rstrip() + "\n"


def test_an_explanation_counts_repeats_and_gives_the_place():
    fast = tracer.jit(lambda x: print(end="") or x)
    for _ in range(5):
        fast(X)
    counts, heading, *_ = str(tracer.explain(fast)).splitlines()
    assert counts == "5 calls: 0 hits, 0 traces, 5 eager"
    assert re.search(r"eagerly at .*test_display.py:\d+ \(5 times\)", heading)


def test_using_the_jit_imports_no_views():
    program = (
        "import sys, torch; before = set(sys.modules); import tracer; f = tracer.jit(torch.sin)\n"
        "for _ in range(3): f(torch.ones(1))\n"
        "str(tracer.last_trace(f)); print(*(set(sys.modules) - before))"
    )
    imported = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert {name for name in imported if re.match(r"rich|pygments|tracer\.(cli|views\.)", name)} == {
        f"tracer.views.{name}" for name in ("listing", "rows", "trace")
    }


def test_an_explanation_names_a_notebooks_cell(tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    cell = "import tracer\nfast = tracer.jit(lambda: print())\nfast()\nprint(tracer.explain(fast))"
    program = f"import IPython; IPython.InteractiveShell.instance().run_cell({cell!r}, store_history=True)"
    assert "eagerly at Cell In[1]:2" in subprocess.check_output([sys.executable, "-c", program], text=True)
