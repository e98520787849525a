"""The statistical test by which pruning decides whether the two sides of a split differ."""

import torch
from torch import Tensor

# Directions of less variance are dropped: targets that add up to a constant have one such.
MIN_VARIANCE = 1e-8


def p_value(membership: Tensor, share: Tensor, targets: Tensor) -> float:
    """Tests the hypothesis that, among a node's rows, going left says nothing about the targets.

    It is the score test of their covariance. With hard routing and classes, it is Pearson's
    chi-squared test.

    Args:
        membership: [rows], how much of each row reaches the node.
        share: [rows], how much of that goes left.
        targets: [rows, targets], one-hot for classes.

    Returns:
        The p-value, which is 1 if the shares or the targets are constant.
    """
    weight = membership / membership.sum()
    contrast = membership * (share - weight @ share)
    is_one_hot = (targets.count_nonzero(1) == 1).all() and (targets.sum(1) == 1).all()
    if is_one_hot:
        return _test_classes(weight, contrast, targets)
    return _test_real_targets(weight, contrast, targets)


def _test_classes(weight: Tensor, contrast: Tensor, targets: Tensor) -> float:
    """The covariance of classes has a known inverse, which saves a cost cubic in their number."""
    frequency = weight @ targets
    is_present = frequency > 0
    score = (contrast @ targets)[is_present]
    variances = frequency[is_present]
    return _chi_squared(score, variances, contrast, degrees_of_freedom=len(variances) - 1)


def _test_real_targets(weight: Tensor, contrast: Tensor, targets: Tensor) -> float:
    """Takes the score along the principal directions of the standardised targets."""
    # Subtracting a row first makes a constant target exactly zero, which its mean might not.
    centred = targets - targets[0]
    centred = centred - weight @ centred
    std = (weight @ centred.square()).sqrt()
    standardised = centred[:, std > 0] / std[std > 0]
    if not standardised.numel():
        return 1.0
    variances, directions = torch.linalg.eigh(standardised.T @ (weight[:, None] * standardised))
    varies = variances > MIN_VARIANCE
    score = contrast @ standardised @ directions[:, varies]
    return _chi_squared(score, variances[varies], contrast, degrees_of_freedom=int(varies.sum()))


def _chi_squared(
    score: Tensor, variances: Tensor, contrast: Tensor, degrees_of_freedom: int
) -> float:
    if not degrees_of_freedom or not contrast.any():
        return 1.0
    statistic = (score.square() / variances).sum() / contrast.square().sum()
    # The upper tail of the chi-squared distribution is this incomplete gamma function.
    shape = statistic.new_tensor(degrees_of_freedom / 2)
    return torch.special.gammaincc(shape, statistic / 2).item()
