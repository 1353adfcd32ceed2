# The AEQMIX paper's Figure 13: AEFACMAC against FACMAC.
# Not specified in the paper, and so chosen here: the maps.
base:
  actors: {count: 8, envs: 8}
grid:
  env: [smac/MMM, smac/2c_vs_64zg, smac/5m_vs_6m, smac/10m_vs_11m, smac/3s_vs_5z, smac/27m_vs_30m]
  algo: [aefacmac, facmac]
  seed: [0, 1, 2]
