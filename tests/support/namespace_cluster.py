"""A client (`laptop`) and several ssh hosts on one machine, in separate namespaces with no external route.

Each has a separate HOME, process table and IP address. /srv is shared, like an NFS mount. Requires root.
"""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import psutil
import yaml

from tests.support.cli import REPOSITORY_ROOT
from tests.support.processes import wait_until
from tests.support.requirements import require_command, require_program

_UNSHARE_ARGV = [
    "unshare",
    "--net",
    "--mount",
    "--uts",
    "--ipc",
    "--pid",
    "--fork",
    "--kill-child",
    "--mount-proc",
]
_BOOT_SCRIPT = """
set -e
mount --bind "$1" /srv
mount --bind /srv/$2 /mnt
for name in passwd hosts nsswitch.conf; do mount --bind /srv/$name /etc/$name; done
for directory in /run /dev/shm /etc/profile.d; do mount -t tmpfs none $directory; done
mkdir /run/sshd
hostname $2
ip link set lo up
/usr/sbin/sshd -f /srv/sshd_config -E /mnt/sshd.log
touch /mnt/booted
while :; do sleep 1000 & wait; done
"""
_BASHRC = f"""
export PATH={shlex.quote(sys.prefix)}/bin:/usr/sbin:/usr/bin:/bin QFLEET_VENV={shlex.quote(sys.prefix)}
export RAY_TMPDIR=/mnt RAY_USAGE_STATS_ENABLED=0 AWS_EC2_METADATA_DISABLED=true
"""


class NamespaceCluster:
    """Starts `laptop` and the hosts `h0`, `h1`, ... on one bridge. `h0` is the head."""

    def __init__(self, shared_directory: Path, host_count: int):
        for program in "/usr/sbin/sshd", "rsync", "ip", "redis-server":
            require_program(program)
        require_command(_UNSHARE_ARGV, "permission to create namespaces")
        self.shared_directory, self._processes = shared_directory, {}
        self.addresses = {"laptop": "192.0.2.1"} | {f"h{i}": f"192.0.2.{10 + i}" for i in range(host_count)}
        subprocess.run(
            ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", shared_directory / "key"], check=True
        )
        names = [("localhost", "127.0.0.1"), *self.addresses.items()]
        files = {
            "passwd": re.sub(r"(?m)^root:.*", "root:x:0:0::/mnt:/bin/bash", Path("/etc/passwd").read_text()),
            "hosts": "".join(f"{address} {name}\n" for name, address in names),
            "nsswitch.conf": "passwd: files\ngroup: files\nhosts: files\n",
            "sshd_config": "HostKey /srv/key\nAuthorizedKeysFile /srv/key.pub\nStrictModes no\n"
            "PasswordAuthentication no\nPidFile none\n",
        }
        for name, text in files.items():
            (shared_directory / name).write_text(text)
        self._boot_host("laptop")
        self.run_command("ip link add lan up type bridge && ip addr add 192.0.2.1/24 dev lan")
        for host in list(self.addresses)[1:]:
            self.start_host(host)

    def start_host(self, host):
        """Boot `host` and connect it to the bridge. A host that was killed keeps its HOME."""
        self._boot_host(host)
        interface, peer_pids = (
            f"{host}-{self._get_init_pid(host)}",
            [str(self._get_init_pid(name)) for name in ("laptop", host)],
        )
        subprocess.run(
            f"ip link add {interface} netns {peer_pids[0]} type veth peer eth0 netns {peer_pids[1]}".split(),
            check=True,
        )
        self.run_command(f"ip link set {interface} up master lan && ip neigh flush all")
        self.run_command(f"ip addr add {self.addresses[host]}/24 dev eth0 && ip link set eth0 up", on=host)

    def kill_host(self, host):
        """Kill the init process of `host`, and thereby all its processes."""
        init_process = psutil.Process(self._get_init_pid(host))
        init_process.kill()
        self._processes.pop(host).wait()

    def restart_all_hosts(self):
        """Kill and restart every host but `laptop`, as a power failure would."""
        hosts = list(self.addresses)[1:]
        for host in self._processes.keys() & hosts:
            self.kill_host(host)
        for host in hosts:
            self.start_host(host)

    def build_argv(self, command, on="laptop"):
        """Return the argv that runs the shell `command` on the host `on`."""
        nsenter_argv = [
            "nsenter",
            "--target",
            str(self._get_init_pid(on)),
            "--all",
            "env",
            "-i",
            "HOME=/mnt",
            "bash",
            "-c",
        ]
        return [*nsenter_argv, f". ~/.bashrc && cd {shlex.quote(str(REPOSITORY_ROOT))} && {command}"]

    def run_command(self, command, on="laptop"):
        """Run the shell `command` on the host `on`, assert that it succeeds, and return its output."""
        result = subprocess.run(
            self.build_argv(command, on), stdin=subprocess.DEVNULL, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    def write_lab_file(self):
        """Write /srv/lab.yaml: deploy/lab.yaml for these hosts, without the installation commands."""
        config = yaml.safe_load((REPOSITORY_ROOT / "deploy" / "lab.yaml").read_text())
        head, *workers = list(self.addresses.values())[1:]
        config["provider"] |= {"head_ip": head, "worker_ips": workers}
        config["auth"] = {"ssh_user": "root", "ssh_private_key": "/srv/key"}
        for commands in config["setup_commands"], config["head_setup_commands"]:
            commands[:] = [line for line in commands if "node.sh install" not in line]
        for role in "head", "worker":  # Fixed resources, independent of this machine.
            (line,) = config[f"{role}_start_ray_commands"]
            config[f"{role}_start_ray_commands"] = [f"{line} --num-cpus=2 --memory={8 * 10**9}"]
        (self.shared_directory / "lab.yaml").write_text(yaml.safe_dump(config))

    def close(self):
        """Kill all hosts."""
        for name in list(self._processes):
            self.kill_host(name)

    def _boot_host(self, name):
        (home := self.shared_directory / name).mkdir(exist_ok=True)
        (home / "booted").unlink(missing_ok=True)
        if not (home / ".bashrc").exists():
            (home / ".bashrc").write_text(_BASHRC)
        self._processes[name] = subprocess.Popen(
            [*_UNSHARE_ARGV, "bash", "-c", _BOOT_SCRIPT, "boot", self.shared_directory, name],
            env={"PATH": "/usr/sbin:/usr/bin:/sbin:/bin"},
        )
        wait_until((home / "booted").exists)

    def _get_init_pid(self, name):
        return psutil.Process(self._processes[name].pid).children()[0].pid
