import pytest


@pytest.fixture(params=["any order", "deterministic"])
def either_mode(request):
    if request.param == "deterministic":
        request.getfixturevalue("deterministic")


@pytest.fixture(
    params=[(True, False), (True, True), (False, True)],
    ids=["sum", "sum in order", "per tree in order"],
)
def sum_trees(request):
    if request.param[1]:
        request.getfixturevalue("deterministic")
    return request.param[0]
