"""Settings that users have stored must open in every later release.

Add to this file; never edit what is in it.
"""

import tomllib

from gradserve_server.settings import Settings, validate

EVERY_KEY = """
[models.pets]
source = "pets.keras"
labels = ["cat", "dog"]
layer = "features"
layers = ["early"]
task = "binary"
threshold = 0.3
default_target = "dog"
output = "kind"
outputs.age = { labels = "ages.txt", layer = "early", task = "regression", threshold = 0.5, default_target = 0 }
inputs.image = { shape = [-1, -1, 3], dtype = "uint8" }
shapes = [[96, 96, 3], { image = [64, 64, 3] }]
engine = "litert"
device = "CPU:0"
deterministic = true
custom_objects = { Block = "blocks:Block" }
trust_code = true
versions_kept = 2

[[models.pets.preprocessing]]
input = "image"
size = [96, 96]
crop = 0.875
interpolation = "bicubic"
antialias = true
channel_order = "bgr"
scale = 0.5
mean = [1, 2, 3]
std = 2

[[models.pets.preprocessing]]
mode = "tf"

[limits]
message_bytes = 1
reply_bytes = 2
batch = 3
pixels = 4
open_positions = 5
top_k = 6
streams = 7
queue_bytes = 8
queue_requests = 9
compiled_shapes = 10
drain_seconds = 11
connection_age_seconds = 12
"""  # noqa: E501


def test_every_key_opens_with_its_value():
    stored = tomllib.loads(EVERY_KEY)
    opened = validate(Settings, stored).model_dump(mode="json", exclude_unset=True)
    stored["models"]["pets"]["preprocessing"][1] |= {"scale": 1 / 127.5, "mean": 1}
    assert opened == stored


WHITE_LEVELS = """
[models.scans]
source = "scans.keras"
preprocessing = [{ input = "ct", white_level = "raw" }, { input = "xray", white_level = 4095 }]
"""


def test_white_levels_open_with_their_values():
    stored = tomllib.loads(WHITE_LEVELS)
    assert validate(Settings, stored).model_dump(mode="json", exclude_unset=True) == stored


def test_the_keys_that_pin_tuning_open():
    text = """
    [models.pets]
    source = "pets.keras"
    methods = ["ablationcam"]
    batch_sizes = [1, 8]
    threads = 2
    """
    pets = validate(Settings, tomllib.loads(text)).models["pets"]
    assert (pets.methods, pets.batch_sizes, pets.threads) == (("ablationcam",), (1, 8), 2)
