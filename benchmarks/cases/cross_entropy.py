"""Each row's cross-entropy and its gradient, in the peers, which have no one call for both."""

import numpy as np


def _numpy(logits, labels):
    rows = np.arange(len(labels))
    shifted = logits - logits.max(axis=1, keepdims=True)
    picked = shifted[rows, labels]
    gradient = np.exp(shifted, out=shifted)
    totals = gradient.sum(axis=1)
    gradient *= (1 / totals)[:, None]
    gradient[rows, labels] -= 1
    return np.log(totals) - picked, gradient


# Going through PyTorch's autograd is slower than either of these.
def _torch_by_log_softmax(logits, labels):
    log_probabilities, column = logits.log_softmax(1), labels.unsqueeze(1)
    loss = log_probabilities.gather(1, column).neg_().squeeze(1)
    return loss, log_probabilities.exp_().scatter_(1, column, -1, reduce="add")


def _torch_in_place(logits, labels):
    shifted, column = logits - logits.amax(1, keepdim=True), labels.unsqueeze(1)
    picked = shifted.gather(1, column)
    totals = shifted.exp_().sum(1, keepdim=True)
    gradient = shifted.div_(totals).scatter_(1, column, -1, reduce="add")
    return totals.log_().sub_(picked).squeeze(1), gradient


def _jax_by_optax(logits, labels):
    import jax
    from optax import softmax_cross_entropy_with_integer_labels as cross_entropy

    loss, pull_back = jax.vjp(lambda logits: cross_entropy(logits, labels), logits)
    return loss, *pull_back(jax.numpy.ones_like(loss))


def _jax_by_softmax(logits, labels):
    import jax

    places = jax.numpy.arange(len(labels)), labels
    return jax.nn.logsumexp(logits, 1) - logits[places], jax.nn.softmax(logits).at[places].add(-1)


CROSS_ENTROPIES = {
    "numpy": [_numpy],
    "torch": [_torch_by_log_softmax, _torch_in_place],
    "jax.numpy": [_jax_by_optax, _jax_by_softmax],
}
