# GVR's slides, on SMAC, where ε anneals over 1M steps on 6h_vs_8z and over 50k elsewhere.
# Not specified in the slides, and so chosen here: the baselines, the other maps and the steps.
base:
  actors: {count: 8, envs: 8}
  steps: 2M
grid:
  map:
    - {env: smac/2s3z, actors.epsilon_steps: 50k}
    - {env: smac/3s5z, actors.epsilon_steps: 50k}
    - {env: smac/2c_vs_64zg, actors.epsilon_steps: 50k}
    - {env: smac/10m_vs_11m, actors.epsilon_steps: 50k}
    - {env: smac/MMM2, actors.epsilon_steps: 50k}
    - {env: smac/6h_vs_8z, actors.epsilon_steps: 1M}
  algo: [gvr, vdn, qmix, qplex, ow_qmix, cw_qmix, qtran]
  seed: [0, 1, 2]
