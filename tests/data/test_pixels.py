import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.decomposition import PCA


@pytest.fixture
def photos(tmp_path):
    rng = np.random.default_rng(0)
    for k in range(20):
        (tmp_path / str(k % 2)).mkdir(exist_ok=True)
        pixels = rng.integers(0, [256, 128, 32], (16, 16, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(tmp_path / f"{k % 2}/{k}.png")
    return tmp_path


def test_each_channel_is_normalised_by_the_training_examples_in_use(load, photos):
    keys = {"path": photos, "size": 16, "subset": 5, "validation": 0.2}
    raw, data = load("images", normalize=False, **keys), load("images", **keys)
    spread, mean = torch.std_mean(raw.train[0], (0, 2, 3), correction=0, keepdim=True)
    for split in ("train", "validation", "test"):
        torch.testing.assert_close(getattr(data, split)[0], (getattr(raw, split)[0] - mean) / spread)


def test_whitening_gives_the_principal_components_in_order(load):
    plain, white = load("digits"), load("digits", whiten=True)
    assert white.spec == plain.spec
    pca = PCA(40, svd_solver="full").fit(plain.train[0].flatten(1).double())
    expected = pca.transform(plain.test[0].flatten(1).double()) / np.sqrt(pca.explained_variance_ * 1436 / 1437)
    np.testing.assert_allclose(white.test[0].flatten(1)[:, :40].abs(), np.abs(expected), atol=1e-4)
    covariance = white.train[0].flatten(1).T.cov(correction=0)
    torch.testing.assert_close(covariance[:50, :50], torch.eye(50), atol=1e-4, rtol=0)
    assert covariance[-1, -1] < 1e-6  # a corner that is always blank stays blank


@pytest.mark.parametrize("flip", [False, True])
def test_augmented_images_are_crops_of_the_padded_image(load, photos, flip):
    data = load("images", path=photos, size=16, augment=True, flip=flip)
    indices = np.random.default_rng(0).integers(18, size=(2, 3, 100))
    inputs, targets = data.batch(torch.from_numpy(data.draw(indices, np.random.default_rng(1))))
    assert data.augmented
    assert torch.equal(targets, data.train[1][indices])

    padded = np.pad(data.train[0], [(0, 0), (0, 0), (2, 2), (2, 2)], "edge")
    crops = {
        (index, padded[index, :, top : top + 16, left : left + 16][..., ::step].tobytes()): (top, left, step)
        for index in range(18)
        for top, left in np.ndindex(5, 5)
        for step in (1, -1)
    }
    seen = {
        crops[index, image.numpy().tobytes()] for index, image in zip(indices.flat, inputs.flatten(0, 2), strict=True)
    }
    assert len(seen) == (50 if flip else 25)


def test_digits_are_never_mirrored(load):
    draws = load("digits", augment=True).draw(np.arange(200), np.random.default_rng(0))
    assert draws[:, 1:3].any()
    assert not draws[:, 3].any()


@pytest.mark.parametrize("name", ["digits", "pydoc"])
@pytest.mark.parametrize("augment", [False, True])
def test_a_batch_never_reads_a_value_on_the_host(load, name, augment):
    data = load(name, augment=augment, subset=50)
    draws = torch.from_numpy(data.draw(np.zeros((4, 2, 7), int), np.random.default_rng(0)))
    inputs, targets = data.to(torch.device("meta"), torch.float64).batch(draws.to("meta"))
    assert inputs.shape == (4, 2, 7, *data.spec.input_shape)
    assert targets.shape == (4, 2, 7, *data.train[1].shape[1:])
