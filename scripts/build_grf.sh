#!/usr/bin/env bash
# Install Google Research Football's engine into a virtual environment.
# Its wheel takes minutes to compile, so it is built once for each Python version and cached.
set -euo pipefail

readonly VERSION=2.10.2
readonly WHEEL_DIRECTORY="${XDG_CACHE_HOME:-$HOME/.cache}/qfleet/wheels"
readonly SYSTEM_PACKAGES=(
  cmake g++ make libgl1-mesa-dev libegl1-mesa-dev libsdl2-dev libsdl2-image-dev libsdl2-ttf-dev libsdl2-gfx-dev
)

exit_with_error() {
  echo "$2" >&2
  exit "$1"
}

readonly USAGE="Usage: $0 [--apt] VENV    (--apt installs the system packages that are missing)"
use_apt=false
venv=
for argument in "$@"; do
  case $argument in
    --apt) use_apt=true ;;
    -*) exit_with_error 2 "$USAGE" ;;
    *) [[ -z $venv ]] || exit_with_error 2 "$USAGE"; venv=$argument ;;
  esac
done
[[ -n $venv ]] || exit_with_error 2 "$USAGE"
[[ -x $venv/bin/python ]] || exit_with_error 2 "$venv is not a virtual environment: it has no bin/python."
readonly python="$venv/bin/python"

# A cached wheel needs these too, since the engine links to their libraries.
require_system_packages() {
  if ! command -v dpkg-query >/dev/null; then
    echo "This is not Debian or Ubuntu. The engine needs your system's equivalents of: ${SYSTEM_PACKAGES[*]}" >&2
    return
  fi
  local package missing=() sudo_prefix=()
  for package in "${SYSTEM_PACKAGES[@]}"; do
    [[ $(dpkg-query -W -f '${Status}' "$package" 2>/dev/null) == *"ok installed"* ]] || missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  ((EUID == 0)) || sudo_prefix=(sudo)
  local install=("${sudo_prefix[@]}" apt-get install -y --no-install-recommends "${missing[@]}")
  $use_apt || exit_with_error 1 "The football engine needs system packages. Install them, then try again:"$'\n'"  ${install[*]}"
  "${sudo_prefix[@]}" apt-get update
  "${install[@]}"
}

# The engine's build finds the system's Python and Boost, which rarely match the virtual environment's Python.
# Point it at the environment's Python and its cmeel-boost package instead. Boost 1.89 removed libboost_system.
patch_build() {
  sed -i \
    -e 's/find_package(Python COMPONENTS Development REQUIRED)/include("$ENV{QFLEET_PATHS}")/' \
    -e 's/COMPONENTS thread system/COMPONENTS thread/' -e 's/Boost::system //' -e 's/ -g -O3/ -O3/' \
    "$1/third_party/gfootball_engine/CMakeLists.txt"
  "$python" - <<'END'
import sys, sysconfig
print(f"""
set(Python_VERSION_MAJOR {sys.version_info.major})
set(Python_VERSION_MINOR {sys.version_info.minor})
set(Python_INCLUDE_DIRS [[{sysconfig.get_path("include")}]])
set(CMAKE_PREFIX_PATH [[{sysconfig.get_path("platlib")}/cmeel.prefix]])
set(CMAKE_BUILD_WITH_INSTALL_RPATH ON)
set(CMAKE_INSTALL_RPATH $ORIGIN/../cmeel.prefix/lib)
""")
END
}

# The build calls python3 from PATH and imports its tools from there, so it runs in a separate virtual environment.
build_wheel() {
  echo "Building gfootball $VERSION, once. This takes 5 to 10 minutes of CPU time."
  mkdir -p "$WHEEL_DIRECTORY"
  build_directory=$(mktemp -d "$WHEEL_DIRECTORY/build.XXXXXX")
  trap 'rm -rf "$build_directory"' EXIT
  "$python" -m venv "$build_directory/venv"
  local PATH="$build_directory/venv/bin:$PATH" source="$build_directory/gfootball-$VERSION"
  python3 -m pip install --quiet setuptools wheel psutil
  python3 -m pip download --quiet --no-deps --no-build-isolation --no-binary gfootball --dest "$build_directory" "gfootball==$VERSION"
  tar -xf "$source.tar.gz" -C "$build_directory"
  patch_build "$source" >"$build_directory/paths.cmake"
  QFLEET_PATHS="$build_directory/paths.cmake" python3 -m pip wheel --no-deps --no-build-isolation --no-cache-dir \
    --wheel-dir "$build_directory" "$source"
  mv "$build_directory"/gfootball-*.whl "$WHEEL_DIRECTORY"
}

require_system_packages
tag=$("$python" -c 'import sys; print("cp%d%d" % sys.version_info[:2])')
wheel_pattern="$WHEEL_DIRECTORY/gfootball-$VERSION-$tag-*$(uname -m).whl"
compgen -G "$wheel_pattern" >/dev/null || build_wheel
wheel=$(compgen -G "$wheel_pattern" | tail -n 1)
"$python" -m pip install --quiet --no-deps --force-reinstall "$wheel"
"$python" -c 'import gfootball_engine' ||
  exit_with_error 1 "Importing gfootball_engine failed. To rebuild it, delete $wheel"
echo "Installed $wheel"
