"""The flags of `gradserve demo`."""

import argparse

HELP = "explain a photo with a pretrained ResNet-50"


def add_flags(parser: argparse.ArgumentParser) -> None:
    """The demo has no flags."""
