# The AEQMIX paper's Figure 6: QPLEX against QPLEX*.
# Not specified in the paper, and so chosen here: the maps.
base:
  actors: {count: 8, envs: 8}
grid:
  env: [smacv2/zerg_5_vs_5, smacv2/protoss_5_vs_5, smacv2/terran_5_vs_5]
  algo: [qplex, qplex_star]
  seed: [0, 1, 2]
