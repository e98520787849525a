"""The training loop and the scores."""

import numpy as np
import pytest
import torch

from experiments.training import accuracy, auc, outputs, train_epochs
from tel_triton import TreeEnsemble
from tel_triton.datasets import Examples


def test_an_epoch_takes_every_row_once_and_outputs_keep_their_order():
    row_numbers = list(range(1100))
    examples = Examples(np.float32(row_numbers)[:, None], np.array(row_numbers) % 2)
    model = torch.nn.Linear(1, 2)
    training_modes = []
    batches = []

    def record(module, inputs):
        training_modes.append(module.training)
        batches.append(inputs[0][:, 0])

    with model.register_forward_pre_hook(record):
        train_epochs(
            model, examples, epochs=2, batch_size=500, learning_rate=0.1, after_epoch=model.eval
        )

    assert training_modes == [True] * 6
    first_epoch, second_epoch = torch.cat(batches).view(2, -1).tolist()
    assert sorted(first_epoch) == row_numbers
    assert sorted(second_epoch) == row_numbers
    assert first_epoch != row_numbers
    assert first_epoch != second_epoch
    torch.testing.assert_close(outputs(model, examples.x), model(torch.from_numpy(examples.x)))


# Under a steady gradient, each of Adam's steps is as long as the learning rate. On the cosine, the
# four rates are 1, 0.854, 0.5 and 0.146 of the first.
@pytest.mark.parametrize(("anneal", "distance"), [(False, 4), (True, 2.5)])
def test_the_learning_rate_falls_along_a_cosine_only_if_asked(anneal, distance):
    model = torch.nn.Linear(1, 2)
    start = model.bias[0].item()
    examples = Examples(np.zeros((4, 1), np.float32), np.zeros(4, np.int64))
    train_epochs(model, examples, epochs=2, batch_size=2, learning_rate=1e-3, anneal=anneal)
    assert model.bias[0].item() - start == pytest.approx(1e-3 * distance, rel=1e-2)


def test_the_l2_penalty_shrinks_only_the_split_weights():
    # Under hard routing, the loss gives the splits no gradient.
    layer = TreeEnsemble(3, 2, num_trees=2, depth=2, routing="hard")
    initial_norm = layer.split_weight.norm().item()
    initial_bias = layer.split_bias.detach().clone()
    examples = Examples(np.ones((9, 3), np.float32), np.arange(9) % 2)

    train_epochs(layer, examples, epochs=20, batch_size=4, learning_rate=0.02, split_l2=1.0)
    assert layer.split_weight.norm() < initial_norm / 2
    assert torch.equal(layer.split_bias, initial_bias)


def test_auc_averages_classes_equally():
    y = np.array([0, 0, 1, 2])
    scores = np.array([[0.9, 0.1, 0.4], [0.8, 0.1, 0.3], [0.1, 0.9, 0.2], [0.1, 0.1, 0.1]])
    assert auc(y, scores) == pytest.approx((1 + 1 + 0) / 3)
    assert accuracy(y, scores) == 3 / 4
