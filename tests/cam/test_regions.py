"""Regions and formats, and that they point at a pattern planted in trained models."""

import io

import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from keras import layers
from PIL import Image

import gradserve
from gradserve.drawing import draw
from gradserve.v1 import explain_pb2 as pb
from tests.support.networks import noise
from tests.support.serving import serving

IMAGE = noise(20, 28, 3)
SHAPES = {"series": (120, 2), "image": (32, 40, 1)}
WIDTH, TRIALS = 9, 200


def flood(heatmap, fraction):
    """Regions found one neighbour at a time."""
    left, regions = (
        set(map(tuple, np.argwhere((heatmap >= fraction * heatmap.max()) & (heatmap > 0)))),
        [],
    )
    steps = np.vstack([np.eye(heatmap.ndim, dtype=int), -np.eye(heatmap.ndim, dtype=int)])
    while left:
        for point in (points := [left.pop()]):
            points += (touching := left & set(map(tuple, point + steps)))
            left -= touching
        values = heatmap[*np.transpose(points)]
        corners = tuple(np.min(points, axis=0)), tuple(np.max(points, axis=0) + 1)
        regions.append(
            (*corners, values.max(), pytest.approx(values.sum() / heatmap.sum(), rel=1e-4))
        )
    return sorted(regions, key=lambda region: -region[-1].expected)


@given(
    seed=st.integers(0, 2**31),
    fraction=st.floats(0.01, 1),
    name=st.sampled_from(["image", "series"]),
)
def test_regions_are_the_connected_areas_of_the_map(client, seed, fraction, name):
    sample, options = (
        noise(*{"image": (20, 28, 3), "series": (64, 3)}[name], seed=seed),
        {"layer": "early"},
    )
    result = client.explain(name, sample, regions=fraction, **options)
    assert [(one.start, one.stop, one.peak_value, one.share) for one in result.regions] == flood(
        result.heatmap, fraction
    )
    assert all(result.heatmap[one.peak] == one.peak_value for one in result.regions)
    alone = client.explain(
        name, sample, regions=fraction, format="none", resize=False, tile_channels=True, **options
    )
    assert (alone.heatmap, alone.regions) == (None, result.regions)


def test_a_blank_map_has_no_regions(client):
    assert client.explain("single", np.zeros((64, 1)), regions=True).regions == ()


def test_maps_that_are_not_sent_still_count_towards_the_limit(client):
    with pytest.raises(gradserve.ResourceExhausted, match=r"limits\.reply_bytes"):
        client.explain_batch("open", np.zeros((10, 90_000, 1), np.uint8), top_k=4, format="none")


def test_uint8_is_the_map_rounded(client):
    exact, rounded = (
        client.explain("image", IMAGE, format=format).heatmap for format in ("float32", "uint8")
    )
    assert rounded.dtype == np.uint8
    assert np.abs(rounded - 255 * exact).max() <= 0.5001


@pytest.mark.parametrize("format", ["png", "jpeg"])
@pytest.mark.parametrize(("name", "shape"), [("image", (20, 28, 3)), ("series", (64, 3))])
def test_the_server_draws_each_map(client, name, shape, format):
    maps = client.explain(name, noise(*shape), format=format, top_k=2, method="layercam").maps
    pictures = [Image.open(io.BytesIO(one.picture)) for one in maps]
    assert [(one.heatmap, picture.format) for one, picture in zip(maps, pictures, strict=True)] == [
        (None, format.upper())
    ] * 2
    assert not np.array_equal(*pictures)


def test_the_servers_picture_of_another_class_is_the_clients_own(client):
    other = (client.explain("image", IMAGE).predicted + 1) % 5
    result = client.explain("image", IMAGE, target=other)
    pictures = (
        client.explain("image", IMAGE, target=other, format="png").picture,
        draw(result, IMAGE),
    )
    np.testing.assert_array_equal(*(Image.open(io.BytesIO(one)) for one in pictures))


