"""Pretrain stacked RBMs, unroll them into an autoencoder, and compare its codes with PCA's."""

import numpy as np
from sklearn.datasets import load_digits
from sklearn.decomposition import PCA
from sklearn.model_selection import train_test_split

from dbnpipe import DeepAutoencoder

X_train, X_test = train_test_split(load_digits().data, random_state=0)
autoencoder = DeepAutoencoder(layers=(200, 100, 4), random_state=0).fit(X_train)
for model in (autoencoder, PCA(4).fit(X_train)):
    reconstructions = model.inverse_transform(model.transform(X_test))
    print(type(model).__name__, f"squared error {np.mean((reconstructions - X_test) ** 2):.2f}")
