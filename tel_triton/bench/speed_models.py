"""The data and the trained layers that `tel-triton speed` measures."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from sklearn.datasets import load_digits
from sklearn.metrics import r2_score
from sklearn.preprocessing import StandardScaler
from torch import Tensor, nn

from ..datasets import PMLB_CLASSIFICATION, Examples, load_pmlb, standardise
from ..layer import TreeEnsemble
from .cli.options import available_bytes, check_memory
from .training import cross_entropy, random_batches, squared_error, train
from .user_data.encoding import encode
from .user_data.table import UserTable

BATCH_SIZE = 256
LEARNING_RATE = 0.01
# A class of this many rows has one among the 30% that are held out.
LEAST_STRATUM_ROWS = 4
# The default sizes of the data set "random".
RANDOM_FEATURES = 64
RANDOM_OUTPUTS = 10
RANDOM_LEAST_ROWS = 4096
# A measurement holds the weights and, for each of three methods, a copy, a gradient and Adam's two
# moments. The rest is slack.
WEIGHT_COPIES = 15
# Training alone holds the weights, a gradient and Adam's two moments.
TRAINING_COPIES = 4
# A batch's inputs and outputs are held with their gradients, and each method's step has a copy.
BATCH_COPIES = 8
# A random data set is copied as it is converted, divided and standardised.
DATA_COPIES = 5


class Data(NamedTuple):
    """A standardised data set, on the device.

    Attributes:
        x_train: [training rows, features], in float32.
        y_train: [training rows], the class indices. A numeric target is [training rows, 1].
        x_test: [test rows, features].
        y_test: Likewise.
        outputs: The layer's outputs: one for each class, a single log-odds for two classes, or
            one for a numeric target.
    """

    x_train: Tensor
    y_train: Tensor
    x_test: Tensor
    y_test: Tensor
    outputs: int

    @property
    def features(self) -> int:
        """The number of columns of x."""
        return self.x_train.shape[1]

    @property
    def has_classes(self) -> bool:
        """Whether the targets are class indices."""
        return not self.y_train.is_floating_point()

    @property
    def score_column(self) -> str:
        """The results' name for the score that `train_layer` returns."""
        return "test_accuracy" if self.has_classes else "test_r2"


def load_data(
    dataset: str | UserTable, rows: int, features: int, outputs: int, device: torch.device
) -> Data:
    """Load or draw a data set, and divide it into training and test rows.

    Args:
        dataset: "digits", "random", the name of a PMLB classification set, or a user's table.
        rows: The size of the batch that will be timed. A random set has enough rows to fill it.
        features: For "random" only; 0 gives the default.
        outputs: Likewise.
        device: Where the tensors go.

    Raises:
        ValueError: The name is unknown, or `features` or `outputs` is given for a real data set.
            Or a random set would not fit in memory.
    """
    if isinstance(dataset, UserTable):
        _refuse_widths(dataset.name, features, outputs)
        return _load_user_table(dataset, device)

    is_random = dataset == "random"
    if is_random:
        outputs = outputs or RANDOM_OUTPUTS
        x, y = _draw_random(rows, features or RANDOM_FEATURES, classes=max(2, outputs))
    else:
        _refuse_widths(dataset, features, outputs)
        x, y = _load_named(dataset)
        outputs = int(y.max()) + 1

    examples = Examples(x.astype(np.float32), y.astype(np.int64))
    # A random set may have classes that are too rare to stratify.
    training, test = examples.divide(0, stratify=not is_random)
    training, test = standardise(training, test)
    x_train, y_train = training.to(device)
    x_test, y_test = test.to(device)
    return Data(x_train, y_train, x_test, y_test, outputs)


def check_sizes(data: Data, *, rows: int, trees: int, depth: int) -> None:
    """Refuse sizes at which even the shallowest layer, of this depth, could not be measured.

    Raises:
        CommandError: They would not fit in the device's memory.
    """
    device = data.x_train.device
    widths = f"{data.features} features and {data.outputs} outputs"
    weight_bytes = _least_weight_bytes(data, trees, depth)
    check_memory(weight_bytes, device, f"--trees {trees} at depth {depth}, with {widths},")

    row_bytes = BATCH_COPIES * torch.float32.itemsize * (data.features + data.outputs)
    # The leaves reached are counted for each row and tree, and converted to float64.
    row_bytes += trees * (torch.int64.itemsize + torch.float64.itemsize)
    options = f"--rows {rows} with --trees {trees}, {widths},"
    check_memory(weight_bytes + rows * row_bytes, device, options)


