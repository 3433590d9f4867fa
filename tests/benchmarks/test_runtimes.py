"""Against OpenVINO and ONNX Runtime, once warm."""

import torch

from tests.benchmarks import machine, workloads
from tests.benchmarks.contenders import warmed
from tests.benchmarks.runtimes import FirstOutput, runtimes
from tests.benchmarks.workloads import every_batch, every_model


@every_batch
@every_model
def test_runtimes(compare, report, name, batch, tmp_path):
    model = workloads.load(name)
    inputs = workloads.inputs_for(model, batch)
    plain = FirstOutput(model, list(inputs)).eval()
    ours, peers = warmed("tracer", model, **inputs, **plain.options), runtimes(plain, inputs, tmp_path)
    for call in peers.values():
        torch.testing.assert_close(torch.from_numpy(call()), ours()[0], rtol=1e-3, atol=2e-3)
    seconds = compare(tracer=ours, **peers, rounds=workloads.rounds_for(batch))
    at_peak = machine.flops_of(lambda: plain(*inputs.values())) / machine.peak_flops()
    for peer in peers:
        report(f"warm: speed-up over {peer}", seconds[peer] / seconds["tracer"])
        report(f"warm: share of the peak that {peer} reaches", at_peak / seconds[peer])
    speed_up = min(seconds[peer] for peer in peers) / seconds["tracer"]
    report("warm: speed-up over the faster runtime", speed_up, at_least=1.15)
    report("warm: the same, for every model", speed_up, at_least=0.95, each=True, case="")
