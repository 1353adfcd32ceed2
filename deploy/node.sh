#!/usr/bin/env bash
# Sets up a Debian or Ubuntu machine as a node. cluster.yaml, lab.yaml and the Dockerfile all call this.
#
#   node.sh install [EXTRA ...]      qfleet from this checkout, Redis, and any of: aws smax pettingzoo grf wandb starcraft
#   node.sh install-monitoring       Prometheus and Grafana
#   node.sh profile [NAME=VALUE ...] add qfleet to PATH and export these variables in later shells
#   node.sh head | worker [FLAG ...] start Ray, with extra flags for `ray start`
#
# starcraft is skipped unless you accept Blizzard's license with ACCEPT_LICENCE=yes.
set -euo pipefail
cd "$(dirname "$0")/.."

readonly VENV=${QFLEET_VENV:-$HOME/qfleet-venv} PROFILE=$HOME/.qfleet-profile
readonly PORT=6390 # Ray's default port is also Redis's.

run_as_root() { if ((EUID == 0)); then "$@"; else sudo -n "$@"; fi; }

# install_missing PROGRAM:PACKAGE ...: install each PACKAGE whose PROGRAM is not on PATH.
install_missing() {
  local pair missing=()
  for pair; do command -v "${pair%:*}" >/dev/null || missing+=("${pair#*:}"); done
  ((${#missing[@]})) || return 0
  run_as_root apt-get -o DPkg::Lock::Timeout=600 update -qq
  # These packages would start system services, and the Prometheus service listens on all addresses.
  for pair in "${missing[@]}"; do
    if [[ -d /run/systemd/system && $pair =~ ^(redis-server|prometheus)$ ]]; then run_as_root systemctl mask "$pair"; fi
  done
  run_as_root env DEBIAN_FRONTEND=noninteractive \
    apt-get -o DPkg::Lock::Timeout=600 install -y -qq --no-install-recommends "${missing[@]}"
}

make_venv() {
  local python
  python=python$(<.python-version)
  [[ ! -x $VENV/bin/pip ]] || return 0
  "$python" -m venv "$VENV" 2>/dev/null && return
  install_missing pipx:pipx
  pipx run uv venv --clear --seed --managed-python --python "$(<.python-version)" "$VENV"
}

install_qfleet() {
  install_missing make:make git:git unzip:unzip gcc:gcc curl:curl pgrep:procps ip:iproute2 redis-server:redis-server
  make_venv
  make VENV="$VENV" install
  for extra; do
    if [[ $extra == starcraft && ${ACCEPT_LICENCE:-no} != yes ]]; then
      echo "StarCraft II is skipped unless ACCEPT_LICENCE=yes." >&2
    else
      make VENV="$VENV" APT=yes "$extra"
    fi
  done
}

install_monitoring() {
  install_missing prometheus:prometheus curl:curl
  if ! command -v grafana >/dev/null; then
    local key=/usr/share/keyrings/grafana.asc
    run_as_root curl --fail --silent --show-error --output $key https://apt.grafana.com/gpg.key
    echo "deb [signed-by=$key] https://apt.grafana.com stable main" | run_as_root tee /etc/apt/sources.list.d/grafana.list
    install_missing grafana:grafana
  fi
}

write_profile() {
  {
    # shellcheck disable=SC2016
    printf 'export PATH=%q/bin:$PATH:/usr/sbin\n' "$VENV"
    printf 'export %q\n' RAY_ADDRESS=auto RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=off \
      RAY_DEFAULT_PYTHON_VERSION_MATCH_LEVEL=minor "$@"
  } >"$PROFILE"
  grep -qsF "$PROFILE" ~/.bashrc || printf '. %q\n' "$PROFILE" >>~/.bashrc
}

# start_ray HEAD_ADDRESS FLAG ...
start_ray() {
  local node_address
  node_address=$(ip -o route get "$1" | sed -E 's/.* src ([^ ]+).*/\1/')
  shift
  # shellcheck disable=SC1090
  . "$PROFILE"
  cd
  ulimit -n "$(ulimit -Hn)"
  ray stop --force
  # The object store is small, because episodes go over gRPC and weights through Redis. Workers are not niced.
  RAY_worker_niceness=0 env -u RAY_ADDRESS \
    ray start --disable-usage-stats --node-ip-address="$node_address" --object-store-memory=268435456 "$@"
}

# Print the address that workers connect to: lab.yaml's head_ip, else this machine's first address.
get_head_address() {
  grep -oP '"head_ip": "\K[0-9.]+(?=")' ~/ray_bootstrap_config.yaml || hostname -I | cut -d' ' -f1
}

command=${1:-}
shift || true
case $command in
  install) install_qfleet "$@" ;;
  profile) write_profile "$@" ;;
  install-monitoring) install_monitoring ;;
  worker) start_ray "$RAY_HEAD_IP" --address="$RAY_HEAD_IP:$PORT" "$@" ;;
  head)
    start_ray "$(get_head_address)" --head --port=$PORT --include-dashboard=false \
      --dashboard-host=127.0.0.1 --autoscaling-config="$HOME/ray_bootstrap_config.yaml" "$@"
    # The monitor exits with Ray's GCS server, so `ray down` stops it too.
    # shellcheck disable=SC2016
    setsid --fork flock .qfleet-monitor.lock bash -c 'qfleet monitor & tail --pid="$0" -f /dev/null; kill $!; wait' \
      "$(pgrep --newest --euid "$EUID" --exact gcs_server)" >>qfleet-monitor.log 2>&1 </dev/null
    ;;
  *) sed -n '2,9s/^# \?//p' deploy/node.sh >&2; exit 2 ;;
esac
