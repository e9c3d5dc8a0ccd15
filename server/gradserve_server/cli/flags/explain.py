"""The flags of `gradserve explain`."""

import argparse
from pathlib import Path

from gradserve.endpoint import DEFAULT_TIMEOUT
from gradserve.options import Target
from gradserve_server.cli.flags import common

HELP = "write maps and pictures for files"


def add_flags(parser: argparse.ArgumentParser) -> None:
    common.add_connection_flags(parser)
    parser.add_argument(
        "files",
        nargs="+",
        metavar="FILE",
        help="images, .npy, .npz, CSV or TSV, or folders of them",
    )
    parser.add_argument(
        "--version",
        type=int,
        default=0,
        metavar="N",
        help="the model's; default: the one in service",
    )
    waiting = "how long to wait for each answer; default: %(default)s"
    parser.add_argument(
        "--timeout", type=float, default=DEFAULT_TIMEOUT, metavar="SECONDS", help=waiting
    )

    add = parser.add_argument_group("what to write").add_argument
    add(
        "--out", type=Path, default=Path("explanations"), metavar="DIR", help="default: %(default)s"
    )
    add("--json", action="store_true", help="print one JSON object a line, in place of the table")
    add("--picture", choices=["jpeg", "png", "none"], default="jpeg", help="default: %(default)s")
    add(
        "--picture-size",
        type=_pixels,
        default=800,
        metavar="PIXELS",
        help="the longer side, at most; default: 800",
    )
    add(
        "--format",
        choices=["float32", "uint8"],
        default="float32",
        help="of the .npy map; default: %(default)s",
    )

    common.add_table_flags(parser)

    add = parser.add_argument_group("what to explain").add_argument
    add(
        "--target",
        type=_target,
        action="append",
        metavar="CLASS",
        help="an index or a label; may be repeated",
    )
    add("--top-k", type=int, metavar="K", help="a map for each of the K best classes")
    add("--contrast", type=_target, metavar="CLASS", help="why the target rather than this class")
    add(
        "--similar-to",
        type=Path,
        metavar="FILE.npy",
        help="explain the output's similarity to this vector",
    )
    add("--layer", action="append", metavar="NAME", help="may be repeated; default: the model's")
    add("--output", metavar="NAME", help="for a model with several")
    add(
        "--method",
        default="gradcam",
        metavar="NAME",
        help="such as gradcam++ or layercam; default: %(default)s",
    )
    add(
        "--score",
        choices=["logit", "output"],
        default="logit",
        help="what to differentiate; default: %(default)s",
    )
    add("--counterfactual", action="store_true", help="show the evidence against the target")
    add("--mask", type=Path, metavar="FILE.npy", help="segmentation: the positions to explain")
    regions = "outline the areas above this part of the peak; alone, a half"
    add("--regions", type=float, nargs="?", const=True, default=0, metavar="FRACTION", help=regions)
    add(
        "--no-normalize",
        dest="normalize",
        action="store_false",
        help="do not divide the map by its peak",
    )
    add(
        "--no-resize",
        dest="resize",
        action="store_false",
        help="keep the map at the layer's resolution",
    )
    add(
        "--align",
        choices=["field", "stretch", "ends"],
        help="where a resized map puts its cells; default: chosen",
    )
    add("--tile-channels", action="store_true", help="repeat the map along the input's channels")
    add("--preprocessed", action="store_true", help="skip the model's preprocessing")


def _target(text: str) -> Target:
    return int(text) if text.isdecimal() else text


def _pixels(text: str) -> int:
    if not (text.isdecimal() and 1 <= int(text) <= 16384):
        raise argparse.ArgumentTypeError(f"must be from 1 to 16384, but got {text}")
    return int(text)
