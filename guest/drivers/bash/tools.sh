# shellcheck shell=bash
# The host's tools, as shell functions. Any subshell may call one, so a file lock guards the channel.

__thaw_tools=()
__thaw_lock= # The lock's descriptor, while this process holds it.

# Reads one field into each variable named.
__thaw_read() {
  builtin local __thaw_name
  for __thaw_name; do
    LC_ALL=C TMOUT='' IFS='' builtin read -r -d '' -u 60 "${__thaw_name?}" || builtin return
  done
}

# The main shell holds it between cells, so that a background job's call cannot take the next cell for its answer.
__thaw_hold_channel() {
  ((${#__thaw_tools[@]} > 0)) || builtin return 0
  # Not `builtin exec`, whose redirections would not last.
  command exec {__thaw_lock}<"/proc/$$/status"
  command -p flock "$__thaw_lock" 2>/dev/null
  builtin return 0
}

__thaw_release_channel() {
  [[ -z $__thaw_lock ]] || command exec {__thaw_lock}<&-
  __thaw_lock=
}

# Replaces the tools on offer with those in a comma-separated list.
__thaw_offer() {
  builtin local name IFS=,
  builtin unset -f "${__thaw_tools[@]}"
  # shellcheck disable=SC2206  # Identifiers, split at the commas.
  __thaw_tools=($1)
  for name in "${__thaw_tools[@]}"; do
    builtin eval "function $name { (__thaw_call $name \"\$@\") }"
  done
}

# Appends $1 to `json`, as an ASCII string. Needs the C locale. A byte that is not UTF-8 becomes U+FFFD.
__thaw_append_string() {
  builtin local text="$1" found escape code byte index
  builtin local next=$'[\x80-\xbf]'
  builtin local character=$'[\x01-\x1f\x7f]|[\xc2-\xdf]'"$next|"$'[\xe0-\xef]'"$next{2}|"$'[\xf0-\xf4]'"$next{3}"
  text=${text//\\/"\\\\"}
  text=${text//\"/'\"'}
  while [[ $text =~ $character ]]; do
    found=${BASH_REMATCH[0]}
    code=0
    for ((index = 0; index < ${#found}; index++)); do
      builtin printf -v byte %d "'${found:index:1}"
      code=$((index > 0 ? code << 6 | byte & 0x3f : byte & 0xff >> ${#found}))
    done
    if ((code > 0x10ffff || code >> 11 == 0xd800 >> 11)); then
      escape='\ufffd'
    elif ((code > 0xffff)); then
      builtin printf -v escape '\\u%04x' $((0xd800 + (code - 0x10000 >> 10))) $((0xdc00 + (code & 0x3ff)))
    else
      builtin printf -v escape '\\u%04x' "$code"
    fi
    text=${text//"$found"/"$escape"}
  done
  json+=\"${text//[$'\x80'-$'\xff']/'\ufffd'}\"
}

# Runs in a subshell of its own, whose end releases the lock.
__thaw_call() {
  { builtin set +evx; } 2>/dev/null
  builtin local LC_ALL=C name="$1" json='' word initial kind answered payload
  # A counter would not outlast the subshell.
  builtin local id="$(((${SRANDOM:-$RANDOM << 15 | $RANDOM}) >> 1))"
  for word in "${@:2}"; do
    json+=${json:+,}
    __thaw_append_string "$word"
  done
  json="{\"call\":\"$name\",\"id\":$id,\"args\":[$json],\"kwargs\":{}}"
  ((${#json} < 16 << 20)) || __thaw_fail "$name: the arguments exceed 16 MiB"

  builtin trap 'builtin exit 130' INT
  __thaw_hold_channel
  (
    builtin trap '' INT # Half a line would spoil the next one.
    builtin printf '%s\n' "$json" >&60
  )
  while [[ ${answered-} != "$id" ]]; do
    # An interrupt can strike only around the first byte, and the rest is still a message of three fields.
    builtin trap - INT
    TMOUT='' builtin read -r -N 1 -u 60 initial || __thaw_fail "$name: the host closed the channel"
    builtin trap '' INT
    __thaw_read kind answered payload
  done
  builtin trap - INT
  __thaw_release_channel # Before printing: whoever reads the output may call a tool too.
  [[ $initial$kind != error ]] || __thaw_fail "$payload"
  builtin printf '%s\n' "$payload"
}

__thaw_fail() {
  builtin printf '%s\n' "$1" >&2
  builtin exit 1
}
