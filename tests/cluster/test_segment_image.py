import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from scipy import ndimage
from scipy.spatial.distance import cdist

from fastml._core.threads import Executor
from fastml.cluster import segment_image
from fastml.cluster._spanning.segmentation import _build_grid_mst
from tests.cluster.test_spanning_tree import compute_prim_lengths

CONVERSIONS = {
    "uint16": lambda pixels: pixels.astype(np.uint16),
    "12-bit": lambda pixels: pixels * np.uint16(16),
    "16-bit big-endian": lambda pixels: (pixels * np.uint16(257)).astype(">u2"),
    "int8": lambda pixels: (pixels.astype(int) - 128).astype(np.int8),
    "int16": lambda pixels: pixels.astype(np.int16) * 3 - 1000,
    "list": lambda pixels: pixels.tolist(),
    "int64 beyond 2^53": lambda pixels: pixels.astype(np.int64) - 2**62,
    "uint64 beyond 2^63": lambda pixels: pixels + np.uint64(2**63),
    "float32 to 255": lambda pixels: pixels.astype(np.float32),
    "float32 to 1": lambda pixels: pixels / np.float32(255),
    "float64 to 1": lambda pixels: pixels / 255,
    "float64 near overflow": lambda pixels: (pixels - 128.0) * 2.0**1016,
    "Fortran order": np.asfortranarray,
}


def make_texture(n_channels):
    """Return a smooth uint8 image, whose segments depend on every detail of the scaling."""
    noise = np.random.default_rng(0).normal(size=(24, 30, n_channels))
    return (128 + 150 * ndimage.gaussian_filter(noise, (2, 2, 0))).astype(np.uint8)


def make_rectangle_mask():
    mask = np.zeros((24, 30), bool)
    mask[5:18, 4:15] = True
    return mask


@pytest.mark.parametrize("connected", [False, True])
def test_segment_image_recovers_regions_in_every_image_format(connected):
    expected = np.zeros((30, 40), int)
    expected[:, 25:] = 1
    expected[10:22, 5:18] = 2
    palette = np.array([[200, 30, 30], [30, 200, 30], [30, 30, 200]])
    noise = np.random.default_rng(0).integers(9, size=(30, 40, 3))
    pixels = (palette[expected] + noise).astype(np.uint8)
    pillow_image = Image.fromarray(pixels)
    for image in (
        pixels,
        pixels / 255,
        pixels * np.uint16(257),
        pillow_image,
        *(pillow_image.convert(mode) for mode in ("RGBA", "L", "CMYK")),
        pillow_image.quantize(),
    ):
        assert_array_equal(segment_image(image, 3, connected=connected), expected)


def test_grid_mst_matches_prim_and_gives_connected_segments():
    image = np.random.default_rng(0).integers(4, size=(12, 15, 2)) / 4
    coordinates = np.indices((12, 15)).reshape(2, -1).T
    colors = image.reshape(-1, 2)
    is_adjacent = cdist(coordinates, coordinates) == 1
    distances = np.where(is_adjacent, np.hypot(cdist(colors, colors), 0.1), np.inf)
    assert_allclose(np.sort(_build_grid_mst(image, 0.1, Executor()).lengths), compute_prim_lengths(distances))
    segments = segment_image(image, 7, connected=True)
    region_counts = [ndimage.label(segments == segment)[1] for segment in range(7)]
    assert region_counts == [1] * 7


@pytest.mark.parametrize("connected", [False, True])
@pytest.mark.parametrize("n_channels", [1, 3])
@pytest.mark.parametrize("conversion", CONVERSIONS)
def test_segments_are_independent_of_dtype_and_value_range(conversion, n_channels, connected):
    pixels = make_texture(n_channels)
    expected = segment_image(pixels, 9, connected=connected)
    assert_array_equal(segment_image(CONVERSIONS[conversion](pixels), 9, connected=connected), expected)


def test_segments_are_independent_of_pillow_mode_and_opaque_alpha():
    pixels = make_texture(1)[..., 0]
    images = [Image.fromarray(pixels.astype(dtype)) for dtype in (np.uint8, np.uint16, np.int32, np.float32)]
    for image in *images, images[0].convert("LA"), images[0].convert("LA").convert("La"):
        assert_array_equal(segment_image(image, 9), segment_image(pixels, 9))
    colors = make_texture(3)
    assert_array_equal(segment_image(Image.fromarray(colors).convert("RGBA"), 9), segment_image(colors, 9))


@pytest.mark.parametrize("connected", [False, True])
@pytest.mark.parametrize("n_channels", [1, 3])
def test_colors_of_transparent_pixels_are_ignored(n_channels, connected):
    mask = make_rectangle_mask()
    clean = np.dstack([make_texture(n_channels), np.full(mask.shape, 255, np.uint8)]) * mask[..., None]
    expected = segment_image(clean, 5, connected=connected)
    pixels = clean.copy()
    pixels[~mask, :-1] = np.random.default_rng(0).integers(256, size=((~mask).sum(), n_channels))
    floats = pixels / 255
    floats[~mask, 0] = np.nan
    for image in pixels, floats, pixels * np.uint16(257), Image.fromarray(pixels):
        assert_array_equal(segment_image(image, 5, connected=connected), expected)
    assert_array_equal(segment_image(pixels, 2, connected=connected), mask)


@pytest.mark.parametrize(("n_channels", "dtype"), [(1, np.uint8), (1, np.uint16), (3, np.uint8)])
def test_transparent_color_of_pillow_image_is_ignored(n_channels, dtype):
    mask = make_rectangle_mask()
    pixels = (make_texture(n_channels) * mask[..., None]).astype(dtype)
    image = Image.fromarray(pixels.squeeze())
    image.info["transparency"] = 0 if n_channels == 1 else (0, 0, 0)
    assert_array_equal(segment_image(image, 5), segment_image(np.dstack([pixels, mask]), 5))


@pytest.mark.parametrize("connected", [False, True])
def test_saturated_pixel_does_not_decide_the_segments(connected):
    mask = make_rectangle_mask()
    pixels = np.where(mask, 200, 50) + np.random.default_rng(0).integers(9, size=mask.shape)
    pixels[10, 10] = 65535
    assert_array_equal(segment_image(pixels.astype(np.uint16), 2, connected=connected), mask)


@pytest.mark.parametrize("image", [np.zeros((4, 4)), np.ones((4, 4), bool), np.zeros((4, 4, 4), np.uint8)])
def test_constant_image_is_segmented_by_position(image):
    assert segment_image(image, 3).max() == 2


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (np.ones((3, 9, 9)), "shape"),
        (np.ones((4, 4), complex), "dtype; got complex128"),
        (np.full((4, 4), np.inf), "finite; got inf"),
        (np.full((4, 4), np.nan), "finite; got NaN"),
    ],
)
def test_segment_image_rejects_invalid_image(image, message):
    with pytest.raises((TypeError, ValueError), match=message):
        segment_image(image, 2)
