"""Train a U-Net to find the digit 0 in mosaics of 4 x 4 digits."""

from sklearn.datasets import load_digits

from dbnpipe import Segmenter


def create_mosaics(images):
    grids = images[: len(images) // 16 * 16].reshape(-1, 4, 4, 8, 8)
    return grids.swapaxes(2, 3).reshape(-1, 32, 32)


digits = load_digits()
X = create_mosaics(digits.images)
y = create_mosaics((digits.images > 4) & (digits.target == 0)[:, None, None])
model = Segmenter(depth=2, n_iter=10, random_state=0).fit(X[:90], y[:90])
print(f"mean Jaccard index {model.score(X[90:], y[90:]):.3f}")
