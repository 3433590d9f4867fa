"""The command line, on tiny models in local folders."""

import ast
import dataclasses
import json
import math
import re
import subprocess
import sys

import pytest
import torch
import transformers

import tracer
from tests.cases.kit import tiny_llama, tokens
from tracer import backends
from tracer.cli import main
from tracer.cli.compare import largest_gap
from tracer.cli.formats import Onnx, Pt2, Refused
from tracer.views.deploy.export import export_trace

SMALL = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 3}
SEQUENCES = {"d_model": 16, "vocab_size": 64, "pad_token_id": 0, "decoder_start_token_id": 1, "eos_token_id": 2}
HALVES = {
    f"{half}_{name}": 2 for half in ("encoder", "decoder") for name in ("layers", "attention_heads", "ffn_dim")
} | SEQUENCES
IMAGES = SMALL | {"image_size": 16, "patch_size": 8}
# For each class, its config and the inputs that it should be given.
MODELS = {
    "BertForMaskedLM": (SMALL | {"vocab_size": 64, "max_position_embeddings": 32}, "input_ids, attention_mask"),
    "LlamaForCausalLM": (SMALL | {"vocab_size": 64}, "input_ids, attention_mask"),
    "T5ForConditionalGeneration": (SEQUENCES | {"num_layers": 1, "d_ff": 8, "d_kv": 2}, "decoder_input_ids"),
    "ViTForImageClassification": (IMAGES, "pixel_values"),
    "CLIPModel": ({"text_config": SMALL, "vision_config": IMAGES}, "input_ids, pixel_values"),
    "WhisperForConditionalGeneration": (HALVES | {"max_source_positions": 10}, "input_features, decoder_input_ids"),
    "Wav2Vec2ForCTC": (SMALL | {"conv_dim": [4] * 7}, "input_values"),
}
REMOTE_CODE = """
import pathlib, torch, transformers
pathlib.Path({marker!r}).touch()

class OwnConfig(transformers.PreTrainedConfig):
    model_type = "own"

class OwnModel(transformers.PreTrainedModel):
    config_class = OwnConfig

    def __init__(self, config):
        super().__init__(config)
        self.table = torch.nn.Embedding(config.vocab_size, 4)
        self.post_init()

    def forward(self, input_ids):
        return self.table(input_ids).tanh()
"""


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")

    def saved(name):
        if not (root / name).exists():
            cls = getattr(transformers, name)
            cls(cls.config_class(**MODELS[name][0])).save_pretrained(root / name)
        return root / name

    return saved


@pytest.fixture
def bert(folder_of):
    return folder_of("BertForMaskedLM")


@pytest.fixture
def run(capsys):
    def command(*words):
        capsys.readouterr()
        status = main(list(map(str, words)))
        return status, *capsys.readouterr()

    verbosity = transformers.logging.get_verbosity()
    yield command
    transformers.logging.set_verbosity(verbosity)


@pytest.fixture
def error_of(run):
    def only_line(*words):
        status, out, err = run(*words)
        *progress, line = err.splitlines()
        assert (status, out) == (2, "")
        assert all(earlier.endswith(" ...") for earlier in progress)
        assert line.startswith("tracer: ")
        return line

    return only_line


@pytest.mark.parametrize("name", MODELS)
def test_show_makes_inputs_and_prints_python(name, folder_of, run):
    status, out, _ = run("show", folder_of(name))
    (function,) = ast.parse(out).body
    assert (status, function.name) == (0, name)
    assert set(MODELS[name][1].split(", ")) <= {argument.arg for argument in function.args.args}


def test_show_folds_unless_told_not_to(bert, run):
    assert "layer.1 to 2: as" in run("show", bert)[1]
    assert "layer_2_query_weight" in run("show", bert, "--full")[1]


def test_show_takes_a_module_sizes_and_other_views(bert, run):
    _, out, _ = run("show", bert, "--module=bert.encoder.layer.1", "--batch=3", "--length=5", "--profile", "--guards")
    assert out.startswith("def bert_encoder_layer_1(")
    assert all(part in out for part in ("f32[3,5,16]", "guards of BertForMaskedLM", "by operation"))


