"""What a process of a `multiprocessing` pool does. Apart from the tests, it starts quickly."""

import tvmpack

opened = []


def load(bundle):
    opened[:] = [tvmpack.load(bundle, 2)]


def call(x):
    return opened[0]["f"](x)
