"""Measurements that need a process, and a compiler cache, that nothing has warmed."""

import functools
import gc
import multiprocessing
import os
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import torch

import tracer
from tests.benchmarks import workloads
from tests.benchmarks.contenders import WRAPPERS
from tests.replay import warm


def _with_an_empty_cache(measure, *args):
    with tempfile.TemporaryDirectory() as cache, torch.no_grad():
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
        return measure(*args)


@functools.cache
def in_a_fresh_process(measure, *args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_with_an_empty_cache, measure, *args).result()


def seconds(work):
    gc.collect()  # Or one contender pays for the collection that loading the model has made due.
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def warm_up_seconds(name, contender):
    """What wrapping and the first three calls cost beyond three eager calls."""
    model = workloads.load(name)
    inputs = workloads.inputs_for(model, 1)
    model(**inputs)  # Pages the weights in, which is no contender's cost.
    eager = seconds(lambda: warm(model, **inputs))
    return seconds(lambda: warm(WRAPPERS[contender](model), **inputs)) - eager


def peak_memory(name, contender, batch):
    """The most that the process ever held, through warm-up and as many warm calls."""
    model = workloads.load(name)
    wrapper, inputs = WRAPPERS[contender](model), workloads.inputs_for(model, batch)
    for _ in range(6):
        wrapper(**inputs)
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
