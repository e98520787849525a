"""The parts of `TreeEnsemble`."""
