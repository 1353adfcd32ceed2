# The AEQMIX paper's Table 1 on football, and its Figure 9.
base:
  actors: {count: 8, envs: 8}
grid:
  env: [grf/academy_3_vs_1_with_keeper, grf/academy_corner, grf/academy_counterattack_easy,
    grf/academy_counterattack_hard, grf/academy_run_pass_and_shoot_with_keeper]
  algo: [aeqmix, qmix]
  seed: [0, 1, 2, 3, 4]
