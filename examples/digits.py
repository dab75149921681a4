"""Trains a small classifier on scikit-learn's 8x8 handwritten digits."""

import time

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm import trange

import hotgrad as hg

EPOCHS = 60
BATCH = 32
HIDDEN = 256


def dense_layer(inputs, outputs, rng):
    weight = rng.normal(scale=(2 / inputs) ** 0.5, size=(inputs, outputs))
    return hg.Variable(weight.astype(np.float32)), hg.Variable(np.zeros(outputs, np.float32))


def main():
    images, labels = load_digits(return_X_y=True)
    images = (images / 16).astype(np.float32)
    train_x, test_x, train_y, test_y = train_test_split(images, labels, random_state=0)

    rng = np.random.default_rng(0)
    w1, b1 = dense_layer(images.shape[1], HIDDEN, rng)
    w2, b2 = dense_layer(HIDDEN, 10, rng)
    optimizer = hg.optim.Adam([w1, b1, w2, b2], lr=2e-3)

    def predict(x):
        return hg.bias_add(hg.relu(hg.bias_add(x @ w1, b1)) @ w2, b2)

    @hg.function
    def train_step(x, y):
        with hg.GradientTape() as tape:
            loss = hg.softmax_cross_entropy(predict(x), y, label_smoothing=0.1)
        optimizer.step(tape.gradient(loss, optimizer.params))
        return loss

    batches = len(train_x) // BATCH
    progress = trange(EPOCHS, unit="epoch")
    start = time.perf_counter()
    for _ in progress:
        for rows in rng.permutation(len(train_x))[: batches * BATCH].reshape(batches, BATCH):
            loss = train_step(train_x[rows], train_y[rows])
        progress.set_postfix(loss=f"{loss.item():.3f}", refresh=False)
    seconds = time.perf_counter() - start

    accuracy = np.mean(hg.argmax(predict(test_x), axis=1).numpy() == test_y)
    config = hg.get_config()
    print(f"Held-out accuracy: {accuracy:.1%} of {len(test_y)} images")
    print(f"Steps a second: {EPOCHS * batches / seconds:,.0f}")
    print(f"Instruction set: {config['isa']}, threads: {config['threads']}")


if __name__ == "__main__":
    main()
