"""Minimal local fakes of the archives, wheels and repositories that the installer downloads."""

import struct
import subprocess
import zipfile
import zlib

# A build backend without dependencies, which returns the wheel that is committed to the repository.
BUILD_BACKEND = """
import glob, shutil
def build_wheel(wheel_directory, *_, **__):
    (wheel,) = glob.glob("*.whl")
    shutil.copy(wheel, wheel_directory)
    return wheel
"""


def write_zip(path, files):
    """Write `files`, a mapping from names to text, as a zip archive, and return its path."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return str(path)


def write_wheel(directory, name, version="1.0", code=""):
    """Write a wheel that requires an unavailable protobuf, so that it installs only with --no-deps."""
    module = name.replace("-", "_")
    info = f"{module}-{version}.dist-info"
    metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\nRequires-Dist: protobuf<3.21\n"
    files = {
        f"{module}.py": code,
        f"{info}/METADATA": metadata,
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{info}/RECORD": "",
    }
    write_zip(directory / f"{module}-{version}-py3-none-any.whl", files)


def write_repository(directory, name):
    """Write a package's git repository with the commits `pinned` and `later`, and return their hashes.

    The package's module contains the label of its commit.
    """

    def run_git(*arguments):
        identity = ["-c", "user.name=Test", "-c", "user.email=test@example.com"]
        return subprocess.check_output(["git", "-C", directory, *identity, *arguments], text=True).strip()

    directory.mkdir()
    run_git("init", "-q")
    (directory / "backend.py").write_text(BUILD_BACKEND)
    (directory / "pyproject.toml").write_text(
        '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
    )
    commits = []
    for label in ("pinned", "later"):
        write_wheel(directory, name, code=f"# {label}")
        run_git("add", ".")
        run_git("commit", "-qm", label)
        commits.append(run_git("rev-parse", "HEAD"))
    return commits


def _encrypt(data, password):
    """Encrypt `data` with ZipCrypto, which `zipfile` can decrypt but not write."""
    keys = [0x12345678, 0x23456789, 0x34567890]

    def update_crc(key, byte):
        return zlib.crc32(bytes([byte]), key ^ 0xFFFFFFFF) ^ 0xFFFFFFFF

    cipher = bytearray()
    for byte in password + data:
        low = keys[2] & 0xFFFF | 2
        cipher.append(byte ^ (low * (low ^ 1) >> 8) & 0xFF)
        keys[0] = update_crc(keys[0], byte)
        keys[1] = ((keys[1] + (keys[0] & 0xFF)) * 134775813 + 1) & 0xFFFFFFFF
        keys[2] = update_crc(keys[2], keys[1] >> 24)
    return bytes(cipher[len(password) :])


def write_encrypted_zip(path, files, password):
    """Write an encrypted zip archive whose files are not executable, and return its path."""
    body = central_directory = b""
    for name, text in files.items():
        crc = zlib.crc32(text.encode())
        data = _encrypt(bytes(11) + bytes([crc >> 24]) + text.encode(), password.encode())
        header = struct.pack("<5H3I2H", 20, 1, 0, 0, 33, crc, len(data), len(text), len(name), 0)
        attributes = struct.pack("<3H2I", 0, 0, 0, 0o100644 << 16, len(body))
        central_directory += b"PK\1\2\x14\3" + header + attributes + name.encode()
        body += b"PK\3\4" + header + name.encode() + data
    end_record = b"PK\5\6" + struct.pack(
        "<4H2IH", 0, 0, len(files), len(files), len(central_directory), len(body), 0
    )
    path.write_bytes(body + central_directory + end_record)
    return str(path)
