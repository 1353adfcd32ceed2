"""`qfleet eval`: scores a trained policy on new episodes, and optionally writes `evaluation.json`."""

import sys
from contextlib import closing
from typing import Any

from rich.console import Console
from rich.progress import Progress

from qfleet.cluster.actor_builder import make_env_pool
from qfleet.config.run_config import RunConfig
from qfleet.core.errors import ConfigError
from qfleet.core.metrics import summarize_evaluation
from qfleet.envs.pools.sync_pool import SyncEnvPool
from qfleet.formats.weights import decode_weights, hash_weights
from qfleet.policies.episodes import RolloutResults, run_episodes
from qfleet.policies.evaluation_env import is_training_env, resolve_evaluation_env
from qfleet.policies.intervals import compute_t_interval, compute_wilson_interval
from qfleet.policies.loading import TrainedRun
from qfleet.policies.output_file import OutputFile, encode_env_args, encode_json, parse_json_object
from qfleet.runs.directory import EVALUATION_FILE


def evaluate_run(
    run: TrainedRun, config: RunConfig, episode_count: int, seed: int, save: bool
) -> dict[str, Any]:
    """Return the scores of `run` on the environment of `config`. With `save`, also write them to the run."""
    if save and not is_training_env(run, config):
        raise ConfigError(
            "--save records the score on the run's training environment, so env and env_args must be "
            "unchanged. To keep this result, redirect the output of --json."
        )
    output_file = OutputFile(run.directory.storage, EVALUATION_FILE, _is_evaluation_file) if save else None
    spec = resolve_evaluation_env(run, config).spec
    progress = Progress(console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty())
    pool = SyncEnvPool(make_env_pool(config, spec, min(config.actors.envs, episode_count)))
    with closing(pool), progress:
        task_id = progress.add_task("Evaluating", total=episode_count)
        rollouts = run_episodes(
            run, spec, pool, episode_count, seed, lambda count: progress.update(task_id, completed=count)
        )
    result = run.get_provenance() | {"weights_sha256": hash_weights(decode_weights(run.weights))}
    result |= {"env": config.env, "env_args": encode_env_args(config), "seed": seed}
    result |= _summarize_rollouts(rollouts)
    if output_file:
        output_file.write(encode_json(result))
    return result


def _is_evaluation_file(data: bytes) -> bool:
    return parse_json_object(data).keys() >= {"weights", "episodes", "returns", "wins"}


def _summarize_rollouts(rollouts: RolloutResults) -> dict[str, Any]:
    scores: dict[str, Any] = summarize_evaluation(rollouts.episode_stats)
    returns = [stats.total_reward for stats in rollouts.episode_stats]
    scores["test_return_interval"] = compute_t_interval(returns)
    wins = None
    if "test_battle_won_mean" in scores:
        wins = [int(stats.won) for stats in rollouts.episode_stats]
        scores["test_battle_won_interval"] = compute_wilson_interval(sum(wins), len(wins))
    return {
        "episodes": len(returns),
        **dict(sorted(scores.items())),
        "aborted_episodes": sum(failure.aborted_request is not None for failure in rollouts.failures),
        "restarts": len(rollouts.failures),
        "returns": returns,
        "wins": wins,
    }