def planted(shape, count, seed):
    """Noise, with stripes in class 1 and a block in class 0.

    Returns the samples, classes and the patterns' corners.
    """
    random = np.random.default_rng(seed)
    samples, classes = (
        random.normal(0, 0.5, (count, *shape)).astype(np.float32),
        np.arange(count) % 2,
    )
    corners = random.integers(0, np.subtract(shape[:-1], WIDTH - 1), (count, len(shape) - 1))
    for sample, kind, corner in zip(samples, classes, corners, strict=True):
        sample[*(slice(start, start + WIDTH) for start in corner)] += (
            2 * (-1.0) ** (kind * np.arange(WIDTH))[:, None]
        )
    return samples, classes, corners


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("planted")
    for name, shape in SHAPES.items():
        keras.utils.set_random_seed(0)
        conv, pool = (
            (layers.Conv1D, layers.GlobalAveragePooling1D)
            if name == "series"
            else (layers.Conv2D, layers.GlobalAveragePooling2D)
        )
        steps = [conv(8, 3, strides=stride, padding="same", activation="relu") for stride in (1, 2)]
        model = keras.Sequential([keras.Input(shape), *steps, pool(), layers.Dense(2, "softmax")])
        model.compile(keras.optimizers.Adam(0.02), "sparse_categorical_crossentropy")
        model.fit(*planted(shape, 256, 0)[:2], epochs=8, verbose=0)
        model.save(folder / f"{name}.keras")
    settings = {name: {"source": f"{name}.keras", "engine": "graph"} for name in SHAPES}
    settings["photo"] = settings["image"] | {
        "preprocessing": {"crop": True, "scale": 1 / 32, "mean": 4}
    }
    with serving(folder, settings) as server:
        yield server


@pytest.mark.parametrize("name", SHAPES)
def test_the_peak_and_the_top_region_fall_on_a_planted_pattern(trained, name):
    samples, classes, corners = planted(SHAPES[name], TRIALS, 1)
    results = trained.client.explain_batch(name, samples, regions=True)
    assert [result.predicted for result in results] == classes.tolist()
    peaks = [np.unravel_index(result.heatmap.argmax(), result.heatmap.shape) for result in results]
    middles = [np.add(result.regions[0].start, result.regions[0].stop) / 2 for result in results]
    hits = [
        ((corners <= points) & (points < corners + WIDTH)).all(axis=1).mean()
        for points in (peaks, middles)
    ]
    print(f"{name}: the peak in {hits[0]:.1%}, the middle of the top region in {hits[1]:.1%}")
    assert min(hits) >= 0.95


def test_many_regions_leave_a_bare_stubs_reply_under_4_mb(trained):
    Image.fromarray(
        np.uint8(np.indices((32, 40)) % 4 == 0).prod(axis=0, dtype=np.uint8) * 255
    ).save(file := io.BytesIO(), "PNG")
    options = {
        "top_k": 2,
        "regions": 0.5,
        "method": "eigencam",
        "layer": trained.client.get_model("photo").layers[0].name,
    }
    request = pb.ExplainRequest(
        model="photo", inputs=[pb.Input(image=file.getvalue())] * 500, options=options
    )
    assert len(trained.client.explain("photo", file.getvalue(), **options).regions) > 50
    reply = trained.stub.Explain(request)
    assert reply.ByteSize() < 2_600_000
    assert len(reply.explanations[-1].maps[-1].regions) > 10


def test_a_photos_regions_and_picture_are_in_its_upright_frame(trained):
    """The photo is 30 times the model's size, with margins that the crop removes, and is stored on
    its side.
    """
    samples, _, corners = planted(SHAPES["image"], 1, 2)
    pixels = np.kron(np.clip((samples[0, ..., 0] + 4) * 32, 0, 255), np.ones((30, 30))).astype(
        np.uint8
    )
    (exif := Image.Exif())[0x0112] = 6
    Image.fromarray(np.rot90(np.pad(pixels, [(0, 0), (400, 400)]))).save(
        file := io.BytesIO(), "PNG", exif=exif
    )
    top, *_ = trained.client.explain("photo", file.getvalue(), regions=True, format="none").regions
    row, column = corners[0] * 30 + (0, 400)
    assert np.abs(np.subtract(top.box, (column, row, 30 * WIDTH, 30 * WIDTH))).max() <= 3 * 30
    assert (np.less(top.start, top.peak) & np.less(top.peak, top.stop)).all()

    inputs = [pb.Input(image=file.getvalue())] * 6
    reply = trained.stub.Explain(
        pb.ExplainRequest(model="photo", inputs=inputs, options={"format": "png", "top_k": 2})
    )
    sizes = {
        Image.open(io.BytesIO(one.picture)).size
        for answer in reply.explanations
        for one in answer.maps
    }
    assert all(width > height for width, height in sizes)
