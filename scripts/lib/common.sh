# shellcheck shell=bash
# What every script shares: messages, privileges, progress and the build cache.

cache_dir=${THAW_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/thaw}

say() { printf 'thaw: %s\n' "$*" >&2; }

die() {
  say "$@"
  exit 125
}

as_root() {
  if ((EUID == 0)); then
    "$@"
  else
    sudo --preserve-env=http_proxy,https_proxy,no_proxy "$@"
  fi
}

# Asks for sudo's password now, since a step's prompt would be lost among its progress lines.
need_root() {
  ((EUID == 0)) && return
  command -v sudo >/dev/null || die "$1 needs root, and sudo is missing: run this as root"
  sudo true || die "$1 needs root, and sudo refused: run this as root"
}

# step TITLE COMMAND...: runs COMMAND, and reports its newest line of output every 20 seconds.
# The end of its output is shown if it fails.
step() {
  local title=$1 log started=$SECONDS status=0
  shift
  log=$(mktemp)
  say "$title"
  # The reporter reads a pipe that this shell holds, so it ends with the step or with the script.
  exec {progress}> >(
    while read -r -t 20 || (($? > 128)); do
      say "  $((SECONDS - started)) s: $(tail -n 1 "$log" | cut -c 1-90)"
    done
  )
  # A command on the left of `||` would run without errexit, and so would every function that it calls.
  set +e
  (
    set -e
    umask 022  # sudo keeps it, and what root makes has to be readable afterwards.
    "$@"
  ) >"$log" 2>&1 </dev/null {progress}>&-
  status=$?
  set -e
  exec {progress}>&-
  ((status == 0)) || tail -n 40 "$log" >&2
  rm -f "$log"
  ((status == 0)) || die "this step failed: $title"
}

# at_once FIRST SECOND: runs two functions side by side, and fails if either does, once both have ended.
# The pipe carries nothing. Unlike `&`, it keeps both in the foreground, where Ctrl-C reaches them.
at_once() { { "$1" >&3 3>&- | "$2" </dev/null 3>&-; } 3>&1; }

is_installed() { [[ $(dpkg-query --show --showformat='${db:Status-Status}' "$1" 2>/dev/null) == installed ]]; }

apt_install() {
  local apt=(as_root env DEBIAN_FRONTEND=noninteractive apt-get -o DPkg::Lock::Timeout=300)
  # One unreachable source fails the update, but may hold nothing that we need.
  "${apt[@]}" update || true
  "${apt[@]}" install --yes --no-install-recommends "$@"
}

install_packages() {
  local name missing=()
  command -v apt-get >/dev/null || die "set-up needs Debian 12 or Ubuntu 24.04; elsewhere, use a container of either"
  for name; do is_installed "$name" || missing+=("$name"); done
  ((${#missing[@]})) || return 0
  need_root "installing packages"
  step "installing ${#missing[@]} packages" apt_install "${missing[@]}"
}

# The CPU's flags decide: some hosts have a /dev/kvm that is a software hypervisor and cannot run Linux.
has_hardware_kvm() { grep -qwE 'vmx|svm' /proc/cpuinfo && [[ -r /dev/kvm && -w /dev/kvm ]]; }

hash_files() { cat "$@" | sha256sum | cut -c 1-16; }

# cached NAME TITLE COMMAND...: makes $cache_dir/NAME, unless it is there, by running `COMMAND... WORK OUT`.
# The entry appears whole or not at all, and concurrent callers build it once. With THAW_CACHED_ONLY, a missing one fails.
cached() {
  local entry=$cache_dir/$1 title=$2
  shift 2
  [[ -d $entry ]] && return
  [[ -z ${THAW_CACHED_ONLY:-} ]] || exit 1
  need_root "$title"
  mkdir -p "$cache_dir"
  (
    flock 9
    [[ -d $entry ]] && exit
    as_root rm -rf --one-file-system "$entry.work"
    trap 'as_root rm -rf --one-file-system "$entry.work"' EXIT
    mkdir -p "$entry.work/out"
    step "$title" "$@" "$entry.work" "$entry.work/out"
    mv "$entry.work/out" "$entry"
  ) 9>"$entry.lock"
}

# configure SOURCE BUILD OPTION...: CMake's first step, with ccache in our cache.
configure() {
  cmake -S "$1" -B "$2" -G Ninja "-DCMAKE_CXX_COMPILER_LAUNCHER=env;CCACHE_DIR=$cache_dir/ccache;CCACHE_DEPEND=1;ccache" "${@:3}"
}

# unpack_debian DIR PACKAGE...: unpacks Debian 12 packages, on any distribution, without installing them.
# NAME/bookworm-backports takes one from the backports.
unpack_debian() {
  local dir=$1 options=() IFS=,
  shift
  # shellcheck disable=SC2016  # "$1" is mmdebstrap's to expand.
  [[ $* != *-backports* ]] ||
    options=(--setup-hook='sed -i "1{p;s/ bookworm / bookworm-backports /}" "$1/etc/apt/sources.list"')
  as_root mmdebstrap --mode=root --variant=extract --architectures=amd64 "${options[@]}" --include="$*" bookworm "$dir"
}

# Templates are keyed by these digests, which keeps hashing off the path of a run.
write_digest() { sha256sum <"$1" | cut -d ' ' -f 1 >"$1.sha256"; }
