"""What the dense algorithm's tests share."""

import pytest


@pytest.fixture
def arguments_of(launches):
    """A function from a kernel's name to the named arguments of each of its launches so far."""

    def find(kernel):
        return [arguments for name, _, arguments in launches if name == kernel]

    return find
