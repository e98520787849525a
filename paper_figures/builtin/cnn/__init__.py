"""Figures and tables of the layer as the head of a convolutional network."""

DATASET_TITLES = {"mnist": "MNIST", "fashion-mnist": "Fashion-MNIST", "cifar-10": "CIFAR-10"}
