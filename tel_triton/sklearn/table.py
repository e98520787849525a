"""The name under which pickled estimators hold `Column`. Its code is in `preprocessing.columns`."""

from .preprocessing.columns import Column

__all__ = ["Column"]

# New pickles use this name too, so that the stored format does not depend on the folders.
Column.__module__ = __name__
