"""Measurements that need a process, and a compiler cache, that nothing has warmed."""

import contextlib
import gc
import multiprocessing
import os
import random
import resource
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import torch

import tracer
from tests.benchmarks import workloads
from tests.benchmarks.contenders import WRAPPERS

FIRST_CALLS = 30


@contextlib.contextmanager
def new_process(**environment):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with mock.patch.dict(os.environ, environment):
            pool.submit(int).result()
        yield pool


def _without_gradients(measure, *args):
    with torch.no_grad():
        return measure(*args)


def in_a_fresh_process(measure, *args, keeps_kernels=True):
    """Inductor's cache is empty. Ours is the user's own with `keeps_kernels`, and else empty too."""
    with tempfile.TemporaryDirectory() as cache:
        folders = {"TORCHINDUCTOR_CACHE_DIR": cache} | ({} if keeps_kernels else {"TRACER_CACHE_DIR": cache})
        with new_process(**folders) as process:
            return process.submit(_without_gradients, measure, *args).result()


def seconds(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def seconds_lost(name, contender):
    """What wrapping and the first calls cost beyond as many calls at the contender's full speed."""
    model = workloads.load(name)
    inputs = workloads.inputs_for(model, 1)
    model(**inputs)  # Pages the weights in, which is no contender's cost.
    gc.collect()  # Or one contender pays for the collection that loading the model has made due.
    start = time.perf_counter()
    wrapper = WRAPPERS[contender](model)
    times = [seconds(lambda: wrapper(**inputs)) for _ in range(FIRST_CALLS)]
    return time.perf_counter() - start - FIRST_CALLS * statistics.median(times[-10:])


def peak_memory(contender, calls):
    """The most that the process ever held, through calls of MiniLM's first layer at sizes that vary."""
    model, sizes = workloads.load("minilm", num_hidden_layers=1), random.Random(0)
    wrapper = WRAPPERS[contender](model)
    for _ in range(calls):
        wrapper(**workloads.text(sizes.randint(1, 4), sizes.randint(2, 64)))
    # On Linux, ru_maxrss starts from the parent's peak; the kernel's own high-water mark does not.
    if os.path.exists("/proc/self/status"):
        with open("/proc/self/status") as status:
            return next(int(line.split()[1]) for line in status if line.startswith("VmHWM"))
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def serve_mixed_traffic(contender):
    """Seconds for the whole run, warm-up included, and how many traces it took."""
    model, batches = workloads.load("minilm"), workloads.mixed_traffic()
    model(**batches[0])
    gc.collect()
    start = time.perf_counter()
    wrapper = WRAPPERS[contender](model)
    for batch in batches:
        wrapper(**batch)
    return time.perf_counter() - start, tracer.stats(wrapper).traces if contender == "tracer" else None


def embed_texts(contender):
    """Seconds to wrap a SentenceTransformer and to encode 200 texts of 5 to 100 words with its defaults."""
    from sentence_transformers import SentenceTransformer

    model, source = SentenceTransformer(workloads.MODELS["minilm"][0], device="cpu"), random.Random(0)
    words = sorted(word for word in model.tokenizer.get_vocab() if word.isalpha() and word.isascii())
    texts = [" ".join(source.choices(words, k=source.randint(5, 100))) for _ in range(200)]
    model.encode(texts[:1])
    gc.collect()
    return seconds(lambda: WRAPPERS[contender](model).encode(texts))
