"""Half an hour of unary, batch and stream traffic, one request in five bad, with every answer
checked.
"""

import io
import random
import threading
import time
from collections import Counter

import numpy as np
from PIL import Image

import gradserve
from benchmarks.soak.common import agrees, megabytes, repeating, saved
from tests.support.eager import gradcam
from tests.support.networks import image_model, noise, series_model
from tests.support.serving import samples, serving

MINUTES, WARM_UP_MINUTES = 30, 2
RAW = {"resize": False, "normalize": False, "timeout": 120}


def cases(model, inputs, as_sent):
    """Pairs of a sample and, by target and layer, its eager map."""
    options = [(target, layer) for target in (None, 0, 3) for layer in ("features", "early")]
    return [
        (
            as_sent(one),
            {key: gradcam(model, one, key[1], final="final", target=key[0]) for key in options},
        )
        for one in inputs
    ]


def as_png(pixels):
    Image.fromarray(np.rint(pixels * 255).astype(np.uint8)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


class Traffic:
    def __init__(self, client, good):
        self.client, self.good = client, good
        self.counts, self.wrong, self.unanswered = Counter(), 0, 0
        self._lock = threading.Lock()

    def send(self, kind, dice):
        model, key = (
            dice.choice(list(self.good)),
            (dice.choice([None, 0, 3]), dice.choice(["features", "early"])),
        )
        options = {"target": key[0], "layer": key[1], **RAW}
        count = {"unary": 1, "batch": dice.randint(2, 24), "stream": dice.randint(1, 400)}[kind]
        chosen = [dice.choice(self.good[model]) for _ in range(count)]
        for place in range(count) if kind == "stream" else [dice.randrange(count)]:
            if dice.random() < 0.2:
                bad = [
                    np.zeros((5, 5)),
                    np.full((64, 3), np.nan),
                    b"not a picture",
                    as_png(np.zeros((9, 9, 3)))[:50],
                ]
                chosen[place] = (dice.choice(bad), None)
        inputs, expected = [one for one, _ in chosen], [maps and maps[key] for _, maps in chosen]

        if kind == "stream":
            results = list(self.client.explain_stream(model, inputs, **options))
            requests = [
                ([one], [result], result.error)
                for one, result in zip(expected, results, strict=False)
            ]
            self.unanswered += count - len(results)
        else:
            try:
                requests = [(expected, self.client.explain_batch(model, inputs, **options), None)]
            except gradserve.Error as error:
                requests = [(expected, [], error)]
        with self._lock:
            for wanted, results, error in requests:
                self.counts[
                    "ExplainStream" if kind == "stream" else "Explain",
                    error.code.name if error else "OK",
                ] += 1
                if None in wanted or error:
                    self.wrong += not (
                        None in wanted and isinstance(error, gradserve.InvalidArgument)
                    )
                else:
                    pairs = zip(results, wanted, strict=True)
                    self.wrong += not all(
                        agrees(got.heatmap, one) and got.target == one.target for got, one in pairs
                    )


def run(folder):
    image, series = image_model(), series_model()
    photos = (np.random.default_rng(0).integers(0, 256, (12, 20, 28, 3)) / 255).astype(np.float32)
    good = {
        "image": cases(image, photos, as_png),
        "series": cases(series, noise(12, 64, 3), np.asarray),
    }
    models = {
        "image": {
            "source": saved(image, folder / "image.keras"),
            "preprocessing": {"scale": 1 / 255},
        },
        "series": {"source": saved(series, folder / "series.keras"), "layers": ["early"]},
    }
    with serving(folder, models) as server:
        traffic, memory = Traffic(server.client, good), []
        kinds = ["unary"] * 4 + ["batch"] + ["stream"] * 2
        senders = [(kind, random.Random(seed)) for seed, kind in enumerate(kinds)]
        with repeating(*(lambda sender=sender: traffic.send(*sender) for sender in senders)):
            for _ in range(MINUTES * 6):
                time.sleep(10)
                memory.append(megabytes(server))
        counted = Counter()
        for sample in samples(server):
            if sample.name == "gradserve_requests_total" and sample.value:
                counted[sample.labels["rpc"], sample.labels["code"]] += int(sample.value)

    total, settled = traffic.counts.total(), memory[WARM_UP_MINUTES * 6 :]
    bad = sum(count for (_, code), count in traffic.counts.items() if code != "OK")
    yield f"{total} requests, {bad / total:.0%} bad; {traffic.wrong} wrong", traffic.wrong == 0
    yield f"{traffic.unanswered} unanswered", traffic.unanswered == 0
    yield (
        f"memory {min(settled):.0f} to {max(settled):.0f} MB after warm-up",
        max(settled) <= 1.05 * min(settled),
    )
    yield (
        f"the server counted {dict(counted)}; the client {dict(traffic.counts)}",
        counted == traffic.counts,
    )
