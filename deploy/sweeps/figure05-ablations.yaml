# The AEQMIX paper's Figure 5: annealing and ensembles, separately and combined. Figure 7's sweep has its
# third panel.
# Not specified in the paper, and so chosen here: the ensemble size 4.
base:
  actors: {count: 8, envs: 8}
grid:
  env: [smacv2/zerg_5_vs_5, smac/3s5z_vs_3s6z]
  method:
    - {algo: qmix}
    - {algo: aqmix}
    - {algo: eqmix, learner.ensemble: 2}
    - {algo: eqmix, learner.ensemble: 4}
    - {algo: eqmix, learner.ensemble: 8}
    - {algo: aeqmix, learner.ensemble: 2}
    - {algo: aeqmix, learner.ensemble: 4}
    - {algo: aeqmix, learner.ensemble: 8}
  seed: [0, 1, 2]
