"""Measures the win rates of a random policy and of an untrained one, on the environment of a run.

python -m benchmarks.baselines RUN [EPISODES]
"""

import sys
import tempfile
from contextlib import closing

import qfleet
from qfleet.cluster.actor_builder import make_env_pool
from qfleet.cluster.plan import load_env_spec
from qfleet.envs.pools.sync_pool import SyncEnvPool
from qfleet.health_check import run_random_episode

if __name__ == "__main__":
    config_path, episode_count = f"{sys.argv[1]}/config.yaml", int(sys.argv[2]) if sys.argv[2:] else 200
    config = qfleet.load_config(config_path)
    with closing(SyncEnvPool(make_env_pool(config, spec := load_env_spec(config), size=1))) as pool:
        win_count = sum(
            run_random_episode(pool, spec, seed).metadata.stats.won for seed in range(episode_count)
        )
    print(f"random: {win_count} of {episode_count}")
    with tempfile.TemporaryDirectory() as out:
        qfleet.train(config_path, "runtime=serial", "stop_at=1", "eval.episodes=1", out=out, progress=False)
        result = qfleet.evaluate(out, episodes=episode_count)
    print(f"untrained: {sum(result['wins'])} of {episode_count}")
