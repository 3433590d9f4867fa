"""The package as a user gets it: installed outside the checkout."""

import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def run(*command, cwd):
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def wheel(folder):
    run(sys.executable, "-m", "build", "--outdir", folder, ROOT, cwd=folder)
    return next(folder.glob("*.whl"))


def git_url(folder):
    return f"git+{ROOT.as_uri()}"


@pytest.mark.install
@pytest.mark.parametrize("source", [wheel, git_url])
def test_installed_command_shows_a_trace(source, tmp_path):
    venv.create(tmp_path / "env", symlinks=True)
    python = tmp_path / "env" / "bin" / "python"
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", source(tmp_path), cwd=tmp_path)
    # Borrowing this environment's dependencies saves installing torch again; its editable hook does not come along.
    (packages,) = tmp_path.glob("env/lib/python*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))

    location = run(python, "-c", "import tracer; print(tracer.__file__)", cwd=tmp_path)
    assert Path(location.strip()).parent.samefile(packages / "tracer")
    assert (packages / "tracer" / "py.typed").exists()
    assert "def GPT2" in run(python.with_name("tracer"), "show", "distilbert/distilgpt2", cwd=tmp_path)


def test_import_leaves_the_heavy_libraries_alone():
    script = "import sys, torch; before = set(sys.modules); import tracer; print(*set(sys.modules) - before)"
    added = set(run(sys.executable, "-c", script, cwd=ROOT).split())
    assert "tracer" in added
    assert not added & {"transformers", "rich", "pygments", "sympy", "torch._dynamo"}
