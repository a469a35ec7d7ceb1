# The first process of a sandbox. It evaluates the host's NUL-terminated requests from stdin, and responds on stdout.
# Commands run in a separate shell, whose output goes to stderr. A marker with the exit code ends each output.
#
# A command can at worst break this process. The host then kills it from outside, and starts another.
(($$ == 1)) || { echo "the provider did not create a PID namespace" >&2; exit 1; }
exec 3>&2 2>/dev/null
trap : PIPE INT HUP TERM
shopt -s nullglob
shell_pid=

# This runs in the command shell. Its state is saved after each command, so that a replacement shell can restore it.
__sandbox_save_state() {
    builtin local __sandbox_name __sandbox_names
    __sandbox_names=()
    for __sandbox_name in @VARIABLE_NAMES@; do
        case $__sandbox_name in
            BASH* | __sandbox_* | _ | EPOCH* | EUID | UID | PPID | GROUPS | FUNCNAME | LINENO | PIPESTATUS) ;;
            RANDOM | SRANDOM | SECONDS | SHELLOPTS | DIRSTACK | HISTCMD | COMP_WORDBREAKS) ;;
            *) __sandbox_names+=("$__sandbox_name") ;;
        esac
    done
    {
        builtin printf 'builtin cd -- %q\n' "${PWD-}"
        builtin umask -p
        builtin shopt -p
        builtin shopt -po pipefail nounset noclobber noglob allexport
        builtin declare -p "${__sandbox_names[@]}"
        builtin declare -f
        builtin alias -p
    } >|/dev/shm/.shell-state
}

# Arguments: the marker's token, the command's index, its exit code.
__sandbox_finish_command() {
    builtin set +evx
    __sandbox_save_state
    builtin printf '\036%s:%s:%s\036' "$@" >&253
}

# Arguments: the marker's token, the working directory, the limits as options of ulimit, statements that set variables,
# the other directories to create.
configure() {
    token=$1 working_directory=$2 limits=$3 exports=$4
    shell_functions=$(declare -f __sandbox_save_state __sandbox_finish_command)
    shift 4
    for directory in "$working_directory" "$@"; do
        [[ -d $directory ]] || mkdir -p -- "$directory"
    done
    cd -- "$working_directory"
    printf '\036%s:0:0\036' "$token" >&3
    start_shell
}

# Argument: statements that the shell runs first.
start_shell() {
    exec 4> >(
        set -- $limits
        while (($#)); do
            ulimit "$1" "$2" # which fails only if the limit is already lower
            shift 2
        done
        echo 1000 >/proc/self/oom_score_adj
        exec -a bash "$BASH" --norc --noprofile >&3 2>&3 253>&3 3>&- 4>&-
    )
    shell_pid=$!
    printf '%s\n' "$exports" "$1" "$shell_functions" \
        "trap '{ builtin set +e; __sandbox_save_state; } 2>/dev/null' EXIT; shopt -s expand_aliases" \
        '{ __sandbox_save_state; } 2>/dev/null' >&4
}

# Arguments: the command's index, the command.
run_command() {
    if ! kill -0 "$shell_pid"; then
        start_shell '{ [[ -s /dev/shm/.shell-state ]] && unset $(compgen -e) && . /dev/shm/.shell-state; } &>/dev/null'
    fi
    earlier_processes=(/proc/[0-9]*)
    # An expansion error skips the rest of its line. After an unclosed quote, only an empty line resets the parser.
    printf '\\builtin eval -- %q </dev/null >&253 2>&253 253>&-\n\n' "$2" >&4
    printf '{ __sandbox_finish_command %s %s $?; } 2>/dev/null\n' "$token" "$1" >&4
}

# Argument: the command's index. If the shell has exited, end the command's output in its place.
check_shell() {
    kill -0 "$shell_pid" && return
    wait "$shell_pid"
    printf '\036%s:%s:%s\036' "$token" "$1" $? >&3
}

# Argument: the command's index. Kill the shell and the command's processes, but not earlier background jobs.
interrupt_command() {
    local process status_line fields has_killed=true
    kill -9 "$shell_pid"
    wait "$shell_pid"
    # The children of a killed process become children of process 1, and the next pass kills them.
    while $has_killed; do
        has_killed=false
        for process in /proc/[0-9]*; do
            [[ " ${earlier_processes[*]} " == *" $process "* ]] && continue
            read -r -d '' status_line <"$process/stat"
            fields=(${status_line##*) })
            if [[ ${fields[1]} == 1 ]] && kill -9 "${process#/proc/}" && [[ ${fields[0]} != Z ]]; then
                has_killed=true
            fi
        done
    done
    printf '\036%s:%s:137\036' "$token" "$1" >&3
}

# Arguments: the request's index, a function and its arguments. Respond with its stdout, a marker, its stderr, a marker.
respond() {
    local index=$1 error_message exit_code
    shift
    { error_message=$("$@" 2>&1 >&5 3>&- 4>&-); } 5>&1
    exit_code=$?
    printf '\036%s:%s:%s\036%s\036\036' "$token" "$index" "$exit_code" "${error_message:0:500}"
}

# Arguments: a byte count, a function and its arguments. Pipe that many bytes of stdin to it. If it fails, discard them.
receive() {
    local byte_count=$1 exit_code
    shift
    head -c "$byte_count" | { "$@" || { exit_code=$?; cat >/dev/null; return "$exit_code"; }; }
}

require_regular_file() {
    [[ -e $1 ]] || return 44
    [[ -d $1 ]] && return 45
    [[ -f $1 ]] || { echo "not a regular file" >&2; return 1; }
}

# Arguments: the path, the maximum byte count.
read_file() {
    require_regular_file "$1" && head -c "$2" -- "$1"
}

# Arguments: the path, the maximum byte count.
read_directory() {
    set -o pipefail
    tar -cf - -C "$1" . | head -c "$2"
}

# Arguments: the path, and optionally the mode.
write_file() {
    if [[ -e $1 ]]; then require_regular_file "$1" || return; fi
    [[ -d ${1%/*}/ ]] || mkdir -p -- "${1%/*}" || return
    cat >"$1" && { [[ -z $2 ]] || chmod "$2" -- "$1"; }
}

write_directory() {
    [[ -d $1 ]] || mkdir -p -- "$1" || return
    tar -xof - -C "$1" && cat >/dev/null # the archive's padding
}

# Arguments: the paths. Each becomes an empty directory, even if a command replaced it with a link.
clear_directories() {
    local directory entries
    shopt -s dotglob
    for directory; do
        if [[ -L $directory || ! -d $directory ]]; then
            rm -f -- "$directory" && mkdir -p -- "$directory" || return
        fi
        [[ -r $directory && -w $directory && -x $directory ]] || chmod u+rwx -- "$directory" || return
        entries=("$directory"/*)
        ((${#entries[@]})) || continue
        printf '%s\0' "${entries[@]}" | xargs -0 rm -rf -- 2>/dev/null && continue
        chmod -R u+rwx -- "$directory"
        printf '%s\0' "${entries[@]}" | xargs -0 rm -rf -- || return
    done
}

printf 'ready\n'
while IFS= read -r -d '' request || (($? > 128)); do
    eval "$request"
done
