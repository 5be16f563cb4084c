"""Classifies digits with NDC-KNN+, and plots the neighbors of the test images farthest_queries from the training set.

Requires torch and matplotlib.

python examples/similar_digits.py [output.png]
"""

import sys

import matplotlib.pyplot as plt
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from fastml.neural import NDCKNNClassifier

digits = load_digits()
X, X_test, y, y_test = train_test_split(digits.images, digits.target, random_state=0)
model = NDCKNNClassifier(random_state=0, verbose=True).fit(X, y)
scan_fraction = model.index_.scan_fraction(model.codes_.transform(X_test))
print(f"Accuracy {model.score(X_test, y_test):.3f}, computing {scan_fraction:.0%} of the distances")

distances, neighbors = model.kneighbors(X_test)
farthest_queries = distances[:, 0].argsort()[-4:]
figure, axes_grid = plt.subplots(4, 6, figsize=(7, 5.4), layout="constrained")
for axes_row, query in zip(axes_grid, farthest_queries, strict=True):
    images = [X_test[query], *X[neighbors[query]]]
    titles = [f"query: {y_test[query]}", *y[neighbors[query]]]
    for axes, image, title in zip(axes_row, images, titles, strict=True):
        axes.imshow(image, cmap="gray_r")
        axes.set(title=title, xticks=[], yticks=[])

if len(sys.argv) > 1:
    figure.savefig(sys.argv[1], dpi=80)
else:
    plt.show()
