"""The public functions that use a run's trained policy.

`run` is a run directory, local or s3://, whose run may still be training. `weights` is `last` or `best`.
`trust_code` allows executing the code of a run that this user did not start on this machine. Invalid
arguments raise ConfigError.
"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field

from qfleet.config.parsing import Source
from qfleet.core.settings import Count, PositiveCount, Settings

if TYPE_CHECKING:
    from qfleet.policies.greedy_policy import GreedyPolicy


class _Options(Settings):
    """Validates the numeric arguments of `evaluate` and `watch`."""

    seed: Count
    episodes: Annotated[PositiveCount, Field(le=1_000_000)] = 1


def evaluate(
    run: str | Path,
    *sources: Source,
    episodes: int = 200,
    weights: str = "last",
    seed: int = 0,
    save: bool = False,
    trust_code: bool = False,
    **settings: Any,
) -> dict[str, Any]:
    """Run greedy episodes and return the result of `qfleet eval --json`, plus `returns` and `wins`.

    `sources` and `settings` are as for `load_config`, and may change `env` and `env_args`. `save` also writes
    the result to the run's `evaluation.json`. Raises RunError if the simulator fails repeatedly.
    """
    options = _Options.parse({"seed": seed, "episodes": episodes})

    from qfleet.policies.evaluation import evaluate_run
    from qfleet.policies.evaluation_env import apply_overrides
    from qfleet.policies.loading import open_run

    with open_run(run, weights, trust_code) as trained_run:
        config = apply_overrides(trained_run, [*sources, settings])
        return evaluate_run(trained_run, config, options.episodes, options.seed, save)


def watch(
    run: str | Path,
    *sources: Source,
    out: str | Path = "episode.gif",
    weights: str = "last",
    seed: int = 0,
    trust_code: bool = False,
    **settings: Any,
) -> str:
    """Write a GIF of the first episode that `evaluate` runs with `seed` to `out`, and return its path."""
    options = _Options.parse({"seed": seed})

    from qfleet.policies.evaluation_env import apply_overrides, resolve_evaluation_env
    from qfleet.policies.loading import open_run
    from qfleet.policies.video.gif import encode_gif, open_gif_file
    from qfleet.policies.video.recording import record_episode

    gif_file = open_gif_file(out)
    with open_run(run, weights, trust_code) as trained_run:
        config = apply_overrides(trained_run, [*sources, settings])
        recording = record_episode(trained_run, resolve_evaluation_env(trained_run, config), options.seed)
    gif_file.write(encode_gif(recording, title=f"{config.algo} on {config.env}"))
    return gif_file.location


def export(run: str | Path, out: str | Path, weights: str = "last", trust_code: bool = False) -> str:
    """Write `policy.onnx`, `policy.json` and `example.py` to the directory `out`, and return its path."""
    from qfleet.policies.loading import open_run
    from qfleet.policies.onnx_export import export_policy

    with open_run(run, weights, trust_code) as trained_run:
        return export_policy(trained_run, out)


def load_policy(run: str | Path, weights: str = "last", trust_code: bool = False) -> "GreedyPolicy":
    """Return the run's greedy policy, which has `spec`, `reset()` and `act(obs, available)`."""
    from qfleet.policies.greedy_policy import GreedyPolicy
    from qfleet.policies.loading import open_run

    with open_run(run, weights, trust_code) as trained_run:
        return GreedyPolicy(trained_run)
