# The AEQMIX paper's Figure 2: QPLEX's weights and its win rate. Plot them with --metric qplex_weight_max.
# Not specified in the paper, and so chosen here: the map.
base:
  actors: {count: 8, envs: 8}
  env: smacv2/zerg_5_vs_5
  learner.diagnostics.qplex_weights: true
grid:
  algo: [qplex, qplex_star]
  seed: [0, 1, 2]
