"""The Python API of `qfleet analyze`."""

from pathlib import Path
from typing import Any

from threadpoolctl import threadpool_limits

from qfleet.analysis.additive_fit import Shaping
from qfleet.analysis.payoff_analysis import analyze_payoff
from qfleet.config.compose import compose_config
from qfleet.config.parsing import Source, merge_sources
from qfleet.core.errors import ConfigError
from qfleet.envs.matrix.family import get_payoff


def analyze(
    *sources: Source,
    epsilon: float = 0.2,
    alpha: float = 0.1,
    margin: float = 0.1,
    picture: str | Path | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Return the fixed points of an additive value function on a matrix game, and their escape thresholds.

    `sources` and `settings` select the game as in `load_config`; the default is `matrix/3x3`. `epsilon` is
    the exploration rate, and `alpha` and `margin` are the parameters of GVR's shaping. `picture` is the path
    of a PNG, PDF or SVG file to which the transition graph is written.
    """
    values = merge_sources([*sources, settings])
    # A run's config file may have other keys, but an override of one would silently have no effect.
    overrides = [source for source in sources if isinstance(source, str) and "=" in source]
    for key in merge_sources([*overrides, settings]):
        if key.partition(".")[0] not in ("env", "env_args", "seed"):
            raise ConfigError(
                f"analyze takes the keys env, env_args.* and seed, not '{key}'. "
                "Its options are --epsilon, --alpha, --margin and --out."
            )
    default_scenario = "custom" if "env_args.payoff" in values else "3x3"
    env_config = compose_config([f"env=matrix/{default_scenario}", values]).env_config
    if env_config.family_name != "matrix":
        raise ConfigError(f"analyze takes a matrix game, such as matrix/3x3, not {env_config.name}.")
    if picture is not None and Path(picture).suffix.lower() not in (".png", ".pdf", ".svg"):
        raise ConfigError(f"The path of the plot should end in .png, .pdf or .svg, but is '{picture}'.")
    with threadpool_limits(1):  # On systems this small, synchronizing BLAS threads costs more than it saves.
        payoff = get_payoff(env_config.scenario, env_config.args)
        result = analyze_payoff(payoff, epsilon, Shaping(alpha, margin))
    if picture is not None:
        from qfleet.analysis.plot import plot_transition_graph

        plot_transition_graph(result, Path(picture))
    return result
