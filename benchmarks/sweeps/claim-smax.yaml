# Tests the AEQMIX paper's claim that annealing and ensembling improve learning.
base:
  env: smax/2s3z
  steps: 800k
  runtime: serial
  learner: {batch_size: 16, threads: 1}
  actors: {envs: 8}
  eval: {interval: 20k}
grid:
  algo: [qmix, aqmix, eqmix, aeqmix]
  seed: [0, 1, 2]
