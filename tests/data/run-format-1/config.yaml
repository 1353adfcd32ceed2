env: matrix/3x3
env_args: {}
algo: gvr
preset: paper
steps: 600
stop_at: null
max_wall_s: null
seed: 0
out: runs/format-1
start_from: null
runtime: serial
redis: null
log_interval: 50
learner:
  agent: gru
  mixer: null
  ensemble: 1
  hidden: 4
  mixing_width: 2
  hypernet_width: 2
  critic_width: 2
  start_action: 2
  gamma: 0.99
  td_lambda: 0.0
  batch_size: 8
  episodes_per_update: 4
  sync_episodes: 20
  sync_updates: null
  greedy_every: 5
  optimiser: adam
  optimiser_eps: 1.0e-08
  lr: 0.001
  actor_lr: 0.0025
  loss_scale: 0.5
  grad_clip: 10.0
  mixers: 1
  bootstrap: double
  subset: 2
  mixer_dropout: 0.0
  device: auto
  threads: null
  precision: float32
  cache_bytes: null
  qplex:
    heads: 10
    layers: 2
  weighted:
    weight: 0.1
    width: 256
  qtran:
    greedy_weight: 1.0
    taken_weight: 0.1
  gvr:
    shaping: true
    replay: true
    adaptive: true
    alpha: 0.2
    margin: 0.1
    replay_weight: 1.0
    replay_capacity: 4
    replay_batch: 8
    critics: 5
    critic_lr: 0.001
    greedy_capacity: 4
    greedy_batch: 16
  diagnostics:
    target_error: false
    variance: false
    unseen: true
    unseen_bin: 1.0
    central_q: false
    qplex_weights: false
actors:
  count: 1
  envs: 16
  max_lead: 256
  epsilon_start: 1.0
  epsilon_finish: 0.2
  epsilon_steps: 3000
  start_deadline_s: null
  reset_deadline_s: null
  step_deadline_s: null
replay:
  capacity: 24
  shards: 1
  max_bytes: null
eval:
  interval: 100
  episodes: 1
checkpoint:
  interval_s: 60.0
supervision:
  silence_s: 60.0
  stall_s: 900.0
