"""examples/minimize.py finds the optimum that scikit-learn finds."""

import runpy
from pathlib import Path

import numpy as np
from sklearn.datasets import load_iris
from sklearn.linear_model import LogisticRegression


def test_the_fit_is_scikit_learns(capsys):
    path = Path(__file__).parents[1] / "examples" / "minimize.py"
    example = runpy.run_path(str(path), run_name="__main__")
    assert "successfully" in capsys.readouterr().out

    features, labels = load_iris(return_X_y=True)
    weights, _, _ = example["fit"](features, labels)
    strength = 1 / (example["PENALTY"] * len(labels))
    peer = LogisticRegression(C=strength, solver="newton-cg", tol=1e-10).fit(features, labels)
    np.testing.assert_allclose(weights, peer.coef_.T, atol=1e-4)
