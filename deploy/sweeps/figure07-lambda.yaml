# The AEQMIX paper's Figures 7 and 5(c): QMIX with each fixed λ.
# Not specified in the paper, and so chosen here: the first and the last map, and the values.
base:
  actors: {count: 8, envs: 8}
  algo: qmix
grid:
  env: [smacv2/zerg_5_vs_5, smac/3s5z_vs_3s6z, smac/5m_vs_6m]
  learner.td_lambda: [0, 0.2, 0.4, 0.6, 0.8]
  seed: [0, 1, 2]
