"""Pictures are decoded by Pillow, and judged by where their colours fall."""

import builtins
import dataclasses
import io
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from gradserve import Box, InvalidArgument, Map, Options, Region, Result
from gradserve.drawing import draw
from gradserve.drawing.canvas import CAPTION_HEIGHT
from tests.support.fonts import require_shaping, system_font_for
from tests.support.networks import noise


def map_of(heat, axes, **fields):
    return dataclasses.replace(
        Map(heat, 1, "cat", 0.5, not heat.any(), "layer", "x", axes), **fields
    )


def spot(shape, *place):
    heat = np.zeros(shape, np.float32)
    heat[place] = 1
    return heat


def body(*arguments, **keywords):
    return np.asarray(Image.open(io.BytesIO(draw(*arguments, **keywords)))).astype(int)[
        CAPTION_HEIGHT:
    ]


def centre(mask):
    """As fractions of the height and the width."""
    assert mask.any()
    return tuple((np.argwhere(mask).mean(axis=0) + 0.5) / mask.shape)


def warm(pixels):
    return (pixels[..., 0] - pixels[..., 2] > 40) & (pixels[..., 1] > 60)


def outlined(pixels):
    return (pixels == (90, 235, 255)).all(axis=-1)


@pytest.mark.parametrize(("format", "scale"), [("JPEG", 1), ("JPEG", 9), ("PNG", 1)])
def test_heat_and_regions_fall_on_the_upright_photos_box(format, scale):
    upright = np.zeros((300 * scale, 400 * scale, 3), np.uint8)
    upright[: 30 * scale, : 40 * scale] = (0, 0, 255)
    exif, file = Image.Exif(), io.BytesIO()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(upright)).save(file, format, exif=exif)
    region = Region((150 * scale, 100 * scale), (210 * scale, 140 * scale), (0, 0), 1, 1)
    class_map = map_of(spot((10, 10), 2, 7), (0, 1), regions=(region,))
    pixels = body(class_map, file.getvalue(), box=Box(*(scale * n for n in (100, 50, 200, 200))))
    assert centre(warm(pixels)) == pytest.approx((100 / 300, 250 / 400), abs=0.01)
    assert centre(outlined(pixels)) == pytest.approx((180 / 300, 120 / 400), abs=0.01)
    assert pixels[5, 5, 2] > 30 > pixels[5, -5, 2] + pixels[5, 5, 0]


def test_a_16_bit_photo_looks_like_its_8_bit_twin():
    grey, files = np.arange(240, dtype=np.uint8).reshape(12, 20), (io.BytesIO(), io.BytesIO())
    Image.fromarray(grey).save(files[0], "PNG")
    Image.fromarray(grey.astype(np.uint16) * 257).save(files[1], "PNG")
    assert len({draw(map_of(spot((4, 4), 1, 1), (0, 1)), file.getvalue()) for file in files}) == 1


