# Process 1 of the namespaces that hold a sandbox's files. The sandbox's processes are in a nested PID namespace, so they
# cannot see it. It prints its pid on the host, and then reads lines. "kill" kills all other processes. On "exit", or
# when the host dies, it exits, and the kernel kills them and frees the files.
# Arguments: the memory limit in KiB, the page size in KiB, the host's /proc.
max_memory=$1 page_size=$2
(($$ == 1)) || exit # elsewhere, it would kill processes of the host
exec 2>/dev/null

# Kill the largest process until the total is within the limit. Only then count shared pages proportionally, which is slow.
enforce_memory_limit() {
    local process pages total=0 size name value unused largest_size
    local -A size_by_pid
    for process in /proc/[0-9]*; do
        read -r unused pages unused <"$process/statm" && size_by_pid[${process#/proc/}]=$((pages * page_size))
    done
    unset 'size_by_pid[1]'
    for size in "${size_by_pid[@]}"; do ((total += size)); done
    ((total > max_memory)) || return
    for process in "${!size_by_pid[@]}"; do
        while read -r name value unused; do
            [[ $name == Pss: ]] || continue
            ((total += value - size_by_pid[$process], size_by_pid[$process] = value))
            break
        done <"/proc/$process/smaps_rollup"
    done
    while ((total > max_memory)); do
        largest_size=-1
        for process in "${!size_by_pid[@]}"; do
            ((size_by_pid[$process] > largest_size)) && largest_size=${size_by_pid[$process]} name=$process
        done
        kill -9 "$name"
        ((total -= largest_size, size_by_pid[$name] = 0))
    done
}

read -r host_pid unused <"$3/self/stat"
echo "$host_pid"
while true; do
    if read -r -t 0.5 request; then
        [[ $request == exit ]] && exit
        while kill -9 -1; do
            read -r -t 0.001 # which pauses, unless the host writes "exit" or closes stdin
            (($? > 128)) || exit
        done
        echo killed
    elif (($? > 128)); then
        enforce_memory_limit
    else
        exit
    fi
done
