"""The parsers that are written in Python, each with its first inputs and a way to read one."""

from parsers.bundle_files import Graph, Manifest, Plan
from parsers.recipes import Call, Recipe, Target
from parsers.tuning import Tuning
from parsers.tuning_results import Results

PARSERS = {
    "manifest": Manifest,
    "graph": Graph,
    "plan": Plan,
    "tuning": Tuning,
    "results": Results,
    "target": Target,
    "call": Call,
    "recipe": Recipe,
}
