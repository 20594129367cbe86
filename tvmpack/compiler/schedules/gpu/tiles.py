"""The tiles of a matrix product, and which of them suits its sizes."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

from tvmpack import dims
from tvmpack.compiler.choices import Choices
from tvmpack.compiler.schedules.gpu.machine import Gpu
from tvmpack.compiler.schedules.gpu.plan import COUNTERS, dividing, excess
from tvmpack.dims import Dim

# The depth that a warp multiplies at once.
STEP_BYTES = 32
# Tuning is not offered a tile that is expected to take this many times as long as the best.
_HOPELESS = 1.6


def pitch_of(lines: int, depth: int, item: int, by_depth: bool) -> int:
    """Of an operand in shared memory. The padding spreads a fragment over all the banks."""
    return depth + 16 // item if by_depth else lines + (8 if item > 1 else 16)


@dataclass(frozen=True)
class Tile:
    """A block's tile, a warp's, the warps that divide the depth, and the tiles in flight."""

    rows: int
    columns: int
    depth_bytes: int
    warp_rows: int
    warp_columns: int
    slices: int
    stages: int
    resident: int

    @property
    def threads(self) -> int:
        return 32 * self.rows // self.warp_rows * self.columns // self.warp_columns * self.slices

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.rows, self.columns, self.threads

    @property
    def sums_pitch(self) -> int:
        return self.columns + 8


@dataclass(frozen=True)
class Problem:
    batches: Dim
    rows: Dim
    columns: Dim
    depth: Dim
    item: int  # the bytes of an operand's element
    sum_item: int
    products: int  # for each multiplication
    by_depth: tuple[bool, bool]

    def blocks(self, tile: Tile) -> Dim:
        down, across = dims.ceildiv(self.rows, tile.rows), dims.ceildiv(self.columns, tile.columns)
        return self.batches * down * across

    def turns(self, tile: Tile) -> Dim:
        return dims.ceildiv(self.depth, tile.depth_bytes // self.item)

    def shared_bytes(self, tile: Tile) -> int:
        depth = tile.depth_bytes // self.item
        stage = self.item * sum(
            pitch_of(lines, depth, self.item, by_depth) * (lines if by_depth else depth)
            for lines, by_depth in zip((tile.rows, tile.columns), self.by_depth, strict=True)
        )
        sums = tile.slices * tile.rows * tile.sums_pitch * self.sum_item
        return max(stage * tile.stages, sums)


@dataclass(frozen=True)
class Choice:
    tile: Tile
    divisions: Dim = 1
    zeros: tuple[Dim, ...] = ()


LARGE = Tile(128, 64, 128, 64, 32, 1, 2, 3)
MEDIUM = Tile(64, 64, 128, 32, 32, 2, 4, 2)
NARROW = Tile(64, 32, 128, 32, 32, 2, 4, 4)
SMALL = Tile(32, 32, 256, 32, 32, 4, 4, 3)
FLAT = Tile(16, 32, 256, 16, 32, 4, 4, 3)
# It takes the place of MEDIUM where that has too many threads.
SQUARE = Tile(64, 64, 128, 32, 32, 1, 1, 2)
# These are only offered to tuning.
_OTHERS = (
    Tile(128, 128, 128, 64, 32, 1, 2, 2),
    Tile(128, 64, 128, 32, 32, 1, 3, 2),
    Tile(64, 128, 128, 32, 32, 1, 3, 2),
    Tile(64, 32, 256, 32, 32, 4, 3, 2),
    Tile(32, 64, 256, 32, 32, 4, 3, 2),
    Tile(32, 64, 128, 32, 32, 2, 4, 4),
    Tile(32, 32, 512, 32, 32, 8, 2, 2),
    Tile(32, 16, 256, 32, 16, 4, 4, 3),
    Tile(16, 32, 512, 16, 32, 8, 3, 2),
    Tile(16, 16, 512, 16, 16, 8, 3, 2),
    SQUARE,
)


def choose_tiles(problem: Problem, gpu: Gpu, choices: Choices) -> list[Choice]:
    """The first whose `zeros` hold is used."""
    medium = MEDIUM if MEDIUM.threads <= gpu.threads else SQUARE
    usual = (LARGE, medium, NARROW, SMALL, FLAT)
    # Sums of 64 bits would not fit the registers with the largest.
    known = [t for t in (*usual, *_OTHERS) if t.warp_rows <= 32 or problem.sum_item <= 4]
    fitted = {t: _fitted(t, problem, gpu) for t in known if t.threads <= gpu.threads}
    tiles = {t: own for t, own in fitted.items() if own}

    def picked(name: str, default: Tile, others: Iterable[Tile]) -> Tile:
        by_shape = {tile.shape: tile for tile in (default, *others)}
        return by_shape[choices.pick(gpu.choice(name), default.shape, by_shape)]

    sizes = (problem.batches, problem.rows, problem.columns, problem.depth)
    if all(isinstance(size, int) for size in sizes):

        def ranked(tiles: Iterable[Tile]) -> list[Choice]:
            options = [Choice(t, n) for t in tiles for n in _divisions(problem, t, gpu)]
            return sorted(options, key=lambda choice: _microseconds(problem, gpu, choice))

        best, every = ranked(tiles[t] for t in usual if t in tiles)[0], ranked(tiles.values())
        limit = _HOPELESS * _microseconds(problem, gpu, best) + 1
        hopeful = [c.tile for c in every if _microseconds(problem, gpu, c) <= limit]
        tile = picked("tile", best.tile, hopeful)
        counts = [dims.estimate(choice.divisions) for choice in ranked([tile])]
        divisions = choices.pick(gpu.choice("split"), counts[0], counts[:4])
        return [Choice(_with_pipeline(tile, problem, gpu, choices), divisions)]

    found = []
    for name, default, fill in (("large", LARGE, 2.0), ("medium", medium, 0.75)):
        if default in tiles:
            tile = picked(f"{name}_tile", tiles[default], _of_like_area(default, tiles.values()))
            zeros = [excess(int(gpu.processors * fill), problem.blocks(tile))]
            zeros += [excess(tile.rows * 3 // 4, problem.rows)]
            zeros += [excess(tile.columns * 3 // 4, problem.columns)]
            found.append(Choice(tile, 1, tuple(zeros)))
    default = FLAT if dims.at_most(problem.rows, FLAT.rows) or SMALL not in tiles else SMALL
    smallest = picked("small_tile", tiles[default], _of_like_area(default, tiles.values()))
    if not gpu.is_nvidia:
        return [*found, Choice(smallest)]
    least_turns = choices.pick("split_turns", 4, [8, 2, 16])
    turns = problem.turns(smallest) // least_turns
    return [*found, Choice(smallest, dividing(problem.blocks(smallest), gpu.processors, turns))]


def _of_like_area(tile: Tile, others: Iterable[Tile]) -> list[Tile]:
    return [t for t in others if 0.5 <= t.rows * t.columns / (tile.rows * tile.columns) <= 2]


def _with_pipeline(tile: Tile, problem: Problem, gpu: Gpu, choices: Choices) -> Tile:
    """With the depth of each turn, and the count of stages, that are wanted."""
    depths = [tile.depth_bytes * 2, tile.depth_bytes // 2]
    depths = [d for d in depths if STEP_BYTES * tile.slices <= d <= tile.threads * problem.item]
    fitted = (_fitted(replace(tile, depth_bytes=d), problem, gpu) for d in depths)
    by_depth = {own.depth_bytes: own for own in (*fitted, tile) if own}
    tile = by_depth[choices.pick(gpu.choice("turn_bytes"), tile.depth_bytes, by_depth)]
    if not gpu.is_nvidia:
        return tile
    fitted = (_fitted(replace(tile, stages=n), problem, gpu) for n in (8, 6, 4, 3, 2))
    counts = [own.stages for own in fitted if own and own.depth_bytes == tile.depth_bytes]
    return replace(tile, stages=choices.pick("stages", tile.stages, counts))


def _fitted(tile: Tile, problem: Problem, gpu: Gpu) -> Tile | None:
    # A thread copies one column of a tile, and a short depth needs few stages.
    depth_bytes = min(tile.depth_bytes, tile.threads * problem.item)
    tile = replace(tile, depth_bytes=depth_bytes)
    tile = replace(tile, stages=max(min(tile.stages, dims.interval(problem.turns(tile))[1] + 1), 2))
    if not gpu.is_nvidia:
        tile = replace(tile, stages=1)
    while problem.shared_bytes(tile) > gpu.shared_bytes:
        if tile.stages > 2:
            tile = replace(tile, stages=tile.stages - 1)
        elif tile.depth_bytes > STEP_BYTES * tile.slices:
            tile = replace(tile, depth_bytes=tile.depth_bytes // 2)
        else:
            return None
    if problem.sum_item > 4:
        tile = replace(tile, resident=256 // tile.threads)
    return tile


def _divisions(problem: Problem, tile: Tile, gpu: Gpu) -> list[int]:
    blocks, turns = dims.estimate(problem.blocks(tile)), dims.estimate(problem.turns(tile))
    most = max(min(turns // 2, COUNTERS // max(blocks, 1)), 1) if gpu.is_nvidia else 1
    return [n for n in (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 64, 128) if n <= most]


def _microseconds(problem: Problem, gpu: Gpu, choice: Choice) -> float:
    """Fitted to tuning's trials of ResNet-50 and MiniLM on an H200,
    leaving out what all choices cost alike."""
    tile, divisions = choice.tile, dims.estimate(choice.divisions)
    blocks = math.ceil(dims.estimate(problem.blocks(tile)) * divisions / gpu.processors)
    turns = math.ceil(dims.estimate(problem.turns(tile)) / divisions)
    area = tile.rows * tile.columns
    fetched = turns * (tile.rows + tile.columns) * tile.depth_bytes
    # The fragments that its warps read from shared memory, and split if they must.
    sides = 1 / tile.warp_rows + 1 / tile.warp_columns
    loaded = turns * area * tile.depth_bytes * sides * problem.products
    shared = blocks * (fetched / 120e3 + loaded / 480e3 + area * tile.slices / 25e3)
    handover = 1.1 + 0.16 * blocks + divisions * area / 12e3 if divisions > 1 else 0
    return shared + loaded / tile.threads / 2.9e3 + handover
