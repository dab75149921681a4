"""Makes common calls of SciPy and scikit-learn on tensors, and prints how each went, as JSON.

It runs in a process of its own, since SciPy reads SCIPY_ARRAY_API when it is imported.
"""

import json
from functools import partial
from operator import attrgetter

import numpy as np
import scipy
import sklearn
from sklearn import (
    cluster,
    decomposition,
    discriminant_analysis,
    linear_model,
    metrics,
    model_selection,
    naive_bayes,
    preprocessing,
)

import hotgrad as hg

RANDOM = np.random.default_rng(0)
X = RANDOM.standard_normal((30, 5)) * [5, 4, 3, 2, 1]
CLASSES = (X[:, 1] + 3 * RANDOM.standard_normal(30) > 0).astype(np.int64)


def chances(x):
    return 1 / (2 + x[:, 0] ** 2)


def of_scipy(names, call):
    return {x: partial(lambda f, x, _: call(f, x), attrgetter(x)(scipy)) for x in names.split()}


def of_sklearn(module, names, call):
    return {name: partial(call, getattr(module, name)) for name in names.split()}


CALLS = {
    **of_scipy(
        """special.softmax special.log_softmax special.logsumexp special.expit special.erf
        special.gammaln stats.zscore stats.skew stats.kurtosis stats.sem stats.gmean stats.entropy
        integrate.trapezoid integrate.cumulative_trapezoid integrate.simpson fft.rfft fft.dct""",
        lambda f, x: f(chances(x)),
    ),
    **of_scipy("special.xlogy signal.convolve", lambda f, x: f(x[:, 1], chances(x))),
    **of_scipy("stats.pearsonr stats.ttest_ind", lambda f, x: f(x[:, 0], x[:, 1]).pvalue),
    **of_scipy("stats.moment ndimage.gaussian_filter", lambda f, x: f(x, 3)),
    **of_scipy("stats.describe", lambda f, x: f(x).variance),
    **of_scipy("linalg.solve", lambda f, x: f(x[:5], x[5])),
    **{
        f'PCA(svd_solver="{solver}")': lambda x, c, solver=solver: (
            decomposition.PCA(2, svd_solver=solver).fit(x).transform(x)
        )
        for solver in ("full", "covariance_eigh")
    },
    **of_sklearn(
        preprocessing,
        "StandardScaler MinMaxScaler MaxAbsScaler Normalizer Binarizer PolynomialFeatures",
        lambda f, x, c: f().fit_transform(x),
    ),
    **of_sklearn(preprocessing, "KernelCenterer", lambda f, x, c: f().fit_transform(x @ x.T)),
    **of_sklearn(preprocessing, "LabelEncoder", lambda f, x, c: f().fit_transform(c)),
    **of_sklearn(
        linear_model, "Ridge", lambda f, x, c: f(solver="svd").fit(x, chances(x)).predict(x)
    ),
    **of_sklearn(
        linear_model, "LinearRegression", lambda f, x, c: f().fit(x, chances(x)).predict(x)
    ),
    **{
        kind.__name__: lambda x, c, kind=kind: kind().fit(x, c).predict_proba(x)
        for kind in (
            linear_model.LogisticRegression,
            discriminant_analysis.LinearDiscriminantAnalysis,
            naive_bayes.GaussianNB,
        )
    },
    **of_sklearn(cluster, "KMeans", lambda f, x, c: f(2, random_state=0).fit_predict(x)),
    **of_sklearn(model_selection, "train_test_split", lambda f, x, c: f(x, random_state=0)[0]),
    **of_sklearn(
        metrics, "accuracy_score f1_score confusion_matrix", lambda f, x, c: f(c[1:], c[:-1])
    ),
    **of_sklearn(metrics, "log_loss roc_auc_score", lambda f, x, c: f(c, chances(x))),
    **of_sklearn(
        metrics,
        "mean_squared_error mean_absolute_error r2_score",
        lambda f, x, c: f(x[:, 0], x[:, 1]),
    ),
    **of_sklearn(
        metrics.pairwise,
        "cosine_similarity euclidean_distances rbf_kernel linear_kernel",
        lambda f, x, c: f(x),
    ),
}


def on_tensors(call, x):
    with sklearn.config_context(array_api_dispatch=True):
        return call(x, hg.tensor(CLASSES))


def outcome(name, call):
    """The row of the manual's table. A value or a gradient that is not NumPy's is an error."""
    expected = call(X, CLASSES)
    try:
        found = on_tensors(call, hg.tensor(X))
    except TypeError as error:
        return "assigns" if "x[key] = value" in str(error) else "fails"
    np.testing.assert_allclose(np.asarray(found), expected, 1e-9, 1e-10, err_msg=name)
    if not isinstance(found, hg.Tensor) or found.dtype.kind != "f":
        return "values"
    weights, step = RANDOM.standard_normal(found.shape), 1e-6 * RANDOM.standard_normal(X.shape)
    try:
        gradient = hg.grad(lambda x: hg.sum(on_tensors(call, x) * weights))(hg.tensor(X))
    except TypeError:
        return "values"
    change = np.sum((call(X + step, CLASSES) - call(X - step, CLASSES)) * weights) / 2
    np.testing.assert_allclose(np.sum(gradient.numpy() * step), change, 1e-5, err_msg=name)
    return "gradients"


if __name__ == "__main__":
    hg.set_default_dtype("float64")  # which scikit-learn averages booleans in
    print(json.dumps({name: outcome(name, call) for name, call in CALLS.items()}))
