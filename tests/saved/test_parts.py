"""Format-1 data that is stored outside a complete model fixture."""

import pickle
from pathlib import Path

from numpy.testing import assert_allclose, assert_array_equal

from fastml.neural._networks import NETWORKS
from tests.saved.test_saved import load_fixture

FORMAT_1 = Path(__file__).parent / "format_1"


def test_resnet18_state_dict_keys_and_shapes_match_format_1():
    # A complete "resnet18" fixture would take 45 MB.
    state_dict = NETWORKS["resnet18"]((3, 32, 32), 10).state_dict()
    actual = [f"{name} {list(tensor.shape)}" for name, tensor in state_dict.items()]
    assert actual == (FORMAT_1 / "parts/resnet18_state_dict.txt").read_text().splitlines()


def test_separately_pickled_tree_structure_loads():
    expected = load_fixture(FORMAT_1 / "tree.pickle.gz")[0].tree_
    actual = pickle.loads((FORMAT_1 / "parts/tree_structure.pickle").read_bytes())
    for name in "children_left", "threshold", "value", "levels", "level_starts", "levels_go_to_left":
        assert_array_equal(getattr(actual, name), getattr(expected, name))


def test_separately_pickled_explanation_loads():
    model, texts, _ = load_fixture(FORMAT_1 / "text.pickle.gz")
    expected = model.explain(texts[0])
    actual = pickle.loads((FORMAT_1 / "parts/explanation.pickle").read_bytes())
    assert actual.label == expected.label
    assert [item.term for item in actual.terms] == [item.term for item in expected.terms]
    assert_allclose([item.weight for item in actual.documents], [item.weight for item in expected.documents])
