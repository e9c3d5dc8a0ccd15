"""Stubs generated from protos/gradserve/v1 by `make stubs`."""
