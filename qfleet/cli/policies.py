"""The commands `eval`, `watch` and `export`."""

import json
from typing import Annotated

import typer

from qfleet.cli.common import AsJson, RunLocation, TrustCode, translate_errors_to_exit_codes

app = typer.Typer()

_Overrides = Annotated[list[str] | None, typer.Argument(metavar="[key=value ...]", show_default=False)]
_Weights = Annotated[
    str, typer.Option(metavar="last|best", help="The latest weights, or those of the best evaluation.")
]
_Seed = Annotated[int, typer.Option(help="Random seed of the episodes.")]


@app.command("eval")
def evaluate(
    run: RunLocation,
    overrides: _Overrides = None,
    episodes: Annotated[int, typer.Option(help="Number of episodes.")] = 200,
    weights: _Weights = "last",
    seed: _Seed = 0,
    as_json: AsJson = False,
    save: Annotated[bool, typer.Option("--save", help="Also write RUN/evaluation.json.")] = False,
    trust_code: TrustCode = False,
) -> None:
    """Evaluate a run's policy on new episodes, with 95% intervals. Settings may change env and env_args.

    Example: qfleet eval runs/first --episodes 1000 --weights best
    """
    from qfleet.policies import api
    from qfleet.policies.formatting import format_evaluation

    with translate_errors_to_exit_codes():
        result = api.evaluate(
            run,
            *overrides or [],
            episodes=episodes,
            weights=weights,
            seed=seed,
            save=save,
            trust_code=trust_code,
        )
    aggregates = {name: value for name, value in result.items() if name not in ("returns", "wins")}
    print(json.dumps(aggregates, indent=2) if as_json else "\n".join(format_evaluation(result)))


@app.command()
def watch(
    run: RunLocation,
    overrides: _Overrides = None,
    out: Annotated[str, typer.Option(metavar="FILE", help="Path of the GIF.")] = "episode.gif",
    weights: _Weights = "last",
    seed: _Seed = 0,
    trust_code: TrustCode = False,
) -> None:
    """Write a GIF of one episode, and print its path. Settings may change env and env_args."""
    from qfleet.policies import api

    with translate_errors_to_exit_codes():
        print(api.watch(run, *overrides or [], out=out, weights=weights, seed=seed, trust_code=trust_code))


@app.command()
def export(
    run: RunLocation,
    out: Annotated[str, typer.Option(metavar="DIR", help="Output directory.")],
    weights: _Weights = "last",
    trust_code: TrustCode = False,
) -> None:
    """Export a run's policy as ONNX, with a description of its inputs and an example."""
    from qfleet.policies import api

    with translate_errors_to_exit_codes():
        print(api.export(run, out, weights, trust_code))
