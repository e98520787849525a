"""examples/transformer.py."""

import re

import torch

from examples import transformer as example


def test_it_learns_and_writes(monkeypatch, capsys):
    monkeypatch.setattr(example, "CONTEXT", 8)
    # The setting would outlast the test.
    monkeypatch.setattr(torch, "set_float32_matmul_precision", lambda _: None)
    example.main(steps=100)
    loss, sample = re.search(r"held-out loss (\S+)\n\n(.*)", capsys.readouterr().out, re.S).groups()
    # The bytes' frequencies alone give about 3.1.
    assert float(loss) < 2.8
    assert sample.startswith("def ")


def test_a_prediction_depends_on_the_order_of_earlier_bytes_and_on_no_later_one():
    torch.manual_seed(0)
    model = example.transformer(example.trees, width=8, heads=2, layers=1).eval()
    texts = torch.tensor([[1, 2, 3, 4], [1, 2, 3, 5], [2, 1, 3, 4]])
    original, new_end, swapped = model(texts)
    torch.testing.assert_close(original[:3], new_end[:3])
    assert not torch.allclose(original[3], swapped[3], atol=1e-4)
