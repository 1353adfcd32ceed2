"""The configured behavior of a fake game. It is stored in SC2PATH, where every process of a test reads it."""

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path

FAULT_STEP = 3
"""The step of a battle at which the faults `crash` and `hang` are triggered."""


@dataclass(frozen=True)
class FakeBehavior:
    """The faults to inject into the fake game, and the outcome of its battles."""

    faults: tuple[str, ...] = ()
    """Each is triggered once, in the first game that reaches it: `crash` or `hang` during a battle,
    `crash_in_reset`, `hang_in_reset`, `no_spawn` or `no_launch`."""
    battles_before_fault: int = 0
    """Number of battles that each game process runs before any fault but `no_launch` can be triggered."""
    win_step: int | None = None
    """The step at which every battle is won, unless the time limit comes first. A stored crashed battle
    therefore changes the win rate and the mean length. None simulates combat instead."""

    def save(self, game_directory):
        """Write this behavior to `game_directory`, and create the directories that record events."""
        (game_directory / "triggered").mkdir()
        (game_directory / "launched").mkdir()
        (game_directory / "behavior.json").write_text(json.dumps(asdict(self)))

    @classmethod
    def load(cls):
        """Return the behavior that is stored in SC2PATH."""
        return cls(**json.loads(_get_game_path("behavior.json").read_text()))

    def trigger_fault(self, fault, previous_battle_count):
        """Return whether `fault` is due, and if so consume one occurrence of it."""
        if fault != "no_launch" and previous_battle_count < self.battles_before_fault:
            return False
        for occurrence in range(self.faults.count(fault)):
            try:
                _get_game_path(f"triggered/{fault}.{occurrence}").touch(exist_ok=False)
            except FileExistsError:
                continue
            return True
        return False


def _get_game_path(name):
    return Path(os.environ["SC2PATH"], name)


def record_launch(pid):
    """Record that a game process with `pid` was launched."""
    _get_game_path(f"launched/{pid}").touch()


def get_launched_pids(variables):
    """Return the process ids of all games that were launched with the environment `variables`."""
    return [int(path.name) for path in Path(variables["SC2PATH"], "launched").iterdir()]


def get_triggered_faults(variables):
    """Return the faults that were triggered with the environment `variables`, in alphabetical order."""
    return sorted(path.stem for path in Path(variables["SC2PATH"], "triggered").iterdir())
