"""Trains a small CNN on handwritten digits, with each rank taking a share of every batch.

Start it with: mpiexec -n 2 --bind-to none python examples/data_parallel.py
"""

import time

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm import trange

import hotgrad as hg
from hotgrad import distributed, nn

EPOCHS = 20
BATCH = 64


def main():
    rank, size = distributed.rank(), distributed.size()
    images, labels = load_digits(return_X_y=True)
    images = (images / 16).astype(np.float32).reshape(-1, 1, 8, 8)
    train_x, test_x, train_y, test_y = train_test_split(images, labels, random_state=0)

    hg.random.seed(0)
    model = nn.Sequential(
        *(nn.Conv2d(1, 32, 3, padding=1), nn.ReLU(), nn.Conv2d(32, 64, 3, padding=1), nn.ReLU()),
        *(nn.MaxPool2d(2), nn.Flatten(), nn.Linear(64 * 4 * 4, 10)),
    )
    optimizer = distributed.DistributedOptimizer(hg.optim.Adam(model.parameters(), lr=3e-3))

    @hg.function
    def train_step(x, y):
        with hg.GradientTape() as tape:
            loss = hg.softmax_cross_entropy(model(x), y, label_smoothing=0.1)
        optimizer.step(tape.gradient(loss, optimizer.params))
        return loss

    rng = np.random.default_rng(0)  # the same on every rank, so their shares do not overlap
    share = max(BATCH // size, 1)
    batches = len(train_x) // (share * size)
    progress = trange(EPOCHS, unit="epoch", disable=rank > 0)
    start = time.perf_counter()
    for _ in progress:
        order = rng.permutation(len(train_x))[: batches * size * share]
        for rows in order.reshape(batches, size, share)[:, rank]:
            loss = train_step(train_x[rows], train_y[rows])
        progress.set_postfix(loss=f"{distributed.all_reduce(loss).item():.3f}", refresh=False)
    seconds = time.perf_counter() - start

    if rank == 0:
        accuracy = np.mean(hg.argmax(model(test_x), axis=1).numpy() == test_y)
        print(f"Held-out accuracy: {accuracy:.1%} of {len(test_y)} images")
        print(f"Images a second: {EPOCHS * order.size / seconds:,.0f}")
        print(f"Ranks: {size}, threads for each: {hg.get_num_threads()}")


if __name__ == "__main__":
    main()
