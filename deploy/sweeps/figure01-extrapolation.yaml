# The AEQMIX paper's Figure 1: unseen pairs, and the target error of QMIX and of a centralized Q. Plot them
# with --metric unseen_joint_share, tee and central_tee.
# Not specified in the paper, and so chosen here: the steps.
base:
  actors: {count: 8, envs: 8}
  algo: qmix
  stop_at: 2M
  learner.diagnostics: {unseen: true, target_error: true, central_q: true}
grid:
  env: [smac/2s3z, smac/5m_vs_6m]
  seed: [0, 1, 2]
