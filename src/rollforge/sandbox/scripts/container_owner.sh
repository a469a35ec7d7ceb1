# Creates a container, and removes it when the host writes a line, closes stdin or dies. Until then, it stops the
# container whenever its written files grow beyond the limit, since most storage drivers have no quotas.
# Arguments: podman or docker, the container's name, the limit in bytes, the arguments of `create`.
engine=$1 name=$2 max_size=$3
shift 3
trap '' HUP INT PIPE TERM

if "$engine" create --name "$name" "$@" >/dev/null; then
    exec 2>/dev/null
    echo created
    until read -r -t 5 || (($? <= 128)); do
        size=$("$engine" container inspect --size --format '{{.SizeRw}}' "$name" </dev/null)
        if [[ $size =~ ^[0-9]+$ ]] && ((size > max_size)); then
            "$engine" kill "$name" >/dev/null
            max_size=$size
        fi
    done
fi
"$engine" rm --force --volumes "$name" &>/dev/null
