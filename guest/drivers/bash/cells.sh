#!/bin/bash
# A stateful shell that runs the cells it is sent.
#
# Cells share its namespace, hence the prefix on every name, and `builtin` wherever a cell or a tool could have
# taken a command's name. A cell is sourced from the top level, where `declare` makes globals and `return` works.

__thaw_folder=$(cd "${BASH_SOURCE[0]%/*}" && pwd)
# shellcheck source=guest/drivers/bash/tools.sh
source "$__thaw_folder/tools.sh"

__thaw_options=     # Those of -e, -v and -x that cells have set. They are off while the driver runs.
__thaw_stop_status= # Set while a cell is being unwound.

# Bash has no way to leave several functions at once. But under extdebug, a DEBUG trap that gives 2 acts as `return`.
__thaw_stop_cell() {
  [[ -z $__thaw_stop_status && ${BASH_SOURCE[*]} == *"$__thaw_folder/cell "* ]] || builtin return 0
  __thaw_stop_status=$1
  __thaw_suspend_options
  builtin shopt -s extdebug
  builtin trap __thaw_unwind DEBUG
}

__thaw_unwind() {
  [[ ${FUNCNAME[1]-main} == @(main|__thaw_stop_cell|__thaw_on_error) ]] || builtin return 2
}

# The ERR trap runs just where -e would end the shell. In a subshell, -e can have its way.
__thaw_on_error() {
  [[ $- == *e* && $BASHPID == "$$" ]] || builtin return 0
  __thaw_suspend_options
  __thaw_stop_cell "$1"
}

__thaw_suspend_options() {
  __thaw_options+=${-//[^evx]/}
  builtin set +evx
}

__thaw_next_cell() {
  builtin local kind='' names
  while [[ $kind != cell ]]; do # Anything else answers a call that was interrupted.
    __thaw_read kind names __thaw_code || builtin exit 0
  done
  __thaw_release_channel
  __thaw_offer "$names"
  __thaw_code=${__thaw_options:+set -$__thaw_options; }$__thaw_code
  __thaw_options=
}

__thaw_end_cell() {
  builtin local mark
  builtin printf -v mark '\\0\\x%02x' "${__thaw_stop_status:-$__thaw_status}"
  __thaw_stop_status=
  __thaw_hold_channel
  # shellcheck disable=SC2059  # Only a format can hold a NUL.
  builtin printf "$mark" >&60
}

set -E
trap '{ __thaw_on_error "$?"; } 2>/dev/null' ERR
while builtin trap '' INT; do
  __thaw_next_cell
  builtin trap '{ __thaw_stop_cell 130; } 2>/dev/null' INT
  # shellcheck disable=SC2043  # The loop is there to take a stray `break`.
  for _ in once; do
    # shellcheck source=/dev/null
    builtin source "$__thaw_folder/cell"
  done
  {
    __thaw_status=$?
    builtin trap '' INT
    if [[ -n $__thaw_stop_status ]]; then
      builtin trap - DEBUG
      builtin shopt -u extdebug
      builtin set -E
    fi
    __thaw_suspend_options
    builtin set +u # No trap can keep it from ending the shell, so it lasts for one cell.
  } 2>/dev/null
  __thaw_end_cell
done
