"""The jobs that no peer runs: many ranks, much memory, and MPI."""

import resource
import time

import numpy as np

import simmesh as sm
from simmesh.models import Llama, LlamaConfig, causal_lm_loss, llama_config, next_token_labels
from simmesh.models.llama import SwiGLU


def _peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def _seconds(work):
    start = time.process_time()
    work()
    return time.process_time() - start


def _require(condition):
    if not condition:
        raise SystemExit(f"wrong answer: {condition}")


def moe():
    """(seconds of one verified step on 256 ranks, seconds of one plain step on one)."""
    x = np.random.default_rng(0).standard_normal((16_384, 64), np.float32)

    def build(mesh):
        gate = sm.moe.TopKGate(64, 1, 256, topk=8, renormalize="before_drop", balance_loss=None)
        layer = sm.moe.MoELayer(64, [SwiGLU(64, 128) for _ in range(256)], gate)
        sm.ExpertParallel().apply(layer, mesh)
        optimizer, batch = sm.optim.SGD(0.1, layer.parameters()), sm.shard_tensor(x, mesh, "S0")
        return sm.Scenario(layer, optimizer, [batch], lambda model, rows: (model(rows) ** 2).mean())

    def plain_step(job):
        job.loss(job.model, job.batches[0]).backward()
        job.optimizer.step()

    one = build(sm.ProcessMesh.parse("ep=1"))
    verified, plain = [], []
    for _ in range(5):  # by turns, so that a change in the machine's load hits both
        plain.append(_seconds(lambda: plain_step(one)))
        verified.append(_seconds(lambda: _require(sm.verify(build, "ep=256"))))
    return min(verified), min(plain)


def llama(dp):
    """(seconds, peak megabytes) of one verified step on dp x 8 x 4 ranks."""
    config = LlamaConfig(256, 64, 128, num_hidden_layers=4, num_attention_heads=8)
    ids = np.random.default_rng(0).integers(0, 256, (dp, 16))

    def build(mesh):
        model = Llama(config)
        optimizer = sm.optim.AdamW(1e-3, model.parameters())
        sm.parallelize(model, optimizer, mesh, llama_config(model, mesh))
        loader = sm.shard_dataloader([(ids, next_token_labels(ids))], mesh, shard_dims="dp")
        return sm.Scenario(model, optimizer, loader, causal_lm_loss)

    return _seconds(lambda: _require(sm.verify(build, f"dp={dp},mp=8,pp=4"))), _peak_megabytes()


def replicated_memory():
    """Megabytes that a 64 MB tensor on 1,024 ranks adds: placed, after an op, and all-gathered."""
    array, kept, peaks = np.ones((4096, 4096), np.float32), [], []
    pieces = sm.shard_tensor(array, "x=1024", "S0")
    steps = [
        lambda: sm.shard_tensor(array, "x=1024", "R"),
        lambda: kept[0] * 2,
        lambda: sm.reshard(pieces, "x=1024", "R"),
    ]
    for step in steps:
        before = _peak_megabytes()
        kept.append(step())
        peaks.append(_peak_megabytes() - before)
    return peaks


def loop_memory():
    """Peak megabytes after 2,000 steps and after 10,000, of an MoE whose shapes keep changing."""
    layer = sm.moe.MoELayer(4, [sm.nn.Linear(4, 4) for _ in range(2)], {"type": "switch"})
    sm.ExpertParallel().apply(layer, "dp=2,ep=2")
    optimizer, rng, peaks = sm.optim.AdamW(1e-3, layer.parameters()), np.random.default_rng(0), []
    for step in range(1, 10_001):
        rows = rng.random((rng.integers(1, 400), 4), np.float32)
        (layer(sm.shard_tensor(rows, "dp=2,ep=2", "S0,S0")) ** 2).mean().backward()
        optimizer.step()
        optimizer.clear_grad()
        peaks += [_peak_megabytes()] * (step in (2000, 10_000))
    return peaks


def mpi_reshards():
    """On 2 processes, wall seconds for 256 MB: {reshard: (simmesh, raw mpi4py)}."""
    from mpi4py import MPI

    comm, n = MPI.COMM_WORLD, 8192
    array = np.random.default_rng(0).random((n, n), np.float32)

    def best(work):
        times = []
        for _ in range(5):
            comm.Barrier()
            start = time.perf_counter()
            result = work()
            times.append(comm.allreduce(time.perf_counter() - start, MPI.MAX))
        return min(times), result

    def raw_all_to_all(rows=array[comm.rank * n // 2 :][: n // 2]):
        packed = np.ascontiguousarray(rows.reshape(n // 2, 2, n // 2).swapaxes(0, 1))
        columns, counts = np.empty((n, n // 2), np.float32), [n * n // 4] * 2
        comm.Alltoallv([packed, counts], [columns, counts])
        return columns

    def raw_all_reduce(term=array * (comm.rank == 0)):
        total = np.empty_like(term)
        comm.Allreduce(term, total)
        return total

    found = {}
    for source, target, raw in (("S0", "S1", raw_all_to_all), ("P", "R", raw_all_reduce)):
        tensor = sm.shard_tensor(array, "x=2", source)
        ours, result = best(lambda t=tensor, to=target: sm.reshard(t, "x=2", to))
        theirs, expected = best(raw)
        _require(np.array_equal(result.locals()[comm.rank], expected))
        found[f"{source} to {target}"] = ours, theirs
    return found


def mpi_large_buffer():
    """Gigabytes in one block that went from process 0 to process 1 and arrived intact."""
    array = np.resize(np.arange(251, dtype=np.uint8), 2**31 + 2**27)
    moved = sm.reshard(sm.shard_tensor(array, "x=1", "R"), "x=1 [1]", "R")
    _require(all(np.array_equal(block, array) for block in moved.value.blocks.arrays))
    return array.nbytes / 1e9
