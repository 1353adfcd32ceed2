# Compares the sample efficiency of the entity agent and the GRU agent.
base:
  env: skirmish/terran_5_vs_5
  algo: aeqmix
  steps: 250k
  runtime: serial
  learner: {batch_size: 16, threads: 1}
  eval: {interval: 10k}
grid:
  learner.agent: [gru, entity]
  seed: [0, 1, 2]
