"""Scenes: serializable descriptions of an environment at one step, which `qfleet watch` renders."""

from dataclasses import dataclass
from typing import Protocol, runtime_checkable

Point = tuple[float, float]
"""An x and a y coordinate."""
Cell = tuple[int, int]
"""A row index and a column index."""


@dataclass(frozen=True)
class Unit:
    """One unit of a `BattleScene`."""

    unit_type: str
    is_ally: bool
    position: Point
    """In map cells. x increases to the east, and y to the north."""
    radius: float
    health: float
    """Fraction of the maximum health. 0 if the unit is dead."""
    shield: float | None
    """Fraction of the maximum shield. None if the unit type has no shield."""
    target_index: int | None
    """Index of the unit that this one attacked or healed in the previous step, if both were alive then."""


@dataclass(frozen=True)
class BattleScene:
    """The units of both teams on a map. `size` is the map's width and height."""

    size: Point
    units: list[Unit]


@dataclass(frozen=True)
class FootballScene:
    """The goal lines are at x = ±1 and the touchlines at y = ±0.42. The left team attacks toward x = 1."""

    left_team: list[Point]
    right_team: list[Point]
    agent_indices: list[int]
    """The indices in `left_team` of the players that the agents control."""
    ball: Point
    score: tuple[int, int]


@dataclass(frozen=True)
class GridScene:
    """A square predator-prey grid. The cell of a predator or prey that has been removed is None."""

    size: int
    predators: list[Cell | None]
    prey: list[Cell | None]


@dataclass(frozen=True)
class MatrixScene:
    """The first agent selects the row and the second the column. Other agents are fixed at their actions."""

    payoff_matrix: list[list[float]]
    joint_action: list[int] | None
    max_payoff: float


@dataclass(frozen=True)
class ImageScene:
    """The image that a custom environment's `render` returned, encoded as PNG."""

    png: bytes


@dataclass(frozen=True)
class TextScene:
    """The text that a custom environment's `render` returned or printed."""

    text: str


Scene = BattleScene | FootballScene | GridScene | MatrixScene | ImageScene | TextScene


@runtime_checkable
class Renderable(Protocol):
    """An `Environment` that provides scenes."""

    def get_scene(self) -> Scene:
        """Return the current scene. Raises ConfigError if the environment cannot be rendered."""


@runtime_checkable
class VectorRenderable(Protocol):
    """A `VectorEnvironment` that provides scenes."""

    def get_scene(self, env_index: int) -> Scene:
        """Return the current scene of the environment `env_index`."""
