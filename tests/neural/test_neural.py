import pickle

import joblib
import numpy as np
import pytest
import skops.io
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import load_digits
from sklearn.utils.estimator_checks import parametrize_with_checks
from torch import nn

from fastml.neural import NDCKNNClassifier, NeuralCodes
from fastml.neural._training import apply_random_shift
from tests.subprocess_utils import run_script

IMAGES = load_digits().images.astype(np.uint8)
LABELS = load_digits().target
COLOR_IMAGES = np.random.default_rng(0).integers(0, 256, (24, 3, 16, 16), np.uint8)
COLOR_LABELS = np.arange(24) % 2


def make_custom_module():
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 7), nn.ReLU(inplace=True), nn.Dropout(), nn.Linear(7, 10))


@parametrize_with_checks([NeuralCodes(epochs=3, random_state=0), NDCKNNClassifier(3, epochs=3, random_state=0)])
def test_estimators_pass_scikit_learn_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("X", [IMAGES, IMAGES.reshape(-1, 64)], ids=["images", "tabular"])
def test_classifier_is_accurate_on_digits_and_scans_a_fraction_of_them(X):
    X_test = X[1::2]
    y_test = LABELS[1::2]
    model = NDCKNNClassifier(epochs=15, random_state=0).fit(X[::2], LABELS[::2])
    assert model.score(X_test, y_test) > 0.95
    assert (model.codes_.classify(X_test) == y_test).mean() > 0.95
    assert model.index_.scan_fraction(model.codes_.transform(X_test)) < 0.3
    _, indices = model.kneighbors(X[:10:2], 1)
    assert_array_equal(indices.ravel(), np.arange(5))


def test_resnet18_has_standard_size_and_fits_color_images():
    model = NDCKNNClassifier(1, "resnet18", epochs=1, batch_size=12).fit(COLOR_IMAGES, COLOR_LABELS)
    n_parameters = sum(parameter.numel() for parameter in model.codes_.module_.parameters())
    assert n_parameters == pytest.approx(11.17e6, rel=1e-3)
    assert model.codes_.transform(COLOR_IMAGES).shape == (24, 512)
    assert_array_equal(model.predict(COLOR_IMAGES), COLOR_LABELS)


@pytest.mark.parametrize(("layer", "n_layers"), [(None, 3), ("1", 2), ("", 5)])
def test_transform_with_zero_epochs_returns_activations_of_unmodified_module(layer, n_layers):
    module = make_custom_module()
    actual = NeuralCodes(module, layer=layer, epochs=0).fit_transform(IMAGES)
    assert module.training
    expected = module.eval()[:n_layers](torch.tensor(IMAGES / 255).float()).detach()
    assert_allclose(actual, expected, atol=1e-6)


def test_classify_with_zero_epochs_and_missing_classes_returns_output_indices():
    module = make_custom_module().eval()
    in_subset = LABELS > 6
    # Fitted on floats and queried with uint8, which is divided by 255.
    model = NeuralCodes(module, epochs=0).fit(IMAGES[in_subset] / 255, LABELS[in_subset])
    assert_array_equal(model.classify(IMAGES), module(torch.tensor(IMAGES / 255).float()).argmax(dim=1))


def test_embeddings_are_invariant_to_extreme_input_scale():
    small_scale_embeddings = NeuralCodes(epochs=1, random_state=0).fit_transform(IMAGES * 2.0**-700, LABELS)
    large_scale_embeddings = NeuralCodes(epochs=1, random_state=0).fit_transform(IMAGES * 2.0**700, LABELS)
    assert_array_equal(small_scale_embeddings, large_scale_embeddings)


def test_transform_with_cuda_device_works_with_or_without_gpu():
    model = NeuralCodes(epochs=1, device="cpu").fit(IMAGES, LABELS)
    assert_allclose(model.transform(IMAGES), model.set_params(device="cuda").transform(IMAGES), atol=1e-2)


def test_seeded_fit_is_reproducible_and_preserves_module_and_global_rng():
    module = make_custom_module()
    original_weights = module[1].weight.clone()
    original_rng_state = torch.get_rng_state()
    first, second = (NeuralCodes(module, epochs=1, random_state=0).fit(IMAGES, LABELS) for _ in range(2))
    assert_array_equal(first.transform(IMAGES), pickle.loads(pickle.dumps(second)).transform(IMAGES))
    assert torch.equal(module[1].weight, original_weights)
    assert not torch.equal(first.module_[1].weight, original_weights)
    assert torch.equal(torch.get_rng_state(), original_rng_state)


