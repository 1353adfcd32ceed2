"""The matrix-game analysis against the values in GVR's presentation slides, with their errors corrected."""

import json

import matplotlib.image
import numpy as np
import pytest

import qfleet
from qfleet.analysis import thresholds
from qfleet.analysis.additive_fit import (
    Shaping,
    compute_additive_fit,
    compute_expected_cover_time,
    compute_fixed_point_fit,
    compute_transitions,
)
from qfleet.envs.matrix.family import get_payoff
from qfleet.learner.algorithms.gvr_formulas import (
    compute_inferior_target,
    compute_joint_probabilities,
    compute_replay_weight,
)
from tests.support.cli import run_cli

PAYOFF, SHAPING = get_payoff("3x3", {}), Shaping(alpha=0.1, margin=0.1)


def make_random_payoff(n_agents, gain):
    return get_payoff("random", {"agents": n_agents, "gain": gain})


def test_closed_forms_match_weighted_least_squares():
    rng = np.random.default_rng(0)
    for _ in range(200):
        payoff = rng.uniform(-20, 20, rng.integers(2, 5, rng.integers(1, 5)))
        epsilon, greedy = rng.uniform(0.05, 1), tuple(rng.integers(payoff.shape))
        least_squares_fit = compute_additive_fit(payoff, epsilon, greedy, weights=np.ones_like(payoff))
        np.testing.assert_allclose(
            compute_additive_fit(payoff, epsilon, greedy), least_squares_fit, rtol=0, atol=1e-10
        )

        r, (a, b), eta = rng.uniform(-20, 20, (4, 4)), rng.integers(4, size=2), epsilon / 4
        two_agent_formula = (
            eta * (r.sum(axis=1)[:, None] + r.sum(axis=0))
            + (1 - epsilon) * (r[:, b, None] + r[a])
            - eta**2 * r.sum()
            - eta * (1 - epsilon) * (r[a].sum() + r[:, b].sum())
            - (1 - epsilon) ** 2 * r[a, b]
        )
        np.testing.assert_allclose(
            compute_additive_fit(r, epsilon, (a, b)), two_agent_formula, rtol=0, atol=2e-13
        )


def test_additive_fit_matches_published_values():
    optimal_fit = [
        [7.4044, -8.3289, -7.9289],
        [-8.3289, -24.0622, -23.6622],
        [-7.9289, -23.6622, -23.2622],
    ]
    suboptimal_fit = [[-24.3822, -14.5156, -9.3156], [-14.5156, -4.6489, 0.5511], [-9.3156, 0.5511, 5.7511]]
    np.testing.assert_allclose(compute_additive_fit(PAYOFF, 0.2, (0, 0)), optimal_fit, atol=5e-5)
    np.testing.assert_allclose(compute_additive_fit(PAYOFF, 0.2, (2, 2)), suboptimal_fit, atol=5e-5)
    for greedy in np.ndindex(3, 3):
        assert compute_additive_fit(PAYOFF, 1, greedy).diagonal() == pytest.approx(
            [-6.8889, -4.2222, -0.2222], abs=5e-5
        )


def test_transitions_and_epsilon_threshold_of_optimum():
    predecessors = {
        (0, 0): [(0, 0)],
        (2, 0): [(0, 1), (0, 2)],
        (0, 2): [(1, 0), (2, 0)],
        (2, 2): [(1, 1), (1, 2), (2, 1), (2, 2)],
    }
    assert compute_transitions(PAYOFF, 0.2) == {
        node: successor for successor, nodes in predecessors.items() for node in nodes
    }
    for epsilon in 0.001, 0.5, 0.857, 0.858, 1:
        nodes = qfleet.analyze(epsilon=epsilon)["plain"]["self_transition_nodes"]
        assert nodes == ([[0, 0], [2, 2]] if epsilon < 6 / 7 else [[2, 2]])
    assert thresholds.find_epsilon_threshold(PAYOFF, (0, 0), 0.2, None) == pytest.approx(6 / 7)
    assert thresholds.find_epsilon_threshold(PAYOFF, (2, 2), 0.2, None) is None


def test_inferior_target_is_below_value_of_either_sign():
    assert compute_inferior_target(np.array([7.8, -0.2, 5.8]), 0.1) == pytest.approx([7.02, -0.22, 5.22])


@pytest.mark.parametrize(
    (
        "n_agents",
        "epsilon_0",
        "exact_epsilon",
        "weight_0",
        "exact_weight",
        "value_at_weight_0",
        "replay_weight",
    ),
    [
        (2, 0.5, 0.56625, 3.6, 3.7947, 5.9527, 0.17333),
        (3, 0.75, 0.87485, 50.4, 55.388, 5.9011, 0.21956),
        (4, 0.83626, 0.94941, 658.8, 758.46, 5.8450, 0.19490),
    ],
)
def test_thresholds_match_published_table(
    n_agents, epsilon_0, exact_epsilon, weight_0, exact_weight, value_at_weight_0, replay_weight
):
    def get_suboptimal_node(gain):
        result = qfleet.analyze(env="matrix/random", env_args={"agents": n_agents, "gain": gain})
        return next(node for node in result["shaped"]["nodes"] if node["action"] == [2] * n_agents)

    assert [get_suboptimal_node(0.3)[name] for name in ("epsilon_0", "exact_epsilon")] == pytest.approx(
        [epsilon_0, exact_epsilon], abs=1e-5
    )
    assert [get_suboptimal_node(1 / 3)[name] for name in ("weight_0", "exact_weight")] == pytest.approx(
        [weight_0, exact_weight], rel=2e-5
    )
    payoff, greedy = make_random_payoff(n_agents, 1 / 3), (2,) * n_agents
    weighted_fit = compute_fixed_point_fit(payoff, 0.2, greedy, SHAPING, np.where(payoff > 7, weight_0, 1.0))
    assert weighted_fit[greedy] == pytest.approx(value_at_weight_0, abs=1e-4)
    assert compute_replay_weight(1 / 3, 0.1, 0.2, n_agents, 3) == pytest.approx(replay_weight, abs=1e-5)
    assert replay_weight == pytest.approx(
        (weight_0 - 1) * compute_joint_probabilities(0.2, n_agents, 3)[0], abs=1e-5
    )


