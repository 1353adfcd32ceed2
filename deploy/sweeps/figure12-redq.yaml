# The AEQMIX paper's Figure 12: REDQ's targets over ten members, at 3M steps.
# Not specified in the paper, and so chosen here: the subsets of 2, 5 and 10 for the minimum.
base:
  actors: {count: 8, envs: 8}
  algo: eqmix
  stop_at: 3M
  learner.ensemble: 10
grid:
  env: [smacv2/zerg_5_vs_5, smacv2/protoss_5_vs_5, smacv2/terran_5_vs_5]
  target:
    - {learner.bootstrap: min, learner.subset: 10}
    - {learner.bootstrap: min, learner.subset: 5}
    - {learner.bootstrap: min, learner.subset: 2}
    - {learner.bootstrap: double}
    - {learner.bootstrap: mean}
    - {learner.bootstrap: max, learner.subset: 2}
  seed: [0, 1, 2]
