# Compares the entity agent with the paper's GRU agent, on random teams.
base:
  env: smax/smacv2_5_units
  steps: 150k
  runtime: serial
  learner: {ensemble: 4, batch_size: 16, threads: 1}
  actors.epsilon_steps: 50k
grid:
  learner.agent: [gru, entity]
  seed: [0, 1, 2]