@pytest.mark.parametrize("epsilon", [0.2, 0.7])
@pytest.mark.parametrize("n_agents", [2, 3, 4])
def test_shaped_fit_matches_gap_and_optimum_formulas(n_agents, epsilon):
    payoff, optimal, suboptimal = make_random_payoff(n_agents, 0.3), (0,) * n_agents, (2,) * n_agents
    eta_1, eta_2 = compute_joint_probabilities(epsilon, n_agents, 3)
    fit = compute_fixed_point_fit(payoff, epsilon, suboptimal, SHAPING)
    assert fit[optimal] - fit[suboptimal] == pytest.approx(
        n_agents * (eta_1 - eta_2) * (6 - 0.9 * fit[suboptimal]) + n_agents * eta_1 * 0.3 * 6
    )
    fit = compute_fixed_point_fit(payoff, epsilon, optimal, SHAPING)
    kappa = n_agents * eta_2 - (n_agents - 1) * (1 - epsilon + epsilon / 3) ** n_agents
    assert fit[optimal] == pytest.approx(kappa * 7.8 / (0.1 + 0.9 * kappa))
    assert fit[suboptimal] - fit[optimal] == pytest.approx(-n_agents * eta_2 * 0.1 * fit[optimal] / kappa)


def test_shaping_alone_keeps_suboptimal_fixed_point():
    expected = [[7.9855, 7.2809, 7.2809], [7.2809, 6.5763, 6.5763], [7.2809, 6.5763, 6.5763]]
    np.testing.assert_allclose(compute_fixed_point_fit(PAYOFF, 0.2, (0, 0), SHAPING), expected, atol=5e-5)
    fit = compute_fixed_point_fit(PAYOFF, 0.2, (2, 2), SHAPING)
    assert (fit[2, 2], fit[0, 0]) == pytest.approx((5.9773, 5.2513), abs=5e-5)


@pytest.mark.parametrize(("epsilon", "diverges"), [(0.3, False), (1.0, True)])
def test_fixed_point_fit_is_limit_of_iteration(epsilon, diverges):
    payoff, greedy, value = np.full((3,) * 5, -5.0), (1,) * 5, 0.0
    for _ in range(3000):
        targets = np.full_like(payoff, compute_inferior_target(value, 0.1))
        targets[greedy] = -5
        value = compute_additive_fit(targets, epsilon, greedy)[greedy]
    fixed_point = compute_fixed_point_fit(payoff, epsilon, greedy, SHAPING)
    assert (fixed_point is None) == (value < -1e6) == diverges
    assert diverges or fixed_point[greedy] == pytest.approx(value)


def test_cover_time_matches_known_values():
    assert round(compute_expected_cover_time(10), 2) == 29.29
    assert round(compute_expected_cover_time(10**5)) == 1_209_015


def test_command_prints_values_and_writes_plot(tmp_path):
    process = run_cli("analyze", cwd=tmp_path)
    assert process.returncode == 0, process.stderr
    assert all(text in process.stdout for text in ("7.4044", "0.85714", "3.7947", "transitions.png"))
    assert matplotlib.image.imread(tmp_path / "transitions.png").std() > 0.05
    plot_path = tmp_path / "new" / "graph.svg"
    process = run_cli(
        "analyze", "env_args.payoff=[[[1, 0], [0, 0]], [[0, 0], [0, 2]]]", "--json", "--out", plot_path
    )
    assert json.loads(process.stdout)["plain"]["self_transition_nodes"] == [[1, 1, 1], [0, 0, 0]]
    assert plot_path.read_text().startswith("<?xml")


@pytest.mark.parametrize("payoff", [[3, 1], [[0, 0], [0, 0]], [[5]], [[-1, -4, -2], [-3, -2, -9]]], ids=str)
def test_degenerate_payoff_has_optimal_fixed_point(tmp_path, payoff):
    result = qfleet.analyze(env_args={"payoff": payoff}, picture=tmp_path / "graph.pdf")
    assert result["optima"][0] in result["plain"]["self_transition_nodes"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"epsilon": 0}, "epsilon should be"),
        ({"epsilon": float("nan")}, "epsilon should be"),
        ({"alpha": 1}, "alpha should be"),
        ({"margin": -1}, "margin should be"),
        ({"env": "skirmish/quickstart"}, "takes a matrix game"),
        ({"env": "matrix/random", "env_args": {"agents": 7}}, "1,024 joint actions"),
        ({"learner.gvr.alpha": 0.3}, "--alpha"),
        ({"picture": "graph.txt"}, r"end in \.png"),
        ({"picture": "/dev/null/graph.png"}, "Cannot write"),
    ],
)
def test_invalid_input_raises_config_error(settings, message):
    with pytest.raises(qfleet.ConfigError, match=message):
        qfleet.analyze(**settings)
