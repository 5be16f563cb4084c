"""Plots scikit-learn's two sample photographs and their segments, each in its mean color. Requires matplotlib.

python examples/segment_photographs.py [output.jpg]
"""

import sys

import matplotlib.pyplot as plt
import numpy as np
from scipy.ndimage import mean
from sklearn.datasets import load_sample_images

from fastml.cluster import segment_image

figure, axes_grid = plt.subplots(2, 3, figsize=(12, 5.8), layout="constrained")
for axes_row, image in zip(axes_grid, load_sample_images().images, strict=True):
    axes_row[0].imshow(image)
    for axes, n_segments, connected in (axes_row[1], 8, False), (axes_row[2], 30, True):
        labels = segment_image(image, n_segments, connected=connected)
        channels = np.moveaxis(image, 2, 0)
        mean_colors = np.column_stack([mean(channel, labels, np.arange(n_segments)) for channel in channels])
        axes.imshow(mean_colors[labels] / 255)
        axes.set_title(f"{n_segments} segments, connected={connected}")
    for axes in axes_row:
        axes.set_axis_off()

if len(sys.argv) > 1:
    figure.savefig(sys.argv[1], dpi=80)
else:
    plt.show()
