# GVR's slides, on matrix games: GVR against the baselines at ε = 0.2.
# Not specified in the slides, and so chosen here: the baselines and the sizes.
base:
  env: matrix/random
  runtime: serial
  env_args.gain: 0.3333
  learner.gvr.alpha: 0.1
  actors: {epsilon_steps: 0, epsilon_finish: 0.2}
grid:
  env_args.agents: [2, 3, 4]
  algo: [gvr, vdn, qmix, qplex, ow_qmix, cw_qmix, qtran]
  seed: [0, 1, 2, 3, 4]
