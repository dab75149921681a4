"""Fit a softmax classifier to the Iris flowers with SciPy's trust-region Newton method.

SciPy drives the search; hotgrad gives it exact gradients and Hessian-vector products.
"""

import numpy as np
from scipy import optimize
from sklearn.datasets import load_iris

import hotgrad as hg

PENALTY = 0.01


def fit(features, labels):
    """Minimise the mean cross-entropy plus an L2 penalty; return the weights, bias and result."""
    classes = int(labels.max()) + 1

    def unpack(theta):
        return theta[classes:].reshape(-1, classes), theta[:classes]

    def loss(theta):
        weights, bias = unpack(theta)
        cross_entropy = hg.softmax_cross_entropy(features @ weights + bias, labels)
        return cross_entropy + PENALTY / 2 * hg.sum(weights**2)

    def loss_and_gradient(theta):
        value, gradient = hg.value_and_grad(loss)(theta)
        return value.item(), gradient.numpy()

    result = optimize.minimize(
        loss_and_gradient,
        np.zeros((features.shape[1] + 1) * classes),
        jac=True,
        hessp=lambda theta, direction: hg.hvp(loss, theta, direction).numpy(),
        method="trust-ncg",
        options={"gtol": 1e-7},
    )
    return *unpack(result.x), result


def main():
    features, labels = load_iris(return_X_y=True)
    weights, bias, result = fit(features, labels)
    accuracy = np.mean(np.argmax(features @ weights + bias, axis=1) == labels)
    print(result.message)
    print(f"loss {result.fun:.6f} after {result.nit} steps; training accuracy {accuracy:.1%}")


if __name__ == "__main__":
    main()
