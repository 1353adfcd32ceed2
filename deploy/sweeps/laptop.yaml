# AEQMIX against QMIX on a small battle with random teams. It finishes on a laptop in minutes.
base:
  env: skirmish/terran_4_vs_3
  steps: 100k
  learner.batch_size: 16
  actors.epsilon_steps: 30k
  eval.interval: 5k
grid:
  algo: [qmix, aeqmix]
  seed: [0, 1]
