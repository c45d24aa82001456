"""FBGEMM's table-batched embedding, in a process of its own since it may need another torch.

Reads a line of "task threads calls" at a time, does that, and answers with a checksum.
"""

import sys

import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import EmbeddingLocation
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    ComputeDevice,
    SplitTableBatchedEmbeddingBagsCodegen,
)

from embedding_workloads import LEARNING_RATE, WORKLOADS, on_each


def main() -> None:
    work = WORKLOADS[sys.argv[1]]
    module = SplitTableBatchedEmbeddingBagsCodegen(
        [(work.rows, work.dim, EmbeddingLocation.HOST, ComputeDevice.CPU)] * work.tables,
        optimizer=EmbOptimType.EXACT_ROWWISE_ADAGRAD,
        learning_rate=LEARNING_RATE,
        device=torch.device("cpu"),
    )
    tables = module.split_embedding_weights()
    for table in tables:
        table.fill_(0.01)
    batches = [ids.flatten() for ids in work.ids("cpu")]
    offsets = torch.arange(work.tables * work.batch + 1) * work.ids_per_example
    upstream = work.upstream("cpu").transpose(0, 1).flatten(1)
    step = on_each(batches, lambda ids: module(ids, offsets).backward(upstream))
    lookup = torch.no_grad()(on_each(batches, lambda ids: module(ids, offsets)))

    for line in sys.stdin:
        task, threads, calls = line.split()
        torch.set_num_threads(int(threads))
        for _ in range(int(calls)):
            lookup() if task == "lookup" else step()
        print(sum(t.double().square().sum().item() for t in tables) if task == "check" else 0)
        sys.stdout.flush()


if __name__ == "__main__":
    main()
