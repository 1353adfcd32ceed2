# The AEQMIX paper's Figure 14: QMIX with each fixed λ on football.
# Not specified in the paper, and so chosen here: the scenarios and the values.
base:
  actors: {count: 8, envs: 8}
  algo: qmix
grid:
  env: [grf/academy_3_vs_1_with_keeper, grf/academy_counterattack_easy]
  learner.td_lambda: [0, 0.4, 0.6, 0.8, 1]
  seed: [0, 1, 2, 3, 4]
