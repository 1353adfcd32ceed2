# qfleet on your own Debian or Ubuntu machines. From the checkout's root: ray up deploy/lab.yaml.
# docs/cluster.md has the steps. Keep the machines on a private network: nothing is encrypted.
provider:
  type: local
  head_ip: 192.0.2.10  # EDIT
  worker_ips: [192.0.2.11, 192.0.2.12]  # EDIT

auth:
  ssh_user: ubuntu  # EDIT
  ssh_private_key: ~/.ssh/id_ed25519  # EDIT: it has no passphrase, and Ray copies it to the head

setup_commands:
  # Blizzard's license: https://blzdistsc2-a.akamaihd.net/AI_AND_MACHINE_LEARNING_LICENSE.html
  - ACCEPT_LICENCE=no qfleet-src/deploy/node.sh install starcraft grf smax  # EDIT
  - >-  # EDIT: a shared directory or s3://, the number of concurrent runs, and each learner's GPU fraction
    qfleet-src/deploy/node.sh profile QFLEET_RUNS=/srv/qfleet-runs QFLEET_SWEEP='{concurrent: 2, gpus: 0}'

cluster_name: qfleet-lab
auth_mode: token

# Ray reads every file that it mounts, so the checkout is listed without its .venv and its runs.
file_mounts:
  ~/qfleet-src/qfleet: ./qfleet
  ~/qfleet-src/cluster: ./cluster
  ~/qfleet-src/actors: ./actors
  ~/qfleet-src/learner: ./learner
  ~/qfleet-src/replay_service: ./replay_service
  ~/qfleet-src/protos: ./protos
  ~/qfleet-src/deploy: ./deploy
  ~/qfleet-src/examples: ./examples
  ~/qfleet-src/scripts: ./scripts
  ~/qfleet-src/pyproject.toml: ./pyproject.toml
  ~/qfleet-src/constraints.txt: ./constraints.txt
  ~/qfleet-src/LICENSE: ./LICENSE
  ~/qfleet-src/Makefile: ./Makefile
  ~/qfleet-src/README.md: ./README.md
  ~/qfleet-src/.python-version: ./.python-version
rsync_exclude: ["**/__pycache__"]

head_setup_commands:
  - qfleet-src/deploy/node.sh install-monitoring
head_start_ray_commands:
  # Ray's autoscaler v2 starts one worker fewer than worker_ips lists.
  - RAY_enable_autoscaler_v2=0 qfleet-src/deploy/node.sh head  # ray start --head --autoscaling-config
worker_start_ray_commands:
  - qfleet-src/deploy/node.sh worker
