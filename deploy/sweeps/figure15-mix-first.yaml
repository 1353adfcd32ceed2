# The AEQMIX paper's Figure 15: mixing before averaging, against averaging first.
# Not specified in the paper, and so chosen here: the scenarios and the dropout.
base:
  actors: {count: 8, envs: 8}
  algo: aeqmix
grid:
  env: [grf/academy_3_vs_1_with_keeper, grf/academy_counterattack_easy]
  target:
    - {learner.bootstrap: double}
    - {learner.bootstrap: average_first}
    - {learner.bootstrap: average_first, learner.mixer_dropout: 0.1}
  seed: [0, 1, 2, 3, 4]
