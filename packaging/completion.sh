# shellcheck shell=bash
# Bash completion for thaw. The commands and options are read from its help, so they are always the program's own.

_thaw() {
  local thaw=${1/#\~\//$HOME/} word=$2 previous=$3 command=${COMP_WORDS[1]} help choices
  COMPREPLY=()
  [[ " ${COMP_WORDS[*]:0:COMP_CWORD} " != *' -- '* ]] || return 0
  if ((COMP_CWORD == 1)); then
    choices="--help --version $("$thaw" --help | sed -n 's/^  \([a-z][a-z]*\)  .*/\1/p')"
  else
    help=$("$thaw" "$command" --help 2>/dev/null) || return 0
    if [[ $word == -* ]]; then
      choices=$(sed -n 's/^  \(-. \[ \)\{0,1\}\(--[a-z-]*\).*/\2/p' <<<"$help")
    elif [[ $previous == --lang ]]; then
      choices='python bash js'
    elif ((COMP_CWORD == 2)); then
      # A command's own verbs, as in `thaw image ls`.
      choices=$(sed -n "s/^\(usage:\| *\) thaw $command \([a-z][a-z]*\).*/\2/p" <<<"$help" | sort -u)
    fi
  fi
  mapfile -t COMPREPLY < <(compgen -W "$choices" -- "$word")
}

complete -o default -F _thaw thaw
