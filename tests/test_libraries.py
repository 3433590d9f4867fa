"""Real libraries on tiny models: each program equals eager, and replays whole or in parts."""

import copy

import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint

import tracer
from tests.test_transformers import word_tokenizer
from tests.zoo.models import VOCAB

pytestmark = pytest.mark.filterwarnings("ignore")
STEPS = 12


def check(program, in_parts=False, tolerance=1e-4):
    """`program(jit)` yields what it does without a jit, and each wrapper replays a third of its calls or more."""
    wrappers = []

    def jit(target):
        wrappers.append(tracer.jit(target))
        return wrappers[-1]

    def run(wrap):
        torch.manual_seed(0)
        return list(program(wrap)), torch.rand(1)

    torch.testing.assert_close(run(jit), run(lambda target: target), rtol=10 * tolerance, atol=tolerance)
    assert wrappers
    for fast in wrappers:
        stats = tracer.stats(fast)
        served = stats.hits + (stats.partial if in_parts else 0)
        assert served >= max(1, stats.calls / 3), f"{stats}\n{tracer.explain(fast)}"


def texts(step):
    return [" ".join(f"w{10 + index}" for index in range(length + step)) for length in (2, 3)]


def bert(cls=transformers.BertModel, **options):
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
    return cls(transformers.BertConfig(vocab_size=VOCAB, **sizes, **options)).eval()


def saved(model, folder):
    model.save_pretrained(folder)
    word_tokenizer().save_pretrained(folder)
    return str(folder)


def two_layers(width=32):
    return nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width))


def at_new_sizes(fast, width=32, dtype=torch.float32):
    with torch.no_grad():
        return [fast(torch.randn(2 + step, width, dtype=dtype)) for step in range(STEPS)]


def test_sentence_transformer(tmp_path):
    from sentence_transformers import SentenceTransformer

    folder = saved(bert(), tmp_path)

    def program(jit):
        fast = jit(SentenceTransformer(folder, device="cpu", local_files_only=True))
        return [fast.encode(texts(step)) for step in range(STEPS)]

    check(program)


def test_cross_encoder(tmp_path):
    from sentence_transformers import CrossEncoder

    folder = saved(bert(transformers.BertForSequenceClassification, num_labels=1), tmp_path)

    def program(jit):
        fast = jit(CrossEncoder(folder, device="cpu", local_files_only=True))
        return [fast.predict([texts(step), texts(1)]) for step in range(STEPS)]

    check(program)


def test_whole_pipeline():
    def program(jit):
        model = bert(transformers.BertForSequenceClassification)
        fast = jit(transformers.pipeline("text-classification", model, tokenizer=word_tokenizer(), device="cpu"))
        return [[row["score"] for row in fast(texts(step))] for step in range(STEPS)]

    check(program, in_parts=True)


@pytest.mark.parametrize("whole_step", [False, True], ids=["unet", "unet and scheduler"])
def test_diffusers(whole_step):
    from diffusers import DDIMScheduler, UNet2DModel

    def program(jit):
        blocks = {"down_block_types": ["DownBlock2D", "AttnDownBlock2D"], "up_block_types": ["UpBlock2D"] * 2}
        unet = UNet2DModel(8, block_out_channels=(8, 8), layers_per_block=1, norm_num_groups=4, **blocks).eval()
        scheduler, x = DDIMScheduler(), torch.randn(1, 3, 8, 8)
        scheduler.set_timesteps(STEPS)
        model = unet if whole_step else jit(unet)

        def denoise(x, time):
            return scheduler.step(model(x, time).sample, time, x).prev_sample

        step = jit(denoise) if whole_step else denoise
        with torch.no_grad():
            return [step(x, time) for time in scheduler.timesteps]

    check(program, in_parts=whole_step, tolerance=1e-3)


def test_einops():
    from einops import einsum, reduce, repeat
    from einops.layers.torch import Rearrange

    heads = Rearrange("t (h d) -> h t d", h=2)

    def attend(x):
        scores = einsum(heads(x), heads(x), "h i d, h j d -> h i j")
        return repeat(reduce(scores, "h i j -> i", "mean"), "i -> i copies", copies=2)

    check(lambda jit: at_new_sizes(jit(attend)))


