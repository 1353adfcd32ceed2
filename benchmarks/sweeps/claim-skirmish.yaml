# Tests the AEQMIX paper's claim that annealing and ensembling improve learning.
base:
  env: skirmish/terran_5_vs_5
  steps: 400k
  runtime: serial
  learner: {batch_size: 16, threads: 1}
  eval: {interval: 10k}
grid:
  algo: [qmix, aqmix, eqmix, aeqmix]
  seed: [0, 1, 2]
