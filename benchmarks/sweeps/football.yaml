# Google Research Football, at a scale that trains on two cores.
base:
  env: grf/academy_empty_goal
  steps: 100k
  learner: {batch_size: 32, episodes_per_update: 1, sync_episodes: 50, hidden: 64, threads: 1}
  actors: {envs: 2, epsilon_steps: 20k}
grid:
  seed: [0]