def test_html_replaces_a_file_only_by_force(bert, run, error_of, tmp_path):
    page = tmp_path / "trace.html"
    page.write_text("mine")
    assert "--force" in error_of("show", bert, "--html", page)
    assert page.read_text() == "mine"
    assert run("show", bert, "--html", page, "--force")[0] == 0
    assert "layer_2_query_weight" in page.read_text()


@pytest.mark.parametrize("backend", ["auto", "python"])
def test_check_passes_and_replays(backend, bert, run):
    status, out, _ = run("check", bert, "--backend", backend)
    assert status == 0
    assert "matches eager " + ("bit for bit" if backend == "python" else "within") in out
    assert len(set(re.findall(r"i64\[\d+,\d+\]", out))) == 4
    assert " 0 of" not in out


def test_check_fails_on_a_difference_at_one_size(bert, run, monkeypatch):
    jit = tracer.jit

    def faulty_jit(model, backend):
        def forward(**inputs):
            output = model(**inputs)
            output.logits = output.logits * (1.01 if len(output.logits) == 3 else 1)
            return output

        return jit(forward, backend=backend)

    monkeypatch.setattr(tracer, "jit", faulty_jit)
    status, out, _ = run("check", bert)
    assert status == 1
    assert re.findall(r"(\S+) .*DIFFERS: (.*)", out) == [("input_ids=i64[3,8]", "output.logits")]
    assert run("check", bert, "--tolerance", "0.02")[0] == 0


def test_check_names_the_first_line_that_a_backend_gets_wrong(bert, run, monkeypatch):
    def spoil_the_second_gelu(trace, *_, **__):
        gelu = [step for step in trace.steps if getattr(step, "target", None) is torch.nn.functional.gelu][1]
        wrong = dataclasses.replace(gelu, target=torch.cos, kwargs={})
        return trace.rewritten("spoil", [wrong if step is gelu else step for step in trace.steps])

    monkeypatch.setattr(backends, "optimise", spoil_the_second_gelu)
    status, out, _ = run("check", bert)
    assert status == 1
    assert re.search(r"first line that differs: \w+ in bert.encoder.layer.1.intermediate\S* at activations.py:\d+", out)


def test_a_gap_is_found_inside_a_cache():
    model, ids = tiny_llama(), tokens(1, 4)
    with torch.no_grad():
        expected, found = model(ids), model(ids)
    assert largest_gap(expected, found).size == 0
    found[1].layers[1].values[0, 0, 0, 0] += 1
    assert largest_gap(expected, found).where.endswith(".layers[1].values")


@pytest.mark.parametrize(
    "found",
    [(torch.tensor([1.0, math.nan]),), (torch.ones(3),), (torch.ones(2).double(),), [torch.ones(2)], (), (None,)],
)
def test_another_form_or_a_nan_is_beyond_any_tolerance(found):
    assert largest_gap((torch.ones(2),), found).size == math.inf


def test_equal_nans_and_infinities_are_no_gap():
    odd = torch.tensor([math.nan, math.inf, 0.0])
    assert largest_gap(odd, odd.clone()).size == 0


def test_bench_times_each_contender_and_shows_progress(bert, run, monkeypatch):
    compiled = []
    monkeypatch.setattr(torch, "compile", lambda model: compiled.append(model) or model)
    status, out, err = run("bench", bert, "--seconds", "0.02")
    assert (status, compiled) == (0, [])
    assert re.findall(r"^  (\S+) .*\dx ", out, re.MULTILINE) == ["eager", "tracer"]
    assert "warming up tracer" in err
    assert "  torch.compile " in run("bench", bert, "--seconds", "0.02", "--compile")[1]
    assert len(compiled) == 1


needs_onnx_runtime = pytest.mark.skipif(sys.version_info >= (3, 15), reason="onnxruntime has no build for Python 3.15")


