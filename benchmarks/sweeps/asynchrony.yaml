# Effect of policy lag on learning: the serial runtime versus increasing numbers of slow environments.
# Teams are random, so the win rate rises gradually. In the quick start it jumps between 0 and 1.
base:
  env: skirmish/terran_4_vs_3
  steps: 150k
  learner: {ensemble: 2, batch_size: 32, threads: 1}
  actors.epsilon_steps: 50k
  eval.episodes: 64
grid:
  seed: [0, 1, 2, 3, 4]
  fleet:
    - {runtime: serial}
    - {actors.envs: 64, env_args.step_delay: 0.02}
    - {actors.envs: 256, actors.max_lead: 272, env_args.step_delay: 0.02}
    - {actors.envs: 512, actors.max_lead: 528, env_args.step_delay: 0.02}
