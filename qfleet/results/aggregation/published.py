"""Table 1 of the AEQMIX paper: the mean test win rate, in percent."""

from qfleet.envs.registry import resolve_env
from qfleet.results.aggregation.comparison import Comparison
from qfleet.results.aggregation.labels import is_task_key
from qfleet.results.loading.run import WIN_RATE, format_value

PUBLISHED_ALGORITHMS = "aeqmix", "qmix"
PUBLISHED_WIN_RATES = {
    "smac/1c3s5z": (100.0, 100.0),
    "smac/2s3z": (100.0, 100.0),
    "smac/2s_vs_1sc": (100.0, 100.0),
    "smac/8m": (100.0, 100.0),
    "smac/MMM": (100.0, 100.0),
    "smac/2c_vs_64zg": (99.7, 98.9),
    "smac/3s5z": (99.1, 99.1),
    "smac/3s_vs_5z": (92.8, 83.9),
    "smac/8m_vs_9m": (91.8, 90.5),
    "smac/10m_vs_11m": (96.1, 94.8),
    "smac/3s5z_vs_3s6z": (96.9, 60.2),
    "smac/5m_vs_6m": (88.6, 83.2),
    "smac/6h_vs_8z": (79.3, 33.7),
    "smac/corridor": (94.6, 93.0),
    "smac/MMM2": (98.9, 96.5),
    "smacv2/zerg_5_vs_5": (62.1, 40.4),
    "smacv2/zerg_10_vs_10": (64.8, 45.0),
    "smacv2/zerg_20_vs_20": (55.3, 33.1),
    "smacv2/zerg_10_vs_11": (49.9, 26.5),
    "smacv2/zerg_20_vs_23": (36.6, 13.9),
    "smacv2/protoss_5_vs_5": (76.5, 69.5),
    "smacv2/protoss_10_vs_10": (83.3, 70.2),
    "smacv2/protoss_20_vs_20": (89.7, 71.4),
    "smacv2/protoss_10_vs_11": (55.0, 37.1),
    "smacv2/protoss_20_vs_23": (42.2, 16.3),
    "smacv2/terran_5_vs_5": (76.9, 64.4),
    "smacv2/terran_10_vs_10": (79.8, 66.6),
    "smacv2/terran_20_vs_20": (69.8, 54.9),
    "smacv2/terran_10_vs_11": (66.1, 40.7),
    "smacv2/terran_20_vs_23": (31.4, 12.5),
    "grf/academy_3_vs_1_with_keeper": (78.9, 46.2),
    "grf/academy_corner": (22.7, 19.5),
    "grf/academy_counterattack_easy": (73.2, 64.5),
    "grf/academy_counterattack_hard": (49.8, 44.5),
    "grf/academy_run_pass_and_shoot_with_keeper": (67.5, 52.6),
}


def get_published_scores(comparison: Comparison, task: str) -> dict[str, float]:
    """Return the paper's win rates on `task` as fractions, by algorithm.

    The result is empty unless `task` is one of the paper's environments with default `env_args`.
    """
    env = comparison.get_env(task)
    if env not in PUBLISHED_WIN_RATES or comparison.get_metric(task) != WIN_RATE:
        return {}
    defaults = {f"env_args.{key}": format_value(value) for key, value in resolve_env(env, {}).args.items()}
    for scored in (scored for group in comparison.tasks[task].values() for scored in group.scored_runs):
        overrides = scored.settings.get_overrides()
        if any(is_task_key(key) and value != defaults.get(key) for key, value in overrides.items()):
            return {}
    return {
        algo: round(percent / 100, 3)
        for algo, percent in zip(PUBLISHED_ALGORITHMS, PUBLISHED_WIN_RATES[env], strict=True)
    }
