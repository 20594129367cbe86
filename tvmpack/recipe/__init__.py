"""From a recipe's file to its jobs."""

from tvmpack.recipe.resolve import load_jobs

__all__ = ["load_jobs"]
