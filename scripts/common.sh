# shellcheck shell=bash
# What the scripts share. Sourcing it moves to the root of the checkout.

set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

# Downloads and compiler caches, shared by all of this user's checkouts.
cache=${HONE_CACHE_DIR:-${XDG_CACHE_HOME:-$HOME/.cache}/hone}
export CARGO_TARGET_DIR=$cache/cargo
venv=$cache/venv

say() { printf '== %s\n' "$*" >&2; }

# timed NAME COMMAND...: runs the command, and says how long it took.
timed() {
  local start=$SECONDS
  "${@:2}"
  say "$1: $(((SECONDS - start) / 60)) min $(((SECONDS - start) % 60)) s"
}

as_root() {
  if [[ $(id -u) == 0 ]]; then "$@"; else sudo "$@"; fi
}

# Scripts that run side by side take turns here, as apt refuses to wait for another.
apt_get() {
  mkdir -p "$cache"
  { flock 9 && as_root env DEBIAN_FRONTEND=noninteractive apt-get -qq "$@"; } 9>"$cache/apt.lock"
}

update_apt() {
  [[ -n ${apt_is_updated:-} ]] || apt_get update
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
  apt_get install -y --no-install-recommends "${missing[@]}" >/dev/null
}

install_build_packages() {
  install_packages \
    build-essential ca-certificates ccache cmake esbuild file mold ninja-build pkg-config python3-venv time \
    libabsl-dev libcli11-dev libcurl4-openssl-dev libgloo-dev libgmock-dev libgrpc++-dev libgtest-dev \
    libexif-dev libgnutls28-dev libjpeg-dev libmicrohttpd-dev libmuparser-dev libpng-dev libvalijson-dev libwebp-dev \
    libminizip-dev libpcre2-dev libpq-dev libpugixml-dev \
    libprotobuf-dev libsentencepiece-dev libspdlog-dev libsqlite3-dev libssl-dev \
    libyaml-cpp-dev nlohmann-json3-dev prometheus-cpp-dev protobuf-compiler protobuf-compiler-grpc zlib1g-dev
  install_rust
}

install_linters() { install_packages clang-22 clang-format-19 clang-tidy-22 git shellcheck; }

install_page_checkers() {
  command -v npm >/dev/null || install_packages nodejs npm
  [[ web/node_modules/.package-lock.json -nt web/package-lock.json ]] || npm --prefix web ci --silent
}

wheels_dir() { "$venv/bin/python" -c 'import sysconfig; print(sysconfig.get_path("platlib"))'; }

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
    "-DHONE_CARGO_TARGET_DIR=$CARGO_TARGET_DIR" "-DHONE_WHEELS_DIR=$(wheels_dir)" "${@:2}" >&2
}

# Leaves the programs that the tests check Hone against in $cache/tools. Those from conda-forge are
# left out where there is no micromamba, and their tests then skip. Under CI that is a failure.
install_test_tools() {
  local tools=$cache/tools
  local conda=('ollama=0.24.0=cpu*' buf=1.66.0 docker-compose=5.5.1 etcd=3.4.16 grpcurl=1.9.3
    kubernetes-client=1.34.3 kubernetes-server=1.34.3 'llama.cpp=9222=cpu*')
  local engines=(minio-server=2025.01.20.14.49.07 postgresql=17)
  if [[ -n ${CI:-} && ! -f $tools/conda.txt ]] && ! command -v micromamba >/dev/null; then
    say "CI runs every test, and needs micromamba on the PATH to fetch ${conda[*]} ${engines[*]}"
    return 1
  fi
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
    rm -rf "$tools/conda" "$tools/ollama"
    # Beside llama.cpp, Ollama would load that one's libggml and crash.
    micromamba create --yes --quiet --prefix "$tools/conda" --channel conda-forge "${conda[@]:1}"
    micromamba create --yes --quiet --prefix "$tools/ollama" --channel conda-forge "${conda[0]}"
    echo "${conda[*]}" >"$tools/conda.txt"
  fi
  if command -v micromamba >/dev/null && [[ $(cat "$tools/engines.txt" 2>/dev/null) != "${engines[*]}" ]]; then
    say "installing ${engines[*]} into $tools"
    rm -rf "$tools/engines"
    micromamba create --yes --quiet --prefix "$tools/engines" --channel conda-forge "${engines[@]}"
    echo "${engines[*]}" >"$tools/engines.txt"
  fi
  mkdir -p build
  ln -sfnT "$tools" build/tools
}

# Builds everything, and fetches the tests' tools meanwhile.
set_up_for_tests() {
  install_build_packages
  timed "the tests' tools" install_test_tools &
  local fetching=$!
  scripts/setup --with-torch --with-tests
  wait "$fetching"
}
