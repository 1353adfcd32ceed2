# GVR's slides, on predator-prey.
# Not specified in the slides, and so chosen here: the baselines, the punishments and the steps.
base:
  env: predator_prey/hard
  steps: 1M
grid:
  env_args.punishment: [0, -2, -5]
  algo: [gvr, vdn, qmix, qplex, ow_qmix, cw_qmix, qtran]
  seed: [0, 1, 2]
