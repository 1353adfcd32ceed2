# The AEQMIX paper's Figure 11: an ensemble of mixers.
# Not specified in the paper, and so chosen here: the maps and the sizes.
base:
  actors: {count: 8, envs: 8}
  algo: qmix
grid:
  env: [smacv2/zerg_5_vs_5, smacv2/protoss_5_vs_5, smacv2/terran_5_vs_5]
  learner.mixers: [1, 2, 4, 8]
  seed: [0, 1, 2]
