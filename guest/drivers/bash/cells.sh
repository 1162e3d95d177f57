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
__thaw_is_seeded=   # Set once a cell has assigned to RANDOM.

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

__thaw_return() { builtin return "$1"; }

# The failure of a cell's last command is seen again at its `eval`, and then outside the cell.
__thaw_failed_in_cell() {
  __thaw_error=$1
  [[ -z $__thaw_stop_status && ${BASH_SOURCE[*]} == *"$__thaw_folder/cell "* && $BASH_COMMAND != *__thaw_code* ]]
}

# A cell's ERR trap goes in front of the driver's, and does not run for the driver's own commands. Its RETURN and DEBUG
# traps do not run for this function.
trap() {
  builtin local __thaw_name __thaw_action
  [[ ${1-} != -- ]] || builtin shift
  if (($# == 0)) || [[ $1 == -[lp]* ]]; then
    # shellcheck disable=SC2064  # These are options.
    builtin trap "$@"
    builtin return
  fi
  (($# > 1)) || builtin set -- - "$1"
  for __thaw_name in "${@:2}"; do
    __thaw_action=$1
    case ${__thaw_name^^} in
      ERR)
        [[ $1 != - && -n $1 ]] || __thaw_action=:
        # shellcheck disable=SC2016  # The trap expands it. It begins on one line, so that LINENO is the cell's.
        __thaw_action='if __thaw_failed_in_cell "$?"; then __thaw_return "$__thaw_error" && :; '$__thaw_action$'\n'
        # shellcheck disable=SC2016
        __thaw_action+='fi; { __thaw_on_error "$__thaw_error"; } 2>/dev/null'
        ;;
      RETURN | DEBUG) [[ $1 == - || -z $1 ]] || __thaw_action="[[ \${FUNCNAME-} == trap ]] || { $1"$'\n}' ;;
    esac
    builtin trap -- "$__thaw_action" "$__thaw_name" || builtin return
  done
}
declare -ft trap # Or Bash would put the caller's RETURN and DEBUG traps back.

__thaw_suspend_options() {
  __thaw_options+=${-//[^evx]/}
  builtin set +evx
}

__thaw_next_cell() {
  builtin local kind='' names
  while [[ $kind != cell ]]; do # Anything else answers a call that was interrupted.
    __thaw_read kind names __thaw_code || builtin exit 0
    [[ $kind != env ]] || builtin export -- "$names=$__thaw_code"
    [[ $kind != cd ]] || builtin cd -- "$__thaw_code" || :
    [[ $kind != copied || -n $__thaw_is_seeded ]] || RANDOM=${SRANDOM-$RANDOM}
  done
  [[ $__thaw_code != ?(*[^[:alnum:]_])RANDOM=* ]] || __thaw_is_seeded=yes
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

BASH_ARGV0=$__thaw_folder/cell # So that a script's test for being the main one holds.
set -E
builtin trap '{ __thaw_on_error "$?"; } 2>/dev/null' ERR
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
