# The AEQMIX paper's Figure 4: the target error against λ, and the variance against the ensemble's size. Plot
# them with --metric tee and ensemble_variance.
# Not specified in the paper, and so chosen here: the map and the values.
base:
  actors: {count: 8, envs: 8}
  env: smacv2/zerg_5_vs_5
  learner.diagnostics: {target_error: true, variance: true}
grid:
  method:
    - {algo: qmix, learner.td_lambda: 0}
    - {algo: qmix, learner.td_lambda: 0.4}
    - {algo: qmix, learner.td_lambda: 0.8}
    - {algo: aqmix}
    - {algo: eqmix, learner.ensemble: 2}
    - {algo: eqmix, learner.ensemble: 4}
    - {algo: eqmix, learner.ensemble: 8}
  seed: [0, 1, 2]