def test_saved_model_contains_no_torch_objects_and_round_trips(tmp_path):
    model = NDCKNNClassifier(epochs=1).fit(IMAGES, LABELS)
    assert b"torch" not in pickle.dumps(model)
    joblib.dump(model, tmp_path / "model")
    skops_data = skops.io.dumps(model)
    type_names = skops.io.get_untrusted_types(data=skops_data)
    assert all(name.startswith("fastml.") and "._" not in name for name in type_names)
    for loaded in joblib.load(tmp_path / "model", mmap_mode="r"), skops.io.loads(skops_data, trusted=type_names):
        assert_array_equal(loaded.kneighbors(IMAGES), model.kneighbors(IMAGES))


def test_random_shift_moves_all_channels_together_by_at_most_one_pixel():
    images = torch.zeros(200, 2, 5, 5)
    images[:, :, 2, 2] = 1
    shifted = apply_random_shift(images)
    assert torch.equal(shifted[:, 0], shifted[:, 1])
    assert shifted[:, 0, 1:4, 1:4].sum() == 200
    assert shifted[:, 0, 1:4, 1:4].sum(dim=0).all()


@pytest.mark.parametrize(
    ("params", "X", "message"),
    [
        ({}, COLOR_IMAGES.transpose(0, 2, 3, 1), "channels last"),
        ({}, COLOR_IMAGES[None].transpose(1, 0, 2, 3, 4), r"shape \(24, 1, 3, 16, 16\)"),
        ({"network": "cnn"}, COLOR_IMAGES[:, 0, 0], "must contain images"),
        ({"network": make_custom_module()}, COLOR_IMAGES, r"batch of shape \(1, 3, 16, 16\)"),
        ({"network": make_custom_module(), "layer": "fc"}, IMAGES[:24], r"\(0, 1, 2, 3, 4\); got 'fc'"),
        ({"epochs": 0}, COLOR_IMAGES, "pretrained"),
        ({"device": "nowhere"}, COLOR_IMAGES, "device must be .*; got 'nowhere'"),
        ({"learning_rate": 1e30, "epochs": 5}, COLOR_IMAGES, "loss must be finite"),
    ],
)
def test_fit_rejects_invalid_input_and_leaves_estimator_unfitted(params, X, message):
    model = NeuralCodes(**params)
    with pytest.raises(ValueError, match=message):
        model.fit(X, COLOR_LABELS)
    assert not hasattr(model, "module_")


def test_verbose_fit_shows_progress_bar(capsys):
    NeuralCodes(epochs=1, verbose=True).fit(IMAGES, LABELS)
    assert "100%" in capsys.readouterr().err


def test_transform_rejects_different_image_shape():
    model = NeuralCodes(epochs=1).fit(IMAGES, LABELS)
    with pytest.raises(ValueError, match=r"must have samples of shape \(1, 8, 8\)"):
        model.transform(IMAGES.reshape(-1, 4, 16))


def test_only_neural_package_requires_torch():
    script = """
        import sys
        class TorchImportBlocker:
            def find_spec(self, name, path, target=None):
                if name == "torch":
                    raise ModuleNotFoundError(name=name)
        sys.meta_path.insert(0, TorchImportBlocker())
        import fastml.cluster, fastml.datasets, fastml.metrics
        from fastml.neighbors import ClusterIndex, NearestNeighbors
        NearestNeighbors(algorithm=ClusterIndex()).fit(rng.random((3000, 40))).kneighbors()
        try:
            import fastml.neural
        except ImportError as error:
            print(error)
    """
    assert run_script(script)[-3:] == ["pip", "install", "torch"]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="requires a CUDA GPU")
@pytest.mark.parametrize("network", ["mlp", "cnn", "resnet18", make_custom_module()])
def test_model_trained_on_gpu_loads_without_gpu(network, tmp_path):
    original_rng_state = torch.cuda.get_rng_state()
    model = NDCKNNClassifier(network=network, epochs=15, learning_rate=5e-3, random_state=0)
    model.fit(IMAGES[::2], LABELS[::2])
    assert next(model.codes_.module_.parameters()).is_cuda
    assert torch.equal(torch.cuda.get_rng_state(), original_rng_state)
    min_accuracy = 0.93 if isinstance(network, str) else 0.6
    assert model.score(IMAGES[1::2], LABELS[1::2]) > min_accuracy
    path = tmp_path / "model"
    path.write_bytes(pickle.dumps((model, IMAGES, model.predict(IMAGES))))
    script = f"""
        import pickle
        model, images, expected = pickle.load(open({str(path)!r}, "rb"))
        print(np.mean(model.predict(images) == expected) > 0.99)
    """
    assert run_script(script, CUDA_VISIBLE_DEVICES="") == ["True"]