@pytest.mark.parametrize("shape", [(40,), (12, 20), (5, 12, 20)])
def test_layout_range_and_scale_do_not_change_the_picture(shape):
    heat, sample, rank = (
        spot(shape, *(n // 3 for n in shape)),
        (noise(*shape, 1) * 20).round(),
        len(shape),
    )
    last, first = tuple(range(rank)), tuple(range(1, rank + 1))
    expected = body(map_of(heat, last), sample)
    assert warm(expected).any()
    for class_map, sent in [
        (map_of(heat, last), sample[..., 0]),
        (map_of(heat, last), sample[None]),
        (map_of(heat, last), {"other": noise(3), "x": sample}),
        (map_of(heat, last), sample.astype(np.int8)),
        (map_of(heat, last), sample.astype(np.float64) * 2.0**200),
        (map_of(heat, first), np.moveaxis(sample, -1, 0)),
        (map_of(heat, first), sample[..., 0]),
        (map_of(np.stack([heat] * 2), first), sample[..., 0]),
        (map_of(heat * np.float32(1e-30), last), sample),
        (map_of((heat * 255).astype(np.uint8), last), sample),
    ]:
        assert np.abs(body(class_map, sent) - expected).max() <= 40  # An eighth of a pixel's ink.


def test_a_tensors_coarse_map_covers_its_box_and_a_resized_one_covers_it_all():
    sample, box = np.zeros((40, 40, 3)), Box(20, 0, 20, 20)
    for heat in (spot((5, 5), 2, 2), spot((40, 40), slice(9, 11), slice(29, 31))):
        assert centre(warm(body(map_of(heat, (0, 1)), sample, box=box))) == pytest.approx(
            (0.25, 0.75), abs=0.01
        )


def test_one_step_in_a_million_shows_in_heat_and_trace():
    steps = 1_000_000
    pixels = body(map_of(spot(steps, 250_000), (0,)), spot(steps, 750_000))
    assert centre(warm(pixels))[1] == pytest.approx(0.25, abs=0.015)
    assert centre((pixels[10:100] > 240).all(axis=-1))[1] == pytest.approx(0.75, abs=0.015)


@pytest.mark.parametrize("depth_axis", [0, 2])
def test_a_sheet_includes_the_hottest_slice(depth_axis):
    heat = np.moveaxis(spot((60, 64, 64), 2, slice(30, 40), slice(30, 40)), 0, depth_axis)
    row, column = centre(warm(body(map_of(heat, (0, 1, 2)), np.zeros(heat.shape))))
    assert max(row, column) < 0.25


def test_the_caption_tells_the_questions_apart():
    asked = [{}, {"counterfactual": True}, {"contrast": 2}, {"method": "eigencam"}]
    class_map = map_of(spot((40, 60), 5, 5), (0, 1))
    assert len({draw(class_map, options=Options(**options)) for options in asked}) == len(asked)


def test_the_caption_shows_label_score_and_blankness():
    system_font_for("коти")
    class_map = map_of(np.zeros((4, 4), np.float32), (0, 1), label="кот " * 500)
    changes = [{}, {"label": "кит " * 500}, {"score": 0.25}, {"blank": False}, {"target": -1}]
    assert len({draw(dataclasses.replace(class_map, **change)) for change in changes}) == len(
        changes
    )


@pytest.mark.parametrize(
    "letters", ["αβγ", "猫犬鳥", "颤动电", "ねこカ", "고양이", "قطة", "חתל", "कखग", "ếệữ"]
)
def test_each_letter_of_a_label_or_a_channel_has_its_own_shape(letters):
    system_font_for(letters)
    require_shaping()
    class_map, sample = map_of(spot(40, 5), (0,)), noise(40, 1)
    texts = [*letters, "?"]
    assert len({draw(dataclasses.replace(class_map, label=text), sample) for text in texts}) == len(
        texts
    )
    assert len({draw(class_map, sample, channels=[text]) for text in texts}) == len(texts)


def test_the_prediction_is_named_only_under_a_map_of_another_class():
    class_map = map_of(spot((40, 60), 5, 5), (0, 1))
    assert draw(class_map, predicted=1, predicted_label="cat") == draw(class_map)
    others = [(0, None), (2, None), (2, "dog"), (2, "eel " * 500)]
    pictures = [draw(class_map, predicted=index, predicted_label=label) for index, label in others]
    assert len({draw(class_map), *pictures}) == 1 + len(others)
    result = Result(request_id="", maps=(class_map,), predicted=2, predicted_label="dog")
    assert draw(result) == draw(
        class_map, options=result.options, predicted=2, predicted_label="dog"
    )
    similarity = dataclasses.replace(class_map, target=-1)
    assert draw(similarity, predicted=2) == draw(similarity)


@settings(max_examples=80)
@given(
    sizes=st.lists(
        st.tuples(st.sampled_from([1, 2, 7, 23]), st.integers(1, 5)), min_size=1, max_size=4
    ),
    channels=st.sampled_from([1, 2, 3, 5]),
    dtype=st.sampled_from(["bool", "uint8", "int64", "float16", ">f8"]),
    label=st.none() | st.text(max_size=300),
    count=st.integers(1, 5),
    placed=st.booleans(),
    format=st.sampled_from(["png", "jpeg"]),
    max_side=st.sampled_from([1, 50, 333, 700]),
)
def test_anything_fits_within_max_side(
    sizes, channels, dtype, label, count, placed, format, max_side
):
    shape, own = zip(*sizes, strict=True)
    class_map = map_of(np.abs(noise(*own)), tuple(range(len(own))) * placed, label=label)
    sample = np.abs(noise(*shape, channels) * 9).astype(dtype)
    with np.errstate(all="raise", under="ignore"):
        result = Result(
            request_id="", maps=(class_map,) * count, predicted=count % 2, predicted_label=label
        )
        file = draw(result, sample, format=format, max_side=max_side)
    picture = Image.open(io.BytesIO(file))
    assert picture.format == format.upper()
    assert max(picture.size) <= max_side


def test_threads_draw_what_one_thread_draws():
    def picture(seed):
        return draw(
            map_of(np.abs(noise(30, seed=seed)), (0,), label=f"é{seed}"),
            noise(90, 300, seed=seed),
            max_side=400,
        )

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(picture, range(16))) == list(map(picture, range(16)))


def test_only_a_notebook_keeps_the_sample(client, monkeypatch):
    sample = noise(64, 3)
    result, alive = client.explain("series", sample), weakref.ref(sample)
    del sample
    assert alive() is None
    assert result._repr_png_() == draw(result)

    monkeypatch.setattr(builtins, "__IPYTHON__", True, raising=False)
    result = client.explain("series", sample := noise(64, 3))
    sample[:] = 0
    assert result._repr_png_() == draw(result, noise(64, 3)) != draw(result)
    drawn = client.explain("series", sample, format="jpeg")
    assert (drawn._repr_png_(), drawn._repr_jpeg_()) == (None, drawn.picture)
    with pytest.raises(InvalidArgument, match="no heatmap to draw"):
        draw(drawn)
    assert Result(request_id="", error=InvalidArgument("bad"))._repr_png_() is None


def test_without_the_extra_a_result_shows_as_text():
    program = """
import sys, numpy
sys.modules["cv2"] = sys.modules["PIL"] = None
from gradserve import Map, Result
print(Result(request_id="", maps=(Map(numpy.ones(3), 0, None, 1.0, False),))._repr_png_())
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "None\n"
