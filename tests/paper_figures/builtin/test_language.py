"""The transformer's tables."""

import pandas as pd

from paper_figures.builtin.language.transformer import tables

TREES = {"block": "trees", "num_trees": 8, "depth": 8, "target_leaves": 12}


def runs(block, validation_loss, test_losses, tried=(0.005, 0.01, 0.02)):
    common = block | {"length": 400, "length_unit": "steps", "steps": 400, "seconds": 4}
    common |= {"block_parameters": 1000, "validation_loss": validation_loss, "learning_rate": 0.01}
    rows = [common | {"comparison": "tuning", "learning_rate": rate} for rate in tried]
    for seed, loss in enumerate(test_losses):
        rows.append(common | {"comparison": "steps", "seed": seed, "test_loss": loss})
    return rows


def test_the_best_rival_is_chosen_on_validation_text_and_a_rate_at_an_edge_is_marked():
    rows = runs(TREES, 1, [1.5, 1.7])
    rows += runs({"block": "mlp", "units": 128}, 2, [1.0, 1.0])
    rows += runs({"block": "mlp", "units": 256}, 1, [1.6, 1.8])
    rows += runs({"block": "swiglu", "units": 80}, 1, [1.4, 1.4], tried=(0.01, 0.02))
    found = tables(pd.DataFrame(rows))

    gaps = found["transformer_summary"].iloc[0, 2:].tolist()
    assert gaps == ["−0.100 ± 0.000 (MLP 256)", "+0.200 ± 0.100 (SwiGLU 80)"]
    assert found["transformer"]["Learning rates"].tolist() == [*["0.01"] * 3, "0.01 (at an edge)"]
