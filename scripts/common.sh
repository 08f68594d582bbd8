# shellcheck shell=bash
# What the scripts share. Sourcing it moves to the root of the checkout.

set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

# Downloads and compiler caches, shared by all of this user's checkouts.
cache=${HONE_CACHE_DIR:-${XDG_CACHE_HOME:-$HOME/.cache}/hone}
export CARGO_TARGET_DIR=$cache/cargo

say() { printf '== %s\n' "$*" >&2; }

as_root() {
  if [[ $(id -u) == 0 ]]; then "$@"; else sudo "$@"; fi
}

update_apt() {
  [[ -n ${apt_is_updated:-} ]] || as_root apt-get update -qq
  apt_is_updated=yes
}

# Installs those of the Debian packages that are missing.
install_packages() {
  local package missing=()
  for package; do
    dpkg-query -W -f '${Status}' "$package" 2>/dev/null | grep -q 'ok installed' || missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  say "installing ${missing[*]}"
  update_apt
  as_root env DEBIAN_FRONTEND=noninteractive \
    apt-get install -y -qq --no-install-recommends "${missing[@]}" >/dev/null
}

# Leaves a cargo of 1.85 or later on the PATH, with clippy and rustfmt: the user's, or the system's.
install_rust() {
  local minor
  [[ ! -d /usr/lib/rust-1.85/bin ]] || PATH=$PATH:/usr/lib/rust-1.85/bin
  minor=$(cargo --version 2>/dev/null | cut -d. -f2) || true
  ((${minor:-0} < 85)) || return 0
  # shellcheck disable=SC1091
  case $(. /etc/os-release && echo "$ID-$VERSION_ID") in
    debian-12) install_packages cargo-web rustc-web rust-web-clippy rustfmt-web ;;
    ubuntu-24.04) install_packages cargo-1.85 rustc-1.85 rust-1.85-clippy rustfmt-1.85 ;;
    *) install_packages cargo rustc rust-clippy rustfmt ;;
  esac
  PATH=/usr/lib/rust-1.85/bin:/usr/bin:$PATH
}

# configure FOLDER [CMAKE OPTION...]
configure() {
  cmake -S . -B "$1" -G Ninja --no-warn-unused-cli --log-level=WARNING "-DHONE_CCACHE_DIR=$cache/ccache" \
    "-DHONE_CARGO_TARGET_DIR=$CARGO_TARGET_DIR" "${@:2}" >&2
}

# Leaves the programs that the tests check Hone against in $cache/tools. Those from conda-forge are
# left out where there is no micromamba, and their tests then skip.
install_test_tools() {
  local tools=$cache/tools
  local conda=(buf=1.66.0 docker-compose=5.5.1 etcd=3.4.16 grpcurl=1.9.3 kubernetes-client=1.34.3
    kubernetes-server=1.34.3 'llama.cpp=9222=cpu*')
  install_packages chromium git iproute2 jq libfaketime openssl procps
  if [[ ! -x $tools/debian/usr/bin/prometheus ]]; then
    # Unpacked and not installed, which would start it as a service.
    say "unpacking prometheus into $tools"
    update_apt
    mkdir -p "$tools/debian"
    (cd "$tools/debian" && apt-get download -qq prometheus 2>/dev/null &&
      for package in ./*.deb; do dpkg -x "$package" . && rm "$package"; done)
  fi
  if command -v micromamba >/dev/null && [[ $(cat "$tools/conda.txt" 2>/dev/null) != "${conda[*]}" ]]; then
    say "installing ${conda[*]} into $tools"
    rm -rf "$tools/conda"
    micromamba create --yes --quiet --prefix "$tools/conda" --channel conda-forge "${conda[@]}"
    echo "${conda[*]}" >"$tools/conda.txt"
  fi
  mkdir -p build
  ln -sfnT "$tools" build/tools
}
