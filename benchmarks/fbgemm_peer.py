"""FBGEMM's table-batched embedding; see remote.py. Its CPU wheel has no OpenMP."""

import ctypes
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from embedding_workloads import INITIAL_VALUE, LEARNING_RATE, WORKLOADS, Workload, on_each
from remote import serve
from steps import as_arrays

# Unless torch's symbols are global before its import, FBGEMM silently runs scalar reference code.
ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libtorch.so"), ctypes.RTLD_GLOBAL)


def module_for(work: Workload) -> Any:
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as batched
    from fbgemm_gpu.split_embedding_configs import EmbOptimType

    table = work.rows, work.dim, batched.EmbeddingLocation.HOST, batched.ComputeDevice.CPU
    module = batched.SplitTableBatchedEmbeddingBagsCodegen(
        [table] * work.tables,
        optimizer=EmbOptimType.EXACT_ROWWISE_ADAGRAD,
        learning_rate=LEARNING_RATE,
        device=torch.device("cpu"),
    )
    for weights in module.split_embedding_weights():
        weights.fill_(INITIAL_VALUE)
    return module


def on_batches(work: Workload, call: Callable[[torch.Tensor, torch.Tensor], object]) -> Any:
    offsets = torch.arange(work.tables * work.batch + 1) * work.ids_per_example
    return on_each([ids.flatten() for ids in work.ids("cpu")], lambda ids: call(ids, offsets))


def lookup(workload: str) -> Callable[[], object]:
    """After one step, so that the rows differ."""
    work = WORKLOADS[workload]
    module = module_for(work)
    steps_of(module, work)()
    return torch.no_grad()(on_batches(work, lambda *batch: [module(*batch)]))


def steps_of(module: Any, work: Workload) -> Callable[[], object]:
    upstream = work.upstream("cpu").transpose(0, 1).flatten(1)
    tables = module.split_embedding_weights()

    def train(ids: torch.Tensor, offsets: torch.Tensor) -> object:
        module(ids, offsets).backward(upstream)
        return tables

    return on_batches(work, train)


def step(workload: str) -> Callable[[], object]:
    """Gives the tables."""
    return steps_of(module_for(WORKLOADS[workload]), WORKLOADS[workload])


if __name__ == "__main__":
    serve(lookup, step, as_arrays=as_arrays)
