# The AEQMIX paper's Figure 10, without the curves that table1-smacv2.yaml produces. Report both directories
# together.
base:
  actors: {count: 8, envs: 8}
grid:
  env: [smacv2/zerg_5_vs_5, smacv2/zerg_10_vs_10, smacv2/zerg_20_vs_20, smacv2/zerg_10_vs_11,
    smacv2/zerg_20_vs_23, smacv2/protoss_5_vs_5, smacv2/protoss_10_vs_10, smacv2/protoss_20_vs_20,
    smacv2/protoss_10_vs_11, smacv2/protoss_20_vs_23, smacv2/terran_5_vs_5, smacv2/terran_10_vs_10,
    smacv2/terran_20_vs_20, smacv2/terran_10_vs_11, smacv2/terran_20_vs_23]
  algo: [aevdn, vdn, aeqplex_star, qplex_star]
  seed: [0, 1, 2]
