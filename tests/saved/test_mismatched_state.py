"""State that has the right shapes and another meaning is refused."""

import copy
import io

import pytest
import torch
from saved import runs
from support import DEVICE

from torchweld import distributed, nn, sparsity
from torchweld.compat.deepspeed import DeepSpeedTransformerConfig


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize("carry", [dict, copy.deepcopy, through_a_file])
@pytest.mark.parametrize("options", [{}, {"strict": False}, {"assign": True}], ids=str)
def test_tables_refuse_the_state_of_tables_of_other_sizes(carry, options):
    source, other, same = (torch.nn.Sequential(nn.EmbeddingTables(rows, 4)) for rows in ([10, 20], [20, 10], [10, 20]))
    state, before = carry(source.state_dict()), other[0].weight.clone()
    with pytest.raises(RuntimeError, match=r"0\.weight holds tables of \[10, 20\] rows, but these have \[20, 10\]"):
        other.load_state_dict(state, **options)
    assert other[0].weight.equal(before)
    same.load_state_dict(state, **options)
    assert same[0].weight.equal(source[0].weight)
    assert list(state) == ["0.weight"]


def test_a_pruner_refuses_masks_of_another_pattern_and_values_of_other_masks():
    layer = torch.nn.Linear(16, 16, device=DEVICE)
    pruner = sparsity.Pruner(layer, keep_pruned=True)
    pruner.prune()
    state = pruner.state_dict()
    with pytest.raises(ValueError, match="pattern '2d'"):
        sparsity.Pruner(layer, "2d").load_state_dict(state)
    with pytest.raises(ValueError, match="pattern '1d'"):
        pruner.load_state_dict({"masks": {"weight": torch.ones(16, 16, dtype=torch.bool)}, "pruned": {}})
    with pytest.raises(ValueError, match="removed values"):
        pruner.load_state_dict({**state, "pruned": {"weight": torch.ones(200)}})


def test_a_deepspeed_config_refuses_a_truth_value_in_quotes(tmp_path):
    (tmp_path / "layer.json").write_text('{"hidden_size": 16, "pre_layer_norm": "false"}')
    with pytest.raises(ValueError, match="pre_layer_norm must be"):
        DeepSpeedTransformerConfig.from_json_file(tmp_path / "layer.json")


def test_sharded_tables_refuse_the_state_of_tables_of_other_sizes():
    with runs.process_group():
        sharded = distributed.ShardedEmbeddingTables([20, 10], 4)
        with pytest.raises(RuntimeError, match="holds tables of"):
            sharded.load_state_dict(nn.EmbeddingTables([10, 20], 4).state_dict())
        with pytest.raises(RuntimeError, match="holds tables of"):
            nn.EmbeddingTables([10, 20], 4).load_state_dict({"weight": sharded.whole_weight()})
