# The AEQMIX paper's Figure 3: FACMAC and MADDPG, with and without annealing and an ensemble.
# Not specified in the paper, and so chosen here: the maps.
base:
  actors: {count: 8, envs: 8}
grid:
  env: [smac/2s3z, smac/3s5z, smac/MMM2]
  algo: [aefacmac, facmac, aemaddpg, maddpg]
  seed: [0, 1, 2]