def train_layer(
    data: Data, *, trees: int, depth: int, gamma: float, routing: str, backend: str, batches: int
) -> tuple[TreeEnsemble, float]:
    """Train a layer in float32, whichever dtype will be measured.

    Args:
        data: The data set.
        trees: As for `TreeEnsemble`.
        depth: As for `TreeEnsemble`.
        gamma: As for `TreeEnsemble`.
        routing: As for `TreeEnsemble`.
        backend: As for `TreeEnsemble`.
        batches: The number of training steps.

    Returns:
        The layer, and its accuracy on the test rows, or for a numeric target its R².

    Raises:
        MemoryError: Measuring the layer would not fit in the device's memory.
    """
    device = data.x_train.device
    # On a CPU, the system would kill the process without raising anything.
    if _least_weight_bytes(data, trees, depth) > available_bytes(device):
        raise MemoryError

    torch.manual_seed(0)
    layer = TreeEnsemble(
        data.features, data.outputs, trees, depth, routing=routing, backend=backend, device=device
    )
    optimizer = torch.optim.Adam(layer.param_groups(LEARNING_RATE), fused=True)
    # Gamma is set last, so that every gamma starts from gamma 1's weights and learning rate. If
    # those were scaled with gamma, they would cancel its effect.
    layer.gamma = gamma

    model: nn.Module = layer
    if data.has_classes and data.outputs == 1:
        # A single output is the log-odds of two classes, so the other class's logit is zero.
        model = nn.Sequential(layer, nn.ZeroPad1d((1, 0)))
    row_indices = random_batches(data.x_train, batches, BATCH_SIZE)
    loss = cross_entropy if data.has_classes else squared_error
    train(model, data.x_train, data.y_train, optimizer, row_indices, loss=loss)

    with torch.no_grad():
        predicted = model(data.x_test)
    if not data.has_classes:
        return layer, float(r2_score(data.y_test.cpu(), predicted.cpu()))
    is_correct = predicted.argmax(1) == data.y_test
    return layer, is_correct.double().mean().item()


def _least_weight_bytes(data: Data, trees: int, depth: int) -> int:
    # A GPU raises when it is full, so there it is safe to try whatever can be trained.
    copies = TRAINING_COPIES if data.x_train.is_cuda else WEIGHT_COPIES
    return copies * torch.float32.itemsize * trees * 2**depth * (data.features + data.outputs)


def _refuse_widths(name: str, features: int, outputs: int) -> None:
    if features or outputs:
        raise ValueError(f"--features and --outputs need --dataset random; {name} has its own")


def _load_user_table(table: UserTable, device: torch.device) -> Data:
    examples = table.examples
    # Stratifying needs a row of each class in both parts.
    can_stratify = examples.has_classes and np.bincount(examples.y).min() >= LEAST_STRATUM_ROWS
    training, test = encode(*examples.divide(0, stratify=can_stratify))
    if not examples.has_classes:
        # The learning rate suits targets of about 1.
        scaler = StandardScaler().fit(training.y[:, None])
        training, test = (
            Examples(x, scaler.transform(y[:, None]).astype(np.float32))
            for x, y in (training, test)
        )
    return Data(*training.to(device), *test.to(device), outputs=len(table.class_names) or 1)


def _draw_random(batch_rows: int, features: int, classes: int) -> tuple[np.ndarray, np.ndarray]:
    """Normal features, labelled by the largest of some random linear functions."""
    generator = np.random.default_rng(0)
    rows = max(RANDOM_LEAST_ROWS, 2 * batch_rows)
    numbers = DATA_COPIES * rows * features + (rows + features) * classes
    options = f"--rows {batch_rows} with --features {features} and --outputs {classes}"
    check_memory(torch.float32.itemsize * numbers, torch.device("cpu"), options)

    x = generator.standard_normal((rows, features), np.float32)
    weights = generator.standard_normal((features, classes), np.float32)
    return x, (x @ weights).argmax(1)


def _load_named(dataset: str) -> tuple[np.ndarray, np.ndarray]:
    if dataset == "digits":
        return load_digits(return_X_y=True)
    if dataset in PMLB_CLASSIFICATION:
        return load_pmlb(dataset)
    if Path(dataset).is_file():
        raise ValueError(f"--dataset {dataset} is a file, so it needs --target COLUMN")
    names = ", ".join(["random", "digits", *PMLB_CLASSIFICATION])
    raise ValueError(f"--dataset must be one of {names}, or a file; got {dataset!r}")