def test_export_says_how_to_get_onnx_runtime(bert, error_of, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    remedy = "under Python 3.14, or write a .pt2 file" if sys.version_info >= (3, 15) else "pip install onnx"
    assert remedy in error_of("export", bert, tmp_path / "bert.onnx")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("suffix", [".pt2", pytest.param(".onnx", marks=needs_onnx_runtime)])
def test_export_writes_a_file_that_matches_eager_at_other_sizes(suffix, bert, run, error_of, tmp_path):
    file = tmp_path / f"bert{suffix}"
    file.write_text("mine")
    assert "--force" in error_of("export", bert, file)
    assert file.read_text() == "mine"
    status, out, _ = run("export", bert, file, "--force")
    assert (status, list(tmp_path.iterdir())) == (0, [file])
    assert len(set(re.findall(r"i64\[\d+,\d+\]", out))) == 4
    assert "refused" not in out


def test_export_keeps_no_file_that_differs(bert, run, error_of, tmp_path, monkeypatch):
    right = Pt2.run
    monkeypatch.setattr(Pt2, "run", lambda self, inputs: [1.1 * output for output in right(self, inputs)])
    status, out, _ = run("export", bert, tmp_path / "bert.pt2")
    assert (status, list(tmp_path.iterdir())) == (1, [])
    assert "was not written" in out
    assert ".pt2 or .onnx" in error_of("export", bert, tmp_path / "bert.bin")


@needs_onnx_runtime
@pytest.mark.filterwarnings("ignore")
def test_an_onnx_file_tells_when_a_check_fails(tmp_path):
    def branch(x, y):
        return {"out": x + y if x.sum() > 0 and x.shape[0] > 1 else x - y}

    fast, onnx = tracer.jit(branch), Onnx()
    for rows in (2, 3, 4):
        fast(**(inputs := {"x": torch.ones(rows, 2), "y": torch.ones(rows, 2)}))
    onnx.write(export_trace(tracer.last_trace(fast), ((), inputs), checks_as_output=True), tmp_path / "branch.onnx")
    x = torch.ones(7, 2)
    assert torch.equal(*onnx.run({"x": x, "y": x}), 2 * x)
    for first, second in [(-x, x), (x[:1], x[:1]), (x, x[:1])]:
        with pytest.raises(Refused, match="checks_hold is false"):
            onnx.run({"x": first, "y": second})


def test_a_wrong_folder_gets_one_line(error_of, tmp_path, bert):
    assert "neither a folder nor a hub name" in error_of("show", tmp_path / "absent")
    assert "has no config.json" in error_of("check", tmp_path)
    (tmp_path / "config.json").write_text("{")
    assert "is a file" in error_of("show", tmp_path / "config.json")
    assert "cannot read" in error_of("bench", tmp_path)
    (tmp_path / "config.json").write_text((bert / "config.json").read_text())
    assert "model.safetensors" in error_of("show", tmp_path)


def test_a_wrong_module_or_length_gets_one_line(error_of, bert):
    assert "Did you mean 'bert.encoder.layer.0'" in error_of("show", bert, "--module", "encoder.layer.0")
    assert "--length" in error_of("show", bert, "--length", "33")


@pytest.mark.parametrize("option", ["--batch=0", "--length=x", "--backend=nonesuch", "--tolerance=nan"])
def test_a_wrong_option_is_refused(option, bert, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["check", str(bert), option])
    assert f"argument {option.partition('=')[0]}" in capsys.readouterr().err


def test_remote_code_runs_only_on_request(run, error_of, tmp_path, monkeypatch):
    folder, marker = tmp_path / "own", tmp_path / "ran"
    folder.mkdir()
    (folder / "own.py").write_text(REMOTE_CODE.format(marker=str(marker)))
    classes = {"AutoConfig": "own.OwnConfig", "AutoModel": "own.OwnModel"}
    settings = {"model_type": "own", "vocab_size": 8, "architectures": ["OwnModel"], "auto_map": classes}
    (folder / "config.json").write_text(json.dumps(settings))
    torch.save({"table.weight": torch.ones(8, 4)}, folder / "pytorch_model.bin")
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    assert "--trust-remote-code" in error_of("show", folder)
    assert not marker.exists()
    assert run("show", folder, "--trust-remote-code")[1].startswith("def OwnModel(input_ids)")
    assert marker.exists()


def test_an_unknown_name_gets_one_line_from_python_m(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    done = subprocess.run([sys.executable, "-m", "tracer", "show", "nobody/nothing"], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (2, "")
    assert re.fullmatch(r"tracer: nobody/nothing is not a folder, .*\n", done.stderr)


@pytest.mark.slow
def test_a_hub_model_by_name(run):
    assert run("check", "sentence-transformers/all-MiniLM-L6-v2")[0] == 0
