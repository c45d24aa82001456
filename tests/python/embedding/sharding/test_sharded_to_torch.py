"""A rank can convert the tables that it has whole, and no others."""

import pytest
import torch

from sharding_support import build, features_of, global_batch


def test_only_replicated_tables_convert(group):
    for placement in ("rows", "whole"):
        with pytest.raises(ValueError, match='table "movies" is sharded'):
            build(features_of(placement), None, group).to_torch()
    features, batch = features_of("replicated"), global_batch(0)
    del features["dynamic"], batch["dynamic"]
    emb = build(features, None, group)
    torch.testing.assert_close(emb.to_torch()(batch), emb(batch))
