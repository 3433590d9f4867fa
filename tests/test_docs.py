"""The examples in the README and the docs run and print what the pages say, and the links lead somewhere."""

import re
import sys
import types
from pathlib import Path

import pytest
import torch

import tracer
from tracer.cli import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLE = re.compile(r"^```python\n(?P<code>.*?)^```\n(?:\n```output\n(?P<output>.*?)^```\n)?", re.M | re.S)


def runnable(page):
    examples = "".join(example["code"] for example in EXAMPLE.finditer(page.read_text()))
    return [pytest.param(page, id=page.name, marks=[pytest.mark.slow] * ("from_pretrained" in examples))] * bool(
        examples
    )


def without_places(text):
    return re.sub(r"\S+\.(?:md|py):\d+", "example.py", text).strip()


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [param for page in PAGES for param in runnable(page)])
def test_examples(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "example", module := types.ModuleType("example"))
    text = page.read_text()
    with torch.enable_grad():  # It also restores the mode that a page sets.
        for example in EXAMPLE.finditer(text):
            lines_above = text.count("\n", 0, example.start("code"))
            exec(compile("\n" * lines_above + example["code"], page, "exec"), vars(module))
            printed = capsys.readouterr().out
            if example["output"] is not None:
                assert without_places(printed) == without_places(example["output"]), f"{page.name}:{lines_above}"


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CONTRIBUTING.md"], ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", re.sub(r"`[^`]*`", "", prose(page))):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target)


def test_the_api_page_has_every_public_name():
    text = (ROOT / "docs" / "api.md").read_text()
    assert [name for name in tracer.__all__ if f"`{name}" not in text] == []


@pytest.mark.parametrize("command", ["show", "check", "bench", "export"])
def test_the_cli_page_has_every_option(command, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    options = set(re.findall(r"--[a-z][a-z-]+", capsys.readouterr().out.partition("\n\n")[0]))
    assert options
    assert options <= set(re.findall(r"`(--[a-z-]+)", (ROOT / "docs" / "cli.md").read_text()))