@pytest.mark.parametrize("kind", ["int8 weights", "int8 activations", "int4 weights"])
def test_torchao(kind):
    from torchao import quantization

    config = {
        "int8 weights": quantization.Int8WeightOnlyConfig,
        "int8 activations": quantization.Int8DynamicActivationInt8WeightConfig,
        "int4 weights": lambda: quantization.IntxWeightOnlyConfig(weight_dtype=torch.int4),
    }[kind]

    def program(jit):
        model = two_layers().eval()
        quantization.quantize_(model, config())
        assert type(model[0].weight) is not nn.Parameter
        return at_new_sizes(jit(model))

    check(program)


def test_dynamic_quantisation():
    check(lambda jit: at_new_sizes(jit(torch.ao.quantization.quantize_dynamic(two_layers().eval(), {nn.Linear}))))


@pytest.fixture
def mesh():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    yield init_device_mesh("cpu", (1,))
    dist.destroy_process_group()


def test_dtensor(mesh):
    from torch.distributed.tensor import DTensor, Replicate, Shard

    def program(jit):
        weight = DTensor.from_local(torch.randn(4, 4), mesh, [Replicate()])
        fast = jit(lambda x: (x @ weight).relu() + 1)
        for placement in (Shard(0), Replicate()):
            for _ in range(STEPS // 2):
                out = fast(DTensor.from_local(torch.randn(2, 4), mesh, [placement]))
                yield out.to_local(), out.placements[0].is_shard()

    check(program)


def test_lightning_step_that_logs(tmp_path):
    import lightning

    class Regression(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = two_layers(4)

        def training_step(self, batch, index):
            loss = self.model(batch).square().mean()
            self.log("loss", loss, on_epoch=True)
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    def program(jit):
        module = Regression()
        module.training_step = jit(module.training_step)
        quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
        trainer = lightning.Trainer(max_epochs=1, accelerator="cpu", default_root_dir=tmp_path, **quiet)
        trainer.fit(module, torch.utils.data.DataLoader(torch.randn(2 * STEPS, 4), batch_size=2))
        return module.state_dict(), dict(trainer.callback_metrics)

    check(program, in_parts=True)


def test_accelerate_with_mixed_precision_and_a_copy():
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState

    def program(jit):
        accelerator, model = Accelerator(cpu=True, mixed_precision="bf16"), jit(two_layers())
        model, optimiser = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1))
        for _ in range(STEPS):
            optimiser.zero_grad()
            loss = model(torch.randn(4, 32)).square().mean()
            accelerator.backward(loss)
            optimiser.step()
            yield loss.detach()
        out = copy.deepcopy(model)(torch.randn(4, 32))
        yield torch.equal(out, out.bfloat16().float())  # The copy computes in bfloat16 too.

    AcceleratorState._reset_state(reset_partial_state=True)
    try:
        check(program, tolerance=1e-2)
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)


@pytest.mark.parametrize("feature", ["plain", "accumulation", "checkpointing", "bf16"])
def test_whole_training_step_under_one_cycle(feature):
    def program(jit):
        model = nn.Sequential(two_layers(), nn.Dropout(0.1), nn.LayerNorm(32), nn.Linear(32, 2))
        optimiser = torch.optim.AdamW(model.parameters())
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 0.01, total_steps=2 * STEPS + 1)

        def train(x, target):
            optimiser.zero_grad()
            parts = 2 if feature == "accumulation" else 1
            for rows, labels in zip(x.chunk(parts), target.chunk(parts), strict=True):
                with torch.autocast("cpu", enabled=feature == "bf16"):
                    out = checkpoint(model, rows, use_reentrant=False) if feature == "checkpointing" else model(rows)
                    loss = nn.functional.cross_entropy(out, labels) / parts
                loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimiser.step()
            schedule.step()
            return loss.detach()

        fast = jit(train)
        for _ in range(2 * STEPS):
            yield fast(torch.randn(8, 32), torch.randint(2, (8,)))
        yield model.state_dict(), schedule.get_last_lr()
        if fast is not train:
            assert tracer.stats(fast).traces < STEPS, "the schedule causes a trace for each step"

    check(program, in_parts=True, tolerance=1e-2 if feature == "bf16" else 1e-4)
