# GVR's slides, on matrix games: shaping without replay finds the optimum once ε is large enough.
# Not specified in the slides, and so chosen here: the sizes and the values of ε.
base:
  env: matrix/random
  algo: gvr
  runtime: serial
  env_args.gain: 0.3
  learner: {mixer: vdn, start_action: 2, gvr: {alpha: 0.1, replay: false}}
  actors.epsilon_steps: 0
grid:
  env_args.agents: [2, 3, 4]
  actors.epsilon_finish: [0.2, 0.4, 0.6, 0.8, 0.9]
  seed: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9]
