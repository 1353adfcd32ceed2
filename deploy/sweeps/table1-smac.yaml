# The AEQMIX paper's Table 1 on SMAC, and its Figure 8.
base:
  actors: {count: 8, envs: 8}
grid:
  env: [smac/1c3s5z, smac/2s3z, smac/2s_vs_1sc, smac/8m, smac/MMM, smac/2c_vs_64zg, smac/3s5z, smac/3s_vs_5z,
    smac/8m_vs_9m, smac/10m_vs_11m, smac/3s5z_vs_3s6z, smac/5m_vs_6m, smac/6h_vs_8z, smac/corridor, smac/MMM2]
  algo: [aeqmix, qmix]
  seed: [0, 1, 2]
