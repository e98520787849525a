"""Pickles that name a module by the path that it had in an earlier release still open."""

import pickle

import pytest
from cases import python

import tel_triton as tel
from tel_triton.routing.formula import Formula

# Earlier releases wrote these bytes. Lists stand in for tensors, to keep them short.
SPARSITY_REPORT = (
    b"\x80\x02ctel_triton.sparsity\nSparsityReport\nq\x00(G?\xf8\x00\x00\x00\x00\x00\x00"
    b"G?\xe0\x00\x00\x00\x00\x00\x00K\x02G?\xd0\x00\x00\x00\x00\x00\x00]q\x01]q\x02(K\x03K\x00eatq"
    b"\x03\x81q\x04."
)
DECISION_PATH_IN_PATHS = (
    b"\x80\x02ctel_triton.paths\nDecisionPath\nq\x00(]q\x01K\x00a]q\x02K\x01a]q\x03K\x02a]q\x04"
    b"G?\xe0\x00\x00\x00\x00\x00\x00atq\x05\x81q\x06."
)
DECISION_PATH_IN_REFERENCE = (
    b"\x80\x02ctel_triton.reference\nDecisionPath\nq\x00(]q\x01K\x00a]q\x02K\x01a]q\x03K\x02a]q\x04"
    b"G?\xe0\x00\x00\x00\x00\x00\x00atq\x05\x81q\x06."
)
DECISION_PATH_FUNCTION = b"\x80\x02ctel_triton.paths\ndecision_path\nq\x00."
FORMULA = b"\x80\x02ctel_triton.formula\nFormula\nq\x00K\x01)K\x00\x85q\x01\x87q\x02\x81q\x03."


@pytest.mark.parametrize(
    ("stored", "expected"),
    [
        (SPARSITY_REPORT, tel.SparsityReport(1.5, 0.5, 2, 0.25, [[3, 0]])),
        (DECISION_PATH_IN_PATHS, tel.DecisionPath([0], [1], [2], [0.5])),
        (DECISION_PATH_IN_REFERENCE, tel.DecisionPath([0], [1], [2], [0.5])),
        (DECISION_PATH_FUNCTION, tel.decision_path),
        (FORMULA, Formula(1, (), (0,))),
    ],
    ids=["report", "path of version 0.1", "path", "function", "formula"],
)
def test_an_old_pickle_opens(stored, expected):
    loaded = pickle.loads(stored)
    assert type(loaded) is type(expected)
    assert loaded == expected


def test_an_old_pickle_opens_before_the_package_is_imported():
    output = python("-c", f"import pickle; print(pickle.loads({SPARSITY_REPORT!r}).hard_gap)")
    assert float(output) == 0.25
